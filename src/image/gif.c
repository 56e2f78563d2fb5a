/* The first frame of a GIF, through giflib. Later frames are never read. */
#include <gif_lib.h>
#include <stdlib.h>

#include "image/bitmap.h"

static int take_bytes(GifFileType *gif, GifByteType *out, int wanted) {
    qw_str *rest = gif->UserData;
    size_t size = qw_min((size_t)wanted, rest->size);
    memcpy(out, rest->data, size);
    *rest = qw_str_from(*rest, size);
    return (int)size;
}

static qw_status damaged(int code, qw_error *err) {
    const char *why = code == D_GIF_ERR_READ_FAILED ? QW_CUT_SHORT : GifErrorString(code);
    return QW_FAIL_DAMAGED(err, "GIF", why ? why : "it has no frame");
}

/* Reads up to the first frame's pixels. */
static bool find_frame(GifFileType *gif, GraphicsControlBlock *control) {
    GifRecordType type = UNDEFINED_RECORD_TYPE;
    while (DGifGetRecordType(gif, &type) && type == EXTENSION_RECORD_TYPE) {
        int code = 0;
        GifByteType *block = NULL;
        if (!DGifGetExtension(gif, &code, &block)) return false;
        if (block && code == GRAPHICS_EXT_FUNC_CODE)
            DGifExtensionToGCB(block[0], block + 1, control);
        while (block)
            if (!DGifGetExtensionNext(gif, &block)) return false;
    }
    return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif);
}

static bool read_row(GifFileType *gif, int clear_index, GifPixelType *indices, uint8_t *out) {
    const ColorMapObject *map = gif->Image.ColorMap ? gif->Image.ColorMap : gif->SColorMap;
    if (!DGifGetLine(gif, indices, gif->Image.Width)) return false;
    for (int x = 0; x < gif->Image.Width; x++, out += 4) {
        GifPixelType index = indices[x];
        GifColorType colour = map && index < map->ColorCount ? map->Colors[index]
                                                             : (GifColorType){index, index, index};
        memcpy(out,
               (uint8_t[]){colour.Red, colour.Green, colour.Blue, index == clear_index ? 0 : 255},
               4);
    }
    return true;
}

/* The frame may cover only a part of the canvas, whose rest stays clear. */
static qw_status read_pixels(GifFileType *gif, int clear_index, qw_bitmap *out, qw_error *err) {
    static const struct {
        int first, step;
    } PASSES[] = {{0, 8}, {4, 8}, {2, 4}, {1, 2}, {0, 1}}; /* Four if interlaced, or the last. */
    const GifImageDesc *frame = &gif->Image;
    out->channels = 4;
    QW_TRY(qw_bitmap_allocate(out, err));
    GifPixelType *indices = qw_alloc((size_t)frame->Width, 1);
    bool good = true;
    for (size_t pass = frame->Interlace ? 0 : 4; pass < (frame->Interlace ? 4 : 5); pass++)
        for (int y = PASSES[pass].first; y < frame->Height && good; y += PASSES[pass].step) {
            size_t corner = (size_t)(frame->Top + y) * out->size.width + (size_t)frame->Left;
            good = read_row(gif, clear_index, indices, (uint8_t *)out->pixels.data + 4 * corner);
        }
    free(indices);
    return good ? QW_OK : damaged(gif->Error, err);
}

qw_status qw_read_gif(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err) {
    int code = 0;
    GifFileType *gif = DGifOpen(&file, take_bytes, &code);
    if (!gif) return damaged(code, err);
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    const GifImageDesc *frame = &gif->Image;
    bool has_frame = find_frame(gif, &control) && frame->Width > 0 && frame->Height > 0;
    qw_status st = has_frame ? QW_OK : damaged(gif->Error, err);
    out->size =
        (qw_extent){qw_max((size_t)gif->SWidth, (size_t)frame->Left + (size_t)frame->Width),
                    qw_max((size_t)gif->SHeight, (size_t)frame->Top + (size_t)frame->Height)};
    if (st == QW_OK && with_pixels) st = read_pixels(gif, control.TransparentColor, out, err);
    DGifCloseFile(gif, NULL);
    return st;
}
