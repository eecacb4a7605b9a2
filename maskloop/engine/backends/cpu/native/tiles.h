/* y += x W^T, for one panel of W and a few rows of x, whose sums stay in registers.
 *
 * An output is summed in order within each run of inputs, and then over the runs. So it is the same to the bit in a
 * tile of any height. A tile's last arguments are constants in every caller, which lets its inner loops unroll. */

/* Inputs `first` to `last`. Strides are in bytes, but y's is in floats. */
struct tile {
    const struct matrix *matrix; /* Only for quantised weights. */
    const char *weights;
    const char *x; /* The first row's first piece. */
    float *y;
    floats *kept;      /* [CHUNK, 2], for a tile that keeps its widened weights. */
    const char *ahead; /* What to fetch next, `jump` bytes further on for each chunk of inputs. */
    long first, last, x_stride, y_stride, jump, format;
    long stride; /* From one word of INT16 weights to the next. */
};

/* Weights are widened to float32 in registers. */
INLINE void float_tile(struct tile *t, const int rows, const int format, const bool keep) {
    const int packed = format == BFLOAT16 ? 2 : 1;
    /* Enough to cover a round's words. A tall tile shares the work with others, and is short of slots. */
    const int fetches = format == FLOAT16 || LANES < 16 || (packed == 1 && rows > 6) ? 1 : 2;
    const long stride = format == FLOAT16 ? 2 * PANEL : 4 * PANEL, jump = CEIL(t->jump * packed, CHUNK * fetches);
    const char *ahead = t->ahead;
    floats *kept = t->kept;

    for (long start = t->first; start < t->last; start += CHUNK) {
        const float *x = (const float *)(t->x + start / CHUNK * t->x_stride), *end = x + MIN(CHUNK, t->last - start);
        const char *w = t->weights + start / packed * stride;
        floats sums[TILE_ROWS][2];
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (floats){0};

        ROLLED do {
            UNROLL for (int n = 0; n < fetches; n++) __builtin_prefetch(ahead += jump, 0, SECOND_LEVEL);
            words loaded[2];
            UNROLL for (int j = 0; j < 2; j++) loaded[j] = (words)load(w, j, format == FLOAT16 ? FLOAT16 : FLOAT32);
            UNROLL for (int n = 0; n < packed; n++) {
                const floats low = widen(loaded[0], n, format), high = widen(loaded[1], n, format);
                if (keep) *kept++ = low, *kept++ = high;
                UNROLL for (int i = 0; i < rows; i++) {
                    sums[i][0] += low * x[i * CHUNK + n];
                    sums[i][1] += high * x[i * CHUNK + n];
                }
            }
            w += stride;
        } while ((x += packed) < end);

        const long y_stride = t->y_stride;
        float *y = t->y;
        UNROLL for (int i = 0; i < rows; i++, y += y_stride) {
            UNROLL for (int j = 0; j < 2; j++) ((floats *)y)[j] += sums[i][j];
        }
    }
    t->ahead = ahead;
}

/* Weights and inputs of 16 bits, a pair to each dot product. */
INLINE void pair_tile(struct tile *t, const int rows, const int format) {
    const int fetches = CEIL(LANES, 8);
    const long stride = format == INT16 ? t->stride : 4 * PANEL, jump = CEIL(t->jump * 2, CHUNK * fetches);
    const char *ahead = t->ahead;

    for (long start = t->first; start < t->last; start += CHUNK) {
        const struct half_piece *pieces = (const struct half_piece *)(t->x + start / CHUNK * t->x_stride);
        const char *x = (const char *)pieces, *end = x + 2 * MIN(CHUNK, t->last - start);
        const char *w = t->weights + start / 2 * stride;
        ints sums[TILE_ROWS][2];
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (ints){0};

        ROLLED do {
            UNROLL for (int n = 0; n < fetches; n++) __builtin_prefetch(ahead += jump, 0, SECOND_LEVEL);
            const words loaded[2] = {((const words *)w)[0], ((const words *)w)[1]};
            UNROLL for (int i = 0; i < rows; i++) {
                const int32_t pair = *(const word *)(x + i * sizeof *pieces);
                UNROLL for (int j = 0; j < 2; j++) {
                    if (format == INT16) sums[i][j] = dot16(sums[i][j], loaded[j], pair);
#ifdef DOTS_BFLOAT16
                    else sums[i][j] = dot_bfloat16(sums[i][j], loaded[j], pair);
#endif
                }
            }
            w += stride;
        } while ((x += sizeof(word)) < end);

        const long y_stride = t->y_stride;
        float *y = t->y;
        UNROLL for (int i = 0; i < rows; i++, y += y_stride) {
            const float scale = format == INT16 ? pieces[i].scale : 1;
            UNROLL for (int j = 0; j < 2; j++) {
                if (format == INT16) ((floats *)y)[j] += __builtin_convertvector(sums[i][j], floats) * scale;
                else ((floats *)y)[j] += (floats)sums[i][j];
            }
        }
    }
    t->ahead = ahead;
}

/* The weights of vector `j` for the first or the second four of eight inputs, a byte to each. */
INLINE words quantised_bytes(const words *w, const int j, const int second, const int format) {
    if (format == BITS8) return w[2 * second + j];
    return w[j] >> 4 * second & 0x0f0f0f0f;
}

/* Eight inputs of each row. */
INLINE void multiply_bytes(ints sums[][2], const int rows, const words *w, const char *x, const int format) {
    const long apart = sizeof(struct byte_piece);
    int paired = 0;
#ifdef I8MM
    UNROLL for (; paired + 2 <= rows; paired += 2) {
        UNROLL for (int j = 0; j < 2; j++)
            dot8_by_two(&sums[paired][j], &sums[paired + 1][j], quantised_bytes(w, j, 0, format),
                        quantised_bytes(w, j, 1, format), x + paired * apart, x + (paired + 1) * apart);
    }
#endif
    UNROLL for (int second = 0; second < 2; second++) {
        const words bytes[2] = {quantised_bytes(w, 0, second, format), quantised_bytes(w, 1, second, format)};
        UNROLL for (int i = paired; i < rows; i++) {
            const int32_t four = ((const word *)(x + i * apart))[second];
            UNROLL for (int j = 0; j < 2; j++)
                sums[i][j] = format == BITS8 ? dot8(sums[i][j], bytes[j], four) : dot4(sums[i][j], bytes[j], four);
        }
    }
}

INLINE void untangle_rows(__attribute__((unused)) ints sums[][2], __attribute__((unused)) const int rows) {
#ifdef I8MM
    UNROLL for (int i = 0; i + 2 <= rows; i += 2) {
        UNROLL for (int j = 0; j < 2; j++) untangle(&sums[i][j], &sums[i + 1][j]);
    }
#endif
}

/* A run is summed in integers. Only that sum meets the scales of the weights and of the inputs. */
INLINE void quantised_tile(struct tile *t, const int rows, const int format, const int run) {
    const struct matrix *m = t->matrix;
    const int round_bytes = PANEL * BITS(format), fetches = CEIL(round_bytes, LINE_BYTES) + 1;
    const long jump = CEIL(t->jump * 8, CHUNK * fetches), header = header_bytes(m), y_stride = t->y_stride;
    const long group_shift = __builtin_ctzl(m->group), scale_format = m->scale_format, last = t->last;
    const bool affine = m->affine;
    const char *ahead = t->ahead;

    for (unsigned long start = t->first; start < (unsigned long)last; start += run) {
        const struct byte_piece *pieces = (const struct byte_piece *)(t->x + start / CHUNK * t->x_stride);
        const long group = start >> group_shift, half = start % CHUNK / HALF_CHUNK;
        const char *scales = t->weights + group * header + (group << group_shift) / 8 * round_bytes;
        const char *w = t->weights + (group + 1) * header + start / 8 * round_bytes;
        const char *x = (const char *)pieces + start % CHUNK;
        ints sums[TILE_ROWS][2];
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = pieces[i].runs[half].start + (ints){0};

        untangle_rows(sums, rows);
        ROUNDS for (int round = 0; round < run / 8; round++) {
            UNROLL for (int n = 0; n < fetches; n++) __builtin_prefetch(ahead += jump, 0, SECOND_LEVEL);
            multiply_bytes(sums, rows, (const words *)(w + round * round_bytes), x + round * 8, format);
        }
        untangle_rows(sums, rows);

        const floats scale[2] = {load(scales, 0, scale_format), load(scales, 1, scale_format)};
        float *y = t->y;
        UNROLL for (int i = 0; i < rows; i++, y += y_stride) {
            const float input_scale = pieces[i].runs[half].scale;
            UNROLL for (int j = 0; j < 2; j++) {
                if (format == BITS4 && NARROW_SUMS) sums[i][j] = dot16((ints){0}, (words)sums[i][j], 0x10001);
                ((floats *)y)[j] += __builtin_convertvector(sums[i][j], floats) * (scale[j] * input_scale);
            }
        }
        if (!affine) continue;
        floats middles[2];
        UNROLL for (int j = 0; j < 2; j++)
            middles[j] = load(scales, 2 + j, scale_format) + scale[j] * (float)(1 << (BITS(format) - 1));
        y = t->y;
        UNROLL for (int i = 0; i < rows; i++, y += y_stride) {
            const float total = pieces[i].runs[half].total;
            UNROLL for (int j = 0; j < 2; j++) ((floats *)y)[j] += middles[j] * total;
        }
    }
    t->ahead = ahead;
}

INLINE void tile_of_format(struct tile *t, const int rows) {
    switch (t->format) {
    case FLOAT32: return float_tile(t, rows, FLOAT32, false);
    case BFLOAT16: return float_tile(t, rows, BFLOAT16, false);
    case FLOAT16: return float_tile(t, rows, FLOAT16, false);
#ifdef DOTS_BFLOAT16
    case BFLOAT16_DOT: return pair_tile(t, rows, BFLOAT16_DOT);
#endif
    case INT16: return pair_tile(t, rows, INT16);
    case BITS8:
        if (t->matrix->run == CHUNK) return quantised_tile(t, rows, BITS8, CHUNK);
        return quantised_tile(t, rows, BITS8, HALF_CHUNK);
    case BITS4:
        if (t->matrix->run == CHUNK) return quantised_tile(t, rows, BITS4, CHUNK);
        return quantised_tile(t, rows, BITS4, HALF_CHUNK);
    }
}

#define EACH_HEIGHT \
    HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6) \
    HEIGHT(7) HEIGHT(8) HEIGHT(9) HEIGHT(10) HEIGHT(11) HEIGHT(12)

#define HEIGHT(rows) \
    static void tile_##rows(struct tile *t) { \
        if (rows <= TILE_ROWS) tile_of_format(t, MIN(rows, TILE_ROWS)); \
    }
EACH_HEIGHT
#undef HEIGHT

/* Any number of rows, in tiles of even height: 13 rows run as 6 and 7, not as 12 and 1. */
static void run_tiles(struct tile *t, const void *x, float *y, long rows) {
#define HEIGHT(rows) tile_##rows,
    static void (*const by_height[])(struct tile *) = {NULL, EACH_HEIGHT};
#undef HEIGHT
    t->x = x, t->y = y;
    for (int tiles = CEIL(rows, TILE_ROWS); tiles; tiles--) {
        const int height = (int)rows / tiles;
        by_height[height](t);
        t->x += height * piece_bytes(t->format);
        t->y += height * t->y_stride;
        rows -= height;
    }
}
