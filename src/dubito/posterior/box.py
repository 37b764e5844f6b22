"""A box holds the inputs among which a search may choose."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dubito.data import as_tensor
from dubito.errors import InputError


@dataclass(frozen=True)
class Box:
    """A box has a range for each column, in float64 on the CPU.

    Attributes:
        is_whole: A mask of the columns that take only whole numbers.
        is_code: A mask of those among them whose numbers stand for labels, and so have no gradient.
    """

    low: Tensor
    high: Tensor
    is_whole: Tensor
    is_code: Tensor

    @classmethod
    def of(cls, bounds: Any) -> Self:
        """Take a user's pair of the least and the greatest values."""
        if not (hasattr(bounds, "__len__") and len(bounds) == 2) or hasattr(bounds, "keys"):
            raise InputError(
                "a search with no candidates needs bounds=(low, high), each with a value for every "
                "input."
            )
        low, high = (as_tensor(end, "the bounds").double().cpu().reshape(-1) for end in bounds)
        if low.shape != high.shape or not len(low):
            raise InputError(f"the bounds have {len(low)} low and {len(high)} high values.")
        if not (is_sound := (low <= high) & (high - low).isfinite()).all():
            index = int((~is_sound).nonzero()[0])
            raise InputError(
                f"input {index} has the bounds {low[index]:g} and {high[index]:g}. "
                "Give finite ones, with the lower first."
            )
        return cls(low, high, *torch.zeros(2, len(low), dtype=torch.bool))

    def points(self, shares: Tensor, *, is_rounded: bool = True) -> Tensor:
        """Map the unit cube to the box. Each whole number gets an equal part of its side."""
        margin = self.is_whole / 2
        points = (self.low - margin).lerp(self.high + margin, shares).clamp(self.low, self.high)
        return points.where(
            ~(self.is_whole if is_rounded else self.is_code), points.detach().round()
        )
