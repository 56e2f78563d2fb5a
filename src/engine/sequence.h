/* sequence.h: one conversation in the back end's memory: its tokens, its snapshots, and the
 * checkpoints that hold its rows. Only the engine's thread changes it, through these calls.
 *
 * Invariant: the rows up to the end of `path` are the very rows that the path's checkpoints were
 * written from or read into. */
#pragma once
#include "engine/device.h"

/* Why a snapshot stays in memory. Each of the first three belongs to at most one snapshot of a
 * sequence. */
enum {
    QW_ROLE_UNDO = 1,         /* It ends the last message. */
    QW_ROLE_HUMAN = 2,        /* It ends the newest human message. */
    QW_ROLE_BEFORE_HUMAN = 4, /* The request with that message resumed here. */
    QW_ROLE_MARK = 8,         /* It is at a mark of a transient request. */
    QW_ALL_ROLES = 15,
};

/* The state after `tokens` tokens. It lasts while it has a role or is on its way to the store. */
typedef struct {
    qw_seq *handle;
    size_t tokens;
    unsigned roles;
    bool planned, saving; /* It waits for a save task, or one has it. */
    qw_save_kind kind;    /* Of its checkpoint. */
    bool rows_only;       /* That checkpoint is written without this snapshot. */
} qw_snapshot;

/* What the rows of a sequence are good for. */
typedef struct {
    size_t lossy_end; /* Rows before it came back from 8 or 4 bits, and are never written again. */
    /* The planes that only drafts use are valid from this row on, and their state is valid if the
     * sequence is at least this long. Row 0 never is, and a checkpoint may lack those planes. */
    size_t draft_start;
} qw_row_quality;

/* Rows that were copied from another sequence while it was saving them. The copy takes over those
 * checkpoints when they exist, and holds back its own saves until then, so no row is written
 * twice. */
typedef struct {
    const struct qw_sequence *source; /* NULL if there are none. */
    size_t rows;
    size_t saved_tokens; /* Where the deepest snapshot among them will be. */
} qw_awaited_path;

typedef struct qw_sequence {
    qw_device *device;
    qw_seq *handle;
    qw_key key;
    bool transient; /* It serves only such requests, and is never saved. */
    bool has_state; /* The handle's state is the one after all of `key`. */
    qw_path path;
    qw_awaited_path awaited;
    qw_row_quality quality;
    QW_ARRAY(qw_snapshot) snapshots; /* In the order of their tokens. */
    size_t generated_end;            /* Of the last row that a decode span appended. */
    size_t opening;                  /* See qw_window. 0 until it is known. */
    bool has_save_task;
    size_t failed_save; /* Where the last save was to end, if it failed during this request. */

    bool continued;     /* The conversation goes on from an earlier request. */
    bool tip_may_match; /* A later prompt could contain all of `key`. */
} qw_sequence;

static inline size_t qw_sequence_length(const qw_sequence *s) {
    return s->key.tokens.count;
}

/* An empty sequence, without a state until it is reset, resumed or restored. */
QW_MUST_USE qw_status qw_sequence_open(qw_sequence *s, qw_device *device,
                                       const qw_engine_config *config, bool transient,
                                       qw_error *err);
void qw_sequence_close(qw_sequence *s);         /* It must have no save task. */
size_t qw_sequence_bytes(const qw_sequence *s); /* With the pages that it shares. */
/* Its first rows, in pages that other sequences have too. It cannot be cut below them. */
size_t qw_sequence_shared_rows(const qw_sequence *s);

/* --- Running --- */

void qw_sequence_begin_request(qw_sequence *s, bool continued);
void qw_sequence_set_tip_may_match(qw_sequence *s, bool may_match);
/* Records tokens that the back end has appended. */
void qw_sequence_append(qw_sequence *s, const qw_token *tokens, size_t count, qw_phase phase);
/* The window for `count` more tokens. */
qw_window qw_sequence_window(qw_sequence *s, const qw_window_rule *rule, const qw_token *more,
                             size_t count);

/* --- Resuming. `from` may be `s` itself, which must then allow the cut. Otherwise `s` is empty,
 * and has room for the rows. --- */

/* Whether no save still needs rows from `length` on. */
bool qw_sequence_can_cut(const qw_sequence *s, size_t length);
/* Leaves `s` with the first `length` rows of `from`, and no state unless that length is 0. */
QW_MUST_USE qw_status qw_sequence_take_rows(qw_sequence *s, const qw_sequence *from, size_t length,
                                            qw_error *err);
/* The same with the state, which `from` has at its tip or in a snapshot. */
QW_MUST_USE qw_status qw_sequence_resume(qw_sequence *s, const qw_sequence *from, size_t length,
                                         qw_error *err);

/* What a restore has loaded and verified. */
typedef struct {
    qw_key key;
    qw_path path;
    qw_row_quality quality;
    bool has_state;
} qw_restored;

/* Between these two, another thread loads rows up to `length` and the state. The second takes the
 * key and the path. */
void qw_sequence_begin_restore(qw_sequence *s, size_t length);
void qw_sequence_end_restore(qw_sequence *s, qw_restored *restored);

/* --- Snapshots. A pointer to one is valid until another is added or dropped. --- */

qw_snapshot *qw_sequence_find_snapshot(const qw_sequence *s, size_t tokens);
/* Takes a snapshot at the tip, or makes one for a longer length that the next `run` must fill. Give
 * it a role or plan its save next. */
QW_MUST_USE qw_status qw_sequence_add_snapshot(qw_sequence *s, size_t tokens, bool only_to_save,
                                               qw_error *err);
/* Takes the roles from whichever snapshots have them, and gives them to the one at `tokens`, if
 * there is one. */
void qw_sequence_move_roles(qw_sequence *s, unsigned roles, size_t tokens);
/* Keeps a snapshot with QW_ROLE_MARK at `tokens`, besides the first such one and the latest few. */
QW_MUST_USE qw_status qw_sequence_keep_mark(qw_sequence *s, size_t tokens, qw_error *err);

/* --- Saving --- */

void qw_sequence_plan_save(qw_snapshot *snapshot, qw_save_kind kind, bool rows_only);
void qw_sequence_cancel_planned_saves(qw_sequence *s);
/* Whether a save that ends within the first `length` tokens is planned or running. */
bool qw_sequence_is_saving(const qw_sequence *s, size_t length);
/* Between these two a task writes the planned saves. The second takes the path that it made. */
void qw_sequence_begin_saves(qw_sequence *s);
void qw_sequence_end_saves(qw_sequence *s, qw_path *path, bool failed);

/* Call for every sequence when `source` has ended a save task, or `gave_up` its saves. */
void qw_sequence_follow_source(qw_sequence *s, const qw_sequence *source, bool gave_up);

/* Shortens the path where checkpoints were evicted or could not be written. `check_files` waits for
 * the disk. */
void qw_sequence_update_path(qw_sequence *s, qw_store *store, bool check_files);
