/* What a pass of the decoder holds while it runs, and the norms that lie between its parts. */

/* Where a token of a pass belongs. */
struct place {
    const struct segment *segment;
    long position;
};

/* One of the experts that a token goes to. */
struct choice {
    long expert, row; /* `row` is its place among the rows that are sorted by expert. */
    float weight;
};

/* The floats in a row of each array. */
struct widths {
    long hidden, queries, keys, mixed, turns, votes;
};

struct state {
    struct pool *pool;
    const struct model *model;
    const struct layer *layer;
    const struct pass *pass;
    struct widths widths;
    long rows; /* All the tokens; but after the last layer's keys and values, only the wanted ones. */
    bool last;
    struct place *places;
    float *hidden, *normed, *queries, *keys, *values, *turns;
    float *mixed;  /* Attention's result, and then the MLP's inner layer. */
    float *branch; /* What attention or the MLP adds to `hidden`. */
    char *pieces[3];
    /* For a mixture, where a token has a row of `mixed` and of `expert_outputs` for each of its choices. */
    float *votes, *expert_outputs;
    struct choice *choices;
    long *order;
    /* For attention that is split by its keys. */
    float *partials;
};

INLINE void *carve(char *work, long *used, long bytes) {
    const long start = *used;
    *used += WHOLE(bytes, LINE_BYTES);
    return work ? work + start : NULL;
}

/* Places the arrays in `work`, unless that is NULL. Returns their bytes. */
static long lay_out(struct state *s, char *work) {
    const struct model *m = s->model;
    struct widths *w = &s->widths;
    *w = (struct widths){
        .hidden = WHOLE(m->embedding.inputs, PANEL), .queries = WHOLE(m->heads * m->head_size, PANEL),
        .keys = WHOLE(m->groups * m->head_size, PANEL), .turns = m->rotation_count * m->head_size};
    long chosen = 1, pieces[3] = {input_bytes(&m->head)};
    for (const struct layer *l = m->layers; l < m->layers + m->depth; l++) {
        chosen = MAX(chosen, l->chosen);
        w->mixed = MAX(w->mixed, l->up.panels * PANEL), w->votes = MAX(w->votes, l->router.panels * PANEL);
        const long bytes[][3] = {
            {input_bytes(&l->query), input_bytes(&l->key), input_bytes(&l->value)},
            {l->chosen * input_bytes(&l->up), l->chosen * input_bytes(&l->gate)},
            {input_bytes(&l->out), input_bytes(&l->router), l->chosen * input_bytes(&l->down)}};
        for (int i = 0; i < 9; i++) pieces[i % 3] = MAX(pieces[i % 3], bytes[i / 3][i % 3]);
    }

    long used = 0;
#define CARVE(array, count) s->array = carve(work, &used, s->rows * (count) * sizeof *s->array)
    CARVE(places, 1), CARVE(hidden, w->hidden), CARVE(normed, w->hidden), CARVE(branch, w->hidden);
    CARVE(queries, w->queries), CARVE(keys, w->keys), CARVE(values, w->keys), CARVE(turns, w->turns);
    CARVE(mixed, MAX(w->queries, chosen * w->mixed));
    for (int i = 0; i < 3; i++) CARVE(pieces[i], pieces[i]);
    if (w->votes) {
        CARVE(votes, w->votes), CARVE(expert_outputs, chosen * w->hidden);
        CARVE(choices, chosen), CARVE(order, chosen);
    }
#undef CARVE
    return used;
}

static long token_bytes(const struct model *m) { return lay_out(&(struct state){.model = m, .rows = 1}, NULL); }

/* The inputs of up to three matrices that all read `normed`. Those that take the same form share it. */
static void prepare_normed(const struct state *s, struct product *products, int count, const long *order, long rows) {
    for (int i = 0; i < count; i++) {
        const struct matrix *m = products[i].matrix;
        int same = 0;
        while (!take_same_inputs(products[same].matrix, m)) same++;
        if (same < i) products[i].inputs = products[same].inputs;
        else products[i].inputs = prepare(s->pool, m, s->normed, s->widths.hidden, order, rows, s->pieces[i]);
    }
}

/* `target` may be x. */
static void apply_norm(const struct norm *norm, const float *x, float *target, long count) {
    float mean = 0;
    for (long i = 0; norm->bias && i < count; i++) mean += x[i];
    mean /= count;
    const float factor = 1 / sqrtf(sum_of_squares(x, count, mean) / count + (float)norm->epsilon);
    for (long i = 0; i < count; i++) target[i] = (x[i] - mean) * factor * norm->weight[i];
    for (long i = 0; norm->bias && i < count; i++) target[i] += norm->bias[i];
}

/* Between two parts of the model: `branch` joins `hidden`, which then gives `normed`. */
struct junction {
    const struct state *state;
    const struct norm *out_norm; /* Of the branch. NULL before the first layer, where there is no branch. */
    const struct norm *norm;
    bool parallel; /* `normed` is made without the branch. */
};

static void join_rows(const void *job, long task) {
    const struct junction *j = job;
    const struct state *s = j->state;
    const long width = s->model->embedding.inputs, each = CEIL(TASK_FLOATS, width);
    const float scale = s->model->residual_scale;
    for (long row = task * each; row < MIN(s->rows, (task + 1) * each); row++) {
        const long start = row * s->widths.hidden;
        float *restrict hidden = s->hidden + start, *restrict branch = s->branch + start;
        if (j->parallel) apply_norm(j->norm, hidden, s->normed + start, width);
        if (j->out_norm && j->out_norm->weight) apply_norm(j->out_norm, branch, branch, width);
        for (long i = 0; j->out_norm && i < width; i++) hidden[i] += branch[i] * scale;
        if (!j->parallel) apply_norm(j->norm, hidden, s->normed + start, width);
    }
}

static void join(const struct state *s, const struct norm *out_norm, const struct norm *norm, bool parallel) {
    const struct junction j = {s, out_norm, norm, parallel};
    pool_run(s->pool, join_rows, &j, CEIL(s->rows, CEIL(TASK_FLOATS, s->model->embedding.inputs)));
}
