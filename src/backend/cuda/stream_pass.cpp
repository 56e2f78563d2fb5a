#include "backend/cuda/stream_pass.h"

#include <algorithm>

namespace qw {

StreamPass::StreamPass(const Gpu &owner, const Launch &current, int count,
                       const PrefillPass *prefill)
    : gpu(owner), b(owner.buffers.streams), shape(owner.weights->shape), launch(current),
      spans(prefill), streams{b.values, b.shares,          owner.buffers.residual,
                              count,    int(shape.hidden), shape.norm_eps},
      width(int(qw_shape_residual_width(&shape))) {}

template <class Visit> void StreamPass::for_runs(Visit visit) const {
    if (!spans) return visit(Run{gpu.buffers.cursors->by_token, 0, streams.tokens});
    for_spans(*spans, [&](const Cursor &span, const Cursor *on_device, size_t first) {
        visit(Run{on_device, first, span.tokens, &span, spans->snapshots[&span - spans->spans]});
    });
}

void StreamPass::multiply(const qw_half *input, int rows, int stride, Product first,
                          const Product *second) const {
    auto gemm = [&](const Product &p) -> Gemm {
        return {.first = tiles_of(p.matrix),
                .input = input,
                .rows = rows,
                .output = Output::FLOATS,
                .out = p.out,
                .out_stride = stride};
    };
    auto part = [&](const Product &p) -> GemvPart {
        return {.finish = Finish::STORE,
                .first = tiles_of(p.matrix),
                .out = p.out,
                .out_stride = stride};
    };
    if (spans && second) return launch_gemms(launch, {gemm(first), gemm(*second)});
    if (spans) return launch_gemm(launch, gemm(first));
    Gemv g = {.parts = {part(first)},
              .count = 1,
              .tokens = rows,
              .stream = normalized_stream(gpu, input)};
    if (second) g.parts[g.count++] = part(*second);
    launch_gemv(launch, g);
}

void StreamPass::keep(const Run &run, const History &h) const {
    launch_keeping(launch, h);
    if (run.snapshot)
        cudaMemcpyAsync(run.snapshot + h.ring, run.span->memory + h.ring,
                        size_t(h.slots) * size_t(h.width) * sizeof(float), cudaMemcpyDeviceToDevice,
                        gpu.stream);
}

void StreamPass::add_ngrams(const Update &output) {
    const qw_ngram_weights &w = gpu.weights->ngram;
    launch_fold(launch, streams, due, output, nullptr);
    due = Fold::NONE;
    launch_staging(launch, streams,
                   {.rows = spans ? gpu.feed.ngrams.for_prefill : gpu.feed.ngrams.for_decode,
                    .stride = int(w.key.cols),
                    .width = int(w.key.cols),
                    .out = b.wide_input});
    Product value = {w.value, b.products + width};
    multiply(b.wide_input, streams.tokens, b.stride, {w.key, b.products}, &value);
    launch_ngram_gate(launch, streams, w, b.products, b.stride);
    for_runs([&](const Run &run) {
        History inputs = {run.by_token, b.products + run.first * size_t(b.stride),
                          run.tokens,   b.stride,
                          width,        gpu.layout.ngram_inputs,
                          NGRAM_SLOTS,  QW_NGRAM_HISTORY};
        launch_ngram_convolution(launch, inputs, w.conv, b.values + run.first * size_t(width));
        keep(run, inputs);
    });
}

void StreamPass::gate_prefill(const qw_stream_gate &gate, const Update &output) const {
    int rank = int(shape.stream_rank);
    bool injects = gate.inject.rows > 0;
    launch_fold(launch, streams, due, output, b.wide_input);
    Product inject = {gate.inject, b.products + rank};
    int stride = rank + QW_TILE_ROWS;
    multiply(b.wide_input, streams.tokens, stride, {gate.down, b.products},
             injects ? &inject : nullptr);
    launch_activation(launch, streams, {b.products, stride, rank, injects, gpu.buffers.mixed});
    auto *gates = reinterpret_cast<qw_half *>(b.products);
    launch_gemm(launch, {.first = tiles_of(gate.up),
                         .input = gpu.buffers.mixed,
                         .rows = streams.tokens,
                         .output = Output::HALVES,
                         .out = gates,
                         .out_stride = width,
                         .scale = 1});
    launch_mixing(launch, streams, b.wide_input, gates, gpu.buffers.input);
}

/* Gates take turns with their buffers, since some of a kernel's blocks write before others read. */
void StreamPass::gate_decode(const float *norm, const qw_stream_gate &gate) {
    bool is_even = streams.shares == b.shares;
    float *next_shares = is_even ? b.other_shares : b.shares;
    launch_gate(launch, {.streams = streams,
                         .fold = due,
                         .norm = norm,
                         .down = tiles_of(gate.down),
                         .inject = gate.inject.rows ? tiles_of(gate.inject) : Tiles{},
                         .up = tiles_of(gate.up),
                         .parts = b.gate_parts[is_even],
                         .next_parts = b.gate_parts[!is_even],
                         .next_shares = next_shares,
                         .out = gpu.buffers.input});
    streams.shares = next_shares;
}

void StreamPass::begin_block(const float *norm, const qw_stream_gate &gate, Update output) {
    output.stream = stream_of(gpu, nullptr);
    if (shape.ngram.width && &gate == &gpu.weights->layers[shape.ngram.layer].mixer_gate)
        add_ngrams(output);
    output.stream.norm = norm;
    spans ? gate_prefill(gate, output) : gate_decode(norm, gate);
    due = Fold::SHARED;
}

void StreamPass::narrow_to(const PrefillPass &ends) {
    spans = &ends;
    streams.tokens = ends.tokens;
}

/* For decode, or a span that starts its pass. The MTP layer has the index after the last. */
Indexing StreamPass::indexing_of(const Attention &a, const qw_attention_weights &w,
                                 size_t index) const {
    bool is_mtp = index == qw_shape_attention_layers(&shape);
    PageRows rows = page_rows(gpu, is_mtp ? QW_PLANE_MTP_INDEX : QW_PLANE_INDEX);
    return {
        .by_token = a.by_token,
        .placements = gpu.feed.placements,
        .tokens = a.tokens,
        .projected = b.products,
        .query_norm = w.index_query_norm,
        .key_norm = w.index_key_norm,
        .rope_freq = a.rope_freq,
        .pairs = a.rotary_dim / 2,
        .eps = a.eps,
        .row_halves = int(rows.row_bytes / sizeof(qw_half)),
        .layer_offset = int(rows.offset / sizeof(qw_half) + (is_mtp ? 0 : index * QW_INDEX_DIM)),
        .queries = a.heads ? b.index_queries : nullptr,
        .budget = int(shape.index_budget),
        .ranks = b.ranks,
        .rank_count = b.rank_count,
        .most_blocks = (shape.context + PAGE_TOKENS) / QW_INDEX_BLOCK,
        .chosen = b.chosen,
    };
}

void StreamPass::attend_decode(const Attention &a, const qw_attention_weights &w,
                               size_t index) const {
    Indexing x = indexing_of(a, w, index);
    launch_placing(launch, a, x);
    if (!a.heads) return;
    launch_indexer(launch, x);
    launch_sparse_decode(launch, {a, x.chosen, x.budget});
}

void StreamPass::attend_prefill(const Attention &whole, const qw_attention_weights &w, size_t index,
                                const PrefillPass &view) const {
    Product queries = {w.index_query, b.products + QW_INDEX_DIM};
    multiply(gpu.buffers.input, streams.tokens, INDEX_STRIDE, {w.index_key, b.products},
             whole.heads ? &queries : nullptr);
    for_spans(view, [&](const Cursor &span, const Cursor *, size_t first) {
        Attention a = attention_of_span(gpu, whole, view, size_t(&span - view.spans), first);
        Indexing x = indexing_of(a, w, index);
        x.placements = view.placements + first;
        x.projected += first * INDEX_STRIDE;
        x.most_blocks = size_t(span.index + span.tokens) / QW_INDEX_BLOCK;
        x.masked_tokens = std::clamp(masked_rows(x.budget) - span.index, 0, span.tokens);
        launch_placing(launch, a, x);
        if (!a.heads) return;
        launch_indexer(launch, x);
        SparseAttention sparse = {a, x.chosen, x.budget};
        if (x.masked_tokens > 0) launch_masked_prefill(launch, sparse, span, x.masked_tokens);
        if (x.masked_tokens < span.tokens) launch_sparse_prefill(launch, sparse, x.masked_tokens);
    });
}

void StreamPass::join_mtp(bool guesses) {
    const qw_mtp_weights &w = gpu.weights->mtp;
    for_runs([&](const Run &run) {
        size_t at = run.first * size_t(width);
        History outputs = {run.by_token, b.values + at,      run.tokens, width,
                           width,        gpu.layout.outputs, RING_SLOTS, 1};
        launch_outputs(launch, outputs, w.hidden_norm, shape.norm_eps, b.wide_input + at);
        if (!guesses) keep(run, outputs);
    });
    qw_half *input = gpu.buffers.input;
    launch_staging(launch, streams,
                   {.rows = streams.residual,
                    .stride = streams.width,
                    .width = streams.width,
                    .norm = w.embedding_norm,
                    .out = input});
    multiply(input, streams.tokens, streams.width, {w.join_embedding, streams.residual});
    multiply(b.wide_input, QW_STREAMS * streams.tokens, streams.width, {w.join_stream, b.values});
    due = Fold::WHOLE;
    begin_block(w.layer.mixer_norm, w.layer.mixer_gate);
}

} // namespace qw
