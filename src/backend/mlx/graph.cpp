#include "backend/mlx/graph.h"

#include <mlx/compile.h>
#include <mlx/fast.h>
#include <mlx/transforms.h>

#include <cmath>
#include <numeric>

namespace qw::mlx {
namespace {

/* The reference adds 1e-6 to a sum of squares, and an RMS norm adds to their mean. */
constexpr float DELTA_EPS = 1e-6F / float(QW_DELTA_DIM);

/* Elementwise formulas. Each works in f32, and rounds once. */

array wide(const array &x) {
    return mx::astype(x, mx::float32);
}

array silu(const array &x) {
    return x * mx::sigmoid(x);
}

/* gate, value */
Arrays swiglu_formula(const Arrays &in) {
    return {mx::astype(silu(wide(in[0])) * wide(in[1]), in[0].dtype())};
}

/* gate, value */
Arrays sigmoid_gate_formula(const Arrays &in) {
    return {mx::astype(mx::sigmoid(wide(in[0])) * wide(in[1]), in[0].dtype())};
}

/* Four inputs, four taps. */
Arrays convolve_formula(const Arrays &in) {
    array sum = wide(in[0]) * in[QW_CONV_WIDTH];
    for (size_t j = 1; j < QW_CONV_WIDTH; j++) sum = sum + wide(in[j]) * in[QW_CONV_WIDTH + j];
    return {mx::astype(silu(sum), in[0].dtype())};
}

/* From a, b, -exp(A_log) and dt_bias: the decay and the write strength, which Metal's kernels take
 * as f32. */
Arrays delta_gates_formula(const Arrays &in) {
    array rate = mx::logaddexp(wide(in[0]) + in[3], array(0.0F));
    return {mx::exp(in[2] * rate), mx::sigmoid(wide(in[1]))};
}

/* residual, routed experts, shared expert, its gate */
Arrays add_mixture_formula(const Arrays &in) {
    array shared = wide(in[2]) * mx::sigmoid(wide(in[3]));
    return {mx::astype(wide(in[0]) + wide(in[1]) + shared, in[0].dtype())};
}

auto formula(Arrays (*plain)(const Arrays &), bool fuses) {
    return fuses ? mx::compile(plain, /*shapeless=*/true) : std::function(plain);
}

array cut(const array &x, size_t axis, int first, int end) {
    mx::Shape starts(x.ndim(), 0);
    mx::Shape ends = x.shape();
    starts[axis] = first;
    ends[axis] = end;
    return mx::slice(x, std::move(starts), std::move(ends));
}

array last_rows(const array &x, int count) {
    return count == x.shape(0) ? x : cut(x, 0, x.shape(0) - count, x.shape(0));
}

array constant(float value, mx::Dtype type) {
    return array(std::vector<float>(QW_DELTA_DIM, value).data(), {QW_DELTA_DIM}, type);
}

array counting(size_t count) {
    array out = allocate({1, int(count)}, mx::uint32);
    std::iota(out.data<uint32_t>(), out.data<uint32_t>() + count, 0U);
    return out;
}

/* The convolution's history after `count` of the new inputs. */
Arrays history_after(const Arrays &window, int count) {
    Arrays history;
    for (int at = count; at < count + QW_CONV_HISTORY; at++) {
        int row = at - QW_CONV_HISTORY;
        if (row < 0)
            history.push_back(window[size_t(at)]);
        else if (window.back().shape(0) == 1)
            history.push_back(window.back());
        else /* A slice would keep the inputs of all tokens alive, and a gather copies. */
            history.push_back(mx::take(window.back(), array({row}), 0));
    }
    return history;
}

} // namespace

Graph::Graph(const Tensors &tensors, GraphSettings chosen)
    : held(tensors), s(tensors.plan.shape), settings(chosen),
      swiglu(formula(swiglu_formula, chosen.fuses)),
      sigmoid_gate(formula(sigmoid_gate_formula, chosen.fuses)),
      convolve(formula(convolve_formula, chosen.fuses)),
      delta_gates(formula(delta_gates_formula, chosen.fuses)),
      add_mixture(formula(add_mixture_formula, chosen.fuses)),
      query_factors(constant(1 / float(QW_DELTA_DIM), tensors.type())),
      key_factors(constant(1 / std::sqrt(float(QW_DELTA_DIM)), tensors.type())),
      first_row(counting(1)), each_row(counting(qw_max(s.active_experts, 1))),
      patterns((s.layers + 1) * PARTS) {}

/* The first input has a row for each token. */
Arrays Graph::run_part(Part part, size_t layer, const Arrays &inputs,
                       const Formula &formula) const {
    if (inputs[0].shape(0) > 1) return formula(inputs);
    std::optional<Pattern> &pattern = patterns[layer * PARTS + part];
    if (!pattern) pattern.emplace(formula, inputs);
    return (*pattern)(inputs);
}

array Graph::norm(const array &x, const float *const &factors) const {
    return mx::fast::rms_norm(x, held[factors], s.norm_eps);
}

array Graph::times(const qw_matrix &view, const array &x) const {
    const Matrix &m = held[view];
    return mx::astype(m.scales ? mx::quantized_matmul(x, m.values, *m.scales, m.offsets,
                                                      /*transpose=*/true, m.group_cols, m.bits)
                               : mx::matmul(x, mx::transpose(m.values)),
                      x.dtype());
}

/* Without `rows`, row i of x goes to experts[i], and those are sorted: Metal's fast case. */
array Graph::times_experts(const qw_matrix &view, const array &x, const std::optional<array> &rows,
                           const array &experts) const {
    const Matrix &m = held[view];
    return mx::astype(m.scales
                          ? mx::gather_qmm(x, m.values, *m.scales, m.offsets, rows, experts,
                                           /*transpose=*/true, m.group_cols, m.bits, "affine",
                                           std::nullopt, /*sorted_indices=*/!rows)
                          : mx::gather_mm(x, mx::swapaxes(m.values, 1, 2), rows, experts, !rows),
                      x.dtype());
}

array Graph::embed(const array &tokens) const {
    const Matrix &m = held[held.plan.embedding];
    array rows = mx::take(m.values, tokens, 0);
    if (m.scales)
        rows = mx::dequantize(rows, mx::take(*m.scales, tokens, 0), mx::take(*m.offsets, tokens, 0),
                              m.group_cols, m.bits);
    return mx::astype(rows, held.type());
}

/* From [1][token][head][dim] to [1][head][token][dim], through Qwen's norm if there are factors. */
array Graph::split_heads(const array &x, const float *const *factors) const {
    return mx::swapaxes(factors && s.family == QW_FAMILY_QWEN ? norm(x, *factors) : x, 1, 2);
}

/* Keys and values for every token, and queries and their gates for the last `wanted`. */
Arrays Graph::project(const qw_layer &layer, const array &residual, int wanted) const {
    const qw_attention_weights &w = layer.attention;
    array x = norm(residual, layer.mixer_norm);
    int dim = int(s.head_dim);
    mx::Shape kv_shape = {1, x.shape(0), int(s.kv_heads), dim};
    array values = split_heads(mx::reshape(times(w.value, x), kv_shape), nullptr);
    array both = mx::reshape(times(w.query, last_rows(x, wanted)), {1, wanted, int(s.heads), -1});
    return {split_heads(mx::reshape(times(w.key, x), kv_shape), &w.key_norm),
            mx::astype(values, mx::float16), split_heads(cut(both, 3, 0, dim), &w.query_norm),
            s.family == QW_FAMILY_QWEN ? cut(both, 3, dim, 2 * dim) : both};
}

array Graph::rotate(const array &heads, int position) const {
    if (s.rotary_dim == 0) return heads;
    return mx::fast::rope(heads, int(s.rotary_dim), /*traditional=*/false, s.rope_theta, 1,
                          position);
}

/* Rows that the window hides from every query are cut out, and the others are masked. */
array Graph::attend_block(const array &queries, const array &keys, const array &values,
                          int position, qw_window window) const {
    int end = position + queries.shape(2);
    int opening = int(qw_min(window.opening, size_t(end)));
    int resume = std::max(int(qw_window_start(window, size_t(position))), opening);
    auto seen = [&](const array &rows, size_t axis) {
        if (resume == opening) return cut(rows, axis, 0, end);
        if (opening == 0) return cut(rows, axis, resume, end);
        return mx::concatenate({cut(rows, axis, 0, opening), cut(rows, axis, resume, end)},
                               int(axis));
    };
    bool several = queries.shape(2) > 1;
    std::optional<array> mask;
    if (several && int(qw_window_start(window, size_t(end - 1))) > resume) {
        array rows = seen(mx::arange(end), 0);
        array ages = mx::expand_dims(mx::arange(position, end), 1) - rows;
        mask = ages >= array(0) && (ages < array(int(window.recent)) || rows < array(opening));
    }
    return mx::fast::scaled_dot_product_attention(
        queries, seen(keys, 2), seen(values, 2), 1 / std::sqrt(float(s.head_dim)),
        /*window_size=*/-1, several && !mask ? "causal" : "", mask);
}

/* Where MLX has no fused kernel it holds every score, so the queries go in blocks, one by one. */
array Graph::attend(const array &queries, const array &keys, const array &values, int position,
                    qw_window window) const {
    int count = queries.shape(2);
    size_t query_bytes = s.heads * size_t(position + count) * queries.itemsize();
    int block = int(qw_min(qw_max(settings.score_bytes / query_bytes, 1), size_t(count)));
    Arrays blocks;
    for (int first = 0; first < count; first += block) {
        int end = std::min(first + block, count);
        blocks.push_back(
            attend_block(cut(queries, 2, first, end), keys, values, position + first, window));
        if (block < count) mx::eval(blocks.back());
    }
    return mx::concatenate(std::move(blocks), 2);
}

const qw_layer &Graph::layer_at(size_t index) const {
    return index < s.layers ? held.plan.layers[index] : held.plan.mtp.layer;
}

/* Stores every token's key and value, and returns what `project` does. */
Arrays Graph::remember(size_t index, array *kv, const array &residual, int position,
                       int wanted) const {
    Arrays heads = run_part(BEFORE_ATTENTION, index, {residual}, [&](const Arrays &in) {
        return project(layer_at(index), in[0], wanted);
    });
    heads[0] = mx::astype(rotate(heads[0], position), mx::float16);
    mx::Shape end = {1, int(s.kv_heads), position + residual.shape(0), int(s.head_dim)};
    for (size_t i = 0; i < 2; i++)
        kv[i] = mx::slice_update(kv[i], heads[i], mx::Shape{0, 0, position, 0}, end);
    return heads;
}

/* The last `wanted` tokens attend. */
array Graph::attention_layer(size_t index, array *kv, const array &residual, int position,
                             int wanted, qw_window window) const {
    const qw_layer &layer = layer_at(index);
    int end = position + residual.shape(0);
    Arrays heads = remember(index, kv, residual, position, wanted);
    array queries = mx::astype(rotate(heads[2], end - wanted), settings.attention_type);
    auto finish = [&](const Arrays &in) -> Arrays {
        array mixed = mx::swapaxes(in[1], 1, 2);
        mixed = s.family == QW_FAMILY_QWEN ? sigmoid_gate({in[2], mixed})[0]
                                           : mx::astype(mixed, in[0].dtype());
        mixed = times(layer.attention.out, mx::reshape(mixed, {wanted, -1}));
        return {add_ffn(layer, in[0] + mixed)};
    };
    array attended = attend(queries, kv[0], kv[1], end - wanted, window);
    return run_part(AFTER_ATTENTION, index, {last_rows(residual, wanted), attended, heads[3]},
                    finish)[0];
}

/* Gives a token's value heads this shape. If key heads cycle, it also takes the heads as `outer`
 * runs and interleaves those, which leads to MLX's order or back from it. */
array Graph::regroup(const array &x, size_t outer, mx::Shape shape) const {
    if (!s.cycles_key_heads) return mx::reshape(x, std::move(shape));
    array runs = mx::reshape(x, {shape[1], int(outer), int(s.value_heads / outer), -1});
    return mx::reshape(mx::swapaxes(runs, 1, 2), std::move(shape));
}

DeltaInputs Graph::delta_inputs(const qw_delta_weights &w, const Arrays &history,
                                const array &x) const {
    int count = x.shape(0);
    int keys = int(s.key_heads);
    int values = int(s.value_heads);
    Arrays window = history;
    window.push_back(times(w.qkv, x));
    Arrays terms = window;
    if (count > 1) {
        array all = mx::concatenate(window, 0);
        for (int j = 0; j < QW_CONV_WIDTH; j++) terms[size_t(j)] = cut(all, 0, j, j + count);
    }
    const Arrays &taps = held.taps(w.conv);
    terms.insert(terms.end(), taps.begin(), taps.end());
    Arrays qkv = mx::split(mx::reshape(convolve(terms)[0], {1, count, -1, QW_DELTA_DIM}),
                           mx::Shape{keys, 2 * keys}, 2);
    Arrays gates = delta_gates({times(w.a, x), times(w.b, x), held[w.decay], held[w.dt_bias]});
    size_t runs = s.value_heads / s.key_heads;
    return {mx::fast::rms_norm(qkv[0], query_factors, DELTA_EPS),
            mx::fast::rms_norm(qkv[1], key_factors, DELTA_EPS),
            regroup(qkv[2], runs, qkv[2].shape()),
            regroup(gates[0], runs, {1, count, values}),
            regroup(gates[1], runs, {1, count, values}),
            std::move(window)};
}

array Graph::delta_net(const qw_delta_weights &w, DeltaState &state, const array &x,
                       std::vector<DeltaInputs> *record) const {
    int count = x.shape(0);
    DeltaInputs in = delta_inputs(w, state.history, x);
    Arrays out = mx::fast::gated_delta_update(in.queries, in.keys, in.values, in.decay, in.strength,
                                              state.heads);
    state = {out[1], history_after(in.window, count)};
    if (record) record->push_back(std::move(in));
    array mixed = regroup(norm(out[0], w.norm), s.key_heads, {1, count, -1});
    return times(w.out, swiglu({times(w.z, x), mx::squeeze(mixed, 0)})[0]);
}

array Graph::delta_layer(size_t index, DeltaState &state, const array &residual, int wanted,
                         std::vector<DeltaInputs> *record) const {
    const qw_layer &layer = held.plan.layers[index];
    /* The residual, the heads and the history, in and out. */
    auto whole = [&](const Arrays &in) -> Arrays {
        DeltaState next = {in[1], {in[2], in[3], in[4]}};
        array mixed = delta_net(layer.delta, next, norm(in[0], layer.mixer_norm), record);
        return {add_ffn(layer, last_rows(in[0] + mixed, wanted)), next.heads, next.history[0],
                next.history[1], next.history[2]};
    };
    Arrays in = {residual, state.heads, state.history[0], state.history[1], state.history[2]};
    Arrays out = record ? whole(in) : run_part(DELTA_LAYER, index, in, whole);
    state = {out[1], {out[2], out[3], out[4]}};
    return out[0];
}

DeltaState Graph::replay(const DeltaState &before, const DeltaInputs &in, int count) {
    auto opening = [=](const array &x) { return cut(x, 1, 0, count); };
    Arrays out =
        mx::fast::gated_delta_update(opening(in.queries), opening(in.keys), opening(in.values),
                                     opening(in.decay), opening(in.strength), before.heads);
    return {out[1], history_after(in.window, count)};
}

/* [token][active expert][hidden] */
array Graph::run_experts(const qw_expert_weights &w, const array &x, const array &chosen) const {
    int count = x.shape(0);
    int active = chosen.shape(1);
    auto run = [&](const array &rows, const std::optional<array> &in_rows,
                   const std::optional<array> &hidden_rows, const array &experts) {
        array hidden = swiglu({times_experts(w.gate, rows, in_rows, experts),
                               times_experts(w.up, rows, in_rows, experts)})[0];
        return times_experts(w.down, hidden, hidden_rows, experts);
    };
    array rows = mx::expand_dims(x, 1);
    if (count == 1) return mx::squeeze(run(rows, first_row, each_row, chosen), 2);
    array experts = mx::flatten(chosen);
    array order = mx::argsort(experts);
    array tokens = mx::floor_divide(order, array(active, mx::uint32));
    array sorted = run(mx::take(rows, tokens, 0), {}, {}, mx::take(experts, order, 0));
    return mx::reshape(mx::take(sorted, mx::argsort(order), 0), {count, active, -1});
}

array Graph::add_ffn(const qw_layer &layer, const array &residual) const {
    array x = norm(residual, layer.ffn_norm);
    array dense = times(layer.down, swiglu({times(layer.gate, x), times(layer.up, x)})[0]);
    if (!s.experts) return residual + dense;
    const qw_expert_weights &w = layer.experts;
    int passed_over = int(s.experts - s.active_experts);
    array scores = times(w.router, x);
    array chosen = cut(mx::argpartition(scores, passed_over, 1), 1, passed_over, int(s.experts));
    array shares = mx::softmax(mx::take_along_axis(scores, chosen, 1), 1, /*precise=*/true);
    array routed = mx::matmul(mx::expand_dims(shares, 1), run_experts(w, x, chosen));
    return add_mixture({residual, mx::squeeze(routed, 1), dense, times(w.shared_gate, x)})[0];
}

array Graph::feed(Sequence &sequence, const array &tokens, int position, int wanted,
                  std::vector<DeltaInputs> *record) const {
    array residual = embed(tokens);
    for (size_t i = 0, attended = 0; i < s.layers; i++) {
        int rows = i + 1 == s.layers && !held.plan.has_mtp ? wanted : residual.shape(0);
        /* What a layer keeps is evaluated at once, which frees the rest of its buffers. */
        bool sends = tokens.size() > 1;
        if (s.attends[i]) {
            array *kv = &sequence.kv[2 * attended++];
            residual = attention_layer(i, kv, residual, position, rows, attention_window);
            if (sends) mx::async_eval(kv[0], kv[1]);
        } else {
            DeltaState &state = sequence.states[i - attended];
            residual = delta_layer(i, state, residual, rows, record);
            if (sends)
                mx::async_eval(state.heads, state.history[0], state.history[1], state.history[2]);
        }
    }
    if (held.plan.has_mtp) follow(sequence, tokens, residual, position);
    return last_rows(residual, wanted);
}

array Graph::score(const array &output) const {
    return wide(times(s.tied ? held.plan.embedding : held.plan.head, output));
}

array Graph::logits(const array &hidden) const {
    return score(norm(hidden, held.plan.final_norm));
}

} // namespace qw::mlx
