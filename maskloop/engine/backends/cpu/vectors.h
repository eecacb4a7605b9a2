/* Arithmetic on one instruction set's vectors. See kernel.c for the macros. */

typedef float FLOATS __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t WORDS __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t HALVES __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* `then` in the lanes where `test` holds, else `otherwise`. */
#define SELECT(test, then, otherwise) \
    ((FLOATS)(((WORDS)(test) & (WORDS)(then)) | (~(WORDS)(test) & (WORDS)(otherwise))))

/* For x <= 0, as 2^n e^r with |r| <= ln 2 / 2. Gives 0 long before the slow subnormals. */
TARGET INLINE FLOATS NAME(exp)(FLOATS x) {
    const float rounder = 0x1.8p23f;
    const FLOATS shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const FLOATS r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const FLOATS series = 1 + r * (1 + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return SELECT(x < -60, (FLOATS){0}, series * (FLOATS)(((WORDS)shifted + 127) << 23));
}

TARGET INLINE FLOATS NAME(silu)(FLOATS x) {
    const FLOATS small = NAME(exp)((FLOATS)((WORDS)x | 0x80000000u));
    return SELECT(x < 0, x * small, x) / (1 + small);
}

TARGET INLINE float NAME(sum)(FLOATS x) {
    UNROLL for (int half = LANES / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) x[i] += x[i + half];
    }
    return x[0];
}

TARGET INLINE float NAME(largest)(FLOATS x) {
    UNROLL for (int half = LANES / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) x[i] = MAX(x[i], x[i + half]);
    }
    return x[0];
}

TARGET INLINE FLOATS NAME(from_float16)(const HALVES *halves) {
#if LANES > 4
    /* Compilers differ in whether they have a type for this, and turn it into one instruction. */
    FLOATS floats;
    __asm__("vcvtph2ps %1, %0" : "=v"(floats) : "m"(*halves));
    return floats;
#else
    const WORDS words = __builtin_convertvector(*halves, WORDS);
    return (FLOATS)((words & 0x8000) << 16 | (words & 0x7fff) << 13) * 0x1p112f;
#endif
}

/* Vector `index` of an array of one of the float formats. */
TARGET INLINE FLOATS NAME(load)(const char *array, long index, long format) {
    if (format == FLOAT32) return ((const FLOATS *)array)[index];
    if (format == FLOAT16) return NAME(from_float16)((const HALVES *)array + index);
    return (FLOATS)(__builtin_convertvector(((const HALVES *)array)[index], WORDS) << 16);
}
