"""A table's graph starts by gathering its columns, one input each, into the encoder's matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from dubito.exporting.graphs import ML_DOMAIN, Graph
from dubito.tables.encoding import CategoryFeature, Encoding, Feature
from dubito.tables.parsing.cells import MISSING

#: So many made-up rows test the file against the posterior.
_EXAMPLE_ROWS = 64


def examples(encoding: Encoding) -> list[Any]:
    """Make up values for each feature as `Feature.read` gives them, some missing or unknown."""
    rng, columns = np.random.default_rng(0), []
    for feature in encoding.features:
        if isinstance(feature, CategoryFeature):
            columns.append(rng.integers(-1, feature.count, _EXAMPLE_ROWS).astype(float))
            continue
        scale = feature.scale
        ends = rng.choice([scale.low, scale.high], _EXAMPLE_ROWS)
        values = scale.median + (ends - scale.median) * rng.random(_EXAMPLE_ROWS) ** 3
        for special in (np.nan, *getattr(feature, "point_masses", ())[:2]):
            values[rng.integers(_EXAMPLE_ROWS)] = special
        columns.append(values)
    return columns


def as_given(feature: Feature, values: Any) -> Any:
    """Return a feature's values as the file takes them, with category codes as strings."""
    if not isinstance(feature, CategoryFeature):
        return values
    return np.array([*feature.spellings, "\N{REPLACEMENT CHARACTER}"], object)[values.astype(int)]


def add_matrix(graph: Graph, features: Sequence[Feature], names: Sequence[str]) -> str:
    """Add what `TablePosterior.as_tensor` does to parsed columns, and return the matrix's name."""
    axis, columns = graph.constant(torch.tensor([1])), []
    for name, feature in zip(names, features, strict=True):
        if isinstance(feature, CategoryFeature):
            codes = _codes(feature)
            table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
            name = graph.node("LabelEncoder", [name], domain=ML_DOMAIN, default_int64=-1, **table)
            name = graph.node("Cast", [name], to=TensorProto.DOUBLE)
        columns.append(graph.node("Unsqueeze", [name, axis]))
    return graph.node("Concat", columns, axis=1)


def _codes(feature: CategoryFeature) -> dict[str, int]:
    """Return the code of each string that the graph knows. Later entries take precedence."""
    codes: dict[str, int] = {}
    for code, key in enumerate(feature.categories):
        words = [key] if key else MISSING
        varies_in_case = not key or not (feature.is_declared or feature.salt)
        codes |= {form: code for w in words for form in (w, w.upper(), w.title()) if varies_in_case}
    for known in (feature.categories, feature.spellings):
        codes |= {text: code for code, text in enumerate(known)}
    return codes
