"""An adjustment is what calibration does to a predictive distribution."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubito.distributions import BernoulliMarginal, ClassMarginal, NumericMarginal, marginal
from dubito.errors import TrustWarning
from dubito.likelihoods import Categorical, Gaussian, Likelihood
from dubito.predictive.mixture import Predictive
from dubito.predictive.shortcut import Shortcut
from dubito.registry import Registered
from dubito.settings import real_number

#: Scores that are equal but for rounding count as tied.
_TIE_TOLERANCE = 1e-5
#: More steps leave less of each draw to be filled in with the mean, and each costs a pass.
_SINKHORN_STEPS = 6
#: Rounding error must not push a rank that is a whole number up to the next.
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Temperature(Registered):
    """A temperature turns the mean class probabilities p into softmax(log p/value).

    This is temperature scaling (Guo et al. 2017, https://arxiv.org/abs/1706.04599). For numbers,
    the value is a factor on the noise.
    """

    value: float

    def __call__(self, p: Predictive) -> Predictive:
        if p.is_classes:
            by_row = p.reduce(lambda part: self.logits(part.log_probs_per_draw()).movedim(0, 1))
            logits = by_row.movedim(1, 0)
            if isinstance(p.prototype, BernoulliMarginal):
                return Predictive(logits[..., 1] - logits[..., 0], "bernoulli")
            names = (
                name for name in ("shift_labels", "ignore_index") if hasattr(p.likelihood, name)
            )
            of_labels = {name: getattr(p.likelihood, name) for name in names}
            return Predictive(logits, Categorical(class_dim=-1, **of_labels))
        log_noise, likelihood = p.log_noise, p.likelihood
        if type(likelihood) is not Gaussian:
            source = p.source.widened(self.value) if isinstance(p.source, Shortcut) else p.source
            return Predictive(source, _Widened(likelihood, self.value), log_noise)
        if likelihood.noise_sd is not None:
            levels = self.value * np.array(likelihood.noise_sd)
            likelihood = replace(likelihood, noise_sd=levels.tolist())
        elif log_noise is not None:
            log_noise = log_noise + math.log(self.value)
        return Predictive(p.given, likelihood, log_noise, p.latent)

    def logits(self, log_probs: Tensor) -> Tensor:
        """Turn the draws' log probabilities into draws that have the scaled mean.

        Both are `(draws, rows, ..., classes)`. As in Sinkhorn's algorithm, the steps alternate
        between making each draw sum to 1 and giving the draws the right mean.
        """
        if len(log_probs) == 1:
            return log_probs / self.value
        log_draws = math.log(len(log_probs))
        log_mean = ((log_probs.logsumexp(0) - log_draws) / self.value).log_softmax(-1)
        tilted = log_probs / self.value
        for _ in range(_SINKHORN_STEPS):
            tilted = tilted.log_softmax(-1)
            tilted = tilted + (log_mean + log_draws - tilted.logsumexp(0))
        # What each draw still lacks of a sum of 1 is filled with that mean.
        sums = tilted.logsumexp(-1, keepdim=True)
        lacking = (1 - (sums - sums.amax(0)).exp()).clamp_min(1e-30).log()
        return torch.stack([tilted - sums.amax(0), lacking + log_mean]).logsumexp(0)


@dataclass(frozen=True)
class _Widened(Likelihood):
    """This likelihood is another with its noise multiplied by a factor."""

    inner: Likelihood
    factor: float

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.distribution_given(outputs, None)

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        return marginal(self.inner.distribution_given(outputs, log_noise)).widened(self.factor)


@dataclass(frozen=True)
class Conformal(Registered):
    """Split conformal prediction keeps the sorted scores of rows that took no part in fitting.

    A label's score is -log p(y). A number's is its distance from the median, over that of the 95%
    interval's end on its side (Angelopoulos and Bates 2021, https://arxiv.org/abs/2107.07511).
    """

    scores: Tensor

    @classmethod
    def of(cls, predictions: Iterable[tuple[Predictive, Tensor]]) -> "Conformal":
        """Score every observed target of these (predictive, targets) pairs.

        Weighted rows leave as many scores as they are worth, (Σw)²/Σw², at even steps of weight.
        """
        parts, weights = [], []
        for p, targets in predictions:
            aligned = p.completed(p.align(targets.to(p.device)))
            if p.is_classes:
                scores = -p.log_prob(targets).reshape(aligned.shape)
            else:
                centre, below, above = _median_and_spreads(p)
                scores = ((aligned - centre) / above).maximum((centre - aligned) / below)
            observed = p.likelihood.observed(aligned)
            parts.append(scores[observed].double().cpu())
            given = torch.ones_like(scores) if p.weights is None else p.weights
            weights.append(given[observed].double().cpu())
        scores, order = torch.cat(parts).sort()
        if not (masses := torch.cat(weights)[order]).any():
            return cls(scores[:0])
        count = round((masses.sum().square() / masses.square().sum()).item())
        ends = torch.arange(1, count + 1).to(masses) - 1e-3
        return cls(scores[torch.searchsorted(masses.cumsum(0) * count / masses.sum(), ends)])

    def __call__(self, p: Predictive) -> Predictive:
        guaranteed = _ConformalPredictive(p.source, p.likelihood, p.log_noise, p.latent)
        guaranteed.conformal = self
        return guaranteed

    def limit(self, level: float) -> float:
        """Return the ⌈(n + 1) level⌉-th smallest score, or infinity if there are too few.

        >>> conformal = Conformal(torch.tensor([0.1, 0.2, 0.3, 0.3, 0.4, 0.5, 0.6, 0.7, 0.9]))
        >>> [round(conformal.limit(level), 6) for level in (0.75, 0.9, 0.3)]
        [0.7, 0.9, 0.3]
        """
        rank = math.ceil((len(self.scores) + 1) * level - _RANK_TOLERANCE)
        if rank <= len(self.scores):
            return self.scores[max(1, rank) - 1].item()
        needed = math.ceil(level / (1 - level) - _RANK_TOLERANCE)
        warnings.warn(
            f"{len(self.scores)} calibration values cannot vouch for a level of {level:g}, so the "
            f"answer holds everything. That takes {needed} or more.",
            TrustWarning,
            stacklevel=3,
        )
        return math.inf


class _ConformalPredictive(Predictive):
    """This predictive takes its intervals and sets from conformal scores."""

    conformal: Conformal

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        self.require_kind("interval", classes=False)
        limit = self.conformal.limit(real_number("the interval's level", level, above=0, below=1))
        centre, below, above = _median_and_spreads(self)
        reach = limit * (1 + _TIE_TOLERANCE) + _TIE_TOLERANCE
        # Rounding to the outputs' type must not move an end inward.
        rounding = 2 * torch.finfo(self.dtype).eps * centre.abs()
        lower, upper = centre - reach * below - rounding, centre + reach * above + rounding
        assert isinstance(self.prototype, NumericMarginal)
        lower, upper = self.prototype.inward(lower, upper)
        return lower.to(self.dtype), upper.to(self.dtype)

    def prediction_set(self, level: float = 0.9) -> Tensor:
        self.require_kind("prediction_set", classes=True)
        limit = self.conformal.limit(real_number("the set's level", level, above=0, below=1))

        def within(part: ClassMarginal) -> Tensor:
            log_probs = part.log_probs_per_draw()
            scores = math.log(len(log_probs)) - log_probs.logsumexp(0)
            return scores <= limit * (1 + _TIE_TOLERANCE) + _TIE_TOLERANCE

        return self.reduce(within)

    def covers(self, targets: Tensor, level: float) -> Tensor:
        lower, upper = self.interval(level)
        return (lower <= targets) & (targets <= upper)


def _median_and_spreads(p: Predictive) -> tuple[Tensor, Tensor, Tensor]:
    """Return the median, and its distances to the ends of the model's own 95% interval.

    Scores divide by the distances, so those stay above zero, and on a grid at half a step.
    """
    lower, centre, upper = p.quantile([0.025, 0.5, 0.975]).double()
    least = getattr(p.prototype, "step", 0) / 2 or 1e-300
    return centre, (centre - lower).clamp_min(least), (upper - centre).clamp_min(least)


Adjustment = Temperature | Conformal
