#include "backend/mlx/convert.h"

#include <algorithm>

extern "C" {
#include "model/quantize.h"
#include "model/untile.h"
}

namespace qw::mlx {
namespace {

constexpr size_t MAX_GROUP_COLS = 128;
constexpr int NVFP4_GROUP_COLS = 16;

template <class T> T *row_of(array &rows, size_t row) {
    return reinterpret_cast<T *>(rows.data<uint8_t>() +
                                 row * size_t(rows.shape(-1)) * rows.itemsize());
}

/* Only a file in mxfp8 gives FP8 in blocks of 32 columns, so those scales are powers of two. */
std::optional<Mode> mode_of(qw_layout layout) {
    if (layout.scaling == QW_UNSCALED) return Mode::FLOATS;
    if (layout.coding == QW_FP4)
        return layout.scaling == QW_SCALED_E8M0 ? Mode::MXFP4 : Mode::NVFP4;
    if (layout.coding == QW_FP8 && layout.block_cols == QW_GROUP_COLS) return Mode::MXFP8;
    bool is_even = layout.coding >= QW_INT2 && layout.coding <= QW_INT8;
    if (is_even && !qw_scaling_splits_groups(layout.scaling)) return Mode::AFFINE;
    return std::nullopt;
}

/* The narrowest type that holds a layout's floats, or its scales and offsets. */
qw_coding exact_type(qw_layout layout) {
    switch (layout.scaling) {
    case QW_UNSCALED: return layout.coding;
    case QW_AFFINE_F16: return QW_F16;
    case QW_AFFINE_BF16: return QW_BF16;
    default: return QW_F32;
    }
}

/* Calls visit(header, the column in its block, the group's index) for each group of columns. */
template <class Visit> void for_groups(const qw_matrix &tile, size_t group_cols, Visit visit) {
    const uint8_t *header = tile.data;
    size_t block_bytes = qw_block_bytes(tile.layout);
    for (size_t group = 0; group * group_cols < tile.cols; header += block_bytes)
        for (size_t col = 0; col < tile.layout.block_cols; col += group_cols)
            visit(header, col, group++);
}

void convert_floats(const qw_matrix &tile, Matrix &to, size_t first) {
    for (size_t r = 0; r < tile.rows; r++) {
        if (to.format.floats == QW_F32) {
            qw_matrix_row(&tile, r, row_of<float>(to.values, first + r));
            continue;
        }
        uint16_t *row = row_of<uint16_t>(to.values, first + r);
        for (size_t c = 0; c < tile.cols; c++)
            row[c] = reinterpret_cast<const uint16_t *>(tile.data)[c * QW_TILE_ROWS + r];
    }
}

/* `get(header, col, row)` returns a scale and an offset of type T. */
template <class T, class Get>
void put_affine_scales(const qw_matrix &tile, Matrix &to, size_t first, Get get) {
    T *scales = row_of<T>(*to.scales, first);
    T *offsets = row_of<T>(*to.offsets, first);
    size_t stride = size_t(to.scales->shape(-1));
    for_groups(tile, size_t(to.format.group_cols),
               [&](const uint8_t *header, size_t col, size_t i) {
                   for (size_t r = 0; r < tile.rows; r++, i += stride)
                       std::tie(scales[i], offsets[i]) = get(header, col, r);
               });
}

/* A centred layout's offset is its scale times a power of two. So the two round alike, and the
 * middle code still stands for 0. */
void convert_affine_scales(const qw_matrix &tile, Matrix &to, size_t first) {
    auto exact = [&](const uint8_t *header, size_t col, size_t row) {
        qw_span_scale span = qw_block_span(tile.layout, header, row, col);
        return std::pair(span.scale, span.offset - span.scale * float(span.centre));
    };
    auto copied = [](const uint8_t *header, size_t, size_t row) {
        const uint16_t *fields = reinterpret_cast<const uint16_t *>(header);
        return std::pair(fields[row], fields[QW_TILE_ROWS + row]);
    };
    auto rounded = [&](const uint8_t *header, size_t col, size_t row) {
        auto [scale, offset] = exact(header, col, row);
        return std::pair(qw_bf16_from_float(scale), qw_bf16_from_float(offset));
    };
    if (to.format.floats == QW_F32)
        put_affine_scales<float>(tile, to, first, exact);
    else if (to.format.floats == exact_type(tile.layout))
        put_affine_scales<uint16_t>(tile, to, first, copied);
    else
        put_affine_scales<uint16_t>(tile, to, first, rounded);
}

void convert_exponents(const qw_matrix &tile, Matrix &to, size_t first) {
    uint8_t *scales = row_of<uint8_t>(*to.scales, first);
    size_t stride = size_t(to.scales->shape(-1));
    for_groups(tile, QW_GROUP_COLS, [&](const uint8_t *header, size_t, size_t i) {
        const float *powers = reinterpret_cast<const float *>(header);
        for (size_t r = 0; r < tile.rows; r++, i += stride)
            scales[i] =
                to.format.mode == Mode::MXFP4 ? header[r] : uint8_t(qw_float_bits(powers[r]) >> 23);
    });
}

/* MLX only writes scales without a sign, so a scale's sign moves to its codes. */
void convert_nvfp4_scales(const qw_matrix &tile, Matrix &to, size_t first) {
    uint8_t *scales = row_of<uint8_t>(*to.scales, first);
    uint64_t *codes = row_of<uint64_t>(to.values, first); /* A word for each group. */
    size_t stride = size_t(to.scales->shape(-1));
    for_groups(tile, NVFP4_GROUP_COLS, [&](const uint8_t *header, size_t col, size_t i) {
        for (size_t r = 0; r < tile.rows; r++, i += stride) {
            uint8_t scale = header[col / NVFP4_GROUP_COLS * QW_TILE_ROWS + r];
            scales[i] = scale & 0x7f;
            if (scale & 0x80) codes[i] ^= 0x8888888888888888;
        }
    });
    float factor = 0;
    memcpy(&factor, tile.data + QW_MATRIX_SCALE_OFFSET, sizeof factor);
    std::fill_n(to.row_factors->data<float>() + first, tile.rows, factor);
}

void convert_directly(const qw_matrix &tile, Matrix &to, size_t first) {
    if (to.format.mode == Mode::FLOATS) return convert_floats(tile, to, first);
    qw_untile_codes(&tile, row_of<uint8_t>(to.values, first));
    if (to.format.mode == Mode::AFFINE)
        convert_affine_scales(tile, to, first);
    else if (to.format.mode == Mode::NVFP4)
        convert_nvfp4_scales(tile, to, first);
    else
        convert_exponents(tile, to, first);
}

} // namespace

bool has_format(qw_layout layout) {
    return mode_of(layout).has_value();
}

/* These models are trained in bf16, and their activations may overflow binary16. */
qw_coding preferred_type(qw_layout layout) {
    if (layout.scaling == QW_UNSCALED) return layout.coding;
    return layout.scaling == QW_AFFINE_F16 ? QW_F16 : QW_BF16;
}

Format format_for(qw_layout layout, qw_coding type) {
    if (!has_format(layout)) layout = qw_plain_layout(QW_INT8);
    Mode mode = *mode_of(layout);
    qw_coding exact = exact_type(layout) == type ? type : QW_F32;
    int bits = int(qw_coding_bits(layout.coding));
    if (mode == Mode::FLOATS) return {mode, 0, 0, exact};
    if (mode != Mode::AFFINE)
        return {mode, bits, mode == Mode::NVFP4 ? NVFP4_GROUP_COLS : int(QW_GROUP_COLS), type};
    size_t group_cols = qw_scaling_is_nested(layout.scaling)
                            ? size_t(QW_GROUP_COLS)
                            : qw_min(layout.block_cols, MAX_GROUP_COLS);
    return {mode, bits, int(group_cols), type == QW_BF16 ? QW_BF16 : exact};
}

size_t bytes_in(Format format, size_t weights) {
    size_t float_bytes = dtype_of(format.floats).size();
    if (format.mode == Mode::FLOATS) return weights * float_bytes;
    size_t group_bytes = format.mode == Mode::AFFINE ? 2 * float_bytes : 1;
    return weights * size_t(format.bits) / 8 + weights / size_t(format.group_cols) * group_bytes;
}

Matrix allocate_matrix(Format format, const mx::Shape &shape) {
    mx::Dtype floats = dtype_of(format.floats);
    if (format.mode == Mode::FLOATS) return {format, allocate(shape, floats)};
    mx::Shape words = shape;
    mx::Shape groups = shape;
    words.back() = shape.back() / 32 * format.bits;
    groups.back() = shape.back() / format.group_cols;
    bool is_affine = format.mode == Mode::AFFINE;
    Matrix matrix = {format, allocate(words, mx::uint32),
                     allocate(groups, is_affine ? floats : mx::uint8)};
    if (is_affine) matrix.offsets = allocate(groups, floats);
    if (format.mode == Mode::NVFP4)
        matrix.row_factors = allocate(mx::Shape(shape.begin(), shape.end() - 1), mx::float32);
    return matrix;
}

void convert_tile(const qw_matrix &tile, Matrix &to, size_t first) {
    if (has_format(tile.layout)) return convert_directly(tile, to, first);
    qw_matrix rounded = {qw_plain_layout(QW_INT8), tile.rows, tile.cols, nullptr};
    float *values = static_cast<float *>(qw_alloc(QW_TILE_ROWS * tile.cols, sizeof *values));
    uint8_t *packed = static_cast<uint8_t *>(qw_alloc(qw_matrix_tile_bytes(&rounded), 1));
    for (size_t row = 0; row < tile.rows; row++)
        qw_matrix_row(&tile, row, values + row * tile.cols);
    qw_tile_pack(QW_INT8, values, tile.cols, packed);
    rounded.data = packed;
    convert_directly(rounded, to, first);
    free(packed);
    free(values);
}

void finish_matrix(Matrix &matrix) {
    if (!matrix.row_factors) return;
    const float *factors = matrix.row_factors->data<float>();
    if (std::all_of(factors, factors + matrix.row_factors->size(), [](float f) { return f == 1; }))
        matrix.row_factors.reset();
}

} // namespace qw::mlx
