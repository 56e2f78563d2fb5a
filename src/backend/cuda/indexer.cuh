/* indexer.cuh: what the indexer's kernels share. One scores every block that a token sees, and
 * leaves ranks; another selects the highest. */
#pragma once
#include "backend/cuda/index_rows.cuh"

namespace qw {

constexpr int SCORE_TOKENS = 64; /* In a block of prefill's kernel that scores. */

/* As many of a pass's tokens as have room for their ranks. */
struct IndexWave {
    int first_token, tokens;
    int padded_blocks, rank_stride;
};

DEVICE unsigned *ranks_of(const Indexing &x, const IndexWave &w, int token) {
    return x.ranks + size_t(token - w.first_token) * w.rank_stride;
}

/* The whole blocks that a token sees. */
struct SeenBlocks {
    int count;
    int first_hidden, end_hidden;

    DEVICE SeenBlocks(const Cursor &cursor, int token) {
        int row = cursor.index + token - cursor.first_token;
        count = (row + 1) / QW_INDEX_BLOCK;
        first_hidden = div_up(cursor.opening, QW_INDEX_BLOCK);
        end_hidden = cursor.window_start(row) / QW_INDEX_BLOCK;
    }

    DEVICE bool has_all(int first, int end) const {
        return end <= count && (end <= first_hidden || first >= end_hidden);
    }

    /* No score is negative, so their bits are in order. 0 is for a block that is not seen. */
    DEVICE unsigned rank(int block, float score) const {
        return has_all(block, block + 1) ? __float_as_uint(score) + 1 : 0;
    }
};

/* index_scores.cu */
void launch_scoring(const Launch &launch, const Indexing &indexing, const IndexWave &wave);

} // namespace qw
