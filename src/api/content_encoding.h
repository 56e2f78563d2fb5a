/* content_encoding.h: decompresses request bodies. */
#pragma once
#include "api/request_memory.h"
#include "base/buffer.h"

#define QW_ACCEPTED_ENCODINGS "gzip, deflate, zstd"

typedef enum {
    QW_ENCODING_IDENTITY,
    QW_ENCODING_GZIP,
    QW_ENCODING_DEFLATE,
    QW_ENCODING_ZSTD,
} qw_content_encoding;

/* Reads a Content-Encoding header, which may be NULL. Fails with QW_UNSUPPORTED for an unknown
 * encoding, and for more than one. */
QW_MUST_USE qw_status qw_content_encoding_parse(const char *header, qw_content_encoding *out,
                                                qw_error *err);

/* Replaces `body` with its decoded bytes, and resizes `reservation` (or NULL) as they grow. Fails
 * with QW_OVERFLOW as soon as they exceed `max_bytes`, with QW_BUSY if the reservation cannot grow,
 * and with QW_INVALID for damaged data. */
QW_MUST_USE qw_status qw_content_decode(qw_content_encoding encoding, qw_buf *body,
                                        size_t max_bytes, qw_reservation *reservation,
                                        qw_error *err);
