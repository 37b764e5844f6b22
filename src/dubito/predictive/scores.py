"""This module scores a predictive distribution, by means over the observed target elements."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor
from torch.distributions import Categorical, constraints

from dubito.distributions import ClassMarginal, NumericMarginal
from dubito.errors import InputError
from dubito.predictive.mixture import Predictive
from dubito.predictive.ranking import Ranking

#: Coverage is scored for the interval that `Predictive.interval` gives by default.
COVERAGE_LEVEL = 0.95
#: This is the customary number (Guo et al. 2017, https://arxiv.org/abs/1706.04599).
ECE_BINS = 15
#: The perplexity is capped at the exponential of this, since `math.exp` overflows near 710.
_MAX_LOG_PERPLEXITY = 700
#: Sums are kept in this unit, so that billions of finite values have a finite sum. Dividing by a
#: power of two loses no digits.
_SUM_UNIT = 2.0**32
#: A censored row's CRPS is taken from so many samples.
_CRPS_SAMPLES = 400
_NOTHING_TO_SCORE = "there is nothing to score: no rows, or every label is ignored."

#: For each quantity, its value at every observed target element.
Pointwise = dict[str, Tensor]


@dataclass
class Totals:
    """Totals hold all that the summary scores need, in a size that does not grow with the rows.

    Attributes:
        count: The number of scored values.
        sums: The sum of each quantity, in units of `_SUM_UNIT`.
        gaps: For classes, the number of right answers less the summed confidence, in each bin.
        rankings: For two classes, that of each column.
    """

    count: int = 0
    weight: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    gaps: Tensor = field(default_factory=lambda: torch.zeros(ECE_BINS, device="cpu").double())
    rankings: dict[int, Ranking] = field(default_factory=dict)

    @classmethod
    def of(cls, predictions: Iterable[tuple[Predictive, Tensor]]) -> "Totals":
        """Score (predictive, targets) pairs one by one, and keep nothing of them."""
        totals = cls()
        for predictive, targets in predictions:
            totals.add(_score_batch(predictive, targets, {}))
        if not totals.count:
            raise InputError(_NOTHING_TO_SCORE)
        return totals

    def add(self, values: Pointwise) -> None:
        """Count these elements in."""
        weights = values.get("weight", torch.ones_like(values["nll"]))
        sums = {
            name: (value / _SUM_UNIT * weights).where(weights > 0, 0).sum().item()
            for name, value in values.items()
        }
        self.merge(Totals(len(weights), weights.sum().item(), sums))
        if "correct" in values:
            self.gaps += _gaps_by_bin(values["confidence"], values["correct"], weights)
        if "log_odds" in values:
            for column in values["column"].unique().tolist():
                is_its = values["column"] == column
                parts = values["log_odds"], values["target"], weights
                self._rank(int(column), Ranking.of(*(part[is_its] for part in parts)))

    def _rank(self, column: int, ranking: Ranking) -> None:
        for part in ranking.parts:
            self.rankings.setdefault(column, Ranking()).add(part)

    def merge(self, other: "Totals") -> None:
        """Count in the elements of other totals."""
        self.count, self.weight = self.count + other.count, self.weight + other.weight
        self.sums |= {name: self.sums.get(name, 0) + total for name, total in other.sums.items()}
        self.gaps += other.gaps
        for column, ranking in other.rankings.items():
            self._rank(column, ranking)

    def scores(self) -> dict[str, float]:
        """Return the scores that `evaluate` reports."""
        if not self.weight:
            raise InputError("there is nothing to score: every row has a weight of 0.")
        means = {name: total / (self.weight / _SUM_UNIT) for name, total in self.sums.items()}
        if "correct" in means:
            ranked = [each for ranking in self.rankings.values() if (each := ranking.scores())]
            return {
                "nll": means["nll"],
                "perplexity": math.exp(min(means["nll"], _MAX_LOG_PERPLEXITY)),
                "accuracy": means["correct"],
                "brier": means["brier"],
                "ece": self.gaps.abs().sum().item() / self.weight,
                **{name: fmean(each[name] for each in ranked) for name in (ranked or [{}])[0]},
            }
        return {
            "nll": means["nll"],
            "rmse": math.sqrt(means["squared_error"]),
            "crps": means["crps"],
            "coverage": means["covered"],
        }


def pointwise(
    predictions: Iterable[tuple[Predictive, Tensor]],
    *,
    with_uncertainty: bool = False,
    with_information: bool = False,
) -> Pointwise:
    """Go through (predictive, targets) pairs, keeping only a few numbers per element.

    Besides its scores, an element has its "target", its "row", and the "column" whose elements a
    constant prediction would serve together. A number also has its "median" and "mean".

    Args:
        with_uncertainty: Add the entropy or the variance, as "uncertainty".
        with_information: Add the mutual information between the target and the weights, as
            "information". For a number it is that of a Gaussian.
    """
    parts, rows = [], 0
    for p, targets in predictions:
        extras = {} if p.is_classes else {"median": p.quantile(0.5), "mean": p.mean}
        if with_uncertainty:
            extras["uncertainty"] = p.entropy if p.is_classes else p.variance
        if with_information:
            extras["information"] = (
                p.epistemic if p.is_classes else (p.epistemic / p.aleatoric).log1p() / 2
            )
        parts.append(_score_batch(p, targets, extras))
        parts[-1]["row"] += rows
        rows += len(p)
    if not sum(len(part["nll"]) for part in parts):
        raise InputError(_NOTHING_TO_SCORE)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def summarise(values: Pointwise) -> dict[str, float]:
    """Reduce the pointwise values to the scores that `evaluate` reports."""
    totals = Totals()
    totals.add(values)
    return totals.scores()


def of_column(values: Pointwise, places: Tensor) -> Pointwise:
    """Return the values at some places, which are those of one column."""
    return {name: column[places] for name, column in values.items()} | {
        "column": 0 * places.double()
    }


def calibration_error(confidence: Tensor, correct: Tensor) -> Tensor:
    """Return the expected calibration error, along the last axis.

    It is `Σ_b (n_b/n) |accuracy_b - confidence_b|`, over 15 equal bins (lo, hi].

    >>> calibration_error(torch.tensor([0.92, 0.92, 0.62, 0.62]), torch.tensor([1.0, 0, 1, 1]))
    tensor(0.4000)
    """
    return _gaps_by_bin(confidence, correct).abs().sum(-1) / len(confidence)


def _gaps_by_bin(confidence: Tensor, correct: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the sum of `correct - confidence` in each bin of confidence, along the last axis."""
    bins = ((confidence * ECE_BINS).ceil().long() - 1).clamp(0, ECE_BINS - 1)
    zeros = correct.new_zeros(*correct.shape[:-1], ECE_BINS)
    return zeros.index_add(-1, bins, weights * (correct - confidence))


def _score_batch(predictive: Predictive, targets: Tensor, extras: Pointwise) -> Pointwise:
    """Return a batch's scores and extras at its observed elements: flat, in float64, on the CPU."""
    nll = predictive.losses(targets, censored := predictive.censored)
    if not predictive.is_classes and predictive.prototype.components.support is constraints.real:
        # No target is impossible here, so an infinite loss has only overflowed.
        nll = nll.clamp_max(torch.finfo(nll.dtype).max)
    aligned = predictive.align(targets.to(nll.device))
    observed = predictive.likelihood.observed(aligned)
    values = {"nll": nll.reshape(aligned.shape), "target": aligned, **extras}
    if predictive.is_classes:
        soft = predictive.probabilities
        truth = aligned.long().where(observed, 0) if soft is None else soft
        columns = predictive.reduce(_class_scores, truth)
        names = ("correct", "confidence", "brier", "log_odds")
        values |= dict(zip(names, columns.unbind(-1), strict=False))
    else:
        columns = predictive.reduce(_number_scores, aligned.double())
        values |= dict(zip(("squared_error", "crps", "variance"), columns.unbind(-1), strict=True))
        values["covered"] = predictive.covers(
            predictive.completed(aligned.double()), COVERAGE_LEVEL
        )
        if predictive.written is not None:
            values |= _errors_as_written(predictive, predictive.written, values)
        if censored is not None:
            values |= _least_errors(predictive, values["target"].double(), censored, values["crps"])
    if predictive.weights is not None:
        values["weight"] = predictive.weights
    places = observed.nonzero().double().cpu()
    has_columns = aligned.ndim == 2 and not isinstance(predictive.prototype.components, Categorical)
    where = {"row": places[:, 0], "column": places[:, -1] * has_columns}
    return {name: value[observed].double().cpu() for name, value in values.items()} | where


def _errors_as_written(p: Predictive, written: Tensor, values: Pointwise) -> Pointwise:
    """Return the errors of impossible values, given the scores of the nearest possible ones.

    Between a value and the nearest possible one the cdf F is flat, so the CRPS changes by 2F - 1
    for each unit. The NLL would be infinite, and stays that of the nearest.
    """
    nearest, (lower, upper) = values["target"].double(), p.interval(COVERAGE_LEVEL)
    is_inside = (lower <= written) & (written <= upper)
    return {
        "target": written,
        "squared_error": (p.mean - written).square(),
        "crps": values["crps"] + (written - nearest) * (2 * p.cdf((written + nearest) / 2) - 1),
        "covered": values["covered"] * (is_inside | (written == nearest)),
    }


def _least_errors(p: Predictive, targets: Tensor, censored: Tensor, crps: Tensor) -> Pointwise:
    """Return the errors that are certain, where some targets are only known to be larger.

    The squared error is the median's, since the mean rests on values that no row has shown. A
    censored row's CRPS is the integral of F² up to its target.
    """
    misses = targets - p.quantile(0.5)
    samples = p.sample(_CRPS_SAMPLES).minimum(targets).sort(0).values
    shares = torch.arange(1, len(samples) + 1).to(samples)[:, None] / len(samples)
    partial = (samples.diff(dim=0, append=targets[None]) * shares.square()).sum(0)
    return {
        "squared_error": torch.where(censored, misses.clamp_min(0), misses).square(),
        "crps": torch.where(censored, partial, crps),
        "censored": censored,
    }


def _class_scores(part: ClassMarginal, truth: Tensor) -> Tensor:
    """Stack whether the top class is right, its probability and the Brier score on a last axis.

    The truth is labels, or soft labels, which give the scores' means. Two classes also get the
    log-odds of the second.
    """
    probs = part.probs()
    confidence, favourite = probs.max(-1)
    if truth.is_floating_point():
        correct, of_truth = truth.gather(-1, favourite[..., None])[..., 0], (probs * truth).sum(-1)
    else:
        correct, of_truth = favourite == truth, probs.gather(-1, truth[..., None])[..., 0]
    columns = [correct.to(probs), confidence, probs.square().sum(-1) - 2 * of_truth + 1]
    if probs.shape[-1] == 2:
        columns.append(probs.clamp_min(1e-300).log().diff(dim=-1)[..., 0].clamp(-1e3, 1e3))
    return torch.stack(columns, dim=-1)


def _number_scores(part: NumericMarginal, targets: Tensor) -> Tensor:
    """Return the squared error, the CRPS and the variance on a last axis."""
    return torch.stack([(part.mean() - targets).square(), part.crps(targets), part.variance()], -1)
