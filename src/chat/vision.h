/* vision.h: decides for each image of a conversation whether the model sees it or gets a note, and
 * supplies the engine with its pixels. Thread-safe.
 *
 * An image is decoded when it first arrives, to learn whether it is whole. That verdict is kept by
 * a hash of its data, in memory and in the store, so that a follow-up only has to hash it. */
#pragma once
#include "engine/engine.h"
#include "formats/tower_files.h"
#include "prompt/conversation.h"

enum {
    QW_MAX_IMAGES = 1024, /* In a request. */
    QW_DEFAULT_IMAGE_TOKENS = 4096,
    QW_LEAST_IMAGE_TOKENS = 64, /* The lowest limit that can be set. */
};

typedef struct qw_vision qw_vision;

/* Takes the files. If they are zeroed, `blindness` says why. Images are scaled down to at most
 * `max_tokens`. */
qw_vision *qw_vision_create(qw_tower_files files, const char *blindness, size_t max_tokens);
void qw_vision_free(qw_vision *vision); /* Accepts NULL. */

/* Why the model cannot see images, or NULL if it can. The text lives as long as `vision`. */
const char *qw_vision_blindness(qw_vision *vision);

/* From now on the model cannot see. Only the first reason is kept. */
void qw_vision_disable(qw_vision *vision, const char *why);

/* Their weights are NULL if there is no tower. */
const qw_tower_files *qw_vision_files(const qw_vision *vision);

typedef struct {
    qw_store *store; /* Or NULL. */
    qw_epoch epoch;
    size_t context; /* Images that are too many tokens for it are not worth decoding. */
} qw_vision_request;

/* Gives each of the conversation's images a grid and an id, or a note. QW_INVALID if there are too
 * many, or if one in the newest user message cannot be read. */
QW_MUST_USE qw_status qw_vision_resolve(qw_vision *vision, qw_conversation *conversation,
                                        qw_vision_request request, qw_error *err);

/* See qw_vision_hooks. */
QW_MUST_USE qw_status qw_vision_load_pixels(qw_vision *vision, const qw_prompt_image *image,
                                            qw_pages *rgb, qw_error *err);

/* Drops what it knows of images if `epoch` is later than its own. */
void qw_vision_advance(qw_vision *vision, qw_epoch epoch);
