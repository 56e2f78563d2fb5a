/* WebP, through libwebp. A still image is an animation of one frame. */
#include <webp/demux.h>

#include "image/bitmap.h"

/* The frame may cover only a part of the canvas, whose rest stays clear. */
static qw_status read_pixels(const WebPDemuxer *demuxer, qw_bitmap *out, qw_error *err) {
    out->channels = 4;
    QW_TRY(qw_bitmap_allocate(out, err));
    WebPIterator frame;
    if (!WebPDemuxGetFrame(demuxer, 1, &frame))
        return QW_FAIL_DAMAGED(err, "WebP", "it has no frame");
    size_t stride = out->size.width * 4;
    size_t corner = (size_t)frame.y_offset * stride + (size_t)frame.x_offset * 4;
    bool decoded = WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size,
                                      (uint8_t *)out->pixels.data + corner,
                                      out->size.height * stride - corner, (int)stride);
    WebPDemuxReleaseIterator(&frame);
    return decoded ? QW_OK : QW_FAIL_DAMAGED(err, "WebP", "its pixels cannot be decoded");
}

qw_status qw_read_webp(qw_str file, bool with_pixels, qw_bitmap *out, qw_error *err) {
    WebPDemuxer *demuxer = WebPDemux(&(WebPData){(const uint8_t *)file.data, file.size});
    if (!demuxer) return QW_FAIL_DAMAGED(err, "WebP", QW_CUT_SHORT ", or its chunks are invalid");
    out->size = (qw_extent){WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_WIDTH),
                            WebPDemuxGetI(demuxer, WEBP_FF_CANVAS_HEIGHT)};
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(demuxer, "EXIF", 1, &exif)) {
        out->orientation =
            qw_exif_orientation((qw_str){(const char *)exif.chunk.bytes, exif.chunk.size});
        WebPDemuxReleaseChunkIterator(&exif);
    }
    qw_status st = with_pixels ? read_pixels(demuxer, out, err) : QW_OK;
    WebPDemuxDelete(demuxer);
    return st;
}
