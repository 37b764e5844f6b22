"""This module reads dates and times as people write them. A time with a zone becomes UTC."""

import datetime
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl

from dubito.tables.parsing import cells
from dubito.tables.parsing.numbers import Values
from dubito.tables.table import DateOrder, Table, Tally, quoted

_MONTH_NAMES = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTHS = {name: str(number) for number, name in enumerate(_MONTH_NAMES.split(), start=1)}
_MONTHS |= {"mär": "3", "mrz": "3", "mai": "5", "okt": "10", "dez": "12"}
_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember|uar|ruar|z|i"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})(?:{_ENDINGS})?\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?:^|[ t,]+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?"
    r"(?:(?P<half>[ap])(?:\.?m\b\.?|\b))? ?(?P<zone>z|[a-z]{3,4})? ?"
    r"(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r"(?: ?[\[(][a-z/_ ]+[\])]| [a-z]{3,4})?$"
)
#: These bring other layouts to those above: ctime's and Java's, which put the year last, a
#: decimal comma in the seconds, ISO's basic form, and a web server's log.
_REWRITES = (
    (" +", " "),
    (r"^(.+\d) (\d\d?:\d\d\S*(?: \S+)?) (\d{4})$", "$1 $3 $2"),
    (r"(:\d\d),(\d)", "${1}.${2}"),
    (r"^(\d{8}t\d\d)(\d\d)(\d\d)", "${1}:${2}:${3}"),
    (r"(/\d{4}):", "${1} "),
)
#: These are hours ahead of UTC. A name such as IST stands for several zones, and is refused.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "mez": 1}
_ZONES |= {"mesz": 2, "eet": 2, "eest": 3, "msk": 3, "hkt": 8, "sgt": 8, "awst": 8, "jst": 9}
_ZONES |= {"kst": 9, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13, "edt": -4, "est": -5}
_ZONES |= {"cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "hst": -10}
#: These words follow a time, and name no zone.
_NO_ZONES = ["uhr", "hrs"]
_DAY_AND_MONTH = r"(?P<first>\d\d?)(?P<mark>[-/]|\. ?)(?P<then>\d\d?)(?:[-/]|\. ?)"
_FORMS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
    _DAY_AND_MONTH + _YEAR,
    rf"{_DAY}[ /-]?{_MONTH}[ /,-]*{_YEAR}",
    rf"{_MONTH} ?{_DAY}[ ,]+{_YEAR}",
    rf"{_MONTH}[ -]{_YEAR}",
    r"(?P<year>[12]\d{3})[ /_.-]*q(?P<quarter>[1-4])",
    r"q(?P<quarter>[1-4])[ /_.,-]*(?P<year>(?:19|20)\d\d)",
    r"q(?P<quarter>[1-4])[ /'-]+(?P<year>\d\d)",
    r"(?P<month>\d\d?)[-/.](?P<year>(?:19|20)\d\d)",
    rf"(?P<quarter>[1-4])q ?{_YEAR}",
)
#: In a spreadsheet's day numbers: the plausible years 1941 to 2064, and the first day of 1970.
_SERIALS, _EPOCH = (15_000, 60_000), 25_569
_DATE_HEADING = re.compile(
    r"(?i)(^|(?<!\bto)(?<!_to)[\W_])(dates?|datum|datetime|timestamp)($|[\W_])|(?-i:[a-z]Date)$"
)
_BIRTH_HEADING = re.compile(
    r"(?i)birth|born|geb(urt|oren|\b)|nais|nacim|nasc|(^|[\W_])(dob|bday)|(?-i:DOB|Dob)"
)
_PLAN_HEADING = re.compile(r"(?i)matur|expir|due|until|deadline|fällig|ablauf|renew")
_FIELDS = ("year", "month", "day", "first", "then", "mark", "quarter")
_DAY_SECONDS = 86_400


class DateFormat(NamedTuple):
    """A date format holds what the training table settled.

    Attributes:
        order: None if no date showed it.
        utc_offset: The hours by which its zone is ahead of UTC. Times without a zone are in it.
        span: Its first and last day, near which a two-digit year lies.
    """

    order: DateOrder | None = None
    utc_offset: float | None = None
    span: tuple[float, float] | None = None


_UNKNOWN = DateFormat()


def holds_dates(table: Table, name: str) -> bool:
    """Tell whether the column is meant as dates. Some odd cells do not make it labels."""
    if (column := table.raw(name)).dtype.is_integer() and _DATE_HEADING.search(name):
        days = column.drop_nulls().cast(pl.String)
        is_valid = days.str.contains(r"^(19|20)\d{6}$").all() and len(days) > 0
        return is_valid and not days.str.to_date("%Y%m%d", strict=False).has_nulls()
    if column.dtype != pl.String:
        return column.dtype.is_temporal() and column.count() > 0
    if not (present := cells.sample(column, 500)).str.contains(r"\d").any():
        return False
    if not (serials := _serials(present)).has_nulls() and (
        _DATE_HEADING.search(name) or (name.lower() == "time" and (serials % 1 > 0).any())
    ):
        return True
    if len(present) > 20 and present.str.contains(r"^\d\.\d\d?\.\d\d?$").all():
        return False  # Versions.
    if present.str.contains(r"^(0[1-9]|1[0-2])\.(19|20)\d\d$").all():
        return bool(present.str.starts_with("0").any())  # Months, although they parse as numbers.
    is_plain = present.cast(pl.Float64, strict=False).is_not_null()
    if is_plain.any() and (present.filter(is_plain).str.len_chars() != 8).sum() > len(present) / 10:
        return False
    if _are_seasons(present):
        return False
    parts = _parts(present)
    is_date = _days(parts, "day-first").is_not_null() | _days(parts, "month-first").is_not_null()
    # Eight digits are a date only if all are. Times of which many fail are durations.
    is_varied = present.filter(is_date & ~present.str.contains(r"^[\d:.]{0,2}:")).n_unique() > 8
    odd = 0 if is_plain.all() else 0.5 if is_varied else 0.1
    return (~is_date).sum() <= odd * len(present)


def read(table: Table, name: str, trained: DateFormat = _UNKNOWN) -> tuple[Values, DateFormat]:
    """Return days since 1970 in UTC, with NaN where missing, and the format that they show."""
    column, order = table.raw(name), trained.order
    if column.dtype == pl.String and column.str.contains(r"^(\d{4}-\d\d-\d\d)?$").all():
        # The commonest form needs none of the patterns, which take most of one row's time.
        iso = column.str.to_date("%Y-%m-%d", strict=False)
        column = iso if iso.count() == (column != "").sum() else column
    if column.dtype in (pl.Date, pl.Datetime):
        days, offsets = _of_typed(column)
    else:
        column = table.column(name)
        spellings = column.unique()
        days, offsets, order = _of_text(table, name, spellings, trained)
        rows = column.replace_strict(spellings, range(len(spellings)), return_dtype=pl.UInt32)
        days, offsets = days.gather(rows), offsets.gather(rows)
    # The greatest offset is summer's, under which no midnight falls on the day before.
    shown = float(np.nanmax(offsets.to_numpy())) if offsets.count() else None
    if trained.span and trained.utc_offset is None and (offsets != 0).any():
        table.survey.note(
            f"{quoted(name)} has time zones, and the model knows of none. Its times are put in UTC."
        )
    usual = trained.utc_offset if trained.span else shown
    if usual and (offsets.is_null() & (days % 1 > 0)).any():
        table.survey.note(f"Times of {quoted(name)} without a zone are taken as UTC{usual:+g}.")
    seconds = (days * _DAY_SECONDS).round(3) - 3600 * offsets.fill_null(usual or 0)
    return (seconds / _DAY_SECONDS).to_numpy(), DateFormat(order, usual)


def _of_typed(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the days that the clock showed, and its hours ahead of UTC where there is a zone."""
    offsets = pl.repeat(None, len(column), dtype=pl.Float64, eager=True)
    if getattr(column.dtype, "time_zone", None):
        offsets = (column.dt.base_utc_offset() + column.dt.dst_offset()).dt.total_seconds() / 3600
    return (column.dt.epoch("ms") / 1000 + 3600 * offsets.fill_null(0)) / _DAY_SECONDS, offsets


def _of_text(
    table: Table, name: str, spellings: pl.Series, trained: DateFormat
) -> tuple[pl.Series, pl.Series, DateOrder | None]:
    """Return what `_of_typed` does for each spelling, and the order of day and month."""
    text = cells.folded(spellings)
    parts, order = _parts(text), trained.order

    def refuse(faulty: pl.Series, complaint: str) -> None:
        if faulty.any():
            rows = table.column(name).is_in(spellings.filter(faulty).implode())
            raise table.fault(name, rows, complaint)

    if parts["first"].count() and not (order := _choose_order(table, name, order)):
        remedy = "Say which, with --dates day-first or --dates month-first."
        refuse(parts["first"] != parts["then"], f"may have the day or the month first. {remedy}")
    short = parts.filter(pl.col("year") < 100)
    # Real days spread over the month, and real years are rarely all of 01 to 31.
    is_narrow = short["first"].n_unique() < 3 or short["first"].is_between(10, 27).all()
    first_may_be_year = is_narrow and short["year"].n_unique() > 11
    if trained.span is None and first_may_be_year and (short["year"] <= 31).all():
        refuse(parts["year"] < 100, "may start or end with its year. Give the year four digits.")
    earliest = _first_year(table, name, short["year"], trained.span) if len(short) else 0
    days = _days(parts, order or "day-first", earliest).fill_null(_serials(text))
    unread = days.is_null() & ~text.is_in(cells.MISSING_NUMBER)
    kind = f"{order} date" if order and parts["first"].filter(unread).count() else "date"
    refuse(unread, f"is not a {kind}. Write it as in 2024-12-31, or leave it out.")
    hours = pl.col("hours") + pl.col("minutes").fill_null(0) / 60
    named = pl.col("zone").replace_strict(_ZONES, default=None, return_dtype=pl.Float64)
    offset = pl.when(pl.col("sign") == "-").then(-hours).otherwise(hours).fill_null(named)
    offsets = parts.select(offset).to_series()
    unknown = offsets.is_null() & ~parts["zone"].is_in(_NO_ZONES)
    if trained.span is None or trained.utc_offset is not None:  # Or the model knows only clocks.
        refuse(unknown, "has an unclear time zone. Write its offset, as in +05:30.")
    return days, offsets, order


def _serials(text: pl.Series) -> pl.Series:
    """Read a spreadsheet's day numbers, which are left where a date has lost its format."""
    values = text.cast(pl.Float64, strict=False)
    days = (values * _DAY_SECONDS).round() / _DAY_SECONDS - _EPOCH
    return days.set(~values.is_between(*_SERIALS).fill_null(False), None)


def _are_seasons(text: pl.Series) -> bool:
    """Tell whether all cells are like 2001-02 and 2002-03, which are no months."""
    start, end = text.str.extract_groups(r"^\d\d(\d\d)-(\d\d)$").struct.unnest().cast(pl.Int32)
    return text.n_unique() > 1 and ((start + 1) % 100 == end).all(ignore_nulls=False) is True


def _choose_order(table: Table, name: str, trained: DateOrder | None) -> DateOrder | None:
    """Return the order by the flag, this column, the other columns, or the training table."""

    def evident(tally: Tally) -> DateOrder | None:
        days, months = tally["day-first"], tally["month-first"]
        return None if not (days or months) else "day-first" if days >= months else "month-first"

    if order := table.reading.dates or evident(tally := table.tally(name, _tally)):
        return order
    if not tally["slashes"]:  # Whoever writes dates with dots puts the day first.
        return trained or "day-first"
    orders = {evident(t) for t in table.survey.tallies(_tally).values() if t["slashes"]} - {None}
    return orders.pop() if len(orders) == 1 else trained


def _tally(column: pl.Series) -> Tally:
    """Count the dates that show their order, and those that are not written with dots."""
    pattern = rf"^\s*(?:\p{{L}}+[.,]? )?{_DAY_AND_MONTH}(?:\d\d|\d{{4}})(?:$|[\s,T])"
    written = cells.tidied(column.filter(column.str.contains(pattern)))
    first, mark, then = written.str.extract_groups(pattern).struct.unnest()
    first, then = (field.cast(pl.Int32, strict=False) for field in (first, then))
    counts = {
        "day-first": first.is_between(13, 31) & (then <= 12),
        "month-first": then.is_between(13, 31) & (first <= 12),
        "slashes": ~mark.str.starts_with("."),
    }
    return Counter({kind: int(count.sum()) for kind, count in counts.items()})


def _first_year(table: Table, name: str, years: pl.Series, span: tuple[float, float] | None) -> int:
    """Return the start of the hundred years in which two-digit years lie.

    At fitting, those are the hundred that keep the years closest together and to the present.
    Most tables record the past, so a year ahead counts as far as eight behind, unless the heading
    speaks of plans. No birth is in the future.
    """
    now, is_birth = datetime.date.today().year, _BIRTH_HEADING.search(name)
    if span is not None:
        low, high = (1970 + int(day // 365.2425) for day in span)
        return max(high, min((low + high) // 2 + 50, now if is_birth else max(now, high) + 20)) - 99
    digits, ahead = years.unique().to_numpy(), 0.1 if _PLAN_HEADING.search(name) else 2

    def placed(first: int) -> Values:
        return first + (digits - first) % 100.0

    def cost(first: int) -> float:
        last = placed(first).max()
        return float(np.ptp(placed(first)) + max(ahead * (last - now), (now - last) / 4))

    first = min(range(now - 130, now - (98 if is_birth else 49)), key=cost)
    # Most programs put them from 1969 to 2068.
    if (placed(first) != placed(1969)).any() or placed(first).max() > now + 10:
        ends = f"{placed(first).min():.0f} to {placed(first).max():.0f}"
        table.survey.note(f"The two-digit years of {quoted(name)} are read as {ends}.")
    return first


def _parts(text: pl.Series) -> pl.DataFrame:
    """Split each cell into `_FIELDS` and the groups of `_TIME`, with null for what it lacks.

    "first" and "then" are a day and a month whose order is not yet known.
    """
    for pattern, replacement in _REWRITES:
        text = text.str.replace_all(pattern, replacement)
    time = text.str.extract_groups(_TIME).struct.unnest()
    weekday = r"^(?:mon|tue|wed|thu|fri|sat|sun)\p{L}*[.,]? "
    date = text.str.replace(_TIME, "").str.replace(weekday, "")
    # A time alone is one on the first day of 1970.
    date = date.set((date == "") & time["hour"].is_not_null(), "1970-01-01")
    fields = {name: pl.repeat(None, len(text), dtype=pl.String, eager=True) for name in _FIELDS}
    for form in _FORMS:
        if date.str.contains(f"^{form}$").any():
            for group in date.str.extract_groups(f"^{form}$").struct.unnest():
                fields[group.name] = fields[group.name].fill_null(group)
    fields["month"] = fields["month"].replace(_MONTHS)
    numbers = pl.DataFrame(fields).cast(pl.Int32, strict=False)
    amounts = pl.exclude("half", "zone", "sign").cast(pl.Float64, strict=False)
    return numbers.hstack(time.with_columns(amounts))


def _days(parts: pl.DataFrame, order: DateOrder, earliest: int = 1969) -> pl.Series:
    """Return days since 1970, or null. Two-digit years fall in the century from `earliest` on."""
    day, month = ("first", "then") if order == "day-first" else ("then", "first")
    year, hour = pl.col("year"), pl.col("hour")
    year = pl.when(year < 100).then(earliest + (year - earliest) % 100).otherwise(year)
    months = pl.coalesce("month", month, 3 * pl.col("quarter") - 2)
    written = pl.format("{}-{}-{}", year, months, pl.coalesce("day", day, 1))
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p"))
    seconds = (3600 * hour + 60 * pl.col("minute") + pl.col("second").fill_null(0)).fill_null(0)
    days = written.str.to_date("%Y-%m-%d", strict=False).cast(pl.Float64) + seconds / _DAY_SECONDS
    is_time = (seconds <= _DAY_SECONDS + 1) & (pl.col("minute").fill_null(0) < 60)
    return parts.select(pl.when(is_time).then(days)).to_series()
