/* Microcanonical Langevin Monte Carlo. Its twin, algorithms/mcmc/mclmc.py, has the formulas. */

typedef struct {
    const Job *job;
    int64_t index;
    size_t n; /* the vectors' padded length; the padding is 0 */
    float *scratch, *position, *velocity, *gradient, *scale, *noise, *old_position, *old_gradient;
    float *scaled; /* the gradient times the scale */
    double log_density, scaled_norm;
} Chain;

enum { MCLMC_VECTORS = 8 };

static void mix(float *restrict x, float a, const float *restrict y, float b, size_t n) {
    for (size_t i = 0; i < n; i++) x[i] = a * x[i] + b * y[i];
}

/* velocity = the unit vector along a * velocity + b * direction */
static void turn(Chain *c, double a, const float *direction, double b) {
    mix(c->velocity, a, direction, b, c->n);
    float inverse = 1 / sqrt(dot(c->velocity, c->velocity, c->n));
    for (size_t i = 0; i < c->n; i++) c->velocity[i] *= inverse;
}

static void precondition(Chain *c) {
    for (size_t i = 0; i < c->n; i++) c->scaled[i] = c->gradient[i] * c->scale[i];
    c->scaled_norm = sqrt(dot(c->scaled, c->scaled, c->n));
}

static void drift(Chain *c, float length) {
    for (size_t i = 0; i < c->n; i++) c->position[i] += length * c->scale[i] * c->velocity[i];
    c->log_density = log_density(c->job, c->index, c->position, c->gradient, c->scratch);
    precondition(c);
}

/* Returns the change in kinetic energy. */
static double kick(Chain *c, double length) {
    double freedom = c->job->size - 1, inverse = c->scaled_norm > 0 ? 1 / c->scaled_norm : 0;
    double cosine = fmin(1, fmax(-1, dot(c->velocity, c->scaled, c->n) * inverse));
    double delta = length * c->scaled_norm / freedom, turned = -expm1(-delta);
    turn(c, 2 * (1 - turned), c->scaled, turned * (2 - turned + cosine * turned) * inverse);
    return freedom * (delta + log1p(0.5 * (1 - cosine) * expm1(-2 * delta)));
}

/* McLachlan's integrator. Returns the energy error. */
static double integrate(Chain *c, double step_size) {
    const double outer = 0.1931833275037836;
    double error = c->log_density + kick(c, outer * step_size);
    drift(c, 0.5 * step_size);
    error += kick(c, (1 - 2 * outer) * step_size);
    drift(c, 0.5 * step_size);
    error += kick(c, outer * step_size);
    return isfinite(dot(c->velocity, c->velocity, c->n)) ? error - c->log_density : NAN;
}

static void tune(AdaptationState *tuner, double error, double aim, int64_t size) {
    if (!isfinite(error)) {
        tuner->step_size = tuner->max_step_size = 0.8 * tuner->step_size;
        return;
    }
    const double memory = 149.0 / 151.0;
    double ratio = error * error / (size * aim) + 1e-8;
    double weight = exp(-0.5 * pow(log(ratio) / 9, 2));
    tuner->error_sum = memory * tuner->error_sum + weight * ratio / pow(tuner->step_size, 6);
    tuner->weight_sum = memory * tuner->weight_sum + weight;
    tuner->step_size =
        fmin(pow(tuner->weight_sum / tuner->error_sum, 1.0 / 6), tuner->max_step_size);
}

static void mclmc_step(Chain *c, const Mclmc *run, int64_t step) {
    const uint32_t *seed = run->seeds + 2 * c->index;
    int64_t size = c->job->size, draw = 2 * (run->first_step + step);
    AdaptationState *tuner = run->adaptations + c->index;
    double noise_scale = sqrt(expm1(fmin(tuner->step_size / tuner->decoherence_length, 20)) / size);
    double old_log_density = c->log_density;
    memcpy(c->old_position, c->position, c->n * sizeof(float));
    memcpy(c->old_gradient, c->gradient, c->n * sizeof(float));

    draw_normal(seed, draw, c->noise, size);
    turn(c, 1, c->noise, noise_scale);
    double error = integrate(c, tuner->step_size);
    int accepted = fabs(error) <= run->max_error;
    if (!accepted) {
        memcpy(c->position, c->old_position, c->n * sizeof(float));
        memcpy(c->gradient, c->old_gradient, c->n * sizeof(float));
        memset(c->velocity, 0, c->n * sizeof(float)); /* so the noise alone sets the next one */
        c->log_density = old_log_density;
        precondition(c);
    }
    draw_normal(seed, draw + 1, c->noise, size);
    turn(c, 1, c->noise, accepted ? noise_scale : 1);

    run->errors[c->index * run->steps + step] = accepted ? error : NAN;
    if (run->energy_variances) tune(tuner, error, run->energy_variances[step], size);
}

static void mclmc_task(const Job *job, const void *arguments, int64_t chain, float *scratch) {
    const Mclmc *run = arguments;
    size_t n = padded(job->size), start = chain * job->size, bytes = job->size * sizeof(float);
    float *at = memset(scratch + density_floats(job), 0, MCLMC_VECTORS * n * sizeof(float));
    Chain c = {
        .job = job, .index = chain, .n = n, .scratch = scratch,
        .position = at, .velocity = at + n, .gradient = at + 2 * n, .scale = at + 3 * n,
        .noise = at + 4 * n, .old_position = at + 5 * n, .old_gradient = at + 6 * n,
        .scaled = at + 7 * n, .log_density = run->values[chain],
    };
    memcpy(c.position, job->positions + start, bytes);
    memcpy(c.velocity, run->velocities + start, bytes);
    memcpy(c.scale, run->scales + start, bytes);
    memcpy(c.gradient, run->gradients + start, bytes);
    precondition(&c);
    for (int64_t step = 0; step < run->steps; step++) mclmc_step(&c, run, step);
    memcpy(job->positions + start, c.position, bytes);
    memcpy(run->velocities + start, c.velocity, bytes);
    memcpy(run->gradients + start, c.gradient, bytes);
    run->values[chain] = c.log_density;
}
