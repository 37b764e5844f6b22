"""This module works out the report's pictures of a series and of the labels' effects."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.network.additive import AdditiveNetwork
from dubito.posterior import NetworkPosterior
from dubito.predictive import Predictive
from dubito.tables.encoding import (
    CategoryFeature,
    CountOutcome,
    DateFeature,
    GradeOutcome,
    NumberOutcome,
)
from dubito.tables.encoding.columns import ANONYMOUS_ROWS
from dubito.tables.posterior import History, TablePosterior

#: The picture has at most so many past points, and goes on for this share of them.
_MAX_POINTS, _AHEAD = 300, 0.2
#: A forecast's point averages over at most so many rows, and its band over so many samples.
_MAX_ROWS, _SAMPLES = 64, 400
#: So many columns of labels fit on the page.
_MAX_SPREADS = 3


class Series(NamedTuple):
    """A series is the target's average at past times, and its forecast at later ones.

    Attributes:
        band: The mean and the two ends of its 95% band, of shape `(3, times)`.
    """

    name: str
    of: str
    past: Any
    truth: Tensor
    times: Any
    band: Tensor
    is_averaged: bool
    has_other_inputs: bool


class LabelEffects(NamedTuple):
    """These are the mean effects of a column's labels, and draws of a new label's."""

    name: str
    unit: str
    effects: Tensor
    new: Tensor


def series(model: TablePosterior, history: History) -> Series:
    """Average the rows over stretches of time, and forecast more such stretches.

    Rows that share a time or have other inputs may be people's, so each point then holds five.
    """
    encoding, (values, targets) = model.encoding, history
    column = encoding.design and encoding.design.time
    assert isinstance(column, int)
    feature = encoding.features[column]
    distinct, ranks, counts = values[:, column].unique(return_inverse=True, return_counts=True)
    others = [i for i, f in enumerate(encoding.features) if not getattr(f, "time_input", None)]
    gaps = distinct.diff()
    is_one_series = counts.max() == 1 and not others
    least = 1 if is_one_series else ANONYMOUS_ROWS
    points = _stretches(counts.tolist(), max(least, -(-len(values) // _MAX_POINTS)))[ranks]
    of, classes = encoding.outcome.name, model.classes
    if classes:
        of, targets = f"{classes[-1]} (%)", 100.0 * (targets == len(classes) - 1)
    sizes = points.bincount()
    past, truth = (points.bincount(v.double()) / sizes for v in (values[:, column], targets))
    latest = values[points == points[-1]]
    latest = latest[torch.linspace(0, len(latest) - 1, min(len(latest), _MAX_ROWS)).long()]
    step = past.diff().mean() if len(past) > 1 else past.new_ones(())
    if len(gaps) and step > gaps.median():  # Whole steps keep each row's place in the week.
        step = gaps.median() * (step / gaps.median()).round()
    shifts, band = step * torch.arange(1, max(3, round(_AHEAD * len(past))) + 1), []
    for shift in shifts:
        rows = latest.clone()
        rows[:, column] += shift
        samples = _samples(model.predict(rows), bool(classes)).mean(1).cpu()
        band.append(
            torch.cat([samples.mean()[None], samples.quantile(samples.new_tensor([0.025, 0.975]))])
        )
    shown = [t.numpy() for t in (past, past[-1] + shifts)]
    if isinstance(feature, DateFeature):
        shown = [(86_400 * days).astype("datetime64[s]") for days in shown]
    is_averaged = bool(sizes.max() > 1)
    return Series(
        feature.name, of, shown[0], truth, shown[1], torch.stack(band, 1), is_averaged, bool(others)
    )


def _stretches(counts: list[int], least: int) -> Tensor:
    """Return the stretch of each time, given its count of rows, so that each has `least`."""
    numbers, number, held = [], 0, 0
    for count in reversed(counts):
        number, held = (number + 1, count) if held >= least else (number, held + count)
        numbers.append(number)
    last = max(0, number - (held < least))
    return last - torch.tensor(numbers[::-1]).clamp_max(last)


def _samples(p: Predictive, is_classes: bool) -> Tensor:
    samples = p.sample(_SAMPLES)
    return 100.0 * (samples == p.probs.shape[-1] - 1).double() if is_classes else samples.double()


def spreads(model: TablePosterior) -> list[LabelEffects]:
    """Return the effects of the columns with many labels, the group first, with no label's name."""
    encoding, inner, results = model.encoding, model.inner, []
    if encoding.design is None or not isinstance(inner, NetworkPosterior):
        return []
    module, outcome, layout = inner.network.module, encoding.outcome, encoding.layout
    assert isinstance(module, AdditiveNetwork)
    unit, scale = f"Effect on the log odds of {(model.classes or [''])[-1]}", 1.0
    if isinstance(outcome, CountOutcome | GradeOutcome):
        unit = (
            f"Effect on the {'log mean' if isinstance(outcome, CountOutcome) else 'latent scale'}"
        )
    if isinstance(outcome, NumberOutcome):
        unit = f"Effect on {'the log of ' * bool(outcome.transform)}{outcome.name}"
        scale = outcome.sd
    weights = inner.draws.weights[:, module.layer_weights :].unflatten(
        1, (len(layout.families), -1)
    )
    with_intercepts = {effect.label for effect in encoding.design.effects if not effect.bases}
    group = encoding.design.group
    for block in sorted(layout.blocks, key=lambda block: block.column != group):
        feature = encoding.features[block.column]
        if block.column in with_intercepts and isinstance(feature, CategoryFeature):
            draws = scale * weights[:, block.place][:, :: block.width, -1].double().cpu()
            results.append(LabelEffects(feature.name, unit, draws[:, :-1].mean(0), draws[:, -1]))
    return results[:_MAX_SPREADS]
