#include "backend/cuda/ngram_feed.h"

#include <stdlib.h>
#include <string.h>

#include <utility>

namespace qw {

cudaError_t NgramFeed::open(const qw_table *of_model, qw_pool *threads, size_t tokens) {
    if (!of_model) return cudaSuccess;
    size_t floats = QW_NGRAM_HEADS * of_model->width;
    if (cudaError_t error = cudaMallocHost(reinterpret_cast<void **>(&for_decode),
                                           (DECODE_TOKENS + 2 * tokens) * floats * sizeof(float)))
        return error;
    table = of_model;
    pool = threads;
    for_prefill = for_decode + DECODE_TOKENS * floats;
    ahead = for_prefill + tokens * floats;
    rows = static_cast<qw_ngram_rows *>(qw_alloc(tokens, sizeof *rows));
    ahead_rows = static_cast<qw_ngram_rows *>(qw_alloc(tokens, sizeof *rows));
    return cudaSuccess;
}

void NgramFeed::close() {
    cudaFreeHost(for_decode);
    free(rows);
    free(ahead_rows);
}

/* All rows are asked for before any is read, so that the disk fetches them side by side. */
qw_status NgramFeed::gather(size_t first, size_t end, float *out, qw_error *err) const {
    size_t floats = QW_NGRAM_HEADS * table->width;
    qw_table_prefetch(table, pool, rows + first, end - first);
    return qw_table_gather(table, pool, rows + first, end - first, out + first * floats, floats,
                           err);
}

qw_status NgramFeed::read(Phase phase, size_t tokens, qw_error *err) {
    if (!table) return QW_OK;
    if (phase == Phase::DECODE) return gather(0, tokens, for_decode, err);
    size_t known = 0;
    while (known < qw_min(tokens, ahead_tokens) &&
           memcmp(rows + known, ahead_rows + known, sizeof *rows) == 0)
        known++;
    std::swap(for_prefill, ahead);
    ahead_tokens = 0;
    return gather(known, tokens, for_prefill, err);
}

/* A failure is left for the pass that needs the rows to find. */
void NgramFeed::read_ahead(size_t tokens) {
    qw_error ignored;
    if (tokens == 0 || gather(0, tokens, ahead, &ignored) != QW_OK) return;
    std::swap(rows, ahead_rows);
    ahead_tokens = tokens;
}

} // namespace qw
