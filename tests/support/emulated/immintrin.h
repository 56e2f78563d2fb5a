/* Stands in for the compiler's header, so that the AVX-512 and AMX kernels can be tested on any
 * processor. SIMDe emulates the vector instructions; the few that its 0.7 releases lack are spelled
 * out here. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include "tiles.h"

#define _tile_loadconfig emulated_tile_loadconfig
#define _tile_release emulated_tile_release
#define _tile_zero emulated_tile_zero
#define _tile_loadd emulated_tile_load
#define _tile_stored emulated_tile_store
#define _tile_dpbsud emulated_tile_dpbsud

#ifndef _mm512_cvtph_ps
static inline __m512 emulated_cvtph_ps(__m256i halves) {
    __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                      _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return _mm512_loadu_ps(parts);
}
#define _mm512_cvtph_ps emulated_cvtph_ps
#endif

#ifndef _mm512_cvtepu16_epi32
static inline __m512i emulated_cvtepu16_epi32(__m256i words) {
    __m256i parts[] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(words)),
                       _mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 1))};
    return _mm512_loadu_si512(parts);
}
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#endif

#ifndef _mm512_cvtepi8_epi32
static inline __m512i emulated_cvtepi8_epi32(__m128i bytes) {
    __m256i parts[] = {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
    return _mm512_loadu_si512(parts);
}
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#endif

#ifndef _mm512_cvtepi32_ps
static inline __m512 emulated_cvtepi32_ps(__m512i x) {
    __m256 parts[] = {_mm256_cvtepi32_ps(_mm512_castsi512_si256(x)),
                      _mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(x, 1))};
    return _mm512_loadu_ps(parts);
}
#define _mm512_cvtepi32_ps emulated_cvtepi32_ps
#endif

#ifndef _mm512_cvtps_epi32
static inline __m512i emulated_cvtps_epi32(__m512 x) {
    float lanes[16];
    _mm512_storeu_ps(lanes, x);
    __m256i parts[] = {_mm256_cvtps_epi32(_mm256_loadu_ps(lanes)),
                       _mm256_cvtps_epi32(_mm256_loadu_ps(lanes + 8))};
    return _mm512_loadu_si512(parts);
}
#define _mm512_cvtps_epi32 emulated_cvtps_epi32
#endif

#ifndef _mm512_reduce_add_ps
static inline float emulated_reduce(__m512 x, int add) {
    float lanes[16];
    _mm512_storeu_ps(lanes, x);
    for (int i = 1; i < 16; i++) lanes[0] = add ? lanes[0] + lanes[i] : fmaxf(lanes[0], lanes[i]);
    return lanes[0];
}
#define _mm512_reduce_add_ps(x) emulated_reduce(x, 1)
#define _mm512_reduce_max_ps(x) emulated_reduce(x, 0)
#endif
