"""Any numeric family is summarised here from its mean, its variance and its CDF alone."""

import copy
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubito.distributions.base import Marginal
from dubito.errors import InputError

#: The CRPS integral has panels with these edges, and so many nodes in each. A node costs one CDF.
_PANEL_EDGES, _PANEL_NODES = (-10, -3, 0, 3, 10), 20
#: For counts it leaves out this much of each tail, and sums so many terms at most, one CDF each.
_COUNT_TAIL, _MAX_COUNT_TERMS = 1e-7, 256
#: A quantile's search ends at this miss, as a share of the nearer tail, or at so many steps.
_TAIL_TOLERANCE, _MAX_SEARCH_STEPS = 1e-9, 300


@functools.singledispatch
def marginal(components: Distribution) -> Marginal:
    """Return the mixture over the draws, with the formulas that are registered for its family."""
    is_counts = components.support is not None and components.support.is_discrete
    return (CountMarginal if is_counts else NumericMarginal)(components)


class NumericMarginal(Marginal):
    """This marginal mixes distributions of numbers over the draws."""

    def per_draw(self) -> Tensor:
        return self.components.mean

    def mean(self) -> Tensor:
        return self.per_draw().mean(0)

    def aleatoric(self) -> Tensor:
        return self.components.variance.mean(0)

    def epistemic(self) -> Tensor:
        return (self.per_draw() - self.mean()).square().mean(0)

    def variance(self) -> Tensor:
        return self.aleatoric() + self.epistemic()

    def std(self) -> Tensor:
        return self.variance().sqrt()

    def latent_sd(self) -> Tensor:
        """Return the sd of the noise-free value within each draw, where a draw leaves it open."""
        return torch.zeros_like(self.per_draw())

    def covariance(self) -> Tensor:
        """Return the covariance of each row's flattened outputs, `(rows, outputs, outputs)`."""
        draws, rows, *shape = self.components.batch_shape
        offsets = (self.components.mean - self.mean()).reshape(draws, rows, math.prod(shape))
        noise = self.aleatoric().reshape(rows, math.prod(shape))
        return torch.einsum("sni,snj->nij", offsets, offsets) / draws + noise.diag_embed()

    def cdf(self, values: Tensor) -> Tensor:
        """Return F(y), the mean over the draws of their own CDFs."""
        components = self.components
        inside = components.support.check(values.floor() if self.is_counts else values)
        try:
            cdfs = components.cdf(values.where(inside, components.mean))
        except NotImplementedError:
            raise InputError(
                f"intervals and scores need a CDF, and {type(components).__name__} has none. "
                "Return a subclass with a cdf method from your likelihood's distribution()."
            ) from None
        return cdfs.where(inside, (values > components.mean) * 1.0).mean(0)

    def quantile(self, level: float) -> Tensor:
        """Return the least y with F(y) ≥ level."""
        centre, sd = self.mean(), self.variance().sqrt()
        guess = centre + sd * torch.special.ndtri(sd.new_tensor(level))
        # Cantelli's inequality brackets the quantile of any distribution.
        low = centre - sd * math.sqrt((1 - level) / level)
        high = centre + sd * math.sqrt(level / (1 - level))
        return self._solve(level, guess.clamp(low, high), low, high)

    def covers(self, targets: Tensor, level: float) -> Tensor:
        """Return whether each target lies in the central interval."""
        return (self.cdf(targets) >= (1 - level) / 2) & (self.below(targets) < (1 + level) / 2)

    def below(self, values: Tensor) -> Tensor:
        """Return P(y < value), which is less than the CDF where the value has a probability."""
        return self.cdf(values)

    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ends of the possible values within an interval."""
        return lower, upper

    @property
    def step(self) -> float:
        """Return the least distance between two possible values."""
        return 0.0

    def crps(self, targets: Tensor) -> Tensor:
        """Return the continuous ranked probability score, ∫(F(x) - [x ≥ y])² dx.

        The integral is taken by Gauss–Legendre quadrature in t, with x = median + width sinh t,
        on panels that break at the target. The score is that of Gneiting and Raftery (2007,
        https://doi.org/10.1198/016214506000001437).
        """
        lower, median, upper = (self.quantile(level) for level in (0.25, 0.5, 0.75))
        width = (upper - lower) / 2
        jump = ((targets - median) / width).asinh()
        edges = torch.stack([jump, *(torch.full_like(jump, t) for t in _PANEL_EDGES)])
        edges = edges.sort(0).values
        total = torch.zeros_like(targets)
        for start, end in itertools.pairwise(edges):
            for node, weight in zip(*np.polynomial.legendre.leggauss(_PANEL_NODES), strict=True):
                t = start + (end - start) * (node + 1) / 2
                gap = self.cdf(median + width * t.sinh()) - (start >= jump).to(t.dtype)
                total += gap.square() * width * t.cosh() * (end - start) * weight / 2
        return total

    def _solve(self, level: float, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Solve F(y) = level within the bracket, by Newton's method from `value`.

        It bisects wherever a step leaves the bracket or is slow to shrink.
        """
        components, tolerance = self.components, _TAIL_TOLERANCE * min(level, 1 - level)
        last_step = earlier_step = high - low
        for _ in range(_MAX_SEARCH_STEPS):
            miss = self.cdf(value) - level
            low, high = value.where(miss < 0, low), high.where(miss < 0, value)
            middle = (low + high) / 2
            done = (miss.abs() <= tolerance) | (middle <= low) | (middle >= high)
            if done.all():
                break
            inside = components.support.check(value)
            densities = components.log_prob(value.where(inside, components.mean)).exp() * inside
            newton = value - miss / densities.mean(0)
            trusted = (low < newton) & (newton < high) & (2 * (newton - value).abs() < earlier_step)
            # Finished elements stay put, so that none depends on its neighbours.
            moved = value.where(done, newton.where(trusted, middle))
            value, last_step, earlier_step = moved, (moved - value).abs(), last_step
        return value


@marginal.register(torch.distributions.Laplace)
class ScaledMarginal(NumericMarginal):
    """This marginal suits a family whose noise is in proportion to the components' `scale`."""

    def widened(self, factor: float) -> Distribution:
        components = copy.copy(self.components)
        components.scale = factor * components.scale
        return components

    def _whitened(self, on_mean: Any, on_log_scale: Any) -> Tensor:
        """Return `fisher_coordinates`, from the Fisher information at a scale of 1."""
        loc, scale = self.components.loc, self.components.scale
        columns = [on_mean**0.5 * loc / scale.detach()]
        columns += [on_log_scale**0.5 * scale.log()] * scale.requires_grad
        return torch.stack(columns, dim=-1)


@marginal.register(torch.distributions.StudentT)
class StudentTMarginal(ScaledMarginal):
    """This marginal takes the CDF of Student's t from SciPy, since torch has none."""

    def cdf(self, values: Tensor) -> Tensor:
        from scipy.special import stdtr

        standard = ((values - self.components.loc) / self.components.scale).cpu().numpy()
        cdfs = stdtr(self.components.df.cpu().numpy(), standard)
        return torch.as_tensor(cdfs, device=values.device).mean(0)

    def fisher_coordinates(self) -> Tensor | None:
        dof = self.components.df
        if dof.requires_grad:
            return None
        return self._whitened((dof + 1) / (dof + 3), 2 * dof / (dof + 3))


class CountMarginal(NumericMarginal):
    """This marginal mixes distributions of whole numbers over the draws."""

    is_counts = True

    def below(self, values: Tensor) -> Tensor:
        return self.cdf(values.ceil() - 1)

    def inward(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        return lower.ceil().clamp_min(0).abs(), upper.floor()

    @property
    def step(self) -> float:
        return 1.0

    def crps(self, targets: Tensor) -> Tensor:
        """Return Σ_k (F(k) - [k ≥ y])², in strides where the range holds too many counts."""
        low, high = self.quantile(_COUNT_TAIL), self.quantile(1 - _COUNT_TAIL)
        stride = ((high - low + 1) / _MAX_COUNT_TERMS).ceil()
        steps = ((high - low + 1) / stride).ceil()
        total = (low - targets).clamp_min(0) + (targets - low - steps * stride).clamp_min(0)
        for step in range(int(steps.max()) if steps.numel() else 0):
            first = low + step * stride
            value = self.cdf(first + (stride - 1) / 2)
            below = (targets - first).clamp_min(0).minimum(stride)
            term = below * value.square() + (stride - below) * (1 - value).square()
            total += (step < steps) * term
        return total

    def _solve(self, level: float, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Find the least count with F(k) ≥ level, by bisection."""
        low, high = low.floor() - 1, high.ceil()
        while ((middle := ((low + high) / 2).floor()) > low).logical_and(middle < high).any():
            reached = self.cdf(middle) >= level
            low, high = low.where(reached, middle), middle.where(reached, high)
        return high


@marginal.register(torch.distributions.Poisson)
class PoissonMarginal(CountMarginal):
    """This marginal has the Poisson CDF, which is the upper incomplete gamma function."""

    def cdf(self, values: Tensor) -> Tensor:
        cdfs = torch.special.gammaincc(values.floor().clamp_min(0) + 1, self.components.rate)
        return (cdfs * (values >= 0)).mean(0)

    def fisher_coordinates(self) -> Tensor:
        return 2 * self.components.rate.sqrt()[..., None]
