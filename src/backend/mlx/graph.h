/* graph.h: the forward pass, as a graph of MLX's operations on the default stream. */
#pragma once
#include "backend/mlx/pattern.h"
#include "backend/mlx/sequence.h"

namespace qw::mlx {

/* One segment's inputs to a DeltaNet layer. Any prefix of the segment can be replayed from them. */
struct DeltaInputs {
    array queries, keys, values, decay, strength; /* [1][token]... */
    Arrays window; /* The convolution's history, and then its new inputs [token][channel]. */
};

/* Consecutive tokens of one sequence in a pass. */
struct Segment {
    Sequence *sequence;
    int count;
    int row, position; /* Of the first token. */
    qw_window window;
    std::vector<DeltaInputs> *record = nullptr; /* Gets an entry for each DeltaNet layer. */
};

/* Of different sequences. Matrix products cover the tokens of all, in this order, and attention
 * and DeltaNet take one segment at a time. */
using Batch = std::vector<Segment>;

struct GraphSettings {
    bool fuses;               /* Compiles runs of elementwise operations into one kernel each. */
    mx::Dtype attention_type; /* Of queries and scores. */
    size_t score_bytes;       /* The most that one block of attention's scores may take. */
};

class Graph {
  public:
    Graph(const Tensors &weights, GraphSettings chosen);

    /* Updates the sequences, and returns the last layer's output [wanted][hidden] for the last
     * `wanted` tokens. With several segments all tokens must be wanted. If every segment has one
     * token nothing is evaluated, and otherwise the pass is sent to the device layer by layer. */
    array feed(const Batch &batch, const array &tokens, int wanted) const;
    /* f32 [row][vocab], for rows of feed's result. */
    array logits(const array &hidden) const;
    /* The state after only the first `count` tokens of a recorded pass. */
    static DeltaState replay(const DeltaState &before, const DeltaInputs &inputs, int count);

    /* The model's output [1][hidden], for one row of feed's result. */
    array output_at(const array &residual, int row) const;
    /* The MTP layer's logits [count][vocab] for each guess. `sequences` has one for each. */
    Arrays guess(const qw_guess *guesses, const std::vector<Sequence *> &sequences) const;

  private:
    /* The parts of a layer that do not depend on the position. */
    enum Part { BEFORE_ATTENTION, AFTER_ATTENTION, DELTA_LAYER, PARTS };
    Arrays run_part(Part part, size_t layer, const Arrays &inputs, const Formula &formula) const;

    array norm(const array &x, const float *const &factors) const;
    array times(const qw_matrix &view, const array &x) const;
    array times_experts(const qw_matrix &view, const array &x, const std::optional<array> &rows,
                        const array &experts) const;
    array apply_head(const array &output) const;
    array embed(const array &tokens) const;

    array split_heads(const array &x, const float *const *factors) const;
    Arrays project(const qw_layer &layer, const array &residual, int wanted) const;
    array rotate(const array &heads, int position) const;
    array attend_block(const array &queries, const array &keys, const array &values, int row,
                       qw_window window) const;
    array attend(const array &queries, const array &keys, const array &values, int row,
                 qw_window window) const;
    /* The MTP layer has the index after the last. */
    const qw_layer &layer_at(size_t index) const;
    array *kv_at(const Segment &segment, size_t index) const;
    Arrays store_kv(size_t index, const Batch &batch, const array &residual, int wanted) const;
    array attention_layer(size_t index, const Batch &batch, const array &residual,
                          int wanted) const;

    array regroup(const array &x, size_t outer, mx::Shape shape) const;
    DeltaInputs delta_inputs(const qw_delta_weights &w, const Arrays &history,
                             const Arrays &projected) const;
    array delta_net(const qw_delta_weights &w, const Batch &batch, std::vector<DeltaState> &states,
                    const array &x) const;
    array delta_layer(size_t index, const Batch &batch, const array &residual, int wanted) const;
    void start_layer(size_t index, const Batch &batch) const;

    array run_experts(const qw_expert_weights &w, const array &x, const array &chosen) const;
    array add_ffn(const qw_layer &layer, const array &residual) const;

    array join(const array &tokens, const array &outputs) const;
    void update_mtp(const Batch &batch, const array &tokens, const array &residual) const;

    const Tensors &tensors;
    const qw_shape &s;
    GraphSettings settings;
    std::vector<size_t> kind_index; /* Per layer: how many layers of its kind precede it. */
    Formula swiglu, sigmoid_gate, convolve, delta_gates, add_mixture;
    array query_factors, key_factors; /* They turn an RMS norm into DeltaNet's. */
    array first_row, each_row; /* [1][1] and [1][active expert]: indices for one token's experts. */
    mutable std::vector<std::optional<Pattern>> patterns; /* [layer][part], for one token. */
};

} // namespace qw::mlx
