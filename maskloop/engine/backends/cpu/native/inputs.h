/* A product's inputs, in the form that its matrix multiplies: [inputs / CHUNK, rows] pieces, so that a tile needs one
 * pointer for all its rows. A row's pieces depend on that row alone. */

struct float_piece {
    float values[CHUNK];
};

/* bfloat16, or integers that `scale` multiplies. */
struct half_piece {
    uint16_t values[CHUNK];
    float scale;
};

/* The inputs of quantised weights, as integers with a scale for each run. A run is half a chunk or all of it. */
#define HALF_CHUNK (CHUNK / 2)
struct byte_piece {
    int8_t values[CHUNK];
    struct run {
        float scale;
        float total;   /* The sum of the inputs, for a group's offset. */
        int32_t start; /* A sum that starts from this comes out as if unsigned weights were centred on zero. */
    } runs[2];
};

struct inputs {
    char *pieces;
    long rows;
};

INLINE long piece_bytes(long format) {
    if (format >= BITS8) return sizeof(struct byte_piece);
    return format >= BFLOAT16_DOT ? sizeof(struct half_piece) : sizeof(struct float_piece);
}

/* What one row of a matrix's inputs takes. */
INLINE long input_bytes(const struct matrix *m) { return CEIL(m->inputs, CHUNK) * piece_bytes(m->format); }

INLINE bool take_same_inputs(const struct matrix *a, const struct matrix *b) {
    return a->format == b->format && a->run == b->run && a->affine == b->affine && a->balance == b->balance;
}

/* Rotating both a chunk of inputs and the weights that it meets leaves their product as it was. But it spreads an
 * outlier over the whole chunk, so that it no longer sets a scale too coarse for the rest. The rotation flips some
 * signs, which breaks up any pattern, and then takes a Walsh-Hadamard transform. */
#define FLIPPED 0x9e3779b97f4a7c15u

INLINE floats flip_signs(floats x, const int index) {
    const words flips = (uint32_t)(FLIPPED >> index * LANES) + (words){0};
    return (floats)((words)x ^ flips >> (words)lane_numbers() << 31);
}

/* The transform between `count` vectors, lane by lane. */
INLINE void transform_vectors(floats *x, const int count, const int stride) {
    UNROLL for (int level = 0; level < __builtin_ctz(count); level++) {
        UNROLL for (int pair = 0; pair < count / 2; pair++) {
            const int apart = 1 << level, i = pair + (pair & -apart);
            const floats first = x[i * stride], second = x[(i + apart) * stride];
            x[i * stride] = first + second, x[(i + apart) * stride] = first - second;
        }
    }
}

/* The transform of a chunk. Taken twice, it multiplies by CHUNK. */
INLINE void transform_chunk(floats *x) {
    EACH_DISTANCE {
        const floats signs = SELECT((lane_numbers() & distance) != 0, splat(-1), splat(1));
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) x[i] = x[i] * signs + swapped(x[i], distance);
    }
    transform_vectors(x, CHUNK / LANES, 1);
}

INLINE void quantise_run(const floats *x, const int count, long format, int8_t *values, struct run *run) {
    floats most = {0}, sums = {0};
    UNROLL for (int i = 0; i < count / LANES; i++) most = larger(most, absolute(x[i]));
    const floats peak = largest(most) + TINY, factor = 127 / peak;
    ints rounded[CHUNK / LANES] ALIGNED;
    UNROLL for (int i = 0; i < count / LANES; i++) {
        const floats shifted = x[i] * factor + ROUNDER;
        rounded[i] = (ints)shifted, sums += shifted - ROUNDER;
    }
    for (int i = 0; i < count; i++) values[i] = (int8_t)((const word *)rounded)[i];

    /* Lanes 0 and 2 come to hold the inputs of the two narrow sums. A NaN among the inputs goes on through them. */
    EACH_DISTANCE if (distance != 2) sums += swapped(sums, distance);
    const float total = sums[0] + sums[2];
    const words whole = (words)nearest(sums);
    run->scale = peak[0] / 127 + total * 0, run->total = total * run->scale;
    if (format == BITS8) run->start = SIGNED_BYTES ? 0 : (whole[0] + whole[2]) * -128u;
    else run->start = NARROW_SUMS ? (whole[0] * -8u & 0xffff) | whole[2] * -8u << 16 : (whole[0] + whole[2]) * -8u;
}

INLINE void quantise_chunk(const struct matrix *m, const float *source, long start, struct byte_piece *piece) {
    floats x[CHUNK / LANES];
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) x[i] = ((const floats *)source)[i];
    if (m->balance) {
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) x[i] *= ((const floats *)(m->balance + start))[i];
    }
    if (!m->affine) {
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) x[i] = flip_signs(x[i], i);
        transform_chunk(x);
    }
    if (m->run == CHUNK) return quantise_run(x, CHUNK, m->format, piece->values, piece->runs);
    quantise_run(x, HALF_CHUNK, m->format, piece->values, piece->runs);
    quantise_run(x + HALF_CHUNK / LANES, HALF_CHUNK, m->format, piece->values + HALF_CHUNK, piece->runs + 1);
}

/* To the nearest bfloat16, and to the even one in a tie. */
INLINE void round_chunk(const float *restrict source, struct half_piece *restrict piece) {
    for (int i = 0; i < CHUNK; i++) {
        const uint32_t bits = (union number){source[i]}.bits;
        piece->values[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

/* Just under INT16_MAX, which leaves room for the rounding of a scale. */
#define FULL_SCALE 32760.f

/* Scaled by their length and not by their largest, the integers can't overflow a sum of 32 bits. */
INLINE void scale_chunk(const float *restrict source, struct half_piece *restrict piece) {
    const float length = sqrtf(sum_of_squares(source, CHUNK, 0)) + TINY, factor = FULL_SCALE / length;
    for (int i = 0; i < CHUNK; i++) piece->values[i] = nearest_half(source[i] * factor);
    piece->scale = length / FULL_SCALE;
}

struct preparation {
    const struct matrix *matrix;
    const float *x;    /* [any, stride] */
    const long *order; /* The row of x that each row takes. NULL for its own. */
    long stride;
    struct inputs inputs;
};

/* A task has rows of about this many floats in all. Fewer are done before another thread could start. */
#define TASK_FLOATS 4096

static void prepare_rows(const void *job, long task) {
    const struct preparation *p = job;
    const struct matrix *m = p->matrix;
    const long each = CEIL(TASK_FLOATS, m->inputs), size = piece_bytes(m->format);
    for (long row = task * each; row < MIN(p->inputs.rows, (task + 1) * each); row++) {
        for (long start = 0; start < m->inputs; start += CHUNK) {
            const float *source = p->x + (p->order ? p->order[row] : row) * p->stride + start;
            void *piece = p->inputs.pieces + (start / CHUNK * p->inputs.rows + row) * size;
            float padded[CHUNK];
            if (m->inputs - start < CHUNK)
                source = memcpy(memset(padded, 0, sizeof padded), source, (m->inputs - start) * sizeof(float));
            if (m->format >= BITS8) quantise_chunk(m, source, start, piece);
            else if (m->format == BFLOAT16_DOT) round_chunk(source, piece);
            else if (m->format == INT16) scale_chunk(source, piece);
            else memcpy(piece, source, sizeof(struct float_piece));
        }
    }
}

/* `memory` has `input_bytes` for each row. */
static struct inputs prepare(struct pool *pool, const struct matrix *m, const float *x, long stride, const long *order,
                             long rows, char *memory) {
    const struct preparation p = {m, x, order, stride, {memory, rows}};
    pool_run(pool, prepare_rows, &p, CEIL(rows, CEIL(TASK_FLOATS, m->inputs)));
    for (long row = 0; m->squares && row < rows; row++) {
        const float *source = x + (order ? order[row] : row) * stride;
        for (long i = 0; i < m->inputs; i++) m->squares[i] += source[i] * source[i];
    }
    return p.inputs;
}
