/* The vision tower's products in bfloat16. One vdpbf16ps takes 16 rows by 2 columns. */
#include <immintrin.h>

#include "backend/cpu/inline.h"
#include "backend/cpu/tower_matrix.h"

/* It converts whole vectors, so a row needs room for a multiple of 16 floats. */
static void narrow(float *row, size_t count) {
    for (size_t i = 0; i < count; i += VEC_LANES)
        _mm256_storeu_si256((__m256i *)(row + i / 2),
                            (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(row + i)));
}

/* `tiles` is a constant wherever this is inlined. Two of them by 12 inputs take 24 registers. */
VEC_INLINE void block(const qw_product *p, size_t first_tile, size_t first, size_t tiles) {
    size_t pairs = p->cols / 2;
    size_t stride = p->input_stride;
    const __m512i *weights = (const __m512i *)p->tile + first_tile * pairs;
    const float *x = (const float *)p->input + first * stride;
    float *out = p->out + first * p->out_stride + first_tile * QW_TILE_ROWS;
    __m512 sums[2 * QW_TOWER_INPUTS];
    _Pragma("GCC unroll 24") for (size_t i = 0; i < tiles * QW_TOWER_INPUTS; i++) {
        const float *at = out + i / tiles * p->out_stride + i % tiles * QW_TILE_ROWS;
        sums[i] = p->accumulate ? _mm512_loadu_ps(at) : _mm512_setzero_ps();
    }
    /* Each block of inputs fetches a part of the next tiles. */
    const __m512i *next = weights + (tiles + first / QW_TOWER_INPUTS % tiles) * pairs;
    for (size_t pair = 0; pair < pairs; pair++) {
        __m512i columns[2];
        __builtin_prefetch(next + pair, 0, 2);
        UNROLLED
        for (size_t i = 0; i < tiles; i++)
            columns[i] = _mm512_loadu_si512(weights + i * pairs + pair);
        UNROLLED
        for (size_t t = 0; t < QW_TOWER_INPUTS; t++) {
            __m512 both = _mm512_set1_ps(x[t * stride + pair]);
            UNROLLED
            for (size_t i = 0; i < tiles; i++)
                sums[t * tiles + i] =
                    _mm512_dpbf16_ps(sums[t * tiles + i], (__m512bh)columns[i], (__m512bh)both);
        }
    }
    _Pragma("GCC unroll 24") for (size_t i = 0; i < tiles * QW_TOWER_INPUTS; i++) {
        _mm512_storeu_ps(out + i / tiles * p->out_stride + i % tiles * QW_TILE_ROWS, sums[i]);
    }
}

static void product(const qw_product *p, size_t tiles) {
    for (size_t tile = 0; tile < tiles; tile += 2)
        for (size_t first = 0; first < p->tokens; first += QW_TOWER_INPUTS) {
            if (tile + 1 < tiles)
                block(p, tile, first, 2);
            else
                block(p, tile, first, 1);
        }
}

const qw_bf16_kernels qw_bf16_kernels_avx512 = {narrow, product};
