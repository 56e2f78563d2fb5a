/* sampler.h: from a row of logits to a token. */
#pragma once
#include "engine/engine.h"

/* A row of the model's logits. Only ids below `usable`, and not among `holes`, have a token. */
typedef struct {
    float *values;
    size_t size, usable;
    qw_tokens holes; /* In ascending order. */
} qw_logit_row;

/* One reply's sampler. Set `settings`, `logprobs` and `top_logprobs`; zero the rest. */
typedef struct {
    qw_sampling settings;
    bool logprobs;
    size_t top_logprobs;
    QW_ARRAY(qw_scored) seen; /* Each token of the reply with its count, by id. */
    QW_ARRAY(qw_scored) candidates;
    QW_ARRAY(float) unpenalized; /* The logits of `seen`. */
} qw_sampler;

/* These two change the row, and fail if it is not finite. */
QW_MUST_USE qw_status qw_sampler_next(qw_sampler *sampler, const qw_logit_row *row,
                                      qw_steering steering, qw_sample *out, qw_error *err);
/* The same draw from a top-k list, where `row` gives only the ids that have a token. False if the
 * rest of the row could matter; nothing has changed then. */
QW_MUST_USE bool qw_sampler_next_among(qw_sampler *sampler, const qw_logit_row *row,
                                       const qw_topk *list, qw_steering steering, qw_sample *out);
/* The log-probabilities of a token that is given, such as one of the prompt. */
QW_MUST_USE qw_status qw_score_token(const qw_logit_row *row, qw_token token, size_t top_count,
                                     qw_sample *out, qw_error *err);
void qw_sampler_free(qw_sampler *sampler);
