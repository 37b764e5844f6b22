"""The column to be predicted: a number or a class."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.base.blend import Bend, Blend
from dubito.errors import InputError
from dubito.likelihoods import Categorical, Gaussian, GaussianMixture, Heteroscedastic, Likelihood
from dubito.predictive import Predictive
from dubito.tables import cells, dates, numbers
from dubito.tables.limits import MAX_CLASSES, MIN_ROWS
from dubito.tables.numbers import Style
from dubito.tables.table import Table, listed, quoted

Task = Literal["regression", "classification"]

#: Numeric targets with no more distinct values than this may be class codes.
_FEW_VALUES = 12
#: A bend must make the values so much more Gaussian, in nats for each.
_WORTH_BENDING = 0.2
#: The noise is a mixture from so many rows on, unless a grid has few enough points to learn.
_PARTS, _MIXED_ROWS, _MIXED_VALUES = 3, 2000, 100
#: Or from so many, if a tenth of them have one and the same value.
_SPIKED_ROWS = 100
#: Under a bend, no Gaussian's mean is more than so many times the largest training value.
_BEYOND = 3


@dataclass(frozen=True, kw_only=True)
class NumberOutcome:
    """The network predicts Gaussians for the value, bent if it is skewed, and then standardised.

    Attributes:
        mean, sd, min_sd, max_sd: After the bend. Rounding to a grid is noise of sd step/√12, and
            no less is real.
        step: Of the grid that the values lie on.
        reach: The largest size of a value, after the bend.
        extremes: The least and the greatest value, as they are.
        parts: The Gaussians of each draw.
    """

    name: str
    mean: float
    sd: float
    min_sd: float
    max_sd: float
    step: float
    reach: float
    extremes: tuple[float, float]
    style: Style
    bend: Bend | None = None
    parts: int = 1

    @property
    def width(self) -> int:
        return 2 if self.parts == 1 else 3 * self.parts

    @property
    def likelihood(self) -> Likelihood:
        kind = Heteroscedastic if self.parts == 1 else GaussianMixture
        return kind(min_sd=self.min_sd / self.sd, max_sd=self.max_sd / self.sd)

    def present(self, table: Table) -> NDArray[np.bool_]:
        return ~self.targets(table).isnan().numpy()

    def targets(self, table: Table) -> Tensor:
        """In the target's units."""
        values, style = numbers.read(table, self.name, self.style)
        if (style.unit == "%") != (self.style.unit == "%") and np.nanmax(abs(values), initial=0):
            hundreds = np.nanmax(abs(values)) > 1
            if hundreds == (style.unit == "%") and hundreds != (abs(self.mean) + self.sd > 1):
                complaint = "must have % if the training table had it, and otherwise not."
                raise table.fault(self.name, abs(values) > 0, complaint)
        return torch.tensor(values)

    def for_network(self, targets: Tensor) -> Tensor:
        if self.bend:
            # A bend makes the grid uneven, so no one floor serves. Blurring it does.
            blur = torch.rand(len(targets), generator=torch.Generator().manual_seed(0)) - 0.5
            targets = self.bend.straightened(targets + self.step * blur)
        return ((targets - self.mean) / self.sd).float()

    def predictive(self, standardised: Predictive) -> Predictive:
        """In the target's units."""
        if isinstance(standardised.likelihood, Gaussian):
            return standardised._rescaled(self.mean, self.sd)
        return Predictive(standardised.outputs.double(), InUnits(self))


@dataclass(frozen=True)
class InUnits(Likelihood):
    """The network's likelihood, moved, stretched and bent to the target's own units."""

    outcome: NumberOutcome

    def distribution(self, outputs: Tensor) -> torch.distributions.Distribution:
        outcome = self.outcome
        law = outcome.likelihood.distribution(outputs)
        assert isinstance(law, Blend | torch.distributions.Normal)
        loc, scale = outcome.mean + outcome.sd * law.loc, outcome.sd * law.scale
        if outcome.bend:  # Or one draw that strays would swamp the mean of all.
            limit = (outcome.reach + math.log(_BEYOND) - scale.square() / 2).clamp_min(0)
            loc = loc.clamp(-limit, limit)
        if isinstance(law, Blend):
            return Blend(loc, scale, law.log_shares, outcome.bend)
        if outcome.bend:
            return Blend(loc, scale, torch.zeros_like(loc), outcome.bend)
        return torch.distributions.Normal(loc[..., 0], scale[..., 0], validate_args=False)


@dataclass(frozen=True, kw_only=True)
class ClassOutcome:
    """The network predicts a logit for each class, in the order of `classes`."""

    name: str
    classes: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def likelihood(self) -> Likelihood:
        return Categorical()

    def present(self, table: Table) -> NDArray[np.bool_]:
        return (self._keys(table.column(self.name)) != "").to_numpy()

    def targets(self, table: Table) -> Tensor:
        codes = cells.codes(
            self._keys(table.column(self.name)), self._keys(pl.Series(self.classes)).to_list()
        )
        if (codes < 0).any():
            complaint = f"is not one of the model's classes ({listed(self.classes, 8)})."
            raise table.fault(self.name, codes < 0, f"{complaint} Correct or remove the row.")
        return torch.from_numpy(codes)

    def for_network(self, targets: Tensor) -> Tensor:
        return targets

    def predictive(self, found: Predictive) -> Predictive:
        return Predictive(found.outputs.double(), self.likelihood)

    def _keys(self, column: pl.Series) -> pl.Series:
        return _class_keys(column, like=pl.Series(self.classes))


Outcome = NumberOutcome | ClassOutcome


def learn_outcome(
    table: Table, name: str, task: Task | None, *, plain: bool = False
) -> tuple[Outcome, list[str]]:
    """Text and two-valued columns are classes, and other numbers are not. Also gives notices.

    Args:
        plain: The noise is to be one Gaussian in the target's own units.
    """
    if task == "classification":
        return _learn_classes(table, name, must_repeat=False), []
    if task is None and not numbers.holds_numbers(table, name):
        if dates.holds_dates(table, name):
            raise InputError(
                f"{table.name}: {quoted(name)} holds dates. Predict a number of days instead, or "
                "add --task classification."
            )
        return _learn_classes(table, name, must_repeat=True), []
    values, style = numbers.read(table, name)
    _require_no_total(table, name, values)
    values = values[~np.isnan(values)]
    distinct, counts = np.unique(values, return_counts=True)
    _require_variety(table, name, len(distinct))
    if task is None and len(distinct) == 2:
        return _learn_classes(table, name, must_repeat=True), []
    notices = []
    if task is None and len(distinct) <= min(_FEW_VALUES, len(values) / 2):
        notices.append(
            f"{quoted(name)} has only {len(distinct)} distinct values and is taken as a quantity. "
            "If they stand for classes, add --task classification."
        )
    if values.std() == 0:
        raise InputError(f"{table.name}: the values of {quoted(name)} are too small. Rescale them.")
    step = float(np.diff(distinct).min())
    bend = None if plain or len(distinct) <= _FEW_VALUES else _bend_of(values, step)
    outcome = _straight(name, values, step, style, bend)
    is_spiked = counts.max() > 0.1 * len(values) >= 0.1 * _SPIKED_ROWS and len(distinct) > 30
    if is_spiked and not plain:
        # The mixture's peak there has no width but this, and a narrow one would stall the sampler.
        outcome = replace(outcome, parts=_PARTS, min_sd=max(outcome.min_sd, 0.01 * outcome.sd))
    elif len(values) >= _MIXED_ROWS and len(distinct) > _MIXED_VALUES and not plain:
        outcome = replace(outcome, parts=_PARTS)
    if bend and outcome.parts > 1:  # Together they can still spread as far.
        outcome = replace(outcome, max_sd=max(outcome.max_sd / 2, 2 * outcome.min_sd))
    return outcome, notices


def _require_no_total(table: Table, name: str, values: NDArray[np.float64]) -> None:
    """One that no label gave away."""
    present = np.flatnonzero(~np.isnan(values))
    if len(present) > MIN_ROWS:
        last, others = values[present[-1]], values[present[:-1]]
        if abs(last) > np.abs(others).max() and math.isclose(last, others.sum(), rel_tol=1e-4):
            complaint = "is the sum of the rows above it. Remove this row of totals."
            raise table.fault(name, np.arange(len(values)) == present[-1], complaint)


def _straight(
    name: str, values: NDArray[np.float64], step: float, style: Style, bend: Bend | None
) -> NumberOutcome:
    least, extremes = step, (float(values.min()), float(values.max()))
    if bend:
        least *= bend.log_slope(torch.tensor(values)).min().exp().item()
        values = bend.straightened(torch.tensor(values)).numpy()
    sd, reach = float(values.std()), float(np.ptp(values)) / 2
    # The second floor is about what float32 resolves of a standardised value.
    min_sd = max(least / math.sqrt(12), 1e-4 * sd)
    return NumberOutcome(
        name=name,
        mean=float(values.mean()),
        sd=sd,
        min_sd=min_sd,
        # No values within their range can spread more. Under a bend, less makes the mean explode.
        max_sd=max(min(reach, 1.2 * sd), 2 * min_sd) if bend else reach,
        step=step,
        extremes=extremes,
        reach=float(np.abs(values).max()),
        style=style,
        bend=bend,
    )


def _bend_of(values: NDArray[np.float64], step: float) -> Bend | None:
    """Around 0 if the values keep to one side of it, and otherwise around their median."""
    some = torch.tensor(np.sort(values)[:: max(1, len(values) // 20_000)])
    centre = 0.0 if values.min() >= 0 or values.max() <= 0 else float(np.median(values))
    offsets = np.abs(values - centre)
    # Not so sharp that the few values nearest to the centre, or those at it, are flung far out.
    sharpest = max(step, float(np.quantile(offsets[offsets > 0], 0.25 if centre else 0.02)))

    def fit(bend: Bend) -> float:
        return (bend.log_slope(some).mean() - bend.straightened(some).std().log()).item()

    best = max((Bend(centre, sharpest * 3**power) for power in range(-(not centre), 8)), key=fit)
    return best if fit(best) + some.std().log() > _WORTH_BENDING else None


def _class_keys(column: pl.Series, like: pl.Series) -> pl.Series:
    if cells.are_truths(like):
        return cells.truths(column)
    keys = cells.labels(like.unique(), numeric=True)
    is_numeric = keys.filter(keys != "").cast(pl.Float64, strict=False).is_not_null().all()
    return cells.labels(column, numeric=is_numeric)


def _learn_classes(table: Table, name: str, *, must_repeat: bool) -> ClassOutcome:
    column = table.column(name)
    keys = _class_keys(column, like=column)
    present = keys != ""
    first = keys.is_first_distinct() & present
    spellings = dict(zip(keys.filter(first), column.filter(first).str.strip_chars(), strict=True))
    _require_variety(table, name, len(spellings))
    if len(spellings) > min(MAX_CLASSES, max(2 if must_repeat else 20, present.sum() / 2)):
        raise InputError(
            f"{table.name}: {quoted(name)} has {len(spellings):,} different labels in "
            f"{present.sum():,} rows, such as {quoted(next(iter(spellings.values())))}. Classes "
            f"must repeat, and be no more than {MAX_CLASSES:,}; a quantity must be numbers."
        )
    try:
        order = sorted(spellings, key=float)
    except ValueError:
        order = sorted(spellings)
    return ClassOutcome(name=name, classes=tuple(spellings[key] for key in order))


def _require_variety(table: Table, name: str, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row (letter case aside)" if distinct else "is empty"
        raise InputError(f"{table.name}: {quoted(name)} {state}, so there is nothing to learn.")
