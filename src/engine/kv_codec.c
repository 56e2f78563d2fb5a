#include "engine/kv_codec.h"

/* Channels per pass; any row's width is a multiple of twice this. */
enum { STRIP = 64 };

uint32_t qw_plane_tag(const qw_plane *plane, unsigned bits) {
    const char *tag = plane->tag;
    return bits == 16 ? QW_TAG(tag[0], tag[1], tag[2], tag[3])
                      : QW_TAG(tag[0], tag[1], '0', '0' + bits);
}

unsigned qw_plane_bits(const qw_plane *plane, uint32_t tag) {
    for (unsigned bits = plane->compressible ? 4 : 16; bits <= 16; bits *= 2)
        if (tag == qw_plane_tag(plane, bits)) return bits;
    return 0;
}

static size_t range_bytes(qw_kv_codec codec) {
    return codec.bits == 16 ? 0 : 2 * codec.channels * sizeof(qw_half);
}

static size_t row_bytes(qw_kv_codec codec) {
    return codec.channels * codec.bits / 8;
}

size_t qw_kv_encoded_bytes(qw_kv_codec codec, size_t rows) {
    return qw_div_up(rows, QW_KV_BLOCK_ROWS) * range_bytes(codec) + rows * row_bytes(codec);
}

static void encode_strip(qw_kv_codec codec, const qw_half *rows, size_t count, size_t first,
                         uint8_t *out) {
    float x[QW_KV_BLOCK_ROWS][STRIP];
    float low[STRIP];
    float high[STRIP];
    for (size_t c = 0; c < STRIP; c++) low[c] = high[c] = qw_half_to_float(rows[first + c]);
    for (size_t r = 0; r < count; r++)
        for (size_t c = 0; c < STRIP; c++) {
            x[r][c] = qw_half_to_float(rows[r * codec.channels + first + c]);
            low[c] = x[r][c] < low[c] ? x[r][c] : low[c];
            high[c] = x[r][c] > high[c] ? x[r][c] : high[c];
        }
    float top = (float)((1U << codec.bits) - 1);
    float inverse[STRIP];
    qw_half *ranges = (qw_half *)out;
    for (size_t c = 0; c < STRIP; c++) {
        ranges[first + c] = qw_half_from_float(low[c]);
        qw_half step = ranges[codec.channels + first + c] =
            qw_half_from_float((high[c] - low[c]) / top);
        inverse[c] = step ? 1 / qw_half_to_float(step) : 0;
    }
    int shift = first < row_bytes(codec) ? 0 : 4;
    uint8_t kept = shift ? 15 : 0;
    uint8_t *codes = out + range_bytes(codec) + first % row_bytes(codec);
    for (size_t r = 0; r < count; r++, codes += row_bytes(codec))
        for (size_t c = 0; c < STRIP; c++) {
            float code = qw_round((x[r][c] - low[c]) * inverse[c]);
            codes[c] = (uint8_t)((codes[c] & kept) | (int)(code < top ? code : top) << shift);
        }
}

void qw_kv_encode_block(qw_kv_codec codec, const qw_half *rows, size_t count, uint8_t *out) {
    for (size_t first = 0; first < codec.channels; first += STRIP)
        encode_strip(codec, rows, count, first, out);
}

size_t qw_kv_decode_block(qw_kv_codec codec, const uint8_t *block, size_t size, qw_half *rows) {
    size = qw_min(size, qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS));
    if (size <= range_bytes(codec) || (size - range_bytes(codec)) % row_bytes(codec) != 0) return 0;
    size_t count = (size - range_bytes(codec)) / row_bytes(codec);
    const qw_half *ranges = (const qw_half *)block;
    int mask = (1 << codec.bits) - 1;
    for (size_t first = 0; first < codec.channels; first += STRIP) {
        float low[STRIP];
        float step[STRIP];
        for (size_t c = 0; c < STRIP; c++) {
            low[c] = qw_half_to_float(ranges[first + c]);
            step[c] = qw_half_to_float(ranges[codec.channels + first + c]);
        }
        int shift = first < row_bytes(codec) ? 0 : 4;
        const uint8_t *codes = block + range_bytes(codec) + first % row_bytes(codec);
        for (size_t r = 0; r < count; r++, codes += row_bytes(codec)) {
            qw_half strip[STRIP];
            for (size_t c = 0; c < STRIP; c++)
                strip[c] = qw_half_from_float(low[c] + step[c] * (float)(codes[c] >> shift & mask));
            memcpy(rows + r * codec.channels + first, strip, sizeof strip);
        }
    }
    return count;
}
