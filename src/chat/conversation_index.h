/* conversation_index.h: the conversations of recent requests, with what it takes to remove one from
 * the cache. A conversation is all requests with the same opening: the prompt up to the first
 * reply. Thread-safe. */
#pragma once
#include "chat/reply_cache.h"
#include "prompt/prompt.h"

typedef struct qw_conversation_index qw_conversation_index;

qw_conversation_index *qw_conversation_index_create(void);
void qw_conversation_index_free(qw_conversation_index *index);

/* Drops the conversations from before this epoch. */
void qw_conversation_index_advance(qw_conversation_index *index, qw_epoch epoch);

/* Adds the conversation of a tokenized prompt if it is new, and returns its id, which is random and
 * never 0. The least recently used ones make room. */
uint64_t qw_conversation_index_add(qw_conversation_index *index,
                                   const qw_conversation *conversation, const qw_prompt *prompt,
                                   const qw_record_keys *records);

/* Whatever stores a conversation's text goes between these two, and adds the key of the record that
 * it wrote, or NULL. The first returns false, and needs no second, if the conversation has been
 * forgotten. */
bool qw_conversation_index_begin_use(qw_conversation_index *index, uint64_t id);
void qw_conversation_index_end_use(qw_conversation_index *index, uint64_t id,
                                   const qw_digest *record);

typedef struct {
    qw_tokens opening;
    size_t system_tokens; /* Its start, which other conversations are likely to share. */
    qw_record_keys records;
} qw_cached_conversation;

/* Marks the conversation as forgotten, once no use is under way, and moves what is known of it
 * to `out`. A later request with its opening gets a new id. Returns false for an unknown id. */
QW_MUST_USE bool qw_conversation_index_take(qw_conversation_index *index, uint64_t id,
                                            qw_cached_conversation *out);
void qw_cached_conversation_free(qw_cached_conversation *conversation);
