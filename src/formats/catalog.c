#include "formats/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

/* Several threads read a file in turns, which defeats the system's own read-ahead. With this the
 * disk works while they repack. */
#define READ_AHEAD_BYTES (16 * QW_MIB)

qw_status qw_catalog_add_file(qw_catalog *catalog, const char *path, qw_error *err) {
    /* Opening a pipe would otherwise wait for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno == ENOENT) return QW_FAIL(err, QW_NOT_FOUND, "the file is missing");
    if (fd < 0) return QW_FAIL(err, QW_IO, "%s", strerror(errno));
    struct stat info;
    bool regular = fstat(fd, &info) == 0 && S_ISREG(info.st_mode);
    QW_PUSH(&catalog->files,
            (qw_model_file){qw_strdup(path), fd, regular ? (size_t)info.st_size : 0});
    if (!regular) return QW_FAIL(err, QW_INVALID, "this is not a regular file");
    char start[8];
    if (qw_read_at(fd, 0, start, sizeof start) == 0 && !memcmp(start, "version ", sizeof start))
        return QW_FAIL(err, QW_CORRUPT, "this is a Git LFS pointer; run 'git lfs pull'");
    return QW_OK;
}

qw_entry *qw_catalog_add_entry(qw_catalog *catalog, qw_entry entry) {
    QW_PUSH(&catalog->entries, entry);
    return &catalog->entries.items[catalog->entries.count - 1];
}

static int by_offset(const void *a, const void *b) {
    return qw_compare(((const qw_entry *)a)->place.offset, ((const qw_entry *)b)->place.offset);
}

qw_status qw_catalog_check_extents(qw_catalog *catalog, size_t first, qw_error *err) {
    if (first == catalog->entries.count) return QW_OK;
    qw_entry *entries = catalog->entries.items;
    qsort(entries + first, catalog->entries.count - first, sizeof *entries, by_offset);
    const char *previous = "";
    size_t end = 0;
    for (const qw_entry *e = entries + first; e < entries + catalog->entries.count; e++) {
        if (e->bytes == 0) continue;
        if (e->place.offset < end)
            return QW_FAIL(err, QW_CORRUPT, "tensors '%.100s' and '%.100s' overlap", previous,
                           e->name);
        previous = e->name;
        end = e->place.offset + e->bytes;
    }
    size_t file_bytes = catalog->files.items[catalog->files.count - 1].bytes;
    if (end <= file_bytes) return QW_OK;
    return QW_FAIL(err, QW_CORRUPT, "the file is cut short: it has %zu of its %zu bytes",
                   file_bytes, end);
}

static int by_name(const void *left, const void *right) {
    const qw_entry *a = left;
    const qw_entry *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : qw_compare(a->place.file, b->place.file);
}

void qw_catalog_sort(qw_catalog *catalog) {
    if (catalog->entries.count > 0)
        qsort(catalog->entries.items, catalog->entries.count, sizeof(qw_entry), by_name);
}

void qw_catalog_merge(qw_catalog *catalog, qw_catalog *other, const char *text) {
    for (size_t i = 0; i < other->entries.count; i++) {
        qw_entry entry = other->entries.items[i];
        if (!strstr(entry.name, text)) continue;
        entry.name = qw_strdup(entry.name);
        entry.place.file += catalog->files.count;
        qw_catalog_add_entry(catalog, entry);
    }
    QW_APPEND(&catalog->files, other->files.items, other->files.count);
    other->files.count = 0;
    qw_catalog_sort(catalog);
}

void qw_catalog_prefix_names(qw_catalog *catalog, const char *prefix) {
    for (size_t i = 0; i < catalog->entries.count; i++) {
        char *name = catalog->entries.items[i].name;
        catalog->entries.items[i].name = qw_format("%s%s", prefix, name);
        free(name);
    }
}

void qw_catalog_drop(qw_catalog *catalog, const char *text) {
    size_t kept = 0;
    for (size_t i = 0; i < catalog->entries.count; i++) {
        qw_entry entry = catalog->entries.items[i];
        if (strstr(entry.name, text))
            free(entry.name);
        else
            catalog->entries.items[kept++] = entry;
    }
    catalog->entries.count = kept;
}

qw_status qw_catalog_read(const qw_catalog *catalog, qw_file_place place, size_t at, size_t size,
                          void *out, qw_error *err) {
    const qw_model_file *file = &catalog->files.items[place.file];
    size_t offset = place.offset + at;
    for (size_t step = qw_round_up(offset, QW_MIB); step < offset + size; step += QW_MIB)
        qw_prefetch_file(file->fd, step + READ_AHEAD_BYTES, QW_MIB);
    int failure = qw_read_at(file->fd, offset, out, size);
    if (!failure) return QW_OK;
    return QW_FAIL(err, QW_IO, "cannot read %s: %s", file->path, strerror(failure));
}

void qw_catalog_free(qw_catalog *catalog) {
    for (size_t i = 0; i < catalog->files.count; i++) {
        close(catalog->files.items[i].fd);
        free(catalog->files.items[i].path);
    }
    for (size_t i = 0; i < catalog->entries.count; i++) free(catalog->entries.items[i].name);
    free(catalog->files.items);
    free(catalog->entries.items);
    *catalog = (qw_catalog){0};
}

static qw_status read_matrix_scales(const qw_catalog *catalog, const qw_entry *entry, float divisor,
                                    size_t count, qw_matrix_place *out, qw_error *err) {
    QW_TRY(qw_entry_expect(entry, count, 1, 1, err));
    if (strcmp(entry->type, "F32") != 0 || entry->bytes != count * sizeof(float))
        return QW_FAIL(err, QW_UNSUPPORTED, "has type %s and %zu bytes, and must be F32",
                       entry->type, entry->bytes);
    for (size_t i = 0; i < count; i++) {
        float scale = 0;
        QW_TRY(qw_catalog_read(catalog, entry->place, i * sizeof scale, sizeof scale, &scale, err));
        if (!isfinite(scale)) return QW_FAIL(err, QW_CORRUPT, "holds NaN or infinity");
        out[i].matrix_scale = scale / divisor;
    }
    return QW_OK;
}

qw_status qw_catalog_read_matrix_scales(const qw_catalog *catalog, const qw_entry *entry,
                                        float divisor, size_t count, qw_matrix_place *out,
                                        qw_error *err) {
    for (size_t i = 0; i < count; i++) out[i].matrix_scale = 1;
    if (!entry) return QW_OK;
    qw_status st = read_matrix_scales(catalog, entry, divisor, count, out, err);
    return qw_catalog_prefix_error(catalog, entry, st, err);
}

const qw_entry *qw_catalog_find(const qw_catalog *catalog, const char *format, ...) {
    qw_buf name = {0};
    va_list args;
    va_start(args, format);
    qw_buf_vprintf(&name, format, args);
    va_end(args);
    const qw_entry *found = NULL;
    for (size_t low = 0, high = catalog->entries.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        int order = strcmp(catalog->entries.items[middle].name, qw_buf_str(&name).data);
        if (order == 0) found = &catalog->entries.items[middle];
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    qw_buf_free(&name);
    return found;
}

qw_status qw_catalog_prefix_error(const qw_catalog *catalog, const qw_entry *entry,
                                  qw_status status, qw_error *err) {
    if (status != QW_OK)
        qw_error_prefix(err, "%s: tensor '%.100s'", catalog->files.items[entry->place.file].path,
                        entry->name);
    return status;
}

static qw_buf format_shape(const size_t *dims, size_t rank, bool with_ones) {
    qw_buf text = {0};
    for (size_t i = 0; i < rank; i++)
        if (with_ones || dims[i] != 1) qw_buf_printf(&text, "%s%zu", text.size ? "," : "", dims[i]);
    return text;
}

qw_status qw_entry_expect(const qw_entry *entry, size_t matrices, size_t rows, size_t cols,
                          qw_error *err) {
    if (entry->rank > QW_MAX_RANK)
        return QW_FAIL(err, QW_CORRUPT, "has %zu dimensions", entry->rank);
    qw_buf wanted = format_shape((size_t[]){matrices, rows, cols}, 3, false);
    qw_buf found = format_shape(entry->dims, entry->rank, false);
    qw_status st = QW_OK;
    if (!qw_str_equal(qw_buf_str(&wanted), qw_buf_str(&found))) {
        qw_buf_free(&found);
        found = format_shape(entry->dims, entry->rank, true);
        st = QW_FAIL(err, QW_CORRUPT, "has shape [%s], and the model's settings imply [%s]",
                     qw_buf_str(&found).data, wanted.size ? wanted.data : "1");
    }
    qw_buf_free(&wanted);
    qw_buf_free(&found);
    return st;
}
