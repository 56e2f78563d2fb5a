#include <math.h>

#include "image/bitmap.h"

static bool has_at(qw_str file, size_t offset, const char *signature) {
    return file.size >= offset && qw_str_starts(qw_str_from(file, offset), signature);
}

/* By the file's first bytes: clients often label an image wrongly. */
static qw_status read_any(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err) {
    qw_decoder *decoder = has_at(file, 0, "\x89PNG")                           ? qw_read_png
                          : has_at(file, 0, "\xff\xd8\xff")                    ? qw_read_jpeg
                          : has_at(file, 0, "RIFF") && has_at(file, 8, "WEBP") ? qw_read_webp
                          : has_at(file, 0, "GIF8")                            ? qw_read_gif
                                                                               : NULL;
    *out = (qw_bitmap){0};
    if (!decoder) return QW_FAIL(err, QW_INVALID, "is not a PNG, JPEG, WebP or GIF file");
    return decoder(file, with_pixels, out, err);
}

qw_status qw_image_measure(qw_str file, qw_extent *out, qw_error *err) {
    qw_bitmap b;
    QW_TRY(read_any(file, false, &b, err));
    *out = b.orientation >= 5 ? (qw_extent){b.size.height, b.size.width} : b.size;
    return qw_image_check_size(*out, err);
}

qw_grid qw_image_fit(qw_extent size, qw_area_limits limits) {
    const double side = QW_TOKEN_PIXELS;
    double height = (double)size.height;
    double width = (double)size.width;
    double rows = nearbyint(height / side); /* Halves go to even, as in Python. */
    double cols = nearbyint(width / side);
    if (rows * cols * side * side > (double)limits.max_pixels) {
        double shrink = sqrt(height * width / (double)limits.max_pixels);
        rows = fmax(1, floor(height / shrink / side));
        cols = fmax(1, floor(width / shrink / side));
        /* A side that was raised to one token would take the area past the limit. */
        rows = fmin(rows, floor((double)limits.max_pixels / (side * side)));
        cols = fmin(cols, floor((double)limits.max_pixels / (side * side)));
    } else if (rows * cols * side * side < (double)limits.min_pixels) {
        double growth = sqrt((double)limits.min_pixels / (height * width));
        rows = ceil(height * growth / side);
        cols = ceil(width * growth / side);
    }
    return (qw_grid){(size_t)rows, (size_t)cols};
}

qw_status qw_image_decode(qw_str file, qw_grid grid, qw_pages *rgb, qw_error *err) {
    qw_extent size = {grid.cols * QW_TOKEN_PIXELS, grid.rows * QW_TOKEN_PIXELS};
    qw_bitmap b;
    qw_status st = read_any(file, true, &b, err);
    if (st == QW_OK) qw_bitmap_blend_onto_white(&b);
    if (st == QW_OK) st = qw_bitmap_turn_upright(&b, err);
    if (st == QW_OK) st = qw_bitmap_resize(&b, size, err);
    if (st != QW_OK) qw_pages_free(&b.pixels);
    *rgb = b.pixels;
    return st;
}
