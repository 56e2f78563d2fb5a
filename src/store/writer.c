/* The thread that takes checkpoints from the queue and writes them. */
#include <errno.h>
#include <stdlib.h>
#include <time.h>

#include "store/private.h"

/* A burst of connections can take every file descriptor for a moment. The checkpoint may be of a
 * conversation that has left memory, so it is worth waiting a second for one. */
enum { DESCRIPTOR_TRIES = 50, DESCRIPTOR_PAUSE_NS = 20 * 1000 * 1000 };

/* The size of a file that should be written now, or 0. A parent's segment is written before its
 * children, so one that is not on disk has failed, and then nothing could match the child. */
static size_t bytes_to_write(qw_store *store, const qw_pending *file, uint64_t *used_ns) {
    if (!file) return 0;
    pthread_mutex_lock(&store->own->lock);
    const qw_node *node = qw_queue_node_of(store, file);
    const qw_node *parent = node ? qw_index_parent(&store->own->index, node) : NULL;
    bool rooted = parent ? parent->state.on_disk[QW_SEGMENT] : node && node->about.first_token == 0;
    bool needed = rooted && !node->state.on_disk[file->part];
    if (needed && used_ns) *used_ns = node->state.used_ns;
    pthread_mutex_unlock(&store->own->lock);
    return needed ? qw_header_file_bytes(&file->header) : 0;
}

static int write_file(qw_store *store, const qw_pending *file, qw_epoch epoch) {
    uint64_t used_ns = 0;
    size_t bytes = bytes_to_write(store, file, &used_ns);
    if (!file || bytes == 0) return 0;
    qw_new_file out = qw_new_checkpoint_file(store, epoch, &file->header, file->part);
    for (size_t i = 0; i < file->header.section_count; i++)
        qw_new_file_append(&out, file->sections[i], file->header.sections[i].size);
    qw_new_file_sync(&out, used_ns); /* Or a power cut can leave a named but empty file. */
    int failure = qw_new_file_commit(&out);
    if (failure) return failure;

    qw_folder *own = store->own;
    qw_folder_count_written(own, bytes);
    qw_stored_files removals = {0};
    pthread_mutex_lock(&own->lock);
    qw_node *node = qw_queue_node_of(store, file);
    if (node)
        qw_folder_set_on_disk(own, node, file->part, true);
    else /* It was unparked or cleared meanwhile. */
        QW_PUSH(&removals, out.final);
    pthread_mutex_unlock(&own->lock);
    qw_folder_remove_files(own, &removals);
    return 0;
}

static int write_files(qw_store *store, const qw_queued_write *write) {
    qw_dir dir = store->own->dir;
    int failure = write_file(store, write->files[QW_SEGMENT], write->epoch);
    if (!failure) failure = write_file(store, write->files[QW_SNAPSHOT], write->epoch);
    return failure ? failure : dir.fs->sync_dir(dir.fs, dir.path);
}

static int write_files_patiently(qw_store *store, const qw_queued_write *write) {
    size_t tries = qw_store_is_healthy(store) ? DESCRIPTOR_TRIES : 1;
    int failure = write_files(store, write);
    while ((failure == EMFILE || failure == ENFILE) && --tries > 0) {
        nanosleep(&(struct timespec){0, DESCRIPTOR_PAUSE_NS}, NULL);
        failure = write_files(store, write);
    }
    return failure;
}

/* QW_CANCELLED if there was nothing to write, or no right to. */
static qw_status write_checkpoint(qw_store *store, const qw_queued_write *write, qw_error *err) {
    const qw_pending *segment = write->files[QW_SEGMENT];
    const qw_pending *snapshot = write->files[QW_SNAPSHOT];
    if (write->epoch != qw_store_known_epoch(store)) return QW_CANCELLED;
    if (!qw_store_is_attached(store)) {
        qw_store_attach(store);
        if (!qw_store_is_attached(store)) return QW_CANCELLED;
    }
    QW_TRY(qw_write_status(qw_finish_clear(store->own->dir), err));
    if (segment) QW_TRY(qw_store_copy_ancestors(store, write->epoch, &segment->header.about, err));
    size_t bytes = bytes_to_write(store, segment, NULL) + bytes_to_write(store, snapshot, NULL);
    if (bytes == 0) return QW_CANCELLED;
    QW_TRY(qw_folder_make_room(store->own, bytes, err));
    return qw_write_status(write_files_patiently(store, write), err);
}

/* A segment's modification time is its last use. */
static void save_last_use(qw_folder *folder, qw_digest id) {
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, id);
    uint64_t used_ns = node && node->state.on_disk[QW_SEGMENT] ? node->state.used_ns : 0;
    pthread_mutex_unlock(&folder->lock);
    if (used_ns) qw_dir_touch(folder->dir, qw_checkpoint_file(id, QW_SEGMENT, 0).name, used_ns);
}

static void do_chores(qw_store *store, qw_chores *chores) {
    qw_folder_remove_files(store->own, &chores->removals);
    for (size_t i = 0; i < chores->touched.count; i++)
        save_last_use(store->own, chores->touched.items[i]);
    free(chores->touched.items);
    if (chores->attach) qw_store_attach_if_needed(store, false);
}

void *qw_store_run_writer(void *argument) {
    qw_store *store = argument;
    qw_chores chores;
    qw_queued_write write;
    while (qw_queue_take(store, &chores, &write)) {
        do_chores(store, &chores);
        qw_error err;
        pthread_mutex_lock(&store->own->disk_lock);
        qw_queue_finish(store, &write, write_checkpoint(store, &write, &err), &err);
        pthread_mutex_unlock(&store->own->disk_lock);
    }
    return NULL;
}
