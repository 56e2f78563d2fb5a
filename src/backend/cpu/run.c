/* Packs a batch of spans into passes, and takes each pass through the layers. */
#include "backend/cpu/cpu.h"

/* A pass's rows of logits, collected so that they share a read of the output head. */
typedef struct {
    qw_head_target targets[QW_CPU_HEAD_ROWS];
    size_t tokens[QW_CPU_HEAD_ROWS]; /* In the pass. */
    size_t count;
    qw_cpu *cpu;
} wanted_rows;

static void normalize_wanted(void *context, size_t row, size_t thread) {
    const wanted_rows *wanted = context;
    const qw_cpu *cpu = wanted->cpu;
    float *input = qw_row(cpu->input.floats, row);
    const float *residual = qw_row(cpu->residual, wanted->tokens[row]);
    if (cpu->base.shape->stream_rank)
        memcpy(input, residual, cpu->base.shape->hidden * sizeof *input);
    else
        qw_cpu_normalize_row(cpu, input, residual, cpu->weights->final_norm);
    qw_cpu_quantize_input(cpu, row, 0, cpu->base.shape->hidden);
}

static void compute_wanted(wanted_rows *wanted) {
    if (wanted->count == 0) return;
    qw_pool_run(wanted->cpu->pool, wanted->count, normalize_wanted, wanted);
    qw_cpu_project_head(wanted->cpu, wanted->targets, wanted->count);
    wanted->count = 0;
}

static void compute_logits(qw_cpu *cpu) {
    wanted_rows wanted = {.cpu = cpu};
    for (size_t i = 0; i < cpu->pass.segment_count; i++) {
        const qw_segment *segment = &cpu->pass.segments[i];
        for (size_t row = 0; row < segment->logit_rows; row++) {
            wanted.tokens[wanted.count] =
                segment->first_token + segment->count - segment->logit_rows + row;
            wanted.targets[wanted.count++] =
                (qw_head_target){.logits = segment->logits + row * cpu->base.shape->vocab};
            if (wanted.count == QW_CPU_HEAD_ROWS) compute_wanted(&wanted);
        }
    }
    compute_wanted(&wanted);
}

static bool needs_output(const qw_cpu *cpu) {
    for (size_t i = 0; i < cpu->pass.segment_count; i++)
        if (cpu->pass.segments[i].logit_rows > 0) return true;
    return cpu->base.has_mtp;
}

static void embed_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    qw_cpu_embed_token(cpu, t, qw_row(cpu->residual, t));
    if (cpu->base.shape->stream_rank) qw_cpu_clear_streams(cpu, t);
}

/* Leaves the head's input in the residual, since the wanted rows are about to be gathered. */
static void apply_final_gate(qw_cpu *cpu) {
    qw_cpu_begin_block(cpu, cpu->weights->final_norm, &cpu->weights->final_gate);
    for (size_t t = 0; t < cpu->pass.tokens; t++)
        memcpy(qw_row(cpu->residual, t), qw_row(cpu->input.floats, t),
               cpu->base.shape->hidden * sizeof(float));
}

static qw_status run_pass(qw_cpu *cpu, qw_error *err) {
    const qw_shape *s = cpu->base.shape;
    if (s->ngram.width) qw_cpu_prefetch_ngrams(cpu);
    qw_cpu_prepare_rotation(cpu);
    qw_pool_run(cpu->pool, cpu->pass.tokens, embed_token, cpu);
    for (size_t i = 0, attended = 0; i < s->layers; i++) {
        const qw_layer *layer = &cpu->weights->layers[i];
        if (s->ngram.width && i == s->ngram.layer) QW_TRY(qw_cpu_add_ngrams(cpu, err));
        qw_cpu_begin_block(cpu, layer->mixer_norm, &layer->mixer_gate);
        if (s->attends[i])
            qw_cpu_attention(cpu, &layer->attention, attended++);
        else
            qw_cpu_delta_net(cpu, &layer->delta, i - attended);
        /* The last layer's FFN feeds only the output. */
        if (i + 1 < s->layers || needs_output(cpu)) qw_cpu_feed_forward(cpu, layer);
    }
    if (s->stream_rank && needs_output(cpu)) apply_final_gate(cpu);
    compute_logits(cpu);
    if (cpu->base.has_mtp) qw_cpu_update_mtp(cpu);
    /* A draft's KV stays beyond its sequence's length, where nothing else reads it. */
    for (size_t i = 0; i < cpu->pass.segment_count; i++) {
        const qw_segment *segment = &cpu->pass.segments[i];
        if (!segment->is_draft) qw_cpu_seq_append(segment->seq, segment->count);
    }
    return QW_OK;
}

/* `count` of the span's tokens, after the `done` that earlier passes have run. */
static qw_segment segment_of(const qw_cpu *cpu, const qw_span *span, size_t done, size_t count) {
    qw_cpu_seq *seq = (qw_cpu_seq *)span->seq;
    bool in_image = span->image.embeddings != NULL;
    qw_segment segment = {.seq = seq,
                          .tokens = in_image ? NULL : span->tokens + done,
                          .count = count,
                          .kv_row = seq->base.length,
                          .position = span->position + (in_image ? 0 : done),
                          .image = qw_image_span_from(span->image, done, cpu->base.shape->hidden),
                          .window = span->window,
                          .previous_output = qw_cpu_last_output(cpu->base.shape, seq),
                          .logits = span->logits};
    if (done + count == span->count) segment.snapshot = (qw_cpu_seq *)span->snapshot;
    if (span->logits && span->want == QW_LOGITS_ALL) {
        segment.logits += done * cpu->base.shape->vocab;
        segment.logit_rows = count;
    }
    if (span->logits && span->want == QW_LOGITS_LAST)
        segment.logit_rows = done + count == span->count;
    return segment;
}

/* Makes a segment continue the last one of its sequence in the pass, if there is one. */
static qw_segment chained(const qw_cpu *cpu, qw_segment segment) {
    for (size_t i = cpu->pass.segment_count; i-- > 0;) {
        const qw_segment *before = &cpu->pass.segments[i];
        if (before->seq != segment.seq) continue;
        segment.chain_index = before->chain_index + 1;
        segment.kv_row = before->kv_row + before->count;
        segment.previous_output =
            qw_row(qw_cpu_outputs(cpu), before->first_token + before->count - 1);
        break;
    }
    return segment;
}

static void add_decode_spans(qw_cpu *cpu, const qw_span *spans, size_t count) {
    size_t tokens = 0;
    for (const qw_span *span = spans; span < spans + count; span++) {
        if (span->phase != QW_DECODE) continue;
        qw_segment segment = segment_of(cpu, span, 0, span->count);
        segment.is_draft = span->count > 1;
        segment.first_record = tokens;
        tokens += span->count;
        assert(span->count <= QW_CPU_MAX_DRAFT && tokens <= QW_CPU_DECODE_TOKENS);
        qw_cpu_add_segment(cpu, segment);
        if (segment.is_draft) cpu->drafts.segments[cpu->drafts.count++] = segment;
    }
}

/* The first pass takes every decode span. Prefill tokens fill that pass and as many more as they
 * need. */
qw_status qw_cpu_run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    cpu->drafts.count = 0;
    qw_cpu_clear_pass(cpu);
    add_decode_spans(cpu, spans, count);
    size_t room = backend->best_prefill;
    for (const qw_span *span = spans; span < spans + count; span++)
        for (size_t done = 0; span->phase == QW_PREFILL && done < span->count;) {
            size_t taken = qw_min(room, span->count - done);
            qw_cpu_add_segment(cpu, chained(cpu, segment_of(cpu, span, done, taken)));
            done += taken;
            room -= taken;
            if (room > 0) continue;
            QW_TRY(run_pass(cpu, err));
            qw_cpu_clear_pass(cpu);
            room = backend->best_prefill;
        }
    return cpu->pass.tokens > 0 ? run_pass(cpu, err) : QW_OK;
}

qw_status qw_cpu_commit(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err) {
    const qw_cpu *cpu = (qw_cpu *)backend;
    const qw_shape *s = backend->shape;
    if (count == 0) return QW_OK;
    const qw_segment *draft = cpu->drafts.segments;
    const qw_segment *end = draft + cpu->drafts.count;
    while (draft < end && &draft->seq->base != seq) draft++;
    assert(draft < end && draft->kv_row == seq->length && count <= draft->count);
    for (size_t i = 0, index = 0; i < s->layers; i++)
        if (!s->attends[i])
            qw_cpu_delta_commit(cpu, &cpu->weights->layers[i].delta, index++, draft, count);
    if (backend->has_mtp)
        memcpy(qw_cpu_last_output(s, draft->seq),
               qw_row(cpu->drafts.outputs, draft->first_record + count - 1),
               qw_shape_residual_width(s) * sizeof(float));
    if (s->ngram.width) qw_cpu_ngram_commit(cpu, draft, count);
    qw_cpu_seq_append(draft->seq, count);
    return QW_OK;
}

qw_status qw_cpu_guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    assert(backend->has_mtp && count <= QW_CPU_DECODE_TOKENS);
    cpu->drafts.count = 0;
    qw_cpu_guess_tokens(cpu, guesses, count);
    return QW_OK;
}
