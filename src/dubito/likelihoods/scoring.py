"""Every method meets the likelihood through the functions here, which take a whole batch.

So on torch, whatever a batch carries beside its targets is applied here and in no method. The fused
kernel has its own copy of the formulas, and scores of predictions come from `Predictive`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dubito.data import Batch
from dubito.distributions import Marginal, TransformedMixture, marginal
from dubito.distributions.ranges import log_prob_within
from dubito.likelihoods.base import Likelihood
from dubito.likelihoods.classes import Categorical


def log_likelihood(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> Tensor:
    """Return each row's log-likelihood under each draw, `(draws, rows)`, in float64.

    Args:
        outputs: The network's, `(draws, rows, ...)`. A training step has only one draw, and
            leaves that axis out of `outputs`, `log_noise` and the result.
        log_noise: The inferred noise levels, `(draws, k)`.
    """
    if log_noise.ndim == 2:
        terms = _unweighted(likelihood, outputs, batch, log_noise)
    elif type(likelihood) is Categorical and outputs.ndim == 2 and batch.targets.ndim == 1:
        # One operation in place of a dozen, which shows in the time of a step.
        logits = _with_offsets(outputs, batch)
        terms = -nn.functional.cross_entropy(
            logits, batch.targets.long(), reduction="none"
        ).double()
    else:
        terms = _unweighted(likelihood, outputs[None], batch, log_noise[None])[0]
    return terms if batch.weights is None else terms * batch.weights


def log_mean_likelihood(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> Tensor:
    """Return the log of each row's mean likelihood over the draws, times the row's weight."""
    terms = _unweighted(likelihood, outputs, batch, log_noise).logsumexp(0) - math.log(len(outputs))
    return terms if batch.weights is None else terms * batch.weights


def _unweighted(likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor) -> Tensor:
    outputs = _with_offsets(outputs, batch)
    terms = likelihood.log_prob(outputs, batch.targets, log_noise)
    terms = terms.reshape(len(outputs), batch.rows, -1).sum(2, dtype=torch.float64)
    if batch.bounds is None:
        return terms
    parts: Any = likelihood.distribution_given(outputs, log_noise)
    if not isinstance(parts, TransformedMixture):
        parts = TransformedMixture(parts.loc, parts.scale, torch.zeros_like(parts.loc))
    lower, upper = batch.bounds.unbind(1)
    masses = log_prob_within(parts, lower, upper.where(lower < upper, math.inf))
    return torch.where(lower < upper, masses, terms)


def observe(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> tuple[Marginal, Tensor, Tensor]:
    """Return a batch's distribution, its targets in that shape, and the mask of those that count.

    This serves whatever needs more than the log-likelihood, such as the Fisher matrix.
    """
    distribution = likelihood.distribution_given(_with_offsets(outputs, batch), log_noise)
    targets = likelihood.align(distribution, batch.targets)
    return marginal(distribution), targets, likelihood.observed(targets)


def _with_offsets(outputs: Tensor, batch: Batch) -> Tensor:
    return outputs if batch.offsets is None else outputs + batch.offsets
