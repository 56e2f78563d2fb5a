/* qwarm bench sweep, and qwarm bench warm */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/units.h"
#include "cli/bench/results.h"
#include "cli/commands.h"

enum {
    FIRST_SIZE = 1024,
    LEAST_SIZE = 64,
    MAX_SIZE = 1 << 24,
    ASSUMED_CONTEXT = 4096,
    FOLLOW_UP_ROOM = 160
};

/* The time factor for a prompt twice as long. It is above 2 because attention is quadratic. */
#define GROWTH 2.3

typedef struct {
    qw_status (*measure)(qw_probe *probe, size_t size, size_t reply_tokens, qw_reading *out,
                         qw_error *err);
    size_t reply_tokens;
    qw_measure measures[QW_PROBE_VALUES];
} benchmark;

typedef QW_ARRAY(size_t) sizes;

static int ascending(const void *a, const void *b) {
    return qw_compare(*(const size_t *)a, *(const size_t *)b);
}

static qw_status read_sizes(const char *text, sizes *out, qw_error *err) {
    while (*text) {
        text += strspn(text, " ");
        int length = (int)strcspn(text, ",");
        char word[32];
        snprintf(word, sizeof word, "%.*s", length, text);
        size_t size = 0;
        if (!qw_parse_size(word, &size) || size < LEAST_SIZE || size > MAX_SIZE)
            return QW_FAIL(err, QW_INVALID,
                           "--sizes: '%s' is not a number of tokens from %d to 16M", word,
                           LEAST_SIZE);
        QW_PUSH(out, size);
        text += length + (text[length] == ',');
    }
    if (out->count > 0) qsort(out->items, out->count, sizeof *out->items, ascending);
    return QW_OK;
}

/* Powers of two that leave room for the replies, and a tenth to spare as prompt sizes are inexact.
 */
static void choose_sizes(const qw_results *results, size_t reply_tokens, sizes *out) {
    size_t context = MAX_SIZE;
    for (size_t i = 0; i < results->server_count; i++) {
        const qw_probe *probe = &results->servers[i];
        if (probe->client.context == 0)
            qw_warn("%s does not say how long its context is; assuming %d tokens, see --sizes",
                    probe->label, ASSUMED_CONTEXT);
        context = qw_min(context, probe->client.context ? probe->client.context : ASSUMED_CONTEXT);
    }
    size_t most = (context - qw_min(context / 2, FOLLOW_UP_ROOM + 3 * reply_tokens)) / 10 * 9;
    for (size_t size = FIRST_SIZE; size <= most; size *= 2) QW_PUSH(out, size);
    if (out->count == 0) QW_PUSH(out, most);
}

static qw_status measure_all(const benchmark *b, const qw_options *options, qw_probe *probes,
                             sizes *chosen, qw_results *results, qw_error *err) {
    size_t reply_tokens = options->reply_tokens ? options->reply_tokens : b->reply_tokens;
    if (chosen->count == 0) choose_sizes(results, reply_tokens, chosen);
    if (!options->json) qw_results_print_head(results);
    double start = qw_now();
    for (size_t i = 0; i < chosen->count; i++) {
        double round_start = qw_now();
        for (size_t server = 0; server < results->server_count; server++) {
            qw_result row = {server, chosen->items[i]};
            QW_TRY(b->measure(&probes[server], row.size, reply_tokens, &row.reading, err));
            QW_PUSH(&results->rows, row);
            if (!options->json) qw_results_print_row(results, &row);
        }
        double next_end = qw_now() - start + GROWTH * (qw_now() - round_start);
        if (options->sizes || i + 1 == chosen->count || next_end <= options->bench_seconds)
            continue;
        qw_log("stopping, as the next size would end after about %.0f s; see --seconds", next_end);
        break;
    }
    return QW_OK;
}

/* What was measured before a failure is still reported. */
static qw_status report(const qw_results *results, const qw_options *options, qw_error *err) {
    qw_buf out = {0};
    if (options->json) qw_results_put_json(results, &out);
    fputs(qw_buf_str(&out).data, stdout);
    qw_buf_truncate(&out, 0);
    if (options->svg_path) qw_results_put_svg(results, &out);
    qw_status st =
        options->svg_path ? qw_file_write(options->svg_path, qw_buf_str(&out), err) : QW_OK;
    qw_buf_free(&out);
    return st;
}

static qw_status run(const benchmark *b, const qw_options *options, qw_error *err) {
    size_t count = qw_max(options->urls.count, 1);
    qw_probe *probes = qw_alloc(count, sizeof *probes);
    qw_results results = {b->measures, probes, count};
    sizes chosen = {0};
    qw_status st = options->sizes ? read_sizes(options->sizes, &chosen, err) : QW_OK;
    for (size_t i = 0; i < count && st == QW_OK; i++)
        st =
            qw_probe_open(&probes[i], options->urls.count ? options->urls.items[i] : QW_DEFAULT_URL,
                          options->access.api_key, options->model, err);
    if (st == QW_OK) st = measure_all(b, options, probes, &chosen, &results, err);
    qw_error later;
    qw_status reported =
        results.rows.count ? report(&results, options, st == QW_OK ? err : &later) : QW_OK;
    for (size_t i = 0; i < count; i++) qw_probe_close(&probes[i]);
    free(results.rows.items);
    free(chosen.items);
    free(probes);
    return st == QW_OK ? reported : st;
}

static qw_status run_sweep(const qw_options *options, const qw_names *arguments, qw_error *err) {
    static const benchmark SWEEP = {
        qw_probe_speeds,
        64,
        {{"prefill_tps", "PREFILL TOK/S", "Prefill, tokens a second", 1},
         {"decode_tps", "DECODE TOK/S", "Decode, tokens a second", 1},
         {"ttft_seconds", "FIRST TOKEN S", "Seconds to the first token", 3}},
    };
    return run(&SWEEP, options, err);
}

static qw_status run_warm(const qw_options *options, const qw_names *arguments, qw_error *err) {
    static const benchmark WARM = {
        qw_probe_resumes,
        8,
        {{"cold_seconds", "COLD S", "Cold: seconds to the first token", 3},
         {"live_seconds", "LIVE S", "A follow-up", 3},
         {"displaced_seconds", "DISPLACED S", "A follow-up after another chat", 3}},
    };
    return run(&WARM, options, err);
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("model", TEXT, model), "NAME", "the model to ask for (default: the server's first)"},
    {QW_FLAG("sizes", TEXT, sizes), "N,N,...",
     "prompt sizes in tokens (default: 1k, 2k, 4k and so on, while they fit)"},
    {QW_FLAG("seconds", NUMBER, bench_seconds), "S",
     "the time limit for the default sizes (default: 180)", 0, 1e6},
    {QW_FLAG("reply-tokens", COUNT, reply_tokens), "N",
     "tokens in each reply (default: 64 for sweep, 8 for warm)", 1, 65536},
    {QW_FLAG("svg", TEXT, svg_path), "FILE", "also draw a chart"},
    {0},
};

static const qw_flag_group GROUPS[] = {
    {"Servers; repeat --url to compare them, and name one as --url NAME=URL", QW_CLIENT_FLAGS},
    {"Benchmark", FLAGS},
    {"Output", QW_JSON_FLAGS},
    {0},
};

const qw_command QW_BENCH_SWEEP = {
    .name = "bench",
    .variant = "sweep",
    .arguments = "",
    .summary = "time prefill and decode at growing prompt sizes",
    .about =
        "Times qwarm or any OpenAI-compatible server by this client's clock, with prompts that no\n"
        "cache has seen. Prefill is the tokens computed over the time to the first token, and\n"
        "decode the later tokens over the time from the first to the last.",
    .examples = "qwarm bench sweep\nqwarm bench sweep --sizes 1k,16k,64k --svg sweep.svg",
    .groups = GROUPS,
    .run = run_sweep,
};

const qw_command QW_BENCH_WARM = {
    .name = "bench",
    .variant = "warm",
    .arguments = "",
    .summary = "time a conversation cold, from memory and from disk",
    .about =
        "Times the first token of a new conversation, of a short follow-up, and of another\n"
        "follow-up after other conversations have pushed it out of memory. REUSED is the number\n"
        "of cached tokens that the server reports for the last. Any OpenAI-compatible server "
        "works.",
    .examples =
        "qwarm bench warm\n"
        "qwarm bench warm --url qwarm=localhost:8000 --url llama.cpp=localhost:8080 --svg warm.svg",
    .groups = GROUPS,
    .run = run_warm,
};
