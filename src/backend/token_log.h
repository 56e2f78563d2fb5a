/* token_log.h: the TLOG plane, which every back end keeps on the host. Qwen4 looks back at earlier
 * tokens in two ways: its n-grams hash their ids, and its indexer rotates a block's key to the
 * position of the block's first token. */
#pragma once
#include "backend/backend.h"

typedef struct {
    qw_token token;
    uint32_t position[3]; /* In time, an image's rows and its columns. */
} qw_logged_token;

QW_INLINE uint32_t qw_logged_position(const qw_logged_token *logged, size_t pair) {
    return logged->position[pair < 32 ? pair % 3 : 0];
}

/* A row for every token of the context, so that it never moves while another thread saves it. The
 * system gives memory only to the rows that are written. Empty if the model needs no log. */
typedef struct {
    qw_pages pages;
    qw_logged_token *rows;
} qw_token_log;

QW_MUST_USE qw_status qw_token_log_open(const qw_shape *shape, qw_token_log *out, qw_error *err);
void qw_token_log_close(qw_token_log *log);

/* Writes `count` rows from `row` on. The other arguments are as in qw_span. */
void qw_token_log_write(const qw_token_log *log, const qw_shape *shape, size_t row,
                        const qw_token *tokens, size_t count, size_t position, qw_image_span image);

/* Copies the first rows. Both logs may be empty. */
void qw_token_log_copy(const qw_token_log *to, const qw_token_log *from, size_t count);

/* The table's rows for the token in this row. */
qw_ngram_rows qw_token_log_ngrams(const qw_token_log *log, const qw_weights *weights, size_t row);

/* Likewise for next[index], where `next` has the tokens from this row on, and the log need not. */
qw_ngram_rows qw_token_log_ngrams_ahead(const qw_token_log *log, const qw_weights *weights,
                                        size_t row, const qw_token *next, size_t index);
