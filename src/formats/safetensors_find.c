#include "formats/safetensors_find.h"

#include <stdio.h>

#include "base/buffer.h"

#define MLX_PREFIX "language_model.model."
#define EXPERTS ".experts."

/* The converter turns the convolution from [channels, 1, taps] to [channels, taps, 1] with it. */
bool qw_safetensors_has_whole_norms(const qw_catalog *catalog) {
    for (size_t i = 0; i < catalog->entries.count; i++)
        if (qw_str_ends(qw_str_of(catalog->entries.items[i].name), "linear_attn.conv1d.weight"))
            return qw_entry_last_dim(&catalog->entries.items[i]) == 1;
    return qw_catalog_find(catalog, MLX_PREFIX "norm.weight") != NULL;
}

static const qw_entry *find_entry(const qw_catalog *catalog, const char *name) {
    static const char *const PREFIXES[] = {"model.language_model.", MLX_PREFIX, "model.",
                                           "language_model.", ""};
    const qw_entry *entry = NULL;
    for (size_t i = 0; i < QW_COUNT(PREFIXES) && !entry; i++)
        entry = qw_catalog_find(catalog, "%s%s", PREFIXES[i], name);
    return entry;
}

/* An entry that should hold [matrices][rows][cols], and what comes of it. */
typedef struct {
    const qw_catalog *catalog;
    const qw_entry *entry;
    size_t matrices, rows, cols;
    qw_error *err;

    qw_layout layout;
    const qw_entry *scales, *offsets;
    qw_coding scale_type;
} lookup;

static qw_status blame(const lookup *l, const qw_entry *entry, qw_status st) {
    return qw_catalog_blame(l->catalog, entry, st, l->err);
}

static qw_status expect(const lookup *l, const qw_entry *entry, size_t rows, size_t cols,
                        size_t element_bytes) {
    size_t bytes = l->matrices * rows * cols * element_bytes;
    qw_status st = qw_entry_expect(entry, l->matrices, rows, cols, l->err);
    if (st == QW_OK && entry->bytes != bytes)
        st = QW_FAIL(l->err, QW_CORRUPT, "has offsets that do not span its %zu bytes", bytes);
    return blame(l, entry, st);
}

static qw_status expect_floats(const lookup *l, const qw_entry *entry, size_t rows, size_t cols,
                               qw_coding *type) {
    *type = !strcmp(entry->type, "BF16") ? QW_BF16 : !strcmp(entry->type, "F16") ? QW_F16 : QW_F32;
    if (*type == QW_F32 && strcmp(entry->type, "F32") != 0)
        return blame(l, entry,
                     QW_FAIL(l->err, QW_UNSUPPORTED,
                             "has type %s; qwarm reads BF16, F16 and F32, and matrices also as "
                             "F8_E4M3 or MLX's U32",
                             entry->type));
    return expect(l, entry, rows, cols, qw_coding_bits(*type) / 8);
}

/* The entry whose name is that of the matrix with `ending` in the place of `dropped`. */
static qw_status find_companion(const lookup *l, const char *dropped, const char *ending,
                                const qw_entry **out) {
    qw_str stem = qw_str_of(l->entry->name);
    if (qw_str_ends(stem, dropped)) stem.size -= strlen(dropped);
    char name[160];
    snprintf(name, sizeof name, "%.*s%s", (int)stem.size, stem.data, ending);
    *out = qw_catalog_find(l->catalog, "%s", name);
    return *out ? QW_OK : QW_FAIL_MISSING(l->catalog, name, l->err);
}

static qw_status look_at_fp8(lookup *l) {
    l->layout = (qw_layout){QW_FP8, QW_SCALED_F32, l->cols % QW_FP8_BLOCK ? 64 : QW_FP8_BLOCK};
    QW_TRY(expect(l, l->entry, l->rows, l->cols, 1));
    QW_TRY(find_companion(l, "", "_scale_inv", &l->scales));
    return expect_floats(l, l->scales, qw_div_up(l->rows, QW_FP8_BLOCK),
                         qw_div_up(l->cols, QW_FP8_BLOCK), &l->scale_type);
}

/* The widths of the codes and of the scales tell each module's bits and group size, so the
 * overrides in config.json need not be matched with the modules' names. */
static qw_status look_at_mlx(lookup *l) {
    QW_TRY(find_companion(l, ".weight", ".scales", &l->scales));
    QW_TRY(find_companion(l, ".weight", ".biases", &l->offsets));
    size_t words = qw_entry_last_dim(l->entry);
    size_t blocks = qw_entry_last_dim(l->scales);
    size_t bits = words * 32 % l->cols ? 0 : words * 32 / l->cols;
    size_t group = blocks == 0 || l->cols % blocks ? 0 : l->cols / blocks;
    if (bits < 2 || bits == 7 || bits > 8)
        return blame(l, l->entry,
                     QW_FAIL(l->err, QW_UNSUPPORTED,
                             "has %zu words for %zu columns; qwarm reads 2, 3, 4, 5, 6 and 8 bits",
                             words, l->cols));
    if (group != 32 && group != 64 && group != 128)
        return blame(l, l->scales,
                     QW_FAIL(l->err, QW_UNSUPPORTED,
                             "has %zu scales for %zu columns; qwarm reads groups of 32, 64 and 128",
                             blocks, l->cols));
    qw_coding offset_type = QW_F32;
    QW_TRY(expect(l, l->entry, l->rows, words, 4));
    QW_TRY(expect_floats(l, l->scales, l->rows, blocks, &l->scale_type));
    QW_TRY(expect_floats(l, l->offsets, l->rows, blocks, &offset_type));
    if (offset_type != l->scale_type)
        return blame(l, l->offsets,
                     QW_FAIL(l->err, QW_UNSUPPORTED, "has type %s, and its scales have %s",
                             l->offsets->type, l->scales->type));
    l->layout = (qw_layout){bits == 8 ? QW_INT8 : (qw_coding)(QW_INT2 + bits - 2),
                            offset_type == QW_BF16  ? QW_AFFINE_BF16
                            : offset_type == QW_F16 ? QW_AFFINE_F16
                                                    : QW_AFFINE_F32,
                            (uint32_t)group};
    return QW_OK;
}

/* Checks the entry, and fills out[l->matrices]. */
static qw_status locate(lookup *l, const qw_tensor *tensor, size_t first_row,
                        qw_matrix_place *out) {
    bool matrix = tensor->kind < QW_TENSOR_NORM;
    if (matrix && strcmp(l->entry->type, "U32") == 0) {
        QW_TRY(look_at_mlx(l));
    } else if (matrix && strcmp(l->entry->type, "F8_E4M3") == 0) {
        QW_TRY(look_at_fp8(l));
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
    return QW_OK;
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
    for (size_t i = 0; i < tensor->experts; i++) {
        char middle[48];
        char name[160];
        snprintf(middle, sizeof middle, EXPERTS "%zu.", i);
        lookup l = *all;
        l.matrices = 1;
        l.entry = find_experts(l.catalog, tensor, middle, projection, name);
        if (!l.entry) return QW_FAIL_MISSING(l.catalog, i ? name : tensor->name, l.err);
        QW_TRY(locate(&l, tensor, 0, out + i));
        if (i > 0 && !qw_layout_equal(l.layout, all->layout))
            return blame(&l, l.entry,
                         QW_FAIL(l.err, QW_UNSUPPORTED, "is not stored as the other experts are"));
        all->layout = l.layout;
    }
    return QW_OK;
}

/* MLX stacks the experts. Hugging Face stacks them with the gate's rows before the up projection's,
 * or else keeps each apart. */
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

qw_status qw_safetensors_find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    qw_reader *reader = (qw_reader *)source;
    qw_matrix_place *out = qw_reader_place(reader, tensor)->matrices;
    lookup l = {.catalog = &reader->catalog,
                .matrices = qw_tensor_matrices(tensor),
                .rows = qw_tensor_matrix_rows(tensor),
                .cols = tensor->cols,
                .err = err};
    if (tensor->experts) {
        QW_TRY(locate_experts(&l, tensor, out));
    } else {
        l.entry = find_entry(l.catalog, tensor->name);
        if (!l.entry) return QW_FAIL_MISSING(l.catalog, tensor->name, err);
        QW_TRY(locate(&l, tensor, 0, out));
    }
    tensor->stored = l.layout;
    tensor->converted = reader->whole_norms && tensor->kind == QW_TENSOR_OFFSET_NORM;
    return QW_OK;
}
