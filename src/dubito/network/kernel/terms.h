/* The terms that stand beside a network, on one tile, and the scales of all weights. Their twin is
 * network/additive.py.
 */

/* weights = position * factor * exp(its log scale). `scales` has room for one more than those. */
static void apply_scales(const Terms *terms, int64_t size, const float *restrict position,
                         float *restrict multipliers, float *restrict weights, float *scales) {
    int64_t count = size - terms->log_scales;
    scales[0] = 1.0f;
    for (int64_t k = 0; k < count; k++) scales[k + 1] = expf(position[terms->log_scales + k]);
    for (int64_t run = 0; run < terms->runs; run++) {
        const Stretch *stretch = terms->stretches + run;
        float scale = scales[stretch->scale];
        for (int64_t i = stretch->start; i < stretch->stop; i++) {
            multipliers[i] = scale * terms->factors[i];
            weights[i] = multipliers[i] * position[i];
        }
    }
}

/* Turn the gradient by the weights into the gradient by the position. */
static void pull_back_scales(const Terms *terms, const float *restrict multipliers,
                             const float *restrict weights, float *restrict gradient) {
    for (int64_t run = 0; run < terms->runs; run++) {
        const Stretch *stretch = terms->stretches + run;
        if (stretch->scale) {
            int64_t i = stretch->start;
            vec lanes = {0};
            for (; i + LANES <= stretch->stop; i += LANES)
                lanes += *(const vec *)(weights + i) * *(const vec *)(gradient + i);
            float sum = lane_sum(lanes);
            for (; i < stretch->stop; i++) sum += weights[i] * gradient[i];
            gradient[terms->log_scales + stretch->scale - 1] += sum;
        }
        for (int64_t i = stretch->start; i < stretch->stop; i++) gradient[i] *= multipliers[i];
    }
}

/* Where each row of the tile finds its coefficients. No input can lead outside of them. */
INLINE void look_up(const Terms *terms, const Column indices, int32_t *places) {
    int32_t last = (terms->log_scales - terms->coefficients) / terms->locations - 1;
    for (int v = 0; v < VECTORS; v++) {
        vec bounded = at_most(last, keep(indices[v] > 0.0f, indices[v]));
        ivec place = __builtin_convertvector(bounded, ivec) * (int32_t)terms->locations;
        memcpy(places + v * LANES, &place, sizeof place);
    }
}

/* `in` starts at the dense columns, and `locations` is scratch. */
static void add_terms(const Terms *terms, const float *weights, const Column *in, Column *locations,
                      Column *out, int vectors) {
    const float *coefficients = weights + terms->coefficients;
    int64_t count = terms->locations;
    int32_t places[TILE];
    product(IDENTITY, coefficients, 1, count, NULL, in, terms->dense, NULL, locations, count,
            vectors);
    for (int64_t k = 0; k < terms->look_ups; k++) {
        const float *restrict values = (const float *)in[terms->dense + terms->look_ups + k];
        look_up(terms, in[terms->dense + k], places);
        for (int64_t l = 0; l < count; l++) {
            float *restrict location = (float *)locations[l];
            for (int row = 0; row < vectors * LANES; row++)
                location[row] += values[row] * coefficients[places[row] + l];
        }
    }
    for (int64_t j = 0; j < count * terms->repeats; j++)
        for (int v = 0; v < vectors; v++)
            out[terms->first + j][v] += locations[j / terms->repeats][v];
}

/* Dense coefficients add to `sums`, and those that are looked up straight to `gradient`. */
static void terms_gradient(const Terms *terms, const Column *delta, const Column *in,
                           Column *locations, vec *sums, float *gradient, int vectors) {
    int64_t count = terms->locations;
    int32_t places[TILE];
    memset(locations, 0, count * sizeof(Column));
    for (int64_t j = 0; j < count * terms->repeats; j++)
        for (int v = 0; v < vectors; v++)
            locations[j / terms->repeats][v] += delta[terms->first + j][v];
    Layer transposed = {count, terms->dense, IDENTITY, terms->coefficients, -1};
    layer_gradient(&transposed, in, locations, sums, vectors);
    for (int64_t k = 0; k < terms->look_ups; k++) {
        const float *restrict values = (const float *)in[terms->dense + terms->look_ups + k];
        look_up(terms, in[terms->dense + k], places);
        for (int64_t l = 0; l < count; l++) {
            const float *restrict location = (const float *)locations[l];
            float *restrict totals = gradient + terms->coefficients + l;
            for (int row = 0; row < vectors * LANES; row++)
                totals[places[row]] += values[row] * location[row];
        }
    }
}
