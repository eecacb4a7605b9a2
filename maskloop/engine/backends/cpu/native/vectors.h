/* Arithmetic on vectors of any width. */

/* `then` in the lanes where `test` holds, else `otherwise`. */
#define SELECT(test, then, otherwise) \
    ((floats)(((words)(test) & (words)(then)) | (~(words)(test) & (words)(otherwise))))

/* Adding this to a float leaves the nearest integer in the low bits of the sum. A cast is undefined for NaN. */
#define ROUNDER 0x1.8p23f
#define ROUNDER_BITS 0x4b400000u

/* Stands in for zero where a size is divided by. */
#define TINY 1e-30f

typedef int32_t word __attribute__((aligned(2), may_alias));

union number {
    float value;
    uint32_t bits;
};

INLINE float from_bfloat16(uint32_t bits) { return (union number){.bits = bits << 16}.value; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats absolute(floats x) { return (floats)((words)x & 0x7fffffff); }
INLINE ints nearest(floats x) { return (ints)((words)(x + ROUNDER) - ROUNDER_BITS); }
INLINE uint16_t nearest_half(float x) { return (uint16_t)(union number){x + ROUNDER}.bits; }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

/* Each lane changes place with the one that is `distance` away, a power of two. */
INLINE floats swapped(floats x, const int distance) {
#ifdef __clang__
    floats result;
    UNROLL for (int i = 0; i < LANES; i++) result[i] = x[i ^ distance];
    return result;
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

#define EACH_DISTANCE UNROLL for (int level = 0, distance = 1; level < __builtin_ctz(LANES); level++, distance *= 2)

/* The sum of the lanes, in every lane. */
INLINE floats summed(floats x) {
    EACH_DISTANCE x += swapped(x, distance);
    return x;
}

INLINE floats largest(floats x) {
    EACH_DISTANCE x = larger(x, swapped(x, distance));
    return x;
}

/* For x <= 0, as 2^n e^r with |r| <= ln 2 / 2. Gives 0 long before the slow subnormals. */
INLINE floats exponential(floats x) {
    const floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    const floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const floats series = 1 + r * (1 + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return SELECT(x < -60, (floats){0}, series * (floats)(((words)shifted + 127) << 23));
}

INLINE floats sigmoid(floats x) {
    const floats small = exponential(-absolute(x));
    return SELECT(x < 0, small, splat(1)) / (1 + small);
}

/* Vector `index` of an array of one of the float formats. */
INLINE floats load(const void *array, long index, long format) {
    if (format == FLOAT32) return ((const floats *)array)[index];
    if (format == FLOAT16) return from_float16((const halves *)array + index);
    return (floats)(__builtin_convertvector(((const halves *)array)[index], words) << 16);
}

/* The sum of (x - centre)^2. */
INLINE float sum_of_squares(const float *x, long count, float centre) {
    floats squares = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) {
        const floats apart = *(const floats *)(x + i) - centre;
        squares += apart * apart;
    }
    float sum = summed(squares)[0];
    for (; i < count; i++) sum += (x[i] - centre) * (x[i] - centre);
    return sum;
}

/* The largest magnitude, or NaN if there is one: without their signs, floats' bits have the order of integers. */
INLINE float magnitude(const float *x, long count) {
    int32_t most = 0;
    for (long i = 0; i < count; i++) most = MAX(most, ((const word *)x)[i] & 0x7fffffff);
    return (union number){.bits = most}.value;
}

/* Working memory, which is used from `line_start` on. `aligned_alloc` won't do: glibc's looks for more than it hands
 * out, so it can't reuse the block that the last pass freed, and the heap grows by a block for each pass. */
static void *allocate(long bytes) { return malloc(WHOLE(bytes + 1, LINE_BYTES) + LINE_BYTES); }

static char *line_start(void *memory) { return (char *)memory + -(uintptr_t)memory % LINE_BYTES; }
