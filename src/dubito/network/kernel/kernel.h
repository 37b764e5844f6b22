/* The fused kernel's interface. library.py mirrors these structs, field for field.
 *
 * Rows lie across the SIMD lanes: data are stored as (tiles, columns, TILE), and a tile goes
 * through the forward pass, the likelihood and the backward pass while it is in the cache.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TILE 64
#define WIDEST 16 /* floats in the widest vector of any variant */

enum { IDENTITY, RELU, SILU, TANH };
enum { GAUSSIAN, HETEROSCEDASTIC, BERNOULLI, CATEGORICAL, MIXTURE, NEGATIVE_BINOMIAL };
enum { BASELINE, AVX2, AVX512 };

typedef struct {
    int64_t inputs, outputs, activation;
    int64_t weight, bias; /* offsets into a position; bias is -1 if the layer has none */
} Layer;

/* Neighbouring weights with one log scale, which is counted from 1, or 0 for none. */
typedef struct {
    int64_t start, stop, scale;
} Stretch;

/* What an AdditiveNetwork has beside its layers. A row's inputs go on with its dense columns, its
 * indices and their values. A position goes on with the coefficients and the log scales.
 */
typedef struct {
    int64_t dense, look_ups;
    int64_t locations, first, repeats; /* each location adds to `repeats` outputs */
    int64_t coefficients, log_scales;  /* offsets into a position */
    int64_t runs;
    const Stretch *stretches; /* `runs` of them cover all weights */
    const float *factors;
} Terms;

/* One call's work: a task per chain, each with one position of `size` floats. */
typedef struct {
    int64_t variant, threads, chains, size;
    float *positions;

    int64_t depth;
    const Layer *layers;
    const Terms *terms; /* or NULL */
    int64_t rows;
    const float *inputs;

    int64_t likelihood, target_columns;
    const float *targets;     /* negative labels are ignored */
    const float *offsets;     /* added to the outputs, or NULL */
    const float *bounds;      /* HETEROSCEDASTIC, MIXTURE: two columns, or NULL */
    const float *row_weights; /* (chains, tiles, TILE), 0 in the padding */
    int64_t row_weight_stride; /* floats from one chain's weights to the next; 0 if shared */
    const float *log_noise;   /* GAUSSIAN: one per output, or NULL if they end the position */
    double min_variance;      /* HETEROSCEDASTIC, MIXTURE: added to the predicted variance */
    double max_log_sd;        /* the same: a cap on the predicted log sd */

    /* log density = likelihood_scale * log likelihood - sum precision (x - mean)^2 / 2 */
    double likelihood_scale;
    const float *prior_mean, *prior_precision;

    /* (steps, batch_tiles): the tiles that stand for all at each step; NULL to use all. */
    const int64_t *batches;
    int64_t batch_tiles;
} Job;

typedef struct {
    double *values;
    float *gradients;
} Gradients;

typedef struct {
    int64_t first_step, steps;
    const double *rates;  /* (chains, steps) */
    float *mean, *square; /* the two moments, (chains, size) */
} Adam;

typedef struct {
    double step_size, decoherence_length;
    double error_sum, weight_sum, max_step_size; /* the step-size tuner's memory */
} AdaptationState;

typedef struct {
    int64_t first_step, steps;
    const uint32_t *seeds; /* (chains, 2) */
    double *values;        /* with the gradients, those at the positions */
    float *gradients, *velocities;
    const float *scales; /* the diagonal preconditioner, (chains, size) */
    AdaptationState *adaptations;
    double max_error;               /* a step with a larger energy error is rejected */
    const double *energy_variances; /* the tuner's aim at each step, or NULL for no tuning */
    double *errors;                 /* (chains, steps); NaN marks a rejected step */
} Mclmc;

typedef struct {
    int64_t max_depth;
    const float *strides, *momenta; /* a stride is the step size times the scale */
    const double *uniforms;         /* (chains, 2 max_depth + 2^max_depth) */
    double *values;                 /* with the gradients, those at the positions */
    float *gradients;
    double *info; /* (chains, 3): mean acceptance, whether it diverged, and steps */
} Nuts;

typedef struct {
    int64_t first_step, steps;
    const uint32_t *seeds;
    const double *strides; /* (steps, 3): the step's factor, the momentum, and the virial's weight */
    double temperature;
    const float *reaches, *centres;
    const float *anchors, *anchor_gradients; /* the control variate's, or NULL for none */
    float *momenta;
    float *virials, *squares; /* sums over the steps, of (centre - position) gradient and gradient^2 */
} Langevin;

typedef struct {
    const uint32_t *seeds;
    int64_t draw;
    float *values;
} Noise;

/* For these two tasks a job's chains are tiles of rows, and its size counts a row's Gaussians under
 * all draws, or its classes.
 */
typedef struct {
    int64_t draws, rows, width;
    const float *outputs; /* (draws, rows, width) */
    double *results;      /* (summaries, rows) */
} Summaries;

/* `NumberOutcome.kernel_settings` explains the plain numbers. */
typedef struct {
    Summaries summaries;
    int64_t components, level_count;
    const double *levels, *probits;
    double mean, sd, min_sd, max_sd, least_noise, widening;
    double centre, knee, max_moment_scale; /* the transform; without one the knee is 0 */
    double max_abs, plausible_sds, max_plausible, log_overshoot;
    double low, high, latent_low, latent_high, negligible_sds, least_share;
} Numbers;

typedef struct {
    Summaries summaries;
    const double *offsets; /* added to the logits */
} Classes;

/* A task does one chain's share of a job, in scratch memory that belongs to its thread. That
 * memory starts as zeros.
 */
typedef void Task(const Job *job, const void *arguments, int64_t chain, float *scratch);

enum { OUTPUTS, GRADIENTS, ADAM, MCLMC, NOISE, NUTS, LANGEVIN, NUMBERS, CLASSES, TASKS };

typedef struct {
    size_t (*scratch_floats)(const Job *job, int64_t task);
    Task *tasks[TASKS];
} Variant;

extern const Variant dubito_baseline, dubito_avx2, dubito_avx512;

/* The best variant that this processor runs; it runs all lower ones too. */
int64_t dubito_best_variant(void);

/* Run a task for every chain. Returns 0, or -1 if memory ran out. */
int64_t dubito_run(const Job *job, int64_t task, const void *arguments);
