/* Qwen4's parts of the graph: gated streams, the n-gram layer and the indexer's keys. The residual
 * is then [token][stream * hidden]. */
#include <mlx/fast.h>

#include "backend/mlx/graph.h"

namespace qw::mlx {

/* [token][stream][hidden] */
array Graph::split_streams(const array &x) const {
    return mx::reshape(x, {-1, QW_STREAMS, int(s.hidden)});
}

array Graph::norm_streams(const array &x, const float *const &factors) const {
    return mx::fast::rms_norm(split_streams(x), std::nullopt, s.norm_eps) *
           split_streams(tensors[factors]);
}

array Graph::first_residual(const array &inputs) const {
    return s.stream_rank ? mx::tile(inputs, {1, QW_STREAMS}) : inputs;
}

Graph::Block Graph::begin_block(const float *const &factors, const qw_stream_gate &gate,
                                const array &residual) const {
    if (!s.stream_rank) return {norm(residual, factors), residual};
    array normed = norm_streams(residual, factors);
    array flat = mx::flatten(normed, 1);
    array quarter(1.0F / float(QW_STREAMS), flat.dtype());
    array low = times(gate.down, flat) * quarter;
    array gates = split_streams(times(gate.up, sigmoid_gate({low, low})[0]));
    array input = mx::mean(sigmoid_gate({gates, normed})[0], 1);
    if (gate.inject.rows == 0) return {input, residual};
    return {input, sigmoid_gate({times(gate.inject, flat) * quarter, array(2, flat.dtype())})[0]};
}

array Graph::end_block(const array &residual, const array &shares, const array &update) const {
    if (!s.stream_rank) return residual + update;
    return residual + mx::flatten(mx::expand_dims(shares, 2) * mx::expand_dims(update, 1), 1);
}

/* A slice would keep the rows of all tokens alive, and a gather copies. */
array Graph::ngram_history(const array &window, int count) {
    return mx::take(window, mx::arange(count, count + QW_NGRAM_HISTORY), 0);
}

array Graph::add_ngrams(const Batch &batch, const array &residual) const {
    const qw_ngram_weights &w = tensors.plan.ngram;
    Arrays parts;
    for (const Segment &segment : batch) parts.push_back(*segment.ngrams);
    array embeddings = mx::concatenate(std::move(parts), 0);
    array products = to_f32(norm_streams(times(w.key, embeddings), w.key_norm)) *
                     to_f32(norm_streams(residual, w.query_norm));
    array match = mx::sum(products, 2, /*keepdims=*/true) / array(std::sqrt(float(s.hidden)));
    array root = mx::sign(match) * mx::sqrt(mx::maximum(mx::abs(match), array(1e-6F)));
    array gated = mx::astype(mx::sigmoid(root) * mx::expand_dims(times(w.value, embeddings), 1),
                             residual.dtype());
    array inputs = mx::flatten(norm_streams(gated, w.conv_norm), 1);
    Arrays convolved;
    int first = 0;
    for (const Segment &segment : batch) {
        std::optional<array> &history = segment.sequence->ngram_history;
        array window = mx::concatenate({*history, cut(inputs, 0, first, first + segment.count)}, 0);
        Arrays terms;
        for (int at = 0; at <= QW_NGRAM_HISTORY; at += QW_NGRAM_ORDER)
            terms.push_back(cut(window, 0, at, at + segment.count));
        const Arrays &taps = tensors.taps(w.conv);
        terms.insert(terms.end(), taps.begin(), taps.end());
        convolved.push_back(convolve(terms)[0]);
        history = ngram_history(window, segment.count);
        if (segment.record) segment.record->ngram_window = window;
        first += segment.count;
    }
    return residual + mx::flatten(gated, 1) + mx::concatenate(std::move(convolved), 0);
}

/* The segment's raw keys, followed by its blocks' keys. */
array *Graph::index_at(const Segment &segment, size_t index) const {
    Sequence &sequence = *segment.sequence;
    return index < s.layers ? &sequence.index[2 * kind_index[index]] : sequence.mtp_index.data();
}

/* Each array is written before it is read, so that MLX can update it in place. */
void Graph::store_index_keys(size_t index, const Segment &segment, const array &raw) const {
    auto update = [](array &rows, const array &with, int first) {
        int count = int(with.size() / QW_INDEX_DIM);
        rows = mx::slice_update(rows, mx::reshape(mx::astype(with, mx::float16), {1, 1, count, -1}),
                                mx::Shape{0, 0, first, 0}, {1, 1, first + count, QW_INDEX_DIM});
    };
    array *held = index_at(segment, index);
    update(held[0], raw, segment.row);
    int first = segment.row / QW_INDEX_BLOCK;
    int blocks = (segment.row + segment.count) / QW_INDEX_BLOCK - first;
    if (blocks == 0) return;
    array rows = cut(held[0], 2, first * QW_INDEX_BLOCK, (first + blocks) * QW_INDEX_BLOCK);
    array means = mx::mean(mx::reshape(to_f32(rows), {1, 1, blocks, QW_INDEX_BLOCK, -1}), 3);
    const qw_logged_token *log = segment.sequence->log->rows + first * QW_INDEX_BLOCK;
    Rotation rotation(size_t(blocks), s.rotary_dim / 2, [&](size_t block, size_t pair) {
        return qw_logged_position(log + block * QW_INDEX_BLOCK, pair) * frequencies[pair];
    });
    update(held[1], rotation(norm(means, layer_at(index).attention.index_key_norm)), first);
}

} // namespace qw::mlx
