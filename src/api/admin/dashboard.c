/* The dashboard's files. They hold no data, so they need no key; the page asks for it. */
#include "api/admin/handlers.h"

/* cmake/embed.cmake makes these from the files in dashboard/. */
extern const qw_str qw_index_html, qw_style_css, qw_main_js, qw_dom_js, qw_server_js,
    qw_overview_js, qw_chart_js, qw_requests_js, qw_controls_js, qw_chat_js, qw_markdown_js;

#define SCRIPT "text/javascript; charset=utf-8"

qw_status qw_route_dashboard(qw_http_call *call, qw_error *err) {
    static const struct {
        const char *name, *type;
        const qw_str *bytes;
    } FILES[] = {
        {"", "text/html; charset=utf-8", &qw_index_html},
        {"style.css", "text/css; charset=utf-8", &qw_style_css},
        {"main.js", SCRIPT, &qw_main_js},
        {"dom.js", SCRIPT, &qw_dom_js},
        {"server.js", SCRIPT, &qw_server_js},
        {"overview.js", SCRIPT, &qw_overview_js},
        {"chart.js", SCRIPT, &qw_chart_js},
        {"requests.js", SCRIPT, &qw_requests_js},
        {"controls.js", SCRIPT, &qw_controls_js},
        {"chat.js", SCRIPT, &qw_chat_js},
        {"markdown.js", SCRIPT, &qw_markdown_js},
    };
    for (size_t i = 0; i < QW_COUNT(FILES); i++) {
        if (!qw_str_is(call->argument, FILES[i].name)) continue;
        call->content_type = FILES[i].type;
        qw_buf_append(&call->out, *FILES[i].bytes);
        return QW_OK;
    }
    return QW_FAIL(err, QW_NOT_FOUND, "the dashboard has no such file");
}
