"""Several methods on one table, with the same folds."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dubito.base.run import Run
from dubito.inference.ranking import Comparison, Trial, attempt, ranked
from dubito.tables.encoding import Encoding
from dubito.tables.fitting import fit_table
from dubito.tables.outcomes import NumberOutcome
from dubito.tables.posterior import TablePosterior
from dubito.tables.recipe import Recipe
from dubito.tables.table import Table


def default_methods(encoding: Encoding) -> list[str]:
    is_number = isinstance(encoding.outcome, NumberOutcome)
    return ["auto", "ensemble", "laplace", "linear" if is_number else "logistic"]


def compare_table(
    table: Table,
    encoding_for: Callable[[str], Encoding],
    methods: Sequence[str],
    effort: str,
    run: Run,
) -> Comparison:
    """`table` has only rows with a target."""
    tasks = {}
    for name in methods:
        name = Recipe.resolved(name, len(table))
        task = functools.partial(_trial, table, encoding_for(name), name, effort)
        tasks[name] = task, replace(run, label=f"{name}: ")
    outcomes = dict(zip(tasks, run.each(list(tasks.values()), torch.device("cpu")), strict=True))
    # All score the last rows of one order, but on a large table some score fewer.
    trials = {name: one for name, one in outcomes.items() if isinstance(one, Trial)}
    shared = min((len(trial.values["nll"]) for trial in trials.values()), default=0)
    for name, trial in trials.items():
        values = {key: own[-shared:] for key, own in trial.values.items()}
        outcomes[name] = trial._replace(values=values | {"row": torch.arange(shared).double()})
    comparison = ranked(outcomes, lambda posterior: posterior._inner)
    if comparison.stacked is None:
        return comparison
    first: Any = trials[next(iter(comparison.weights))].posterior
    stacked = TablePosterior._around(comparison.stacked, first._encoding, first._sketch)
    return replace(comparison, stacked=stacked)


def _trial(table: Table, encoding: Encoding, method: str, effort: str, run: Run) -> Trial | str:
    def work() -> Trial:
        started, recipe = time.perf_counter(), Recipe.choose(len(table), encoding, method, effort)
        fitted = fit_table(table, encoding, recipe, run)
        return Trial(fitted.posterior, fitted.values, time.perf_counter() - started)

    return attempt(work)
