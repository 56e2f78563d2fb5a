/* graph.h: the forward pass, as a graph of MLX's operations on the default stream. */
#pragma once
#include "backend/mlx/pattern.h"
#include "backend/mlx/sequence.h"

namespace qw::mlx {

/* All that one pass fed to a DeltaNet layer, from which any opening of it can be replayed. */
struct DeltaInputs {
    array queries, keys, values, decay, strength; /* [1][token]... */
    Arrays window; /* The convolution's history, and then its new inputs [token][channel]. */
};

struct GraphSettings {
    bool fuses;               /* Compiles runs of elementwise operations into one kernel each. */
    mx::Dtype attention_type; /* Of queries and scores. */
    size_t score_bytes;       /* The most that one block of attention's scores may take. */
};

class Graph {
  public:
    Graph(const Tensors &tensors, GraphSettings chosen);

    /* Puts `tokens` at `position` of the sequence, and returns the last layer's output
     * [wanted][hidden] for the last `wanted` of them. One token evaluates nothing; more are sent to
     * the device layer by layer. */
    array feed(Sequence &sequence, const array &tokens, int position, int wanted,
               std::vector<DeltaInputs> *record = nullptr) const;
    /* f32 [row][vocab], for rows of feed's result. */
    array logits(const array &hidden) const;
    /* The state after only the first `count` tokens of a recorded pass. */
    static DeltaState replay(const DeltaState &before, const DeltaInputs &inputs, int count);

    /* mtp.cpp. The model's output after the first `count` rows of a pass, and guesses: their ids
     * and their logits. */
    array output_after(const array &residual, int count) const;
    Arrays guess(Sequence &sequence, qw_token token, int position, int oldest, int count) const;

    qw_window attention_window = {};

  private:
    /* The parts of a layer that do not depend on the position. */
    enum Part { BEFORE_ATTENTION, AFTER_ATTENTION, DELTA_LAYER, PARTS };
    Arrays run_part(Part part, size_t layer, const Arrays &inputs, const Formula &formula) const;

    array norm(const array &x, const float *const &factors) const;
    array times(const qw_matrix &view, const array &x) const;
    array times_experts(const qw_matrix &view, const array &x, const std::optional<array> &rows,
                        const array &experts) const;
    array score(const array &output) const;
    array embed(const array &tokens) const;

    array split_heads(const array &x, const float *const *factors) const;
    Arrays project(const qw_layer &layer, const array &residual, int wanted) const;
    array rotate(const array &heads, int position) const;
    array attend_block(const array &queries, const array &keys, const array &values, int position,
                       qw_window window) const;
    array attend(const array &queries, const array &keys, const array &values, int position,
                 qw_window window) const;
    /* The MTP layer has the index after the last. */
    const qw_layer &layer_at(size_t index) const;
    Arrays remember(size_t index, array *kv, const array &residual, int position, int wanted) const;
    array attention_layer(size_t index, array *kv, const array &residual, int position, int wanted,
                          qw_window window) const;

    array regroup(const array &x, size_t outer, mx::Shape shape) const;
    DeltaInputs delta_inputs(const qw_delta_weights &w, const Arrays &history,
                             const array &x) const;
    array delta_net(const qw_delta_weights &w, DeltaState &state, const array &x,
                    std::vector<DeltaInputs> *record) const;
    array delta_layer(size_t index, DeltaState &state, const array &residual, int wanted,
                      std::vector<DeltaInputs> *record) const;

    array run_experts(const qw_expert_weights &w, const array &x, const array &chosen) const;
    array add_ffn(const qw_layer &layer, const array &residual) const;

    array join(const array &tokens, const array &outputs) const;
    void follow(Sequence &sequence, const array &tokens, const array &residual, int position) const;

    const Tensors &held;
    const qw_shape &s;
    GraphSettings settings;
    Formula swiglu, sigmoid_gate, convolve, delta_gates, add_mixture;
    array query_factors, key_factors; /* They turn an RMS norm into DeltaNet's. */
    array first_row, each_row;        /* [1][1] and [1][active expert]: one token's gathers. */
    mutable std::vector<std::optional<Pattern>> patterns; /* [layer][part], for one token. */
};

} // namespace qw::mlx
