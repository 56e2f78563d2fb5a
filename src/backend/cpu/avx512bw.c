/* Kernels for AVX-512 without VNNI, as on Skylake's Xeons. */
#include "backend/cpu/vec_avx512.h"

enum { BLOCK_TOKENS = 8 };

VEC_INLINE ints signed_products(ints weights, ints x) {
    x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
    return _mm512_maddubs_epi16(_mm512_abs_epi8(weights), x);
}

#include "backend/cpu/chain_kernels.h"
#include "backend/cpu/float_kernels.h"

const qw_kernels qw_kernels_avx512bw = {"avx512bw", integer_product, FLOAT_KERNELS};
