/* units.h: byte sizes as people write and read them. */
#pragma once
#include "base/common.h"

typedef struct {
    char text[24];
} qw_short_text;

/* "512 B", "19.3 MiB". Use the result within the expression that made it. */
qw_short_text qw_format_bytes(size_t bytes);

/* Reads "4096", "1.5G", "100 GiB" or "8kb". Every suffix is a power of 1,024. */
QW_MUST_USE bool qw_parse_size(const char *text, size_t *out);
