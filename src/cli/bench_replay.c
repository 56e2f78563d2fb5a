/* qwarm bench replay */
#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/replay.h"

static void add_tally(qw_tally *sum, qw_tally more) {
    *sum = (qw_tally){sum->offered + more.offered, sum->computed + more.computed,
                      sum->least + more.least, sum->ahead + more.ahead};
}

static void put_tally(qw_buf *out, qw_tally t, bool json) {
    qw_buf_printf(out,
                  json ? "\"offered\":%zu,\"computed\":%zu,\"least\":%zu,\"ahead\":%zu"
                       : "%9zu %9zu %9zu %9zu",
                  t.offered, t.computed, t.least, t.ahead);
}

static qw_tally put_trace(qw_buf *out, const char *path, const qw_replay_log *log, bool json) {
    qw_tally sum = {0};
    qw_buf_puts(out, json ? "{\"trace\":" : "");
    (json ? qw_json_quote : qw_json_escape)(out, qw_str_of(path));
    qw_buf_puts(out, json ? ",\"requests\":["
                          : "\n   line   offered  computed     least     ahead  cause\n");
    for (size_t i = 0; i < log->count; i++) {
        const qw_replayed *row = &log->items[i];
        add_tally(&sum, row->tally);
        qw_buf_printf(out,
                      !json   ? "%7zu "
                      : i > 0 ? ",{\"line\":%zu,"
                              : "{\"line\":%zu,",
                      row->line);
        put_tally(out, row->tally, json);
        if (row->cause) qw_buf_printf(out, json ? ",\"cause\":\"%s\"" : "  %s", row->cause);
        qw_buf_putc(out, json ? '}' : '\n');
    }
    qw_buf_puts(out, json ? "]," : "    sum ");
    put_tally(out, sum, json);
    qw_buf_puts(out, json ? "}" : "\n\n");
    return sum;
}

static qw_status replay_all(qw_replayer *replayer, const qw_names *paths, bool json,
                            qw_error *err) {
    qw_buf out = {0};
    qw_replay_log log = {0};
    qw_tally total = {0};
    qw_status st = QW_OK;
    qw_buf_puts(&out, json ? "{\"traces\":[" : "");
    for (size_t i = 0; i < paths->count && st == QW_OK; i++) {
        log.count = 0;
        st = qw_replay(replayer, paths->items[i], &log, err);
        if (json && i > 0) qw_buf_putc(&out, ',');
        add_tally(&total, put_trace(&out, paths->items[i], &log, json));
    }
    qw_buf_puts(&out, json ? "]," : "  total ");
    put_tally(&out, total, json);
    qw_buf_printf(&out, json ? ",\"ratio\":%.4f}\n" : "  %.3f times the least\n",
                  (double)total.computed / (double)qw_max(total.least, 1));
    if (st == QW_OK) fputs(out.data, stdout);
    free(log.items);
    qw_buf_free(&out);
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
        options.cache_dir = dir;
        options.allow_forced_output = true;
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
    {QW_FLAG("model", TEXT, model), "MODEL", "whose tokenizer and template count (random:tiny)"},
    {0},
};

const qw_command QW_BENCH_REPLAY = {
    .name = "bench",
    .variant = "replay",
    .arguments = "TRACE...",
    .max_arguments = SIZE_MAX,
    .summary = "play recorded traffic, and count what is computed",
    .about =
        "Plays traces of 'qwarm serve --record', each on an empty store of its own, with the\n"
        "recorded replies forced. Per request it reports the prompt tokens offered, those "
        "computed\n"
        "while the client waited, the least that any server would compute, those computed ahead,\n"
        "and the cause of a miss.",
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
