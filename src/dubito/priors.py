"""A prior is a distribution of single weights.

Give one for all parameters, or a mapping by name pattern.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubito.settings import Settings, brief, real_number

__all__ = ["Laplace", "Normal", "Prior", "ScaleMixture", "StudentT", "Uniform"]


class Prior(Settings, ABC):
    """A prior gives the density p(w) of each weight, independently of the others.

    Subclass this and write `log_prob`; override `bounds` if the support is bounded.

    >>> class Logistic(db.priors.Prior):
    ...     def log_prob(self, weights):
    ...         return -weights - 2 * nn.functional.softplus(-weights)
    >>> Logistic().log_prob(torch.zeros(1)).exp()
    tensor([0.2500])
    """

    namespace = "priors."

    @abstractmethod
    def log_prob(self, weights: Tensor) -> Tensor:
        """Return the normalised log density of each element, differentiable by autograd."""

    @property
    def bounds(self) -> tuple[float, float]:
        """Return the lower and the upper end of the support."""
        return -math.inf, math.inf


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Normal(Prior):
    """Each weight is Gaussian: w ~ N(mean, 1/precision).

    Either setting may be a tensor, which is copied. It has the shape of each parameter that the
    prior is for, or as the prior of all of them it is flat, as `parameters_to_vector` makes it.

    >>> Normal(precision=3.0).log_prob(torch.tensor([0.0, 1.0]))
    tensor([-0.3696, -1.8696])
    >>> model = nn.Linear(2, 1)
    >>> around = {name: Normal(mean=p, precision=100) for name, p in model.named_parameters()}
    >>> around["weight"]
    Normal(precision=100.0, mean=tensor of shape (1, 2))
    """

    precision: Any = 1.0
    mean: Any = 0.0

    def __post_init__(self) -> None:
        for name, above in (("precision", 0), ("mean", -math.inf)):
            if not getattr(given := getattr(self, name), "ndim", 0):
                self._real(name, above=above)
                continue
            values = torch.as_tensor(given).detach()
            values = values.to(torch.promote_types(values.dtype, torch.float32), copy=True)
            if not (is_valid := values.isfinite() & (values > above)).all():
                real_number(f"a value of {self._label(name)}", values[~is_valid][0], above=above)
            object.__setattr__(self, name, values)

    @property
    def has_tensors(self) -> bool:
        return isinstance(self.precision, Tensor) or isinstance(self.mean, Tensor)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Normal":
        tensors = {name: change(v) for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **tensors) if tensors else self

    def log_prob(self, weights: Tensor) -> Tensor:
        precision, mean = (
            value.to(weights) if isinstance(value, Tensor) else value
            for value in (self.precision, self.mean)
        )
        return _normal_log_prob(weights - mean, precision)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Normal) or type(self) is not type(other):
            return False
        return all(
            torch.equal(*(torch.as_tensor(v, dtype=torch.float64).cpu() for v in (value, theirs)))
            for value, theirs in ((self.precision, other.precision), (self.mean, other.mean))
        )

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(precision={brief(self.precision)}, mean={brief(self.mean)})"


@dataclass(frozen=True, kw_only=True)
class ScaleMixture(Prior):
    """Each weight comes from a wide or a narrow Gaussian, so that many stay near zero.

    p(w) = wide_share N(0, wide_sd²) + (1 - wide_share) N(0, narrow_sd²), as in Bayes by Backprop
    (Blundell et al. 2015, https://arxiv.org/abs/1505.05424).

    >>> db.priors.ScaleMixture().log_prob(torch.tensor([0.0, 1.0]))
    tensor([ 4.3904, -2.1121])
    """

    wide_share: float = 0.5
    wide_sd: float = 1.0
    narrow_sd: float = math.exp(-6)

    def __post_init__(self) -> None:
        self._real("wide_share", above=0, below=1)
        self._real("wide_sd", "narrow_sd", above=0)

    def log_prob(self, weights: Tensor) -> Tensor:
        wide = math.log(self.wide_share) + _normal_log_prob(weights, self.wide_sd**-2)
        narrow = math.log1p(-self.wide_share) + _normal_log_prob(weights, self.narrow_sd**-2)
        return torch.logaddexp(wide, narrow)


@dataclass(frozen=True, kw_only=True)
class Laplace(Prior):
    """This is the prior of the lasso: `p(w) = exp(-|w|/scale)/(2 scale)`.

    >>> db.priors.Laplace(scale=1.0).log_prob(torch.tensor([0.0, 1.0]))
    tensor([-0.6931, -1.6931])
    """

    scale: float = 1.0

    def __post_init__(self) -> None:
        self._real("scale", above=0)

    def log_prob(self, weights: Tensor) -> Tensor:
        return -weights.abs() / self.scale - math.log(2 * self.scale)


@dataclass(frozen=True, kw_only=True)
class StudentT(Prior):
    """Each weight follows Student's t around 0, whose heavy tails let a few be large.

    With `dof` degrees of freedom, p(w) ∝ (1 + (w/scale)²/dof)^(-(dof + 1)/2).

    >>> db.priors.StudentT(dof=1.0).log_prob(torch.tensor([0.0, 1.0])).exp()
    tensor([0.3183, 0.1592])
    """

    dof: float = 3.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._real("dof", "scale", above=0)

    def log_prob(self, weights: Tensor) -> Tensor:
        dof = weights.new_tensor(self.dof)
        student = torch.distributions.StudentT(dof, 0.0, self.scale, validate_args=False)
        return student.log_prob(weights)


@dataclass(frozen=True, kw_only=True)
class Uniform(Prior):
    """The density is 1/(high - low) between `low` and `high`, and zero outside.

    Methods work through a sigmoid, so the weights never leave that range.

    >>> db.priors.Uniform(low=-1.0, high=1.0).log_prob(torch.tensor([0.0, 2.0])).exp()
    tensor([0.5000, 0.0000])
    """

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        self._real("low")
        self._real("high", above=self.low)

    def log_prob(self, weights: Tensor) -> Tensor:
        inside = (weights >= self.low) & (weights <= self.high)
        flat = torch.full_like(weights, -math.log(self.high - self.low))
        return flat.masked_fill(~inside, -math.inf)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


def _normal_log_prob(offset: Tensor, precision: Any) -> Tensor:
    log: Any = torch.log if isinstance(precision, Tensor) else math.log
    return 0.5 * (log(precision / (2 * math.pi)) - precision * offset.square())


#: One prior for all parameters, or priors by shell pattern; the first that matches counts.
PriorChoice = Prior | Mapping[str, Prior]


def holds_tensors(prior: PriorChoice) -> bool:
    """Tell whether any of the priors has a number for each weight."""
    priors = prior.values() if isinstance(prior, Mapping) else [prior]
    return any(getattr(each, "has_tensors", False) for each in priors)


DEFAULT_PRIOR = Normal(precision=1.0)
