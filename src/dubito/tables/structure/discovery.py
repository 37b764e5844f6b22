"""This module finds a table's time and its groups, where the user has not named them."""

import re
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
from dubito.tables.table import key_of

#: Whole numbers are no names if one value has more than this share of the rows.
_MAX_NAME_SHARE = 0.2
#: Under these headings, so few values are names already. People's are tried as groups too.
_FEW_NAMES = 6
_OF_PEOPLE = re.compile(
    r"(patient|subject|participant|person|student|customer|user|animal|donor)(_?(id|no|nr|number))?"
)
_OF_THINGS = re.compile(
    r"(store|shop|site|school|branch|product|item|sku|dept|machine|station)(_?(no|nr|number))?"
)
#: A yearly season is told from a trend only after so many periods.
_DISTINCT_PERIODS = 1.8
#: So many columns are tried as a time or as names, and so many labels have series of their own.
_MAX_TIMES, _MAX_NUMBERS, _MAX_NAMES, _MAX_SERIES, _MAX_SEASONS = 3, 100, 3, 2, 3


class RowDependence(NamedTuple):
    """This says how rows depend on each other, and names features by their indices.

    Attributes:
        seasons: Those of the time, or else of a date that has no drift.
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
class StructureSearch:
    """A search tests the residuals of one linear fit, which knows of no time and no group."""

    encoding: Encoding
    values: Tensor
    observed: Observations

    def run(self, time: int | None, group: int | None, *, is_independent: bool) -> RowDependence:
        """Find what is not given. Among independent rows, that is only their near copies."""
        features, columns = self.encoding.features, self.values.numpy()
        if is_independent:
            clusters = copies.near_copies(columns, self.numbers)
            return self._clustered(self._residuals([]), clusters) if clusters else RowDependence()
        times = [i for i, f in enumerate(features) if timing.may_be_time(f, columns[:, i])]
        times.sort(key=lambda index: -len(timing.distinct(columns[:, index])))
        times = times[:_MAX_TIMES] if time is None else [time]
        echoes = {e for index in times for e in timing.echoes(columns, index, self.numbers)}
        many = [i for i in self.labels if self._may_be_group(i) or i == group]
        numbers = [i for i in self.numbers if i not in {*times, *echoes}]
        clusters = [] if group is not None else copies.near_copies(columns, numbers)
        names = [i for i in numbers if self._may_be_names(i)][:_MAX_NUMBERS]
        if not (times or many or names or clusters):
            return RowDependence()
        headed = [i for i in names if self._is_headed(i, _OF_PEOPLE, _OF_THINGS)]
        residuals = self._residuals(omitted := [*times, *echoes, *many, *headed])
        names = [i for i in names if i not in headed]
        if measures := [i for i in headed if dependence.is_straight(residuals, columns[:, i])]:
            headed = [i for i in headed if i not in measures]
            residuals = self._residuals(omitted := [i for i in omitted if i not in measures])
        names = headed + self._names(residuals, omitted, names)
        candidates = [*many, *filter(self._may_be_group, names)]
        groups = self._groups(residuals, candidates)
        structure, series = (
            RowDependence(),
            self._series([*groups, *headed] if group is None else [group]),
        )
        for candidate in times:
            is_alone = isinstance(features[0], DateFeature) and len(features) == 1
            tried, rest = self._timing(
                residuals, candidate, series, is_given=time is not None or is_alone
            )
            structure = tried if tried.time is not None or not structure.seasons else structure
            if structure.time is not None:
                # A label of a period, such as a week's name, has no effect beside the drift.
                candidates = [i for i in candidates if not self._follows(i, candidate)]
                groups, residuals = self._groups(rest, candidates), rest
                break
        group = next(iter(groups), None) if group is None else group
        names = [i for i in names if i in groups or i in headed]
        if group is None and structure.time is None:
            return structure._replace(
                names=names, clusters=self._clustered(residuals, clusters).clusters
            )
        first = [*([] if group is None else [group]), *headed]
        return structure._replace(group=group, names=names, series=self._series(first))

    @property
    def numbers(self) -> list[int]:
        features = enumerate(self.encoding.features)
        return [i for i, feature in features if isinstance(feature, NumberFeature | DateFeature)]

    @property
    def labels(self) -> list[int]:
        return [i for i, f in enumerate(self.encoding.features) if isinstance(f, CategoryFeature)]

    def _is_headed(self, column: int, *patterns: re.Pattern[str]) -> bool:
        return any(p.fullmatch(key_of(self.encoding.features[column].name)) for p in patterns)

    def _may_be_group(self, column: int) -> bool:
        least = _FEW_NAMES if self._is_headed(column, _OF_PEOPLE) else MANY_LABELS
        return bool(self._codes(column).max() + 1 >= least)

    def _may_be_names(self, column: int) -> bool:
        """Tell whether numbers are whole, many and repeated, with no value that is common."""
        values = self.values[:, column].numpy()
        if (values[:1000] % 1 > 0).any() or (values % 1 > 0).any():
            return False
        counts = np.unique(values, return_counts=True)[1]
        if 2 * (counts == 1).sum() >= len(values) or isinstance(
            self.encoding.features[column], DateFeature
        ):
            return False
        if self._is_headed(column, _OF_PEOPLE, _OF_THINGS):
            return len(counts) >= _FEW_NAMES
        return bool(len(counts) >= MANY_LABELS and counts.max() <= _MAX_NAME_SHARE * len(values))

    def _names(self, residuals: Array, omitted: Sequence[int], columns: Sequence[int]) -> list[int]:
        """Return the columns of numbers whose neighbouring values have unlike effects."""

        def is_rough(errors: Array, column: int) -> bool:
            return bool(dependence.names_groups(errors, self.values[:, column].numpy()))

        suspects = self._ranked(residuals, [i for i in columns if is_rough(residuals, i)])
        # A quantity's straight line hides how smooth its effect is, so each suspect gets a refit.
        return [i for i in suspects[:_MAX_NAMES] if is_rough(self._residuals([*omitted, i]), i)]

    def _follows(self, column: int, time: int) -> bool:
        """Tell whether rows share their times, and a column has one value for each time."""
        times = self._codes(time)
        is_shared = 2 * (times.max() + 1) <= len(times)
        return bool(is_shared and codes_of([times, self._codes(column)]).max() == times.max())

    def _codes(self, column: int) -> Codes:
        return codes_of([self.values[:, column].numpy()])

    def _clustered(self, residuals: Array, candidates: Sequence[Codes]) -> RowDependence:
        alike = (codes for codes in candidates if dependence.correlation_within(residuals, codes))
        return RowDependence(clusters=next(alike, None))

    def _residuals(self, omitted: Sequence[int]) -> Array:
        encoding = replace(self.encoding, design=Design(omitted=tuple(omitted)))
        return dependence.residuals_of(encoding, self.values, self.observed)

    def _views(self, residuals: Array, without: Sequence[int]) -> Array:
        others = [i for i in self.numbers[:_MAX_NUMBERS] if i not in without]
        lines = [Line.of(self.values, i)(self.values).numpy() for i in others]
        return dependence.with_other_views(residuals, np.hstack([residuals[:, :0], *lines]))

    def _ranked(self, residuals: Array, columns: Sequence[int]) -> list[int]:
        """Return the columns whose values have effects, the strongest first."""
        shares = {i: dependence.correlation_within(residuals, self._codes(i)) for i in columns}
        return sorted(filter(shares.__getitem__, columns), key=lambda i: -round(shares[i], 9))

    def _groups(self, residuals: Array, columns: Sequence[int]) -> list[int]:
        """Return the columns that have effects even after those of the stronger ones."""
        groups: list[int] = []
        residuals = self._views(residuals, columns) if columns else residuals
        while len(groups) < _MAX_NAMES and (ranked := self._ranked(residuals, columns)):
            groups, columns = [*groups, ranked[0]], ranked[1:]
            residuals = dependence.without_means(residuals, self._codes(ranked[0]))
        return groups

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
    ) -> tuple[RowDependence, Array]:
        """Test a time, and return its seasons with the residuals that its drift leaves.

        The groups' own levels are in both models, or groups that come and go would seem a drift.
        """
        feature, trend = self.encoding.features[time], Line.of(self.values, time)
        models = ResidualModels(self.encoding, self.values, residuals, time)
        possible = timing.seasons(feature, time, timing.distinct(self.values[:, time].numpy()))
        seasons = possible if isinstance(feature, DateFeature) else []
        for column in series[:1]:
            models.take_as_labels(column, self._codes(column))
        levels, span = (
            [Effect((), i) for i in series[:1]],
            np.ptp(timing.distinct(self.values[:, time].numpy())),
        )
        fixed = [*(Effect((s,)) for s in seasons if span > _DISTINCT_PERIODS * s.period), *levels]
        effects = [*fixed, *timing.trial_effects(trend, series[:1])]
        still, drifting = models.fit(fixed), models.fit(effects)
        for _ in range(0 if seasons else _MAX_SEASONS):
            trials = {s: models.fit([*effects, Effect((s,))]) for s in possible}
            gains = {s: dependence.improvement(drifting, fit) for s, fit in trials.items()}
            if not (possible := sorted(filter(gains.get, gains), key=lambda s: -gains[s])):
                break
            seasons.append(best := possible.pop(0))
            effects, drifting = [*effects, Effect((best,))], trials[best]
        if not (is_given := is_given or dependence.improvement(still, drifting) > 0):
            echoes = timing.echoes(self.values.numpy(), time, self.numbers)
            if (views := self._views(residuals, [time, *echoes])[:, residuals.shape[1] :]).size:
                is_given = (
                    dependence.improvement(*(models.fit(e, views) for e in (fixed, effects))) > 0
                )
        if not is_given:
            is_seasonal = isinstance(feature, DateFeature) and len(fixed) > len(levels)
            is_seasonal = is_seasonal and dependence.improvement(models.fit(levels), still) > 0
            return RowDependence(seasons=seasons if is_seasonal else ()), residuals
        return RowDependence(time, seasons), models.without_shared(effects, drifting)
