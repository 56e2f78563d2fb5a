/* A store with one checkpoint that the input has changed. Its checksums and its id are made right
 * again, or nothing but those would ever be tested. */
#include "fuzz.h"
#include "support/rig.h"

static memory_inode *inode_of(memory_fs *fs, const memory_name *name) {
    return &fs->inodes.items[name->inode];
}

/* Fits the file to its header, as far as that is small. */
static qw_header mend(qw_buf *file, qw_str changes) {
    qw_header header;
    for (size_t i = 0; i < qw_min(changes.size, file->size); i++)
        file->data[i] = (char)(file->data[i] ^ changes.data[i]);
    memcpy(&header, file->data, sizeof header);
    header.section_count %= QW_MAX_SECTIONS + 1;
    for (size_t i = 0, at = sizeof header; i < header.section_count;
         at += header.sections[i++].size) {
        size_t size = header.sections[i].size;
        if (size > QW_MIB) return header;
        size_t missing = qw_max(at + size, file->size) - file->size;
        memset(qw_buf_extend(file, missing), 0, missing);
        header.sections[i].checksum = qw_checksum(file->data + at, size, 0);
    }
    qw_buf_truncate(file, qw_header_offset(&header, header.section_count));
    return header;
}

static void rewrite(memory_fs *fs, memory_name *name, qw_header header, qw_part part) {
    qw_header_seal(&header, part);
    memcpy(inode_of(fs, name)->bytes.data, &header, sizeof header);
    memcpy(strrchr(name->path, '/') + 1, qw_digest_hex(header.about.id).text, 32);
}

/* The first half of the input changes the segment, and the second the snapshot. */
static void change_last(memory_fs *fs, qw_str input) {
    memory_name *segment = memory_fs_file(fs, ".seg", memory_fs_count(fs, ".seg") - 1);
    memory_name *snapshot = memory_fs_file(fs, ".snap", memory_fs_count(fs, ".snap") - 1);
    qw_header own = mend(&inode_of(fs, segment)->bytes, qw_str_slice(input, 0, input.size / 2));
    qw_header state = mend(&inode_of(fs, snapshot)->bytes, qw_str_from(input, input.size / 2));
    own.about.snapshot_digest = state.about.snapshot_digest = qw_header_section_digest(&state);
    own.about.id = state.about.id = qw_header_id(&own);
    rewrite(fs, segment, own, QW_SEGMENT);
    rewrite(fs, snapshot, state, QW_SNAPSHOT);
}

void fuzz_checkpoint(qw_str input) {
    memory_fs *fs = memory_fs_create();
    rig r = rig_make(fs);
    r.unchecked = true;
    r.engine_config.drafting = (qw_drafting){.mtp = true};
    r.engine_config.policy = (qw_save_policy){24, 8, input.size % 2 ? 4 : 16};
    dialogue d = {0};
    dialogue_add(&d, 40, 1);
    rig_start(&r);
    ask a = {0};
    CHECK(rig_submit(&r, &d, &a) == QW_OK && rig_finish(&r, &a, &d).status == QW_OK);
    rig_stop(&r);
    change_last(fs, input);
    rig_start(&r);
    dialogue_add(&d, 30, 2);
    rig_ask(&r, &d, 1);
    qw_store_flush(r.store);
    qw_store_verify(r.store, (qw_progress){0});
    qw_store_set_limits(r.store, (qw_store_limits){16 * QW_KIB, 0.5});
    rig_stop(&r);
    dialogue_free(&d);
    memory_fs_free(fs);
}
