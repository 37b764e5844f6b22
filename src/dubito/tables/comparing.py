"""Several methods on one table, with the same folds."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from dubito.base.run import Run
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.ranking import FAILURES, Comparison, Trial, described
from dubito.inference.stacking import Stacked
from dubito.tables.encoding import Encoding
from dubito.tables.fitting import Fitted, fit_table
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
        task = functools.partial(_timed, table, encoding_for(name), name, effort)
        tasks[name] = task, replace(run, label=f"{name}: ")
    outcomes = dict(zip(tasks, run.each(list(tasks.values()), torch.device("cpu")), strict=True))
    fits = {name: one for name, one in outcomes.items() if not isinstance(one, str)}
    failures = {name: one for name, one in outcomes.items() if isinstance(one, str)}
    # All score the last rows of one order, but on a large table some score fewer.
    shared = min((fitted.scored for fitted, _ in fits.values()), default=0)
    trials = {
        name: Trial(
            fitted.posterior,
            {key: values[-shared:] for key, values in fitted.values.items()}
            | {"row": torch.arange(shared).double()},
            seconds,
        )
        for name, (fitted, seconds) in fits.items()
    }
    inners = {name: fitted.posterior._inner for name, (fitted, _) in fits.items()}
    members = {name: inner for name, inner in inners.items() if isinstance(inner, NetworkPosterior)}
    comparison = Comparison.of(trials, failures, list(members))
    if not comparison.weights:
        return comparison
    first = fits[next(iter(members))][0].posterior
    stacked = Stacked.of(members, list(comparison.weights.values()))
    return replace(
        comparison, stacked=TablePosterior.around(stacked, first._encoding, first._sketch)
    )


def _timed(
    table: Table, encoding: Encoding, method: str, effort: str, run: Run
) -> tuple[Fitted, float] | str:
    started = time.perf_counter()
    try:
        fitted = fit_table(
            table, encoding, Recipe.choose(len(table), encoding, method, effort), run
        )
    except FAILURES as error:
        return described(error)
    return fitted, time.perf_counter() - started
