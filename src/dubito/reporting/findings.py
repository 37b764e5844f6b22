"""This module works out what the report says of some rows, as plain arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical

from dubito.predictive import Predictive
from dubito.tables.encoding import CategoryFeature, DateFeature, Encoding, Feature
from dubito.tables.encoding.columns import ANONYMOUS_ROWS

#: The plots look at so many target elements, and effects average over so many rows, to bound time.
SHOWN, BACKGROUND_ROWS = 4000, 64
#: So many inputs are shuffled, at one prediction each, and the strongest few fit on the page.
_MAX_SHUFFLED, _MAX_EFFECTS = 200, 6
#: An effect is traced over so many numbers or labels, at one prediction each.
_MAX_POINTS, _MAX_LABELS = 15, 8


class PartialEffect(NamedTuple):
    """A partial effect is the mean prediction as one input takes each of some values.

    Attributes:
        of: The name of what is predicted.
        band: The mean and the two ends of its 95% band, of shape `(3, values)`.
    """

    name: str
    values: Any
    of: str
    band: Tensor


class Dial(NamedTuple):
    """A dial is an input that can be varied.

    Attributes:
        place: Its column among the inputs.
        settings: Returns some of its values, as the reader sees them and as the model takes them.
    """

    name: str
    place: slice
    settings: Callable[[], tuple[Any, Tensor]]


@dataclass
class Findings:
    """Findings are what the plots need, gathered while the rows are scored.

    Attributes:
        columns: By name, with a value for each target element that is shown.
        grid: The values at which each element's CDF is kept, as the column "cdfs".
    """

    grid: Tensor | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    _rows: int = 0

    def noting(
        self, predictions: Iterable[tuple[Predictive, Tensor]]
    ) -> Iterator[tuple[Predictive, Tensor]]:
        """Pass the predictions on, and keep what the plots need of the first."""
        for p, targets in predictions:
            if len(self.columns.get("row", ())) < SHOWN:
                for name, values in _columns(p, targets, self._rows, self.grid).items():
                    held = self.columns.get(name, values[:0])
                    self.columns[name] = torch.cat([held, values[:SHOWN]])
            self._rows += len(p)
            yield p, targets

    def least_certain(self, count: int) -> list[int]:
        """Return the places in `columns` of the most uncertain elements, one for each row."""
        totals, outputs = self.columns["total"], self.columns["output"]
        if "probs" not in self.columns:  # Outputs may have different units.
            totals = (
                totals / (outputs.bincount(totals) / outputs.bincount()).clamp_min(1e-300)[outputs]
            )
        order = totals.argsort(descending=True, stable=True).tolist()
        first: dict[int, int] = {}
        for place, row in zip(order, self.columns["row"][order].tolist(), strict=True):
            first.setdefault(row, place)
        return list(first.values())[:count]


def _columns(
    p: Predictive, targets: Tensor, rows_before: int, grid: Tensor | None
) -> dict[str, Tensor]:
    """Return the truth, the prediction and its uncertainty for each observed target element."""
    truth = p.align(targets.to(p.device)) if p.written is None else p.written
    observed = p.likelihood.observed(truth)
    columns = {"truth": truth.double(), "aleatoric": p.aleatoric, "epistemic": p.epistemic}
    if p.is_classes:
        columns["probs"] = p.reduce(lambda part: part.probs())
    else:
        # A value with a probability, or a censored one, has a stretch of levels, and gets one.
        below, level = p.reduce(lambda part, at: part.below(at), truth.double()), p.cdf(truth)
        if p.censored is not None:
            below, level = torch.where(p.censored, level, below), level.where(~p.censored, 1)
            columns |= {"censored": p.censored, "median": p.quantile(0.5)}
        shares = torch.rand(level.shape, generator=torch.Generator().manual_seed(0)).to(level)
        level = below.lerp(level, shares)
        if grid is not None:
            columns["cdfs"] = torch.stack([p.cdf(value) for value in grid.tolist()], -1)
        columns |= dict(zip(("lower", "upper"), p.interval(), strict=True))
        columns |= {"mean": p.mean, "level": level}
    if p.weights is not None:
        columns["weight"] = p.weights
    elements = {name: values[observed].cpu() for name, values in columns.items()}
    rows = rows_before + observed.nonzero()[:, 0].cpu()
    has_outputs = truth.ndim == 2 and not isinstance(p.prototype.components, Categorical)
    elements["output"] = observed.nonzero()[:, -1].cpu() * has_outputs
    return elements | {"row": rows, "total": elements["aleatoric"] + elements["epistemic"]}


def effects(
    predict: Callable[[Tensor], Predictive],
    inputs: Tensor,
    dials: Sequence[Dial],
    target: str,
    names: Sequence[str] | None,
) -> list[PartialEffect]:
    """Return the partial dependence on the inputs whose shuffling moves the predictions most.

    Each point sets the input to one value in all rows, and averages the predictions (Friedman 2001,
    https://doi.org/10.1214/aos/1013203451).
    """
    inputs = inputs[:: -(-len(inputs) // BACKGROUND_ROWS)].cpu()

    def means(rows: Tensor) -> Tensor:
        """Return the mean under each draw, of shape `(draws, rows, classes or 1)`."""
        values = predict(rows).per_draw()
        return values.reshape(len(values), len(rows), -1).cpu()

    def turned(dial: Dial, values: Tensor) -> Tensor:
        changed = inputs.clone()
        changed[:, dial.place] = values.to(inputs)
        return means(changed)

    usual, is_classes = means(inputs).mean(0), predict(inputs[:1]).is_classes
    if (usual.shape[1] > 1 and not is_classes) or len(inputs) < 2:
        return []
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    if len(dials) > _MAX_SHUFFLED:  # Only those that go with the predictions are tried.
        centred = (inputs - inputs.nanmean(0)).nan_to_num(0).double()
        standard = centred / centred.norm(dim=0).clamp_min(1e-300)
        links = (standard.T @ (usual - usual.mean(0)).double()).abs().amax(1)
        dials = sorted(dials, key=lambda dial: -links[dial.place].max().item())[:_MAX_SHUFFLED]
    shuffled = (turned(dial, inputs[order, dial.place]).mean(0) for dial in dials)
    importance = [(mean - usual).abs().mean().item() for mean in shuffled]
    results = []
    for index in np.argsort(importance, kind="stable")[::-1][:_MAX_EFFECTS]:
        values, settings = dials[index].settings()
        curves = torch.stack([turned(dials[index], setting).mean(1) for setting in settings], dim=1)
        moved = curves.mean(0).amax(0) - curves.mean(0).amin(0)
        label = 1 if len(moved) == 2 else int(moved.argmax())
        curve, of = curves[..., label], target
        if is_classes:
            curve, of = 100 * curve, f"Chance that it is {names[label] if names else label} (%)"
        ends = curve.quantile(curve.new_tensor([0.025, 0.975]), dim=0)
        band = torch.cat([curve.mean(0)[None], ends]).cpu()
        results.append(PartialEffect(dials[index].name, values, of, band))
    return results


def dials_of_a_table(encoding: Encoding, values: Tensor) -> list[Dial]:
    """Return a dial for each feature, given some rows' values.

    A label is shown only if it stands for several of these rows, and so for no one person.
    """

    def settings(feature: Feature, chosen: Any) -> tuple[Any, Tensor]:
        shown = chosen
        if isinstance(feature, CategoryFeature):
            shown = [feature.spellings[int(code)] or "(missing)" for code in chosen]
        elif isinstance(feature, DateFeature):
            shown = (86_400 * chosen).astype("datetime64[s]")
        elif feature.is_boolean:
            shown, chosen = ["no", "yes"], np.array([0.0, 1.0])
        return shown, torch.tensor(chosen)[:, None]

    dials = []
    for index, (feature, seen) in enumerate(zip(encoding.features, values.numpy().T, strict=True)):
        if isinstance(feature, CategoryFeature):
            codes, counts = np.unique(seen[seen >= 0], return_counts=True)
            chosen = codes[counts >= ANONYMOUS_ROWS][: 0 if feature.salt else _MAX_LABELS]
        else:
            present = seen[~np.isnan(seen)]
            chosen = _spread(present if len(present) else np.array([feature.scale.median]))
        # Time has its own picture, and an exposure's effect is known.
        if len(chosen) and not getattr(feature, "time_input", None) and index != encoding.exposure:
            dials.append(
                Dial(
                    feature.name,
                    slice(index, index + 1),
                    functools.partial(settings, feature, chosen),
                )
            )
    return dials


def dials_of_columns(inputs: Tensor) -> list[Dial]:
    """Return a dial for each column of a matrix of inputs."""

    def settings(index: int) -> tuple[Any, Tensor]:
        values = _spread(inputs[:, index].double().cpu().numpy())
        return values, torch.from_numpy(values)[:, None]

    return [
        Dial(f"Input {i}", slice(i, i + 1), lambda i=i: settings(i))  # type: ignore[misc]
        for i in range(inputs.shape[1])
    ]


def _spread(values: Any) -> Any:
    """Return values that occur, over all but the extremes of their range."""
    distinct = np.unique(values)
    if len(distinct) <= _MAX_POINTS:
        return distinct
    common = np.unique(np.quantile(values, np.linspace(0.02, 0.98, _MAX_POINTS), method="nearest"))
    if len(common) > 3:
        return common
    return np.quantile(distinct, np.linspace(0, 0.98, _MAX_POINTS), method="nearest")
