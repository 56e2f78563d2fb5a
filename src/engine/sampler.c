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
 * there are. Returns 0 if any value is NaN or plus infinity. `mask` may be NULL. */
static size_t select_best(const float *values, size_t size, const qw_mask *mask, size_t k,
                          qw_scored *out) {
    for (size_t i = 0; i < k; i++) out[i] = (qw_scored){QW_NO_TOKEN, -INFINITY};
    float worst = -INFINITY;
    for (size_t i = 0; i < size; i++) {
        if (values[i] <= worst) continue;
        if (!isfinite(values[i])) return 0;
        if (mask && !mask->allows(mask->context, (qw_token)i)) continue;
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

/* Counts the token, and returns its place in `seen`. */
static size_t count_token(qw_sampler *sampler, qw_token token) {
    size_t at = 0;
    while (at < sampler->seen.count && sampler->seen.items[at].token != token) at++;
    if (at == sampler->seen.count) QW_PUSH(&sampler->seen, (qw_scored){token, 0});
    sampler->seen.items[at].value++;
    return at;
}

/* Counts the token, and returns its logit from before the penalties. */
static float remember(qw_sampler *sampler, const float *values, qw_token token) {
    size_t known = sampler->seen.count;
    size_t at = count_token(sampler, token);
    return at < known ? sampler->unpenalized.items[at] : values[token];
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

/* Sets the candidates to the tokens within top-k, with weights relative to the best one's. They are
 * in order if top-k is on. Returns the sum of the weights, or 0 if the row is not finite. */
static double weigh(qw_sampler *sampler, const qw_logit_row *row, const qw_mask *mask) {
    const qw_sampling *s = &sampler->settings;
    size_t k = s->temperature == 0 ? 1 : qw_min(s->top_k, row->usable);
    QW_RESERVE(&sampler->candidates, k ? k : row->usable);
    qw_scored *c = sampler->candidates.items;
    bool asks_in_turn = mask && mask->is_broad && k > 0 && k <= QW_MAX_TOPK;
    if (mask && !asks_in_turn) apply_mask(row, mask);
    size_t count = select_best(row->values, row->usable, asks_in_turn ? mask : NULL, k ? k : 1, c);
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
        if (steering.banned != QW_NO_TOKEN) row->values[steering.banned] = -INFINITY;
        token = draw(sampler, weigh(sampler, row, steering.mask));
    }
    float logit = token == QW_NO_TOKEN ? NAN : remember(sampler, row->values, token);
    return choose(token, logit - normalizer, out, err);
}

/* A top-k list as a row of its own, in the order of the ids so that ties fall alike. */
typedef struct {
    qw_scored items[QW_MAX_TOPK];
    float values[QW_MAX_TOPK];
    size_t count;
    float floor; /* Every token that is missing has less. */
} short_row;

static int by_token(const void *a, const void *b) {
    return ((const qw_scored *)a)->token - ((const qw_scored *)b)->token;
}

/* NULL if the token is missing. */
static float *value_in(short_row *row, qw_token token) {
    const qw_scored *found =
        bsearch(&(qw_scored){token, 0}, row->items, row->count, sizeof *found, by_token);
    return found ? &row->values[found - row->items] : NULL;
}

static void shorten(const qw_logit_row *row, const qw_topk *list, short_row *out) {
    out->count = 0;
    out->floor = INFINITY;
    for (const qw_scored *item = list->best; item < list->best + list->count; item++) {
        out->floor = fminf(out->floor, item->value);
        if ((size_t)item->token < row->usable) out->items[out->count++] = *item;
    }
    qsort(out->items, out->count, sizeof *out->items, by_token);
    for (size_t i = 0; i < out->count; i++) out->values[i] = out->items[i].value;
    for (size_t i = 0; i < row->holes.count; i++) {
        float *hole = value_in(out, row->holes.items[i]);
        if (hole) *hole = -INFINITY;
    }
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

/* Sets the candidates as `weigh` does. Returns 0 unless the draw is certain to be the whole row's.
 */
static double weigh_few(qw_sampler *sampler, short_row *row, qw_steering steering) {
    const qw_sampling *s = &sampler->settings;
    size_t k = s->temperature == 0 ? 1 : s->top_k;
    bool may_raise =
        s->repetition_penalty < 1 || s->presence_penalty < 0 || s->frequency_penalty < 0;
    if (k == 0 || may_raise) return 0;
    for (size_t i = 0; i < sampler->seen.count; i++) {
        float *value = value_in(row, sampler->seen.items[i].token);
        if (value) *value = penalized(s, *value, sampler->seen.items[i].value);
    }
    const qw_mask *mask = steering.mask;
    float best = -INFINITY;
    for (size_t i = 0; i < row->count; i++) {
        qw_token token = row->items[i].token;
        if (row->values[i] < row->floor || token == steering.banned ||
            (mask && !mask->allows(mask->context, token)))
            row->values[i] = -INFINITY;
        if (row->values[i] > best) best = row->values[i];
    }
    if (best < row->floor) return 0;
    double total = weigh(sampler, &(qw_logit_row){row->values, row->count, row->count}, NULL);
    if (total == 0 || sampler->candidates.count == k) return total;
    /* With a margin for the rounding of expf. */
    double weight = exp((double)((row->floor - best) / s->temperature)) * 1.001;
    return is_cut_off(sampler, total, k - sampler->candidates.count, weight) ? total : 0;
}

bool qw_sampler_next_among(qw_sampler *sampler, const qw_logit_row *row, const qw_topk *list,
                           qw_steering steering, qw_sample *out) {
    if (!isfinite(list->normalizer)) return false;
    *out = (qw_sample){0};
    short_row few;
    shorten(row, list, &few);
    size_t top_count = sampler->logprobs ? sampler->top_logprobs : 0;
    if (top_count) out->top_count = select_best(few.values, few.count, NULL, top_count, out->top);
    if (out->top_count < top_count) return false;
    for (qw_scored *top = out->top; top < out->top + top_count; top++)
        *top = (qw_scored){few.items[top->token].token, top->value - list->normalizer};
    if (steering.forced != QW_NO_TOKEN) {
        const float *value = value_in(&few, steering.forced);
        if (sampler->logprobs && (!value || !isfinite(*value))) return false;
        out->chosen = (qw_scored){steering.forced, value ? *value : 0};
    } else {
        qw_token drawn = draw(sampler, weigh_few(sampler, &few, steering));
        if (drawn == QW_NO_TOKEN) return false;
        out->chosen = few.items[drawn];
    }
    if (sampler->logprobs) out->chosen.value -= list->normalizer;
    count_token(sampler, out->chosen.token);
    return true;
}

void qw_sampler_free(qw_sampler *sampler) {
    free(sampler->seen.items);
    free(sampler->candidates.items);
    free(sampler->unpenalized.items);
}
