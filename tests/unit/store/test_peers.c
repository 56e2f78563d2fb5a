/* Workers that read each other's stores, in one file system. */
#include <errno.h>

#include "support/rig.h"

static const char *const DIRS[] = {"/a", "/b", "/c"};

static rig worker(memory_fs *fs, size_t index) {
    rig r = rig_make(fs);
    r.store_config.dir = DIRS[index];
    r.store_config.read_dirs = DIRS;
    r.store_config.read_dir_count = QW_COUNT(DIRS);
    return r;
}

/* Of the names and bytes of every file in the folder. */
static uint64_t fingerprint(memory_fs *fs, const char *dir) {
    uint64_t sum = 0;
    for (const memory_name *name = fs->names.items; name < fs->names.items + fs->names.count;
         name++) {
        const memory_inode *inode = &fs->inodes.items[name->inode];
        if (!qw_str_starts(qw_str_of(name->path), dir)) continue;
        sum += qw_checksum(name->path, strlen(name->path), inode->modified_ns).words[0];
        sum += qw_checksum(qw_buf_str(&inode->bytes).data, inode->bytes.size, 0).words[0];
    }
    return sum;
}

static void turn(rig *r, dialogue *d, size_t tokens, size_t most_computed) {
    dialogue_add_human(d, tokens, d->tokens.count);
    CHECK(rig_ask(r, d, 5).computed_tokens <= most_computed);
}

static void a_conversation_moves_and_its_new_home_stands_alone(void **state) {
    memory_fs *fs = memory_fs_create();
    rig a = worker(fs, 0);
    rig b = worker(fs, 1);
    rig_start(&a);
    rig_start(&b); /* Before there is anything to see. */
    dialogue d = {0};
    turn(&a, &d, 1000, 1010);
    qw_store_put_record(a.store, 1, (qw_digest){{7, 7}}, QW_STR("a reply"));
    rig_stop(&a);
    uint64_t before = fingerprint(fs, "/a");

    turn(&b, &d, 10, 20);
    qw_store_flush(b.store);
    CHECK(qw_store_get_stats(b.store).written_bytes == 0);
    qw_buf record = {0};
    CHECK(qw_store_get_record(b.store, (qw_digest){{7, 7}}, &record) && record.size == 7);
    turn(&b, &d, 300, 310);
    rig_stop(&b);
    CHECK(fingerprint(fs, "/a") == before);

    b.store_config.read_dir_count = 0;
    rig_start(&b);
    turn(&b, &d, 10, 20);
    rig_stop(&b);
    qw_buf_free(&record);
    dialogue_free(&d);
    memory_fs_free(fs);
}

/* Each file in turn is short, wrong or absent, before the restore or between it and the copy. */
static void a_bad_file_of_a_peer_costs_only_time(void **state) {
    for (size_t round = 0, files = 1; round < 6 * files; round++) {
        memory_fs *fs = memory_fs_create();
        rig a = worker(fs, 0);
        rig b = worker(fs, 1);
        dialogue d = {0};
        rig_start(&a);
        turn(&a, &d, 500, 510);
        rig_stop(&a);
        size_t segments = memory_fs_count(fs, ".seg");
        files = segments + memory_fs_count(fs, ".snap");
        size_t file = round / 6;
        memory_name name = *(file < segments ? memory_fs_file(fs, ".seg", file)
                                             : memory_fs_file(fs, ".snap", file - segments));
        rig_start(&b);
        if (round % 2) turn(&b, &d, 10, 20);
        qw_store_flush(b.store);
        qw_buf *bytes = &fs->inodes.items[name.inode].bytes;
        if (round / 2 % 3 == 0) qw_buf_truncate(bytes, bytes->size / 2);
        if (round / 2 % 3 == 1) bytes->data[bytes->size - 1] ^= 1;
        if (round / 2 % 3 == 2) CHECK(fs->fs.remove(&fs->fs, name.path) == 0);
        uint64_t before = fingerprint(fs, "/a");
        turn(&b, &d, 300, round % 2 ? 310 : 820);
        qw_store_flush(b.store);
        rig_stop(&b);
        CHECK(fingerprint(fs, "/a") == before && memory_fs_count(fs, ".bad") == 0);
        b.store_config.read_dir_count = 0;
        rig_start(&b);
        turn(&b, &d, 10, 20);
        rig_stop(&b);
        dialogue_free(&d);
        memory_fs_free(fs);
    }
}

/* Conversations hop between three workers that restart, evict, clear and meet errors. */
static void every_answer_equals_a_cold_run(void **state) {
    enum { WORKERS = QW_COUNT(DIRS), ROUNDS = 400 };
    memory_fs *fs = memory_fs_create();
    rig rigs[WORKERS];
    dialogue dialogues[4] = {0};
    uint64_t seed = 1;
    size_t hits = 0;
    for (size_t i = 0; i < WORKERS; i++) {
        rigs[i] = worker(fs, i);
        rigs[i].store_config.limits.max_bytes = 600 * QW_KIB;
        rig_start(&rigs[i]);
    }
    for (size_t round = 0; round < ROUNDS; round++) {
        rig *r = &rigs[random_below(&seed, WORKERS)];
        dialogue *d = &dialogues[random_below(&seed, QW_COUNT(dialogues))];
        if (d->tokens.count > 1500) dialogue_free(d);
        dialogue_add_human(d, 1 + random_below(&seed, 200), round);
        hits += rig_ask(r, d, 3).origin == QW_FROM_DISK;
        qw_error err;
        size_t event = random_below(&seed, 40);
        if (event == 0) rig_restart(r);
        if (event == 1 && qw_store_clear(r->store, &err) != QW_OK) continue;
        pthread_mutex_lock(&fs->lock);
        if (event == 2) fs->fail_to = (fs->fail_from = fs->calls + random_below(&seed, 60)) + 20;
        fs->failure = round % 2 ? EIO : ENOENT;
        pthread_mutex_unlock(&fs->lock);
    }
    for (size_t i = 0; i < WORKERS; i++) rig_stop(&rigs[i]);
    CHECK(hits > ROUNDS / 3 && fs->open_files == 0 && memory_fs_count(fs, ".bad") == 0);
    for (size_t i = 0; i < QW_COUNT(dialogues); i++) dialogue_free(&dialogues[i]);
    memory_fs_free(fs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_conversation_moves_and_its_new_home_stands_alone),
        cmocka_unit_test(a_bad_file_of_a_peer_costs_only_time),
        cmocka_unit_test(every_answer_equals_a_cold_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
