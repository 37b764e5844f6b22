"""This module makes the columns that `dubito predict` adds to a table."""

from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dubito.predictive import Predictive
from dubito.tables.encoding import ClassOutcome, Encoding, GradeOutcome
from dubito.tables.posterior import TablePosterior
from dubito.tables.table import Table

#: A power of ten that rounded any smaller number would underflow.
_LEAST_ROUNDED = 1e-290


def with_predictions(posterior: TablePosterior, table: Table, level: float) -> Table:
    """Return the table with predictions. Its last column says which rows are unfamiliar."""
    values = posterior.encoding.values(table)
    unfamiliar = posterior.encoding.unfamiliar(values, posterior.placement.dtype)
    parts = [
        pl.DataFrame(added_columns(p, posterior.encoding, level) | {"unfamiliar": _series(mask)})
        for p, mask in posterior.predict_pieces(values, unfamiliar)
    ]
    return beside(table, pl.concat(parts))


def beside(table: Table, added: pl.DataFrame) -> Table:
    """Append the added columns to the table, renaming any whose name is taken."""
    headings = (*table.headings, *(_unused_name(name, table.names) for name in added.columns))
    columns = [column.alias(str(len(table.names) + i)) for i, column in enumerate(added)]
    return replace(table, headings=headings, cells=table.cells.hstack(columns))


def added_columns(p: Predictive, encoding: Encoding, level: float) -> dict[str, pl.Series]:
    """Return a prediction's columns by name. `level` is the coverage of a number's interval."""
    if isinstance(outcome := encoding.outcome, ClassOutcome):
        classes = outcome.classes
        return {
            "prediction": pl.Series(classes).gather(_series(p.probs.argmax(-1))),
            **{f"p_{label}": rounded(p.probs[:, i]) for i, label in enumerate(classes)},
            "entropy": rounded(p.entropy),
            "epistemic": rounded(p.epistemic),
        }
    lower, upper = p.interval(level)
    grades = outcome.grades if isinstance(outcome, GradeOutcome) else ()
    chances = {f"p_{g:g}": rounded(p.log_prob(torch.full_like(lower, g)).exp()) for g in grades}
    ends = {"prediction": p.mean, "lower": lower, "upper": upper}
    ends |= {} if encoding.event is None else {"median": p.quantile(0.5)}
    return {
        **{name: rounded(values, p.std).clip(*outcome.bounds) for name, values in ends.items()},
        **chances,
        "sd": rounded(p.std),
        "sd_aleatoric": rounded(p.aleatoric.sqrt()),
        "sd_epistemic": rounded(p.epistemic.sqrt()),
    }


def rounded(values: Tensor, spread: Tensor | None = None) -> pl.Series:
    """Round to seven significant digits, or more where the spread is small beside the value."""
    numbers, digits = values.double().cpu().numpy(), np.full(len(values), 7)
    if spread is not None:
        ratios = (values.abs() / spread).nan_to_num(0).clamp(1e3, 1e13)
        digits = (4 + ratios.log10().ceil()).int().cpu().numpy()
    is_plain = np.isfinite(numbers) & (abs(numbers) > _LEAST_ROUNDED)
    exponents = np.floor(np.log10(abs(np.where(is_plain, numbers, 1)))).astype(int) + 1 - digits
    whole = np.where(is_plain, numbers / 10.0**exponents, 0).round().astype(np.int64)
    # By way of text, since only that gives the float that prints with so few digits.
    text = pl.Series(whole).cast(pl.String) + "e" + pl.Series(exponents).cast(pl.String)
    return text.cast(pl.Float64).zip_with(pl.Series(is_plain), pl.Series(numbers))


def _series(values: Tensor) -> pl.Series:
    return pl.Series(values.cpu().numpy())


def _unused_name(name: str, taken: list[str]) -> str:
    while name in taken:
        name = f"dubito_{name}"
    return name
