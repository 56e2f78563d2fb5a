/* The CPU back end: its memory, and the seam. */
#include "backend/cpu/cpu.h"

#include <assert.h>
#include <stdlib.h>

static void note_capacity(qw_cpu *cpu) {
    cpu->base.capacity =
        qw_min(qw_kv_capacity(&cpu->kv), cpu->base.mtp ? qw_kv_capacity(&cpu->mtp.kv) : SIZE_MAX);
}

static qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_status st = qw_kv_reserve(&cpu->kv, length, err);
    if (st == QW_OK && backend->mtp) st = qw_kv_reserve(&cpu->mtp.kv, length, err);
    note_capacity(cpu);
    return st;
}

static void release(qw_backend *backend, size_t length) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_kv_release(&cpu->kv, length);
    qw_kv_release(&cpu->mtp.kv, length);
    note_capacity(cpu);
}

static void set_window(qw_backend *backend, qw_window window) {
    ((qw_cpu *)backend)->window = window;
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
    qw_cpu *cpu = (qw_cpu *)backend;
    memset(cpu->state, 0, qw_shape_state_bytes(backend->shape));
    memset(cpu->mtp.output, 0, backend->shape->hidden * sizeof(float));
}

static void close_cpu(qw_backend *backend) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_kv_free(&cpu->kv);
    qw_kv_free(&cpu->mtp.kv);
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
    bool floats = false;
    bool integers = false;
    for (size_t i = 0; i < s->layers + cpu->weights->has_mtp; i++) {
        const qw_layer *layer = i < s->layers ? &cpu->weights->layers[i] : &cpu->weights->mtp.layer;
        *(qw_coding_is_integer(layer->experts.down.layout.coding) ? &integers : &floats) = true;
    }
    cpu->routing.by_token = carve(c, routes, sizeof(qw_route));
    cpu->routing.by_expert = carve(c, routes, sizeof(qw_route));
    cpu->routing.starts = carve(c, s->experts + 1, sizeof(size_t));
    cpu->routing.hidden = carve_inputs(c, routes, s->expert_ffn, floats, integers);
}

static bool has_integers(const qw_weights *weights) {
    for (size_t i = 0; i < weights->slots.count; i++) {
        const qw_matrix *matrix = weights->slots.items[i].matrix;
        if (matrix && qw_coding_is_integer(matrix->layout.coding)) return true;
    }
    return false;
}

static size_t lay_out(qw_cpu *cpu, void *block) {
    const qw_shape *s = cpu->base.shape;
    size_t values = s->value_heads * QW_DELTA_DIM;
    size_t input = qw_max(qw_max((1 + cpu->weights->has_mtp) * s->hidden, s->ffn),
                          qw_max(s->heads * s->head_dim, values));
    size_t attention = s->heads * qw_shape_query_stride(s) + 2 * s->kv_heads * s->head_dim;
    size_t delta =
        qw_shape_conv_channels(s) + values + 2 * qw_round_up(s->value_heads, QW_TILE_ROWS);
    size_t ffn = 2 * s->ffn + QW_TILE_ROWS + qw_round_up(s->experts, QW_TILE_ROWS);
    size_t batch = cpu->base.best_batch;
    size_t scratch = qw_max(qw_cpu_attention_scratch(s), qw_cpu_delta_scratch());
    carver c = {block, 0};
    cpu->state = carve(&c, qw_shape_state_bytes(s), 1);
    cpu->residual = carve_rows(&c, batch, s->hidden);
    cpu->input = carve_inputs(&c, batch, input, true, has_integers(cpu->weights));
    cpu->projected = carve_rows(&c, batch, qw_max(ffn, qw_max(attention, delta)));
    cpu->rotation = carve_rows(&c, batch, s->rotary_dim);
    cpu->thread_scratch =
        carve_rows(&c, qw_pool_threads(cpu->pool), qw_max(scratch, qw_cpu_expert_scratch(s)));
    cpu->attention_parts = carve(&c, qw_cpu_attention_parts(s), sizeof(float));
    if (s->experts) carve_routing(cpu, &c);
    cpu->mtp.output = carve(&c, s->hidden, sizeof(float));
    cpu->mtp.outputs = carve_rows(&c, QW_CPU_VERIFIED, s->hidden);
    cpu->recorded = carve_rows(&c, qw_shape_delta_layers(s) * QW_CPU_VERIFIED, delta);
    cpu->logits = carve_rows(&c, s->vocab % QW_TILE_ROWS ? QW_CPU_VERIFIED : 1, s->vocab);
    return c.used;
}

qw_status qw_cpu_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                      qw_backend **out, qw_error *err) {
    static const qw_backend_ops OPS = {
        .reserve = reserve,
        .forward = qw_cpu_forward,
        .verify = qw_cpu_verify,
        .commit = qw_cpu_commit,
        .set_window = set_window,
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
                 .mtp = weights->has_mtp ? &QW_CPU_MTP : NULL,
                 .name = set->name,
                 .most_verified = QW_CPU_VERIFIED,
                 .shape = &weights->shape,
                 .least_batch = weights->shape.experts ? QW_CPU_EXPERT_BATCH / 4 : 1,
                 .best_batch = weights->shape.experts ? QW_CPU_EXPERT_BATCH : QW_CPU_BATCH},
        .weights = weights,
        .kernels = set,
        .pool = pool,
        .kv = qw_kv_make(&weights->shape, qw_shape_attention_layers(&weights->shape)),
        .mtp = {qw_kv_make(&weights->shape, 1)},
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
