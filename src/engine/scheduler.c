#include "engine/scheduler.h"

#include <math.h>

/* --- The next batch --- */

/* The gap between a reply's tokens while prompts are read. */
#define GAP_SECONDS 0.08
#define QUICK_SECONDS (0.75 * GAP_SECONDS)
/* Without replies, a batch only delays a cancel or a new request. */
#define LONGEST_BATCH_SECONDS 0.5
/* While prompts are read, replies get this share of the time, and at least a token per batch. */
#define REPLY_SHARE 0.1
/* Where decoding is slow, the gap grows so that prefill keeps most of the time. */
#define PREFILL_PER_DECODE 3.0
/* Where weights stream from the host, every batch waits for them, so it may last this many times as
 * long as they take. */
#define STREAMINGS_PER_BATCH 3.0
/* A prompt that was passed over for this long gets the next batch. */
#define STARVING_SECONDS 5.0
/* At about this depth attention has doubled the time of a token. */
#define DOUBLING_DEPTH 32768.0
/* Chunks are multiples of this, which fills the kernels' tiles. */
enum { CHUNK_STEP = 16, FIRST_CHUNK = 32 };

/* The prompt tokens of a batch that takes about `seconds`. */
static size_t chunk_size(qw_batch_limits limits, qw_batch_costs costs, size_t depth,
                         double seconds) {
    size_t least = qw_max(limits.min_prefill, FIRST_CHUNK);
    if (costs.token_seconds == 0) return least;
    double deeper = ((double)depth + DOUBLING_DEPTH) / ((double)costs.token_depth + DOUBLING_DEPTH);
    double timely = fmax(seconds, STREAMINGS_PER_BATCH * limits.streaming_seconds) /
                    (costs.token_seconds * fmax(deeper, 1));
    /* The back end's least size is worth a longer batch, but not one of any length. */
    double tokens = fmin(fmax(timely, fmin((double)least, 4 * timely)),
                         (double)qw_max(limits.best_prefill, least));
    return qw_max((size_t)tokens / CHUNK_STEP, 1) * CHUNK_STEP;
}

/* Real requests come before work ahead, starving ones before others, and then the shortest. */
static bool goes_before(const qw_runnable *a, const qw_runnable *b, double now) {
    bool a_starves = now - a->served_at >= STARVING_SECONDS;
    bool b_starves = now - b->served_at >= STARVING_SECONDS;
    if (a->ahead != b->ahead) return b->ahead;
    if (a_starves != b_starves) return a_starves;
    return a_starves ? a->served_at < b->served_at : a->prompt_left < b->prompt_left;
}

/* The first prompt that is not in the batch yet, or `count`. */
static size_t next_prompt(const qw_runnable *jobs, size_t count, const size_t *tokens, double now) {
    size_t best = count;
    for (size_t i = 0; i < count; i++)
        if (jobs[i].prompt_left > 0 && tokens[i] == 0 &&
            (best == count || goes_before(&jobs[i], &jobs[best], now)))
            best = i;
    return best;
}

/* Those that have waited longest come first, and all get the same room for drafts. */
static size_t plan_replies(const qw_runnable *jobs, size_t count, qw_batch_limits limits,
                           size_t *tokens) {
    size_t replies = 0;
    for (size_t i = 0; i < count; i++) replies += jobs[i].prompt_left == 0;
    size_t each = qw_min(limits.max_decode_tokens / qw_max(replies, 1), limits.max_draft);
    for (size_t i = 0; i < count; i++) {
        size_t before = 0;
        for (size_t j = 0; j < count && each == 0; j++)
            before +=
                jobs[j].prompt_left == 0 && (jobs[j].served_at < jobs[i].served_at ||
                                             (jobs[j].served_at == jobs[i].served_at && j < i));
        bool is_in = jobs[i].prompt_left == 0 && before < limits.max_decode_tokens;
        tokens[i] = is_in ? qw_max(each, 1) : 0;
    }
    return replies;
}

/* Agents that answer together stay together: one pass ends all their prompts, rather than several
 * short ones for the sake of replies that nobody has seen flow yet. */
static bool ends_all_prompts(const qw_runnable *jobs, size_t count, size_t room) {
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].prompt_left == 0 && !jobs[i].has_just_begun) return false;
        left += jobs[i].prompt_left;
    }
    return left <= room;
}

void qw_plan_batch(const qw_runnable *jobs, size_t count, qw_batch_limits limits,
                   qw_batch_costs costs, bool hurried, double now, size_t *tokens) {
    size_t replies = plan_replies(jobs, count, limits, tokens);
    size_t first = next_prompt(jobs, count, tokens, now);
    if (first == count || (jobs[first].ahead && replies > 0)) return;
    double decode = replies > 0 ? costs.decode_seconds : 0;
    size_t room = chunk_size(limits, costs, jobs[first].depth, LONGEST_BATCH_SECONDS);
    if (hurried || jobs[first].ahead || (replies > 0 && !ends_all_prompts(jobs, count, room)))
        room = chunk_size(limits, costs, jobs[first].depth,
                          fmax(GAP_SECONDS - decode, PREFILL_PER_DECODE * decode));
    bool is_owed = replies > 0 && decode > 0 && costs.owed_seconds >= decode;
    if (is_owed && jobs[first].prompt_left > room) return;
    /* Equal chunks leave no short and slow one at the end. */
    size_t most = jobs[first].most_tokens;
    size_t equal = qw_round_up(qw_div_up(most, qw_div_up(most, room)), CHUNK_STEP);
    tokens[first] = qw_min(qw_min(equal, room), most);
    room -= tokens[first];
    /* Other short prompts join, as they share the batch's read of the weights. */
    for (size_t i; (i = next_prompt(jobs, count, tokens, now)) < count;) {
        if (jobs[i].ahead || jobs[i].prompt_left > room) break;
        tokens[i] = jobs[i].most_tokens;
        room -= tokens[i];
    }
}

static double blend(double average, double sample) {
    return average > 0 ? (average + sample) / 2 : sample;
}

qw_batch_costs qw_update_batch_costs(qw_batch_costs costs, qw_batch_limits limits,
                                     qw_batch_timing t) {
    if (t.prompt_tokens == 0) {
        costs.decode_seconds = blend(costs.decode_seconds, t.seconds);
        costs.owed_seconds = fmax(costs.owed_seconds - t.seconds, 0);
        return costs;
    }
    double decode = t.replies > 0 ? fmin(costs.decode_seconds, t.seconds / 2) : 0;
    costs.owed_seconds =
        t.replies > 0 ? fmax(costs.owed_seconds + REPLY_SHARE * t.seconds - decode, 0) : 0;
    /* Much of a quick batch's time is its read of the weights, so it says little about the time of
     * a longer one, except that it is no worse. */
    double token_seconds = (t.seconds - decode) / (double)t.prompt_tokens;
    bool is_short = t.prompt_tokens < qw_max(limits.min_prefill, CHUNK_STEP);
    if (2 * t.prompt_tokens < limits.min_prefill &&
        t.seconds < STREAMINGS_PER_BATCH * limits.streaming_seconds)
        return costs;
    if (t.seconds < QUICK_SECONDS &&
        (costs.token_seconds > 0 ? token_seconds > costs.token_seconds : is_short))
        return costs;
    costs.token_seconds = blend(costs.token_seconds, token_seconds);
    costs.token_depth = t.depth;
    return costs;
}

/* --- The next slot --- */

#define MUCH_CHEAPER 4.0
#define PREEMPTION_SHARE 0.1
#define UNNOTICED_SECONDS 0.1 /* A request this near its end is left to finish. */
#define MAX_LINGER_SECONDS 2.0
/* Even a free switch costs snapshot writes, and a local tool answers within this. */
#define MIN_LINGER_SECONDS 0.05

/* An overdue request runs at least this long, or a stream of short ones would starve it. */
static double protected_slice(const qw_schedule *schedule) {
    return schedule->deadline / 4;
}

typedef struct {
    size_t oldest, cheapest;
} extremes;

static extremes survey(qw_candidates waiting) {
    extremes e = {0, 0};
    for (size_t i = 1; i < waiting.count; i++) {
        if (waiting.items[i].waiting_since < waiting.items[e.oldest].waiting_since) e.oldest = i;
        if (waiting.items[i].cost < waiting.items[e.cheapest].cost) e.cheapest = i;
    }
    return e;
}

static double overdue_at(const qw_schedule *schedule, qw_candidates waiting) {
    return waiting.items[survey(waiting).oldest].waiting_since + schedule->deadline;
}

/* Of those that cost little more than the cheapest: one that is in memory, or else the oldest. */
static size_t pick_cheap(qw_candidates waiting) {
    size_t best = survey(waiting).cheapest;
    double affordable = waiting.items[best].cost * MUCH_CHEAPER;
    for (size_t i = 0; i < waiting.count; i++) {
        const qw_candidate *c = &waiting.items[i];
        const qw_candidate *b = &waiting.items[best];
        bool better =
            c->in_memory != b->in_memory ? c->in_memory : c->waiting_since < b->waiting_since;
        if (c->cost <= affordable && better) best = i;
    }
    return best;
}

size_t qw_schedule_pick(qw_schedule *schedule, qw_candidates waiting, double now) {
    size_t cheap = pick_cheap(waiting);
    /* When many are overdue, short requests get every other turn. */
    bool yields = schedule->served_overdue && waiting.items[cheap].cost < protected_slice(schedule);
    schedule->served_overdue = now >= overdue_at(schedule, waiting) && !yields;
    schedule->protected_until =
        schedule->served_overdue || yields ? now + protected_slice(schedule) : 0;
    return schedule->served_overdue ? survey(waiting).oldest : cheap;
}

bool qw_schedule_preempts(qw_schedule *schedule, qw_candidates waiting, double batch,
                          double remaining, double switch_cost, double now) {
    schedule->credit = fmin(schedule->credit + batch * PREEMPTION_SHARE, fmax(2 * switch_cost, 1));
    if (waiting.count == 0 || schedule->credit < switch_cost || now < schedule->protected_until ||
        remaining < fmax(switch_cost, UNNOTICED_SECONDS))
        return false;
    bool much_cheaper = waiting.items[pick_cheap(waiting)].cost * MUCH_CHEAPER < remaining;
    bool overdue = now >= overdue_at(schedule, waiting);
    if (!much_cheaper && !overdue) return false;
    schedule->credit -= switch_cost;
    return true;
}

double qw_schedule_linger_until(const qw_schedule *schedule, qw_candidates waiting,
                                double called_at, double switch_cost) {
    for (size_t i = 0; i < waiting.count; i++)
        if (waiting.items[i].in_memory) return 0;
    /* Only work ahead waits, which is not worth displacing a tool loop for. */
    if (waiting.count == 0) return called_at + schedule->deadline;
    double linger = fmin(MIN_LINGER_SECONDS + switch_cost, MAX_LINGER_SECONDS);
    return fmin(called_at + linger, overdue_at(schedule, waiting));
}
