#include "api/protocols/sse.h"

#include "base/json.h"

static void begin_data(qw_buf *out, const char *name) {
    if (name) qw_buf_printf(out, "event: %s\n", name);
    qw_buf_puts(out, "data: ");
}

void qw_sse_begin(qw_buf *out, const char *type) {
    begin_data(out, type);
    qw_json_begin_object(out, NULL);
    if (type) qw_json_put_string(out, "type", type);
}

void qw_sse_end(qw_buf *out) {
    qw_json_end_object(out);
    qw_buf_puts(out, "\n\n");
}

void qw_sse_put_failure(qw_buf *out, qw_dialect dialect, qw_failure failure) {
    begin_data(out, dialect == QW_ANTHROPIC ? "error" : NULL);
    qw_failure_write(out, dialect, failure);
    qw_buf_puts(out, "\n\n");
}
