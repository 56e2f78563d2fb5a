/* image_encoder.h: runs the vision tower between batches, for the images that jobs are about to
 * read. An image before the point where its job resumed is never encoded. Only the engine's thread
 * uses it. */
#pragma once
#include "engine/job.h"

typedef struct {
    const qw_engine_config *config;
    qw_device *device;
    qw_tower *tower; /* NULL until the first image. */

    /* The image that is being encoded, if any. */
    qw_embeddings *current;
    qw_pages rgb;
    size_t next_stage;
    double resume_at; /* Until then, other jobs have the back end. */

    QW_ARRAY(qw_embeddings *) recent; /* The least recently used first. */
} qw_image_encoder;

/* Works for a while on what these running jobs need, and removes from the list those that have to
 * wait for more or have failed. Returns whether it did any work. */
bool qw_encode_images(qw_image_encoder *encoder, qw_job **jobs, size_t *count);

/* Drops the embeddings that no job holds. */
void qw_image_encoder_forget(qw_image_encoder *encoder);

/* Frees everything, before the back end goes. The encoder can be used again afterwards. */
void qw_image_encoder_unload(qw_image_encoder *encoder);
