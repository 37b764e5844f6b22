"""A shortcut gives a predictive distribution's usual summaries without its passes in torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shortcut(ABC):
    """A shortcut holds a network's raw outputs, and finishes them only if they are asked for.

    Its summaries are in float64. Where it returns None, they come from the finished outputs.
    """

    outputs: Tensor

    @abstractmethod
    def finished(self) -> Tensor:
        """Return the outputs that the likelihood takes, in float64 and in the same shape."""

    @abstractmethod
    def summary(self, name: str) -> Tensor | None:
        """Return the summary that `Predictive` has under this name."""

    def quantiles(self, levels: Sequence[float]) -> Tensor | None:
        """Return the quantiles, with the levels on the first axis."""
        return None

    def widened(self, factor: float) -> "Shortcut | Tensor":
        """Return what stands for the outputs, if their noise is multiplied by a factor."""
        return self.finished()
