"""This module learns a target column: its classes, or a number's transform and noise."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import polars as pl
import torch

from dubito.distributions import AsinhTransform
from dubito.errors import InputError
from dubito.tables.encoding.observations import Observations
from dubito.tables.encoding.outcomes import ClassOutcome, NumberOutcome, Outcome
from dubito.tables.limits import MAX_CLASSES, MIN_ROWS
from dubito.tables.parsing import dates, labels, numbers
from dubito.tables.parsing.numbers import NumberFormat, Values
from dubito.tables.table import Table, quoted

#: "number" leaves it open what kind of number the target is.
Task = Literal["regression", "classification", "count", "ordinal", "number"]

#: Numeric targets with no more distinct values than this may be class codes.
FEW_VALUES = 12
#: A transform must make the values so much more Gaussian, in nats for each, to be worth having.
_MIN_TRANSFORM_GAIN = 0.2
#: The noise is a mixture from so many rows on, unless a grid has few enough points to learn.
_COMPONENTS, _MIXED_ROWS, _MIXED_VALUES = 3, 2000, 100
#: It is one from fewer rows if this share of them have one value, among enough distinct values.
_SPIKED_ROWS, _SPIKE_SHARE, _SPIKED_VALUES = 100, 0.1, 30
#: On a log scale, times that are nearly all censored may have this sd.
_WIDEST_LOG_SD = 3.5
#: A grid is looked for among so many digits below the least gap between two values.
_FINER_DIGITS = 6
#: No sd or knee is finer than this, so that its square and a target's ratio to it fit in float64.
_FINEST = 1e-150


def learn_outcome(table: Table, name: str, task: Task | None) -> Outcome:
    """Return the encoding of the target column, as classes or as a free number.

    Unless `task` decides, text and two-valued columns are classes, and other numbers are not.
    """
    if task == "classification":
        return _learn_classes(table, name, must_repeat=False)
    if task is None and not numbers.holds_numbers(table, name):
        if dates.holds_dates(table, name):
            raise InputError(
                f"{table.name}: {quoted(name)} holds dates. Predict a number of days instead, or "
                "add --task classification."
            )
        return _learn_classes(table, name, must_repeat=True)
    if task == "ordinal" and not numbers.holds_numbers(table, name):
        raise InputError(
            f"{table.name}: {quoted(name)} holds words, which have no order. Write the grades as "
            "numbers, such as 1, 2 and 3, or leave --task out for classes."
        )
    values, number_format = numbers.read(table, name)
    _require_no_total(table, name, values)
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    _require_variety(table, name, len(distinct))
    if task is None and len(distinct) == 2:
        return _learn_classes(table, name, must_repeat=True)
    if values.std() == 0:
        raise InputError(f"{table.name}: the values of {quoted(name)} are too small. Rescale them.")
    step = _grid_step(distinct, has_repeats=len(distinct) < len(values))
    transform = None if len(distinct) <= FEW_VALUES else _choose_transform(values, step)
    return _with_noise(_gaussian_outcome(name, values, step, number_format, transform), values)


def _grid_step(distinct: Values, *, has_repeats: bool) -> float:
    """Return the spacing of the grid that the values lie on.

    That is their least gap, unless they neither repeat nor keep to its multiples. Then the gap is
    wide only because they are few, and their last digit is all the grid that they show.
    """
    gaps = np.diff(distinct)
    least = float(gaps.min())

    def is_grid(unit: float) -> bool:
        return np.allclose(gaps / unit, (gaps / unit).round(), rtol=0, atol=1e-3)

    if has_repeats or is_grid(least):
        return least
    first = math.floor(math.log10(least))
    units = [10.0**power for power in range(first, first - _FINER_DIGITS, -1)]
    return next(filter(is_grid, units), units[-1])


def refitted(outcome: NumberOutcome, observed: Observations) -> NumberOutcome:
    """Return the outcome with the transform that suits its values between the bounds."""
    values, (low, high) = observed.targets.numpy(), outcome.bounds
    inside = values[(values > low) & (values < high)]
    transform = outcome.transform
    if len(inside) < len(values) and len(np.unique(inside)) > FEW_VALUES:
        transform = _choose_transform(inside, outcome.step)
    return transformed(outcome, observed, transform)


def transformed(
    outcome: NumberOutcome,
    observed: Observations,
    transform: AsinhTransform | None,
    *,
    is_plain: bool = False,
) -> NumberOutcome:
    """Return the outcome under this transform. A plain one has a single Gaussian."""
    values, (low, high) = observed.targets.numpy(), outcome.bounds
    result = _gaussian_outcome(outcome.name, values, outcome.step, outcome.number_format, transform)
    result = replace(result, bounds=outcome.bounds, declared=outcome.declared, extrapolates=True)
    is_open = (values <= low) | (values >= high)
    is_open |= False if observed.censored is None else observed.censored.numpy()
    if not is_plain:
        result = _with_noise(result, values)
        if is_open.mean() > _SPIKE_SHARE and len(values) >= _SPIKED_ROWS:
            result = replace(result, components=_COMPONENTS)
    # Where many values are cut off, the latent ones spread further than those that are seen.
    share = float(is_open.mean())
    least = share * (_WIDEST_LOG_SD if transform else 4 * float(np.ptp(values)))
    return replace(
        result, max_sd=max(result.max_sd * (1 + 4 * share), least * (observed.censored is not None))
    )


def _with_noise(outcome: NumberOutcome, values: Values) -> NumberOutcome:
    """Return the outcome with a mixture as its noise, if the values are many or have a spike."""
    counts = np.unique(values, return_counts=True)[1]
    has_spike = counts.max() > _SPIKE_SHARE * len(values) and len(values) >= _SPIKED_ROWS
    if has_spike and len(counts) > _SPIKED_VALUES:
        # The mixture's peak there has no width but this, and a narrow one would stall the sampler.
        min_sd = max(outcome.min_sd, 0.01 * outcome.sd)
        outcome = replace(outcome, components=_COMPONENTS, min_sd=min_sd)
    elif len(values) >= _MIXED_ROWS and len(counts) > _MIXED_VALUES:
        outcome = replace(outcome, components=_COMPONENTS)
    if outcome.transform and outcome.components > 1:  # Together they can still spread as far.
        outcome = replace(outcome, max_sd=max(outcome.max_sd / 2, 2 * outcome.min_sd))
    return outcome


def _require_no_total(table: Table, name: str, values: Values) -> None:
    """Refuse a last row that is the sum of the others: a total that no label gave away."""
    present = np.flatnonzero(~np.isnan(values))
    if table.kind != "typed" and len(present) > MIN_ROWS:
        last, others = values[present[-1]], values[present[:-1]]
        # Among rare counts, the last is often the sum of the few others by chance.
        is_beyond = abs(last) > np.abs(others).max() and np.count_nonzero(others) >= MIN_ROWS
        if is_beyond and math.isclose(last, others.sum(), rel_tol=1e-4):
            complaint = "is the sum of the rows above it. Remove this row of totals."
            raise table.fault(name, np.arange(len(values)) == present[-1], complaint)


def _gaussian_outcome(
    name: str, values: Values, step: float, written: NumberFormat, transform: AsinhTransform | None
) -> NumberOutcome:
    """Return the outcome with one Gaussian, whose noise is bounded by the grid and the range."""
    if values.std() < _FINEST:
        raise InputError(
            f"the values of {quoted(name)} differ by less than {_FINEST:g}, which is too little to "
            "compute with. Rescale them."
        )
    finest_step, extremes = step, (float(values.min()), float(values.max()))
    if transform:
        finest_step *= transform.log_jacobian(torch.tensor(values)).min().exp().item()
        values = transform.forward(torch.tensor(values)).numpy()
    sd, half_range = float(values.std()), float(np.ptp(values)) / 2
    # The second floor is about what float32 resolves of a standardised value.
    min_sd = max(finest_step / math.sqrt(12), 1e-4 * sd)
    return NumberOutcome(
        name=name,
        mean=float(values.mean()),
        sd=sd,
        min_sd=min_sd,
        # No sd exceeds half the range. Under a transform, even that would make the mean explode.
        max_sd=max(min(half_range, 1.2 * sd), 2 * min_sd) if transform else half_range,
        step=min(step, torch.finfo(torch.float32).max),  # The dither is made in float32.
        extremes=extremes,
        max_abs=float(np.abs(values).max()),
        number_format=written,
        transform=transform,
    )


def _choose_transform(values: Values, step: float) -> AsinhTransform | None:
    """Return the asinh transform that makes the values most Gaussian, if it gains enough.

    It is centred on 0 if the values keep to one side of it, and otherwise on their median.
    """
    sample = torch.tensor(np.sort(values)[:: max(1, len(values) // 20_000)])
    centre = 0.0 if values.min() >= 0 or values.max() <= 0 else float(np.median(values))
    offsets = np.abs(values - centre)
    # Not so sharp that the few values nearest to the centre, or those at it, are flung far out.
    nearest = float(np.quantile(offsets[offsets > 0], 0.25 if centre else 0.02))
    sharpest = max(step, nearest, 3 * _FINEST)  # The search starts at a third of this.

    def log_likelihood(transform: AsinhTransform) -> float:
        log_jacobian = transform.log_jacobian(sample).mean()
        return (log_jacobian - transform.forward(sample).std().log()).item()

    powers = range(-(not centre), 8)
    best = max((AsinhTransform(centre, sharpest * 3**p) for p in powers), key=log_likelihood)
    return best if log_likelihood(best) + sample.std().log() > _MIN_TRANSFORM_GAIN else None


def _learn_classes(table: Table, name: str, *, must_repeat: bool) -> ClassOutcome:
    """Return the classes as they are first spelled, in numeric or else alphabetical order."""
    column = table.column(name)
    keys = labels.grouped(table, name, None)
    column = column if table.raw(name).dtype == pl.Categorical else column.str.strip_chars()
    present = keys != ""
    first = keys.is_first_distinct() & present
    spellings = dict(zip(keys.filter(first), column.filter(first), strict=True))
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
        loose = dict(zip(spellings, labels.keys(pl.Series(list(spellings.values()))), strict=True))
        order = sorted(spellings, key=lambda key: (loose[key], key))
    return ClassOutcome(name=name, classes=tuple(spellings[key] for key in order))


def _require_variety(table: Table, name: str, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row (letter case aside)" if distinct else "is empty"
        raise InputError(f"{table.name}: {quoted(name)} {state}, so there is nothing to learn.")
