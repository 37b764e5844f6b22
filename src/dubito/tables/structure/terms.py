"""This module chooses a table's terms, and its target's transform, by a linear model's evidence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from dubito.distributions import AsinhTransform
from dubito.tables.encoding import (
    CategoryFeature,
    ClassOutcome,
    Encoding,
    Feature,
    NumberFeature,
    NumberOutcome,
    Observations,
    Outcome,
)
from dubito.tables.encoding.bases import Line, Lines, Season
from dubito.tables.encoding.columns import MANY_LABELS
from dubito.tables.encoding.design import Design, Effect
from dubito.tables.encoding.targets import FEW_VALUES, transformed
from dubito.tables.linear import MixedModel, regress, smooth, training_inputs
from dubito.tables.structure import dependence, timing
from dubito.tables.structure.copies import Codes
from dubito.tables.structure.discovery import RowDependence

#: Among many labels, the network sees those that have this share of the rows, and so many rows.
_INDICATED_SHARE, _INDICATED_ROWS = 0.02, 20
#: With so many rows for each time, or once slopes are seen to change, the network sees the time.
_ROWS_PER_TIME = 20
#: Groups may differ in their slopes on so many inputs, and need so many rows each to show it.
_MAX_SLOPES, _ROWS_FOR_SLOPES = 4, 5
#: Labels × their coefficients × the square of the dense ones is at most this, to bound the time.
_MAX_COUPLING = 3e8
#: An effect is dropped if the data determine fewer of its coefficients than this.
_MIN_DETERMINED = 1.0
#: A column's other form must be better by this in squared z-scores. So many columns are tried.
_CLEARLY_BETTER, _MAX_DOUBTFUL = 9.0, 30


def chosen(
    encoding: Encoding, values: Tensor, observed: Observations, structure: RowDependence
) -> Encoding:
    """Return the encoding with a design, and with what the network sees of each feature."""
    features = [_for_network(f, i, values, structure) for i, f in enumerate(encoding.features)]
    if structure.time is not None:
        numbers = [i for i, f in enumerate(features) if not isinstance(f, CategoryFeature)]
        for index in (structure.time, *timing.echoes(values.numpy(), structure.time, numbers)):
            features[index] = replace(features[index], time_input="hidden")  # type: ignore[arg-type]
    encoding = replace(encoding, features=tuple(features))
    plain, doubtful = _lines(encoding, values, structure.time)
    effects = [Effect((), i) for i, f in enumerate(features) if _is_looked_up(f, i, structure)]
    effects += [Effect((season,)) for season in structure.seasons]
    optional = _slopes(encoding, values, observed, structure)
    if structure.time is not None:
        trend = Line.of(values, structure.time)
        effects += timing.core_effects(trend, len(values))
        optional += timing.optional_effects(trend, structure.seasons, structure.series)
    pilot = _DesignPilot(
        encoding, values, observed, Design(plain, (), structure.time, structure.group)
    )
    optional = [effect for effect in optional if pilot.affords(effects, effect)]
    pilot.choose_scales([*effects, *optional], doubtful)
    if optional:
        model, families = pilot.fit([*effects, *optional])
        pairs = zip(optional, families[len(effects) :], strict=True)
        effects += [effect for effect, f in pairs if model.determined[f] >= _MIN_DETERMINED]
    if structure.time is None:
        return pilot.encoding_with(effects)
    shocks = timing.shocks(structure.time, pilot.times, len(values))
    trials = [effects, *([*effects, shock] for shock in shocks)]
    before, effects = max(
        ((pilot.fit(t)[0].log_evidence, t) for t in trials), key=lambda pair: pair[0]
    )
    is_seen = len(values) >= _ROWS_PER_TIME * len(pilot.times)
    if inputs := _strongest(encoding, values, observed, np.zeros(len(values), int)):
        changing = [*effects, *timing.changing_slopes(trend, Lines(tuple(inputs)))]
        if pilot.fit(changing)[0].log_evidence > before + dependence.MIN_GAIN:
            effects, is_seen = changing, True
    features[structure.time] = replace(
        features[structure.time],
        time_input="held" if is_seen else "hidden",  # type: ignore[arg-type]
    )
    return replace(pilot.encoding_with(effects), features=tuple(features))


def _is_looked_up(feature: Feature, index: int, structure: RowDependence) -> bool:
    is_labels = isinstance(feature, CategoryFeature)
    return index == structure.group or (is_labels and getattr(feature, "count", 0) >= MANY_LABELS)


def _for_network(feature: Feature, index: int, values: Tensor, structure: RowDependence) -> Feature:
    """Leave rare labels and groups to their effects, or the network would learn them by heart."""
    if not isinstance(feature, CategoryFeature) or not _is_looked_up(feature, index, structure):
        return feature
    if index == structure.group:
        return replace(feature, indicators=0, expects_new=True, has_effects=True)
    counts = values[:, index][values[:, index] >= 0].long().bincount()
    least = max(_INDICATED_ROWS, _INDICATED_SHARE * len(values))
    return replace(feature, indicators=int((counts >= least).sum()), has_effects=True)


def _lines(
    encoding: Encoding, values: Tensor, time: int | None
) -> tuple[tuple[Line, ...], list[Line]]:
    """Return the lines of the columns with light tails, and those of the others."""
    plain, doubtful = list[Line](), list[Line]()
    limit = np.sqrt(2 * np.log(len(values))) + 2
    for index, feature in enumerate(encoding.features):
        if not isinstance(feature, CategoryFeature) and index != time:
            scale = feature.scale
            line = Line.of(values, index) if scale.knee else Line(index, scale.mean, scale.sd)
            farthest = max(scale.high - line.centre, line.centre - scale.low) / line.sd
            is_heavy = scale.knee or farthest > limit
            (doubtful if is_heavy and not feature.time_input else plain).append(line)
    return tuple(plain), doubtful


def _slopes(
    encoding: Encoding, values: Tensor, observed: Observations, structure: RowDependence
) -> list[Effect]:
    """Return each group's own slope, on the inputs that go most with the target within groups."""
    if structure.group is None:
        return []
    codes = values[:, structure.group].unique(return_inverse=True)[1].numpy()
    if len(codes) < _ROWS_FOR_SLOPES * (codes.max() + 1):
        return []
    return [
        Effect((line,), structure.group) for line in _strongest(encoding, values, observed, codes)
    ]


def _strongest(
    encoding: Encoding, values: Tensor, observed: Observations, codes: Codes
) -> list[Line]:
    """Return the inputs that go most with the target, among rows that share a code."""
    outcome = encoding.outcome.batch(observed).targets.double().numpy()[:, None]
    within, links = dependence.without_means(outcome, codes)[:, 0], dict[Line, float]()
    for index, feature in enumerate(encoding.features[:200]):
        if isinstance(feature, NumberFeature) and not (feature.time_input or feature.scale.knee):
            line = Line.of(values, index)
            varying = dependence.without_means(line(values).numpy(), codes)[:, 0]
            links |= {line: abs(float(varying @ within))} if varying.std() > 0.1 else {}
    return sorted(links, key=lambda line: -links[line])[:_MAX_SLOPES]


class _DesignPilot:
    """A pilot tries designs on all the rows, or on a sample of many."""

    def __init__(
        self, encoding: Encoding, values: Tensor, observed: Observations, design: Design
    ) -> None:
        self._encoding, self._design, self._all = encoding, design, observed
        self.times = timing.distinct(values[:, design.time or 0].numpy())
        rows = dependence.pilot_rows(self.encoding_with([]), len(values))
        self._values, self._observed = values[rows], observed[rows]

    def encoding_with(self, effects: Sequence[Effect]) -> Encoding:
        design = replace(self._design, effects=tuple(effects))
        return replace(self._encoding, design=design.over(self.times))

    def affords(self, effects: Sequence[Effect], effect: Effect) -> bool:
        """Tell whether each label has the rows for an effect of its own, at a bounded cost."""
        if effect.label is None:
            return True
        encoding, outcome = self.encoding_with([*effects, effect]), self._encoding.outcome
        block = next(b for b in encoding.layout.blocks if b.column == effect.label)
        locations = outcome.width - 1 if isinstance(outcome, ClassOutcome) else 1
        work = block.labels * block.width * max(encoding.layout.dense, 50) ** 2 * locations
        needed = max(
            _ROWS_FOR_SLOPES, block.width * (2 if isinstance(effect.bases[0], Season) else 0.5)
        )
        return work <= _MAX_COUPLING and len(self._all) >= needed * (block.labels - 1)

    def fit(self, effects: Sequence[Effect]) -> tuple[MixedModel, list[int]]:
        """Return the model with these effects, and the family of each."""
        encoding = self.encoding_with(effects)
        batch = encoding.outcome.batch(self._observed)
        model = regress(encoding, training_inputs(encoding, self._values), batch)
        return model, encoding.design_matrix.effect_families

    def choose_scales(self, effects: Sequence[Effect], doubtful: list[Line]) -> None:
        """Choose the target's transform, and which heavy-tailed inputs enter as they are."""
        start, design, tried = self._encoding, self._design, doubtful[:_MAX_DOUBTFUL]
        if self.encoding_with(effects).layout.dense > len(self._values):
            tried = []
        outcomes, results = self._outcomes(), []
        for outcome in outcomes:
            self._encoding, self._design = replace(start, outcome=outcome), design
            preferred = self._straight(effects, tried) if tried else {}
            is_straight = (preferred.get(line, not self._has_knee(line)) for line in doubtful)
            lines = [line for line, keep in zip(doubtful, is_straight, strict=True) if keep]
            self._design = replace(design, lines=(*design.lines, *lines))
            evidence = self._evidence(effects) if len(outcomes) > 1 else 0
            results.append((evidence, self._encoding, self._design))
        _, self._encoding, self._design = max(results, key=lambda result: result[0])

    def _has_knee(self, line: Line) -> bool:
        return bool(self._encoding.features[line.column].scale.knee)  # type: ignore[union-attr]

    def _straight(self, effects: Sequence[Effect], lines: list[Line]) -> dict[Line, bool]:
        """Fit both forms of each column at once, and say where one of them is clearly needed."""
        both = self.encoding_with([Effect((Lines(tuple(lines)),)), *effects])
        batch, layout = both.outcome.batch(self._observed), both.layout
        model = regress(both, training_inputs(both, self._values), batch)
        if model.row_space is not None:
            return {}
        variances = [factor.variances() for factor in model.factors]
        scores = (model.mean**2 / np.transpose(variances)).max(1)
        straight = scores[layout.families == both.design_matrix.effect_families[0]]
        starts = [both.places[line.column].start for line in lines]
        squashed = [scores[np.flatnonzero(layout.sources == start)[0]] for start in starts]
        gaps = zip(lines, straight - squashed, strict=True)
        return {line: bool(gap > 0) for line, gap in gaps if abs(gap) > _CLEARLY_BETTER}

    def _outcomes(self) -> list[Outcome]:
        """Return the target as it was learnt, as it is, and under other transforms that may suit.

        Those are a logarithm for a series or a duration, and one of the distance from a ceiling.
        """
        outcome, values = self._encoding.outcome, self._all.targets.numpy()
        if not isinstance(outcome, NumberOutcome):
            return [outcome]
        transforms, least, high = [outcome.transform, None], outcome.extremes[0], outcome.bounds[1]
        if len(np.unique(values)) > FEW_VALUES or self._all.censored is not None:
            if self._design.time is not None and least > 0:
                transforms.append(AsinhTransform(0.0, max(least / 10, outcome.step)))
            if self._all.censored is not None and least >= 0:
                knees = np.quantile(values[values > 0], [0.005, 0.05, 0.3]) * [0.2, 1, 1]
                transforms += [AsinhTransform(0.0, knee) for knee in knees.tolist()]
            if np.isfinite(high) and self._all.censored is None:
                knee = float(np.quantile(high - values[values < high], 0.1))
                transforms.append(AsinhTransform(high, max(knee, outcome.step)))
        return [transformed(outcome, self._all, each) for each in dict.fromkeys(transforms)]

    def _evidence(self, effects: Sequence[Effect]) -> float:
        """Return the log evidence in the target's own units, under a line or a smooth curve."""
        encoding = self.encoding_with(effects)
        outcome, evidence = encoding.outcome, self.fit(effects)[0].log_evidence
        assert isinstance(outcome, NumberOutcome)
        batch, targets = outcome.batch(self._observed), self._observed.targets
        if curve := smooth.tuned(encoding, self._values, batch):
            evidence = max(evidence, curve.log_evidence)
        log_jacobians = (
            outcome.transform.log_jacobian(targets) if outcome.transform else 0 * targets
        )
        log_jacobians = (log_jacobians - np.log(outcome.sd)) * (
            1 if batch.weights is None else batch.weights
        )
        # An interval has the same probability on any scale.
        is_exact = slice(None) if batch.bounds is None else batch.bounds[:, 0] == batch.bounds[:, 1]
        return evidence + log_jacobians[is_exact].sum().item()
