/* Whatever the disk does, no request fails and no answer is wrong: the rig checks both. */
#include <errno.h>

#include "support/rig.h"

/* Two conversations that share an opening, with switches, a restart and evictions. */
static void run_workload(memory_fs *fs) {
    rig r = rig_make(fs);
    r.store_config.limits.max_bytes = 200 * QW_KIB;
    rig_start(&r);
    dialogue d[2] = {0};
    for (uint64_t turn = 0; turn < 6; turn++) {
        if (turn < 2) dialogue_add_system(&d[turn], 60, 1);
        if (turn == 4) rig_restart(&r);
        dialogue_add_human(&d[turn % 2], 110, turn + 10);
        rig_ask(&r, &d[turn % 2], 3);
        qw_store_flush(r.store);
    }
    rig_stop(&r);
    dialogue_free(&d[0]);
    dialogue_free(&d[1]);
    CHECK(fs->open_files == 0);
}

static size_t count_calls(void) {
    memory_fs *fs = memory_fs_create();
    run_workload(fs);
    size_t calls = fs->calls;
    memory_fs_free(fs);
    CHECK(calls > 200);
    return calls;
}

/* Every file that has a checkpoint's name is whole, and nothing was taken for bad. */
static void check_sound(memory_fs *fs) {
    qw_store *store =
        qw_store_open(&(qw_store_config){.fs = &fs->fs, .dir = "/cache", .mode = QW_STORE_INSPECT});
    qw_store_verify(store, (qw_progress){0});
    qw_store_stats stats = qw_store_get_stats(store);
    CHECK(stats.damaged_files == 0 && stats.unreadable_files == 0 &&
          memory_fs_count(fs, ".bad") == 0);
    qw_store_close(store);
}

static void any_one_call_may_fail(void **state) {
    static const int FAILURES[] = {EIO, ENOENT, ENOSPC};
    for (size_t n = 0, calls = count_calls(); n < calls; n++)
        for (size_t i = 0; i < QW_COUNT(FAILURES); i++) {
            memory_fs *fs = memory_fs_create();
            fs->fail_from = n;
            fs->fail_to = n + 1;
            fs->failure = FAILURES[i];
            run_workload(fs);
            memory_fs_heal(fs);
            check_sound(fs);
            memory_fs_free(fs);
        }
}

static void the_power_may_fail_at_any_call(void **state) {
    for (size_t n = 0, calls = count_calls(); n < calls; n++) {
        memory_fs *fs = memory_fs_create();
        fs->cut_power_at = n;
        run_workload(fs);
        memory_fs_reboot(fs, n);
        check_sound(fs);
        run_workload(fs);
        CHECK(memory_fs_count(fs, ".tmp") == 0);
        memory_fs_free(fs);
    }
}

static void a_power_cut_loses_at_most_an_interval(void **state) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    dialogue d = {0};
    for (uint64_t round = 0; round < 10; round++) {
        rig_start(&r);
        dialogue_add(&d, 170, round);
        CHECK(rig_probe(&r, &d).computed_tokens < RIG_INTERVAL + 170 + RIG_OPENING);
        qw_store_flush(r.store);
        pthread_mutex_lock(&fs->lock);
        fs->cut_power_at = 0;
        pthread_mutex_unlock(&fs->lock);
        rig_stop(&r);
        memory_fs_reboot(fs, round);
    }
    dialogue_free(&d);
    memory_fs_free(fs);
}

typedef enum { FLIP, CUT, GROW, SWAP, DELETE } damage;

static void inflict(memory_fs *fs, size_t index, damage kind, size_t where) {
    memory_name *name = memory_fs_file(fs, "", index);
    qw_buf *bytes = &fs->inodes.items[name->inode].bytes;
    memory_name *other = memory_fs_file(fs, "", 1 + (index + where % 5) % (fs->names.count - 1));
    size_t inode = name->inode;
    if (kind == FLIP) bytes->data[where % bytes->size] ^= 4;
    if (kind == CUT) qw_buf_truncate(bytes, where % bytes->size);
    if (kind == GROW) qw_buf_putc(bytes, 0);
    if (kind == SWAP) name->inode = other->inode;
    if (kind == SWAP) other->inode = inode;
    if (kind != DELETE) return;
    char *path = qw_strdup(name->path);
    CHECK(fs->fs.remove(&fs->fs, path) == 0);
    free(path);
}

/* Three checkpoints in a row, at 200, 400 and 500 tokens: the files after the lock, in that order.
 */
static void survive_damage(size_t index, damage kind, size_t where, bool while_running) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    dialogue d = {0};
    dialogue_add_human(&d, 500, 1);
    rig_start(&r);
    rig_probe(&r, &d);
    qw_engine_forget(r.engine);
    rig_restart(&r);
    CHECK(fs->names.count == 7);
    inflict(fs, index, kind, where);
    if (!while_running) rig_restart(&r);
    size_t cached = rig_probe(&r, &d).cached_tokens;
    /* A bad segment costs its own tokens and all after; only the last snapshot is needed at all. */
    static const size_t SURVIVING[] = {0, 0, 500, 200, 500, 400, 400};
    if (kind != SWAP && cached != SURVIVING[index])
        FAIL("damage %d at %zu of file %zu left %zu tokens", kind, where, index, cached);
    if (kind < SWAP) CHECK(memory_fs_count(fs, ".bad") == (cached < 500));
    rig_restart(&r);
    if (kind == SWAP) { /* The other file may only be found out now. */
        rig_probe(&r, &d);
        rig_restart(&r);
    }
    CHECK(rig_probe(&r, &d).cached_tokens == 500);
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}

static void damaged_files_cost_only_time(void **state) {
    /* The magic, the version, the description, the sections, the checksum, then the contents. */
    static const size_t PLACES[] = {0, 9, 40, 100, 250, 500, 513, 600, 3000, 6000, 25000};
    for (size_t index = 1; index < 7; index++)
        for (damage kind = FLIP; kind <= DELETE; kind++)
            for (size_t i = 0; i < (kind == GROW || kind == DELETE ? 1 : QW_COUNT(PLACES)); i++) {
                survive_damage(index, kind, PLACES[i], false);
                survive_damage(index, kind, PLACES[i], true);
            }
}

static void set_disk(memory_fs *fs, bool unplugged, size_t capacity, bool hides_space) {
    pthread_mutex_lock(&fs->lock);
    fs->unplugged = unplugged;
    fs->capacity = capacity;
    fs->hides_space = hides_space;
    pthread_mutex_unlock(&fs->lock);
}

static void what_an_outage_missed_is_saved_afterwards(void **state) {
    for (int outage = 0; outage < 3; outage++) {
        memory_fs *fs = memory_fs_create();
        rig r = rig_make(fs);
        dialogue d = {0};
        rig_start(&r);
        dialogue_add(&d, 450, 1);
        rig_ask(&r, &d, 3);
        qw_store_flush(r.store);
        set_disk(fs, outage == 0, memory_fs_used(fs) + 1000, outage == 1);
        dialogue_add(&d, 900, 2);
        CHECK(rig_ask(&r, &d, 3).origin == QW_FROM_TIP);
        qw_store_flush(r.store);
        CHECK(!qw_store_is_healthy(r.store));
        memory_fs_heal(fs);
        dialogue_add(&d, 10, 3);
        rig_ask(&r, &d, 3);
        qw_store_flush(r.store);
        CHECK(qw_store_is_healthy(r.store) && memory_fs_count(fs, ".tmp") == 0);
        qw_engine_forget(r.engine);
        qw_outcome o = rig_probe(&r, &d);
        CHECK(o.origin == QW_FROM_DISK && o.computed_tokens < RIG_MIN_GAIN);
        rig_stop(&r);
        check_sound(fs);
        dialogue_free(&d);
        memory_fs_free(fs);
    }
}

static void a_second_server_only_reads_until_the_first_has_gone(void **state) {
    memory_fs *fs = memory_fs_create();
    rig first = rig_make(fs);
    rig second = rig_make(fs);
    rig_start(&first);
    rig_start(&second);
    dialogue shared = {0};
    dialogue own = {0};
    dialogue_add_human(&shared, 300, 1);
    dialogue_add_human(&own, 300, 2);
    rig_probe(&first, &shared);
    qw_store_flush(first.store);
    size_t used = memory_fs_used(fs);
    CHECK(rig_probe(&second, &shared).cached_tokens == 300);
    qw_error err;
    CHECK(qw_store_clear(second.store, &err) == QW_BUSY);
    rig_probe(&second, &own);
    CHECK(!qw_store_is_healthy(second.store) && memory_fs_used(fs) == used);
    rig_stop(&first);
    rig_restart(&second);
    CHECK(rig_probe(&second, &own).cached_tokens == 300);
    rig_stop(&second);
    dialogue_free(&shared);
    dialogue_free(&own);
    memory_fs_free(fs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_one_call_may_fail),
        cmocka_unit_test(the_power_may_fail_at_any_call),
        cmocka_unit_test(a_power_cut_loses_at_most_an_interval),
        cmocka_unit_test(damaged_files_cost_only_time),
        cmocka_unit_test(what_an_outage_missed_is_saved_afterwards),
        cmocka_unit_test(a_second_server_only_reads_until_the_first_has_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
