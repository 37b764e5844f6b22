"""The user's rows with predictions beside them, as CSV."""

from typing import BinaryIO

import numpy as np
import polars as pl
from torch import Tensor

from dubito.predictive import Predictive
from dubito.tables.posterior import TablePosterior, in_pieces
from dubito.tables.reading import Table

_NUMBER = r"^\s*[-+]?((\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?|-*)\s*$"


def write_predictions(posterior: TablePosterior, table: Table, level: float, file: BinaryIO) -> int:
    """Returns the number of unfamiliar rows. Bad cells are found before anything is written."""
    inputs, unfamiliar = posterior._encoding.inputs(table)
    start = 0
    for predictive, marks in in_pieces(posterior._inner, posterior._encoding, inputs, unfamiliar):
        added = _added_columns(predictive, posterior.classes, level) | {"unfamiliar": _plain(marks)}
        if start == 0:
            headings = [*table.headings, *(_unused(name, table.names) for name in added)]
            _write([pl.Series([heading]) for heading in headings], file)
        _write([*table.cells.slice(start, len(marks)).get_columns(), *added.values()], file)
        start += len(marks)
    return int(unfamiliar.sum())


def _added_columns(p: Predictive, classes: list[str] | None, level: float) -> dict[str, pl.Series]:
    if classes is not None:
        return {
            "prediction": pl.Series(classes).gather(_plain(p.probs.argmax(-1))),
            **{f"p_{label}": _rounded(p.probs[:, i]) for i, label in enumerate(classes)},
            "entropy": _rounded(p.entropy),
            "epistemic": _rounded(p.epistemic),
        }
    lower, upper = p.interval(level)
    return {
        "prediction": _rounded(p.mean, p.std),
        "lower": _rounded(lower, p.std),
        "upper": _rounded(upper, p.std),
        "sd": _rounded(p.std),
        "sd_aleatoric": _rounded(p.aleatoric.sqrt()),
        "sd_epistemic": _rounded(p.epistemic.sqrt()),
    }


def _plain(values: Tensor) -> pl.Series:
    return pl.Series(values.cpu().numpy())


def _rounded(values: Tensor, spread: Tensor | None = None) -> pl.Series:
    """Seven significant digits, or more where the spread is small beside the value."""
    digits = np.full(len(values), 7)
    if spread is not None:
        digits = (4 + (values.abs() / spread).clamp(1e3, 1e13).log10().ceil()).int().cpu().numpy()
    return pl.Series([f"{value:.{n}g}" for value, n in zip(values.tolist(), digits, strict=True)])


def _unused(name: str, taken: list[str]) -> str:
    while name in taken:
        name = f"dubito_{name}"
    return name


def _write(columns: list[pl.Series], file: BinaryIO) -> None:
    frame = pl.DataFrame([column.rename(str(i)) for i, column in enumerate(columns)])
    text = pl.col(pl.String)
    # A spreadsheet runs a cell that starts like this; an apostrophe makes it stay text.
    is_formula = text.str.contains(r"^\s*[=+\-@]") & ~text.str.contains(_NUMBER)
    safe = pl.when(is_formula).then(text.str.replace("^", "'")).when(text != "").then(text)
    file.write(frame.with_columns(safe.name.keep()).write_csv(include_header=False).encode())
