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

static void clear_heap(qw_scored *heap, size_t k) {
    for (size_t i = 0; i < k; i++) heap[i] = (qw_scored){QW_NO_TOKEN, -INFINITY};
}

/* Sorts the heap, best first, and returns how many of its places were filled. */
static size_t sort_heap(qw_scored *heap, size_t k) {
    qsort(heap, k, sizeof *heap, best_first);
    while (k > 0 && heap[k - 1].token == QW_NO_TOKEN) k--;
    return k;
}

/* Fills out[k] with the best of the values above minus infinity, in order, and returns how many
 * there are. Returns 0 if any value is NaN or plus infinity. `mask` may be NULL. */
static size_t select_best(const float *values, size_t size, const qw_mask *mask, size_t k,
                          qw_scored *out) {
    clear_heap(out, k);
    float worst = -INFINITY;
    for (size_t i = 0; i < size; i++) {
        if (values[i] <= worst) continue;
        if (!isfinite(values[i])) return 0;
        if (mask && !mask->allows(mask->context, (qw_token)i)) continue;
        replace_worst(out, k, (qw_scored){(qw_token)i, values[i]});
        worst = out[0].value;
    }
    return sort_heap(out, k);
}

/* NaN if the row is not finite. */
static float log_sum_exp(const float *values, size_t size) {
    qw_scored best;
    if (select_best(values, size, NULL, 1, &best) == 0) return NAN;
    double sum = 0;
    for (size_t i = 0; i < size; i++)
        if (values[i] - best.value > NEGLIGIBLE) sum += (double)expf(values[i] - best.value);
    return best.value + (float)log(sum);
}

static float penalized(const qw_sampling *s, float value, float times_seen) {
    value = value > 0 ? value / s->repetition_penalty : value * s->repetition_penalty;
    return value - s->presence_penalty - s->frequency_penalty * times_seen;
}

static void penalize(qw_sampler *sampler, float *values) {
    QW_RESERVE(&sampler->unpenalized, sampler->seen.count);
    for (size_t i = 0; i < sampler->seen.count; i++) {
        qw_scored seen = sampler->seen.items[i];
        sampler->unpenalized.items[i] = values[seen.token];
        values[seen.token] = penalized(&sampler->settings, values[seen.token], seen.value);
    }
}

/* Where the token is in `seen`, or would be inserted. */
static size_t place_in_seen(const qw_sampler *sampler, qw_token token) {
    size_t low = 0;
    for (size_t high = sampler->seen.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (sampler->seen.items[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool is_seen_at(const qw_sampler *sampler, size_t at, qw_token token) {
    return at < sampler->seen.count && sampler->seen.items[at].token == token;
}

static void count_token(qw_sampler *sampler, qw_token token) {
    size_t at = place_in_seen(sampler, token);
    if (!is_seen_at(sampler, at, token)) {
        QW_RESERVE(&sampler->seen, sampler->seen.count + 1);
        qw_scored *place = sampler->seen.items + at;
        memmove(place + 1, place, (sampler->seen.count++ - at) * sizeof *place);
        *place = (qw_scored){token, 0};
    }
    sampler->seen.items[at].value++;
}

/* Counts the token, and returns its logit from before the penalties. */
static float take_token(qw_sampler *sampler, const float *values, qw_token token) {
    size_t at = place_in_seen(sampler, token);
    float logit = is_seen_at(sampler, at, token) ? sampler->unpenalized.items[at] : values[token];
    count_token(sampler, token);
    return logit;
}

static void apply_mask(const qw_logit_row *row, const qw_mask *mask) {
    const uint64_t *bits = mask->fill(mask->context);
    for (size_t first = 0; first < row->usable; first += 64) {
        float *values = row->values + first;
        size_t count = qw_min(64, row->usable - first);
        uint64_t allowed = bits[first / 64];
        for (size_t i = 0; i < count && !allowed; i++) values[i] = -INFINITY;
        for (uint64_t left = allowed ? ~allowed : 0; left; left &= left - 1)
            if ((size_t)__builtin_ctzll(left) < count) values[__builtin_ctzll(left)] = -INFINITY;
    }
}

/* Turns the logits of the first `count` candidates into weights, and returns their sum. */
static double to_weights(qw_sampler *sampler, size_t count, float best) {
    qw_scored *c = sampler->candidates.items;
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        c[i].value =
            c[i].value == best ? 1 : expf((c[i].value - best) / sampler->settings.temperature);
        total += (double)c[i].value;
    }
    sampler->candidates.count = count;
    return total;
}

/* Sets the candidates to the tokens within top-k, with weights relative to the best one's. They are
 * in order if top-k is on. Returns the sum of the weights, or 0 if the row is not finite. */
static double weigh(qw_sampler *sampler, const qw_logit_row *row, const qw_mask *mask) {
    const qw_sampling *s = &sampler->settings;
    size_t k = s->temperature == 0 ? 1 : qw_min(s->top_k, row->usable);
    QW_RESERVE(&sampler->candidates, k ? k : row->usable);
    qw_scored *c = sampler->candidates.items;
    bool tests_one_by_one = mask && mask->is_broad && k > 0 && k <= QW_MAX_TOPK;
    if (mask && !tests_one_by_one) apply_mask(row, mask);
    size_t count =
        select_best(row->values, row->usable, tests_one_by_one ? mask : NULL, k ? k : 1, c);
    if (count == 0) return 0;
    float best = c[0].value;
    if (k == 0) {
        count = 0;
        for (size_t i = 0; i < row->usable; i++)
            if (row->values[i] - best >= NEGLIGIBLE * s->temperature)
                c[count++] = (qw_scored){(qw_token)i, row->values[i]};
    }
    return to_weights(sampler, count, best);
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

/* From the candidates, whose weights have this sum. */
static qw_token draw(qw_sampler *sampler, double total) {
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
    out->top_count =
        top_count ? select_best(row->values, row->usable, NULL, top_count, out->top) : 0;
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
        for (size_t i = 0; i < steering.ban_count; i++) row->values[steering.bans[i]] = -INFINITY;
        token = draw(sampler, weigh(sampler, row, steering.mask));
    }
    float logit = token == QW_NO_TOKEN ? NAN : take_token(sampler, row->values, token);
    return choose(token, logit - normalizer, out, err);
}

/* --- From a back end's top-k list --- */

static int by_id(const void *a, const void *b) {
    return *(const qw_token *)a - *(const qw_token *)b;
}

static bool has_token(const qw_logit_row *row, qw_token id) {
    return (size_t)id < row->usable &&
           !(row->holes.count &&
             bsearch(&id, row->holes.items, row->holes.count, sizeof id, by_id));
}

static bool is_allowed(const qw_steering *steering, qw_token token) {
    for (size_t i = 0; i < steering->ban_count; i++)
        if (token == steering->bans[i]) return false;
    return !steering->mask || steering->mask->allows(steering->mask->context, token);
}

/* NaN if the list lacks the token. */
static float listed_logit(const qw_topk *list, qw_token token) {
    for (size_t i = 0; i < list->count; i++)
        if (list->best[i].token == token) return list->best[i].value;
    return NAN;
}

/* Fills out[k] with the best log-probabilities, and returns how many there are. */
static size_t rank_list(const qw_logit_row *row, const qw_topk *list, size_t k, qw_scored *out) {
    clear_heap(out, k);
    for (const qw_scored *item = list->best; item < list->best + list->count; item++)
        if (is_worse(out[0], *item) && has_token(row, item->token)) replace_worst(out, k, *item);
    k = sort_heap(out, k);
    for (size_t i = 0; i < k; i++) out[i].value -= list->normalizer;
    return k;
}

/* Whether `missing` more candidates, none heavier than `weight`, would all be cut off by top-p or
 * min-p and leave the cut where it is. A mask often leaves few tokens, with one far ahead. */
static bool is_cut_off(const qw_sampler *sampler, double total, size_t missing, double weight) {
    const qw_sampling *s = &sampler->settings;
    if (s->top_p >= 1) return weight < (double)s->min_p;
    double least = (double)s->top_p * total;
    double most = (double)s->top_p * (total + (double)missing * weight) * (1 + 1e-9);
    double mass = 0;
    for (size_t i = 0; i < sampler->candidates.count && (i == 0 || mass < least); i++)
        mass += (double)sampler->candidates.items[i].value;
    return mass >= most;
}

/* Sets the candidates as `weigh` does. Returns 0 unless the draw is certain to be the one that the
 * whole row would give. */
static double weigh_list(qw_sampler *sampler, const qw_logit_row *row, const qw_topk *list,
                         const qw_steering *steering) {
    const qw_sampling *s = &sampler->settings;
    size_t k = s->temperature == 0 ? 1 : qw_min(s->top_k, row->usable);
    bool may_raise =
        s->repetition_penalty < 1 || s->presence_penalty < 0 || s->frequency_penalty < 0;
    if (k == 0 || may_raise || list->count == 0) return 0;
    bool has_penalties =
        s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
    float floor = INFINITY; /* Every token that the list lacks has less. */
    for (size_t i = 0; i < list->count; i++)
        floor = list->best[i].value < floor ? list->best[i].value : floor;
    size_t places = qw_min(k, list->count);
    qw_scored *heap = QW_RESERVE(&sampler->candidates, places);
    clear_heap(heap, places);
    for (size_t i = 0; i < list->count; i++) {
        qw_scored item = list->best[i];
        if (!is_worse(heap[0], item)) continue;
        size_t at = has_penalties ? place_in_seen(sampler, item.token) : SIZE_MAX;
        if (is_seen_at(sampler, at, item.token))
            item.value = penalized(s, item.value, sampler->seen.items[at].value);
        if (item.value >= floor && is_worse(heap[0], item) && has_token(row, item.token) &&
            is_allowed(steering, item.token))
            replace_worst(heap, places, item);
    }
    size_t count = sort_heap(heap, places);
    if (count == 0) return 0;
    float best = heap[0].value;
    double total = to_weights(sampler, count, best);
    if (count == k) return total;
    /* With a margin for the rounding of expf. */
    double weight = exp((double)((floor - best) / s->temperature)) * 1.001;
    return is_cut_off(sampler, total, k - count, weight) ? total : 0;
}

bool qw_sampler_next_among(qw_sampler *sampler, const qw_logit_row *row, const qw_topk *list,
                           qw_steering steering, qw_sample *out) {
    if (!isfinite(list->normalizer)) return false;
    *out = (qw_sample){0};
    size_t top_count = sampler->logprobs ? sampler->top_logprobs : 0;
    if (top_count) out->top_count = rank_list(row, list, top_count, out->top);
    if (out->top_count < top_count) return false;
    qw_token token = steering.forced;
    if (token == QW_NO_TOKEN) token = draw(sampler, weigh_list(sampler, row, list, &steering));
    if (token == QW_NO_TOKEN) return false;
    float logprob = sampler->logprobs ? listed_logit(list, token) - list->normalizer : 0;
    if (!isfinite(logprob)) return false;
    out->chosen = (qw_scored){token, logprob};
    count_token(sampler, token);
    return true;
}

void qw_sampler_free(qw_sampler *sampler) {
    free(sampler->seen.items);
    free(sampler->candidates.items);
    free(sampler->unpenalized.items);
}
