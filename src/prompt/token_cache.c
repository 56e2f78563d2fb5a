#include "prompt/token_cache.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

enum { BUCKETS = 1 << 15 };

typedef struct entry {
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) by_use;
    uint64_t hash;
    bool verbatim;
    size_t text_size, token_count;
    qw_token tokens[]; /* Followed by the text. */
} entry;

struct qw_token_cache {
    const qw_tokenizer *tokenizer;
    size_t max_bytes;
    uint64_t seed; /* Random, so that no request can aim its texts at one bucket. */

    pthread_mutex_t lock;
    uint64_t epoch;
    qw_token_cache_stats stats;
    TAILQ_HEAD(, entry) by_use; /* Least recently used first. */
    LIST_HEAD(, entry) buckets[BUCKETS];
};

static size_t entry_bytes(size_t text_size, size_t token_count) {
    return sizeof(entry) + token_count * sizeof(qw_token) + text_size;
}

static void evict_down_to(qw_token_cache *cache, size_t bytes) {
    for (entry *e = TAILQ_FIRST(&cache->by_use); e && cache->stats.held_bytes > bytes;) {
        entry *next = TAILQ_NEXT(e, by_use);
        TAILQ_REMOVE(&cache->by_use, e, by_use);
        LIST_REMOVE(e, in_bucket);
        cache->stats.held_bytes -= entry_bytes(e->text_size, e->token_count);
        free(e);
        e = next;
    }
}

qw_token_cache *qw_token_cache_create(const qw_tokenizer *tokenizer, size_t max_bytes) {
    qw_token_cache *cache = qw_alloc(1, sizeof *cache);
    cache->tokenizer = tokenizer;
    cache->max_bytes = max_bytes;
    cache->seed = qw_entropy();
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->by_use);
    return cache;
}

void qw_token_cache_free(qw_token_cache *cache) {
    evict_down_to(cache, 0);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

static entry *find(const qw_token_cache *cache, uint64_t hash, qw_str text, bool verbatim) {
    for (entry *e = LIST_FIRST(&cache->buckets[hash % BUCKETS]); e; e = LIST_NEXT(e, in_bucket))
        if (e->hash == hash && e->verbatim == verbatim &&
            qw_str_equal(text, (qw_str){(const char *)(e->tokens + e->token_count), e->text_size}))
            return e;
    return NULL;
}

static void insert(qw_token_cache *cache, uint64_t hash, qw_str text, bool verbatim,
                   const qw_token *tokens, size_t count) {
    size_t bytes = entry_bytes(text.size, count);
    /* One huge text must not push out every other conversation. */
    if (bytes > cache->max_bytes / 4 || find(cache, hash, text, verbatim)) return;
    evict_down_to(cache, cache->max_bytes - bytes);
    entry *e = qw_alloc(1, bytes);
    *e = (entry){.hash = hash, .verbatim = verbatim, .text_size = text.size, .token_count = count};
    memcpy(e->tokens, tokens, count * sizeof *tokens);
    memcpy(e->tokens + count, text.data, text.size);
    LIST_INSERT_HEAD(&cache->buckets[hash % BUCKETS], e, in_bucket);
    TAILQ_INSERT_TAIL(&cache->by_use, e, by_use);
    cache->stats.held_bytes += bytes;
}

qw_status qw_token_cache_encode(qw_token_cache *cache, uint64_t epoch, qw_str text, qw_encoding how,
                                qw_tokens *out, qw_error *err) {
    uint64_t hash = qw_checksum(text.data, text.size, cache->seed).words[0];
    pthread_mutex_lock(&cache->lock);
    entry *e = find(cache, hash, text, how.verbatim);
    if (e) {
        qw_tokens_append(out, e->tokens, e->token_count);
        TAILQ_REMOVE(&cache->by_use, e, by_use);
        TAILQ_INSERT_TAIL(&cache->by_use, e, by_use);
    } else {
        cache->stats.encoded_bytes += text.size;
    }
    pthread_mutex_unlock(&cache->lock);
    size_t first = out->count;
    if (!e) QW_TRY(qw_tokenizer_encode(cache->tokenizer, text, how, out, err));
    if (out->count > how.max_tokens)
        return QW_FAIL(err, QW_OVERFLOW, "the text has more than %zu tokens", how.max_tokens);
    if (out->count == first) return QW_OK;
    pthread_mutex_lock(&cache->lock);
    if (epoch >= cache->epoch)
        insert(cache, hash, text, how.verbatim, out->items + first, out->count - first);
    pthread_mutex_unlock(&cache->lock);
    return QW_OK;
}

void qw_token_cache_advance(qw_token_cache *cache, uint64_t epoch) {
    pthread_mutex_lock(&cache->lock);
    if (epoch > cache->epoch) {
        cache->epoch = epoch;
        evict_down_to(cache, 0);
    }
    pthread_mutex_unlock(&cache->lock);
}

qw_token_cache_stats qw_token_cache_get_stats(qw_token_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    qw_token_cache_stats stats = cache->stats;
    pthread_mutex_unlock(&cache->lock);
    return stats;
}
