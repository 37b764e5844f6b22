"""A target with bounds or grades is a latent mixture of Gaussians, seen through a monotone map.

A value at a bound, or a grade, stands for a whole interval of the latent variable. Its probability
is that interval's, F(b) - F(a).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from dubito.distributions.numeric import marginal
from dubito.distributions.transformed import (
    LARGEST,
    MAX_MOMENT_SCALE,
    AsinhTransform,
    TransformedMarginal,
    TransformedMixture,
    exact_constant,
    saturated,
)
from dubito.runtime import is_traced

#: An infinite end stands at so many sds, and a finite one at no more than half as many.
_FAR = 2e4
#: Beyond so many sds, a bound changes no moment's first ten digits.
NEGLIGIBLE_SDS = 7.0
#: A variance is at least this share of the squares that it is the difference of.
LEAST_SHARE = 1e-9


def log_mass(loc: Tensor, scale: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return log P(lower < z ≤ upper) for z ~ N(loc, scale²), accurately in both tails.

    >>> round(log_mass(*torch.tensor([1.0, 2.0, 1.5, 2.5]).double()).item(), 6)
    -1.744878
    """

    def standard(end: Tensor) -> Tensor:
        finite = (end.where(end.isfinite(), 0).double() - loc) / scale
        return finite.clamp(-_FAR / 2, _FAR / 2).where(end.isfinite(), _FAR * end.sign())

    a, b = standard(lower), standard(upper)
    a, b = a.where(a + b < 0, -b), b.where(a + b < 0, -a)
    below, up_to = torch.special.log_ndtr(a), torch.special.log_ndtr(b)
    return (up_to + (-(below - up_to).clamp_max(-1e-300).expm1()).log()).to(loc.dtype)


def log_prob_within(mixture: TransformedMixture, lower: Tensor, upper: Tensor) -> Tensor:
    """Return the log probability of an interval of the mixture's latent variable."""
    masses = log_mass(mixture.loc, mixture.scale, lower[..., None], upper[..., None])
    return (mixture.log_shares + masses).logsumexp(-1)


class SteppedMixture(TransformedMixture, ABC):
    """Some values of this mixture have a probability, and not a density."""

    @abstractmethod
    def edges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent interval that gives each value. It is empty for an impossible one."""

    @abstractmethod
    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ends of the possible values within an interval."""

    def latent_cdf(self, latent: Tensor) -> Tensor:
        return (self.log_shares.exp() * _above((self.loc - latent[..., None]) / self.scale)).sum(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self.latent_cdf(self.edges(value)[1])


class ClippedMixture(SteppedMixture):
    """The target is the mixture's value, clipped to lie from `low` to `high`."""

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        log_shares: Tensor,
        transform: AsinhTransform | None,
        bounds: tuple[float, float],
    ) -> None:
        super().__init__(loc, scale, log_shares, transform)
        self.low, self.high = bounds

    def edges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.transform.forward(values) if self.transform else values
        return clipped_edges(values, latent, self.low, self.high)

    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.clamp(self.low, self.high), upper.clamp(self.low, self.high)

    def untransformed(self, values: Tensor) -> Tensor:
        return super().untransformed(values).clamp(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        lower, upper = self.edges(value)
        densities = super().log_prob(value).where(lower.isfinite(), -math.inf)
        if not (lower < upper).any():
            return densities
        return torch.where(lower < upper, log_prob_within(self, lower, upper), densities)

    def _part_moments(self) -> tuple[Tensor, Tensor]:
        loc, scale = torch.broadcast_tensors(self.loc, self.scale)
        scale = scale.clamp_max(MAX_MOMENT_SCALE) if self.transform else scale
        if is_traced(loc):
            return self._clipped_moments(loc, scale)
        means, variances = (t.expand_as(loc).clone() for t in super()._part_moments())
        low, high = map(self._latent, (self.low, self.high))
        reach = scale * (NEGLIGIBLE_SDS + 2 * scale * bool(self.transform))
        near = ((loc - reach < low) | (loc + reach > high)).nonzero(as_tuple=True)
        means[near], variances[near] = self._clipped_moments(loc[near], scale[near])
        return means, variances

    def _latent(self, value: float) -> float:
        if self.transform is None:
            return value
        return math.asinh((value - self.transform.centre) / self.transform.knee)

    def _clipped_moments(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Add up the first two moments at each bound and between them, about a point nearby."""
        ends = {side: b for side, b in ((-1, self.low), (1, self.high)) if math.isfinite(b)}
        z = {s: (exact_constant(self._latent(b), loc) - loc) / scale for s, b in ends.items()}
        z = {side: score.clamp(-_FAR, _FAR) for side, score in z.items()}

        def between(shift: Tensor | float) -> Tensor:
            if len(z) == 1:
                ((side, score),) = z.items()
                return _above(side * (shift - score))
            a, b = z[-1] - shift, z[1] - shift
            return _above(a.where(a + b > 0, -b)) - _above(b.where(a + b > 0, -a))

        if self.transform is None:
            origin = self.clamped(loc)
            first, second = (loc - origin) * between(0.0), torch.zeros_like(loc)
            for side, score in z.items():
                height = -side * scale * (-score.square() / 2).exp() / math.sqrt(2 * math.pi)
                second = second + height * (2 * (loc - origin) + scale * score)
                first = first + height
            second = second + ((loc - origin).square() + scale.square()) * between(0.0)
        else:
            origin = exact_constant(self.transform.centre, loc)
            log_half = exact_constant(math.log(self.transform.knee / 2), loc)

            def power(n: int) -> Tensor:
                """Return the mean of (knee/2)^|n| exp(n z) between the bounds."""
                log_share = between(n * scale).clamp_min(exact_constant(1e-300, loc)).log()
                exponent = abs(n) * log_half + n * loc + (n * scale).square() / 2 + log_share
                return exponent.clamp_max(695.0).exp()

            first = power(1) - power(-1)
            second = power(2) + power(-2) - 2 * (2 * log_half).exp() * between(0.0)
        least = (1e-7 * scale * (self.transform.knee if self.transform else 1)).square()
        for side, bound in ends.items():
            offset, mass = exact_constant(bound, loc) - origin, _above(side * z[side])
            first, second = first + offset * mass, second + offset.square() * mass
            least = least + LEAST_SHARE * offset.square() * mass
        first = saturated(first)
        variances = saturated(second - first.square(), LARGEST**2).maximum(least)
        return self.clamped(origin + first), variances

    def clamped(self, values: Tensor) -> Tensor:
        """Clip by comparisons, since the ONNX exporter breaks on one clamp after another."""
        low, high = (exact_constant(end, values) for end in (self.low, self.high))
        return torch.where(values < low, low, torch.where(values > high, high, values))

    @property
    def mean(self) -> Tensor:
        return self.clamped(super().mean)


class GradedMixture(SteppedMixture):
    """The target is the grade between whose two cut points the latent variable falls."""

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        log_shares: Tensor,
        grades: Sequence[float],
        cuts: Sequence[float],
    ) -> None:
        super().__init__(loc, scale, log_shares)
        self.grades, self.cuts = loc.new_tensor(grades), loc.new_tensor(cuts)

    def edges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return graded_edges(values, self.grades, self.cuts)

    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        grades = self.grades.to(lower)
        first = torch.searchsorted(grades, lower.contiguous())
        last = torch.searchsorted(grades, upper.contiguous(), right=True) - 1
        return grades[first.clamp_max(len(grades) - 1)], grades[last.clamp_min(0)]

    def untransformed(self, values: Tensor) -> Tensor:
        return self.grades[torch.searchsorted(self.cuts, values.contiguous())]

    def log_prob(self, value: Tensor) -> Tensor:
        lower, upper = self.edges(value)
        return log_prob_within(self, lower, upper).where(lower < upper, -math.inf)

    def _part_moments(self) -> tuple[Tensor, Tensor]:
        rises = self.grades - self.grades[:1]
        beyond = _above((self.cuts - self.loc[..., None]) / self.scale[..., None])
        first, second = ((beyond * (t[1:] - t[:-1])).sum(-1) for t in (rises, rises.square()))
        least = LEAST_SHARE * rises[-1:].square()
        return self.grades[:1] + first, (second - first.square()).maximum(least)


def clipped_edges(values: Tensor, latent: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the latent interval of each value, which is one point between the bounds."""
    lower = latent.where(values > low, -math.inf).where(values <= high, math.inf)
    return lower, latent.where(values < high, math.inf).where(values >= low, -math.inf)


def graded_edges(values: Tensor, grades: Tensor, cuts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the latent interval of each grade."""
    ends = torch.cat([cuts.new_tensor([-math.inf]), cuts, cuts.new_tensor([math.inf])])
    values = values.to(grades).contiguous()
    lower, upper = (torch.searchsorted(grades, values, right=right) for right in (False, True))
    return ends[lower], ends[upper]


def _above(z: Tensor) -> Tensor:
    """Return the standard normal's upper tail."""
    return torch.erfc(z * exact_constant(math.sqrt(0.5), z)) / 2


@marginal.register(SteppedMixture)
class SteppedMarginal(TransformedMarginal):
    """This marginal's intervals hold their ends, which may have much of the probability."""

    def mean(self) -> Tensor:
        mixture, mean = self.components, super().mean()
        return mixture.clamped(mean) if isinstance(mixture, ClippedMixture) else mean

    def cdf(self, values: Tensor) -> Tensor:
        return self.components.cdf(values).mean(0)

    def below(self, values: Tensor) -> Tensor:
        return self.components.latent_cdf(self.components.edges(values)[0]).mean(0)

    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return self.components.inward(lower, upper)

    @property
    def step(self) -> float:
        mixture = self.components
        return mixture.grades.diff().min().item() if isinstance(mixture, GradedMixture) else 0.0
