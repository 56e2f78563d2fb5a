/* stream_kernels.h: the kernels of Qwen4's gated streams, n-gram layer and indexer. Both phases use
 * them, unless it says otherwise. */
#pragma once
#include "backend/cuda/kernels.h"

extern "C" {
#include "backend/token_log.h"
}

namespace qw {

/* The n-gram layer looks further back than RING_SLOTS leaves room for beside a draft. */
constexpr int NGRAM_SLOTS = 2 * RING_SLOTS;
static_assert(QW_NGRAM_HISTORY + DRAFT_TOKENS <= NGRAM_SLOTS);

/* --- streams.cu --- */

/* In decode, a block adds its output to `residual`, which starts at zero. */
struct Streams {
    float *values;   /* [token][stream][width] */
    float *shares;   /* [token][stream]: of the residual. */
    float *residual; /* [token][width] */
    int tokens, width;
    float eps;
};

enum class Fold {
    NONE,
    START,  /* Every stream becomes the residual. */
    WHOLE,  /* Every stream gets all of it. */
    SHARED, /* Each gets its share. */
};

/* Folds in the update, or the residual if that has none. With its norm, which only prefill gives,
 * it also makes a product's input of all streams, each normalised by itself. */
void launch_fold(const Launch &launch, const Streams &streams, Fold fold, const Update &update,
                 qw_half *out);

/* Rows of floats on their way to a product. */
struct Staging {
    const float *rows;
    int stride, width;
    const float *norm; /* Or NULL. */
    qw_half *out;
};

void launch_staging(const Launch &launch, const Streams &streams, const Staging &staging);

/* In prefill: the results of a gate's down matrix, and then those of any inject matrix. */
struct LowRank {
    const float *rows;
    int stride, rank;
    bool sets_shares;
    qw_half *out; /* The up matrix's input. */
};

void launch_activation(const Launch &launch, const Streams &streams, const LowRank &low_rank);

/* In prefill: makes a block's input from launch_fold's, and the gates of the same shape. */
void launch_mixing(const Launch &launch, const Streams &streams, const qw_half *normalized,
                   const qw_half *gates, qw_half *out);

/* A row for each token, and a ring in its sequence's memory with the rows of earlier tokens. */
struct History {
    const Cursor *by_token;
    float *rows;
    int tokens, stride, width;
    size_t ring;
    int slots;
    int depth; /* How many earlier rows are ever needed. */
};

/* Writes the rows to the rings. */
void launch_keeping(const Launch &launch, const History &history);

/* The MTP layer's input: each token gets the output before it, normalised as a whole. A later guess
 * has that in its own row. */
void launch_outputs(const Launch &launch, const History &outputs, const float *norm, float eps,
                    qw_half *out);

/* `rows` has each token's keys and then its value. Adds the gated value to the streams, and leaves
 * the convolution's input in place of the keys. */
void launch_ngram_gate(const Launch &launch, const Streams &streams,
                       const qw_ngram_weights &weights, float *rows, int stride);
/* Adds the convolution to streams[token][stream][width]. */
void launch_ngram_convolution(const Launch &launch, const History &inputs, const float *taps,
                              float *streams);

/* --- gate_decode.cu --- */

/* All of a gate: it folds the residual in and clears it, and makes the next block's input.
 *
 * With Fold::SHARED, neither of its kernels waits for the one before to end. So the gate before
 * must have ended when they start, and the kernel before may write nothing else that is read later.
 */
struct Gate {
    Streams streams;
    Fold fold;
    const float *norm;
    Tiles down, inject, up;
    /* Scratch, of gate_part_floats each. A gate readies the next one's. */
    float *parts, *next_parts;
    float *next_shares;
    qw_half *out;
};

size_t gate_part_floats(const qw_shape &shape);
void launch_gate(const Launch &launch, const Gate &gate);

/* --- index_rows.cuh, index_scores.cu, index_select.cu --- */

constexpr int INDEX_STRIDE = (1 + QW_INDEX_HEADS) * QW_INDEX_DIM; /* A key, then the queries. */
constexpr int RANK_GROUP = 16; /* Blocks whose highest rank is kept too. */
constexpr int RANK_TILE = 64;  /* Blocks that are scored together. */

/* The ranks of a token that sees this many blocks. Those of its groups follow them. */
inline int padded_blocks(size_t blocks) {
    return int(qw_round_up(qw_max(blocks, 1), RANK_TILE));
}

inline int rank_stride(size_t blocks) {
    return padded_blocks(blocks) + padded_blocks(blocks) / RANK_GROUP;
}

/* Early in a sequence, prefill takes all keys and masks them: tokens then share their reads, which
 * outweighs the products that are wasted. On an H200 that holds up to this many times the budget.
 */
constexpr int MASKED_BUDGETS = 8;

inline int masked_rows(int budget) {
    return MASKED_BUDGETS * budget * QW_INDEX_BLOCK;
}

/* Where a token and the first token of its block stand. */
struct Placement {
    qw_logged_token own, block_start;
};

struct Indexing {
    const Cursor *by_token;
    const Placement *placements; /* In the host's memory. */
    int tokens;
    const float *projected; /* [token][INDEX_STRIDE] */
    const float *query_norm, *key_norm;
    const uint64_t *rope_freq;
    int pairs;
    float eps;
    int row_halves, layer_offset; /* Of the keys, in a page. */
    qw_half *queries;             /* [token][head][128]; NULL to store only the keys. */

    int budget;
    unsigned *ranks; /* Scratch: the blocks' scores, as numbers to compare. */
    size_t rank_count;
    size_t most_blocks; /* That any of the tokens sees. */
    int *chosen;        /* [token][budget]: blocks, in ascending order. */
    int masked_tokens;  /* The first ones, whose rows of `chosen` get a bit for each block. */
};

/* attention_rows.cu: launch_placing, and the same for the indexer's keys and queries. */
void launch_placing(const Launch &launch, const Attention &attention, const Indexing &indexing);

/* Follows launch_placing, and fills `chosen`. */
void launch_indexer(const Launch &launch, const Indexing &indexing);

/* --- sparse_decode.cu, sparse_prefill.cu, attention.cu: these follow launch_indexer --- */

struct SparseAttention {
    Attention attention;
    const int *chosen;
    int budget;
};

/* Decode cuts a token's rows into parts of this many, and prefill does not cut them. */
constexpr int SPARSE_PART_ROWS = 64;

constexpr __host__ __device__ int sparse_parts(int budget) {
    return (budget + 1) * QW_INDEX_BLOCK / SPARSE_PART_ROWS + 1;
}

void launch_sparse_decode(const Launch &launch, const SparseAttention &attention);
/* For a span's first `tokens`, which have masks. `span` is the host's cursor. */
void launch_masked_prefill(const Launch &launch, const SparseAttention &attention,
                           const Cursor &span, int tokens);
/* For the rest. */
void launch_sparse_prefill(const Launch &launch, const SparseAttention &attention, int first_token);

} // namespace qw
