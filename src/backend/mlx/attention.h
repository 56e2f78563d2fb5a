/* attention.h: attention through MLX's kernels, within limits on memory and on a kernel's time. */
#pragma once
#include <functional>

#include "backend/mlx/arrays.h"

namespace qw::mlx {

struct Indexer {
    array queries, keys; /* [1][head][token][128] and [1][1][block][128] */
    int budget;
};

/* Queries, keys and values are [1][head][token][dim]. With many queries on many keys, these start
 * to evaluate. */
struct Attention {
    mx::Dtype type; /* Of queries and scores. */
    /* The device has a kernel for many queries of this head size that holds no scores. */
    bool has_fused_kernel;
    size_t score_bytes; /* The most that the scores of one call may take otherwise. */

    /* `row` is the first query's. */
    array causal(const array &queries, const array &keys, const array &values, int row,
                 qw_window window) const;
    /* The same, over the blocks that the indexer picks for each token and the open one. */
    array sparse(const array &queries, const array &keys, const array &values, int row,
                 qw_window window, const Indexer &indexer) const;
    array unmasked(const array &queries, const array &keys, const array &values) const;

  private:
    using Block = std::function<array(const array &queries, int first, bool fused)>;
    array in_blocks(const array &queries, size_t keys, const Block &attend) const;
};

/* On the default stream. */
bool can_fuse_attention(size_t heads, size_t kv_heads, size_t head_dim, mx::Dtype type);

} // namespace qw::mlx
