/* The reference back end's operations. A sequence is its planes, just as backend.h lays them out.
 */
#include <stdlib.h>

#include "backend/reference_model.h"
#include "backend/token_log.h"

typedef struct {
    qw_backend base;
    const qw_weights *weights;
} reference;

typedef qw_reference_seq sequence;

static qw_status run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    for (const qw_span *span = spans; span < spans + count; span++) {
        assert(span->seq->length + span->count <= span->seq->capacity);
        assert(span->phase == QW_PREFILL || span->count == 1);
        for (size_t t = 0; t < span->count; t++) {
            float *logits = NULL;
            if (span->want == QW_LOGITS_LAST && t + 1 == span->count) logits = span->logits;
            if (span->want == QW_LOGITS_ALL && span->logits)
                logits = span->logits + t * backend->shape->vocab;
            QW_TRY(qw_reference_append(((reference *)backend)->weights, span, t, logits, err));
        }
    }
    return QW_OK;
}

static qw_status guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    for (size_t i = 0; i < count; i++)
        qw_reference_guess(((reference *)backend)->weights, &guesses[i]);
    return QW_OK;
}

static void resize(const qw_backend *backend, qw_seq *seq, size_t rows) {
    void **planes = ((sequence *)seq)->planes;
    size_t kept = qw_min(rows, seq->capacity);
    /* Positions always come from the log here, even if the model has no such plane. */
    planes[QW_PLANE_TOKENS] = qw_realloc(planes[QW_PLANE_TOKENS], rows, sizeof(qw_logged_token));
    for (const qw_plane *p = backend->planes; p < backend->planes + backend->plane_count; p++) {
        if (p->kind != QW_PLANE_ROWS) continue;
        planes[p->id] = qw_realloc(planes[p->id], rows, p->unit_bytes);
        memset((char *)planes[p->id] + kept * p->unit_bytes, 0, (rows - kept) * p->unit_bytes);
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
        seq->planes[backend->planes[i].id] = qw_alloc(state_bytes(backend, i), 1);
    *out = &seq->base;
    return QW_OK;
}

static void close_seq(qw_backend *backend, qw_seq *seq) {
    for (size_t i = 0; i < QW_MAX_PLANES; i++) free(((sequence *)seq)->planes[i]);
    free(seq);
}

static char *unit_at(const qw_backend *backend, qw_seq *seq, size_t plane, size_t unit) {
    const qw_plane *p = &backend->planes[plane];
    return (char *)((sequence *)seq)->planes[p->id] + unit * p->unit_bytes;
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
