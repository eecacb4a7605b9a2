/* A whole pass of a transformer. All that differs between families is in `struct model` and `struct layer`. */

/* What an image gives the token at this depth, or NULL. */
static const float *features_of(const struct state *s, long row, long depth) {
    const struct pass *p = s->pass;
    if (depth >= p->feature_depth || p->feature_rows[row] < 0) return NULL;
    return p->features + (depth * p->feature_count + p->feature_rows[row]) * s->model->embedding.inputs;
}

static void embed(const void *job, long row) {
    const struct state *s = job;
    const struct model *m = s->model;
    float *hidden = s->hidden + row * s->widths.hidden;
    const long width = m->embedding.inputs;
    const float *given = s->pass->hidden ? s->pass->hidden + row * width : features_of(s, row, 0);
    const long *positions = s->pass->positions;
    if (given) memcpy(hidden, given, width * sizeof(float));
    else look_up(&m->embedding, s->pass->tokens + row, 1, hidden);
    for (long i = 0; !given && i < width; i++) hidden[i] *= (float)m->embedding_scale;
    for (long index = 0; index < m->rotation_count; index++) {
        const struct rotation *rotation = &m->rotations[index];
        float *cosines = turns_of(s, row, index), *sines = cosines + rotation->pairs;
        for (long i = 0; i < rotation->pairs; i++) {
            const long position = positions ? positions[3 * row + s->pass->axes[i]] : s->places[row].position;
            const double angle = position * rotation->rates[i];
            cosines[i] = rotation->amplitude * cos(angle), sines[i] = rotation->amplitude * sin(angle);
        }
    }
}

/* Once the last layer has its keys and values, only the positions that want logits go on. */
static void keep_wanted(struct state *s) {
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

/* The last layer has no use for them, since no token of an image wants logits. */
static void add_features(const struct state *s, long depth) {
    for (long row = 0; !s->last && depth < s->pass->feature_depth && row < s->rows; row++) {
        const float *features = features_of(s, row, depth);
        float *hidden = s->hidden + row * s->widths.hidden;
        for (long i = 0; features && i < s->model->embedding.inputs; i++) hidden[i] += features[i];
    }
}

static void run_layers(struct state *s) {
    const struct model *m = s->model;
    join(s, NULL, &m->layers->attention_norm, false);
    for (const struct layer *l = m->layers; l < m->layers + m->depth; l++) {
        s->layer = l, s->last = l == m->layers + m->depth - 1;
        project(s);
        if (s->last) keep_wanted(s);
        if (!s->rows) return;
        attend(s);
        join(s, &l->attention_out_norm, m->parallel ? &l->attention_norm : &l->mlp_norm, m->parallel);
        feed_forward(s);
        add_features(s, l - m->layers + 1);
        join(s, &l->mlp_out_norm, s->last ? &m->norm : &l[1].attention_norm, false);
    }
}

static void run_head(const struct state *s) {
    const struct matrix *m = &s->model->head;
    struct product head = {
        .matrix = m, .y = s->pass->logits, .y_stride = m->panels * PANEL, .needed = s->pass->needed,
        .needed_stride = m->panels};
    prepare_normed(s, &head, 1, NULL, s->rows);
    pool_run(s->pool, multiply, &head, m->panels);
}

static bool decode(struct pool *pool, const struct model *m, const struct pass *pass) {
    struct state s = {.pool = pool, .model = m, .pass = pass, .rows = pass->count};
    const long bytes = lay_out(&s, NULL), splits = count_splits(&s);
    const long partials = splits > 1 ? splits * s.rows * m->heads * (PARTIAL_HEAD + m->head_size) : 0;
    void *memory = allocate(bytes + partials * sizeof(float));
    if (!memory) return false;
    char *work = line_start(memory);
    lay_out(&s, work);
    s.partials = (float *)(work + bytes);
    for (long i = 0, row = 0; i < pass->segment_count; i++) {
        const struct segment *segment = &pass->segments[i];
        for (long j = 0; j < segment->count; j++) s.places[row++] = (struct place){segment, segment->cached + j};
    }

    pool_run(pool, embed, &s, s.rows);
    run_layers(&s);
    pool_expect(pool, NULL, 0, 0);
    const long width = m->embedding.inputs;
    for (long row = 0; pass->hidden && row < s.rows; row++)
        memcpy(pass->hidden + row * width, s.hidden + row * s.widths.hidden, width * sizeof(float));
    if (!pass->hidden && s.rows) run_head(&s);
    free(memory);
    return true;
}
