#include "engine/drafter.h"

#include <math.h>
#include <string.h>

/* What is assumed until it is measured. */
static const double FIRST_LOOKUP_ODDS[QW_MATCH_CLASSES] = {0.15, 0.25, 0.35, 0.5,
                                                           0.65, 0.8,  0.9,  0.95};
#define FIRST_MTP_ODDS 0.75
#define FIRST_COST 0.25

#define ODDS_RATE (1.0 / 12)
#define COST_RATE (1.0 / 8)
/* Per plain step, what only drafts can measure moves this far back to its first value. A bad patch
 * then does not end drafting for good. */
#define ODDS_FORGETTING (1.0 / 256)
#define COST_FORGETTING (1.0 / 1024)
/* A draft must promise this many times the speed of plain steps. */
#define LEAST_GAIN 1.08
/* Steps get slower with depth, so one is timed again after this many drafts. */
enum { STALE_PASSES = 64 };

qw_drafter qw_drafter_make(qw_drafting settings) {
    qw_drafter d = {.settings = settings, .verify_cost = FIRST_COST, .mtp_cost = FIRST_COST};
    for (size_t i = 0; i < QW_MAX_MTP_DRAFT; i++) d.mtp_odds[i] = FIRST_MTP_ODDS;
    qw_drafter_restart(&d);
    return d;
}

void qw_drafter_restart(qw_drafter *d) {
    memcpy(d->lookup_odds, FIRST_LOOKUP_ODDS, sizeof d->lookup_odds);
    d->match = (qw_match){0};
    d->step_seconds = 0;
}

static size_t class_of(size_t match_length) {
    static const size_t LEAST[QW_MATCH_CLASSES] = {2, 3, 4, 5, 7, 10, 16, QW_LONGEST_MATCH};
    size_t at = QW_MATCH_CLASSES - 1;
    while (at > 0 && match_length < LEAST[at]) at--;
    return at;
}

/* Replaces *best where some length of this source's drafts beats *best_gain. */
static void weigh(const qw_drafter *d, qw_draft_source source, size_t most, qw_draft_plan *best,
                  double *best_gain) {
    bool mtp = source == QW_BY_MTP;
    double cost = d->verify_cost + (mtp ? d->mtp_cost : 0);
    double chance = 1;
    double expected = 1;
    for (size_t n = 1; n <= (mtp ? qw_min(most, QW_MAX_MTP_DRAFT) : most); n++) {
        chance *= mtp ? d->mtp_odds[n - 1] : d->lookup_odds[class_of(d->match.length + n - 1)];
        expected += chance;
        double gain = expected / (1 + (double)n * cost);
        if (gain <= *best_gain) continue;
        *best = (qw_draft_plan){source, n};
        *best_gain = gain;
    }
}

qw_draft_plan qw_drafter_plan(qw_drafter *d, const qw_token *tokens, size_t count, size_t most) {
    qw_draft_plan plan = {0};
    if (d->settings.lookup && most > 0) d->match = qw_find_match(tokens, count, d->match);
    size_t fixed = qw_min(d->settings.fixed_tokens, most);
    if (fixed && d->match.length) return (qw_draft_plan){QW_BY_LOOKUP, fixed};
    if (fixed && d->settings.mtp)
        return (qw_draft_plan){QW_BY_MTP, qw_min(fixed, QW_MAX_MTP_DRAFT)};
    if (d->step_seconds == 0 || d->passes_since_step >= STALE_PASSES) return plan;
    double gain = LEAST_GAIN;
    if (d->match.length) weigh(d, QW_BY_LOOKUP, most, &plan, &gain);
    if (d->settings.mtp) weigh(d, QW_BY_MTP, most, &plan, &gain);
    return plan;
}

static void move(double *average, double towards, double rate) {
    *average += rate * (towards - *average);
}

void qw_drafter_note_token(qw_drafter *d, const qw_token *tokens, size_t count) {
    if (d->match.length == 0) return;
    bool right = tokens[d->match.source] == tokens[count - 1];
    move(&d->lookup_odds[class_of(d->match.length)], right, ODDS_RATE);
    d->match = right ? (qw_match){d->match.source + 1, d->match.length + 1} : (qw_match){0};
}

static void note_step(qw_drafter *d, double seconds) {
    /* Other programs only ever make a step slower, so a quicker one counts for more. */
    bool replaces = d->step_seconds == 0 || d->passes_since_step >= STALE_PASSES;
    move(&d->step_seconds, seconds, replaces ? 1 : seconds < d->step_seconds ? 0.5 : COST_RATE);
    d->passes_since_step = 0;
    move(&d->verify_cost, fmin(d->verify_cost, FIRST_COST), COST_FORGETTING);
    move(&d->mtp_cost, fmin(d->mtp_cost, FIRST_COST), COST_FORGETTING);
    for (size_t i = 0; i < QW_MAX_MTP_DRAFT; i++)
        move(&d->mtp_odds[i], fmax(d->mtp_odds[i], FIRST_MTP_ODDS), ODDS_FORGETTING);
}

/* A long draft tells more than a short one. */
static void note_cost(double *cost, double steps, size_t tokens) {
    move(cost, fmax(0, fmin(steps / (double)tokens, 1.5)), fmax(COST_RATE, (double)tokens / 24));
}

void qw_drafter_note_pass(qw_drafter *d, qw_draft_plan plan, size_t accepted, double guess_seconds,
                          double pass_seconds) {
    if (plan.tokens == 0) {
        note_step(d, pass_seconds);
        return;
    }
    d->passes_since_step++;
    if (d->step_seconds == 0) return;
    note_cost(&d->verify_cost, pass_seconds / d->step_seconds - 1, plan.tokens);
    if (plan.source != QW_BY_MTP) return;
    note_cost(&d->mtp_cost, guess_seconds / d->step_seconds, plan.tokens);
    for (size_t i = 0; i < qw_min(accepted + 1, plan.tokens); i++)
        move(&d->mtp_odds[i], i < accepted, ODDS_RATE);
}
