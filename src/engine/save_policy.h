/* save_policy.h: where a sequence takes snapshots, and which of them become checkpoints.
 *
 * A checkpoint is written once per interval, at the marks that other conversations can share, and
 * when a sequence is retired. Those at human messages and of an idle sequence are optional: they
 * are written only while the conversation stays within its limit on wear, and otherwise wait in
 * memory until it is retired. */
#pragma once
#include "engine/sequence.h"

typedef struct {
    qw_store *store; /* NULL: no snapshots at all. */
    qw_save_policy policy;
} qw_save_rules;

/* Their tokens are lengths of the sequence. QW_SAVE_TIP marks where a request with a new human
 * message resumed. */
typedef QW_ARRAY(qw_mark) qw_marks;

/* The deepest snapshot that the store has or is about to get; 0 if there is none. */
size_t qw_saved_tokens(const qw_sequence *s);

/* The first length beyond `after` that may want a snapshot, or SIZE_MAX. */
size_t qw_next_save_point(const qw_save_rules *rules, const qw_sequence *s, const qw_marks *marks,
                          size_t after);

/* A place where the sequence is, or will be during the next `run`. */
typedef struct {
    size_t tokens;
    bool in_reply;
    bool may_queue; /* There is room for one more snapshot that is only kept to be saved. */
} qw_save_place;

/* Takes the snapshot that is due there, if any, and plans its save. Calling it again changes
 * nothing. QW_BUSY if that needs `may_queue`. */
QW_MUST_USE qw_status qw_take_due_snapshot(const qw_save_rules *rules, qw_sequence *s,
                                           const qw_marks *marks, qw_save_place place,
                                           qw_error *err);

typedef struct {
    qw_save_kind tip_kind; /* A parked tip is saved although no prompt may match it. */
    size_t min_gain;
    bool keeps_generated; /* Saves generated rows, however few. */
    bool optional;        /* Does nothing beyond the limit on wear. */
} qw_retirement;

/* Plans to save whatever a later request could resume from. */
QW_MUST_USE qw_status qw_plan_retirement(const qw_save_rules *rules, qw_sequence *s,
                                         qw_retirement how, qw_error *err);

/* Frees every held snapshot but the undo snapshot, after saving those at human messages. Returns
 * whether there were any. */
bool qw_give_up_extra_snapshots(const qw_save_rules *rules, qw_sequence *s);
