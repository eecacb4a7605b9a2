/* y = x W^T for one instruction set. See kernel.c for the macros.
 *
 * W is packed (by matrix.py) in panels of PANEL output columns. A panel is those rows of W transposed, word by
 * word, so a tile reads memory straight through, once for all its rows. A word of 32 bits holds a column's
 * weights for 1, 2, 4 or 8 inputs, the first in its low bits; only float16 goes by half words. If W is quantised,
 * PANEL scales and PANEL offsets come before the words of each group of inputs.
 *
 * x is "chunked", [inputs / CHUNK, rows, CHUNK], so that a tile needs one pointer for all its rows.
 *
 * A weight is widened to the same float by every tile, and an output is summed in order within each chunk and
 * then over the chunks, so it is the same to the bit in any batch. */

/* Weight `index` of each word. A quantised one lands at the top of the mantissa of 2^bits, which gives 2^bits
 * more than its value without a conversion: `offset` has taken that off. */
TARGET INLINE FLOATS NAME(widen)(WORDS words, const int index, const int format, FLOATS scale, FLOATS offset) {
    if (format == BFLOAT16) return index ? (FLOATS)(words & 0xffff0000u) : (FLOATS)(words << 16);
    if (format < BITS8) return (FLOATS)words;
    const int bits = BITS(format), place = 23 - bits, from = index * bits;
    const WORDS moved = from < place ? words << (place - from) : words >> (from - place);
    return (FLOATS)((moved & ((1u << bits) - 1) << place) | (127u + bits) << 23) * scale + offset;
}

/* The last three arguments are constants in every caller, so the inner loops unroll and the sums stay in registers. */
TARGET INLINE void NAME(tile)(struct tile *tile, const int rows, const int format, const bool keep) {
    const struct tile t = *tile;
    const bool quantised = format >= BITS8;
    const int packed = format == FLOAT16 ? 1 : 32 / BITS(format);
    const long stride = format == FLOAT32 ? t.stride : format == FLOAT16 ? 2 * PANEL : 4 * PANEL;
    const char *ahead = t.ahead, *w = t.weights + t.first / packed * stride;
    const float *x = t.x;
    FLOATS *kept = (FLOATS *)t.kept;

    for (long start = t.first; start < t.last; start += CHUNK, x += t.x_stride) {
        const long count = MIN(CHUNK, t.last - start);
        FLOATS sums[TILE_ROWS][2], scales[2] = {0}, offsets[2] = {0};
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (FLOATS){0};

        for (long step = 0; step < count; step += STEP, ahead += t.pace) {
            for (long byte = 0; byte < t.pace; byte += LINE_BYTES) __builtin_prefetch(ahead + byte, 0, LOCALITY);
            if (quantised && !(step & (t.group - 1))) {
                const long k = start + step, header = 2 * PANEL * BITS(t.scale_format) / 8;
                const long group = k >> __builtin_ctzl(t.group);
                const char *floats = t.weights + group * (header + t.group / packed * stride);
                UNROLL for (int j = 0; j < 2; j++) {
                    scales[j] = NAME(load)(floats, j, t.scale_format);
                    offsets[j] = NAME(load)(floats, 2 + j, t.scale_format) - scales[j] * (float)(1 << BITS(format) % 16);
                }
                w = t.weights + (group + 1) * header + k / packed * stride;
            }
            const long end = quantised ? step + STEP : MIN(step + STEP, count);
            ROLLED for (long k = step; k < end; k += packed, w += stride) {
                WORDS words[2];
                UNROLL for (int j = 0; j < 2; j++) words[j] = (WORDS)NAME(load)(w, j, format == FLOAT16 ? FLOAT16 : FLOAT32);
                UNROLL for (int n = 0; n < packed; n++) {
                    const FLOATS low = NAME(widen)(words[0], n, format, scales[0], offsets[0]);
                    const FLOATS high = NAME(widen)(words[1], n, format, scales[1], offsets[1]);
                    if (keep) *kept++ = low, *kept++ = high;
                    UNROLL for (int i = 0; i < rows; i++) {
                        sums[i][0] += low * x[i * CHUNK + k + n];
                        sums[i][1] += high * x[i * CHUNK + k + n];
                    }
                }
            }
        }
        UNROLL for (int i = 0; i < rows; i++) {
            FLOATS *y = (FLOATS *)(t.y + i * t.y_stride);
            y[0] += sums[i][0];
            y[1] += sums[i][1];
        }
    }
    tile->ahead = ahead;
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

TARGET INLINE struct tile NAME(tile_for)(const struct matrix *m, long panel) {
    const char *weights = m->weights + panel * m->panel_bytes;
    return (struct tile){.weights = weights, .ahead = weights + PREFETCH_BYTES, .stride = 4 * PANEL, .last = m->inputs,
                         .format = m->format, .group = m->group, .scale_format = m->scale_format, .y_stride = PANEL};
}

/* One panel's outputs, for `rows` of the `all` rows of x. */
TARGET static void NAME(panel)(const struct matrix *m, long panel, const float *x, long all, long rows, FLOATS sums[][2]) {
    for (long i = 0; i < rows; i++)
        for (int j = 0; j < 2; j++) sums[i][j] = m->bias ? ((const FLOATS *)m->bias)[2 * panel + j] : (FLOATS){0};

    /* Every tile fetches its part of the weights to come, so the stream runs for as long as the arithmetic. */
    struct tile t = NAME(tile_for)(m, panel);
    t.pace = CEIL(m->panel_bytes, CEIL(m->inputs, STEP) * CEIL(rows, TILE_ROWS));
    t.x = x, t.x_stride = all * CHUNK, t.y = (float *)sums;
    if (rows <= TILE_ROWS) return NAME(tiles)(&t, rows);

    /* The first tile keeps the floats that it makes of a chunk, for the others. */
    FLOATS kept[CHUNK][2] ALIGNED;
    struct tile rest = {.weights = (const char *)kept, .stride = sizeof *kept, .pace = t.pace, .y_stride = PANEL};
    for (t.kept = (float *)kept; t.first < m->inputs; t.first += CHUNK, t.x += t.x_stride) {
        t.last = MIN(t.first + CHUNK, m->inputs);
        NAME(tile_of_format)(&t, TILE_ROWS, true);
        rest.last = t.last - t.first, rest.ahead = t.ahead;
        rest.x = t.x + TILE_ROWS * CHUNK, rest.y = (float *)sums[TILE_ROWS];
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
    struct tile t = NAME(tile_for)(m, id / PANEL);
    for (t.kept = *kept; t.first < m->inputs; t.first += CHUNK) {
        t.last = MIN(t.first + CHUNK, m->inputs);
        NAME(tile_of_format)(&t, 0, true);
        for (long k = t.first; k < t.last; k++) row[k] = kept[k - t.first][id % PANEL];
    }
}
