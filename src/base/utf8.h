/* utf8.h: what streams and templates need to know about UTF-8. */
#pragma once
#include "base/buffer.h"

#ifdef __APPLE__
#define QW_UTF8_LOCALE "UTF-8"
#else
#define QW_UTF8_LOCALE "C.UTF-8"
#endif

/* The length of the longest valid prefix. */
size_t qw_utf8_valid_prefix(qw_str text);

/* How many code points begin in the text. */
size_t qw_utf8_length(qw_str text);

/* Appends text with each ill-formed run replaced by U+FFFD, as Python's errors="replace" does,
 * and returns the bytes taken. Unless `last`, a character that is cut off at the end is left. */
size_t qw_utf8_append_repaired(qw_buf *out, qw_str text, bool last);

/* Python's str.rstrip and strip. The text must be valid. */
qw_str qw_utf8_trim_end(qw_str text);
qw_str qw_utf8_trim(qw_str text);

/* Without a leading byte order mark. */
qw_str qw_utf8_skip_bom(qw_str text);
