"""The start of a table's graph: from parsed columns to the network's inputs.

It mirrors tables/features.py in operations that ONNX has in float64.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.exporting.graphs import Graph
from dubito.tables.cells import MISSING
from dubito.tables.encoding import Encoding
from dubito.tables.features import (
    LINEAR_RANGE,
    PERIODS,
    CategoryFeature,
    DateFeature,
    Feature,
    Scale,
)

_EXAMPLES = 64


def examples(encoding: Encoding) -> list[Any]:
    """Values for each feature, as `Feature.read` gives them, with gaps and strangers among them."""
    rng, found = np.random.default_rng(0), []
    for feature in encoding.features:
        if isinstance(feature, CategoryFeature):
            found.append(rng.integers(-1, feature.width, _EXAMPLES).astype(float))
            continue
        scale = feature.scale
        ends = rng.choice([scale.low, scale.high], _EXAMPLES)
        values = scale.median + (ends - scale.median) * rng.random(_EXAMPLES) ** 3
        for special in (np.nan, *getattr(feature, "landmarks", ())[:2]):
            values[rng.integers(_EXAMPLES)] = special
        found.append(values)
    return found


def as_given(feature: Feature, values: Any) -> Any:
    if not isinstance(feature, CategoryFeature):
        return values
    return np.array([*feature.spellings, "\N{REPLACEMENT CHARACTER}"], object)[values.astype(int)]


def add(graph: Graph, encoding: Encoding, names: list[str], values: list[Any]) -> list[str]:
    """The network's inputs, and which rows are unfamiliar."""
    columns = {}
    for name, feature, example in zip(names, encoding.features, values, strict=True):
        if isinstance(feature, CategoryFeature):
            pairs = list(enumerate(zip(feature.categories, feature.spellings, strict=True)))
            keys = [
                (code, word) for code, (key, _) in pairs for word in ([key] if key else MISSING)
            ]
            codes = {form: code for code, key in keys for form in (key, key.upper(), key.title())}
            codes |= {spelling: code for code, (_, spelling) in pairs}
            name = graph.node(
                "LabelEncoder",
                [name],
                domain="ai.onnx.ml",
                keys_strings=list(codes),
                values_int64s=list(codes.values()),
                default_int64=-1,
            )
            example = example.astype(np.int64)
        columns[name] = torch.from_numpy(example)
    novelty = encoding.novelty
    whitening = None if novelty is None else torch.from_numpy(novelty.matrix)

    def encoded(*tensors: Tensor) -> list[Tensor]:
        parts = [_encoded(*pair) for pair in zip(encoding.features, tensors, strict=True)]
        inputs = torch.cat([part for part, _ in parts], dim=1)
        marks = torch.stack([mark.float() for _, mark in parts]).sum(0) > 0
        if novelty is not None and whitening is not None:
            offsets = inputs[:, list(novelty.columns)].double() - _exactly(novelty.mean)
            marks = marks | ((offsets @ whitening.T).square().sum(1) > novelty.limit)
        return [inputs, marks]

    return graph.call(encoded, columns)


def _encoded(feature: Feature, values: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(feature, CategoryFeature):
        inputs = (values[:, None] == torch.arange(feature.width)).float()
        return inputs, values < (-1 if feature.expects_new else 0)
    gaps = values != values
    values = torch.where(gaps, _exactly(feature.scale.median), values)
    tamed, is_far = _scaled(feature.scale, values)
    parts = [tamed, gaps][: 1 + feature.scale.has_gaps]
    if isinstance(feature, DateFeature):
        for cycle in feature.cycles:
            turn = _turn(values, PERIODS[cycle]).float()
            parts += [(2 * math.pi * (turn + lead)).sin() * (~gaps).float() for lead in (0, 0.25)]
            parts += [(_turn((values + 5).floor() + 0.5, 7) < 2 / 7) & ~gaps] * (cycle == "week")
    else:
        parts += [(values == _exactly(mark)) & ~gaps for mark in feature.landmarks]
    inputs = torch.stack([part.float() for part in parts], dim=1)
    return inputs, is_far if feature.scale.has_gaps else is_far | gaps


def _scaled(scale: Scale, values: Tensor) -> tuple[Tensor, Tensor]:
    margin = 0.1 * (scale.high - scale.low)
    is_far = (values < _exactly(scale.low - margin)) | (values > _exactly(scale.high + margin))
    if scale.knee is not None:
        ratio = (values - _exactly(scale.median)) / _exactly(scale.knee)
        values = ratio.sign() * (ratio.abs() + (ratio.square() + 1).sqrt()).log()
    standard = (values - _exactly(scale.mean)) / _exactly(scale.sd)
    inside = standard.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return inside + standard.sign() * (1 + (standard - inside).abs()).log(), is_far


def _turn(days: Tensor, period: float) -> Tensor:
    turns = days / _exactly(period)
    return turns - turns.floor()


def _exactly(value: Any) -> Tensor:
    """The exporter would round a Python number to float32."""
    return torch.tensor(value, dtype=torch.float64)
