"""This module makes a posterior of the Gaussian that IVON trained in a user's loop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from dubito.checks import Check
from dubito.diagnostics import quality
from dubito.errors import InputError
from dubito.inference import Problem
from dubito.likelihoods import Gaussian
from dubito.methods.base import Method
from dubito.methods.ivon import IVON
from dubito.methods.noise import mended
from dubito.optim import chain_checks
from dubito.optim.sampled import prior_of_weight_decay
from dubito.posterior import NetworkPosterior
from dubito.runtime import Run
from dubito.storage.codec import TRANSIENT


def trained_gaussian(
    ivon: IVON, sds: Mapping[str, Tensor], precisions: Mapping[str, float], rows: int | None
) -> Method:
    """Return a method that takes no step, and lays these sds around the model's weights.

    Args:
        precisions: Those of each parameter's prior.
        rows: What the optimiser was told of the size of the data, if anything.
    """
    return _TrainedGaussian(ivon, sds, precisions, rows)


@dataclass(frozen=True)
class _TrainedGaussian(Method):
    """This method is IVON with sds that were found already."""

    ivon: IVON
    sds: Mapping[str, Tensor] = field(metadata=TRANSIENT)
    precisions: Mapping[str, float]
    rows: int | None

    remedy = "Train with a lower ess or a lower hess_init, or adjust it with db.calibrate."

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        if problem.prior is not None:
            raise InputError(
                "IVON's prior is its weight_decay, and cannot change. Leave prior out."
            )
        layout, start = problem.network.layout, problem.starts
        sd = layout.flatten(self.sds).to(start.weights)
        scale, checks = 1.0, []
        if type(problem.likelihood) is Gaussian and start.log_noise.numel():
            # A row's NLL is its mean squared error times outputs/(2σ²), and so is the curvature.
            variance = (2 * start.log_noise).exp().mean().item()
            scale = math.sqrt(2 * variance / problem.sample[0].targets[0].numel())
            finding = "No noise_sd was given, so the loss is taken for the mean squared error, "
            finding += f"and the sds are multiplied by {scale:.3g} to suit the noise."
            checks.append(Check("squared_error", scale, "ok", finding))
        posterior = self.ivon.around(problem, start, scale * sd, run)
        posterior = quality.with_noise_from_validation(problem, posterior)
        checks.append(self.ivon.spread(problem, posterior))
        checks += chain_checks.rows(problem, self.rows) if self.rows else []
        prior = prior_of_weight_decay({n: self.precisions[n] / scale**2 for n in layout.shapes})
        return mended(problem, replace(posterior, prior=prior, checks=tuple(checks)), run)
