"""This module decides which spellings are one label, and finds a cell's label among known ones."""

import functools
import hashlib
import re
import zlib
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dubito.tables.parsing import cells, numbers
from dubito.tables.table import Table, as_text

#: Spellings of one word are parted if their targets differ with so small a chance of being luck.
_SIGNIFICANCE = 0.001
#: Only so many of the commonest spellings are examined for that, which bounds the time.
_EXAMINED = 1000
#: The keys of so few labels are remembered, since working them out costs a dozen calls of polars.
_FEW = 64


def keys(text: pl.Series, *, exact: bool = False, numeric: bool = False) -> pl.Series:
    """Return one key for all spellings of a label, and "" for a missing one.

    So "Yes." and " yes" are the same label, and so are 1.0 and 1.

    Args:
        exact: Only outer spaces and the spelling of whole numbers and of times do not matter.
        numeric: The labels are numbers or truth values, so a dash or "none" is a missing one.
    """
    if len(text) > _FEW or text.has_nulls():
        return _keys(text, exact, numeric)
    known = _keys_of_few(tuple(sorted(spellings := text.to_list())), exact, numeric)
    return pl.Series(text.name, [known[spelling] for spelling in spellings], pl.String)


@functools.lru_cache(256)
def _keys_of_few(spellings: tuple[str, ...], exact: bool, numeric: bool) -> dict[str, str]:
    text = pl.Series(spellings, dtype=pl.String)
    return dict(zip(spellings, _keys(text, exact, numeric), strict=True))


def _keys(text: pl.Series, exact: bool, numeric: bool) -> pl.Series:
    folded = cells.folded(text)
    key = (text.str.strip_chars() if exact else folded).str.replace(r"^(-?\d+)[.,]0{0,2}$", "${1}")
    key = key.str.replace(r"^'([=+@-])", "${1}")  # Our writer escapes formulas so.
    if exact:  # pandas and polars spell a time differently.
        key = key.str.replace(r"(:\d\d)\.0+", "${1}").str.strip_suffix(" 00:00:00")
    else:
        key = key.str.replace(r"^0+(\d+)$", "${1}")  # Spreadsheets lose leading zeros.
        key = key.str.replace(r"(\p{L}{2})\.$", "${1}").str.replace_all(" +", " ")
    missing = cells.MISSING_NUMBER if numeric else cells.MISSING
    return key.set((folded if exact else key).is_in(missing), "")


def known_keys(spellings: Sequence[str], *, exact: bool = False) -> list[str]:
    """Return the labels' keys. One that would pass for another, or a gap, is its spelling."""
    text = pl.Series(spellings, dtype=pl.String)
    key = keys(text, exact=exact)
    return text.zip_with(key.is_duplicated() | (key == ""), key).to_list()


def codes(
    column: pl.Series,
    spellings: Sequence[str],
    label_keys: Sequence[str],
    *,
    exact: bool = False,
    numeric: bool = False,
    salt: str | None = None,
) -> NDArray[np.int64]:
    """Return each cell's index among some labels, or -1. Its own spelling counts before its key.

    Args:
        exact, numeric: As for `keys`.
        salt: The spellings and the keys are hashed with this.
    """
    text = as_text(column)
    distinct = text.unique()

    def among(forms: pl.Series, known: Sequence[str]) -> pl.Series:
        forms = (
            forms if salt is None else pl.Series([hashed(salt, f) for f in forms], dtype=pl.String)
        )
        index = {form: code for code, form in enumerate(known)}
        return forms.replace_strict(index, default=None, return_dtype=pl.Int64)

    code = among(distinct, spellings)
    if code.has_nulls():
        key = keys(distinct, exact=exact, numeric=numeric)
        code = code.fill_null(among(distinct.str.strip_chars(), spellings))
        code = code.fill_null(among(key, label_keys))
        if cells.has_truths(k.lower() for k in label_keys):
            truths = [cells.TRUTHS.get(k.lower(), k) for k in label_keys]
            code = code.fill_null(among(key.str.to_lowercase().replace(cells.TRUTHS), truths))
    code = text.replace_strict(distinct, code.fill_null(-1), return_dtype=pl.Int64)
    return code.to_numpy(writable=True)


def checksums(column: pl.Series) -> NDArray[np.int64]:
    """Return a number below 2²⁴ for each cell, which all spellings of its label share."""
    text = as_text(column)
    distinct = text.unique()
    sums = [zlib.crc32(key.encode()) % 2**24 for key in keys(distinct)]
    return text.replace_strict(distinct, sums, return_dtype=pl.Int64).to_numpy()


def hashed(salt: str, label: str) -> str:
    """Return the SHA-256 of the salt followed by the label, in hexadecimal. A gap stays empty."""
    return label and hashlib.sha256((salt + label).encode()).hexdigest()


def are_truths(text: pl.Series) -> bool:
    """Tell whether the cells are true and false, with no third answer such as "unknown"."""
    if len(spellings := text.unique()) > _EXAMINED:
        return False
    words = set(keys(spellings, numeric=True)) - {""}
    is_binary = cells.has_truths(words) and words <= cells.TRUTHS.keys()
    return is_binary and not keys(spellings).is_in(["unknown", "none"]).any()


def are_numeric(text: pl.Series) -> bool:
    """Tell whether all labels are numbers or truth values, among which more words mean a gap."""
    if cells.has_truths(answers := set(keys(text.unique()))) and "unknown" in answers:
        return False
    key = keys(text.unique(), numeric=True)
    return are_truths(text) or not key.filter(key != "").cast(pl.Float64, strict=False).has_nulls()


def truth_values(text: pl.Series) -> NDArray[np.float64]:
    """Return 1 and 0 for true and false, NaN for a gap, and -1 for anything else."""
    distinct = text.unique()
    meanings = {word: float(key) for word, key in cells.TRUTHS.items()} | {"": np.nan}
    values = keys(distinct, numeric=True).replace_strict(meanings, default=-1.0)
    return text.replace_strict(distinct, values, return_dtype=pl.Float64).to_numpy()


def grouped(table: Table, name: str, targets: NDArray[np.float64] | None) -> pl.Series:
    """Return a key for each cell of a training column, which the cells of one label share.

    A gap has "". Declared categories stay as they are. In text, spellings with one key are one
    label, unless there are signs that their difference is meant.

    Args:
        targets: The rows' standardised targets `(rows, k)`, or None if this column is the target.
    """
    if table.raw(name).dtype == pl.Categorical:
        return table.column(name)
    text = table.column(name).str.strip_chars()
    counts = text.alias("spelling").value_counts()
    key = keys(counts["spelling"], numeric=targets is None and are_numeric(counts["spelling"]))
    are_answers = key.n_unique() < _EXAMINED and cells.has_truths(key)
    counts = counts.with_columns(key=key.replace(cells.TRUTHS) if are_answers else key)
    meant = [] if are_answers else _meant_gap_words(table, counts, is_target=targets is None)
    varied = counts.filter(pl.len().over("key") > 1, pl.col("key") != "")
    varied = varied.filter(~pl.col("key").is_in(["0", "1"])) if are_answers else varied
    groups = varied.sort("count", "spelling", descending=True).head(_EXAMINED).partition_by("key")
    for group in groups:
        spellings = group["spelling"].to_list()
        if _are_codes(group, is_alone=len(groups) == 1) or (
            targets is not None and _targets_differ(text, spellings, targets, len(groups))
        ):
            meant += spellings
    key = counts["spelling"].zip_with(counts["spelling"].is_in(meant), counts["key"])
    return text.replace_strict(counts["spelling"], key, return_dtype=pl.String)


def _meant_gap_words(table: Table, counts: pl.DataFrame, *, is_target: bool) -> list[str]:
    """Return "NA" or "Na" if it is a label here, as it is among EU and AS, or among K and Ca.

    It is one if most others are codes like it, or for a target, if it is about as common as they.
    It is none if the table also has it among numbers.
    """
    others, meant = counts.filter(pl.col("key") != ""), []
    if not len(others) or are_numeric(others["spelling"]):
        return []
    for word, fellow in (("NA", r"^\p{Lu}{2}$"), ("Na", r"^\p{Lu}\p{Ll}?$")):
        if count := counts.filter(pl.col("spelling") == word)["count"].sum():
            fellows = others["spelling"].filter(others["spelling"].str.contains(fellow))
            is_code = 2 * len(fellows) >= len(others) and (fellows.str.len_chars() == 2).any()
            is_common = is_target and 2 * count >= others["count"].sum() / others["key"].n_unique()
            if (is_code or (is_common and count > 2)) and not _marks_missing_numbers(table, word):
                meant.append(word)
    return meant


def _marks_missing_numbers(table: Table, word: str) -> bool:
    names = (n for n in table.names if table.raw(n).dtype == pl.String and word in table.raw(n))
    return any(numbers.holds_numbers(table, name) for name in names)


def _are_codes(group: pl.DataFrame, *, is_alone: bool) -> bool:
    """Tell whether spellings differ as 07 and 7 do, or AaBb and AABB, or mW and MW.

    A short label counts only if it `is_alone` in varying, since a careless typist varies them all.
    """
    if len({len(digits[0]) for s in group["spelling"] if (digits := re.match(r"\d+\b", s))}) > 1:
        return True
    recurring = group.filter(pl.col("count") > max(1, group["count"].sum() / 20))["spelling"]
    words = [word for word in recurring if word.isalpha()]
    if len(words) < 2 or len(words[0]) > 8:
        return False
    irregular = [word for word in words if word not in (word.lower(), word.upper(), word.title())]
    is_short = is_alone and len(words[0]) <= 2
    return is_short or len(irregular) > (len(words[0]) > 4)


def _targets_differ(
    text: pl.Series, spellings: list[str], targets: NDArray[np.float64], tests: int
) -> bool:
    """Tell by an analysis of variance whether the spellings have different targets."""
    from scipy.special import fdtrc

    rows = np.flatnonzero(text.is_in(spellings).to_numpy())
    member = text.gather(rows).replace_strict(spellings, range(len(spellings))).to_numpy()
    sizes, values = np.bincount(member), targets[rows] - targets[rows].mean(0)
    between = np.array([(np.bincount(member, column) ** 2 / sizes).sum() for column in values.T])
    within = np.maximum(np.square(values).sum(0) - between, 1e-9)
    freedom = len(sizes) - 1, len(rows) - len(sizes)
    if not freedom[1]:
        return False
    chance = fdtrc(*freedom, (between / freedom[0]) / (within / freedom[1])).min()
    return bool(chance * tests * targets.shape[1] < _SIGNIFICANCE)
