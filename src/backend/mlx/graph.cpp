#include "backend/mlx/graph.h"

#include <mlx/fast.h>
#include <mlx/transforms.h>

#include <cmath>
#include <numeric>

namespace qw::mlx {
namespace {

/* The reference adds 1e-6 to a sum of squares, and an RMS norm adds to their mean. */
constexpr float DELTA_EPS = 1e-6F / float(QW_DELTA_DIM);

/* On the 122B model two layers take about 0.6 ms of an M3 Ultra, which is longer than the host
 * needs to sample a token, and little to lose when they were run for another. */
constexpr size_t MAX_LEADING_LAYERS = 2;
/* MLX sorts a whole graph before it starts the first kernel, and each submission costs a command
 * buffer. So a pass of few tokens is sent in stages. A larger one is sent layer by layer, which
 * frees each layer's buffers. */
constexpr size_t STAGE_LAYERS = 4;
/* The host is only a little faster than the device, and gains the lead for a whole stage gradually.
 */
constexpr size_t LAYERS_PER_DOUBLING = 6;

/* Elementwise formulas. Each works in f32, and rounds once. */

array silu(const array &x) {
    return x * mx::sigmoid(x);
}

/* gate, value */
Arrays swiglu_formula(const Arrays &in) {
    return {mx::astype(silu(to_f32(in[0])) * to_f32(in[1]), in[0].dtype())};
}

/* gate, value */
Arrays sigmoid_gate_formula(const Arrays &in) {
    return {mx::astype(mx::sigmoid(to_f32(in[0])) * to_f32(in[1]), in[0].dtype())};
}

/* Four inputs, four taps. */
Arrays convolve_formula(const Arrays &in) {
    array sum = to_f32(in[0]) * in[QW_CONV_WIDTH];
    for (size_t j = 1; j < QW_CONV_WIDTH; j++) sum = sum + to_f32(in[j]) * in[QW_CONV_WIDTH + j];
    return {mx::astype(silu(sum), in[0].dtype())};
}

/* From a, b, -exp(A_log) and dt_bias: the decay and the write strength, which Metal's kernels take
 * as f32. */
Arrays delta_gates_formula(const Arrays &in) {
    array rate = mx::logaddexp(to_f32(in[0]) + in[3], array(0.0F));
    return {mx::exp(in[2] * rate), mx::sigmoid(to_f32(in[1]))};
}

/* residual, routed experts, shared expert, its gate */
Arrays add_mixture_formula(const Arrays &in) {
    array shared = to_f32(in[2]) * mx::sigmoid(to_f32(in[3]));
    return {mx::astype(to_f32(in[0]) + to_f32(in[1]) + shared, in[0].dtype())};
}

array last_rows(const array &x, int count) {
    return cut(x, 0, x.shape(0) - count, x.shape(0));
}

/* Which of the layers of its own kind each layer is. */
std::vector<size_t> kind_indices(const qw_shape &s) {
    std::vector<size_t> indices;
    size_t seen[2] = {};
    for (size_t i = 0; i < s.layers; i++) indices.push_back(seen[s.attends[i]]++);
    return indices;
}

size_t count_leading_layers(const qw_shape &s) {
    size_t count = 0;
    /* The host must know a token to fetch its n-grams. */
    size_t most = qw_min(MAX_LEADING_LAYERS, s.ngram.width ? s.ngram.layer : SIZE_MAX);
    while (count < most && count + 1 < s.layers && !s.attends[count]) count++;
    return count;
}

/* A state as a Formula's arguments or results: the heads, and then the history. */
constexpr size_t STATE_ARRAYS = 1 + QW_CONV_HISTORY;

void append_state(Arrays &arrays, const DeltaState &state) {
    arrays.push_back(state.heads);
    arrays.insert(arrays.end(), state.history.begin(), state.history.end());
}

DeltaState state_at(const Arrays &arrays, size_t at) {
    return {arrays[at], {arrays[at + 1], arrays[at + 2], arrays[at + 3]}};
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

/* What MLX's rope takes in place of a base: each pair's positions per radian. */
std::optional<array> yarn_periods_of(const qw_shape &s) {
    if (s.yarn.factor == 0) return std::nullopt;
    array periods = allocate({int(s.rotary_dim / 2)}, mx::float32);
    for (size_t j = 0; j < periods.size(); j++)
        periods.data<float>()[j] = float(1 / qw_shape_rope_freq(&s, j));
    return periods;
}

} // namespace

Graph::Graph(const Tensors &weights, Attention chosen, bool compiles, Queue &device_queue)
    : attention(chosen), tensors(weights), s(weights.plan.shape), queue(device_queue),
      leading_layers(count_leading_layers(s)), kind_index(kind_indices(s)),
      swiglu(elementwise(swiglu_formula, compiles)),
      sigmoid_gate(elementwise(sigmoid_gate_formula, compiles)),
      convolve(elementwise(convolve_formula, compiles)),
      delta_gates(elementwise(delta_gates_formula, compiles)),
      add_mixture(elementwise(add_mixture_formula, compiles)),
      unit_factors(constant(1 / std::sqrt(float(QW_DELTA_DIM)), tensors.type())),
      first_row(counting(1)), each_row(counting(qw_max(s.active_experts, 1))),
      yarn_periods(yarn_periods_of(s)), patterns((s.layers + 1) * PARTS) {
    for (size_t j = 0; j < s.rotary_dim / 2; j++) frequencies.push_back(qw_shape_rope_freq(&s, j));
}

/* The first input has a row for each token. For one token the graph is copied from a pattern. */
Arrays Graph::run_part(Part part, size_t layer, const Arrays &inputs,
                       const Formula &formula) const {
    if (inputs[0].shape(0) > 1) return formula(inputs);
    std::optional<Pattern> &pattern = patterns[layer * PARTS + part];
    if (!pattern) pattern.emplace(formula, inputs);
    return (*pattern)(inputs);
}

array Graph::norm(const array &x, const float *const &factors) const {
    return mx::fast::rms_norm(x, tensors[factors], s.norm_eps);
}

array Graph::times(const qw_matrix &view, const array &x) const {
    return tensors[view].times(x);
}

/* product(matrix) for both matrices of a pair that Tensors may have joined. */
template <class Product>
Arrays Graph::apply_pair(const qw_matrix &first, const qw_matrix &second, Product product) const {
    if (!tensors.is_joined(first)) return {product(tensors[first]), product(tensors[second])};
    array both = product(tensors[first]);
    size_t width = size_t(both.shape(-1)) * first.rows / (first.rows + second.rows);
    return mx::split(both, mx::Shape{int(width)}, -1);
}

Arrays Graph::times_pair(const qw_matrix &first, const qw_matrix &second, const array &x) const {
    return apply_pair(first, second, [&](const Matrix &m) { return m.times(x); });
}

array Graph::embed(const array &tokens) const {
    return tensors[tensors.plan.embedding].take_rows(tokens, tensors.type());
}

/* From [1][token][head][dim] to [1][head][token][dim], through Qwen's norm if there are factors. */
array Graph::split_heads(const array &x, const float *const *factors) const {
    return mx::swapaxes(factors && s.family == QW_FAMILY_QWEN ? norm(x, *factors) : x, 1, 2);
}

/* Keys and values for every token, and queries and their gates for the last `wanted`. */
Arrays Graph::project(const qw_layer &layer, const array &residual, int wanted) const {
    const qw_attention_weights &w = layer.attention;
    auto [x, shares] = begin_block(layer.mixer_norm, layer.mixer_gate, residual);
    int dim = int(s.head_dim);
    mx::Shape kv_shape = {1, x.shape(0), int(s.kv_heads), dim};
    Arrays kv = times_pair(w.key, w.value, x);
    array values = split_heads(mx::reshape(kv[1], kv_shape), nullptr);
    array both = mx::reshape(times(w.query, last_rows(x, wanted)), {1, wanted, int(s.heads), -1});
    Arrays out = {split_heads(mx::reshape(kv[0], kv_shape), &w.key_norm),
                  mx::astype(values, mx::float16), split_heads(cut(both, 3, 0, dim), &w.query_norm),
                  s.family == QW_FAMILY_QWEN ? cut(both, 3, dim, 2 * dim) : both};
    if (!s.stream_rank) return out;
    array index_queries =
        mx::reshape(times(w.index_query, last_rows(x, wanted)), {1, wanted, QW_INDEX_HEADS, -1});
    out.insert(out.end(), {last_rows(shares, wanted), times(w.index_key, x),
                           split_heads(index_queries, &w.index_query_norm)});
    return out;
}

Rotation Graph::image_rotation(qw_image_span image, size_t count, size_t position) const {
    return {count, frequencies.size(), [&](size_t token, size_t j) {
                return double(position + qw_image_position(image.first + token, image.cols, j)) *
                       frequencies[j];
            }};
}

/* `heads` has the segment's last tokens. */
array Graph::rotate(const array &heads, const Segment &segment) const {
    if (s.rotary_dim == 0) return heads;
    if (segment.rotation) return (*segment.rotation)(heads);
    std::optional<float> base = yarn_periods ? std::nullopt : std::optional(s.rope_theta);
    return mx::fast::rope(heads, int(s.rotary_dim), /*traditional=*/false, base, 1,
                          segment.position + segment.count - heads.shape(2), yarn_periods);
}

const qw_layer &Graph::layer_at(size_t index) const {
    return index < s.layers ? tensors.plan.layers[index] : tensors.plan.mtp.layer;
}

/* The segment's keys, followed by its values. */
array *Graph::kv_at(const Segment &segment, size_t index) const {
    Sequence &sequence = *segment.sequence;
    return index < s.layers ? &sequence.kv[2 * kind_index[index]] : sequence.mtp_kv.data();
}

/* Stores every token's key and value, and returns what `project` does. */
Arrays Graph::store_kv(size_t index, const Batch &batch, const array &residual, int wanted) const {
    Arrays heads = run_part(BEFORE_ATTENTION, index, {residual}, [&](const Arrays &in) {
        return project(layer_at(index), in[0], wanted);
    });
    int first = 0;
    for (const Segment &segment : batch) {
        array keys = rotate(cut(heads[KEYS], 2, first, first + segment.count), segment);
        array values = cut(heads[VALUES], 2, first, first + segment.count);
        mx::Shape start = {0, 0, segment.row, 0};
        mx::Shape end = {1, int(s.kv_heads), segment.row + segment.count, int(s.head_dim)};
        array *kv = kv_at(segment, index);
        kv[0] = mx::slice_update(kv[0], mx::astype(keys, mx::float16), start, end);
        kv[1] = mx::slice_update(kv[1], values, start, end);
        if (s.index_budget)
            store_index_keys(index, segment,
                             cut(heads[INDEX_KEYS], 0, first, first + segment.count));
        first += segment.count;
    }
    return heads;
}

/* Only the last `wanted` tokens attend. */
array Graph::attention_layer(size_t index, const Batch &batch, const array &residual,
                             int wanted) const {
    const qw_layer &layer = layer_at(index);
    Arrays heads = store_kv(index, batch, residual, wanted);
    Arrays attended;
    int first = 0;
    for (const Segment &segment : batch) {
        int count = std::min(wanted, segment.count);
        array queries = rotate(cut(heads[QUERIES], 2, first, first + count), segment);
        const array *kv = kv_at(segment, index);
        int row = segment.row + segment.count - count;
        if (s.index_budget) {
            Indexer indexer = {rotate(cut(heads[INDEX_QUERIES], 2, first, first + count), segment),
                               index_at(segment, index)[1], int(s.index_budget)};
            attended.push_back(
                attention.sparse(queries, kv[0], kv[1], row, segment.window, indexer));
        } else {
            attended.push_back(attention.causal(queries, kv[0], kv[1], row, segment.window));
        }
        first += count;
    }
    auto finish = [&](const Arrays &in) -> Arrays {
        array mixed = mx::swapaxes(in[1], 1, 2);
        mixed = s.family == QW_FAMILY_QWEN ? sigmoid_gate({in[2], mixed})[0]
                                           : mx::astype(mixed, in[0].dtype());
        mixed = times(layer.attention.out, mx::reshape(mixed, {wanted, -1}));
        return {add_ffn(layer, end_block(in[0], in.back(), mixed))};
    };
    Arrays in = {last_rows(residual, wanted), mx::concatenate(std::move(attended), 2),
                 heads[GATES]};
    if (s.stream_rank) in.push_back(heads[SHARES]);
    return run_part(AFTER_ATTENTION, index, in, finish)[0];
}

/* Reshapes the value heads. If key heads cycle, it also splits the heads into `outer` runs and
 * interleaves those, which converts between the model's order of heads and MLX's. */
array Graph::regroup(const array &x, size_t outer, mx::Shape shape) const {
    if (!s.cycles_key_heads) return mx::reshape(x, std::move(shape));
    array runs = mx::reshape(x, {shape[1], int(outer), int(s.value_heads / outer), -1});
    return mx::reshape(mx::swapaxes(runs, 1, 2), std::move(shape));
}

/* `projected` is one segment's rows of the qkv, a and b products. */
DeltaInputs Graph::delta_inputs(const qw_delta_weights &w, const Arrays &history,
                                const Arrays &projected) const {
    int count = projected[0].shape(0);
    int keys = int(s.key_heads);
    int values = int(s.value_heads);
    Arrays window = history;
    window.push_back(projected[0]);
    Arrays terms = window;
    if (count > 1) {
        array all = mx::concatenate(window, 0);
        for (int j = 0; j < QW_CONV_WIDTH; j++) terms[size_t(j)] = cut(all, 0, j, j + count);
    }
    const Arrays &taps = tensors.taps(w.conv);
    terms.insert(terms.end(), taps.begin(), taps.end());
    Arrays qkv = mx::split(mx::reshape(convolve(terms)[0], {1, count, -1, QW_DELTA_DIM}),
                           mx::Shape{2 * keys}, 2);
    Arrays qk = mx::split(mx::fast::rms_norm(qkv[0], unit_factors, DELTA_EPS), 2, 2);
    Arrays gates = delta_gates({projected[1], projected[2], tensors[w.decay], tensors[w.dt_bias]});
    size_t runs = s.value_heads / s.key_heads;
    return {qk[0],
            qk[1],
            regroup(qkv[1], runs, qkv[1].shape()),
            regroup(gates[0], runs, {1, count, values}),
            regroup(gates[1], runs, {1, count, values}),
            std::move(window)};
}

/* Advances `states`, which has one for each segment. */
array Graph::delta_net(const qw_delta_weights &w, const Batch &batch,
                       std::vector<DeltaState> &states, const array &x) const {
    Arrays qkv_z = times_pair(w.qkv, w.z, x);
    Arrays a_b = times_pair(w.a, w.b, x);
    Arrays projected = {qkv_z[0], a_b[0], a_b[1]};
    Arrays outputs;
    int first = 0;
    for (size_t i = 0; i < batch.size(); i++) {
        int count = batch[i].count;
        Arrays own;
        for (const array &all : projected) own.push_back(cut(all, 0, first, first + count));
        DeltaInputs in = delta_inputs(w, states[i].history, own);
        Arrays out = mx::fast::gated_delta_update(in.queries, in.keys, in.values, in.decay,
                                                  in.strength, states[i].heads);
        states[i] = {out[1], history_after(in.window, count)};
        outputs.push_back(out[0]);
        if (batch[i].record) batch[i].record->delta.push_back(std::move(in));
        first += count;
    }
    /* The queries were not divided by sqrt(128), so that one norm serves them and the keys. This
     * norm cancels the factor, given an epsilon that is larger by its square. */
    array mixed = mx::fast::rms_norm(mx::concatenate(std::move(outputs), 1), tensors[w.norm],
                                     s.norm_eps * float(QW_DELTA_DIM));
    mixed = regroup(mixed, s.key_heads, {1, x.shape(0), -1});
    const Formula &gate = s.sigmoid_output_gate ? sigmoid_gate : swiglu;
    return times(w.out, gate({qkv_z[1], mx::squeeze(mixed, 0)})[0]);
}

array Graph::delta_layer(size_t index, const Batch &batch, const array &residual,
                         int wanted) const {
    const qw_layer &layer = tensors.plan.layers[index];
    /* It takes and returns the residual, and then each segment's state. */
    auto whole = [&](const Arrays &in) -> Arrays {
        std::vector<DeltaState> states;
        for (size_t at = 1; at < in.size(); at += STATE_ARRAYS) states.push_back(state_at(in, at));
        Block block = begin_block(layer.mixer_norm, layer.mixer_gate, in[0]);
        array mixed = delta_net(layer.delta, batch, states, block.input);
        Arrays out = {add_ffn(layer, last_rows(end_block(in[0], block.shares, mixed), wanted))};
        for (const DeltaState &state : states) append_state(out, state);
        return out;
    };
    Arrays in = {residual};
    for (const Segment &segment : batch)
        append_state(in, segment.sequence->states[kind_index[index]]);
    Arrays out = run_part(DELTA_LAYER, index, in, whole);
    for (size_t i = 0; i < batch.size(); i++)
        batch[i].sequence->states[kind_index[index]] = state_at(out, 1 + i * STATE_ARRAYS);
    return out[0];
}

DeltaState Graph::replay(const DeltaState &before, const DeltaInputs &in, int count) {
    auto prefix = [=](const array &x) { return cut(x, 1, 0, count); };
    Arrays out =
        mx::fast::gated_delta_update(prefix(in.queries), prefix(in.keys), prefix(in.values),
                                     prefix(in.decay), prefix(in.strength), before.heads);
    return {out[1], history_after(in.window, count)};
}

/* [token][active expert][hidden] */
array Graph::run_experts(const qw_expert_weights &w, const array &x, const array &chosen) const {
    int count = x.shape(0);
    int active = chosen.shape(1);
    auto run = [&](const array &rows, const std::optional<array> &in_rows,
                   const std::optional<array> &hidden_rows, const array &experts) {
        Arrays gate_up = apply_pair(
            w.gate, w.up, [&](const Matrix &m) { return m.times_experts(rows, in_rows, experts); });
        return tensors[w.down].times_experts(swiglu(gate_up)[0], hidden_rows, experts);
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
    Block block = begin_block(layer.ffn_norm, layer.ffn_gate, residual);
    const array &x = block.input;
    array dense = times(layer.down, swiglu(times_pair(layer.gate, layer.up, x))[0]);
    if (!s.experts) return end_block(residual, block.shares, dense);
    const qw_expert_weights &w = layer.experts;
    int passed_over = int(s.experts - s.active_experts);
    array scores = times(w.router, x);
    array chosen = cut(mx::argpartition(scores, passed_over, 1), 1, passed_over, int(s.experts));
    array shares = mx::softmax(mx::take_along_axis(scores, chosen, 1), 1, /*precise=*/true);
    array routed = mx::matmul(mx::expand_dims(shares, 1), run_experts(w, x, chosen));
    array base = s.stream_rank ? mx::zeros_like(dense) : residual;
    array sum = add_mixture({base, mx::squeeze(routed, 1), dense, times(w.shared_gate, x)})[0];
    return s.stream_rank ? end_block(residual, block.shares, sum) : sum;
}

void Graph::submit_layer(size_t index, const Batch &batch, const array &residual) const {
    Arrays outputs = {residual};
    for (const Segment &segment : batch) {
        if (s.attends[index] && s.index_budget)
            outputs.insert(outputs.end(), index_at(segment, index), index_at(segment, index) + 2);
        if (s.ngram.width && index == s.ngram.layer)
            outputs.push_back(*segment.sequence->ngram_history);
        if (s.attends[index])
            outputs.insert(outputs.end(), kv_at(segment, index), kv_at(segment, index) + 2);
        else
            append_state(outputs, segment.sequence->states[kind_index[index]]);
    }
    queue.submit(std::move(outputs));
}

array Graph::begin_pass(const Batch &batch, const array &inputs) const {
    array residual = first_residual(inputs);
    for (size_t i = 0; i < leading_layers; i++) {
        residual = delta_layer(i, batch, residual, residual.shape(0));
        submit_layer(i, batch, residual);
    }
    return residual;
}

array Graph::end_pass(const Batch &batch, const array &inputs, array residual, int wanted) const {
    size_t longest = inputs.shape(0) <= QW_MAX_DRAFT ? STAGE_LAYERS : 1;
    for (size_t i = leading_layers; i < s.layers; i++) {
        bool is_last = i + 1 == s.layers;
        int rows = is_last && !tensors.plan.has_mtp ? wanted : residual.shape(0);
        if (s.ngram.width && i == s.ngram.layer) residual = add_ngrams(batch, residual);
        residual = s.attends[i] ? attention_layer(i, batch, residual, rows)
                                : delta_layer(i, batch, residual, rows);
        size_t done = i + 1 - leading_layers;
        size_t stage = qw_min(longest, size_t{1} << (done - 1) / LAYERS_PER_DOUBLING);
        if (!is_last && done % stage == 0) submit_layer(i, batch, residual);
    }
    if (tensors.plan.has_mtp) update_mtp(batch, inputs, residual);
    return last_rows(residual, wanted);
}

array Graph::apply_head(const array &output) const {
    return to_f32(times(s.tied ? tensors.plan.embedding : tensors.plan.head, output));
}

array Graph::logits(const array &hidden) const {
    return apply_head(begin_block(tensors.plan.final_norm, tensors.plan.final_gate, hidden).input);
}

/* The multi-token prediction layer. Row i of its KV comes from token i and the model's output
 * before that token. */

/* Streams are taken before the final gate. */
array Graph::as_output(const array &residual, const float *const &factors) const {
    return s.stream_rank ? residual : norm(residual, factors);
}

array Graph::join(const array &inputs, const array &outputs) const {
    const qw_mtp_weights &w = tensors.plan.mtp;
    if (s.stream_rank) {
        array streams = mx::reshape(norm(outputs, w.hidden_norm), {-1, int(s.hidden)});
        return first_residual(times(w.join_embedding, norm(inputs, w.embedding_norm))) +
               mx::reshape(times(w.join_stream, streams), outputs.shape());
    }
    return times(
        w.join, mx::concatenate({norm(inputs, w.embedding_norm), norm(outputs, w.hidden_norm)}, 1));
}

/* A slice would keep the rows of all tokens alive, and a gather copies. */
array Graph::output_at(const array &residual, int row) const {
    return as_output(mx::take(residual, array({row}), 0), tensors.plan.final_norm);
}

void Graph::update_mtp(const Batch &batch, const array &inputs, const array &residual) const {
    array outputs = as_output(residual, tensors.plan.final_norm);
    Arrays previous;
    int first = 0;
    for (const Segment &segment : batch) {
        int last = first + segment.count - 1;
        previous.push_back(*segment.sequence->output);
        if (last > first) previous.push_back(cut(outputs, 0, first, last));
        segment.sequence->output = output_at(residual, last);
        first = last + 1;
    }
    store_kv(s.layers, batch, join(inputs, mx::concatenate(std::move(previous), 0)), 1);
}

Arrays Graph::guess(const qw_guess *guesses, const std::vector<Sequence *> &sequences) const {
    std::vector<Arrays> rows(sequences.size());
    Arrays tokens, outputs; /* Each guess's inputs to the next round. */
    for (size_t i = 0; i < sequences.size(); i++) {
        tokens.push_back(array({guesses[i].token}));
        outputs.push_back(*sequences[i]->output);
    }
    for (size_t round = 0;; round++) {
        Batch batch;
        Arrays batch_tokens, batch_outputs;
        for (size_t i = 0; i < sequences.size(); i++) {
            if (round >= guesses[i].count) continue;
            size_t row = guesses[i].seq->length + round;
            qw_window window = {0, row + 1 - guesses[i].first_row};
            batch.push_back({sequences[i], 1, int(row), int(guesses[i].position + round), window});
            batch_tokens.push_back(tokens[i]);
            batch_outputs.push_back(outputs[i]);
        }
        if (batch.empty()) break;
        array joined =
            join(embed(mx::concatenate(batch_tokens, 0)), mx::concatenate(batch_outputs, 0));
        const qw_mtp_weights &w = tensors.plan.mtp;
        array residual = attention_layer(s.layers, batch, joined, int(batch.size()));
        array mixed = begin_block(w.final_norm, w.final_gate, residual).input;
        array output = s.stream_rank ? residual : mixed;
        array scores = apply_head(mixed);
        array best = mx::argmax(scores, 1);
        int at = 0;
        for (size_t i = 0; i < sequences.size(); i++) {
            if (round >= guesses[i].count) continue;
            rows[i].push_back(cut(scores, 0, at, at + 1));
            tokens[i] = cut(best, 0, at, at + 1);
            outputs[i] = cut(output, 0, at, at + 1);
            at++;
        }
    }
    Arrays all;
    for (Arrays &own : rows) all.push_back(mx::concatenate(std::move(own), 0));
    return all;
}

} // namespace qw::mlx
