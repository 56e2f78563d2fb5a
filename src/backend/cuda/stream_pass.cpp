#include "backend/cuda/stream_pass.h"

namespace qw {

StreamPass::StreamPass(const Gpu &owner, const Launch &current, int count,
                       const PrefillPass *prefill)
    : gpu(owner), b(owner.buffers.streams), shape(owner.weights->shape), launch(current),
      spans(prefill), streams{b.values, b.shares,          owner.buffers.residual,
                              count,    int(shape.hidden), shape.norm_eps},
      width(int(qw_shape_residual_width(&shape))) {}

template <class Visit> void StreamPass::for_runs(const PrefillPass *view, Visit visit) const {
    if (!view) return visit(Run{gpu.buffers.cursors->by_token, 0, streams.tokens});
    for (size_t i = 0, first = 0; i < view->count; first += size_t(view->spans[i++].tokens))
        visit(Run{view->on_device + i, first, view->spans[i].tokens, &view->spans[i],
                  view->snapshots[i]});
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
                   {.rows = gpu.feed.embeddings,
                    .stride = int(w.key.cols),
                    .width = int(w.key.cols),
                    .out = b.wide_input});
    Product value = {w.value, b.products + width};
    multiply(b.wide_input, streams.tokens, b.stride, {w.key, b.products}, &value);
    launch_ngram_gate(launch, streams, w, b.products, b.stride);
    for_runs(spans, [&](const Run &run) {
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
    multiply(b.wide_input, streams.tokens, b.stride, {gate.down, b.products},
             injects ? &inject : nullptr);
    launch_staging(launch, streams,
                   {b.products, b.stride, rank, nullptr, true, injects, gpu.buffers.mixed});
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

void StreamPass::begin_block(const float *norm, const qw_stream_gate &gate, Update output) {
    output.stream = stream_of(gpu, nullptr);
    if (shape.ngram.width && &gate == &gpu.weights->layers[shape.ngram.layer].mixer_gate)
        add_ngrams(output);
    output.stream.norm = norm;
    if (spans)
        gate_prefill(gate, output);
    else
        launch_gate(launch, {streams, due, norm, tiles_of(gate.down),
                             gate.inject.rows ? tiles_of(gate.inject) : Tiles{}, tiles_of(gate.up),
                             b.gate_parts, gpu.buffers.input});
    due = Fold::SHARED;
}

void StreamPass::narrow_to(const PrefillPass &ends) {
    spans = &ends;
    streams.tokens = ends.tokens;
}

/* The MTP layer has the index after the last. */
void StreamPass::attend(const Attention &whole, const qw_attention_weights &w, size_t index,
                        const PrefillPass *view) {
    bool is_mtp = index == qw_shape_attention_layers(&shape);
    PageRows rows = page_rows(gpu, is_mtp ? QW_PLANE_MTP_INDEX : QW_PLANE_INDEX);
    Product queries = {w.index_query, b.products + QW_INDEX_DIM};
    multiply(gpu.buffers.input, streams.tokens, b.stride, {w.index_key, b.products},
             whole.heads ? &queries : nullptr);
    const Placement *placements = view ? view->placements : gpu.feed.placements;
    for_runs(view, [&](const Run &run) {
        Attention a =
            view ? attention_of_span(gpu, whole, *view, size_t(run.span - view->spans), run.first)
                 : whole;
        size_t seen = view ? size_t(run.span->index + run.tokens) : shape.context + PAGE_TOKENS;
        launch_placing(launch, a);
        launch_indexer(launch, {
                                   .by_token = run.by_token,
                                   .placements = placements + run.first,
                                   .tokens = run.tokens,
                                   .projected = b.products + run.first * size_t(b.stride),
                                   .stride = b.stride,
                                   .query_norm = w.index_query_norm,
                                   .key_norm = w.index_key_norm,
                                   .rope_freq = a.rope_freq,
                                   .pairs = a.rotary_dim / 2,
                                   .eps = a.eps,
                                   .row_halves = int(rows.row_bytes / sizeof(qw_half)),
                                   .layer_offset = int(rows.offset / sizeof(qw_half) +
                                                       (is_mtp ? 0 : index * QW_INDEX_DIM)),
                                   .queries = a.heads ? b.index_queries : nullptr,
                                   .budget = int(shape.index_budget),
                                   .ranks = b.ranks,
                                   .rank_count = b.rank_count,
                                   .most_blocks = seen / QW_INDEX_BLOCK,
                                   .chosen = b.chosen,
                               });
        if (a.heads) launch_sparse_attention(launch, a, b.chosen, int(shape.index_budget));
    });
}

void StreamPass::join_mtp(bool guesses) {
    const qw_mtp_weights &w = gpu.weights->mtp;
    for_runs(spans, [&](const Run &run) {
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
