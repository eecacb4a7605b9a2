/* What Python hands to the kernels. kernel.py has the twin of each, and Python checks every size and id. */
#pragma once

#include <stdint.h>

/* The inputs that a tile sums in registers, and the keys that attention takes at a time. */
#define CHUNK 64

enum format { FLOAT32, BFLOAT16, FLOAT16, BITS8, BITS4 };

/* linear.h describes the layout. */
struct matrix {
    const char *weights;
    const float *bias; /* [panels * PANEL], or NULL */
    long inputs, outputs, panels, panel_bytes, format;
    long group, scale_format; /* If it is quantised. */
};

/* Strides are in floats, between heads; within a head all is contiguous. */
struct attention {
    const float *queries; /* [heads, positions, key_size] */
    const float *keys;    /* [groups, seen, key_size] */
    const float *values;  /* [groups, seen, value_size] */
    const float *bias;    /* [heads, positions, seen], or NULL */
    const float *sinks;   /* [heads], or NULL */
    float *out;           /* [heads, positions, value_size] */
    long heads, groups, positions, seen, key_size, value_size, key_stride, value_stride, bias_stride, causal;
    double scale;
};

struct norm {
    const float *weight; /* NULL where the model has no such norm. */
    double epsilon;
};

struct layer {
    struct matrix query, key, value, out, gate, up, down;
    struct norm attention_norm, query_norm, key_norm, mlp_norm;
};

struct model {
    struct matrix embedding, head;
    struct norm norm;
    const struct layer *layers;
    const double *rates; /* [head_size / 2]: the radians that each pair of features turns by, for each token. */
    long depth, heads, groups, head_size;
    long traditional; /* A pair is two neighbours, rather than one feature from each half. */
    double amplitude, scale;
};

/* A row's `count` tokens, which follow the `cached` ones. The last `wanted` of them need logits. */
struct segment {
    float *const *blocks; /* decoder.h describes them. */
    long block_tokens, page_tokens; /* A page divides both a block and a chunk. */
    long cached, count, wanted;
};

struct pass {
    const struct segment *segments;
    const long *tokens;
    const uint8_t *needed; /* [wanted, head.panels]: whether to compute each. NULL for all. */
    float *logits;         /* [wanted, head.panels * PANEL] */
    long segment_count, count, wanted;
};
