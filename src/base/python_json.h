/* python_json.h: prints JSON values as Python does, which is how the Jinja chat templates show
 * them. */
#pragma once
#include "base/json.h"

/* json.dumps(value, ensure_ascii=False) */
void qw_python_dumps(qw_buf *out, const qw_json *value);

/* str(value), for a value that is not a string, an array or an object. */
void qw_python_str(qw_buf *out, const qw_json *value);
