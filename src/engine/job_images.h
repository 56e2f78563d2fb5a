/* job_images.h: the images of a job's prompt: where they lie, the rotary positions that follow from
 * that, and their embeddings while the job needs them. Tokens are counted in the job's key.
 *
 * A sequence only matches a prompt with the same images, so positions are never stored. */
#pragma once
#include "engine/engine.h"

/* The tower's output for one image. Only the engine's thread holds and releases it. */
typedef struct {
    qw_digest id;
    qw_epoch epoch;
    size_t tokens, holders;
    qw_pages values; /* [token][hidden] */
} qw_embeddings;

qw_embeddings *qw_embeddings_hold(qw_embeddings *embeddings);
void qw_embeddings_release(qw_embeddings **embeddings); /* Accepts a NULL one, and leaves NULL. */

typedef struct {
    qw_prompt_image about;     /* Its `token` is not valid: the key may be tokenized anew. */
    size_t offset, end_offset; /* In the key's bytes. */
    qw_embeddings *embeddings; /* Or NULL. */
} qw_job_image;

typedef QW_ARRAY(qw_job_image) qw_job_images;

qw_job_images qw_job_images_make(const qw_request *request, const qw_key *key);
void qw_job_images_free(qw_job_images *images);

/* Tokens that are all text, or all of one image. */
typedef struct {
    size_t count; /* SIZE_MAX for the text after the last image. */
    /* The first one's row less its rotary position; in an image, less that of the image's start. */
    size_t lag;
    const qw_job_image *image; /* NULL for text. */
    size_t first;              /* The first one's number in the image. */
} qw_token_run;

/* The longest run that starts at this token. */
qw_token_run qw_run_at(const qw_job_images *images, const qw_key *key, size_t token);

/* The tokens from this one up to the first image without embeddings, or SIZE_MAX. */
size_t qw_embedded_tokens(const qw_job_images *images, const qw_key *key, size_t token);
