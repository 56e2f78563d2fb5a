#include "backend/cpu/kernels.h"

const qw_kernels *qw_kernels_available(size_t index) {
    const qw_kernels *sets[3];
    size_t count = 0;
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA also has F16C. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        sets[count++] = &qw_kernels_avx512;
    if (avx2) sets[count++] = &qw_kernels_avx2;
#endif
    sets[count++] = &qw_kernels_portable;
    return index < count ? sets[index] : NULL;
}
