/* drafter.h: picks the source and the length of a draft, from the acceptance rates and from the
 * measured cost of verifying. It calls nothing, and only knows what it is told. */
#pragma once
#include "engine/engine.h"
#include "engine/lookup.h"

enum { QW_MAX_MTP_DRAFT = 6, QW_MATCH_CLASSES = 8, QW_BATCH_CLASSES = 16 };

typedef struct {
    qw_draft_source source;
    size_t tokens; /* 0: no draft. */
} qw_draft_plan;

/* One reply's. */
typedef struct {
    qw_ngram_index index;
    qw_match match;
    /* By the length of the match: how often the guess after it was right. */
    double acceptance[QW_MATCH_CLASSES];
} qw_lookup_state;

/* For batches of one size. Costs are relative to `reply_seconds`. */
typedef struct {
    double reply_seconds; /* A batch without drafts, per reply. 0 until it is measured. */
    double verify_cost;   /* Of one more token in the batch. */
    double mtp_cost;      /* Of one guess by the MTP layer. */
    size_t drafts_since_measured;
} qw_draft_costs;

typedef struct {
    qw_drafting settings;
    double mtp_acceptance[QW_MAX_MTP_DRAFT]; /* Of each guess, if those before it were right. */
    qw_draft_costs costs[QW_BATCH_CLASSES];
} qw_drafter;

qw_lookup_state qw_lookup_state_make(void);
void qw_lookup_state_free(qw_lookup_state *lookup);
/* Call with each token that is added to the text, drafted or not, so that the acceptance rate of
 * lookup is known without trying it. */
void qw_lookup_note_token(qw_lookup_state *lookup, const qw_token *tokens, size_t count);

qw_drafter qw_drafter_make(qw_drafting settings);
/* Call when a reply begins, as the time of a batch depends on the depth of its replies. */
void qw_drafter_forget_times(qw_drafter *drafter);

/* For one of a batch of `replies`, whose text so far is `text`. At most `most` tokens. */
qw_draft_plan qw_drafter_plan(const qw_drafter *drafter, qw_lookup_state *lookup,
                              const qw_tokens *text, size_t replies, size_t most);

void qw_drafter_note_accepted(qw_drafter *drafter, qw_draft_plan plan, size_t accepted);

/* A batch that held nothing but replies. */
typedef struct {
    size_t replies;
    size_t drafted, guessed; /* Tokens from any source, and from the MTP layer. */
    double guess_seconds, run_seconds;
} qw_decode_timing;

void qw_drafter_note_timing(qw_drafter *drafter, qw_decode_timing timing);
