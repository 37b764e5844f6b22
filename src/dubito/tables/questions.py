"""Questions say what a user wants to know of new rows, beyond the usual columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dubito.errors import InputError
from dubito.predictive import Adjustment, Conformal
from dubito.settings import real_number
from dubito.tables.table import key_of, listed


@dataclass(frozen=True)
class Questions:
    """These are the options of `predict_frame`, checked against a model's target.

    Attributes:
        positive: The index of a class.
        threshold: The chance of that class from which deciding for it costs least.
    """

    level: float = 0.95
    quantiles: tuple[float, ...] = ()
    above: float | None = None
    is_total: bool = False
    by: tuple[str, ...] = ()
    positive: int | None = None
    threshold: float | None = None

    @classmethod
    def of(
        cls,
        classes: Sequence[str] | None,
        adjustments: Sequence[Adjustment],
        *,
        level: float,
        quantiles: Any,
        above: float | None,
        total: bool,
        by: str | Sequence[str] | None,
        positive: Any,
        cost: Any,
    ) -> Self:
        """Check the options, and name each in a message by its flag."""
        level = real_number("--level", level, above=0, below=1)
        levels = _numbers("--quantiles", () if quantiles is None else quantiles, ",")
        levels = [real_number("a level of --quantiles", q, above=0, below=1) for q in levels]
        above = None if above is None else real_number("--above", above)
        names = tuple(map(str, by if isinstance(by, list | tuple) else [] if by is None else [by]))
        is_conformal = any(isinstance(step, Conformal) for step in adjustments)
        if is_conformal and classes is None and (total or levels or above is not None):
            raise InputError(
                "this model was calibrated conformally, which corrects only each row's interval. "
                'For --total, --quantiles and --above, calibrate by "temperature" in its place.'
            )
        if names and not total:
            raise InputError("--by says which rows to sum, so it needs --total.")
        if classes is None and (positive is not None or cost is not None):
            raise InputError("--positive and --cost are for classes, and the target is a number.")
        if classes and not total and (levels or above is not None):
            raise InputError("--quantiles and --above are for numbers, and the target is a class.")
        if cost is not None and total:
            raise InputError("--cost gives each row a decision, so it does not go with --total.")
        if classes and (positive is not None) != (cost is not None or bool(total)):
            raise InputError(
                "--positive needs --cost for a decision, or --total for a count."
                if positive is not None
                else f"say which class counts, with --positive and one of {listed(classes, 12)}."
            )
        index = None if positive is None else class_index(classes, positive, "--positive")
        threshold = None if cost is None else _threshold(cost)
        return cls(level, tuple(dict.fromkeys(levels)), above, bool(total), names, index, threshold)


def class_index(classes: Sequence[str] | None, label: Any, flag: str) -> int:
    """Return the index of the class that a flag names, in its own or in a looser spelling."""
    if classes is None:
        raise InputError(f"{flag} is for a class, and the target is a number.")
    is_whole = isinstance(label, float) and label.is_integer()
    for key in (str, key_of, lambda text: key_of(text).removesuffix(".0")):
        wanted = key(str(int(label) if is_whole else label))
        if label is not None and wanted in (keys := list(map(key, classes))):
            return keys.index(wanted)
    raise InputError(f"say which class counts, with {flag} and one of {listed(classes, 12)}.")


def _threshold(cost: Any) -> float:
    """Return the chance at which a miss and a false alarm are expected to cost the same."""
    if len(costs := _numbers("--cost", cost, ":")) != 2:
        raise InputError(
            f"--cost is {cost!r}. Give that of a miss and of a false alarm, as in 10:1."
        )
    miss, false_alarm = (real_number("a cost", each, above=0) for each in costs)
    return 1 / (1 + miss / false_alarm)


def _numbers(flag: str, given: Any, separator: str) -> list[Any]:
    """Return the items of a sequence, or the numbers in the command's text."""
    if not isinstance(given, str):
        return np.ravel(np.asarray(given, object)).tolist()
    try:
        return [float(part) for part in given.split(separator)]
    except ValueError:
        raise InputError(f'{flag} is {given!r}. Give numbers with "{separator}" between.') from None
