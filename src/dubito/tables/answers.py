"""This module makes the columns that `dubito predict` adds to a table, and its totals."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from dubito.predictive import Predictive
from dubito.tables import totals
from dubito.tables.encoding import CategoryFeature, ClassOutcome, Encoding, GradeOutcome
from dubito.tables.parsing import labels
from dubito.tables.questions import Questions
from dubito.tables.table import Table, as_text

if TYPE_CHECKING:
    from dubito.tables.posterior import TablePosterior

#: A power of ten that rounded any smaller number would underflow.
_LEAST_ROUNDED = 1e-290
_USUAL = Questions()


def with_predictions(posterior: "TablePosterior", table: Table, questions: Questions) -> Table:
    """Return the table with predictions. Its last column says which rows are unfamiliar."""
    encoding, values = posterior.encoding, posterior.encoding.values(table)
    unfamiliar = encoding.unfamiliar(values, posterior.placement.dtype)
    parts = [
        pl.DataFrame(added_columns(p, encoding, questions) | {"unfamiliar": _series(mask)})
        for p, mask in posterior.predict_pieces(values, unfamiliar)
    ]
    return beside(table, pl.concat(parts))


def summed(
    posterior: "TablePosterior",
    tables: Iterable[Table],
    questions: Questions,
    progress: Callable[[int], None] = lambda rows: None,
) -> tuple[Table, Tensor]:
    """Return a row for each total, and the place of the first of the rows that it sums.

    The last column counts the unfamiliar rows in each.
    """
    encoding, pieces, cells = posterior.encoding, [], []
    for table in tables:
        pieces.append(encoding.values(table))
        cells.append(
            pl.DataFrame([table.raw(name) for name in dict.fromkeys(map(table.find, questions.by))])
        )
    values, keys = torch.cat(pieces), pl.concat(cells)
    headings = tuple(table.headings[int(column)] for column in keys.columns)
    groups, firsts = _groups(encoding, values, keys, headings)
    mean, samples = totals.sums(posterior, values, groups, questions.positive, progress)
    ordered, sd, tail = samples.sort(0).values, samples.std(0), (1 - questions.level) / 2
    ends = {"lower": tail, "upper": 1 - tail} | {f"q_{q:.10g}": q for q in questions.quantiles}
    columns = {"rows": _series(groups.bincount()), "prediction": rounded(mean, sd)}
    for name, level in ends.items():
        columns[name] = rounded(ordered[min(len(ordered) - 1, int(level * len(ordered)))], sd)
    if questions.above is not None:
        columns["p_above"] = rounded((samples > questions.above).double().mean(0))
    unfamiliar = encoding.unfamiliar(values, posterior.placement.dtype)
    columns |= {"sd": rounded(sd), "unfamiliar": _series(groups.bincount(unfamiliar).long())}
    named = [column.gather(firsts.numpy()).alias(str(i)) for i, column in enumerate(keys)]
    start = replace(table, headings=headings, cells=pl.DataFrame(named), lines=firsts.numpy())
    return beside(start, pl.DataFrame(columns)), firsts


def _groups(
    encoding: Encoding, values: Tensor, keys: pl.DataFrame, headings: tuple[str, ...]
) -> tuple[Tensor, Tensor]:
    """Return each row's group, numbered as they first occur, and each group's first row.

    Spellings that the model takes for one label are one group.
    """
    codes, features = [np.zeros(len(values))], {f.name: i for i, f in enumerate(encoding.features)}
    for column, heading in zip(keys, headings, strict=True):
        index = features.get(heading.strip())
        text = labels.keys(as_text(column), exact=True).rank("dense").to_numpy().astype(float)
        if index is not None and isinstance(encoding.features[index], CategoryFeature):
            text = np.where(values[:, index] >= 0, -1 - values[:, index].numpy(), text)
        codes.append(text)
    _, firsts, groups = np.unique(np.stack(codes, 1), True, True, axis=0)
    return torch.from_numpy(firsts.argsort().argsort()[groups]), torch.from_numpy(np.sort(firsts))


def as_frame(answered: Table, own_columns: int, source: Any, rows: Any = slice(None)) -> Any:
    """Return answers as a frame. For pandas, the user's own columns and index stay as they were.

    Args:
        own_columns: So many of the first columns are the user's.
        rows: The places of the source's rows that the answers stand beside.
    """
    frame = pl.DataFrame([c.alias(n) for n, c in zip(answered.names, answered.cells, strict=True)])
    added = frame[:, own_columns:]
    names = answered.headings[:own_columns]
    if hasattr(source, "iloc"):
        kept = source.iloc[rows, [list(map(str, source.columns)).index(name) for name in names]]
        kept = kept if isinstance(rows, slice) else kept.reset_index(drop=True)
        return kept.assign(**{column.name: column.to_numpy() for column in added})
    if isinstance(source, pl.DataFrame) and names:
        return pl.DataFrame([source.get_column(name)[rows] for name in names]).hstack(added)
    return frame


def beside(table: Table, added: pl.DataFrame) -> Table:
    """Append the added columns to the table, renaming any whose name is taken."""
    headings = (*table.headings, *(_unused_name(name, table.names) for name in added.columns))
    columns = [column.alias(str(len(table.names) + i)) for i, column in enumerate(added)]
    return replace(table, headings=headings, cells=pl.DataFrame([*table.cells, *columns]))


def added_columns(
    p: Predictive, encoding: Encoding, questions: Questions = _USUAL
) -> dict[str, pl.Series]:
    """Return a prediction's columns by name."""
    if isinstance(outcome := encoding.outcome, ClassOutcome):
        classes, decided = pl.Series(outcome.classes), {}
        if (threshold := questions.threshold) is not None:
            # The positive class wins if it passes the threshold, and otherwise the likeliest other.
            votes, chance = p.probs.clone(), p.probs[:, questions.positive]
            votes[:, questions.positive] = torch.where(chance > threshold, 2.0, -1.0)
            decided["decision"] = classes.gather(_series(votes.argmax(-1)))
        return {
            "prediction": classes.gather(_series(p.probs.argmax(-1))),
            **decided,
            **{f"p_{label}": rounded(p.probs[:, i]) for i, label in enumerate(classes)},
            "entropy": rounded(p.entropy),
            "epistemic": rounded(p.epistemic),
        }
    lower, upper = p.interval(questions.level)
    grades = outcome.grades if isinstance(outcome, GradeOutcome) else ()
    chances = {f"p_{g:g}": rounded(p.log_prob(torch.full_like(lower, g)).exp()) for g in grades}
    if questions.above is not None:
        chances["p_above"] = rounded((1 - p.cdf(questions.above)).clamp(0, 1))
    levels = {} if encoding.event is None else {"median": 0.5}
    levels |= {f"q_{level:.10g}": level for level in questions.quantiles}
    ends = {"prediction": p.mean, "lower": lower, "upper": upper}
    ends |= zip(levels, p.quantile(list(levels.values())), strict=True) if levels else ()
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
