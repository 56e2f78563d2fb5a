/* rig.h: an engine and a store over the hash back end and a file system in memory. Every answer
 * that passes through a rig is checked against a cold run of the same token ids, by themselves. */
#pragma once
#include "engine/engine.h"
#include "support/check.h"
#include "support/hash_backend.h"
#include "support/memory_fs.h"

/* A tenth or so of the real ones, so that small tests cross many save points. */
enum { RIG_INTERVAL = 200, RIG_MIN_GAIN = 50, RIG_CONTEXT = 20000, RIG_OPENING = 2 };

typedef struct {
    /* May be changed between rig_make and rig_start. */
    qw_store_config store_config;
    qw_engine_config engine_config;
    hash_options backend_options;
    bool unchecked; /* Answers are not expected to be exact. */

    hash_backend *backend;
    qw_store *store;
    qw_engine *engine;
} rig;

rig rig_make(memory_fs *fs);
void rig_start(rig *r);
void rig_stop(rig *r); /* Cleanly. */
void rig_restart(rig *r);
size_t rig_stored_rows(rig *r); /* Over all checkpoints, queued ones too. */

/* A conversation, in the one-byte tokens that are canonical here. */
typedef struct {
    qw_tokens tokens;
    size_t system_end, human_end;
} dialogue;

void dialogue_add(dialogue *d, size_t count, uint64_t seed);
void dialogue_add_system(dialogue *d, size_t count, uint64_t seed);
void dialogue_add_human(dialogue *d, size_t count, uint64_t seed);
dialogue dialogue_copy(const dialogue *d, size_t count);
void dialogue_free(dialogue *d);

typedef struct {
    /* Set before rig_submit: */
    size_t reply_tokens;
    bool unmatchable, calls_tool, ahead, transient;

    bool ended;
    char id[QW_ID_SIZE];
    pthread_mutex_t lock;
    pthread_cond_t changed;
    qw_tokens prompt, sequence;
    QW_ARRAY(qw_scored) reply;
    qw_outcome outcome;
    size_t end_order; /* Among the asks that share `counter`. */
    atomic_size_t *counter;
} ask;

/* Asks for the dialogue and the opening of a reply. */
qw_status rig_submit(rig *r, const dialogue *d, ask *a);
/* Until the reply has this many tokens, or has ended. */
void ask_await_tokens(ask *a, size_t count);
/* Waits for the end, checks the answer, and frees the ask's arrays. If `d` is given, the reply is
 * added to it as a client would send it back. */
qw_outcome rig_finish(rig *r, ask *a, dialogue *d);

/* Submits, finishes, insists on success, and waits until the engine is idle and has handed its
 * checkpoints to the store. The reply is added to the dialogue. */
qw_outcome rig_ask(rig *r, dialogue *d, size_t reply_tokens);
/* The same, but the dialogue stays as it is. */
qw_outcome rig_probe(rig *r, const dialogue *d);

/* Lets the back end run until it has been fed this many tokens in all, or for good with 0. */
void rig_set_gate(rig *r, size_t tokens);
/* Until the back end stands still there. */
void rig_await_gate(rig *r);
