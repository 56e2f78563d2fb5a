#include "chat/vision.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/utf8.h"
#include "chat/digests.h"
#include "chat/image_cache.h"

#define BLIND_NOTE                                                                                 \
    "[An image was attached here, but you cannot see images. Say that you cannot see it, and do "  \
    "not guess what it shows.]"
#define UNREAD_NOTE                                                                                \
    "[An image was attached here, but it %s. Say that you cannot see it, and do not guess what "   \
    "it shows.]"

enum { TOKEN_AREA = QW_TOKEN_PIXELS * QW_TOKEN_PIXELS };

struct qw_vision {
    qw_tower_files files;
    qw_area_limits limits;
    _Atomic(char *) blindness;
    qw_image_cache *cache;
    /* Requests decode one image at a time, since one can take hundreds of megabytes. */
    pthread_mutex_t decoding_lock;

    pthread_mutex_t digest_lock; /* Guards the next two. */
    bool has_digest;
    qw_digest tower_digest;
};

qw_vision *qw_vision_create(qw_tower_files files, const char *blindness, size_t max_tokens) {
    qw_vision *v = qw_alloc(1, sizeof *v);
    v->files = files;
    size_t most = qw_min(files.max_pixels, max_tokens * TOKEN_AREA);
    v->limits.max_pixels = qw_max(most, (size_t)QW_LEAST_IMAGE_TOKENS * TOKEN_AREA);
    v->limits.min_pixels = qw_min(qw_max(files.min_pixels, (size_t)QW_IMAGE_ID_TOKENS * TOKEN_AREA),
                                  v->limits.max_pixels);
    v->blindness = files.weights ? NULL : qw_strdup(blindness);
    v->cache = qw_image_cache_create();
    pthread_mutex_init(&v->decoding_lock, NULL);
    pthread_mutex_init(&v->digest_lock, NULL);
    return v;
}

void qw_vision_free(qw_vision *v) {
    if (!v) return;
    pthread_mutex_destroy(&v->digest_lock);
    pthread_mutex_destroy(&v->decoding_lock);
    qw_image_cache_free(v->cache);
    free(v->blindness);
    qw_tower_files_close(&v->files);
    free(v);
}

const char *qw_vision_blindness(qw_vision *v) {
    return v->blindness;
}

void qw_vision_disable(qw_vision *v, const char *why) {
    char *none = NULL;
    char *copy = qw_strdup(why);
    if (!atomic_compare_exchange_strong(&v->blindness, &none, copy)) free(copy);
}

const qw_tower_files *qw_vision_files(const qw_vision *v) {
    return &v->files;
}

void qw_vision_advance(qw_vision *v, qw_epoch epoch) {
    qw_image_cache_advance(v->cache, epoch);
}

/* The store's namespace leaves the tower out, so that text is not affected by it. Each image's id
 * covers the tower instead. Returns false if the model cannot see. */
static bool identify_tower(qw_vision *v) {
    pthread_mutex_lock(&v->digest_lock);
    if (!v->has_digest && !v->blindness) {
        qw_error err;
        v->has_digest = qw_tower_files_digest(&v->files, &v->tower_digest, &err) == QW_OK;
        if (!v->has_digest) qw_vision_disable(v, err.message);
    }
    pthread_mutex_unlock(&v->digest_lock);
    return !v->blindness;
}

/* --- Resolving --- */

typedef struct {
    qw_vision *vision;
    qw_conversation *conversation;
    qw_vision_request request;
    size_t newest_turn; /* The first message after the last one of the assistant. */
} resolver;

typedef struct {
    qw_image_part *part;
    size_t message, number; /* The latter counts the message's images from 1. */
    bool is_verified;
    qw_extent size;
} placed_image;

/* Chat Completions has no images in tool results, so agents send them in a user message after. */
static bool carries_tool_result(const qw_conversation *c, size_t message) {
    if (message == 0 || c->messages.items[message - 1].role != QW_TOOL) return false;
    qw_str text = qw_utf8_trim(c->messages.items[message].text);
    return qw_str_starts(text, "Attached ") && qw_str_has(text, "from tool result");
}

/* Whether a person has just sent it, and so can do something about a refusal. */
static bool is_in_newest_user_message(const resolver *r, const placed_image *image) {
    return image->message >= r->newest_turn &&
           r->conversation->messages.items[image->message].role == QW_USER &&
           !carries_tool_result(r->conversation, image->message);
}

/* Every request sends its images again, so a warning is only repeated for those that are new. */
static bool deserves_warning(const resolver *r, const placed_image *image) {
    return qw_image_cache_note_warning(r->vision->cache, image->part->content) ||
           image->message >= r->newest_turn;
}

static qw_status reject(const resolver *r, const placed_image *image, const char *problem,
                        qw_error *err) {
    const qw_message *m = &r->conversation->messages.items[image->message];
    qw_error_set(err, "image %zu of message %zu (%s) %s", image->number, m->index,
                 qw_role_name(m->role), problem);
    if (is_in_newest_user_message(r, image)) return QW_INVALID;
    if (deserves_warning(r, image)) qw_warn("%s; the model gets a note instead", err->message);
    qw_buf note = {0};
    qw_buf_printf(&note, UNREAD_NOTE, problem);
    image->part->note = qw_conversation_keep_text(r->conversation, &note);
    return QW_OK;
}

/* Records a failure that is the image's fault. */
static qw_status reject_for_good(const resolver *r, const placed_image *image, qw_error *err) {
    qw_image_verdict verdict = {0};
    snprintf(verdict.problem, sizeof verdict.problem, "%.*s", (int)sizeof verdict.problem - 1,
             err->message);
    qw_image_cache_put_verdict(r->vision->cache, r->request.store, r->request.epoch,
                               image->part->content, &verdict);
    return reject(r, image, verdict.problem, err);
}

static qw_status measure(const resolver *r, placed_image *image, qw_error *err) {
    qw_vision *v = r->vision;
    qw_image_part *part = image->part;
    if (r->conversation->messages.items[image->message].role == QW_SYSTEM)
        return reject(r, image, "is in a system message, where the model takes none", err);
    qw_image_verdict verdict = {0};
    image->is_verified = qw_image_cache_get_verdict(v->cache, r->request.store, r->request.epoch,
                                                    part->content, &verdict);
    if (*verdict.problem) return reject(r, image, verdict.problem, err);
    if (!image->is_verified) {
        qw_buf file = {0};
        qw_status st = qw_image_from_text(part->data, &file, err);
        if (st == QW_OK) st = qw_image_measure(qw_buf_str(&file), &verdict.size, err);
        qw_buf_free(&file);
        if (st != QW_OK) return st == QW_INVALID ? reject_for_good(r, image, err) : st;
    }
    image->size = verdict.size;
    part->grid = qw_image_fit(verdict.size, v->limits);
    part->id = qw_digest_pair(qw_digest_pair(v->tower_digest, part->content),
                              (qw_digest){{part->grid.rows, part->grid.cols}});
    return QW_OK;
}

static qw_status decode(qw_str data, qw_grid grid, qw_pages *rgb, qw_error *err) {
    qw_buf file = {0};
    qw_status st = qw_image_from_text(data, &file, err);
    if (st == QW_OK) st = qw_image_decode(qw_buf_str(&file), grid, rgb, err);
    qw_buf_free(&file);
    return st;
}

static qw_status verify(const resolver *r, const placed_image *image, qw_error *err) {
    qw_vision *v = r->vision;
    const qw_image_part *part = image->part;
    qw_pages rgb = {0};
    pthread_mutex_lock(&v->decoding_lock);
    qw_status st = decode(part->data, part->grid, &rgb, err);
    pthread_mutex_unlock(&v->decoding_lock);
    if (st != QW_OK) return st == QW_INVALID ? reject_for_good(r, image, err) : st;
    qw_image_cache_put_verdict(v->cache, r->request.store, r->request.epoch, part->content,
                               &(qw_image_verdict){image->size});
    qw_image_cache_put_pixels(v->cache, r->request.epoch, part->id, rgb);
    return QW_OK;
}

static qw_status resolve_seen(const resolver *r, placed_image *images, size_t count,
                              qw_error *err) {
    size_t tokens = 0;
    for (size_t i = 0; i < count; i++) {
        QW_TRY(measure(r, &images[i], err));
        tokens += qw_grid_tokens(images[i].part->grid);
    }
    /* The last go first, so that the cache ends up with the pixels that the engine needs first. */
    for (size_t i = count; i-- > 0 && tokens <= r->request.context;)
        if (!images[i].is_verified && !images[i].part->note.data)
            QW_TRY(verify(r, &images[i], err));
    return QW_OK;
}

static void resolve_unseen(const resolver *r, const placed_image *images, size_t count) {
    bool warns = false;
    for (size_t i = 0; i < count; i++) {
        images[i].part->note = QW_STR(BLIND_NOTE);
        warns |= deserves_warning(r, &images[i]);
    }
    if (warns) qw_warn("the model gets a note in place of an image: %s", r->vision->blindness);
}

qw_status qw_vision_resolve(qw_vision *v, qw_conversation *c, qw_vision_request request,
                            qw_error *err) {
    if (c->images.count == 0) return QW_OK;
    if (c->images.count > QW_MAX_IMAGES)
        return QW_FAIL(err, QW_INVALID, "the request has %zu images, and the limit is %d",
                       c->images.count, QW_MAX_IMAGES);
    resolver r = {v, c, request};
    placed_image *images = qw_alloc(c->images.count, sizeof *images);
    size_t count = 0;
    for (size_t i = 0; i < c->messages.count; i++) {
        const qw_message *m = &c->messages.items[i];
        if (m->role == QW_ASSISTANT && i < qw_conversation_history(c)) r.newest_turn = i + 1;
        size_t number = 0;
        for (qw_image_part *part = m->images; part; part = part->next)
            images[count++] = (placed_image){part, i, ++number};
    }
    qw_status st = QW_OK;
    if (identify_tower(v))
        st = resolve_seen(&r, images, count, err);
    else
        resolve_unseen(&r, images, count);
    free(images);
    return st;
}

qw_status qw_vision_load_pixels(qw_vision *v, const qw_prompt_image *image, qw_pages *rgb,
                                qw_error *err) {
    if (qw_image_cache_take_pixels(v->cache, image->id, rgb)) return QW_OK;
    qw_status st = decode(image->source, image->grid, rgb, err);
    if (st == QW_INVALID) qw_error_set(err, "an image that was whole before cannot be decoded");
    return st;
}
