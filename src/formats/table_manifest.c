#include "formats/table_manifest.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "formats/config.h"
#include "formats/file_names.h"

#define MAX_ROWS (QW_NGRAM_HEADS * QW_MAX_NGRAM_BASE)
enum { VERSION = 2, MAX_SHARDS = 4096 };

/* The codes, the scales or the offsets of one row. */
typedef struct {
    const char *key, *type;
    size_t cols, element_bytes;
} row_part;

typedef struct {
    qw_table_manifest *out;
    const char *folder; /* The manifest's, within the model's. */
    row_part parts[3];
    size_t part_count;
    qw_error *err;
} parser;

static qw_status read_quantization(parser *p, const qw_json *settings, size_t width) {
    qw_str mode = qw_json_get_text(settings, "mode");
    size_t bits = 0;
    size_t group = 0;
    QW_TRY(qw_json_require_size(settings, "bits", 1, SIZE_MAX, &bits, p->err));
    QW_TRY(qw_json_require_size(settings, "group_size", 1, SIZE_MAX, &group, p->err));
    bool affine = qw_str_is(mode, "affine") && bits >= 2 && bits <= 8 && bits != 7 &&
                  (group == 32 || group == 64 || group == 128);
    if (!affine && !(qw_str_is(mode, "nvfp4") && bits == 4 && group == 16))
        return QW_FAIL(p->err, QW_UNSUPPORTED,
                       "unsupported quantisation '%.64s' with %zu bits in groups of %zu; qwarm "
                       "reads nvfp4, and affine with 2 to 6 or 8 bits in groups of 32, 64 or 128",
                       mode.data, bits, group);
    if (width % group != 0)
        return QW_FAIL(p->err, QW_INVALID, "rows of %zu do not divide into groups of %zu", width,
                       group);
    p->parts[0] = (row_part){"weight", "U32", width * bits / 32, 4};
    p->parts[1] = (row_part){"scales", affine ? "BF16" : "U8", width / group, affine ? 2 : 1};
    p->parts[2] = (row_part){"biases", "BF16", width / group, 2};
    p->part_count = affine ? 3 : 2;
    return QW_OK;
}

/* Gives the index of the file that object[key] names in `folder`, and lists it if it is new. */
static qw_status read_file(parser *p, const char *folder, const qw_json *object, const char *key,
                           size_t *out) {
    qw_str name = qw_json_get_text(object, key);
    char *path = qw_str_has(name, "/") ? NULL : qw_paths_join_inside(folder, name);
    if (!path || name.data[0] == '.') {
        free(path);
        return QW_FAIL(p->err, QW_INVALID, "'%s' must be a plain file name, and is '%.100s'", key,
                       name.data);
    }
    qw_strings *files = &p->out->files;
    for (*out = 0; *out < files->count && strcmp(files->items[*out], path) != 0;) ++*out;
    if (*out == files->count)
        QW_PUSH(files, path);
    else
        free(path);
    return QW_OK;
}

static void add_entry(parser *p, size_t shard, row_part part, size_t rows, qw_file_place place) {
    qw_entry entry = {qw_format(QW_MANIFEST_STEM "ngram_embedding.shard_%zu.%s", shard, part.key),
                      .rank = 2, .dims = {rows, part.cols}, .place = place,
                      .bytes = rows * part.cols * part.element_bytes};
    snprintf(entry.type, sizeof entry.type, "%s", part.type);
    QW_PUSH(&p->out->entries, entry);
}

static qw_status read_records(parser *p, const qw_json *root) {
    qw_file_place place = {0};
    size_t rows = 0;
    size_t stride = 0;
    QW_TRY(read_file(p, p->folder, root, "data_file", &place.file));
    QW_TRY(qw_json_require_size(root, "row_count", 1, MAX_ROWS, &rows, p->err));
    QW_TRY(qw_json_require_size(root, "row_stride", 1, SIZE_MAX, &stride, p->err));
    for (const row_part *part = p->parts; part < p->parts + p->part_count; part++) {
        add_entry(p, 0, *part, rows, place);
        place.offset += part->cols * part->element_bytes;
    }
    if (stride != place.offset)
        return QW_FAIL(p->err, QW_INVALID, "'row_stride' is %zu, and a row takes %zu bytes", stride,
                       place.offset);
    add_entry(p, 0, (row_part){&QW_RECORDS_SUFFIX[1], "U8", stride, 1}, rows, (qw_file_place){0});
    p->out->records_bytes = rows * stride;
    return QW_OK;
}

/* The range's type and shape follow from the quantisation, and its file's header must agree. */
static qw_status read_shard(parser *p, const char *folder, const qw_json *shard, size_t index,
                            size_t *first_row) {
    size_t start = 0;
    size_t rows = 0;
    QW_TRY(qw_json_require_size(shard, "row_start", 0, MAX_ROWS, &start, p->err));
    QW_TRY(qw_json_require_size(shard, "row_count", 1, MAX_ROWS, &rows, p->err));
    if (start != *first_row)
        return QW_FAIL(p->err, QW_INVALID, "'row_start' is %zu, and %zu rows come before it", start,
                       *first_row);
    *first_row += rows;
    for (const row_part *part = p->parts; part < p->parts + p->part_count; part++) {
        const qw_json *range = qw_json_get(shard, part->key);
        qw_file_place place = {0};
        if (!range) return QW_FAIL(p->err, QW_INVALID, "'%s' is missing", part->key);
        QW_TRY(read_file(p, folder, range, "file", &place.file));
        QW_TRY(qw_json_require_size(range, "offset", 0, SIZE_MAX, &place.offset, p->err));
        add_entry(p, index, *part, rows, place);
    }
    return QW_OK;
}

/* mlx-vlm points 'source_root' at the model that it made this one from, and links that model's
 * files into the new folder under the same names. */
static qw_status read_ranges(parser *p, const qw_json *root) {
    const qw_json *shards = qw_json_get(root, "shards");
    size_t count = qw_json_length(shards);
    if (count == 0 || count > MAX_SHARDS)
        return QW_FAIL(p->err, QW_INVALID, "'shards' must list from 1 to %d shards", MAX_SHARDS);
    qw_str source_root = QW_STR(".");
    QW_TRY(qw_json_read_text(root, "source_root", &source_root, p->err));
    char *folder = qw_paths_join_inside(p->folder, source_root);
    p->out->is_root_outside = !folder;
    qw_status st = QW_OK;
    for (size_t i = 0, first_row = 0; i < count && st == QW_OK; i++) {
        st = read_shard(p, folder ? folder : p->folder, qw_json_at(shards, i), i, &first_row);
        if (st != QW_OK) qw_error_prefix(p->err, "shard %zu", i);
    }
    free(folder);
    return st;
}

static qw_status read_manifest(parser *p, const qw_json *root, size_t model_width) {
    size_t version = 0;
    size_t width = 0;
    qw_str layout = QW_STR("safetensors_ranges");
    QW_TRY(qw_json_require_size(root, "version", 0, SIZE_MAX, &version, p->err));
    if (version != VERSION)
        return QW_FAIL(p->err, QW_UNSUPPORTED, "'version' is %zu, and qwarm only supports %d",
                       version, VERSION);
    QW_TRY(qw_json_require_size(root, "row_width", 1, SIZE_MAX, &width, p->err));
    if (width != model_width)
        return QW_FAIL(p->err, QW_INVALID, "'row_width' is %zu, and config.json implies %zu", width,
                       model_width);
    QW_TRY(read_quantization(p, qw_json_get(root, "quantization"), width));
    QW_TRY(qw_json_read_text(root, "layout", &layout, p->err));
    if (qw_str_is(layout, "safetensors_ranges")) return read_ranges(p, root);
    if (qw_str_is(layout, "interleaved_q4")) return read_records(p, root); /* Of any bits. */
    return QW_FAIL(
        p->err, QW_UNSUPPORTED,
        "unsupported 'layout' '%.64s'; qwarm reads safetensors_ranges and interleaved_q4",
        layout.data);
}

qw_status qw_table_manifest_read(const char *dir, qw_table_manifest *out, qw_error *err) {
    *out = (qw_table_manifest){0};
    QW_TRY(qw_config_read_manifest_name(dir, &out->name, err));
    if (!out->name) return QW_OK;
    qw_shape shape;
    qw_json *root = NULL;
    QW_TRY(qw_config_read(dir, &shape, err));
    qw_status st = qw_json_load(dir, out->name, &root, err);
    if (st != QW_OK) {
        qw_error_prefix(err, "'ple_storage'");
        return st;
    }
    char *folder = qw_paths_join_inside(out->name, QW_STR(".."));
    st = read_manifest(&(parser){out, folder, .err = err}, root, shape.ngram.width);
    if (st != QW_OK) qw_error_prefix(err, "%s/%s", dir, out->name);
    free(folder);
    qw_json_free(root);
    return st;
}

void qw_table_manifest_free(qw_table_manifest *manifest) {
    for (size_t i = 0; i < manifest->entries.count; i++) free(manifest->entries.items[i].name);
    free(manifest->entries.items);
    qw_strings_free(&manifest->files);
    free(manifest->name);
}
