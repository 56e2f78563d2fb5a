/* Gated DeltaNet. Between the two projections, one task takes a segment's value head through
 * everything: convolution, recurrence, norm and gate. */
#include <math.h>

#include "backend/cpu/cpu.h"

/* Tokens per call of the recurrence. Their queries, keys and values stay in the second-level
 * cache, and every row of `projected` is still fetched only once. */
enum { RUN_TOKENS = 64 };

typedef struct {
    float query[RUN_TOKENS][QW_DELTA_DIM], key[RUN_TOKENS][QW_DELTA_DIM];
    float value[RUN_TOKENS][QW_DELTA_DIM];
    float decay[RUN_TOKENS], beta[RUN_TOKENS];
    float state[QW_DELTA_DIM * QW_DELTA_DIM]; /* A draft works on this copy of the head's. */
} scratch;

typedef struct {
    const qw_cpu *cpu;
    const qw_delta_weights *weights;
    size_t index;
    const qw_segment *segments;
    qw_rows projected;  /* A row per token: [convolution inputs | z | a | b]. */
    bool state_only;    /* No output is wanted. */
    size_t chain_index; /* Of the segments that run now. */
} layer;

/* One segment's part of a layer. */
typedef struct {
    const qw_cpu *cpu;
    const qw_delta_weights *weights;
    qw_rows projected;
    size_t tokens;
    float *heads, *history;
    size_t channels;
    size_t z_col, a_col, b_col; /* In `projected`. */
} recurrence;

size_t qw_cpu_delta_scratch(void) {
    return sizeof(scratch) / sizeof(float);
}

static recurrence recurrence_of(const layer *l, const qw_segment *segment) {
    const qw_shape *shape = l->cpu->base.shape;
    recurrence r = {l->cpu, l->weights, qw_rows_from(l->projected, segment->first_token),
                    segment->count, .heads = qw_cpu_layer_state(shape, segment->seq, l->index)};
    r.history = r.heads + shape->value_heads * QW_DELTA_DIM * QW_DELTA_DIM;
    r.z_col = r.channels = l->weights->qkv.rows;
    r.a_col = r.z_col + l->weights->z.rows;
    r.b_col = r.a_col + qw_round_up(shape->value_heads, QW_TILE_ROWS);
    return r;
}

/* Row i of the history followed by the segment's projections. */
static const float *conv_input(const recurrence *r, size_t i) {
    return i < QW_CONV_HISTORY ? r->history + i * r->channels
                               : qw_row(r->projected, i - QW_CONV_HISTORY);
}

static void convolve_head(const recurrence *r, size_t token, size_t head, float *out) {
    size_t col = head * QW_DELTA_DIM;
    const float *inputs[QW_CONV_WIDTH];
    for (size_t j = 0; j < QW_CONV_WIDTH; j++) inputs[j] = conv_input(r, token + j) + col;
    /* Rows are too far apart for the hardware to prefetch the next ones. */
    for (size_t i = 0; i < QW_DELTA_DIM && token + 2 < r->tokens; i += 16)
        __builtin_prefetch(qw_row(r->projected, token + 2) + col + i);
    r->cpu->kernels->convolve(out, inputs, r->weights->conv + col, r->channels);
}

static float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static void gather_token(const recurrence *r, size_t token, size_t head, scratch *s, size_t t) {
    const qw_shape *shape = r->cpu->base.shape;
    const qw_kernels *k = r->cpu->kernels;
    size_t key_head = qw_shape_key_head(shape, head);
    convolve_head(r, token, key_head, s->query[t]);
    convolve_head(r, token, shape->key_heads + key_head, s->key[t]);
    convolve_head(r, token, 2 * shape->key_heads + head, s->value[t]);
    k->normalize(s->query[t], s->query[t], NULL, QW_DELTA_DIM, 1, 1e-6F, 1 / sqrtf(QW_DELTA_DIM));
    k->normalize(s->key[t], s->key[t], NULL, QW_DELTA_DIM, 1, 1e-6F, 1);
    const float *row = qw_row(r->projected, token);
    float rate = softplus(row[r->a_col + head] + r->weights->dt_bias[head]);
    float decay = expf(r->weights->decay[head] * rate);
    /* Far below rounding, and it would make the state's products subnormal, which is slow. */
    s->decay[t] = decay < 0x1p-60F ? 0 : decay;
    s->beta[t] = 1 / (1 + expf(-row[r->b_col + head]));
    for (size_t i = 0; i < QW_DELTA_DIM; i += 16)
        __builtin_prefetch(row + r->z_col + head * QW_DELTA_DIM + i, 0, 2);
}

/* Copies part of the segment's state to the same place in its snapshot. */
static void copy_to_snapshot(const layer *l, const qw_segment *segment, const float *part,
                             size_t floats) {
    if (!segment->snapshot) return;
    const qw_shape *shape = l->cpu->base.shape;
    ptrdiff_t at = part - qw_cpu_layer_state(shape, segment->seq, l->index);
    memcpy(qw_cpu_layer_state(shape, segment->snapshot, l->index) + at, part,
           floats * sizeof *part);
}

static void mix_head(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_cpu *cpu = l->cpu;
    size_t head = task % cpu->base.shape->value_heads;
    const qw_segment *segment = &l->segments[task / cpu->base.shape->value_heads];
    if (segment->chain_index != l->chain_index) return;
    recurrence r = recurrence_of(l, segment);
    scratch *s = (scratch *)qw_row(cpu->thread_scratch, thread);
    size_t col = head * QW_DELTA_DIM;
    float *state = r.heads + col * QW_DELTA_DIM;
    if (segment->is_draft) state = memcpy(s->state, state, sizeof s->state);
    for (size_t first = 0; first < r.tokens; first += RUN_TOKENS) {
        size_t count = qw_min(RUN_TOKENS, r.tokens - first);
        for (size_t t = 0; t < count; t++) gather_token(&r, first + t, head, s, t);
        cpu->kernels->delta_rule(
            &(qw_delta_run){state, s->query[0], s->key[0], s->value[0], s->decay, s->beta, count});
        for (size_t t = 0; t < count && !l->state_only; t++) {
            size_t token = segment->first_token + first + t;
            cpu->kernels->normalize(s->value[t], s->value[t], l->weights->norm, QW_DELTA_DIM,
                                    QW_DELTA_DIM, cpu->base.shape->norm_eps, 1);
            (cpu->base.shape->sigmoid_output_gate ? cpu->kernels->sigmoid_gate
                                                  : cpu->kernels->silu_gate)(
                qw_row(cpu->input.floats, token) + col, s->value[t],
                qw_row(l->projected, token) + r.z_col + col, QW_DELTA_DIM);
            qw_cpu_quantize_input(cpu, token, col, QW_DELTA_DIM);
        }
    }
    copy_to_snapshot(l, segment, state, QW_COUNT(s->state));
}

/* A row per token of the draft. */
static qw_rows records_of(const qw_cpu *cpu, size_t index, const qw_segment *draft) {
    return qw_rows_from(cpu->drafts.projected, index * QW_CPU_DECODE_TOKENS + draft->first_record);
}

/* Moves the convolution's history on, or records a draft. Heads share the history, so this must
 * wait for all of them. */
static void finish_segment(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_segment *segment = &l->segments[task];
    if (segment->chain_index != l->chain_index) return;
    recurrence r = recurrence_of(l, segment);
    if (segment->is_draft) {
        for (size_t t = 0; t < r.tokens; t++)
            memcpy(qw_row(records_of(l->cpu, l->index, segment), t), qw_row(r.projected, t),
                   (r.b_col + l->cpu->base.shape->value_heads) * sizeof(float));
        return;
    }
    for (size_t j = 0; j < QW_CONV_HISTORY; j++)
        memcpy(r.history + j * r.channels, conv_input(&r, r.tokens + j),
               r.channels * sizeof(float));
    copy_to_snapshot(l, segment, r.history, QW_CONV_HISTORY * r.channels);
}

/* Segments of different sequences run side by side, and those of one sequence in order. */
static void recur(layer l, size_t segment_count) {
    size_t last = 0;
    for (size_t i = 0; i < segment_count; i++) last = qw_max(last, l.segments[i].chain_index);
    for (l.chain_index = 0; l.chain_index <= last; l.chain_index++) {
        qw_pool_run(l.cpu->pool, segment_count * l.cpu->base.shape->value_heads, mix_head, &l);
        qw_pool_run(l.cpu->pool, segment_count, finish_segment, &l);
    }
}

void qw_cpu_delta_net(qw_cpu *cpu, const qw_delta_weights *weights, size_t index) {
    const qw_matrix *matrices[] = {&weights->qkv, &weights->z, &weights->a, &weights->b};
    qw_cpu_project(cpu, matrices, QW_COUNT(matrices));
    recur((layer){cpu, weights, index, cpu->pass.segments, cpu->projected, .state_only = false},
          cpu->pass.segment_count);
    qw_cpu_project_back(cpu, &weights->out);
}

void qw_cpu_delta_commit(const qw_cpu *cpu, const qw_delta_weights *weights, size_t index,
                         const qw_segment *draft, size_t count) {
    qw_segment kept = {.seq = draft->seq, .count = count};
    recur((layer){cpu, weights, index, &kept, records_of(cpu, index, draft), .state_only = true},
          1);
}
