/* The multi-token prediction layer. It has KV of its own, whose row i comes from token i and the
 * model's output before that token. Filling a row needs none of the layer's attention or FFN. */
#include "backend/cpu/cpu.h"

static_assert(QW_CPU_DECODE_TOKENS <= QW_CPU_HEAD_ROWS, "all guesses share one product");

/* Its KV follows that of the model's own layers. */
static size_t kv_index(const qw_cpu *cpu) {
    return qw_shape_attention_layers(cpu->base.shape);
}

static void copy_output(const qw_cpu *cpu, float *to, const float *from) {
    memcpy(to, from, qw_shape_residual_width(cpu->base.shape) * sizeof *to);
}

/* The input is the token's embedding beside the output before it. With streams, the output
 * waits in `projected` for products of its own. */
static void join_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    const qw_mtp_weights *w = &cpu->weights->mtp;
    const qw_segment *segment = qw_cpu_segment_of(cpu, t);
    size_t width = cpu->base.shape->hidden;
    const float *output =
        t == segment->first_token ? segment->previous_output : qw_row(qw_cpu_outputs(cpu), t - 1);
    float *row = qw_row(cpu->input.floats, t);
    qw_cpu_embed_token(cpu, t, row);
    qw_cpu_normalize_row(cpu, row, row, w->embedding_norm);
    const qw_shape *s = cpu->base.shape;
    size_t all = qw_shape_residual_width(s);
    cpu->kernels->normalize(s->stream_rank ? qw_row(cpu->projected, t) : row + width, output,
                            w->hidden_norm, all, (float)all, s->norm_eps, 1);
    qw_cpu_quantize_input(cpu, t, 0, s->stream_rank ? width : 2 * width);
}

typedef struct {
    const qw_cpu *cpu;
    size_t stream;
} joining;

/* Folds in the last product, which all streams share at first, and readies the next one. */
static void join_stream(void *context, size_t t, size_t thread) {
    const joining *j = context;
    const qw_cpu *cpu = j->cpu;
    size_t width = cpu->base.shape->hidden;
    if (j->stream == 0) qw_cpu_clear_streams(cpu, t);
    qw_cpu_fold_residual(cpu, t);
    for (size_t s = 0; s < QW_STREAMS; s++)
        qw_row(cpu->shares, t)[s] = s == j->stream ? 1.0f : 0.0f;
    memcpy(qw_row(cpu->input.floats, t), qw_row(cpu->projected, t) + j->stream * width,
           width * sizeof(float));
    qw_cpu_quantize_input(cpu, t, 0, width);
}

/* Turns the joined input into the layer's residual, and normalises that for its attention. */
static void enter_layer(qw_cpu *cpu) {
    const qw_mtp_weights *w = &cpu->weights->mtp;
    memset(cpu->residual.data, 0, cpu->pass.tokens * cpu->residual.stride * sizeof(float));
    bool streams = cpu->base.shape->stream_rank > 0;
    qw_cpu_project_back(cpu, streams ? &w->join_embedding : &w->join);
    for (joining j = {cpu}; streams && j.stream < QW_STREAMS; j.stream++) {
        qw_pool_run(cpu->pool, cpu->pass.tokens, join_stream, &j);
        qw_cpu_project_back(cpu, &w->join_stream);
    }
    qw_cpu_begin_block(cpu, w->layer.mixer_norm, &w->layer.mixer_gate);
}

static void apply_final_norm(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    qw_cpu_normalize_row(cpu, qw_row(cpu->residual, t), qw_row(cpu->residual, t),
                         cpu->weights->final_norm);
}

static void keep_outputs(const qw_cpu *cpu, const qw_segment *segment) {
    qw_rows outputs = qw_rows_from(qw_cpu_outputs(cpu), segment->first_token);
    if (segment->is_draft) {
        for (size_t t = 0; t < segment->count; t++)
            copy_output(cpu, qw_row(cpu->drafts.outputs, segment->first_record + t),
                        qw_row(outputs, t));
        return;
    }
    const float *last = qw_row(outputs, segment->count - 1);
    copy_output(cpu, qw_cpu_last_output(cpu->base.shape, segment->seq), last);
    if (segment->snapshot)
        copy_output(cpu, qw_cpu_last_output(cpu->base.shape, segment->snapshot), last);
}

void qw_cpu_update_mtp(qw_cpu *cpu) {
    if (!cpu->base.shape->stream_rank)
        qw_pool_run(cpu->pool, cpu->pass.tokens, apply_final_norm, cpu);
    qw_pool_run(cpu->pool, cpu->pass.tokens, join_token, cpu);
    for (size_t i = 0; i < cpu->pass.segment_count; i++) keep_outputs(cpu, &cpu->pass.segments[i]);
    enter_layer(cpu);
    qw_cpu_store_kv(cpu, &cpu->weights->mtp.layer.attention, kv_index(cpu));
}

/* Makes token number `round` of every guess that asks for so many, and returns false if none does.
 * Guessing drops the drafts, so their rows of outputs carry the layer's own to the next round. */
static bool guess_round(qw_cpu *cpu, const qw_guess *guesses, size_t count, size_t round) {
    const qw_mtp_weights *w = &cpu->weights->mtp;
    const qw_shape *s = cpu->base.shape;
    qw_head_target targets[QW_CPU_DECODE_TOKENS];
    float *outputs[QW_CPU_DECODE_TOKENS];
    size_t active = 0;
    qw_cpu_clear_pass(cpu);
    for (size_t i = 0; i < count; i++) {
        const qw_guess *g = &guesses[i];
        if (round >= g->count) continue;
        qw_cpu_seq *seq = (qw_cpu_seq *)g->seq;
        size_t kv_row = seq->base.length + round;
        assert(g->first_row <= seq->base.length);
        outputs[active] = qw_row(cpu->drafts.outputs, i);
        qw_segment segment = {.seq = seq,
                              .tokens = round ? &g->out[round - 1] : &g->token,
                              .count = 1,
                              .kv_row = kv_row,
                              .position = g->position + round,
                              .window = {.recent = kv_row + 1 - g->first_row}};
        segment.previous_output = round ? outputs[active] : qw_cpu_last_output(s, seq);
        qw_cpu_add_segment(cpu, segment);
        targets[active++] =
            (qw_head_target){g->logits ? g->logits + round * s->vocab : NULL, &g->out[round]};
    }
    if (active == 0) return false;
    qw_cpu_prepare_rotation(cpu);
    qw_pool_run(cpu->pool, active, join_token, cpu);
    enter_layer(cpu);
    qw_cpu_attention(cpu, &w->layer.attention, kv_index(cpu));
    qw_cpu_feed_forward(cpu, &w->layer);
    qw_cpu_begin_block(cpu, w->final_norm, &w->final_gate);
    for (size_t t = 0; t < active; t++)
        copy_output(cpu, outputs[t], qw_row(s->stream_rank ? cpu->streams : cpu->input.floats, t));
    qw_cpu_project_head(cpu, targets, active);
    return true;
}

void qw_cpu_guess_tokens(qw_cpu *cpu, const qw_guess *guesses, size_t count) {
    size_t round = 0;
    while (guess_round(cpu, guesses, count, round)) round++;
}
