#include "backend/mlx/tensors.h"

#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <span>

#include "backend/mlx/convert.h"

extern "C" {
#include "base/units.h"
}

namespace qw::mlx {
namespace {

std::span<const qw_slot> slots_of(const qw_weights &weights) {
    return {weights.slots.items, weights.slots.count};
}

size_t planned_bytes(const qw_slot &slot) {
    return slot.matrix ? qw_matrix_bytes(slot.matrix)
                       : slot.tensor.rows * slot.tensor.cols * sizeof(float);
}

size_t held_bytes(const qw_slot &slot, qw_coding type) {
    if (!slot.matrix) return planned_bytes(slot);
    return bytes_in(format_for(slot.matrix->layout, type), slot.tensor.rows * slot.tensor.cols);
}

/* On CUDA, what the host can write is managed memory, and an operation's result is the device's
 * own. The freed buffer leaves MLX's cache, or the next result would reuse it. */
void copy_to_device(array &x) {
    array copy = x + array(0, x.dtype());
    copy.eval();
    mx::synchronize();
    x = copy;
    mx::clear_cache();
}

} // namespace

/* A file of Q6_K alone grows by 37%, and one of 4 bits or fewer doubles. */
qw_status check_layouts(const qw_weights &weights, qw_error *err) {
    size_t grown = weights.bytes;
    const qw_slot *largest = nullptr;
    for (const qw_slot &slot : slots_of(weights)) {
        if (!slot.matrix || has_format(slot.matrix->layout)) continue;
        grown += held_bytes(slot, QW_BF16) - qw_min(planned_bytes(slot), held_bytes(slot, QW_BF16));
        if (!largest || planned_bytes(slot) > planned_bytes(*largest)) largest = &slot;
    }
    if (2 * grown <= 3 * weights.bytes) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "MLX has no format for tensors such as %s, and at 8 bits the weights would take "
                   "%s instead of %s. It takes MLX's files, and GGUF's Q4_K_M and larger",
                   largest->tensor.name, qw_format_bytes(grown).text,
                   qw_format_bytes(weights.bytes).text);
}

qw_coding activation_type(const qw_weights &weights) {
    size_t bytes[QW_BF16 + 1] = {};
    for (const qw_slot &slot : slots_of(weights))
        if (slot.matrix) bytes[preferred_type(slot.matrix->layout)] += planned_bytes(slot);
    return qw_coding(std::max_element(std::begin(bytes), std::end(bytes)) - bytes);
}

Tensors::Tensors(const qw_weights &weights, qw_coding type, bool device_memory)
    : plan(weights), coding(type), copies_to_device(device_memory) {
    for (size_t i = 0; i < plan.shape.layers; i++) join_pairs(plan.layers[i]);
    if (plan.has_mtp) join_pairs(plan.mtp.layer);
}

/* The first of each pair is loaded before the second. */
void Tensors::join_pairs(const qw_layer &layer) {
    const qw_matrix *pairs[][2] = {{&layer.attention.key, &layer.attention.value},
                                   {&layer.delta.qkv, &layer.delta.z},
                                   {&layer.delta.a, &layer.delta.b},
                                   {&layer.gate, &layer.up},
                                   {&layer.experts.gate, &layer.experts.up}};
    for (auto [first, second] : pairs) {
        if (first->rows == 0 ||
            format_for(first->layout, coding) != format_for(second->layout, coding))
            continue;
        second_of[first] = second;
        first_of[second] = first;
    }
}

size_t Tensors::bytes() const {
    size_t total = 0;
    for (const qw_slot &slot : slots_of(plan)) total += held_bytes(slot, coding);
    return total;
}

std::vector<Format> Tensors::formats(bool experts) const {
    std::vector<Format> found;
    for (const qw_slot &slot : slots_of(plan)) {
        if (!slot.matrix || (slot.tensor.experts > 0) != experts) continue;
        Format format = format_for(slot.matrix->layout, coding);
        if (std::ranges::count(found, format) == 0) found.push_back(format);
    }
    return found;
}

void Tensors::receive_tiles(qw_pool *pool, const qw_slot &slot, const uint8_t *data, size_t first,
                            size_t count) {
    const qw_matrix &view = *slot.matrix;
    bool is_second = first_of.contains(&view);
    const qw_matrix *key = is_second ? first_of.at(&view) : &view;
    /* These count the rows of one expert, which are whole tiles. */
    size_t experts = qw_max(slot.tensor.experts, 1);
    size_t own_rows = view.rows / experts;
    size_t all_rows = (key->rows + (is_joined(*key) ? second_of.at(key)->rows : 0)) / experts;
    size_t skipped_rows = is_second ? key->rows / experts : 0;
    if (first == 0 && !is_second) {
        mx::Shape shape = {int(all_rows), int(view.cols)};
        if (slot.tensor.experts) shape.insert(shape.begin(), int(experts));
        matrices.emplace(key, allocate_matrix(format_for(view.layout, coding), shape));
    }
    Matrix &matrix = matrices.at(key);
    run_tasks(pool, count, [&](size_t i) {
        size_t row = (first + i) * QW_TILE_ROWS;
        qw_matrix tile = {view.layout, qw_min(QW_TILE_ROWS, view.rows - row), view.cols,
                          data + i * qw_matrix_tile_bytes(&view)};
        convert_tile(tile, matrix, row / own_rows * all_rows + skipped_rows + row % own_rows);
    });
    if (is_joined(view) || first + count < qw_matrix_tiles(&view)) return;
    finish_matrix(matrix);
    if (!copies_to_device) return;
    copy_to_device(matrix.values);
    if (matrix.scales) copy_to_device(*matrix.scales);
    if (matrix.offsets) copy_to_device(*matrix.offsets);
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
