"""This module measures how well a posterior predicts rows at hand, for tuning and for checks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dubito.data import Batch
from dubito.inference import Problem
from dubito.inference.examination import SAMPLE_ROWS
from dubito.likelihoods import Bernoulli, Categorical, Gaussian
from dubito.network import trials
from dubito.posterior import Draws, Empirical, NetworkPosterior
from dubito.predictive import Predictive, scores

#: Checks and tuning predict with so many draws and rows: enough for a mean, and quick.
DRAWS, TRIAL_ROWS = 16, 512
#: Tuning lets the spread cost this share of the model's gain over a constant, and checks warn
#: where less than this share is kept.
TOLERATED_LOSS, MIN_KEPT = 0.1, 0.5
#: A smaller gain counts as this much, since a share of next to nothing would be noise.
GAIN_FLOOR = 0.1
#: Each stride of a search predicts anew, so it ends after so many, or on gaining fewer nats.
MAX_STRIDES, MIN_IMPROVEMENT = 8, 1e-4
#: The share of the gain to keep; a regression's training rows flatter it, so they ask for less.
_ENOUGH, _ENOUGH_ON_TRAINING_ROWS = 0.95, 0.6
#: The constant is fitted to the very rows that it is scored on, which flatters it on fewer.
_MIN_TARGETS = 20
#: Validation rows with up to so many numbers in all are kept in memory, to be scored many times.
_KEPT_INPUTS, _KEPT_OUTPUTS = 2**26, 2**20


def thin_rows(batches: Sequence[Batch], count: int) -> list[Batch]:
    """Return about `count` rows, taken evenly from all the batches."""
    step = math.ceil(sum(batch.rows for batch in batches) / count)
    if len(batches) >= step:
        return list(batches[::step])
    return [b.take(slice(None, None, step)) if b.divisible else b for b in batches]


def many_batches(problem: Problem, *, held_out: bool) -> Sequence[Batch]:
    """Return all the training or validation rows if they can be kept, or else their sample."""
    sample, data, rows = problem.sample, problem.data, problem.rows
    if held_out and problem.validation is not None:
        sample, data, rows = problem.validation_sample, problem.validation, problem.validation_rows
    if not sample or data.processes.is_distributed or (problem.max_rows and not held_out):
        return sample
    inputs, outputs = sample[0].inputs.elements, problem.network.output_size(sample[0].inputs)
    share = rows / sample[0].rows
    is_small = share * inputs <= _KEPT_INPUTS and share * outputs <= _KEPT_OUTPUTS
    is_whole = sum(batch.rows for batch in sample) == rows
    return list(data.chunks(SAMPLE_ROWS)) if is_small and not is_whole else sample


def point_estimate(problem: Problem) -> NetworkPosterior:
    """Return the problem's starts as a posterior with no spread."""
    return NetworkPosterior(
        method=None,
        likelihood=problem.likelihood,
        prior={},
        engine="loop",
        network=problem.network,
        draws=problem.starts,
    )


def summed_nll(predictions: Iterable[tuple[Predictive, Tensor]]) -> float:
    """Return the NLL of all the observed targets, whose weights are scaled to a mean of 1."""
    losses, weights = map(
        torch.cat, zip(*(p.weighted_losses(y) for p, y in predictions), strict=True)
    )
    return (losses.where(weights > 0, 0) @ weights / weights.mean()).item() if weights.any() else 0


def mean_nll(posterior: NetworkPosterior, batches: Sequence[Batch]) -> float:
    """Return the negative log-likelihood for each observed target."""
    pairs = (p.weighted_losses(targets) for p, targets in posterior.predict_batches(batches))
    losses, weights = map(torch.cat, zip(*pairs, strict=True))
    return (losses.where(weights > 0, 0) @ weights / weights.sum().clamp_min(1e-300)).item()


class SkillScore:
    """A skill score says how much of the starting model's gain over a constant a posterior keeps.

    It is measured on validation rows, or else on training rows.

    A regression that has learned its rows by heart gains without limit in NLL. So on training
    rows, a posterior is held to the model's squared error and to the NLL that its own squared
    error allows, and much less of either is `enough` to keep.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._rows = thin_rows(problem.validation_sample or problem.sample, TRIAL_ROWS)
        self.numbers, self._constant = not has_classes(problem), constant_nll(problem)
        self._may_be_memorised = self.numbers and not problem.validation_sample
        self.enough = _ENOUGH_ON_TRAINING_ROWS if self._may_be_memorised else _ENOUGH

    def kept(self, posterior: NetworkPosterior) -> float:
        """Return the share of the gain that the posterior keeps, which is at most 1."""
        start, nll = self._problem.starts[:1], mean_nll(posterior, self._rows)
        if self._may_be_memorised:
            baseline, error = self._error(start), self._error(posterior.draws[: 2 * DRAWS])
            of_error = _share(error, baseline, 1)
            return min(of_error, _share(nll, self._gaussian_nll(error), self._constant))
        baseline = mean_nll(replace(posterior, draws=start, representation=Empirical()), self._rows)
        if self.numbers:
            baseline = min(baseline, self._gaussian_nll(self._error(start)))
        return _share(nll, baseline, self._constant)

    def finding(self, kept: float) -> str:
        """Return that share as a clause for a check's message."""
        share = min(1, max(0, kept))
        where = "validation" if self._problem.validation_sample else "training"
        return f"it keeps {share:.0%} of the model's gain over a constant on {where} rows"

    def _error(self, draws: Draws) -> float:
        return error_ratio(self._problem, draws, self._rows) or 1e-30

    def _gaussian_nll(self, error: float) -> float:
        """Return the NLL of a Gaussian with just that error ratio, or ∞ if the noise is given."""
        given = isinstance(self._problem.likelihood, Gaussian) and self._problem.likelihood.noise_sd
        return math.inf if given or error <= 1e-30 else self._constant + math.log(error) / 2


def _share(loss: float, best: float, constant: float) -> float:
    """Return where the loss lies between the constant's, at 0, and the best, at 1."""
    return min(1, 1 - (loss - best) / max(GAIN_FLOOR, constant - best))


def constant_nll(problem: Problem) -> float:
    """Return the training NLL of the labels' frequencies, or of a Gaussian for each output."""
    parts = [batch.targets.double() for batch in problem.sample]
    weights = torch.cat([b.weights_like(b.targets).flatten().double() for b in problem.sample])
    targets = torch.cat([part.flatten() for part in parts])
    if has_classes(problem):
        observed = problem.likelihood.observed(targets)
        masses = targets[observed].long().bincount(weights[observed])
        return torch.special.entr(masses / masses.sum().clamp_min(1e-300)).sum().item()
    widths = {part.shape[-1] if part.ndim > 1 else 1 for part in parts}
    width = min(widths) if len(widths) == 1 else 1
    columns, weights = targets.view(-1, width), weights.view(-1, width)
    variances = _squared_deviations(columns, weights) / weights.sum(0).clamp_min(1e-300)
    return 0.5 * (2 * math.pi * math.e * variances).log().mean().item()


def _squared_deviations(table: Tensor, weights: Tensor) -> Tensor:
    """Return each column's weighted sum of squares around its weighted mean."""
    means = (weights * table).sum(0) / weights.sum(0).clamp_min(1e-300)
    return (weights * (table - means).square()).sum(0)


def with_noise_from_validation(problem: Problem, posterior: NetworkPosterior) -> NetworkPosterior:
    """Return the posterior with the noise level that best predicts any validation data.

    This is for methods whose noise would otherwise be that of the training residuals. The shift in
    the log noise is found on three ever finer grids.
    """
    log_noise = posterior.draws.log_noise
    if not (problem.validation_sample and log_noise.numel()):
        return posterior
    pairs = list(posterior.predict_batches(problem.validation_sample))

    def nll(shift: float) -> float:
        arguments = problem.likelihood, log_noise + shift
        return summed_nll((Predictive(p.outputs, *arguments).scored_like(p), y) for p, y in pairs)

    best = 0.0
    for stride in (2, 0.4, 0.08):
        best = min((best + stride * step for step in range(-3, 6)), key=nll)
    return replace(posterior, draws=replace(posterior.draws, log_noise=log_noise + best))


def error_ratio(
    problem: Problem, draws: Draws, batches: Sequence[Batch], least: int = _MIN_TARGETS
) -> float | None:
    """Return the squared error over a constant's, or None if the targets are too few or equal.

    For classes, it is the better of that ratio and the NLL's.

    By the NLL alone, a good but overconfident model would look untrained.
    """
    if sum(batch.targets.numel() for batch in batches) < least:
        return None
    errors, seen, counted = torch.zeros(2, dtype=torch.float64), [], []
    for batch in batches:
        outputs = problem.network.checked_outputs(draws.weights, draws.buffers, batch.inputs)
        outputs = outputs if batch.offsets is None else outputs + batch.offsets
        predictive = Predictive(outputs, problem.likelihood, draws.log_noise)
        targets = predictive.align(batch.targets)
        weights, observed = batch.weights_like(targets), problem.likelihood.observed(targets)
        if not predictive.is_classes:
            errors += (weights * (predictive.mean - targets.double()).square()).sum().item()
            seen.append(targets.double().reshape(len(targets), -1))
            counted.append(weights.double().reshape(len(targets), -1))
        elif observed.any():
            values = scores.pointwise([(predictive, batch.targets)])
            counted.append(weights[observed].double().cpu())
            errors += torch.stack([values["nll"], values["brier"]]) @ counted[-1]
            seen.append(targets[observed].long().cpu())
    if predictive.is_classes:
        _, kinds, counts = torch.cat(seen).unique(return_inverse=True, return_counts=True)
        masses = kinds.bincount(torch.cat(counted))
        shares = masses / masses.sum().clamp_min(1e-300)
        entropy, brier = torch.special.entr(shares).sum(), 1 - shares @ shares
        # A label that occurs once is a new one to a constant, which must spread its chance over
        # all the classes that it has not seen (Good 1953).
        if singles := int((counts == 1).sum()):
            spread = max(1, (predictive.per_draw().shape[-1] - len(counts)) / singles)
            entropy = entropy + singles / counts.sum() * math.log(spread)
        constant = masses.sum() * torch.stack([entropy, brier])
    else:
        width = seen[0].shape[1] if len({part.shape[1] for part in seen}) == 1 else 1
        tables = (torch.cat([p.reshape(-1, width) for p in parts]) for parts in (seen, counted))
        constant = _squared_deviations(*tables).sum().cpu()
    return min((errors / constant).min().item(), 1e30) if constant.min() > 0 else None


def has_classes(problem: Problem) -> bool:
    """Return whether the model predicts classes, and not numbers."""
    if type(problem.likelihood) in (Categorical, Bernoulli, Gaussian):
        return not isinstance(problem.likelihood, Gaussian)
    start, first = problem.starts[:1], trials.few_rows(problem.sample[0].inputs)
    outputs = problem.network.outputs(start.weights, start.buffers, first)
    return Predictive(outputs, problem.likelihood, start.log_noise).is_classes


def output_shape(problem: Problem) -> torch.Size:
    """Return the shape of one row's outputs."""
    start, first = problem.starts[:1], trials.few_rows(problem.sample[0].inputs)
    return problem.network.outputs(start.weights, start.buffers, first).shape[2:]
