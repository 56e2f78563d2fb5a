#include "formats/gguf.h"

#include <stdio.h>

#include "base/log.h"
#include "formats/file_names.h"
#include "formats/gguf_shape.h"
#include "formats/gguf_tensors.h"

/* An unknown tensor in a layer or the head, such as a bias or a RoPE table, would change the
 * result, so it is refused. Others, such as a vision tower's, are ignored. */
static qw_status check_entries(const qw_catalog *catalog, size_t layers, qw_error *err) {
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        size_t layer = 0;
        bool known = qw_gguf_name_is_known(entry->name, &layer);
        qw_str name = qw_str_of(entry->name);
        bool affects_logits =
            layer < layers || qw_str_starts(name, "rope_") || qw_str_starts(name, "output");
        qw_status st = QW_OK;
        if (i > 0 && strcmp(entry->name, entry[-1].name) == 0)
            st = QW_FAIL(err, QW_CORRUPT, "is listed twice");
        else if (affects_logits && !known)
            st = QW_FAIL(err, QW_UNSUPPORTED, "is not part of any model that qwarm runs");
        QW_TRY(qw_catalog_prefix_error(catalog, entry, st, err));
    }
    return QW_OK;
}

static qw_status check_numbering(const qw_gguf_header *header, size_t index, size_t parts,
                                 qw_error *err) {
    size_t number = index;
    size_t count = parts;
    QW_TRY(qw_gguf_read_size(header, "split.no", 0, QW_MIB, &number, err));
    QW_TRY(qw_gguf_read_size(header, "split.count", 0, QW_MIB, &count, err));
    if (number == index && qw_max(count, 1) == parts) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "this is part %zu of %zu, so its name must end in -%05zu-of-%05zu.gguf",
                   number + 1, count, number + 1, count);
}

/* Reads the headers of all parts of a split model. Only the first has the settings. */
static qw_status read_parts(const char *path, qw_catalog *catalog, qw_gguf_header *first,
                            qw_shape *shape, qw_error *err) {
    qw_strings parts = qw_paths_of_parts(path);
    qw_status st = QW_OK;
    for (size_t i = 0; i < parts.count && st == QW_OK; i++) {
        qw_gguf_header later = {0};
        qw_gguf_header *header = i == 0 ? first : &later;
        st = qw_catalog_add_file(catalog, parts.items[i], err);
        if (st == QW_OK) st = qw_gguf_header_read(catalog, header, err);
        if (st == QW_OK) st = check_numbering(header, i, parts.count, err);
        if (st == QW_OK && i == 0) st = qw_gguf_shape(header, shape, err);
        if (st != QW_OK) qw_error_prefix(err, "%s", parts.items[i]);
        qw_gguf_header_free(&later);
    }
    qw_strings_free(&parts);
    qw_catalog_sort(catalog);
    return st;
}

static qw_status finish_shape(const qw_catalog *catalog, qw_shape *shape, qw_error *err) {
    const qw_entry *embedding = qw_catalog_find(catalog, QW_GGUF_EMBEDDING);
    if (!embedding) return QW_FAIL_MISSING(catalog, QW_GGUF_EMBEDDING, err);
    shape->vocab = embedding->dims[0];
    shape->tied = !qw_catalog_find(catalog, QW_GGUF_HEAD);
    qw_status st = QW_OK;
    if (shape->vocab == 0 || shape->vocab > QW_MAX_VOCAB)
        st = QW_FAIL(err, QW_UNSUPPORTED, "has %zu rows", shape->vocab);
    return qw_catalog_prefix_error(catalog, embedding, st, err);
}

static bool same_layer_shape(const qw_shape *a, const qw_shape *b) {
    return a->family == b->family && a->layers == b->layers && a->hidden == b->hidden &&
           a->ffn == b->ffn && a->experts == b->experts && a->heads == b->heads;
}

/* Adds the MTP block of a file that `convert_hf_to_gguf.py --mtp` wrote, if it fits this model. */
static bool add_mtp_file(qw_catalog *catalog, const qw_shape *shape, const char *path) {
    qw_catalog other = {0};
    qw_gguf_header header = {0};
    qw_shape other_shape = {0};
    qw_error err;
    qw_status st = read_parts(path, &other, &header, &other_shape, &err);
    if (st != QW_OK) qw_warn("ignoring an MTP layer: %s", err.message);
    bool fits =
        st == QW_OK && same_layer_shape(shape, &other_shape) && qw_gguf_has_mtp(&other, shape);
    char block[32];
    snprintf(block, sizeof block, "blk.%zu.", shape->layers);
    if (fits) qw_catalog_merge(catalog, &other, block);
    qw_gguf_header_free(&header);
    qw_catalog_free(&other);
    return fits;
}

static void add_mtp_beside(qw_catalog *catalog, const qw_shape *shape, const char *path) {
    if (shape->family != QW_FAMILY_QWEN || qw_gguf_has_mtp(catalog, shape)) return;
    qw_strings paths = qw_paths_of_mtp_beside(path);
    for (size_t i = 0; i < paths.count; i++)
        if (add_mtp_file(catalog, shape, paths.items[i])) break;
    qw_strings_free(&paths);
}

qw_status qw_gguf_open(const char *path, qw_shape *shape, qw_source **source,
                       qw_gguf_header *header, qw_error *err) {
    qw_catalog catalog = {0};
    qw_gguf_header first = {0};
    *shape = (qw_shape){0};
    qw_status st = read_parts(path, &catalog, &first, shape, err);
    if (st == QW_OK) st = check_entries(&catalog, shape->layers, err);
    if (st == QW_OK) st = finish_shape(&catalog, shape, err);
    if (st == QW_OK) add_mtp_beside(&catalog, shape, path);
    *source = st == QW_OK ? qw_gguf_source(catalog, shape) : NULL;
    if (st != QW_OK) qw_catalog_free(&catalog);
    if (st != QW_OK || !header) qw_gguf_header_free(&first);
    if (header) *header = first;
    return st;
}

static qw_status check_start(const qw_catalog *catalog, const qw_gguf_header *header,
                             qw_error *err) {
    qw_shape shape = {.layers = QW_MAX_LAYERS};
    if (qw_gguf_get(header, "general.architecture") &&
        !(qw_gguf_number(header, qw_gguf_get(header, "split.no"), 0) > 0))
        QW_TRY(qw_gguf_shape(header, &shape, err));
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        size_t layer = 0;
        bool needed = qw_gguf_name_is_known(entry->name, &layer) &&
                      (layer == SIZE_MAX || layer < shape.layers);
        if (!needed || qw_gguf_check_type(entry, err) == QW_OK) continue;
        qw_error_prefix(err, "tensor '%s'", entry->name);
        return QW_UNSUPPORTED;
    }
    return QW_OK;
}

qw_status qw_gguf_check_start(const char *path, size_t bytes, qw_error *err) {
    qw_catalog catalog = {0};
    qw_gguf_header header = {0};
    qw_status st = qw_catalog_add_file(&catalog, path, err);
    if (st == QW_OK) {
        catalog.files.items[0].bytes = bytes;
        /* The header may be longer than what has arrived; then nothing is known yet. */
        bool complete = qw_gguf_header_read(&catalog, &header, err) == QW_OK;
        if (complete) st = check_start(&catalog, &header, err);
    }
    qw_gguf_header_free(&header);
    qw_catalog_free(&catalog);
    return st;
}
