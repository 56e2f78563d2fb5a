/* graph.h: the forward pass, as a graph of MLX's operations on the default stream. */
#pragma once
#include "backend/mlx/attention.h"
#include "backend/mlx/pattern.h"
#include "backend/mlx/queue.h"
#include "backend/mlx/rotation.h"
#include "backend/mlx/sequence.h"
#include "backend/mlx/tensors.h"

namespace qw::mlx {

/* One segment's inputs to a DeltaNet layer. Any prefix of the segment can be replayed from them. */
struct DeltaInputs {
    array queries, keys, values, decay, strength; /* [1][token]... */
    Arrays window; /* The convolution's history, and then its new inputs [token][channel]. */
};

/* What a pass keeps of a draft. */
struct Record {
    std::vector<DeltaInputs> delta;    /* For each DeltaNet layer. */
    std::optional<array> ngram_window; /* The n-gram layer's history, and then its new inputs. */
};

/* Consecutive tokens of one sequence in a pass. */
struct Segment {
    Sequence *sequence;
    int count;
    int row, position; /* Of the first token. */
    qw_window window;
    Record *record = nullptr;
    std::optional<Rotation> rotation = {}; /* In an image, it replaces `position`. */
    std::optional<array> ngrams = {};      /* The tokens' rows of the n-gram table. */
};

/* Of different sequences. Matrix products cover the tokens of all, in this order, and attention
 * and DeltaNet take one segment at a time. */
using Batch = std::vector<Segment>;

class Graph {
  public:
    /* `compiles` turns each run of elementwise operations into one kernel. */
    Graph(const Tensors &weights, Attention chosen, bool compiles, Queue &device_queue);

    /* [token][hidden], which a pass takes as `inputs`. */
    array embed(const array &tokens) const;
    /* For `count` tokens of an image that starts at `position`. */
    Rotation image_rotation(qw_image_span image, size_t count, size_t position) const;

    /* A pass has two halves, which update the sequences and send their layers to the device as they
     * go. The first runs the leading layers, which use neither KV nor positions, and returns the
     * residual [token][hidden]. */
    array begin_pass(const Batch &batch, const array &inputs) const;
    /* The second returns the last layer's output for the last `wanted` tokens, not yet sent. With
     * several segments all tokens must be wanted. */
    array end_pass(const Batch &batch, const array &inputs, array residual, int wanted) const;
    array run_pass(const Batch &batch, const array &inputs, int wanted) const {
        return end_pass(batch, inputs, begin_pass(batch, inputs), wanted);
    }
    bool has_leading_layers() const {
        return leading_layers > 0;
    }

    /* f32 [row][vocab], for rows of a pass's result. */
    array logits(const array &hidden) const;
    /* The state after only the first `count` tokens of a recorded pass. */
    static DeltaState replay(const DeltaState &before, const DeltaInputs &inputs, int count);

    /* Likewise for the n-gram layer. */
    static array ngram_history(const array &window, int count);

    /* The model's output [1][hidden], for one row of a pass's result. */
    array output_at(const array &residual, int row) const;
    /* The MTP layer's logits [count][vocab] for each guess. `sequences` has one for each. */
    Arrays guess(const qw_guess *guesses, const std::vector<Sequence *> &sequences) const;

    const Attention attention;

  private:
    /* The parts of a layer that do not depend on the position. */
    enum Part { BEFORE_ATTENTION, AFTER_ATTENTION, DELTA_LAYER, PARTS };
    Arrays run_part(Part part, size_t layer, const Arrays &inputs, const Formula &formula) const;

    array norm(const array &x, const float *const &factors) const;
    array times(const qw_matrix &view, const array &x) const;
    template <class Product>
    Arrays apply_pair(const qw_matrix &first, const qw_matrix &second, Product product) const;
    Arrays times_pair(const qw_matrix &first, const qw_matrix &second, const array &x) const;
    array apply_head(const array &output) const;

    /* streams.cpp. The first three also serve a model without streams. */
    struct Block {
        array input;
        array shares; /* [token][stream], of the block's output. Without them, any array. */
    };
    array first_residual(const array &inputs) const;
    Block begin_block(const float *const &factors, const qw_stream_gate &gate,
                      const array &residual) const;
    array end_block(const array &residual, const array &shares, const array &update) const;
    array split_streams(const array &x) const;
    array norm_streams(const array &x, const float *const &factors) const;
    array add_ngrams(const Batch &batch, const array &residual) const;
    array *index_at(const Segment &segment, size_t index) const;
    void store_index_keys(size_t index, const Segment &segment, const array &raw) const;

    /* What `project` returns. The last three are only there with streams. */
    enum Projection { KEYS, VALUES, QUERIES, GATES, SHARES, INDEX_KEYS, INDEX_QUERIES };
    array split_heads(const array &x, const float *const *factors) const;
    Arrays project(const qw_layer &layer, const array &residual, int wanted) const;
    array rotate(const array &heads, const Segment &segment) const;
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
    void submit_layer(size_t index, const Batch &batch, const array &residual) const;

    array run_experts(const qw_expert_weights &w, const array &x, const array &chosen) const;
    array add_ffn(const qw_layer &layer, const array &residual) const;

    array as_output(const array &residual, const float *const &factors) const;
    array join(const array &inputs, const array &outputs) const;
    void update_mtp(const Batch &batch, const array &inputs, const array &residual) const;

    const Tensors &tensors;
    const qw_shape &s;
    Queue &queue;
    size_t leading_layers;
    std::vector<size_t> kind_index; /* Per layer: how many layers of its kind precede it. */
    Formula swiglu, sigmoid_gate, convolve, delta_gates, add_mixture;
    array unit_factors;        /* They turn an RMS norm into DeltaNet's L2 norm. */
    array first_row, each_row; /* [1][1] and [1][active expert]: indices for one token's experts. */
    std::optional<array> yarn_periods;
    std::vector<double> frequencies;                      /* Of the rotary pairs. */
    mutable std::vector<std::optional<Pattern>> patterns; /* [layer][part], for one token. */
};

} // namespace qw::mlx
