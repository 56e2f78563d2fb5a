#include "cli/bench/results.h"

#include <math.h>
#include <stdio.h>

#include "base/log.h"

void qw_results_print_head(const qw_results *results) {
    printf("%8s", "TOKENS");
    for (size_t i = 0; i < QW_PROBE_VALUES; i++) printf(" %13s", results->measures[i].heading);
    printf(" %8s  SERVER\n", "REUSED");
}

void qw_results_print_row(const qw_results *results, const qw_result *row) {
    const qw_reading *r = &row->reading;
    printf("%8zu", r->prompt_tokens);
    for (size_t i = 0; i < QW_PROBE_VALUES; i++) {
        if (isfinite(r->values[i]))
            printf(" %13.*f", results->measures[i].decimals, r->values[i]);
        else
            printf(" %13s", "-");
    }
    qw_buf label = {0};
    qw_escape_controls(&label, qw_str_of(results->servers[row->server].label), "");
    printf(" %8zu  %s\n", r->cached_tokens[QW_PROBE_VALUES - 1], qw_buf_str(&label).data);
    fflush(stdout);
    qw_buf_free(&label);
}

static void put_row(const qw_results *results, const qw_result *row, qw_buf *out) {
    const qw_reading *r = &row->reading;
    qw_json_begin_object(out, NULL);
    qw_json_put_size(out, "size", row->size);
    qw_json_put_size(out, "prompt_tokens", r->prompt_tokens);
    for (size_t i = 0; i < QW_PROBE_VALUES; i++)
        qw_json_put_number(out, results->measures[i].key, r->values[i]);
    qw_json_begin_object(out, "reused_tokens");
    for (size_t i = 0; i < QW_PROBE_VALUES; i++)
        qw_json_put_size(out, results->measures[i].key, r->cached_tokens[i]);
    qw_json_end_object(out);
    qw_json_end_object(out);
}

void qw_results_put_json(const qw_results *results, qw_buf *out) {
    qw_json_begin_object(out, NULL);
    qw_json_begin_array(out, "servers");
    for (size_t server = 0; server < results->server_count; server++) {
        qw_json_begin_object(out, NULL);
        qw_json_put_string(out, "label", results->servers[server].label);
        qw_json_put_string(out, "model", results->servers[server].client.model);
        qw_json_begin_array(out, "results");
        for (size_t i = 0; i < results->rows.count; i++)
            if (results->rows.items[i].server == server)
                put_row(results, &results->rows.items[i], out);
        qw_json_end_array(out);
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    qw_json_end_object(out);
    qw_buf_putc(out, '\n');
}
