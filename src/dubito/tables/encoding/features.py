"""A feature reads one input column, and names the terms that encode it.

Its `terms` are inputs of the network. Its `flags` are true for values unlike any in training.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch

from dubito.registry import Registered
from dubito.tables.encoding import observations, terms
from dubito.tables.encoding.terms import Term
from dubito.tables.parsing import dates, labels, numbers
from dubito.tables.parsing.numbers import NumberFormat, Values
from dubito.tables.table import DateOrder, Table

#: A value is unfamiliar beyond this share of the training range, which new rows often just pass.
_MARGIN = 0.1
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
#: How the network sees a column that runs with the time: not at all, or held at its range's ends.
TimeInput = Literal["hidden", "held"]


@dataclass(frozen=True, kw_only=True)
class Standardiser(Registered):
    """A standardiser centres and scales, after asinh((x - median)/knee) if the tails are heavy.

    A gap gets the median, and an indicator if training had gaps too.

    Attributes:
        is_whole: All training values were whole numbers.
    """

    mean: float
    sd: float
    median: float
    low: float
    high: float
    has_gaps: bool
    knee: float | None = None
    is_whole: bool = False

    @classmethod
    def of(cls, values: Values) -> Self:
        """Fit to a column's values, which have NaN for a gap.

        The knee is three times the median distance from the median. The tails count as heavy if the
        root mean square distance exceeds it.
        """
        present = values[~np.isnan(values)]
        low, median, high = map(float, np.quantile(present, [0, 0.5, 1]))
        is_whole = not (present[:1000] % 1).any() and not (present % 1).any()
        offsets = np.abs(present - median)
        knee = 3 * float(np.median(offsets[offsets > 0])) if low < high else None
        if knee is not None and np.sqrt(np.square(offsets[offsets > 0]).mean()) > knee:
            present = np.arcsinh((present - median) / knee)
        else:
            knee = None
        sd, has_gaps = float(present.std()) if low < high else 1.0, len(present) < len(values)
        if ((present == low) | (present == high)).all():
            sd = max(sd, (high - low) / 2)  # Or a rare indicator would take huge values.
        mean, sd = float(present.mean()), sd or 1.0
        return cls(
            mean=mean,
            sd=sd,
            median=median,
            low=low,
            high=high,
            has_gaps=has_gaps,
            knee=knee,
            is_whole=is_whole,
        )

    def terms(self, time_input: TimeInput | None = None) -> list[Term]:
        constants = self.median, self.mean, self.sd
        value = Term(terms.standardised, constants)
        if self.knee:
            value = Term(terms.asinh_standardised, (*constants, self.knee))
        if time_input == "held" and self.low < self.high:
            return [Term(terms.held, (self.low, self.high))]
        if time_input:
            return []
        return [value, Term(terms.is_missing)] if self.has_gaps else [value]

    def flags(self, time_input: TimeInput | None = None) -> list[Term]:
        """Return the tests of a value. A forecast may go as far ahead as the data go back."""
        margin = _MARGIN * (self.high - self.low)
        ahead = self.high - self.low if time_input else margin
        outside = Term(terms.is_outside, (self.low - margin, self.high + ahead))
        return [outside] if self.has_gaps else [outside, Term(terms.is_missing)]


@dataclass(frozen=True, kw_only=True)
class NumberFeature(Registered):
    """A number feature encodes a column of numbers or truth values.

    Attributes:
        point_masses: Values that many rows share and that stand out, each with an indicator.
        is_boolean: The cells are words that stand for 1 and 0.
        is_exposure: It multiplies a count's mean, and is no input of the model.
    """

    name: str
    scale: Standardiser
    number_format: NumberFormat
    point_masses: tuple[float, ...] = ()
    is_boolean: bool = False
    is_exposure: bool = False
    time_input: TimeInput | None = None

    def read(self, table: Table) -> Values:
        """Return the values. Truth words count as 1 and 0 wherever training ran from 0 to 1."""
        if self.is_exposure:
            return observations.amounts(table, self.name, "exposure").numpy()
        is_unit = (self.scale.low, self.scale.high) == (0, 1)
        if is_unit and not table.raw(self.name).dtype.is_numeric():
            text = table.column(self.name)
            values = labels.truth_values(text)
            if not (other := values < 0).any():
                return values
            if (~other & text.str.contains(r"\p{L}").to_numpy() & (values >= 0)).any():
                raise table.fault(self.name, other, "is neither true nor false.")
        values, number_format = numbers.read(table, self.name, self.number_format)
        return _in_training_units(table, self, values, number_format)

    def terms(self) -> list[Term]:
        if self.is_exposure:
            return []
        masses = () if self.time_input else self.point_masses
        return self.scale.terms(self.time_input) + [Term(torch.eq, (value,)) for value in masses]

    def flags(self) -> list[Term]:
        return [Term(terms.is_missing)] if self.is_exposure else self.scale.flags(self.time_input)


@dataclass(frozen=True, kw_only=True)
class DateFeature(Registered):
    """A date feature encodes the time itself, and a point on a circle for each of its `cycles`.

    The weekly cycle also has an indicator of the weekend.

    Attributes:
        order, utc_offset: As in `DateFormat`.
    """

    name: str
    scale: Standardiser
    order: DateOrder | None
    cycles: tuple[str, ...]
    utc_offset: float | None = None
    time_input: TimeInput | None = None

    @property
    def date_format(self) -> dates.DateFormat:
        return dates.DateFormat(self.order, self.utc_offset, (self.scale.low, self.scale.high))

    def read(self, table: Table) -> Values:
        """Return days since 1970, in UTC."""
        return dates.read(table, self.name, self.date_format)[0]

    def terms(self) -> list[Term]:
        # Instants are the same in any zone. But with no hour, each stands for a local day.
        offset = 0 if "day" in self.cycles else self.utc_offset or 0
        chosen = self.scale.terms(self.time_input)
        for cycle in self.cycles:
            chosen += [Term(wave, (PERIODS[cycle],)) for wave in (terms.sine, terms.cosine)]
            chosen += [Term(terms.is_weekend, (offset / 24,))] * (cycle == "week")
        return chosen

    def flags(self) -> list[Term]:
        return self.scale.flags(self.time_input)


@dataclass(frozen=True, kw_only=True)
class CategoryFeature(Registered):
    """A category feature knows its labels by their codes, which are lowest for the commonest.

    A gap counts as a label.

    Attributes:
        categories: The key of each label, by which other spellings find it.
        spellings: Each label as the training table first spelled it.
        expects_new: Many training rows had a label of their own, so a new one is no surprise.
        is_declared: The labels were a frame's categories, so their letter case matters.
        salt: If the labels could be people's, the keys and spellings are hashed with this.
        indicators: So many labels are inputs of the network. None means all.
        has_effects: Its effects are looked up, and different new labels get different codes.
        is_read: Rows to predict have this column. Otherwise each has a new label.
    """

    name: str
    categories: tuple[str, ...]
    spellings: tuple[str, ...]
    expects_new: bool = False
    is_declared: bool = False
    salt: str | None = None
    indicators: int | None = None
    has_effects: bool = False
    is_read: bool = True

    @property
    def count(self) -> int:
        return len(self.categories)

    def read(self, table: Table) -> Values:
        """Return each cell's index among the categories. A new label has a negative code."""
        if not self.is_read:
            return np.full(len(table), -1.0)
        known = self.spellings, self.categories
        codes = labels.codes(table.raw(self.name), *known, exact=self.is_declared, salt=self.salt)
        if self.has_effects and len(new := np.flatnonzero(codes < 0)):
            codes[new] = -1 - labels.checksums(table.raw(self.name).gather(new))
        return codes.astype(np.float64)

    def terms(self) -> list[Term]:
        return [Term(torch.eq, (code,)) for code in range(self.count)[: self.indicators]]

    def flags(self) -> list[Term]:
        outside = Term(terms.is_outside, (-1e30 if self.expects_new else 0, self.count - 1))
        return [outside, Term(terms.is_missing)]


Feature = NumberFeature | DateFeature | CategoryFeature


def _in_training_units(
    table: Table, feature: NumberFeature, values: Values, number_format: NumberFormat
) -> Values:
    """Convert percentages to the training table's scale, and refuse any other change of scale.

    A spreadsheet holds 12% as 0.12, and writes it to CSV as "12%".
    """
    was, scale, present = feature.number_format.unit, feature.scale, values[~np.isnan(values)]
    if was.lower() == number_format.unit.lower() or not len(present):
        return values
    if number_format.unit == "%":
        return values / 100 if max(-scale.low, scale.high) <= 3 else values
    if was == "%" and 0 < np.abs(present).max() <= 1:
        complaint = "may be a share or a percentage. Write it with %, as the training table had it."
        raise table.fault(feature.name, np.abs(values) > 0, complaint)
    if numbers.is_scaling(number_format.unit):
        with_unit = table.column(feature.name).str.contains(r"\d.*[^\d\s]\s*$").to_numpy()
        complaint = "has a unit, which the training table's numbers had not."
        raise table.fault(feature.name, with_unit, complaint)
    return values
