/* Qwen4's n-gram layer, which adds a gated embedding and its dilated convolution to the streams. */
#include <math.h>

#include "backend/cpu/cpu.h"

/* Some tokens' inputs to the convolution, and the history before them. */
typedef struct {
    const qw_cpu *cpu;
    float *history;
    qw_rows inputs, streams;
} convolution;

void qw_cpu_prefetch_ngrams(qw_cpu *cpu) {
    for (size_t t = 0; t < cpu->pass.tokens; t++) {
        const qw_segment *segment = qw_cpu_segment_of(cpu, t);
        cpu->ngram_rows[t] = qw_token_log_ngrams(&segment->seq->log, cpu->weights,
                                                 segment->kv_row + t - segment->first_token);
    }
    qw_table_prefetch(cpu->weights->table, cpu->pool, cpu->ngram_rows, cpu->pass.tokens);
}

static void begin_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    qw_cpu_fold_residual(cpu, t);
    qw_cpu_quantize_input(cpu, t, 0, cpu->weights->ngram.key.cols);
}

static float dot(const float *a, const float *b, size_t n) {
    float lanes[QW_TILE_ROWS] = {0};
    for (size_t i = 0; i < n; i += QW_TILE_ROWS)
        for (size_t j = 0; j < QW_TILE_ROWS; j++) lanes[j] += a[i + j] * b[i + j];
    float sum = 0;
    for (size_t j = 0; j < QW_TILE_ROWS; j++) sum += lanes[j];
    return sum;
}

/* Adds the gated value to each stream, and leaves the convolution's input in place of the keys. */
static void gate_value(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    const qw_ngram_weights *w = &cpu->weights->ngram;
    size_t hidden = cpu->base.shape->hidden;
    float *query = qw_row(cpu->input.floats, t);
    const float *value = qw_row(cpu->projected, t) + w->key.rows;
    for (size_t at = 0; at < w->key.rows; at += hidden) {
        float *key = qw_row(cpu->projected, t) + at;
        float *stream = qw_row(cpu->streams, t) + at;
        qw_cpu_normalize_row(cpu, key, key, w->key_norm + at);
        qw_cpu_normalize_row(cpu, query, stream, w->query_norm + at);
        float match = dot(key, query, hidden) / sqrtf((float)hidden);
        float root = match == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(match), 1e-6F)), match);
        float share = 1 / (1 + expf(-root));
        for (size_t i = 0; i < hidden; i++) key[i] = share * value[i];
        cpu->kernels->blend(stream, 1, key, 1, hidden);
        qw_cpu_normalize_row(cpu, key, key, w->conv_norm + at);
    }
}

/* Row i of the history followed by the inputs. */
static const float *conv_input(const convolution *c, size_t i) {
    return i < QW_NGRAM_HISTORY ? c->history + i * qw_shape_residual_width(c->cpu->base.shape)
                                : qw_row(c->inputs, i - QW_NGRAM_HISTORY);
}

/* The kernel takes QW_DELTA_DIM channels, which divides four times any hidden size. */
static void convolve_token(void *context, size_t t, size_t thread) {
    const convolution *c = context;
    const qw_cpu *cpu = c->cpu;
    size_t width = qw_shape_residual_width(cpu->base.shape);
    for (size_t at = 0; at < width; at += QW_DELTA_DIM) {
        const float *inputs[QW_CONV_WIDTH];
        float out[QW_DELTA_DIM];
        for (size_t j = 0; j < QW_CONV_WIDTH; j++)
            inputs[j] = conv_input(c, t + j * QW_NGRAM_ORDER) + at;
        cpu->kernels->convolve(out, inputs, cpu->weights->ngram.conv + at, width);
        cpu->kernels->blend(qw_row(c->streams, t) + at, 1, out, 1, QW_DELTA_DIM);
    }
}

static void advance_history(const convolution *c, size_t count) {
    size_t width = qw_shape_residual_width(c->cpu->base.shape);
    for (size_t i = 0; i < QW_NGRAM_HISTORY; i++)
        memcpy(c->history + i * width, conv_input(c, count + i), width * sizeof(float));
}

static void convolve_segment(const qw_cpu *cpu, const qw_segment *segment) {
    const qw_shape *s = cpu->base.shape;
    size_t row_bytes = qw_shape_residual_width(s) * sizeof(float);
    convolution c = {cpu, qw_cpu_ngram_history(s, segment->seq),
                     qw_rows_from(cpu->projected, segment->first_token),
                     qw_rows_from(cpu->streams, segment->first_token)};
    qw_pool_run(cpu->pool, segment->count, convolve_token, &c);
    for (size_t t = 0; segment->is_draft && t < segment->count; t++)
        memcpy(qw_row(cpu->drafts.ngram_inputs, segment->first_record + t), qw_row(c.inputs, t),
               row_bytes);
    if (!segment->is_draft) advance_history(&c, segment->count);
    if (segment->snapshot)
        memcpy(qw_cpu_ngram_history(s, segment->snapshot), c.history, QW_NGRAM_HISTORY * row_bytes);
}

qw_status qw_cpu_add_ngrams(qw_cpu *cpu, qw_error *err) {
    const qw_matrix *matrices[] = {&cpu->weights->ngram.key, &cpu->weights->ngram.value};
    QW_TRY(qw_table_gather(cpu->weights->table, cpu->pool, cpu->ngram_rows, cpu->pass.tokens,
                           cpu->input.floats.data, cpu->input.floats.stride, err));
    qw_pool_run(cpu->pool, cpu->pass.tokens, begin_token, cpu);
    qw_cpu_project(cpu, matrices, QW_COUNT(matrices));
    qw_pool_run(cpu->pool, cpu->pass.tokens, gate_value, cpu);
    for (size_t i = 0; i < cpu->pass.segment_count; i++)
        convolve_segment(cpu, &cpu->pass.segments[i]);
    return QW_OK;
}

void qw_cpu_ngram_commit(const qw_cpu *cpu, const qw_segment *draft, size_t count) {
    advance_history(&(convolution){cpu, qw_cpu_ngram_history(cpu->base.shape, draft->seq),
                                   qw_rows_from(cpu->drafts.ngram_inputs, draft->first_record)},
                    count);
}
