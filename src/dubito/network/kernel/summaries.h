/* What a table's user is told of each row, from its outputs under all draws. A task takes one tile
 * of rows, a vector of them at a time. The twins are `NumberOutcome`, with the distributions that it
 * makes, and `ClassMarginal`.
 */

#define INVERSE_ROOT_2PI 0.398942280401432678
/* A quantile's search ends at this miss as a share of its tail, if Halley's correction to Newton's
 * step is below this share too. The last step then leaves a thousandth of that miss, or less.
 */
#define QUANTILE_TOLERANCE 1e-4
#define CORRECTION_TOLERANCE 1e-2
#define MAX_QUANTILE_STEPS 200

typedef struct {
    dvec loc, scale, inverse_scale, share;
} Part;

static size_t summary_floats(const Job *job) { return job->size * sizeof(Part) / sizeof(float); }

/* One output of a vector of rows under one draw. The last row stands for those beyond it. */
INLINE dvec read_output(const Summaries *s, int64_t draw, int64_t row, int64_t output) {
    const float *first = s->outputs + (draw * s->rows + row) * s->width + output;
    int64_t last = s->rows - 1 - row;
    typedef float half __attribute__((vector_size(4 * DOUBLES)));
    half values;
    if (last >= DOUBLES - 1) {
        __builtin_prefetch(first + DOUBLES * s->width + output * (DOUBLES - 1));
        UNROLL for (int lane = 0; lane < DOUBLES; lane++) values[lane] = first[lane * s->width];
    } else
        for (int lane = 0; lane < DOUBLES; lane++)
            values[lane] = first[(lane < last ? lane : last) * s->width];
    return __builtin_convertvector(values, dvec);
}

INLINE void write_result(const Summaries *s, int64_t index, int64_t row, dvec values) {
    for (int lane = 0; lane < DOUBLES && row + lane < s->rows; lane++)
        s->results[index * s->rows + row + lane] = values[lane];
}

/* A running mean and variance over the draws, about the first so that nothing cancels. */
typedef struct {
    dvec first, sum, squares;
    int64_t count;
} Spread;

INLINE void add_draw(Spread *spread, dvec x) {
    if (!spread->count++) spread->first = x;
    spread->sum += x - spread->first;
    spread->squares += (x - spread->first) * (x - spread->first);
}

INLINE dvec mean_of(Spread spread) { return spread.first + spread.sum / (double)spread.count; }

INLINE dvec variance_of(Spread spread) {
    dvec offset = spread.sum / (double)spread.count;
    return d_max((dvec){0}, spread.squares / (double)spread.count - offset * offset);
}

/* Each draw's Gaussians on the latent axis, with shares that sum to 1 within the draw. */
static void read_parts(const Summaries *s, const Numbers *n, int64_t row, Part *parts) {
    int64_t count = n->components;
    Spread centres = {0};
    for (Part *part = parts; part < parts + s->draws * count; part += count) {
        int64_t draw = (part - parts) / count;
        dvec top = d_splat(-INFINITY), total = {0}, centre = {0};
        part->share = d_splat(1);
        for (int64_t k = 0; count > 1 && k < count; k++)
            top = d_max(top, part[k].share = read_output(s, draw, row, 2 * count + k));
        for (int64_t k = 0; count > 1 && k < count; k++)
            total += part[k].share = d_exp(part[k].share - top);
        for (int64_t k = 0; k < count; k++) {
            dvec mean = read_output(s, draw, row, k), log_sd = read_output(s, draw, row, count + k);
            if (count > 1) part[k].share /= total;
            part[k].loc = n->mean + n->sd * mean;
            part[k].scale = d_exp(d_clamp(log_sd, -MAX_LOG_SCALE, MAX_LOG_SCALE));
            centre += part[k].share * mean;
        }
        add_draw(&centres, centre);
    }
    dvec least = n->least_noise * d_sqrt(d_max(d_splat(1e-30), variance_of(centres)));
    for (Part *part = parts; part < parts + s->draws * count; part++) {
        dvec sd = d_min(d_splat(n->max_sd), d_max(least, part->scale));
        part->scale = n->sd * d_sqrt(sd * sd + n->min_sd * n->min_sd);
    }
}

INLINE dvec log_mean_to_median(const Numbers *n, const Part *part) {
    dvec scale = d_min(d_splat(n->max_moment_scale), part->scale);
    return 0.5 * scale * scale;
}

static void pull_back_strays(const Summaries *s, const Numbers *n, Part *parts) {
    Part *end = parts + s->draws * n->components;
    dvec plausible = d_splat(n->max_abs);
    if (n->plausible_sds) {
        Spread sizes = {0};
        for (Part *first = parts; first < end; first += n->components) {
            dvec size = {0};
            for (Part *part = first; part < first + n->components; part++) {
                dvec up = n->high == n->centre ? (dvec){0} : part->loc;
                dvec down = n->low == n->centre ? (dvec){0} : -part->loc;
                size += part->share * (d_max(up, down) + log_mean_to_median(n, part));
            }
            add_draw(&sizes, size);
        }
        dvec sd = d_sqrt(d_max(d_splat(1e-20), variance_of(sizes)));
        plausible = d_clamp(mean_of(sizes) + n->plausible_sds * sd, n->max_abs, n->max_plausible);
    }
    for (Part *part = parts; part < end; part++) {
        dvec limit = d_max((dvec){0}, plausible + n->log_overshoot - log_mean_to_median(n, part));
        dvec least = n->low < n->centre ? -limit : -plausible - 100;
        dvec most = n->high > n->centre ? limit : plausible + 100;
        part->loc = d_min(most, d_max(least, part->loc));
    }
}

/* P(a < z <= b), from the tails that keep their digits. An end at infinity costs nothing. */
INLINE dvec between(const Numbers *n, dvec a, dvec b) {
    dvec bell;
    if (n->high == INFINITY) return d_above(a, &bell);
    if (n->low == -INFINITY) return d_above(-b, &bell);
    dmask is_upper = a + b > 0;
    return d_above(d_choose(is_upper, a, -b), &bell) - d_above(d_choose(is_upper, b, -a), &bell);
}

/* A part's mean and variance in the target's units. */
INLINE dvec part_moments(const Numbers *n, const Part *part, dvec *variance) {
    dvec loc = part->loc, scale = part->scale, mean = loc, up = {0}, down = {0}, growth = {0};
    *variance = scale * scale;
    if (n->knee) {
        scale = d_min(d_splat(n->max_moment_scale), scale);
        dvec v = scale * scale, rise = d_exp(loc);
        up = 0.5 * n->knee * rise, down = 0.5 * n->knee / rise, growth = d_exp(0.5 * v);
        dvec excess = d_choose(v < 1e-4, v * (1 + v * (0.5 + v / 6)), growth * growth - 1);
        mean = n->centre + (up - down) * growth;
        *variance = excess * ((up * up + down * down) * growth * growth + 2 * up * down);
    }
    dvec reach = scale * (n->negligible_sds + (n->knee ? 2 * scale : (dvec){0}));
    dmask is_near = (loc - reach < n->latent_low) | (loc + reach > n->latent_high);
    if ((n->low == -INFINITY && n->high == INFINITY) || !d_any(is_near)) return mean;

    dvec z[2] = {(n->latent_low - loc) / scale, (n->latent_high - loc) / scale};
    dvec origin = n->knee ? d_splat(n->centre) : d_clamp(loc, n->low, n->high);
    dvec inside = between(n, z[0], z[1]), first, second;
    if (n->knee) {
#define SHIFTED(k) between(n, z[0] - (k) * scale, z[1] - (k) * scale)
        first = growth * (up * SHIFTED(1) - down * SHIFTED(-1));
        dvec fourth = growth * growth * growth * growth;
        second = fourth * (up * up * SHIFTED(2) + down * down * SHIFTED(-2)) - 2 * up * down * inside;
#undef SHIFTED
    } else {
        first = (loc - origin) * inside;
        second = ((loc - origin) * (loc - origin) + scale * scale) * inside;
    }
    dvec least = 1e-7 * scale * (n->knee ? n->knee : 1);
    least *= least;
    for (int end = 0; end < 2; end++) {
        double bound = end ? n->high : n->low, side = end ? 1 : -1;
        if (isinf(bound) || (n->knee && bound == n->centre)) continue;
        dvec bell, mass = d_above(side * z[end], &bell), offset = bound - origin;
        dvec height = n->knee ? (dvec){0} : -side * INVERSE_ROOT_2PI * scale * bell;
        first += height + offset * mass;
        second += height * (2 * (loc - origin) + scale * z[end]) + offset * offset * mass;
        least += n->least_share * offset * offset * mass;
    }
    *variance = d_choose(is_near, d_max(least, second - first * first), *variance);
    return d_choose(is_near, d_clamp(origin + first, n->low, n->high), mean);
}

/* Writes the mean, and the aleatoric and epistemic variances. */
static void write_moments(const Summaries *s, const Numbers *n, int64_t row, const Part *parts) {
    Spread means = {0};
    dvec noise = {0};
    for (int64_t draw = 0; draw < s->draws; draw++, parts += n->components) {
        /* West's update, by which a part with almost no share cannot spoil the others' digits. */
        dvec mean = {0}, total = d_splat(1e-300), variance;
        for (const Part *part = parts; part < parts + n->components; part++) {
            dvec offset = part_moments(n, part, &variance) - mean, before = total;
            dvec weight = n->components > 1 ? part->share / (total += part->share) : d_splat(1);
            mean += weight * offset;
            noise += part->share * variance;
            if (part > parts) noise += before * weight * offset * offset;
        }
        add_draw(&means, d_clamp(mean, n->low, n->high));
    }
    write_result(s, 0, row, d_clamp(mean_of(means), n->low, n->high));
    write_result(s, 1, row, noise / (double)s->draws);
    write_result(s, 2, row, variance_of(means));
}

/* A latent quantile by Halley's method, which bisects where a step would leave the bracket or is
 * slow to shrink. An upper quantile is the mirrored mixture's lower one, which keeps its digits.
 */
static dvec latent_quantile(const Part *parts, int64_t count, int64_t draws, double level,
                            double probit) {
    double side = level > 0.5 ? -1 : 1, aim = draws * (level > 0.5 ? 1 - level : level);
    dvec low = d_splat(INFINITY), high = -low, offset = {0}, square = {0};
    for (const Part *part = parts; part < parts + count; part++) {
        dvec own = side * (part->loc + probit * part->scale), apart = part->loc - parts->loc;
        low = d_min(low, own), high = d_max(high, own);
        offset += part->share * apart;
        square += part->share * (apart * apart + part->scale * part->scale);
    }
    offset /= (double)draws;
    dvec sd = d_sqrt(d_max((dvec){0}, square / (double)draws - offset * offset));
    dvec value = d_min(high, d_max(low, side * (parts->loc + offset + probit * sd)));
    dvec last_step = 4 * (high - low);
    dmask is_open = low < high;
    for (int round = 0; round < MAX_QUANTILE_STEPS && d_any(is_open); round++) {
        dvec below = {0}, density = {0}, slope = {0}, sharpness = {0}, bell;
        for (const Part *part = parts; part < parts + count; part++) {
            dvec z = (side * part->loc - value) * part->inverse_scale;
            below += part->share * d_above(z, &bell);
            bell *= part->share * part->inverse_scale;
            density += bell;
            bell *= part->inverse_scale;
            slope += bell * z, sharpness += bell;
        }
        low = d_choose(below < aim, value, low), high = d_choose(below < aim, high, value);
        /* On log F, which is nearly a parabola in a tail. */
        dvec miss = d_log(aim / d_max(d_splat(1e-300), below));
        dvec rate = INVERSE_ROOT_2PI * density / below, newton = miss / rate;
        dvec correction = 0.5 * newton * (slope / density - rate), middle = 0.5 * (low + high);
        dvec step = newton / d_clamp(1 + correction, 0.5, 2), next = value + step;
        dmask is_trusted = (low <= next) & (next <= high) & (d_abs(step) < last_step);
        dmask is_near = d_abs(miss) < QUANTILE_TOLERANCE;
        is_near &= d_abs(correction) < CORRECTION_TOLERANCE;
        /* In the trough between two parts the correction vanishes, however long the step is. */
        is_near &= d_abs(newton) * sharpness <= CORRECTION_TOLERANCE * density;
        next = d_choose(is_open, d_choose(is_trusted, next, middle), value);
        is_open &= ~(is_trusted & is_near) & (low < middle) & (middle < high);
        last_step = 0.9 * d_abs(next - value), value = next;
    }
    return side * value;
}

/* Writes the three moments, and then a latent quantile for each level. */
static void numbers_task(const Job *job, const void *arguments, int64_t tile, float *scratch) {
    const Numbers *n = arguments;
    const Summaries *s = &n->summaries;
    Part *parts = (Part *)scratch;
    for (int64_t row = tile * TILE; row < (tile + 1) * TILE && row < s->rows; row += DOUBLES) {
        read_parts(s, n, row, parts);
        if (n->knee) pull_back_strays(s, n, parts);
        for (Part *part = parts; part < parts + job->size; part++)
            part->inverse_scale = 1 / (part->scale *= n->widening);
        write_moments(s, n, row, parts);
        for (int64_t k = 0; k < n->level_count; k++)
            write_result(s, 3 + k, row,
                         latent_quantile(parts, job->size, s->draws, n->levels[k], n->probits[k]));
    }
}

/* Writes each class's mean probability, and then the draws' mean entropy. */
static void classes_task(const Job *job, const void *arguments, int64_t tile, float *scratch) {
    const Classes *c = arguments;
    const Summaries *s = &c->summaries;
    dvec *odds = (dvec *)scratch, *sums = odds + job->size;
    for (int64_t row = tile * TILE; row < (tile + 1) * TILE && row < s->rows; row += DOUBLES) {
        dvec entropy = {0};
        memset(sums, 0, s->width * sizeof(dvec));
        for (int64_t draw = 0; draw < s->draws; draw++) {
            dvec top = d_splat(-INFINITY), total = {0}, weighted = {0};
            for (int64_t k = 0; k < s->width; k++)
                top = d_max(top, odds[k] = read_output(s, draw, row, k) + c->offsets[k]);
            for (int64_t k = 0; k < s->width; k++) {
                dvec logit = odds[k] - top;
                total += odds[k] = d_exp(logit);
                weighted += odds[k] * logit;
            }
            dvec inverse = 1 / total;
            for (int64_t k = 0; k < s->width; k++) sums[k] += odds[k] * inverse;
            entropy += d_log(total) - weighted * inverse;
        }
        for (int64_t k = 0; k < s->width; k++) write_result(s, k, row, sums[k] / (double)s->draws);
        write_result(s, s->width, row, entropy / (double)s->draws);
    }
}
