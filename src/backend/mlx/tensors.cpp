#include "backend/mlx/tensors.h"

#include <algorithm>
#include <span>

extern "C" {
#include "model/untile.h"
}

namespace qw::mlx {
namespace {

std::span<const qw_slot> slots_of(const qw_weights &weights) {
    return {weights.slots.items, weights.slots.count};
}

mx::Dtype dtype_of(qw_coding type) {
    return type == QW_F16 ? mx::float16 : type == QW_BF16 ? mx::bfloat16 : mx::float32;
}

size_t planned_bytes(const qw_slot &slot) {
    return slot.matrix ? qw_matrix_bytes(slot.matrix)
                       : slot.tensor.rows * slot.tensor.cols * sizeof(float);
}

void *row_of(array &rows, size_t row) {
    return rows.data<uint8_t>() + row * size_t(rows.shape(-1)) * rows.itemsize();
}

} // namespace

array allocate(mx::Shape shape, mx::Dtype type) {
    size_t bytes = type.size();
    for (int size : shape) bytes *= size_t(size);
    mx::allocator::Data data = mx::allocator::malloc(bytes);
    if (!data.buffer().ptr()) throw std::bad_alloc();
    return array(std::move(data), std::move(shape), type);
}

qw_status check_layouts(const qw_weights &weights, qw_error *err) {
    for (const qw_slot &slot : slots_of(weights))
        if (const char *obstacle = slot.matrix ? qw_untile_obstacle(slot.matrix->layout) : nullptr)
            return QW_FAIL(err, QW_UNSUPPORTED,
                           "MLX cannot hold these weights exactly: %s %s. Files made for MLX can "
                           "be served on it",
                           slot.tensor.name, obstacle);
    return QW_OK;
}

qw_coding commonest_float_type(const qw_weights &weights) {
    size_t bytes[QW_BF16 + 1] = {};
    for (const qw_slot &slot : slots_of(weights))
        if (slot.matrix) bytes[qw_untile_float_type(slot.matrix->layout)] += planned_bytes(slot);
    return qw_coding(std::max_element(std::begin(bytes), std::end(bytes)) - bytes);
}

mx::Dtype Tensors::type() const {
    return dtype_of(coding);
}

qw_coding Tensors::held_type(qw_layout layout) const {
    return qw_untile_float_type(layout) == coding ? coding : QW_F32;
}

size_t Tensors::bytes() const {
    size_t total = 0;
    for (const qw_slot &slot : slots_of(plan)) {
        size_t count = slot.tensor.rows * slot.tensor.cols;
        qw_layout layout = slot.matrix ? slot.matrix->layout : qw_plain_layout(QW_F32);
        size_t float_bytes = dtype_of(held_type(layout)).size();
        total += qw_coding_is_integer(layout.coding)
                     ? count * qw_coding_bits(layout.coding) / 8 +
                           count / qw_untile_group_cols(layout) * 2 * float_bytes
                     : count * float_bytes;
    }
    return total;
}

Matrix Tensors::make_matrix(const qw_slot &slot) const {
    const qw_tensor &tensor = slot.tensor;
    qw_layout layout = slot.matrix->layout;
    mx::Dtype floats = dtype_of(held_type(layout));
    auto rows_of = [&](size_t cols, mx::Dtype element) {
        if (!tensor.experts) return allocate({int(tensor.rows), int(cols)}, element);
        return allocate({int(tensor.experts), int(tensor.rows / tensor.experts), int(cols)},
                        element);
    };
    if (!qw_coding_is_integer(layout.coding)) return {rows_of(tensor.cols, floats), {}, {}, 0, 0};
    size_t group_cols = qw_untile_group_cols(layout);
    size_t bits = qw_coding_bits(layout.coding);
    return {rows_of(tensor.cols * bits / 32, mx::uint32), rows_of(tensor.cols / group_cols, floats),
            rows_of(tensor.cols / group_cols, floats), int(group_cols), int(bits)};
}

void Tensors::receive_tiles(qw_pool *pool, const qw_slot &slot, const uint8_t *data, size_t first,
                            size_t count) {
    const qw_matrix &view = *slot.matrix;
    if (first == 0) matrices.emplace(&view, make_matrix(slot));
    Matrix &matrix = matrices.at(&view);
    run_tasks(pool, count, [&](size_t i) {
        size_t row = (first + i) * QW_TILE_ROWS;
        qw_matrix tile = {view.layout, qw_min(QW_TILE_ROWS, view.rows - row), view.cols,
                          data + i * qw_matrix_tile_bytes(&view)};
        qw_untile(&tile, {held_type(view.layout), row_of(matrix.values, row),
                          matrix.scales ? row_of(*matrix.scales, row) : nullptr,
                          matrix.offsets ? row_of(*matrix.offsets, row) : nullptr});
    });
}

/* A norm's factors get the activations' type, because they decide the type of its result. The other
 * vectors stay f32. */
void Tensors::receive_vector(const qw_slot &slot, const float *values) {
    const qw_tensor &tensor = slot.tensor;
    Arrays &held = vectors[slot.vector];
    bool norm = tensor.kind == QW_TENSOR_NORM || tensor.kind == QW_TENSOR_OFFSET_NORM;
    if (norm)
        held.emplace_back(values, mx::Shape{int(tensor.cols)}, type());
    else if (tensor.kind != QW_TENSOR_CONV)
        held.emplace_back(values, mx::Shape{1, int(tensor.cols)}, mx::float32);
    else
        for (size_t tap = 0; tap < QW_CONV_WIDTH; tap++)
            held.emplace_back(values + tap * tensor.rows, mx::Shape{1, int(tensor.rows)},
                              mx::float32);
}

void Tensors::receive(qw_pool *pool, const uint8_t *piece, size_t offset, size_t size) {
    for (; !complete(); next_slot++) {
        const qw_slot &slot = plan.slots.items[next_slot];
        size_t slot_end = slot.offset + planned_bytes(slot);
        size_t first = qw_max(offset, slot.offset);
        size_t end = qw_min(offset + size, slot_end);
        if (first >= end) return;
        const uint8_t *data = piece + (first - offset);
        if (slot.matrix) {
            size_t tile_bytes = qw_matrix_tile_bytes(slot.matrix);
            receive_tiles(pool, slot, data, (first - slot.offset) / tile_bytes,
                          (end - first) / tile_bytes);
        } else {
            receive_vector(slot, reinterpret_cast<const float *>(data));
        }
        if (end < slot_end) return;
    }
}

} // namespace qw::mlx
