/* The CPU kernels, built once for each instruction set and chosen at run time. Each instance is described by:
 *
 *   NAME(x)    x with that set's suffix
 *   TARGET     the attribute that enables the set
 *   LANES      floats in one vector
 *   TILE_ROWS  the most rows whose sums fit the registers, two vectors to a row
 */
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "jobs.h"
#include "pool.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define WHOLE(a, b) (CEIL(a, b) * (b))
#define BITS(format) ((format) == FLOAT32 ? 32 : (format) == BITS8 ? 8 : (format) == BITS4 ? 4 : 16)

#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(LINE_BYTES)))
#define FLOATS NAME(floats)
#define WORDS NAME(words)
#define HALVES NAME(halves)
#define EACH_HEIGHT \
    HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6) \
    HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)

#define PANEL (2 * LANES)
/* How far ahead of a tile its weights are fetched. */
#define PREFETCH_BYTES 4096
/* Stands in for a scale of zero, which an offset can't be divided by. It adds less than 1e-15 to a weight. */
#define LEAST_SCALE 0x1p-60f
/* Rows that pass over a panel together. Their sums are on the stack. */
#define BLOCK_ROWS (16 * TILE_ROWS)
/* The most queries that pass over a chunk of keys together. */
#define QUERIES (4 * TILE_ROWS)
/* Fewer rows are normalised before another thread could start. */
#define NORM_ROWS 8

/* y += x W^T for inputs `first` to `last` of a panel, and a few rows. Strides are in floats, unless they say. */
struct tile {
    const char *weights;
    const float *x;    /* Chunked, at the first row. */
    float *y;
    float *scales;     /* [PANEL], which multiply the sums. A quantised tile writes each group's there. */
    float *kept;       /* [run, PANEL], for a tile that keeps its widened weights. */
    const char *ahead; /* What to fetch next, `jump` bytes further on for each chunk of inputs. */
    long first, last, run, x_stride, y_stride, jump, format, group, scale_format;
    long stride;       /* Bytes from one input to the next, in float32. */
};

struct product {
    const struct matrix *matrix;
    const float *x;        /* Chunked. */
    float *y;              /* [rows, y_stride] */
    const uint8_t *needed; /* [rows, needed_stride]: the panels to compute, or NULL for all. The others get zeros. */
    long rows, y_stride, needed_stride;
    bool add;
};

struct split_attention {
    const struct attention *attention;
    long parts;
};

/* Where a token of a pass belongs. */
struct place {
    const struct segment *segment;
    long position;
};

INLINE float *chunked_at(float *x, long rows, long row, long column) {
    return x + (column / CHUNK * rows + row) * CHUNK + column % CHUNK;
}

/* Writes `count` floats into a row of a chunked array, times `factor`, and times `weights` unless that is NULL. */
INLINE void put_chunked(float *x, long rows, long row, long column, const float *restrict source, long count,
                        float factor, const float *restrict weights) {
    for (long done = 0, run; (run = MIN(count - done, CHUNK - (column + done) % CHUNK)); done += run) {
        float *restrict target = chunked_at(x, rows, row, column + done);
        for (long i = 0; i < run; i++) target[i] = source[done + i] * factor * (weights ? weights[done + i] : 1);
    }
}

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
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define TILE_ROWS 5
#include "instance.h"

#define NAME(x) x##_avx512
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define TILE_ROWS 12
#include "instance.h"
#endif

/* The widest vector that this CPU runs, in floats. Each narrower width, down to 4, works too. */
int widest_lanes(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 16;
    /* F16C is older than both, and not every compiler can ask for it. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

#ifdef __x86_64__
#define FOR_LANES(name, lanes) ((lanes) == 16 ? name##_avx512 : (lanes) == 8 ? name##_avx2 : name##_base)
#else
#define FOR_LANES(name, lanes) name##_base
#endif

static void *allocate(long bytes) { return aligned_alloc(LINE_BYTES, WHOLE(bytes + 1, LINE_BYTES)); }

/* x is [rows, inputs], y is [rows, panels * PANEL], and `needed` is [panels] or NULL. False if there is no memory. */
bool linear(struct pool *pool, int lanes, const struct matrix *m, const float *x, float *y, long rows,
            const uint8_t *needed) {
    float *chunked = allocate(rows * WHOLE(m->inputs, CHUNK) * sizeof(float));
    if (!chunked) return false;
    for (long row = 0; row < rows; row++) put_chunked(chunked, rows, row, 0, x + row * m->inputs, m->inputs, 1, NULL);
    const struct product p = {
        .matrix = m, .x = chunked, .rows = rows, .y = y, .y_stride = m->panels * 2 * lanes, .needed = needed};
    pool_run(pool, FOR_LANES(multiply, lanes), &p, m->panels);
    free(chunked);
    return true;
}

/* `rows` is [count, inputs]. */
void look_up(int lanes, const struct matrix *m, const long *ids, long count, float *rows) {
    for (long i = 0; i < count; i++) FOR_LANES(look_up, lanes)(m, ids[i], rows + i * m->inputs);
}

void attention(struct pool *pool, int lanes, const struct attention *a) {
    const struct split_attention split = {a, FOR_LANES(count_parts, lanes)(a->heads / a->groups * a->positions)};
    pool_run(pool, FOR_LANES(attend, lanes), &split, a->groups * split.parts);
}

/* The work space that `decode` takes for each token. */
long token_bytes(int lanes, const struct model *m) { return FOR_LANES(token_bytes, lanes)(m); }

/* False if there is no memory. */
bool decode(struct pool *pool, int lanes, const struct model *m, const struct pass *pass) {
    float *work = allocate(pass->count * token_bytes(lanes, m));
    if (!work) return false;
    FOR_LANES(decode, lanes)(pool, m, pass, work);
    free(work);
    return true;
}
