/* Clearing a folder that other processes are using, without a lock.
 *
 * A clear creates RUNNING, removes the files, renews DONE and removes RUNNING. A process starts a
 * new epoch when it sees DONE change. A writer creates its temporary file, empty, and only then
 * checks that RUNNING is absent and that its epoch is current. So if it goes on to write, the file
 * existed before the clear began, and the clear removes it under one name or the other.
 *
 * Both markers are empty folders. They can be made and checked without a file descriptor, and
 * making them never overwrites someone's file. */
#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "store/private.h"

#define RUNNING "clear.running"
#define DONE "clear.done"
#define COARSEST_MTIME_NS (2 * (uint64_t)QW_NS_PER_SECOND) /* FAT's. */

/* A rename can hide a file from one pass, and a file is renamed at most twice: from its temporary
 * name, and into quarantine. */
enum { REMOVAL_PASSES = 3, MAX_TRIES = 8 };

static void add_if_checkpoint_name(void *files, const char *name) {
    qw_checkpoint_name parsed;
    if (qw_parse_checkpoint_name(name, &parsed))
        QW_PUSH((qw_stored_files *)files,
                qw_file_in_stage(qw_checkpoint_file(parsed.id, parsed.part, 0), parsed.stage));
}

static int first_of(int failure, int later_failure) {
    return failure ? failure : later_failure;
}

/* Removes all that it can, and returns the first errno. */
static int remove_files(qw_dir dir) {
    int failure = 0;
    for (size_t pass = 0; pass < REMOVAL_PASSES; pass++) {
        qw_stored_files files = {0};
        failure = first_of(failure, dir.fs->list(dir.fs, dir.path, add_if_checkpoint_name, &files));
        failure = first_of(failure, qw_dir_remove_all(dir, &files));
        failure = first_of(failure, qw_list_record_files(dir, &files));
        for (size_t i = 0; i < files.count; i++)
            failure = first_of(failure, qw_remove_record_file(dir, files.items[i].name));
        free(files.items);
    }
    /* Or a power cut could bring the files back. */
    char *records = qw_dir_path(dir, QW_RECORDS_DIR);
    int records_failure = dir.fs->sync_dir(dir.fs, records);
    free(records);
    if (records_failure != ENOENT && records_failure != ENOTDIR)
        failure = first_of(failure, records_failure);
    return first_of(failure, dir.fs->sync_dir(dir.fs, dir.path));
}

/* Gives DONE a new modification time. */
static int renew_marker(qw_dir dir) {
    qw_file_info before = {0};
    qw_file_info after = {0};
    qw_dir_stat(dir, DONE, &before);
    /* Only its owner may set the time, and the last clear may have run under sudo. */
    qw_dir_remove_dir(dir, DONE);
    int failure = qw_dir_make_dir(dir, DONE);
    if (!failure) failure = qw_dir_touch(dir, DONE, qw_wall_ns());
    if (!failure) failure = qw_dir_stat(dir, DONE, &after);
    if (!failure && after.modified_ns == before.modified_ns)
        failure = qw_dir_touch(dir, DONE, before.modified_ns + COARSEST_MTIME_NS);
    return failure;
}

/* RUNNING must exist. ENOENT if another process got in the way, or ended the clear first. Files
 * that cannot be removed are reported, but do not keep the folder from being used. */
static int complete_clear(qw_dir dir) {
    int removal_failure = remove_files(dir);
    int failure = renew_marker(dir);
    if (!failure) failure = qw_dir_remove_dir(dir, RUNNING);
    return first_of(failure, removal_failure);
}

int qw_clear_folder(qw_dir dir) {
    /* Even a folder that was deleted needs the marker, for a server that is still running. */
    int failure = dir.fs->make_dir(dir.fs, dir.path);
    if (failure) return failure;
    for (size_t tries = 0; tries < MAX_TRIES; tries++) {
        failure = qw_dir_make_dir(dir, RUNNING);
        if (failure) { /* A full disk has room for it once the files are gone. */
            remove_files(dir);
            failure = qw_dir_make_dir(dir, RUNNING);
        }
        if (!failure) failure = complete_clear(dir);
        if (failure != ENOENT) break;
    }
    return failure;
}

int qw_finish_clear(qw_dir dir) {
    qw_file_info info;
    int failure = qw_dir_stat(dir, RUNNING, &info);
    if (!failure && !info.is_regular) failure = complete_clear(dir);
    return failure == ENOENT ? 0 : failure;
}

void qw_clear_state_init(qw_clear_state *state) {
    *state = (qw_clear_state){0};
    pthread_mutex_init(&state->lock, NULL);
}

void qw_clear_state_free(qw_clear_state *state) {
    pthread_mutex_destroy(&state->lock);
}

/* Starts a new epoch if DONE has changed. An absent marker is no change, as the disk may only be
 * unplugged. Returns the errno if the marker could not be checked. */
static int follow_marker(qw_store *store) {
    qw_clear_state *state = &store->clear;
    qw_file_info marker;
    pthread_mutex_lock(&state->lock);
    int failure = qw_dir_stat(store->own->dir, DONE, &marker);
    if (!failure && marker.modified_ns != state->cleared_ns) {
        state->cleared_ns = marker.modified_ns;
        for (size_t i = 1; i < store->folder_count; i++)
            qw_folder_hide_until(&store->folders[i], marker.modified_ns);
        qw_folder_start_epoch(store->own);
    }
    pthread_mutex_unlock(&state->lock);
    return failure == ENOENT ? 0 : failure;
}

qw_epoch qw_store_known_epoch(qw_store *store) {
    return store ? atomic_load(&store->own->epoch) : 1;
}

qw_epoch qw_store_epoch(qw_store *store) {
    if (store) follow_marker(store);
    return qw_store_known_epoch(store);
}

int qw_store_check_epoch(qw_store *store, qw_epoch epoch) {
    /* In this order: if RUNNING is absent because the clear is over, DONE has changed by now. */
    qw_file_info info;
    int failure = qw_dir_stat(store->own->dir, RUNNING, &info);
    if (!failure && !info.is_regular) return ECANCELED;
    if (failure == ENOENT || !failure) failure = follow_marker(store);
    return qw_store_known_epoch(store) == epoch ? failure : ECANCELED;
}
