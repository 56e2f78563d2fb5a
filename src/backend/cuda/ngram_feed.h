/* ngram_feed.h: brings the rows of Qwen4's n-gram table to pinned memory, where kernels read them.
 * While a prefill pass runs, the host reads the rows that it expects the next one to need. */
#pragma once
#include "backend/cuda/kernels.h"

namespace qw {

/* All zeros for a model without a table, and then it does nothing. */
struct NgramFeed {
    const qw_table *table;
    qw_pool *pool;
    qw_ngram_rows *rows; /* The caller fills these in, for the tokens of a pass. */
    /* Each is [token][head][width]. The first starts the allocation, and stays where it is. */
    float *for_decode, *for_prefill, *ahead;
    qw_ngram_rows *ahead_rows;
    size_t ahead_tokens;

    /* For prefill passes of up to `tokens`. */
    cudaError_t open(const qw_table *of_model, qw_pool *threads, size_t tokens);
    void close();

    /* Before a pass. */
    qw_status read(Phase phase, size_t tokens, qw_error *err);
    /* During a prefill pass, with the rows that are expected next. A wrong guess only wastes time.
     */
    void read_ahead(size_t tokens);

  private:
    qw_status gather(size_t first, size_t end, float *out, qw_error *err) const;
};

} // namespace qw
