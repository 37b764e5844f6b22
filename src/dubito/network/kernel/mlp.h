/* A whole network on all tiles: its outputs, and its log density with the gradient.
 *
 * Scratch memory holds, in this order: for each layer its values and its derivatives; with terms,
 * their locations, and the weights with their multipliers and scales; one column per output for
 * the likelihood's derivative; and a vector of partial sums per dense parameter. Those
 * sums are 0 before and after each gradient.
 */

INLINE int64_t tiles(const Job *job) { return (job->rows + TILE - 1) / TILE; }
INLINE int vectors_in(const Job *job, int64_t tile) {
    return tile < job->rows / TILE ? VECTORS : (job->rows % TILE + LANES - 1) / LANES;
}
INLINE int64_t last_width(const Job *job) { return job->layers[job->depth - 1].outputs; }

/* A coefficient that is looked up has no vector of sums, so that labels cost no more than that. */
INLINE int64_t dense_size(const Job *job) {
    const Terms *terms = job->terms;
    return terms ? terms->coefficients + terms->dense * terms->locations : job->size;
}

static size_t layer_floats(const Job *job) {
    size_t columns = 0;
    for (int64_t l = 0; l < job->depth; l++) columns += 2 * job->layers[l].outputs;
    return columns * TILE;
}

static size_t forward_floats(const Job *job) {
    if (!job->terms) return layer_floats(job);
    return layer_floats(job) + job->terms->locations * TILE + 3 * padded(job->size + 1);
}

static size_t density_floats(const Job *job) {
    return forward_floats(job) + last_width(job) * TILE + padded(dense_size(job) * LANES);
}

INLINE const Column *tile_inputs(const Job *job, int64_t tile) {
    int64_t beside = job->terms ? job->terms->dense + 2 * job->terms->look_ups : 0;
    return (const Column *)job->inputs + tile * (job->layers[0].inputs + beside);
}

INLINE const Column *term_inputs(const Job *job, int64_t tile) {
    return tile_inputs(job, tile) + job->layers[0].inputs;
}

/* The weights at a position. With terms, their multipliers follow them in the scratch memory. */
static const float *weights_at(const Job *job, const float *position, float *scratch) {
    if (!job->terms) return position;
    size_t n = padded(job->size + 1);
    float *weights = scratch + layer_floats(job) + job->terms->locations * TILE;
    apply_scales(job->terms, job->size, position, weights + n, weights, weights + 2 * n);
    return weights;
}

/* Returns the last layer's values. */
static Column *forward(const Job *job, const float *weights, int64_t tile, int keeps_derivatives,
                       Column *values) {
    const Column *in = tile_inputs(job, tile);
    int vectors = vectors_in(job, tile);
    for (const Layer *layer = job->layers;; layer++) {
        Column *derivative = keeps_derivatives ? values + layer->outputs : NULL;
        layer_forward(layer, weights, in, values, derivative, vectors);
        if (layer == job->layers + job->depth - 1) break;
        in = values;
        values += 2 * layer->outputs;
    }
    if (job->terms)
        add_terms(job->terms, weights, term_inputs(job, tile), values + 2 * last_width(job), values,
                  vectors);
    return values;
}

/* Each layer's delta overwrites its values or its derivatives, which nothing reads afterwards. */
static void backward(const Job *job, const float *weights, int64_t tile, Column *values,
                     Column *delta, vec *sums) {
    const Layer *layer = job->layers + job->depth - 1;
    int vectors = vectors_in(job, tile);
    if (layer->activation != IDENTITY)
        for (int64_t j = 0; j < layer->outputs; j++)
            for (int v = 0; v < vectors; v++)
                delta[j][v] = layer->activation == RELU
                                  ? finish(TIMES_STEP, delta[j][v], &values[j][v])
                                  : delta[j][v] * values[layer->outputs + j][v];
    for (; layer > job->layers; layer--) {
        values -= 2 * layer->inputs;
        layer_gradient(layer, delta, values, sums, vectors);
        delta = layer_backward(layer, weights, delta, values, values + layer->inputs, vectors);
    }
    layer_gradient(layer, delta, tile_inputs(job, tile), sums, vectors);
}

INLINE int all_zero(const float *weights) {
    for (int row = 0; row < TILE; row++)
        if (weights[row] != 0.0f) return 0;
    return 1;
}

/* Adds the prior's gradient, and returns its log density. */
static double add_prior(const Job *job, const float *restrict position, float *restrict gradient) {
    typedef double wide __attribute__((vector_size(8 * LANES)));
    const float *mean = job->prior_mean, *precision = job->prior_precision;
    wide lanes = {0};
    int64_t i = 0;
    for (; i + LANES <= job->size; i += LANES) {
        vec offset = *(const vec *)(position + i) - *(const vec *)(mean + i);
        vec penalty_gradient = *(const vec *)(precision + i) * offset;
        *(vec *)(gradient + i) -= penalty_gradient;
        lanes += __builtin_convertvector(penalty_gradient * offset, wide);
    }
    double squares = 0;
    for (; i < job->size; i++) {
        float offset = position[i] - mean[i];
        gradient[i] -= precision[i] * offset;
        squares += precision[i] * offset * offset;
    }
    for (int lane = 0; lane < LANES; lane++) squares += lanes[lane];
    return -0.5 * squares;
}

/* On the batch of this step, if the job has batches. */
static double log_density_at(const Job *job, int64_t chain, int64_t step, const float *position,
                             float *gradient, float *scratch) {
    Column *delta = (Column *)(scratch + forward_floats(job));
    vec *sums = (vec *)(delta + last_width(job));
    const float *weights = weights_at(job, position, scratch);
    int64_t dense = dense_size(job);
    memset(gradient + dense, 0, (job->size - dense) * sizeof(float));

    double value = 0;
    int64_t count = job->batches ? job->batch_tiles : tiles(job);
    for (int64_t index = 0; index < count; index++) {
        int64_t tile = job->batches ? job->batches[step * count + index] : index;
        const float *counts = job->row_weights + chain * job->row_weight_stride + tile * TILE;
        if (all_zero(counts)) continue;
        int vectors = vectors_in(job, tile);
        const Column *y = (const Column *)job->targets + tile * job->target_columns;
        Column *out = forward(job, weights, tile, 1, (Column *)scratch);
        for (int64_t j = 0; job->offsets && j < last_width(job); j++)
            for (int v = 0; v < vectors; v++)
                out[j][v] += ((const Column *)job->offsets)[tile * last_width(job) + j][v];
        const Column *bounds = job->bounds ? (const Column *)job->bounds + 2 * tile : NULL;
        value += tile_likelihood(job, position, out, y, bounds, (const vec *)counts, delta, sums,
                                 vectors);
        if (job->terms)
            terms_gradient(job->terms, delta, term_inputs(job, tile), out + 2 * last_width(job),
                           sums, gradient, vectors);
        backward(job, weights, tile, out, delta, sums);
    }

    double whole = job->likelihood_scale * (job->batches ? (double)tiles(job) / count : 1);
    float scale = whole;
    int64_t i = 0;
    for (; i + LANES <= dense; i += LANES) *(vec *)(gradient + i) = scale * taken_sums(sums + i);
    for (; i < dense; i++) gradient[i] = scale * lane_sum(sums[i]), sums[i] = (vec){0};
    for (; i < job->size; i++) gradient[i] *= scale;
    if (job->terms) pull_back_scales(job->terms, weights + padded(job->size + 1), weights, gradient);
    return whole * value + (job->prior_precision ? add_prior(job, position, gradient) : 0);
}

static double log_density(const Job *job, int64_t chain, const float *position, float *gradient,
                          float *scratch) {
    return log_density_at(job, chain, 0, position, gradient, scratch);
}

/* Writes (chains, rows, outputs). */
static void outputs_task(const Job *job, const void *arguments, int64_t chain, float *scratch) {
    int64_t width = last_width(job);
    float *result = (float *)arguments + chain * job->rows * width;
    const float *weights = weights_at(job, job->positions + chain * job->size, scratch);
    for (int64_t tile = 0; tile < tiles(job); tile++) {
        const Column *out = forward(job, weights, tile, 0, (Column *)scratch);
        for (int64_t row = 0; row < TILE && tile * TILE + row < job->rows; row++)
            for (int64_t j = 0; j < width; j++) *result++ = ((const float *)out[j])[row];
    }
}

static void gradients_task(const Job *job, const void *arguments, int64_t chain, float *scratch) {
    const Gradients *result = arguments;
    int64_t start = chain * job->size;
    result->values[chain] =
        log_density(job, chain, job->positions + start, result->gradients + start, scratch);
}
