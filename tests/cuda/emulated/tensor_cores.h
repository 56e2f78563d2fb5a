/* tensor_cores.h: the instructions on whole matrices, over the operands of a warp's 32 lanes. */
#pragma once
#include <stdint.h>

namespace simt {

struct Product {
    float *sums;
    const unsigned *a; /* Registers; without them A is in shared memory. */
    unsigned b[2];
    uint64_t a_descriptor, b_descriptor;
    bool b_is_transposed;
    int cols; /* Of a wgmma. */
};

struct MatrixLoad {
    unsigned *out;
    unsigned address;
    bool transposed;
};

void mma(Product **lanes);
void wgmma(Product **lanes); /* The warp's 16 of the 64 rows. */
void load_matrices(MatrixLoad **lanes);

} // namespace simt
