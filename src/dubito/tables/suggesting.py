"""This module chooses the rows of a table that are most worth labelling or trying next."""

from typing import Literal

import polars as pl
import torch
from torch import Tensor

from dubito import decisions
from dubito.decisions import Rule, Suggestions
from dubito.errors import InputError
from dubito.tables import answers
from dubito.tables.posterior import TablePosterior
from dubito.tables.table import Table, key_of, listed


def suggest(
    posterior: TablePosterior,
    table: Table,
    count: int,
    goal: Literal["learn", "max", "min"],
    rule: Rule,
    best: float | None,
    label: str | None,
    seed: int,
) -> Table:
    """Return the chosen rows, each with its rank, score and prediction."""
    index = None if goal == "learn" else _class_index(posterior.classes, label)
    # Every round of the tournament must measure improvement against the same value.
    if best is None and goal != "learn" and rule == "improvement":
        values = posterior.encoding.values(table)
        pieces = posterior.predict_pieces(values, values)
        means = torch.cat([p.mean if index is None else p.probs[:, index] for p, _ in pieces])
        best = decisions.value_to_beat(posterior, means, goal)

    def choose(rows: Tensor) -> Suggestions:
        candidates = table.rows(rows.cpu().numpy())
        if goal == "learn":
            return decisions.to_label(posterior, candidates, count)
        return decisions.to_try(
            posterior, candidates, count, goal=goal, best=best, rule=rule, label=index, seed=seed
        )

    rows, scores = decisions.tournament(choose, len(table), count)
    chosen = table.rows(rows.cpu().numpy())
    name = "information" if goal == "learn" else "drawn" if rule == "thompson" else "improvement"
    added = {"rank": pl.int_range(1, len(chosen) + 1, eager=True), name: answers.rounded(scores)}
    added |= answers.added_columns(posterior.predict(chosen), posterior.encoding, 0.95)
    added["unfamiliar"] = pl.Series(posterior.unfamiliar(chosen).numpy())
    return answers.beside(chosen, pl.DataFrame(added))


def _class_index(classes: list[str] | None, label: str | None) -> int | None:
    """Return the index of the class that `--label` names, or None for a numeric target."""
    if classes is None:
        if label is not None:
            raise InputError("--label is for a class, and the target is a number.")
        return None
    if label in classes:
        return classes.index(label)
    if label is None or key_of(label) not in (keys := list(map(key_of, classes))):
        raise InputError(f"say whose chance counts, with --label and one of {listed(classes, 12)}.")
    return keys.index(key_of(label))
