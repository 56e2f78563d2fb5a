/* The multi-token prediction layer's part of the graph. Row i of its KV comes from token i and the
 * model's output before that token. */
#include "backend/mlx/graph.h"

namespace qw::mlx {

array Graph::join(const array &tokens, const array &outputs) const {
    const qw_mtp_weights &w = held.plan.mtp;
    return times(
        w.join,
        mx::concatenate({norm(embed(tokens), w.embedding_norm), norm(outputs, w.hidden_norm)}, 1));
}

void Graph::follow(Sequence &sequence, const array &tokens, const array &residual,
                   int position) const {
    int count = residual.shape(0);
    array outputs = norm(residual, held.plan.final_norm);
    array before = mx::concatenate(
        {*sequence.output, mx::slice(outputs, {0, 0}, {count - 1, outputs.shape(1)})}, 0);
    remember(s.layers, sequence.mtp_kv.data(), join(tokens, before), position, 1);
    sequence.output = output_after(residual, count);
}

/* A slice would keep the rows of all tokens alive, and a gather copies. */
array Graph::output_after(const array &residual, int count) const {
    return norm(mx::take(residual, array({count - 1}), 0), held.plan.final_norm);
}

Arrays Graph::guess(Sequence &sequence, qw_token token, int position, int oldest, int count) const {
    Arrays rows;
    array tokens({token});
    array output = *sequence.output;
    for (int at = position; at < position + count; at++) {
        qw_window window = {0, size_t(at + 1 - oldest)};
        output = norm(
            attention_layer(s.layers, sequence.mtp_kv.data(), join(tokens, output), at, 1, window),
            held.plan.mtp.final_norm);
        rows.push_back(score(output));
        tokens = mx::argmax(rows.back(), 1);
    }
    array logits = mx::concatenate(std::move(rows), 0);
    return {mx::argmax(logits, 1), logits};
}

} // namespace qw::mlx
