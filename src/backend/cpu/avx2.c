/* Kernels for AVX2 with FMA and F16C. */
#include "backend/cpu/vec_avx2.h"

enum { BLOCK_TOKENS = 4 };

VEC_INLINE ints signed_products(ints weights, ints x) {
    return _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
}

#include "backend/cpu/chain_kernels.h"
#include "backend/cpu/float_kernels.h"

const qw_kernels qw_kernels_avx2 = {"avx2", integer_product, FLOAT_KERNELS};
