"""A network's first layer is sampled along the principal axes of its inputs.

Its prior is the same in every direction, so turning the inputs changes no posterior. But a sampler
scales each weight by itself, and so crawls where inputs are correlated. Directions in which no row
varies, such as the sum of a column's indicators, cost nothing and keep their prior.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

#: An axis with less than this share of the largest variance holds only float32's rounding.
_ROUNDING = 1e-11
#: So many numbers are held in float64 at a time.
_PIECE = 2**20


class PrincipalAxes(NamedTuple):
    """The turned inputs are ((x - centre) × factors) @ axes, for orthonormal axes in columns."""

    centre: Tensor
    factors: Tensor
    axes: Tensor

    @classmethod
    def of(cls, inputs: Tensor, factors: Tensor) -> Self:
        """Find the axes of inputs `(rows, width)`, each of which is multiplied by its factor."""
        (rows, width), centre = inputs.shape, inputs.mean(0)
        pieces = inputs.split(max(width, _PIECE // width))
        scaled = (((piece - centre) * factors).double() for piece in pieces)
        if rows < width:
            _, roots, transposed = torch.linalg.svd(next(scaled), full_matrices=False)
            variances, axes = roots.square(), transposed.T
        else:
            variances, axes = torch.linalg.eigh(sum(piece.T @ piece for piece in scaled))
        # The largest stays even if it is 0, since a layer needs an input.
        is_kept = (variances > _ROUNDING * variances.max()).index_fill(0, variances.argmax(), True)
        return cls(centre, factors, axes[:, is_kept].float())

    def __call__(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) @ (self.factors[:, None] * self.axes)

    def layer(self, weights: Tensor, biases: Tensor, prior_draws: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and biases that do for plain inputs what these do for turned ones.

        Args:
            weights, biases: `(..., units, axes)` and `(..., units)`.
            prior_draws: `(..., units, width)`, whose part across the axes is added.
        """
        plain = ((weights - prior_draws @ self.axes) @ self.axes.T + prior_draws) * self.factors
        return plain, biases - plain @ self.centre
