/* qwarm cache */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "store/store.h"

#define ACTIONS "list|verify|prune|clear"
enum { LIST, VERIFY, PRUNE, CLEAR };

static int least_recent_first(const void *a, const void *b) {
    return qw_compare(((const qw_listing *)a)->used_ns, ((const qw_listing *)b)->used_ns);
}

static void put_json_row(qw_buf *out, const qw_listing *c) {
    const qw_description *a = &c->about;
    qw_hex parent = qw_digest_hex(a->parent);
    qw_json_begin_object(out, NULL);
    qw_json_put_string(out, "id", qw_digest_hex(a->id).text);
    qw_json_put_string(out, "namespace", qw_digest_hex(a->namespace_id).text);
    qw_json_put_string(out, "parent", a->first_token ? parent.text : NULL);
    qw_json_put_string(out, "kind", qw_save_kind_name(a->kind));
    qw_json_put_size(out, "first_token", a->first_token);
    qw_json_put_size(out, "tokens", a->end_token);
    qw_json_put_size(out, "segment_bytes", c->segment_bytes);
    qw_json_put_size(out, "snapshot_bytes", c->snapshot_bytes);
    qw_json_put_decimal(out, "last_used", (double)c->used_ns / 1e9, 3);
    qw_json_put_string(out, "model", a->model);
    qw_json_end_object(out);
}

static void put_table_row(qw_buf *out, const qw_listing *c) {
    const qw_description *a = &c->about;
    time_t used = (time_t)(c->used_ns / QW_NS_PER_SECOND);
    struct tm local;
    char when[32];
    strftime(when, sizeof when, "%Y-%m-%d %H:%M", localtime_r(&used, &local));
    qw_buf_printf(out, "%.8s  %-8.8s  %-10s  %7" PRIu64 "  %10s  %10s  %s  ",
                  qw_digest_hex(a->id).text, a->first_token ? qw_digest_hex(a->parent).text : "-",
                  qw_save_kind_name(a->kind), a->end_token, qw_format_bytes(c->segment_bytes).text,
                  c->snapshot_bytes ? qw_format_bytes(c->snapshot_bytes).text : "-", when);
    qw_json_escape(out, qw_str_of(a->model));
    qw_buf_putc(out, '\n');
}

static void put_list(qw_buf *out, qw_store *store, bool json) {
    size_t count = 0;
    qw_listing *all = qw_store_list(store, &count);
    qsort(all, count, sizeof *all, least_recent_first);
    if (json)
        qw_json_begin_array(out, "entries");
    else if (count > 0)
        qw_buf_printf(out, "%-8s  %-8s  %-10s  %7s  %10s  %10s  %-16s  %s\n", "ID", "PARENT",
                      "KIND", "TOKENS", "SEGMENT", "SNAPSHOT", "LAST USED", "MODEL");
    for (size_t i = 0; i < count; i++) (json ? put_json_row : put_table_row)(out, &all[i]);
    if (json) qw_json_end_array(out);
    free(all);
}

static void put_summary(qw_buf *out, qw_store_stats before, qw_store_stats s, const char *dir,
                        bool json) {
    size_t held = s.held_bytes + s.record_bytes;
    size_t freed = qw_max(before.held_bytes + before.record_bytes, held) - held;
    if (json) {
        qw_json_put_size(out, "checkpoints", s.checkpoints);
        qw_json_put_size(out, "held_bytes", held);
        qw_json_put_size(out, "freed_bytes", freed);
        qw_json_put_size(out, "damaged_files", s.damaged_files);
        qw_json_put_size(out, "unreadable_files", s.unreadable_files);
        qw_json_put_size(out, "quarantined_files", s.junk_files);
        qw_json_end_object(out);
        qw_buf_putc(out, '\n');
        return;
    }
    qw_buf_printf(out, "%zu checkpoints, %s, in %s", s.checkpoints, qw_format_bytes(held).text,
                  dir);
    if (freed > 0) qw_buf_printf(out, "; freed %s", qw_format_bytes(freed).text);
    if (s.junk_files > 0)
        qw_buf_printf(out, "; prune would remove %zu quarantined files", s.junk_files);
    qw_buf_putc(out, '\n');
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    size_t action = 0;
    if (arguments->count == 0) return QW_FAIL(err, QW_INVALID, "cache needs one of " ACTIONS);
    QW_TRY(qw_choose(ACTIONS, arguments->items[0], &action, err));
    bool json = options->json;
    char *dir = qw_runtime_config_cache_dir(&options->runtime);
    qw_store *store = qw_store_open(&(qw_store_config){
        .fs = qw_fs_posix(),
        .dir = dir,
        .mode = action == LIST ? QW_STORE_INSPECT : QW_STORE_MAINTAIN,
        .limits = {options->runtime.cache_max_bytes, options->runtime.cache_low_water},
    });
    qw_store_stats before = qw_store_get_stats(store);
    qw_meter meter = {0};
    qw_buf out = {0};
    if (json) qw_json_begin_object(&out, NULL);
    if (action == LIST) put_list(&out, store, json);
    if (action == VERIFY) qw_store_verify(store, qw_meter_progress(&meter));
    if (action == PRUNE) qw_store_prune(store);
    qw_status st = action == CLEAR ? qw_store_clear(store, err) : QW_OK;
    qw_store_stats after = qw_store_get_stats(store);
    put_summary(&out, before, after, dir, json);
    fputs(out.data, stdout);
    if ((action == VERIFY && after.damaged_files > 0) ||
        (st == QW_OK && after.unreadable_files > 0))
        st = QW_FAIL(err, QW_CORRUPT, "%zu files were damaged, and %zu could not be read",
                     after.damaged_files, after.unreadable_files);
    qw_buf_free(&out);
    qw_store_close(store);
    free(dir);
    return st;
}

const qw_command QW_CACHE = {
    .name = "cache",
    .arguments = ACTIONS,
    .max_arguments = 1,
    .summary = "list, check or delete the checkpoints on disk",
    .about =
        "  list     shows every checkpoint, the most recently used last\n"
        "  verify   checks every checksum and quarantines bad files; exits with 1 if it finds any\n"
        "  prune    removes quarantined and unreachable files, then evicts to the low-water mark\n"
        "  clear    removes every checkpoint and reply record; a running server forgets them too\n"
        "\n"
        "All four are safe beside a running server.",
    .examples = "qwarm cache list\nqwarm cache prune --cache-max-bytes 20G",
    .groups =
        (const qw_flag_group[]){{"Cache folder", QW_FOLDER_FLAGS}, {"Output", QW_JSON_FLAGS}, {0}},
    .run = run,
};
