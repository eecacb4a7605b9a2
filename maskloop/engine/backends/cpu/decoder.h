/* A whole pass of a Llama-like model, for one instruction set. See kernel.c for the macros.
 *
 * Each function that takes a job is one loop of the pool, and `decode` at the end is the pass.
 *
 * A block of a row's cache is [pages, layers, groups, 2, page_tokens * head_size]: the keys and then the
 * values, as attention.h takes them. So a short row touches only the start of its block. */

/* The floats that a pass holds for each token. */
struct NAME(widths) {
    long hidden, normed, queries, keys, mixed, turns;
};

struct NAME(state) {
    const struct model *model;
    const struct layer *layer;
    const struct pass *pass;
    struct NAME(widths) widths;
    long rows;               /* All the tokens; but after the last layer's keys and values, only the wanted ones. */
    bool last;
    const struct norm *norm; /* The one to apply next. */
    long span;               /* The fewest columns that are both whole heads and whole panels. */
    long attention_parts;    /* For each group, over all the segments. */
    struct place *places;    /* [rows] */
    float *hidden, *queries, *keys, *values, *turns; /* [rows, their width] */
    float *normed, *mixed;                           /* Chunked. `mixed` is attention's output, and then the MLP's. */
};

TARGET static struct NAME(widths) NAME(widths_of)(const struct model *m) {
    const long width = m->embedding.inputs, queries = m->heads * m->head_size;
    return (struct NAME(widths)){
        .hidden = WHOLE(width, PANEL), .normed = WHOLE(width, CHUNK), .queries = WHOLE(queries, PANEL),
        .keys = WHOLE(m->groups * m->head_size, PANEL), .mixed = WHOLE(MAX(queries, m->layers->up.outputs), CHUNK),
        .turns = WHOLE(m->head_size, PANEL)};
}

TARGET static long NAME(token_bytes)(const struct model *m) {
    const struct NAME(widths) w = NAME(widths_of)(m);
    return sizeof(float) * (w.hidden + w.normed + w.queries + 2 * w.keys + w.mixed + w.turns) + sizeof(struct place);
}

/* The keys of the page that holds a position. Its values follow them. */
TARGET INLINE float *NAME(page)(const struct NAME(state) *s, const struct segment *segment, long group, long position) {
    const struct model *m = s->model;
    const long page = position % segment->block_tokens / segment->page_tokens, layer = s->layer - m->layers;
    const long index = (page * m->depth + layer) * m->groups + group;
    return segment->blocks[position / segment->block_tokens] + index * 2 * segment->page_tokens * m->head_size;
}

/* What RMS norm multiplies by. */
TARGET INLINE float NAME(norm_factor)(const struct norm *norm, const float *x, long count) {
    FLOATS squares = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES) squares += *(const FLOATS *)(x + i) * *(const FLOATS *)(x + i);
    float sum = NAME(sum)(squares);
    for (; i < count; i++) sum += x[i] * x[i];
    return 1 / sqrtf(sum / count + (float)norm->epsilon);
}

TARGET static void NAME(embed)(const void *job, long row) {
    const struct NAME(state) *s = job;
    const struct model *m = s->model;
    float *hidden = memset(s->hidden + row * s->widths.hidden, 0, s->widths.hidden * sizeof(float));
    NAME(look_up)(&m->embedding, s->pass->tokens[row], hidden);
    float *cosines = s->turns + row * s->widths.turns, *sines = cosines + m->head_size / 2;
    for (long i = 0; i < m->head_size / 2; i++) {
        const double angle = s->places[row].position * m->rates[i];
        cosines[i] = m->amplitude * cos(angle), sines[i] = m->amplitude * sin(angle);
    }
}

TARGET static void NAME(normalise)(const void *job, long task) {
    const struct NAME(state) *s = job;
    const long width = s->model->embedding.inputs;
    for (long row = task * NORM_ROWS; row < MIN(s->rows, (task + 1) * NORM_ROWS); row++) {
        const float *hidden = s->hidden + row * s->widths.hidden;
        const float factor = NAME(norm_factor)(s->norm, hidden, width);
        put_chunked(s->normed, s->rows, row, 0, hidden, width, factor, s->norm->weight);
    }
}

/* One head's norm, if the model has it, and its rotary embedding. */
TARGET static void NAME(turn)(const struct NAME(state) *s, const struct norm *norm, long row, float *restrict head) {
    const long size = s->model->head_size, half = size / 2;
    if (norm->weight) {
        const float factor = NAME(norm_factor)(norm, head, size);
        for (long d = 0; d < size; d++) head[d] *= factor * norm->weight[d];
    }
    const float *cosines = s->turns + row * s->widths.turns, *sines = cosines + half;
    const long step = s->model->traditional ? 2 : 1, apart = s->model->traditional ? 1 : half;
    for (long i = 0; i < half; i++) {
        const float first = head[i * step], second = head[i * step + apart];
        head[i * step] = first * cosines[i] - second * sines[i];
        head[i * step + apart] = first * sines[i] + second * cosines[i];
    }
}

/* A span of the queries, the keys or the values, taken all the way to where attention reads it. */
TARGET static void NAME(project)(const void *job, long task) {
    const struct NAME(state) *s = job;
    const struct layer *l = s->layer;
    const long size = s->model->head_size;
    const long query_tasks = CEIL(l->query.outputs, s->span), key_tasks = CEIL(l->key.outputs, s->span);
    const bool query = task < query_tasks, key = !query && task < query_tasks + key_tasks;
    const struct product p = {
        .matrix = query ? &l->query : key ? &l->key : &l->value, .x = s->normed, .rows = s->rows,
        .y = query ? s->queries : key ? s->keys : s->values, .y_stride = query ? s->widths.queries : s->widths.keys};
    const long first = (query ? task : (task - query_tasks) % key_tasks) * s->span;
    const long last = MIN(first + s->span, p.matrix->outputs);

    for (long column = first; column < last; column += PANEL) NAME(multiply_rows)(&p, column / PANEL, 0, s->rows);
    for (long column = first; column < last; column += size) {
        for (long row = 0; row < s->rows; row++) {
            float *head = p.y + row * p.y_stride + column;
            if (query || key) NAME(turn)(s, query ? &l->query_norm : &l->key_norm, row, head);
            if (query) continue;
            const struct place at = s->places[row];
            const long slots = at.segment->page_tokens, slot = at.position % slots;
            float *page = NAME(page)(s, at.segment, column / size, at.position);
            if (key) NAME(put_key)(page, slots, slot, head, size);
            else memcpy(page + (slots + slot) * size, head, size * sizeof(float));
        }
    }
}

/* The positions of a segment that go on to attention, and the parts that each group's queries are cut into. */
TARGET INLINE long NAME(asking)(const struct NAME(state) *s, const struct segment *segment) {
    return s->last ? segment->wanted : segment->count;
}

TARGET INLINE long NAME(parts)(const struct NAME(state) *s, const struct segment *segment) {
    return NAME(count_parts)(NAME(asking)(s, segment) * (s->model->heads / s->model->groups));
}

TARGET static void NAME(attend_cached)(const void *job, long task) {
    const struct NAME(state) *s = job;
    const struct model *m = s->model;
    const struct segment *segment = s->pass->segments;
    long source = 0, target = 0; /* The segment's first row among the queries, and in the output. */
    /* Groups come first, so that every thread's share has some of each row, long or short. */
    const long group = task / s->attention_parts;
    long part = task % s->attention_parts;
    for (; part >= NAME(parts)(s, segment); segment++)
        part -= NAME(parts)(s, segment), source += segment->count, target += NAME(asking)(s, segment);
    const long skipped = segment->count - NAME(asking)(s, segment), size = m->head_size, sharing = m->heads / m->groups;
    const long queries = NAME(asking)(s, segment) * sharing, parts = NAME(parts)(s, segment);
    const long first = queries * part / parts;

    SOFTMAX(soft, queries * (part + 1) / parts - first, size, size);
    for (long row = 0; row < soft.rows; row++) {
        const long head = group * sharing + (first + row) % sharing, position = skipped + (first + row) / sharing;
        const float *query = s->queries + (source + position) * s->widths.queries + head * size;
        NAME(ask)(&soft, row, query, m->scale, segment->cached + position + 1);
    }
    const long slots = segment->page_tokens, end = soft.visible[soft.rows - 1];
    for (long start = 0; start < end; start += slots) {
        const float *keys = NAME(page)(s, segment, group, start);
        const float *next = start + slots < end ? NAME(page)(s, segment, group, start + slots) : NULL;
        NAME(absorb)(&soft, keys, keys + slots * size, slots, start, MIN(slots, end - start), next);
    }
    for (long row = 0; row < soft.rows; row++) {
        const long head = group * sharing + (first + row) % sharing, position = (first + row) / sharing;
        put_chunked(s->mixed, s->rows, target + position, head * size, soft.out + row * soft.width, size,
                    1 / NAME(sum)(soft.total[row]), NULL);
    }
}

/* One panel of the MLP's inner layer. */
TARGET static void NAME(swiglu)(const void *job, long panel) {
    const struct NAME(state) *s = job;
    FLOATS gates[BLOCK_ROWS][2] ALIGNED, ups[BLOCK_ROWS][2] ALIGNED;
    for (long first = 0, rows; (rows = MIN(BLOCK_ROWS, s->rows - first)); first += rows) {
        NAME(panel)(&s->layer->gate, panel, s->normed + first * CHUNK, s->rows, rows, gates);
        NAME(panel)(&s->layer->up, panel, s->normed + first * CHUNK, s->rows, rows, ups);
        for (long i = 0; i < rows; i++) {
            FLOATS *target = (FLOATS *)chunked_at(s->mixed, s->rows, first + i, panel * PANEL);
            for (int j = 0; j < 2; j++) target[j] = NAME(silu)(gates[i][j]) * ups[i][j];
        }
    }
}

TARGET static void NAME(apply_norm)(struct pool *pool, struct NAME(state) *s, const struct norm *norm) {
    s->norm = norm;
    pool_run(pool, NAME(normalise), s, CEIL(s->rows, NORM_ROWS));
}

TARGET static void NAME(add_to_hidden)(struct pool *pool, const struct NAME(state) *s, const struct matrix *matrix) {
    const struct product p = {
        .matrix = matrix, .x = s->mixed, .rows = s->rows, .y = s->hidden, .y_stride = s->widths.hidden, .add = true};
    pool_run(pool, NAME(multiply), &p, matrix->panels);
}

TARGET static void NAME(keep_wanted)(struct NAME(state) *s) {
    const long width = s->widths.hidden;
    const float *end = s->hidden;
    s->rows = 0;
    for (long i = 0; i < s->pass->segment_count; i++) {
        const struct segment *segment = &s->pass->segments[i];
        end += segment->count * width;
        memmove(s->hidden + s->rows * width, end - segment->wanted * width, segment->wanted * width * sizeof(float));
        s->rows += segment->wanted;
    }
}

TARGET static void NAME(run_layer)(struct pool *pool, struct NAME(state) *s) {
    const struct layer *l = s->layer;
    const long spans = CEIL(l->query.outputs, s->span) + 2 * CEIL(l->key.outputs, s->span);
    NAME(apply_norm)(pool, s, &l->attention_norm);
    pool_expect(pool, l->out.weights, l->out.panel_bytes, l->out.panels);
    pool_run(pool, NAME(project), s, spans);
    if (s->last) NAME(keep_wanted)(s);
    if (!s->rows) return;

    s->attention_parts = 0;
    for (long i = 0; i < s->pass->segment_count; i++) s->attention_parts += NAME(parts)(s, &s->pass->segments[i]);
    pool_run(pool, NAME(attend_cached), s, s->model->groups * s->attention_parts);
    pool_expect(pool, l->gate.weights, l->gate.panel_bytes, l->gate.panels);
    NAME(add_to_hidden)(pool, s, &l->out);

    NAME(apply_norm)(pool, s, &l->mlp_norm);
    pool_expect(pool, l->down.weights, l->down.panel_bytes, l->down.panels);
    pool_run(pool, NAME(swiglu), s, l->gate.panels);
    /* A layer's query, key and value matrices lie one after another. */
    if (!s->last) pool_expect(pool, l[1].query.weights, l[1].query.panel_bytes * s->span / PANEL, spans);
    NAME(add_to_hidden)(pool, s, &l->down);
}

/* `work` has `token_bytes` for each token. */
TARGET static void NAME(decode)(struct pool *pool, const struct model *m, const struct pass *pass, float *work) {
    const long rows = pass->count;
    struct NAME(state) s = {.model = m, .pass = pass, .widths = NAME(widths_of)(m), .rows = rows, .span = m->head_size};
    while (s.span % PANEL) s.span += m->head_size;
    s.hidden = work;
    s.normed = s.hidden + rows * s.widths.hidden;
    s.queries = s.normed + rows * s.widths.normed;
    s.keys = s.queries + rows * s.widths.queries;
    s.values = s.keys + rows * s.widths.keys;
    s.mixed = s.values + rows * s.widths.keys;
    s.turns = s.mixed + rows * s.widths.mixed;
    s.places = (struct place *)(s.turns + rows * s.widths.turns);
    for (long i = 0, row = 0; i < pass->segment_count; i++) {
        const struct segment *segment = &pass->segments[i];
        for (long j = 0; j < segment->count; j++) s.places[row++] = (struct place){segment, segment->cached + j};
    }

    pool_run(pool, NAME(embed), &s, rows);
    for (long i = 0; i < m->depth; i++) {
        s.layer = &m->layers[i], s.last = i == m->depth - 1;
        NAME(run_layer)(pool, &s);
    }
    NAME(apply_norm)(pool, &s, &m->norm);
    pool_expect(pool, NULL, 0, 0);
    const struct product head = {
        .matrix = &m->head, .x = s.normed, .rows = s.rows, .y = pass->logits, .y_stride = m->head.panels * PANEL,
        .needed = pass->needed, .needed_stride = m->head.panels};
    if (s.rows) pool_run(pool, NAME(multiply), &head, m->head.panels);
}
