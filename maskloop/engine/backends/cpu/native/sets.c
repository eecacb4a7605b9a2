/* Which instruction sets this CPU runs. */
#include "sets.h"

#define MOST_SETS 8

#ifdef __x86_64__
#include <cpuid.h>

static void list_sets(const struct kernels **next) {
    /* Compilers differ in whether they can ask for these two, or for F16C, which is older than AVX2. */
    unsigned later = 0, unused;
    __get_cpuid_count(7, 1, &later, &unused, &unused, &unused);
    __attribute__((unused)) const bool has_avx_vnni = later >> 4 & 1, has_bfloat16 = later >> 5 & 1;
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
#ifdef BUILDS_AVX512_VNNI
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
        /* AMD's cores issue bfloat16 dot products as often as float32 products. Intel's issue at most half as many. */
        const bool is_faster = __builtin_cpu_is("amd");
        if (has_bfloat16 && is_faster) *next++ = &avx512_bf16;
        *next++ = &avx512_vnni;
        if (has_bfloat16 && !is_faster) *next++ = &avx512_bf16;
    }
#endif
    if (has_avx512) *next++ = &avx512;
#ifdef BUILDS_AVX_VNNI
    if (has_avx2 && has_avx_vnni) *next++ = &avx_vnni;
#endif
    if (has_avx2) *next++ = &avx2;
    *next = &sse2;
}

#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

static void list_sets(const struct kernels **next) {
#if defined(BUILDS_ARM_DOTS) && defined(HWCAP2_I8MM)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) *next++ = &i8mm;
        *next++ = &sdot;
    }
#endif
    *next = &neon;
}
#endif

const struct kernels *instruction_set(int index) {
    const struct kernels *sets[MOST_SETS] = {0};
    list_sets(sets);
    return 0 <= index && index < MOST_SETS ? sets[index] : NULL;
}
