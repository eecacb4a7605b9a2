/* `decode`. Rows that run whole, alone and on one thread must give the same bits as in chunks, in a batch and on three
 * threads. The results are printed too, a named array to a line, for one set to be held to another. */
#include "driver.h"

#define ROWS 3
#define VOCABULARY 43
/* These two are limits.py's CACHE_BLOCK and cache.py's _OVERREAD. */
#define BLOCK_TOKENS 256
#define SPARE_BYTES 128

struct design {
    const char *name;
    struct scheme schemes[4]; /* The matrices take these in turn. */
    long depth, width, inner, heads, groups, head_size;
    long window;          /* Of the first layer, or 0 if it doesn't slide. */
    long experts, chosen; /* 0 unless it is a mixture. */
    bool layer_norms;     /* It also has the MLP beside attention, with GELU and no gate. */
    bool all_norms, calibrates;
    long length, wanted; /* Of the first row. The others are short. */
};

#define ALL(...) {{__VA_ARGS__}, {__VA_ARGS__}, {__VA_ARGS__}, {__VA_ARGS__}}

static const struct design DESIGNS[] = {
    {"sliding", ALL(.stored = FLOAT32, .biased = true), 2, 37, 45, 3, 1, 10, .window = 19, .all_norms = true,
     .calibrates = true, .length = 90, .wanted = 30},
    {"mixture", ALL(.stored = FLOAT16), 2, 21, 19, 2, 2, 6, .experts = 5, .chosen = 2, .calibrates = true,
     .length = 40, .wanted = 40},
    {"parallel", ALL(.stored = FLOAT32), 1, 13, 7, 1, 1, 70, .layer_norms = true, .length = 67, .wanted = 9},
    {"bfloat16", ALL(.stored = BFLOAT16), 2, 22, 34, 2, 1, 6, .length = 197, .wanted = 20},
    /* Every token takes all the experts, since sets may round a near tie in the votes to different sides. */
    {"quantised", {{.bits = 4, .balanced = true}, {.bits = 8, .group = 32}, {.bits = 4, .group = 64}, {.bits = 8}},
     2, 64, 64, 4, 2, 16, .experts = 2, .chosen = 2, .length = 14, .wanted = 14},
    /* The wanted positions lie on both sides of the end of the first span of keys. In a last layer only those attend,
     * so one layer keeps these quick under an emulator. */
    {"long", ALL(.stored = FLOAT32), 1, 5, 3, 2, 1, 6, .length = 1034, .wanted = 16},
    {"long_sliding", ALL(.stored = FLOAT32), 1, 5, 3, 1, 1, 6, .window = 20, .length = 1050, .wanted = 30},
};

static struct matrix next_matrix(const struct design *d, long experts, long outputs, long inputs) {
    static long made;
    return make_matrix(d->schemes[made++ % COUNT(d->schemes)], experts, outputs, inputs).packed;
}

static struct norm make_norm(const struct design *d, long size) {
    struct norm norm = {.weight = random_floats(size, .5, 1.5), .epsilon = 1e-5};
    if (d->layer_norms) norm.bias = random_floats(size, -.5, .5);
    return norm;
}

/* One statement draws at a time, since compilers differ in the order that they work out an initialiser. */
static struct layer make_layer(const struct design *d, long index) {
    const long experts = d->experts ? d->experts : 1;
    struct layer l = {
        .rotation = index, .slides = d->window && !index, .ordinal = d->window ? 0 : index,
        .chosen = d->experts ? d->chosen : 1};
    l.query = next_matrix(d, 1, d->heads * d->head_size, d->width);
    l.key = next_matrix(d, 1, d->groups * d->head_size, d->width);
    l.value = next_matrix(d, 1, d->groups * d->head_size, d->width);
    l.out = next_matrix(d, 1, d->width, d->heads * d->head_size);
    l.up = next_matrix(d, experts, d->inner, d->width);
    l.down = next_matrix(d, experts, d->width, d->inner);
    l.attention_norm = make_norm(d, d->width);
    if (d->experts) l.router = next_matrix(d, 1, experts, d->width);
    if (!d->layer_norms) l.gate = next_matrix(d, experts, d->inner, d->width), l.mlp_norm = make_norm(d, d->width);
    if (d->all_norms) {
        l.query_norm = make_norm(d, d->head_size), l.key_norm = make_norm(d, d->head_size);
        l.attention_out_norm = make_norm(d, d->width), l.mlp_out_norm = make_norm(d, d->width);
    }
    return l;
}

static struct model make_model(const struct design *d) {
    struct layer *layers = NEW(struct layer, d->depth);
    struct rotation *rotations = NEW(struct rotation, d->depth);
    for (long i = 0; i < d->depth; i++) {
        const long pairs = d->head_size / 2 - i;
        double *rates = NEW(double, pairs);
        for (long pair = 0; pair < pairs; pair++) rates[pair] = pow(1e4, -1. * pair / pairs);
        layers[i] = make_layer(d, i), rotations[i] = (struct rotation){rates, pairs, i, 1 + .25 * i};
    }
    struct model m = {
        .layers = layers, .rotations = rotations, .depth = d->depth, .sliding_depth = d->window > 0,
        .rotation_count = d->depth, .heads = d->heads, .groups = d->groups, .head_size = d->head_size,
        .activation = d->layer_norms ? GELU : SILU, .parallel = d->layer_norms,
        .window = d->window, .renormalise = d->chosen < d->experts,
        .attention_scale = 1 / sqrt(d->head_size), .embedding_scale = sqrt(d->width), .residual_scale = .75};
    m.embedding = m.head = next_matrix(d, 1, VOCABULARY, d->width);
    m.norm = make_norm(d, d->width);
    return m;
}

struct row {
    long *tokens, length, wanted, cached;
    float *logits; /* [wanted, VOCABULARY], from the run of the whole row. */
    char *blocks[2][32];
};

/* As cache.py does it, but a sliding block goes as soon as it may, and a new block is full of NaN. */
static struct segment make_room(const struct model *m, struct row *row, long count) {
    const long unwanted = row->length - row->wanted, end = row->cached + count;
    struct segment segment = {
        .block_tokens = {BLOCK_TOKENS, CHUNK}, .cached = row->cached, .count = count,
        .wanted = end > unwanted ? MIN(count, end - unwanted) : 0};
    for (int slides = 0; slides < 2; slides++) {
        const long depth = slides ? m->sliding_depth : m->depth - m->sliding_depth;
        const long tokens = segment.block_tokens[slides];
        const long bytes = tokens * depth * m->groups * (2 + 2 * m->head_size) * sizeof(uint16_t);
        const long held = depth ? CEIL(end, tokens) : 0;
        char **table = NEW(char *, held);
        for (long i = 0; i < held; i++) {
            if (!row->blocks[slides][i]) row->blocks[slides][i] = exactly(bytes + SPARE_BYTES);
            table[i] = slides && (i + 1) * tokens <= row->cached - m->window ? NULL : row->blocks[slides][i];
        }
        segment.blocks[slides] = table;
    }
    return segment;
}

static void restart(struct row *row) { row->cached = 0, memset(row->blocks, 0, sizeof row->blocks); }

/* One pass, of `counts` more tokens of each row. A row's first logits are kept, and later ones are held to them. */
static void run(struct pool *pool, const struct model *m, struct row *rows, const long *counts, bool first) {
    struct pass pass = {0};
    for (int i = 0; i < ROWS; i++) pass.segment_count += counts[i] > 0, pass.count += counts[i];
    struct segment *segment = NEW(struct segment, pass.segment_count);
    long *tokens = NEW(long, pass.count);
    float *kept[pass.count];
    pass.segments = segment, pass.tokens = tokens;
    for (int i = 0; i < ROWS; i++) {
        if (!counts[i]) continue;
        struct row *row = rows + i;
        *segment = make_room(m, row, counts[i]);
        for (long j = 0; j < counts[i]; j++) *tokens++ = row->tokens[row->cached++];
        for (long position = row->cached - segment++->wanted; position < row->cached; position++)
            kept[pass.wanted++] = row->logits + (position - row->length + row->wanted) * VOCABULARY;
    }
    const long panels = m->head.panels;
    uint8_t *needed = NEW(uint8_t, pass.wanted * panels);
    for (long i = 0; i < pass.wanted * panels; i++) needed[i] = first || i % 5 != 3;
    pass.needed = first ? NULL : needed, pass.logits = NEW(float, pass.wanted * panels * set->panel);
    EXPECT(set->decode(pool, m, &pass), "decode found no memory");

    for (long i = 0; i < pass.wanted; i++) {
        const float *logits = pass.logits + i * panels * set->panel;
        if (first) memcpy(kept[i], logits, sizeof(float[VOCABULARY]));
        for (long id = 0; id < VOCABULARY; id++) {
            const float right = needed[i * panels + id / set->panel] ? kept[i][id] : 0;
            EXPECT(logits[id] == right, "in a pass of %ld, %ld and %ld tokens, logit %ld of row %ld is %.9g, not %.9g",
                   counts[0], counts[1], counts[2], id, i, logits[id], right);
        }
    }
}

/* The first row's wanted positions again, a token at a time. The cache is rewound, so it holds tokens to come. */
static void run_in_steps(const struct model *m, struct row *rows) {
    rows->cached = rows->length - rows->wanted;
    while (rows->cached < rows->length) run(three_threads, m, rows, (long[ROWS]){1}, false);
}

/* All the rows again, together, in chunks of any size. Those of wanted positions are small, like drafts. */
static void run_in_chunks(const struct model *m, struct row *rows) {
    restart(rows);
    while (rows->cached < rows->length) {
        long counts[ROWS];
        for (int i = 0; i < ROWS; i++) {
            /* A short row starts again when it ends, so that the first always has company. */
            if (rows[i].cached == rows[i].length) restart(rows + i);
            const long left = rows[i].length - rows[i].cached, unwanted = left - rows[i].wanted;
            const long drawn = between(1, unwanted > 0 ? MIN(unwanted + 1, 150) : 7);
            counts[i] = MIN(drawn, left);
        }
        run(three_threads, m, rows, counts, false);
    }
}

static void print(const char *name, const char *part, const float *values, long count) {
    printf("%s.%s", name, part);
    for (long i = 0; i < count; i++) printf(" %.7g", values[i]);
    puts("");
}

/* As calibration.py does it: one layer, from hidden states to hidden states. */
static void calibrate(const char *name, struct model m) {
    enum { TOKENS = 15 };
    struct layer *l = memcpy(NEW(struct layer, 1), m.layers, sizeof *l);
    m.layers = l, m.depth = 1, m.sliding_depth = l->slides = 0;
    struct matrix *measured[] = {&l->query, &l->out, &l->up, &l->down};
    const char *parts[] = {"query_squares", "out_squares", "up_squares", "down_squares"};
    for (int i = 0; i < COUNT(measured); i++) measured[i]->squares = random_floats(measured[i]->inputs, 0, 0);

    struct segment *segments = NEW(struct segment, 2);
    for (int i = 0; i < 2; i++) segments[i] = make_room(&m, &(struct row){.length = TOKENS, .wanted = TOKENS}, TOKENS);
    const long each = TOKENS * m.embedding.inputs;
    float *both = random_floats(2 * each, -1, 1), *second = memcpy(NEW(float, each), both + each, each * sizeof *both);
    struct pass pass = {.segments = segments, .hidden = both, .segment_count = 2, .count = 2 * TOKENS};
    EXPECT(set->decode(three_threads, &m, &pass), "decode found no memory");
    print(name, "hidden", both, 2 * each);
    for (int i = 0; i < COUNT(measured); i++) print(name, parts[i], measured[i]->squares, measured[i]->inputs);

    pass = (struct pass){.segments = segments, .hidden = second, .segment_count = 1, .count = TOKENS};
    EXPECT(set->decode(one_thread, &m, &pass), "decode found no memory");
    EXPECT(!memcmp(second, both + each, each * sizeof *both), "a row's hidden states differ when it runs alone");
}

void check_decoder(void) {
    for (const struct design *d = DESIGNS; d < DESIGNS + COUNT(DESIGNS); d++) {
        snprintf(subject, sizeof subject, "the %s model", d->name);
        const struct model m = make_model(d);
        struct row rows[ROWS] = {
            {.length = d->length, .wanted = d->wanted}, {.length = 5, .wanted = 5}, {.length = 3, .wanted = 1}};
        for (int i = 0; i < ROWS; i++) {
            rows[i].tokens = NEW(long, rows[i].length), rows[i].logits = NEW(float, rows[i].wanted * VOCABULARY);
            for (long j = 0; j < rows[i].length; j++) rows[i].tokens[j] = between(0, VOCABULARY - 1);
            long counts[ROWS] = {0};
            counts[i] = rows[i].length;
            run(one_thread, &m, rows, counts, true);
        }
        print(d->name, "logits", rows->logits, rows->wanted * VOCABULARY);
        run_in_steps(&m, rows);
        run_in_chunks(&m, rows);
        if (d->calibrates) calibrate(d->name, m);
    }
}
