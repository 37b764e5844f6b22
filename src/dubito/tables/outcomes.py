"""The column to be predicted: a number or a class."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.likelihoods import Categorical, Gaussian, Heteroscedastic, Likelihood
from dubito.predictive import Predictive
from dubito.tables import cells
from dubito.tables.reading import Table, quoted

Task = Literal["regression", "classification"]

MAX_CLASSES = 200
#: Numeric targets with no more distinct values than this may be class codes.
_FEW_VALUES = 12


@dataclass(frozen=True)
class NumberOutcome:
    """The network predicts the standardised value's mean and log sd."""

    name: str
    mean: float
    sd: float
    #: In the target's units. Rounding to a grid is noise of sd step/√12, and no less is real.
    min_sd: float
    #: Half the target's range: no values within that range can spread more.
    max_sd: float

    @property
    def width(self) -> int:
        return 2

    @property
    def likelihood(self) -> Likelihood:
        return Heteroscedastic(min_sd=self.min_sd / self.sd, max_sd=self.max_sd / self.sd)

    def present(self, table: Table) -> np.ndarray:
        return ~np.isnan(cells.numbers(table, self.name))

    def targets(self, table: Table) -> Tensor:
        """In the target's units."""
        return torch.from_numpy(cells.numbers(table, self.name))

    def for_network(self, targets: Tensor) -> Tensor:
        return ((targets - self.mean) / self.sd).float()

    def predictive(self, standardised: Predictive) -> Predictive:
        """In the target's units."""
        if isinstance(standardised.likelihood, Gaussian):
            return standardised._rescaled(self.mean, self.sd)
        return Predictive(standardised.outputs.double(), _InUnits(self))


@dataclass(frozen=True)
class _InUnits(Likelihood):
    """The network's likelihood, moved and stretched to the target's own units."""

    outcome: NumberOutcome

    def distribution(self, outputs: Tensor) -> torch.distributions.Distribution:
        law, mean, sd = (
            self.outcome.likelihood.distribution(outputs),
            self.outcome.mean,
            self.outcome.sd,
        )
        moved, stretched = mean + sd * law.mean[..., 0], sd * law.stddev[..., 0]
        return torch.distributions.Normal(moved, stretched, validate_args=False)


@dataclass(frozen=True)
class ClassOutcome:
    """The network predicts a logit for each class, in the order of `classes`."""

    name: str
    classes: list[str]

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def likelihood(self) -> Likelihood:
        return Categorical()

    def present(self, table: Table) -> np.ndarray:
        numeric = pl.Series(self.classes).cast(pl.Float64, strict=False).is_not_null().all()
        return (cells.labels(table.column(self.name), numeric=numeric) != "").to_numpy()

    def targets(self, table: Table) -> Tensor:
        keys = cells.labels(pl.Series(self.classes)).to_list()
        codes = cells.codes(table.column(self.name), keys)
        if (codes < 0).any():
            known = ", ".join(map(quoted, self.classes[:8])) + (", ..." if self.width > 8 else "")
            complaint = f"is not one of the model's classes ({known}). Correct or remove the row."
            raise table.fault(self.name, pl.Series(codes < 0), complaint)
        return torch.from_numpy(codes)

    def for_network(self, targets: Tensor) -> Tensor:
        return targets

    def predictive(self, found: Predictive) -> Predictive:
        return Predictive(found.outputs.double(), self.likelihood)


Outcome = NumberOutcome | ClassOutcome


def learn_outcome(table: Table, name: str, task: Task | None) -> tuple[Outcome, list[str]]:
    """Text and two-valued columns are classes, and other numbers are not. Also gives notices."""
    if task == "classification" or (task is None and not cells.holds_numbers(table.column(name))):
        return _learn_classes(table, name), []
    values = cells.numbers(table, name)
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    _require_variety(table, name, len(distinct))
    if task is None and len(distinct) == 2:
        return _learn_classes(table, name), []
    notices = []
    if task is None and len(distinct) <= min(_FEW_VALUES, len(values) / 2):
        notices.append(
            f"{quoted(name)} has only {len(distinct)} distinct values and is taken as a quantity. "
            "If they stand for classes, add --task classification."
        )
    sd = float(values.std())
    if sd == 0:
        raise InputError(f"{table.name}: the values of {quoted(name)} are too small. Rescale them.")
    # The second floor is about what float32 resolves of a standardised value.
    min_sd = max(float(np.diff(distinct).min()) / math.sqrt(12), 1e-4 * sd)
    return NumberOutcome(
        name, float(values.mean()), sd, min_sd, float(np.ptp(distinct)) / 2
    ), notices


def _learn_classes(table: Table, name: str) -> ClassOutcome:
    column = table.column(name)
    keys = cells.labels(column, numeric=True)
    if keys.filter(keys != "").cast(pl.Float64, strict=False).is_null().any():
        keys = cells.labels(column)
    present = keys != ""
    first = keys.is_first_distinct() & present
    spellings = dict(zip(keys.filter(first), column.filter(first).str.strip_chars(), strict=True))
    _require_variety(table, name, len(spellings))
    if len(spellings) > min(MAX_CLASSES, max(2, present.sum() / 2)):
        raise InputError(
            f"{table.name}: {quoted(name)} has {len(spellings):,} different labels in "
            f"{present.sum():,} rows, such as {quoted(next(iter(spellings.values())))}. Classes "
            f"must repeat, and be no more than {MAX_CLASSES}; a quantity must be plain numbers."
        )
    try:
        order = sorted(spellings, key=float)
    except ValueError:
        order = sorted(spellings)
    return ClassOutcome(name, [spellings[key] for key in order])


def _require_variety(table: Table, name: str, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row (letter case aside)" if distinct else "is empty"
        raise InputError(f"{table.name}: {quoted(name)} {state}, so there is nothing to learn.")
