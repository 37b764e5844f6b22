"""This module lays priors out along a flat vector, and makes bounded ones unbounded."""

import fnmatch
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.network import ParameterLayout
from dubito.priors import DEFAULT_PRIOR, Normal, Prior, PriorChoice, holds_tensors

#: How far inside a bound a value is moved, since the bound itself has an infinite free position.
_BOUND_MARGIN = 1e-3
#: How far from 1 a density's integral may be, which allows for the error of the grid.
_MASS_TOLERANCE = 0.01


def completed(prior: PriorChoice, layout: ParameterLayout) -> PriorChoice:
    """Check a user's choice, and give the default to parameters that no pattern matches."""
    for choice in prior.values() if isinstance(prior, Mapping) else [prior]:
        if isinstance(choice, Prior) and not holds_tensors(choice):
            inside = FlatPrior(((2, choice),)).constrain(torch.zeros(1, 2))[0]
            if choice.log_prob(inside).shape != inside.shape:
                raise InputError(
                    f"{type(choice).__name__}.log_prob must give one value per weight."
                )
    if isinstance(prior, Prior):
        prior_of_each(layout, prior)
        return prior
    if not isinstance(prior, Mapping) or not all(
        isinstance(pattern, str) and isinstance(choice, Prior) for pattern, choice in prior.items()
    ):
        raise InputError(
            f"prior is {prior!r}. Give one such as db.priors.Normal(precision=3.0), "
            "a mapping from name patterns to priors, or an earlier posterior."
        )
    covered = {name for pattern in prior for name in matching(layout, pattern)}
    prior = dict(prior) if covered == set(layout.shapes) else {**prior, "*": DEFAULT_PRIOR}
    prior_of_each(layout, prior)
    return prior


def matching(layout: ParameterLayout, pattern: str) -> set[str]:
    """Return the trainable parameters that a shell pattern matches, by any of their names."""
    aliases = layout.first_names
    names = {first for name, first in aliases.items() if fnmatch.fnmatchcase(name, pattern)}
    if names := names & set(layout.shapes):
        return names
    listed = ", ".join(list(layout.shapes)[:6]) + (", ..." if len(layout.shapes) > 6 else "")
    raise InputError(f"the pattern {pattern!r} matches no trainable parameter: {listed}.")


def prior_of_each(layout: ParameterLayout, prior: PriorChoice) -> dict[str, Prior]:
    """Return each parameter's prior, which is that of the first pattern that matches it.

    A normal prior's tensors come in the parameter's shape.
    """
    if isinstance(prior, Prior):
        priors = dict.fromkeys(layout.shapes, prior)
    else:
        patterns = reversed(list(prior.items()))
        priors = {name: each for pattern, each in patterns for name in matching(layout, pattern)}

    def shaped(name: str, values: Tensor) -> Tensor:
        shape = layout.shapes[name]
        if isinstance(prior, Prior) and values.shape == (layout.size,):
            return values[layout.slices[name]].view(shape)
        try:
            return values.expand(shape)
        except RuntimeError:
            raise InputError(
                f"the prior of {name} has a tensor of shape {tuple(values.shape)}, and that "
                f"parameter has {tuple(shape)}. Give each parameter a prior of its own by name, "
                f"or one for all with a flat tensor of {layout.size:,} values."
            ) from None

    return {
        name: each.map_tensors(functools.partial(shaped, name))
        if isinstance(each, Normal)
        else each
        for name, each in priors.items()
    }


@dataclass(frozen=True)
class FlatPrior:
    """A flat prior cuts a vector into consecutive parts, each with its length and its prior.

    Samplers move a free position u. Between two bounds the value is low + (high - low)
    sigmoid(u), and beside one bound it is that bound ± exp(u).
    """

    parts: tuple[tuple[int, Prior], ...]

    @classmethod
    def over(cls, layout: ParameterLayout, prior: PriorChoice) -> "FlatPrior":
        """Return the prior laid out along a network's weights."""
        if isinstance(prior, GaussianPrior) and prior.is_diagonal:
            return cls(((layout.size, Normal(precision=prior.precision, mean=prior.mean)),))
        if isinstance(prior, Prior) and not (isinstance(prior, Normal) and prior.has_tensors):
            return cls(((layout.size, prior),))
        priors = {
            name: each.map_tensors(torch.flatten) if isinstance(each, Normal) else each
            for name, each in prior_of_each(layout, prior).items()
        }
        return cls(tuple((shape.numel(), priors[name]) for name, shape in layout.shapes.items()))

    def __add__(self, other: "FlatPrior") -> "FlatPrior":
        return FlatPrior(self.parts + other.parts)

    @property
    def size(self) -> int:
        return sum(length for length, _ in self.parts)

    @property
    def is_normal(self) -> bool:
        return all(type(prior) is Normal for _, prior in self.parts)

    def normal_setting(self, setting: str, *, otherwise: float) -> Tensor:
        """Return a setting of the normal priors for each coordinate, and `otherwise` elsewhere."""
        parts = [torch.zeros(0, dtype=torch.float64)]
        for length, prior in self.parts:
            value = getattr(prior, setting) if type(prior) in (Normal, GaussianPrior) else otherwise
            parts.append(torch.as_tensor(value, dtype=torch.float64).cpu().expand(length))
        return torch.cat(parts)

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log density `(chains,)` of constrained values `(chains, K)`, in float64."""
        parts = self._split(values)
        terms = [prior.log_prob(part).sum(1, dtype=torch.float64) for part, prior in parts]
        return torch.stack(terms).sum(0)

    def constrain(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values at a free position `(chains, K)`, and the log Jacobian `(chains,)`."""
        values, log_jacobian = [], position.new_zeros(len(position), dtype=torch.float64)
        for free, prior in self._split(position):
            low, high = prior.bounds
            if math.isfinite(high - low):
                values.append((low + (high - low) * free.sigmoid()).clamp(low, high))
                logs = math.log(high - low) - free.abs() - 2 * (-free.abs()).exp().log1p()
                log_jacobian = log_jacobian + logs.sum(1)
            elif math.isfinite(low) or math.isfinite(high):
                values.append(low + free.exp() if math.isfinite(low) else high - free.exp())
                log_jacobian = log_jacobian + free.sum(1)
            else:
                values.append(free)
        return values[0] if len(values) == 1 else torch.cat(values, dim=1), log_jacobian

    def free(self, values: Tensor) -> Tensor:
        """Invert `constrain`. A value on or beyond a bound is first moved just inside."""
        position = []
        for part, prior in self._split(values):
            low, high = prior.bounds
            if math.isfinite(high - low):
                part = ((part - low) / (high - low)).logit(eps=_BOUND_MARGIN)
            elif math.isfinite(low) or math.isfinite(high):
                distance = part - low if math.isfinite(low) else high - part
                part = distance.clamp_min(_BOUND_MARGIN).log()
            position.append(part)
        return torch.cat(position, dim=1)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw free positions `(count, K)`, in float64."""
        parts = []
        for length, prior in self.parts:
            noise = torch.randn(count, length, generator=generator, dtype=torch.float64)
            if type(prior) is Normal:
                prior = prior.map_tensors(torch.Tensor.cpu)
                parts.append(prior.mean + noise / prior.precision**0.5)
            elif isinstance(prior, GaussianPrior):
                parts.append(prior.draws(noise).to(noise))
            else:
                parts.append(_quantiles(prior, torch.special.ndtr(noise)))
        return torch.cat(parts, dim=1)

    def _split(self, vectors: Tensor) -> list[tuple[Tensor, Prior]]:
        lengths, priors = zip(*self.parts, strict=True)
        return list(zip(vectors.split(lengths, dim=1), priors, strict=True))


def _quantiles(prior: Prior, levels: Tensor) -> Tensor:
    """Return quantiles of the free position, by integrating the prior's density.

    A user's prior offers nothing else. The grid is spaced by sinh, so that it resolves scales from
    about 1e-6 to 1e6.
    """
    flat = FlatPrior(((1, prior),))
    edges = 1e-6 * torch.linspace(-28, 28, 2**17 + 1, dtype=torch.float64).sinh()
    values, log_jacobian = flat.constrain(((edges[1:] + edges[:-1]) / 2)[:, None])
    masses = (flat.log_prob(values) + log_jacobian).exp().nan_to_num(0, 0) * edges.diff()
    if not abs(masses.sum() - 1) < _MASS_TOLERANCE:
        raise InputError(
            f"{prior!r} cannot be drawn from: its density sums to {masses.sum():.3g} and not to 1."
        )
    cdf = masses.cumsum(0) / masses.sum()
    cells = torch.searchsorted(cdf, levels).clamp_max(len(masses) - 1)
    left = ((cdf[cells] - levels) * masses.sum() / masses[cells]).nan_to_num(0).clamp(0, 1)
    return edges[cells + 1].lerp(edges[cells], left)
