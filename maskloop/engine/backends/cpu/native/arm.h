/* The operations that need Arm's own instructions. x86.h says what they do. */

#define SIGNED_BYTES true
#define NARROW_SUMS false
#define ROUNDS ROLLED

INLINE floats larger(floats a, floats b) { return (floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats smaller(floats a, floats b) { return (floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats from_float16(const halves *source) { return (floats)vcvt_f32_f16((float16x4_t)*source); }

/* Sums change only through this. Given intrinsics, GCC copies sums between registers. Unless the instructions are
 * volatile, it also starts all a round's loads and products at once, and spills sums to make room for them. */
#define UPDATE(instruction, sums, ...) ({ __asm__ volatile(instruction : "+w"(sums) : __VA_ARGS__); sums; })

INLINE ints dot16(ints sums, words weights, int32_t x) {
    /* Only the first 16 registers, which "x" asks for, can give a lane of 16 bits. */
    return UPDATE("smlal %0.4s, %1.4h, %3.h[0]\n\tsmlal %0.4s, %2.4h, %3.h[1]", sums,
                  "w"(vmovn_s32((int32x4_t)weights)), "w"(vshrn_n_s32((int32x4_t)weights, 16)), "x"(vdupq_n_s32(x)));
}

INLINE ints dot8(ints sums, words weights, int32_t x) {
#ifdef SDOT
    return UPDATE("sdot %0.4s, %1.16b, %2.4b[0]", sums, "w"(weights), "w"(x));
#else
    const int8x16_t w = (int8x16_t)weights, inputs = (int8x16_t)vdupq_n_s32(x);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(inputs)), vmull_high_s8(w, inputs));
    return UPDATE("sadalp %0.4s, %1.8h", sums, "w"(pairs));
#endif
}

INLINE ints dot4(ints sums, words weights, int32_t x) { return dot8(sums, weights, x); }

#ifdef I8MM
/* Two rows against four columns, over eight inputs: `first` has four weights of each column, and `second` the next
 * four. `low` holds both rows' sums for the first two columns, and `high` the others', until `untangle` sorts them. */
INLINE void dot8_by_two(ints *low, ints *high, words first, words second, const char *x, const char *next_x) {
    const int8x16_t rows = vcombine_s8(vld1_s8((const int8_t *)x), vld1_s8((const int8_t *)next_x));
    UPDATE("smmla %0.4s, %1.16b, %2.16b", *low, "w"(rows), "w"(vzip1q_u32((uint32x4_t)first, (uint32x4_t)second)));
    UPDATE("smmla %0.4s, %1.16b, %2.16b", *high, "w"(rows), "w"(vzip2q_u32((uint32x4_t)first, (uint32x4_t)second)));
}

/* From a vector for each row to the form of `dot8_by_two`, or back. */
INLINE void untangle(ints *low, ints *high) {
    const int64x2_t a = (int64x2_t)*low, b = (int64x2_t)*high;
    *low = (ints)vzip1q_s64(a, b), *high = (ints)vzip2q_s64(a, b);
}
#endif
