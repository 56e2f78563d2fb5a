/* PNG, through libpng. As in Pillow, no gamma or colour profile is applied. */
#include <png.h>

#include "image/bitmap.h"

enum { SIGNATURE_BYTES = 8, CHUNK_FRAME_BYTES = 12 };

/* libpng would only report a chunk that follows the pixels once it has decoded them. */
static unsigned find_orientation(qw_str file) {
    for (size_t at = SIGNATURE_BYTES, size = 0; at + CHUNK_FRAME_BYTES <= file.size;
         at += CHUNK_FRAME_BYTES + size) {
        size = png_get_uint_32((png_const_bytep)file.data + at);
        if (memcmp(file.data + at + 4, "eXIf", 4) == 0)
            return qw_exif_orientation(
                qw_str_slice(file, at + 8, qw_min(at + 8 + size, file.size)));
    }
    return 0;
}

static void on_error(png_structp png, const char *why) {
    (void)QW_FAIL_DAMAGED(png_get_error_ptr(png), "PNG", why);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *why) {}

static void take_bytes(png_structp png, png_bytep out, size_t size) {
    qw_str *rest = png_get_io_ptr(png);
    if (size > rest->size) png_error(png, QW_CUT_SHORT);
    memcpy(out, rest->data, size);
    *rest = qw_str_from(*rest, size);
}

static qw_status read_pixels(png_structp png, png_infop info, qw_bitmap *out, qw_error *err) {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    out->channels = png_get_channels(png, info);
    QW_TRY(qw_bitmap_allocate(out, err));
    for (int pass = 0; pass < passes; pass++)
        for (size_t y = 0; y < out->size.height; y++)
            png_read_row(png, (png_bytep)out->pixels.data + y * out->size.width * out->channels,
                         NULL);
    return QW_OK;
}

static qw_status read_file(png_structp png, png_infop info, bool with_pixels, qw_bitmap *out,
                           qw_error *err) {
    if (setjmp(png_jmpbuf(png))) return QW_INVALID;
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* Ours have a clearer message. */
    /* Skips all metadata, some of which is compressed and could be huge. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_read_info(png, info);
    out->size = (qw_extent){png_get_image_width(png, info), png_get_image_height(png, info)};
    QW_TRY(qw_image_check_size(out->size, err));
    return with_pixels ? read_pixels(png, info, out, err) : QW_OK;
}

qw_status qw_read_png(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err) {
    out->orientation = find_orientation(file);
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &file, take_bytes);
    qw_status st = info ? read_file(png, info, with_pixels, out, err)
                        : QW_FAIL(err, QW_NO_MEMORY, "libpng cannot start");
    png_destroy_read_struct(&png, &info, NULL);
    return st;
}
