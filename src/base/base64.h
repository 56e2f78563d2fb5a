/* base64.h: decoding of base64. */
#pragma once
#include "base/buffer.h"

/* Appends the bytes. It takes both alphabets, line breaks, and any padding or none. */
QW_MUST_USE bool qw_base64_decode(qw_str text, qw_buf *out);
