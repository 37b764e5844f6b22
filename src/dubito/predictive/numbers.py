"""Summaries of a mixture of numeric distributions. Laws have batch shape `(draws, rows, ...)`."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, Poisson, StudentT

from dubito.base.blend import Blend
from dubito.errors import InputError


class Widened(Normal):
    """Gaussian noise around a mean that is itself Gaussian."""

    def __init__(self, noise: Distribution, latent_variance: Tensor) -> None:
        super().__init__(noise.mean, (noise.variance + latent_variance).sqrt(), validate_args=False)
        self.noise_variance, self.latent_variance = noise.variance, latent_variance


def is_counts(law: Distribution) -> bool:
    return law.support is not None and law.support.is_discrete


def mean(law: Distribution) -> Tensor:
    return law.mean.mean(0)


def aleatoric(law: Distribution) -> Tensor:
    return (law.noise_variance if isinstance(law, Widened) else law.variance).mean(0)


def epistemic(law: Distribution) -> Tensor:
    between = (law.mean - mean(law)).square().mean(0)
    return between + law.latent_variance.mean(0) if isinstance(law, Widened) else between


def variance(law: Distribution) -> Tensor:
    return aleatoric(law) + epistemic(law)


def covariance(law: Distribution) -> Tensor:
    """Between the outputs of each row, flattened: `(rows, outputs, outputs)`."""
    draws, rows, *rest = law.batch_shape
    offsets = (law.mean - mean(law)).reshape(draws, rows, math.prod(rest))
    noise = aleatoric(law).reshape(rows, math.prod(rest))
    return torch.einsum("sni,snj->nij", offsets, offsets) / draws + noise.diag_embed()


def cdf(law: Distribution, values: Tensor) -> Tensor:
    """F(y) = mean over draws of F_s(y)."""
    if isinstance(law, Normal):
        # By erfc, which keeps the lower tail that 1 + erf loses.
        each = 0.5 * torch.erfc((law.loc - values) / (math.sqrt(2) * law.scale))
    elif isinstance(law, StudentT):
        from scipy.special import stdtr

        standard = ((values - law.loc) / law.scale).cpu().numpy()
        each = torch.as_tensor(stdtr(law.df.cpu().numpy(), standard), device=values.device)
    elif isinstance(law, Poisson):
        each = torch.special.gammaincc(values.floor().clamp_min(0) + 1, law.rate) * (values >= 0)
    else:
        assert law.support is not None
        inside = law.support.check(values.floor() if is_counts(law) else values)
        try:
            each = law.cdf(values.where(inside, law.mean)).where(inside, (values > law.mean) * 1.0)
        except NotImplementedError:
            raise InputError(
                f"intervals and scores need a CDF, and {type(law).__name__} has none. Return a "
                "subclass with a cdf method from your likelihood's distribution()."
            ) from None
    return each.mean(0)


def quantile(law: Distribution, level: float) -> Tensor:
    """The least y with F(y) ≥ level."""
    if isinstance(law, Blend):
        loc, scale, shares = (
            t.movedim(0, -2).flatten(-2) for t in (law.loc, law.scale, law.log_shares.exp())
        )
        found = _quantile_of_normals(loc, scale, shares, level)
        return law.bend.bent(found) if law.bend else found
    if isinstance(law, Normal):
        loc, scale = law.loc.movedim(0, -1), law.scale.movedim(0, -1)
        return _quantile_of_normals(loc, scale, loc.new_ones(()).expand_as(loc), level=level)
    centre, sd = mean(law), variance(law).sqrt()
    # Cantelli's inequality brackets the quantile of any distribution.
    low = centre - sd * math.sqrt((1 - level) / level)
    high = centre + sd * math.sqrt(level / (1 - level))
    if is_counts(law):
        return _bisect_counts(law, level, low.floor() - 1, high.ceil())
    guess = centre + sd * torch.special.ndtri(sd.new_tensor(level))
    return _solve(law, level, guess.clamp(low, high), low, high)


def _quantile_of_normals(loc: Tensor, scale: Tensor, shares: Tensor, level: float) -> Tensor:
    """Of the mixture along the last axis, by Newton's method on Φ⁻¹(F), which is nearly straight.

    Elements drop out as they converge, so that none depends on its neighbours.
    """
    if level > 0.5:  # The lower tail keeps its digits.
        return -_quantile_of_normals(-loc, scale, shares, 1 - level)
    shape, count = loc.shape[:-1], loc.shape[-1]
    loc, scale, shares = (t.reshape(-1, count) for t in (loc, scale, shares / shares.sum(-1, True)))
    aim = torch.special.ndtri(torch.tensor(level, dtype=torch.float64)).item()
    # The mixture's quantile lies among those of its parts.
    own = loc.add(scale, alpha=aim)
    value, low, high = torch.linalg.vecdot(own, shares), own.amin(1), own.amax(1)
    sharpness = 1 / (math.sqrt(2) * scale)
    heights, result = shares * sharpness / math.sqrt(math.pi), value.clone()
    active, last_step = torch.arange(len(loc), device=loc.device), 4 * (high - low)
    for _ in range(200):
        gaps = (loc - value[:, None]).mul_(sharpness)
        below = torch.linalg.vecdot(gaps.erfc(), shares) / 2
        density = torch.linalg.vecdot(gaps.square_().neg_().exp_(), heights)
        low, high = value.where(below < level, low), high.where(below < level, value)
        probit, middle = torch.special.ndtri(below), (low + high) / 2
        step = (aim - probit) * (-probit.square() / 2).exp() / (math.sqrt(2 * math.pi) * density)
        trusted = (low <= value + step) & (value + step <= high) & (step.abs() < last_step)
        moved = (value + step).where(trusted, middle)
        # One more of Newton's steps squares a miss that is this small.
        going = ~(trusted & ((aim - probit).abs() < 1e-5)) & (low < middle) & (middle < high)
        result[active], last_step, value = moved, 0.9 * (moved - value).abs(), moved
        if not going.any():
            break
        if not going.all():
            loc, sharpness, shares, heights = (t[going] for t in (loc, sharpness, shares, heights))
            active, value, low, high, last_step = (
                t[going] for t in (active, value, low, high, last_step)
            )
    return result.view(shape)


def _bisect_counts(law: Distribution, level: float, low: Tensor, high: Tensor) -> Tensor:
    while ((middle := ((low + high) / 2).floor()) > low).logical_and(middle < high).any():
        reached = cdf(law, middle) >= level
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


def _solve(law: Distribution, level: float, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Newton's method, bisecting wherever its step leaves the bracket or is slow to shrink."""
    assert law.support is not None
    last_step = earlier_step = high - low
    for _ in range(300):
        miss = cdf(law, value) - level
        low, high = value.where(miss < 0, low), high.where(miss < 0, value)
        middle = (low + high) / 2
        done = (miss.abs() <= 1e-9 * min(level, 1 - level)) | (middle <= low) | (middle >= high)
        if done.all():
            break
        inside = law.support.check(value)
        density = (law.log_prob(value.where(inside, law.mean)).exp() * inside).mean(0)
        newton = value - miss / density
        trusted = (low < newton) & (newton < high) & (2 * (newton - value).abs() < earlier_step)
        # Finished elements stay put, so that none depends on its neighbours.
        moved = value.where(done, newton.where(trusted, middle))
        value, last_step, earlier_step = moved, (moved - value).abs(), last_step
    return value


def covered(law: Distribution, targets: Tensor, level: float) -> Tensor:
    """Whether each target lies in the central interval."""
    at_most = cdf(law, targets)
    below = cdf(law, targets - 1) if is_counts(law) else at_most
    return (at_most >= (1 - level) / 2) & (below < (1 + level) / 2)


def crps(law: Distribution, targets: Tensor) -> Tensor:
    """∫(F(x) - [x ≥ y])² dx, the continuous ranked probability score.

    >>> crps(Normal(torch.zeros(1, 1), 1.0), torch.zeros(1))
    tensor([0.2337])
    """
    if isinstance(law, Normal):
        return _crps_of_normals(law.loc, law.scale.square(), targets)
    if isinstance(law, Blend):
        return _crps_of_points(*law.points(), targets)
    return (_crps_of_counts if is_counts(law) else _crps_by_quadrature)(law, targets)


def _crps_of_normals(means: Tensor, variances: Tensor, targets: Tensor) -> Tensor:
    """E|X - y| - E|X - X'|/2, pairing each draw with those a fixed offset away.

    Up to 129 draws these are all pairs. Beyond that, 64 offsets stand for them all, which
    keeps the cost linear in the draws and changes the score by about 0.1%.
    """
    draws, half = len(means), len(means) // 2
    offsets = (
        range(1, half + 1) if half <= 64 else [(2 * k + 1) * half // 128 + 1 for k in range(64)]
    )
    spread, count = torch.zeros_like(targets), 0
    for offset in offsets:
        # An offset and its mirror image give the same pairs; half-way round, the two coincide.
        times = 1 if 2 * offset == draws else 2
        apart = _mean_absolute(means - means.roll(offset, 0), variances + variances.roll(offset, 0))
        spread, count = spread + times * apart.mean(0), count + times
    own = (2 * (variances / math.pi).sqrt()).mean(0)
    between = (own + (draws - 1) * spread / max(count, 1)) / draws
    return _mean_absolute(targets - means, variances).mean(0) - between / 2


def _crps_of_points(points: Tensor, shares: Tensor, targets: Tensor) -> Tensor:
    """Of weighted points on the last axis, by sorting them."""
    points, order = points.sort(-1)
    shares = shares.gather(-1, order)
    ranks = shares.cumsum(-1) - shares / 2
    misses = points - targets[..., None]
    return (2 * shares * misses * ((misses > 0).to(ranks) - ranks)).sum(-1)


def _mean_absolute(centre: Tensor, variance: Tensor) -> Tensor:
    """E|Z| for Z ~ N(centre, variance)."""
    width = (2 * variance).sqrt()
    ratio = centre / width
    return width / math.sqrt(math.pi) * (-ratio.square()).exp() + centre * ratio.erf()


def _crps_by_quadrature(law: Distribution, targets: Tensor) -> Tensor:
    """Gauss–Legendre in t, with x = median + width sinh t, on panels that break at the target."""
    lower, median, upper = (quantile(law, level) for level in (0.25, 0.5, 0.75))
    width = (upper - lower) / 2
    jump = ((targets - median) / width).asinh()
    edges = torch.stack([jump, *(torch.full_like(jump, t) for t in (-10, -3, 0, 3, 10))])
    edges = edges.sort(0).values
    total = torch.zeros_like(targets)
    for start, end in itertools.pairwise(edges):
        for node, weight in zip(*np.polynomial.legendre.leggauss(20), strict=True):
            t = start + (end - start) * (node + 1) / 2
            gap = cdf(law, median + width * t.sinh()) - (start >= jump).to(t.dtype)
            total += gap.square() * width * t.cosh() * (end - start) * weight / 2
    return total


def _crps_of_counts(law: Distribution, targets: Tensor) -> Tensor:
    """Σ_k (F(k) - [k ≥ y])², in strides where the range holds more than 256 counts."""
    low, high = quantile(law, 1e-7), quantile(law, 1 - 1e-7)
    stride = ((high - low + 1) / 256).ceil()
    steps = ((high - low + 1) / stride).ceil()
    total = (low - targets).clamp_min(0) + (targets - low - steps * stride).clamp_min(0)
    for step in range(int(steps.max()) if steps.numel() else 0):
        first = low + step * stride
        value = cdf(law, first + (stride - 1) / 2)
        below = (targets - first).clamp_min(0).minimum(stride)
        total += (step < steps) * (below * value.square() + (stride - below) * (1 - value).square())
    return total
