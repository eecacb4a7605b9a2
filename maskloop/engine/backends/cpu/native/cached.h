/* The decoder's attention, from `normed` to `branch`, over the rows' caches.
 *
 * A block of a cache is [pages, layers, groups] of attention.h's pages, so a short row touches only the start of its
 * block. The layers that slide have blocks of their own, and those that have left the window may be gone. */

/* Keys are taken in spans of this many, each with a softmax of its own, and the spans are merged in order. So threads
 * can share a long row that has few key heads, and the result is the same to the bit as if one thread had taken it. */
#define SPAN (16 * CHUNK)

INLINE char *find_page(const struct state *s, const struct segment *segment, long group, long position) {
    const struct model *m = s->model;
    const long slides = s->layer->slides, tokens = segment->block_tokens[slides];
    const long depth = slides ? m->sliding_depth : m->depth - m->sliding_depth;
    const long index = (position % tokens / CHUNK * depth + s->layer->ordinal) * m->groups + group;
    return segment->blocks[slides][position / tokens] + index * page_bytes(m->head_size, m->head_size);
}

/* A token's cosines and then its sines, for one of the model's rotations. */
INLINE float *turns_of(const struct state *s, long row, long rotation) {
    return s->turns + row * s->widths.turns + rotation * s->model->head_size;
}

INLINE void turn_pairs(float *restrict head, const float *restrict turns, long pairs, const int step, long apart) {
    for (long i = 0; i < pairs; i++) {
        const float first = head[i * step], second = head[i * step + apart];
        head[i * step] = first * turns[i] - second * turns[pairs + i];
        head[i * step + apart] = first * turns[pairs + i] + second * turns[i];
    }
}

/* One head's norm, if the model has it, and its rotary embedding. */
static void turn(const struct state *s, const struct norm *norm, long row, float *head) {
    if (norm->weight) apply_norm(norm, head, head, s->model->head_size);
    const struct rotation *rotation = &s->model->rotations[s->layer->rotation];
    const float *turns = turns_of(s, row, s->layer->rotation);
    if (rotation->traditional) turn_pairs(head, turns, rotation->pairs, 2, 1);
    else turn_pairs(head, turns, rotation->pairs, 1, rotation->pairs);
}

enum { QUERY, KEY, VALUE };

struct projection {
    const struct state *state;
    struct product products[3];
};

/* The columns in a task: the fewest that are both whole heads and whole panels. */
INLINE long projected_columns(const struct model *m) {
    long columns = m->head_size;
    while (columns % PANEL) columns += m->head_size;
    return columns;
}

INLINE long projection_tasks(const struct model *m, const struct layer *l) {
    return CEIL(l->query.outputs, projected_columns(m)) + 2 * CEIL(l->key.outputs, projected_columns(m));
}

/* Some heads of the queries, the keys or the values, taken all the way to where attention reads them. */
static void project_heads(const void *job, long task) {
    const struct state *s = ((const struct projection *)job)->state;
    const struct product *p = ((const struct projection *)job)->products;
    const long size = s->model->head_size, columns = projected_columns(s->model);
    int part = QUERY;
    for (; task >= CEIL(p->matrix->outputs, columns); p++, part++) task -= CEIL(p->matrix->outputs, columns);
    const long first = task * columns, last = MIN(first + columns, p->matrix->outputs);

    for (long column = first; column < last; column += PANEL) multiply_rows(p, column / PANEL, route_of(p, 0));
    for (long column = first; column < last; column += size) {
        for (long row = 0; row < s->rows; row++) {
            float *head = p->y + row * p->y_stride + column;
            if (part != VALUE) turn(s, part == QUERY ? &s->layer->query_norm : &s->layer->key_norm, row, head);
            if (part == QUERY) continue;
            const struct place at = s->places[row];
            const struct page page = page_at(find_page(s, at.segment, column / size, at.position), size);
            (part == KEY ? put_key : put_value)(page, at.position % CHUNK, head, size);
        }
    }
}

static void project(const struct state *s) {
    const struct layer *l = s->layer;
    struct projection p = {s, {
        {.matrix = &l->query, .y = s->queries, .y_stride = s->widths.queries},
        {.matrix = &l->key, .y = s->keys, .y_stride = s->widths.keys},
        {.matrix = &l->value, .y = s->values, .y_stride = s->widths.keys}}};
    prepare_normed(s, p.products, 3, NULL, s->rows);
    pool_expect(s->pool, l->out.weights, l->out.panel_bytes, l->out.panels);
    pool_run(s->pool, project_heads, &p, projection_tasks(s->model, l));
}

/* One query's softmax over some of its keys is [PARTIAL_HEAD + head_size] floats: its peak, its total, and its sums. */
#define PARTIAL_HEAD 2

/* Merges another span into a partial result. One that has seen no key changes nothing, to the bit. There is one copy of
 * this code, since a compiler may fuse its products differently in each. */
__attribute__((noinline)) static void merge(float *partial, float peak, float total, const float *sums, long size) {
    const float higher = MAX(partial[0], peak);
    const floats fades = exponential((floats){partial[0] - higher, peak - higher});
    partial[0] = higher, partial[1] = partial[1] * fades[0] + total * fades[1];
    for (long d = 0; d < size; d++)
        partial[PARTIAL_HEAD + d] = partial[PARTIAL_HEAD + d] * fades[0] + sums[d] * fades[1];
}

INLINE void clear_partials(float *partials, long count, long size) {
    memset(partials, 0, count * (PARTIAL_HEAD + size) * sizeof(float));
    for (long i = 0; i < count; i++) partials[i * (PARTIAL_HEAD + size)] = -FLT_MAX;
}

INLINE void finish(const struct state *s, const float *partial, long row, long head) {
    float *target = s->mixed + row * s->widths.queries + head * s->model->head_size;
    const float share = 1 / partial[1];
    for (long d = 0; d < s->model->head_size; d++) target[d] = partial[PARTIAL_HEAD + d] * share;
}

/* The positions of a segment that go on to attention, and the parts that each group's queries are cut into. */
INLINE long asking(const struct state *s, const struct segment *segment) {
    return s->last ? segment->wanted : segment->count;
}

INLINE long parts_of(const struct state *s, const struct segment *segment) {
    return count_parts(asking(s, segment) * (s->model->heads / s->model->groups));
}

/* The spans that each row's keys are split into, or 1 if there are tasks enough for the threads without that. */
static long count_splits(const struct state *s) {
    long longest = 0;
    for (const struct segment *each = s->pass->segments; each < s->pass->segments + s->pass->segment_count; each++) {
        if (each->count * (s->model->heads / s->model->groups) > TILE_ROWS) return 1;
        longest = MAX(longest, each->cached + each->count);
    }
    return s->pass->segment_count * s->model->groups < 4 * pool_threads(s->pool) ? CEIL(longest, SPAN) : 1;
}

struct attending {
    const struct state *state;
    long parts, splits; /* `parts` is for each group, over all the segments. */
};

static void absorb_span(const struct state *s, struct softmax *soft, const struct segment *segment, long group,
                        long span) {
    const long first = MAX(span * SPAN, soft->oldest[0] / CHUNK * CHUNK), end = soft->end[soft->rows - 1];
    start_softmax(soft);
    for (long start = first; start < MIN(end, (span + 1) * SPAN); start += CHUNK) {
        const char *next = start + CHUNK < end ? find_page(s, segment, group, start + CHUNK) : NULL;
        absorb(soft, page_at(find_page(s, segment, group, start), soft->key_size), start, next);
    }
}

static void attend_part(const void *job, long task) {
    const struct attending *a = job;
    const struct state *s = a->state;
    const struct model *m = s->model;
    const struct segment *segment = s->pass->segments;
    long source = 0, target = 0; /* The segment's first row among the queries, and in the output. */
    /* Groups come first, so that every thread's share has some of each row, long or short. */
    const long split = task % a->splits, group = task / a->splits / a->parts;
    long part = task / a->splits % a->parts;
    for (; part >= parts_of(s, segment); segment++)
        part -= parts_of(s, segment), source += segment->count, target += asking(s, segment);
    const long skipped = segment->count - asking(s, segment), size = m->head_size, sharing = m->heads / m->groups;
    const long queries = asking(s, segment) * sharing, parts = parts_of(s, segment), first = queries * part / parts;

    SOFTMAX(soft, queries * (part + 1) / parts - first, size, size);
    long heads[QUERIES], targets[QUERIES];
    for (long row = 0; row < soft.rows; row++) {
        const long position = skipped + (first + row) / sharing, end = segment->cached + position + 1;
        heads[row] = group * sharing + (first + row) % sharing, targets[row] = target + position - skipped;
        const float *query = s->queries + (source + position) * s->widths.queries + heads[row] * size;
        put_query(&soft, row, query, m->attention_scale, s->layer->slides ? MAX(end - m->window, 0) : 0, end);
    }

    float partials[soft.rows][PARTIAL_HEAD + size];
    clear_partials(*partials, soft.rows, size);
    const long spans = a->splits > 1 ? split + 1 : CEIL(soft.end[soft.rows - 1], SPAN);
    for (long span = a->splits > 1 ? split : soft.oldest[0] / SPAN; span < spans; span++) {
        absorb_span(s, &soft, segment, group, span);
        for (long row = 0; row < soft.rows; row++)
            merge(partials[row], soft.peak[row], summed(soft.total[row])[0], soft.out + row * soft.width, size);
    }
    for (long row = 0; row < soft.rows; row++) {
        const long index = (targets[row] * m->heads + heads[row]) * a->splits + split;
        if (a->splits > 1) memcpy(s->partials + index * (PARTIAL_HEAD + size), partials[row], sizeof *partials);
        else finish(s, partials[row], targets[row], heads[row]);
    }
}

static void merge_splits(const void *job, long task) {
    const struct attending *a = job;
    const struct model *m = a->state->model;
    float merged[PARTIAL_HEAD + m->head_size];
    clear_partials(merged, 1, m->head_size);
    for (long split = 0; split < a->splits; split++) {
        const float *partial = a->state->partials + (task * a->splits + split) * (PARTIAL_HEAD + m->head_size);
        merge(merged, partial[0], partial[1], partial + PARTIAL_HEAD, m->head_size);
    }
    finish(a->state, merged, task / m->heads, task % m->heads);
}

static void attend(const struct state *s) {
    const struct layer *l = s->layer;
    struct attending a = {s, 0, l->slides ? 1 : count_splits(s)};
    for (long i = 0; i < s->pass->segment_count; i++) a.parts += parts_of(s, &s->pass->segments[i]);
    pool_run(s->pool, attend_part, &a, s->model->groups * a.parts * a.splits);
    if (a.splits > 1) pool_run(s->pool, merge_splits, &a, s->rows * s->model->heads);

    const struct product out = {
        .matrix = &l->out, .y = s->branch, .y_stride = s->widths.hidden,
        .inputs = prepare(s->pool, &l->out, s->mixed, s->widths.queries, NULL, s->rows, s->pieces[0])};
    const struct matrix *next = l->router.weights ? &l->router : &l->up;
    pool_expect(s->pool, next->weights, next->panel_bytes, next->panels);
    pool_run(s->pool, multiply, &out, l->out.panels);
}
