"""Readings of a table that are possible, but may not be what its owner meant."""

from collections.abc import Sequence

import polars as pl

from dubito.tables import cells
from dubito.tables.reading import Table, quoted


def about_labels(table: Table, name: str) -> list[str]:
    """For a column that is taken as labels."""
    column = table.column(name).str.strip_chars()
    keys = cells.labels(column)
    present, notices = column.filter(keys != ""), []
    if (
        not cells.holds_numbers(column)
        and present.str.contains(r"^\W{0,2}\d").sum() > len(present) / 2
    ):
        example = present.filter(present.cast(pl.Float64, strict=False).is_null())[0]
        notices.append(
            f"{quoted(name)} is taken as labels, because {quoted(example)} is not a plain number."
        )
    spellings = present.unique(maintain_order=True)
    merged = spellings.filter(spellings.str.to_lowercase().is_duplicated())
    if len(merged):
        pair = merged.filter(merged.str.to_lowercase() == merged[0].lower())
        notices.append(
            f"In {quoted(name)}, {quoted(pair[0])} and {quoted(pair[1])} count as one label."
        )
    return notices


def about_headings(numeric: Sequence[str]) -> list[str]:
    """A first line with a number above every column of numbers is probably a row."""
    if numeric and pl.Series(numeric).cast(pl.Float64, strict=False).is_not_null().all():
        return [
            f"The first line is taken as headings, though it has numbers such as "
            f"{quoted(numeric[0])}. If it is data, add a line of headings."
        ]
    return []
