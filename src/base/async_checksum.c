#include "base/async_checksum.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"

struct qw_async_checksum {
    qw_checksummer *sum;
    bool has_thread;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    const char *next, *end; /* What is still to be hashed. */
    bool ending;
};

static void *hash_pieces(void *context) {
    qw_async_checksum *s = context;
    pthread_mutex_lock(&s->lock);
    while (s->next != s->end || !s->ending) {
        const char *from = s->next;
        const char *to = s->end;
        if (from == to) {
            pthread_cond_wait(&s->changed, &s->lock);
            continue;
        }
        pthread_mutex_unlock(&s->lock);
        qw_checksummer_add(s->sum, from, (size_t)(to - from));
        pthread_mutex_lock(&s->lock);
        s->next = to;
        pthread_cond_broadcast(&s->changed);
    }
    pthread_mutex_unlock(&s->lock);
    return NULL;
}

qw_async_checksum *qw_async_checksum_begin(bool threaded) {
    qw_async_checksum *s = qw_alloc(1, sizeof *s);
    s->sum = qw_checksummer_begin();
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->changed, NULL);
    s->has_thread = threaded && pthread_create(&s->thread, NULL, hash_pieces, s) == 0;
    return s;
}

void qw_async_checksum_wait(qw_async_checksum *s) {
    pthread_mutex_lock(&s->lock);
    while (s->next != s->end) pthread_cond_wait(&s->changed, &s->lock);
    pthread_mutex_unlock(&s->lock);
}

void qw_async_checksum_add(qw_async_checksum *s, const void *data, size_t size) {
    if (!s->has_thread) {
        qw_checksummer_add(s->sum, data, size);
        return;
    }
    bool continues = data == s->end; /* Only this thread changes `end`. */
    if (!continues) qw_async_checksum_wait(s);
    pthread_mutex_lock(&s->lock);
    if (!continues) s->next = data;
    s->end = (const char *)data + size;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
}

qw_digest qw_async_checksum_end(qw_async_checksum *s) {
    pthread_mutex_lock(&s->lock);
    s->ending = true;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
    if (s->has_thread) pthread_join(s->thread, NULL);
    qw_digest digest = qw_checksummer_end(s->sum);
    pthread_cond_destroy(&s->changed);
    pthread_mutex_destroy(&s->lock);
    free(s);
    return digest;
}
