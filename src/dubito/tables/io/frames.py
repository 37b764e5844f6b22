"""This module takes the columns of a data frame or a mapping, with the types that they declare."""

import datetime
import decimal
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from dubito.errors import InputError, summarise
from dubito.tables import limits


def frame_cells(source: Any) -> tuple[tuple[str, ...], pl.DataFrame]:
    """Return the headings, and the cells as a `Table` holds them."""
    if isinstance(source, pl.LazyFrame):
        columns = len(source.collect_schema())
        limits.require_shape("the table", source.select(pl.len()).collect().item(), columns)
        source = source.collect()
    if isinstance(source, Mapping):
        rows = max((len(v) for v in source.values() if _is_column(v)), default=0)
        limits.require_shape("the table", rows, len(source))
        pairs = list(source.items())
    else:
        limits.require_shape("the table", len(source), len(source.columns))
        if hasattr(source, "iloc"):
            pairs = list(source.items())
        else:
            source = source if isinstance(source, pl.DataFrame) else pl.DataFrame(source)
            pairs = [(column.name, column) for column in source]
    try:
        cells = [_normalised(_series(v).alias(str(i))) for i, (_, v) in enumerate(pairs)]
        if len({len(column) for column in cells}) > 1:
            raise InputError("the columns differ in length, so they do not form a table.")
        return tuple(str(name) for name, _ in pairs), pl.DataFrame(cells)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"the columns do not form a table ({summarise(error)}).") from None


def _is_column(values: Any) -> bool:
    is_cell = isinstance(values, str) or getattr(values, "ndim", None) == 0
    return hasattr(values, "__len__") and not is_cell


def _series(values: Any) -> pl.Series:
    """Convert a column of pandas, NumPy or Python, or a single cell, to polars."""
    if isinstance(values, pl.Series):
        return values
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "name", None) == "category":
        categorical = getattr(values, "array", values)
        labels = pl.Series([*map(str, categorical.categories), None], dtype=pl.Categorical)
        return labels.gather(categorical.codes.astype(np.int64))  # A gap has the code -1.
    if isinstance(dtype, np.dtype) and dtype.kind in "fiubMm" and np.ndim(values) == 1:
        array = np.asarray(values)
        if dtype.kind in "Mm":
            return pl.Series(array.astype(f"{dtype.kind}8[us]"))
        return pl.Series(array.astype(float if dtype.char in "eg" else dtype.newbyteorder("=")))
    values = values.tolist() if hasattr(values, "tolist") else values
    is_cell = isinstance(values, str) or not hasattr(values, "__iter__")
    return _of_objects([values] if is_cell else values)


def _of_objects(values: Any) -> pl.Series:
    """Return Python's objects as numbers if they all are, and otherwise as text."""
    cells = [cell if type(cell) is str else _plain(cell) for cell in values]
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {str}:
        return pl.Series(cells, dtype=pl.String)
    are_real = all(issubclass(kind, numbers.Real | decimal.Decimal) for kind in kinds)
    are_numbers = bool(kinds) and are_real and bool not in kinds
    is_whole = are_numbers and all(issubclass(kind, numbers.Integral) for kind in kinds)
    if is_whole and all(abs(int(cell or 0)) < 2**63 for cell in cells):  # Codes keep every digit.
        return pl.Series([None if cell is None else int(cell) for cell in cells], dtype=pl.Int64)
    text = pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return text.cast(pl.Float64) if are_numbers else text


def _plain(cell: Any) -> Any:
    """Return None for a gap, the seconds of a duration, and any other cell as it is."""
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    if cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType"):
        return None
    return cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell


def _normalised(cells: pl.Series) -> pl.Series:
    """Reduce polars' types to integers, float64, booleans, times, categories and text."""
    dtype = cells.dtype
    if dtype.is_integer() or dtype in (pl.Float64, pl.Boolean, pl.Date, pl.Datetime, pl.Time):
        return cells
    if dtype.is_numeric():  # By way of its digits, since 0.1 is to stay 0.1.
        return cells.cast(pl.String).cast(pl.Float64)
    if dtype in (pl.Categorical, pl.Enum):
        return cells.cast(pl.Categorical)
    if dtype == pl.Duration:
        return cells.dt.total_microseconds() / 1e6
    if dtype.is_nested() or dtype in (pl.Object, pl.Binary):
        cells = _of_objects(cells.to_list()).alias(cells.name)
        return cells if cells.dtype != pl.String else cells.fill_null("")
    return cells.cast(pl.String).fill_null("")
