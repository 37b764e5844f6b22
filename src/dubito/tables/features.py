"""Input columns, and how each becomes inputs of the network."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dubito.tables import cells
from dubito.tables.reading import Table

#: The network's inputs `(rows, width)`, and which rows are unlike any seen in training.
Encoded = tuple[NDArray[np.float32], NDArray[np.bool_]]

_MAX_CATEGORIES = 50
#: Standardised values beyond this grow only logarithmically, so no outlier dominates.
_LINEAR_RANGE = 3.0


@dataclass(frozen=True)
class NumberFeature:
    """Standardised. A gap gets the median, and an indicator if training had gaps too."""

    name: str
    mean: float
    sd: float
    median: float
    low: float
    high: float
    has_gaps: bool

    @property
    def width(self) -> int:
        return 1 + self.has_gaps

    def encode(self, table: Table) -> Encoded:
        values = cells.numbers(table, self.name)
        gaps = np.isnan(values)
        values = np.where(gaps, self.median, values)
        standard = (values - self.mean) / self.sd
        inside = standard.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
        tamed = inside + np.sign(standard) * np.log1p(np.abs(standard - inside))
        margin = 0.1 * (self.high - self.low)
        unfamiliar = (values < self.low - margin) | (values > self.high + margin)
        inputs = np.stack([tamed, gaps][: self.width], axis=1, dtype=np.float32)
        return inputs, unfamiliar | (gaps & (not self.has_gaps))


@dataclass(frozen=True)
class CategoryFeature:
    """One indicator for each common label, a gap being one of them. Others have none."""

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def encode(self, table: Table) -> Encoded:
        codes = cells.codes(table.column(self.name), self.categories)
        return (codes[:, None] == np.arange(self.width)).astype(np.float32), codes < 0


Feature = NumberFeature | CategoryFeature


def learn_feature(table: Table, name: str) -> Feature | str:
    """The encoding of a column, or the reason why it is of no use."""
    column = table.column(name)
    if cells.holds_numbers(column):
        values = cells.numbers(table, name)
        present = values[~np.isnan(values)]
        has_gaps = len(present) < len(values)
        low, median, high = map(float, np.quantile(present, [0, 0.5, 1]))
        if low == high and not has_gaps:
            return "it has one value"
        sd = float(present.std()) if low < high else 1.0
        return NumberFeature(name, float(present.mean()), sd or 1.0, median, low, high, has_gaps)
    keys = cells.labels(column)
    counts = sorted(keys.rename("key").value_counts().rows(), key=lambda c: (-c[1], c[0]))
    if len(counts) == 1:
        return "it has one value, letter case aside" if counts[0][0] else "it is empty"
    common = [key for key, count in counts[:_MAX_CATEGORIES] if count > 1]
    if not common or len(counts) > max(_MAX_CATEGORIES, (keys != "").sum() / 2):
        return "most of its labels differ, as names, dates and identifiers do"
    return CategoryFeature(name, common)
