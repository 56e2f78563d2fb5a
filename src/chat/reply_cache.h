/* reply_cache.h: clients do not send back exactly what the model wrote, so replies are recorded in
 * the store and rendered from there when they come back. Thread-safe.
 *
 * Invariant: a record is used only by a request that holds everything the reply was generated from:
 * the same system blocks and tools in any order, the same messages, and the same earlier reasoning.
 * docs/prompts.md has the format. */
#pragma once
#include <pthread.h>

#include "chat/reply_record.h"

typedef struct {
    qw_store *store;
    qw_digest namespace_id;
    pthread_mutex_t lock; /* Held while a list of replies is read, changed and written. */
} qw_reply_cache;

void qw_reply_cache_init(qw_reply_cache *cache, qw_store *store, qw_digest namespace_id);
void qw_reply_cache_destroy(qw_reply_cache *cache);

typedef QW_ARRAY(qw_digest) qw_record_keys;

/* What the next reply will be generated from. */
typedef struct {
    qw_digest messages;  /* The system blocks in any order, then the other messages. */
    qw_digest tools;     /* In any order. */
    qw_digest reasoning; /* Of all assistant messages. */
    qw_digest layout;    /* See qw_preamble_id. */
    size_t first_proven; /* The first message with a call id of ours, or SIZE_MAX. */
} qw_reply_context;

/* Sets `generated` and `reasoning` in the assistant messages that match a record, and puts the
 * preamble in the order that the last of them was generated under. A conversation without tools
 * gets its tools back if it holds an id that was issued to it. The keys of the records of its
 * replies are appended to `found`. */
qw_reply_context qw_reply_cache_restore(qw_reply_cache *cache, qw_conversation *conversation,
                                        qw_record_keys *found);

/* Stores the reply to a conversation that qw_reply_cache_restore returned `context` for. `id` is
 * the reply's. Nothing is written if the store was cleared since `epoch`. Returns the record's key.
 */
qw_digest qw_reply_cache_add(qw_reply_cache *cache, qw_epoch epoch, const qw_reply_context *context,
                             const qw_conversation *conversation, const char *id, qw_json *record);
