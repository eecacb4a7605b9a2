/* The CPU kernels, built once for each instruction set and chosen at run time. Each instance is described by:
 *
 *   NAME(x)    x with that set's suffix
 *   TARGET     the attribute that enables the set
 *   LANES      floats in one vector
 *   TILE_ROWS  the most rows whose sums fit the registers, two vectors to a row
 */
#include <float.h>
#include <stdbool.h>
#include <stdint.h>

#include "pool.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 8")
#define INLINE static inline __attribute__((always_inline))
#define FLOATS NAME(floats)
#define WORDS NAME(words)

#define PREFETCH_BYTES 1024
/* Tiles of x that pass over a panel before the next panel: few enough to stay in the second-level cache. */
#define BLOCK_TILES 8
/* Enough that a thread which starts late still finds work. */
#define TASKS_PER_THREAD 8
/* Keys whose scores and values stay in the first-level cache. */
#define KEY_CHUNK 32

struct product {
    const float *x;
    const void *weights;
    float *y;
    long rows, inputs, panels;
    bool wide;
    int tasks;
};

/* kernel.py has the twin of this. Strides are in floats, between heads; within a head all is contiguous. */
struct attention {
    const float *queries; /* [heads, positions, key_size] */
    const float *keys;    /* [groups, seen, key_size] */
    const float *values;  /* [groups, seen, value_size] */
    const float *bias;    /* [heads, positions, seen], or NULL */
    const float *sinks;   /* [heads], or NULL */
    float *out;           /* [heads, positions, value_size] */
    long heads, groups, positions, seen, key_size, value_size, key_stride, value_stride, bias_stride;
    float scale;
    bool causal;
};

/* SSE2 on x86-64 and NEON on Arm: neither needs a check. */
#define NAME(x) x##_base
#define TARGET
#define LANES 4
#ifdef __aarch64__
#define TILE_ROWS 8
#else
#define TILE_ROWS 4
#endif
#include "instance.h"

#ifdef __x86_64__
#define NAME(x) x##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 5
#include "instance.h"

#define NAME(x) x##_avx512
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define TILE_ROWS 8
#include "instance.h"
#endif

/* The widest vector that this CPU runs, in floats. Each narrower width, down to 4, works too. */
int widest_lanes(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

#ifdef __x86_64__
#define FOR_LANES(name, lanes) ((lanes) == 16 ? name##_avx512 : (lanes) == 8 ? name##_avx2 : name##_base)
#else
#define FOR_LANES(name, lanes) name##_base
#endif

/* x is [rows, inputs] and y is [rows, panels * 2 * lanes], both contiguous. */
void linear(struct pool *pool, int lanes, const float *x, const void *weights, float *y, long rows,
            long inputs, long panels, bool wide) {
    const int tasks = MIN(panels / 2, pool_threads(pool) * TASKS_PER_THREAD);
    const struct product product = {x, weights, y, rows, inputs, panels, wide, tasks};
    pool_run(pool, FOR_LANES(multiply, lanes), &product, tasks);
}

void attention(struct pool *pool, int lanes, const struct attention *a) {
    const long blocks = (a->heads / a->groups * a->positions + lanes - 1) / lanes;
    pool_run(pool, FOR_LANES(attend, lanes), a, a->groups * blocks);
}
