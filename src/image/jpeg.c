/* JPEG, through libjpeg-turbo with the settings that Pillow uses. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

#include "image/bitmap.h"

/* Each scan of a progressive file goes over all pixels, and may take only a few bytes. Encoders
 * write about ten. */
enum { MAX_SCANS = 100 };

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf failure;
    qw_error *err;
} decoder;

static void fail(j_common_ptr jpeg, const char *why) {
    decoder *d = (decoder *)jpeg;
    (void)QW_FAIL_DAMAGED(d->err, "JPEG", why);
    longjmp(d->failure, 1);
}

static void on_error(j_common_ptr jpeg) {
    char why[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, why);
    fail(jpeg, why);
}

/* The library goes on with grey where data is missing. Its other warnings are harmless. */
static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0 && jpeg->err->msg_code == JWRN_HIT_MARKER) fail(jpeg, QW_CUT_SHORT);
}

static void on_progress(j_common_ptr jpeg) {
    if (((j_decompress_ptr)jpeg)->input_scan_number > MAX_SCANS)
        fail(jpeg, "it has too many scans");
}

/* Files hold the inks inverted, as Adobe's programs write them. It leaves opaque RGBA. */
static void convert_inks(uint8_t *row, size_t width) {
    for (uint8_t *pixel = row; pixel < row + 4 * width; pixel += 4) {
        for (size_t c = 0; c < 3; c++) pixel[c] = (uint8_t)((pixel[c] * pixel[3] + 127) / 255);
        pixel[3] = 255;
    }
}

static qw_status read_pixels(j_decompress_ptr jpeg, qw_bitmap *out, qw_error *err) {
    bool has_inks = jpeg->out_color_space == JCS_CMYK;
    if (!has_inks) jpeg->out_color_space = JCS_RGB;
    out->channels = has_inks ? 4 : 3;
    QW_TRY(qw_bitmap_allocate(out, err));
    jpeg_start_decompress(jpeg);
    for (size_t y = 0; y < out->size.height; y++) {
        JSAMPROW row = (JSAMPROW)out->pixels.data + y * out->size.width * out->channels;
        jpeg_read_scanlines(jpeg, &row, 1);
        if (has_inks) convert_inks(row, out->size.width);
    }
    return QW_OK;
}

/* The library's own list of markers would take time that grows with the square of their number. */
static unsigned find_orientation(qw_str file) {
    enum { START_OF_SCAN = 0xda, APP1 = JPEG_APP0 + 1 };
    const uint8_t *bytes = (const uint8_t *)file.data;
    for (size_t at = 2, end = 0; at + 4 <= file.size && bytes[at] == 0xff; at = end) {
        bool is_fill = bytes[at + 1] == 0xff;
        end = is_fill ? at + 1 : at + 2 + qw_max(2, (size_t)bytes[at + 2] << 8 | bytes[at + 3]);
        if (bytes[at + 1] == START_OF_SCAN) break;
        if (bytes[at + 1] != APP1) continue;
        qw_str segment = qw_str_slice(file, at + 4, qw_min(end, file.size));
        if (qw_str_starts(segment, "Exif")) return qw_exif_orientation(segment);
    }
    return 0;
}

static qw_status read_file(decoder *d, qw_str file, bool with_pixels, qw_bitmap *out) {
    if (setjmp(d->failure)) return QW_INVALID;
    jpeg_create_decompress(&d->jpeg);
    d->jpeg.progress = &d->progress;
    jpeg_mem_src(&d->jpeg, (const unsigned char *)file.data, file.size);
    jpeg_read_header(&d->jpeg, TRUE);
    out->size = (qw_extent){d->jpeg.image_width, d->jpeg.image_height};
    return with_pixels ? read_pixels(&d->jpeg, out, d->err) : QW_OK;
}

qw_status qw_read_jpeg(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err) {
    decoder d = {.progress = {on_progress}, .err = err};
    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    out->orientation = find_orientation(file);
    qw_status st = read_file(&d, file, with_pixels, out);
    jpeg_destroy_decompress(&d.jpeg);
    return st;
}
