#include "engine/job_images.h"

#include <stdlib.h>

#include "engine/goal.h"

qw_embeddings *qw_embeddings_hold(qw_embeddings *embeddings) {
    embeddings->holders++;
    return embeddings;
}

void qw_embeddings_release(qw_embeddings **embeddings) {
    if (*embeddings && --(*embeddings)->holders == 0) {
        qw_pages_free(&(*embeddings)->values);
        free(*embeddings);
    }
    *embeddings = NULL;
}

qw_job_images qw_job_images_make(const qw_request *request, const qw_key *key) {
    qw_job_images images = {0};
    for (size_t i = 0; i < request->image_count; i++) {
        qw_prompt_image about = request->images[i];
        QW_PUSH(&images,
                (qw_job_image){about, qw_offset_of(key, about.token),
                               qw_offset_of(key, about.token + qw_grid_tokens(about.grid))});
    }
    return images;
}

void qw_job_images_free(qw_job_images *images) {
    for (size_t i = 0; i < images->count; i++) qw_embeddings_release(&images->items[i].embeddings);
    free(images->items);
}

/* An image moves the position on by its longer side, and not by its number of tokens. */
qw_token_run qw_run_at(const qw_job_images *images, const qw_key *key, size_t token) {
    size_t offset = qw_offset_of(key, token);
    size_t lag = 0;
    for (size_t i = 0; i < images->count; i++) {
        const qw_job_image *image = &images->items[i];
        qw_grid grid = image->about.grid;
        if (image->end_offset <= offset) {
            lag += qw_grid_tokens(grid) - qw_max(grid.rows, grid.cols);
            continue;
        }
        size_t start = qw_key_tokens_within(key, image->offset);
        if (token < start) return (qw_token_run){start - token, lag};
        size_t first = token - start;
        return (qw_token_run){qw_grid_tokens(grid) - first, lag + first, image, first};
    }
    return (qw_token_run){SIZE_MAX, lag};
}

size_t qw_embedded_tokens(const qw_job_images *images, const qw_key *key, size_t token) {
    for (size_t i = 0; i < images->count; i++) {
        const qw_job_image *image = &images->items[i];
        if (image->end_offset > qw_offset_of(key, token) && !image->embeddings)
            return qw_max(qw_key_tokens_within(key, image->offset), token) - token;
    }
    return SIZE_MAX;
}
