/* results.h: what a benchmark measured, as a table, as JSON and as a chart. */
#pragma once
#include "base/memory.h"
#include "cli/bench/probe.h"

typedef struct {
    const char *key;     /* In JSON. */
    const char *heading; /* In the table. */
    const char *title;   /* In the chart. */
    int decimals;
} qw_measure;

typedef struct {
    size_t server, size;
    qw_reading reading;
} qw_result;

typedef struct {
    const qw_measure *measures; /* QW_PROBE_VALUES of them. */
    const qw_probe *servers;
    size_t server_count;
    QW_ARRAY(qw_result) rows; /* By size, and then by server. */
} qw_results;

/* The table is printed as it grows. */
void qw_results_print_head(const qw_results *results);
void qw_results_print_row(const qw_results *results, const qw_result *row);

void qw_results_put_json(const qw_results *results, qw_buf *out);

/* chart.c: a panel for each measure, with a line for each server. There must be a row. */
void qw_results_put_svg(const qw_results *results, qw_buf *out);
