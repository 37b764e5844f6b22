"""What the text in a column's cells means: numbers, labels, or nothing."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dubito.tables.reading import Table

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"]
#: Among labels these may be meant; among numbers they cannot be.
_MISSING_NUMBER = [*_MISSING, "none", "missing", "-", "--", "–", "—", "."]
#: Digits among separators, with a currency or percent sign perhaps.
_DRESSED_NUMBER = r"^[-+−(]?\p{Sc}?\s?[-−]?\d[\d.,'’\s]*\s?[\p{Sc}%]?\)?$"
_DOTTED_DATE = r"^\d{1,4}\.\d\d?\.\d{1,4}$"
#: Beyond this, a column's variance overflows.
_LARGEST = 1e150


def holds_numbers(cells: pl.Series) -> bool:
    """Whether the column is meant as numbers. A few typing errors do not make it labels."""
    present = _folded(cells).filter(~_folded(cells).is_in(_MISSING_NUMBER))
    is_number = present.str.contains(_DRESSED_NUMBER) & ~present.str.contains(_DOTTED_DATE)
    is_number |= _parsed(present).is_not_null()
    words = present.filter(~is_number)
    if len(words) == len(present):
        return False
    # Among few values, as in 1, 2, 3 and "4+", a word that recurs is a label like the others.
    mistakes = len(present) / 10 if present.n_unique() > 8 else 1
    return len(words) <= max(1, mistakes)


def numbers(table: Table, name: str) -> NDArray[np.float64]:
    """NaN where a cell is missing. Anything else that is no finite number is an error."""
    text = _folded(table.column(name))
    missing, values = text.is_in(_MISSING_NUMBER), _parsed(text)
    if (unread := values.is_null() & ~missing).any():
        dressed = text.filter(unread).head(1).str.contains(_DRESSED_NUMBER).all()
        fix = "Write it plainly, as in 1234.5" if dressed else "Correct it"
        raise table.fault(name, unread, f"is not a number. {fix}, or leave the cell empty.")
    if (wild := ~missing & ~(values.abs() < _LARGEST)).any():
        complaint = (
            "is too large" if values.filter(wild).is_finite()[0] else "is not a finite number"
        )
        raise table.fault(name, wild, f"{complaint}. Correct it, or leave the cell empty.")
    return np.where(missing.to_numpy(), np.nan, values.to_numpy())


def labels(cells: pl.Series, *, numeric: bool = False) -> pl.Series:
    """One key for all spellings of a label, so "Yes." is " yes" and 1.0 is 1; "" if missing.

    Args:
        numeric: The labels are numbers, so a dash or "none" is a missing one.
    """
    text = _folded(cells.str.normalize("NFKC")).str.replace(r"^(-?\d+)\.0*$", "${1}")
    text = text.str.replace(r"(\p{L}{2})\.$", "${1}")
    text = text.str.replace(r"^'([=+@-])", "${1}")  # As we write what looks like a formula.
    return text.set(text.is_in(_MISSING_NUMBER if numeric else _MISSING), "")


def codes(cells: pl.Series, keys: Sequence[str]) -> NDArray[np.int64]:
    """Each cell's place among the keys, or -1."""
    places = labels(cells).replace_strict(keys, range(len(keys)), default=-1, return_dtype=pl.Int64)
    return places.to_numpy().copy()


def _folded(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase()


def _parsed(text: pl.Series) -> pl.Series:
    return text.cast(pl.Float64, strict=False)
