/* catalog.h: the open files of a model, and where each of their tensors lies. */
#pragma once
#include "base/memory.h"
#include "model/layout.h"

enum { QW_MAX_RANK = 5 };

typedef struct {
    size_t file, offset;
} qw_file_place;

/* Where one matrix is: a whole tensor, or one expert's part of it. */
typedef struct {
    qw_file_place values;
    qw_file_place scales, offsets; /* If it has them apart. The latter may be zero points. */
    qw_coding scale_type;
    float matrix_scale; /* For NVFP4, and GGUF's FP8: multiplies every weight. */
    size_t first_row;   /* Not 0 if it is fused with a projection that comes before it. */
} qw_matrix_place;

typedef struct {
    char *name;
    char type[24];            /* As the format spells it: "BF16", "Q4_K". */
    size_t rank;              /* May exceed QW_MAX_RANK; then no shape matches. */
    size_t dims[QW_MAX_RANK]; /* The outermost first. */
    qw_file_place place;
    size_t bytes; /* 0 if the type is unknown and the file does not say. */
} qw_entry;

typedef struct {
    char *path;
    int fd;
    size_t bytes;
} qw_model_file;

/* Starts zeroed. Owns the entries' names. */
typedef struct {
    QW_ARRAY(qw_model_file) files;
    QW_ARRAY(qw_entry) entries;
} qw_catalog;

/* Appends an entry, and takes its name. */
qw_entry *qw_catalog_add_entry(qw_catalog *catalog, qw_entry entry);

/* Opens one more file. This call and the next leave it to the caller to name the file in errors. */
QW_MUST_USE qw_status qw_catalog_add_file(qw_catalog *catalog, const char *path, qw_error *err);

/* Checks that the entries from `first` on lie inside the last file and do not overlap. */
QW_MUST_USE qw_status qw_catalog_check_extents(qw_catalog *catalog, size_t first, qw_error *err);

/* Call once all entries are in, and before any look-up. */
void qw_catalog_sort(qw_catalog *catalog);

/* Moves the files of `other` into the catalog, with the entries whose names contain `text`. */
void qw_catalog_merge(qw_catalog *catalog, qw_catalog *other, const char *text);

void qw_catalog_prefix_names(qw_catalog *catalog, const char *prefix);

/* Forgets the entries whose names contain `text`. Their files stay open. */
void qw_catalog_drop(qw_catalog *catalog, const char *text);
void qw_catalog_free(qw_catalog *catalog);

/* Reads bytes from `at` within a tensor. Thread-safe. */
QW_MUST_USE qw_status qw_catalog_read(const qw_catalog *catalog, qw_file_place place, size_t at,
                                      size_t size, void *out, qw_error *err);

/* Sets the matrix_scale of out[count] to the entry's floats over `divisor`, or to 1 for NULL. */
QW_MUST_USE qw_status qw_catalog_read_matrix_scales(const qw_catalog *catalog,
                                                    const qw_entry *entry, float divisor,
                                                    size_t count, qw_matrix_place *out,
                                                    qw_error *err);

/* The first file's tensor of that name, or NULL. */
const qw_entry *qw_catalog_find(const qw_catalog *catalog, const char *format, ...) QW_PRINTF(2);

/* Like QW_FAIL, for a tensor that no file has. */
#define QW_FAIL_MISSING(catalog, name, err)                                                        \
    QW_FAIL(err, QW_CORRUPT, "tensor '%s' is missing from %s%s", name,                             \
            (catalog)->files.items[0].path,                                                        \
            (catalog)->files.count > 1 ? " and the other shards" : "")

/* Returns `status`. If that is a failure, puts the file's and the tensor's names before the error.
 */
QW_MUST_USE qw_status qw_catalog_prefix_error(const qw_catalog *catalog, const qw_entry *entry,
                                              qw_status status, qw_error *err);

/* Checks for [matrices][rows][cols]. Dimensions of 1 are ignored, as they do not affect the layout.
 */
QW_MUST_USE qw_status qw_entry_expect(const qw_entry *entry, size_t matrices, size_t rows,
                                      size_t cols, qw_error *err);

static inline size_t qw_entry_last_dim(const qw_entry *entry) {
    return entry->rank >= 1 && entry->rank <= QW_MAX_RANK ? entry->dims[entry->rank - 1] : 0;
}

/* Where one of the entry's `matrices` equal parts starts. */
static inline qw_file_place qw_entry_place(const qw_entry *entry, size_t matrix, size_t matrices) {
    return (qw_file_place){entry->place.file,
                           entry->place.offset + entry->bytes / matrices * matrix};
}
