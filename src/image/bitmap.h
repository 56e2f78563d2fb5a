/* bitmap.h: decoded pixels, and what the files of image/ do to them. */
#pragma once
#include "image/image.h"

typedef struct {
    qw_extent size;
    size_t channels;      /* 3 for RGB, or 4 with alpha. */
    unsigned orientation; /* EXIF's, from 1 to 8; or 0. */
    qw_pages pixels;      /* [y][x][channel] */
} qw_bitmap;

/* Checks the size, and allocates zeroed pixels. */
QW_MUST_USE qw_status qw_bitmap_allocate(qw_bitmap *bitmap, qw_error *err);

/* These work in place. The first leaves 3 channels, which the others need. */
void qw_bitmap_blend_onto_white(qw_bitmap *bitmap);
QW_MUST_USE qw_status qw_bitmap_turn_upright(qw_bitmap *bitmap, qw_error *err);

/* --- resize.c --- */

/* Bicubic and widened when it shrinks, with the integer arithmetic of torchvision. */
QW_MUST_USE qw_status qw_bitmap_resize(qw_bitmap *bitmap, qw_extent size, qw_error *err);

/* --- exif.c --- */

/* The orientation in a block of EXIF data, or 0. */
unsigned qw_exif_orientation(qw_str exif);

/* --- A file per format. Each fills in a zeroed bitmap; its pixels only `with_pixels`. The caller
 * frees those, even after a failure. --- */

typedef qw_status qw_decoder(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err);
qw_decoder qw_read_png, qw_read_jpeg, qw_read_webp, qw_read_gif;

#define QW_FAIL_DAMAGED(err, format, why)                                                          \
    QW_FAIL(err, QW_INVALID, "is a damaged " format " file: %s", why)
#define QW_CUT_SHORT "it is cut short"
