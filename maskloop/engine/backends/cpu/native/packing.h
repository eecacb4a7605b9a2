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

/* Units `first` to `first + count` of each of the rows, as [count, PANEL]. A unit is 2 or 4 bytes. */
INLINE void transpose(void *target, const char *rows, long row_bytes, long columns, long first, long count,
                      const int unit) {
    for (long column = 0; column < columns; column++) {
        const char *source = rows + column * row_bytes + first * unit;
        __builtin_prefetch(source + 4 * LINE_BYTES);
        for (long i = 0; i < count; i++) memcpy((char *)target + (i * PANEL + column) * unit, source + i * unit, unit);
    }
}

/* The same for inputs `first` to `first + count` of a row of `inputs` values. */
static void transpose_values(void *target, const char *array, long format, long row, long columns, long inputs,
                             long first, long count, bool by_halves) {
    const long bits = BITS(format), row_bytes = inputs * bits / 8;
    if (by_halves) transpose(target, array + row * row_bytes, row_bytes, columns, first, count, 2);
    else transpose(target, array + row * row_bytes, row_bytes, columns, first * bits / 32, count * bits / 32, 4);
}

/* Weight `index` of each word of a float format. */
INLINE floats widen(words packed, const int index, const long format) {
    if (format == BFLOAT16) return index ? (floats)(packed & 0xffff0000u) : (floats)(packed << 16);
    return (floats)packed;
}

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
    const bool by_halves = m->scale_format != FLOAT32;
    transpose_values(target, from->scales, m->scale_format, row, columns, groups, group, 1, by_halves);
    transpose_values(target + header / 2, from->offsets, m->scale_format, row, columns, groups, group, 1, by_halves);
    words *packed = (words *)(target + header);
    transpose_values(packed, from->weights, m->format, row, columns, m->inputs, group * m->group, m->group, false);
    for (long i = 0; i < 2 * m->group * BITS(m->format) / 32; i++) {
        if (m->format == BITS4) packed[i] = interleave_nibbles(packed[i]);
        else if (SIGNED_BYTES) packed[i] ^= 0x80808080u;
    }
}

INLINE floats levels_of(floats weights, floats factor, const int middle) {
    return smaller(larger(weights * factor + ROUNDER, splat(ROUNDER - middle)), splat(ROUNDER + middle - 1));
}

/* The scales that are tried for a group of 4 bits, and the step between them, in levels. */
#define TRIED_SCALES 8
#define SCALE_STEP 0.3f

/* Each lane is a column. The weight of the largest magnitude goes on the negative side, which has one level more. At
 * 4 bits a scale that clips it a little is often closer for the group, so several are tried. */
INLINE floats choose_scale(const floats *weights, long count, const int middle) {
    floats least = {0}, most = {0};
    for (long i = 0; i < count; i++) least = smaller(least, weights[i]), most = larger(most, weights[i]);
    const floats extreme = SELECT(most > -least, -most - TINY, TINY - least);
    floats best = extreme / (float)middle, best_fit = {0};
    for (int tried = 0; middle == 8 && tried < TRIED_SCALES; tried++) {
        const floats factor = (middle + (tried - 3) * SCALE_STEP) / extreme;
        floats products[2] = {0}, squares[2] = {0};
        for (long i = 0; i < count; i += 2) {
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

/* Half a panel of one group. */
INLINE void quantise_group(const floats *weights, long count, const int bits, halves *scales, words *packed) {
    const int middle = 1 << (bits - 1), each = 32 / bits;
    const words scale = ((words)choose_scale(weights, count, middle) + 0x8000) & 0xffff0000u;
    const floats factor = 1 / (floats)scale;
    *scales = __builtin_convertvector(scale >> 16, halves);
    for (long i = 0; i < count; i += each, packed += 2) {
        words filled = {0};
        UNROLL for (int n = 0; n < each; n++) {
            const words level = ((words)levels_of(weights[i + n], factor, middle) + middle) & (2 * middle - 1);
            filled |= level << (n % 4 * 8 + n / 4 * 4);
        }
        *packed = filled ^ (bits == 8 && SIGNED_BYTES ? 0x80808080u : 0);
    }
}

static void quantise_weights(const struct matrix *m, const struct source *from, long row, long columns, long start,
                             char *target) {
    words stored[2 * CHUNK] ALIGNED;
    if (columns < PANEL) memset(stored, 0, sizeof stored);
    transpose_values(stored, from->weights, from->format, row, columns, m->inputs, start, CHUNK, from->format == FLOAT16);
    for (int j = 0; j < 2; j++) {
        floats weights[CHUNK] ALIGNED;
        for (int i = 0; i < CHUNK; i++) {
            if (from->format == BFLOAT16) weights[i] = widen(stored[i / 2 * 2 + j], i % 2, BFLOAT16);
            else weights[i] = load(stored, 2 * i + j, from->format);
            if (m->balance) weights[i] *= 1 / m->balance[start + i];
            if (m->rotated) weights[i] *= (FLIPPED >> i & 1 ? -1.f : 1.f) / CHUNK;
        }
        if (m->rotated) transform_vectors(weights, CHUNK);
        for (long i = 0; i < CHUNK; i += m->group) {
            char *group = target + i / m->group * group_bytes(m);
            words *packed = (words *)(group + header_bytes(m)) + j;
            if (m->format == BITS4) quantise_group(weights + i, m->group, 4, (halves *)group + j, packed);
            else quantise_group(weights + i, m->group, 8, (halves *)group + j, packed);
        }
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
        if (m->format >= BITS8) quantise_weights(m, from, row, columns, start, panel + start / m->group * group_bytes(m));
        else transpose_values(panel + start * PANEL * BITS(m->format) / 8, from->weights, m->format, row, columns,
                              m->inputs, start, MIN(CHUNK, m->inputs - start), m->format == FLOAT16);
    }
}

/* The matrix's memory starts as zeros. */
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
                row[start + i + n] = ((int)(packed >> (n % 4 * 8 + n / 4 * 4) & ((1 << bits) - 1)) - zero) * scale + offset;
        }
    }
    for (floats *chunk = (floats *)row; m->rotated && chunk < (floats *)(row + m->inputs); chunk += CHUNK / LANES) {
        transform_chunk(chunk);
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) chunk[i] = flip_signs(chunk[i], i);
    }
}

/* Rows of W, as [count, inputs], so that a tied embedding needs no second copy. Experts' rows are counted on. */
static void look_up(const struct matrix *m, const long *ids, long count, float *row) {
    for (const long *id = ids; id < ids + count; id++, row += m->inputs) {
        const long output = *id % m->outputs, column = output % PANEL;
        const char *panel = m->weights + (*id / m->outputs * m->panels + output / PANEL) * m->panel_bytes;
        if (m->format >= BITS8) unpack_quantised(m, panel, column, row);
        else if (m->format == FLOAT32 || m->format == FLOAT16)
            for (long i = 0; i < m->inputs; i++) row[i] = column_of(panel, i, column, m->format);
        else
            for (long i = 0; i < m->inputs; i++)
                row[i] = (union number){.bits = (uint32_t)((const uint16_t *)panel)[(i / 2 * PANEL + column) * 2 + i % 2] << 16}.value;
    }
}
