/* sampler.h: from a row of logits to a token. */
#pragma once
#include "backend/backend.h"

enum { QW_MAX_TOP_LOGPROBS = 20 };

/* Applied in this order. The penalties look back over the reply so far, and never at the prompt. */
typedef struct {
    float repetition_penalty; /* 1: off. */
    float presence_penalty, frequency_penalty;
    float temperature; /* 0: greedy. */
    size_t top_k;      /* 0: off. */
    float top_p, min_p;
    uint64_t seed;
} qw_sampling;

/* Log-probabilities are the model's own, before any setting. */
typedef struct {
    qw_scored chosen;
    qw_scored top[QW_MAX_TOP_LOGPROBS];
    size_t top_count;
} qw_sample;

/* A row of the model's logits. Only ids below `usable`, and not among `holes`, have a token. */
typedef struct {
    float *values;
    size_t size, usable;
    qw_tokens holes;
} qw_logit_row;

/* One reply's sampler. Set `settings`, `logprobs` and `top_logprobs`; zero the rest. */
typedef struct {
    qw_sampling settings;
    bool logprobs;
    size_t top_logprobs;
    QW_ARRAY(qw_scored) seen; /* Each token of the reply, with its count. */
    QW_ARRAY(qw_scored) candidates;
    QW_ARRAY(float) unpenalized; /* The logits of `seen`. */
} qw_sampler;

/* A set of tokens, which is never empty. */
typedef struct {
    bool (*allows)(void *context, qw_token token);
    const uint64_t *(*fill)(void *context); /* A bit per usable token, which takes longer. */
    void *context;
    bool is_broad; /* It holds so many that asking for the best ones in turn is quick. */
} qw_mask;

/* What the next token must be, or must not be. QW_NO_TOKEN leaves it free. */
typedef struct {
    qw_token forced, banned;
    const qw_mask *mask; /* Or NULL. It applies before every setting, and not to a forced token. */
} qw_steering;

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
