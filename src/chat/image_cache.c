#include "chat/image_cache.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/json.h"
#include "chat/digests.h"

enum { SLOTS = 2048 }; /* An image has one place among them. */
#define MAX_PIXEL_BYTES (64 * QW_MIB)

typedef struct {
    qw_digest content, warned;
    qw_image_verdict verdict;
} slot;

typedef struct {
    qw_digest id;
    qw_pages rgb;
} decoded_image;

struct qw_image_cache {
    pthread_mutex_t lock;
    qw_epoch epoch;
    slot *slots;                     /* NULL until the first image. */
    QW_ARRAY(decoded_image) decoded; /* The oldest first. */
    size_t pixel_bytes;
};

qw_image_cache *qw_image_cache_create(void) {
    qw_image_cache *cache = qw_alloc(1, sizeof *cache);
    pthread_mutex_init(&cache->lock, NULL);
    return cache;
}

static qw_pages remove_decoded(qw_image_cache *cache, size_t index) {
    decoded_image *at = &cache->decoded.items[index];
    qw_pages rgb = at->rgb;
    memmove(at, at + 1, (--cache->decoded.count - index) * sizeof *at);
    cache->pixel_bytes -= rgb.size;
    return rgb;
}

static void trim_decoded(qw_image_cache *cache, size_t max_bytes) {
    while (cache->pixel_bytes > max_bytes) {
        qw_pages rgb = remove_decoded(cache, 0);
        qw_pages_free(&rgb);
    }
}

static void empty(qw_image_cache *cache) {
    trim_decoded(cache, 0);
    free(cache->slots);
    cache->slots = NULL;
}

void qw_image_cache_free(qw_image_cache *cache) {
    empty(cache);
    free(cache->decoded.items);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

void qw_image_cache_advance(qw_image_cache *cache, qw_epoch epoch) {
    pthread_mutex_lock(&cache->lock);
    if (epoch > cache->epoch) {
        cache->epoch = epoch;
        empty(cache);
    }
    pthread_mutex_unlock(&cache->lock);
}

/* --- Verdicts --- */

/* Needs the lock. */
static slot *slot_of(qw_image_cache *cache, qw_digest content) {
    if (!cache->slots) cache->slots = qw_alloc(SLOTS, sizeof *cache->slots);
    return &cache->slots[content.words[0] % SLOTS];
}

static void remember(qw_image_cache *cache, qw_epoch epoch, qw_digest content,
                     const qw_image_verdict *verdict) {
    pthread_mutex_lock(&cache->lock);
    if (epoch >= cache->epoch) {
        slot_of(cache, content)->content = content;
        slot_of(cache, content)->verdict = *verdict;
    }
    pthread_mutex_unlock(&cache->lock);
}

static qw_digest record_key(qw_digest content) {
    return qw_digest_text(content, QW_STR("image"));
}

void qw_image_cache_put_verdict(qw_image_cache *cache, qw_store *store, qw_epoch epoch,
                                qw_digest content, const qw_image_verdict *verdict) {
    remember(cache, epoch, content, verdict);
    /* A problem is not stored: it is found again at little cost, or a later release can read it. */
    if (!store || *verdict->problem) return;
    qw_buf record = {0};
    qw_json_begin_object(&record, NULL);
    qw_json_put_size(&record, "width", verdict->size.width);
    qw_json_put_size(&record, "height", verdict->size.height);
    qw_json_end_object(&record);
    qw_store_put_record(store, epoch, record_key(content), qw_buf_str(&record));
    qw_buf_free(&record);
}

static bool read_record(qw_store *store, qw_digest content, qw_image_verdict *out) {
    qw_buf text = {0};
    qw_json *record = NULL;
    qw_error ignored;
    qw_extent size = {0};
    bool found = qw_store_get_record(store, record_key(content), &text) &&
                 qw_json_parse(qw_buf_str(&text), 8, &record, &ignored) == QW_OK &&
                 qw_json_as_size(qw_json_get(record, "width"), SIZE_MAX, &size.width) &&
                 qw_json_as_size(qw_json_get(record, "height"), SIZE_MAX, &size.height) &&
                 qw_image_check_size(size, &ignored) == QW_OK;
    if (found) *out = (qw_image_verdict){size};
    qw_json_free(record);
    qw_buf_free(&text);
    return found;
}

bool qw_image_cache_get_verdict(qw_image_cache *cache, qw_store *store, qw_epoch epoch,
                                qw_digest content, qw_image_verdict *out) {
    pthread_mutex_lock(&cache->lock);
    const slot *known = slot_of(cache, content);
    bool found = qw_digest_equal(known->content, content);
    if (found) *out = known->verdict;
    pthread_mutex_unlock(&cache->lock);
    if (found || !store || !read_record(store, content, out)) return found;
    remember(cache, epoch, content, out);
    return true;
}

bool qw_image_cache_note_warning(qw_image_cache *cache, qw_digest content) {
    pthread_mutex_lock(&cache->lock);
    slot *known = slot_of(cache, content);
    bool is_first = !qw_digest_equal(known->warned, content);
    known->warned = content;
    pthread_mutex_unlock(&cache->lock);
    return is_first;
}

/* --- Pixels --- */

void qw_image_cache_put_pixels(qw_image_cache *cache, qw_epoch epoch, qw_digest id, qw_pages rgb) {
    pthread_mutex_lock(&cache->lock);
    if (epoch >= cache->epoch) {
        QW_PUSH(&cache->decoded, (decoded_image){id, rgb});
        cache->pixel_bytes += rgb.size;
        trim_decoded(cache, MAX_PIXEL_BYTES);
    } else {
        qw_pages_free(&rgb);
    }
    pthread_mutex_unlock(&cache->lock);
}

bool qw_image_cache_take_pixels(qw_image_cache *cache, qw_digest id, qw_pages *rgb) {
    pthread_mutex_lock(&cache->lock);
    size_t i = 0;
    while (i < cache->decoded.count && !qw_digest_equal(cache->decoded.items[i].id, id)) i++;
    bool found = i < cache->decoded.count;
    if (found) *rgb = remove_decoded(cache, i);
    pthread_mutex_unlock(&cache->lock);
    return found;
}
