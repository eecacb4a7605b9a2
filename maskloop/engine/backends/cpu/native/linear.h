/* y = x W^T for a whole matrix, or for a mixture's experts. A task is one panel of one expert. */

/* How far ahead of a tile its weights are fetched. */
#define PREFETCH_BYTES 4096
/* Rows that pass over a panel together. Their sums are on the stack. */
#define BLOCK_ROWS 192
/* The weights that all those rows meet before they go on, so that they are still in the first-level cache. */
#define BLOCK_BYTES 4096

/* The first tile keeps the floats that it makes of a chunk of weights, for the other tiles. */
static void share_widening(struct tile t, long inputs, const char *x, floats sums[][2], long rows) {
    floats kept[CHUNK][2] ALIGNED;
    struct tile rest = {.weights = (const char *)kept, .format = FLOAT32, .jump = t.jump, .y_stride = PANEL};
    for (t.x = x, t.y = (float *)sums, t.kept = *kept; t.first < inputs; t.first += CHUNK) {
        t.last = MIN(t.first + CHUNK, inputs);
        if (t.format == BFLOAT16) float_tile(&t, TILE_ROWS, BFLOAT16, true);
        else float_tile(&t, TILE_ROWS, FLOAT16, true);
        rest.last = t.last - t.first, rest.ahead = t.ahead;
        const char *pieces = x + t.first / CHUNK * t.x_stride + TILE_ROWS * sizeof(struct float_piece);
        run_tiles(&rest, pieces, (float *)sums[TILE_ROWS], rows - TILE_ROWS);
        t.ahead = rest.ahead;
    }
}

/* One panel's outputs, for up to BLOCK_ROWS rows from `first` on. Panels are counted on through the experts. */
static void multiply_panel(const struct matrix *m, long panel, struct inputs inputs, long first, long rows,
                           floats sums[][2]) {
    for (long i = 0; i < rows; i++)
        for (int j = 0; j < 2; j++) sums[i][j] = m->bias ? ((const floats *)m->bias)[2 * panel + j] : (floats){0};

    /* Every tile fetches its part of the weights to come, so the stream runs for as long as the arithmetic. */
    const char *weights = m->weights + panel * m->panel_bytes, *x = inputs.pieces + first * piece_bytes(m->format);
    struct tile t = {
        .matrix = m, .weights = weights, .format = m->format, .ahead = weights + PREFETCH_BYTES,
        .jump = m->panel_bytes * CHUNK / (m->inputs * CEIL(rows, TILE_ROWS)),
        .x_stride = inputs.rows * piece_bytes(m->format), .y_stride = PANEL, .stride = sizeof(word[PANEL])};
    if (rows > TILE_ROWS && (m->format == BFLOAT16 || m->format == FLOAT16))
        return share_widening(t, m->inputs, x, sums, rows);
    const long step = rows <= TILE_ROWS ? m->inputs : WHOLE(BLOCK_BYTES * 8 / (PANEL * BITS(m->format)), CHUNK);
    for (; t.first < m->inputs; t.first += step) {
        t.last = MIN(t.first + step, m->inputs);
        run_tiles(&t, x, (float *)sums, rows);
    }
    for (long i = 0; m->scales && i < rows; i++)
        for (int j = 0; j < 2; j++) sums[i][j] *= ((const floats *)m->scales)[2 * panel + j];
}

struct product {
    const struct matrix *matrix;
    struct inputs inputs;
    const struct route *routes; /* NULL if all the rows go to the only expert. */
    float *y;                   /* [rows, y_stride] */
    const uint8_t *needed;      /* [rows, needed_stride]: the panels to compute, or NULL for all. Others get zeros. */
    long y_stride, needed_stride;
};

INLINE struct route route_of(const struct product *p, long task) {
    return p->routes ? p->routes[task / p->matrix->panels] : (struct route){0, 0, p->inputs.rows};
}

static void multiply_rows(const struct product *p, long panel, struct route route) {
    floats sums[BLOCK_ROWS][2] ALIGNED;
    for (long first = route.first, rows; (rows = MIN(BLOCK_ROWS, route.last - first)); first += rows) {
        multiply_panel(p->matrix, route.expert * p->matrix->panels + panel, p->inputs, first, rows, sums);
        for (long i = 0; i < rows; i++) memcpy(p->y + (first + i) * p->y_stride + panel * PANEL, sums[i], sizeof *sums);
    }
}

static void multiply(const void *job, long task) {
    const struct product *p = job;
    const struct route route = route_of(p, task);
    const long panel = task % p->matrix->panels;
    for (long first = route.first, last; first < route.last; first = last + 1) {
        last = first;
        while (last < route.last && (!p->needed || p->needed[last * p->needed_stride + panel])) last++;
        if (last > first) multiply_rows(p, panel, (struct route){route.expert, first, last});
        if (last < route.last) memset(p->y + last * p->y_stride + panel * PANEL, 0, sizeof(float[PANEL]));
    }
}

static bool linear(struct pool *pool, const struct matrix *m, const struct linear *job) {
    void *memory = allocate(job->rows * input_bytes(m));
    if (!memory) return false;
    const struct product p = {
        .matrix = m, .inputs = prepare(pool, m, job->x, m->inputs, job->order, job->rows, line_start(memory)),
        .routes = job->routes, .y = job->y, .y_stride = m->panels * PANEL, .needed = job->needed};
    pool_run(pool, multiply, &p, (job->routes ? job->route_count : 1) * m->panels);
    free(memory);
    return true;
}
