/* live.h: the sequence that the back end holds, and its ties to the store.
 * Only the engine's thread uses it. live.c keeps it, save.c writes it out, resume.c brings it back.
 *
 * Invariant: the back end's rows are those of `key`, and those up to the end of `path` are the very
 * rows that the path's checkpoints were written from or read into. */
#pragma once
#include "engine/engine.h"

#define QW_TAG_STATE QW_TAG('S', 'T', 'A', 'T')
#define QW_TAG_MTP_ROWS QW_TAG('M', 'T', 'P', 'K')
#define QW_TAG_MTP_OUTPUT QW_TAG('M', 'T', 'P', 'O')

typedef struct {
    qw_backend *backend; /* NULL while the model is unloaded. */
    qw_store *store;     /* NULL if nothing is to be reused. */
    qw_save_policy policy;
    qw_window_rule window;

    qw_key key;
    bool has_state; /* The recurrent state is the one after all of `key`. */
    qw_path path;
    size_t lossy_tokens; /* Rows that came back from 8 or 4 bits, and must not be written again. */
    /* The first of the MTP layer's rows that is valid. Row 0 follows nothing, and a checkpoint may
     * lack the rows. */
    size_t first_mtp_row;

    qw_pages undo_state; /* The recurrent state, and then the MTP layer's. */
    size_t undo_tokens;  /* 0 without an undo snapshot. */

    bool tip_may_match;         /* A later prompt could contain all of `key`. */
    bool continued;             /* The conversation goes on from an earlier request. */
    QW_ARRAY(qw_digest) wanted; /* Checkpoints of waiting requests, to pin beside our own. */
} qw_live;

static inline size_t qw_live_length(const qw_live *live) {
    return live->key.tokens.count;
}

/* --- live.c --- */

void qw_live_free(qw_live *live);

/* Keeps the first `length` rows. The state is stale afterwards. */
void qw_live_cut(qw_live *live, size_t length);
void qw_live_reset(qw_live *live);

/* The back end must have room. A failure leaves the sequence empty. */
QW_MUST_USE qw_status qw_live_feed(qw_live *live, const qw_token *tokens, size_t count,
                                   qw_logits want, float *logits, qw_error *err);
/* Likewise for a generated token, on a back end that has steps. */
QW_MUST_USE qw_status qw_live_step(qw_live *live, qw_token token, qw_topk *out, qw_error *err);
/* And for drafts. Only what is committed becomes part of the sequence. */
QW_MUST_USE qw_status qw_live_verify(qw_live *live, const qw_token *tokens, size_t count,
                                     float *logits, qw_error *err);
QW_MUST_USE qw_status qw_live_commit(qw_live *live, const qw_token *tokens, size_t count,
                                     qw_error *err);
QW_MUST_USE qw_status qw_live_guess(qw_live *live, qw_token token, size_t count, qw_token *out,
                                    qw_error *err);

/* The MTP layer's part of the undo snapshot. */
float *qw_live_undo_output(const qw_live *live);
void qw_live_take_undo(qw_live *live);
void qw_live_undo(qw_live *live);
void qw_live_pin(qw_live *live);

/* --- save.c. Saving never fails; at worst it does nothing. --- */

/* The position of the deepest snapshot on the path, or 0. */
size_t qw_live_saved_tokens(const qw_live *live);

/* Checkpoints the tip, unless that saves fewer than min_gain tokens. Returns whether it did. */
bool qw_live_save(qw_live *live, qw_save_kind kind, size_t min_gain);
void qw_live_save_undo(qw_live *live, size_t min_gain);

/* Saves what a later request could resume from: the undo snapshot, and the tip if it may match. */
void qw_live_retire(qw_live *live, qw_save_kind tip_kind, size_t min_gain);

/* Retires every token, waits for the disk, and gives back the memory that saving takes. */
void qw_live_put_away(qw_live *live);

/* --- resume.c --- */

typedef struct {
    const qw_key *key;
    bool exact;        /* Equal bytes are not enough: the tokens must be these. */
    size_t deepest;    /* Resume after at most this many of its tokens; fewer than all. */
    size_t max_tokens; /* Stored tokens may outnumber the prompt's, but not beyond this. */
} qw_goal;

typedef struct {
    qw_origin origin;
    size_t prompt_tokens; /* Of the goal's, how many are there. */
    size_t read_bytes;
    qw_checkpoint checkpoint; /* For QW_FROM_DISK. */
} qw_resumption;

/* What qw_live_resume would probably do. It reads no file. */
qw_resumption qw_live_estimate(const qw_live *live, qw_goal goal);

/* Brings the sequence to the deepest point that is known of the goal, and first
 * saves what that displaces. It cannot fail: at worst the sequence is empty. */
qw_resumption qw_live_resume(qw_live *live, qw_goal goal);

qw_divergence qw_live_divergence(const qw_live *live, const qw_key *prompt);
