/* tensors.h: a model's weights as MLX's arrays, filled a piece at a time. */
#pragma once
#include <unordered_map>

#include "backend/mlx/matrix.h"

namespace qw::mlx {

/* Fails if the tensors that MLX has no format for would make the model much larger. */
QW_MUST_USE qw_status check_layouts(const qw_weights &weights, qw_error *err);

/* The type of activations that suits most of the weights. With any other, MLX would convert a
 * matrix's scales, those of all experts included, in every product. */
qw_coding activation_type(const qw_weights &weights);

class Tensors {
  public:
    /* `type` is that of the activations. `device_memory` is for a GPU that does not share the
     * host's: each finished matrix is then copied there. */
    Tensors(const qw_weights &weights, qw_coding type, bool device_memory);

    mx::Dtype type() const {
        return dtype_of(coding);
    }
    size_t bytes() const;
    /* Without repeats: of the experts' matrices, or of all the others. */
    std::vector<Format> formats(bool experts) const;

    /* Takes these bytes of the planned block: whole tiles and vectors, in order. */
    void receive(qw_pool *pool, const uint8_t *piece, size_t offset, size_t size);
    bool complete() const {
        return next_slot == plan.slots.count;
    }

    /* Two matrices with the same input and layout are held as one, which saves a kernel. Its rows
     * (each expert's) are the first's and then the second's, and it is found by the first. */
    bool is_joined(const qw_matrix &first) const {
        return second_of.contains(&first);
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
    void join_pairs(const qw_layer &layer);
    void receive_tiles(qw_pool *pool, const qw_slot &slot, const uint8_t *data, size_t first,
                       size_t count);
    void receive_vector(const qw_slot &slot, const float *values);

    qw_coding coding;
    bool copies_to_device;
    size_t next_slot = 0;
    std::unordered_map<const qw_matrix *, const qw_matrix *> second_of, first_of;
    std::unordered_map<const void *, Matrix> matrices;
    std::unordered_map<const void *, Arrays> vectors;
};

} // namespace qw::mlx
