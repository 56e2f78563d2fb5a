#include "api/content_encoding.h"

#define ZLIB_CONST
#include <strings.h>
#include <zlib.h>
#include <zstd.h>

enum { BLOCK_BYTES = 64 * 1024, GZIP_WRAPPER = 16 /* Added to zlib's window bits. */ };

static const struct {
    const char *name;
    qw_content_encoding encoding;
} NAMES[] = {{"identity", QW_ENCODING_IDENTITY},
             {"gzip", QW_ENCODING_GZIP},
             {"x-gzip", QW_ENCODING_GZIP},
             {"deflate", QW_ENCODING_DEFLATE},
             {"zstd", QW_ENCODING_ZSTD}};

static bool find_encoding(qw_str name, qw_content_encoding *out) {
    for (size_t i = 0; i < QW_COUNT(NAMES); i++) {
        *out = NAMES[i].encoding;
        if (strlen(NAMES[i].name) == name.size &&
            strncasecmp(NAMES[i].name, name.data, name.size) == 0)
            return true;
    }
    return false;
}

qw_status qw_content_encoding_parse(const char *header, qw_content_encoding *out, qw_error *err) {
    static const char SEPARATORS[] = ", \t";
    *out = QW_ENCODING_IDENTITY;
    for (const char *at = header ? header : ""; *(at += strspn(at, SEPARATORS));) {
        qw_str name = {at, strcspn(at, SEPARATORS)};
        at += name.size;
        qw_content_encoding encoding = QW_ENCODING_IDENTITY;
        bool known = find_encoding(name, &encoding);
        if (known && encoding == QW_ENCODING_IDENTITY) continue;
        if (!known || *out != QW_ENCODING_IDENTITY)
            return QW_FAIL(err, QW_UNSUPPORTED,
                           "the Content-Encoding '%.40s' is not supported; send the body "
                           "uncompressed, or with one of " QW_ACCEPTED_ENCODINGS,
                           header);
        *out = encoding;
    }
    return QW_OK;
}

typedef struct {
    qw_str input;
    qw_buf decoded;
    size_t max_bytes;
    qw_reservation *reservation;
} decoder;

static qw_status append(decoder *d, qw_str block, qw_error *err) {
    size_t size = d->decoded.size + block.size;
    if (size > d->max_bytes)
        return QW_FAIL(err, QW_OVERFLOW,
                       "the body is larger than the limit of %zu MiB once it is decompressed",
                       d->max_bytes / QW_MIB);
    /* zstd's window can hold a second copy of the output. */
    QW_TRY(qw_reservation_resize(d->reservation, d->input.size + 2 * size, err));
    qw_buf_append(&d->decoded, block);
    return QW_OK;
}

/* HTTP's "deflate" means the zlib format, but some clients send the bare stream. */
static int window_bits(qw_content_encoding encoding, qw_str input) {
    if (encoding == QW_ENCODING_GZIP) return MAX_WBITS + GZIP_WRAPPER;
    const uint8_t *bytes = (const uint8_t *)input.data;
    bool has_header =
        input.size >= 2 && (bytes[0] & 0x0f) == Z_DEFLATED && (bytes[0] * 256 + bytes[1]) % 31 == 0;
    return has_header ? MAX_WBITS : -MAX_WBITS;
}

static qw_status decode_zlib(decoder *d, qw_content_encoding encoding, qw_error *err) {
    z_stream stream = {.next_in = (const Bytef *)d->input.data, .avail_in = (uInt)d->input.size};
    if (inflateInit2(&stream, window_bits(encoding, d->input)) != Z_OK)
        return QW_FAIL(err, QW_NO_MEMORY, "no memory to decompress the body");
    char block[BLOCK_BYTES];
    qw_status st = QW_OK;
    int result = Z_OK;
    while (st == QW_OK && result == Z_OK) {
        stream.next_out = (Bytef *)block;
        stream.avail_out = sizeof block;
        result = inflate(&stream, Z_NO_FLUSH);
        st = append(d, (qw_str){block, sizeof block - stream.avail_out}, err);
        /* A gzip file may be several files, one after another. */
        if (result == Z_STREAM_END && stream.avail_in > 0) result = inflateReset(&stream);
    }
    if (st == QW_OK && result != Z_STREAM_END)
        st = QW_FAIL(err, QW_INVALID, "the body is not valid %s data: %s",
                     encoding == QW_ENCODING_GZIP ? "gzip" : "deflate",
                     stream.msg ? stream.msg : "it is cut short");
    inflateEnd(&stream);
    return st;
}

static qw_status decode_zstd(decoder *d, qw_error *err) {
    ZSTD_DCtx *context = ZSTD_createDCtx();
    if (!context) return QW_FAIL(err, QW_NO_MEMORY, "no memory to decompress the body");
    ZSTD_inBuffer input = {d->input.data, d->input.size, 0};
    char block[BLOCK_BYTES];
    qw_status st = QW_OK;
    for (bool done = false; st == QW_OK && !done;) {
        ZSTD_outBuffer output = {block, sizeof block, 0};
        size_t result = ZSTD_decompressStream(context, &output, &input); /* 0 at a frame's end. */
        bool needs_input = input.pos == input.size && output.pos < output.size;
        done = result == 0 && input.pos == input.size;
        if (ZSTD_isError(result) || (needs_input && !done))
            st = QW_FAIL(err, QW_INVALID, "the body is not valid zstd data: %s",
                         ZSTD_isError(result) ? ZSTD_getErrorName(result) : "it is cut short");
        else
            st = append(d, (qw_str){block, output.pos}, err);
    }
    ZSTD_freeDCtx(context);
    return st;
}

qw_status qw_content_decode(qw_content_encoding encoding, qw_buf *body, size_t max_bytes,
                            qw_reservation *reservation, qw_error *err) {
    if (encoding == QW_ENCODING_IDENTITY) return QW_OK;
    decoder d = {.input = qw_buf_str(body), .max_bytes = max_bytes, .reservation = reservation};
    qw_status st =
        encoding == QW_ENCODING_ZSTD ? decode_zstd(&d, err) : decode_zlib(&d, encoding, err);
    qw_buf_free(body);
    *body = d.decoded;
    return st == QW_OK ? qw_reservation_resize(reservation, body->size, err) : st;
}
