/* one_seq.h: shortcuts for tools and tests that drive a back end one sequence at a time. They
 * reserve the room that they need, attend to every row, and take a token's row as its position. */
#pragma once
#include "backend/backend.h"

/* Appends the tokens in one prefill span. `logits` is [wanted row][vocab]. */
QW_MUST_USE qw_status qw_backend_prefill(qw_backend *backend, qw_seq *seq, const qw_token *tokens,
                                         size_t count, qw_logits want, float *logits,
                                         qw_error *err);

/* Appends one generated token. `logits` is [vocab]. */
QW_MUST_USE qw_status qw_backend_decode(qw_backend *backend, qw_seq *seq, qw_token token,
                                        float *logits, qw_error *err);

/* Reserves room for a span of any kind, and runs it alone. */
QW_MUST_USE qw_status qw_backend_run_span(qw_backend *backend, qw_span span, qw_error *err);
