/* y = x W^T for one instruction set. See kernel.c for the macros.
 *
 * W is packed (by kernel.py) in an even number of panels, each of 2 * LANES output columns. For each input
 * a panel holds its weights side by side, so a tile reads memory straight through, once for all its rows:
 *
 *   bfloat16  LANES words: column c in the low half of word c, and column LANES + c in the high half
 *   float32   2 * LANES floats ("wide")
 *
 * Every output is summed over the inputs in order, so it is the same to the bit in any batch. */

/* `rows` rows by `panels` panels. Those two and `wide` are constants in every caller, so the inner loops
 * unroll and the sums stay in registers. */
TARGET INLINE void NAME(tile)(
    const struct product *p, long row, long panel, const int rows, const int panels, const bool wide) {
    const long inputs = p->inputs, vectors = wide ? 2 : 1;
    const float *x = p->x + row * inputs;
    const WORDS *w = (const WORDS *)p->weights + panel * inputs * vectors;
    FLOATS sums[TILE_ROWS][2][2] = {0};

    for (long k = 0; k < inputs; k++) {
        UNROLL for (int j = 0; j < panels; j++) {
            const WORDS *at = w + (j * inputs + k) * vectors;
            __builtin_prefetch((const char *)at + PREFETCH_BYTES);
            FLOATS low = wide ? (FLOATS)at[0] : (FLOATS)(at[0] << 16);
            FLOATS high = wide ? (FLOATS)at[1] : (FLOATS)(at[0] & 0xffff0000u);
            UNROLL for (int i = 0; i < rows; i++) {
                sums[i][j][0] += low * x[i * inputs + k];
                sums[i][j][1] += high * x[i * inputs + k];
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        FLOATS *y = (FLOATS *)p->y + ((row + i) * p->panels + panel) * 2;
        UNROLL for (int j = 0; j < panels; j++) {
            y[2 * j] = sums[i][j][0];
            y[2 * j + 1] = sums[i][j][1];
        }
    }
}

/* Two panels. With few rows they share a tile, or the sums would be too few to hide an addition's latency. */
TARGET INLINE void NAME(pair)(
    const struct product *p, long row, long panel, const int rows, const bool wide) {
    if (2 * rows <= TILE_ROWS) {
        NAME(tile)(p, row, panel, rows, 2, wide);
    } else if (rows <= TILE_ROWS) {
        for (int j = 0; j < 2; j++) NAME(tile)(p, row, panel + j, rows, 1, wide);
    }
}

TARGET static void NAME(multiply)(const void *job, int task) {
    const struct product *p = job;
    const long pairs = p->panels / 2;
    const long first = pairs * task / p->tasks, last = pairs * (task + 1) / p->tasks;

    for (long block = 0; block < p->rows; block += BLOCK_TILES * TILE_ROWS) {
        const long end = MIN(p->rows, block + BLOCK_TILES * TILE_ROWS);
        for (long panel = 2 * first; panel < 2 * last; panel += 2) {
            /* Tiles of even height: 6 rows run as 3 and 3, not as 5 and 1. */
            for (long row = block, tiles = (end - block + TILE_ROWS - 1) / TILE_ROWS; tiles; tiles--) {
                const int rows = (end - row) / tiles;
                switch (rows) {
#define ROWS(n) \
    case n: p->wide ? NAME(pair)(p, row, panel, n, true) : NAME(pair)(p, row, panel, n, false); break;
                    ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8)
#undef ROWS
                }
                row += rows;
            }
        }
    }
}
