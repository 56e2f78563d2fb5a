#include "support/hash_backend.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"

static size_t row_bytes(const qw_backend *b) {
    return qw_shape_kv_row_bytes(b->shape);
}

static char *row_at(qw_backend *b, size_t position) {
    return (char *)((hash_backend *)b)->rows + position * row_bytes(b);
}

static char *layer_at(qw_backend *b, size_t layer) {
    return (char *)((hash_backend *)b)->state + layer * qw_shape_layer_state_bytes(b->shape);
}

static qw_status forward(qw_backend *b, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err) {
    hash_backend *h = (hash_backend *)b;
    size_t state_words = qw_shape_state_bytes(b->shape) / sizeof(uint64_t);
    assert(b->length + count <= b->capacity);
    for (size_t t = 0; t < count; t++) {
        uint64_t seed = h->state[0] = qw_mix64(h->state[0] + (uint64_t)tokens[t] + 1 + h->salt);
        h->state[1 + seed % (state_words - 1)] += seed;
        uint64_t *row = (uint64_t *)row_at(b, b->length++);
        for (size_t i = 0; i < row_bytes(b) / sizeof *row; i++)
            row[i] = qw_random_next(&seed) & 0xbbffbbffbbffbbffU;
        if (want == QW_LOGITS_NONE || (want == QW_LOGITS_LAST && t + 1 < count)) continue;
        seed = qw_checksum(h->state, state_words * sizeof seed, 0).words[0];
        seed = qw_checksum(h->rows, b->length * row_bytes(b), seed).words[0];
        for (size_t i = 0; i < HASH_VOCAB; i++)
            *logits++ = (float)(qw_random_next(&seed) >> 44) * 0x1p-18F;
    }
    atomic_fetch_add(&h->fed, count);
    if (atomic_load(&h->token_us)) usleep((useconds_t)(count * atomic_load(&h->token_us)));
    return QW_OK;
}

/* The shortlist has the logits above a level that the row itself decides. */
static qw_status step(qw_backend *b, qw_token token, qw_shortlist *out, qw_error *err) {
    float *logits = ((hash_backend *)b)->step_logits;
    QW_TRY(forward(b, &token, 1, QW_LOGITS_LAST, logits, err));
    float top = logits[0];
    double total = 0;
    out->count = 0;
    for (size_t i = 0; i < HASH_VOCAB; i++) {
        top = fmaxf(top, logits[i]);
        if (logits[i] > logits[0]) out->best[out->count++] = (qw_scored){(qw_token)i, logits[i]};
    }
    for (size_t i = 0; i < HASH_VOCAB; i++) total += (double)expf(logits[i] - top);
    out->normalizer = top + (float)log(total);
    return QW_OK;
}

static void step_logits(qw_backend *b, float *logits) {
    memcpy(logits, ((hash_backend *)b)->step_logits, HASH_VOCAB * sizeof *logits);
}

static void release(qw_backend *b, size_t length) {
    hash_backend *h = (hash_backend *)b;
    assert(length >= b->length);
    h->rows = qw_realloc(h->rows, b->capacity = length, row_bytes(b));
}

static qw_status reserve(qw_backend *b, size_t length, qw_error *err) {
    if (length > b->capacity) release(b, qw_round_up(length, 64));
    return QW_OK;
}

static void export_kv(qw_backend *b, size_t first, size_t count, void *rows) {
    assert(first + count <= b->length);
    memcpy(rows, row_at(b, first), count * row_bytes(b));
}

static void import_kv(qw_backend *b, size_t count, const void *rows) {
    assert(b->length + count <= b->capacity);
    memcpy(row_at(b, b->length), rows, count * row_bytes(b));
    b->length += count;
}

static void cut(qw_backend *b, size_t length) {
    assert(length <= b->length);
    b->length = length;
}

static void export_state(qw_backend *b, size_t layer, void *state) {
    memcpy(state, layer_at(b, layer), qw_shape_layer_state_bytes(b->shape));
}

static void import_state(qw_backend *b, size_t layer, const void *state) {
    memcpy(layer_at(b, layer), state, qw_shape_layer_state_bytes(b->shape));
}

static void reset_state(qw_backend *b) {
    memset(layer_at(b, 0), 0, qw_shape_state_bytes(b->shape));
}

static void close_backend(qw_backend *b) {
    free(((hash_backend *)b)->rows);
    free(((hash_backend *)b)->state);
    free(b);
}

hash_backend *hash_backend_open(void) {
    static const qw_backend_ops OPS = {
        .reserve = reserve,
        .forward = forward,
        .step = step,
        .step_logits = step_logits,
        .export_kv = export_kv,
        .import_kv = import_kv,
        .cut = cut,
        .release = release,
        .export_state = export_state,
        .import_state = import_state,
        .reset_state = reset_state,
        .close = close_backend,
    };
    hash_backend *h = qw_alloc(1, sizeof *h);
    /* Rows of 256 bytes, and a state of two layers of 3 KiB. */
    h->shape =
        (qw_shape){.layers = 3, .vocab = HASH_VOCAB, .kv_heads = 1, .head_dim = 64, .key_heads = 1};
    qw_shape_set_period(&h->shape, 3);
    h->base = (qw_backend){.ops = &OPS, .name = "hash", .shape = &h->shape, .best_batch = 32};
    h->state = qw_alloc(qw_shape_state_bytes(&h->shape), 1);
    release(&h->base, 0);
    return h;
}

static qw_str piece(const void *context, qw_token token, bool *control) {
    static const char PAIRS[] = "aaabaca\nbabbbcb\ncacbccc\n\na\nb\nc\n\n";
    *control = token == HASH_CONTROL;
    if (token < HASH_FIRST_PAIR || *control) return (qw_str){&"abc\n"[token % HASH_FIRST_PAIR], 1};
    return (qw_str){&PAIRS[(size_t)(token - HASH_FIRST_PAIR) * 2], 2};
}

qw_spelling hash_spelling(void) {
    return (qw_spelling){piece, NULL, HASH_VOCAB};
}
