"""This module finds a table's time and its groups, where the user has not named them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dubito.tables.encoding import (
    CategoryFeature,
    DateFeature,
    Encoding,
    NumberFeature,
    Observations,
)
from dubito.tables.encoding.bases import Line, Season
from dubito.tables.encoding.columns import MANY_LABELS
from dubito.tables.encoding.design import Design, Effect
from dubito.tables.linear.matrix import Array
from dubito.tables.structure import copies, dependence, timing
from dubito.tables.structure.copies import Codes, codes_of
from dubito.tables.structure.dependence import ResidualModels

#: Whole numbers are no names if one value has more than this share of the rows.
_MAX_NAME_SHARE = 0.1
#: So many columns are tried as a time or as names, and so many labels have series of their own.
_MAX_TIMES, _MAX_NUMBERS, _MAX_NAMES, _MAX_SERIES, _MAX_SEASONS = 3, 100, 3, 2, 3


class Findings(NamedTuple):
    """These findings name features by their indices.

    Attributes:
        names: Whole numbers that are labels.
        series: The labels whose rows may each be a series of their own.
        clusters: A code for each row, which near copies share.
    """

    time: int | None = None
    seasons: Sequence[Season] = ()
    series: Sequence[int] = ()
    group: int | None = None
    names: Sequence[int] = ()
    clusters: Codes | None = None


@dataclass
class Search:
    """A search tests the residuals of one linear fit, which knows of no time and no group."""

    encoding: Encoding
    values: Tensor
    observed: Observations

    def run(self, time: int | None, group: int | None, *, is_independent: bool) -> Findings:
        """Find what is not given. Among independent rows, that is only their near copies."""
        features, columns = self.encoding.features, self.values.numpy()
        if is_independent:
            clusters = copies.near_copies(columns, self.numbers)
            return self._clustered(self._residuals([]), clusters) if clusters else Findings()
        times = [i for i, f in enumerate(features) if timing.may_be_time(f, columns[:, i])]
        times.sort(key=lambda index: -len(timing.distinct(columns[:, index])))
        times = times[:_MAX_TIMES] if time is None else [time]
        echoes = {e for index in times for e in timing.echoes(columns, index, self.numbers)}
        many = [i for i in self.labels if self._count(i) >= MANY_LABELS or i == group]
        numbers = [i for i in self.numbers if i not in {*times, *echoes}]
        names = [i for i in numbers if _may_be_names(columns[:, i])][:_MAX_NUMBERS]
        clusters = [] if group is not None else copies.near_copies(columns, numbers)
        if not (times or many or names or clusters):
            return Findings()
        omitted = [*times, *echoes, *many]
        residuals = self._residuals(omitted)
        # A quantity's straight line hides how smooth its effect is, so each suspect gets a refit.
        names = [i for i in names if dependence.names_groups(residuals, columns[:, i])]
        refits = {
            i: self._residuals([*omitted, i]) for i in self._ranked(residuals, names)[:_MAX_NAMES]
        }
        names = [i for i, refit in refits.items() if dependence.names_groups(refit, columns[:, i])]
        groups = self._groups(residuals, [*many, *names])
        found, series = Findings(), self._series(groups if group is None else [group])
        for candidate in times:
            is_given = time is not None or (
                isinstance(features[0], DateFeature) and len(features) == 1
            )
            found, rest = self._timing(residuals, candidate, series, is_given=is_given)
            if found.time is not None:
                # A label of a period, such as a week's name, has no effect beside the drift.
                groups, residuals = self._groups(rest, [*many, *names]), rest
                break
        group = next(iter(groups), None) if group is None else group
        found = found._replace(group=group, names=[index for index in groups if index in names])
        if group is None and found.time is None:
            return self._clustered(residuals, clusters)
        return found._replace(series=self._series([] if group is None else [group]))

    @property
    def numbers(self) -> list[int]:
        features = enumerate(self.encoding.features)
        return [i for i, feature in features if isinstance(feature, NumberFeature | DateFeature)]

    @property
    def labels(self) -> list[int]:
        return [i for i, f in enumerate(self.encoding.features) if isinstance(f, CategoryFeature)]

    def _count(self, column: int) -> int:
        return getattr(self.encoding.features[column], "count", 0)

    def _codes(self, column: int) -> Codes:
        return codes_of([self.values[:, column].numpy()])

    def _clustered(self, residuals: Array, candidates: Sequence[Codes]) -> Findings:
        alike = (codes for codes in candidates if dependence.correlation_within(residuals, codes))
        return Findings(clusters=next(alike, None))

    def _residuals(self, omitted: Sequence[int]) -> Array:
        encoding = replace(self.encoding, design=Design(omitted=tuple(omitted)))
        return dependence.residuals_of(encoding, self.values, self.observed)

    def _ranked(self, residuals: Array, columns: Sequence[int]) -> list[int]:
        """Return the columns whose values have effects, the strongest first."""
        shares = {i: dependence.correlation_within(residuals, self._codes(i)) for i in columns}
        return sorted(filter(shares.__getitem__, columns), key=lambda i: -round(shares[i], 9))

    def _groups(self, residuals: Array, columns: Sequence[int]) -> list[int]:
        """Return the columns that have effects even after those of the stronger ones."""
        found: list[int] = []
        while len(found) < _MAX_NAMES and (ranked := self._ranked(residuals, columns)):
            found, columns = [*found, ranked[0]], ranked[1:]
            residuals = dependence.without_means(residuals, self._codes(ranked[0]))
        return found

    def _series(self, first: Sequence[int]) -> list[int]:
        """Return the labels that most set the target apart, after those that come `first`."""
        targets = self.encoding.outcome.batch(self.observed).targets.double().numpy()[:, None]

        def left_over(column: int) -> float:
            codes = self._codes(column)
            errors = np.square(dependence.without_means(targets, codes)).sum()
            return float(errors / max(1, len(codes) - codes.max() - 1))

        ranked = sorted(self.labels[:_MAX_NUMBERS], key=left_over)
        return list(dict.fromkeys([*first[:1], *ranked]))[:_MAX_SERIES]

    def _timing(
        self, residuals: Array, time: int, series: Sequence[int], *, is_given: bool
    ) -> tuple[Findings, Array]:
        """Test a time, and return its seasons with the residuals that its drift leaves.

        The groups' own levels are in both models, or groups that come and go would seem a drift.
        """
        feature, trend = self.encoding.features[time], Line.of(self.values, time)
        models = ResidualModels(self.encoding, self.values, residuals, time)
        possible = timing.seasons(feature, time, timing.distinct(self.values[:, time].numpy()))
        seasons = possible if isinstance(feature, DateFeature) else []
        for column in series[:1]:
            models.take_as_labels(column, self._codes(column))
        fixed = [*(Effect((season,)) for season in seasons), *(Effect((), i) for i in series[:1])]
        effects = [*fixed, *timing.trial_effects(trend, series[:1])]
        still, drifting = models.fit(fixed), models.fit(effects)
        for _ in range(0 if seasons else _MAX_SEASONS):
            trials = {s: models.fit([*effects, Effect((s,))]) for s in possible}
            gains = {s: dependence.improvement(drifting, fit) for s, fit in trials.items()}
            if not (possible := sorted(filter(gains.get, gains), key=lambda s: -gains[s])):
                break
            seasons.append(best := possible.pop(0))
            effects, drifting = [*effects, Effect((best,))], trials[best]
        if not (is_given or dependence.improvement(still, drifting)):
            return Findings(), residuals
        return Findings(time, seasons), models.without_shared(effects, drifting)


def _may_be_names(values: Array) -> bool:
    """Tell whether numbers are whole, many and repeated, with no value that is common."""
    if (values[:1000] % 1 != 0).any() or (values % 1 != 0).any():
        return False
    counts = np.unique(values, return_counts=True)[1]
    is_even = counts.max() <= _MAX_NAME_SHARE * len(values)
    return bool(len(counts) >= MANY_LABELS and is_even and 2 * (counts == 1).sum() < len(values))
