#include "backend/mlx/attention.h"

#include <mlx/fast.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <cmath>

namespace qw::mlx {
namespace {

/* Metal's kernel for few queries takes up to this many, and its fused kernel any more. */
constexpr int FEW_QUERIES = 8;
/* macOS ends a process whose command buffer runs for about 5 s. This many multiply-adds take about
 * 1 s at the 2 TFLOP/s of a small Mac. On the 122B model they are 1,024 queries on 64k rows. */
constexpr size_t MAX_FUSED_WORK = size_t(1) << 40;
constexpr size_t FUSED_TILE_QUERIES = 64;
constexpr int RUN_ROWS = 512;

array call_kernel(const array &queries, const array &keys, const array &values, bool is_causal,
                  const std::optional<array> &mask, bool fused) {
    return mx::fast::scaled_dot_product_attention(
        queries, keys, values, 1 / std::sqrt(float(queries.shape(3))), /*window_size=*/-1,
        is_causal ? "causal" : "", mask, /*sinks=*/std::nullopt,
        /*force_fused=*/fused && queries.shape(2) > FEW_QUERIES);
}

/* Cuts out the rows that a window hides from all of `count` queries, the first in `row`. */
struct VisibleRows {
    int end, opening, resume;

    VisibleRows(int row, int count, qw_window window)
        : end(row + count), opening(int(qw_min(window.opening, size_t(end)))),
          resume(std::max(int(qw_window_start(window, size_t(row))), opening)) {}

    array operator()(const array &rows, size_t axis) const {
        if (resume == opening) return cut(rows, axis, 0, end);
        if (opening == 0) return cut(rows, axis, resume, end);
        return mx::concatenate({cut(rows, axis, 0, opening), cut(rows, axis, resume, end)},
                               int(axis));
    }
};

/* For one token on a device without a fused kernel. MLX's own fallback sums each head's values in
 * one block of threads, row after row. Here runs of rows are summed side by side, and each KV head
 * is read once for all its query heads. */
array attend_in_runs(const array &queries, const array &keys, const array &values) {
    int kv_heads = keys.shape(1);
    int rows = keys.shape(2);
    int dim = keys.shape(3);
    int runs = rows / RUN_ROWS;
    int whole = runs * RUN_ROWS;
    array groups = mx::reshape(queries, {1, kv_heads, -1, dim});
    array scale(1 / std::sqrt(float(dim)), queries.dtype());
    array weights = mx::softmax(mx::matmul(groups * scale, mx::swapaxes(keys, 2, 3)), 3, true);
    array run_weights = mx::reshape(cut(weights, 3, 0, whole), {kv_heads, -1, runs, RUN_ROWS});
    array run_values = mx::reshape(cut(values, 2, 0, whole), {kv_heads, runs, RUN_ROWS, dim});
    array sum = mx::sum(to_f32(mx::matmul(mx::swapaxes(run_weights, 1, 2), run_values)), 1);
    if (whole < rows)
        sum = sum + mx::matmul(cut(weights, 3, whole, rows), cut(values, 2, whole, rows));
    return mx::reshape(mx::astype(sum, queries.dtype()), queries.shape());
}

/* Rows that the window hides from only some queries are masked. */
array attend_causally(const array &queries, const array &keys, const array &values, int row,
                      qw_window window, bool fused) {
    VisibleRows seen(row, queries.shape(2), window);
    auto [end, opening, resume] = seen;
    bool several = queries.shape(2) > 1;
    std::optional<array> mask;
    if (several && int(qw_window_start(window, size_t(end - 1))) > resume) {
        array rows = seen(mx::arange(end), 0);
        array ages = mx::expand_dims(mx::arange(row, end), 1) - rows;
        mask = ages >= array(0) && (ages < array(int(window.recent)) || rows < array(opening));
    }
    return call_kernel(queries, seen(keys, 2), seen(values, 2), several && !mask, mask, fused);
}

/* [token][slot]: each token's rows, with -1 in the slots that it does not use. The last token must
 * see more blocks than the budget. The sort is stable, so the lower block wins a tie. */
array choose_rows(const array &queries, const Indexer &indexer, int row, qw_window window) {
    int end = row + queries.shape(2);
    int blocks = end / QW_INDEX_BLOCK;
    array block_rows(int{QW_INDEX_BLOCK});
    array ends = mx::expand_dims(mx::arange(row + 1, end + 1), 1);
    array open = mx::floor_divide(ends, block_rows) * block_rows;
    array opening(int(qw_min(window.opening, size_t(end))));
    array resume =
        ends - array(int(window.recent ? qw_min(window.recent, size_t(end)) : size_t(end)));

    array keys = mx::swapaxes(to_f32(cut(indexer.keys, 2, 0, blocks)), 2, 3);
    array scores = mx::sum(mx::maximum(mx::matmul(to_f32(queries), keys), array(0.0F)), {0, 1});
    array starts = mx::arange(blocks) * block_rows;
    scores = mx::where(starts >= opening && starts + block_rows <= resume, array(-1.0F), scores);
    scores = mx::where(starts >= open, array(-2.0F), scores);
    array best = mx::take(starts, cut(mx::argsort(-scores, 1), 1, 0, indexer.budget));

    array chosen = mx::flatten(mx::expand_dims(best, 2) + mx::arange(int{QW_INDEX_BLOCK}), 1);
    array tail = open + mx::arange(QW_INDEX_BLOCK - 1);
    array rows = mx::concatenate({chosen, tail}, 1);
    array used =
        mx::concatenate({chosen < open, tail < ends}, 1) && (rows < opening || rows >= resume);
    return mx::where(used, rows, array(-1));
}

/* Each token becomes a batch of its own. An unused slot reads the first token's row, since even a
 * masked value must be a number. */
array attend_to_rows(const array &queries, const array &keys, const array &values,
                     const array &rows, int row) {
    array used = rows >= array(0);
    array taken = mx::where(used, rows, array(row));
    auto gather = [&](const array &all) {
        return mx::swapaxes(mx::take(mx::squeeze(all, 0), taken, 1), 0, 1);
    };
    array mixed = call_kernel(mx::swapaxes(queries, 0, 2), gather(keys), gather(values), false,
                              mx::expand_dims(used, {1, 2}), false);
    return mx::swapaxes(mixed, 0, 2);
}

} // namespace

/* While all scores fit, MLX picks the kernel that it finds fastest. */
array Attention::in_blocks(const array &queries, size_t keys, const Block &attend) const {
    int count = queries.shape(2);
    size_t query_scores = size_t(queries.shape(1)) * keys;
    size_t most = qw_max(score_bytes / type.size() / query_scores, 1);
    array typed = mx::astype(queries, type);
    if (size_t(count) <= most) return attend(typed, 0, false);

    bool fused = has_fused_kernel && count > FEW_QUERIES;
    if (fused) {
        size_t work = size_t(count) * query_scores * 2 * size_t(queries.shape(3));
        most = qw_round_up(qw_div_up(size_t(count), qw_div_up(work, MAX_FUSED_WORK)),
                           FUSED_TILE_QUERIES);
    }
    Arrays blocks;
    for (int first = 0; first < count; first += int(most)) {
        array block = cut(typed, 2, first, std::min(first + int(most), count));
        blocks.push_back(attend(block, first, fused));
        mx::async_eval(blocks.back()); /* This also ends the command buffer. */
        /* At most two blocks hold scores, and the device always has one to work on. */
        if (!fused && blocks.size() > 1) blocks.end()[-2].wait();
    }
    return mx::concatenate(std::move(blocks), 2);
}

array Attention::causal(const array &queries, const array &keys, const array &values, int row,
                        qw_window window) const {
    size_t count = size_t(queries.shape(2));
    size_t seen = size_t(row) + count;
    if (window.recent && window.opening < seen)
        seen = qw_min(seen, window.opening + window.recent + count);
    if (count == 1 && !has_fused_kernel && seen > 2 * RUN_ROWS) {
        VisibleRows visible(row, 1, window);
        return attend_in_runs(mx::astype(queries, type), visible(keys, 2), visible(values, 2));
    }
    return in_blocks(queries, seen, [&](const array &block, int first, bool fused) {
        return attend_causally(block, keys, values, row + first, window, fused);
    });
}

array Attention::sparse(const array &queries, const array &keys, const array &values, int row,
                        qw_window window, const Indexer &indexer) const {
    int count = queries.shape(2);
    int slots = (indexer.budget + 1) * QW_INDEX_BLOCK - 1;
    int dense = std::clamp(slots - row, 0, count); /* These tokens drop no block. */
    /* A token's gathered rows, and about eight floats for each block that it ranks. */
    size_t token_bytes =
        2 * size_t(slots * keys.shape(1) * keys.shape(3)) * type.size() + 8 * size_t(row + count);
    int most = int(qw_min(qw_max(score_bytes / token_bytes, 1), size_t(count)));
    Arrays parts;
    if (dense > 0) parts.push_back(causal(cut(queries, 2, 0, dense), keys, values, row, window));
    for (int first = dense; first < count; first += most) {
        int end = std::min(first + most, count);
        array rows = choose_rows(cut(indexer.queries, 2, first, end), indexer, row + first, window);
        parts.push_back(
            attend_to_rows(mx::astype(cut(queries, 2, first, end), type), keys, values, rows, row));
        if (count - dense <= most) break;
        mx::async_eval(parts.back());
        if (first > dense) parts.end()[-2].wait();
    }
    return mx::concatenate(std::move(parts), 2);
}

array Attention::unmasked(const array &queries, const array &keys, const array &values) const {
    return in_blocks(queries, size_t(keys.shape(2)), [&](const array &block, int, bool fused) {
        return call_kernel(block, keys, values, false, {}, fused);
    });
}

/* MLX tells by refusing to build the graph. */
bool can_fuse_attention(size_t heads, size_t kv_heads, size_t head_dim, mx::Dtype type) {
    auto zeros = [&](size_t count) {
        return mx::zeros({1, int(count), int(FUSED_TILE_QUERIES), int(head_dim)}, type);
    };
    try {
        call_kernel(zeros(heads), zeros(kv_heads), zeros(kv_heads), true, {}, true);
        return true;
    } catch (const std::invalid_argument &) {
        return false;
    }
}

} // namespace qw::mlx
