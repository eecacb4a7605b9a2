/* `pack`, `look_up` and `linear`, against sums in doubles.
 *
 * Quantising loses far more than a wrong nibble does, so a tolerance that allowed for it would hide faults. Instead the
 * weights and inputs are built from their integers, and the right answer is known to the precision of a float. */
#include "driver.h"

/* As a share of the product of the lengths of the two vectors. One level in 256 of one weight is about ten times it. */
#define TOLERANCE 2e-6
/* More rows than the tallest tile has, and more than linear.h's BLOCK_ROWS. */
#define PAST_A_TILE 13
#define PAST_A_BLOCK 197

static long size_of(long format) { return format == FLOAT32 ? 4 : 2; }

static double rounded(double value, long format) {
    if (format == FLOAT32) return (float)value;
    int exponent;
    frexp(value, &exponent);
    const double unit = ldexp(1, format != FLOAT16 ? exponent - 8 : exponent < -13 ? -24 : exponent - 11);
    return rint(value / unit) * unit;
}

/* Returns the value as it was stored. */
static double store(void *array, long index, double value, long format) {
    value = rounded(value, format);
    /* The factor gives a float the exponent field of a float16, subnormals too. */
    const union {
        float value;
        uint32_t bits;
    } number = {format == FLOAT16 ? value * 0x1p-112 : value};
    if (format == FLOAT32) ((float *)array)[index] = value;
    else if (format == BFLOAT16) ((uint16_t *)array)[index] = number.bits >> 16;
    else ((uint16_t *)array)[index] = (number.bits >> 16 & 0x8000) | (number.bits >> 13 & 0x7fff);
    return value;
}

/* Undoes the rotation of a chunk that inputs.h describes, but for a factor of CHUNK. */
static void turn_back(double *chunk) {
    for (int apart = CHUNK / 2; apart; apart /= 2) {
        for (int i = 0; i < CHUNK; i++) {
            if (i & apart) continue;
            const double difference = chunk[i] - chunk[i + apart];
            chunk[i] += chunk[i + apart], chunk[i + apart] = difference;
        }
    }
    for (int i = 0; i < CHUNK; i++) chunk[i] *= 0x9e3779b97f4a7c15u >> i & 1 ? -1 : 1;
}

static long level_between(enum levels levels, long least, long most) {
    return levels == MIXED ? between(least, most) : levels == LOWEST ? least : most;
}

static struct source store_floats(struct scheme s, struct matrix *m, double *weights, long count) {
    m->format = s.stored == BFLOAT16 ? set->bfloat16_format : s.stored;
    m->panel_bytes = m->inputs * size_of(s.stored) * set->panel;
    char *stored = exactly(count * size_of(s.stored));
    for (long i = 0; i < count; i++) weights[i] = store(stored, i, uniform(-2, 2) / sqrt(m->inputs), s.stored);
    return (struct source){.weights = stored, .format = s.stored};
}

static struct source store_affine(struct scheme s, struct matrix *m, double *weights, long count) {
    m->affine = true, m->scale_format = s.stored, m->group = s.group, m->run = MIN(s.group, s.bits == 4 ? 64 : 32);
    m->panel_bytes = (m->inputs * s.bits / 8 + 2 * m->inputs / s.group * size_of(s.stored)) * set->panel;
    const long bytes = count * s.bits / 8, groups = count / s.group, most = (1 << s.bits) - 1;
    char *bits = memset(exactly(bytes), 0, bytes);
    char *scales = exactly(groups * size_of(s.stored)), *offsets = exactly(groups * size_of(s.stored));
    for (long group = 0; group < groups; group++) {
        const double sign = between(0, 1) ? 1 : -1;
        const double scale = store(scales, group, sign * uniform(2, 4) / most / sqrt(m->inputs), s.stored);
        const double offset = store(offsets, group, scale * most * uniform(-.6, -.4), s.stored);
        for (long i = group * s.group; i < (group + 1) * s.group; i++) {
            const long level = level_between(s.levels, 0, most);
            bits[i * s.bits / 8] |= level << i * s.bits % 8;
            weights[i] = level * scale + offset;
        }
    }
    return (struct source){bits, scales, offsets, m->format};
}

/* Floats that are whole levels once rotated. Each group has both ends of the range, so only one scale fits it. */
static struct source store_rotated(struct scheme s, struct matrix *m, double *weights, long count) {
    m->scale_format = BFLOAT16, m->group = m->run = CHUNK;
    m->panel_bytes = (m->inputs * s.bits / 8 + m->inputs / CHUNK * 2) * set->panel;
    m->balance = s.balanced ? random_floats(m->inputs, .5, 1) : NULL;
    /* Rounding to bfloat16 would move a group of large weights by half a level. */
    const long middle = 1 << (s.bits - 1), reach = s.stored == BFLOAT16 ? MIN(middle, 16) : middle;
    char *stored = exactly(count * size_of(s.stored));
    for (long start = 0; start < count; start += CHUNK) {
        const double sign = between(0, 1) ? 1 : -1;
        const double scale = sign * rounded(uniform(.2, .3) / middle / sqrt(m->inputs), BFLOAT16);
        double *chunk = weights + start;
        for (int i = 0; i < CHUNK; i++) chunk[i] = level_between(s.levels, -reach, reach - 1) * scale;
        const long place = between(0, CHUNK - 1);
        chunk[place] = -middle * scale, chunk[place ^ 21] = (middle - 1) * scale;
        turn_back(chunk);
        for (long i = start; i < start + CHUNK; i++)
            store(stored, i, weights[i] *= m->balance ? m->balance[i % m->inputs] : 1, s.stored);
    }
    return (struct source){.weights = stored, .format = s.stored};
}

struct known_matrix make_matrix(struct scheme s, long experts, long outputs, long inputs) {
    const long count = experts * outputs * inputs, panels = CEIL(outputs, set->panel), width = panels * set->panel;
    struct matrix m = {
        .inputs = inputs, .outputs = outputs, .experts = experts, .panels = panels,
        .format = s.bits == 4 ? BITS4 : BITS8};
    double *weights = NEW(double, count), *bias = NEW(double, experts * outputs);
    const struct source from = (s.group ? store_affine : s.bits ? store_rotated : store_floats)(s, &m, weights, count);
    m.weights = exactly(experts * panels * m.panel_bytes);
    set->pack(three_threads, &m, &from);

    float *padded = memset(NEW(float, experts * width), 0, experts * width * sizeof(float));
    for (long i = 0; i < experts * outputs; i++)
        bias[i] = padded[i / outputs * width + i % outputs] = s.biased ? uniform(-.5, .5) : 0;
    m.bias = s.biased ? padded : NULL;
    return (struct known_matrix){m, weights, bias};
}

/* Fills `x`, and `meant` with what the kernel should round it to. A quantised run reaches 127 steps, and its other
 * inputs lie a little off their steps. */
static void make_row(const struct matrix *m, enum levels levels, float *x, double *meant) {
    if (m->format < BITS8) {
        for (long i = 0; i < m->inputs; i++)
            x[i] = uniform(-1, 1), meant[i] = rounded(x[i], m->format == BFLOAT16_DOT ? BFLOAT16 : FLOAT32);
        return;
    }
    for (long start = 0; start < m->inputs; start += m->run, x += m->run, meant += m->run) {
        const double step = uniform(.2, 1) / 127;
        double given[CHUNK];
        for (long i = 0; i < m->run; i++) {
            const long level = level_between(levels, -127, 127);
            meant[i] = level * step, given[i] = (level + (labs(level) < 127 ? uniform(-.45, .45) : 0)) * step;
        }
        const long peak = between(0, m->run - 1);
        given[peak] = meant[peak] = copysign(127 * step, meant[peak]);
        if (!m->affine) turn_back(given), turn_back(meant);
        for (long i = 0; i < m->run; i++) {
            const double divisor = m->affine ? 1 : CHUNK * (m->balance ? m->balance[start + i] : 1);
            x[i] = given[i] / divisor, meant[i] /= divisor;
        }
    }
}

static double dot(const double *a, const double *b, long count) {
    double sum = 0;
    for (long i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void check_look_up(const struct known_matrix *known) {
    const long count = known->packed.experts * known->packed.outputs, inputs = known->packed.inputs;
    long *ids = NEW(long, count);
    for (long i = 0; i < count; i++) ids[i] = count - 1 - i;
    float *rows = NEW(float, count * inputs);
    set->look_up(&known->packed, ids, count, rows);
    for (long row = 0; row < count; row++) {
        const double *weights = known->weights + ids[row] * inputs;
        const double allowed = TOLERANCE * sqrt(dot(weights, weights, inputs));
        for (long i = 0; i < inputs; i++)
            EXPECT(fabs(rows[row * inputs + i] - weights[i]) <= allowed, "weight %ld of row %ld is %.9g, not %.9g", i,
                   ids[row], rows[row * inputs + i], weights[i]);
    }
}

static float *multiply(struct pool *pool, const struct matrix *m, struct linear job) {
    job.y = NEW(float, job.rows * m->panels * set->panel);
    EXPECT(set->linear(pool, m, &job), "linear found no memory");
    return job.y;
}

static void check_row(const struct known_matrix *known, long expert, const double *x, const float *y, long row) {
    const long inputs = known->packed.inputs, outputs = known->packed.outputs;
    const double squares = dot(x, x, inputs);
    for (long i = 0; i < outputs; i++) {
        const double *weights = known->weights + (expert * outputs + i) * inputs;
        const double bias = known->bias[expert * outputs + i], right = dot(weights, x, inputs) + bias;
        const double allowed = TOLERANCE * (sqrt(dot(weights, weights, inputs) * squares) + fabs(bias));
        EXPECT(fabs(y[i] - right) <= allowed, "output %ld of row %ld is %.9g, not %.9g", i, row, y[i], right);
    }
}

/* The last few rows alone, on one thread, in a tile of each height. */
static void check_heights(const struct matrix *m, const float *x, const float *y, long rows) {
    const long width = m->panels * set->panel;
    for (long height = 1; height < PAST_A_TILE; height++) {
        const long first = rows - height;
        const float *alone = multiply(one_thread, m, (struct linear){.x = x + first * m->inputs, .rows = height});
        for (long row = 0; row < height; row++)
            EXPECT(!memcmp(alone + row * width, y + (first + row) * width, m->outputs * sizeof(float)),
                   "row %ld differs in a batch of %ld", row, height);
    }
}

static void check_needed(const struct matrix *m, const float *x, const float *y, long rows) {
    uint8_t *needed = NEW(uint8_t, m->panels);
    for (long i = 0; i < m->panels; i++) needed[i] = i != 1;
    const float *some = multiply(three_threads, m, (struct linear){.x = x, .needed = needed, .rows = rows});
    for (long row = 0; row < rows; row++) {
        for (long i = 0, at = row * m->panels * set->panel; i < m->outputs; i++, at++)
            EXPECT(some[at] == (needed[i / set->panel] ? y[at] : 0), "`needed` spoils output %ld of row %ld", i, row);
    }
}

/* Of four experts, the second gets no row. */
static void check_routes(const struct known_matrix *known, const float *x, const double *meant, long rows) {
    const struct matrix *m = &known->packed;
    const struct route listed[] = {{0, 0, 1}, {2, 1, 15}, {3, 15, 18}};
    const struct route *routes = memcpy(exactly(sizeof listed), listed, sizeof listed);
    const long count = listed[2].last;
    long *order = NEW(long, count);
    for (long i = 0; i < count; i++) order[i] = between(0, rows - 1);
    const float *y = multiply(
        three_threads, m, (struct linear){.x = x, .order = order, .routes = routes, .rows = count, .route_count = 3});
    for (const struct route *route = routes; route < routes + 3; route++) {
        for (long row = route->first; row < route->last; row++)
            check_row(known, route->expert, meant + order[row] * m->inputs, y + row * m->panels * set->panel, row);
    }
}

enum extra { NOTHING, HEIGHTS, NEEDED, ROUTES };

static void check(struct scheme s, long rows, long outputs, long inputs, enum extra extra) {
    snprintf(subject, sizeof subject, "%ld x %ld, %ld rows, stored %ld, bits %d, group %ld, balanced %d, levels %d",
             outputs, inputs, rows, s.stored, s.bits, s.group, s.balanced, s.levels);
    const struct known_matrix known = make_matrix(s, extra == ROUTES ? 4 : 1, outputs, inputs);
    const struct matrix *m = &known.packed;
    check_look_up(&known);

    float *x = NEW(float, rows * inputs);
    double *meant = NEW(double, rows * inputs);
    /* Of every five rows, one is all -127 and one all 127, which take the integer sums as far as they go. */
    for (long row = 0; row < rows; row++)
        make_row(m, row % 5 <= HIGHEST ? row % 5 : MIXED, x + row * inputs, meant + row * inputs);
    const float *y = multiply(three_threads, m, (struct linear){.x = x, .rows = rows});
    for (long row = 0; row < rows; row++)
        check_row(&known, 0, meant + row * inputs, y + row * m->panels * set->panel, row);
    if (extra == HEIGHTS) check_heights(m, x, y, rows);
    if (extra == NEEDED) check_needed(m, x, y, rows);
    if (extra == ROUTES) check_routes(&known, x, meant, rows);
}

/* One scheme for each loop that the tiles have. `inputs` is small, and as odd as the scheme allows. */
static void check_shapes(struct scheme s, long inputs) {
    const long outputs = set->panel + 3;
    check(s, PAST_A_TILE, outputs, inputs, HEIGHTS);
    s.biased = true;
    check(s, PAST_A_BLOCK, 5, inputs, NOTHING);
    check(s, PAST_A_TILE, 1, inputs + 1024, NOTHING); /* Every set takes so many inputs in more than one block. */
    check(s, 3, outputs + set->panel, inputs, NEEDED);
    check(s, 5, outputs, inputs, ROUTES);
}

void check_matrices(void) {
    const long floats[] = {FLOAT32, BFLOAT16, FLOAT16}, outputs = set->panel + 3;
    for (int i = 0; i < COUNT(floats); i++) {
        const long least = floats[i] == BFLOAT16 ? 2 : 1;
        check_shapes((struct scheme){.stored = floats[i]}, CHUNK + 3 * least);
        check((struct scheme){.stored = floats[i]}, PAST_A_TILE, outputs, least, NOTHING);
    }
    for (int bits = 4; bits <= 8; bits += 4) {
        check_shapes((struct scheme){.stored = FLOAT16, .bits = bits, .group = 32}, 96);
        check_shapes((struct scheme){.stored = BFLOAT16, .bits = bits, .balanced = true}, 128);
        for (int i = 0; i < COUNT(floats); i++) {
            struct scheme s = {.stored = floats[i], .bits = bits};
            for (s.group = 32; s.group <= 128; s.group *= 2) check(s, 5, outputs, 3 * s.group, NOTHING);
            s.group = 0, check(s, 5, outputs, 3 * CHUNK, NOTHING);
            s.balanced = true, check(s, 5, outputs, 3 * CHUNK, NOTHING);
        }
        for (enum levels levels = LOWEST; levels <= HIGHEST; levels++) {
            const long groups[] = {0, 32, 64, 128};
            for (int i = 0; i < COUNT(groups); i++)
                check((struct scheme){.bits = bits, .group = groups[i], .levels = levels}, 3, outputs, 128, NOTHING);
        }
    }
}
