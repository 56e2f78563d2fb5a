/* tensors.h: a model's weights as MLX's arrays, filled a piece at a time. */
#pragma once
#include <mlx/ops.h>

#include <cstring>
#include <optional>
#include <unordered_map>
#include <vector>

extern "C" {
#include "backend/backend.h"
}

namespace qw::mlx {

namespace mx = ::mlx::core;
using mx::array;
using Arrays = std::vector<array>;

/* Not initialised. The host may write to it for as long as no running graph reads it. */
array allocate(mx::Shape shape, mx::Dtype type);

/* Runs fn(task) for each task below `count`. It must not throw. */
template <class Fn> void run_tasks(qw_pool *pool, size_t count, Fn fn) {
    qw_pool_run(
        pool, count,
        [](void *context, size_t task, size_t) { (*static_cast<Fn *>(context))(task); }, &fn);
}

/* [out][in], or [expert][out][in]. Without scales the values are floats. */
struct Matrix {
    array values;
    std::optional<array> scales, offsets;
    int group_cols, bits;
};

/* Fails if a tensor has no exact form in MLX. */
QW_MUST_USE qw_status check_layouts(const qw_weights &weights, qw_error *err);

/* The float type of most of the weights. Activations of any other would make MLX convert a
 * matrix's scales, those of all experts included, in every product. */
qw_coding commonest_float_type(const qw_weights &weights);

class Tensors {
  public:
    /* `type` is that of the activations. Floats of another type are held as f32. */
    Tensors(const qw_weights &weights, qw_coding type) : plan(weights), coding(type) {}

    mx::Dtype type() const;
    size_t bytes() const;

    /* Takes these bytes of the planned block: whole tiles and vectors, in order. */
    void receive(qw_pool *pool, const uint8_t *piece, size_t offset, size_t size);
    bool complete() const {
        return next_slot == plan.slots.count;
    }

    /* By the views of `plan`, which hold no data themselves. */
    const Matrix &operator[](const qw_matrix &view) const {
        return matrices.at(&view);
    }
    const array &operator[](const float *const &view) const {
        return vectors.at(&view)[0];
    }
    /* [tap][1][channel] */
    const Arrays &taps(const float *const &view) const {
        return vectors.at(&view);
    }

    const qw_weights &plan;

  private:
    qw_coding held_type(qw_layout layout) const;
    Matrix make_matrix(const qw_slot &slot) const;
    void receive_tiles(qw_pool *pool, const qw_slot &slot, const uint8_t *data, size_t first,
                       size_t count);
    void receive_vector(const qw_slot &slot, const float *values);

    qw_coding coding;
    size_t next_slot = 0;
    std::unordered_map<const void *, Matrix> matrices;
    std::unordered_map<const void *, Arrays> vectors;
};

} // namespace qw::mlx
