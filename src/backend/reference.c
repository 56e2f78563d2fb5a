/* The model's maths, written to be read: one token at a time, directly on the planes' layouts. */
#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"

typedef struct {
    qw_backend base;
    const qw_weights *weights;
} reference;

typedef struct {
    qw_seq base;
    void *planes[QW_MAX_PLANES];
} sequence;

/* Where a token stands in its sequence. */
typedef struct {
    size_t row, position;
    qw_window window;
    qw_image_span image; /* From this token on, if it lies in an image. */
} place;

/* One layer's keys and values: row t starts at first_row + t * stride. */
typedef struct {
    qw_half *first_row;
    size_t stride;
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

static void norm_and_rotate(const qw_shape *s, float *head, const float *norm, place at) {
    if (norm) rms_norm(head, head, norm, s->head_dim, s->norm_eps);
    size_t half = s->rotary_dim / 2;
    for (size_t j = 0; j < half; j++) {
        size_t position = at.position;
        if (at.image.embeddings) position += qw_image_position(at.image.first, at.image.cols, j);
        double angle = (double)position * qw_shape_rope_freq(s, j);
        double a = (double)head[j];
        double b = (double)head[j + half];
        head[j] = (float)(a * cos(angle) - b * sin(angle));
        head[j + half] = (float)(b * cos(angle) + a * sin(angle));
    }
}

static void attend(const qw_shape *s, const float *query, layer_kv kv, size_t kv_head, place at,
                   float *out) {
    const qw_half *keys = kv.first_row + kv_head * s->head_dim;
    const qw_half *values = keys + s->kv_heads * s->head_dim;
    size_t length = at.row + 1;
    float *score = vector(length);
    float top = -INFINITY;
    for (size_t t = 0; t < length; t++) {
        for (size_t i = 0; i < s->head_dim; i++)
            score[t] += query[i] * qw_half_to_float(keys[t * kv.stride + i]);
        score[t] /= sqrtf((float)s->head_dim);
        if (at.window.recent && t >= at.window.opening && t + at.window.recent < length)
            score[t] = -INFINITY;
        top = fmaxf(top, score[t]);
    }
    float total = 0;
    for (size_t t = 0; t < length; t++) {
        float weight = expf(score[t] - top);
        total += weight;
        for (size_t i = 0; i < s->head_dim; i++)
            out[i] += weight * qw_half_to_float(values[t * kv.stride + i]);
    }
    for (size_t i = 0; i < s->head_dim; i++) out[i] /= total;
    free(score);
}

static void attention(const qw_shape *s, const qw_attention_weights *w, layer_kv kv, place at,
                      const float *x, float *residual) {
    size_t width = s->kv_heads * s->head_dim;
    qw_half *row = kv.first_row + at.row * kv.stride;
    float *queries = times(&w->query, x);
    float *keys = times(&w->key, x);
    float *values = times(&w->value, x);
    for (size_t h = 0; h < s->kv_heads; h++)
        norm_and_rotate(s, keys + h * s->head_dim, w->key_norm, at);
    for (size_t i = 0; i < width; i++) {
        row[i] = qw_half_from_float(keys[i]);
        row[width + i] = qw_half_from_float(values[i]);
    }
    float *mixed = vector(s->heads * s->head_dim);
    for (size_t h = 0; h < s->heads; h++) {
        float *query = queries + h * qw_shape_query_stride(s);
        float *out = mixed + h * s->head_dim;
        size_t kv_head = h * s->kv_heads / s->heads;
        norm_and_rotate(s, query, w->query_norm, at);
        attend(s, query, kv, kv_head, at, out);
        if (s->family != QW_FAMILY_QWEN) continue;
        for (size_t i = 0; i < s->head_dim; i++) out[i] *= sigmoid(query[s->head_dim + i]);
    }
    add_product(residual, &w->out, mixed);
    free(mixed);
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
        for (size_t i = 0; i < dim; i++) out[i] *= silu(z[h * dim + i]);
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

static void embed(const qw_weights *w, qw_token token, place at, float *out) {
    if (at.image.embeddings)
        memcpy(out, at.image.embeddings, w->shape.hidden * sizeof *out);
    else
        qw_matrix_row(&w->embedding, (size_t)token, out);
}

/* Runs the MTP layer on a token and on the model's output before it. `output` is replaced by the
 * layer's own. */
static void mtp_layer(const qw_weights *w, sequence *seq, qw_token token, place at, float *output) {
    const qw_shape *s = &w->shape;
    const qw_layer *layer = &w->mtp.layer;
    layer_kv kv = {seq->planes[QW_PLANE_MTP_KV], qw_shape_mtp_row_bytes(s) / sizeof(qw_half)};
    float *x = vector(2 * s->hidden);
    embed(w, token, at, x);
    rms_norm(x, x, w->mtp.embedding_norm, s->hidden, s->norm_eps);
    rms_norm(x + s->hidden, output, w->mtp.hidden_norm, s->hidden, s->norm_eps);
    float *residual = times(&w->mtp.join, x);
    rms_norm(x, residual, layer->mixer_norm, s->hidden, s->norm_eps);
    attention(s, &layer->attention, kv, at, x, residual);
    rms_norm(x, residual, layer->ffn_norm, s->hidden, s->norm_eps);
    feed_forward(s, layer, x, residual);
    rms_norm(output, residual, w->mtp.final_norm, s->hidden, s->norm_eps);
    free(residual);
    free(x);
}

static void compute_logits(const qw_weights *w, const float *output, float *logits) {
    memset(logits, 0, w->shape.vocab * sizeof *logits);
    add_product(logits, &w->head, output);
}

/* `logits` may be NULL. */
static void append_token(const reference *ref, sequence *seq, qw_token token, place at,
                         float *logits) {
    const qw_weights *w = ref->weights;
    const qw_shape *s = &w->shape;
    layer_kv kv = {seq->planes[QW_PLANE_KV], qw_shape_kv_row_bytes(s) / sizeof(qw_half)};
    float *state = seq->planes[QW_PLANE_DELTA];
    float *residual = vector(s->hidden);
    float *x = vector(s->hidden);
    embed(w, token, at, residual);
    for (size_t i = 0; i < s->layers; i++) {
        const qw_layer *layer = &w->layers[i];
        rms_norm(x, residual, layer->mixer_norm, s->hidden, s->norm_eps);
        if (s->attends[i]) {
            attention(s, &layer->attention, kv, at, x, residual);
            kv.first_row += 2 * s->kv_heads * s->head_dim;
        } else {
            delta_net(s, &layer->delta, state, x, residual);
            state += qw_shape_layer_state_bytes(s) / sizeof *state;
        }
        rms_norm(x, residual, layer->ffn_norm, s->hidden, s->norm_eps);
        feed_forward(s, layer, x, residual);
    }
    rms_norm(x, residual, w->final_norm, s->hidden, s->norm_eps);
    if (logits) compute_logits(w, x, logits);
    if (ref->base.has_mtp) {
        float *output = seq->planes[QW_PLANE_MTP_OUTPUT];
        mtp_layer(w, seq, token, at, output); /* For its row of KV. */
        memcpy(output, x, s->hidden * sizeof *output);
    }
    seq->base.length++;
    free(x);
    free(residual);
}

static qw_status run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    for (const qw_span *span = spans; span < spans + count; span++) {
        assert(span->seq->length + span->count <= span->seq->capacity);
        assert(span->phase == QW_PREFILL || span->count == 1);
        for (size_t t = 0; t < span->count; t++) {
            float *logits = NULL;
            if (span->want == QW_LOGITS_LAST && t + 1 == span->count) logits = span->logits;
            if (span->want == QW_LOGITS_ALL && span->logits)
                logits = span->logits + t * backend->shape->vocab;
            bool in_image = span->image.embeddings != NULL;
            place at = {span->seq->length, span->position + (in_image ? 0 : t), span->window,
                        qw_image_span_from(span->image, t, backend->shape->hidden)};
            append_token((reference *)backend, (sequence *)span->seq,
                         in_image ? QW_NO_TOKEN : span->tokens[t], at, logits);
        }
    }
    return QW_OK;
}

static void guess_one(const qw_weights *w, const qw_guess *g) {
    const qw_shape *s = &w->shape;
    sequence *seq = (sequence *)g->seq;
    float *output = qw_clone(seq->planes[QW_PLANE_MTP_OUTPUT], s->hidden, sizeof *output);
    float *logits = vector(s->vocab);
    for (size_t i = 0; i < g->count; i++) {
        size_t row = seq->base.length + i;
        place at = {row, g->position + i, {.recent = row + 1 - g->first_row}};
        mtp_layer(w, seq, i ? g->out[i - 1] : g->token, at, output);
        compute_logits(w, output, logits);
        size_t best = 0;
        for (size_t token = 1; token < s->vocab; token++)
            if (logits[token] > logits[best]) best = token;
        g->out[i] = (qw_token)best;
        if (g->logits) memcpy(g->logits + i * s->vocab, logits, s->vocab * sizeof *logits);
    }
    free(logits);
    free(output);
}

static qw_status guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    for (size_t i = 0; i < count; i++) guess_one(((reference *)backend)->weights, &guesses[i]);
    return QW_OK;
}

static void resize(const qw_backend *backend, qw_seq *seq, size_t rows) {
    void **planes = ((sequence *)seq)->planes;
    size_t kept = qw_min(rows, seq->capacity);
    for (size_t i = 0; i < backend->plane_count; i++) {
        size_t row_bytes = backend->planes[i].unit_bytes;
        if (backend->planes[i].kind != QW_PLANE_ROWS) continue;
        planes[i] = qw_realloc(planes[i], rows, row_bytes);
        memset((char *)planes[i] + kept * row_bytes, 0, (rows - kept) * row_bytes);
    }
    seq->capacity = rows;
}

static qw_status reserve(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err) {
    if (length > seq->capacity) resize(backend, seq, length);
    return QW_OK;
}

static void release(qw_backend *backend, qw_seq *seq, size_t length) {
    if (length < seq->capacity) resize(backend, seq, length);
}

/* 0 for a plane of rows. */
static size_t state_bytes(const qw_backend *backend, size_t plane) {
    return backend->planes[plane].units * backend->planes[plane].unit_bytes;
}

static qw_status open_seq(qw_backend *backend, qw_seq **out, qw_error *err) {
    sequence *seq = qw_alloc(1, sizeof *seq);
    for (size_t i = 0; i < backend->plane_count; i++)
        seq->planes[i] = qw_alloc(state_bytes(backend, i), 1);
    *out = &seq->base;
    return QW_OK;
}

static void close_seq(qw_backend *backend, qw_seq *seq) {
    for (size_t i = 0; i < backend->plane_count; i++) free(((sequence *)seq)->planes[i]);
    free(seq);
}

static char *unit_at(const qw_backend *backend, qw_seq *seq, size_t plane, size_t unit) {
    return (char *)((sequence *)seq)->planes[plane] + unit * backend->planes[plane].unit_bytes;
}

static void set_length(qw_backend *backend, qw_seq *seq, size_t length) {
    seq->length = length;
    for (size_t i = 0; i < backend->plane_count && length == 0; i++)
        memset(unit_at(backend, seq, i, 0), 0, state_bytes(backend, i));
}

static qw_status copy_state(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err) {
    for (size_t i = 0; i < backend->plane_count; i++)
        memcpy(unit_at(backend, to, i, 0), unit_at(backend, from, i, 0), state_bytes(backend, i));
    return QW_OK;
}

static qw_status copy_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count,
                           qw_error *err) {
    for (size_t i = 0; i < backend->plane_count; i++)
        if (backend->planes[i].kind == QW_PLANE_ROWS)
            memcpy(unit_at(backend, to, i, 0), unit_at(backend, from, i, 0),
                   count * backend->planes[i].unit_bytes);
    return QW_OK;
}

static qw_status save(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      void *out, qw_error *err) {
    memcpy(out, unit_at(backend, seq, plane, first), count * backend->planes[plane].unit_bytes);
    return QW_OK;
}

static qw_status load(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      const void *bytes, qw_error *err) {
    memcpy(unit_at(backend, seq, plane, first), bytes, count * backend->planes[plane].unit_bytes);
    return QW_OK;
}

static void close_reference(qw_backend *backend) {
    free(backend);
}

qw_status qw_reference_open(const qw_weights *weights, qw_backend **out, qw_error *err) {
    static const qw_backend_ops OPS = {
        .open_seq = open_seq,
        .close_seq = close_seq,
        .reserve = reserve,
        .release = release,
        .set_length = set_length,
        .copy_state = copy_state,
        .copy_rows = copy_rows,
        .run = run,
        .guess = guess,
        .save = save,
        .load = load,
        .open_tower = qw_reference_open_tower,
        .close = close_reference,
    };
    reference *ref = qw_alloc(1, sizeof *ref);
    qw_backend *b = &ref->base;
    *b = (qw_backend){.ops = &OPS,
                      .name = "reference",
                      .shape = &weights->shape,
                      .has_mtp = weights->has_mtp,
                      .takes_images = true,
                      .phases_round_alike = true,
                      .min_prefill = 1,
                      .best_prefill = 1,
                      .max_draft = 1,
                      .max_decode_tokens = QW_MAX_DRAFT,
                      .page_rows = 1};
    b->plane_count = qw_list_planes(b->shape, b->has_mtp, b->planes);
    for (size_t i = 0; i < b->plane_count; i++) b->seq_bytes += state_bytes(b, i);
    ref->weights = weights;
    *out = b;
    return QW_OK;
}
