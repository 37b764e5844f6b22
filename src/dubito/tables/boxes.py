"""This module turns bounds on a table's columns into a box to search, and points back into rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.posterior.box import Box
from dubito.tables.encoding import CategoryFeature, DateFeature, Encoding, Feature, NumberFeature
from dubito.tables.io.reading import read_table
from dubito.tables.table import key_of, listed, quoted

_MILLISECONDS_A_DAY = 86_400_000


def box_of(encoding: Encoding, bounds: Any) -> Box:
    """Return the box in which each column that has no bounds keeps to what training saw.

    Args:
        bounds: By column, a pair of ends or one value, each as a cell of it would be written.
    """
    features = encoding.features
    if bounds is not None and not isinstance(bounds, Mapping):
        box = Box.of(bounds)
        if len(box.low) != len(features):
            raise InputError(
                f"the bounds are of {len(box.low)} inputs, and there are {len(features)}."
            )
        ends = zip(box.low.tolist(), box.high.tolist(), strict=True)
        bounds = dict(zip((feature.name for feature in features), ends, strict=True))
    given, names = dict[str, Any](), {key_of(feature.name): feature.name for feature in features}
    for name, ends in (bounds or {}).items():
        if key_of(str(name)) not in names:
            inputs = listed(list(names.values()), 12)
            raise InputError(f"{quoted(str(name))} has bounds, but the inputs are {inputs}.")
        given[name if name in names.values() else names[key_of(str(name))]] = ends
    low, high = torch.tensor(
        [_range(f, given.get(f.name)) for f in features], dtype=torch.float64
    ).T
    is_code = torch.tensor([isinstance(feature, CategoryFeature) for feature in features])
    is_whole = torch.tensor([isinstance(f, CategoryFeature) or f.scale.is_whole for f in features])
    return Box(low, high, is_whole & (low % 1 == 0) & (high % 1 == 0), is_code)


def _range(feature: Feature, ends: Any) -> tuple[float, float]:
    name, is_labels = quoted(feature.name), isinstance(feature, CategoryFeature)
    if isinstance(feature, CategoryFeature) and (feature.salt or not feature.is_read):
        raise InputError(f"the model does not know the labels of {name} by name. Give candidates.")
    if ends is None:
        if isinstance(feature, CategoryFeature):
            return 0, feature.count - 1
        return feature.scale.low, feature.scale.high
    is_pair = isinstance(ends, list | tuple)
    if is_pair and (is_labels or len(ends) != 2):
        form = "one of its labels" if is_labels else "a low and a high end, or one value"
        raise InputError(f"the bounds of {name} are {ends!r}. Give {form}.")
    try:
        cells = read_table({feature.name: list(ends) if is_pair else [ends] * 2})
        low, high = feature.read(cells).tolist()
    except InputError as error:
        form = "dates such as 2024-12-31" if isinstance(feature, DateFeature) else "plain numbers"
        raise InputError(f"the bounds of {name} are {ends!r}. Give {form}.") from error
    if isinstance(feature, CategoryFeature) and low < 0:
        raise InputError(f"{name} has no label {ends!r}, but {listed(feature.spellings, 12)}.")
    if isinstance(feature, NumberFeature) and feature.is_boolean and {low, high} - {0, 1}:
        raise InputError(f"the bounds of {name} are {ends!r}, and it is true or false.")
    if not low <= high:
        raise InputError(f"the bounds of {name} are {ends!r}. Give both, with the lower first.")
    return low, high


def frame_of(encoding: Encoding, values: Tensor) -> pl.DataFrame:
    """Return the rows whose values `(rows, features)` these are."""
    columns = []
    for feature, column in zip(encoding.features, values.detach().cpu().numpy().T, strict=True):
        cells = pl.Series(feature.name, column, nan_to_null=True)
        if isinstance(feature, CategoryFeature):
            spellings = pl.Series(feature.name, feature.spellings, pl.String)
            cells = spellings.gather(cells.set(cells < 0, None).cast(pl.Int64))
        elif isinstance(feature, DateFeature):
            cells = (cells * _MILLISECONDS_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("ms"))
            cells = cells.cast(pl.Date) if not np.any(column % 1 > 0) else cells
        elif isinstance(feature, NumberFeature) and not np.any(column % 1 > 0):
            kind = pl.Boolean if feature.is_boolean else pl.Int64
            cells = cells.cast(kind) if not np.any(abs(column) > 2**53) else cells
        columns.append(cells)
    return pl.DataFrame(columns)
