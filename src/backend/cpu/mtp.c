/* The multi-token prediction layer. It has KV of its own, whose row i comes from token i and the
 * model's output before that token. Filling a row needs none of the layer's attention or FFN. */
#include <string.h>

#include "backend/cpu/cpu.h"

typedef struct {
    const qw_cpu *cpu;
    const qw_token *tokens;
    const float *before; /* The output before the first token; the others' are in the residual. */
} joining;

static void join_token(void *context, size_t t, size_t thread) {
    const joining *j = context;
    const qw_mtp_weights *w = &j->cpu->weights->mtp;
    size_t width = j->cpu->base.shape->hidden;
    float *row = qw_row(j->cpu->input.floats, t);
    qw_matrix_row(&j->cpu->weights->embedding, (size_t)j->tokens[t], row);
    qw_cpu_normalize_row(j->cpu, row, row, w->embedding_norm);
    qw_cpu_normalize_row(j->cpu, row + width, t ? qw_row(j->cpu->residual, t - 1) : j->before,
                         w->hidden_norm);
    qw_cpu_commit_input(j->cpu, t, 0, 2 * width);
}

/* Leaves the layer's input in the residual, and that normalised as the next product's. */
static void enter_layer(qw_cpu *cpu, const qw_token *tokens, const float *before) {
    const qw_mtp_weights *w = &cpu->weights->mtp;
    qw_pool_run(cpu->pool, cpu->tokens, join_token, &(joining){cpu, tokens, before});
    memset(cpu->residual.data, 0, cpu->tokens * cpu->residual.stride * sizeof(float));
    qw_cpu_project_back(cpu, &w->join);
    qw_cpu_normalize(cpu, w->layer.mixer_norm);
}

static void finish_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    qw_cpu_normalize_row(cpu, qw_row(cpu->residual, t), qw_row(cpu->residual, t),
                         cpu->weights->final_norm);
}

void qw_cpu_follow_pass(qw_cpu *cpu, const qw_token *tokens) {
    size_t bytes = cpu->base.shape->hidden * sizeof(float);
    qw_pool_run(cpu->pool, cpu->tokens, finish_token, cpu);
    for (size_t t = cpu->verifying ? 0 : cpu->tokens - 1; t < cpu->tokens; t++)
        memcpy(qw_row(cpu->mtp.outputs, cpu->verifying ? t : 0), qw_row(cpu->residual, t), bytes);
    enter_layer(cpu, tokens, cpu->mtp.output);
    qw_cpu_remember(cpu, &cpu->weights->mtp.layer.attention, &cpu->mtp.kv);
    if (!cpu->verifying) qw_cpu_keep_output(cpu, 0);
}

void qw_cpu_keep_output(qw_cpu *cpu, size_t token) {
    memcpy(cpu->mtp.output, qw_row(cpu->mtp.outputs, token),
           cpu->base.shape->hidden * sizeof(float));
}

static qw_token best_of(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (logits[i] > logits[best]) best = i;
    return (qw_token)best;
}

static qw_status guess(qw_backend *backend, qw_token token, size_t first_row, size_t count,
                       qw_token *out, float *logits, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    const qw_mtp_weights *w = &cpu->weights->mtp;
    const qw_shape *s = backend->shape;
    assert(backend->length + count <= backend->capacity && first_row <= backend->length);
    float *own_output = qw_row(cpu->mtp.outputs, 0);
    for (size_t i = 0; i < count; i++) {
        qw_cpu_begin_pass(cpu, backend->length + i, 1);
        enter_layer(cpu, &token, i ? own_output : cpu->mtp.output);
        qw_cpu_attention(cpu, &w->layer.attention, &cpu->mtp.kv, 0,
                         (qw_window){0, cpu->position + 1 - first_row});
        qw_cpu_feed_forward(cpu, &w->layer);
        qw_cpu_normalize(cpu, w->final_norm);
        memcpy(own_output, cpu->input.floats.data, s->hidden * sizeof(float));
        qw_cpu_project_head(cpu, 0, 1, cpu->logits);
        token = out[i] = best_of(cpu->logits.data, s->vocab);
        if (logits) memcpy(logits + i * s->vocab, cpu->logits.data, s->vocab * sizeof *logits);
    }
    return QW_OK;
}

static void export_rows(qw_backend *backend, size_t first, size_t count, void *rows) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_kv_export(&cpu->mtp.kv, cpu->pool, first, count, rows);
}

static void import_rows(qw_backend *backend, size_t first, size_t count, const void *rows) {
    qw_kv_import(&((qw_cpu *)backend)->mtp.kv, first, count, rows);
}

static void export_output(qw_backend *backend, float *output) {
    memcpy(output, ((qw_cpu *)backend)->mtp.output, backend->shape->hidden * sizeof *output);
}

static void import_output(qw_backend *backend, const float *output) {
    memcpy(((qw_cpu *)backend)->mtp.output, output, backend->shape->hidden * sizeof *output);
}

const qw_mtp_ops QW_CPU_MTP = {guess, export_rows, import_rows, export_output, import_output};
