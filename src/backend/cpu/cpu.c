/* The CPU back end: its memory, the pass through the layers, and the seam. */
#include "backend/cpu/cpu.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum { LOGIT_ROWS = 8 };

typedef struct {
    const qw_cpu *cpu;
    const qw_token *tokens;
    const float *norm;
} per_token;

static void embed_token(void *context, size_t t, size_t thread) {
    const per_token *p = context;
    qw_matrix_row(&p->cpu->weights->embedding, (size_t)p->tokens[t], qw_row(p->cpu->residual, t));
}

static void normalize_token(void *context, size_t t, size_t thread) {
    const per_token *p = context;
    const qw_cpu *cpu = p->cpu;
    const qw_shape *s = cpu->base.shape;
    cpu->kernels->normalize(qw_row(cpu->input.floats, t), qw_row(cpu->residual, t), p->norm,
                            s->hidden, (float)s->hidden, s->norm_eps, 1);
    qw_cpu_commit_input(cpu, t, 0, s->hidden);
}

static void normalize(qw_cpu *cpu, const float *norm) {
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

static void feed_forward(qw_cpu *cpu, const qw_layer *layer) {
    const qw_shape *s = cpu->base.shape;
    const qw_matrix *matrices[] = {&layer->gate, &layer->up, &layer->experts.shared_gate,
                                   &layer->experts.router};
    normalize(cpu, layer->ffn_norm);
    qw_cpu_project(cpu, matrices, s->experts ? 4 : 2);
    if (s->experts) qw_cpu_experts(cpu, &layer->experts, 2 * s->ffn + QW_TILE_ROWS);
    qw_pool_run(cpu->pool, cpu->tokens, activate_token, cpu);
    qw_cpu_project_back(cpu, &layer->down);
}

/* Without `needs_output`, the last layer's FFN feeds nothing and is left out. */
static void run_layers(qw_cpu *cpu, const qw_token *tokens, bool needs_output) {
    const qw_shape *s = cpu->base.shape;
    qw_pool_run(cpu->pool, cpu->tokens, embed_token, &(per_token){.cpu = cpu, .tokens = tokens});
    qw_cpu_prepare_rotation(cpu);
    for (size_t i = 0, attended = 0; i < s->layers; i++) {
        const qw_layer *layer = &cpu->weights->layers[i];
        normalize(cpu, layer->mixer_norm);
        if (s->attends[i])
            qw_cpu_attention(cpu, &layer->attention, attended++);
        else
            qw_cpu_delta_net(cpu, &layer->delta, i - attended);
        if (needs_output || i + 1 < s->layers) feed_forward(cpu, layer);
    }
    cpu->base.length += cpu->tokens;
}

/* The logits of the pass's tokens from `first` on. */
static void score(qw_cpu *cpu, size_t first, float *logits) {
    size_t vocab = cpu->base.shape->vocab;
    for (; first < cpu->tokens; first += LOGIT_ROWS) {
        size_t count = qw_min(LOGIT_ROWS, cpu->tokens - first);
        for (size_t t = first; t < first + count; t++)
            normalize_token(&(per_token){.cpu = cpu, .norm = cpu->weights->final_norm}, t, 0);
        qw_cpu_project_head(cpu, first, count);
        for (size_t i = 0; i < count; i++, logits += vocab)
            memcpy(logits, qw_row(cpu->logits, i), vocab * sizeof *logits);
    }
}

static qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    assert(backend->length + count <= backend->capacity);
    for (size_t done = 0; done < count; done += cpu->tokens) {
        cpu->tokens = qw_min(backend->best_batch, count - done);
        bool score_last = want == QW_LOGITS_LAST && done + cpu->tokens == count;
        run_layers(cpu, tokens + done, score_last || want == QW_LOGITS_ALL);
        if (score_last) score(cpu, cpu->tokens - 1, logits);
        if (want == QW_LOGITS_ALL) score(cpu, 0, logits + done * backend->shape->vocab);
    }
    return QW_OK;
}

static qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    qw_kv *kv = &((qw_cpu *)backend)->kv;
    qw_status st = qw_kv_reserve(kv, length, err);
    backend->capacity = qw_kv_capacity(kv);
    return st;
}

static void release(qw_backend *backend, size_t length) {
    qw_kv *kv = &((qw_cpu *)backend)->kv;
    qw_kv_release(kv, length);
    backend->capacity = qw_kv_capacity(kv);
}

static void export_kv(qw_backend *backend, size_t first, size_t count, void *rows) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_kv_export(&cpu->kv, cpu->pool, first, count, rows);
}

static void import_kv(qw_backend *backend, size_t count, const void *rows) {
    qw_cpu *cpu = (qw_cpu *)backend;
    assert(backend->length + count <= backend->capacity);
    qw_kv_import(&cpu->kv, backend->length, count, rows);
    backend->length += count;
}

static void cut(qw_backend *backend, size_t length) {
    backend->length = length;
}

/* Copies a layer's state between the exported layout and strips. */
static void copy_state(const qw_shape *shape, float *to, const float *from, bool to_strips) {
    const size_t head_floats = (size_t)QW_DELTA_DIM * QW_DELTA_DIM;
    size_t history_at = shape->value_heads * head_floats;
    for (size_t flat = 0; flat < history_at; flat += QW_STRIP_COLS) {
        size_t key = flat % head_floats / QW_DELTA_DIM;
        size_t striped =
            flat - flat % head_floats + flat % QW_DELTA_DIM * QW_DELTA_DIM + key * QW_STRIP_COLS;
        memcpy(to + (to_strips ? striped : flat), from + (to_strips ? flat : striped),
               QW_STRIP_COLS * sizeof *to);
    }
    memcpy(to + history_at, from + history_at,
           qw_shape_layer_state_bytes(shape) - history_at * sizeof *to);
}

static void export_state(qw_backend *backend, size_t layer, void *state) {
    copy_state(backend->shape, state, qw_cpu_layer_state((qw_cpu *)backend, layer), false);
}

static void import_state(qw_backend *backend, size_t layer, const void *state) {
    copy_state(backend->shape, qw_cpu_layer_state((qw_cpu *)backend, layer), state, true);
}

static void reset_state(qw_backend *backend) {
    memset(((qw_cpu *)backend)->state, 0, qw_shape_state_bytes(backend->shape));
}

static void close_cpu(qw_backend *backend) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_kv_free(&cpu->kv);
    qw_pages_free(&cpu->block);
    free(cpu);
}

/* Hands out parts of a block; without a block, it only adds up their sizes. */
typedef struct {
    char *block;
    size_t used;
} carver;

static void *carve(carver *c, size_t count, size_t size) {
    void *part = c->block ? c->block + c->used : NULL;
    c->used += qw_round_up(count * size, 64);
    return part;
}

static qw_rows carve_rows(carver *c, size_t rows, size_t width) {
    size_t stride = qw_round_up(width, QW_PAD_FLOATS) + QW_PAD_FLOATS;
    return (qw_rows){carve(c, rows * stride, sizeof(float)), stride};
}

static qw_inputs carve_inputs(carver *c, size_t rows, size_t width, bool floats, bool integers) {
    qw_inputs inputs = {.group_stride = width / QW_GROUP_COLS};
    if (floats) inputs.floats = carve_rows(c, rows, width);
    if (integers) inputs.groups = carve(c, rows * inputs.group_stride, sizeof *inputs.groups);
    return inputs;
}

static void carve_routing(qw_cpu *cpu, carver *c) {
    const qw_shape *s = cpu->base.shape;
    size_t routes = cpu->base.best_batch * s->active_experts;
    size_t integer_layers = 0;
    for (size_t i = 0; i < s->layers; i++)
        integer_layers += qw_coding_is_integer(cpu->weights->layers[i].experts.down.layout.coding);
    cpu->routing.by_token = carve(c, routes, sizeof(qw_route));
    cpu->routing.by_expert = carve(c, routes, sizeof(qw_route));
    cpu->routing.starts = carve(c, s->experts + 1, sizeof(size_t));
    cpu->routing.hidden =
        carve_inputs(c, routes, s->expert_ffn, integer_layers<s->layers, integer_layers> 0);
}

static size_t lay_out(qw_cpu *cpu, void *block) {
    const qw_shape *s = cpu->base.shape;
    size_t values = s->value_heads * QW_DELTA_DIM;
    size_t input = qw_max(qw_max(s->hidden, s->ffn), qw_max(s->heads * s->head_dim, values));
    size_t attention = s->heads * qw_shape_query_stride(s) + 2 * s->kv_heads * s->head_dim;
    size_t delta =
        qw_shape_conv_channels(s) + values + 2 * qw_round_up(s->value_heads, QW_TILE_ROWS);
    size_t ffn = 2 * s->ffn + QW_TILE_ROWS + qw_round_up(s->experts, QW_TILE_ROWS);
    size_t batch = cpu->base.best_batch;
    size_t scratch = qw_max(qw_cpu_attention_scratch(s), qw_cpu_delta_scratch());
    carver c = {block, 0};
    cpu->state = carve(&c, qw_shape_state_bytes(s), 1);
    cpu->residual = carve_rows(&c, batch, s->hidden);
    cpu->input =
        carve_inputs(&c, batch, input, true,
                     cpu->weights->prequantized || cpu->weights->quantize != QW_QUANTIZE_NONE);
    cpu->projected = carve_rows(&c, batch, qw_max(ffn, qw_max(attention, delta)));
    cpu->rotation = carve_rows(&c, batch, s->rotary_dim);
    cpu->thread_scratch =
        carve_rows(&c, qw_pool_threads(cpu->pool), qw_max(scratch, qw_cpu_expert_scratch(s)));
    cpu->attention_parts = carve(&c, qw_cpu_attention_parts(s), sizeof(float));
    if (s->experts) carve_routing(cpu, &c);
    cpu->logits = carve_rows(&c, LOGIT_ROWS, s->vocab);
    return c.used;
}

qw_status qw_cpu_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                      qw_backend **out, qw_error *err) {
    static const qw_backend_ops OPS = {
        .reserve = reserve,
        .forward = forward,
        .export_kv = export_kv,
        .import_kv = import_kv,
        .cut = cut,
        .release = release,
        .export_state = export_state,
        .import_state = import_state,
        .reset_state = reset_state,
        .close = close_cpu,
    };
    *out = NULL;
    const qw_kernels *set = qw_kernels_available(0);
    for (size_t i = 1; set && kernels && strcmp(set->name, kernels) != 0; i++)
        set = qw_kernels_available(i);
    if (!set) return QW_FAIL(err, QW_UNSUPPORTED, "this processor has no '%s' kernels", kernels);
    qw_cpu *cpu = qw_alloc(1, sizeof *cpu);
    *cpu = (qw_cpu){
        .base = {.ops = &OPS,
                 .name = set->name,
                 .shape = &weights->shape,
                 .least_batch = weights->shape.experts ? QW_CPU_EXPERT_BATCH / 4 : 1,
                 .best_batch = weights->shape.experts ? QW_CPU_EXPERT_BATCH : QW_CPU_BATCH},
        .weights = weights,
        .kernels = set,
        .pool = pool,
        .kv = qw_kv_make(&weights->shape),
    };
    cpu->base.fixed_bytes = lay_out(cpu, NULL);
    qw_status st = qw_pages_alloc(cpu->base.fixed_bytes, &cpu->block, err);
    if (st != QW_OK) {
        close_cpu(&cpu->base);
        return st;
    }
    lay_out(cpu, cpu->block.data);
    *out = &cpu->base;
    return QW_OK;
}
