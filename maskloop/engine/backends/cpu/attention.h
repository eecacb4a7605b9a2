/* Attention for one instruction set. See kernel.c for the macros.
 *
 * Keys go by in chunks under a running softmax, so no matrix of scores exists. Both products run on linear.h's
 * tiles, with the queries that share a key head as rows: one query fills the vectors as well as many do, and
 * its result is the same to the bit whichever queries run beside it. */

struct NAME(softmax) {
    long rows, key_size, value_size, width; /* `width` is the value size in whole panels. */
    float *queries;                         /* Chunked, and scaled. */
    float *out;                             /* [rows, width] */
    long visible[QUERIES];                  /* The keys that each query sees. Never falls. */
    const float *bias[QUERIES];             /* For each key, or NULL. */
    float peak[QUERIES];
    FLOATS total[QUERIES];
};

/* Declares `s`, with its arrays on the stack. */
#define SOFTMAX(s, count, keys, values) \
    struct NAME(softmax) s = {.rows = count, .key_size = keys, .value_size = values, .width = WHOLE(values, PANEL)}; \
    float s##_queries[s.rows * WHOLE(keys, CHUNK)] ALIGNED, s##_out[s.rows * s.width] ALIGNED; \
    s.queries = s##_queries, s.out = memset(s##_out, 0, sizeof s##_out)

TARGET INLINE void NAME(ask)(struct NAME(softmax) *s, long row, const float *query, float scale, long visible) {
    put_chunked(s->queries, s->rows, row, 0, query, s->key_size, scale, NULL);
    s->visible[row] = visible, s->peak[row] = -FLT_MAX;
}

/* Keys are held as panels, [slots / PANEL, size, PANEL]; or as one narrow panel, if there are fewer slots. */
TARGET INLINE void NAME(put_key)(float *keys, long slots, long slot, const float *key, long size) {
    float *target = keys + slot / PANEL * PANEL * size + slot % PANEL;
    for (long d = 0; d < size; d++) target[d * MIN(slots, PANEL)] = key[d];
}

/* Turns one query's scores into weights, and fades what it has summed if they hold a new peak. */
TARGET INLINE void NAME(soften)(struct NAME(softmax) *s, long row, FLOATS *scores, long start, long count) {
    const FLOATS zero = {0}, lowest = zero - FLT_MAX;
    for (long j = 0; s->bias[row] && j < count; j++) ((float *)scores)[j] += s->bias[row][start + j];
    for (long j = MAX(0, MIN(count, s->visible[row] - start)); j < CHUNK; j++) ((float *)scores)[j] = -INFINITY;
    FLOATS peaks = lowest;
    UNROLL for (int j = 0; j < CHUNK / LANES; j++) peaks = SELECT(scores[j] > peaks, scores[j], peaks);
    const float peak = NAME(largest)(peaks);
    if (peak > s->peak[row]) {
        const FLOATS fade = NAME(exp)(zero + (s->peak[row] - peak));
        for (long d = 0; d < s->width; d += LANES) *(FLOATS *)(s->out + row * s->width + d) *= fade;
        s->total[row] *= fade;
        s->peak[row] = peak;
    }
    const float shift = s->peak[row];
    FLOATS total = zero;
    for (int j = 0; j < CHUNK / LANES; j++) total += scores[j] = NAME(exp)(scores[j] - shift);
    s->total[row] += total;
}

/* Takes in `count` keys from `start` on. Values are [count, value_size]. Up to a panel past the end of either is
 * read and ignored. Meanwhile it fetches as many bytes from `ahead`, unless that is NULL. */
TARGET static void NAME(absorb)(struct NAME(softmax) *s, const float *keys, const float *values, long slots,
                                long start, long count, const void *ahead) {
    float scores[QUERIES][CHUNK] ALIGNED;
    memset(scores, 0, s->rows * sizeof *scores);
    const long jump = ahead ? CEIL(CHUNK * sizeof(float[PANEL]), CEIL(s->rows, TILE_ROWS)) : 0;
    FLOATS ones[2] = {(FLOATS){0} + 1, (FLOATS){0} + 1};
    struct tile t = {.scales = (float *)ones, .ahead = ahead ? ahead : keys, .jump = jump, .x_stride = s->rows * CHUNK};

    t.stride = MIN(slots, PANEL) * sizeof(float), t.last = s->key_size, t.y_stride = CHUNK;
    for (long key = 0; key < count; key += PANEL) {
        t.weights = (const char *)(keys + key * s->key_size), t.x = s->queries, t.y = *scores + key;
        NAME(tiles)(&t, s->rows);
    }
    for (long row = 0; row < s->rows; row++) NAME(soften)(s, row, (FLOATS *)scores[row], start, count);

    t.stride = s->value_size * sizeof(float), t.last = count, t.y_stride = s->width;
    for (long d = 0; d < s->width; d += PANEL) {
        t.weights = (const char *)(values + d), t.x = *scores, t.y = s->out + d;
        NAME(tiles)(&t, s->rows);
    }
}

/* The tasks for the queries that share a key head. More than a tile make at least two, for the threads to share. */
static long NAME(count_parts)(long queries) {
    return queries <= TILE_ROWS ? queries > 0 : MAX(2, CEIL(queries, QUERIES));
}

/* Attention over MLX's arrays. Each chunk is first copied into the form that the decoder's cache has already. */
TARGET static void NAME(attend)(const void *job, long task) {
    const struct split_attention *split = job;
    const struct attention *a = split->attention;
    const long sharing = a->heads / a->groups, queries = sharing * a->positions;
    const long group = task / split->parts, part = task % split->parts, first = queries * part / split->parts;

    SOFTMAX(s, queries * (part + 1) / split->parts - first, a->key_size, a->value_size);
    float *targets[QUERIES];
    for (long row = 0; row < s.rows; row++) {
        const long head = group * sharing + (first + row) % sharing, position = (first + row) / sharing;
        const long index = head * a->positions + position;
        const long visible = a->causal ? a->seen - a->positions + position + 1 : a->seen;
        NAME(ask)(&s, row, a->queries + index * a->key_size, a->scale, visible);
        if (a->bias) s.bias[row] = a->bias + head * a->bias_stride + position * a->seen;
        if (a->sinks) s.peak[row] = a->sinks[head], s.total[row][0] = 1;
        targets[row] = a->out + index * a->value_size;
    }

    float keys[CHUNK * a->key_size] ALIGNED, values[CHUNK * a->value_size + PANEL] ALIGNED;
    memset(keys, 0, sizeof keys);
    memset(values, 0, sizeof values);
    for (long start = 0, count; (count = MIN(CHUNK, s.visible[s.rows - 1] - start)); start += count) {
        const float *source = a->keys + group * a->key_stride + start * a->key_size;
        for (long key = 0; key < count; key++) NAME(put_key)(keys, CHUNK, key, source + key * a->key_size, a->key_size);
        source = a->values + group * a->value_stride + start * a->value_size;
        memcpy(values, source, count * a->value_size * sizeof(float));
        NAME(absorb)(&s, keys, values, CHUNK, start, count, NULL);
    }

    for (long row = 0; row < s.rows; row++) {
        const float share = 1 / NAME(sum)(s.total[row]);
        for (long d = 0; d < a->value_size; d++) targets[row][d] = s.out[row * s.width + d] * share;
    }
}
