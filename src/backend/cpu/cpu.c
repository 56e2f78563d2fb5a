/* Opens the CPU back end, and lays out its scratch memory. */
#include "backend/cpu/cpu.h"

#include <stdlib.h>

#include "backend/cpu/carver.h"

static qw_status copy_state(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err) {
    qw_cpu_seq_copy_state(((qw_cpu *)backend)->pool, (qw_cpu_seq *)to, (qw_cpu_seq *)from);
    return QW_OK;
}

static qw_status copy_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count,
                           qw_error *err) {
    assert(count <= from->length && count <= to->capacity);
    qw_kv_copy(((qw_cpu *)backend)->pool, &((qw_cpu_seq *)to)->kv, &((qw_cpu_seq *)from)->kv,
               count);
    qw_token_log_copy(&((qw_cpu_seq *)to)->log, &((qw_cpu_seq *)from)->log, count);
    return QW_OK;
}

static qw_status share_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count,
                            qw_error *err) {
    assert(count <= from->length && to->capacity == 0);
    qw_kv_share(&((qw_cpu_seq *)to)->kv, &((qw_cpu_seq *)from)->kv, count);
    to->capacity = qw_kv_capacity(&((qw_cpu_seq *)to)->kv);
    return QW_OK;
}

static size_t shared_rows(qw_backend *backend, qw_seq *seq, qw_seq *other) {
    return qw_kv_shared_rows(&((qw_cpu_seq *)seq)->kv, other ? &((qw_cpu_seq *)other)->kv : NULL);
}

static void close_cpu(qw_backend *backend) {
    qw_cpu *cpu = (qw_cpu *)backend;
    qw_pages_free(&cpu->scratch);
    free(cpu);
}

static qw_inputs carve_inputs(carver *c, size_t rows, size_t width, bool floats, bool integers) {
    qw_inputs inputs = {.group_stride = width / QW_GROUP_COLS};
    if (floats) inputs.floats = carve_rows(c, rows, width);
    if (integers) inputs.groups = carve(c, rows * inputs.group_stride, sizeof *inputs.groups);
    return inputs;
}

static void carve_routing(qw_cpu *cpu, carver *c, size_t batch) {
    const qw_shape *s = cpu->base.shape;
    size_t routes = batch * s->active_experts;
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

static void carve_streams(qw_cpu *cpu, carver *c, size_t batch) {
    const qw_shape *s = cpu->base.shape;
    const size_t tokens = QW_CPU_INDEX_TOKENS;
    qw_choices *choices = &cpu->choices;
    cpu->streams = carve_rows(c, batch, qw_shape_residual_width(s));
    cpu->shares = carve_rows(c, batch, QW_STREAMS);
    cpu->ngram_rows = carve(c, batch, sizeof *cpu->ngram_rows);
    cpu->drafts.ngram_inputs = carve_rows(c, QW_CPU_DECODE_TOKENS, qw_shape_residual_width(s));
    choices->queries = carve(c, tokens * QW_INDEX_HEADS * QW_INDEX_DIM, sizeof(float));
    choices->rank_stride =
        qw_round_up((s->context + QW_MAX_DRAFT) / QW_INDEX_BLOCK, QW_TILE_ROWS) + QW_PAD_FLOATS;
    choices->ranks = carve(c, tokens * choices->rank_stride, sizeof *choices->ranks);
    choices->rows = carve(c, tokens * qw_shape_indexed_rows(s), sizeof *choices->rows);
    choices->counts = carve(c, tokens, sizeof *choices->counts);
}

static bool has_integers(const qw_weights *weights) {
    for (size_t i = 0; i < weights->slots.count; i++) {
        const qw_matrix *matrix = weights->slots.items[i].matrix;
        if (matrix && qw_coding_is_integer(matrix->layout.coding)) return true;
    }
    return false;
}

/* Returns the size of the block, which may be NULL. */
static size_t lay_out(qw_cpu *cpu, void *block) {
    const qw_shape *s = cpu->base.shape;
    size_t values = s->value_heads * QW_DELTA_DIM;
    size_t input = qw_max(qw_max((1 + cpu->weights->has_mtp) * s->hidden, s->ffn),
                          qw_max(s->heads * s->head_dim, values));
    size_t attention = s->heads * qw_shape_query_stride(s) + 2 * s->kv_heads * s->head_dim;
    size_t delta =
        qw_shape_conv_channels(s) + values + 2 * qw_round_up(s->value_heads, QW_TILE_ROWS);
    size_t ffn = 2 * s->ffn + QW_TILE_ROWS + qw_round_up(s->experts, QW_TILE_ROWS);
    size_t residual = qw_shape_residual_width(s);
    size_t projected = qw_max(ffn, qw_max(attention, delta));
    if (s->stream_rank) {
        input = qw_max(qw_max(input, s->stream_rank),
                       qw_max(residual, QW_NGRAM_HEADS * s->ngram.width));
        projected =
            qw_max(qw_max(projected, attention + (size_t)(1 + QW_INDEX_HEADS) * QW_INDEX_DIM),
                   qw_max(residual + s->hidden, s->stream_rank + QW_TILE_ROWS));
    }
    size_t batch = cpu->base.best_prefill + QW_CPU_DECODE_TOKENS;
    size_t threads = qw_pool_threads(cpu->pool);
    size_t per_thread = qw_max(qw_max(qw_cpu_attention_scratch(s), qw_cpu_delta_scratch()),
                               qw_max(qw_cpu_expert_scratch(s), qw_cpu_head_scratch()));
    per_thread = qw_max(per_thread, qw_cpu_index_scratch());
    carver c = {block, 0};
    cpu->pass.segments = carve(&c, batch, sizeof *cpu->pass.segments);
    cpu->pass.segment_of = carve(&c, batch, sizeof *cpu->pass.segment_of);
    cpu->residual = carve_rows(&c, batch, s->hidden);
    cpu->input = carve_inputs(&c, batch, input, true, has_integers(cpu->weights));
    cpu->projected = carve_rows(&c, batch, projected);
    cpu->rotation = carve_rows(&c, batch, s->rotary_dim);
    cpu->thread_scratch = carve_rows(&c, threads, per_thread);
    cpu->thread_best = carve(&c, threads * QW_CPU_HEAD_ROWS, sizeof *cpu->thread_best);
    cpu->attention_parts = carve(&c, qw_cpu_attention_parts(s), sizeof(float));
    if (s->experts) carve_routing(cpu, &c, batch);
    if (s->stream_rank) carve_streams(cpu, &c, batch);
    cpu->drafts.outputs = carve_rows(&c, QW_CPU_DECODE_TOKENS, residual);
    cpu->drafts.projected = carve_rows(&c, qw_shape_delta_layers(s) * QW_CPU_DECODE_TOKENS, delta);
    return c.used;
}

static const qw_backend_ops OPS = {
    .open_seq = qw_cpu_open_seq,
    .close_seq = qw_cpu_close_seq,
    .reserve = qw_cpu_reserve,
    .release = qw_cpu_release,
    .set_length = qw_cpu_set_length,
    .copy_state = copy_state,
    .copy_rows = copy_rows,
    .share_rows = share_rows,
    .shared_rows = shared_rows,
    .run = qw_cpu_run,
    .commit = qw_cpu_commit,
    .guess = qw_cpu_guess,
    .save = qw_cpu_save,
    .load = qw_cpu_load,
    .close = close_cpu,
};

qw_status qw_cpu_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                      qw_backend **out, qw_error *err) {
    *out = NULL;
    const qw_kernels *set = NULL;
    QW_TRY(qw_cpu_find_kernels(kernels, &set, err));
    qw_cpu *cpu = qw_alloc(1, sizeof *cpu);
    *cpu = (qw_cpu){
        .base = {.ops = &OPS,
                 .name = set->name,
                 .shape = &weights->shape,
                 .has_mtp = weights->has_mtp,
                 .takes_images = true,
                 .phases_round_alike = true,
                 .chains_spans = true,
                 .concurrent_copies = true,
                 .min_prefill = weights->shape.experts ? QW_CPU_EXPERT_BATCH / 4 : 1,
                 .best_prefill = weights->shape.experts ? QW_CPU_EXPERT_BATCH : QW_CPU_BATCH,
                 .max_draft = QW_CPU_MAX_DRAFT,
                 .max_decode_tokens = QW_CPU_DECODE_TOKENS},
        .weights = weights,
        .kernels = set,
        .pool = pool,
    };
    qw_backend *base = &cpu->base;
    base->plane_count = qw_list_planes(base->shape, base->has_mtp, base->planes);
    base->seq_bytes = qw_cpu_seq_bytes(base);
    base->page_rows = qw_cpu_page_rows(base);
    base->scratch_bytes = lay_out(cpu, NULL);
    qw_status st = qw_pages_alloc(base->scratch_bytes, &cpu->scratch, err);
    if (st != QW_OK) {
        close_cpu(base);
        return st;
    }
    lay_out(cpu, cpu->scratch.data);
    *out = base;
    return QW_OK;
}
