/* y = x W^T, with float32 sums.
 *
 * W is packed (by kernel.py) in an even number of panels, each of 2 * lanes output columns. For each input
 * a panel holds its weights side by side, so a tile reads memory straight through, once for all its rows:
 *
 *   bfloat16  `lanes` words: column c in the low half of word c, and column lanes + c in the high half
 *   float32   2 * lanes floats ("wide")
 *
 * Every output is summed over the inputs in order, so it is the same to the bit in any batch. */
#include <stdbool.h>
#include <stdint.h>

#include "pool.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLL _Pragma("GCC unroll 8")

#define PREFETCH_BYTES 1024
/* Tiles of x that pass over a panel before the next panel: few enough to stay in the second-level cache. */
#define BLOCK_TILES 8
/* Enough that a thread which starts late still finds work. */
#define TASKS_PER_THREAD 8

struct product {
    const float *x;
    const void *weights;
    float *y;
    long rows, inputs, panels;
    bool wide;
    int tasks;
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
#include "tiles.h"

#ifdef __x86_64__
#define NAME(x) x##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 5
#include "tiles.h"

#define NAME(x) x##_avx512
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define TILE_ROWS 8
#include "tiles.h"
#endif

/* The widest vector that this CPU runs, in floats. Each narrower width, down to 4, works too. */
int linear_lanes(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

/* x is [rows, inputs] and y is [rows, panels * 2 * lanes], both contiguous. */
void linear(struct pool *pool, int lanes, const float *x, const void *weights, float *y, long rows,
            long inputs, long panels, bool wide) {
    const int tasks = MIN(panels / 2, pool_threads(pool) * TASKS_PER_THREAD);
    const struct product product = {x, weights, y, rows, inputs, panels, wide, tasks};
    task_fn task = task_base;
#ifdef __x86_64__
    if (lanes == 8) task = task_avx2;
    if (lanes == 16) task = task_avx512;
#endif
    pool_run(pool, task, &product, tasks);
}
