/* Which instruction sets this processor and its operating system offer. */
#include "backend/cpu/kernels.h"

#include <string.h>

#if defined(QW_HAS_AMX)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

static bool always(void) {
    return true;
}

#ifdef __x86_64__
/* Every processor with AVX2 and FMA also has F16C. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512bw(void) {
    return has_avx2() && __builtin_cpu_supports("avx512bw");
}

static bool has_avx512(void) {
    return has_avx512bw() && __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef QW_HAS_AMX
/* Linux faults on tile instructions until the process has asked for them, once for all threads. */
static bool has_amx(void) {
    enum { TILE_AND_INT8 = 3 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned registers[4] = {0};
    return has_avx512() &&
           __get_cpuid_count(7, 0, &registers[0], &registers[1], &registers[2], &registers[3]) &&
           (registers[3] & TILE_AND_INT8) == TILE_AND_INT8 &&
           syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#endif

#ifdef __aarch64__
/* A feature as macOS names it, and as a bit of Linux's first or second word of capabilities. */
static bool has_arm_feature(const char *name, int word, int bit) {
#if defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(name, &present, &size, NULL, 0) == 0 && present;
#elif defined(__linux__)
    return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#else
    return false;
#endif
}

static bool has_dotprod(void) {
    return has_arm_feature("hw.optional.arm.FEAT_DotProd", 1, 20);
}
#endif

#ifdef QW_HAS_I8MM
static bool has_i8mm(void) {
    return has_dotprod() && has_arm_feature("hw.optional.arm.FEAT_I8MM", 2, 13);
}
#endif

static const struct {
    const qw_kernels *kernels;
    bool (*available)(void);
} SETS[] = {
#ifdef __x86_64__
#ifdef QW_HAS_AMX
    {&qw_kernels_amx, has_amx},
#endif
    {&qw_kernels_avx512, has_avx512},   {&qw_kernels_avx512bw, has_avx512bw},
    {&qw_kernels_avx2, has_avx2},
#endif
#ifdef __aarch64__
#ifdef QW_HAS_I8MM
    {&qw_kernels_i8mm, has_i8mm},
#endif
    {&qw_kernels_dotprod, has_dotprod}, {&qw_kernels_neon, always},
#endif
    {&qw_kernels_portable, always},
};

const qw_kernels *qw_kernels_available(size_t index) {
    for (size_t i = 0; i < QW_COUNT(SETS); i++)
        if (SETS[i].available() && index-- == 0) return SETS[i].kernels;
    return NULL;
}

qw_status qw_cpu_find_kernels(const char *name, const qw_kernels **out, qw_error *err) {
    for (size_t i = 0; (*out = qw_kernels_available(i)); i++)
        if (!name || strcmp((*out)->name, name) == 0) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "this processor has no '%s' kernels", name);
}

const qw_kernels *qw_kernels_with_chains(const qw_kernels *most) {
#ifdef __x86_64__
    if (most != &qw_kernels_portable) return most == &qw_kernels_avx2 ? most : &qw_kernels_avx512bw;
#endif
    return NULL;
}
