/* The model's maths, written to be read: one token at a time, in the exported layouts. */
#include <math.h>
#include <stdlib.h>

#include "backend/backend.h"

typedef struct {
    qw_backend base;
    const qw_weights *weights;
    qw_half *kv;
    float *state;
    qw_window window;
} reference;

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

static void place_head(const qw_shape *s, float *head, const float *norm, size_t position) {
    if (norm) rms_norm(head, head, norm, s->head_dim, s->norm_eps);
    size_t half = s->rotary_dim / 2;
    for (size_t j = 0; j < half; j++) {
        double angle = (double)position * pow((double)s->rope_theta, -(double)j / (double)half);
        double a = (double)head[j];
        double b = (double)head[j + half];
        head[j] = (float)(a * cos(angle) - b * sin(angle));
        head[j + half] = (float)(b * cos(angle) + a * sin(angle));
    }
}

/* `keys` is this head's key in row 0; its value lies `value_offset` further. */
static void attend(const qw_shape *s, const float *query, const qw_half *keys, size_t value_offset,
                   size_t length, qw_window window, float *out) {
    size_t stride = qw_shape_kv_row_bytes(s) / sizeof(qw_half);
    float *score = vector(length);
    float top = -INFINITY;
    for (size_t t = 0; t < length; t++) {
        for (size_t i = 0; i < s->head_dim; i++)
            score[t] += query[i] * qw_half_to_float(keys[t * stride + i]);
        score[t] /= sqrtf((float)s->head_dim);
        if (window.recent && t >= window.opening && t + window.recent < length)
            score[t] = -INFINITY;
        top = fmaxf(top, score[t]);
    }
    float total = 0;
    for (size_t t = 0; t < length; t++) {
        float weight = expf(score[t] - top);
        total += weight;
        for (size_t i = 0; i < s->head_dim; i++)
            out[i] += weight * qw_half_to_float(keys[t * stride + value_offset + i]);
    }
    for (size_t i = 0; i < s->head_dim; i++) out[i] /= total;
    free(score);
}

static void attention(reference *ref, const qw_attention_weights *w, size_t index, const float *x,
                      float *residual) {
    const qw_shape *s = ref->base.shape;
    size_t position = ref->base.length;
    size_t width = s->kv_heads * s->head_dim;
    qw_half *first_row = ref->kv + index * 2 * width;
    qw_half *row = first_row + position * qw_shape_kv_row_bytes(s) / sizeof(qw_half);
    float *queries = times(&w->query, x);
    float *keys = times(&w->key, x);
    float *values = times(&w->value, x);
    for (size_t h = 0; h < s->kv_heads; h++)
        place_head(s, keys + h * s->head_dim, w->key_norm, position);
    for (size_t i = 0; i < width; i++) {
        row[i] = qw_half_from_float(keys[i]);
        row[width + i] = qw_half_from_float(values[i]);
    }
    float *mixed = vector(s->heads * s->head_dim);
    for (size_t h = 0; h < s->heads; h++) {
        float *query = queries + h * qw_shape_query_stride(s);
        float *out = mixed + h * s->head_dim;
        size_t kv_head = h * s->kv_heads / s->heads;
        place_head(s, query, w->query_norm, position);
        attend(s, query, first_row + kv_head * s->head_dim, width, position + 1, ref->window, out);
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

static float *layer_state(reference *ref, size_t layer) {
    return ref->state + layer * qw_shape_layer_state_bytes(ref->base.shape) / sizeof(float);
}

static void delta_net(reference *ref, const qw_delta_weights *w, size_t index, const float *x,
                      float *residual) {
    const qw_shape *s = ref->base.shape;
    const size_t dim = QW_DELTA_DIM;
    float *state = layer_state(ref, index);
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

static void step(reference *ref, qw_token token, float *logits) {
    const qw_weights *w = ref->weights;
    const qw_shape *s = &w->shape;
    float *residual = vector(s->hidden);
    float *x = vector(s->hidden);
    qw_matrix_row(&w->embedding, (size_t)token, residual);
    for (size_t i = 0, attended = 0; i < s->layers; i++) {
        const qw_layer *layer = &w->layers[i];
        rms_norm(x, residual, layer->mixer_norm, s->hidden, s->norm_eps);
        if (s->attends[i])
            attention(ref, &layer->attention, attended++, x, residual);
        else
            delta_net(ref, &layer->delta, i - attended, x, residual);
        rms_norm(x, residual, layer->ffn_norm, s->hidden, s->norm_eps);
        feed_forward(s, layer, x, residual);
    }
    ref->base.length++;
    if (logits) {
        rms_norm(x, residual, w->final_norm, s->hidden, s->norm_eps);
        memset(logits, 0, s->vocab * sizeof *logits);
        add_product(logits, &w->head, x);
    }
    free(x);
    free(residual);
}

static qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err) {
    for (size_t t = 0; t < count; t++) {
        float *row = want == QW_LOGITS_LAST && t + 1 == count ? logits : NULL;
        if (want == QW_LOGITS_ALL) row = logits + t * backend->shape->vocab;
        step((reference *)backend, tokens[t], row);
    }
    return QW_OK;
}

static void set_window(qw_backend *backend, qw_window window) {
    ((reference *)backend)->window = window;
}

static void resize(qw_backend *backend, size_t rows) {
    reference *ref = (reference *)backend;
    ref->kv = qw_realloc(ref->kv, rows, qw_shape_kv_row_bytes(backend->shape));
    backend->capacity = rows;
}

static qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    if (length > backend->capacity) resize(backend, length);
    return QW_OK;
}

static void release(qw_backend *backend, size_t length) {
    if (length < backend->capacity) resize(backend, length);
}

static void export_kv(qw_backend *backend, size_t first, size_t count, void *rows) {
    size_t bytes = qw_shape_kv_row_bytes(backend->shape);
    memcpy(rows, (char *)((reference *)backend)->kv + first * bytes, count * bytes);
}

static void import_kv(qw_backend *backend, size_t count, const void *rows) {
    size_t bytes = qw_shape_kv_row_bytes(backend->shape);
    memcpy((char *)((reference *)backend)->kv + backend->length * bytes, rows, count * bytes);
    backend->length += count;
}

static void cut(qw_backend *backend, size_t length) {
    backend->length = length;
}

static void export_state(qw_backend *backend, size_t layer, void *state) {
    memcpy(state, layer_state((reference *)backend, layer),
           qw_shape_layer_state_bytes(backend->shape));
}

static void import_state(qw_backend *backend, size_t layer, const void *state) {
    memcpy(layer_state((reference *)backend, layer), state,
           qw_shape_layer_state_bytes(backend->shape));
}

static void reset_state(qw_backend *backend) {
    memset(((reference *)backend)->state, 0, qw_shape_state_bytes(backend->shape));
}

static void close_reference(qw_backend *backend) {
    reference *ref = (reference *)backend;
    free(ref->state);
    free(ref->kv);
    free(ref);
}

qw_status qw_reference_open(const qw_weights *weights, qw_backend **out, qw_error *err) {
    static const qw_backend_ops OPS = {
        .reserve = reserve,
        .forward = forward,
        .set_window = set_window,
        .export_kv = export_kv,
        .import_kv = import_kv,
        .cut = cut,
        .release = release,
        .export_state = export_state,
        .import_state = import_state,
        .reset_state = reset_state,
        .close = close_reference,
    };
    reference *ref = qw_alloc(1, sizeof *ref);
    ref->base = (qw_backend){.ops = &OPS,
                             .name = "reference",
                             .shape = &weights->shape,
                             .fixed_bytes = qw_shape_state_bytes(&weights->shape),
                             .least_batch = 1,
                             .best_batch = 1};
    ref->weights = weights;
    ref->state = qw_alloc(ref->base.fixed_bytes, 1);
    resize(&ref->base, 0);
    *out = &ref->base;
    return QW_OK;
}
