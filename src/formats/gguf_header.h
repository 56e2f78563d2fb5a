/* gguf_header.h: the header of one GGUF file: its settings, and its list of tensors. */
#pragma once
#include "base/buffer.h"
#include "formats/catalog.h"

typedef struct {
    size_t key_at, key_size; /* Offsets are into the header's bytes. */
    uint32_t type;           /* Of its elements, if it is an array. */
    size_t count, at;
} qw_gguf_value;

typedef struct qw_gguf_header {
    qw_buf bytes;
    QW_ARRAY(qw_gguf_value) values;
} qw_gguf_header;

/* Reads the header of the catalog's last file, and adds its tensors to the catalog. Time and memory
 * are bounded whatever the file claims. Free `out` even after a failure. */
QW_MUST_USE qw_status qw_gguf_header_read(qw_catalog *catalog, qw_gguf_header *out, qw_error *err);
void qw_gguf_header_free(qw_gguf_header *header);

/* The value under a key, or NULL. A single value counts as an array of one. */
const qw_gguf_value *qw_gguf_get(const qw_gguf_header *header, const char *key);

/* An element of any numeric type; NaN if there is none. Accepts NULL. */
double qw_gguf_number(const qw_gguf_header *header, const qw_gguf_value *value, size_t index);

/* Walks the strings under a key; there are none if it is absent or of another type. */
typedef struct {
    const char *next;
    size_t left;
} qw_gguf_strings;
qw_gguf_strings qw_gguf_strings_of(const qw_gguf_header *header, const char *key);
qw_str qw_gguf_next_string(qw_gguf_strings *strings); /* Empty after the last. */

/* The first of them. It need not be UTF-8, and has no NUL after it. */
qw_str qw_gguf_text(const qw_gguf_header *header, const char *key);

/* The arguments of "%.*s" for such a text in a message. */
#define QW_GGUF_QUOTE(text) (int)qw_min((text).size, 64), (text).data

/* An absent key leaves *out alone, and a wrong value is named in the error. */
QW_MUST_USE qw_status qw_gguf_read_size(const qw_gguf_header *header, const char *key, size_t min,
                                        size_t max, size_t *out, qw_error *err);
QW_MUST_USE qw_status qw_gguf_read_float(const qw_gguf_header *header, const char *key, double min,
                                         double max, float *out, qw_error *err);

/* Requires an array of `count` 64-bit integers, which a double would round. */
QW_MUST_USE qw_status qw_gguf_read_words(const qw_gguf_header *header, const char *key,
                                         size_t count, uint64_t *out, qw_error *err);
