"""An observation is a row's target, with whatever says how it counts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubito.tables.parsing import labels, numbers
from dubito.tables.table import Table


@dataclass(frozen=True)
class Observations:
    """These hold one value for each row, or None where no column says otherwise.

    Attributes:
        targets: Numbers in their own units, or the indices of classes.
        weights: Factors on each row's log-likelihood.
        censored: The true value is only known to be larger than the target.
        exposures: Factors on a count's mean.
        written: The table's own values, where some targets are only the nearest possible ones.
    """

    targets: Tensor
    weights: Tensor | None = None
    censored: Tensor | None = None
    exposures: Tensor | None = None
    written: Tensor | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Any) -> Self:
        columns = {name: column[rows] for name, column in vars(self).items() if column is not None}
        return type(self)(**columns)

    def split(self, sizes: Sequence[int]) -> list[Self]:
        edges = itertools.accumulate(sizes, initial=0)
        return [self[start:stop] for start, stop in itertools.pairwise(edges)]

    @property
    def beside(self) -> list[Tensor]:
        """Return the columns that go with the targets."""
        return [t for t in (self.weights, self.censored, self.exposures) if t is not None]


def amounts(table: Table, name: str, what: str) -> Tensor:
    """Return a column of weights or exposures, which are never missing or negative."""
    values = numbers.read(table, name)[0]
    if (is_missing := np.isnan(values)).any():
        raise table.fault(name, is_missing, f"is no {what}. Give one in every row.")
    if (values < 0).any():
        raise table.fault(name, values < 0, f"is negative, which no {what} can be.")
    return torch.tensor(values)


def censored(table: Table, name: str) -> Tensor:
    """Return a mask of the rows whose event has not happened."""
    happened = labels.truth_values(table.column(name))
    if (is_neither := ~np.isin(happened, (0, 1))).any():
        advice = "Write 1 or true where the event happened, and 0 or false where it had not yet."
        raise table.fault(name, is_neither, f"is neither true nor false. {advice}")
    return torch.from_numpy(happened == 0)
