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

/* Without VNNI, 4-bit products are summed in 16 bits, two sums to a lane. These may wrap on the way, but the true sum of
 * 32 products, with weights between -8 and 7, fits. */
#if LANES > 4 && !defined(VNNI)
#define NARROW_SUMS true
#else
#define NARROW_SUMS false
#endif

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

/* Stops the compiler from gathering a tile's additions at its end, which needs more registers than there are. */
INLINE ints settled(native sums) {
    __asm__("" : "+v"(sums));
    return (ints)sums;
}

INLINE ints dot16(ints sums, words weights, int32_t x) {
#ifdef VNNI
    return (ints)VNNI(dpwssd)((native)sums, (native)weights, SIMD(set1_epi32)(x));
#else
    return settled(SIMD(add_epi32)((native)sums, SIMD(madd_epi16)((native)weights, SIMD(set1_epi32)(x))));
#endif
}

INLINE ints dot8(ints sums, words weights, int32_t x) {
    const native w = (native)weights, inputs = SIMD(set1_epi32)(x);
#ifdef VNNI
    return (ints)VNNI(dpbusd)((native)sums, w, inputs);
#elif LANES > 4
    /* One side must be unsigned, so each weight gives its sign to its input. A pair's sum then can't saturate. */
#if LANES == 16
    const native turned = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask(w), (native){0}, inputs);
#else
    const native turned = _mm256_sign_epi8(inputs, w);
#endif
    return dot16(sums, (words)SIMD(maddubs_epi16)(SIMD(abs_epi8)(w), turned), 0x10001);
#else
    const native even = _mm_madd_epi16(_mm_srai_epi16(_mm_slli_epi16(w, 8), 8), _mm_srai_epi16(_mm_slli_epi16(inputs, 8), 8));
    const native odd = _mm_madd_epi16(_mm_srai_epi16(w, 8), _mm_srai_epi16(inputs, 8));
    return settled(_mm_add_epi32((native)sums, _mm_add_epi32(even, odd)));
#endif
}

/* Each byte of `weights` is under 16. */
INLINE ints dot4(ints sums, words weights, int32_t x) {
#if NARROW_SUMS
    return settled(SIMD(add_epi16)((native)sums, SIMD(maddubs_epi16)((native)weights, SIMD(set1_epi32)(x))));
#else
    return dot8(sums, weights, x);
#endif
}

#ifdef DOTS_BFLOAT16
/* The sums are floats. */
INLINE ints dot_bfloat16(ints sums, words weights, int32_t x) {
    return (ints)_mm512_dpbf16_ps((floats)sums, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(x));
}
#endif
