#include "image/bitmap.h"

qw_status qw_image_check_size(qw_extent size, qw_error *err) {
    size_t shorter = qw_min(size.width, size.height);
    size_t longer = qw_max(size.width, size.height);
    if (shorter == 0) return QW_FAIL(err, QW_INVALID, "has no pixels");
    if (longer > QW_MAX_IMAGE_PIXELS / shorter)
        return QW_FAIL(err, QW_INVALID, "has %zu by %zu pixels, and the limit is %zu in all",
                       size.width, size.height, QW_MAX_IMAGE_PIXELS);
    if (longer > QW_MAX_SIDE_RATIO * shorter)
        return QW_FAIL(err, QW_INVALID,
                       "has %zu by %zu pixels, and one side may be at most %d times the other",
                       size.width, size.height, QW_MAX_SIDE_RATIO);
    return QW_OK;
}

qw_status qw_bitmap_allocate(qw_bitmap *b, qw_error *err) {
    QW_TRY(qw_image_check_size(b->size, err));
    return qw_pages_alloc(b->size.width * b->size.height * b->channels, &b->pixels, err);
}

/* Dark text on a clear ground would vanish if alpha were dropped. */
void qw_bitmap_blend_onto_white(qw_bitmap *b) {
    if (b->channels == 3) return;
    uint8_t *out = b->pixels.data;
    const uint8_t *end = out + b->size.width * b->size.height * 4;
    for (const uint8_t *in = out; in < end; in += 4, out += 3) {
        uint8_t pixel[4];
        memcpy(pixel, in, sizeof pixel);
        for (size_t c = 0; c < 3 && pixel[3] != 255; c++)
            pixel[c] = (uint8_t)(255 - (pixel[3] * (255U - pixel[c]) + 127) / 255);
        memcpy(out, pixel, 3);
    }
    b->channels = 3;
}

qw_status qw_bitmap_turn_upright(qw_bitmap *b, qw_error *err) {
    unsigned o = b->orientation;
    if (o < 2) return QW_OK;
    bool transposes = o >= 5;
    bool flips_x = o == 2 || o == 3 || o == 7 || o == 8; /* Of the stored pixels. */
    bool flips_y = o == 3 || o == 4 || o == 6 || o == 7;
    qw_extent from = b->size;
    qw_bitmap upright = {transposes ? (qw_extent){from.height, from.width} : from, 3};
    QW_TRY(qw_bitmap_allocate(&upright, err));
    uint8_t *out = upright.pixels.data;
    for (size_t row = 0; row < upright.size.height; row++)
        for (size_t col = 0; col < upright.size.width; col++, out += 3) {
            size_t x = transposes ? row : col;
            size_t y = transposes ? col : row;
            if (flips_x) x = from.width - 1 - x;
            if (flips_y) y = from.height - 1 - y;
            memcpy(out, (const uint8_t *)b->pixels.data + (y * from.width + x) * 3, 3);
        }
    qw_pages_free(&b->pixels);
    *b = upright;
    return QW_OK;
}
