/* Gated DeltaNet. Between the two projections, one task takes a value head through everything:
 * convolution, recurrence, norm and gate. */
#include <math.h>

#include "backend/cpu/cpu.h"

/* Tokens per call of the recurrence. Their queries, keys and values stay in the second-level
 * cache, and every row of `projected` is still fetched only once. */
enum { RUN_TOKENS = 64 };

typedef struct {
    float query[RUN_TOKENS][QW_DELTA_DIM], key[RUN_TOKENS][QW_DELTA_DIM];
    float value[RUN_TOKENS][QW_DELTA_DIM];
    float decay[RUN_TOKENS], beta[RUN_TOKENS];
    float state[QW_DELTA_DIM * QW_DELTA_DIM]; /* A head's, for a draft. */
} scratch;

typedef struct {
    const qw_cpu *cpu;
    const qw_delta_weights *weights;
    qw_rows projected;
    bool mixes; /* Or else only the state is wanted. */
    float *heads, *history;
    size_t channels;
    size_t z_col, a_col, b_col; /* In `projected`. */
} layer;

size_t qw_cpu_delta_scratch(void) {
    return sizeof(scratch) / sizeof(float);
}

float *qw_cpu_layer_state(const qw_cpu *cpu, size_t index) {
    return cpu->state + index * qw_shape_layer_state_bytes(cpu->base.shape) / sizeof(float);
}

/* Row i of the history followed by this pass's projections. */
static const float *conv_input(const layer *l, size_t i) {
    return i < QW_CONV_HISTORY ? l->history + i * l->channels
                               : qw_row(l->projected, i - QW_CONV_HISTORY);
}

static void convolve_head(const layer *l, size_t token, size_t head, float *out) {
    size_t col = head * QW_DELTA_DIM;
    const float *inputs[QW_CONV_WIDTH];
    for (size_t j = 0; j < QW_CONV_WIDTH; j++) inputs[j] = conv_input(l, token + j) + col;
    /* Rows are too far apart for the hardware to guess the next ones. */
    for (size_t i = 0; i < QW_DELTA_DIM && token + 2 < l->cpu->tokens; i += 16)
        __builtin_prefetch(qw_row(l->projected, token + 2) + col + i);
    l->cpu->kernels->convolve(out, inputs, l->weights->conv + col, l->channels);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void gather_token(const layer *l, size_t token, size_t head, scratch *s, size_t t) {
    const qw_shape *shape = l->cpu->base.shape;
    const qw_kernels *k = l->cpu->kernels;
    size_t key_head = qw_shape_key_head(shape, head);
    convolve_head(l, token, key_head, s->query[t]);
    convolve_head(l, token, shape->key_heads + key_head, s->key[t]);
    convolve_head(l, token, 2 * shape->key_heads + head, s->value[t]);
    k->normalize(s->query[t], s->query[t], NULL, QW_DELTA_DIM, 1, 1e-6F, 1 / sqrtf(QW_DELTA_DIM));
    k->normalize(s->key[t], s->key[t], NULL, QW_DELTA_DIM, 1, 1e-6F, 1);
    const float *row = qw_row(l->projected, token);
    float rate = softplus(row[l->a_col + head] + l->weights->dt_bias[head]);
    float decay = expf(l->weights->decay[head] * rate);
    /* Far below rounding, and it would make the state's products subnormal, which is slow. */
    s->decay[t] = decay < 0x1p-60F ? 0 : decay;
    s->beta[t] = 1 / (1 + expf(-row[l->b_col + head]));
    for (size_t i = 0; i < QW_DELTA_DIM; i += 16)
        __builtin_prefetch(row + l->z_col + head * QW_DELTA_DIM + i, 0, 2);
}

static void mix_head(void *context, size_t head, size_t thread) {
    const layer *l = context;
    const qw_cpu *cpu = l->cpu;
    scratch *s = (scratch *)qw_row(cpu->thread_scratch, thread);
    size_t col = head * QW_DELTA_DIM;
    float *state = l->heads + col * QW_DELTA_DIM;
    if (cpu->verifying) state = memcpy(s->state, state, sizeof s->state);
    for (size_t first = 0; first < cpu->tokens; first += RUN_TOKENS) {
        size_t count = qw_min(RUN_TOKENS, cpu->tokens - first);
        for (size_t t = 0; t < count; t++) gather_token(l, first + t, head, s, t);
        cpu->kernels->delta_rule(
            &(qw_delta_run){state, s->query[0], s->key[0], s->value[0], s->decay, s->beta, count});
        for (size_t t = 0; t < count && l->mixes; t++) {
            cpu->kernels->normalize(s->value[t], s->value[t], l->weights->norm, QW_DELTA_DIM,
                                    QW_DELTA_DIM, cpu->base.shape->norm_eps, 1);
            cpu->kernels->silu_gate(qw_row(cpu->input.floats, first + t) + col, s->value[t],
                                    qw_row(l->projected, first + t) + l->z_col + col, QW_DELTA_DIM);
            qw_cpu_commit_input(cpu, first + t, col, QW_DELTA_DIM);
        }
    }
}

static qw_rows record_of(const qw_cpu *cpu, size_t index) {
    return (qw_rows){qw_row(cpu->recorded, index * QW_CPU_VERIFIED), cpu->recorded.stride};
}

static void recur(qw_cpu *cpu, const qw_delta_weights *weights, size_t index, qw_rows projected,
                  bool mixes) {
    size_t heads = cpu->base.shape->value_heads;
    layer l = {cpu, weights, projected, mixes, .heads = qw_cpu_layer_state(cpu, index)};
    l.history = l.heads + heads * QW_DELTA_DIM * QW_DELTA_DIM;
    l.z_col = l.channels = weights->qkv.rows;
    l.a_col = l.z_col + weights->z.rows;
    l.b_col = l.a_col + qw_round_up(heads, QW_TILE_ROWS);
    qw_pool_run(cpu->pool, heads, mix_head, &l);
    for (size_t j = 0; j < QW_CONV_HISTORY && !cpu->verifying; j++)
        memcpy(l.history + j * l.channels, conv_input(&l, cpu->tokens + j),
               l.channels * sizeof(float));
    for (size_t t = 0; t < cpu->tokens && cpu->verifying; t++)
        memcpy(qw_row(record_of(cpu, index), t), qw_row(projected, t),
               (l.b_col + heads) * sizeof(float));
}

void qw_cpu_delta_net(qw_cpu *cpu, const qw_delta_weights *weights, size_t index) {
    const qw_matrix *matrices[] = {&weights->qkv, &weights->z, &weights->a, &weights->b};
    qw_cpu_project(cpu, matrices, QW_COUNT(matrices));
    recur(cpu, weights, index, cpu->projected, true);
    qw_cpu_project_back(cpu, &weights->out);
}

void qw_cpu_delta_commit(qw_cpu *cpu, const qw_delta_weights *weights, size_t index) {
    recur(cpu, weights, index, record_of(cpu, index), false);
}
