/* sequence.h: a sequence's KV and state as MLX's arrays. The host copies rows straight to and from
 * them, so no running graph may use the KV then. */
#pragma once
#include <memory>

#include "backend/mlx/arrays.h"

namespace qw::mlx {

struct DeltaState {
    array heads;    /* f32 [1][value head][value][key], those of one key head side by side. */
    Arrays history; /* [3, oldest first][1][channel], in the activations' type. */
};

/* A copy shares the arrays. While one exists, MLX cannot update KV in place. */
struct Sequence {
    /* [attention layer][key, value], each binary16 [1][KV head][row][head_dim]. That is the planes'
     * type on every device, so that a restore loses nothing. */
    Arrays kv;
    std::vector<DeltaState> states;
    /* Only with an MTP layer: its key and value, and the model's last output [1][residual]. */
    Arrays mtp_kv;
    std::optional<array> output;
    /* Only for Qwen4: [attention layer][raw keys, blocks' keys], each binary16 [1][1][row][128]. */
    Arrays index, mtp_index;
    std::optional<array> ngram_history; /* [9, oldest first][residual] */
    std::shared_ptr<qw_token_log> log;

    Arrays arrays() const;

    /* Keeps the rows that fit. It works on one array at a time, so KV is never held twice. */
    void resize_kv(const qw_weights &plan, size_t capacity);
    void copy_rows(qw_pool *pool, Sequence &from, size_t count);

    /* Shares the arrays, which is safe because nothing writes to a state in place. */
    void copy_state(const Sequence &from);
    void reset_states(const qw_weights &plan, mx::Dtype type);
    void export_state(qw_pool *pool, const qw_shape &shape, size_t layer, float *out) const;
    void import_state(qw_pool *pool, const qw_shape &shape, size_t layer, const float *in);
};

/* For `kv` or `mtp_kv`. */
void export_rows(qw_pool *pool, Arrays &kv, size_t first, size_t count, void *rows);
void import_rows(qw_pool *pool, Arrays &kv, size_t first, size_t count, const void *rows);
/* For `index` or `mtp_index`. */
void export_index(Arrays &index, size_t first, size_t count, void *rows);
void import_index(Arrays &index, size_t first, size_t count, const void *rows);

} // namespace qw::mlx
