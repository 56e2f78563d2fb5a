/* image_cache.h: what is remembered of images: a verdict on each, and the pixels of the few that
 * were just decoded, until the engine takes them. Nothing from an earlier epoch than the cache's is
 * kept. Thread-safe. */
#pragma once
#include "image/image.h"
#include "store/store.h"

typedef struct {
    qw_extent size;    /* Upright. */
    char problem[200]; /* Why it cannot be read, or empty. */
} qw_image_verdict;

typedef struct qw_image_cache qw_image_cache;

qw_image_cache *qw_image_cache_create(void);
void qw_image_cache_free(qw_image_cache *cache);

/* Empties the cache if `epoch` is later than its own. */
void qw_image_cache_advance(qw_image_cache *cache, qw_epoch epoch);

/* Verdicts are also records of the store, which may be NULL. `content` hashes the image's data. */
void qw_image_cache_put_verdict(qw_image_cache *cache, qw_store *store, qw_epoch epoch,
                                qw_digest content, const qw_image_verdict *verdict);
QW_MUST_USE bool qw_image_cache_get_verdict(qw_image_cache *cache, qw_store *store, qw_epoch epoch,
                                            qw_digest content, qw_image_verdict *out);

/* Returns whether this is the first call for the image, as far as it remembers. */
bool qw_image_cache_note_warning(qw_image_cache *cache, qw_digest content);

/* The first takes the pixels, and the second hands them over. */
void qw_image_cache_put_pixels(qw_image_cache *cache, qw_epoch epoch, qw_digest id, qw_pages rgb);
QW_MUST_USE bool qw_image_cache_take_pixels(qw_image_cache *cache, qw_digest id, qw_pages *rgb);
