/* jinja_text.h: reads the fixed text out of a Jinja template without running it. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

/* The pieces that the template can print, in the order of its source: the text between its tags,
 * and the string literals in {{ }} and {% set %}. The caller frees them with qw_strings_free. */
qw_strings qw_jinja_text(qw_str source);
