/* `attention`, against a softmax in doubles. */
#include "driver.h"

/* Values lie within 1 of zero, and they and a page's 64 weights are each rounded to 13 bits or more. */
#define TOLERANCE 4e-4

struct shape {
    long heads, groups, positions, seen, key_size, value_size;
    bool causal, biased, sinks;
    bool level; /* Every query, key and value is 1, which takes the integer sums as far as they go. */
};

static const struct shape SHAPES[] = {
    {1, 1, 1, 1, 1, 1, .causal = false},
    {6, 2, 19, 131, 7, 5, .causal = true},
    {2, 2, 3, 65, 70, 37, .biased = true, .sinks = true},
    {3, 1, 5, 70, 129, 33, .causal = true, .biased = true},
    {1, 1, 67, 67, 10, 3, .causal = true, .sinks = true},
    {2, 1, 2, 129, 64, 9, .causal = true, .level = true},
    {2, 1, 1, 1, 1, 2, .level = true},
};

static void check_query(const struct attention *a, long head, long position) {
    const long group = head / (a->heads / a->groups), index = head * a->positions + position;
    const long end = a->causal ? a->seen - a->positions + position + 1 : a->seen;
    double total = a->sinks ? exp(a->sinks[head]) : 0, sums[a->value_size];
    memset(sums, 0, sizeof sums);
    for (long token = 0; token < end; token++) {
        const float *key = a->keys + group * a->key_stride + token * a->key_size;
        const float *value = a->values + group * a->value_stride + token * a->value_size;
        double score = a->bias ? a->bias[head * a->bias_stride + position * a->seen + token] : 0;
        for (long d = 0; d < a->key_size; d++) score += a->scale * a->queries[index * a->key_size + d] * key[d];
        const double weight = exp(score);
        total += weight;
        for (long d = 0; d < a->value_size; d++) sums[d] += weight * value[d];
    }
    for (long d = 0; d < a->value_size; d++) {
        const double found = a->out[index * a->value_size + d];
        EXPECT(fabs(found - sums[d] / total) <= TOLERANCE, "feature %ld of head %ld at position %ld is %.9g, not %.9g",
               d, head, position, found, sums[d] / total);
    }
}

/* The first head's last few queries alone, in a tile of each height. */
static void check_heights(const struct attention *whole) {
    for (long height = 1; height <= MIN(12, whole->positions); height++) {
        const long first = whole->positions - height;
        struct attention a = *whole;
        a.heads = a.groups = 1, a.positions = height, a.queries += first * a.key_size;
        a.out = NEW(float, height * a.value_size);
        if (a.bias) a.bias += first * a.seen;
        set->attention(one_thread, &a);
        EXPECT(!memcmp(a.out, whole->out + first * a.value_size, height * a.value_size * sizeof(float)),
               "the last %ld queries differ when they run alone", height);
    }
}

/* As in a cache that isn't full, there is a gap between one head and the next. */
static float *by_head(long heads, long count, long stride, double least) {
    float *array = NEW(float, (heads - 1) * stride + count);
    for (long i = 0; i < heads * count; i++) array[i / count * stride + i % count] = uniform(least, 1);
    return array;
}

void check_attention(void) {
    for (const struct shape *s = SHAPES; s < SHAPES + COUNT(SHAPES); s++) {
        snprintf(subject, sizeof subject, "attention of shape %d", (int)(s - SHAPES));
        const double least = s->level ? 1 : -1;
        struct attention a = {
            .heads = s->heads, .groups = s->groups, .positions = s->positions, .seen = s->seen, .causal = s->causal,
            .key_size = s->key_size, .key_stride = (s->seen + 3) * s->key_size, .scale = 4 / sqrt(s->key_size),
            .value_size = s->value_size, .value_stride = (s->seen + 3) * s->value_size,
            .out = NEW(float, s->heads * s->positions * s->value_size)};
        a.queries = random_floats(a.heads * a.positions * a.key_size, least, 1);
        a.keys = by_head(a.groups, a.seen * a.key_size, a.key_stride, least);
        a.values = by_head(a.groups, a.seen * a.value_size, a.value_stride, least);
        if (s->sinks) a.sinks = random_floats(a.heads, 0, 4);
        if (s->biased) {
            a.bias_stride = a.positions * a.seen;
            float *bias = random_floats(a.heads * a.bias_stride, -2, 2);
            /* The first query's mask hides a whole page. */
            for (long i = 0; i < a.heads * a.bias_stride; i++) bias[i] = i < CHUNK || i % 7 == 3 ? -INFINITY : bias[i];
            a.bias = bias;
        }
        set->attention(three_threads, &a);
        for (long i = 0; i < a.heads * a.positions; i++) check_query(&a, i / a.positions, i % a.positions);
        check_heights(&a);
    }
}
