#include "engine/sampler.h"

#include <math.h>
#include <stdlib.h>

/* Tokens this far below the best, in nats, add up to less than a float's rounding even in a
 * vocabulary of a million. Skipping them saves most calls of expf. */
#define NEGLIGIBLE (-30.0F)

/* Ties go to the lower id, so that the order is total. */
static bool is_worse(qw_scored a, qw_scored b) {
    return a.value < b.value || (a.value == b.value && a.token > b.token);
}

static int best_first(const void *a, const void *b) {
    return is_worse(*(const qw_scored *)a, *(const qw_scored *)b) -
           is_worse(*(const qw_scored *)b, *(const qw_scored *)a);
}

/* Replaces the worst of a heap that has the worst on top. */
static void replace_worst(qw_scored *heap, size_t count, qw_scored item) {
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], item)) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Fills out[k] with the best of the values above minus infinity, in order, and returns how many
 * there are. Returns 0 if any value is NaN or plus infinity. */
static size_t select_best(const float *values, size_t size, size_t k, qw_scored *out) {
    for (size_t i = 0; i < k; i++) out[i] = (qw_scored){QW_NO_TOKEN, -INFINITY};
    float worst = -INFINITY;
    for (size_t i = 0; i < size; i++) {
        if (values[i] <= worst) continue;
        if (!isfinite(values[i])) return 0;
        replace_worst(out, k, (qw_scored){(qw_token)i, values[i]});
        worst = out[0].value;
    }
    qsort(out, k, sizeof *out, best_first);
    while (k > 0 && out[k - 1].token == QW_NO_TOKEN) k--;
    return k;
}

/* NaN if the row is not finite. */
static float log_sum_exp(const float *values, size_t size) {
    qw_scored best;
    if (select_best(values, size, 1, &best) == 0) return NAN;
    double sum = 0;
    for (size_t i = 0; i < size; i++)
        if (values[i] - best.value > NEGLIGIBLE) sum += (double)expf(values[i] - best.value);
    return best.value + (float)log(sum);
}

static void penalize(qw_sampler *sampler, float *values) {
    const qw_sampling *s = &sampler->settings;
    QW_RESERVE(&sampler->unpenalized, sampler->seen.count);
    for (size_t i = 0; i < sampler->seen.count; i++) {
        qw_scored seen = sampler->seen.items[i];
        float value = sampler->unpenalized.items[i] = values[seen.token];
        value = value > 0 ? value / s->repetition_penalty : value * s->repetition_penalty;
        values[seen.token] = value - s->presence_penalty - s->frequency_penalty * seen.value;
    }
}

/* Counts the token, and returns its logit from before the penalties. */
static float remember(qw_sampler *sampler, const float *values, qw_token token) {
    for (size_t i = 0; i < sampler->seen.count; i++) {
        if (sampler->seen.items[i].token != token) continue;
        sampler->seen.items[i].value++;
        return sampler->unpenalized.items[i];
    }
    QW_PUSH(&sampler->seen, (qw_scored){token, 1});
    return values[token];
}

/* Sets the candidates to the tokens within top-k, with weights relative to the best one's. They are
 * in order if top-k is on. Returns the sum of the weights, or 0 if the row is not finite. */
static double weigh(qw_sampler *sampler, const qw_logit_row *row) {
    const qw_sampling *s = &sampler->settings;
    size_t k = s->temperature == 0 ? 1 : qw_min(s->top_k, row->usable);
    QW_RESERVE(&sampler->candidates, k ? k : row->usable);
    qw_scored *c = sampler->candidates.items;
    size_t count = select_best(row->values, row->usable, k ? k : 1, c);
    if (count == 0) return 0;
    float best = c[0].value;
    if (k == 0) {
        count = 0;
        for (size_t i = 0; i < row->usable; i++)
            if (row->values[i] - best >= NEGLIGIBLE * s->temperature)
                c[count++] = (qw_scored){(qw_token)i, row->values[i]};
    }
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        c[i].value = c[i].value == best ? 1 : expf((c[i].value - best) / s->temperature);
        total += (double)c[i].value;
    }
    sampler->candidates.count = count;
    return total;
}

static void keep_at_least(qw_sampler *sampler, float weight) {
    size_t kept = 0;
    for (size_t i = 0; i < sampler->candidates.count; i++)
        if (sampler->candidates.items[i].value >= weight)
            sampler->candidates.items[kept++] = sampler->candidates.items[i];
    sampler->candidates.count = kept;
}

static void keep_nucleus(qw_sampler *sampler, double total) {
    double top_p = (double)sampler->settings.top_p;
    /* Whatever is lighter than this lies in the tail, and need not be sorted. */
    keep_at_least(sampler, (float)fmin(1, (1 - top_p) * total / (double)sampler->candidates.count));
    qw_scored *c = sampler->candidates.items;
    qsort(c, sampler->candidates.count, sizeof *c, best_first);
    size_t kept = 1;
    for (double mass = (double)c[0].value;
         kept < sampler->candidates.count && mass < top_p * total;)
        mass += (double)c[kept++].value;
    sampler->candidates.count = kept;
}

static qw_token draw(qw_sampler *sampler, const qw_logit_row *row) {
    double total = weigh(sampler, row);
    if (total == 0) return QW_NO_TOKEN;
    if (sampler->settings.top_p < 1) keep_nucleus(sampler, total);
    keep_at_least(sampler, sampler->settings.min_p);
    const qw_scored *c = sampler->candidates.items;
    total = 0;
    for (size_t i = 0; i < sampler->candidates.count; i++) total += (double)c[i].value;
    double target = (double)(qw_random_next(&sampler->settings.seed) >> 11) * 0x1p-53 * total;
    size_t at = 0;
    for (; at + 1 < sampler->candidates.count && target >= (double)c[at].value; at++)
        target -= (double)c[at].value;
    return c[at].token;
}

static void mask_holes(const qw_logit_row *row) {
    for (size_t i = 0; i < row->holes.count; i++) row->values[row->holes.items[i]] = -INFINITY;
}

/* Fills out->top, and returns what turns a logit into a log-probability. */
static float rank(const qw_logit_row *row, size_t top_count, qw_sample *out) {
    float normalizer = log_sum_exp(row->values, row->size);
    mask_holes(row);
    out->top_count = top_count ? select_best(row->values, row->usable, top_count, out->top) : 0;
    for (size_t i = 0; i < out->top_count; i++) out->top[i].value -= normalizer;
    return normalizer;
}

static qw_status choose(qw_token token, float logprob, qw_sample *out, qw_error *err) {
    out->chosen = (qw_scored){token, logprob};
    return isfinite(logprob) ? QW_OK
                             : QW_FAIL(err, QW_CORRUPT, "the model's logits are not finite");
}

qw_status qw_score_token(const qw_logit_row *row, qw_token token, size_t top_count, qw_sample *out,
                         qw_error *err) {
    float logit = row->values[token];
    return choose(token, logit - rank(row, top_count, out), out, err);
}

qw_status qw_sampler_next(qw_sampler *sampler, const qw_logit_row *row, qw_steering steering,
                          qw_sample *out, qw_error *err) {
    *out = (qw_sample){0};
    float normalizer = sampler->logprobs ? rank(row, sampler->top_logprobs, out) : 0;
    mask_holes(row);
    penalize(sampler, row->values);
    qw_token token = steering.forced;
    if (token == QW_NO_TOKEN) {
        if (steering.banned != QW_NO_TOKEN) row->values[steering.banned] = -INFINITY;
        token = draw(sampler, row);
    }
    float logit = token == QW_NO_TOKEN ? NAN : remember(sampler, row->values, token);
    return choose(token, logit - normalizer, out, err);
}

void qw_sampler_free(qw_sampler *sampler) {
    free(sampler->seen.items);
    free(sampler->candidates.items);
    free(sampler->unpenalized.items);
}
