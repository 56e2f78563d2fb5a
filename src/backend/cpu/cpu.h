/* cpu.h: what the files of the CPU back end share. */
#pragma once
#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv.h"

/* Tokens per pass through the layers. More would push activations out of the caches. */
enum { QW_CPU_BATCH = 256 };

/* [token][stride] */
typedef struct {
    float *data;
    size_t stride;
} qw_rows;

static inline float *qw_row(qw_rows rows, size_t token) {
    return rows.data + token * rows.stride;
}

typedef struct {
    qw_backend base;
    const qw_weights *weights;
    const qw_kernels *kernels;
    qw_pool *pool;
    qw_kv kv;
    qw_pages block; /* Everything below points into it. */

    float *state; /* Per layer as exported, but with each head in strips. */

    size_t tokens; /* In the current pass, at positions from base.length on. */
    qw_rows residual;
    qw_rows input;          /* Of the next matrix product, */
    qw_input_group *groups; /* and the same as int8, or NULL if no weights are quantised. */
    size_t group_stride;
    qw_rows projected;      /* The outputs of a layer's first products, side by side. */
    qw_rows rotation;       /* Cosines, then sines. */
    qw_rows thread_scratch; /* A row per thread. */
    float *attention_parts;
    qw_rows logits; /* For a few tokens at a time. */
} qw_cpu;

/* Call after writing `count` columns of a token's input, in whole groups. */
static inline void qw_cpu_commit_input(const qw_cpu *cpu, size_t token, size_t col, size_t count) {
    if (!cpu->groups) return;
    cpu->kernels->quantize(cpu->groups + token * cpu->group_stride + col / QW_GROUP_COLS,
                           qw_row(cpu->input, token) + col, count / QW_GROUP_COLS);
}

/* projected = the matrices times the input, each starting on a whole tile. */
void qw_cpu_project(qw_cpu *cpu, const qw_matrix *const *matrices, size_t count);
/* residual += matrix * input */
void qw_cpu_project_back(qw_cpu *cpu, const qw_matrix *matrix);
/* logits = head * input, for some of the tokens. */
void qw_cpu_project_head(qw_cpu *cpu, size_t first, size_t count);

/* The mixers: they take the normalised input and add to the residual. `index` counts layers of
 * their own kind. */
void qw_cpu_attention(qw_cpu *cpu, const qw_attention_weights *weights, size_t index);
void qw_cpu_delta_net(qw_cpu *cpu, const qw_delta_weights *weights, size_t index);

void qw_cpu_prepare_rotation(qw_cpu *cpu);

/* Sizes in floats. */
size_t qw_cpu_attention_scratch(const qw_shape *shape);
size_t qw_cpu_attention_parts(const qw_shape *shape);
size_t qw_cpu_delta_scratch(void);

float *qw_cpu_layer_state(const qw_cpu *cpu, size_t index);
