"""This module skips the rows that are no data: subtotals in a table, and totals or notes below."""

import math
import re
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dubito.tables.io.rows import filled, is_fence, is_gap, is_value
from dubito.tables.io.text_files import Record
from dubito.tables.table import quoted

#: A footer is sought in so many records, and a subtotal may sum so many cells. The rest can stream.
_FOOTER_RECORDS, _SUMMED_CELLS = 30, 200_000
_SUBTOTALS = "sub[ -]?totals?|zwischensumme|sous-total|小[计計]"
_TOTALS = rf"{_SUBTOTALS}|(grand )?totals?|summe?|gesamt(summe)?|ergebnis|totale|totaal|итого|всего"
_TOTALS += "|[合总總][计計]"
_SUBTOTAL, _TOTAL = (re.compile(rf"\b({words})\b", re.I) for words in (_SUBTOTALS, _TOTALS))
#: These say less, and count only on a row that adds up.
_ALL = re.compile(r"\b(all|overall)\b", re.I)
#: These find the rows worth a closer look in a fraction of the time, given lower case.
_HINTS = ("tota", "sum", "gesamt", "ergebnis", "итого", "всего", "计", "計", "all")
#: These words may be labels too, so a row needs more than its word to count as a summary.
_STATISTICS: dict[str, Any] = {
    **dict.fromkeys(("average", "avg", "mean", "mittelwert"), np.mean),
    **dict.fromkeys(("std", "sd", "stdev", "stddev", "standarddeviation"), np.std),
    **dict.fromkeys(("min", "minimum"), np.min),
    **dict.fromkeys(("max", "maximum"), np.max),
    "median": np.median,
    "count": len,
}


def without_footer(
    records: Iterator[Record],
    top: list[list[str]],
    width: int,
    labels: Container[str],
    unit: str,
    note: Callable[[str], None],
) -> Iterator[Record]:
    """Yield the records, except for notes and totals at the end. `top` has the first rows.

    A row that starts with one of the model's `labels` is data. Blank rows are held back until the
    next filled one, and the last rows until the file ends.
    """
    held: deque[Record] = deque()
    blanks: list[Record] = []
    for record in records:
        row = record[1]
        if not (row and row[0].strip()) and not filled(row):
            blanks.append(record)
            continue
        if blanks:
            held.extend(blanks)
            blanks.clear()
        held.append(record)
        while len(held) > _FOOTER_RECORDS:
            yield held.popleft()
    sample, after = [*top[:-_FOOTER_RECORDS], *(row for _, row in held)], list[str]()
    while len(held) > 1 and (
        not filled(held[-1][1]) or _is_footer(held[-1][1], held[-2][1], after, sample, width)
    ):
        if "".join(filled(held[-1][1])[:1]).strip().lower() in labels:
            break
        line, after = held.pop()
        if filled(after) and not is_fence(after):
            note(f"Skipped {unit} {line}, {quoted(filled(after)[0])}, as a note or a total.")
    yield from held


def without_subtotals(
    records: Iterator[Record], labels: Container[str], unit: str, note: Callable[[str], None]
) -> Iterator[Record]:
    """Yield the rows, except subtotals. A row that has one of the model's `labels` is none."""
    sums, above = _RunningSums(), list[str]()
    misses: Counter[str] = Counter()
    skipped: list[int] = []
    for line, row in records:
        label = None
        if any(map("\t".join(row).lower().__contains__, _HINTS)):
            label = next((c for c in row if _TOTAL.search(c[:60]) or _ALL.search(c[:60])), None)
        elif above and above[0] and not row[0] and not is_value(above[0]):
            label = ""
        # A label that mostly fails to add up is an ordinary one.
        is_ordinary = label and misses[label] > 1 + len(skipped)
        if label is not None and not is_ordinary and label.strip().lower() not in labels:
            # "Total" and "North Total" under North name nothing else, as "Total knee" does.
            rest = _letters(_TOTAL.sub("", label))
            is_bare = bool(_TOTAL.search(label)) and rest in ("", *map(_letters, above))
            is_certain = is_bare and bool(_SUBTOTAL.search(label))
            if (
                sums.close(row, is_named=is_bare and bool(rest or skipped), is_bare=is_bare)
                or is_certain
            ):
                sums.restart()
                skipped.append(line)
                continue
            misses.update([label] if len(misses) < _SUMMED_CELLS else [])
            if is_bare:  # It may be a total that is out of date, which must not spoil the next.
                sums.restart()
                yield line, row
                continue
        sums.add(above := row)
        yield line, row
    if skipped:
        more = f", and {len(skipped) - 1:,} more like it" if skipped[1:] else ""
        note(f"Skipped the subtotal on {unit} {skipped[0]}{more}.")


class _RunningSums:
    """This sums the rows since the last subtotal, but parses them only when a sum is asked for."""

    def __init__(self) -> None:
        self._totals: Any = 0
        self.restart()

    def restart(self) -> None:
        self._pending: list[list[str]] = []
        self._sums: Any = 0
        self._rows = 0

    def add(self, row: list[str]) -> None:
        self._rows += 1
        if self._rows * len(row) <= _SUMMED_CELLS:
            self._pending.append(row)

    def close(self, row: list[str], *, is_named: bool, is_bare: bool) -> bool:
        """Tell whether a row is the sum of the group, or of the totals before it.

        Args:
            is_named: Its label leaves no doubt, so that even a group of one row counts.
            is_bare: Its label is only a word for a total. It is then enough that all its numbers
                match. Otherwise half of them must, with four digits in all, to rule out chance.
        """
        if self._rows * len(row) > _SUMMED_CELLS or not (self._rows or is_named):
            return False
        self._sums = self._sums + sum(np.nan_to_num(_amounts(other)) for other in self._pending)
        self._pending.clear()
        amounts = np.nan_to_num(_amounts(row))
        sums, tolerance = self._sums if self._rows else self._totals, 2e-3 if is_bare else 1e-9
        agree = np.isclose(amounts, sums, rtol=tolerance, atol=0) & (amounts != 0)
        digits = agree @ np.array([len(re.sub(r"\D", "", cell).strip("0")) for cell in row])
        share = agree.sum(1) / np.maximum(1, (amounts != 0).sum(1))
        is_plain = is_bare and (is_named or self._rows > 1)
        is_sum = ((share >= 0.5) & (digits >= 4) & (is_bare or self._rows > 1)) | (
            is_plain & (share == 1)
        )
        if is_sum.any():
            self._totals = self._totals + amounts if self._rows else 0
        return bool(is_sum.any())


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).lower()


def _amounts(row: Sequence[str]) -> NDArray[np.float64]:
    """Return a row's numbers `(2, cells)`, under a decimal point and a decimal comma, or NaN."""
    amounts = np.full((2, len(row)), math.nan)
    for place, cell in enumerate(row):
        for reading, mark in enumerate(".,") if is_value(cell) else ():
            digits = re.sub(rf"[^\d{mark}e-]", "", cell).replace(",", ".")
            if re.fullmatch(r"-?\d*\.?\d+(e-?\d\d?)?", digits):
                amounts[reading, place] = float(digits)
    return amounts


def _is_footer(
    row: list[str], before: list[str], after: list[str], sample: list[list[str]], width: int
) -> bool:
    """Tell whether a last row is a total or a note, given its neighbours and a sample of rows."""
    cells = filled(row)
    place = row.index(cells[0])
    if is_fence(row):
        return True
    if is_value(cells[0]) or sum(other[place : place + 1] == cells[:1] for other in sample) > 1:
        return False
    is_apart = not filled(before) or _is_summary(before)
    if (
        width > 1
        and (statistic := _statistic(row))
        and all(is_value(c) or is_gap(c) for c in cells[1:])
    ):
        if statistic is np.sum:
            return not _letters(_TOTAL.sub("", cells[0])) or is_apart or _exceeds(row, sample)
        # Max and Min are names too, so they need their values or a blank row.
        is_in_block = (is_apart or _is_summary(after)) and statistic not in (np.min, np.max)
        return (
            is_in_block
            or not filled(before)
            or _summarises(row, sample)
            or (
                statistic in (np.min, np.max)
                and _exceeds(row, sample, 1 if statistic is np.max else -1)
            )
        )
    is_sentence = ": " in cells[0] or len(cells[0].split()) > 4
    is_apart = is_apart or len(row) < width or is_sentence or cells[0].startswith(("#", "*", "©"))
    is_note = len(cells) == 1 and (place == 0 or not filled(before)) and is_apart
    return is_note and width > (1 if len(row) < width else 2)


def _is_summary(row: list[str]) -> bool:
    return _statistic(row) is not None


def _statistic(row: list[str]) -> Any:
    """Return the function that a row's first cell names, or None."""
    label = "".join(filled(row)[:1]).strip()
    is_total = len(label) < 30 and (_TOTAL.match(label) or _ALL.fullmatch(label))
    return np.sum if is_total else _STATISTICS.get(_letters(label))


def _exceeds(row: list[str], sample: list[list[str]], sign: int = 1) -> bool:
    """Tell whether no ordinary row has a greater number than this row, in any column."""
    others = [
        _amounts(other) for other in sample if len(other) == len(row) and not _is_summary(other)
    ]
    return (
        len(others) > 1
        and not (sign * (np.array(others) - _amounts(row)) > 0).any(axis=(0, 2)).all()
    )


def _summarises(row: list[str], sample: list[list[str]]) -> bool:
    """Tell whether each of a row's numbers is near the statistic that the row is called by."""
    others = [_amounts(other) for other in sample if len(other) == len(row) and other is not row]
    amounts, statistic = _amounts(row), _statistic(row)

    def is_near(reading: int, place: int) -> bool:
        column = [x for other in others if not math.isnan(x := other[reading, place])]
        miss = abs(amounts[reading, place] - statistic(column)) if len(column) >= 8 else math.inf
        return bool(miss <= 0.2 * np.std(column or [0]))

    places = np.flatnonzero(~np.isnan(amounts).all(0)).tolist()
    return len(places) > 0 and any(all(is_near(reading, p) for p in places) for reading in (0, 1))
