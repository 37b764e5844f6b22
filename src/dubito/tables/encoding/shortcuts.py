"""The usual summaries of a table's predictions are taken in the kernel, which saves torch's passes.

Anything else, and anything that needs gradients or another device, goes through torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from dubito.distributions.transformed import LARGEST
from dubito.network.kernel import summaries
from dubito.predictive.shortcut import Shortcut

if TYPE_CHECKING:
    from dubito.tables.encoding.outcomes import ClassOutcome, NumberOutcome

_MOMENTS = ("mean", "aleatoric", "epistemic")


def where_covered(shortcut: Shortcut) -> Shortcut | Tensor:
    """Return the shortcut if the kernel can take it, and otherwise its finished outputs."""
    return shortcut if summaries.covers(shortcut.outputs) else shortcut.finished()


@dataclass(frozen=True)
class NumberShortcut(Shortcut):
    """This shortcut has the moments and the quantiles of a number."""

    outcome: "NumberOutcome"
    widening: float = 1.0
    _moments: list[Tensor] = field(default_factory=list, init=False)

    def finished(self) -> Tensor:
        return self.outcome.finished(self.outputs)

    def widened(self, factor: float) -> Self:
        return replace(self, widening=self.widening * factor)

    def summary(self, name: str) -> Tensor | None:
        if name not in (*_MOMENTS, "variance", "std"):
            return None
        if not self._moments and self.quantiles([]) is None:
            return None
        if name in _MOMENTS:
            return self._moments[_MOMENTS.index(name)].clone()
        variance = self._moments[1] + self._moments[2]
        return variance if name == "variance" else variance.sqrt()

    def quantiles(self, levels: Sequence[float]) -> Tensor | None:
        outcome = self.outcome
        settings = outcome.kernel_settings | {"widening": self.widening}
        moments, latent = summaries.of_numbers(self.outputs, settings, levels).tensor_split([3])
        # Only torch cuts down sizes that could overflow.
        if not (moments.abs() < math.sqrt(LARGEST)).all():
            return None
        self._moments[:] = moments
        values = outcome.transform.inverse(latent) if outcome.transform else latent
        return values.clamp(*outcome.bounds)


@dataclass(frozen=True)
class ClassShortcut(Shortcut):
    """This shortcut has the probabilities and the entropies of classes."""

    outcome: "ClassOutcome"

    def finished(self) -> Tensor:
        return self.outcome.finished(self.outputs)

    def summary(self, name: str) -> Tensor | None:
        return self._summaries[name].clone() if name in self._summaries else None

    @cached_property
    def _summaries(self) -> dict[str, Tensor]:
        offsets = self.outcome.log_repeats or (0.0,) * self.outcome.width
        results = summaries.of_classes(self.outputs, offsets)
        probs, aleatoric = results[:-1].T.contiguous(), results[-1]
        entropy = torch.special.entr(probs).sum(1)
        epistemic = (entropy - aleatoric).clamp_min(0)
        return {"probs": probs, "entropy": entropy, "aleatoric": aleatoric, "epistemic": epistemic}
