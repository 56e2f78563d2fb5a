/* cpu.h: what the files of the CPU back end share. */
#pragma once
#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv.h"

enum {
    /* Tokens per pass through the layers. More would push activations out of the caches, */
    QW_CPU_BATCH = 256,
    /* but each expert sees only a few of them, and needs enough to pay for reading it. */
    QW_CPU_EXPERT_BATCH = 1024,
    /* Added to strides, so that rows of a power of two do not share cache sets. */
    QW_PAD_FLOATS = 16,
    QW_CPU_VERIFIED = 16,
};

/* [token][stride] */
typedef struct {
    float *data;
    size_t stride;
} qw_rows;

static inline float *qw_row(qw_rows rows, size_t token) {
    return rows.data + token * rows.stride;
}

/* The inputs of a matrix product: floats, and the same as int8 for integer weights. */
typedef struct {
    qw_rows floats;
    qw_input_group *groups; /* NULL if no weights need them. */
    size_t group_stride;
} qw_inputs;

static inline qw_inputs qw_inputs_from(qw_inputs inputs, size_t token) {
    if (inputs.floats.data) inputs.floats.data = qw_row(inputs.floats, token);
    if (inputs.groups) inputs.groups += token * inputs.group_stride;
    return inputs;
}

/* One token's visit to one expert. */
typedef struct {
    uint32_t token, expert;
    float share;
} qw_route;

typedef struct {
    qw_route *by_token, *by_expert;
    size_t busy;      /* Experts with a token. */
    size_t *starts;   /* [busy + 1], into by_expert. */
    qw_inputs hidden; /* A row per route of by_expert, only in the forms that some layer needs. */
} qw_routing;

typedef struct {
    qw_backend base;
    const qw_weights *weights;
    const qw_kernels *kernels;
    qw_pool *pool;
    qw_kv kv;
    qw_pages block; /* Everything below points into it. */

    float *state; /* Per layer as exported, but with each head in strips. */

    qw_window window;

    size_t position, tokens; /* Of the current pass. */
    bool verifying;          /* It leaves the state as it is, and fills `recorded`. */
    qw_rows recorded;        /* [DeltaNet layer][QW_CPU_VERIFIED]: its first products' outputs. */
    qw_rows residual;
    qw_inputs input;        /* Of the next matrix product. */
    qw_rows projected;      /* The outputs of a layer's first products, side by side. */
    qw_rows rotation;       /* Cosines, then sines. */
    qw_rows thread_scratch; /* A row per thread. */
    float *attention_parts;
    qw_routing routing;
    qw_rows logits; /* For a guess, and where the caller's rows would not hold whole tiles. */

    struct {
        qw_kv kv;
        float *output;   /* The model's, for the last token. */
        qw_rows outputs; /* Those of a draft's tokens. */
    } mtp;
} qw_cpu;

/* Call after writing `count` columns of a token's input, in whole groups. */
static inline void qw_cpu_commit_input(const qw_cpu *cpu, size_t token, size_t col, size_t count) {
    qw_inputs row = qw_inputs_from(cpu->input, token);
    if (row.groups)
        cpu->kernels->quantize(row.groups + col / QW_GROUP_COLS, row.floats.data + col,
                               count / QW_GROUP_COLS);
}

/* pass.c. The first three are the seam's. */
qw_status qw_cpu_forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err);
qw_status qw_cpu_verify(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                        qw_error *err);
qw_status qw_cpu_commit(qw_backend *backend, size_t count, qw_error *err);
void qw_cpu_begin_pass(qw_cpu *cpu, size_t position, size_t tokens);
void qw_cpu_normalize_row(const qw_cpu *cpu, float *out, const float *x, const float *norm);
void qw_cpu_normalize(qw_cpu *cpu, const float *norm); /* From the residual to the input. */
void qw_cpu_feed_forward(qw_cpu *cpu, const qw_layer *layer);

/* out (+)= matrix * inputs, on the calling thread. */
void qw_cpu_multiply(const qw_cpu *cpu, const qw_matrix *matrix, qw_inputs inputs, size_t tokens,
                     qw_rows out, bool accumulate);

/* projected = the matrices times the input, each starting on a whole tile. */
void qw_cpu_project(qw_cpu *cpu, const qw_matrix *const *matrices, size_t count);
/* residual += matrix * input */
void qw_cpu_project_back(qw_cpu *cpu, const qw_matrix *matrix);
/* logits = head * input, for some of the tokens. */
void qw_cpu_project_head(qw_cpu *cpu, size_t first, size_t count, qw_rows logits);

/* The mixers: they take the normalised input and add to the residual. `index` counts layers of
 * their own kind. */
void qw_cpu_attention(qw_cpu *cpu, const qw_attention_weights *weights, qw_kv *kv, size_t index,
                      qw_window window);
void qw_cpu_delta_net(qw_cpu *cpu, const qw_delta_weights *weights, size_t index);
/* Only stores the tokens' keys and values, in the first layer of `kv`. */
void qw_cpu_remember(qw_cpu *cpu, const qw_attention_weights *weights, qw_kv *kv);
/* Takes the state through the pass's tokens, which were recorded. */
void qw_cpu_delta_commit(qw_cpu *cpu, const qw_delta_weights *weights, size_t index);

/* mtp.c. The first follows a pass through all layers, and overwrites its residual. */
void qw_cpu_follow_pass(qw_cpu *cpu, const qw_token *tokens);
void qw_cpu_keep_output(qw_cpu *cpu, size_t token); /* Of a draft. */
extern const qw_mtp_ops QW_CPU_MTP;

/* Adds the routed experts to the residual. The router's scores are in `projected`. */
void qw_cpu_experts(qw_cpu *cpu, const qw_expert_weights *weights, size_t router_col);

void qw_cpu_prepare_rotation(qw_cpu *cpu);

/* Sizes in floats. */
size_t qw_cpu_attention_scratch(const qw_shape *shape);
size_t qw_cpu_attention_parts(const qw_shape *shape);
size_t qw_cpu_delta_scratch(void);
size_t qw_cpu_expert_scratch(const qw_shape *shape);

float *qw_cpu_layer_state(const qw_cpu *cpu, size_t index);
