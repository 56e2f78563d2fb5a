/* The lock file, which makes one process the folder's only writer. */
#include <errno.h>

#include "base/clock.h"
#include "base/log.h"
#include "store/private.h"

#define LOCK_NAME "lock"

bool qw_store_is_attached(qw_store *store) {
    qw_file_info info;
    return qw_dir_stat(store->own->dir, LOCK_NAME, &info) == 0 &&
           qw_folder_may_change(store->own) &&
           info.identity == atomic_load(&store->lock_file.identity);
}

void qw_store_detach(qw_store *store) {
    const qw_fs *fs = store->own->dir.fs;
    if (store->lock_file.is_open) fs->close(fs, store->lock_file.file);
    store->lock_file.is_open = false;
}

static int open_lock_file(qw_store *store) {
    qw_dir dir = store->own->dir;
    qw_file_info info = {0};
    qw_store_detach(store);
    int failure = dir.fs->make_dir(dir.fs, dir.path);
    if (!failure) failure = qw_dir_open(dir, LOCK_NAME, QW_OPEN_LOCK, &store->lock_file.file);
    store->lock_file.is_open = !failure;
    if (!failure) failure = qw_dir_stat(dir, LOCK_NAME, &info);
    atomic_store(&store->lock_file.identity, info.identity);
    return failure;
}

static void take_lock(qw_store *store) {
    qw_folder *own = store->own;
    bool was_read_only = !qw_folder_may_change(own);
    int failure = open_lock_file(store);
    qw_folder_set_may_change(own, !failure);
    if (!failure) {
        if (was_read_only && qw_folder_reset_warning(own))
            qw_log("cache: %s can be written again", own->dir.path);
        return;
    }
    qw_error warning;
    if (failure == EWOULDBLOCK)
        qw_error_set(&warning, "another process has locked %s, so this one runs read-only",
                     own->dir.path);
    else
        qw_error_set(&warning, "cannot write to %s (%s); running read-only and trying again later",
                     own->dir.path, strerror(failure));
    qw_folder_warn(own, &warning);
}

void qw_store_attach(qw_store *store) {
    if (!qw_store_is_attached(store)) take_lock(store);
    if (qw_folder_may_change(store->own)) qw_finish_clear(store->own->dir);
    qw_store_epoch(store); /* First, as a new epoch empties the index. */
    qw_folder_scan(store->own);
    atomic_store(&store->lock_file.next_try, qw_now() + store->config.retry_seconds);
}

void qw_store_attach_if_needed(qw_store *store, bool now) {
    qw_folder *own = store->own;
    bool attached = qw_store_is_attached(store);
    pthread_mutex_lock(&own->lock);
    bool just_lost = own->may_change && !attached;
    bool needed = !attached || own->needs_scan;
    pthread_mutex_unlock(&own->lock);
    bool due = now || just_lost || qw_now() >= atomic_load(&store->lock_file.next_try);
    if (!needed || !due) return;
    pthread_mutex_lock(&own->disk_lock);
    qw_store_attach(store);
    pthread_mutex_unlock(&own->disk_lock);
}
