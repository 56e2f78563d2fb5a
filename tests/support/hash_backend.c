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

static char *mtp_row_at(qw_backend *b, size_t position) {
    return (char *)((hash_backend *)b)->mtp_rows + position * row_bytes(b);
}

static char *layer_at(qw_backend *b, size_t layer) {
    return (char *)((hash_backend *)b)->state + layer * qw_shape_layer_state_bytes(b->shape);
}

static qw_status forward(qw_backend *b, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err) {
    hash_backend *h = (hash_backend *)b;
    size_t state_words = qw_shape_state_bytes(b->shape) / sizeof(uint64_t);
    assert(b->length + count <= b->capacity);
    h->draft_count = 0;
    for (size_t t = 0; t < count; t++) {
        uint64_t seed = h->state[0] = qw_mix64(h->state[0] + (uint64_t)tokens[t] + 1 + h->salt);
        h->state[1 + seed % (state_words - 1)] += seed;
        uint64_t *row = (uint64_t *)row_at(b, b->length++);
        for (size_t i = 0; i < row_bytes(b) / sizeof *row; i++)
            row[i] = qw_random_next(&seed) & 0xbbffbbffbbffbbffU;
        memcpy(mtp_row_at(b, b->length - 1), row, row_bytes(b));
        h->mtp_output[0] = h->state[0];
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

/* The top-k list has the logits above a level that the row itself decides. */
static void topk(qw_backend *b, size_t index, qw_topk *out) {
    hash_backend *h = (hash_backend *)b;
    const float *logits = h->rows_of_logits[h->listed_row = index];
    float top = logits[0];
    double total = 0;
    out->count = 0;
    for (size_t i = 0; i < HASH_VOCAB; i++) {
        top = fmaxf(top, logits[i]);
        if (logits[i] > logits[0]) out->best[out->count++] = (qw_scored){(qw_token)i, logits[i]};
    }
    for (size_t i = 0; i < HASH_VOCAB; i++) total += (double)expf(logits[i] - top);
    out->normalizer = top + (float)log(total);
}

static qw_status step(qw_backend *b, qw_token token, qw_topk *out, qw_error *err) {
    QW_TRY(forward(b, &token, 1, QW_LOGITS_LAST, ((hash_backend *)b)->rows_of_logits[0], err));
    topk(b, 0, out);
    return QW_OK;
}

static void step_logits(qw_backend *b, float *logits) {
    const hash_backend *h = (hash_backend *)b;
    memcpy(logits, h->rows_of_logits[h->listed_row], HASH_VOCAB * sizeof *logits);
}

static void release(qw_backend *b, size_t length) {
    hash_backend *h = (hash_backend *)b;
    assert(length >= b->length);
    h->rows = qw_realloc(h->rows, b->capacity = length, row_bytes(b));
    h->mtp_rows = qw_realloc(h->mtp_rows, length, row_bytes(b));
    h->draft_count = 0;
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
    free(((hash_backend *)b)->mtp_rows);
    free(((hash_backend *)b)->state);
    free(b);
}

/* Shares the rows, and writes only beyond those in use. The caller frees the state. */
static hash_backend fork_of(qw_backend *b) {
    hash_backend *h = (hash_backend *)b;
    return (hash_backend){.base = *b,
                          .rows = h->rows,
                          .mtp_rows = h->mtp_rows,
                          .state = qw_clone(h->state, qw_shape_state_bytes(b->shape), 1),
                          .salt = h->salt};
}

static qw_status verify(qw_backend *b, const qw_token *tokens, size_t count, float *logits,
                        qw_error *err) {
    hash_backend *h = (hash_backend *)b;
    hash_backend fork = fork_of(b);
    assert(!logits);
    qw_status st =
        forward(&fork.base, tokens, count, QW_LOGITS_ALL, (float *)h->rows_of_logits, err);
    free(fork.state);
    memcpy(h->draft, tokens, (h->draft_count = count) * sizeof *tokens);
    return st;
}

static qw_status commit(qw_backend *b, size_t count, qw_error *err) {
    hash_backend *h = (hash_backend *)b;
    assert(count <= h->draft_count);
    return forward(b, h->draft, count, QW_LOGITS_NONE, NULL, err);
}

static qw_status guess(qw_backend *b, qw_token token, size_t first_row, size_t count, qw_token *out,
                       float *logits, qw_error *err) {
    hash_backend fork = fork_of(b);
    assert(memcmp(mtp_row_at(b, first_row), row_at(b, first_row),
                  (b->length - first_row) * row_bytes(b)) == 0);
    assert(first_row == b->length || ((hash_backend *)b)->mtp_output[0] == fork.state[0]);
    for (size_t i = 0; i < count; token = out[i++]) {
        float row[HASH_VOCAB] = {0};
        forward(&fork.base, &token, 1, QW_LOGITS_LAST, row, err);
        out[i] = 0;
        for (qw_token id = 0; id < HASH_VOCAB && fork.state[0] % 4; id++)
            if (row[id] > row[out[i]]) out[i] = id;
    }
    free(fork.state);
    return QW_OK;
}

static void export_mtp_rows(qw_backend *b, size_t first, size_t count, void *rows) {
    assert(first + count <= b->length);
    memcpy(rows, mtp_row_at(b, first), count * row_bytes(b));
}

static void import_mtp_rows(qw_backend *b, size_t first, size_t count, const void *rows) {
    assert(first + count <= b->length);
    memcpy(mtp_row_at(b, first), rows, count * row_bytes(b));
}

static void export_output(qw_backend *b, float *output) {
    memcpy(output, ((hash_backend *)b)->mtp_output, HASH_HIDDEN * sizeof *output);
}

static void import_output(qw_backend *b, const float *output) {
    memcpy(((hash_backend *)b)->mtp_output, output, HASH_HIDDEN * sizeof *output);
}

void hash_backend_add_drafts(hash_backend *backend, bool with_mtp) {
    static const qw_mtp_ops MTP = {guess, export_mtp_rows, import_mtp_rows, export_output,
                                   import_output};
    backend->base.most_verified = 8;
    backend->base.mtp = with_mtp ? &MTP : NULL;
}

hash_backend *hash_backend_open(void) {
    static const qw_backend_ops OPS = {
        .reserve = reserve,
        .forward = forward,
        .step = step,
        .step_logits = step_logits,
        .verify = verify,
        .commit = commit,
        .topk = topk,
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
    h->shape = (qw_shape){.layers = 3,
                          .hidden = HASH_HIDDEN,
                          .vocab = HASH_VOCAB,
                          .kv_heads = 1,
                          .head_dim = 64,
                          .key_heads = 1};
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
