"""The one place where tables are read. Cells stay text; cells.py gives them meaning."""

import codecs
import csv
import difflib
import gzip
import io
import itertools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dubito.errors import InputError, summarise

_SEPARATORS = ",;\t|"
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel or zip",
    b"\xd0\xcf\x11\xe0": "an Excel",
    b"PAR1": "a Parquet",
}
#: Rows are handed to polars in pieces, since Python's strings take ten times the room.
_PIECE = 20_000


@dataclass(frozen=True)
class Table:
    """Cells exactly as the user wrote them, and where each row came from."""

    name: str
    #: The user's headings. The frame's are these stripped, with a name for any that is empty.
    headings: tuple[str, ...]
    cells: pl.DataFrame
    lines: NDArray[np.int64]
    unit: str = "line"

    def __len__(self) -> int:
        return self.cells.height

    @property
    def names(self) -> list[str]:
        return self.cells.columns

    def find(self, name: str) -> str:
        """The column of this name, or else the only one that differs from it just in case."""
        if name in self.names:
            return name
        alike = [other for other in self.names if other.casefold() == name.strip().casefold()]
        if len(alike) == 1:
            return alike[0]
        early = zip(self.lines[:20], self.cells.head(20).rows(), strict=True)
        if line := next((line for line, row in early if name in map(str.strip, row)), None):
            hint = f"If {self.unit} {line} has the headings, remove all that is above it."
        elif near := difflib.get_close_matches(name, self.names, n=1, cutoff=0.75):
            hint = f"Did you mean {quoted(near[0])}?"
        else:
            more = f" and {len(self.names) - 12} more" if len(self.names) > 12 else ""
            hint = f"Its columns are {', '.join(map(quoted, self.names[:12]))}{more}."
        raise InputError(f"{self.name} has no column {quoted(name)}. {hint}")

    def column(self, name: str) -> pl.Series:
        return self.cells.get_column(self.find(name))

    def rows(self, index: NDArray[np.int64]) -> "Table":
        return replace(self, cells=self.cells[index], lines=self.lines[index])

    def fault(self, name: str, faulty: pl.Series, complaint: str) -> InputError:
        """An error that points at the first faulty cell of a column."""
        row = faulty.arg_true()[0]
        cell = self.column(name)[row].strip()
        place = f"{self.name}, {self.unit} {self.lines[row]}, column {quoted(name)}"
        return InputError(f"{place}: {quoted(cell)} {complaint}")


def quoted(text: str) -> str:
    """The user's text on one short line, with nothing in it that a terminal would obey."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:60])
    return f'"{shown}{"..." if len(text) > 60 else ""}"'


def read_table(source: Any) -> Table:
    """A CSV file, perhaps gzipped; or a polars or pandas frame, or a mapping of columns."""
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_text(_decoded(Path(source)), str(source))
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        return _from_columns(source)
    raise InputError(
        f"a table model was given a {type(source).__name__}. It needs named columns: "
        "a CSV file's path, a data frame, or a mapping from names to values."
    )


def _decoded(path: Path) -> str:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {getattr(error, 'strerror', None) or error}."
        ) from None
    for magic, kind in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path} is {kind} file. Save the table as CSV.")
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(f"{path} is not a text file in a known encoding. Save it as CSV in UTF-8.")


def _records(
    text: str, separator: str, name: str, partial: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row from the first with content to the last, and the line on which it starts."""
    raw: list[str] = []

    def lines() -> Iterator[str]:
        for one in io.StringIO(text, newline=""):
            raw.append(one)
            yield one

    line, width = 1, 0
    blanks: list[tuple[int, list[str]]] = []
    try:
        for row in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if not partial and (len(raw) > 1 or (row and row[-1].endswith(("\n", "\r")))):
                # A stray quote swallows the lines after it, which only a strict reading notices.
                list(csv.reader(raw, delimiter=separator, skipinitialspace=True, strict=True))
            if any(map(str.strip, row)):
                width = width or len(row)
                yield from blanks
                yield line, row
                blanks.clear()
            elif width == 1 or 1 < width <= len(row):  # All its cells are missing.
                blanks.append((line, row or [""]))
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. Is a quote left open?") from None


def _separator(text: str, name: str) -> str:
    """The one that cuts the first rows most evenly, and if possible the headings like them."""

    def evenness(separator: str) -> tuple[bool, bool, int, int]:
        rows = itertools.islice(_records(text[:100_000], separator, name, partial=True), 50)
        widths = [len(row) for _, row in rows] or [1]
        usual, count = Counter(widths).most_common(1)[0]
        return usual > 1, usual == widths[0], count, usual

    return max(_SEPARATORS, key=evenness)


def _from_text(text: str, name: str) -> Table:
    if declared := re.match(r"sep=(.)(?=[\r\n])", text):  # Excel's way of naming it
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text, name)
    records = _records(text, separator, name)
    _, headings = next(records, (0, []))
    if not headings:
        raise InputError(f"{name} is empty.")
    width, pieces, lines = len(headings), [], []
    while piece := list(itertools.islice(records, _PIECE)):
        for line, row in piece:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise InputError(
                    f"{name}, line {line}: {len(row)} cells, but the heading line has {width}. "
                    "Start with the headings, and give every row a cell for each of them."
                )
        columns = zip(*(row[:width] for _, row in piece), strict=True)
        pieces.append(
            pl.DataFrame([pl.Series(str(i), c, pl.String) for i, c in enumerate(columns)])
        )
        lines += [line for line, _ in piece]
    if not pieces:
        raise InputError(f"{name} has headings but no rows.")
    return _named(name, headings, pl.concat(pieces), np.array(lines), "line")


def _from_columns(source: Any) -> Table:
    names = list(source if isinstance(source, Mapping) else source.columns)
    try:
        columns = [
            ["" if cell is None else str(cell) for cell in _listed(source[n])] for n in names
        ]
        cells = pl.DataFrame([pl.Series(str(i), c, pl.String) for i, c in enumerate(columns)])
    except pl.exceptions.PolarsError as error:
        raise InputError(f"the columns do not form a table ({summarise(error)}).") from None
    if not cells.height:
        raise InputError("the table has no rows.")
    return _named("the table", [str(n) for n in names], cells, np.arange(cells.height), "row")


def _listed(column: Any) -> Any:
    column = column.tolist() if hasattr(column, "tolist") else column
    return [column] if isinstance(column, str) or not hasattr(column, "__iter__") else column


def _named(
    name: str, headings: list[str], cells: pl.DataFrame, lines: NDArray[np.int64], unit: str
) -> Table:
    names = [heading.strip() or f"(column {i})" for i, heading in enumerate(headings, start=1)]
    repeated, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{name} has {count} columns named {quoted(repeated)}. "
            "The first line must give each column a name of its own."
        )
    cells.columns = names
    return Table(name, tuple(headings), cells, lines, unit)
