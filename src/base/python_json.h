/* python_json.h: JSON values spelled as Python spells them, because the templates are Jinja. */
#pragma once
#include "base/json.h"

/* json.dumps(value, ensure_ascii=False) */
void qw_python_dumps(qw_buf *out, const qw_json *value);

/* str(value), for a value that is no string, array or object. */
void qw_python_str(qw_buf *out, const qw_json *value);
