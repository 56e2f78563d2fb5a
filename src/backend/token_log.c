#include "backend/token_log.h"

/* A back end may round its room up to whole pages of this many rows at most. */
#define SPARE_ROWS ((size_t)1 << 16)

qw_status qw_token_log_open(const qw_shape *shape, qw_token_log *out, qw_error *err) {
    *out = (qw_token_log){0};
    if (!shape->index_budget) return QW_OK;
    QW_TRY(qw_pages_alloc((shape->context + SPARE_ROWS) * sizeof *out->rows, &out->pages, err));
    out->rows = out->pages.data;
    return QW_OK;
}

void qw_token_log_close(qw_token_log *log) {
    qw_pages_free(&log->pages);
    log->rows = NULL;
}

void qw_token_log_write(const qw_token_log *log, const qw_shape *shape, size_t row,
                        const qw_token *tokens, size_t count, size_t position,
                        qw_image_span image) {
    if (!log->rows) return;
    assert(row + count <= shape->context + SPARE_ROWS);
    for (size_t t = 0; t < count; t++) {
        qw_logged_token *out = &log->rows[row + t];
        out->token = image.embeddings ? shape->ngram.image_token : tokens[t];
        for (size_t axis = 0; axis < QW_COUNT(out->position); axis++) {
            size_t offset =
                image.embeddings ? qw_image_position(image.first + t, image.cols, axis) : t;
            out->position[axis] = (uint32_t)(position + offset);
        }
    }
}

void qw_token_log_copy(const qw_token_log *to, const qw_token_log *from, size_t count) {
    if (to->rows) memcpy(to->rows, from->rows, count * sizeof *to->rows);
}

qw_ngram_rows qw_token_log_ngrams_ahead(const qw_token_log *log, const qw_weights *weights,
                                        size_t row, const qw_token *next, size_t index) {
    qw_token end_token = weights->shape.ngram.end_token;
    qw_token tokens[QW_NGRAM_ORDER];
    for (size_t age = 0; age < QW_NGRAM_ORDER; age++)
        tokens[age] = age <= index         ? next[index - age]
                      : age <= row + index ? log->rows[row + index - age].token
                                           : end_token;
    return qw_ngram_rows_of(&weights->table->hash, end_token, tokens);
}

qw_ngram_rows qw_token_log_ngrams(const qw_token_log *log, const qw_weights *weights, size_t row) {
    return qw_token_log_ngrams_ahead(log, weights, row, &log->rows[row].token, 0);
}
