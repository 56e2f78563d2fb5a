/* Qwen4's gated streams. A block adds its output to `residual` as it does in other models. Here
 * that starts at zero, and is folded into the streams before they are next read. */
#include <math.h>

#include "backend/cpu/cpu.h"

typedef struct {
    const qw_cpu *cpu;
    const float *norm;
    const qw_stream_gate *gate;
} gating;

void qw_cpu_clear_streams(const qw_cpu *cpu, size_t token) {
    memset(qw_row(cpu->streams, token), 0,
           qw_shape_residual_width(cpu->base.shape) * sizeof(float));
    for (size_t s = 0; s < QW_STREAMS; s++) qw_row(cpu->shares, token)[s] = 1;
}

void qw_cpu_fold_residual(const qw_cpu *cpu, size_t token) {
    size_t hidden = cpu->base.shape->hidden;
    float *update = qw_row(cpu->residual, token);
    for (size_t s = 0; s < QW_STREAMS; s++)
        cpu->kernels->blend(qw_row(cpu->streams, token) + s * hidden, 1, update,
                            qw_row(cpu->shares, token)[s], hidden);
    memset(update, 0, hidden * sizeof *update);
}

static void normalize_streams(void *context, size_t t, size_t thread) {
    const gating *g = context;
    const qw_cpu *cpu = g->cpu;
    size_t width = qw_shape_residual_width(cpu->base.shape);
    qw_cpu_fold_residual(cpu, t);
    for (size_t at = 0; at < width; at += cpu->base.shape->hidden)
        qw_cpu_normalize_row(cpu, qw_row(cpu->input.floats, t) + at, qw_row(cpu->streams, t) + at,
                             g->norm + at);
    qw_cpu_quantize_input(cpu, t, 0, width);
}

static void activate_low_rank(void *context, size_t t, size_t thread) {
    const gating *g = context;
    const qw_cpu *cpu = g->cpu;
    size_t rank = cpu->base.shape->stream_rank;
    float *low = qw_row(cpu->projected, t);
    for (size_t i = 0; i < rank; i++) low[i] /= (float)QW_STREAMS;
    cpu->kernels->sigmoid_gate(qw_row(cpu->input.floats, t), low, low, rank);
    qw_cpu_quantize_input(cpu, t, 0, rank);
    for (size_t s = 0; s < g->gate->inject.rows; s++)
        qw_row(cpu->shares, t)[s] = 2 / (1 + expf(-low[rank + s] / (float)QW_STREAMS));
}

/* The input no longer holds the normalised streams, so they are made again. */
static void mix_streams(void *context, size_t t, size_t thread) {
    const gating *g = context;
    const qw_cpu *cpu = g->cpu;
    size_t hidden = cpu->base.shape->hidden;
    float *mixed = qw_row(cpu->input.floats, t);
    float *term = mixed + hidden;
    memset(mixed, 0, hidden * sizeof *mixed);
    for (size_t at = 0; at < QW_STREAMS * hidden; at += hidden) {
        qw_cpu_normalize_row(cpu, term, qw_row(cpu->streams, t) + at, g->norm + at);
        cpu->kernels->sigmoid_gate(term, term, qw_row(cpu->projected, t) + at, hidden);
        cpu->kernels->blend(mixed, 1, term, 1.0F / (float)QW_STREAMS, hidden);
    }
    qw_cpu_quantize_input(cpu, t, 0, hidden);
}

void qw_cpu_begin_block(qw_cpu *cpu, const float *norm, const qw_stream_gate *gate) {
    if (!cpu->base.shape->stream_rank) {
        qw_cpu_normalize(cpu, norm);
        return;
    }
    gating g = {cpu, norm, gate};
    const qw_matrix *matrices[] = {&gate->down, &gate->inject, &gate->up};
    qw_pool_run(cpu->pool, cpu->pass.tokens, normalize_streams, &g);
    qw_cpu_project(cpu, matrices, gate->inject.rows ? 2 : 1);
    qw_pool_run(cpu->pool, cpu->pass.tokens, activate_low_rank, &g);
    qw_cpu_project(cpu, matrices + 2, 1);
    qw_pool_run(cpu->pool, cpu->pass.tokens, mix_streams, &g);
}
