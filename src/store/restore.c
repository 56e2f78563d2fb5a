/* A restore is a pipeline: one thread reads, one checksums, and the caller's takes the slices. */
#include "store/private.h"

enum { RING_SLOTS = 3 };

typedef struct {
    qw_store *store;
    const qw_checkpoint *segments;
    size_t count;
    qw_digest snapshot;

    /* The reader's results; the caller looks at them after joining it. */
    size_t verified;
    qw_status status;
    qw_error *err;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    qw_pages buffers[RING_SLOTS];
    qw_slice slices[RING_SLOTS];
    size_t filled, taken;
    bool ended;
} pipeline;

static void *wait_for_slot(void *context, size_t size) {
    pipeline *p = context;
    pthread_mutex_lock(&p->lock);
    while (p->filled - p->taken == RING_SLOTS) pthread_cond_wait(&p->changed, &p->lock);
    qw_pages *buffer = &p->buffers[p->filled % RING_SLOTS];
    pthread_mutex_unlock(&p->lock);
    if (buffer->size >= size) return buffer->data;
    qw_pages_free(buffer);
    qw_error ignored;
    return qw_pages_alloc(qw_round_up(size, 2 * QW_MIB), buffer, &ignored) == QW_OK ? buffer->data
                                                                                    : NULL;
}

static void publish_slot(void *context, const qw_slice *slice) {
    pipeline *p = context;
    pthread_mutex_lock(&p->lock);
    p->slices[p->filled++ % RING_SLOTS] = *slice;
    pthread_cond_signal(&p->changed);
    pthread_mutex_unlock(&p->lock);
}

static void *read_all(void *context) {
    pipeline *p = context;
    qw_slice_sink sink = {
        .get_buffer = wait_for_slot, .filled = publish_slot, .context = p, .alternates = true};
    while (p->verified < p->count && p->status == QW_OK) {
        p->status = qw_store_stream(p->store, p->segments[p->verified].id, QW_SEGMENT,
                                    QW_FIRST_PAYLOAD, QW_MAX_SECTIONS, &sink, p->err);
        p->verified += p->status == QW_OK;
    }
    if (p->status == QW_OK)
        p->status =
            qw_store_stream(p->store, p->snapshot, QW_SNAPSHOT, 0, QW_MAX_SECTIONS, &sink, p->err);
    pthread_mutex_lock(&p->lock);
    p->ended = true;
    pthread_cond_signal(&p->changed);
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

static void take_all(pipeline *p, qw_slice_fn *take, void *context) {
    pthread_mutex_lock(&p->lock);
    while (p->taken < p->filled || !p->ended) {
        if (p->taken == p->filled) {
            pthread_cond_wait(&p->changed, &p->lock);
            continue;
        }
        qw_slice slice = p->slices[p->taken % RING_SLOTS];
        pthread_mutex_unlock(&p->lock);
        take(context, &slice);
        pthread_mutex_lock(&p->lock);
        p->taken++;
        pthread_cond_signal(&p->changed);
    }
    pthread_mutex_unlock(&p->lock);
}

qw_status qw_store_restore(qw_store *store, const qw_checkpoint *segments, size_t count,
                           qw_digest snapshot, qw_slice_fn *take, void *context, size_t *verified,
                           qw_error *err) {
    pipeline p = {
        .store = store, .segments = segments, .count = count, .snapshot = snapshot, .err = err};
    pthread_mutex_init(&p.lock, NULL);
    pthread_cond_init(&p.changed, NULL);
    pthread_t reader;
    int failure = pthread_create(&reader, NULL, read_all, &p);
    if (failure) {
        qw_store_avoid(store, snapshot);
        p.status = QW_FAIL(err, QW_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
    } else {
        take_all(&p, take, context);
        pthread_join(reader, NULL);
    }
    for (size_t i = 0; i < RING_SLOTS; i++) qw_pages_free(&p.buffers[i]);
    pthread_cond_destroy(&p.changed);
    pthread_mutex_destroy(&p.lock);
    *verified = p.verified;
    return p.status;
}
