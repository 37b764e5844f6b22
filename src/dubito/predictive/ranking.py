"""For two classes, this module scores how well the chances put the rows in order."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

#: A class is rare below this share of the rows.
RARE_SHARE = 0.2
#: Beyond so many different chances, near ones are merged, which bounds the memory.
_MAX_DISTINCT = 2**17


@dataclass
class Ranking:
    """A ranking holds the weight of each class at each distinct log-odds of the second.

    Attributes:
        parts: Each is `(values, 3)`: the log-odds, and the two weights.
    """

    parts: list[Tensor] = field(default_factory=list)
    _size: int = 0

    def add(self, part: Tensor) -> None:
        self.parts.append(part)
        self._size += len(part)
        if self._size > 2 * _MAX_DISTINCT:
            table, grid = _merged(self.parts), 2.0**-20
            while len(table) > _MAX_DISTINCT:
                table[:, 0], grid = (table[:, 0] / grid).round() * grid, 4 * grid
                table = _merged([table])
            self.parts, self._size = [table], len(table)

    @classmethod
    def of(cls, log_odds: Tensor, labels: Tensor, weights: Tensor) -> "Ranking":
        part = torch.stack([log_odds, weights * (labels == 0), weights * (labels == 1)], 1)
        return cls([part], len(part))

    @property
    def positive(self) -> int:
        """Return the class to be found: the second, unless the first is rare."""
        first, second = _merged(self.parts)[:, 1:].sum(0).tolist()
        return int(first >= RARE_SHARE * (first + second))

    def found(self) -> tuple[Tensor, Tensor]:
        """Return the weight of the other class and of the positive one, among the likeliest rows.

        Both start at 0, and grow by one distinct chance at a time.
        """
        weights = _merged(self.parts)[:, 1:]
        weights = weights.flip(0) if self.positive else weights.flip(1)
        others, hits = torch.nn.functional.pad(weights, (0, 0, 1, 0)).cumsum(0).T
        return others, hits

    def scores(self) -> dict[str, float]:
        """Return the area under the ROC curve and the average precision, if both classes occur."""
        others, hits = self.found()
        if not (others[-1] and hits[-1]):
            return {}
        precisions = hits[1:] / (hits + others)[1:].clamp_min(1e-300)
        return {
            "auroc": (torch.trapezoid(hits, others) / (hits[-1] * others[-1])).item(),
            "average_precision": (hits.diff() @ precisions / hits[-1]).item(),
        }


def _merged(parts: list[Tensor]) -> Tensor:
    """Return one row for each distinct log-odds, in rising order."""
    table = torch.cat(parts)
    distinct, places = table[:, 0].unique(return_inverse=True)
    weights = table.new_zeros(len(distinct), 2).index_add_(0, places, table[:, 1:])
    return torch.column_stack([distinct, weights])
