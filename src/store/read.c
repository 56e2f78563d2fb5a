/* Reads and verifies one file of a checkpoint. */
#include <errno.h>
#include <stdlib.h>

#include "store/private.h"

/* Large enough that one read keeps the disk's queue full. */
#define SLICE_BYTES (16 * QW_MIB - 2 * QW_FS_BLOCK_BYTES)

static qw_status read_failure(int failure, qw_error *err) {
    if (failure == ENODATA) return QW_FAIL(err, QW_CORRUPT, "it is cut short");
    return QW_FAIL(err, failure == ENOENT ? QW_NOT_FOUND : QW_IO, "%s", strerror(failure));
}

/* Opens a file and verifies its header and size. The caller closes *file on success. */
static qw_status open_file(qw_dir dir, qw_digest id, qw_part part, int *file, qw_header *header,
                           qw_file_info *info, qw_error *err) {
    const qw_fs *fs = dir.fs;
    qw_stored_file stored = qw_checkpoint_file(id, part, 0);
    int failure = qw_dir_stat(dir, stored.name, info);
    if (!failure) failure = qw_dir_open(dir, stored.name, QW_OPEN_READ, file);
    if (failure) return read_failure(failure, err);
    failure = fs->read(fs, *file, 0, header, sizeof *header);
    qw_status st = failure ? read_failure(failure, err) : qw_header_check(header, part, id, err);
    if (st == QW_OK && info->size != qw_header_file_bytes(header))
        st = QW_FAIL(err, QW_CORRUPT, "it has %zu bytes instead of %zu", info->size,
                     qw_header_file_bytes(header));
    if (st != QW_OK) fs->close(fs, *file);
    return st;
}

static qw_status check_sum(const qw_section *section, qw_digest sum, qw_error *err) {
    if (qw_digest_equal(sum, section->checksum)) return QW_OK;
    return QW_FAIL(err, QW_CORRUPT, "its %.4s section fails its checksum",
                   (const char *)&section->tag);
}

qw_status qw_read_segment_head(qw_dir dir, qw_digest id, qw_header *header, uint64_t **anchors,
                               qw_file_info *info, qw_error *err) {
    int file = 0;
    *anchors = NULL;
    QW_TRY(open_file(dir, id, QW_SEGMENT, &file, header, info, err));
    const qw_section *section = &header->sections[QW_SECTION_ANCHORS];
    *anchors = qw_alloc(section->size, 1);
    int failure = dir.fs->read(dir.fs, file, qw_header_offset(header, QW_SECTION_ANCHORS), *anchors,
                               section->size);
    dir.fs->close(dir.fs, file);
    if (failure) return read_failure(failure, err);
    return check_sum(section, qw_checksum(*anchors, section->size, 0), err);
}

static bool offers(qw_folder *folder, qw_digest id, qw_part part) {
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, id);
    bool found = node && qw_folder_can_read(folder, node, part) &&
                 (part == QW_SEGMENT || qw_node_has_snapshot(node));
    pthread_mutex_unlock(&folder->lock);
    return found;
}

qw_folder *qw_store_folder_with(qw_store *store, qw_digest id, qw_part part) {
    for (size_t i = 0; i < store->folder_count; i++)
        if (offers(&store->folders[i], id, part)) return &store->folders[i];
    return store->own;
}

/* A file on disk, or a pending one. */
typedef struct {
    qw_folder *folder;
    qw_pending *pending;
    int file;
    qw_header header;
    qw_buf scratch; /* For a sink that has no buffers. */
} source;

static qw_status open_source(qw_folder *folder, qw_digest id, qw_part part, source *out,
                             qw_error *err) {
    *out = (source){.folder = folder};
    pthread_mutex_lock(&folder->lock);
    const qw_node *node = qw_index_find(&folder->index, id);
    if (node) out->pending = qw_pending_retain(node->state.pending[part]);
    pthread_mutex_unlock(&folder->lock);
    if (out->pending) {
        out->header = out->pending->header;
        return QW_OK;
    }
    qw_file_info info;
    return open_file(folder->dir, id, part, &out->file, &out->header, &info, err);
}

static void close_source(source *s) {
    qw_buf_free(&s->scratch);
    if (s->pending)
        qw_pending_release(s->pending);
    else
        s->folder->dir.fs->close(s->folder->dir.fs, s->file);
}

/* Reads the blocks around part of a section into `buffer`, and sets *data to where that part
 * starts. */
static int read_source(source *s, size_t index, size_t offset, size_t size, char *buffer,
                       const void **data) {
    if (s->pending) {
        *data = memcpy(buffer, (const char *)s->pending->sections[index] + offset, size);
        return 0;
    }
    size_t at = qw_header_offset(&s->header, index) + offset;
    size_t first = at - at % QW_FS_BLOCK_BYTES;
    size_t end =
        qw_min(qw_round_up(at + size, QW_FS_BLOCK_BYTES), qw_header_file_bytes(&s->header));
    *data = buffer + (at - first);
    return s->folder->dir.fs->read(s->folder->dir.fs, s->file, first, buffer, end - first);
}

static char *get_buffer(source *s, const qw_slice_sink *sink, size_t size) {
    if (sink->get_buffer) return sink->get_buffer(sink->context, size);
    qw_buf_truncate(&s->scratch, 0);
    return qw_buf_extend(&s->scratch, size);
}

static qw_status stream_section(source *s, size_t index, const qw_slice_sink *sink, qw_error *err) {
    const qw_section *section = &s->header.sections[index];
    size_t slice_bytes = qw_max(SLICE_BYTES / section->unit_bytes, 1) * section->unit_bytes;
    qw_async_checksum *sum =
        qw_async_checksum_begin(sink->alternates && section->size > slice_bytes);
    int failure = 0;
    for (size_t offset = 0; offset < section->size && !failure; offset += slice_bytes) {
        size_t size = qw_min(slice_bytes, section->size - offset);
        char *buffer = get_buffer(s, sink, size + 2 * QW_FS_BLOCK_BYTES);
        qw_slice slice = {section->tag, offset, size, NULL};
        failure = buffer ? read_source(s, index, offset, size, buffer, &slice.data) : ENOMEM;
        if (failure) break;
        qw_async_checksum_wait(sum); /* The previous buffer may be reused next. */
        qw_async_checksum_add(sum, slice.data, size);
        if (sink->filled) sink->filled(sink->context, &slice);
    }
    qw_digest digest = qw_async_checksum_end(sum);
    return failure ? read_failure(failure, err) : check_sum(section, digest, err);
}

/* A snapshot's own header does not prove its id. The segment's does, and holds the snapshot's
 * digest. */
static qw_status check_pairing(const source *s, qw_error *err) {
    pthread_mutex_lock(&s->folder->lock);
    const qw_node *node = qw_index_find(&s->folder->index, s->header.about.id);
    bool known = node != NULL;
    bool paired =
        known && qw_digest_equal(node->about.snapshot_digest, s->header.about.snapshot_digest);
    pthread_mutex_unlock(&s->folder->lock);
    if (!known) return QW_FAIL(err, QW_NOT_FOUND, "it was evicted");
    return paired ? QW_OK : QW_FAIL(err, QW_CORRUPT, "it does not belong to its segment");
}

qw_status qw_store_stream(qw_store *store, qw_digest id, qw_part part, size_t first_section,
                          size_t end_section, const qw_slice_sink *sink, qw_error *err) {
    source s;
    qw_folder *folder = qw_store_folder_with(store, id, part);
    qw_status st = open_source(folder, id, part, &s, err);
    if (st == QW_OK) {
        st = check_pairing(&s, err);
        if (st == QW_OK && sink->opened) sink->opened(sink->context, &s.header);
        end_section = qw_min(end_section, s.header.section_count);
        for (size_t i = first_section; i < end_section && st == QW_OK; i++)
            st = stream_section(&s, i, sink, err);
        close_source(&s);
    }
    if (st != QW_OK) qw_folder_read_failed(folder, id, part, st, err);
    return st;
}

void qw_store_expect(qw_store *store, const qw_checkpoint *segments, size_t count) {
    const qw_fs *fs = store->config.fs;
    for (const qw_checkpoint *c = segments; c < segments + count; c++) {
        int file = 0;
        int failure =
            qw_dir_open(qw_store_folder_with(store, c->id, QW_SEGMENT)->dir,
                        qw_checkpoint_file(c->id, QW_SEGMENT, 0).name, QW_OPEN_READ, &file);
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

qw_status qw_store_read_key(qw_store *store, const qw_checkpoint *checkpoint, qw_key *key,
                            qw_error *err) {
    qw_tokens tokens = {0};
    qw_status st =
        qw_store_stream(store, checkpoint->id, QW_SEGMENT, 0, QW_FIRST_PAYLOAD,
                        &(qw_slice_sink){.filled = keep_tokens, .context = &tokens}, err);
    bool valid = tokens.count == checkpoint->end_token - checkpoint->first_token;
    for (size_t i = 0; i < tokens.count; i++)
        valid &=
            qw_token_is_image(tokens.items[i]) || (size_t)tokens.items[i] < key->spelling.vocab;
    if (st == QW_OK && !valid) st = QW_FAIL(err, QW_CORRUPT, "its tokens are not this model's");
    if (st == QW_OK) qw_key_append(key, tokens.items, tokens.count);
    free(tokens.items);
    return st;
}
