#include "store/pending.h"

#include <stdio.h>
#include <stdlib.h>

void qw_buffer_pool_init(qw_buffer_pool *pool) {
    *pool = (qw_buffer_pool){0};
    pthread_mutex_init(&pool->lock, NULL);
}

/* Puts `pages` in a slot of the pool, and returns what was there. */
static qw_pages exchange(qw_buffer_pool *pool, qw_part part, size_t index, qw_pages pages) {
    pthread_mutex_lock(&pool->lock);
    qw_pages previous = pool->buffers[part][index];
    pool->buffers[part][index] = pages;
    pthread_mutex_unlock(&pool->lock);
    return previous;
}

static void replace(qw_buffer_pool *pool, qw_part part, size_t index, qw_pages pages) {
    qw_pages previous = exchange(pool, part, index, pages);
    qw_pages_free(&previous);
}

void qw_buffer_pool_empty(qw_buffer_pool *pool) {
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        for (size_t i = 0; i < QW_MAX_SECTIONS; i++) replace(pool, part, i, (qw_pages){0});
}

void qw_buffer_pool_free(qw_buffer_pool *pool) {
    qw_buffer_pool_empty(pool);
    pthread_mutex_destroy(&pool->lock);
}

size_t qw_write_payload_bytes(const qw_checkpoint_write *write) {
    size_t bytes = 0;
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        for (size_t i = 0; i < write->payloads[part].count; i++)
            bytes += write->payloads[part].items[i].size;
    return bytes;
}

static qw_status alloc_payload(qw_payload *payload, qw_pages reused, qw_error *err) {
    payload->bytes = reused;
    if (!reused.data || payload->size > reused.size || payload->size < reused.size / 2) {
        qw_pages_free(&payload->bytes);
        QW_TRY(qw_pages_alloc(payload->size, &payload->bytes, err));
    }
    payload->checksum_job = qw_async_checksum_begin(payload->size >= QW_ASYNC_CHECKSUM_LEAST_BYTES);
    return QW_OK;
}

qw_status qw_write_alloc_payloads(qw_checkpoint_write *write, qw_buffer_pool *pool, qw_error *err) {
    assert(write->payloads[QW_SEGMENT].count <= QW_MAX_SECTIONS - QW_FIRST_PAYLOAD);
    qw_status st = QW_OK;
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        for (size_t i = 0; i < write->payloads[part].count; i++) {
            qw_payload *p = &write->payloads[part].items[i];
            *p = (qw_payload){.tag = p->tag, .unit_bytes = p->unit_bytes, .size = p->size};
            if (st == QW_OK) st = alloc_payload(p, exchange(pool, part, i, (qw_pages){0}), err);
        }
    if (st != QW_OK) qw_write_free_payloads(write);
    return st;
}

void qw_write_free_payloads(qw_checkpoint_write *write) {
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        for (size_t i = 0; i < write->payloads[part].count; i++) {
            qw_payload *payload = &write->payloads[part].items[i];
            if (payload->checksum_job) qw_async_checksum_end(payload->checksum_job);
            qw_pages_free(&payload->bytes);
        }
}

void qw_payload_filled(qw_payload *payload, size_t size) {
    qw_async_checksum_add(payload->checksum_job, (char *)payload->bytes.data + payload->filled,
                          size - payload->filled);
    payload->filled = size;
}

static qw_pending *create_file(qw_part part, qw_buffer_pool *pool) {
    qw_pending *file = qw_alloc(1, sizeof *file);
    atomic_init(&file->references, 1);
    file->part = part;
    file->pool = pool;
    return file;
}

static void add_section(qw_pending *file, void *data, qw_section section) {
    file->sections[file->header.section_count] = data;
    file->header.sections[file->header.section_count++] = section;
}

static void add_array(qw_pending *file, uint32_t tag, void *items, size_t count,
                      uint32_t item_bytes) {
    size_t size = count * item_bytes;
    add_section(file, items, (qw_section){tag, item_bytes, size, qw_checksum(items, size, 0)});
}

static void add_key_sections(qw_pending *file, const qw_key *key, const qw_description *about) {
    size_t count = qw_anchors_between(about->start.offset, about->end.offset);
    uint64_t *anchors = qw_alloc(count, sizeof *anchors);
    for (size_t i = 0, at = about->start.offset; i < count; i++) {
        at = qw_next_anchor(at);
        anchors[i] = qw_key_point_at(key, at).hash;
    }
    add_array(file, QW_TAG_ANCHORS, anchors, count, sizeof *anchors);
    count = about->end_token - about->first_token;
    qw_token *tokens = qw_clone(key->tokens.items + about->first_token, count, sizeof *tokens);
    add_array(file, QW_TAG_TOKENS, tokens, count, sizeof *tokens);
}

static void add_payloads(qw_pending *file, const qw_payloads *payloads) {
    for (const qw_payload *p = payloads->items; p < payloads->items + payloads->count; p++) {
        qw_digest checksum = qw_async_checksum_end(p->checksum_job);
        add_section(file, p->bytes.data, (qw_section){p->tag, p->unit_bytes, p->size, checksum});
        file->payloads[file->payload_count++] = p->bytes;
        file->payload_bytes += p->size;
    }
}

static qw_description describe(const qw_checkpoint_write *write, const qw_namespace *space,
                               uint64_t created_ns) {
    size_t first_token = write->parent ? write->parent->end_token : 0;
    qw_description about = {
        .namespace_id = space->id,
        .parent = write->parent ? write->parent->id : space->id,
        .first_token = first_token,
        .end_token = write->end_token,
        .start = write->key->points.items[first_token],
        .end = write->key->points.items[write->end_token],
        .created_ns = created_ns,
        .kind = write->kind,
        .flags = write->continued ? QW_FLAG_CONTINUED : 0,
    };
    snprintf(about.model, sizeof about.model, "%s", space->model ? space->model : "");
    return about;
}

void qw_pending_create(qw_checkpoint_write *write, const qw_namespace *space, uint64_t created_ns,
                       qw_buffer_pool *pool, qw_pending *files[2]) {
    /* All checksums start before the first is awaited. */
    for (qw_part part = QW_SEGMENT; part <= QW_SNAPSHOT; part++)
        for (size_t i = 0; i < write->payloads[part].count; i++)
            qw_payload_filled(&write->payloads[part].items[i], write->payloads[part].items[i].size);
    qw_pending *segment = files[QW_SEGMENT] = create_file(QW_SEGMENT, pool);
    qw_pending *snapshot = files[QW_SNAPSHOT] =
        write->payloads[QW_SNAPSHOT].count ? create_file(QW_SNAPSHOT, pool) : NULL;
    qw_description *about = &segment->header.about;
    *about = describe(write, space, created_ns);
    add_key_sections(segment, write->key, about);
    add_payloads(segment, &write->payloads[QW_SEGMENT]);
    if (snapshot) {
        add_payloads(snapshot, &write->payloads[QW_SNAPSHOT]);
        about->snapshot_digest = qw_header_section_digest(&snapshot->header);
        about->snapshot_bytes = qw_header_file_bytes(&snapshot->header);
    }
    about->id = qw_header_id(&segment->header);
    qw_header_seal(&segment->header, QW_SEGMENT);
    if (!snapshot) return;
    snapshot->header.about = *about;
    qw_header_seal(&snapshot->header, QW_SNAPSHOT);
}

qw_pending *qw_pending_retain(qw_pending *pending) {
    if (pending) atomic_fetch_add(&pending->references, 1);
    return pending;
}

void qw_pending_release(qw_pending *pending) {
    if (!pending || atomic_fetch_sub(&pending->references, 1) > 1) return;
    if (pending->part == QW_SEGMENT) {
        free(pending->sections[QW_SECTION_ANCHORS]);
        free(pending->sections[QW_SECTION_TOKENS]);
    }
    for (size_t i = 0; i < pending->payload_count; i++)
        replace(pending->pool, pending->part, i, pending->payloads[i]);
    free(pending);
}
