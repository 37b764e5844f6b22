"""What calibration does to a predictive distribution."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, Normal, StudentT

from dubito.base.blend import Blend
from dubito.base.settings import real_number
from dubito.errors import InputError, TrustWarning
from dubito.likelihoods import Categorical, Gaussian, Likelihood
from dubito.predictive import classes, numbers
from dubito.predictive.mixture import Predictive

#: Scores that are equal but for rounding count as tied.
_SLACK = 1e-5
_TILTS = 6


@dataclass(frozen=True)
class Temperature:
    """For classes, softmax(log p/value) of the mean; for numbers, a factor on the noise."""

    value: float

    def __call__(self, p: Predictive) -> Predictive:
        if p.is_classes:
            logits = p._map_rows(
                lambda law: self.logits(classes.log_probabilities(law)).movedim(0, 1)
            ).movedim(1, 0)
            if isinstance(p._outline, Bernoulli):
                return Predictive(logits[..., 1] - logits[..., 0], "bernoulli")
            shifts = getattr(p.likelihood, "shift_labels", None)
            return Predictive(logits, Categorical(class_dim=-1, shift_labels=shifts))
        log_noise, likelihood = p._given[0], p.likelihood
        if type(likelihood) is not Gaussian:
            return Predictive(p.outputs, _Widened(likelihood, self.value), log_noise)
        if likelihood.noise_sd is not None:
            levels = self.value * torch.tensor(likelihood.noise_sd, dtype=torch.float64)
            likelihood = replace(likelihood, noise_sd=levels.tolist())
        elif log_noise is not None:
            log_noise = log_noise + math.log(self.value)
        return Predictive(p.outputs, likelihood, log_noise, p._given[1])

    def logits(self, each: Tensor) -> Tensor:
        """From the draws' log probabilities, to draws that have the scaled mean."""
        log_draws = math.log(len(each))
        wanted = ((each.logsumexp(0) - log_draws) / self.value).log_softmax(-1)
        tilted = each / self.value
        for _ in range(_TILTS):  # Towards draws that both sum to 1 and have the right mean.
            tilted = tilted.log_softmax(-1)
            tilted = tilted + (wanted + log_draws - tilted.logsumexp(0))
        # What each still lacks of a sum of 1 is filled with that mean.
        sums = tilted.logsumexp(-1, keepdim=True)
        lacking = (1 - (sums - sums.amax(0)).exp()).clamp_min(1e-30).log()
        return torch.stack([tilted - sums.amax(0), lacking + wanted]).logsumexp(0)


@dataclass(frozen=True)
class _Widened(Likelihood):
    inner: Likelihood
    factor: float

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.distribution_given(outputs, None)

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        law = self.inner.distribution_given(outputs, log_noise)
        if not isinstance(law, Normal | StudentT | Blend | torch.distributions.Laplace):
            raise InputError(
                f'{type(law).__name__} has no noise to scale. Calibrate with method="conformal".'
            )
        law = copy.copy(law)
        law.scale = self.factor * law.scale
        return law


@dataclass(frozen=True)
class Conformal:
    """Split conformal prediction, from the sorted scores of rows that took no part in fitting."""

    scores: Tensor

    @classmethod
    def of(cls, predictions: Iterable[tuple[Predictive, Tensor]]) -> "Conformal":
        parts = []
        for p, targets in predictions:
            aligned = p._aligned(targets.to(p.outputs.device))
            if p.is_classes:
                scores = -p.log_prob(targets).reshape(aligned.shape)
            else:
                centre, below, above = _yardsticks(p)
                scores = ((aligned - centre) / above).maximum((centre - aligned) / below)
            parts.append(scores[p.likelihood.observed(aligned)].double().cpu())
        return cls(torch.cat(parts).sort().values)

    def __call__(self, p: Predictive) -> Predictive:
        guaranteed = _Guaranteed(p.outputs, p.likelihood, *p._given)
        guaranteed.conformal = self
        return guaranteed

    def limit(self, level: float) -> float:
        """The ⌈(n + 1) level⌉-th smallest score.

        >>> conformal = Conformal(torch.tensor([0.1, 0.2, 0.3, 0.3, 0.4, 0.5, 0.6, 0.7, 0.9]))
        >>> [round(conformal.limit(level), 6) for level in (0.75, 0.9, 0.3)]
        [0.7, 0.9, 0.3]
        """
        rank = math.ceil((len(self.scores) + 1) * level - 1e-9)
        if rank <= len(self.scores):
            return self.scores[max(1, rank) - 1].item()
        warnings.warn(
            f"{len(self.scores)} calibration values cannot vouch for a level of {level:g}, so the "
            f"answer holds everything. That takes {math.ceil(level / (1 - level) - 1e-9)} or more.",
            TrustWarning,
            stacklevel=3,
        )
        return math.inf


class _Guaranteed(Predictive):
    conformal: Conformal

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        self._require(False, "interval")
        limit = self.conformal.limit(real_number("the interval's level", level, above=0, below=1))
        centre, below, above = _yardsticks(self)
        reach = limit * (1 + _SLACK) + _SLACK
        # Rounding to the outputs' type must not move an end inward.
        rounding = 2 * torch.finfo(self._dtype).eps * centre.abs()
        lower, upper = centre - reach * below - rounding, centre + reach * above + rounding
        if numbers.is_counts(self._outline):
            lower, upper = lower.ceil().clamp_min(0), upper.floor()
        return lower.to(self._dtype), upper.to(self._dtype)

    def prediction_set(self, level: float = 0.9) -> Tensor:
        self._require(True, "prediction_set")
        limit = self.conformal.limit(real_number("the set's level", level, above=0, below=1))

        def within(law: Distribution) -> Tensor:
            each = classes.log_probabilities(law)
            return math.log(len(each)) - each.logsumexp(0) <= limit * (1 + _SLACK) + _SLACK

        return self._map_rows(within)

    def _covered(self, targets: Tensor, level: float) -> Tensor:
        lower, upper = self.interval(level)
        return (lower <= targets) & (targets <= upper)


def _yardsticks(p: Predictive) -> tuple[Tensor, Tensor, Tensor]:
    """The median, and its distances to the ends of the model's own 95% interval."""
    lower, centre, upper = p.quantile([0.025, 0.5, 0.975]).double()
    least = 0.5 if numbers.is_counts(p._outline) else 1e-300
    return centre, (centre - lower).clamp_min(least), (upper - centre).clamp_min(least)


Adjustment = Temperature | Conformal


def stored(adjustments: Sequence[Adjustment]) -> tuple[list[Any], dict[str, Tensor]]:
    header = [one.value if isinstance(one, Temperature) else "conformal" for one in adjustments]
    last = adjustments[-1] if adjustments else None
    return header, {"conformal": last.scores} if isinstance(last, Conformal) else {}


def restored(header: Sequence[Any], tensors: Mapping[str, Tensor]) -> tuple[Adjustment, ...]:
    return tuple(
        Conformal(tensors["conformal"]) if one == "conformal" else Temperature(one)
        for one in header
    )
