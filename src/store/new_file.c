/* Writes a file under a temporary name and renames it, so that it is whole or absent. */
#include <errno.h>

#include "store/private.h"

qw_new_file qw_new_file_begin(qw_store *store, qw_epoch epoch, qw_stored_file temporary,
                              qw_stored_file final) {
    qw_new_file f = {store, epoch, temporary, final};
    f.failure = qw_dir_open(store->own->dir, temporary.name, QW_OPEN_REPLACE, &f.file);
    f.is_open = !f.failure;
    /* After the file exists and before it holds anything; clear.c says why. */
    if (!f.failure) f.failure = qw_store_check_epoch(store, epoch);
    return f;
}

qw_new_file qw_new_checkpoint_file(qw_store *store, qw_epoch epoch, const qw_header *header,
                                   qw_part part) {
    qw_stored_file final = qw_checkpoint_file(header->about.id, part, 0);
    qw_new_file f =
        qw_new_file_begin(store, epoch, qw_file_in_stage(final, QW_FILE_TEMPORARY), final);
    qw_new_file_append(&f, header, sizeof *header);
    return f;
}

void qw_new_file_append(qw_new_file *f, const void *data, size_t size) {
    const qw_fs *fs = f->store->own->dir.fs;
    if (!f->failure) f->failure = fs->append(fs, f->file, data, size);
}

void qw_new_file_sync(qw_new_file *f, uint64_t modified_ns) {
    if (f->failure) return;
    qw_dir dir = f->store->own->dir;
    qw_dir_touch(dir, f->temporary.name, modified_ns); /* It only orders eviction. */
    f->failure = dir.fs->sync(dir.fs, f->file);
}

void qw_new_file_abort(qw_new_file *f) {
    if (!f->is_open) return;
    qw_dir dir = f->store->own->dir;
    dir.fs->close(dir.fs, f->file);
    qw_dir_remove(dir, f->temporary.name);
}

int qw_new_file_commit(qw_new_file *f) {
    if (f->failure) {
        qw_new_file_abort(f);
        return f->failure;
    }
    qw_dir dir = f->store->own->dir;
    dir.fs->close(dir.fs, f->file);
    int failure = qw_dir_rename(dir, f->temporary.name, f->final.name);
    if (failure) qw_dir_remove(dir, f->temporary.name);
    /* A clear that removed the temporary file is no fault of the disk. */
    if (failure == ENOENT && qw_store_check_epoch(f->store, f->epoch) == ECANCELED)
        return ECANCELED;
    return failure;
}

qw_status qw_write_status(int failure, qw_error *err) {
    if (failure == ECANCELED) return QW_CANCELLED;
    return failure ? QW_FAIL(err, QW_IO, "%s", strerror(failure)) : QW_OK;
}
