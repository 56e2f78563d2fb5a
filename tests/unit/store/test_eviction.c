/* What eviction takes, and what it spares. A checkpoint of 200 tokens here takes 58 KiB. */
#include "support/rig.h"

static void flood(rig *r, size_t prompts, uint64_t seed, const dialogue *opening) {
    for (size_t i = 0; i < prompts; i++) {
        dialogue junk = opening ? dialogue_copy(opening, opening->system_end) : (dialogue){0};
        dialogue_add_human(&junk, 300, seed + i);
        rig_probe(r, &junk);
        dialogue_free(&junk);
    }
    qw_store_flush(r->store);
}

static void converse(rig *r, dialogue *d, size_t turns, uint64_t seed) {
    for (size_t turn = 0; turn < turns; turn++) {
        dialogue_add_human(d, 100, seed + turn);
        rig_ask(r, d, 5);
    }
    qw_store_flush(r->store);
}

static void a_conversation_survives_a_flood_of_one_off_prompts(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.store_config.limits.max_bytes = QW_MIB;
    rig_start(&r);
    dialogue d = {0};
    dialogue_add_system(&d, 100, 1);
    converse(&r, &d, 4, 2);
    for (uint64_t round = 0; round < 4; round++) {
        if (round >= 2) rig_restart(&r);
        flood(&r, 30, 1000 * (round + 1), round % 2 ? &d : NULL);
        CHECK(memory_fs_used(fs) <= QW_MIB && qw_store_get_stats(r.store).evicted_bytes > QW_MIB);
        CHECK(qw_store_get_stats(r.store).held_bytes == memory_fs_used(fs));
        dialogue_add(&d, 20, round);
        CHECK(rig_ask(&r, &d, 2).computed_tokens < 20 + RIG_MIN_GAIN + 10);
    }
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}

static void the_least_recently_used_conversation_goes_first(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    rig_start(&r);
    dialogue d[3] = {0};
    for (size_t i = 0; i < 3; i++) converse(&r, &d[i], 4, 10 * i);
    rig_probe(&r, &d[0]);
    rig_restart(&r); /* Uses are kept on disk. */
    size_t held = memory_fs_used(fs);
    qw_store_set_limits(r.store, (qw_store_limits){held * 3 / 4, 0.98});
    CHECK(memory_fs_used(fs) <= held * 3 / 4 * 98 / 100);
    qw_store_set_limits(r.store, (qw_store_limits){0, 0.8});
    CHECK(rig_probe(&r, &d[0]).computed_tokens < 10);
    CHECK(rig_probe(&r, &d[2]).computed_tokens < RIG_MIN_GAIN);
    CHECK(rig_probe(&r, &d[1]).computed_tokens > 300);
    rig_stop(&r);
    for (size_t i = 0; i < 3; i++) dialogue_free(&d[i]);
    memory_fs_free(fs);
}

static void snapshots_thin_out_with_distance_from_the_tip(void **state) {
    enum { TIP = 100 + 200 * 32 };
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    rig_start(&r);
    dialogue d = {0};
    dialogue_add_system(&d, 100, 1);
    dialogue_add_human(&d, 600, 2);
    dialogue_add(&d, TIP - d.tokens.count, 3);
    rig_probe(&r, &d);
    rig_probe(&r, &d);
    qw_engine_forget(r.engine);
    rig_restart(&r);
    size_t segments = memory_fs_count(fs, ".seg");
    size_t thinned = memory_fs_used(fs) - (size_t)24 * (512 + 6144); /* All but 9 snapshots. */
    qw_store_set_limits(r.store, (qw_store_limits){thinned * 16 / 15 + 16, 1});
    CHECK(memory_fs_count(fs, ".seg") == segments && memory_fs_count(fs, ".snap") == 9);
    size_t count = 0;
    qw_listing *all = qw_store_list(r.store, &count);
    for (size_t i = 0; i < count; i++) {
        size_t intervals = (TIP - all[i].about.end_token) / 200;
        bool spared = all[i].about.kind == QW_SAVE_SYSTEM || all[i].about.kind == QW_SAVE_HUMAN;
        if (spared || (intervals & (intervals - 1)) == 0) CHECK(all[i].snapshot_bytes > 0);
    }
    free(all);
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}

static void the_cap_spans_namespaces_and_junk_goes_first(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    rig_start(&r);
    flood(&r, 8, 1, NULL);
    rig_stop(&r);
    fs->inodes.items[memory_fs_file(fs, ".seg", 14)->inode].bytes.data[20] ^= 1;
    r.store_config.namespaces[0].id.words[0]++;
    r.store_config.limits.max_bytes = QW_MIB;
    rig_start(&r);
    CHECK(memory_fs_count(fs, ".bad") == 1);
    flood(&r, 4, 100, NULL);
    CHECK(memory_fs_used(fs) <= QW_MIB && memory_fs_count(fs, ".bad") == 0);
    CHECK(qw_store_get_stats(r.store).held_bytes == memory_fs_used(fs));
    rig_stop(&r);
    memory_fs_free(fs);
}

static void a_conversation_larger_than_the_cap_keeps_its_start(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.store_config.limits.max_bytes = 300 * QW_KIB;
    rig_start(&r);
    dialogue d = {0};
    dialogue_add(&d, 3000, 1);
    rig_probe(&r, &d);
    rig_restart(&r);
    CHECK(memory_fs_used(fs) <= 300 * QW_KIB);
    CHECK(rig_probe(&r, &d).cached_tokens >= 800);
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}

/* A store by itself, with one conversation's checkpoints put by hand. */
typedef struct {
    memory_fs *memory;
    qw_fs fs;
    qw_store *store;
    qw_key key;
    qw_checkpoint root;
    atomic_size_t writes_begun;
} bench;

static qw_checkpoint put(bench *b, const qw_checkpoint *parent, size_t end, size_t row_bytes,
                         size_t state_bytes) {
    qw_checkpoint_write write = {.epoch = qw_store_known_epoch(b->store),
                                 .parent = parent,
                                 .key = &b->key,
                                 .end_token = end};
    write.payloads[QW_SEGMENT] = (qw_payloads){{{QW_TAG('R', 'O', 'W', 'S'), 1, row_bytes}}, 1};
    write.payloads[QW_SNAPSHOT] =
        (qw_payloads){{{QW_TAG('S', 'T', 'A', 'T'), 1, state_bytes}}, state_bytes > 0};
    qw_error err;
    qw_checkpoint written;
    CHECK_OK(qw_store_begin_write(b->store, &write, &err));
    CHECK(qw_store_commit_write(b->store, &write, &written));
    return written;
}

/* The cap leaves 300 KiB for checkpoints. The root takes 200, half of it for its snapshot. */
static void open_bench(bench *b) {
    b->memory = memory_fs_create();
    b->fs = b->memory->fs;
    qw_store_config config = rig_make(b->memory).store_config;
    config.fs = &b->fs;
    config.limits.max_bytes = 320 * QW_KIB;
    config.queue_bytes = QW_GIB;
    b->store = qw_store_open(&config);
    b->key = qw_key_make(hash_spelling(), 0);
    qw_key_append(&b->key, (qw_token[30]){0}, 30);
    b->root = put(b, NULL, 10, 100 * QW_KIB, 100 * QW_KIB);
    qw_store_flush(b->store);
}

static void close_bench_with_root_intact(bench *b) {
    qw_store_flush(b->store);
    qw_path path = {0};
    qw_store_find(b->store, &b->key, 0, 30, &path);
    CHECK(path.count == 1 && qw_digest_equal(path.items[0].id, b->root.id));
    free(path.items);
    qw_store_close(b->store);
    qw_key_free(&b->key);
    memory_fs_free(b->memory);
}

static void rows_alone_do_not_displace_the_last_snapshot(void **state) {
    bench b = {0};
    open_bench(&b);
    put(&b, &b.root, 20, 150 * QW_KIB, 0);
    close_bench_with_root_intact(&b);
}

/* The writer looks at the lock file as it takes up each checkpoint. */
static int stat_and_put_parent_again(const qw_fs *fs, const char *path, qw_file_info *out) {
    bench *b = (bench *)((const char *)fs - offsetof(bench, fs));
    if (strstr(path, "lock") && atomic_fetch_add(&b->writes_begun, 1) == 1)
        put(b, &b->root, 20, 500 * QW_KIB, 0);
    return b->memory->fs.stat(fs, path, out);
}

static void nothing_is_evicted_for_the_child_of_a_failed_write(void **state) {
    bench b = {0};
    open_bench(&b);
    b.fs.stat = stat_and_put_parent_again;
    pthread_mutex_lock(&b.memory->lock); /* Both are queued before the writer can start. */
    qw_checkpoint parent = put(&b, &b.root, 20, 500 * QW_KIB, 0);
    put(&b, &parent, 30, 10 * QW_KIB, 100 * QW_KIB);
    pthread_mutex_unlock(&b.memory->lock);
    qw_store_flush(b.store);
    CHECK(atomic_load(&b.writes_begun) == 3 && memory_fs_count(b.memory, ".seg") == 1);
    close_bench_with_root_intact(&b);
}

static void a_small_disk_keeps_room_to_spare(void **state) {
    memory_fs *fs = memory_fs_create();
    fs->capacity = QW_MIB;
    rig r = rig_make(fs);
    rig_start(&r);
    for (uint64_t i = 0; i < 40; i++) {
        flood(&r, 1, i, NULL);
        CHECK(memory_fs_used(fs) <= QW_MIB - QW_MIB / 20 && qw_store_is_healthy(r.store));
    }
    CHECK(memory_fs_used(fs) > QW_MIB / 2);
    rig_stop(&r);
    memory_fs_free(fs);
}

static void reply_records_are_checked_and_bounded(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.store_config.limits.max_bytes = QW_MIB;
    rig_start(&r);
    qw_buf got = {0};
    for (uint64_t i = 0; i < 100; i++) {
        qw_store_put_record(r.store, 1, (qw_digest){{i, 0}}, QW_STR("a reply"));
        CHECK(qw_store_get_stats(r.store).record_bytes <= QW_MIB / 16);
    }
    qw_store_put_record(r.store, 1, (qw_digest){{0, 0xee}}, QW_STR("the last"));
    CHECK(qw_store_get_record(r.store, (qw_digest){{0, 0xee}}, &got) &&
          qw_str_is(qw_buf_str(&got), "the last"));
    fs->inodes.items[memory_fs_file(fs, "ee00000000000000", 0)->inode].bytes.data[17] ^= 1;
    CHECK(!qw_store_get_record(r.store, (qw_digest){{0, 0xee}}, &got));
    CHECK(memory_fs_count(fs, "") <= 17);
    qw_buf_free(&got);
    rig_stop(&r);
    memory_fs_free(fs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_conversation_survives_a_flood_of_one_off_prompts),
        cmocka_unit_test(the_least_recently_used_conversation_goes_first),
        cmocka_unit_test(snapshots_thin_out_with_distance_from_the_tip),
        cmocka_unit_test(the_cap_spans_namespaces_and_junk_goes_first),
        cmocka_unit_test(a_conversation_larger_than_the_cap_keeps_its_start),
        cmocka_unit_test(rows_alone_do_not_displace_the_last_snapshot),
        cmocka_unit_test(nothing_is_evicted_for_the_child_of_a_failed_write),
        cmocka_unit_test(a_small_disk_keeps_room_to_spare),
        cmocka_unit_test(reply_records_are_checked_and_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
