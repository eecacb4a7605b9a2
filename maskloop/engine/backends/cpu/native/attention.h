/* Attention over pages of 16-bit keys and values.
 *
 * Keys go by a page at a time under a running softmax, so no matrix of scores exists. Both products run on the tiles,
 * with the queries that share a key head as rows: one query fills the vectors as well as many do, and its result is the
 * same to the bit whichever queries run beside it.
 *
 * The 16 bits are integers, with a scale for each token. They are as precise as float16, they can't overflow, and x86
 * multiplies them twice as fast as floats. A query and a key are scaled to a length of INT16_MAX, so their product fits
 * 32 bits. So does the product of a page's values with its weights, which are scaled by SHARES. */

/* The most queries that pass over a page together. */
#define QUERIES (4 * TILE_ROWS)
/* A page's weights are dealt into this many shares, and the largest share sums to FULL_SCALE. So all the weights sum to
 * at most 2^18, and values have 13 bits beside their sign. That leaves both about as precise. */
#define SHARES 8

/* One key head's CHUNK tokens. A panel past the end of the values may be read, and is ignored. */
struct page {
    uint16_t *key_scales, *value_scales; /* [CHUNK], in bfloat16 */
    uint16_t *keys;                      /* [CHUNK / PANEL, key_size / 2, PANEL, 2] */
    uint16_t *values;                    /* [CHUNK / 2, value_size, 2] */
};

INLINE long page_bytes(long key_size, long value_size) {
    return sizeof(uint16_t) * CHUNK * (2 + WHOLE(key_size, 2) + value_size);
}

INLINE struct page page_at(void *memory, long key_size) {
    uint16_t *start = memory;
    return (struct page){start, start + CHUNK, start + 2 * CHUNK, start + (2 + WHOLE(key_size, 2)) * CHUNK};
}

/* Stores the least bfloat16 scale that covers `extent`, and returns its inverse. */
INLINE float store_scale(uint16_t *scale, float extent) {
    *scale = ((union number){(extent + TINY) / FULL_SCALE}.bits + 0xffff) >> 16;
    return 1 / from_bfloat16(*scale);
}

static void put_key(struct page page, long slot, const float *key, long size) {
    const float factor = store_scale(page.key_scales + slot, sqrtf(sum_of_squares(key, size, 0)));
    uint16_t rounded[size + 1];
    rounded[size] = 0;
    for (long d = 0; d < size; d++) rounded[d] = nearest_half(key[d] * factor);
    word *target = (word *)page.keys + slot / PANEL * PANEL * CEIL(size, 2) + slot % PANEL;
    for (long pair = 0; pair < CEIL(size, 2); pair++) target[pair * PANEL] = ((const word *)rounded)[pair];
}

static void put_value(struct page page, long slot, const float *restrict value, long size) {
    const float factor = store_scale(page.value_scales + slot, magnitude(value, size) * (SHARES / 2));
    const int shift = slot % 2 * 16;
    word *restrict pairs = (word *)page.values + slot / 2 * size;
    for (long d = 0; d < size; d++)
        pairs[d] = (pairs[d] & 0xffff0000u >> shift) | (uint32_t)nearest_half(value[d] * factor) << shift;
}

struct softmax {
    long rows, key_size, value_size, width; /* `width` is the value size in whole panels. */
    struct half_piece *queries;             /* [key_size / CHUNK, rows] */
    float *out;                             /* [rows, width] */
    long oldest[QUERIES], end[QUERIES];     /* The keys that each query sees. Neither falls from row to row. */
    const float *bias[QUERIES];             /* For each key, or NULL. */
    float peak[QUERIES];
    floats total[QUERIES];
};

/* Declares `s`, with its arrays on the stack. */
#define SOFTMAX(s, count, keys, values) \
    struct softmax s; \
    s.rows = count, s.key_size = keys, s.value_size = values, s.width = WHOLE(values, PANEL); \
    struct half_piece s##_queries[CEIL(s.key_size, CHUNK) * s.rows]; \
    float s##_out[s.rows * s.width] ALIGNED; \
    s.queries = s##_queries, s.out = s##_out

static void start_softmax(struct softmax *s) {
    memset(s->out, 0, s->rows * s->width * sizeof(float));
    for (long row = 0; row < s->rows; row++) s->peak[row] = -FLT_MAX, s->total[row] = (floats){0};
}

static void put_query(struct softmax *s, long row, const float *query, float scale, long oldest, long end) {
    const float length = sqrtf(sum_of_squares(query, s->key_size, 0)) + TINY, factor = FULL_SCALE / length;
    for (long start = 0; start < s->key_size; start += CHUNK) {
        struct half_piece *piece = memset(s->queries + start / CHUNK * s->rows + row, 0, sizeof *piece);
        for (long d = 0; d < MIN(CHUNK, s->key_size - start); d++)
            piece->values[d] = nearest_half(query[start + d] * factor);
        piece->scale = scale / factor;
    }
    s->oldest[row] = oldest, s->end[row] = end, s->bias[row] = NULL;
}

/* Turns one query's products with a page's keys into its weights for the values. What it has summed fades if they hold
 * a new peak. A slot that the query doesn't see may hold anything, even NaN. */
INLINE void soften(struct softmax *s, long row, long start, const floats *products, const floats *key_scales,
                   const floats *value_scales, struct half_piece *weights) {
    floats scores[CHUNK / LANES], scales[CHUNK / LANES];
    UNROLL for (int j = 0; j < CHUNK / LANES; j++) scores[j] = products[j] * key_scales[j], scales[j] = value_scales[j];
    const int oldest = s->oldest[row] - start, end = s->end[row] - start;
    if (oldest > 0 || end < CHUNK || s->bias[row]) {
        float bias[CHUNK] = {0};
        for (int i = 0; s->bias[row] && i < MIN(end, CHUNK); i++) bias[i] = s->bias[row][start + i];
        UNROLL for (int j = 0; j < CHUNK / LANES; j++) {
            const ints slots = lane_numbers() + j * LANES, seen = (slots >= oldest) & (slots < end);
            scores[j] = SELECT(seen, scores[j], splat(-INFINITY)) + ((const floats *)bias)[j];
            scales[j] = SELECT(seen, scales[j], (floats){0});
        }
    }
    floats peaks = scores[0];
    UNROLL for (int j = 1; j < CHUNK / LANES; j++) peaks = larger(peaks, scores[j]);
    const float peak = largest(peaks)[0];
    if (peak > s->peak[row]) {
        const floats fade = exponential(splat(s->peak[row] - peak));
        for (long d = 0; d < s->width; d += LANES) *(floats *)(s->out + row * s->width + d) *= fade;
        s->total[row] *= fade;
        s->peak[row] = peak;
    }
    const float shift = s->peak[row];
    floats total = {0}, shares[CEIL(SHARES, LANES)] = {0};
    UNROLL for (int j = 0; j < CHUNK / LANES; j++) {
        const floats weight = exponential(scores[j] - shift);
        total += weight, shares[j % CEIL(SHARES, LANES)] += scores[j] = weight * scales[j];
    }
    s->total[row] += total;
    if (LANES > SHARES) shares[0] += swapped(shares[0], SHARES % LANES);
    const float extent = largest(larger(shares[0], shares[CEIL(SHARES, LANES) - 1]))[0] + TINY;
    const float factor = FULL_SCALE / extent;
    floats rounded[CHUNK / LANES] ALIGNED;
    UNROLL for (int j = 0; j < CHUNK / LANES; j++) rounded[j] = scores[j] * factor + ROUNDER;
    for (int i = 0; i < CHUNK; i++) weights->values[i] = (uint16_t)((const word *)rounded)[i];
    weights->scale = extent * (1 / FULL_SCALE);
}

/* Takes in the page of the keys from `start` on. Meanwhile it fetches the page at `ahead`, unless that is NULL. */
static void absorb(struct softmax *s, struct page page, long start, const void *ahead) {
    const long count = MIN(CHUNK, s->end[s->rows - 1] - start), pairs = CEIL(s->key_size, 2);
    const long jump = CEIL(CHUNK * sizeof(uint16_t[PANEL]), CEIL(s->rows, TILE_ROWS));
    struct tile t = {.format = INT16, .ahead = ahead ? ahead : page.keys, .jump = ahead ? jump : 0};

    floats products[QUERIES][CHUNK / LANES] ALIGNED, key_scales[CHUNK / LANES], value_scales[CHUNK / LANES];
    memset(products, 0, s->rows * sizeof *products);
    t.stride = sizeof(word[PANEL]), t.last = 2 * pairs, t.x_stride = s->rows * sizeof *s->queries, t.y_stride = CHUNK;
    for (long key = 0; key < count; key += PANEL) {
        t.weights = (const char *)(page.keys + key * 2 * pairs);
        run_tiles(&t, s->queries, (float *)products + key, s->rows);
    }

    struct half_piece weights[QUERIES];
    UNROLL for (int j = 0; j < CHUNK / LANES; j++)
        key_scales[j] = load(page.key_scales, j, BFLOAT16), value_scales[j] = load(page.value_scales, j, BFLOAT16);
    for (long row = 0; row < s->rows; row++)
        soften(s, row, start, products[row], key_scales, value_scales, weights + row);

    t.stride = s->value_size * sizeof(word), t.last = WHOLE(count, 2), t.y_stride = s->width;
    for (long d = 0; d < s->width; d += PANEL) {
        t.weights = (const char *)(page.values + 2 * d);
        run_tiles(&t, weights, s->out + d, s->rows);
    }
    /* The tiles have fetched as many bytes as they read, and a page is longer by its scales. */
    for (long line = 0; ahead && line < 4 * CHUNK; line += LINE_BYTES)
        __builtin_prefetch(t.ahead + line, 0, SECOND_LEVEL);
}

/* The tasks for the queries that share a key head. More than a tile make at least two, for the threads to share. */
static long count_parts(long queries) { return queries <= TILE_ROWS ? queries > 0 : MAX(2, CEIL(queries, QUERIES)); }

/* Attention over MLX's arrays. Each chunk is first made into a page, such as the decoder's cache has already. That
 * costs more than one part's use of the page, so a task is a bundle of parts, which share it. */
struct bundling {
    const struct attention *attention;
    long parts, bundles; /* For each key head. */
};

/* The most that a bundle's sums take of the stack. */
#define BUNDLE_BYTES (128 * 1024)

/* Where a key head's query of this number lies among all the heads' positions. */
INLINE long query_index(const struct attention *a, long group, long query) {
    const long sharing = a->heads / a->groups;
    return (group * sharing + query % sharing) * a->positions + query / sharing;
}

static void start_part(struct softmax *s, const struct attention *a, long group, long first) {
    start_softmax(s);
    for (long row = 0; row < s->rows; row++) {
        const long index = query_index(a, group, first + row);
        const long head = index / a->positions, position = index % a->positions;
        const long end = a->causal ? a->seen - a->positions + position + 1 : a->seen;
        put_query(s, row, a->queries + index * a->key_size, a->scale, 0, end);
        if (a->bias) s->bias[row] = a->bias + head * a->bias_stride + position * a->seen;
        if (a->sinks) s->peak[row] = a->sinks[head], s->total[row][0] = 1;
    }
}

static void attend_arrays(const void *job, long task) {
    const struct bundling *b = job;
    const struct attention *a = b->attention;
    const long queries = a->heads / a->groups * a->positions, group = task / b->bundles, bundle = task % b->bundles;
    const long first_part = b->parts * bundle / b->bundles, count = b->parts * (bundle + 1) / b->bundles - first_part;
    const long first = queries * first_part / b->parts, rows = queries * (first_part + count) / b->parts - first;
    const long chunks = CEIL(a->key_size, CHUNK), width = WHOLE(a->value_size, PANEL);

    struct softmax parts[count];
    struct half_piece pieces[chunks * rows];
    float out[rows * width] ALIGNED;
    for (long i = 0, row = 0; i < count; row += parts[i++].rows) {
        struct softmax *s = parts + i;
        s->rows = queries * (first_part + i + 1) / b->parts - first - row;
        s->key_size = a->key_size, s->value_size = a->value_size, s->width = width;
        s->queries = pieces + chunks * row, s->out = out + row * width;
        start_part(s, a, group, first + row);
    }

    uint16_t memory[(page_bytes(a->key_size, a->value_size) + sizeof(word[PANEL])) / 2] ALIGNED;
    const struct page page = page_at(memset(memory, 0, sizeof memory), a->key_size);
    for (long start = 0, end = parts[count - 1].end[parts[count - 1].rows - 1]; start < end; start += CHUNK) {
        for (long token = start; token < MIN(start + CHUNK, end); token++) {
            put_key(page, token - start, a->keys + group * a->key_stride + token * a->key_size, a->key_size);
            put_value(page, token - start, a->values + group * a->value_stride + token * a->value_size, a->value_size);
        }
        for (struct softmax *s = parts; s < parts + count; s++)
            if (start < s->end[s->rows - 1]) absorb(s, page, start, NULL);
    }

    for (long i = 0, query = first; i < count; i++) {
        for (long row = 0; row < parts[i].rows; row++) {
            const float share = 1 / summed(parts[i].total[row])[0];
            float *target = a->out + query_index(a, group, query++) * a->value_size;
            for (long d = 0; d < a->value_size; d++) target[d] = parts[i].out[row * width + d] * share;
        }
    }
}

static void attention(struct pool *pool, const struct attention *a) {
    const long parts = count_parts(a->heads / a->groups * a->positions);
    const long most = MAX(1, BUNDLE_BYTES / (QUERIES * (long)sizeof(float) * (a->key_size + a->value_size)));
    const long for_threads = CEIL(4 * pool_threads(pool), a->groups);
    const struct bundling b = {a, parts, MIN(parts, MAX(CEIL(parts, most), for_threads))};
    pool_run(pool, attend_arrays, &b, a->groups * b.bundles);
}
