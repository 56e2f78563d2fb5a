/* small_models.h: seeded models of every kind, and ways to drive and compare back ends on them. */
#pragma once
#include "backend/cpu/cpu.h"
#include "backend/kv_cell.h"
#include "model/random.h"
#include "support/check.h"

enum {
    SEED = 7,
    VOCAB = 100,  /* No whole number of tiles. */
    TOKENS = 300, /* More than a dense model's pass, and than a page of KV. */
    MANY_TOKENS = QW_CPU_EXPERT_BATCH + 70,
};

/* Back ends, named where a set of the CPU's kernels can stand. */
#define CUDA "cuda"
#define MLX "mlx" /* On its CPU device. */
#define MLX_GPU "mlx-gpu"
#define MLX_REHEARSAL "mlx-rehearsal"
enum { SKIPPED = 77 }; /* As an exit status. */

static const qw_layout MLX_4_BITS = {QW_INT4, QW_AFFINE_BF16, 64};

typedef enum {
    HYBRID,
    LLAMA,
    CYCLED_HEADS,
    EXPERTS,      /* 21 of them, which is no whole number of tiles, and a wider shared one. */
    WIDE_EXPERTS, /* Every matrix has a multiple of 256 columns, so every layout applies. */
} model_kind;

/* While it is set, HYBRID and EXPERTS have Qwen4's parts. */
static bool with_streams;
static bool with_quantized_kv;

/* Attention comes last, so that a block which rounding picks differently spoils few other tokens.
 */
static inline void add_streams(qw_shape *shape) {
    shape->layers = shape->experts ? 3 : 4;
    for (size_t i = 0; i < shape->layers; i++) shape->attends[i] = i >= 2;
    shape->heads = shape->experts ? 10 : 3;
    shape->kv_heads = shape->experts ? 2 : 1;
    shape->head_dim = 256;
    shape->stream_rank = 64;
    shape->index_budget = shape->experts ? 70 : 5;
    shape->sigmoid_output_gate = true;
    shape->ngram = (qw_ngram_shape){32, 1, 3, 4, qw_ngram_hash_of(VOCAB, 1000, 1)};
}

static inline qw_shape shape_of(model_kind kind) {
    static const struct {
        size_t layers, hidden, ffn, heads, kv_heads, head_dim, key_heads, value_heads;
        size_t experts, active_experts, expert_ffn;
    } SIZES[] = {
        [HYBRID] = {3, 64, 64, 2, 1, 256, 1, 2},
        [LLAMA] = {3, 64, 128, 6, 2, 64},
        [CYCLED_HEADS] = {2, 64, 64, 1, 1, 64, 2, 4},
        [EXPERTS] = {2, 64, 128, 1, 1, 64, 1, 1, 21, 3, 64},
        [WIDE_EXPERTS] = {2, 256, 512, 1, 1, 256, 1, 2, 3, 2, 256},
    };
    bool llama = kind == LLAMA;
    qw_shape shape = {.family = llama ? QW_FAMILY_LLAMA : QW_FAMILY_QWEN,
                      .layers = SIZES[kind].layers,
                      .hidden = SIZES[kind].hidden,
                      .ffn = SIZES[kind].ffn,
                      .experts = SIZES[kind].experts,
                      .active_experts = SIZES[kind].active_experts,
                      .expert_ffn = SIZES[kind].expert_ffn,
                      .vocab = VOCAB,
                      .context = 262144,
                      .heads = SIZES[kind].heads,
                      .kv_heads = SIZES[kind].kv_heads,
                      .head_dim = SIZES[kind].head_dim,
                      .rotary_dim = 64,
                      .key_heads = SIZES[kind].key_heads,
                      .value_heads = SIZES[kind].value_heads,
                      .cycles_key_heads = kind == CYCLED_HEADS,
                      .norm_eps = 1e-6F,
                      .rope_theta = llama ? 1e5F : 1e7F,
                      .quantized_kv = with_quantized_kv,
                      .tied = llama};
    qw_shape_set_period(&shape, llama ? 1 : 2);
    if (with_streams && (kind == HYBRID || kind == EXPERTS)) add_streams(&shape);
    return shape;
}

typedef struct {
    qw_weights *weights;
    QW_ARRAY(qw_weights *) mirrors; /* Views of copies on the GPU. */
    qw_pool *pools[2];              /* Of one thread and of three. */
    qw_token tokens[MANY_TOKENS];
    /* As qw_cuda_open and qw_weights_keep_on_host take them. */
    size_t gpu_bytes, host_layers;
    const char *cpu_kernels;
} model;

/* Shrinks the router's rows by 1, 2, 4 or 8, so that some experts are seldom among the best. */
static inline void skew_router(const qw_matrix *router) {
    uint16_t *values = (uint16_t *)router->data;
    for (size_t i = 0; i < qw_matrix_bytes(router) / sizeof *values; i++)
        values[i] = qw_bf16_from_float(qw_bf16_to_float(values[i]) / (float)(1 << i % 4));
}

/* Closes the source. */
static inline model load_parts(qw_shape shape, qw_source *source, qw_quantize quantize, bool mtp) {
    qw_error err;
    model m = {0};
    CHECK_OK(qw_shape_check(&shape, &err));
    CHECK_OK(qw_pool_create(1, &m.pools[0], &err));
    CHECK_OK(qw_pool_create(3, &m.pools[1], &err));
    CHECK_OK(qw_weights_plan(&shape, source, quantize, &m.weights, &err));
    if (mtp) CHECK_OK(qw_weights_plan_mtp(m.weights, source, &err));
    CHECK_OK(qw_weights_load(m.weights, source, NULL, m.pools[1], (qw_progress){0}, &err));
    source->close(source);
    uint64_t seed = 1;
    for (size_t i = 0; i < MANY_TOKENS; i++) m.tokens[i] = (qw_token)random_below(&seed, VOCAB);
    return m;
}

static inline model load_shape(qw_shape shape, qw_source *source, qw_quantize quantize) {
    return load_parts(shape, source, quantize, false);
}

static inline model load_from(model_kind kind, qw_source *source, qw_quantize quantize) {
    model m = load_shape(shape_of(kind), source, quantize);
    for (size_t i = 0; kind == EXPERTS && i < m.weights->shape.layers; i++)
        skew_router(&m.weights->layers[i].experts.router);
    return m;
}

static inline model load(model_kind kind, qw_quantize quantize) {
    return load_from(kind, qw_random_source(SEED), quantize);
}

static inline model load_with_mtp(model_kind kind, qw_quantize quantize) {
    return load_parts(shape_of(kind), qw_random_source(SEED), quantize, true);
}

static inline model load_packed(uint64_t seed, const qw_layout *layouts, size_t count) {
    return load_from(WIDE_EXPERTS, qw_random_packed_source(seed, layouts, count), QW_QUANTIZE_NONE);
}

static inline void unload(model *m) {
    for (size_t i = 0; i < m->mirrors.count; i++) qw_weights_free(m->mirrors.items[i]);
    free((void *)m->mirrors.items);
    qw_weights_free(m->weights);
    qw_pool_destroy(m->pools[0]);
    qw_pool_destroy(m->pools[1]);
}

static inline bool is_cuda(const char *kernels) {
    return kernels && strcmp(kernels, CUDA) == 0;
}

static inline bool is_mlx(const char *kernels) {
    return kernels && strncmp(kernels, MLX, strlen(MLX)) == 0;
}

static inline qw_mlx_device mlx_device(const char *kernels) {
    if (strcmp(kernels, MLX_GPU) == 0) return QW_MLX_GPU;
    return strcmp(kernels, MLX) == 0 ? QW_MLX_CPU : QW_MLX_REHEARSAL;
}

/* MLX has no format for these, and rounds them to 8 bits. */
static inline bool mlx_rounds(qw_layout layout) {
    if (layout.coding == QW_FP8) return layout.block_cols != QW_GROUP_COLS;
    return layout.coding != QW_FP4 &&
           (layout.coding >= QW_TABLE4 || qw_scaling_splits_groups(layout.scaling));
}

static inline bool mlx_rounds_any(const qw_weights *w) {
    for (size_t i = 0; i < w->slots.count; i++)
        if (w->slots.items[i].matrix && mlx_rounds(w->slots.items[i].matrix->layout)) return true;
    return false;
}

/* Whether the back end takes a model that has only this layout. */
static inline bool holds_layout(const char *kernels, qw_layout layout) {
    return !is_mlx(kernels) || !mlx_rounds(layout) || qw_coding_bits(layout.coding) >= 6;
}

/* Plans with the layouts that the host's weights have. */
typedef struct {
    qw_source base;
    const qw_slot *next;
} mirror_source;

static inline qw_status find_in_mirror(qw_source *source, qw_tensor *tensor, qw_error *err) {
    const qw_slot *slot = ((mirror_source *)source)->next++;
    tensor->stored = slot->matrix ? slot->matrix->layout : slot->tensor.stored;
    return QW_OK;
}

static inline qw_status open_table_in_mirror(qw_source *source, const qw_ngram_shape *shape,
                                             qw_table **out, qw_error *err) {
    qw_source *random = qw_random_source(SEED);
    qw_status st = random->open_table(random, shape, out, err);
    random->close(random);
    return st;
}

static inline qw_status send_weights(qw_weight_arena *arena, size_t offset, const uint8_t *bytes,
                                     size_t count, qw_error *err) {
    for (size_t at = 0; at < count; at += QW_PIECE_BYTES) {
        size_t size = qw_min(QW_PIECE_BYTES, count - at);
        memcpy(arena->stage(arena), bytes + at, size);
        QW_TRY(arena->send(arena, offset + at, size, err));
    }
    return QW_OK;
}

/* Copies the host's weights to the device, with any changes that a test has made to them. */
static inline qw_status open_device(model *m, const char *kernels, size_t pool, qw_backend **out,
                                    qw_error *err) {
    const qw_weights *host = m->weights;
    mirror_source source = {{.find = find_in_mirror, .open_table = open_table_in_mirror},
                            host->slots.items};
    qw_weights *w = NULL;
    QW_TRY(qw_weights_plan(&host->shape, &source.base, QW_QUANTIZE_NONE, &w, err));
    QW_PUSH(&m->mirrors, w);
    if (host->has_mtp) QW_TRY(qw_weights_plan_mtp(w, &source.base, err));
    if (m->host_layers) qw_weights_keep_on_host(w, m->host_layers);
    QW_TRY(is_mlx(kernels)
               ? qw_mlx_open(w, m->pools[pool], mlx_device(kernels), 0, out, err)
               : qw_cuda_open(w, m->pools[pool], m->cpu_kernels, m->gpu_bytes, out, err));
    qw_weight_arena *arena = (*out)->arena;
    CHECK(w->bytes == host->bytes);
    uint8_t *host_part = NULL;
    if (w->host_bytes) QW_TRY(arena->open_host_part(arena, &host_part, err));
    for (size_t i = 0; i < w->slots.count; i++) {
        const qw_slot *slot = &w->slots.items[i];
        const uint8_t *from = (const uint8_t *)host->block.data + host->slots.items[i].offset;
        size_t bytes = qw_slot_bytes(slot);
        const uint8_t *data = arena->base ? arena->base + slot->offset : NULL;
        if (host_part && slot->offset >= qw_weights_arena_bytes(w))
            data = memcpy(host_part + (slot->offset - qw_weights_arena_bytes(w)), from, bytes);
        else
            QW_TRY(send_weights(arena, slot->offset, from, bytes, err));
        if (slot->matrix) slot->matrix->data = data;
        if (slot->vector) *slot->vector = (const float *)data;
    }
    if (w->shape.tied) w->head = w->embedding;
    return QW_OK;
}

static inline qw_status open_gpu(model *m, size_t pool, qw_backend **out, qw_error *err) {
    return open_device(m, CUDA, pool, out, err);
}

/* Prints the reason if the device is missing. */
static inline bool lacks_device(const char *kernels) {
    qw_error err;
    model m = load(HYBRID, QW_QUANTIZE_NONE);
    qw_backend *gpu = NULL;
    bool lacks = open_device(&m, kernels, 0, &gpu, &err) == QW_NOT_FOUND;
    if (lacks) print_message("skipped: %s\n", err.message);
    if (gpu) gpu->ops->close(gpu);
    unload(&m);
    return lacks;
}

static inline bool lacks_gpu(void) {
    return lacks_device(CUDA);
}

/* `kernels` NULL is the reference. */
static inline qw_backend *open_backend(model *m, const char *kernels, size_t pool) {
    qw_error err;
    qw_backend *b = NULL;
    CHECK_OK(is_cuda(kernels) || is_mlx(kernels) ? open_device(m, kernels, pool, &b, &err)
             : kernels ? qw_cpu_open(m->weights, m->pools[pool], kernels, &b, &err)
                       : qw_reference_open(m->weights, &b, &err));
    return b;
}

/* A sequence, with what its next spans need. */
typedef struct {
    qw_backend *backend;
    qw_seq *seq;
    qw_window window;
    size_t position_offset; /* A token's position minus its row. It may wrap around. */
    bool owns_backend;
} sequence;

static inline sequence add_sequence(qw_backend *b) {
    qw_error err;
    sequence s = {b};
    CHECK_OK(b->ops->open_seq(b, &s.seq, &err));
    return s;
}

/* A sequence on a back end of its own. */
static inline sequence open_sequence(model *m, const char *kernels, size_t pool) {
    sequence s = add_sequence(open_backend(m, kernels, pool));
    s.owns_backend = true;
    return s;
}

static inline void close_sequence(sequence s) {
    s.backend->ops->close_seq(s.backend, s.seq);
    if (s.owns_backend) s.backend->ops->close(s.backend);
}

static inline void set_length(sequence s, size_t length) {
    s.backend->ops->set_length(s.backend, s.seq, length);
}

static inline void reserve_more(sequence s, size_t rows) {
    qw_error err;
    CHECK_OK(s.backend->ops->reserve(s.backend, s.seq, s.seq->length + rows, &err));
}

/* Reserves room, and asks for all logits unless `logits` is NULL. */
static inline qw_span next_span(sequence s, qw_phase phase, const qw_token *tokens, size_t count,
                                float *logits) {
    reserve_more(s, count);
    qw_span span = {s.seq, phase, tokens, count, s.seq->length + s.position_offset, s.window};
    span.want = logits ? QW_LOGITS_ALL : QW_LOGITS_NONE;
    span.logits = logits;
    return span;
}

static inline void run_span(sequence s, qw_span span) {
    qw_error err;
    CHECK_OK(s.backend->ops->run(s.backend, &span, 1, &err));
}

static inline void commit(sequence s, size_t count) {
    qw_error err;
    CHECK_OK(s.backend->ops->commit(s.backend, s.seq, count, &err));
}

/* Prefills tokens [first, end), `batch` at a time. The caller frees their logits. */
static inline float *feed(sequence s, const model *m, size_t first, size_t end, size_t batch) {
    size_t vocab = s.backend->shape->vocab;
    float *logits = qw_alloc((end - first) * vocab, sizeof *logits);
    for (size_t at = first; at < end; at += batch)
        run_span(s, next_span(s, QW_PREFILL, m->tokens + at, qw_min(batch, end - at),
                              logits + (at - first) * vocab));
    return logits;
}

/* MLX lists a fixed number of the best logits; on CUDA the number depends on the row. */
static inline void check_topk(const qw_backend *b, const qw_topk *list, const float *row,
                              size_t topk_ids) {
    size_t vocab = b->shape->vocab;
    size_t ids = topk_ids ? topk_ids : vocab;
    float least = INFINITY;
    for (size_t i = 0; i < list->count; i++) {
        CHECK((size_t)list->best[i].token < ids && row[list->best[i].token] == list->best[i].value);
        least = fminf(least, list->best[i].value);
    }
    size_t as_high = 0;
    double total = 0;
    for (size_t i = 0; i < vocab; i++) {
        as_high += i < ids && row[i] >= least;
        total += exp((double)row[i]);
    }
    CHECK(as_high == list->count && list->count >= (is_mlx(b->name) ? qw_min(ids, 200) : 1));
    CHECK_NEAR(list->normalizer, log(total), 1e-4);
}

/* Runs spans as the engine does. Where the back end has top-k lists, decode spans ask for those
 * instead of logits; the lists are checked, and the whole rows are fetched afterwards. */
static inline void run_batch(qw_backend *b, const qw_span *spans, size_t count) {
    qw_error err;
    qw_span *asked = qw_clone(spans, count, sizeof *spans);
    for (qw_span *span = asked; span < asked + count && b->has_topk; span++) {
        if (span->phase != QW_DECODE || span->want == QW_LOGITS_NONE) continue;
        span->topk = qw_alloc(span->count, sizeof *span->topk);
        span->logits = NULL;
    }
    CHECK_OK(b->ops->run(b, asked, count, &err));
    for (size_t i = 0; i < count; i++) {
        size_t rows = spans[i].want == QW_LOGITS_ALL ? spans[i].count : 1;
        for (size_t row = 0; row < rows && asked[i].topk && spans[i].logits; row++) {
            float *logits = spans[i].logits + row * b->shape->vocab;
            CHECK_OK(b->ops->fetch_logits(b, spans[i].seq, row, logits, &err));
            check_topk(b, &asked[i].topk[row], logits, spans[i].topk_ids);
        }
        free(asked[i].topk);
    }
    free(asked);
}

/* Decodes tokens [first, end) one at a time. The caller frees their logits. */
static inline float *decode(sequence s, const model *m, size_t first, size_t end) {
    size_t vocab = s.backend->shape->vocab;
    float *logits = qw_alloc((end - first) * vocab, sizeof *logits);
    for (size_t at = first; at < end; at++) {
        qw_span span = next_span(s, QW_DECODE, m->tokens + at, 1, logits + (at - first) * vocab);
        run_batch(s.backend, &span, 1);
    }
    return logits;
}

/* Runs tokens [first, end) as one decode span: a draft, if there are two or more. The caller frees
 * their logits. */
static inline float *run_draft(sequence s, const model *m, size_t first, size_t end) {
    float *logits = qw_alloc((end - first) * s.backend->shape->vocab, sizeof *logits);
    qw_span span = next_span(s, QW_DECODE, m->tokens + first, end - first, logits);
    run_batch(s.backend, &span, 1);
    return logits;
}

enum { GUESSES = 3 };

/* Reserves room. `out` is [count] and `logits` [count][VOCAB]. */
static inline qw_guess next_guess(sequence s, size_t first_row, size_t count, qw_token *out,
                                  float *logits) {
    reserve_more(s, count);
    qw_guess g = {s.seq, 7, s.seq->length + s.position_offset, first_row, count};
    g.out = out;
    g.logits = logits;
    return g;
}

static inline void check_greedy(const qw_guess *g) {
    for (size_t i = 0; i < g->count * VOCAB; i++)
        CHECK(g->logits[i] <= g->logits[i / VOCAB * VOCAB + (size_t)g->out[i / VOCAB]]);
}

/* Makes GUESSES guesses. The caller frees their logits. */
static inline float *guess(sequence s, size_t first_row) {
    qw_error err;
    qw_token tokens[GUESSES];
    float *logits = qw_alloc((size_t)GUESSES * VOCAB, sizeof *logits);
    qw_guess g = next_guess(s, first_row, GUESSES, tokens, logits);
    CHECK_OK(s.backend->ops->guess(s.backend, &g, 1, &err));
    check_greedy(&g);
    return logits;
}

/* Always the same rows, with values up to `amplitude`. The state stays as it is. */
static inline void append_random_kv(sequence s, size_t count, float amplitude) {
    qw_error err;
    qw_backend *b = s.backend;
    if (count == 0) return;
    reserve_more(s, count);
    for (size_t plane = 0; plane < b->plane_count; plane++) {
        if (b->planes[plane].kind != QW_PLANE_ROWS) continue;
        size_t halves = count * b->planes[plane].unit_bytes / sizeof(qw_half);
        qw_half *rows = qw_alloc(halves, sizeof *rows);
        uint64_t seed = 5;
        for (size_t i = 0; i < halves; i++)
            rows[i] = qw_half_from_float(amplitude * random_unit(&seed));
        bool has_cells =
            b->planes[plane].id == QW_PLANE_KV || b->planes[plane].id == QW_PLANE_MTP_KV;
        for (size_t at = 0; has_cells && b->shape->quantized_kv && at < halves;
             at += qw_shape_cell_halves(b->shape)) {
            float values[QW_MAX_HEAD_DIM];
            for (size_t i = 0; i < b->shape->head_dim; i++)
                values[i] = amplitude * random_unit(&seed);
            qw_kv_cell_pack(b->shape, values, rows + at);
        }
        CHECK_OK(b->ops->load(b, s.seq, plane, s.seq->length, count, rows, &err));
        free(rows);
    }
    set_length(s, s.seq->length + count);
}

static inline void check_near(const float *got, const float *want, size_t rows,
                              double rms_tolerance) {
    double squares = 0;
    for (size_t i = 0; i < rows * VOCAB; i++) {
        CHECK_NEAR(got[i], want[i], 12 * rms_tolerance);
        squares += pow((double)(got[i] - want[i]), 2);
    }
    CHECK_NEAR(sqrt(squares / (double)(rows * VOCAB)), 0, rms_tolerance);
}

/* Root-mean-square errors, on logits with a standard deviation of 2. The reference keeps
 * activations in f32. Float kernels differ from it mainly where KV rounds the other way. The CPU's
 * integer kernels round activations to 8 bits, and CUDA rounds them and the weights to binary16. */
#define FLOAT_TOLERANCE 1e-3
#define INTEGER_TOLERANCE 0.1
#define GPU_TOLERANCE 0.015
/* On a GPU, MLX keeps activations in the weights' type: at worst bf16, with 8 bits. */
#define BF16_TOLERANCE 0.2

/* Rounded activations flip close choices of experts, which puts a token far off: about one in five
 * at 8 bits, and one in a hundred on a GPU. Rounded keys do the same to an indexer's blocks. So
 * only most tokens must agree here; the tests of batching compare all of them. */
static inline void check_logits(const model *m, const char *kernels, const float *got,
                                const float *want, size_t rows) {
    const qw_weights *w = m->weights;
    bool integer = qw_coding_is_integer(w->head.layout.coding) || w->prequantized;
    bool gpu = is_cuda(kernels);
    double tolerance = gpu ? GPU_TOLERANCE : integer ? INTEGER_TOLERANCE : FLOAT_TOLERANCE;
    /* Rounding puts some of the 8-bit codes a whole step from the reference's. */
    if (w->shape.quantized_kv && gpu) tolerance *= 2;
    if (is_mlx(kernels)) tolerance = mlx_rounds_any(w) ? INTEGER_TOLERANCE : FLOAT_TOLERANCE;
    if (is_mlx(kernels) && mlx_device(kernels) != QW_MLX_CPU) tolerance = BF16_TOLERANCE;
    bool same_experts = tolerance <= FLOAT_TOLERANCE || w->shape.experts == w->shape.active_experts;
    if (same_experts && !w->shape.index_budget) {
        check_near(got, want, rows, tolerance);
        return;
    }
    size_t far = 0;
    for (size_t row = 0; row < rows; row++, got += VOCAB, want += VOCAB) {
        double squares = 0;
        for (size_t i = 0; i < VOCAB; i++) squares += pow((double)(got[i] - want[i]), 2);
        CHECK(isfinite(squares));
        far += sqrt(squares / (double)VOCAB) > tolerance;
    }
    if ((tolerance <= FLOAT_TOLERANCE ? 10 : gpu ? 3 : 2) * far >= qw_max(rows, 1))
        FAIL("%zu of %zu tokens disagree", far, rows);
}

static inline void check_same(const float *got, const float *want, size_t rows) {
    for (size_t i = 0; i < rows * VOCAB; i++) CHECK(got[i] == want[i]);
}

/* Compares two ways to batch the same tokens. MLX chooses its kernels by the batch's size. */
static inline void check_split(const model *m, const char *kernels, const float *got,
                               const float *want, size_t rows) {
    if (is_mlx(kernels))
        check_logits(m, kernels, got, want, rows);
    else
        check_same(got, want, rows);
}

static inline size_t plane_units(sequence s, size_t plane) {
    const qw_plane *p = &s.backend->planes[plane];
    return p->kind == QW_PLANE_ROWS ? s.seq->length : p->units;
}

/* Copies a plane's units from `first` on. */
static inline void copy_plane(sequence to, sequence from, size_t plane, size_t first) {
    qw_error err;
    const qw_plane *p = &from.backend->planes[plane];
    size_t run = p->kind == QW_PLANE_ROWS ? 37 : 2; /* Uneven runs cross tiles and pages. */
    size_t units = plane_units(from, plane);
    void *bytes = qw_alloc(run, p->unit_bytes);
    for (size_t at = first; at < units; at += run) {
        size_t count = qw_min(run, units - at);
        CHECK_OK(from.backend->ops->save(from.backend, from.seq, plane, at, count, bytes, &err));
        CHECK_OK(to.backend->ops->load(to.backend, to.seq, plane, at, count, bytes, &err));
    }
    free(bytes);
}

/* Through the planes, so the two may be on different back ends. */
static inline void copy_sequence(sequence to, sequence from) {
    CHECK(to.backend->plane_count == from.backend->plane_count);
    set_length(to, 0);
    reserve_more(to, from.seq->length);
    set_length(to, from.seq->length);
    for (size_t plane = 0; plane < from.backend->plane_count; plane++)
        copy_plane(to, from, plane, 0);
}

typedef QW_ARRAY(float) logit_rows;

/* Frees the logits. */
static inline void collect(logit_rows *all, float *logits, size_t rows) {
    QW_APPEND(all, logits, rows * VOCAB);
    free(logits);
}

/* The caller frees the bytes. */
static inline char *save_plane(sequence s, size_t plane, size_t *size) {
    qw_error err;
    *size = plane_units(s, plane) * s.backend->planes[plane].unit_bytes;
    char *bytes = qw_alloc(*size, 1);
    CHECK_OK(s.backend->ops->save(s.backend, s.seq, plane, 0, plane_units(s, plane), bytes, &err));
    return bytes;
}

/* Most blocks get the same key, so only the rule for ties picks among them. The rest have keys of
 * their own. The rows span several pages, and with experts several runs of chosen rows. */
static inline void check_choice(const char *tested, model_kind kind, size_t depth,
                                qw_window window) {
    enum { EACH = 6 };
    qw_error err;
    model m = load(kind, QW_QUANTIZE_NONE);
    m.weights->shape.context = qw_max(m.weights->shape.context, 2 * depth);
    logit_rows all[2] = {{0}};
    for (size_t i = 0; i < 2; i++) {
        sequence s = open_sequence(&m, i ? tested : NULL, 1);
        s.window = window;
        append_random_kv(s, depth, 2);
        size_t size;
        char *keys = save_plane(s, QW_PLANE_INDEX, &size);
        size_t block_bytes = size / depth * QW_INDEX_BLOCK;
        for (size_t block = 1; block < depth / QW_INDEX_BLOCK; block++)
            if (block % 50) memcpy(keys + block * block_bytes, keys, block_bytes);
        CHECK_OK(s.backend->ops->load(s.backend, s.seq, QW_PLANE_INDEX, 0, depth, keys, &err));
        collect(&all[i], feed(s, &m, 0, EACH, EACH), EACH);
        collect(&all[i], decode(s, &m, EACH, 2 * (size_t)EACH), EACH);
        free(keys);
        close_sequence(s);
    }
    check_logits(&m, tested, all[1].items, all[0].items, 2 * (size_t)EACH);
    free(all[0].items);
    free(all[1].items);
    unload(&m);
}
