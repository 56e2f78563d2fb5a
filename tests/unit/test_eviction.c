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
        if (spared || (intervals & (intervals - 1)) == 0) CHECK(all[i].has_snapshot);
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
    r.store_config.namespace_id.words[0]++;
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

static void notes_are_checked_and_bounded(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.store_config.limits.max_bytes = QW_MIB;
    rig_start(&r);
    qw_buf got = {0};
    for (uint64_t i = 0; i < 100; i++) {
        qw_store_put_note(r.store, (qw_digest){{i, 0}}, QW_STR("a note"));
        CHECK(qw_store_get_stats(r.store).note_bytes <= QW_MIB / 16);
    }
    qw_store_put_note(r.store, (qw_digest){{0, 0xee}}, QW_STR("the last"));
    CHECK(qw_store_get_note(r.store, (qw_digest){{0, 0xee}}, &got) &&
          qw_str_is(qw_buf_str(&got), "the last"));
    fs->inodes.items[memory_fs_file(fs, "ee00000000000000", 0)->inode].bytes.data[17] ^= 1;
    CHECK(!qw_store_get_note(r.store, (qw_digest){{0, 0xee}}, &got));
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
        cmocka_unit_test(a_small_disk_keeps_room_to_spare),
        cmocka_unit_test(notes_are_checked_and_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
