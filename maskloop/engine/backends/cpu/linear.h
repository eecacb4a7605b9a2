/* y = x W^T for one instruction set. See kernel.c for the macros.
 *
 * W is packed (by kernel.py) in panels of PANEL output columns. A panel is those rows of W transposed, word by
 * word, so a tile reads memory straight through, once for all its rows. A word of 32 bits holds a column's
 * weights for 1, 2, 4 or 8 inputs, the first in its low bits; only float16 goes by half words. If W is quantised,
 * PANEL scales and PANEL offsets come before the words of each group of inputs.
 *
 * x is "chunked", [inputs / CHUNK, rows, CHUNK], so that a tile needs one pointer for all its rows.
 *
 * An output is summed in order within each run of inputs (a chunk, or a group if that is shorter) and then over
 * the runs, so it is the same to the bit in any batch. A group's scale multiplies the run's sum, not each weight:
 * widening then needs no multiplication, and leaves those units to the product. */

/* Weight `index` of each word, short of its scale. A quantised one lands at the top of the mantissa of 2^bits,
 * which gives 2^bits more than its value without a conversion: `zero` takes that off. */
TARGET INLINE FLOATS NAME(widen)(WORDS words, const int index, const int format, FLOATS zero) {
    if (format == BFLOAT16) return index ? (FLOATS)(words & 0xffff0000u) : (FLOATS)(words << 16);
    if (format < BITS8) return (FLOATS)words;
    const int bits = BITS(format), place = 23 - bits, from = index * bits;
    const WORDS moved = from < place ? words << (place - from) : words >> (from - place);
    return (FLOATS)((moved & ((1u << bits) - 1) << place) | (127u + bits) << 23) + zero;
}

/* Reads the group that holds input `start`. Returns where that input's words are. */
TARGET INLINE const char *NAME(open_group)(const struct tile *t, long start, const int bits, FLOATS *scales,
                                           FLOATS *zeros) {
    const long header = 2 * PANEL * BITS(t->scale_format) / 8, group = start >> __builtin_ctzl(t->group);
    const char *floats = t->weights + group * (header + t->group * PANEL * bits / 8);
    UNROLL for (int j = 0; j < 2; j++) {
        const FLOATS scale = NAME(load)(floats, j, t->scale_format), least = (FLOATS){0} + LEAST_SCALE;
        scales[j] = SELECT((FLOATS)((WORDS)scale & 0x7fffffff) < least, least, scale);
        zeros[j] = NAME(load)(floats, 2 + j, t->scale_format) / scales[j] - (float)(1 << bits);
    }
    return t->weights + (group + 1) * header + start * PANEL * bits / 8;
}

/* The last three arguments are constants in every caller, so the inner loops unroll and the sums stay in registers. */
TARGET INLINE void NAME(tile)(struct tile *t, const int rows, const int format, const bool keep) {
    const bool quantised = format >= BITS8, halves = format == FLOAT16;
    const int packed = halves ? 1 : 32 / BITS(format);
    /* Enough to cover a round's words. A tall tile of floats shares the work with others, and is short of slots. */
    const int fetches = quantised ? 1 + CEIL(LANES, 8) : halves || LANES < 16 || (packed == 1 && rows > 6) ? 1 : 2;
    const long stride = format == FLOAT32 ? t->stride : halves ? 2 * PANEL : 4 * PANEL;
    const long jump = CEIL(t->jump * packed, CHUNK * fetches), run = quantised ? t->run : CHUNK;
    const char *ahead = t->ahead;
    FLOATS *kept = (FLOATS *)t->kept;

    for (long start = t->first; start < t->last; start += run) {
        const float *x = t->x + start / CHUNK * t->x_stride + start % CHUNK, *end = x + MIN(run, t->last - start);
        const char *w = t->weights + start / packed * stride;
        FLOATS sums[TILE_ROWS][2], zeros[2] = {0}, *scales = (FLOATS *)t->scales;
        if (quantised) w = NAME(open_group)(t, start, BITS(format), scales, zeros);
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (FLOATS){0};

        ROLLED do {
            UNROLL for (int n = 0; n < fetches; n++) __builtin_prefetch(ahead += jump, 0, SECOND_LEVEL);
            WORDS words[2];
            UNROLL for (int j = 0; j < 2; j++) words[j] = (WORDS)NAME(load)(w, j, halves ? FLOAT16 : FLOAT32);
            UNROLL for (int n = 0; n < packed; n++) {
                const FLOATS low = NAME(widen)(words[0], n, format, zeros[0]);
                const FLOATS high = NAME(widen)(words[1], n, format, zeros[1]);
                if (keep) *kept++ = low, *kept++ = high;
                UNROLL for (int i = 0; i < rows; i++) {
                    sums[i][0] += low * x[i * CHUNK + n];
                    sums[i][1] += high * x[i * CHUNK + n];
                }
            }
            w += stride;
        } while ((x += packed) < end);

        const FLOATS low = scales[0], high = scales[1];
        const long y_stride = t->y_stride;
        float *y = t->y;
        UNROLL for (int i = 0; i < rows; i++, y += y_stride) {
            ((FLOATS *)y)[0] += sums[i][0] * low;
            ((FLOATS *)y)[1] += sums[i][1] * high;
        }
    }
    t->ahead = ahead;
}

TARGET INLINE void NAME(tile_of_format)(struct tile *t, const int rows, const bool keep) {
    switch (t->format) {
    case FLOAT32: return NAME(tile)(t, rows, FLOAT32, keep);
    case BFLOAT16: return NAME(tile)(t, rows, BFLOAT16, keep);
    case FLOAT16: return NAME(tile)(t, rows, FLOAT16, keep);
    case BITS8: return NAME(tile)(t, rows, BITS8, keep);
    case BITS4: return NAME(tile)(t, rows, BITS4, keep);
    }
}

#define HEIGHT(rows) \
    TARGET static void NAME(tile_##rows)(struct tile *t) { \
        if (rows <= TILE_ROWS) NAME(tile_of_format)(t, rows, false); \
    }
EACH_HEIGHT
#undef HEIGHT

/* Any number of rows, in tiles of even height: 13 rows run as 6 and 7, not as 12 and 1. */
TARGET static void NAME(tiles)(struct tile *t, long rows) {
#define HEIGHT(rows) NAME(tile_##rows),
    static void (*const by_height[])(struct tile *) = {NULL, EACH_HEIGHT};
#undef HEIGHT
    for (int tiles = CEIL(rows, TILE_ROWS); tiles; tiles--) {
        const int height = (int)rows / tiles;
        by_height[height](t);
        t->x += height * CHUNK;
        t->y += height * t->y_stride;
        rows -= height;
    }
}

TARGET INLINE struct tile NAME(tile_for)(const struct matrix *m, long panel, FLOATS scales[2]) {
    scales[0] = scales[1] = (FLOATS){0} + 1;
    const char *weights = m->weights + panel * m->panel_bytes;
    return (struct tile){.weights = weights, .ahead = weights + PREFETCH_BYTES, .stride = 4 * PANEL, .last = m->inputs,
                         .format = m->format, .group = m->group, .scale_format = m->scale_format, .y_stride = PANEL,
                         .run = m->format >= BITS8 ? MIN(m->group, CHUNK) : CHUNK, .scales = (float *)scales};
}

/* One panel's outputs, for `rows` of the `all` rows of x. */
TARGET static void NAME(panel)(const struct matrix *m, long panel, const float *x, long all, long rows,
                               FLOATS sums[][2]) {
    for (long i = 0; i < rows; i++)
        for (int j = 0; j < 2; j++) sums[i][j] = m->bias ? ((const FLOATS *)m->bias)[2 * panel + j] : (FLOATS){0};

    /* Every tile fetches its part of the weights to come, so the stream runs for as long as the arithmetic. */
    FLOATS scales[2] ALIGNED;
    struct tile t = NAME(tile_for)(m, panel, scales);
    t.jump = m->panel_bytes * CHUNK / (m->inputs * CEIL(rows, TILE_ROWS));
    t.x = x, t.x_stride = all * CHUNK, t.y = (float *)sums;
    if (rows <= TILE_ROWS) return NAME(tiles)(&t, rows);

    /* The first tile keeps the floats that it makes of a run, for the others. */
    FLOATS kept[CHUNK][2] ALIGNED;
    struct tile rest = {
        .weights = (const char *)kept, .stride = sizeof *kept, .scales = t.scales, .jump = t.jump, .y_stride = PANEL};
    for (t.kept = (float *)kept; t.first < m->inputs; t.first += t.run) {
        t.last = MIN(t.first + t.run, m->inputs);
        NAME(tile_of_format)(&t, TILE_ROWS, true);
        rest.last = t.last - t.first, rest.ahead = t.ahead;
        rest.x = chunked_at((float *)x, all, TILE_ROWS, t.first), rest.y = (float *)sums[TILE_ROWS];
        NAME(tiles)(&rest, rows - TILE_ROWS);
        t.ahead = rest.ahead;
    }
}

/* Rows `first` to `last` of one panel of a product. */
TARGET static void NAME(multiply_rows)(const struct product *p, long panel, long first, long last) {
    FLOATS sums[BLOCK_ROWS][2] ALIGNED;
    for (long rows; (rows = MIN(BLOCK_ROWS, last - first)); first += rows) {
        NAME(panel)(p->matrix, panel, p->x + first * CHUNK, p->rows, rows, sums);
        for (long i = 0; i < rows; i++) {
            FLOATS *y = (FLOATS *)(p->y + (first + i) * p->y_stride) + 2 * panel;
            for (int j = 0; j < 2; j++) {
                if (p->add) sums[i][j] += y[j];
                y[j] = sums[i][j];
            }
        }
    }
}

TARGET static void NAME(multiply)(const void *job, long panel) {
    const struct product *p = job;
    for (long first = 0, last; first < p->rows; first = last + 1) {
        last = first;
        while (last < p->rows && (!p->needed || p->needed[last * p->needed_stride + panel])) last++;
        if (last > first) NAME(multiply_rows)(p, panel, first, last);
        if (last < p->rows) memset(p->y + last * p->y_stride + panel * PANEL, 0, sizeof(float[PANEL]));
    }
}

/* Row `id` of W, so that a tied embedding needs no second copy. */
TARGET static void NAME(look_up)(const struct matrix *m, long id, float *row) {
    float kept[CHUNK][PANEL] ALIGNED;
    FLOATS scales[2];
    struct tile t = NAME(tile_for)(m, id / PANEL, scales);
    for (t.kept = *kept; t.first < m->inputs; t.first += t.run) {
        t.last = MIN(t.first + t.run, m->inputs);
        NAME(tile_of_format)(&t, 0, true);
        for (long k = t.first; k < t.last; k++) row[k] = kept[k - t.first][id % PANEL] * t.scales[id % PANEL];
    }
}
