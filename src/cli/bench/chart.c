/* A benchmark's results as SVG. Sizes are on a scale of doublings, and values start at zero. */
#include <math.h>

#include "base/log.h"
#include "base/utf8.h"
#include "cli/bench/results.h"

enum {
    PANEL_WIDTH = 320,
    LEFT = 56,
    RIGHT = 24,
    TOP = 40,
    BOTTOM = 220,
    LEGEND_TOP = 282,
    LEGEND_ROW = 20
};

static const char *const COLOURS[] = {"#d9480f", "#1971c2", "#2f9e44", "#9c36b5", "#868e96"};

typedef struct {
    const qw_results *results;
    size_t measure;
    double least_size, doublings;
    double step; /* Between grid lines. */
    int steps;
} panel;

static double x_of(const panel *p, size_t size) {
    double along = p->doublings > 0 ? log2((double)size / p->least_size) / p->doublings : 0.5;
    return (double)(p->measure * PANEL_WIDTH + LEFT) + along * (PANEL_WIDTH - LEFT - RIGHT);
}

static double y_of(const panel *p, double value) {
    return (double)BOTTOM - value / (p->step * p->steps) * (BOTTOM - TOP);
}

static panel lay_out(const qw_results *results, size_t measure) {
    const qw_result *rows = results->rows.items;
    panel p = {results, measure, (double)rows[0].size};
    p.doublings = log2((double)rows[results->rows.count - 1].size / p.least_size);
    double most = 1e-6;
    for (size_t i = 0; i < results->rows.count; i++)
        if (isfinite(rows[i].reading.values[measure]))
            most = fmax(most, rows[i].reading.values[measure]);
    double decade = pow(10, floor(log10(most / 5)));
    p.step = decade * (most <= 10 * decade ? 2 : most <= 25 * decade ? 5 : 10);
    p.steps = (int)ceil(most / p.step);
    return p;
}

static void put_axes(const panel *p, qw_buf *out) {
    const qw_result *rows = p->results->rows.items;
    double left = (double)(p->measure * PANEL_WIDTH + LEFT);
    double width = PANEL_WIDTH - LEFT - RIGHT;
    qw_buf_printf(out, "<text x=\"%g\" y=\"24\" font-weight=\"bold\">%s</text>\n", left,
                  p->results->measures[p->measure].title);
    for (int i = 0; i <= p->steps; i++) {
        double y = y_of(p, i * p->step);
        qw_buf_printf(out,
                      "<path d=\"M%g %.1fh%g\" stroke=\"#dee2e6\"/>"
                      "<text x=\"%g\" y=\"%.1f\" text-anchor=\"end\">%g</text>\n",
                      left, y, width, left - 8, y + 4, i * p->step);
    }
    double free_from = 0;
    for (size_t i = 0; i < p->results->rows.count; i++) {
        double x = x_of(p, rows[i].size);
        if (x < free_from) continue;
        free_from = x + 30;
        qw_buf_printf(out, "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%.3gk</text>\n", x,
                      BOTTOM + 18, (double)rows[i].size / 1024);
    }
    qw_buf_printf(out, "<text x=\"%g\" y=\"%d\" text-anchor=\"middle\">prompt tokens</text>\n",
                  left + width / 2, BOTTOM + 36);
}

static void put_line(const panel *p, size_t server, qw_buf *out) {
    qw_buf points = {0};
    const char *colour = COLOURS[server % QW_COUNT(COLOURS)];
    for (size_t i = 0; i < p->results->rows.count; i++) {
        const qw_result *row = &p->results->rows.items[i];
        double value = row->reading.values[p->measure];
        if (row->server != server || !isfinite(value)) continue;
        qw_buf_printf(&points, "%.1f,%.1f ", x_of(p, row->size), y_of(p, value));
        qw_buf_printf(
            out,
            "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"><title>%.4g</title></circle>\n",
            x_of(p, row->size), y_of(p, value), colour, value);
    }
    qw_buf_printf(out, "<polyline points=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n",
                  qw_buf_str(&points).data, colour);
    qw_buf_free(&points);
}

static void put_text(qw_buf *out, const char *text) {
    qw_buf whole = {0};
    qw_buf shown = {0};
    qw_utf8_append_repaired(&whole, qw_str_of(text), true);
    qw_escape_controls(&shown, qw_buf_str(&whole), "");
    for (const char *c = qw_buf_str(&shown).data; *c; c++)
        qw_buf_printf(out, strchr("<>&", *c) ? "&#%d;" : "%c", *c);
    qw_buf_free(&shown);
    qw_buf_free(&whole);
}

void qw_results_put_svg(const qw_results *results, qw_buf *out) {
    size_t height = LEGEND_TOP + LEGEND_ROW * results->server_count;
    qw_buf_printf(out,
                  "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %d %zu\" width=\"%d\" "
                  "font-family=\"sans-serif\" font-size=\"12\" fill=\"#343a40\">\n"
                  "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
                  PANEL_WIDTH * QW_PROBE_VALUES, height, PANEL_WIDTH * QW_PROBE_VALUES);
    for (size_t measure = 0; measure < QW_PROBE_VALUES; measure++) {
        panel p = lay_out(results, measure);
        put_axes(&p, out);
        for (size_t server = results->server_count; server-- > 0;) put_line(&p, server, out);
    }
    for (size_t server = 0; server < results->server_count; server++) {
        size_t y = LEGEND_TOP + LEGEND_ROW * server;
        qw_buf_printf(
            out,
            "<path d=\"M%d %zuh20\" stroke=\"%s\" stroke-width=\"3\"/><text x=\"%d\" y=\"%zu\">",
            LEFT, y - 4, COLOURS[server % QW_COUNT(COLOURS)], LEFT + 28, y);
        put_text(out, results->servers[server].label);
        qw_buf_puts(out, ": ");
        put_text(out, results->servers[server].client.model);
        qw_buf_puts(out, "</text>\n");
    }
    qw_buf_puts(out, "</svg>\n");
}
