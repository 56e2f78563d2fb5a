/* Each format's tensors get Hugging Face's names in the catalog, and its usual reader does the
 * rest.
 */
#include "formats/tower_files.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "formats/gguf_header.h"
#include "formats/gguf_tensors.h"
#include "formats/quant_config.h"
#include "formats/safetensors.h"
#include "formats/safetensors_tensors.h"

#define MAX_AREA ((size_t)1 << 40)
#define MAX_SIZE ((size_t)1 << 20) /* qw_tower_weights_open has the real limits. */
#define DEEPSTACK_REFUSAL "this is a tower with DeepStack layers, as Qwen3-VL has"

static const qw_tower_shape USUAL_SHAPE = {
    .table_side = 48, .mean = {0.5F, 0.5F, 0.5F}, .deviation = {0.5F, 0.5F, 0.5F}};

static uint64_t stamp_of(const qw_catalog *catalog) {
    uint64_t stamp = 0;
    for (size_t i = 0; catalog && i < catalog->files.count; i++) {
        struct stat info = {0};
        fstat(catalog->files.items[i].fd, &info);
        stamp = qw_mix64(qw_mix64(stamp + (uint64_t)info.st_size) + (uint64_t)info.st_mtime);
    }
    return stamp;
}

/* Gives the patch embedding's weights two dimensions. */
static void flatten_patch_weights(qw_catalog *catalog) {
    for (size_t i = 0; i < catalog->entries.count; i++) {
        qw_entry *entry = &catalog->entries.items[i];
        if (!qw_str_starts(qw_str_of(entry->name), QW_TOWER_PATCH_WEIGHT)) continue;
        for (; entry->rank > 2 && entry->rank <= QW_MAX_RANK; entry->rank--)
            entry->dims[entry->rank - 2] *= entry->dims[entry->rank - 1];
    }
}

/* Takes the source. */
static qw_status open_weights(const qw_tower_shape *shape, size_t hidden, qw_source *source,
                              qw_patch_order order, qw_tower_files *out, qw_error *err) {
    if (shape->hidden != hidden) {
        source->close(source);
        return QW_FAIL(err, QW_INVALID,
                       "this tower is for a model of width %zu, and this model's is %zu",
                       shape->hidden, hidden);
    }
    QW_TRY(qw_tower_weights_open(shape, source, order, &out->weights, err));
    out->catalog = &((qw_reader *)source)->catalog;
    out->stamp = stamp_of(out->catalog);
    return QW_OK;
}

/* --- Safetensors --- */

static qw_status expect_size(const qw_json *config, const char *key, size_t only, qw_error *err) {
    size_t value = only;
    return qw_json_read_size(config, key, only, only, &value, err);
}

static qw_status check_sections(const qw_json *text_config, qw_error *err) {
    static const size_t SECTIONS[] = {11, 11, 10}; /* As qw_image_position has them. */
    const qw_json *rope = qw_json_get(text_config, "rope_parameters");
    const qw_json *sections = qw_json_get(rope, "mrope_section");
    for (size_t i = 0, size = 0; sections && i < QW_COUNT(SECTIONS); i++)
        if (!qw_json_as_size(qw_json_at(sections, i), MAX_SIZE, &size) || size != SECTIONS[i])
            return QW_FAIL(err, QW_UNSUPPORTED, "'mrope_section' is not [11, 11, 10]");
    return QW_OK;
}

static qw_status read_vision_config(const qw_json *root, qw_tower_shape *s, qw_error *err) {
    const qw_json *config = qw_json_get(root, "vision_config");
    if (!config) return QW_FAIL(err, QW_NOT_FOUND, "the model has no vision tower");
    if (qw_json_length(qw_json_get(config, "deepstack_visual_indexes")) > 0)
        return QW_FAIL(err, QW_UNSUPPORTED, DEEPSTACK_REFUSAL);
    qw_str activation = QW_STR("gelu_pytorch_tanh");
    size_t positions = s->table_side * s->table_side;
    QW_TRY(qw_json_read_text(config, "hidden_act", &activation, err));
    if (!qw_str_is(activation, "gelu_pytorch_tanh"))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported activation '%.64s'", activation.data);
    QW_TRY(qw_json_read_size(config, "depth", 1, MAX_SIZE, &s->blocks, err));
    QW_TRY(qw_json_read_size(config, "hidden_size", 1, MAX_SIZE, &s->width, err));
    QW_TRY(qw_json_read_size(config, "num_heads", 1, MAX_SIZE, &s->heads, err));
    QW_TRY(qw_json_read_size(config, "intermediate_size", 1, MAX_SIZE, &s->ffn, err));
    QW_TRY(qw_json_read_size(config, "out_hidden_size", 1, MAX_SIZE, &s->hidden, err));
    QW_TRY(qw_json_read_size(config, "num_position_embeddings", 1, MAX_SIZE, &positions, err));
    s->table_side = (size_t)sqrt((double)positions);
    QW_TRY(expect_size(config, "patch_size", QW_PATCH_PIXELS, err));
    QW_TRY(expect_size(config, "spatial_merge_size", 2, err));
    QW_TRY(expect_size(config, "temporal_patch_size", 2, err));
    return check_sections(qw_json_get(root, "text_config"), err);
}

/* A list of three numbers, or one for all. */
static void read_channels(const qw_json *value, float out[3]) {
    for (size_t c = 0; value && c < 3; c++) {
        qw_json *number = qw_json_is_array(value) ? qw_json_at(value, c) : (qw_json *)value;
        out[c] = qw_json_is_number(number) ? (float)json_object_get_double(number) : NAN;
    }
}

/* Despite their names, the two edges are areas. */
static qw_status read_processor(const qw_json *config, qw_tower_shape *s, qw_tower_files *out,
                                qw_error *err) {
    const qw_json *size = qw_json_get(config, "size");
    read_channels(qw_json_get(config, "image_mean"), s->mean);
    read_channels(qw_json_get(config, "image_std"), s->deviation);
    QW_TRY(qw_json_read_size(size, "shortest_edge", 0, MAX_AREA, &out->min_pixels, err));
    QW_TRY(qw_json_read_size(size, "longest_edge", 1, MAX_AREA, &out->max_pixels, err));
    QW_TRY(qw_json_read_size(config, "min_pixels", 0, MAX_AREA, &out->min_pixels, err));
    return qw_json_read_size(config, "max_pixels", 1, MAX_AREA, &out->max_pixels, err);
}

static qw_status read_settings(const char *dir, qw_tower_shape *s, qw_tower_files *out,
                               qw_error *err) {
    static const char *const NAMES[] = {"config.json", "processor_config.json",
                                        "preprocessor_config.json"};
    qw_json *files[QW_COUNT(NAMES)] = {0};
    qw_status st = qw_json_load(dir, NAMES[0], &files[0], err);
    if (st == QW_OK) st = read_vision_config(files[0], s, err);
    if (st != QW_OK && st != QW_NOT_FOUND) qw_error_prefix(err, "%s/%s", dir, NAMES[0]);
    const qw_json *processor = NULL;
    for (size_t i = 1; i < QW_COUNT(NAMES) && st == QW_OK && !processor; i++) {
        st = qw_json_load(dir, NAMES[i], &files[i], err);
        if (st == QW_NOT_FOUND) st = QW_OK;
        processor = i == 1 ? qw_json_get(files[i], "image_processor") : files[i];
        if (st == QW_OK && (st = read_processor(processor, s, out, err)) != QW_OK)
            qw_error_prefix(err, "%s/%s", dir, NAMES[i]);
    }
    for (size_t i = 0; i < QW_COUNT(NAMES); i++) qw_json_free(files[i]);
    return st;
}

/* Drops the entries that `rename` gives no name. */
static void rename_entries(qw_catalog *catalog, char *(*rename)(const char *name)) {
    size_t kept = 0;
    for (size_t i = 0; i < catalog->entries.count; i++) {
        qw_entry entry = catalog->entries.items[i];
        char *name = rename(entry.name);
        free(entry.name);
        entry.name = name;
        if (name) catalog->entries.items[kept++] = entry;
    }
    catalog->entries.count = kept;
    qw_catalog_sort(catalog);
}

static char *rename_safetensor(const char *name) {
    const char *rest = qw_safetensors_tower_name(name);
    return rest ? qw_format(QW_TOWER_PREFIX "%s", rest) : NULL;
}

qw_status qw_tower_files_open_folder(const char *dir, size_t hidden, qw_tower_files *out,
                                     qw_error *err) {
    *out = (qw_tower_files){NULL, QW_USUAL_MIN_PIXELS, QW_USUAL_MAX_PIXELS};
    qw_tower_shape shape = USUAL_SHAPE;
    qw_int_scheme scheme;
    QW_TRY(read_settings(dir, &shape, out, err));
    QW_TRY(qw_quant_config_read(dir, &scheme, err));
    qw_catalog catalog = {0};
    qw_status st = qw_safetensors_add_tower_shards(dir, &catalog, err);
    rename_entries(&catalog, rename_safetensor);
    const qw_entry *patch = qw_catalog_find(&catalog, QW_TOWER_PATCH_WEIGHT);
    if (st == QW_OK && !patch)
        st = QW_FAIL(err, QW_NOT_FOUND, "the model's files do not include its vision tower");
    if (st != QW_OK) {
        qw_catalog_free(&catalog);
        return st;
    }
    /* MLX's converter moves the channels to the end, but some of its files keep them in front. */
    qw_patch_order order =
        qw_entry_last_dim(patch) == 3 ? QW_PATCH_CHANNELS_LAST : QW_PATCH_CHANNELS_FIRST;
    flatten_patch_weights(&catalog);
    qw_source *source = qw_safetensors_source(catalog, scheme, QW_MTP_NORMS_UNKNOWN);
    return open_weights(&shape, hidden, source, order, out, err);
}

/* --- GGUF --- */

static char *rename_gguf_tensor(const char *name) {
    static const char *const NAMES[][2] = {
        {"v.patch_embd.", "patch_embed.proj."},
        {"v.position_embd.", "pos_embed."},
        {"v.post_ln.", "merger.norm."},
        {"mm.0.", "merger.linear_fc1."},
        {"mm.2.", "merger.linear_fc2."},
        {"ln1.", "norm1."},
        {"ln2.", "norm2."},
        {"attn_qkv.", "attn.qkv."},
        {"attn_out.", "attn.proj."},
        {"ffn_up.", "mlp.linear_fc1."},
        {"ffn_down.", "mlp.linear_fc2."},
    };
    qw_buf out = {0};
    qw_buf_puts(&out, QW_TOWER_PREFIX);
    if (qw_str_starts(qw_str_of(name), "v.blk.")) {
        name += strlen("v.blk.");
        size_t digits = strspn(name, "0123456789.");
        qw_buf_printf(&out, "blocks.%.*s", (int)qw_min(digits, 16), name);
        name += digits;
    }
    for (size_t i = 0; i < QW_COUNT(NAMES); i++) {
        if (!qw_str_starts(qw_str_of(name), NAMES[i][0])) continue;
        qw_buf_puts(&out, NAMES[i][1]);
        name += strlen(NAMES[i][0]);
        break;
    }
    qw_buf_puts(&out, name);
    return out.data;
}

static qw_status find_in_mmproj(qw_source *source, qw_tensor *tensor, qw_error *err) {
    qw_reader *reader = (qw_reader *)source;
    const qw_entry *entry = qw_catalog_find(&reader->catalog, "%s", tensor->name);
    if (!entry) return QW_FAIL(err, QW_CORRUPT, "the tensor for '%s' is missing", tensor->name);
    qw_status st = qw_gguf_check_type(entry, err);
    if (st == QW_OK) st = qw_entry_expect(entry, 1, tensor->rows, tensor->cols, err);
    if (st != QW_OK) {
        qw_error_prefix(err, "the tensor for '%s'", tensor->name);
        return st;
    }
    qw_tensor_place *place = qw_reader_new_place(reader, tensor);
    place->gguf_type = qw_gguf_type_named(entry->type);
    place->matrices[0].values = entry->place;
    tensor->place = place;
    tensor->stored = place->gguf_type->layout;
    return QW_OK;
}

static qw_status read_mmproj_settings(const qw_gguf_header *h, qw_tower_shape *s,
                                      qw_tower_files *out, qw_error *err) {
    qw_str type = qw_gguf_text(h, "clip.projector_type");
    if (!qw_str_is(type, "qwen3vl_merger"))
        return QW_FAIL(err, QW_UNSUPPORTED, "its projector type is '%.*s', not qwen3vl_merger",
                       QW_GGUF_QUOTE(type));
    size_t patch = QW_PATCH_PIXELS;
    size_t merged = 2;
    const struct {
        const char *key;
        size_t min, max, *out;
    } sizes[] = {
        {"clip.vision.block_count", 1, MAX_SIZE, &s->blocks},
        {"clip.vision.embedding_length", 1, MAX_SIZE, &s->width},
        {"clip.vision.attention.head_count", 1, MAX_SIZE, &s->heads},
        {"clip.vision.feed_forward_length", 1, MAX_SIZE, &s->ffn},
        {"clip.vision.projection_dim", 1, MAX_SIZE, &s->hidden},
        {"clip.vision.patch_size", patch, patch, &patch},
        {"clip.vision.spatial_merge_size", merged, merged, &merged},
        {"clip.vision.image_min_pixels", 0, MAX_AREA, &out->min_pixels},
        {"clip.vision.image_max_pixels", 1, MAX_AREA, &out->max_pixels},
    };
    for (size_t i = 0; i < QW_COUNT(sizes); i++)
        QW_TRY(qw_gguf_read_size(h, sizes[i].key, sizes[i].min, sizes[i].max, sizes[i].out, err));
    const qw_gguf_value *mean = qw_gguf_get(h, "clip.vision.image_mean");
    const qw_gguf_value *deviation = qw_gguf_get(h, "clip.vision.image_std");
    for (size_t c = 0; c < 3; c++) {
        if (mean) s->mean[c] = (float)qw_gguf_number(h, mean, c);
        if (deviation) s->deviation[c] = (float)qw_gguf_number(h, deviation, c);
    }
    return QW_OK;
}

static qw_status open_mmproj(const char *path, size_t hidden, qw_tower_files *out, qw_error *err) {
    qw_tower_shape shape = USUAL_SHAPE;
    qw_catalog catalog = {0};
    qw_gguf_header header = {0};
    qw_status st = qw_catalog_add_file(&catalog, path, err);
    if (st == QW_OK) st = qw_gguf_header_read(&catalog, &header, err);
    if (st == QW_OK) st = read_mmproj_settings(&header, &shape, out, err);
    qw_gguf_header_free(&header);
    for (size_t i = 0; i < catalog.entries.count && st == QW_OK; i++)
        if (strstr(catalog.entries.items[i].name, "deepstack"))
            st = QW_FAIL(err, QW_UNSUPPORTED, DEEPSTACK_REFUSAL);
    if (st != QW_OK) {
        qw_catalog_free(&catalog);
        return st;
    }
    rename_entries(&catalog, rename_gguf_tensor);
    flatten_patch_weights(&catalog);
    const qw_entry *table = qw_catalog_find(&catalog, QW_TOWER_PREFIX "pos_embed.weight");
    if (table) shape.table_side = (size_t)sqrt((double)table->dims[0]);
    qw_reader *reader = qw_alloc(1, sizeof *reader);
    qw_reader_init(reader, catalog, find_in_mmproj);
    return open_weights(&shape, hidden, &reader->source, QW_PATCH_FRAMES_APART, out, err);
}

qw_status qw_tower_files_open_mmproj(const char *path, size_t hidden, qw_tower_files *out,
                                     qw_error *err) {
    *out = (qw_tower_files){NULL, QW_USUAL_MIN_PIXELS, QW_USUAL_MAX_PIXELS};
    qw_status st = open_mmproj(path, hidden, out, err);
    if (st != QW_OK) qw_error_prefix(err, "%s", path);
    return st;
}

/* --- Either --- */

void qw_tower_files_close(qw_tower_files *files) {
    qw_tower_weights_close(files->weights);
    *files = (qw_tower_files){0};
}

qw_status qw_tower_files_check(const qw_tower_files *files, qw_error *err) {
    if (stamp_of(files->catalog) == files->stamp) return QW_OK;
    return QW_FAIL(err, QW_CORRUPT, "%s has changed; restart qwarm to use the new vision tower",
                   files->catalog->files.items[0].path);
}

qw_status qw_tower_files_digest(const qw_tower_files *files, qw_digest *out, qw_error *err) {
    const size_t piece_bytes = 256 * QW_KIB;
    const qw_catalog *catalog = files->catalog;
    qw_status st = qw_tower_files_check(files, err);
    qw_checksummer *sum = qw_checksummer_begin();
    qw_checksummer_add(sum, &files->weights->shape, sizeof files->weights->shape);
    char *piece = qw_alloc(piece_bytes, 1);
    for (size_t i = 0; catalog && i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        qw_checksummer_add(sum, entry->name, strlen(entry->name));
        qw_checksummer_add(sum, entry->type, strlen(entry->type));
        for (size_t at = 0; at < entry->bytes && st == QW_OK; at += piece_bytes) {
            size_t size = qw_min(piece_bytes, entry->bytes - at);
            st = qw_catalog_read(catalog, entry->place, at, size, piece, err);
            qw_checksummer_add(sum, piece, size);
        }
    }
    free(piece);
    *out = qw_checksummer_end(sum);
    return st;
}
