/* The pass through the layers, for tokens that are fed and for drafts. */
#include <math.h>

#include "backend/cpu/cpu.h"

typedef struct {
    const qw_cpu *cpu;
    const qw_token *tokens;
    const float *norm;
} per_token;

static void embed_token(void *context, size_t t, size_t thread) {
    const per_token *p = context;
    qw_matrix_row(&p->cpu->weights->embedding, (size_t)p->tokens[t], qw_row(p->cpu->residual, t));
}

void qw_cpu_normalize_row(const qw_cpu *cpu, float *out, const float *x, const float *norm) {
    const qw_shape *s = cpu->base.shape;
    cpu->kernels->normalize(out, x, norm, s->hidden, (float)s->hidden, s->norm_eps, 1);
}

static void normalize_token(void *context, size_t t, size_t thread) {
    const per_token *p = context;
    const qw_cpu *cpu = p->cpu;
    qw_cpu_normalize_row(cpu, qw_row(cpu->input.floats, t), qw_row(cpu->residual, t), p->norm);
    qw_cpu_commit_input(cpu, t, 0, cpu->base.shape->hidden);
}

void qw_cpu_normalize(qw_cpu *cpu, const float *norm) {
    qw_pool_run(cpu->pool, cpu->tokens, normalize_token, &(per_token){.cpu = cpu, .norm = norm});
}

static void activate_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    size_t width = cpu->base.shape->ffn;
    const float *gate = qw_row(cpu->projected, t);
    float *hidden = qw_row(cpu->input.floats, t);
    cpu->kernels->silu_gate(hidden, gate + width, gate, width);
    if (cpu->base.shape->experts) {
        float share = 1 / (1 + expf(-gate[2 * width]));
        for (size_t i = 0; i < width; i++) hidden[i] *= share;
    }
    qw_cpu_commit_input(cpu, t, 0, width);
}

void qw_cpu_feed_forward(qw_cpu *cpu, const qw_layer *layer) {
    const qw_shape *s = cpu->base.shape;
    const qw_matrix *matrices[] = {&layer->gate, &layer->up, &layer->experts.shared_gate,
                                   &layer->experts.router};
    qw_cpu_normalize(cpu, layer->ffn_norm);
    qw_cpu_project(cpu, matrices, s->experts ? 4 : 2);
    if (s->experts) qw_cpu_experts(cpu, &layer->experts, 2 * s->ffn + QW_TILE_ROWS);
    qw_pool_run(cpu->pool, cpu->tokens, activate_token, cpu);
    qw_cpu_project_back(cpu, &layer->down);
}

void qw_cpu_begin_pass(qw_cpu *cpu, size_t position, size_t tokens) {
    cpu->position = position;
    cpu->tokens = tokens;
    qw_cpu_prepare_rotation(cpu);
}

/* Without `needs_output`, the last layer's FFN feeds nothing and is left out. */
static void run_layers(qw_cpu *cpu, const qw_token *tokens, bool needs_output) {
    const qw_shape *s = cpu->base.shape;
    qw_pool_run(cpu->pool, cpu->tokens, embed_token, &(per_token){.cpu = cpu, .tokens = tokens});
    for (size_t i = 0, attended = 0; i < s->layers; i++) {
        const qw_layer *layer = &cpu->weights->layers[i];
        qw_cpu_normalize(cpu, layer->mixer_norm);
        if (s->attends[i])
            qw_cpu_attention(cpu, &layer->attention, &cpu->kv, attended++, cpu->window);
        else
            qw_cpu_delta_net(cpu, &layer->delta, i - attended);
        if (needs_output || i + 1 < s->layers) qw_cpu_feed_forward(cpu, layer);
    }
}

/* The logits of the pass's tokens from `first` on. */
static void score(qw_cpu *cpu, size_t first, float *logits) {
    size_t vocab = cpu->base.shape->vocab;
    for (; first < cpu->tokens; first += QW_CPU_VERIFIED) {
        size_t count = qw_min(QW_CPU_VERIFIED, cpu->tokens - first);
        for (size_t t = first; t < first + count; t++)
            normalize_token(&(per_token){.cpu = cpu, .norm = cpu->weights->final_norm}, t, 0);
        bool direct = vocab % QW_TILE_ROWS == 0;
        qw_cpu_project_head(cpu, first, count, direct ? (qw_rows){logits, vocab} : cpu->logits);
        for (size_t i = 0; i < count && !direct; i++)
            memcpy(logits + i * vocab, qw_row(cpu->logits, i), vocab * sizeof *logits);
        logits += count * vocab;
    }
}

qw_status qw_cpu_forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    assert(backend->length + count <= backend->capacity);
    for (size_t done = 0; done < count; done += cpu->tokens) {
        qw_cpu_begin_pass(cpu, backend->length, qw_min(backend->best_batch, count - done));
        bool score_last = want == QW_LOGITS_LAST && done + cpu->tokens == count;
        run_layers(cpu, tokens + done, score_last || want == QW_LOGITS_ALL || backend->mtp);
        if (score_last) score(cpu, cpu->tokens - 1, logits);
        if (want == QW_LOGITS_ALL) score(cpu, 0, logits + done * backend->shape->vocab);
        if (backend->mtp) qw_cpu_follow_pass(cpu, tokens + done);
        if (!cpu->verifying) backend->length += cpu->tokens;
    }
    return QW_OK;
}

/* The draft's rows of KV lie beyond `length`, where nothing reads them. */
qw_status qw_cpu_verify(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                        qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    assert(count > 0 && count <= QW_CPU_VERIFIED);
    cpu->verifying = true;
    qw_status st = qw_cpu_forward(backend, tokens, count, QW_LOGITS_ALL, logits, err);
    cpu->verifying = false;
    return st;
}

qw_status qw_cpu_commit(qw_backend *backend, size_t count, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    const qw_shape *s = backend->shape;
    assert(cpu->position == backend->length && count <= cpu->tokens);
    if (count == 0) return QW_OK;
    cpu->tokens = count;
    for (size_t i = 0, index = 0; i < s->layers; i++)
        if (!s->attends[i]) qw_cpu_delta_commit(cpu, &cpu->weights->layers[i].delta, index++);
    if (backend->mtp) qw_cpu_keep_output(cpu, count - 1);
    backend->length += count;
    return QW_OK;
}
