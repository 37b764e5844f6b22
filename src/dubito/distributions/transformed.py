"""A mixture of Gaussians is seen here through a transform of the target's axis."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from dubito.distributions.normal import quantile_of_normals
from dubito.distributions.numeric import ScaledMarginal, marginal
from dubito.registry import Registered

#: About so many points stand for a mixture over draws. More give a finer CRPS and a longer sort.
_MIXTURE_POINTS = 1024
#: The CRPS makes the points of so many target elements at a time, which bounds its memory.
_CRPS_ELEMENTS = 128
#: Values and sds stop at this size. It is ten times the largest that a table may hold, and a
#: million of its squares still have a finite sum.
LARGEST = 1e151
#: Under a transform, a part has the mean and variance that it would have at this scale at most.
#: Beyond it a log-normal's mean, exp(s²/2) times its median, leaves its own 95% interval, which
#: ends at exp(1.96 s). Its moments then speak only of events too rare to be seen, and overflow.
MAX_MOMENT_SCALE = 2 * 1.96


def exact_constant(value: float, like: Tensor) -> Tensor:
    """Return a number in a form that an ONNX file keeps as it is.

    The exporter rounds a plain number to float32, and drops a scalar term that is below 1e-8.
    """
    return like.new_tensor([value])


def saturated(values: Tensor, largest: float = LARGEST) -> Tensor:
    """Return the values, with any size beyond `largest` cut down to it."""
    limit = exact_constant(largest, values)
    return values.clamp(-limit, limit).view_as(values)


@dataclass(frozen=True)
class AsinhTransform(Registered):
    """The map z = asinh((y - centre)/knee) is linear near the centre, and logarithmic far off."""

    centre: float
    knee: float

    def forward(self, values: Tensor) -> Tensor:
        ratios = (values - self.centre) / self.knee
        return saturated(ratios, torch.finfo(ratios.dtype).max).asinh()

    def inverse(self, values: Tensor) -> Tensor:
        return saturated(self.centre + self.knee * values.sinh())

    def log_jacobian(self, values: Tensor) -> Tensor:
        """Return log dz/dy."""
        return -torch.hypot(values - self.centre, values.new_tensor(self.knee)).log()


class TransformedMixture(Distribution):
    """The target y, or its transform z, is a mixture of Gaussians along the last axis."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        log_shares: Tensor,
        transform: AsinhTransform | None = None,
    ) -> None:
        super().__init__(loc.shape[:-1], validate_args=False)
        self.loc, self.scale, self.log_shares, self.transform = loc, scale, log_shares, transform

    @property
    def mean(self) -> Tensor:
        return self._mean_and_variance[0]

    @property
    def variance(self) -> Tensor:
        return self._mean_and_variance[1]

    @cached_property
    def _mean_and_variance(self) -> tuple[Tensor, Tensor]:
        # Part by part, since a sum over a short last axis is slow.
        parts = *self._part_moments(), self.log_shares.exp()
        means, variances, shares = (t.unbind(-1) for t in parts)
        mean = reduce(torch.add, map(torch.mul, shares, means))
        spreads = (var + (loc - mean).square() for loc, var in zip(means, variances, strict=True))
        return mean, reduce(torch.add, map(torch.mul, shares, spreads))

    def log_prob(self, value: Tensor) -> Tensor:
        terms = self.log_shares - self._z_scores(value).square() / 2 - self.scale.log()
        total = terms.logsumexp(-1) - math.log(2 * math.pi) / 2
        return total + self.transform.log_jacobian(value) if self.transform else total

    def cdf(self, value: Tensor) -> Tensor:
        cdfs = torch.erfc(-self._z_scores(value) / math.sqrt(2)) / 2
        return (self.log_shares.exp() * cdfs).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        parts = torch.distributions.Categorical(logits=self.log_shares)
        part = parts.sample(sample_shape)[..., None]
        shape = *part.shape[:-1], -1
        loc, scale = (t.expand(*shape).gather(-1, part) for t in (self.loc, self.scale))
        return self.untransformed(torch.normal(loc, scale)[..., 0])

    def points(self) -> tuple[Tensor, Tensor]:
        """Return values and their shares on a last axis, which stand for the mixture over draws.

        Each draw has evenly spaced quantiles of each part, staggered against the other draws'.
        """
        draws, parts = len(self.loc), self.loc.shape[-1]
        count = math.ceil(_MIXTURE_POINTS / (draws * parts))
        # A stride near the golden ratio and coprime to the draws puts neighbours far apart.
        strides = range(int(0.618 * draws) + 1, 2 * draws + 1)
        stride = next(s for s in strides if math.gcd(s, draws) == 1)
        places = (stride * torch.arange(draws) % draws)[:, None] + draws * torch.arange(count)
        normal = torch.special.ndtri((places.double() + 0.5) / (draws * count)).to(self.loc)
        parameters = self.loc, self.scale, self.log_shares.exp()
        loc, scale, shares = (t.movedim(0, -1)[..., None] for t in parameters)
        values = self.untransformed(loc + scale * normal)
        return values.flatten(-3), (shares / (draws * count)).expand_as(values).flatten(-3)

    def untransformed(self, values: Tensor) -> Tensor:
        return self.transform.inverse(values) if self.transform else values

    def _z_scores(self, value: Tensor) -> Tensor:
        value = self.transform.forward(value) if self.transform else value
        return (value[..., None] - self.loc) / self.scale

    def _part_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of y under each part.

        With a transform, a part is Johnson's S_U distribution (Johnson 1949,
        https://doi.org/10.1093/biomet/36.1-2.149).
        """
        if self.transform is None:
            return self.loc, self.scale.square()
        variances = self.scale.clamp_max(MAX_MOMENT_SCALE).square()
        centre = exact_constant(self.transform.centre, self.loc)
        # The knee goes into the exponent, since exp(loc)² alone may overflow where y² does not.
        log_knee = exact_constant(math.log(self.transform.knee), self.loc)
        up, down = (log_knee + self.loc).exp(), (log_knee - self.loc).exp()
        means = centre + (up - down) / 2 * (variances / 2).exp()  # ONNX has no sinh in float64.
        squares = (up.square() + down.square()) * variances.exp() + 2 * up * down
        return saturated(means), saturated(variances.expm1() / 4 * squares, LARGEST**2)


@marginal.register(TransformedMixture)
class TransformedMarginal(ScaledMarginal):
    """This marginal pools the Gaussian parts of all the draws into one mixture."""

    def quantile(self, level: float) -> Tensor:
        mixture = self.components
        parts = (mixture.loc, mixture.scale, mixture.log_shares.exp())
        loc, scale, shares = (part.movedim(0, -2).flatten(-2) for part in parts)
        return mixture.untransformed(quantile_of_normals(loc, scale, shares, level))

    def crps(self, targets: Tensor) -> Tensor:
        """Return the CRPS of the weighted points that stand for the mixture, by sorting them."""
        mixture = self.components
        parameters = torch.broadcast_tensors(mixture.loc, mixture.scale, mixture.log_shares)
        loc, scale, log_shares = (parameter.flatten(1, -2) for parameter in parameters)
        flat = targets.flatten()
        scores = torch.empty_like(flat)
        for start in range(0, len(flat), _CRPS_ELEMENTS):
            cut = slice(start, start + _CRPS_ELEMENTS)
            piece = copy.copy(mixture)
            piece.loc, piece.scale, piece.log_shares = (t[:, cut] for t in (loc, scale, log_shares))
            points, shares = piece.points()
            scores[cut] = crps_of_points(points, shares, flat[cut])
        return scores.view(targets.shape)


def crps_of_points(points: Tensor, shares: Tensor, targets: Tensor) -> Tensor:
    """Return the CRPS of the distributions that put these shares on the points of the last axis."""
    # NumPy sorts with vector instructions, in a fifth of torch's time.
    is_plain = points.is_cpu and not points.requires_grad
    order = torch.from_numpy(points.numpy().argsort(-1)) if is_plain else points.argsort(-1)
    points, shares = points.gather(-1, order), shares.gather(-1, order)
    ranks = shares.cumsum(-1) - shares / 2
    misses = points - targets[..., None]
    return (2 * shares * misses * ((misses > 0).to(ranks) - ranks)).sum(-1)
