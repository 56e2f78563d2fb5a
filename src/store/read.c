/* Reading and checking one file, and what follows when that fails. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "store/read.h"

/* Large enough that one read keeps the disk's queue full. */
#define SLICE_BYTES (16 * QW_MIB - 2 * QW_FS_BLOCK_BYTES)

static qw_status read_failure(int failure, qw_error *err) {
    if (failure == ENODATA) return QW_FAIL(err, QW_CORRUPT, "it is cut short");
    return QW_FAIL(err, failure == ENOENT ? QW_NOT_FOUND : QW_IO, "%s", strerror(failure));
}

qw_status qw_store_open_file(qw_store *store, qw_digest id, qw_part part, int *file,
                             qw_header *header, qw_file_info *info, qw_error *err) {
    const qw_fs *fs = store->fs;
    char *path = qw_store_part_path(store, id, part);
    int failure = fs->stat(fs, path, info);
    if (!failure) failure = fs->open(fs, path, QW_OPEN_READ, file);
    free(path);
    if (failure) return read_failure(failure, err);
    failure = fs->read(fs, *file, 0, header, sizeof *header);
    qw_status st = failure ? read_failure(failure, err) : qw_header_check(header, part, id, err);
    if (st == QW_OK && info->size != qw_header_offset(header, header->section_count))
        st = QW_FAIL(err, QW_CORRUPT, "it has %zu bytes instead of %zu", info->size,
                     qw_header_offset(header, header->section_count));
    if (st != QW_OK) fs->close(fs, *file);
    return st;
}

static qw_status check_sum(const qw_section *section, qw_digest sum, qw_error *err) {
    if (qw_digest_equal(sum, section->checksum)) return QW_OK;
    return QW_FAIL(err, QW_CORRUPT, "its %.4s section fails its checksum",
                   (const char *)&section->tag);
}

qw_status qw_store_read_section(qw_store *store, int file, const qw_header *header, size_t index,
                                void *out, qw_error *err) {
    const qw_section *section = &header->sections[index];
    int failure =
        store->fs->read(store->fs, file, qw_header_offset(header, index), out, section->size);
    if (failure) return read_failure(failure, err);
    return check_sum(section, qw_checksum(out, section->size, 0), err);
}

static void quarantine(qw_store *store, const qw_stored_file *file) {
    qw_stored_file bad = {0};
    snprintf(bad.name, sizeof bad.name, "%.40s.bad", file->name);
    char *from = qw_store_path(store, file->name);
    char *to = qw_store_path(store, bad.name);
    qw_file_info info = {0};
    bool moved =
        store->fs->rename(store->fs, from, to) == 0 && store->fs->stat(store->fs, to, &info) == 0;
    bad.bytes = info.size;
    pthread_mutex_lock(&store->lock);
    if (moved) QW_PUSH(&store->junk, bad);
    store->scan_failed |= !moved;
    store->stats.held_bytes += bad.bytes;
    store->stats.quarantined_bytes += bad.bytes;
    pthread_mutex_unlock(&store->lock);
    free(to);
    free(from);
}

void qw_store_note_failure(qw_store *store, qw_digest id, qw_part part, qw_status status,
                           qw_error *err) {
    bool gone = status == QW_NOT_FOUND || status == QW_CORRUPT;
    pthread_mutex_lock(&store->lock);
    bool may_change = store->may_change;
    qw_node *node = qw_index_find(&store->index, id);
    if (node) node->avoided[part] = store->epoch;
    if (node && gone) qw_store_forget(store, node, part);
    store->stats.damaged_files += status == QW_CORRUPT;
    store->stats.unreadable_files += !gone;
    /* It may only have been out of reach for a moment. */
    store->scan_failed |= status == QW_NOT_FOUND;
    pthread_mutex_unlock(&store->lock);

    qw_stored_file file = qw_store_file(id, part, 0);
    if (status == QW_CORRUPT && may_change) quarantine(store, &file);
    if (status == QW_CORRUPT && may_change)
        qw_error_prefix(err, "quarantined %s", file.name);
    else if (status == QW_CORRUPT)
        qw_error_prefix(err, "ignoring %s in %s", file.name, store->config.dir);
    else
        qw_error_prefix(err, "cannot read %s", file.name);
    if (status != QW_NOT_FOUND) qw_store_complain(store, err);
}

/* A file, or the same bytes while they are still in the queue. */
typedef struct {
    qw_store *store;
    qw_pending *pending;
    qw_part part;
    int file;
    qw_header header;
    qw_buf scratch; /* For a sink that lends nothing. */
} source;

static qw_status open_source(qw_store *store, qw_digest id, qw_part part, source *out,
                             qw_error *err) {
    *out = (source){.store = store, .part = part};
    pthread_mutex_lock(&store->lock);
    const qw_node *node = qw_index_find(&store->index, id);
    out->pending = node ? node->pending : NULL;
    if (out->pending) out->pending->references++;
    pthread_mutex_unlock(&store->lock);
    if (out->pending) {
        out->header = out->pending->headers[part];
        return QW_OK;
    }
    qw_file_info info;
    return qw_store_open_file(store, id, part, &out->file, &out->header, &info, err);
}

static void close_source(source *s) {
    qw_buf_free(&s->scratch);
    if (s->pending)
        qw_pending_release(s->store, s->pending);
    else
        s->store->fs->close(s->store->fs, s->file);
}

/* Reads the blocks around part of a section into `buffer`, and sets *data to where that part
 * starts. */
static int read_source(source *s, size_t index, size_t offset, size_t size, char *buffer,
                       const void **data) {
    if (s->pending) {
        *data = memcpy(buffer, (const char *)s->pending->sections[s->part][index] + offset, size);
        return 0;
    }
    size_t at = qw_header_offset(&s->header, index) + offset;
    size_t first = at - at % QW_FS_BLOCK_BYTES;
    size_t end = qw_min(qw_round_up(at + size, QW_FS_BLOCK_BYTES),
                        qw_header_offset(&s->header, s->header.section_count));
    *data = buffer + (at - first);
    return s->store->fs->read(s->store->fs, s->file, first, buffer, end - first);
}

static char *borrow(source *s, const qw_slice_sink *sink, size_t size) {
    if (sink->lend) return sink->lend(sink->context, size);
    qw_buf_truncate(&s->scratch, 0);
    return qw_buf_extend(&s->scratch, size);
}

static qw_status stream_section(source *s, size_t index, const qw_slice_sink *sink, qw_error *err) {
    const qw_section *section = &s->header.sections[index];
    size_t step = qw_max(SLICE_BYTES / section->unit_bytes, 1) * section->unit_bytes;
    qw_async_checksum *sum = qw_async_checksum_begin(sink->alternates && section->size > step);
    int failure = 0;
    for (size_t offset = 0; offset < section->size && !failure; offset += step) {
        size_t size = qw_min(step, section->size - offset);
        char *buffer = borrow(s, sink, size + 2 * QW_FS_BLOCK_BYTES);
        qw_slice slice = {section->tag, offset, size, NULL};
        failure = buffer ? read_source(s, index, offset, size, buffer, &slice.data) : ENOMEM;
        if (failure) break;
        qw_async_checksum_wait(sum); /* The buffer before this one may be lent next. */
        qw_async_checksum_add(sum, slice.data, size);
        if (sink->filled) sink->filled(sink->context, &slice);
    }
    qw_digest digest = qw_async_checksum_end(sum);
    return failure ? read_failure(failure, err) : check_sum(section, digest, err);
}

/* The id covers the segment's digest of its snapshot, and that covers the snapshot's checksums. */
static qw_status check_pairing(const source *s, qw_error *err) {
    pthread_mutex_lock(&s->store->lock);
    const qw_node *node = qw_index_find(&s->store->index, s->header.about.id);
    bool known = node != NULL;
    bool paired =
        known && qw_digest_equal(node->about.snapshot_digest, s->header.about.snapshot_digest);
    pthread_mutex_unlock(&s->store->lock);
    if (!known) return QW_FAIL(err, QW_NOT_FOUND, "it was evicted");
    return paired ? QW_OK : QW_FAIL(err, QW_CORRUPT, "it does not belong to its segment");
}

qw_status qw_store_stream(qw_store *store, qw_digest id, qw_part part, size_t first_section,
                          size_t end_section, const qw_slice_sink *sink, qw_error *err) {
    source s;
    store = qw_store_holder(store, id, part);
    qw_status st = open_source(store, id, part, &s, err);
    if (st == QW_OK) {
        st = check_pairing(&s, err);
        if (st == QW_OK && sink->opened) sink->opened(sink->context, &s.header);
        end_section = qw_min(end_section, s.header.section_count);
        for (size_t i = first_section; i < end_section && st == QW_OK; i++)
            st = stream_section(&s, i, sink, err);
        close_source(&s);
    }
    if (st != QW_OK) qw_store_note_failure(store, id, part, st, err);
    return st;
}

void qw_store_expect(qw_store *store, const qw_checkpoint *segments, size_t count) {
    const qw_fs *fs = store->fs;
    for (const qw_checkpoint *c = segments; c < segments + count; c++) {
        char *path =
            qw_store_part_path(qw_store_holder(store, c->id, QW_SEGMENT), c->id, QW_SEGMENT);
        int file = 0;
        int failure = fs->open(fs, path, QW_OPEN_READ, &file);
        free(path);
        if (failure) continue; /* It may still be in the queue; if not, the read will say why. */
        fs->prefetch(fs, file, 0,
                     sizeof(qw_header) +
                         qw_anchors_between(c->first_byte, c->end_byte) * sizeof(uint64_t) +
                         (c->end_token - c->first_token) * sizeof(qw_token));
        /* Direct reads leave the last, partial block to the page cache. */
        fs->prefetch(fs, file, c->segment_bytes - 1, 1);
        fs->close(fs, file);
    }
}

static void keep_tokens(void *tokens, const qw_slice *slice) {
    if (slice->tag == QW_TAG_TOKENS)
        qw_tokens_append(tokens, slice->data, slice->size / sizeof(qw_token));
}

qw_status qw_store_read_tokens(qw_store *store, qw_digest id, qw_tokens *out, qw_error *err) {
    return qw_store_stream(store, id, QW_SEGMENT, 0, QW_FIRST_PAYLOAD,
                           &(qw_slice_sink){.filled = keep_tokens, .context = out}, err);
}
