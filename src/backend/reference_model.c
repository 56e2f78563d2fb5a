/* The model's maths, written to be read: one token at a time, directly on the planes' layouts. */
#include "backend/reference_model.h"

#include <math.h>
#include <stdlib.h>

#include "backend/kv_cell.h"
#include "backend/token_log.h"

typedef qw_reference_seq sequence;

/* Where a token stands in its sequence. */
typedef struct {
    size_t row;
    qw_window window;
    const qw_logged_token *log; /* The sequence's, up to this token. */
} place;

/* One layer's keys and values: row t starts at first_row + t * stride. */
typedef struct {
    qw_half *first_row;
    size_t stride;
    qw_half *first_index; /* Likewise, for the indexer's keys. */
    size_t index_stride;
} layer_kv;

static float *vector(size_t size) {
    return qw_alloc(size, sizeof(float));
}

static float dot(const float *a, const float *b, size_t n) {
    double sum = 0;
    for (size_t i = 0; i < n; i++) sum += (double)a[i] * (double)b[i];
    return (float)sum;
}

/* The caller frees the result. */
static float *times(const qw_matrix *matrix, const float *x) {
    float *out = vector(matrix->rows);
    float *row = vector(matrix->cols);
    for (size_t r = 0; r < matrix->rows; r++) {
        qw_matrix_row(matrix, r, row);
        out[r] = dot(row, x, matrix->cols);
    }
    free(row);
    return out;
}

static void add_product(float *residual, const qw_matrix *matrix, const float *x) {
    float *product = times(matrix, x);
    for (size_t i = 0; i < matrix->rows; i++) residual[i] += product[i];
    free(product);
}

static void rms_norm(float *out, const float *x, const float *weight, size_t n, float eps) {
    float scale = 1 / sqrtf(dot(x, x, n) / (float)n + eps);
    for (size_t i = 0; i < n; i++) out[i] = x[i] * scale * weight[i];
}

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static float silu(float x) {
    return x * sigmoid(x);
}

static void norm_and_rotate(const qw_shape *s, float *head, size_t dim, const float *norm,
                            const qw_logged_token *at) {
    if (norm) rms_norm(head, head, norm, dim, s->norm_eps);
    size_t half = s->rotary_dim / 2;
    for (size_t j = 0; j < half; j++) {
        double angle = qw_logged_position(at, j) * qw_shape_rope_freq(s, j);
        double a = (double)head[j];
        double b = (double)head[j + half];
        head[j] = (float)(a * cos(angle) - b * sin(angle));
        head[j + half] = (float)(b * cos(angle) + a * sin(angle));
    }
}

static bool in_window(place at, size_t row) {
    return row < at.window.opening || row >= qw_window_start(at.window, at.row);
}

static void store_index_key(const qw_shape *s, const qw_attention_weights *w, layer_kv kv, place at,
                            const float *x) {
    qw_half *row = kv.first_index + at.row * kv.index_stride;
    float *key = times(&w->index_key, x);
    for (size_t i = 0; i < QW_INDEX_DIM; i++) row[i] = qw_half_from_float(key[i]);
    if ((at.row + 1) % QW_INDEX_BLOCK == 0) {
        size_t first = at.row + 1 - QW_INDEX_BLOCK;
        memset(key, 0, QW_INDEX_DIM * sizeof *key);
        for (size_t t = first; t <= at.row; t++)
            for (size_t i = 0; i < QW_INDEX_DIM; i++)
                key[i] += qw_half_to_float(kv.first_index[t * kv.index_stride + i]) /
                          (float)QW_INDEX_BLOCK;
        norm_and_rotate(s, key, QW_INDEX_DIM, w->index_key_norm, &at.log[first]);
        for (size_t i = 0; i < QW_INDEX_DIM; i++) row[i] = qw_half_from_float(key[i]);
    }
    free(key);
}

/* A block that the window hides altogether ranks below all others. */
static float score_block(const float *queries, layer_kv kv, place at, size_t block) {
    size_t last = (block + 1) * QW_INDEX_BLOCK - 1;
    if (!in_window(at, block * QW_INDEX_BLOCK) && !in_window(at, last)) return -1;
    float key[QW_INDEX_DIM];
    for (size_t i = 0; i < QW_INDEX_DIM; i++)
        key[i] = qw_half_to_float(kv.first_index[last * kv.index_stride + i]);
    float score = 0;
    for (size_t h = 0; h < QW_INDEX_HEADS; h++)
        score += fmaxf(0, dot(queries + h * QW_INDEX_DIM, key, QW_INDEX_DIM));
    return score;
}

typedef struct {
    size_t block;
    float score;
} scored_block;

/* The lower block wins a tie. */
static int best_block_first(const void *left, const void *right) {
    const scored_block *a = left;
    const scored_block *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return qw_compare(a->block, b->block);
}

/* Clears visible[row] outside the best blocks and the open one. */
static void drop_blocks(const qw_shape *s, const qw_attention_weights *w, layer_kv kv, place at,
                        const float *x, bool *visible) {
    size_t blocks = (at.row + 1) / QW_INDEX_BLOCK;
    float *queries = times(&w->index_query, x);
    scored_block *scores = qw_alloc(blocks, sizeof *scores);
    for (size_t h = 0; h < QW_INDEX_HEADS; h++)
        norm_and_rotate(s, queries + h * QW_INDEX_DIM, QW_INDEX_DIM, w->index_query_norm,
                        &at.log[at.row]);
    for (size_t b = 0; b < blocks; b++)
        scores[b] = (scored_block){b, score_block(queries, kv, at, b)};
    qsort(scores, blocks, sizeof *scores, best_block_first);
    for (size_t i = s->index_budget; i < blocks; i++)
        memset(visible + scores[i].block * QW_INDEX_BLOCK, 0, QW_INDEX_BLOCK * sizeof *visible);
    free(scores);
    free(queries);
}

static void attend(const qw_shape *s, const float *query, layer_kv kv, size_t kv_head,
                   const bool *visible, size_t length, float *out) {
    const qw_half *keys = kv.first_row + kv_head * qw_shape_cell_halves(s);
    const qw_half *values = keys + s->kv_heads * qw_shape_cell_halves(s);
    float cell[QW_MAX_HEAD_DIM];
    float *score = vector(length);
    float top = -INFINITY;
    for (size_t t = 0; t < length; t++) {
        if (!visible[t]) continue;
        qw_kv_cell_unpack(s, keys + t * kv.stride, cell);
        for (size_t i = 0; i < s->head_dim; i++) score[t] += query[i] * cell[i];
        score[t] /= sqrtf((float)s->head_dim);
        top = fmaxf(top, score[t]);
    }
    float total = 0;
    for (size_t t = 0; t < length; t++) {
        if (!visible[t]) continue;
        float weight = expf(score[t] - top);
        total += weight;
        qw_kv_cell_unpack(s, values + t * kv.stride, cell);
        for (size_t i = 0; i < s->head_dim; i++) out[i] += weight * cell[i];
    }
    for (size_t i = 0; i < s->head_dim; i++) out[i] /= total;
    free(score);
}

static void attention(const qw_shape *s, const qw_attention_weights *w, layer_kv kv, place at,
                      const float *x, float *residual) {
    size_t halves = qw_shape_cell_halves(s);
    qw_half *row = kv.first_row + at.row * kv.stride;
    float *queries = times(&w->query, x);
    float *keys = times(&w->key, x);
    float *values = times(&w->value, x);
    for (size_t h = 0; h < s->kv_heads; h++) {
        norm_and_rotate(s, keys + h * s->head_dim, s->head_dim, w->key_norm, &at.log[at.row]);
        qw_kv_cell_pack(s, keys + h * s->head_dim, row + h * halves);
        qw_kv_cell_pack(s, values + h * s->head_dim, row + (s->kv_heads + h) * halves);
    }
    bool *visible = qw_alloc(at.row + 1, sizeof *visible);
    for (size_t t = 0; t <= at.row; t++) visible[t] = in_window(at, t);
    if (s->index_budget) {
        store_index_key(s, w, kv, at, x);
        drop_blocks(s, w, kv, at, x, visible);
    }
    float *mixed = vector(s->heads * s->head_dim);
    for (size_t h = 0; h < s->heads; h++) {
        float *query = queries + h * qw_shape_query_stride(s);
        float *out = mixed + h * s->head_dim;
        size_t kv_head = h * s->kv_heads / s->heads;
        norm_and_rotate(s, query, s->head_dim, w->query_norm, &at.log[at.row]);
        attend(s, query, kv, kv_head, visible, at.row + 1, out);
        if (s->family != QW_FAMILY_QWEN) continue;
        for (size_t i = 0; i < s->head_dim; i++) out[i] *= sigmoid(query[s->head_dim + i]);
    }
    add_product(residual, &w->out, mixed);
    free(mixed);
    free(visible);
    free(values);
    free(keys);
    free(queries);
}

/* Replaces u by its convolution, and moves the raw u into the history. */
static void convolve(const float *taps, size_t channels, float *history, float *u) {
    for (size_t c = 0; c < channels; c++) {
        float inputs[QW_CONV_WIDTH] = {[QW_CONV_HISTORY] = u[c]};
        for (size_t j = 0; j < QW_CONV_HISTORY; j++) inputs[j] = history[j * channels + c];
        float sum = 0;
        for (size_t j = 0; j < QW_CONV_WIDTH; j++) sum += taps[j * channels + c] * inputs[j];
        for (size_t j = 0; j < QW_CONV_HISTORY; j++) history[j * channels + c] = inputs[j + 1];
        u[c] = silu(sum);
    }
}

static void delta_rule(float *state, const float *q, const float *k, const float *v, float decay,
                       float beta, float *out) {
    for (size_t i = 0; i < (size_t)QW_DELTA_DIM * QW_DELTA_DIM; i++) state[i] *= decay;
    for (size_t j = 0; j < QW_DELTA_DIM; j++) {
        float recalled = 0;
        for (size_t i = 0; i < QW_DELTA_DIM; i++) recalled += state[i * QW_DELTA_DIM + j] * k[i];
        float delta = beta * (v[j] - recalled);
        for (size_t i = 0; i < QW_DELTA_DIM; i++) {
            state[i * QW_DELTA_DIM + j] += k[i] * delta;
            out[j] += state[i * QW_DELTA_DIM + j] * q[i] / sqrtf(QW_DELTA_DIM);
        }
    }
}

static void delta_net(const qw_shape *s, const qw_delta_weights *w, float *state, const float *x,
                      float *residual) {
    const size_t dim = QW_DELTA_DIM;
    float *u = times(&w->qkv, x);
    float *z = times(&w->z, x);
    float *a = times(&w->a, x);
    float *b = times(&w->b, x);
    convolve(w->conv, qw_shape_conv_channels(s), state + s->value_heads * dim * dim, u);
    for (float *head = u; head < u + 2 * s->key_heads * dim; head += dim) {
        float length = sqrtf(dot(head, head, dim) + 1e-6F);
        for (size_t i = 0; i < dim; i++) head[i] /= length;
    }
    float *mixed = vector(s->value_heads * dim);
    for (size_t h = 0; h < s->value_heads; h++) {
        const float *q = u + qw_shape_key_head(s, h) * dim;
        float *out = mixed + h * dim;
        float rate = (float)log1p(exp((double)(a[h] + w->dt_bias[h])));
        delta_rule(state + h * dim * dim, q, q + s->key_heads * dim,
                   u + (2 * s->key_heads + h) * dim, expf(w->decay[h] * rate), sigmoid(b[h]), out);
        rms_norm(out, out, w->norm, dim, s->norm_eps);
        for (size_t i = 0; i < dim; i++)
            out[i] *= (s->sigmoid_output_gate ? sigmoid : silu)(z[h * dim + i]);
    }
    add_product(residual, &w->out, mixed);
    free(mixed);
    free(b);
    free(a);
    free(z);
    free(u);
}

static void add_ffn(const qw_matrix *gate, const qw_matrix *up, const qw_matrix *down,
                    const float *x, float share, float *residual) {
    float *gates = times(gate, x);
    float *hidden = times(up, x);
    for (size_t i = 0; i < up->rows; i++) hidden[i] *= silu(gates[i]) * share;
    add_product(residual, down, hidden);
    free(hidden);
    free(gates);
}

static void add_experts(const qw_shape *s, const qw_expert_weights *w, const float *x,
                        float *residual) {
    float *scores = times(&w->router, x);
    size_t chosen[QW_MAX_ACTIVE_EXPERTS] = {0};
    float logits[QW_MAX_ACTIVE_EXPERTS];
    float total = 0;
    for (size_t i = 0; i < s->active_experts; i++) {
        for (size_t e = 0; e < s->experts; e++)
            if (scores[e] > scores[chosen[i]]) chosen[i] = e;
        logits[i] = scores[chosen[i]];
        scores[chosen[i]] = -INFINITY;
        total += expf(logits[i] - logits[0]);
    }
    for (size_t i = 0; i < s->active_experts; i++) {
        qw_matrix gate = qw_matrix_rows(&w->gate, chosen[i] * s->expert_ffn, s->expert_ffn);
        qw_matrix up = qw_matrix_rows(&w->up, chosen[i] * s->expert_ffn, s->expert_ffn);
        qw_matrix down = qw_matrix_rows(&w->down, chosen[i] * s->hidden, s->hidden);
        add_ffn(&gate, &up, &down, x, expf(logits[i] - logits[0]) / total, residual);
    }
    free(scores);
}

static void feed_forward(const qw_shape *s, const qw_layer *layer, const float *x,
                         float *residual) {
    float share = 1;
    if (s->experts) {
        add_experts(s, &layer->experts, x, residual);
        float *gate = times(&layer->experts.shared_gate, x);
        share = sigmoid(*gate);
        free(gate);
    }
    add_ffn(&layer->gate, &layer->up, &layer->down, x, share, residual);
}

/* Each stream by itself; a plain residual counts as one stream. */
static float *norm_streams(const qw_shape *s, const float *streams, const float *norm) {
    size_t width = qw_shape_residual_width(s);
    float *out = vector(width);
    for (size_t at = 0; at < width; at += s->hidden)
        rms_norm(out + at, streams + at, norm + at, s->hidden, s->norm_eps);
    return out;
}

/* A block's input and output, and each stream's share of the latter. */
typedef struct {
    float *x, *update;
    float shares[QW_STREAMS];
} block;

static block begin_block(const qw_shape *s, const float *norm, const qw_stream_gate *gate,
                         const float *residual) {
    float *normed = norm_streams(s, residual, norm);
    if (!s->stream_rank) return (block){normed, vector(s->hidden), {1}};
    block b = {vector(s->hidden), vector(s->hidden)};
    float *low = times(&gate->down, normed);
    for (size_t i = 0; i < s->stream_rank; i++) low[i] = silu(low[i] / (float)QW_STREAMS);
    float *mix = times(&gate->up, low);
    for (size_t i = 0; i < qw_shape_residual_width(s); i++)
        b.x[i % s->hidden] += sigmoid(mix[i]) * normed[i] / (float)QW_STREAMS;
    float *inject = times(&gate->inject, normed);
    for (size_t i = 0; i < gate->inject.rows; i++)
        b.shares[i] = 2 * sigmoid(inject[i] / (float)QW_STREAMS);
    free(inject);
    free(mix);
    free(low);
    free(normed);
    return b;
}

static void end_block(const qw_shape *s, block b, float *residual) {
    for (size_t i = 0; i < qw_shape_residual_width(s); i++)
        residual[i] += b.shares[i / s->hidden] * b.update[i % s->hidden];
    free(b.update);
    free(b.x);
}

/* `state` is NULL for an attention layer. */
static void run_layer(const qw_shape *s, const qw_layer *layer, layer_kv kv, float *state, place at,
                      float *residual) {
    block b = begin_block(s, layer->mixer_norm, &layer->mixer_gate, residual);
    if (state)
        delta_net(s, &layer->delta, state, b.x, b.update);
    else
        attention(s, &layer->attention, kv, at, b.x, b.update);
    end_block(s, b, residual);
    b = begin_block(s, layer->ffn_norm, &layer->ffn_gate, residual);
    feed_forward(s, layer, b.x, b.update);
    end_block(s, b, residual);
}

/* `history` is the NGRM plane. */
static void add_ngrams(const qw_shape *s, const qw_ngram_weights *w, const float *embedding,
                       float *history, float *streams) {
    size_t width = qw_shape_residual_width(s);
    float *raw_keys = times(&w->key, embedding);
    float *value = times(&w->value, embedding);
    float *keys = norm_streams(s, raw_keys, w->key_norm);
    float *queries = norm_streams(s, streams, w->query_norm);
    float *gated = vector(width);
    for (size_t at = 0; at < width; at += s->hidden) {
        float match = dot(keys + at, queries + at, s->hidden) / sqrtf((float)s->hidden);
        float root = match == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(match), 1e-6F)), match);
        for (size_t i = 0; i < s->hidden; i++) gated[at + i] = sigmoid(root) * value[i];
    }
    float *input = norm_streams(s, gated, w->conv_norm);
    for (size_t i = 0; i < width; i++) {
        float sum = w->conv[QW_CONV_HISTORY * width + i] * input[i];
        for (size_t j = 0; j < QW_CONV_HISTORY; j++)
            sum += w->conv[j * width + i] * history[j * QW_NGRAM_ORDER * width + i];
        streams[i] += gated[i] + silu(sum);
    }
    memmove(history, history + width, (QW_NGRAM_HISTORY - 1) * width * sizeof *history);
    memcpy(history + (QW_NGRAM_HISTORY - 1) * width, input, width * sizeof *history);
    float *all[] = {raw_keys, value, keys, queries, gated, input};
    for (size_t i = 0; i < QW_COUNT(all); i++) free(all[i]);
}

static qw_status look_up_ngrams(const qw_weights *w, sequence *seq, float *streams, qw_error *err) {
    qw_ngram_rows rows = qw_token_log_ngrams(&(qw_token_log){.rows = seq->planes[QW_PLANE_TOKENS]},
                                             w, seq->base.length);
    float *embedding = vector(QW_NGRAM_HEADS * w->table->width);
    qw_status st = QW_OK;
    for (size_t h = 0; h < QW_NGRAM_HEADS && st == QW_OK; h++)
        st = w->table->read(w->table, rows.of_head[h], embedding + h * w->table->width, err);
    if (st == QW_OK && w->table->check) st = w->table->check(w->table, err);
    add_ngrams(&w->shape, &w->ngram, embedding, seq->planes[QW_PLANE_NGRAM], streams);
    free(embedding);
    return st;
}

/* Logs one token of a span, and writes its embedding to out[hidden]. */
static place begin_token(const qw_weights *w, sequence *seq, size_t row, const qw_span *span,
                         size_t t, float *out) {
    qw_token_log log = {.rows = seq->planes[QW_PLANE_TOKENS]};
    qw_image_span image = qw_image_span_from(span->image, t, w->shape.hidden);
    if (image.embeddings) {
        qw_token_log_write(&log, &w->shape, row, NULL, 1, span->position, image);
        memcpy(out, image.embeddings, w->shape.hidden * sizeof *out);
    } else {
        qw_token_log_write(&log, &w->shape, row, span->tokens + t, 1, span->position + t, image);
        qw_matrix_row(&w->embedding, (size_t)span->tokens[t], out);
    }
    return (place){row, span->window, log.rows};
}

/* Fills logits[vocab], unless it is NULL, and leaves in `residual` what the MTP layer takes. */
static void end_token(const qw_weights *w, const float *norm, const qw_stream_gate *gate,
                      float *residual, float *logits) {
    const qw_shape *s = &w->shape;
    block b = begin_block(s, norm, gate, residual);
    if (logits) memset(logits, 0, s->vocab * sizeof *logits);
    if (logits) add_product(logits, &w->head, b.x);
    if (!s->stream_rank) memcpy(residual, b.x, s->hidden * sizeof *residual);
    free(b.update);
    free(b.x);
}

/* Runs the MTP layer on a token and on the model's output before it. `output` is replaced by the
 * layer's own. */
static void mtp_layer(const qw_weights *w, sequence *seq, const float *embedding, place at,
                      float *output, float *logits) {
    const qw_shape *s = &w->shape;
    const qw_mtp_weights *mtp = &w->mtp;
    size_t width = qw_shape_residual_width(s);
    layer_kv kv = {seq->planes[QW_PLANE_MTP_KV], qw_shape_layer_row_bytes(s) / sizeof(qw_half),
                   seq->planes[QW_PLANE_MTP_INDEX], QW_INDEX_DIM};
    float *x = vector(s->hidden + width);
    rms_norm(x, embedding, mtp->embedding_norm, s->hidden, s->norm_eps);
    rms_norm(x + s->hidden, output, mtp->hidden_norm, width, s->norm_eps);
    memset(output, 0, width * sizeof *output);
    if (!s->stream_rank) add_product(output, &mtp->join, x);
    for (size_t i = 0; s->stream_rank && i < width; i += s->hidden) {
        add_product(output + i, &mtp->join_embedding, x);
        add_product(output + i, &mtp->join_stream, x + s->hidden + i);
    }
    run_layer(s, &mtp->layer, kv, NULL, at, output);
    end_token(w, mtp->final_norm, &mtp->final_gate, output, logits);
    free(x);
}

qw_status qw_reference_append(const qw_weights *w, const qw_span *span, size_t t, float *logits,
                              qw_error *err) {
    const qw_shape *s = &w->shape;
    sequence *seq = (sequence *)span->seq;
    size_t width = qw_shape_residual_width(s);
    float *embedding = vector(s->hidden);
    float *residual = vector(width);
    place at = begin_token(w, seq, seq->base.length, span, t, embedding);
    for (size_t i = 0; i < width; i++) residual[i] = embedding[i % s->hidden];
    layer_kv kv = {seq->planes[QW_PLANE_KV], qw_shape_kv_row_bytes(s) / sizeof(qw_half),
                   seq->planes[QW_PLANE_INDEX], qw_shape_attention_layers(s) * QW_INDEX_DIM};
    float *state = seq->planes[QW_PLANE_DELTA];
    qw_status st = QW_OK;
    for (size_t i = 0; i < s->layers && st == QW_OK; i++) {
        if (w->table && i == s->ngram.layer) st = look_up_ngrams(w, seq, residual, err);
        run_layer(s, &w->layers[i], kv, s->attends[i] ? NULL : state, at, residual);
        if (!s->attends[i]) state += qw_shape_layer_state_bytes(s) / sizeof *state;
        if (s->attends[i]) kv.first_row += qw_shape_layer_row_bytes(s) / sizeof(qw_half);
        if (s->attends[i] && s->index_budget) kv.first_index += QW_INDEX_DIM;
    }
    end_token(w, w->final_norm, &w->final_gate, residual, logits);
    if (w->has_mtp) {
        float *output = seq->planes[QW_PLANE_MTP_OUTPUT];
        mtp_layer(w, seq, embedding, at, output, NULL); /* For its rows. */
        memcpy(output, residual, width * sizeof *output);
    }
    seq->base.length++;
    free(residual);
    free(embedding);
    return st;
}

void qw_reference_guess(const qw_weights *w, const qw_guess *g) {
    const qw_shape *s = &w->shape;
    sequence *seq = (sequence *)g->seq;
    float *output =
        qw_clone(seq->planes[QW_PLANE_MTP_OUTPUT], qw_shape_residual_width(s), sizeof *output);
    float *embedding = vector(s->hidden);
    float *logits = vector(s->vocab);
    for (size_t i = 0; i < g->count; i++) {
        size_t row = seq->base.length + i;
        qw_span span = {.tokens = i ? &g->out[i - 1] : &g->token,
                        .position = g->position + i,
                        .window = {.recent = row + 1 - g->first_row}};
        place at = begin_token(w, seq, row, &span, 0, embedding);
        mtp_layer(w, seq, embedding, at, output, logits);
        size_t best = 0;
        for (size_t token = 1; token < s->vocab; token++)
            if (logits[token] > logits[best]) best = token;
        g->out[i] = (qw_token)best;
        if (g->logits) memcpy(g->logits + i * s->vocab, logits, s->vocab * sizeof *logits);
    }
    free(logits);
    free(embedding);
    free(output);
}
