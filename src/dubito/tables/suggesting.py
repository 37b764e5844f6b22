"""This module chooses the rows of a table that are most worth labelling or trying next."""

from dataclasses import dataclass
from typing import Any, Literal

import polars as pl
from torch import Tensor

from dubito import decisions
from dubito.decisions.choosing import Rule, Suggestions, tournament
from dubito.decisions.objective import SearchObjective
from dubito.tables import answers
from dubito.tables.posterior import TablePosterior
from dubito.tables.questions import class_index
from dubito.tables.table import Table


@dataclass(frozen=True)
class SuggestionRequest:
    """A request holds the options of `dubito suggest`, with any pending runs as their values."""

    count: int
    goal: Literal["learn", "max", "min"]
    rule: Rule
    best: float | None
    label: str | None
    pending: Tensor | None
    seed: int

    def within(self, posterior: TablePosterior, bounds: Any) -> Table:
        """Return the rows that a search finds, each with its rank, score and prediction."""
        values, scores = self._choose(posterior, None, self.best, bounds)
        return self._answered(posterior, posterior.read(posterior.as_frame(values)), scores)

    def among(self, posterior: TablePosterior, table: Table) -> Table:
        """Return the chosen rows of a table, each with its rank, score and prediction."""
        values, best = posterior.encoding.values(table), self.best
        # Every round of the tournament must measure improvement against the same value.
        if best is None and self.goal != "learn" and self.rule == "improvement":
            objective = SearchObjective.of(posterior, self.goal, self._label(posterior), None, None)
            pieces = posterior.predict_pieces(values, values)
            best = objective.sign * max(objective.to_beat(posterior, p) for p, _ in pieces)
        rows, scores = tournament(
            lambda rows: self._choose(posterior, values[rows], best), len(table), self.count
        )
        return self._answered(posterior, table.rows(rows.numpy()), scores)

    def _choose(
        self,
        posterior: TablePosterior,
        values: Tensor | None,
        best: float | None,
        bounds: Any = None,
    ) -> Suggestions:
        shared: dict[str, Any] = {"bounds": bounds, "pending": self.pending, "seed": self.seed}
        if self.goal == "learn":
            return decisions.to_label(posterior, values, self.count, **shared)
        shared |= {"best": best, "rule": self.rule, "label": self._label(posterior)}
        return decisions.to_try(posterior, values, self.count, goal=self.goal, **shared)

    def _label(self, posterior: TablePosterior) -> int | None:
        if posterior.classes is None and self.label is None:
            return None
        return class_index(posterior.classes, self.label, "--label")

    def _answered(self, posterior: TablePosterior, chosen: Table, scores: Tensor) -> Table:
        name = "drawn" if self.rule == "thompson" else "improvement"
        added = {"rank": pl.int_range(1, len(chosen) + 1, eager=True)}
        added["information" if self.goal == "learn" else name] = answers.rounded(scores)
        added |= answers.added_columns(posterior.predict(chosen), posterior.encoding)
        added["unfamiliar"] = pl.Series(posterior.unfamiliar(chosen).numpy())
        return answers.beside(chosen, pl.DataFrame(added))
