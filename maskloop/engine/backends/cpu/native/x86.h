/* The operations that need x86's own instructions. arm.h has the same ones.
 *
 * A dot product adds to each 32-bit lane of `sums` the products of the values in that lane of `weights` with the values
 * in the word `x`. Inputs of 8 bits lie between -127 and 127. Integer sums are exact, so every set gives the same. */

#if LANES == 16
#define SIMD(name) _mm512_##name
typedef __m512i native;
#elif LANES == 8
#define SIMD(name) _mm256_##name
typedef __m256i native;
#else
#define SIMD(name) _mm_##name
typedef __m128i native;
#endif

/* VNNI multiplies unsigned bytes by signed ones. Without it, 8-bit weights are stored with a sign. */
#ifdef VNNI
#define SIGNED_BYTES false
#else
#define SIGNED_BYTES true
#endif

/* Without VNNI, 4-bit products are summed in 16 bits, two sums to a lane. A sum starts from its run's `start`, which
 * centres the weights on zero, so at every step it has 32 terms of at most 8 * 127, and fits. */
#if LANES > 4 && !defined(VNNI)
#define NARROW_SUMS true
#else
#define NARROW_SUMS false
#endif

/* The rounds of a quantised run. GCC spills the sums of a loop that adds to each twice in a round. */
#define ROUNDS UNROLL

INLINE floats larger(floats a, floats b) { return SIMD(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return SIMD(min_ps)(a, b); }

INLINE floats from_float16(const halves *source) {
#if LANES == 16
    return _mm512_cvtph_ps((__m256i)*source);
#elif LANES == 8
    return _mm256_cvtph_ps((__m128i)*source);
#else
    const words bits = __builtin_convertvector(*source, words);
    return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

/* Sums change only through this. Given intrinsics, GCC keeps a second copy of each sum, and runs out of registers. */
#define UPDATE(instruction, sums, ...) ({ __asm__(instruction : "+v"(sums) : __VA_ARGS__); sums; })
#define ACCUMULATE(instruction, sums, weights, x) \
    UPDATE(instruction " %2, %1, %0", sums, "v"(weights), "v"(SIMD(set1_epi32)(x)))
#if LANES > 4
#define ADD(size, sums, more) UPDATE("vpadd" size " %1, %0, %0", sums, "v"(more))
#else
#define ADD(size, sums, more) UPDATE("padd" size " %1, %0", sums, "x"(more))
#endif

INLINE ints dot16(ints sums, words weights, int32_t x) {
#ifdef VNNI
    return ACCUMULATE(VNNI "vpdpwssd", sums, weights, x);
#else
    return ADD("d", sums, SIMD(madd_epi16)((native)weights, SIMD(set1_epi32)(x)));
#endif
}

INLINE ints dot8(ints sums, words weights, int32_t x) {
#ifdef VNNI
    return ACCUMULATE(VNNI "vpdpbusd", sums, weights, x);
#elif LANES > 4
    /* One side must be unsigned, so each weight gives its sign to its input. A pair's sum then can't saturate. */
    const native w = (native)weights, inputs = SIMD(set1_epi32)(x);
#if LANES == 16
    const native turned = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), (native){0}, inputs);
#else
    const native turned = _mm256_sign_epi8(inputs, w);
#endif
    return dot16(sums, (words)SIMD(maddubs_epi16)(SIMD(abs_epi8)(w), turned), 0x10001);
#else
    const native w = (native)weights, inputs = _mm_set1_epi32(x);
    const native even_weights = _mm_srai_epi16(_mm_slli_epi16(w, 8), 8), odd_weights = _mm_srai_epi16(w, 8);
    sums = ADD("d", sums, _mm_madd_epi16(even_weights, _mm_srai_epi16(_mm_slli_epi16(inputs, 8), 8)));
    return ADD("d", sums, _mm_madd_epi16(odd_weights, _mm_srai_epi16(inputs, 8)));
#endif
}

/* Each byte of `weights` is under 16. */
INLINE ints dot4(ints sums, words weights, int32_t x) {
#if NARROW_SUMS
    return ADD("w", sums, SIMD(maddubs_epi16)((native)weights, SIMD(set1_epi32)(x)));
#else
    return dot8(sums, weights, x);
#endif
}

#ifdef DOTS_BFLOAT16
/* The sums are the bits of floats. */
INLINE ints dot_bfloat16(ints sums, words weights, int32_t x) { return ACCUMULATE("vdpbf16ps", sums, weights, x); }
#endif
