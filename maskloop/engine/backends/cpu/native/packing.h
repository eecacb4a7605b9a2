/* A matrix W, laid out for the tiles, and quantised on the way if that is asked for.
 *
 * W is packed in panels of PANEL output columns. A panel is those rows of W transposed, word by word, so a tile reads
 * memory straight through, once for all its rows. A word of 32 bits holds a column's weights for 1, 2, 4 or 8 inputs,
 * the first in its low bits; only float16 goes by half words. At 4 bits, the low halves of a word's bytes are its first
 * four weights, and the high halves the others.
 *
 * If W is quantised, PANEL scales come before the words of each group. A checkpoint's own quantisation is affine: PANEL
 * offsets follow the scales, and a weight is its bits times the scale, plus the offset. Ours is of the rotated weights
 * (see inputs.h), which lie evenly about zero and need no offset: the middle of the bits' range stands for zero. */

INLINE long header_bytes(const struct matrix *m) { return (1 + m->affine) * PANEL * BITS(m->scale_format) / 8; }
INLINE long group_bytes(const struct matrix *m) { return header_bytes(m) + m->group * PANEL * BITS(m->format) / 8; }

/* Units `first` to `first + count` of each of the rows, as [count, PANEL]. A unit is 2 or 4 bytes. So many rows defeat
 * a CPU's own prefetching, so meanwhile it fetches as much of the next panel's rows, straight through. */
INLINE void transpose(void *target, const char *rows, long row_bytes, long columns, long first, long count,
                      const int unit) {
    for (long column = 0; column < columns; column++) {
        const char *source = rows + column * row_bytes + first * unit;
        const char *ahead = rows + PANEL * row_bytes + (first * PANEL + column * count) * unit;
        for (long byte = 0; byte < count * unit; byte += LINE_BYTES) __builtin_prefetch(ahead + byte, 0, SECOND_LEVEL);
        PRAGMA(GCC unroll 8) for (long i = 0; i < count; i++)
            memcpy((char *)target + (i * PANEL + column) * unit, source + i * unit, unit);
    }
}

/* The same for values `first` to `first + count` of rows of `inputs` weights. */
static void transpose_values(void *target, const char *array, long format, long row, long columns, long inputs,
                             long first, long count) {
    const long bits = BITS(format), row_bytes = inputs * bits / 8;
    if (format == FLOAT16) transpose(target, array + row * row_bytes, row_bytes, columns, first, count, 2);
    else transpose(target, array + row * row_bytes, row_bytes, columns, first * bits / 32, count * bits / 32, 4);
}

/* Weight `index` of each word of a float format. */
INLINE floats widen(words packed, const int index, const long format) {
    if (format == BFLOAT16) return index ? (floats)(packed & 0xffff0000u) : (floats)(packed << 16);
    return (floats)packed;
}

/* The lowest bit of a word's quantised weight `index`. */
INLINE int place_in_word(int index) { return index % 4 * 8 + index / 4 * 4; }

/* A checkpoint has a word's 4-bit weights in order. */
INLINE words interleave_nibbles(words x) {
    words moved = (x ^ x >> 8) & 0x0000ff00;
    x ^= moved | moved << 8;
    moved = (x ^ x >> 4) & 0x00f000f0;
    return x ^ (moved | moved << 4);
}

static void copy_group(const struct matrix *m, const struct source *from, long row, long columns, long group,
                       char *target) {
    const long groups = m->inputs / m->group, header = header_bytes(m);
    const long unit = m->scale_format == FLOAT32 ? FLOAT32 : FLOAT16; /* A scale of bfloat16 is half a word too. */
    transpose_values(target, from->scales, unit, row, columns, groups, group, 1);
    transpose_values(target + header / 2, from->offsets, unit, row, columns, groups, group, 1);
    words *packed = (words *)(target + header);
    transpose_values(packed, from->weights, m->format, row, columns, m->inputs, group * m->group, m->group);
    for (long i = 0; i < 2 * m->group * BITS(m->format) / 32; i++) {
        if (m->format == BITS4) packed[i] = interleave_nibbles(packed[i]);
        else if (SIGNED_BYTES) packed[i] ^= 0x80808080u;
    }
}

/* The nearest level to each weight, plus ROUNDER. */
INLINE floats levels_of(floats weights, floats factor, const int middle) {
    return smaller(larger(weights * factor + ROUNDER, splat(ROUNDER - middle)), splat(ROUNDER + middle - 1));
}

/* Where the weight of the largest magnitude is tried, in levels from zero, for a group of 4 bits. */
static const float TRIED_LEVELS[] = {7.5f, 8.1f, 8.7f, 9.3f};

/* Each lane is a column. The weight of the largest magnitude goes on the negative side, which has one level more. At
 * 4 bits a scale that clips it a little is often closer for the group, so several are tried. */
INLINE floats choose_scale(const floats *weights, const int middle) {
    floats least[2] = {0}, most[2] = {0};
    for (int i = 0; i < CHUNK; i += 2) {
        UNROLL for (int j = 0; j < 2; j++)
            least[j] = smaller(least[j], weights[i + j]), most[j] = larger(most[j], weights[i + j]);
    }
    const floats low = smaller(least[0], least[1]), high = larger(most[0], most[1]);
    const floats extreme = SELECT(high > -low, -high - TINY, TINY - low);
    floats best = extreme / (float)middle, best_fit = {0};
    for (unsigned tried = 0; middle == 8 && tried < sizeof TRIED_LEVELS / sizeof *TRIED_LEVELS; tried++) {
        const floats factor = TRIED_LEVELS[tried] / extreme;
        floats products[2] = {0}, squares[2] = {0};
        for (int i = 0; i < CHUNK; i += 2) {
            UNROLL for (int j = 0; j < 2; j++) {
                const floats level = levels_of(weights[i + j], factor, middle) - ROUNDER;
                products[j] += level * weights[i + j], squares[j] += level * level;
            }
        }
        /* With the scale of least squares for these levels, the error falls as `fit` rises. */
        const floats product = products[0] + products[1], scale = product / (squares[0] + squares[1] + TINY);
        const floats fit = scale * product;
        best = SELECT(fit > best_fit, scale, best), best_fit = larger(best_fit, fit);
    }
    return best + weights[0] * 0; /* The rotation has spread any NaN to this weight, and it must not be lost. */
}

/* Half a panel of one group. The scale is rounded to bfloat16 before the weights are rounded to it. */
INLINE void quantise_group(const floats *weights, const int bits, halves *scales, words *packed) {
    const int middle = 1 << (bits - 1), each = 32 / bits;
    const words scale = ((words)choose_scale(weights, middle) + 0x8000) & 0xffff0000u;
    const floats factor = 1 / (floats)scale;
    *scales = __builtin_convertvector(scale >> 16, halves);
    for (int i = 0; i < CHUNK; i += each, packed += 2) {
        words filled = {0};
        UNROLL for (int n = 0; n < each; n++) {
            const words level = ((words)levels_of(weights[i + n], factor, middle) + middle) & (2 * middle - 1);
            filled |= level << place_in_word(n);
        }
        *packed = filled ^ (bits == 8 && SIGNED_BYTES ? 0x80808080u : 0);
    }
}

/* Our groups are chunks. */
static void quantise_weights(const struct matrix *m, const struct source *from, long row, long columns, long start,
                             char *group) {
    words stored[2 * CHUNK] ALIGNED;
    if (columns < PANEL) memset(stored, 0, sizeof stored);
    transpose_values(stored, from->weights, from->format, row, columns, m->inputs, start, CHUNK);
    floats factors[CHUNK / LANES];
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        factors[i] = flip_signs(splat(1.f / CHUNK), i);
        if (m->balance) factors[i] /= ((const floats *)(m->balance + start))[i];
    }
    for (int j = 0; j < 2; j++) {
        floats weights[CHUNK] ALIGNED;
        for (int i = 0; i < CHUNK; i += 2) {
            UNROLL for (int n = 0; n < 2; n++) {
                if (from->format == BFLOAT16) weights[i + n] = widen(stored[i + j], n, BFLOAT16);
                else weights[i + n] = load(stored, 2 * (i + n) + j, from->format);
                weights[i + n] *= ((const float *)factors)[i + n];
            }
        }
        /* Eight vectors at a time fit the registers. */
        for (int i = 0; i < CHUNK; i += 8) transform_vectors(weights + i, 8, 1);
        for (int i = 0; i < 8; i++) transform_vectors(weights + i, CHUNK / 8, 8);
        words *packed = (words *)(group + header_bytes(m)) + j;
        if (m->format == BITS4) quantise_group(weights, 4, (halves *)group + j, packed);
        else quantise_group(weights, 8, (halves *)group + j, packed);
    }
}

struct packing {
    const struct matrix *matrix;
    const struct source *source;
};

static void pack_panel(const void *job, long task) {
    const struct matrix *m = ((const struct packing *)job)->matrix;
    const struct source *from = ((const struct packing *)job)->source;
    const long first = task % m->panels * PANEL, row = task / m->panels * m->outputs + first;
    const long columns = MIN(PANEL, m->outputs - first);
    char *panel = m->weights + task * m->panel_bytes;
    if (m->affine) {
        for (long group = 0; group < m->inputs / m->group; group++)
            copy_group(m, from, row, columns, group, panel + group * group_bytes(m));
        return;
    }
    for (long start = 0; start < m->inputs; start += CHUNK) {
        if (m->format >= BITS8) quantise_weights(m, from, row, columns, start, panel + start / CHUNK * group_bytes(m));
        else transpose_values(panel + start * PANEL * BITS(m->format) / 8, from->weights, m->format, row, columns,
                              m->inputs, start, MIN(CHUNK, m->inputs - start));
    }
}

/* A last panel's spare columns are left as they were, and nothing reads their outputs. */
static void pack(struct pool *pool, const struct matrix *m, const struct source *source) {
    pool_run(pool, pack_panel, &(struct packing){m, source}, m->experts * m->panels);
}

INLINE float column_of(const char *array, long index, long column, long format) {
    return load(array, 2 * index + column / LANES, format)[column % LANES];
}

static void unpack_quantised(const struct matrix *m, const char *panel, long column, float *row) {
    const int bits = BITS(m->format), each = 32 / bits, zero = m->affine ? 0 : 1 << (bits - 1);
    for (long start = 0; start < m->inputs; start += m->group, panel += group_bytes(m)) {
        const float scale = column_of(panel, 0, column, m->scale_format);
        const float offset = m->affine ? column_of(panel, 1, column, m->scale_format) : 0;
        for (long i = 0; i < m->group; i += each) {
            uint32_t packed = ((const word *)(panel + header_bytes(m)))[i / each * PANEL + column];
            if (bits == 8 && SIGNED_BYTES) packed ^= 0x80808080u;
            for (int n = 0; n < each; n++)
                row[start + i + n] = ((int)(packed >> place_in_word(n) & ((1 << bits) - 1)) - zero) * scale + offset;
        }
    }
    for (floats *chunk = (floats *)row; !m->affine && chunk < (floats *)(row + m->inputs); chunk += CHUNK / LANES) {
        transform_chunk(chunk);
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) chunk[i] = flip_signs(chunk[i], i);
    }
    for (long i = 0; m->balance && i < m->inputs; i++) row[i] *= m->balance[i];
}

static void unpack_floats(const struct matrix *m, const char *panel, long column, float *row) {
    for (long i = 0; i < m->inputs; i++) {
        if (m->format == FLOAT32 || m->format == FLOAT16) row[i] = column_of(panel, i, column, m->format);
        else if (m->format == INT16) row[i] = ((const int16_t *)panel)[(i / 2 * PANEL + column) * 2 + i % 2];
        else row[i] = from_bfloat16(((const uint16_t *)panel)[(i / 2 * PANEL + column) * 2 + i % 2]);
    }
}

/* Rows of W, as [count, inputs], so that a tied embedding needs no second copy. Experts' rows are counted on. */
static void look_up(const struct matrix *m, const long *ids, long count, float *row) {
    for (const long *id = ids; id < ids + count; id++, row += m->inputs) {
        const long output = *id % m->outputs, column = output % PANEL;
        const char *panel = m->weights + (*id / m->outputs * m->panels + output / PANEL) * m->panel_bytes;
        if (m->format >= BITS8) unpack_quantised(m, panel, column, row);
        else unpack_floats(m, panel, column, row);
        for (long i = 0; m->scales && i < m->inputs; i++) row[i] *= m->scales[*id];
    }
}
