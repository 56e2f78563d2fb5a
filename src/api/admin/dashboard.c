/* The dashboard's files. They hold no data, so they need no key; the page asks for it. */
#include "api/admin/handlers.h"

/* cmake/embed.cmake makes these from the files in dashboard/. */
extern const qw_str qw_index_html, qw_style_css, qw_main_js, qw_view_js, qw_chart_js, qw_chat_js;

qw_status qw_route_dashboard(qw_http_call *call, qw_error *err) {
    static const struct {
        const char *name, *type;
        const qw_str *bytes;
    } FILES[] = {
        {"", "text/html; charset=utf-8", &qw_index_html},
        {"style.css", "text/css; charset=utf-8", &qw_style_css},
        {"main.js", "text/javascript; charset=utf-8", &qw_main_js},
        {"view.js", "text/javascript; charset=utf-8", &qw_view_js},
        {"chart.js", "text/javascript; charset=utf-8", &qw_chart_js},
        {"chat.js", "text/javascript; charset=utf-8", &qw_chat_js},
    };
    for (size_t i = 0; i < QW_COUNT(FILES); i++) {
        if (!qw_str_is(call->argument, FILES[i].name)) continue;
        call->content_type = FILES[i].type;
        qw_buf_append(&call->out, *FILES[i].bytes);
        return QW_OK;
    }
    return QW_FAIL(err, QW_NOT_FOUND, "the dashboard has no such file");
}
