/* Each likelihood takes vector `v` of a tile's outputs, returns the rows' weighted log
 * probabilities and leaves their derivatives in `delta`. dubito/likelihoods has the formulas.
 */

#define MAX_LOG_SCALE 30.0f
#define MAX_LOG_SIZE 15.0f

/* A row of weight 0 counts for nothing, even where its term is not finite. */
INLINE vec weigh(vec weight, vec x) { return keep(weight != 0.0f, weight * x); }

INLINE vec bound_log_scale(vec x) { return at_most(MAX_LOG_SCALE, at_least(-MAX_LOG_SCALE, x)); }

/* `noise_sums` collects the derivative by each log sd; it is NULL if those are fixed. */
INLINE vec gaussian(int64_t columns, int v, const Column *out, const Column *y, vec weight,
                    Column *delta, const float *log_noise, vec *noise_sums) {
    vec total = {0};
    for (int64_t k = 0; k < columns; k++) {
        vec given = splat(log_noise[k]), log_sd = noise_sums ? bound_log_scale(given) : given;
        vec inverse_sd = exponential(-log_sd), z = (y[k][v] - out[k][v]) * inverse_sd;
        total -= 0.5f * z * z + log_sd + HALF_LOG_2PI;
        delta[k][v] = weigh(weight, z * inverse_sd);
        if (noise_sums) noise_sums[k] += weigh(weight, keep(log_sd == given, z * z - 1.0f));
    }
    return weigh(weight, total);
}

/* One Gaussian's log density at y and its derivatives, without the constant. Where a row has two
 * different `bounds`, it is the log probability between them, with that constant added.
 */
INLINE vec gaussian_part(int v, vec mean, vec given, vec y, const Column *bounds, float min_variance,
                         float max_log_sd, vec *by_mean, vec *by_given) {
    vec log_sd = at_most(max_log_sd, bound_log_scale(given));
    vec precision, log_variance = 2.0f * log_sd, share = splat(1.0f); /* that is predicted */
    if (min_variance) {
        vec predicted = exponential(log_variance), variance = predicted + min_variance;
        precision = 1.0f / variance, share = predicted * precision;
        log_variance = logarithm(variance);
    } else
        precision = exponential(-log_variance);
    vec residual = y - mean, z2 = residual * residual * precision;
    vec value = -0.5f * (z2 + log_variance), by_log_sd = z2 - 1.0f;
    *by_mean = residual * precision;
    if (bounds) {
        ivec is_interval = bounds[0][v] < bounds[1][v];
        vec inverse_sd = square_root(precision), by_z, by_scale;
        vec a = (bounds[0][v] - mean) * inverse_sd, b = (bounds[1][v] - mean) * inverse_sd;
        value = choose(is_interval, log_mass(a, b, &by_z, &by_scale) + HALF_LOG_2PI + 0.0f * value, value);
        *by_mean = choose(is_interval, by_z * inverse_sd, *by_mean);
        by_log_sd = choose(is_interval, by_scale, by_log_sd);
    }
    *by_given = keep(log_sd == given, by_log_sd * share);
    return value;
}

INLINE vec heteroscedastic(int64_t columns, int v, const Column *out, const Column *y,
                           const Column *bounds, vec weight, Column *delta, float min_variance,
                           float max_log_sd) {
    vec total = {0}, by_mean, by_log_sd;
    for (int64_t k = 0; k < columns; k++) {
        total += gaussian_part(v, out[k][v], out[columns + k][v], y[k][v], bounds, min_variance,
                               max_log_sd, &by_mean, &by_log_sd) - HALF_LOG_2PI;
        delta[k][v] = weigh(weight, by_mean);
        delta[columns + k][v] = weigh(weight, by_log_sd);
    }
    return weigh(weight, total);
}

/* Written as a deviance plus Stirling's errors, no large terms cancel, whatever the count or r. */
INLINE vec negative_binomial(int64_t columns, int v, const Column *out, const Column *targets,
                             vec weight, Column *delta) {
    vec total = {0};
    for (int64_t k = 0; k < columns; k++) {
        vec log_mean = bound_log_scale(out[k][v]), given = out[columns + k][v], y = targets[k][v];
        vec log_size = at_most(MAX_LOG_SIZE, at_least(-MAX_LOG_SIZE, given));
        vec mean = exponential(log_mean), r = exponential(log_size), some = at_least(1.0f, y);
        vec excess = (y - mean) / (r + mean), growth = log_ratio((y + r) / (r + mean), excess);
        vec relative = (some - mean) / mean * (r / (some + r));
        vec surprise = log_ratio(some / mean * ((r + mean) / (some + r)), relative);
        vec by_sum, by_r, unused, errors = stirling_error(y + r, &by_sum);
        errors -= stirling_error(r, &by_r) + stirling_error(some, &unused);
        vec spread = 0.5f * (logarithm(some) + logarithm(1.0f + y / r)) + HALF_LOG_2PI;
        total += r * growth + keep(y > 0.0f, errors - y * surprise - spread) + 0.0f * excess;
        vec by_log_size = r * (growth - excess + by_sum - by_r) + 0.5f * y / (y + r);
        delta[k][v] = weigh(weight, keep(log_mean == out[k][v], r * excess));
        delta[columns + k][v] = weigh(weight, keep(log_size == given, by_log_size));
    }
    return weigh(weight, total);
}

INLINE vec bernoulli(int64_t columns, int v, const Column *out, const Column *y, vec weight,
                     Column *delta) {
    vec total = {0};
    for (int64_t k = 0; k < columns; k++) {
        vec logit = out[k][v], observed = keep(y[k][v] >= 0.0f, weight);
        vec positive = at_least(0.0f, logit), tail = exponential(logit - 2.0f * positive);
        vec probability = choose(logit > 0.0f, splat(1.0f), tail) / (1.0f + tail);
        total += weigh(observed, y[k][v] * logit - positive - logarithm(1.0f + tail));
        delta[k][v] = weigh(observed, y[k][v] - probability);
    }
    return total;
}

INLINE vec categorical(int64_t classes, int v, const Column *out, const Column *y, vec weight,
                       Column *delta) {
    vec label = y[0][v], observed = keep(label >= 0.0f, weight);
    vec top = out[0][v], sum = {0}, chosen = {0};
    for (int64_t k = 1; k < classes; k++) top = choose(out[k][v] > top, out[k][v], top);
    for (int64_t k = 0; k < classes; k++) {
        delta[k][v] = exponential(out[k][v] - top);
        sum += delta[k][v];
        chosen += keep(label == (float)k, out[k][v] - top);
    }
    vec inverse = 1.0f / sum;
    for (int64_t k = 0; k < classes; k++)
        delta[k][v] = weigh(observed, keep(label == (float)k, splat(1.0f)) - delta[k][v] * inverse);
    /* 0 * sum restores a NaN, which the logarithm's bit arithmetic would lose. */
    return weigh(observed, chosen - logarithm(sum) + 0.0f * sum);
}

/* The outputs are `parts` means, as many log sds, and as many logits. */
INLINE vec mixture(int64_t parts, int v, const Column *out, const Column *y, const Column *bounds,
                   vec weight, Column *delta, float min_variance, float max_log_sd) {
    const Column *logits = out + 2 * parts;
    Column *joint = delta + 2 * parts;
    vec top_logit = logits[0][v], top = splat(-INFINITY), shares = {0}, sum = {0};
    for (int64_t k = 0; k < parts; k++) {
        vec by_mean, by_log_sd;
        joint[k][v] = logits[k][v] + gaussian_part(v, out[k][v], out[parts + k][v], y[0][v], bounds,
                                                   min_variance, max_log_sd, &by_mean, &by_log_sd);
        delta[k][v] = by_mean;
        delta[parts + k][v] = by_log_sd;
        top = choose(joint[k][v] > top, joint[k][v], top);
        top_logit = choose(logits[k][v] > top_logit, logits[k][v], top_logit);
    }
    for (int64_t k = 0; k < parts; k++) {
        sum += joint[k][v] = exponential(joint[k][v] - top);
        shares += exponential(logits[k][v] - top_logit);
    }
    for (int64_t k = 0; k < parts; k++) {
        vec responsibility = joint[k][v] / sum;
        delta[k][v] = weigh(weight, responsibility * delta[k][v]);
        delta[parts + k][v] = weigh(weight, responsibility * delta[parts + k][v]);
        joint[k][v] =
            weigh(weight, responsibility - exponential(logits[k][v] - top_logit) / shares);
    }
    return weigh(weight, top - top_logit + logarithm(sum / shares) + 0.0f * sum - HALF_LOG_2PI);
}

static float tile_likelihood(const Job *job, const float *position, const Column *out,
                             const Column *y, const Column *bounds, const vec *weights,
                             Column *delta, vec *sums, int vectors) {
    int64_t columns = job->target_columns, noise = job->size - columns;
    vec total = {0};
    for (int v = 0; v < vectors; v++) switch (job->likelihood) {
        case GAUSSIAN:
            total += gaussian(columns, v, out, y, weights[v], delta,
                              job->log_noise ? job->log_noise : position + noise,
                              job->log_noise ? NULL : sums + noise);
            break;
        case HETEROSCEDASTIC:
            total += heteroscedastic(columns, v, out, y, bounds, weights[v], delta,
                                     job->min_variance, job->max_log_sd);
            break;
        case MIXTURE:
            total += mixture(job->layers[job->depth - 1].outputs / 3, v, out, y, bounds,
                             weights[v], delta, job->min_variance, job->max_log_sd);
            break;
        case NEGATIVE_BINOMIAL:
            total += negative_binomial(columns, v, out, y, weights[v], delta);
            break;
        case BERNOULLI: total += bernoulli(columns, v, out, y, weights[v], delta); break;
        default:
            total += categorical(job->layers[job->depth - 1].outputs, v, out, y, weights[v], delta);
        }
    return lane_sum(total);
}
