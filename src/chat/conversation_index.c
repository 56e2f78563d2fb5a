#include "chat/conversation_index.h"

#include <stdlib.h>

enum { MAX_CONVERSATIONS = 256 };
#define MAX_BYTES (32 * QW_MIB)

typedef struct {
    uint64_t id;
    qw_epoch epoch;
    bool forgotten; /* It stays in the index, empty, for its requests that still run. */
    qw_cached_conversation cached;
} entry;

struct qw_conversation_index {
    pthread_rwlock_t in_use; /* Shared while a request stores text, and exclusive to forget. */
    pthread_mutex_t lock;    /* For the entries. It is taken second. */
    QW_ARRAY(entry) entries; /* The least recently used first. */
};

qw_conversation_index *qw_conversation_index_create(void) {
    qw_conversation_index *index = qw_alloc(1, sizeof *index);
    pthread_rwlock_init(&index->in_use, NULL);
    pthread_mutex_init(&index->lock, NULL);
    return index;
}

void qw_cached_conversation_free(qw_cached_conversation *conversation) {
    free(conversation->opening.items);
    free(conversation->records.items);
}

void qw_conversation_index_free(qw_conversation_index *index) {
    qw_conversation_index_advance(index, UINT64_MAX);
    free(index->entries.items);
    pthread_mutex_destroy(&index->lock);
    pthread_rwlock_destroy(&index->in_use);
    free(index);
}

static entry take_out(qw_conversation_index *index, entry *e) {
    entry taken = *e;
    const entry *end = index->entries.items + --index->entries.count;
    memmove(e, e + 1, (size_t)(end - e) * sizeof *e);
    return taken;
}

static void drop(qw_conversation_index *index, entry *e) {
    entry dropped = take_out(index, e);
    qw_cached_conversation_free(&dropped.cached);
}

void qw_conversation_index_advance(qw_conversation_index *index, qw_epoch epoch) {
    pthread_mutex_lock(&index->lock);
    for (size_t i = index->entries.count; i > 0; i--)
        if (index->entries.items[i - 1].epoch < epoch) drop(index, &index->entries.items[i - 1]);
    pthread_mutex_unlock(&index->lock);
}

static entry *find_id(qw_conversation_index *index, uint64_t id) {
    for (size_t i = 0; i < index->entries.count; i++)
        if (index->entries.items[i].id == id) return &index->entries.items[i];
    return NULL;
}

static entry *find_opening(qw_conversation_index *index, const qw_token *tokens, size_t count) {
    for (size_t i = 0; i < index->entries.count; i++) {
        entry *e = &index->entries.items[i];
        if (!e->forgotten && e->cached.opening.count == count &&
            memcmp(e->cached.opening.items, tokens, count * sizeof *tokens) == 0)
            return e;
    }
    return NULL;
}

static int by_bytes(const void *a, const void *b) {
    return memcmp(a, b, sizeof(qw_digest));
}

static void add_records(qw_record_keys *keys, const qw_record_keys *more) {
    if (more->count == 0) return;
    QW_APPEND(keys, more->items, more->count);
    qsort(keys->items, keys->count, sizeof *keys->items, by_bytes);
    size_t distinct = 1;
    for (size_t i = 1; i < keys->count; i++)
        if (!qw_digest_equal(keys->items[i], keys->items[distinct - 1]))
            keys->items[distinct++] = keys->items[i];
    keys->count = distinct;
}

/* Keeps the most recently used entries, as far as the limits allow. */
static void evict(qw_conversation_index *index) {
    size_t bytes = 0;
    size_t newer = 0;
    for (size_t i = index->entries.count; i > 0; i--, newer++) {
        entry *e = &index->entries.items[i - 1];
        bytes += e->cached.opening.capacity * sizeof(qw_token) +
                 e->cached.records.capacity * sizeof(qw_digest);
        if (newer >= MAX_CONVERSATIONS || bytes > MAX_BYTES) drop(index, e);
    }
}

static size_t opening_tokens(const qw_conversation *c, const qw_prompt *prompt) {
    for (size_t i = 0; i < prompt->regions.count; i++) {
        const qw_region *region = &prompt->regions.items[i];
        bool is_reply = region->message < c->messages.count
                            ? c->messages.items[region->message].role == QW_ASSISTANT
                            : region->message == QW_REGION_OPENING;
        if (is_reply && region->place.token > 0) return region->place.token;
    }
    return prompt->tokens.count;
}

static entry new_entry(const qw_prompt *prompt, size_t opening) {
    entry e = {.id = qw_entropy() | 1U, .epoch = prompt->epoch};
    qw_tokens_append(&e.cached.opening, prompt->tokens.items, opening);
    for (size_t i = 0; i < prompt->save_points.count; i++)
        if (prompt->save_points.items[i].kind == QW_SAVE_SYSTEM)
            e.cached.system_tokens = prompt->save_points.items[i].place.token;
    return e;
}

uint64_t qw_conversation_index_add(qw_conversation_index *index, const qw_conversation *c,
                                   const qw_prompt *prompt, const qw_record_keys *records) {
    size_t opening = opening_tokens(c, prompt);
    pthread_mutex_lock(&index->lock);
    entry *known = find_opening(index, prompt->tokens.items, opening);
    entry e = known ? take_out(index, known) : new_entry(prompt, opening);
    add_records(&e.cached.records, records);
    QW_PUSH(&index->entries, e);
    evict(index);
    pthread_mutex_unlock(&index->lock);
    return e.id;
}

bool qw_conversation_index_begin_use(qw_conversation_index *index, uint64_t id) {
    pthread_rwlock_rdlock(&index->in_use);
    pthread_mutex_lock(&index->lock);
    const entry *e = find_id(index, id);
    bool forgotten = e && e->forgotten;
    pthread_mutex_unlock(&index->lock);
    if (forgotten) pthread_rwlock_unlock(&index->in_use);
    return !forgotten;
}

void qw_conversation_index_end_use(qw_conversation_index *index, uint64_t id,
                                   const qw_digest *record) {
    pthread_mutex_lock(&index->lock);
    entry *e = find_id(index, id);
    if (e && record) QW_PUSH(&e->cached.records, *record);
    pthread_mutex_unlock(&index->lock);
    pthread_rwlock_unlock(&index->in_use);
}

bool qw_conversation_index_take(qw_conversation_index *index, uint64_t id,
                                qw_cached_conversation *out) {
    pthread_rwlock_wrlock(&index->in_use);
    pthread_mutex_lock(&index->lock);
    entry *e = find_id(index, id);
    bool found = e && !e->forgotten;
    if (found) {
        entry taken = take_out(index, e);
        *out = taken.cached;
        QW_PUSH(&index->entries, (entry){id, taken.epoch, .forgotten = true});
    }
    pthread_mutex_unlock(&index->lock);
    pthread_rwlock_unlock(&index->in_use);
    return found;
}
