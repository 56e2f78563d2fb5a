#include "engine/drafter.h"

#include <math.h>
#include <string.h>

/* What is assumed until it is measured. */
static const double FIRST_LOOKUP_ACCEPTANCE[QW_MATCH_CLASSES] = {0.15, 0.25, 0.35, 0.5,
                                                                 0.65, 0.8,  0.9,  0.95};
#define FIRST_MTP_ACCEPTANCE 0.75
#define FIRST_COST 0.25

/* The weights of a new observation in the running averages. */
#define ACCEPTANCE_RATE (1.0 / 12)
#define COST_RATE (1.0 / 8)
/* Some averages are only updated by drafts. Each batch without one moves them this far back toward
 * their first values, so that a bad stretch does not end drafting for good. */
#define ACCEPTANCE_DECAY (1.0 / 256)
#define COST_DECAY (1.0 / 1024)
/* A draft must promise this many times the speed of decoding without it. */
#define LEAST_GAIN 1.08
/* Decoding gets slower with depth, so a batch without drafts is timed again after this many. */
enum { MAX_DRAFTS_UNTIMED = 64 };

static void move(double *average, double towards, double rate) {
    *average += rate * (towards - *average);
}

static size_t match_class(size_t match_length) {
    static const size_t LEAST[QW_MATCH_CLASSES] = {2, 3, 4, 5, 7, 10, 16, QW_LONGEST_MATCH};
    size_t at = QW_MATCH_CLASSES - 1;
    while (at > 0 && match_length < LEAST[at]) at--;
    return at;
}

qw_lookup_state qw_lookup_state_make(void) {
    qw_lookup_state lookup = {0};
    memcpy(lookup.acceptance, FIRST_LOOKUP_ACCEPTANCE, sizeof lookup.acceptance);
    return lookup;
}

void qw_lookup_state_free(qw_lookup_state *lookup) {
    qw_ngram_index_free(&lookup->index);
}

void qw_lookup_note_token(qw_lookup_state *lookup, const qw_token *tokens, size_t count) {
    qw_match match = lookup->match;
    if (match.length == 0) return;
    bool right = tokens[match.source] == tokens[count - 1];
    move(&lookup->acceptance[match_class(match.length)], right, ACCEPTANCE_RATE);
    lookup->match = right ? (qw_match){match.source + 1, match.length + 1} : (qw_match){0};
}

static size_t batch_class(size_t replies) {
    return qw_min(replies, QW_BATCH_CLASSES) - 1;
}

/* If each token after the first adds FIRST_COST to a batch, then the replies of a large batch are
 * nearly as cheap as drafted tokens, and drafts gain less. */
static double first_cost(size_t class) {
    return FIRST_COST * (double)(class + 1) / (1 + FIRST_COST * (double)class);
}

qw_drafter qw_drafter_make(qw_drafting settings) {
    qw_drafter d = {.settings = settings};
    for (size_t i = 0; i < QW_MAX_MTP_DRAFT; i++) d.mtp_acceptance[i] = FIRST_MTP_ACCEPTANCE;
    for (size_t i = 0; i < QW_BATCH_CLASSES; i++)
        d.costs[i] = (qw_draft_costs){.verify_cost = first_cost(i), .mtp_cost = FIRST_COST};
    return d;
}

void qw_drafter_forget_times(qw_drafter *d) {
    for (size_t i = 0; i < QW_BATCH_CLASSES; i++) d->costs[i].reply_seconds = 0;
}

static bool needs_timing(const qw_draft_costs *costs) {
    return costs->reply_seconds == 0 || costs->drafts_since_measured >= MAX_DRAFTS_UNTIMED;
}

typedef struct {
    qw_draft_plan plan;
    double gain;
} choice;

/* Replaces *best where some length of this source's drafts gains more. `lookup` is NULL for MTP. */
static void weigh(const qw_drafter *d, const qw_lookup_state *lookup, double cost, size_t most,
                  choice *best) {
    double chance = 1;
    double expected = 1;
    for (size_t n = 1; n <= most; n++) {
        chance *= lookup ? lookup->acceptance[match_class(lookup->match.length + n - 1)]
                         : d->mtp_acceptance[n - 1];
        expected += chance;
        double gain = expected / (1 + (double)n * cost);
        if (gain > best->gain) *best = (choice){{lookup ? QW_BY_LOOKUP : QW_BY_MTP, n}, gain};
    }
}

qw_draft_plan qw_drafter_plan(const qw_drafter *d, qw_lookup_state *lookup, const qw_tokens *text,
                              size_t replies, size_t most) {
    if (d->settings.lookup && most > 0)
        lookup->match = qw_find_match(&lookup->index, text->items, text->count, lookup->match);
    size_t fixed = qw_min(d->settings.fixed_tokens, most);
    if (fixed && lookup->match.length) return (qw_draft_plan){QW_BY_LOOKUP, fixed};
    if (fixed && d->settings.mtp)
        return (qw_draft_plan){QW_BY_MTP, qw_min(fixed, QW_MAX_MTP_DRAFT)};
    const qw_draft_costs *costs = &d->costs[batch_class(replies)];
    choice best = {.gain = LEAST_GAIN};
    if (needs_timing(costs)) return best.plan;
    if (lookup->match.length) weigh(d, lookup, costs->verify_cost, most, &best);
    if (d->settings.mtp)
        weigh(d, NULL, costs->verify_cost + costs->mtp_cost, qw_min(most, QW_MAX_MTP_DRAFT), &best);
    return best.plan;
}

void qw_drafter_note_accepted(qw_drafter *d, qw_draft_plan plan, size_t accepted) {
    for (size_t i = 0; plan.source == QW_BY_MTP && i < qw_min(accepted + 1, plan.tokens); i++)
        move(&d->mtp_acceptance[i], i < accepted, ACCEPTANCE_RATE);
}

static void note_plain_batch(qw_drafter *d, size_t class, double reply_seconds) {
    qw_draft_costs *c = &d->costs[class];
    /* Other programs only ever make a batch slower, so a quicker one counts for more. */
    double rate = reply_seconds < c->reply_seconds ? 0.5 : COST_RATE;
    move(&c->reply_seconds, reply_seconds, needs_timing(c) ? 1 : rate);
    c->drafts_since_measured = 0;
    move(&c->verify_cost, fmin(c->verify_cost, first_cost(class)), COST_DECAY);
    move(&c->mtp_cost, fmin(c->mtp_cost, FIRST_COST), COST_DECAY);
    for (double *a = d->mtp_acceptance; a < d->mtp_acceptance + QW_MAX_MTP_DRAFT; a++)
        move(a, fmax(*a, FIRST_MTP_ACCEPTANCE), ACCEPTANCE_DECAY);
}

/* Many tokens tell more than a few. */
static void note_cost(double *cost, double total, size_t tokens) {
    double rate = fmin(fmax(COST_RATE, (double)tokens / 24), 1);
    move(cost, fmax(0, fmin(total / (double)tokens, 1.5)), rate);
}

void qw_drafter_note_timing(qw_drafter *d, qw_decode_timing t) {
    qw_draft_costs *c = &d->costs[batch_class(t.replies)];
    if (t.drafted == 0) {
        note_plain_batch(d, batch_class(t.replies), t.run_seconds / (double)t.replies);
        return;
    }
    c->drafts_since_measured++;
    if (c->reply_seconds == 0) return;
    note_cost(&c->verify_cost, t.run_seconds / c->reply_seconds - (double)t.replies, t.drafted);
    if (t.guessed) note_cost(&c->mtp_cost, t.guess_seconds / c->reply_seconds, t.guessed);
}
