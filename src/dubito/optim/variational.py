"""This module makes a posterior of the Gaussian that IVON trained in a user's loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from dubito.diagnostics import quality
from dubito.errors import InputError
from dubito.inference import Problem
from dubito.methods.base import Method
from dubito.methods.ivon import IVON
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
        posterior = self.ivon.around(problem, start, sd, run)
        posterior = quality.with_noise_from_validation(problem, posterior)
        checks = [*self.ivon.checks_of(problem, posterior)]
        checks += chain_checks.rows(problem, self.rows) if self.rows else []
        prior = prior_of_weight_decay({name: self.precisions[name] for name in layout.shapes})
        return replace(posterior, prior=prior, checks=tuple(checks))
