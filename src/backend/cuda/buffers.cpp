/* The layout of the device's memory besides the weights, and the views of it that kernels take. */
#include <algorithm>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

size_t head_floats(const qw_shape &s) {
    return s.value_heads * QW_DELTA_DIM * QW_DELTA_DIM;
}

size_t pending_floats(const qw_shape &s) {
    return s.value_heads * DRAFT_TOKENS * PENDING_FLOATS;
}

void lay_out_routing(Gpu &gpu, size_t tokens, Carver &c) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Routing &r = b.routing;
    size_t routes = tokens * s.active_experts;
    c.carve(b.scores, tokens * size_t(gpu.columns.scores));
    r.router = {b.scores, gpu.columns.scores, int(s.experts), int(s.active_experts),
                gpu.columns.gate};
    c.carve(r.routes, routes);
    c.carve(r.counts, s.experts);
    c.carve(r.starts, s.experts);
    c.carve(r.gather, routes);
    c.carve(r.runs, s.experts + routes / size_t(gemm_tokens(gpu.device)));
    c.carve(r.run_count, 1);
    c.carve(b.expert_hidden, routes * s.expert_ffn);
}

void lay_out_streams(Gpu &gpu, size_t tokens, Carver &c) {
    const qw_shape &s = gpu.weights->shape;
    StreamBuffers &b = gpu.buffers.streams;
    size_t width = qw_shape_residual_width(&s);
    b.stride =
        int(std::max({width + s.hidden, s.stream_rank + QW_TILE_ROWS, size_t{INDEX_STRIDE}}));
    /* Decode ranks all its tokens at once at any depth, and prefill as many as have room. */
    auto deepest = size_t(rank_stride((s.context + PAGE_TOKENS) / QW_INDEX_BLOCK));
    size_t projections = tokens * INDEX_STRIDE;
    b.rank_count = qw_max(DECODE_TOKENS * deepest, tokens * size_t(b.stride) - projections);
    c.carve(b.values, tokens * width);
    c.carve(b.shares, tokens * QW_STREAMS);
    c.carve(b.other_shares, DECODE_TOKENS * QW_STREAMS);
    for (float *&parts : b.gate_parts) c.carve(parts, gate_part_floats(s));
    c.carve(b.wide_input, tokens * qw_max(width, QW_NGRAM_HEADS * s.ngram.width));
    c.carve(b.products, projections + b.rank_count);
    b.ranks = b.products ? reinterpret_cast<unsigned *>(b.products + projections) : nullptr;
    c.carve(b.index_queries, tokens * QW_INDEX_HEADS * QW_INDEX_DIM);
    c.carve(b.chosen, tokens * s.index_budget);
}

size_t lay_out_overlapping(Gpu &gpu, size_t tokens, Carver mixer) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Carver experts = mixer;
    experts.carve(b.expert_updates, tokens * s.active_experts * s.hidden);

    Carver image = mixer;
    image.carve(b.embeddings, gpu.weights->has_mtp ? tokens * s.hidden : 0);

    qw_half *projected = nullptr;
    mixer.carve(projected, tokens * size_t(gpu.columns.projected));
    b.projected = projected;
    Carver delta = mixer;
    delta.carve(b.keys, tokens * 2 * s.key_heads * QW_DELTA_DIM);
    delta.carve(b.values, tokens * s.value_heads * QW_DELTA_DIM);
    delta.carve(b.gates, tokens * s.value_heads * 2);

    mixer.carve(b.queries, tokens * s.heads * s.head_dim);
    size_t sparse_rows = DECODE_TOKENS * s.heads * size_t(sparse_parts(int(s.index_budget)));
    b.part_rows =
        qw_max(tokens * s.heads,
               s.index_budget ? sparse_rows : attention_part_rows(gpu.device, s, s.context));
    mixer.carve(b.parts, b.part_rows * (s.head_dim + 2));
    return std::max({experts.used, image.used, delta.used, mixer.used});
}

} // namespace

Columns columns_of(const qw_shape &s) {
    auto tiles = [](size_t rows) { return int(qw_round_up(rows, QW_TILE_ROWS)); };
    Columns c = {};
    c.key = tiles(s.heads * qw_shape_query_stride(&s));
    c.value = c.key + tiles(s.kv_heads * s.head_dim);
    c.z = tiles(qw_shape_conv_channels(&s));
    c.a = c.z + tiles(s.value_heads * QW_DELTA_DIM);
    c.b = c.a + tiles(s.value_heads);
    c.projected = int(qw_round_up(qw_max(size_t(2 * c.value - c.key), size_t(2 * c.b - c.a)), 64));
    c.gate = tiles(s.experts);
    c.scores = c.gate + QW_TILE_ROWS;
    c.logits = tiles(s.vocab);
    return c;
}

SequenceLayout sequence_layout_of(const qw_weights &weights) {
    const qw_shape &s = weights.shape;
    size_t layers = qw_shape_delta_layers(&s);
    SequenceLayout at = {layers * head_floats(s)};
    at.outputs = at.history + layers * RING_SLOTS * qw_shape_conv_channels(&s);
    size_t width = qw_shape_residual_width(&s);
    at.ngram_inputs = at.outputs + (weights.has_mtp ? RING_SLOTS * width : 0);
    at.pending = at.ngram_inputs + (s.ngram.width ? NGRAM_SLOTS * width : 0);
    at.page_table = at.pending + layers * pending_floats(s);
    at.end = at.page_table + qw_div_up(s.context, PAGE_TOKENS) * sizeof(void *) / sizeof(float);
    return at;
}

size_t lay_out(Gpu &gpu, size_t tokens, void *block) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Carver c = {static_cast<char *>(block), 0};
    size_t joined = gpu.weights->has_mtp ? 2 * s.hidden : 0;
    c.carve(b.rope_freq, s.rotary_dim / 2);
    c.carve(b.cursors, 1);
    c.carve(b.prefill_cursors, PREFILL_CURSORS);
    c.carve(b.tokens, tokens);
    c.carve(b.residual, tokens * s.hidden);
    c.carve(b.squares, DECODE_TOKENS * s.hidden / QW_TILE_ROWS);
    c.carve(b.zeros, QW_STREAMS * DECODE_TOKENS * UNIT_COLS / QW_TILE_ROWS);
    c.carve(b.decode_logits, DECODE_TOKENS * size_t(gpu.columns.logits));
    c.carve(b.prefill_logits, LOGIT_ROWS * size_t(gpu.columns.logits));
    c.carve(b.input, tokens * s.hidden);
    c.carve(b.update, tokens * s.hidden);
    c.carve(b.mixed, tokens * std::max({s.ffn, s.heads * s.head_dim, s.value_heads * QW_DELTA_DIM,
                                        joined, s.stream_rank}));
    if (s.experts) lay_out_routing(gpu, tokens, c);
    if (s.stream_rank) lay_out_streams(gpu, tokens, c);
    if (gpu.offload.kernels) lay_out_offload(gpu, c);
    return lay_out_overlapping(gpu, tokens, c);
}

PageRows page_rows(const Gpu &gpu, qw_plane_id plane) {
    PageRows rows = {};
    for (const qw_plane *p = gpu.base.planes; p < gpu.base.planes + gpu.base.plane_count; p++) {
        if (p->kind != QW_PLANE_ROWS || p->id == QW_PLANE_TOKENS) continue;
        if (p->id < plane) rows.offset += PAGE_TOKENS * p->unit_bytes;
        if (p->id == plane) rows.row_bytes = p->unit_bytes;
    }
    return rows;
}

size_t page_bytes(const Gpu &gpu) {
    size_t bytes = 0;
    for (qw_plane_id plane : PAGED_PLANES) bytes += PAGE_TOKENS * page_rows(gpu, plane).row_bytes;
    return bytes;
}

Stream normalized_stream(const Gpu &gpu, const qw_half *input) {
    return {.input = const_cast<qw_half *>(input),
            .squares = gpu.buffers.zeros,
            .width = UNIT_COLS,
            .eps = 1};
}

Stream stream_of(const Gpu &gpu, const float *norm) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {b.residual, b.input, b.squares, norm, int(s.hidden), s.norm_eps};
}

Attention attention_of(const Gpu &gpu, const qw_attention_weights &w, size_t index, int tokens) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {
        .by_span = b.cursors->by_span,
        .by_token = b.cursors->by_token,
        .tokens = tokens,
        .heads = int(s.heads),
        .kv_heads = int(s.kv_heads),
        .head_dim = int(s.head_dim),
        .rotary_dim = int(s.rotary_dim),
        .gated = s.family == QW_FAMILY_QWEN,
        .eps = s.norm_eps,
        .query_norm = w.query_norm,
        .key_norm = w.key_norm,
        .rope_freq = b.rope_freq,
        .projected = b.projected,
        .stride = gpu.columns.projected,
        .queries = b.queries,
        .row_halves = int(page_rows(gpu, QW_PLANE_KV).row_bytes / sizeof(qw_half)),
        .layer_offset = int(index * qw_shape_layer_row_bytes(&s) / sizeof(qw_half)),
        .cell_halves = int(qw_shape_cell_halves(&s)),
        .quantized = s.quantized_kv,
        .parts = b.parts,
        .part_rows = b.part_rows,
        .out = b.mixed,
    };
}

DeltaNet delta_net_of(const Gpu &gpu, const qw_delta_weights &w, size_t index, int tokens) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {
        .by_span = b.cursors->by_span,
        .tokens = tokens,
        .spans = 1,
        .key_heads = int(s.key_heads),
        .value_heads = int(s.value_heads),
        .cycles_key_heads = s.cycles_key_heads,
        .sigmoid_gate = s.sigmoid_output_gate,
        .eps = s.norm_eps,
        .conv = w.conv,
        .decay = w.decay,
        .dt_bias = w.dt_bias,
        .norm = w.norm,
        .projected = b.projected,
        .stride = gpu.columns.projected,
        .z_col = gpu.columns.z,
        .a_col = gpu.columns.a,
        .b_col = gpu.columns.b,
        .state = index * head_floats(s),
        .history = gpu.layout.history + index * RING_SLOTS * qw_shape_conv_channels(&s),
        .pending = gpu.layout.pending + index * pending_floats(s),
        .out = b.mixed,
        .keys = b.keys,
        .values = b.values,
        .gates = b.gates,
    };
}

Attention mtp_attention_of(const Gpu &gpu, int tokens) {
    Attention a = attention_of(gpu, gpu.weights->mtp.layer.attention, 0, tokens);
    PageRows rows = page_rows(gpu, QW_PLANE_MTP_KV);
    a.row_halves = int(rows.row_bytes / sizeof(qw_half));
    a.layer_offset = int(rows.offset / sizeof(qw_half));
    return a;
}

Join join_of(const Gpu &gpu, const qw_token *tokens, int count, bool guesses) {
    const Buffers &b = gpu.buffers;
    const qw_weights &w = *gpu.weights;
    return {
        .entry = {.embedding = tiles_of(w.embedding),
                  .tokens = tokens,
                  .count = count,
                  .from = &gpu.mailbox->cursors,
                  .to = guesses ? b.cursors : nullptr,
                  .stream = stream_of(gpu, guesses ? w.mtp.final_norm : w.final_norm)},
        .by_token = b.cursors->by_token,
        .guesses = guesses,
        .embedding_norm = w.mtp.embedding_norm,
        .hidden_norm = w.mtp.hidden_norm,
        .outputs = gpu.layout.outputs,
        .out = b.mixed,
    };
}

} // namespace qw
