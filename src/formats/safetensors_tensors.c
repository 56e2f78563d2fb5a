#include "formats/safetensors_tensors.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/quant_config.h"
#include "formats/table.h"
#include "formats/table_manifest.h"

#define MLX_PREFIX "language_model.model."
#define EXPERTS ".experts."
#define WEIGHT ".weight"
#define INJECT "block_inject_weight.weight"
#define FIRST_GATE "layers.0.attn_hyper_connection."

typedef struct {
    qw_reader base;
    qw_int_scheme scheme;
    bool norms_shifted, mtp_norms_shifted; /* An offset norm holds 1 + w. */
} safetensors_reader;

/* Also finds "X.weight" under the names that packed integers have in its place. */
static const qw_entry *find_entry(const qw_catalog *catalog, const char *name) {
    static const char *const PREFIXES[] = {"model.language_model.", MLX_PREFIX, "model.",
                                           "language_model.", ""};
    static const char *const PACKED[] = {".qweight", ".weight_packed"};
    bool is_weight = qw_str_ends(qw_str_of(name), WEIGHT);
    int stem = (int)(strlen(name) - (is_weight ? strlen(WEIGHT) : 0));
    const qw_entry *entry = NULL;
    for (size_t i = 0; i < QW_COUNT(PREFIXES) && !entry; i++) {
        entry = qw_catalog_find(catalog, "%s%s", PREFIXES[i], name);
        for (size_t p = 0; is_weight && p < QW_COUNT(PACKED) && !entry; p++)
            entry = qw_catalog_find(catalog, "%s%.*s%s", PREFIXES[i], stem, name, PACKED[p]);
    }
    return entry;
}

bool qw_safetensors_has_mtp(const qw_catalog *catalog) {
    return find_entry(catalog, QW_MTP_PREFIX "pre_fc_norm_hidden.weight") != NULL;
}

/* An entry that should hold [matrices][rows][cols], and what is found out about it. */
typedef struct {
    const qw_catalog *catalog;
    const qw_entry *entry;
    size_t matrices, rows, cols;
    qw_int_scheme config_scheme;
    qw_error *err;

    qw_layout layout;
    qw_int_scheme scheme;
    const qw_entry *scales, *offsets, *matrix_scales;
    qw_coding scale_type;
} lookup;

static qw_status in_entry(const lookup *l, const qw_entry *entry, qw_status st) {
    return qw_catalog_prefix_error(l->catalog, entry, st, l->err);
}

static qw_status expect(const lookup *l, const qw_entry *entry, size_t rows, size_t cols,
                        size_t element_bytes) {
    size_t bytes = l->matrices * rows * cols * element_bytes;
    qw_status st = qw_entry_expect(entry, l->matrices, rows, cols, l->err);
    if (st == QW_OK && entry->bytes != bytes)
        st = QW_FAIL(l->err, QW_CORRUPT, "has offsets that do not span its %zu bytes", bytes);
    return in_entry(l, entry, st);
}

static qw_status expect_floats(const lookup *l, const qw_entry *entry, size_t rows, size_t cols,
                               qw_coding *type) {
    assert(entry);
    *type = !strcmp(entry->type, "BF16") ? QW_BF16 : !strcmp(entry->type, "F16") ? QW_F16 : QW_F32;
    if (*type == QW_F32 && strcmp(entry->type, "F32") != 0)
        return in_entry(l, entry,
                        QW_FAIL(l->err, QW_UNSUPPORTED,
                                "has type %s; qwarm reads BF16, F16 and F32, and matrices also as "
                                "F8_E4M3, MLX's U32 or packed I32",
                                entry->type));
    return expect(l, entry, rows, cols, qw_coding_bits(*type) / 8);
}

/* Finds the entry that has the matrix's name, with `ending` instead of `dropped`. */
static qw_status find_companion(const lookup *l, const char *dropped, const char *ending,
                                const qw_entry **out) {
    qw_str stem = qw_str_of(l->entry->name);
    if (qw_str_ends(stem, dropped)) stem.size -= strlen(dropped);
    char name[160];
    snprintf(name, sizeof name, "%.*s%s", (int)stem.size, stem.data, ending);
    *out = qw_catalog_find(l->catalog, "%s", name);
    return *out ? QW_OK : QW_FAIL_MISSING(l->catalog, name, l->err);
}

static qw_status inspect_fp8(lookup *l) {
    l->layout = (qw_layout){QW_FP8, QW_SCALED_F32, l->cols % QW_FP8_BLOCK ? 64 : QW_FP8_BLOCK};
    QW_TRY(expect(l, l->entry, l->rows, l->cols, 1));
    QW_TRY(find_companion(l, "", "_scale_inv", &l->scales));
    return expect_floats(l, l->scales, qw_div_up(l->rows, QW_FP8_BLOCK),
                         qw_div_up(l->cols, QW_FP8_BLOCK), &l->scale_type);
}

/* MLX's modes whose scales are bytes: mxfp4, mxfp8 and nvfp4. */
static qw_status inspect_mlx_floats(lookup *l, size_t bits, size_t group) {
    if (!(group == 32 && (bits == 4 || bits == 8)) && !(group == 16 && bits == 4))
        return in_entry(l, l->scales,
                        QW_FAIL(l->err, QW_UNSUPPORTED,
                                "has a byte per %zu columns of %zu bits; qwarm reads mxfp4, mxfp8 "
                                "and nvfp4",
                                group, bits));
    l->layout = bits == 8     ? (qw_layout){QW_FP8, QW_SCALED_F32, 32}
                : group == 32 ? (qw_layout){QW_FP4, QW_SCALED_E8M0, 32}
                              : (qw_layout){QW_FP4, QW_SCALED_E4M3_16, 64};
    if (group == 16) (void)find_companion(l, ".weight", ".global_scale", &l->matrix_scales);
    QW_TRY(expect(l, l->entry, l->rows, l->cols * bits / 32, 4));
    return expect(l, l->scales, l->rows, l->cols / group, 1);
}

/* A module's mode, bits and group size follow from its codes and scales, so the overrides
 * per module in config.json are not needed. */
static qw_status inspect_mlx(lookup *l) {
    QW_TRY(find_companion(l, ".weight", ".scales", &l->scales));
    assert(l->scales);
    size_t words = qw_entry_last_dim(l->entry);
    size_t blocks = qw_entry_last_dim(l->scales);
    size_t bits = words * 32 % l->cols ? 0 : words * 32 / l->cols;
    size_t group = blocks == 0 || l->cols % blocks ? 0 : l->cols / blocks;
    if (strcmp(l->scales->type, "U8") == 0) return inspect_mlx_floats(l, bits, group);
    QW_TRY(find_companion(l, ".weight", ".biases", &l->offsets));
    if (bits < 2 || bits == 7 || bits > 8)
        return in_entry(
            l, l->entry,
            QW_FAIL(l->err, QW_UNSUPPORTED,
                    "has %zu words for %zu columns; qwarm reads 2, 3, 4, 5, 6 and 8 bits", words,
                    l->cols));
    if (group != 32 && group != 64 && group != 128)
        return in_entry(
            l, l->scales,
            QW_FAIL(l->err, QW_UNSUPPORTED,
                    "has %zu scales for %zu columns; qwarm reads groups of 32, 64 and 128", blocks,
                    l->cols));
    qw_coding offset_type = QW_F32;
    QW_TRY(expect(l, l->entry, l->rows, words, 4));
    QW_TRY(expect_floats(l, l->scales, l->rows, blocks, &l->scale_type));
    QW_TRY(expect_floats(l, l->offsets, l->rows, blocks, &offset_type));
    if (offset_type != l->scale_type)
        return in_entry(l, l->offsets,
                        QW_FAIL(l->err, QW_UNSUPPORTED, "has type %s, and its scales have %s",
                                l->offsets->type, l->scales->type));
    l->layout = (qw_layout){bits == 8 ? QW_INT8 : (qw_coding)(QW_INT2 + bits - 2),
                            offset_type == QW_BF16  ? QW_AFFINE_BF16
                            : offset_type == QW_F16 ? QW_AFFINE_F16
                                                    : QW_AFFINE_F32,
                            (uint32_t)group};
    return QW_OK;
}

/* As in MLX files, each module's bits and group size follow from its shapes. */
static qw_status infer_int_scheme(lookup *l, size_t *group_count) {
    qw_packing packing = l->config_scheme.packing;
    bool transposed = packing != QW_PACKING_COMPRESSED_TENSORS;
    if (packing == QW_PACKING_NONE || l->entry->rank != 2 || l->matrices != 1)
        return in_entry(
            l, l->entry,
            QW_FAIL(l->err, QW_UNSUPPORTED,
                    "holds packed integers in a way that config.json does not describe"));
    QW_TRY(find_companion(l, transposed ? ".qweight" : ".weight_packed",
                          transposed ? ".scales" : ".weight_scale", &l->scales));
    size_t words = l->entry->dims[transposed ? 0 : 1];
    size_t bits = packing == QW_PACKING_AWQ ? 4 : words * 32 / l->cols;
    size_t groups = l->scales->rank == 2 ? l->scales->dims[transposed ? 0 : 1] : 0;
    if (bits != 4 && bits != 8)
        return in_entry(l, l->entry,
                        QW_FAIL(l->err, QW_UNSUPPORTED,
                                "has %zu words for %zu columns; qwarm reads 4 and 8 bits", words,
                                l->cols));
    if (groups == 0 || l->cols % groups != 0 || l->cols / groups % QW_GROUP_COLS != 0)
        return in_entry(l, l->scales,
                        QW_FAIL(l->err, QW_UNSUPPORTED,
                                "has %zu scales for %zu columns; a group must be a multiple of 32",
                                groups, l->cols));
    l->scheme = l->config_scheme;
    l->scheme.bits = bits;
    l->scheme.group_cols = l->cols / groups;
    *group_count = groups;
    return QW_OK;
}

/* With "act-order", each column names its group, and the layouts only hold groups in order. */
static qw_status check_group_order(const lookup *l, const char *dropped, const char *ending) {
    const qw_entry *index = NULL;
    if (find_companion(l, dropped, ending, &index) != QW_OK) return QW_OK;
    QW_TRY(expect(l, index, 1, l->cols, sizeof(uint32_t)));
    uint32_t *groups = qw_alloc(l->cols, sizeof *groups);
    qw_status st = qw_catalog_read(l->catalog, index->place, 0, index->bytes, groups, l->err);
    for (size_t first = 0; first < l->cols && st == QW_OK; first += l->scheme.group_cols) {
        uint32_t group = (uint32_t)(first / l->scheme.group_cols);
        bool ordered = true;
        for (size_t i = 0; i < l->scheme.group_cols; i++) ordered &= groups[first + i] == group;
        if (!ordered)
            st = in_entry(l, index, QW_FAIL(l->err, QW_UNSUPPORTED, QW_ACT_ORDER_REFUSAL));
    }
    free(groups);
    return st;
}

static qw_status inspect_packed_ints(lookup *l) {
    size_t groups = 0;
    QW_TRY(infer_int_scheme(l, &groups));
    size_t col_words = l->cols * l->scheme.bits / 32;
    size_t row_words = qw_div_up(l->rows * l->scheme.bits, 32);
    if (l->scheme.packing == QW_PACKING_COMPRESSED_TENSORS) {
        QW_TRY(expect(l, l->entry, l->rows, col_words, 4));
        QW_TRY(expect_floats(l, l->scales, l->rows, groups, &l->scale_type));
        QW_TRY(check_group_order(l, ".weight_packed", ".weight_g_idx"));
        /* Old releases also store the zero points of symmetric weights, as plain bytes. */
        qw_status st = find_companion(l, ".weight_packed", ".weight_zero_point", &l->offsets);
        l->scheme.symmetric &= st != QW_OK || strcmp(l->offsets->type, "I32") != 0;
        if (!l->scheme.symmetric) QW_TRY(st);
        if (!l->scheme.symmetric) QW_TRY(expect(l, l->offsets, row_words, groups, 4));
    } else {
        bool awq = l->scheme.packing == QW_PACKING_AWQ;
        QW_TRY(expect(l, l->entry, awq ? l->cols : col_words, awq ? row_words : l->rows, 4));
        QW_TRY(expect_floats(l, l->scales, groups, l->rows, &l->scale_type));
        QW_TRY(check_group_order(l, ".qweight", ".g_idx"));
        QW_TRY(find_companion(l, ".qweight", ".qzeros", &l->offsets));
        QW_TRY(expect(l, l->offsets, groups, row_words, 4));
    }
    l->layout = qw_int_scheme_layout(l->scheme, l->scale_type);
    return QW_OK;
}

/* Checks the entry, and fills out[l->matrices]. */
static qw_status locate(lookup *l, const qw_tensor *tensor, size_t first_row,
                        qw_matrix_place *out) {
    bool matrix = qw_tensor_is_matrix(tensor);
    if (matrix && strcmp(l->entry->type, "U32") == 0) {
        QW_TRY(inspect_mlx(l));
    } else if (matrix && strcmp(l->entry->type, "I32") == 0 && !strstr(l->entry->name, "gate_up")) {
        QW_TRY(inspect_packed_ints(l));
    } else if (matrix && strcmp(l->entry->type, "F8_E4M3") == 0) {
        QW_TRY(inspect_fp8(l));
    } else {
        qw_coding type = QW_F32;
        QW_TRY(expect_floats(l, l->entry, l->rows, l->cols, &type));
        l->layout = qw_plain_layout(type);
    }
    for (size_t i = 0; i < l->matrices; i++) {
        out[i] = (qw_matrix_place){.values = qw_entry_place(l->entry, i, l->matrices),
                                   .scale_type = l->scale_type,
                                   .first_row = first_row};
        if (l->scales) out[i].scales = qw_entry_place(l->scales, i, l->matrices);
        if (l->offsets) out[i].offsets = qw_entry_place(l->offsets, i, l->matrices);
    }
    /* MLX stores the greatest weight, which the greatest E4M3 scale and FP4 code stand for. */
    return qw_catalog_read_matrix_scales(l->catalog, l->matrix_scales, 448 * 6, l->matrices, out,
                                         l->err);
}

/* For "layers.0.mlp.experts.up_proj.weight", the entry "layers.0.mlp" + middle + ending. */
static const qw_entry *find_experts(const qw_catalog *catalog, const qw_tensor *tensor,
                                    const char *middle, const char *ending, char name[160]) {
    int stem = (int)(strstr(tensor->name, EXPERTS) - tensor->name);
    snprintf(name, 160, "%.*s%s%s", stem, tensor->name, middle, ending);
    return find_entry(catalog, name);
}

static qw_status locate_each_expert(lookup *all, const qw_tensor *tensor, const char *projection,
                                    qw_matrix_place *out) {
    const lookup unread = *all;
    for (size_t i = 0; i < tensor->experts; i++) {
        char middle[48];
        char name[160];
        snprintf(middle, sizeof middle, EXPERTS "%zu.", i);
        lookup l = unread;
        l.matrices = 1;
        l.entry = find_experts(l.catalog, tensor, middle, projection, name);
        if (!l.entry) return QW_FAIL_MISSING(l.catalog, i ? name : tensor->name, l.err);
        QW_TRY(locate(&l, tensor, 0, out + i));
        if (i > 0 &&
            !(qw_layout_equal(l.layout, all->layout) && qw_int_scheme_equal(l.scheme, all->scheme)))
            return in_entry(
                &l, l.entry,
                QW_FAIL(l.err, QW_UNSUPPORTED, "is not stored as the other experts are"));
        all->layout = l.layout;
        all->scheme = l.scheme;
    }
    return QW_OK;
}

/* MLX stacks the experts. Hugging Face either stacks them, with each expert's gate rows before its
 * up rows, or has a tensor for each. */
static qw_status locate_experts(lookup *l, const qw_tensor *tensor, qw_matrix_place *out) {
    const char *projection = strstr(tensor->name, EXPERTS) + strlen(EXPERTS);
    char name[160];
    l->entry = find_experts(l->catalog, tensor, ".switch_mlp.", projection, name);
    if (l->entry) return locate(l, tensor, 0, out);
    bool down = projection[0] == 'd';
    l->entry = find_experts(l->catalog, tensor, EXPERTS, down ? "down_proj" : "gate_up_proj", name);
    if (!l->entry) return locate_each_expert(l, tensor, projection, out);
    size_t first_row = projection[0] == 'u' ? l->rows : 0;
    if (!down) l->rows *= 2;
    return locate(l, tensor, first_row, out);
}

/* The entry whose name is the tensor's with `other` in place of `ending`, or NULL. */
static const qw_entry *find_sibling(const qw_catalog *catalog, const qw_tensor *tensor,
                                    const char *ending, const char *other) {
    if (!qw_str_ends(qw_str_of(tensor->name), ending)) return NULL;
    char name[160];
    snprintf(name, sizeof name, "%.*s%s", (int)(strlen(tensor->name) - strlen(ending)),
             tensor->name, other);
    return find_entry(catalog, name);
}

/* The indexer's two projections share a tensor. In one MLX dialect, so do a gate's down and inject
 * matrices. */
static qw_status locate_single(lookup *l, const qw_tensor *tensor, qw_matrix_place *out) {
    static const char DOWN[] = "input_mix_weight_down.weight";
    static const char BOTH[] = "indexer.index_qk_proj.weight";
    const qw_entry *joined = NULL;
    size_t first_row = 0;
    l->entry = find_entry(l->catalog, tensor->name);
    if ((joined = find_sibling(l->catalog, tensor, "indexer.q_proj.weight", BOTH))) {
        l->rows += QW_INDEX_DIM;
    } else if ((joined = find_sibling(l->catalog, tensor, "indexer.k_proj.weight", BOTH))) {
        first_row = (size_t)QW_INDEX_HEADS * QW_INDEX_DIM;
    } else if (!l->entry && (joined = find_sibling(l->catalog, tensor, INJECT, DOWN))) {
        first_row = qw_max(joined->dims[0], QW_STREAMS) - QW_STREAMS;
    } else if (strstr(tensor->name, "_hyper_connection.") && strstr(tensor->name, DOWN) &&
               !find_sibling(l->catalog, tensor, DOWN, INJECT)) {
        l->rows += QW_STREAMS;
    }
    l->rows += first_row;
    if (joined) l->entry = joined;
    if (!l->entry) return QW_FAIL_MISSING(l->catalog, tensor->name, l->err);
    QW_TRY(locate(l, tensor, first_row, out));
    if (l->rows == tensor->rows || l->scheme.packing == QW_PACKING_NONE) return QW_OK;
    return in_entry(l, l->entry,
                    QW_FAIL(l->err, QW_UNSUPPORTED, "joins two matrices, and cannot be packed"));
}

static qw_status find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    safetensors_reader *reader = (safetensors_reader *)source;
    qw_tensor_place *place = qw_reader_new_place(&reader->base, tensor);
    lookup l = {.catalog = &reader->base.catalog,
                .matrices = qw_tensor_matrices(tensor),
                .rows = qw_tensor_matrix_rows(tensor),
                .cols = tensor->cols,
                .config_scheme = reader->scheme,
                .err = err};
    QW_TRY((tensor->experts ? locate_experts : locate_single)(&l, tensor, place->matrices));
    place->int_scheme = l.scheme;
    tensor->place = place;
    tensor->stored = l.layout;
    tensor->converted =
        tensor->kind == QW_TENSOR_OFFSET_NORM &&
        (qw_tensor_is_mtp(tensor) ? reader->mtp_norms_shifted : reader->norms_shifted);
    return QW_OK;
}

/* "ngram_embedding." is followed by a shard's number in one of three spellings, or by none. */
static const qw_entry *find_shard(const qw_catalog *catalog, const char *stem, size_t index) {
    static const char *const SPELLINGS[] = {"shard_", "shards.", ""};
    char name[160];
    for (size_t i = 0; i < QW_COUNT(SPELLINGS); i++) {
        snprintf(name, sizeof name, "%sngram_embedding.%s%zu" WEIGHT, stem, SPELLINGS[i], index);
        const qw_entry *entry = find_entry(catalog, name);
        if (entry) return entry;
    }
    snprintf(name, sizeof name, "%sngram_embedding" WEIGHT, stem);
    return index == 0 ? find_entry(catalog, name) : NULL;
}

/* An FP8 table has one scale for all its shards. */
static qw_status locate_fp8_shard(safetensors_reader *reader, lookup *l, const char *stem,
                                  qw_matrix_place *out) {
    qw_tensor scale = {.kind = QW_TENSOR_BIAS, .rows = 1, .cols = 1};
    snprintf(scale.name, sizeof scale.name, "%sngram_embedding.weight_scale", stem);
    l->layout = (qw_layout){QW_FP8, QW_SCALED_F32, 64};
    out->values = l->entry->place;
    QW_TRY(expect(l, l->entry, l->rows, l->cols, 1));
    QW_TRY(find(&reader->base.source, &scale, l->err));
    return qw_reader_read_row(&reader->base, &scale, 0, &out->matrix_scale, l->err);
}

static qw_status add_shard(safetensors_reader *reader, const char *stem, const qw_entry *entry,
                           size_t width, qw_table_shards *shards, qw_error *err) {
    size_t rows = qw_max(qw_min(entry->dims[0], QW_NGRAM_HEADS * QW_MAX_NGRAM_BASE), 1);
    qw_tensor tensor = {"ngram_embedding", QW_TENSOR_EMBEDDING, rows, width};
    qw_tensor_place *place = qw_reader_new_place(&reader->base, &tensor);
    lookup l = {&reader->base.catalog, entry, 1, rows, width, .err = err};
    QW_TRY(strcmp(entry->type, "F8_E4M3") == 0 ? locate_fp8_shard(reader, &l, stem, place->matrices)
                                               : locate(&l, &tensor, 0, place->matrices));
    tensor.place = place;
    tensor.stored = l.layout;
    qw_table_shard shard = {tensor, {entry, l.scales, l.offsets}};
    const qw_entry *records = NULL;
    if (strcmp(stem, QW_MANIFEST_STEM) == 0 &&
        find_companion(&l, WEIGHT, QW_RECORDS_SUFFIX, &records) == QW_OK) {
        place->record_bytes = records->bytes / rows;
        shard = (qw_table_shard){tensor, {records}};
    }
    QW_PUSH(shards, shard);
    return QW_OK;
}

/* Leaves `out` alone if the file lacks the constant. A float would round the multipliers. */
static qw_status read_constants(const qw_catalog *catalog, const char *stem, const char *ending,
                                size_t count, uint64_t *out, qw_error *err) {
    char name[160];
    snprintf(name, sizeof name, "%s%s", stem, ending);
    lookup l = {catalog, find_entry(catalog, name), 1, .err = err};
    if (!l.entry) return QW_OK;
    if (strcmp(l.entry->type, "I64") != 0)
        return in_entry(&l, l.entry,
                        QW_FAIL(err, QW_CORRUPT, "has type %s, and must be I64", l.entry->type));
    QW_TRY(expect(&l, l.entry, 1, count, sizeof *out));
    return qw_catalog_read(catalog, l.entry->place, 0, count * sizeof *out, out, err);
}

static qw_status open_table(qw_source *source, const qw_ngram_shape *shape, qw_table **out,
                            qw_error *err) {
    safetensors_reader *reader = (safetensors_reader *)source;
    const qw_catalog *catalog = &reader->base.catalog;
    qw_ngram_hash hash = shape->hash;
    char stem[48];
    snprintf(stem, sizeof stem, "layers.%zu.ple.ple_embedding.", shape->layer);
    QW_TRY(
        read_constants(catalog, stem, "layer_multipliers", QW_NGRAM_ORDER, hash.multipliers, err));
    QW_TRY(
        read_constants(catalog, stem, "ngram_heads_vocab_sizes", QW_NGRAM_HEADS, hash.sizes, err));
    QW_TRY(read_constants(catalog, stem, "ngram_heads_offsets", QW_NGRAM_HEADS, hash.offsets, err));
    /* A manifest overrules a table among the weights, of which some shards may be left. */
    if (find_shard(catalog, QW_MANIFEST_STEM, 0)) snprintf(stem, sizeof stem, QW_MANIFEST_STEM);
    qw_table_shards shards = {0};
    qw_status st = QW_OK;
    for (const qw_entry *entry; st == QW_OK && (entry = find_shard(catalog, stem, shards.count));)
        st = add_shard(reader, stem, entry, shape->width, &shards, err);
    if (st == QW_OK && shards.count > 0)
        return qw_table_open(&reader->base, shards, hash, out, err);
    free(shards.items);
    return st == QW_OK ? QW_FAIL_MISSING(catalog, "ngram_embedding.shard_0.weight", err) : st;
}

/* NaN if the norm cannot be read; planning it reports why. */
static float mean_of_norm(qw_reader *reader, const char *name) {
    qw_tensor norm = {.kind = QW_TENSOR_NORM, .rows = 1};
    snprintf(norm.name, sizeof norm.name, "%s", name);
    const qw_entry *entry = find_entry(&reader->catalog, name);
    norm.cols = entry ? qw_min(qw_entry_last_dim(entry), QW_STREAMS * QW_MAX_WIDTH) : 0;
    if (norm.cols == 0) return NAN;
    float *values = qw_alloc(norm.cols, sizeof *values);
    qw_error ignored;
    bool found = find(&reader->source, &norm, &ignored) == QW_OK &&
                 qw_reader_read_row(reader, &norm, 0, values, &ignored) == QW_OK;
    float sum = 0;
    for (size_t i = 0; i < norm.cols; i++) sum += values[i];
    free(values);
    return found ? sum / (float)norm.cols : NAN;
}

/* MLX's converter adds 1 to the offset norms, and at the same time transposes the convolution from
 * [channels, 1, taps] to [channels, taps, 1]. */
static bool is_from_mlx(const qw_catalog *catalog) {
    for (size_t i = 0; i < catalog->entries.count; i++)
        if (qw_str_ends(qw_str_of(catalog->entries.items[i].name), "linear_attn.conv1d.weight"))
            return qw_entry_last_dim(&catalog->entries.items[i]) == 1;
    return qw_catalog_find(catalog, MLX_PREFIX "norm.weight") != NULL;
}

/* MLX's files of Qwen4 may hold either form. Those without an inject matrix are shifted, and of the
 * others only the values can tell: this norm's w has a reported mean of -0.1. */
static bool norms_are_shifted(qw_reader *reader) {
    if (!is_from_mlx(&reader->catalog)) return false;
    return !find_entry(&reader->catalog, FIRST_GATE INJECT) ||
           mean_of_norm(reader, FIRST_GATE "hc_norm.weight") > 0.4F;
}

/* MLX's converter drops the MTP layer. Some tools that put it back shift its norms and some do not,
 * so only the values can tell. This norm's w is negative in Qwen's models, with reported means of
 * -0.44 and -0.73, and 1 + w is positive. A wrong answer only makes the drafts useless. */
static bool mtp_norms_are_shifted(qw_reader *reader) {
    return mean_of_norm(reader, QW_MTP_PREFIX "pre_fc_norm_embedding.weight") > 0.1F;
}

qw_source *qw_safetensors_source(qw_catalog catalog, qw_int_scheme scheme, qw_mtp_norms mtp_norms) {
    safetensors_reader *reader = qw_alloc(1, sizeof *reader);
    qw_reader_init(&reader->base, catalog, find);
    reader->base.source.open_table = open_table;
    reader->scheme = scheme;
    reader->norms_shifted = norms_are_shifted(&reader->base);
    reader->mtp_norms_shifted = mtp_norms == QW_MTP_NORMS_UNKNOWN
                                    ? reader->norms_shifted && mtp_norms_are_shifted(&reader->base)
                                    : mtp_norms == QW_MTP_NORMS_SHIFTED;
    return &reader->base.source;
}
