/* What Python hands to the kernels. jobs.py has the twin of each, and Python checks every size and id. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "pool.h"

/* The inputs that a tile sums in registers, and the tokens in a page of the cache. */
#define CHUNK 64

/* BFLOAT16_DOT is stored as BFLOAT16 is, but its inputs are rounded to bfloat16 too. INT16 is the cache's, and a
 * vision tower's: each chunk of a column has a length of at most 65,000, and meets inputs whose length is FULL_SCALE. */
enum format { FLOAT32, BFLOAT16, FLOAT16, BFLOAT16_DOT, INT16, BITS8, BITS4 };

/* packing.h describes the layout. A mixture's `experts` lie one after another, and any other matrix counts as one. */
struct matrix {
    char *weights;        /* NULL where the model has no such matrix. */
    const float *bias;    /* [experts, panels * PANEL], or NULL */
    const float *balance; /* [inputs], or NULL: it multiplies each input, and has divided that input's weights. */
    float *squares;       /* [inputs], or NULL: each product adds the squares of its inputs here. */
    const float *scales;  /* As `bias`, for INT16 alone: it multiplies each output, and has divided its bias. */
    long inputs, outputs, experts, panels, panel_bytes, format;
    /* The rest is for quantised weights. A `group` of weights shares a scale, and so does a `run` of inputs. */
    long group, run, scale_format;
    long affine; /* The quantisation is the checkpoint's own, and not ours. */
};

/* A matrix as a checkpoint has it: each array is [experts, outputs, ...]. */
struct source {
    const char *weights, *scales, *offsets;
    long format;
};

/* The rows from `first` to `last` of a product, which all go to one expert. */
struct route {
    long expert, first, last;
};

struct linear {
    const float *x;        /* [rows, inputs] */
    const long *order;     /* [rows]: the row of x that each row takes. NULL for its own. */
    const struct route *routes;
    const uint8_t *needed; /* [panels]: whether to compute each. NULL for all. */
    float *y;              /* [rows, panels * PANEL] */
    long rows, route_count;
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
    const float *bias;   /* Only a layer norm has one. It takes the mean off first, which an RMS norm doesn't. */
    double epsilon;
};

/* A rotary embedding, of a head's first `2 * pairs` features. */
struct rotation {
    const double *rates; /* [pairs]: the radians that each pair turns by, for each token. */
    long pairs;
    long traditional; /* A pair is two neighbours, rather than one feature from each half. */
    double amplitude;
};

enum activation { SILU, GELU };

struct layer {
    struct matrix query, key, value, out, gate, up, down, router;
    struct norm attention_norm, query_norm, key_norm, attention_out_norm, mlp_norm, mlp_out_norm;
    long rotation; /* Its index in the model. */
    long slides;   /* Whether it sees only the model's `window`. */
    long ordinal;  /* Its place among the layers that slide, or among those that don't. */
    long chosen;   /* The experts that each token goes to. It is 1 if there is no router. */
};

struct model {
    struct matrix embedding, head;
    struct norm norm;
    const struct layer *layers;
    const struct rotation *rotations;
    long depth, sliding_depth, rotation_count, heads, groups, head_size, window, activation;
    long parallel;    /* The MLP reads the layer's input, and not attention's result. */
    long renormalise; /* The chosen experts' weights are made to sum to 1. */
    double attention_scale, embedding_scale, residual_scale;
};

/* A row's `count` tokens, which follow the `cached` ones. The last `wanted` of them need logits. */
struct segment {
    char *const *blocks[2]; /* Of the layers that keep every token, and of those that slide. See decoder.h. */
    long block_tokens[2];
    long cached, count, wanted;
};

struct pass {
    const struct segment *segments;
    const long *tokens;
    const uint8_t *needed; /* [wanted, head.panels]: whether to compute each. NULL for all. */
    float *logits;         /* [wanted, head.panels * PANEL] */
    float *hidden;         /* [count, width], or NULL: the layers' input and output, in place of tokens and logits. */
    /* The rest of the pointers are NULL in a pass without images. */
    const long *feature_rows; /* [count]: each token's place in `features`, or -1 for text. */
    const float *features;    /* [feature_depth, feature_count, width]: embeddings, then what follows each layer. */
    const long *positions;    /* [count, 3], in place of the tokens' places in their rows. */
    const long *axes;         /* [pairs]: which of the three each pair of the rotary embedding turns by. */
    long segment_count, count, wanted, feature_depth, feature_count;
};

/* The activation of each of `count` floats. `y` may be `x`. */
struct activating {
    const float *x;
    float *y;
    long count, activation;
};

/* The kernels of one instruction set. Those that return a bool give false if there is no memory. */
struct kernels {
    const char *name;
    long panel;
    long bfloat16_format;
    void (*pack)(struct pool *, const struct matrix *, const struct source *);
    void (*look_up)(const struct matrix *, const long *ids, long count, float *rows);
    bool (*linear)(struct pool *, const struct matrix *, const struct linear *);
    void (*attention)(struct pool *, const struct attention *);
    void (*activate)(struct pool *, const struct activating *);
    long (*token_bytes)(const struct model *); /* The work space that `decode` takes for each token. */
    bool (*decode)(struct pool *, const struct model *, const struct pass *);
};

/* The sets that this CPU runs, the fastest first. Past the last it gives NULL. */
const struct kernels *instruction_set(int index);
