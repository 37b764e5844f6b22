/* The whole kernel, compiled once per instruction set. The including file defines:
 *   VARIANT      the name of the table to export
 *   LANES        floats in a vector
 *   UNITS, SPAN  a product keeps the sums of so many units, for so many vectors, in registers
 *   OUTER_WIDTH  a gradient keeps those of 4 units, for so many inputs
 *   INTRINSIC    the spelling of min, max and sqrt, where there is one; DOUBLE_INTRINSIC likewise
 */
#include "vector.h"

#include "layers.h"
#include "special.h"

#include "likelihoods.h"
#include "terms.h"

#include "mlp.h"
#include "noise.h"

#include "adam.h"
#include "langevin.h"
#include "mclmc.h"
#include "nuts.h"

#include "doubles.h"
#include "summaries.h"

static size_t scratch_floats(const Job *job, int64_t task) {
    switch (task) {
    case OUTPUTS: return forward_floats(job);
    case GRADIENTS: return density_floats(job);
    case ADAM: return density_floats(job) + padded(job->size);
    case LANGEVIN: return density_floats(job) + 2 * padded(job->size);
    case MCLMC: return density_floats(job) + MCLMC_VECTORS * padded(job->size);
    case NUTS: return density_floats(job) + NUTS_VECTORS * padded(job->size);
    case NUMBERS:
    case CLASSES: return summary_floats(job);
    default: return padded(job->size);
    }
}

const Variant VARIANT = {
    scratch_floats,
    {outputs_task, gradients_task, adam_task, mclmc_task, noise_task, nuts_task, langevin_task,
     numbers_task, classes_task},
};
