/* The device's memory besides weights and KV, and the views of it that kernels take. */
#include <algorithm>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* Hands out parts of a block; without a block, it only adds up their sizes. */
struct Carver {
    char *block;
    size_t used;

    template <class T> void carve(T *&part, size_t count) {
        part = block ? reinterpret_cast<T *>(block + used) : nullptr;
        used += qw_round_up(count * sizeof(T), 256);
    }
};

size_t head_floats(const qw_shape &s) {
    return s.value_heads * QW_DELTA_DIM * QW_DELTA_DIM;
}

size_t pending_floats(const qw_shape &s) {
    return s.value_heads * STEP_TOKENS * PENDING_FLOATS;
}

void lay_out_routing(Gpu &gpu, size_t batch, Carver &c) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Routing &r = b.routing;
    size_t routes = batch * s.active_experts;
    c.carve(b.scores, batch * size_t(gpu.columns.scores));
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

size_t lay_out_overlapping(Gpu &gpu, size_t batch, Carver mixer) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Carver experts = mixer;
    experts.carve(b.expert_updates, batch * s.active_experts * s.hidden);

    qw_half *projected = nullptr;
    mixer.carve(projected, batch * size_t(gpu.columns.projected));
    b.projected = projected;
    Carver delta = mixer;
    delta.carve(b.keys, batch * 2 * s.key_heads * QW_DELTA_DIM);
    delta.carve(b.values, batch * s.value_heads * QW_DELTA_DIM);
    delta.carve(b.gates, batch * s.value_heads * 2);

    mixer.carve(b.queries, batch * s.heads * s.head_dim);
    b.part_rows = qw_max(batch * s.heads, attention_part_rows(gpu.device, s, s.context));
    mixer.carve(b.parts, b.part_rows * (s.head_dim + 2));
    return qw_max(experts.used, qw_max(delta.used, mixer.used));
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

size_t lay_out(Gpu &gpu, size_t batch, void *block) {
    const qw_shape &s = gpu.weights->shape;
    Buffers &b = gpu.buffers;
    Carver c = {static_cast<char *>(block), 0};
    c.carve(b.state, qw_shape_delta_layers(&s) * head_floats(s));
    c.carve(b.history, qw_shape_delta_layers(&s) * RING_SLOTS * qw_shape_conv_channels(&s));
    c.carve(b.pending, qw_shape_delta_layers(&s) * pending_floats(s));
    size_t joined = gpu.weights->has_mtp ? 2 * s.hidden : 0;
    if (joined) c.carve(b.outputs, RING_SLOTS * s.hidden);
    c.carve(b.turns, s.rotary_dim / 2);
    c.carve(b.pages, qw_div_up(s.context, PAGE_TOKENS));
    c.carve(b.cursor, 1);
    c.carve(b.tokens, batch);
    c.carve(b.residual, batch * s.hidden);
    c.carve(b.squares, STEP_TOKENS * s.hidden / QW_TILE_ROWS);
    c.carve(b.logits, LOGIT_ROWS * size_t(gpu.columns.logits));
    c.carve(b.input, batch * s.hidden);
    c.carve(b.update, batch * s.hidden);
    c.carve(b.mixed,
            batch * std::max({s.ffn, s.heads * s.head_dim, s.value_heads * QW_DELTA_DIM, joined}));
    if (s.experts) lay_out_routing(gpu, batch, c);
    return lay_out_overlapping(gpu, batch, c);
}

PageRows model_rows(const Gpu &gpu) {
    return {0, qw_shape_kv_row_bytes(gpu.base.shape)};
}

PageRows mtp_rows(const Gpu &gpu) {
    return {PAGE_TOKENS * model_rows(gpu).row_bytes,
            gpu.weights->has_mtp ? qw_shape_mtp_row_bytes(gpu.base.shape) : 0};
}

size_t page_bytes(const Gpu &gpu) {
    return PAGE_TOKENS * (model_rows(gpu).row_bytes + mtp_rows(gpu).row_bytes);
}

Stream stream_of(const Gpu &gpu, const float *norm) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {b.residual, b.input, b.squares, norm, int(s.hidden), s.norm_eps};
}

Attention attention_of(const Gpu &gpu, const qw_attention_weights &w, size_t index, size_t tokens) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {
        .cursor = b.cursor,
        .tokens = int(tokens),
        .heads = int(s.heads),
        .kv_heads = int(s.kv_heads),
        .head_dim = int(s.head_dim),
        .rotary_dim = int(s.rotary_dim),
        .gated = s.family == QW_FAMILY_QWEN,
        .eps = s.norm_eps,
        .query_norm = w.query_norm,
        .key_norm = w.key_norm,
        .turns = b.turns,
        .projected = b.projected,
        .stride = gpu.columns.projected,
        .queries = b.queries,
        .pages = b.pages,
        .row_halves = int(model_rows(gpu).row_bytes / sizeof(qw_half)),
        .layer_offset = int(index * 2 * s.kv_heads * s.head_dim),
        .parts = b.parts,
        .part_rows = b.part_rows,
        .out = b.mixed,
    };
}

DeltaNet delta_net_of(const Gpu &gpu, const qw_delta_weights &w, size_t index, size_t tokens) {
    const Buffers &b = gpu.buffers;
    const qw_shape &s = gpu.weights->shape;
    return {
        .cursor = b.cursor,
        .tokens = int(tokens),
        .key_heads = int(s.key_heads),
        .value_heads = int(s.value_heads),
        .cycles_key_heads = s.cycles_key_heads,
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
        .state = b.state + index * head_floats(s),
        .history = b.history + index * RING_SLOTS * qw_shape_conv_channels(&s),
        .pending = b.pending + index * pending_floats(s),
        .out = b.mixed,
        .keys = b.keys,
        .values = b.values,
        .gates = b.gates,
    };
}

Attention mtp_attention_of(const Gpu &gpu, size_t tokens) {
    Attention a = attention_of(gpu, gpu.weights->mtp.layer.attention, 0, tokens);
    a.row_halves = int(mtp_rows(gpu).row_bytes / sizeof(qw_half));
    a.layer_offset = int(mtp_rows(gpu).offset / sizeof(qw_half));
    return a;
}

Join join_of(const Gpu &gpu, const qw_token *tokens, size_t count, bool guesses) {
    const Buffers &b = gpu.buffers;
    const qw_weights &w = *gpu.weights;
    return {
        .entry = {.embedding = tiles_of(w.embedding),
                  .tokens = tokens,
                  .count = int(count),
                  .from = guesses ? &gpu.mailbox->cursor : b.cursor,
                  .to = guesses ? b.cursor : nullptr,
                  .stream = stream_of(gpu, guesses ? w.mtp.final_norm : w.final_norm)},
        .guesses = guesses,
        .embedding_norm = w.mtp.embedding_norm,
        .hidden_norm = w.mtp.hidden_norm,
        .outputs = b.outputs,
        .out = b.mixed,
    };
}

} // namespace qw
