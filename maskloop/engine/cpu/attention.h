/* Attention for one instruction set. See kernel.c for the macros.
 *
 * A vector holds one number for each of LANES queries that share a key head, so nothing is ever summed across
 * a vector and any head size works. Keys go by in chunks under a running softmax: no matrix of scores exists,
 * and a query's result is the same to the bit whichever queries run beside it. */

/* `then` in the lanes where `test` holds, else `otherwise`. */
#define SELECT(test, then, otherwise) \
    ((FLOATS)(((WORDS)(test) & (WORDS)(then)) | (~(WORDS)(test) & (WORDS)(otherwise))))

/* For x <= 0, as 2^n e^r with |r| <= ln 2 / 2. Gives 0 long before the slow subnormals. */
TARGET INLINE FLOATS NAME(exp)(FLOATS x) {
    const float rounder = 0x1.8p23f;
    const FLOATS shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const FLOATS r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const FLOATS series = 1 + r * (1 + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return SELECT(x < -60, (FLOATS){0}, series * (FLOATS)(((WORDS)shifted + 127) << 23));
}

/* sums[i] += the sum over j < terms of numbers[i * across + j * along] * vectors[j], for i < count. */
TARGET INLINE void NAME(weigh)(FLOATS *sums, long count, const float *numbers, long across, long along,
                               const FLOATS *vectors, long terms) {
    long i = 0;
    for (; i + 8 <= count; i += 8) {
        FLOATS held[8];
        UNROLL for (int k = 0; k < 8; k++) held[k] = sums[i + k];
        for (long j = 0; j < terms; j++) {
            UNROLL for (int k = 0; k < 8; k++) held[k] += numbers[(i + k) * across + j * along] * vectors[j];
        }
        UNROLL for (int k = 0; k < 8; k++) sums[i + k] = held[k];
    }
    for (; i < count; i++)
        for (long j = 0; j < terms; j++) sums[i] += numbers[i * across + j * along] * vectors[j];
}

TARGET static void NAME(attend)(const void *job, int task) {
    const struct attention *a = job;
    const long sharing = a->heads / a->groups, queries = sharing * a->positions;
    const long group = task % a->groups, first = task / a->groups * LANES, lanes = MIN(LANES, queries - first);
    const float *keys = a->keys + group * a->key_stride, *values = a->values + group * a->value_stride;
    const FLOATS zero = {0}, lowest = zero - FLT_MAX;

    long head[LANES], position[LANES];
    FLOATS q[a->key_size], out[a->value_size], last_key = zero, peak = lowest, total = zero;
    for (long d = 0; d < a->value_size; d++) out[d] = zero;
    for (long lane = 0; lane < LANES; lane++) {
        const long query = first + MIN(lane, lanes - 1);
        head[lane] = group * sharing + query % sharing;
        position[lane] = query / sharing;
        const float *source = a->queries + (head[lane] * a->positions + position[lane]) * a->key_size;
        for (long d = 0; d < a->key_size; d++) q[d][lane] = source[d] * a->scale;
        last_key[lane] = a->causal ? a->seen - a->positions + position[lane] : a->seen - 1;
        if (a->sinks) peak[lane] = a->sinks[head[lane]], total[lane] = 1;
    }

    const long end = (long)last_key[LANES - 1] + 1;
    for (long start = 0; start < end; start += KEY_CHUNK) {
        const long count = MIN(KEY_CHUNK, end - start);
        FLOATS scores[KEY_CHUNK] = {0}, new_peak = peak;
        NAME(weigh)(scores, count, keys + start * a->key_size, a->key_size, 1, q, a->key_size);
        for (long lane = 0; a->bias && lane < lanes; lane++) {
            const float *bias = a->bias + head[lane] * a->bias_stride + position[lane] * a->seen + start;
            for (long j = 0; j < count; j++) scores[j][lane] += bias[j];
        }
        for (long j = 0; j < count; j++) {
            scores[j] = SELECT(last_key < (float)(start + j), lowest, scores[j]);
            new_peak = SELECT(scores[j] > new_peak, scores[j], new_peak);
        }
        const FLOATS fade = NAME(exp)(peak - new_peak);
        peak = new_peak;
        total *= fade;
        for (long d = 0; d < a->value_size; d++) out[d] *= fade;
        for (long j = 0; j < count; j++) total += scores[j] = NAME(exp)(scores[j] - peak);
        NAME(weigh)(out, a->value_size, values + start * a->value_size, 1, a->value_size, scores, count);
    }

    for (long lane = 0; lane < lanes; lane++) {
        float *target = a->out + (head[lane] * a->positions + position[lane]) * a->value_size;
        for (long d = 0; d < a->value_size; d++) target[d] = out[d][lane] / total[lane];
    }
}
