/* string_formats.h: the values of JSON Schema's `format` that are enforced, as patterns. */
#pragma once
#include "base/buffer.h"

typedef struct {
    const char *name;
    const char *valid;    /* Every text that this matches, within `max_length`, has the format. */
    const char *possible; /* Every text that has the format matches this. */
    uint32_t max_length;  /* 0 for none. */
} qw_string_format;

/* NULL if the format is unknown. */
const qw_string_format *qw_string_format_named(qw_str name);
