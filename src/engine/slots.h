/* slots.h: the sequences in memory. One stays after its request has ended, until its room is
 * wanted; it is then saved and closed. Only the engine's thread uses them. */
#pragma once
#include "engine/save_task.h"

enum {
    QW_TRANSIENT_SLOTS = 2, /* One for a request, and one for the next before that is cancelled. */
    QW_LEAVING_SLOTS = 16,  /* Beyond max_count while they are saved, so that no request waits. */
    QW_MAX_RUNNING = QW_MAX_SEQUENCES + QW_TRANSIENT_SLOTS,
    QW_MAX_SLOTS = QW_MAX_RUNNING + QW_LEAVING_SLOTS,
};

typedef struct {
    qw_sequence sequence;
    qw_epoch epoch;
    bool in_use;    /* A job has it. */
    bool restoring; /* A worker is loading it. */
    bool discarded; /* It is never matched or saved again, and is closed as soon as it is free. */
    bool leaving;   /* It was retired to make room, and is the next to be closed. */
    bool expects_follow_up;
    double used_at;
    double rest_at; /* When it is saved and shrunk, if it stays idle. */
    bool has_rested;
    bool must_retire; /* As below, once there is memory for a snapshot. */
    qw_retirement retirement;
    qw_save_task *save_task;
} qw_seq_slot;

typedef struct {
    const qw_engine_config *config;
    qw_device device;
    qw_save_rules rules;
    qw_inbox *inbox;
    qw_workers *saver;
    qw_seq_slot *items[QW_MAX_SLOTS];
    size_t count;
    size_t max_count; /* Of those that are not transient. */
    qw_path parked;   /* Checkpoints of kind QW_SAVE_PARKED that this process wrote. */
    size_t changes;   /* Counts the events after which a waiting job may be able to start. */
} qw_slots;

/* Of the slots that are transient, or of the others. */
typedef struct {
    size_t count, in_use, limit;
    qw_seq_slot *victim; /* The idle one that is least worth keeping, or NULL. */
} qw_slot_usage;

/* The outcome of an attempt to free memory. */
typedef enum {
    QW_ROOM_MADE,  /* Some was freed, so try again. */
    QW_ROOM_LATER, /* Try again once a worker has ended its task, or a job has ended. */
    QW_ROOM_NONE,
} qw_room_answer;

QW_MUST_USE qw_status qw_slots_init(qw_slots *slots, const qw_engine_config *config,
                                    qw_inbox *inbox, qw_error *err);
void qw_slots_free(qw_slots *slots); /* After qw_slots_detach. */
void qw_slots_attach(qw_slots *slots, qw_backend *backend);
/* Saves and closes every slot, none of which may be in use, and waits for the disk. A few tokens of
 * a prompt that seems to be a one-off are only saved with `saves_all`. */
void qw_slots_detach(qw_slots *slots, bool saves_all);

/* --- Between batches --- */

/* Takes the results of saves, and discards the slots from before a clear. */
void qw_slots_collect(qw_slots *slots);
/* Starts the saves that are due, and closes the slots that are discarded or beyond the limit.
 * Returns when it is next needed. */
double qw_slots_maintain(qw_slots *slots);
void qw_slots_note_change(qw_slots *slots);
void qw_slots_update_paths(qw_slots *slots);
void qw_slots_unpark(qw_slots *slots, size_t index);
bool qw_slots_are_saving(const qw_slots *slots);
/* Whether one more snapshot of this slot may wait in memory for the store's queue. */
bool qw_slots_may_queue(const qw_slots *slots, const qw_seq_slot *slot);
/* Whether a transient request has run lately, so that the next may come at any moment. */
bool qw_slots_expect_transient(const qw_slots *slots);
qw_slot_usage qw_slots_usage(const qw_slots *slots, bool transient);

/* --- One slot --- */

/* An idle slot with an empty sequence. */
QW_MUST_USE qw_status qw_slots_open(qw_slots *slots, bool transient, qw_seq_slot **out,
                                    qw_error *err);
/* It must be idle and settled. */
void qw_slots_close(qw_slots *slots, qw_seq_slot *slot);
/* Whether no save of it is wanted, planned or running. */
bool qw_slot_is_settled(const qw_seq_slot *slot);
/* Whether prompts may be compared with it, and resume from it. */
bool qw_slot_can_match(const qw_seq_slot *slot);

void qw_slots_claim(qw_slots *slots, qw_seq_slot *slot, qw_epoch epoch, bool restoring);
void qw_slots_release(qw_slots *slots, qw_seq_slot *slot, bool expects_follow_up);
void qw_slots_discard(qw_slots *slots, qw_seq_slot *slot);
/* Saves an idle slot, which stays in memory. */
void qw_slots_retire(qw_slots *slots, qw_seq_slot *slot, qw_save_kind tip_kind, size_t min_gain);
/* The same, before it makes way for another. It is safe to close once it is settled. */
void qw_slots_displace(qw_slots *slots, qw_seq_slot *slot, qw_save_kind tip_kind, size_t min_gain);

/* --- Making room --- */

/* Whether this many bytes would be free without the idle slots. */
bool qw_slots_could_fit(const qw_slots *slots, size_t bytes);
/* Frees some memory without stopping a job, and without closing `spared`. */
qw_room_answer qw_slots_free_memory(qw_slots *slots, const qw_seq_slot *spared);
