"""This module decides what an input column holds, and whether it is of any use."""

import hashlib
import re
from dataclasses import replace

import numpy as np
import polars as pl

from dubito.errors import InputError
from dubito.tables.encoding import features
from dubito.tables.encoding.features import CategoryFeature, DateFeature, Feature, NumberFeature
from dubito.tables.parsing import dates, labels, numbers
from dubito.tables.parsing.numbers import Values
from dubito.tables.table import Table

#: Each indicator is an input, so their number has a cap. It grows with the rows, within bounds.
_MIN_CATEGORIES, _MAX_CATEGORIES, _ROWS_PER_CATEGORY = 50, 200, 200
#: From so many labels on, a column's effects are looked up, and it may name the rows' groups.
MANY_LABELS = 20
#: A label with fewer rows than this may well be one person's. Five is k-anonymity's usual floor.
ANONYMOUS_ROWS = 5
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|idx|zip|zipcode|postcode))$|[a-z](Id|ID)$|^(?i:id)[\W_]"
)
_PERSONAL = re.compile(
    r"(?i)(name|patient|person|customer|client|employee|user|student|member|owner|address|phone)"
    r"s?([\W_]?id)?$"
)
#: Programs give these headings to an index, which is one whatever its numbers are.
_INDEX = re.compile(r"|Unnamed: ?0(\.\d)?|__index_level_\d__|\.\.\.1|rownames")
#: These may head a count of the rows, or else a measurement.
_COUNTER = re.compile(
    r"(?i)((row|line|obs|observation|record|case|entry|serial|sample|s|sl|sr|lfd)[\W_]*)?"
    r"(index|no|nr|num|number|#)\.?|row|line|obs|observation|record|case|entry|serial|level_0"
)


def learn_feature(table: Table, name: str, targets: Values, *, keep: bool) -> Feature | str:
    """Return the encoding of a column, or the reason why it is of no use.

    Args:
        targets: The rows' standardised targets, `(rows, k)`.
        keep: Do not take it for an identifier.
    """
    column, heading = table.raw(name), table.headings[table.position(name)].strip()
    if not heading and 2 * (table.column(name) != "").sum() < len(table) and not keep:
        return "it has no heading and few cells, as a note has; --keep uses it anyway"
    if column.dtype == pl.Categorical:
        return learn_labels(table, name, targets, keep)
    if dates.holds_dates(table, name):
        return _learn_dates(table, name)
    if numbers.holds_numbers(table, name):
        try:
            values, number_format = numbers.read(table, name)
        except InputError:
            if _IDENTIFIER.search(name):
                return learn_labels(table, name, targets, keep)
            raise
        present = values[~np.isnan(values)]
        if not keep and (present % 1 == 0).all():
            is_index = _INDEX.fullmatch(heading) and (heading or table.position(name) == 0)
            if is_index or (_COUNTER.fullmatch(heading) and _counts_rows(values)):
                return "it only counts the rows; --keep uses it anyway"
            if _IDENTIFIER.search(name) or _has_leading_zeros(column):
                return learn_labels(table, name, targets, keep)
        if present.min() == present.max() and len(present) == len(values):
            return "it has one value"
        is_boolean = False
    elif labels.are_truths(text := table.column(name)):
        values, number_format, is_boolean = labels.truth_values(text), numbers.NumberFormat(), True
    else:
        return learn_labels(table, name, targets, keep)
    scale = features.Standardiser.of(values)
    return NumberFeature(name=name, scale=scale, number_format=number_format, is_boolean=is_boolean)


def _learn_dates(table: Table, name: str) -> DateFeature | str:
    """Encode dates, with each cycle that they nearly span and have several phases of."""
    days, (order, utc_offset, _) = dates.read(table, name)
    present = days[~np.isnan(days)]
    if np.ptp(present) == 0 and len(present) == len(days):
        return "it has one value"
    month, weekday, quarter_hour = present // 30.437 % 12, present // 1 % 7, present % 1 * 96 // 1
    phases = {"year": month, "week": weekday, "day": quarter_hour}
    # A cycle that has not come round again only repeats the time itself. Months have no weekday.
    is_daily = np.diff(np.unique(present // 1)).min(initial=28) < 28
    cycles = tuple(
        cycle
        for cycle, period in features.PERIODS.items()
        if np.ptp(present) > 0.9 * period
        and len(np.unique(phases[cycle])) > 2
        and (cycle != "week" or is_daily)
    )
    scale = features.Standardiser.of(days)
    return DateFeature(name=name, scale=scale, order=order, cycles=cycles, utc_offset=utc_offset)


def learn_labels(table: Table, name: str, targets: Values, keep: bool) -> CategoryFeature | str:
    """Encode the labels, unless the column is names or free text.

    A label that occurs once is kept only where such labels are usual, and then as a hash. New
    labels are expected later if over 5% of the rows have one of their own.
    """
    keys = labels.grouped(table, name, targets).alias("key")
    counts = keys.value_counts().sort(["count", "key"], descending=[True, False])
    if len(counts) == 1:
        return "it has one value, letter case aside" if keys[0] else "it is empty"
    repeated = counts.filter(pl.col("count") > 1)
    filled, singles = keys.filter(keys != ""), len(counts) - len(repeated)
    if not len(repeated) or (
        not keep and len(counts) > _MIN_CATEGORIES and singles > len(filled) / 2
    ):
        if (filled.head(1000).str.count_matches(" ") >= 5).sum() > min(1000, len(filled)) / 2:
            return "it is free text"
        advice = "; --keep uses it anyway" if numbers.holds_numbers(table, name) else ""
        return f"most of its values differ, as names and identifiers do{advice}"
    is_declared, first = table.raw(name).dtype == pl.Categorical, keys.is_first_distinct()
    text = table.column(name).filter(first)
    spelled = counts["key"].replace_strict(
        keys.filter(first), text if is_declared else text.str.strip_chars(), return_dtype=pl.String
    )
    known = counts.with_columns(spelling=spelled.set(counts["key"] == "", ""))
    most = min(_MAX_CATEGORIES, max(_MIN_CATEGORIES, len(keys) // _ROWS_PER_CATEGORY))
    expects_new = singles > 0.05 * len(keys)
    is_personal = _may_be_people(name, known.head(len(repeated)))
    if len(counts) >= MANY_LABELS and (is_personal or expects_new):
        is_personal = is_personal or singles > 0
    else:
        known = known.head(len(repeated))
    feature = CategoryFeature(
        name=name,
        categories=tuple(labels.known_keys(known["spelling"].to_list(), exact=is_declared)),
        spellings=tuple(known["spelling"]),
        expects_new=expects_new,
        is_declared=is_declared,
        indicators=min(most, len(repeated)),
    )
    return _hashed(feature, counts) if is_personal else feature


def _may_be_people(name: str, known: pl.DataFrame) -> bool:
    """Tell whether labels with so many rows each may be people's, by their number or their look."""
    known = known.filter(pl.col("key") != "")
    spellings, rows = known["spelling"], known["count"].to_numpy()
    if not len(rows):
        return False
    is_rare, is_named = rows < ANONYMOUS_ROWS, _PERSONAL.search(name)
    is_like_name = spellings.str.contains(
        r"^\p{Lu}\p{Ll}+[,.]? \p{Lu}|^\d+ \p{L}+ \p{L}"
    ).to_numpy()
    are_small = len(rows) > 8 and np.median(rows) < (10 if is_named else 2) * ANONYMOUS_ROWS
    are_rare = is_rare.sum() >= (1 if is_named else 4) or (is_rare & is_like_name).sum() >= 2
    return bool(are_small or are_rare or spellings.str.contains(r"\w@\w").any())


def _hashed(feature: CategoryFeature, counts: pl.DataFrame) -> CategoryFeature:
    """Replace the labels by their hashes, in an order that says nothing of the alphabet.

    The salt comes from the whole column, so that it differs between tables and a fit repeats.
    """
    salt = hashlib.sha256(repr((feature.name, counts.rows())).encode()).hexdigest()[:32]
    pairs = zip(feature.categories, feature.spellings, strict=True)
    hashes = [(labels.hashed(salt, key), labels.hashed(salt, text)) for key, text in pairs]
    ranked = sorted(zip(-counts["count"].cast(pl.Int64), hashes, strict=False))
    categories, spellings = zip(*(pair for _, pair in ranked), strict=True)
    return replace(feature, categories=categories, spellings=spellings, salt=salt)


def _counts_rows(values: Values) -> bool:
    """Tell whether the values all differ and nearly fill their range, in whatever order."""
    return len(np.unique(values)) == len(values) and bool(len(values) > 0.7 * np.ptp(values))


def _has_leading_zeros(column: pl.Series) -> bool:
    """Tell whether cells have leading zeros, as postcodes and article numbers do.

    Two digits do not count, since they are more often a month or an hour.
    """
    return column.dtype == pl.String and column.head(10_000).str.contains(r"^\s*0\d{3,}\s*$").any()
