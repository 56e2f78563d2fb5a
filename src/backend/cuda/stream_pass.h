/* stream_pass.h: enqueues Qwen4's parts of a pass, in either phase. */
#pragma once
#include "backend/cuda/gpu.h"

namespace qw {

class StreamPass {
  public:
    /* `spans` is NULL in decode. The embeddings must be on their way to the residual. */
    StreamPass(const Gpu &owner, const Launch &current, int count, const PrefillPass *prefill);

    /* Folds the last block's output into the streams, and makes the next block's input. Before the
     * mixer of the n-gram layer, it also adds the n-grams. Without `output`, that is the residual.
     */
    void begin_block(const float *norm, const qw_stream_gate &gate, Update output = {});

    /* These take the place of launch_attention. With no heads, they only store the rows. In decode
     * the indexer's projections must be in the buffer of products. */
    void attend_decode(const Attention &a, const qw_attention_weights &w, size_t index) const;
    void attend_prefill(const Attention &whole, const qw_attention_weights &w, size_t index,
                        const PrefillPass &view) const;

    /* From now on the pass has only these tokens. */
    void narrow_to(const PrefillPass &ends);

    /* Turns the streams into the MTP layer's, from the embeddings in the residual. */
    void join_mtp(bool guesses);

  private:
    /* Tokens that one launch takes: a span in prefill, and all of them in decode. */
    struct Run {
        const Cursor *by_token;
        size_t first;
        int tokens;
        const Cursor *span; /* The host's copy, in prefill. */
        float *snapshot;
    };
    template <class Visit> void for_runs(Visit visit) const;

    struct Product {
        const qw_matrix &matrix;
        float *out;
    };
    void multiply(const qw_half *input, int rows, int stride, Product first,
                  const Product *second = nullptr) const;
    Indexing indexing_of(const Attention &a, const qw_attention_weights &w, size_t index) const;
    void keep(const Run &run, const History &history) const;
    void add_ngrams(const Update &output);
    void gate_prefill(const qw_stream_gate &gate, const Update &output) const;
    void gate_decode(const float *norm, const qw_stream_gate &gate);

    const Gpu &gpu;
    const StreamBuffers &b;
    const qw_shape &shape;
    const Launch &launch;
    const PrefillPass *spans;
    Streams streams;
    int width; /* Of all streams. */
    Fold due = Fold::START;
};

} // namespace qw
