"""This module says which columns may be a time, and which effects model one."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dubito.tables.encoding import DateFeature, Feature, NumberFeature
from dubito.tables.encoding.bases import Basis, Drift, Line, Lines, Season
from dubito.tables.encoding.design import Effect
from dubito.tables.encoding.features import PERIODS
from dubito.tables.parsing.numbers import Values
from dubito.tables.table import key_of

#: Forward validation needs a past of two times, and one to predict.
MIN_TIMES = 3
_HEADING = re.compile(
    r"(?P<unit>t|time|timestamp|datetime|date|period|step|(?:[a-z]+_?)?year|yr|"
    r"quarter|month|week|day|hour)(?:_?(?:index|idx|no|nr|num|number|step))?"
)
#: These may as well be durations or settings, and are tried only if the rows follow them.
_LOOSE_HEADING = re.compile(
    r"(year|month|week|day|hour)s|(minute|second|visit|wave)s?|time_\w+|\w+_time"
)
#: Such a date belongs to a person or a thing, and does not say when the row was observed.
_OF_A_LIFE = re.compile(r"(?i)birth|(?<![a-z])(born|dob)|buil[td]|(per|model).?year")
#: A number under such a heading that stays within its cycle is a season, unless rows follow it.
_CYCLES = {"quarter": 4, "month": 12, "week": 53, "day": 31, "hour": 24}
#: A time that counts steps may have a season of so many: quarters, days, months, hours or weeks.
_STEPS_IN_A_SEASON = (4, 5, 7, 12, 24, 52.18, 168, 365.25)
#: More harmonics draw sharper peaks, and each costs two columns.
_MAX_HARMONICS, _DRIFTING_HARMONICS = 26, 6
#: A level takes at most so many steps: more for few rows, to which its columns add little time.
_MIN_STEPS, _MAX_STEPS, _STEP_BUDGET, _COARSE_STEPS = 24, 120, 2_000_000, 8


def distinct(times: Values) -> Values:
    return np.unique(times[~np.isnan(times)])


def may_be_time(feature: Feature, values: Values) -> bool:
    """Tell whether a column is a date, or a number under a heading such as `year`."""
    if len(distinct(values)) < MIN_TIMES + 1 or _OF_A_LIFE.search(feature.name):
        return False
    if not isinstance(feature, NumberFeature):
        return isinstance(feature, DateFeature)
    is_ordered = bool((np.diff(values) >= 0).all() or (np.diff(values) <= 0).all())
    if not (match := _HEADING.fullmatch(key := key_of(feature.name))):
        return is_ordered and bool(_LOOSE_HEADING.fullmatch(key))
    return feature.scale.high > _CYCLES.get(match["unit"], -math.inf) or is_ordered


def echoes(values: Values, time: int, numbers: Sequence[int]) -> list[int]:
    """Return the other columns that only rise or only fall with the time, as its year does."""
    order = np.argsort(values[:, time], kind="stable")[:: -(-len(values) // 20_000)]
    steps = np.diff(values[order][:, [time, *numbers]], axis=0)
    changes = np.sign(steps[~np.isnan(steps[:, 0])])
    is_constant_in_ties = ~changes[changes[:, 0] == 0].any(0)
    is_monotone = abs(changes.sum(0)) == abs(changes).sum(0)
    is_echo = is_constant_in_ties & is_monotone & (abs(changes).sum(0) > 1)
    return [
        index for index, echo in zip(numbers, is_echo[1:], strict=True) if echo and index != time
    ]


def seasons(feature: Feature, column: int, times: Values) -> list[Season]:
    """Return the seasons that these distinct times resolve and span."""
    step, span = float(np.median(np.diff(times))), times[-1] - times[0]
    if isinstance(feature, DateFeature):
        periods = [PERIODS[cycle] for cycle in feature.cycles]
    else:
        if times[0] > 1e8:  # These are seconds since 1970, or thousandths of them.
            second = 1000 ** int(math.log(times[0] / 1e8, 1000))
            periods = [86_400 * second * days for days in PERIODS.values()]
        elif step >= 1 and re.search(r"(?i)year|yr", feature.name):
            periods = []
        else:
            unit = min(step, np.diff(times).min()) if step >= 1 else step
            periods = [1.0] * (step < 1) + [round(unit) * n for n in _STEPS_IN_A_SEASON] * (
                step >= 1
            )
        periods = [period for period in periods if span > 1.5 * period]
    finest = min(step, float(np.quantile(np.diff(times), 0.1)))
    resolved = [Season(column, p, min(_MAX_HARMONICS, int(p / finest / 2 + 0.05))) for p in periods]
    # A year's finest harmonics would only repeat the week, and a week's the day.
    return [
        Season(column, s.period, min(s.harmonics, 3)) if s.period == 7 and step < 1 else s
        for s in resolved
        if s.harmonics
    ]


def trial_effects(trend: Line, labels: Sequence[int]) -> list[Effect]:
    """Return a trend and a coarse level, which are enough to tell whether the target drifts."""
    level = Drift(trend.column, "level", _MIN_STEPS)
    return [Effect((trend,)), Effect((level,)), *(Effect((trend,), label) for label in labels)]


def core_effects(trend: Line, rows: int) -> list[Effect]:
    """Return a trend, and a level and a slope that both drift."""
    level = Drift(trend.column, "level", _steps(rows))
    bend = Drift(trend.column, "slope", 2 * _COARSE_STEPS)
    return [Effect((trend,)), Effect((level,)), Effect((bend,))]


def shocks(column: int, times: Values, rows: int) -> list[Effect]:
    """Return the choices of a disturbance that fades: within a step or two, or more slowly."""
    steps = _steps(rows)
    shortest = 1 / min(len(times), steps)
    memories = (shortest * factor for factor in (1, 4))
    return [Effect((Drift(column, "shock", steps, memory),)) for memory in memories]


def optional_effects(trend: Line, cycles: Sequence[Season], labels: Sequence[int]) -> list[Effect]:
    """Return seasons that drift or interact, and each series' own trend, level and seasons."""
    column = trend.column
    coarse = Drift(column, "level", _COARSE_STEPS, is_fine_at_the_end=False)
    few = [Season(column, s.period, min(s.harmonics, _DRIFTING_HARMONICS)) for s in cycles]
    effects = [Effect((season, coarse)) for season in few]
    # A single peak, such as a holiday week, needs all its harmonics at full strength.
    effects += [
        Effect((replace(s, decay=0.0),)) for s in cycles if s.harmonics > _DRIFTING_HARMONICS
    ]
    for long, short in itertools.pairwise(sorted(few, key=lambda season: -season.period)):
        effects.append(Effect((Season(column, long.period, min(long.harmonics, 3)), short)))
    for label in labels:
        bases: list[Basis] = [trend, Drift(column, "level", 2 * _COARSE_STEPS), *few]
        effects += [Effect((basis,), label) for basis in bases]
    return effects


def changing_slopes(trend: Line, inputs: Lines) -> list[Effect]:
    """Return slopes on some inputs that follow a trend, and that drift."""
    coarse = Drift(trend.column, "level", _COARSE_STEPS, is_fine_at_the_end=False)
    return [Effect((inputs, trend)), Effect((inputs, coarse))]


def _steps(rows: int) -> int:
    return min(_MAX_STEPS, max(_MIN_STEPS, _STEP_BUDGET // rows))
