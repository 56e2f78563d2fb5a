/* tower_files.h: finds a model's vision tower: among its safetensors, or in GGUF's mmproj file.
 * Only headers and settings are read until the tower is needed. */
#pragma once
#include "formats/catalog.h"
#include "model/tower.h"

/* The released models' bounds on the area of an image: 64 and 16,384 tokens. */
enum { QW_USUAL_MIN_PIXELS = 65536, QW_USUAL_MAX_PIXELS = 16777216 };

typedef struct {
    qw_tower_weights *weights;
    size_t min_pixels, max_pixels;
    const qw_catalog *catalog; /* The weights' own; NULL for random ones. */
    uint64_t stamp;            /* Of the files' sizes and times. */
} qw_tower_files;

/* `hidden` is the language model's width. QW_NOT_FOUND says why there is no tower. After a failure
 * there is nothing to close. */
QW_MUST_USE qw_status qw_tower_files_open_folder(const char *dir, size_t hidden,
                                                 qw_tower_files *out, qw_error *err);
QW_MUST_USE qw_status qw_tower_files_open_mmproj(const char *path, size_t hidden,
                                                 qw_tower_files *out, qw_error *err);
void qw_tower_files_close(qw_tower_files *files); /* Accepts a zeroed one. */

/* Fails if a file was written to since it was opened. Thread-safe. */
QW_MUST_USE qw_status qw_tower_files_check(const qw_tower_files *files, qw_error *err);

/* A hash of the settings and of every tensor, which it reads. Thread-safe. */
QW_MUST_USE qw_status qw_tower_files_digest(const qw_tower_files *files, qw_digest *out,
                                            qw_error *err);
