/* What the driver's checks share. A check prints its first fault and exits with 1. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jobs.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define COUNT(array) ((long)(sizeof(array) / sizeof *(array)))
#define NEW(type, count) ((type *)exactly((count) * sizeof(type)))
#define EXPECT(truth, ...) \
    do { \
        if (!(truth)) fprintf(stderr, "%s: ", subject), fprintf(stderr, __VA_ARGS__), exit(1); \
    } while (0)

extern const struct kernels *set;
extern struct pool *one_thread, *three_threads;
extern char subject[200]; /* The case in hand, for a fault's message. */

/* Memory with not a byte to spare, full of NaN. It lasts until the driver exits. */
void *exactly(long bytes);

/* Both give the same series on every machine. `least` and `most` may be drawn. */
double uniform(double least, double most);
long between(long least, long most);
float *random_floats(long count, double least, double most);

/* A quantised matrix's levels: any, or all at one end of their range. */
enum levels { MIXED, LOWEST, HIGHEST };

struct scheme {
    long stored; /* The float format of the checkpoint's weights, or of its scales if it has a `group`. */
    int bits;    /* 0 for floats. */
    long group;  /* 0 unless the quantisation is the checkpoint's. */
    bool balanced, biased;
    enum levels levels;
};

struct known_matrix {
    struct matrix packed;
    double *weights, *bias; /* [experts * outputs, inputs] and [experts * outputs] */
};

/* Random weights of about 1 / sqrt(inputs), sized and packed as matrix.py does it. */
struct known_matrix make_matrix(struct scheme scheme, long experts, long outputs, long inputs);

void check_matrices(void);
void check_attention(void);
void check_decoder(void);
