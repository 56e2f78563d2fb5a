/* Attention. All query heads that share a KV head go through a page together, so it is read once.
 *
 * Each page gives a partial result, or part, with a softmax of its own, and parts are merged in
 * order. The result is therefore the same whether one task walks all pages (prefill) or the pages
 * are spread over threads (decode).
 *
 * With an indexer each token has rows of its own, and a run of those takes the place of a page. */
#include <math.h>

#include "backend/cpu/cpu.h"
#include "backend/kv_cell.h"

enum {
    BLOCK_QUERIES = 48, /* Per task; a multiple of every float kernel's block. */
    WAVE_PAGES = 32,    /* Pages that are spread over the threads before they are merged. */
    SCORE_STRIDE = QW_PAGE_TOKENS + QW_PAD_FLOATS,
};

/* One segment's part of a layer. Below, tokens are counted from the segment's first. */
typedef struct {
    const qw_cpu *cpu;
    const qw_attention_weights *weights;
    qw_cpu_seq *seq;
    qw_kv *kv;
    size_t index;
    size_t pass_token; /* The first token's place in the pass. */
    size_t kv_row;     /* Its row of KV. */
    size_t tokens;
    qw_window window;
    size_t key_col;      /* In `projected`. */
    size_t group;        /* Query heads per KV head. */
    size_t stride;       /* Of a query, and of a part: [head_dim] sums and a qw_softmax_part. */
    size_t block_tokens; /* Per task. */
    size_t first_page, wave_pages;
    size_t first_choice; /* The first token's place in cpu->choices. */
} layer;

/* Some tokens' queries to one KV head, as [token][group]. */
typedef struct {
    size_t kv_head, first_token, tokens;
    float *queries;
} block;

static size_t max_queries(const qw_shape *shape) {
    return qw_max(BLOCK_QUERIES, shape->heads / shape->kv_heads);
}

static size_t block_floats(const qw_shape *shape) {
    return max_queries(shape) * (shape->head_dim + QW_PAD_FLOATS);
}

/* Scores; then queries, one page's partial results, and the merged ones. */
size_t qw_cpu_attention_scratch(const qw_shape *shape) {
    return max_queries(shape) * SCORE_STRIDE + 3 * block_floats(shape);
}

/* Per KV head: queries, the merged parts, and a wave of parts. */
size_t qw_cpu_attention_parts(const qw_shape *shape) {
    return shape->kv_heads * (2 + WAVE_PAGES) * block_floats(shape);
}

static void rotation_of_token(void *context, size_t token, size_t thread) {
    const qw_cpu *cpu = context;
    const qw_segment *segment = qw_cpu_segment_of(cpu, token);
    size_t half = cpu->base.shape->rotary_dim / 2;
    float *row = qw_row(cpu->rotation, token);
    double ratio = pow((double)cpu->base.shape->rope_theta, -1.0 / (double)qw_max(half, 1));
    const qw_image_span *image = &segment->image;
    size_t index = token - segment->first_token;
    /* A token of an image has a position for each pair, so for it this is only the frequency. */
    double turn = image->embeddings ? 1 : (double)(segment->position + index);
    for (size_t j = 0; j < half; j++) {
        double angle = turn * qw_shape_rope_stretch(cpu->base.shape, j);
        if (image->embeddings)
            angle *= (double)(segment->position +
                              qw_image_position(image->first + index, image->cols, j));
        row[j] = (float)cos(angle);
        row[half + j] = (float)sin(angle);
        turn *= ratio;
    }
}

void qw_cpu_prepare_rotation(qw_cpu *cpu) {
    qw_pool_run(cpu->pool, cpu->pass.tokens, rotation_of_token, cpu);
}

static void norm_and_rotate(const layer *l, size_t token, float *head, const float *norm) {
    const qw_cpu *cpu = l->cpu;
    const qw_shape *s = cpu->base.shape;
    if (norm)
        cpu->kernels->normalize(head, head, norm, s->head_dim, (float)s->head_dim, s->norm_eps, 1);
    qw_rotate(head, qw_row(cpu->rotation, l->pass_token + token), s->rotary_dim / 2);
}

/* A task per key tile and head, so that no two threads write to one cache line. */
static void store_kv(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_cpu *cpu = l->cpu;
    const qw_shape *s = cpu->base.shape;
    size_t head = task % s->kv_heads;
    size_t tile_start = (l->kv_row / QW_TILE_ROWS + task / s->kv_heads) * QW_TILE_ROWS;
    size_t end = qw_min(tile_start + QW_TILE_ROWS, l->kv_row + l->tokens);
    for (size_t row = qw_max(tile_start, l->kv_row); row < end; row++) {
        size_t token = row - l->kv_row;
        float *key =
            qw_row(cpu->projected, l->pass_token + token) + l->key_col + head * s->head_dim;
        const float *value = key + l->weights->key.rows;
        norm_and_rotate(l, token, key, l->weights->key_norm);
        qw_half narrow[2][QW_MAX_HEAD_DIM];
        qw_kv_cell_pack(s, key, narrow[0]);
        qw_kv_cell_pack(s, value, narrow[1]);
        qw_kv_put(l->kv, row, l->index, head, narrow[0], narrow[1]);
    }
}

static float *projected_query(const layer *l, const block *b, size_t query) {
    size_t head = b->kv_head * l->group + query % l->group;
    return qw_row(l->cpu->projected, l->pass_token + b->first_token + query / l->group) +
           head * qw_shape_query_stride(l->cpu->base.shape);
}

static qw_softmax_part *softmax_of(const layer *l, float *parts, size_t query) {
    return (qw_softmax_part *)(parts + query * l->stride + l->cpu->base.shape->head_dim);
}

static void begin_block(const layer *l, const block *b, float *merged) {
    size_t dim = l->cpu->base.shape->head_dim;
    float scale = 1 / sqrtf((float)dim);
    for (size_t q = 0; q < b->tokens * l->group; q++) {
        float *query = projected_query(l, b, q);
        norm_and_rotate(l, b->first_token + q / l->group, query, l->weights->query_norm);
        for (size_t i = 0; i < dim; i++) b->queries[q * l->stride + i] = query[i] * scale;
        memset(merged + q * l->stride, 0, dim * sizeof *merged);
        *softmax_of(l, merged, q) = (qw_softmax_part){-INFINITY, 0};
    }
}

/* How many of the page's rows the token may see. */
static size_t visible(const layer *l, size_t token, size_t page) {
    size_t length = l->kv_row + token + 1;
    return qw_min(length - qw_min(length, page * QW_PAGE_TOKENS), QW_PAGE_TOKENS);
}

/* Sets the scores that lie outside the token's window to minus infinity. Returns what `visible`
 * does, or 0 if none is left. */
static size_t apply_window(const layer *l, size_t token, size_t page, float *scores) {
    size_t valid = visible(l, token, page);
    size_t start = page * QW_PAGE_TOKENS;
    size_t first = qw_max(l->window.opening, start) - start;
    size_t end =
        qw_min(qw_max(qw_window_start(l->window, l->kv_row + token), start) - start, valid);
    for (size_t i = first; i < end; i++) scores[i] = -INFINITY;
    return first == 0 && end == valid ? 0 : valid;
}

static void attend_chosen_rows(const layer *l, const block *b, size_t run, float *scores,
                               float *parts) {
    const qw_cpu *cpu = l->cpu;
    const uint32_t *chosen =
        qw_cpu_chosen_rows(cpu, l->first_choice + b->first_token) + run * QW_PAGE_TOKENS;
    size_t count =
        qw_min(cpu->choices.counts[l->first_choice + b->first_token] - run * QW_PAGE_TOKENS,
               QW_PAGE_TOKENS);
    const qw_half *rows[QW_PAGE_TOKENS];
    for (size_t i = 0; i < qw_round_up(count, 4); i++)
        rows[i] = qw_kv_row(l->kv, chosen[qw_min(i, count - 1)], l->index, b->kv_head);
    qw_gathered gathered = {rows,      count,  b->queries,   parts,           l->group,
                            l->stride, scores, SCORE_STRIDE, l->kv->quantized};
    cpu->kernels->score_rows(&gathered);
    for (size_t q = 0; q < l->group; q++)
        *softmax_of(l, parts, q) = cpu->kernels->softmax(scores + q * SCORE_STRIDE, count,
                                                         qw_round_up(count, QW_TILE_ROWS));
    cpu->kernels->mix_rows(&gathered);
}

static void score_page(const layer *l, const block *b, size_t page, size_t rows, float *scores) {
    const qw_kernels *k = l->cpu->kernels;
    const qw_kv *kv = l->kv;
    const qw_half *keys = qw_kv_keys(kv, page, l->index, b->kv_head);
    for (size_t at = 0; at < rows; at += QW_TILE_ROWS)
        (kv->quantized ? k->key_product : k->float_product)(&(qw_product){
            qw_plain_layout(QW_F16), keys + at * kv->cell_halves, kv->head_dim, b->queries,
            l->stride, b->tokens * l->group, scores + at, SCORE_STRIDE, false});
}

static void mix_page(const layer *l, const block *b, size_t page, size_t rows, const float *weights,
                     float *parts) {
    const qw_kernels *k = l->cpu->kernels;
    const qw_kv *kv = l->kv;
    const qw_half *values = qw_kv_values(kv, page, l->index, b->kv_head);
    float scales[QW_PAGE_TOKENS * QW_KV_SCALES];
    if (kv->quantized)
        k->widen_halves(scales, values + kv->head_dim / 2 * QW_PAGE_TOKENS,
                        qw_round_up(rows * QW_KV_SCALES, QW_TILE_ROWS));
    for (size_t d = 0; d < kv->head_dim; d += QW_TILE_ROWS) {
        const qw_half *tile = values + (kv->quantized ? d / 2 : d) * QW_PAGE_TOKENS;
        qw_product p = {qw_plain_layout(QW_F16), tile, rows,     weights, SCORE_STRIDE,
                        b->tokens * l->group,    NULL, l->stride};
        p.out = parts + d;
        if (kv->quantized)
            k->value_product(&p, scales + d / QW_KV_SCALE_CODES);
        else
            k->float_product(&p);
    }
}

static void attend_page(const layer *l, const block *b, size_t page, float *scores, float *parts) {
    const qw_cpu *cpu = l->cpu;
    if (l->kv->indexed) {
        attend_chosen_rows(l, b, page, scores, parts);
        return;
    }
    size_t queries = b->tokens * l->group;
    size_t rows = visible(l, b->first_token + b->tokens - 1, page);
    score_page(l, b, page, rows, scores);
    for (size_t q = 0; q < queries; q++) {
        size_t valid =
            apply_window(l, b->first_token + q / l->group, page, scores + q * SCORE_STRIDE);
        *softmax_of(l, parts, q) = valid == 0
                                       ? (qw_softmax_part){-INFINITY, 0}
                                       : cpu->kernels->softmax(scores + q * SCORE_STRIDE, valid,
                                                               qw_round_up(rows, QW_TILE_ROWS));
    }
    mix_page(l, b, page, rows, scores, parts);
}

/* exp(x), or 0 where that is far below rounding. */
static float exp_or_zero(float x) {
    return x < -40 ? 0 : expf(x);
}

static void merge_page(const layer *l, const block *b, float *parts, float *merged) {
    for (size_t q = 0; q < b->tokens * l->group; q++) {
        qw_softmax_part page = *softmax_of(l, parts, q);
        qw_softmax_part *all = softmax_of(l, merged, q);
        if (page.total == 0) continue;
        bool higher = page.top > all->top;
        float old_share = higher ? exp_or_zero(all->top - page.top) : 1;
        float new_share = higher ? 1 : exp_or_zero(page.top - all->top);
        l->cpu->kernels->blend(merged + q * l->stride, old_share, parts + q * l->stride, new_share,
                               l->cpu->base.shape->head_dim);
        *all = (qw_softmax_part){higher ? page.top : all->top,
                                 all->total * old_share + page.total * new_share};
    }
}

static void end_block(const layer *l, const block *b, float *merged) {
    const qw_cpu *cpu = l->cpu;
    size_t dim = cpu->base.shape->head_dim;
    for (size_t q = 0; q < b->tokens * l->group; q++) {
        size_t token = l->pass_token + b->first_token + q / l->group;
        size_t col = (b->kv_head * l->group + q % l->group) * dim;
        float *out = qw_row(cpu->input.floats, token) + col;
        float scale = 1 / softmax_of(l, merged, q)->total;
        for (size_t i = 0; i < dim; i++) out[i] = merged[q * l->stride + i] * scale;
        if (cpu->base.shape->family == QW_FAMILY_QWEN)
            cpu->kernels->sigmoid_gate(out, out, projected_query(l, b, q) + dim, dim);
        qw_cpu_quantize_input(cpu, token, col, dim);
    }
}

/* The pages that any token of a block may see. The window leaves one gap among them. */
typedef struct {
    size_t count, before_gap, gap;
} page_list;

static page_list pages_of(const layer *l, const block *b) {
    if (l->kv->indexed)
        return (page_list){
            qw_div_up(l->cpu->choices.counts[l->first_choice + b->first_token], QW_PAGE_TOKENS)};
    size_t first = l->kv_row + b->first_token;
    size_t before = qw_div_up(qw_min(l->window.opening, first), QW_PAGE_TOKENS);
    size_t gap = qw_max(qw_window_start(l->window, first) / QW_PAGE_TOKENS, before) - before;
    return (page_list){qw_div_up(first + b->tokens, QW_PAGE_TOKENS) - gap, before, gap};
}

static size_t page_at(page_list pages, size_t index) {
    return index < pages.before_gap ? index : index + pages.gap;
}

static void attend_all_pages(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_shape *s = l->cpu->base.shape;
    size_t blocks = qw_div_up(l->tokens, l->block_tokens);
    float *scores = qw_row(l->cpu->thread_scratch, thread);
    /* The latest tokens have the most to read, so they start first. */
    block b = {.kv_head = task / blocks,
               .first_token = (blocks - 1 - task % blocks) * l->block_tokens,
               .queries = scores + max_queries(s) * SCORE_STRIDE};
    b.tokens = qw_min(l->block_tokens, l->tokens - b.first_token);
    float *parts = b.queries + block_floats(s);
    float *merged = parts + block_floats(s);
    begin_block(l, &b, merged);
    page_list pages = pages_of(l, &b);
    for (size_t i = 0; i < pages.count; i++) {
        attend_page(l, &b, page_at(pages, i), scores, parts);
        merge_page(l, &b, parts, merged);
    }
    end_block(l, &b, merged);
}

/* Slots of a KV head's shared memory: 0 is its queries, 1 the merged parts, then the wave's. */
static float *shared_slot(const layer *l, size_t kv_head, size_t slot) {
    return l->cpu->attention_parts +
           (kv_head * (2 + WAVE_PAGES) + slot) * l->tokens * l->group * l->stride;
}

static block shared_block(const layer *l, size_t kv_head) {
    return (block){kv_head, 0, l->tokens, shared_slot(l, kv_head, 0)};
}

static void attend_wave_page(void *context, size_t task, size_t thread) {
    const layer *l = context;
    block b = shared_block(l, task / l->wave_pages);
    size_t page = task % l->wave_pages;
    attend_page(l, &b, page_at(pages_of(l, &b), l->first_page + page),
                qw_row(l->cpu->thread_scratch, thread), shared_slot(l, b.kv_head, 2 + page));
}

static void merge_wave(void *context, size_t kv_head, size_t thread) {
    const layer *l = context;
    block b = shared_block(l, kv_head);
    float *merged = shared_slot(l, kv_head, 1);
    for (size_t page = 0; page < l->wave_pages; page++)
        merge_page(l, &b, shared_slot(l, kv_head, 2 + page), merged);
    if (l->first_page + l->wave_pages == pages_of(l, &b).count) end_block(l, &b, merged);
}

static void attend_in_waves(layer *l) {
    size_t kv_heads = l->cpu->base.shape->kv_heads;
    for (size_t head = 0; head < kv_heads; head++) {
        block b = shared_block(l, head);
        begin_block(l, &b, shared_slot(l, head, 1));
    }
    size_t pages = pages_of(l, &(block){.tokens = l->tokens}).count;
    for (l->first_page = 0; l->first_page < pages; l->first_page += WAVE_PAGES) {
        l->wave_pages = qw_min(WAVE_PAGES, pages - l->first_page);
        qw_pool_run(l->cpu->pool, kv_heads * l->wave_pages, attend_wave_page, l);
        qw_pool_run(l->cpu->pool, kv_heads, merge_wave, l);
    }
}

static layer layer_of(const qw_cpu *cpu, const qw_attention_weights *weights, size_t index,
                      const qw_segment *segment, size_t key_col) {
    const qw_shape *s = cpu->base.shape;
    size_t group = s->heads / s->kv_heads;
    return (layer){.cpu = cpu,
                   .weights = weights,
                   .seq = segment->seq,
                   .kv = &segment->seq->kv,
                   .index = index,
                   .pass_token = segment->first_token,
                   .kv_row = segment->kv_row,
                   .tokens = segment->count,
                   .window = segment->window,
                   .key_col = key_col,
                   .group = group,
                   .stride = s->head_dim + QW_PAD_FLOATS,
                   .block_tokens = s->index_budget ? 1 : max_queries(s) / group};
}

static qw_indexing indexing_of(const layer *l) {
    return (qw_indexing){l->cpu,    l->weights,    l->seq,
                         l->index,  l->pass_token, l->kv_row,
                         l->tokens, l->window,     l->key_col + 2 * l->weights->key.rows};
}

static void store_segment(layer *l) {
    if (l->kv->indexed) qw_cpu_store_index_keys(indexing_of(l));
    size_t tiles = qw_div_up(l->kv_row % QW_TILE_ROWS + l->tokens, QW_TILE_ROWS);
    qw_pool_run(l->cpu->pool, tiles * l->cpu->base.shape->kv_heads, store_kv, l);
}

/* A few tokens are spread over the threads by pages, and many by blocks of tokens. */
static void attend_segment(layer *l) {
    if (l->tokens <= l->block_tokens) {
        attend_in_waves(l);
        return;
    }
    size_t kv_heads = l->cpu->base.shape->kv_heads;
    size_t blocks_for_all_threads = qw_div_up(qw_pool_threads(l->cpu->pool), kv_heads);
    l->block_tokens = qw_min(l->block_tokens, qw_div_up(l->tokens, blocks_for_all_threads));
    assert(l->block_tokens > 0);
    qw_pool_run(l->cpu->pool, kv_heads * qw_div_up(l->tokens, l->block_tokens), attend_all_pages,
                l);
}

static layer some_tokens(layer l, size_t first, size_t most) {
    l.pass_token += first;
    l.kv_row += first;
    l.tokens = qw_min(most, l.tokens - first);
    return l;
}

/* Tokens go one by one, by runs of rows, if there are too few to keep the threads busy. */
static void attend_with_indexer(const layer *l) {
    for (size_t first = 0; first < l->tokens; first += QW_CPU_INDEX_TOKENS) {
        layer chosen = some_tokens(*l, first, QW_CPU_INDEX_TOKENS);
        qw_cpu_choose_rows(indexing_of(&chosen));
        bool few = chosen.tokens * l->cpu->base.shape->kv_heads < qw_pool_threads(l->cpu->pool);
        for (size_t t = 0; t < chosen.tokens; t += few ? 1 : chosen.tokens) {
            layer part = some_tokens(chosen, t, few ? 1 : chosen.tokens);
            part.first_choice = t;
            attend_segment(&part);
        }
    }
}

void qw_cpu_store_kv(qw_cpu *cpu, const qw_attention_weights *weights, size_t index) {
    const qw_matrix *matrices[] = {&weights->key, &weights->value, &weights->index_key};
    qw_cpu_project(cpu, matrices, cpu->base.shape->index_budget ? 3 : 2);
    for (size_t i = 0; i < cpu->pass.segment_count; i++) {
        layer l = layer_of(cpu, weights, index, &cpu->pass.segments[i], 0);
        store_segment(&l);
    }
}

void qw_cpu_attention(qw_cpu *cpu, const qw_attention_weights *weights, size_t index) {
    const qw_matrix *matrices[] = {&weights->query, &weights->key, &weights->value,
                                   &weights->index_key, &weights->index_query};
    qw_cpu_project(cpu, matrices, cpu->base.shape->index_budget ? 5 : 3);
    for (size_t i = 0; i < cpu->pass.segment_count; i++) {
        layer l = layer_of(cpu, weights, index, &cpu->pass.segments[i], weights->query.rows);
        store_segment(&l);
        if (l.kv->indexed)
            attend_with_indexer(&l);
        else
            attend_segment(&l);
    }
    qw_cpu_project_back(cpu, &weights->out);
}
