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
        return _by_row(_by_target(likelihood, outputs, batch, log_noise), batch)
    is_plain = outputs.ndim == 2 and batch.targets.ndim == 1 and batch.probabilities is None
    if type(likelihood) is not Categorical or not is_plain:
        return log_likelihood(likelihood, outputs[None], batch, log_noise[None])[0]
    # One operation in place of a dozen, which shows in the time of a step.
    terms = -nn.functional.cross_entropy(
        _with_offsets(outputs, batch),
        batch.targets.long(),
        reduction="none",
        label_smoothing=likelihood.label_smoothing,
    ).double()
    return terms if batch.weights is None else terms * batch.weights


def log_mean_likelihood(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> Tensor:
    """Return the log of each row's mean likelihood over the draws, with no weights."""
    terms = log_likelihood(likelihood, outputs, batch._replace(weights=None), log_noise)
    return terms.logsumexp(0) - math.log(len(outputs))


def with_labels(likelihood: Likelihood, batch: Batch, outputs: Tensor) -> Batch:
    """Return the batch with its targets as the likelihood takes them, given outputs like its own.

    Labels are drawn from soft ones by a seed that the inputs decide, so every pass has the same.
    """
    targets, probabilities = likelihood.labels_of(batch.targets, outputs)
    if probabilities is None:
        return batch._replace(targets=targets)
    dense = (tensor for tensor in batch.inputs.tensors if tensor.layout == torch.strided)
    seed = hash(sum(tensor.float().nan_to_num(0, 0, 0).sum().item() for tensor in dense))
    targets = likelihood.labels_of(batch.targets, outputs, seed % 2**63)[0]
    return batch._replace(targets=targets, probabilities=probabilities)


def _by_row(terms: Tensor, batch: Batch) -> Tensor:
    """Sum terms `(draws, rows, targets)` over each row's targets, by their weights."""
    if batch.weights is None:
        return terms.sum(2, dtype=torch.float64)
    return (terms.double() * batch.weights.reshape(batch.rows, -1)).sum(2)


def _by_target(likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor) -> Tensor:
    shape, smoothing = (len(outputs), batch.rows, -1), getattr(likelihood, "label_smoothing", 0)
    if batch.probabilities is not None:
        predicted: Any
        predicted, _, observed = observe(likelihood, outputs, batch, log_noise)
        logs = predicted.log_probs_per_draw()
        terms = (logs * batch.probabilities.reshape(logs.shape[1:])).sum(-1)
        return (terms * observed).reshape(shape)
    terms = likelihood.log_prob(_with_offsets(outputs, batch), batch.targets, log_noise)
    terms = terms.reshape(shape)
    if smoothing:
        predicted, _, observed = observe(likelihood, outputs, batch, log_noise)
        evenly = predicted.log_probs_per_draw().mean(-1) * observed
        return terms.lerp(evenly.reshape(shape), smoothing)
    if batch.bounds is None:
        return terms
    parts: Any = likelihood.distribution_given(_with_offsets(outputs, batch), log_noise)
    if not isinstance(parts, TransformedMixture):
        parts = TransformedMixture(parts.loc, parts.scale, torch.zeros_like(parts.loc))
    lower, upper = batch.bounds.unbind(1)
    masses = log_prob_within(parts, lower, upper.where(lower < upper, math.inf))
    return torch.where(lower < upper, masses, terms.sum(2, dtype=torch.float64))[..., None]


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
