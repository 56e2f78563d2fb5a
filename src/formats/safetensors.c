/* Finds the shards and reads their headers. safetensors_tensors.c interprets the tensors. */
#include "formats/safetensors.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "formats/config.h"
#include "formats/quant_config.h"
#include "formats/safetensors_tensors.h"
#include "formats/table_manifest.h"

#define MAX_HEADER_BYTES ((size_t)100000000) /* The format's own limit. */
#define MAX_HEADER_VALUES ((size_t)4000000)
#define MAX_OFFSET ((size_t)1 << 50)
#define SINGLE_FILE "model.safetensors"

/* model.safetensors or one of its numbered parts, or NULL. */
static const char *find_unindexed(const qw_strings *files) {
    if (qw_paths_have(files, SINGLE_FILE)) return SINGLE_FILE;
    for (size_t i = 0; i < files->count; i++) {
        qw_str name = qw_str_of(files->items[i]);
        if (qw_str_starts(name, "model-0") && qw_str_ends(name, ".safetensors") &&
            !qw_str_has(name, "/"))
            return name.data;
    }
    return NULL;
}

bool qw_safetensors_among(const qw_strings *files) {
    return qw_paths_have(files, QW_SAFETENSORS_INDEX) || find_unindexed(files);
}

const char *qw_safetensors_tower_name(const char *name) {
    static const char *const PREFIXES[] = {"visual.", "vision_tower."};
    for (size_t i = 0; i < QW_COUNT(PREFIXES); i++) {
        const char *found = strstr(name, PREFIXES[i]);
        if (found) return found + strlen(PREFIXES[i]);
    }
    return NULL;
}

/* Lists the files of the vision tower's tensors, or else of all the others. */
static qw_status read_index(const char *dir, bool of_tower, qw_strings *out, qw_error *err) {
    qw_json *index = NULL;
    qw_status st = qw_json_load(dir, QW_SAFETENSORS_INDEX, &index, err);
    if (st == QW_NOT_FOUND) return QW_OK;
    qw_json_member m = qw_json_first(qw_json_get(index, "weight_map"));
    for (; m.key && st == QW_OK; m = qw_json_next(m)) {
        char *name = qw_paths_join_inside("", qw_json_text(m.value));
        if (!name)
            st = QW_FAIL(err, QW_INVALID, "%s/%s names no file inside its folder for '%.100s'", dir,
                         QW_SAFETENSORS_INDEX, m.key);
        else if ((qw_safetensors_tower_name(m.key) != NULL) == of_tower &&
                 !qw_paths_have(out, name))
            QW_PUSH(out, qw_strdup(name));
        free(name);
    }
    if (st == QW_OK && out->count == 0 && !of_tower)
        st = QW_FAIL(err, QW_INVALID, "%s/%s has no 'weight_map'", dir, QW_SAFETENSORS_INDEX);
    qw_json_free(index);
    return st;
}

static qw_status list_model_shards(const char *dir, const qw_strings *files, qw_strings *out,
                                   qw_error *err) {
    *out = (qw_strings){0};
    qw_status st = read_index(dir, false, out, err);
    /* A converted model may carry the index of its original, which MLX never reads. */
    const char *unindexed = find_unindexed(files);
    bool stale = unindexed != NULL;
    for (size_t i = 0; i < out->count; i++) stale = stale && !qw_paths_have(files, out->items[i]);
    if (st != QW_OK || stale) qw_strings_free(out);
    if (st == QW_OK && out->count == 0)
        *out = qw_paths_of_parts(unindexed ? unindexed : SINGLE_FILE);
    return st;
}

/* An MTP layer that the index does not list, under the names that OptiQ and MTPLX use; or NULL. */
static const char *find_mtp_file(const qw_strings *files, const qw_strings *shards) {
    static const char *const NAMES[] = {"optiq/mtp.safetensors", "mtp.safetensors",
                                        "mtp/weights.safetensors", "model-mtp.safetensors"};
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (qw_paths_have(files, NAMES[i]) && !qw_paths_have(shards, NAMES[i])) return NAMES[i];
    return NULL;
}

/* The model serves text without its tower, so these files need not be there. */
static qw_status add_tower_shards(const char *dir, const qw_strings *files, qw_strings *out,
                                  qw_error *err) {
    qw_strings indexed = {0};
    qw_status st = read_index(dir, true, &indexed, err);
    for (size_t i = 0; i < indexed.count; i++)
        if (qw_paths_have(files, indexed.items[i]) && !qw_paths_have(out, indexed.items[i]))
            QW_PUSH(out, qw_strdup(indexed.items[i]));
    qw_strings_free(&indexed);
    return st;
}

static qw_status list_table_files(const char *dir, qw_strings *out, qw_error *err) {
    qw_table_manifest manifest;
    qw_status st = qw_table_manifest_read(dir, &manifest, err);
    for (size_t i = 0; i < manifest.files.count; i++)
        if (!qw_paths_have(out, manifest.files.items[i]))
            QW_PUSH(out, qw_strdup(manifest.files.items[i]));
    qw_table_manifest_free(&manifest);
    return st;
}

qw_status qw_safetensors_shards(const char *dir, const qw_strings *files, qw_strings *out,
                                qw_error *err) {
    QW_TRY(list_model_shards(dir, files, out, err));
    const char *mtp = find_mtp_file(files, out);
    if (mtp) QW_PUSH(out, qw_strdup(mtp));
    QW_TRY(list_table_files(dir, out, err));
    return add_tower_shards(dir, files, out, err);
}

static qw_status add_entry(qw_catalog *catalog, qw_json_member m, size_t data_offset,
                           qw_error *err) {
    const qw_json *offsets = qw_json_get(m.value, "data_offsets");
    const qw_json *dims = qw_json_get(m.value, "shape");
    size_t begin = 0;
    size_t end = 0;
    if (!qw_json_as_size(qw_json_at(offsets, 0), MAX_OFFSET, &begin) ||
        !qw_json_as_size(qw_json_at(offsets, 1), MAX_OFFSET, &end) || begin > end)
        return QW_FAIL(err, QW_CORRUPT, "tensor '%.100s' has no valid offsets", m.key);
    qw_entry entry = {.rank = qw_json_length(dims),
                      .place = {catalog->files.count - 1, data_offset + begin},
                      .bytes = end - begin};
    for (size_t i = 0; i < qw_min(entry.rank, QW_MAX_RANK); i++)
        if (!qw_json_as_size(qw_json_at(dims, i), MAX_OFFSET, &entry.dims[i]))
            return QW_FAIL(err, QW_CORRUPT, "tensor '%.100s' has no valid shape", m.key);
    snprintf(entry.type, sizeof entry.type, "%s", qw_json_get_text(m.value, "dtype").data);
    entry.name = qw_strdup(m.key);
    qw_catalog_add_entry(catalog, entry);
    return QW_OK;
}

static qw_status add_entries(qw_catalog *catalog, const qw_json *header, size_t data_offset,
                             qw_error *err) {
    size_t first = catalog->entries.count;
    for (qw_json_member m = qw_json_first(header); m.key; m = qw_json_next(m))
        if (strcmp(m.key, "__metadata__") != 0) QW_TRY(add_entry(catalog, m, data_offset, err));
    QW_TRY(qw_catalog_check_extents(catalog, first, err));
    size_t total = 0;
    size_t end = data_offset;
    for (size_t i = first; i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        total += entry->bytes;
        end = qw_max(end, entry->place.offset + entry->bytes);
    }
    if (data_offset + total == end) return QW_OK;
    return QW_FAIL(err, QW_CORRUPT, "the tensors' offsets leave gaps");
}

static qw_status read_shard(qw_catalog *catalog, const char *path, qw_error *err) {
    QW_TRY(qw_catalog_add_file(catalog, path, err));
    int fd = catalog->files.items[catalog->files.count - 1].fd;
    uint64_t size = 0;
    int failure = qw_read_at(fd, 0, &size, sizeof size);
    if (!failure && size > MAX_HEADER_BYTES)
        return QW_FAIL(err, QW_CORRUPT,
                       "this is not a safetensors file: its header size is invalid");
    qw_buf text = {0};
    qw_json *header = NULL;
    if (!failure) failure = qw_read_at(fd, sizeof size, qw_buf_extend(&text, size), size);
    qw_status st = QW_OK;
    if (failure == ENODATA)
        st = QW_FAIL(err, QW_CORRUPT, "the file is cut short inside its header");
    else if (failure)
        st = QW_FAIL(err, QW_IO, "%s", strerror(failure));
    else if ((st = qw_json_parse(qw_buf_str(&text), MAX_HEADER_VALUES, &header, err)) != QW_OK)
        qw_error_prefix(err, "damaged header");
    if (st == QW_OK) st = add_entries(catalog, header, sizeof size + size, err);
    qw_json_free(header);
    qw_buf_free(&text);
    return st;
}

static qw_status add_shard(qw_catalog *catalog, const char *dir, const char *name, qw_error *err) {
    char *path = qw_format("%s/%s", dir, name);
    qw_status st = read_shard(catalog, path, err);
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
    free(path);
    return st;
}

/* The model works without it, so a bad file is only a warning. */
static void add_mtp_file(qw_catalog *catalog, const char *dir, const char *name) {
    qw_catalog other = {0};
    qw_error err;
    if (add_shard(&other, dir, name, &err) == QW_OK)
        qw_catalog_merge(catalog, &other, QW_MTP_PREFIX);
    else
        qw_warn("ignoring an MTP layer: %s", err.message);
    qw_catalog_free(&other);
}

static qw_status add_folder(qw_catalog *catalog, const char *dir, bool with_mtp_file,
                            qw_error *err) {
    qw_strings files = qw_paths_below(dir);
    qw_strings shards;
    qw_status st = list_model_shards(dir, &files, &shards, err);
    for (size_t i = 0; i < shards.count && st == QW_OK; i++)
        st = add_shard(catalog, dir, shards.items[i], err);
    qw_catalog_sort(catalog);
    const char *mtp = with_mtp_file ? find_mtp_file(&files, &shards) : NULL;
    if (st == QW_OK && mtp && !qw_safetensors_has_mtp(catalog)) add_mtp_file(catalog, dir, mtp);
    qw_strings_free(&shards);
    qw_strings_free(&files);
    return st;
}

/* mlx-vlm strips the prefix from the names. On Qwen3.5, but not on Qwen4, it adds 1 to the norms as
 * it does so. */
static qw_status add_split_mtp(qw_catalog *catalog, const char *dir, qw_mtp_norms *norms,
                               qw_error *err) {
    qw_split_mtp kind;
    QW_TRY(qw_config_read_split_mtp(dir, &kind, err));
    qw_catalog layer = {0};
    qw_status st = add_folder(&layer, dir, false, err);
    bool stripped = !qw_safetensors_has_mtp(&layer);
    if (stripped) qw_catalog_prefix_names(&layer, QW_MTP_PREFIX);
    *norms = stripped && kind == QW_SPLIT_MTP_QWEN3_5 ? QW_MTP_NORMS_SHIFTED : QW_MTP_NORMS_PLAIN;
    qw_catalog_drop(catalog, QW_MTP_PREFIX);
    qw_catalog_merge(catalog, &layer, QW_MTP_PREFIX);
    qw_catalog_free(&layer);
    return st;
}

static qw_status open_records(qw_catalog *table, const char *dir, const qw_table_manifest *manifest,
                              qw_error *err) {
    char *path = qw_format("%s/%s", dir, manifest->files.items[0]);
    qw_status st = qw_catalog_add_file(table, path, err);
    if (st == QW_OK && table->files.items[0].bytes != manifest->records_bytes)
        st = QW_FAIL(err, QW_CORRUPT, "the file has %zu bytes, and its rows take %zu",
                     table->files.items[0].bytes, manifest->records_bytes);
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
    free(path);
    return st;
}

/* A manifest outlives a rewrite of its files, and would then point at other weights. */
static qw_status check_range(const qw_catalog *table, const qw_strings *files,
                             const qw_entry *range, qw_error *err) {
    const char *ending = strrchr(range->name, '.');
    for (size_t i = 0; i < table->entries.count; i++) {
        const qw_entry *e = &table->entries.items[i];
        if (e->place.file == range->place.file && e->place.offset == range->place.offset &&
            e->bytes == range->bytes && e->dims[0] == range->dims[0] &&
            strcmp(e->type, range->type) == 0 && strstr(e->name, "ngram_embedding.") &&
            qw_str_ends(qw_str_of(e->name), ending))
            return QW_OK;
    }
    return QW_FAIL(err, QW_CORRUPT, "%s has no n-gram '%s' of type %s and shape [%zu,%zu] at %zu",
                   files->items[range->place.file], ending + 1, range->type, range->dims[0],
                   range->dims[1], range->place.offset);
}

static qw_status open_ranges(qw_catalog *table, const char *dir, const qw_table_manifest *manifest,
                             qw_error *err) {
    for (size_t i = 0; i < manifest->files.count; i++) {
        qw_status st = add_shard(table, dir, manifest->files.items[i], err);
        if (st == QW_NOT_FOUND && manifest->is_root_outside)
            qw_error_prefix(err, "'source_root' is outside the model's folder, so link the table's "
                                 "files beside the manifest");
        QW_TRY(st);
    }
    for (size_t i = 0; i < manifest->entries.count; i++)
        QW_TRY(check_range(table, &manifest->files, &manifest->entries.items[i], err));
    return QW_OK;
}

/* Adds the table of a manifest, if the model has one. */
static qw_status add_table_files(qw_catalog *catalog, const char *dir, qw_error *err) {
    qw_table_manifest manifest;
    qw_catalog table = {0};
    qw_status st = qw_table_manifest_read(dir, &manifest, err);
    if (st != QW_OK || !manifest.name) goto done;
    st = (manifest.records_bytes ? open_records : open_ranges)(&table, dir, &manifest, err);
    if (st != QW_OK) {
        qw_error_prefix(err, "%s", manifest.name);
        goto done;
    }
    qw_catalog_drop(&table, "");
    for (size_t i = 0; i < manifest.entries.count; i++) {
        qw_entry entry = manifest.entries.items[i];
        entry.name = qw_strdup(entry.name);
        qw_catalog_add_entry(&table, entry);
    }
    qw_catalog_merge(catalog, &table, "");
done:
    qw_catalog_free(&table);
    qw_table_manifest_free(&manifest);
    return st;
}

qw_status qw_safetensors_open(const char *dir, const char *mtp_dir, qw_source **out,
                              qw_error *err) {
    *out = NULL;
    qw_int_scheme scheme;
    QW_TRY(qw_quant_config_read(dir, &scheme, err));
    qw_catalog catalog = {0};
    qw_mtp_norms mtp_norms = QW_MTP_NORMS_UNKNOWN;
    qw_status st = add_folder(&catalog, dir, !mtp_dir, err);
    if (st == QW_OK) st = add_table_files(&catalog, dir, err);
    if (st == QW_OK && mtp_dir) st = add_split_mtp(&catalog, mtp_dir, &mtp_norms, err);
    if (st == QW_OK)
        *out = qw_safetensors_source(catalog, scheme, mtp_norms);
    else
        qw_catalog_free(&catalog);
    return st;
}

qw_status qw_safetensors_add_tower_shards(const char *dir, qw_catalog *catalog, qw_error *err) {
    qw_strings files = qw_paths_below(dir);
    qw_strings shards = {0};
    qw_status st = add_tower_shards(dir, &files, &shards, err);
    if (st == QW_OK && shards.count == 0) {
        qw_strings_free(&shards);
        st = list_model_shards(dir, &files, &shards, err);
    }
    for (size_t i = 0; i < shards.count && st == QW_OK; i++)
        st = add_shard(catalog, dir, shards.items[i], err);
    qw_strings_free(&shards);
    qw_strings_free(&files);
    return st;
}
