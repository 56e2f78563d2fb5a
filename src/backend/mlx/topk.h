/* topk.h: the best of each row of logits. The device picks the blocks of a row that can hold them,
 * which costs far less than sorting it, and the host reads only those. */
#pragma once
#include "backend/mlx/arrays.h"

namespace qw::mlx {

class Candidates {
  public:
    /* `logits` is f32 [row][vocab]. Nothing is evaluated. */
    explicit Candidates(const array &logits);

    Arrays arrays() const {
        return {blocks, values, normalizers};
    }
    /* Once those are evaluated. It leaves out the ids from `ids` on. */
    void list(size_t row, size_t ids, qw_topk *out) const;

  private:
    Candidates(const array &logits, const array &grid);

    array blocks;      /* [row][block], in rising order of their largest logits. */
    array values;      /* [row][block][id in the block] */
    array normalizers; /* [row] */
    bool has_all_blocks;
};

} // namespace qw::mlx
