/* kv_codec.h: KV rows as a segment holds them: exact, or at 8 or 4 bits.
 *
 * The lossy forms take up to 32 rows at a time and give each channel its own range, because a few
 * key channels are far larger than the rest. A block is binary16 minimum[channel], binary16
 * step[channel], then the codes as [row][channel]; at 4 bits, byte i of a row holds channel i in
 * its low half and channel i + channels / 2 in its high half. */
#pragma once
#include "backend/backend.h"
#include "base/half.h"
#include "store/store.h"

enum { QW_KV_BLOCK_ROWS = 32 };

typedef struct {
    unsigned bits; /* 16, 8 or 4. */
    size_t channels;
} qw_kv_codec;

/* The tag of a plane's section. Rounding replaces its last two characters by the bits. */
uint32_t qw_plane_tag(const qw_plane *plane, unsigned bits);
/* The inverse: 16 for the plane's own layout, and 0 for a section of something else. */
unsigned qw_plane_bits(const qw_plane *plane, uint32_t tag);

size_t qw_kv_encoded_bytes(qw_kv_codec codec, size_t rows);

/* These two are for the lossy forms, and for one block. */
void qw_kv_encode_block(qw_kv_codec codec, const qw_half *rows, size_t count, uint8_t *out);
/* Decodes the block that `size` bytes start with and returns its rows, or 0 if it is malformed. */
size_t qw_kv_decode_block(qw_kv_codec codec, const uint8_t *block, size_t size, qw_half *rows);
