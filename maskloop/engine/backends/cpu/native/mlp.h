/* The decoder's feed-forward part, from `normed` to `branch`. In a mixture, the rows are sorted by expert, so that each
 * expert's weights are read once for all its rows. */

/* GELU is in its tanh form. */
INLINE floats activate(floats x, long activation) {
    if (activation == SILU) return x * sigmoid(x);
    return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
}

static void activate_some(const void *job, long task) {
    const struct activating *a = job;
    const long end = MIN(a->count, (task + 1) * TASK_FLOATS);
    long i = task * TASK_FLOATS;
    for (; i + LANES <= end; i += LANES) *(floats *)(a->y + i) = activate(*(const floats *)(a->x + i), a->activation);
    for (; i < end; i++) a->y[i] = activate(splat(a->x[i]), a->activation)[0];
}

static void activate_all(struct pool *pool, const struct activating *a) {
    pool_run(pool, activate_some, a, CEIL(a->count, TASK_FLOATS));
}

struct widening {
    const struct state *state;
    struct product products[2]; /* Up, and then the gate if there is one. */
};

/* One panel of one expert's inner layer. */
static void inner_panel(const void *job, long task) {
    const struct state *s = ((const struct widening *)job)->state;
    const struct product *up = ((const struct widening *)job)->products, *gate = up + 1;
    const struct route route = route_of(up, task);
    const long column = task % up->matrix->panels, panel = route.expert * up->matrix->panels + column;
    const bool gated = gate->matrix->weights;
    floats ups[BLOCK_ROWS][2] ALIGNED, gates[BLOCK_ROWS][2] ALIGNED;
    for (long first = route.first, rows; (rows = MIN(BLOCK_ROWS, route.last - first)); first += rows) {
        multiply_panel(up->matrix, panel, up->inputs, first, rows, ups);
        if (gated) multiply_panel(gate->matrix, panel, gate->inputs, first, rows, gates);
        for (long i = 0; i < rows; i++) {
            floats *target = (floats *)(s->mixed + (first + i) * s->widths.mixed) + 2 * column;
            for (int j = 0; j < 2; j++) {
                if (gated) target[j] = activate(gates[i][j], s->model->activation) * ups[i][j];
                else target[j] = activate(ups[i][j], s->model->activation);
            }
        }
    }
}

/* The experts with the highest votes, weighted by a softmax. Even votes of NaN choose different ones. */
static void choose_experts(const void *job, long row) {
    const struct state *s = job;
    const long experts = s->layer->router.outputs, chosen = s->layer->chosen;
    const float *votes = s->votes + row * s->widths.votes;
    struct choice *choices = s->choices + row * chosen;
    bool taken[experts];
    memset(taken, 0, sizeof taken);
    for (long i = 0; i < chosen; i++) {
        long best = -1;
        for (long expert = 0; expert < experts; expert++)
            if (!taken[expert] && (best < 0 || votes[expert] > votes[best])) best = expert;
        choices[i].expert = best, taken[best] = true;
    }
    const float peak = votes[choices->expert];
    float total = 0;
    for (long expert = 0; expert < experts; expert++)
        if (taken[expert] || !s->model->renormalise) total += expf(votes[expert] - peak);
    for (long i = 0; i < chosen; i++) choices[i].weight = expf(votes[choices[i].expert] - peak) / total;
}

/* Fills `choices` and `order`, and a route for each expert that has rows. Returns how many those are. */
static long route_rows(const struct state *s, struct route *routes) {
    const struct layer *l = s->layer;
    struct product vote = {.matrix = &l->router, .y = s->votes, .y_stride = s->widths.votes};
    vote.inputs = prepare(s->pool, &l->router, s->normed, s->widths.hidden, NULL, s->rows, s->pieces[1]);
    pool_run(s->pool, multiply, &vote, l->router.panels);
    pool_run(s->pool, choose_experts, s, s->rows);

    long next[l->router.outputs], count = 0;
    memset(next, 0, sizeof next);
    for (long i = 0; i < s->rows * l->chosen; i++) next[s->choices[i].expert]++;
    for (long expert = 0, first = 0; expert < l->router.outputs; expert++) {
        const long last = first + next[expert];
        if (last > first) routes[count++] = (struct route){expert, first, last};
        next[expert] = first, first = last;
    }
    for (long i = 0; i < s->rows * l->chosen; i++) {
        s->choices[i].row = next[s->choices[i].expert]++;
        s->order[s->choices[i].row] = i / l->chosen;
    }
    return count;
}

static void add_experts(const void *job, long row) {
    const struct state *s = job;
    const long width = s->widths.hidden, chosen = s->layer->chosen;
    floats *target = memset(s->branch + row * width, 0, width * sizeof(float));
    for (const struct choice *choice = s->choices + row * chosen; choice < s->choices + (row + 1) * chosen; choice++)
        for (long i = 0; i < width / LANES; i++)
            target[i] += ((const floats *)(s->expert_outputs + choice->row * width))[i] * choice->weight;
}

static void feed_forward(const struct state *s) {
    const struct layer *l = s->layer;
    const bool routed = l->router.weights;
    const long rows = s->rows * l->chosen;
    struct route routes[l->up.experts];
    routes[0] = (struct route){0, 0, rows};
    const long count = routed ? route_rows(s, routes) : 1;

    struct widening inner = {s, {{.matrix = &l->up, .routes = routes}, {.matrix = &l->gate}}};
    prepare_normed(s, inner.products, l->gate.weights ? 2 : 1, routed ? s->order : NULL, rows);
    if (!routed) pool_expect(s->pool, l->down.weights, l->down.panel_bytes, l->down.panels);
    pool_run(s->pool, inner_panel, &inner, count * l->up.panels);

    const struct product down = {
        .matrix = &l->down, .routes = routes, .y = routed ? s->expert_outputs : s->branch, .y_stride = s->widths.hidden,
        .inputs = prepare(s->pool, &l->down, s->mixed, s->widths.mixed, NULL, rows, s->pieces[2])};
    /* A layer's query, key and value matrices lie one after another. */
    const long panels = projected_columns(s->model) / PANEL, tasks = projection_tasks(s->model, l);
    if (!s->last) pool_expect(s->pool, l[1].query.weights, l[1].query.panel_bytes * panels, tasks);
    pool_run(s->pool, multiply, &down, count * l->down.panels);
    if (routed) pool_run(s->pool, add_experts, s, s->rows);
}
