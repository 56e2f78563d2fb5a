/* drafter.h: whether to draft, from where and how far. Pure policy over what it is told: how often
 * guesses came true, and what passes of each length cost. */
#pragma once
#include "engine/engine.h"
#include "engine/lookup.h"

enum { QW_MAX_MTP_DRAFT = 6, QW_MATCH_CLASSES = 8 };

typedef struct {
    qw_draft_source source;
    size_t tokens; /* 0 for a plain step. */
} qw_draft_plan;

typedef struct {
    qw_drafting settings;
    qw_match match;
    /* Running averages. The chance that the next guess is right, if those before it were: */
    double lookup_odds[QW_MATCH_CLASSES], mtp_odds[QW_MAX_MTP_DRAFT];
    /* In plain steps, the cost of one more token in a pass, and of one guess by MTP: */
    double verify_cost, mtp_cost;
    double step_seconds;
    size_t passes_since_step;
} qw_drafter;

qw_drafter qw_drafter_make(qw_drafting settings);

/* Call when another text begins. */
void qw_drafter_restart(qw_drafter *drafter);

/* `tokens` is the text so far; the plan has at most `most` tokens. */
qw_draft_plan qw_drafter_plan(qw_drafter *drafter, const qw_token *tokens, size_t count,
                              size_t most);

/* Call with each token that is added to the text, drafted or not. So lookup is judged for free. */
void qw_drafter_note_token(qw_drafter *drafter, const qw_token *tokens, size_t count);

/* Call after each pass, with the seconds for guessing and for the pass itself. */
void qw_drafter_note_pass(qw_drafter *drafter, qw_draft_plan plan, size_t accepted,
                          double guess_seconds, double pass_seconds);
