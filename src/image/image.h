/* image.h: from an image as a client sends it to the pixels that the vision tower takes. The steps
 * are those of transformers. All calls are thread-safe.
 *
 * QW_INVALID means that the image is at fault, and the message completes "the image ...". */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"
#include "model/tower.h"

#define QW_MAX_IMAGE_PIXELS ((size_t)1 << 26) /* As many as 8,192 by 8,192. */
enum { QW_MAX_SIDE_RATIO = 200 };

/* Appends the bytes of a data URL, or of bare base64. Any other URL is refused. */
QW_MUST_USE qw_status qw_image_from_text(qw_str text, qw_buf *out, qw_error *err);

typedef struct {
    size_t width, height;
} qw_extent;

/* Refuses a size beyond the limits above. */
QW_MUST_USE qw_status qw_image_check_size(qw_extent size, qw_error *err);

/* The size of a PNG, JPEG, WebP or GIF file once it is upright. It checks that size, and
 * decodes nothing. */
QW_MUST_USE qw_status qw_image_measure(qw_str file, qw_extent *out, qw_error *err);

/* Bounds on the area of a resized image. */
typedef struct {
    size_t min_pixels, max_pixels;
} qw_area_limits;

/* The grid nearest to the image's own size that keeps to the limits. */
qw_grid qw_image_fit(qw_extent size, qw_area_limits limits);

/* Decodes the first frame, turns it upright, blends it onto white and stretches it to the grid.
 * *rgb is laid out as in qw_pixels. */
QW_MUST_USE qw_status qw_image_decode(qw_str file, qw_grid grid, qw_pages *rgb, qw_error *err);
