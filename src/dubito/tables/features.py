"""Input columns, and how each becomes inputs of the network."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dubito.tables import cells, dates, numbers
from dubito.tables.numbers import Style
from dubito.tables.table import DateOrder, Table

#: Standardised values beyond this grow only logarithmically, so no outlier dominates.
LINEAR_RANGE = 3.0
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
Values = NDArray[np.float64]


class Encoded(NamedTuple):
    #: `(rows, width)`.
    inputs: NDArray[np.float32]
    #: Which rows hold a value unlike any seen in training.
    unfamiliar: NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Scale:
    """Standardises, after asinh((x - median)/knee) where the tails are heavy.

    A gap gets the median, and an indicator if training had gaps too.
    """

    mean: float
    sd: float
    median: float
    low: float
    high: float
    has_gaps: bool
    knee: float | None = None

    @classmethod
    def of(cls, values: Values) -> Self:
        present = values[~np.isnan(values)]
        low, median, high = map(float, np.quantile(present, [0, 0.5, 1]))
        offsets = np.abs(present - median)
        knee = 3 * float(np.median(offsets[offsets > 0])) if low < high else None
        if knee is not None and np.sqrt(np.square(offsets[offsets > 0]).mean()) > knee:
            present = np.arcsinh((present - median) / knee)
        else:
            knee = None
        sd, has_gaps = float(present.std()) if low < high else 1.0, len(present) < len(values)
        if ((present == low) | (present == high)).all():
            sd = max(sd, (high - low) / 2)  # Or a rare indicator would shout.
        mean = float(present.mean())
        return cls(
            mean=mean, sd=sd or 1.0, median=median, low=low, high=high, has_gaps=has_gaps, knee=knee
        )

    def encode(self, values: Values) -> Encoded:
        gaps = np.isnan(values)
        values = np.where(gaps, self.median, values)
        bent = values if self.knee is None else np.arcsinh((values - self.median) / self.knee)
        standard = (bent - self.mean) / self.sd
        inside = standard.clip(-LINEAR_RANGE, LINEAR_RANGE)
        tamed = inside + np.sign(standard) * np.log1p(np.abs(standard - inside))
        margin = 0.1 * (self.high - self.low)
        unfamiliar = (values < self.low - margin) | (values > self.high + margin)
        inputs = np.stack([tamed, gaps][: 1 + self.has_gaps], axis=1, dtype=np.float32)
        return Encoded(inputs, unfamiliar | (gaps & (not self.has_gaps)))


@dataclass(frozen=True, kw_only=True)
class NumberFeature:
    """A column of numbers, as the network's inputs.

    Attributes:
        landmarks: Values that many rows share and that stand out, each with an indicator.
        is_truth: Written as words, for 1 and 0.
    """

    name: str
    scale: Scale
    style: Style
    landmarks: tuple[float, ...] = ()
    is_truth: bool = False

    @property
    def width(self) -> int:
        return 1 + self.scale.has_gaps + len(self.landmarks)

    def read(self, table: Table) -> tuple[Values, Self]:
        """The values, and this feature with whatever the table shows of how it is written."""
        if (self.scale.low, self.scale.high) == (0, 1) and not numbers.holds_numbers(
            table, self.name
        ):
            keys = cells.truths(table.column(self.name))
            if (other := ~keys.is_in(["", "0", "1"])).any():
                raise table.fault(self.name, other, "is neither true nor false, nor a number.")
            return np.array([0, 1, np.nan])[cells.codes(keys, ["0", "1"])], self
        values, style = numbers.read(table, self.name, self.style)
        values = _in_training_units(table, self, values, style)
        return values, replace(self, style=replace(self.style, decimal=style.decimal))

    def encode(self, values: Values) -> Encoded:
        inputs, unfamiliar = self.scale.encode(values)
        if self.landmarks:
            inputs = np.hstack([inputs, values[:, None] == self.landmarks], dtype=np.float32)
        return Encoded(inputs, unfamiliar)


@dataclass(frozen=True, kw_only=True)
class DateFeature:
    """The time itself, and a point on a circle for each of its `cycles`; a week has a weekend."""

    name: str
    scale: Scale
    order: DateOrder | None
    cycles: tuple[str, ...]

    @property
    def width(self) -> int:
        return 1 + self.scale.has_gaps + 2 * len(self.cycles) + ("week" in self.cycles)

    def read(self, table: Table) -> tuple[Values, Self]:
        days, order = dates.read(table, self.name, self.order, self.scale.median)
        return days, replace(self, order=order)

    def encode(self, values: Values) -> Encoded:
        inputs, unfamiliar = self.scale.encode(values)
        parts = []
        for cycle in self.cycles:
            angle = 2 * math.pi * (values % PERIODS[cycle]) / PERIODS[cycle]
            parts += [np.sin(angle), np.cos(angle)]
            if cycle == "week":  # 1970 began on a Thursday.
                parts.append((values + 5) % 7 < 2)
        cycles = [np.nan_to_num(part)[:, None] for part in parts]
        return Encoded(np.hstack([inputs, *cycles], dtype=np.float32), unfamiliar)


@dataclass(frozen=True, kw_only=True)
class CategoryFeature:
    """One indicator for each common label, a gap being one of them. Others have none.

    Attributes:
        spellings: Of each category, as the training table first had it.
        expects_new: Many training rows had a label of their own, so a new one is no surprise.
    """

    name: str
    categories: tuple[str, ...]
    spellings: tuple[str, ...]
    expects_new: bool = False

    @property
    def width(self) -> int:
        return len(self.categories)

    def read(self, table: Table) -> tuple[Values, Self]:
        """Each cell's place among the categories, or -1."""
        keys = cells.labels(table.column(self.name))
        return cells.codes(keys, self.categories).astype(np.float64), self

    def encode(self, values: Values) -> Encoded:
        inputs = (values[:, None] == np.arange(self.width)).astype(np.float32)
        return Encoded(inputs, (values < 0) & (not self.expects_new))


Feature = NumberFeature | DateFeature | CategoryFeature


def _in_training_units(
    table: Table, feature: NumberFeature, values: Values, style: Style
) -> Values:
    """A spreadsheet holds 12% as 0.12, and writes it to CSV as "12%"."""
    was, scale, present = feature.style.unit, feature.scale, values[~np.isnan(values)]
    if was == style.unit or not len(present):
        return values
    if style.unit == "%":
        return values / 100 if max(-scale.low, scale.high) <= 3 else values
    if was == "%" and 0 < np.abs(present).max() <= 1:
        complaint = "may be a share or a percentage. Write it with %, as the training table had it."
        raise table.fault(feature.name, np.abs(values) > 0, complaint)
    if numbers.scales(style.unit):
        with_unit = table.column(feature.name).str.contains(r"\d.*[^\d\s]\s*$").to_numpy()
        complaint = "has a unit, which the training table's numbers had not."
        raise table.fault(feature.name, with_unit, complaint)
    return values
