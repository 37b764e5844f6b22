"""This module decides what kind of number a target is: free, bounded, a count or a grade."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.data import Inputs
from dubito.errors import InputError
from dubito.tables.encoding import CountOutcome, Encoding, GradeOutcome, NumberOutcome, Outcome
from dubito.tables.encoding.columns import MANY_LABELS
from dubito.tables.encoding.design import Design, Effect
from dubito.tables.encoding.observations import Observations
from dubito.tables.encoding.targets import FEW_VALUES, refitted
from dubito.tables.linear import BlockMatrix, regress, training_inputs
from dubito.tables.models import members
from dubito.tables.roles import Roles
from dubito.tables.structure.dependence import pilot_rows
from dubito.tables.table import Table, quoted

#: An end of the values is a pile if it has this share of the rows, so many rows, and so many times
#: the rows of its neighbours.
PILE_SHARE, _PILE_ROWS, _PILE_RATIO = 0.02, 5, 3
#: Zero is a bound if the least value lies within so many sds of it.
_REACH = 3
#: Censored times end after so many follow-ups for each event. A mean would otherwise be all tail.
_HORIZON = 10
_PERCENTAGE = re.compile(r"(?i)^(?!.*(change|growth|diff|return)).*(percent|pct|perc\b|%)")
#: Counts with a larger median are as good as continuous, and a number's noise can take any shape.
_MAX_COUNT_MEDIAN = 100
#: Few values may be grades if the highest has this share of at least so many rows.
_TOP_SHARE, _MIN_GRADED_ROWS, _MAX_GRADES = 0.05, 50, 100
#: Kinds are compared in so many folds of at most so many rows, each with so many draws.
_FOLDS, _MAX_ROWS, _DRAWS = 3, 3000, 20
#: Smaller differences in the NLL, in nats, and in the CRPS, as a share, are ties.
_NLL_TIE, _CRPS_TIE = 0.02, 0.01
_CUT_ROUNDS = 4
_WAY_OUT = "For a free number, give --task regression --min=-inf --max=inf."


class _Scores(NamedTuple):
    """These are each held-out row's NLL on the interval around its value, and its CRPS."""

    nll: Tensor
    crps: Tensor

    def is_worse_than(self, other: "_Scores", ties: float) -> bool:
        """Tell whether both scores are worse, the NLL by so many ties and standard errors."""
        losses = self.nll - other.nll
        error = losses.std().item() / math.sqrt(len(losses))
        is_likelier = losses.mean() > ties * (_NLL_TIE + error)
        return bool(
            is_likelier and self.crps.mean() > other.crps.mean() * (1 + (ties - 1) * _CRPS_TIE / 2)
        )


def require_possible(outcome: Outcome, table: Table, roles: Roles) -> None:
    """Refuse a training value that breaks what the user has declared."""
    if isinstance(outcome, NumberOutcome):
        low = -math.inf if roles.min is None else roles.min
        high = math.inf if roles.max is None else roles.max
        targets = replace(outcome, bounds=(low, high), declared=(True, True)).targets(table)
        if roles.task == "count":
            _counts(outcome, Observations(targets), is_declared=True).targets(table)


def settled(
    encoding: Encoding,
    values: Tensor,
    observed: Observations,
    roles: Roles,
    *,
    is_growing: bool = False,
) -> Outcome:
    """Return the outcome of the kind that the user has declared, or else that the rows show.

    Args:
        is_growing: The target may soon pass its highest value, which is then no top grade.
    """
    outcome, targets = encoding.outcome, observed.targets.numpy()
    if not isinstance(outcome, NumberOutcome):
        return outcome
    pilot = _KindPilot(encoding, values, observed)
    if roles.task == "count":
        return _counts(outcome, observed, is_declared=True)
    if roles.task == "ordinal":
        return pilot.grades(is_declared=True)
    guessed = _guessed_bounds(outcome, observed)
    bounds = (
        guessed[0] if roles.min is None else roles.min,
        guessed[1] if roles.max is None else roles.max,
    )
    declared = roles.min is not None, roles.max is not None
    number = refitted(replace(outcome, bounds=bounds, declared=declared), observed)
    if roles.task == "regression" or roles.event is not None or roles.max not in (None, math.inf):
        return number
    distinct, counts = np.unique(targets, return_counts=True)
    steps, rivals = np.diff(distinct) / outcome.step, list[Outcome]()
    are_whole = distinct[0] >= 0 and (distinct % 1 == 0).all() and roles.min in (None, 0)
    if are_whole and np.median(targets) <= _MAX_COUNT_MEDIAN and outcome.step == 1:
        rivals += [_counts(outcome, observed, is_declared=False)] * pilot.is_as_noisy_as_counts()
    is_scale = (
        2 < len(distinct) <= FEW_VALUES
        and np.allclose(steps, 1)
        and not any(declared)
        and not is_growing
    )
    if is_scale and len(targets) >= _MIN_GRADED_ROWS and counts[-1] >= _TOP_SHARE * len(targets):
        rivals.append(pilot.grades(is_declared=False))
    if not rivals:
        return number
    best: Outcome = number
    scores = pilot.scores(number)
    for rival in rivals:
        challenge = pilot.scores(rival)
        # Whole numbers that reach down to 0 or 1 are counts, unless that is clearly worse.
        is_favoured = isinstance(rival, CountOutcome) and distinct[0] <= 1
        if not challenge.is_worse_than(scores, 2 if is_favoured else 0) and (
            not isinstance(rival, GradeOutcome) or (scores.nll - challenge.nll).mean() > _NLL_TIE
        ):
            best, scores = rival, challenge
    return best


def for_a_series(outcome: Outcome, observed: Observations) -> Outcome:
    """Lift an upper bound that was guessed from the range alone, since a series may outgrow it."""
    if not isinstance(outcome, NumberOutcome) or outcome.declared[1] or _says_percent(outcome):
        return outcome
    if observed.censored is not None:
        return outcome
    if (observed.targets == outcome.bounds[1]).sum() >= _PILE_ROWS or outcome.bounds[1] == math.inf:
        return outcome
    return refitted(replace(outcome, bounds=(outcome.bounds[0], math.inf)), observed)


def notices(outcome: Outcome, observed: Observations) -> list[str]:
    """Say what was guessed of the target's kind."""
    name = quoted(outcome.name)
    if isinstance(outcome, CountOutcome) and not outcome.is_declared:
        return [f"{name} is taken as a count: 0, 1, 2 and so on. {_WAY_OUT}"]
    if isinstance(outcome, GradeOutcome) and not outcome.is_declared:
        low, high = outcome.extremes
        return [
            f"{name} is taken as {len(outcome.grades)} grades from {low:g} to {high:g}. {_WAY_OUT}"
        ]
    if not isinstance(outcome, NumberOutcome):
        return []
    if observed.censored is not None and not outcome.declared[1]:
        beyond = (
            f"No row has {name} beyond {outcome.extremes[1]:g}, so what is predicted there rests"
        )
        return [
            f"{beyond} on the model alone. "
            f"Predicted times end at {outcome.bounds[1]:.3g}; --max changes that.",
        ]
    sides = zip(("below", "above"), outcome.bounds, outcome.declared, strict=True)
    limits = [
        f"{side} {end:g}" for side, end, is_given in sides if math.isfinite(end) and not is_given
    ]
    return [f"{name} is taken to be never {' or '.join(limits)}. {_WAY_OUT}"] * bool(limits)


def _counts(outcome: NumberOutcome, observed: Observations, *, is_declared: bool) -> CountOutcome:
    ones = torch.ones(len(observed)).double()
    weights, exposures = (ones if t is None else t for t in (observed.weights, observed.exposures))
    rate = (weights @ observed.targets.clamp_min(0) / (weights @ exposures)).item()
    return CountOutcome(
        name=outcome.name,
        extremes=outcome.extremes,
        number_format=outcome.number_format,
        log_rate=math.log(rate or 1),
        is_declared=is_declared,
    )


def _says_percent(outcome: NumberOutcome) -> bool:
    return outcome.number_format.unit == "%" or bool(_PERCENTAGE.search(outcome.name))


def _guessed_bounds(outcome: NumberOutcome, observed: Observations) -> tuple[float, float]:
    """Return the ends at which rows pile up, or else those of a share or of a positive number."""
    from scipy.special import ndtr

    targets = observed.targets.numpy()
    (least, greatest), sd = outcome.extremes, targets.std()
    low, high = -math.inf, math.inf
    if 0 <= least < _REACH * sd or (least >= 0 and observed.censored is not None):
        low = 0.0
    if observed.censored is not None:  # A study's end makes a pile that is no bound.
        events = max(1, int((~observed.censored).sum()))
        start = min(0, least)
        return low, start + _HORIZON * (greatest - start) * len(targets) / events
    if least >= 0 and greatest <= 1:
        low, high = 0.0, 1.0
    elif least >= 0 and greatest <= 100:
        # A bell curve would have put a row beyond 100, and none is there.
        is_cut_off = len(targets) * ndtr((targets.mean() - 100) / sd) > 1 and greatest > 90
        low, high = (0.0, 100.0) if is_cut_off or _says_percent(outcome) else (low, high)
    counts = np.unique(targets, return_counts=True)[1]
    if len(counts) > FEW_VALUES:
        enough = max(_PILE_ROWS, PILE_SHARE * len(targets))
        low = least if counts[0] >= max(enough, _PILE_RATIO * counts[1:4].mean()) else low
        high = greatest if counts[-1] >= max(enough, _PILE_RATIO * counts[-4:-1].mean()) else high
    return low, high


class _KindPilot:
    """A pilot fits linear models of several kinds, to all the rows or a sample of many."""

    def __init__(self, encoding: Encoding, values: Tensor, observed: Observations) -> None:
        features = enumerate(encoding.features)
        effects = (Effect((), i) for i, f in features if getattr(f, "count", 0) >= MANY_LABELS)
        self._encoding = replace(encoding, design=Design(effects=tuple(effects)))
        self._values, self._observed = values, observed

    def is_as_noisy_as_counts(self) -> bool:
        """Tell whether neighbouring rows differ as much as Poisson counts would, or nearly."""
        inputs, observed = self._sample(_MAX_ROWS // 2)
        inputs, targets = inputs[:, : self._encoding.width], observed.targets
        nearest = torch.cdist(inputs, inputs).fill_diagonal_(math.inf).argmin(1)
        return bool((targets - targets[nearest]).square().mean() / 2 > targets.mean() / 2)

    def grades(self, *, is_declared: bool) -> GradeOutcome:
        """Infer the cut points, at which a linear model gives each grade its share of the rows."""
        from scipy.special import ndtr, ndtri

        outcome, targets = self._encoding.outcome, self._observed.targets.numpy()
        assert isinstance(outcome, NumberOutcome)
        grades = np.unique(targets)
        if (grades % 1 == 0).all() and np.ptp(grades) < 2 * len(grades):
            grades = np.arange(grades[0], grades[-1] + 1)
        if len(grades) > _MAX_GRADES:
            raise InputError(
                f"{quoted(outcome.name)} has {len(grades):,} different values, and --task ordinal "
                f"takes up to {_MAX_GRADES}. Leave --task out."
            )
        given = self._observed.weights
        weights = None if given is None else (given / given.mean()).numpy()
        sizes = np.bincount(np.searchsorted(grades, targets), weights, len(grades)) + 0.5
        shares = sizes.cumsum()[:-1] / sizes.sum()
        result = GradeOutcome(
            name=outcome.name,
            extremes=outcome.extremes,
            number_format=outcome.number_format,
            grades=tuple(grades.tolist()),
            cuts=tuple(ndtri(shares).tolist()),
            is_declared=is_declared,
        )
        (inputs, observed), grid = self._sample(_MAX_ROWS), np.linspace(-8, 8, 321)
        for _ in range(_CUT_ROUNDS):
            model = regress(replace(self._encoding, outcome=result), inputs, result.batch(observed))
            means = BlockMatrix.of(inputs, self._encoding.layout).times(model.mean)
            cdfs = ndtr((grid - means) / model.noise_sd)
            cuts = np.interp(shares, np.average(cdfs, 0, observed.weights), grid)
            result = replace(result, cuts=tuple((cuts + 1e-4 * np.arange(len(cuts))).tolist()))
        return result

    def scores(self, outcome: Outcome) -> _Scores:
        """Score held-out rows alike for all kinds, since a density is no probability."""
        encoding, (inputs, observed) = (
            replace(self._encoding, outcome=outcome),
            self._sample(_MAX_ROWS),
        )
        half = getattr(self._encoding.outcome, "step", 1) / 2
        folds, parts = (
            torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0)) % _FOLDS,
            [],
        )
        for is_out in (folds == fold for fold in range(_FOLDS)):
            model = regress(encoding, inputs[~is_out], outcome.batch(observed[~is_out]))
            member = members.LinearMember(encoding, model)
            inner, _ = members.mixture([member], [_DRAWS], 0, torch.device("cpu"))
            p = outcome.predictive(inner.outputs(Inputs((inputs[is_out],), {})), inner.likelihood)
            targets = observed.targets[is_out]
            nll = -(p.cdf(targets + half) - p.cdf(targets - half)).clamp_min(1e-9).log()
            parts.append((nll, p.reduce(lambda part, values: part.crps(values), targets)))
        return _Scores(*map(torch.cat, zip(*parts, strict=True)))

    def _sample(self, most: int) -> tuple[Tensor, Observations]:
        rows = pilot_rows(self._encoding, len(self._values))
        rows = rows[:: -(-len(rows) // most)]
        return training_inputs(self._encoding, self._values[rows]), self._observed[rows]
