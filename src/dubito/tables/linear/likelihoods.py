"""A linear model needs a likelihood's value and its first two derivatives, which these give.

Outputs are `(draws, rows, locations)`. Results are means over the draws, times the rows' weights.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dubito.tables.linear.matrix import Array


class Derivatives(NamedTuple):
    """These are the gradient and the curvature `(rows, locations)` by the outputs.

    Attributes:
        product: Where locations are coupled, this multiplies a change of outputs by the curvature.
    """

    gradient: Array
    curvature: Array
    product: Callable[[Array], Array] | None = None


class RowLikelihood(ABC):
    """A row likelihood holds the rows' targets and weights. Its noise is one sd, or 0 for none."""

    #: Whether the mode would mislead, so that means are taken over draws of the coefficients.
    is_skewed: ClassVar[bool] = False
    has_noise: ClassVar[bool] = True
    #: Whether the noise is in the outputs' units, so that the coefficients' errors grow with it.
    has_scale: ClassVar[bool] = True
    locations = 1

    def __init__(self, targets: NDArray[Any], weights: Array | None = None) -> None:
        self.targets = targets.astype(float).reshape(len(targets), -1)
        self.weights = (
            np.ones((len(targets), 1)) if weights is None else weights.astype(float)[:, None]
        )

    def intercept(self) -> Array:
        """Return where the intercept starts."""
        return np.zeros(self.locations)

    @abstractmethod
    def value(self, outputs: Array, noise: float) -> float: ...

    @abstractmethod
    def derivatives(self, outputs: Array, noise: float) -> Derivatives: ...


class Exact(RowLikelihood):
    """The targets are the outputs plus Gaussian noise."""

    def value(self, outputs: Array, noise: float) -> float:
        squares = np.square((self.targets - outputs) / noise).mean(0)
        return -float((self.weights * (squares + math.log(2 * math.pi * noise**2))).sum()) / 2

    def derivatives(self, outputs: Array, noise: float) -> Derivatives:
        curvature = self.weights / noise**2
        return Derivatives(curvature * (self.targets - outputs.mean(0)), curvature)


class Intervals(Exact):
    """Some targets are only known to lie between two bounds."""

    def __init__(self, targets: NDArray[Any], weights: Array | None, bounds: Array) -> None:
        super().__init__(targets, weights)
        self._rows = np.flatnonzero(bounds[:, 0] < bounds[:, 1])
        self._bounds, self._own = (
            bounds[self._rows].astype(float).T[..., None],
            self.weights[self._rows],
        )
        self._exact = Exact(targets, self.weights[:, 0] * (bounds[:, 0] == bounds[:, 1]))

    def value(self, outputs: Array, noise: float) -> float:
        log_masses = self._standard(outputs, noise)[2].mean(0)
        return self._exact.value(outputs, noise) + float((self._own * log_masses).sum())

    def derivatives(self, outputs: Array, noise: float) -> Derivatives:
        gradient, curvature, _ = self._exact.derivatives(outputs, noise)
        a, b, log_mass = self._standard(outputs, noise)
        at_a, at_b = (np.exp(-(z**2) / 2 - log_mass) / math.sqrt(2 * math.pi) for z in (a, b))
        gradient[self._rows] = self._own * (at_a - at_b).mean(0) / noise
        shares = (np.square(at_a - at_b) + b * at_b - a * at_a).clip(1e-9, 1)
        curvature[self._rows] = self._own * shares.mean(0) / noise**2
        return Derivatives(gradient, curvature)

    def _standard(self, outputs: Array, noise: float) -> tuple[Array, Array, Array]:
        """Return the bounds in sds from the outputs, and the log probability between them."""
        from scipy.special import log_ndtr

        a, b = (((end - outputs[:, self._rows]) / noise).clip(-1e5, 1e5) for end in self._bounds)
        below, up_to = log_ndtr(np.minimum(a, -b)), log_ndtr(np.minimum(b, -a))
        return a, b, up_to + np.log(-np.expm1((below - up_to).clip(max=-1e-300)))


class Counts(RowLikelihood):
    """The targets are negative binomial. The noise is the rate's relative sd, 1/√r."""

    is_skewed, has_scale = True, False

    def __init__(self, targets: NDArray[Any], weights: Array | None, offsets: Array) -> None:
        super().__init__(targets, weights)
        self._offsets = offsets.astype(float)[:, None]
        self._distinct, inverse = np.unique(targets.astype(float), return_inverse=True)
        self._frequencies = np.bincount(inverse, self.weights[:, 0])

    def value(self, outputs: Array, noise: float) -> float:
        from scipy.special import gammaln

        size, counts = noise**-2, self._distinct
        ways = self._frequencies @ (gammaln(counts + size) - gammaln(size) - gammaln(counts + 1))
        log_odds = outputs + self._offsets - math.log(size)
        terms = self.targets * log_odds - (self.targets + size) * np.logaddexp(0, log_odds)
        return float(ways + (self.weights * terms.mean(0)).sum())

    def derivatives(self, outputs: Array, noise: float) -> Derivatives:
        from scipy.special import expit

        totals = self.targets + noise**-2
        shares = expit(outputs + self._offsets + 2 * math.log(noise))
        gradient, curvature = (
            self.targets - totals * shares.mean(0),
            (shares * (1 - shares)).mean(0),
        )
        return Derivatives(self.weights * gradient, self.weights * totals * curvature)


class Classes(RowLikelihood):
    """The outputs are logits. Two classes have only that of the second."""

    is_skewed, has_noise, has_scale = True, False, False

    def __init__(self, targets: NDArray[Any], weights: Array | None, classes: int) -> None:
        super().__init__(targets[:, None] == np.arange(classes == 2, classes), weights)
        self.locations = self.targets.shape[1]
        self._totals = np.bincount(targets, self.weights[:, 0] / self.weights.mean(), classes)

    def intercept(self) -> Array:
        logs = np.log(self._totals + 0.5)
        return np.diff(logs) if self.locations == 1 else logs - logs.mean()

    def value(self, outputs: Array, noise: float) -> float:
        largest = outputs.max(-1, keepdims=True).clip(0 if self.locations == 1 else None)
        totals = np.exp(outputs - largest).sum(-1, keepdims=True)
        totals += np.exp(-largest) if self.locations == 1 else 0
        chosen = (self.targets * outputs).sum(-1, keepdims=True)
        return float((self.weights * (chosen - largest - np.log(totals)).mean(0)).sum())

    def derivatives(self, outputs: Array, noise: float) -> Derivatives:
        from scipy.special import expit, softmax

        drawn = expit(outputs) if self.locations == 1 else softmax(outputs, axis=-1)
        chances = drawn.mean(0)

        def product(change: Array) -> Array:
            means = np.einsum("srk,rk->sr", drawn, change) / len(drawn)
            return self.weights * (chances * change - np.einsum("srk,sr->rk", drawn, means))

        # Each of K logits gets a factor of its own, though only their K - 1 differences matter.
        curvature = (drawn * (1 - drawn)).mean(0) * self.locations / max(1, self.locations - 1)
        return Derivatives(
            self.weights * (self.targets - chances), self.weights * curvature, product
        )
