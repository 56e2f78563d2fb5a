/* qwarm bench replay */
#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "cli/bench/replay.h"
#include "cli/commands.h"
#include "cli/signals.h"

static void add_tally(qw_tally *sum, qw_tally more) {
    *sum = (qw_tally){sum->offered + more.offered, sum->computed + more.computed,
                      sum->least + more.least, sum->ahead + more.ahead};
}

/* One trace's results. */
typedef struct {
    const char *path;
    qw_replay_log log;
    qw_tally sum;
} trace;

static double ratio_to_least(qw_tally t) {
    return (double)t.computed / (double)qw_max(t.least, 1);
}

static void put_columns(qw_buf *out, qw_tally t) {
    qw_buf_printf(out, " %9zu %9zu %9zu %9zu", t.offered, t.computed, t.least, t.ahead);
}

static void put_tables(qw_buf *out, const trace *traces, size_t count, qw_tally total) {
    for (const trace *t = traces; t < traces + count; t++) {
        qw_json_escape(out, qw_str_of(t->path));
        qw_buf_puts(out, "\n   line   offered  computed     least     ahead  cause\n");
        for (size_t i = 0; i < t->log.count; i++) {
            const qw_replayed *row = &t->log.items[i];
            qw_buf_printf(out, "%7zu", row->line);
            put_columns(out, row->tally);
            if (row->cause) qw_buf_printf(out, "  %s", row->cause);
            qw_buf_putc(out, '\n');
        }
        qw_buf_puts(out, "    sum");
        put_columns(out, t->sum);
        qw_buf_puts(out, "\n\n");
    }
    qw_buf_puts(out, "  total");
    put_columns(out, total);
    qw_buf_printf(out, "  %.3f times the least\n", ratio_to_least(total));
}

static void put_members(qw_buf *out, qw_tally t) {
    qw_json_put_size(out, "offered", t.offered);
    qw_json_put_size(out, "computed", t.computed);
    qw_json_put_size(out, "least", t.least);
    qw_json_put_size(out, "ahead", t.ahead);
}

static void put_json_trace(qw_buf *out, const trace *t) {
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "trace", t->path);
    qw_json_begin_array(out, "requests");
    for (size_t i = 0; i < t->log.count; i++) {
        const qw_replayed *row = &t->log.items[i];
        qw_json_begin_object(out, NULL);
        qw_json_put_size(out, "line", row->line);
        put_members(out, row->tally);
        if (row->cause) qw_json_put_string(out, "cause", row->cause);
        qw_json_end_object(out);
    }
    qw_json_end_array(out);
    put_members(out, t->sum);
    qw_json_end_object(out);
}

static void put_json(qw_buf *out, const trace *traces, size_t count, qw_tally total) {
    qw_json_begin_object(out, NULL);
    qw_json_begin_array(out, "traces");
    for (size_t i = 0; i < count; i++) put_json_trace(out, &traces[i]);
    qw_json_end_array(out);
    put_members(out, total);
    qw_json_put_decimal(out, "ratio", ratio_to_least(total), 4);
    qw_json_end_object(out);
    qw_buf_putc(out, '\n');
}

static qw_status replay_all(qw_replayer *replayer, const qw_names *paths, bool json,
                            qw_error *err) {
    trace *traces = qw_alloc(paths->count, sizeof *traces);
    qw_tally total = {0};
    qw_status st = QW_OK;
    for (size_t i = 0; i < paths->count && st == QW_OK; i++) {
        trace *t = &traces[i];
        t->path = paths->items[i];
        st = qw_replay(replayer, t->path, &t->log, err);
        for (size_t row = 0; row < t->log.count; row++) add_tally(&t->sum, t->log.items[row].tally);
        add_tally(&total, t->sum);
    }
    if (st == QW_OK) {
        qw_buf out = {0};
        (json ? put_json : put_tables)(&out, traces, paths->count, total);
        fputs(out.data, stdout);
        qw_buf_free(&out);
    }
    for (size_t i = 0; i < paths->count; i++) free(traces[i].log.items);
    free(traces);
    return st;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place) {
    return remove(path);
}

static qw_status run(const qw_options *given, const qw_names *paths, qw_error *err) {
    if (paths->count == 0) return QW_FAIL(err, QW_INVALID, "usage: qwarm bench replay TRACE...");
    for (size_t i = 0; i < paths->count; i++)
        if (access(paths->items[i], R_OK) < 0)
            return QW_FAIL(err, QW_NOT_FOUND, "cannot read %s: %s", paths->items[i],
                           strerror(errno));
    qw_block_stop_signals();
    char *dir = qw_format("%s/qwarm-replay-XXXXXX", qw_env("TMPDIR") ? qw_env("TMPDIR") : "/tmp");
    qw_status st =
        mkdtemp(dir) ? QW_OK : QW_FAIL(err, QW_IO, "cannot make %s: %s", dir, strerror(errno));
    if (st == QW_OK) {
        qw_options options = *given;
        options.runtime.cache_dir = dir;
        options.runtime.allow_forced_output = true;
        qw_replayer *replayer = NULL;
        st = qw_replayer_open(options.model ? options.model : "random:tiny", &options, &replayer,
                              err);
        if (st == QW_OK) st = replay_all(replayer, paths, options.json, err);
        qw_replayer_close(replayer);
        nftw(dir, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    }
    free(dir);
    return st;
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("model", TEXT, model), "MODEL",
     "the model, for its tokenizer and template (default: random:tiny)"},
    {0},
};

const qw_command QW_BENCH_REPLAY = {
    .name = "bench",
    .variant = "replay",
    .arguments = "TRACE...",
    .max_arguments = SIZE_MAX,
    .summary = "play recorded traffic, and count what is computed",
    .about =
        "Plays each trace from 'qwarm serve --record' on an empty cache, forcing the recorded\n"
        "replies. For each request it reports, in prompt tokens:\n"
        "\n"
        "  offered   the whole prompt\n"
        "  computed  those computed while the client waited\n"
        "  least     those that even a perfect cache would compute\n"
        "  ahead     those computed after the answer, for the next request\n"
        "\n"
        "A miss also gets its cause.",
    .examples =
        "qwarm bench replay trace.jsonl\nqwarm bench replay trace.jsonl --drop-line '^Date:'",
    .groups = (const qw_flag_group[]){{"Replay", FLAGS},
                                      {"Output", QW_JSON_FLAGS},
                                      {"Machine", QW_MACHINE_FLAGS},
                                      {"Model", QW_MODEL_FLAGS},
                                      {"Checkpoints", QW_CHECKPOINT_FLAGS},
                                      {"Prompts", QW_PROMPT_FLAGS},
                                      {0}},
    .run = run,
};
