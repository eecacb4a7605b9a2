/* The kernels are compiled once for each instruction set, by a file in sets/, and sets.c chooses at run time.
 * Such a file names its instructions with TARGET, defines these, and then includes instance.h:
 *
 *   SET        its name
 *   LANES      the floats in one vector
 *   TILE_ROWS  the most rows whose sums fit the registers, two vectors to a row
 *
 * On x86, VNNI is defined if the set has it, as the prefix that tells the assembler which encoding to use.
 * A set that the compiler is too old for is left out. */
#pragma once

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "jobs.h"

#ifdef __x86_64__
#include <immintrin.h>
#if __has_include(<avxvnniintrin.h>)
#define BUILDS_AVX_VNNI
#endif
#if __has_include(<avx512bf16intrin.h>)
#define BUILDS_AVX512_VNNI
#endif
#elif defined(__aarch64__)
#include <arm_neon.h>
#if __GNUC__ >= 10 || __clang_major__ >= 16
#define BUILDS_ARM_DOTS
#endif
#else
#error "The kernel is for x86-64 and 64-bit Arm."
#endif

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#define UNROLL PRAGMA(clang loop unroll(full))
#else
#define TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#define UNROLL PRAGMA(GCC unroll 16)
#endif
#define ROLLED PRAGMA(GCC unroll 1)
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(LINE_BYTES)))

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define WHOLE(a, b) (CEIL(a, b) * (b))
#define BITS(format) ((format) == FLOAT32 ? 32 : (format) == BITS8 ? 8 : (format) == BITS4 ? 4 : 16)

extern const struct kernels sse2, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, neon, sdot, i8mm;
