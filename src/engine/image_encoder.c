#include "engine/image_encoder.h"

#include <stdlib.h>

#include "base/clock.h"

/* The tower runs this long at a time, or for one stage if that is longer. */
#define SLICE_SECONDS 0.05
/* Other jobs then get this share of the time that it took. */
#define OTHERS_SHARE 0.25

/* Embeddings are kept for prompts that change before their newest images: reasoning is dropped, or
 * a client replaces its older screenshots with text. This holds four of 1920 by 1080 pixels. */
enum { RECENT_TOKENS = 8192 };

/* --- Recent embeddings --- */

static bool serves(const qw_embeddings *embeddings, const qw_job *job, const qw_job_image *image) {
    return embeddings && qw_digest_equal(embeddings->id, image->about.id) &&
           embeddings->epoch == job->request.epoch;
}

/* The caller takes over the list's hold. */
static qw_embeddings *remove_recent(qw_image_encoder *e, size_t index) {
    qw_embeddings *removed = e->recent.items[index];
    e->recent.count--;
    for (size_t i = index; i < e->recent.count; i++) e->recent.items[i] = e->recent.items[i + 1];
    return removed;
}

/* Takes over the caller's hold. */
static void add_recent(qw_image_encoder *e, qw_embeddings *embeddings) {
    QW_PUSH(&e->recent, embeddings);
    qw_store *store = e->config->store;
    size_t tokens = 0;
    for (size_t i = e->recent.count; i-- > 0;) {
        qw_embeddings *kept = e->recent.items[i];
        tokens += kept->tokens;
        if (store && tokens <= RECENT_TOKENS && kept->epoch == qw_store_known_epoch(store))
            continue;
        tokens -= kept->tokens;
        kept = remove_recent(e, i);
        qw_embeddings_release(&kept);
    }
}

static void look_up(qw_image_encoder *e, const qw_job *job, qw_job_image *image) {
    for (size_t i = 0; i < e->recent.count && !image->embeddings; i++) {
        if (!serves(e->recent.items[i], job, image)) continue;
        image->embeddings = qw_embeddings_hold(e->recent.items[i]);
        qw_embeddings *used = remove_recent(e, i);
        QW_PUSH(&e->recent, used);
    }
}

/* Releases the embeddings that the job has passed. Returns the first image that it lacks within
 * reach of its next batch, or NULL. */
static qw_job_image *wanted_image(qw_image_encoder *e, qw_job *job) {
    size_t reach = qw_min(job->fed + e->device->backend->best_prefill, job->key.tokens.count);
    for (size_t i = 0; i < job->images.count; i++) {
        qw_job_image *image = &job->images.items[i];
        if (image->offset >= qw_offset_of(&job->key, reach)) break;
        if (image->end_offset <= qw_offset_of(&job->key, job->fed)) {
            qw_embeddings_release(&image->embeddings);
            continue;
        }
        look_up(e, job, image);
        if (!image->embeddings) return image;
    }
    return NULL;
}

/* --- Encoding --- */

static void drop_current(qw_image_encoder *e) {
    qw_embeddings_release(&e->current);
    qw_pages_free(&e->rgb);
}

static qw_status begin_image(qw_image_encoder *e, const qw_job *job, const qw_prompt_image *image,
                             qw_error *err) {
    const qw_vision_hooks *hooks = &e->config->vision;
    qw_backend *backend = e->device->backend;
    drop_current(e);
    if (!image->source.data) return QW_FAIL(err, QW_CANCELLED, "an image is no longer at hand");
    if (!e->tower) {
        size_t budgeted_bytes = 0;
        QW_TRY(hooks->open_tower(hooks->context, backend, &e->tower, &budgeted_bytes, err));
        qw_device_set_aside(e->device, budgeted_bytes);
    }
    QW_TRY(hooks->load_pixels(hooks->context, image, &e->rgb, err));
    e->current = qw_alloc(1, sizeof *e->current);
    *e->current = (qw_embeddings){image->id, job->request.epoch, qw_grid_tokens(image->grid), 1};
    e->next_stage = 0;
    return qw_pages_alloc(e->current->tokens * backend->shape->hidden * sizeof(float),
                          &e->current->values, err);
}

static qw_status run_stage(qw_image_encoder *e, qw_job *job, qw_job_image *image, qw_error *err) {
    if (!serves(e->current, job, image)) QW_TRY(begin_image(e, job, &image->about, err));
    qw_pixels pixels = {image->about.grid, e->rgb.data};
    double start = qw_now();
    QW_TRY(e->tower->run(e->tower, pixels, e->next_stage++, e->current->values.data, err));
    bool is_done = e->next_stage == e->tower->stages;
    qw_job_note_encoding(job, qw_now() - start, is_done);
    if (!is_done) return QW_OK;
    image->embeddings = qw_embeddings_hold(e->current);
    add_recent(e, qw_embeddings_hold(e->current));
    drop_current(e);
    return QW_OK;
}

/* Runs a stage of the image that was begun, or else of the first that is wanted. Returns false if
 * none is. */
static bool run_next_stage(qw_image_encoder *e, qw_job *const *jobs, size_t count) {
    qw_job *job = NULL;
    qw_job_image *image = NULL;
    for (size_t i = 0; i < count; i++) {
        qw_job_image *wanted = jobs[i]->ended ? NULL : wanted_image(e, jobs[i]);
        if (!wanted || (image && !serves(e->current, jobs[i], wanted))) continue;
        job = jobs[i];
        image = wanted;
    }
    qw_error err;
    qw_status st = image ? run_stage(e, job, image, &err) : QW_OK;
    if (qw_device_check(e->device, st, &err) != QW_OK) qw_job_fail(job, st, err.message);
    if (st != QW_OK || !image) drop_current(e);
    return image && !e->device->is_lost;
}

static bool can_run(qw_image_encoder *e, qw_job *job) {
    return !job->ended && !wanted_image(e, job);
}

bool qw_encode_images(qw_image_encoder *e, qw_job **jobs, size_t *count) {
    size_t others = 0;
    for (size_t i = 0; i < *count; i++) others += can_run(e, jobs[i]);
    if (others == *count) {
        drop_current(e);
        return false;
    }
    double start = qw_now();
    bool works = others == 0 || start >= e->resume_at;
    while (works && run_next_stage(e, jobs, *count) && qw_now() < start + SLICE_SECONDS) continue;
    if (works) e->resume_at = qw_now() + OTHERS_SHARE * (qw_now() - start);
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++)
        if (can_run(e, jobs[i])) jobs[kept++] = jobs[i];
    *count = kept;
    return works;
}

void qw_image_encoder_forget(qw_image_encoder *e) {
    while (e->recent.count > 0) qw_embeddings_release(&e->recent.items[--e->recent.count]);
}

void qw_image_encoder_unload(qw_image_encoder *e) {
    drop_current(e);
    qw_image_encoder_forget(e);
    free((void *)e->recent.items);
    if (e->tower) e->tower->close(e->tower);
    *e = (qw_image_encoder){e->config, e->device};
}
