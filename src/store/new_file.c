/* Writing one file so that it is whole or absent. */
#include <stdlib.h>

#include "store/private.h"

qw_new_file qw_new_file_begin(qw_store *store, const qw_header *header, qw_part part) {
    qw_new_file f = {store->fs, qw_store_part_path(store, header->about.id, part)};
    f.temporary = qw_format("%s.tmp", f.path);
    f.failure = f.fs->open(f.fs, f.temporary, QW_OPEN_REPLACE, &f.file);
    f.opened = !f.failure;
    qw_new_file_append(&f, header, sizeof *header);
    return f;
}

void qw_new_file_append(qw_new_file *f, const void *data, size_t size) {
    if (!f->failure) f->failure = f->fs->append(f->fs, f->file, data, size);
}

/* Sync first, or a power cut can leave a named but empty file. */
int qw_new_file_end(qw_new_file *f, bool keep, uint64_t used_ns) {
    const qw_fs *fs = f->fs;
    if (keep && !f->failure) fs->touch(fs, f->temporary, used_ns);
    if (keep && !f->failure) f->failure = fs->sync(fs, f->file);
    if (f->opened) fs->close(fs, f->file);
    if (keep && !f->failure) f->failure = fs->rename(fs, f->temporary, f->path);
    if (f->opened && (!keep || f->failure)) fs->remove(fs, f->temporary);
    free(f->temporary);
    free(f->path);
    return f->failure;
}
