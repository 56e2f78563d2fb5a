#include "support/hash_backend.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/page_owners.h"
#include "base/hash.h"

enum { HIDDEN = 4, MAX_DRAFT = 8, MAX_DECODE_TOKENS = 16 };
enum { ROW_WORDS = HASH_ROW_BYTES / sizeof(uint64_t), OUTPUT_WORDS = HIDDEN / 2 };

/* The MTP layer's rows and output repeat the model's own, so that a guess can check them. */
typedef struct {
    uint64_t rows[2][HASH_PAGE_ROWS][ROW_WORDS]; /* The model's and the MTP layer's. */
} page;

typedef struct {
    qw_seq base;
    page *pages[HASH_MAX_ROWS / HASH_PAGE_ROWS];
    qw_page_owners owners;
    uint64_t *state, output[OUTPUT_WORDS];
    atomic_size_t rows_in_use; /* The length, for other threads. */
    qw_token draft[MAX_DRAFT];
    size_t draft_count, draft_call;
    float logits[MAX_DRAFT][HASH_VOCAB];
} sequence;

static size_t state_bytes(const qw_backend *b) {
    return qw_shape_state_bytes(b->shape);
}

static uint64_t *row_at(sequence *s, bool mtp, size_t row) {
    return s->pages[row / HASH_PAGE_ROWS]->rows[mtp][row % HASH_PAGE_ROWS];
}

static qw_status check_device(qw_backend *b, qw_error *err) {
    return atomic_load(&((hash_backend *)b)->is_lost)
               ? QW_FAIL(err, QW_DEVICE_LOST, "the GPU fell off")
               : QW_OK;
}

static void count_bytes(qw_backend *b, size_t added, size_t freed) {
    hash_backend *h = (hash_backend *)b;
    size_t bytes = atomic_load(&h->bytes) + added - freed;
    atomic_store(&h->bytes, bytes);
    atomic_store(&h->most_bytes, qw_max(bytes, atomic_load(&h->most_bytes)));
}

/* --- Sequences --- */

static size_t page_bytes(const qw_backend *b) {
    return (size_t)HASH_PAGE_ROWS * HASH_ROW_BYTES * (b->has_mtp ? 2 : 1);
}

static qw_status open_seq(qw_backend *b, qw_seq **out, qw_error *err) {
    QW_TRY(check_device(b, err));
    sequence *s = qw_alloc(1, sizeof *s);
    s->state = qw_alloc(state_bytes(b), 1);
    if (!b->concurrent_copies) ((hash_backend *)b)->owner = pthread_self();
    count_bytes(b, b->seq_bytes, 0);
    *out = &s->base;
    return QW_OK;
}

static qw_status reserve(qw_backend *b, qw_seq *seq, size_t length, qw_error *err) {
    QW_TRY(check_device(b, err));
    assert(length <= HASH_MAX_ROWS);
    ((sequence *)seq)->draft_count = 0;
    for (; seq->capacity < length; seq->capacity += HASH_PAGE_ROWS) {
        ((sequence *)seq)->pages[seq->capacity / HASH_PAGE_ROWS] = qw_alloc(1, sizeof(page));
        count_bytes(b, page_bytes(b), 0);
    }
    return QW_OK;
}

static void release(qw_backend *b, qw_seq *seq, size_t length) {
    assert(length >= seq->length);
    while (seq->capacity >= length + HASH_PAGE_ROWS) {
        seq->capacity -= HASH_PAGE_ROWS;
        if (!qw_page_owners_drop(&((sequence *)seq)->owners, seq->capacity / HASH_PAGE_ROWS))
            continue;
        free(((sequence *)seq)->pages[seq->capacity / HASH_PAGE_ROWS]);
        count_bytes(b, 0, page_bytes(b));
    }
}

static void close_seq(qw_backend *b, qw_seq *seq) {
    seq->length = 0;
    release(b, seq, 0);
    count_bytes(b, 0, b->seq_bytes);
    free(((sequence *)seq)->state);
    free(seq);
}

/* A stale state is spoiled, so that using it gives a wrong answer. */
static void set_length(qw_backend *b, qw_seq *seq, size_t length) {
    sequence *s = (sequence *)seq;
    assert(length <= seq->capacity);
    atomic_store(&s->rows_in_use, seq->length = length);
    s->draft_count = 0;
    memset(s->state, length ? 0x55 : 0, state_bytes(b));
    memset(s->output, length ? 0x33 : 0, sizeof s->output);
}

static qw_status copy_state(qw_backend *b, qw_seq *to, qw_seq *from, qw_error *err) {
    QW_TRY(check_device(b, err));
    memcpy(((sequence *)to)->state, ((sequence *)from)->state, state_bytes(b));
    memcpy(((sequence *)to)->output, ((sequence *)from)->output, OUTPUT_WORDS * sizeof(uint64_t));
    return QW_OK;
}

static qw_status share_rows(qw_backend *b, qw_seq *to, qw_seq *from, size_t count, qw_error *err) {
    assert(count <= from->length && to->capacity == 0);
    size_t pages = count / HASH_PAGE_ROWS;
    qw_page_owners_share(&((sequence *)to)->owners, &((sequence *)from)->owners, pages);
    for (size_t i = 0; i < pages; i++) ((sequence *)to)->pages[i] = ((sequence *)from)->pages[i];
    to->capacity = pages * HASH_PAGE_ROWS;
    return check_device(b, err);
}

static size_t shared_rows(qw_backend *b, qw_seq *seq, qw_seq *other) {
    return HASH_PAGE_ROWS * qw_page_owners_shared(&((sequence *)seq)->owners,
                                                  other ? &((sequence *)other)->owners : NULL);
}

static qw_status copy_rows(qw_backend *b, qw_seq *to, qw_seq *from, size_t count, qw_error *err) {
    QW_TRY(check_device(b, err));
    assert(count <= from->length && count <= to->capacity);
    for (size_t i = 2 * shared_rows(b, to, from); i < 2 * count; i++)
        memcpy(row_at((sequence *)to, i % 2, i / 2), row_at((sequence *)from, i % 2, i / 2),
               HASH_ROW_BYTES);
    return QW_OK;
}

static void *unit_at(qw_backend *b, qw_seq *seq, size_t plane, size_t unit) {
    sequence *s = (sequence *)seq;
    const qw_plane *p = &b->planes[plane];
    assert(b->concurrent_copies || pthread_equal(pthread_self(), ((hash_backend *)b)->owner));
    assert(plane < b->plane_count &&
           unit < (p->kind == QW_PLANE_ROWS ? atomic_load(&s->rows_in_use) : p->units));
    if (p->kind == QW_PLANE_ROWS) return row_at(s, p->id == QW_PLANE_MTP_KV, unit);
    return plane == QW_PLANE_DELTA ? (void *)((char *)s->state + unit * p->unit_bytes) : s->output;
}

static qw_status save(qw_backend *b, qw_seq *seq, size_t plane, size_t first, size_t count,
                      void *out, qw_error *err) {
    size_t size = b->planes[plane].unit_bytes;
    for (size_t i = 0; i < count; i++)
        memcpy((char *)out + i * size, unit_at(b, seq, plane, first + i), size);
    return check_device(b, err);
}

static qw_status load(qw_backend *b, qw_seq *seq, size_t plane, size_t first, size_t count,
                      const void *bytes, qw_error *err) {
    size_t size = b->planes[plane].unit_bytes;
    for (size_t i = 0; i < count; i++)
        memcpy(unit_at(b, seq, plane, first + i), (const char *)bytes + i * size, size);
    atomic_fetch_add(&((hash_backend *)b)->loaded_bytes, count * size);
    return check_device(b, err);
}

/* --- Tokens --- */

/* Writes row `row`, and takes `state` past the token. */
static void compute(qw_backend *b, sequence *s, uint64_t *state, size_t row, qw_token token,
                    qw_phase phase) {
    const hash_options *o = &((hash_backend *)b)->options;
    assert(row < s->base.capacity && token >= 0 && token < HASH_VOCAB);
    uint64_t rounding = o->salt + (o->phases_differ && phase == QW_DECODE ? 100 : 0);
    uint64_t seed = state[0] = qw_mix64(state[0] + (uint64_t)token + 1 + rounding);
    state[1 + seed % (state_bytes(b) / sizeof seed - 1)] += seed;
    uint64_t *words = row_at(s, false, row);
    for (size_t i = 0; i < ROW_WORDS; i++) /* The mask keeps binary16 numbers finite. */
        words[i] = qw_random_next(&seed) & 0xbbffbbffbbffbbffU;
    memcpy(row_at(s, true, row), words, HASH_ROW_BYTES);
}

static void fill_logits(qw_backend *b, sequence *s, const uint64_t *state, size_t length,
                        float *logits) {
    uint64_t seed = qw_checksum(state, state_bytes(b), 0).words[0];
    for (size_t row = 0; row < length; row += HASH_PAGE_ROWS)
        seed = qw_checksum(row_at(s, false, row),
                           qw_min(HASH_PAGE_ROWS, length - row) * HASH_ROW_BYTES, seed)
                   .words[0];
    for (size_t i = 0; i < HASH_VOCAB; i++)
        logits[i] = (float)(qw_random_next(&seed) >> 44) * 0x1p-18F;
}

static void note_appended(qw_backend *b, sequence *s, size_t count) {
    atomic_store(&s->rows_in_use, s->base.length += count);
    s->output[0] = s->state[0];
    atomic_fetch_add(&((hash_backend *)b)->fed, count);
}

/* The list has the logits above a level that the row itself decides. */
static void fill_topk(const float *logits, qw_topk *out) {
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

static void run_span(qw_backend *b, const qw_span *span) {
    sequence *s = (sequence *)span->seq;
    bool is_draft = span->phase == QW_DECODE && span->count > 1;
    assert(s->base.length >= shared_rows(b, span->seq, NULL));
    assert(span->count > 0 && span->position == s->base.length);
    assert(!is_draft || span->count <= b->max_draft);
    assert((size_t)span->tokens[span->count + span->upcoming - 1] < HASH_VOCAB);
    assert(!span->topk || (b->has_topk && span->phase == QW_DECODE));
    uint64_t *state = is_draft ? qw_clone(s->state, state_bytes(b), 1) : s->state;
    for (size_t t = 0, row = 0; t < span->count; t++) {
        compute(b, s, state, s->base.length + t, span->tokens[t], span->phase);
        if (span->want == QW_LOGITS_NONE || (span->want == QW_LOGITS_LAST && t + 1 < span->count))
            continue;
        float *logits = span->logits ? span->logits + row * HASH_VOCAB : s->logits[row];
        fill_logits(b, s, state, s->base.length + t + 1, logits);
        if (span->topk) fill_topk(logits, &span->topk[row]);
        row++;
    }
    s->draft_count = is_draft ? span->count : 0;
    s->draft_call = ((hash_backend *)b)->calls;
    memcpy(s->draft, span->tokens, s->draft_count * sizeof *s->draft);
    if (is_draft)
        free(state);
    else
        note_appended(b, s, span->count);
}

static void await_gate(hash_backend *h) {
    for (size_t gate; (gate = atomic_load(&h->gate)) && atomic_load(&h->fed) >= gate; usleep(200))
        atomic_store(&h->is_at_gate, true);
    atomic_store(&h->is_at_gate, false);
}

static qw_status run(qw_backend *b, const qw_span *spans, size_t count, qw_error *err) {
    hash_backend *h = (hash_backend *)b;
    await_gate(h);
    QW_TRY(check_device(b, err));
    h->calls++;
    size_t tokens[2] = {0};
    size_t replies = 0;
    for (const qw_span *span = spans; span < spans + count; span++) {
        for (const qw_span *other = spans; other < span; other++)
            assert(other->seq != span->seq || (b->chains_spans && other->snapshot));
        run_span(b, span);
        assert(!span->snapshot || (b->chains_spans && span->phase == QW_PREFILL));
        if (span->snapshot) QW_TRY(copy_state(b, span->snapshot, span->seq, err));
        tokens[span->phase] += span->count;
        replies += span->phase == QW_DECODE;
    }
    assert(tokens[QW_DECODE] <= b->max_decode_tokens);
    atomic_fetch_add(&h->prefill_runs, tokens[QW_PREFILL] > 0);
    atomic_store(&h->most_replies, qw_max(replies, atomic_load(&h->most_replies)));
    size_t token_us = atomic_load(&h->token_us);
    if (token_us) usleep((useconds_t)((tokens[QW_PREFILL] + (replies > 0)) * token_us));
    size_t failing_row = atomic_load(&h->failing_row);
    bool fails = false;
    for (size_t i = 0; i < count; i++) fails |= failing_row && spans[i].seq->length >= failing_row;
    if (!fails) return QW_OK;
    for (size_t i = 0; i < count; i++) ((sequence *)spans[i].seq)->state[0]++;
    return QW_FAIL(err, QW_IO, "the run failed");
}

static qw_status commit(qw_backend *b, qw_seq *seq, size_t count, qw_error *err) {
    sequence *s = (sequence *)seq;
    assert(count > 0 && count <= s->draft_count && s->draft_call == ((hash_backend *)b)->calls);
    for (size_t t = 0; t < count; t++)
        compute(b, s, s->state, seq->length + t, s->draft[t], QW_DECODE);
    note_appended(b, s, count);
    s->draft_count = 0;
    return check_device(b, err);
}

static qw_status fetch_logits(qw_backend *b, qw_seq *seq, size_t row, float *logits,
                              qw_error *err) {
    memcpy(logits, ((sequence *)seq)->logits[row], HASH_VOCAB * sizeof *logits);
    return check_device(b, err);
}

static void guess_one(qw_backend *b, const qw_guess *g) {
    sequence *s = (sequence *)g->seq;
    size_t length = s->base.length;
    for (size_t row = g->first_row; row < length; row++)
        assert(row_at(s, true, row)[0] == row_at(s, false, row)[0]);
    assert(g->first_row == length || s->output[0] == s->state[0]);
    uint64_t *state = qw_clone(s->state, state_bytes(b), 1);
    qw_token token = g->token;
    for (size_t i = 0; i < g->count; token = g->out[i++]) {
        float logits[HASH_VOCAB];
        compute(b, s, state, length + i, token, QW_DECODE);
        fill_logits(b, s, state, length + i + 1, logits);
        g->out[i] = 0;
        for (qw_token id = 0; id < HASH_VOCAB && state[0] % 4; id++)
            if (logits[id] > logits[g->out[i]]) g->out[i] = id;
    }
    free(state);
}

static qw_status guess(qw_backend *b, const qw_guess *guesses, size_t count, qw_error *err) {
    assert(b->has_mtp && count <= b->max_decode_tokens);
    ((hash_backend *)b)->calls++;
    for (size_t i = 0; i < count; i++) guess_one(b, &guesses[i]);
    return check_device(b, err);
}

static void close_backend(qw_backend *b) {
    assert(atomic_load(&((hash_backend *)b)->bytes) == 0);
    free(b);
}

hash_backend *hash_backend_open(hash_options options) {
    static const qw_backend_ops OPS = {
        .open_seq = open_seq,
        .close_seq = close_seq,
        .reserve = reserve,
        .release = release,
        .set_length = set_length,
        .copy_state = copy_state,
        .copy_rows = copy_rows,
        .share_rows = share_rows,
        .shared_rows = shared_rows,
        .run = run,
        .commit = commit,
        .fetch_logits = fetch_logits,
        .guess = guess,
        .save = save,
        .load = load,
        .close = close_backend,
    };
    hash_backend *h = qw_alloc(1, sizeof *h);
    size_t layers = 1 + (options.state_layers ? options.state_layers : 2);
    h->options = options;
    h->ops = OPS;
    if (options.no_sharing) h->ops.share_rows = NULL;
    if (options.no_sharing) h->ops.shared_rows = NULL;
    h->shape = (qw_shape){.layers = layers,
                          .hidden = HIDDEN,
                          .vocab = HASH_VOCAB,
                          .kv_heads = 1,
                          .head_dim = 64,
                          .key_heads = 1};
    qw_shape_set_period(&h->shape, layers);
    h->base = (qw_backend){
        .ops = &h->ops,
        .name = "hash",
        .shape = &h->shape,
        .has_mtp = options.mtp,
        .has_topk = !options.no_topk,
        .phases_round_alike = !options.phases_differ,
        .chains_spans = !options.no_chains,
        .concurrent_copies = !options.no_concurrent_copies,
        .min_prefill = 1,
        .best_prefill = options.best_prefill ? options.best_prefill : 32,
        .max_draft = options.drafts || options.mtp ? MAX_DRAFT : 1,
        .max_decode_tokens = MAX_DECODE_TOKENS,
        .seq_bytes = qw_shape_state_bytes(&h->shape),
        .page_rows = HASH_PAGE_ROWS,
    };
    h->base.plane_count = qw_list_planes(&h->shape, options.mtp, h->base.planes);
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
