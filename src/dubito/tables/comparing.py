"""This module compares several methods on one table, with the same folds."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dubito.comparison.ranking import Comparison, MethodResult, attempt, ranked
from dubito.posterior.stacked import StackedPosterior
from dubito.runtime import Run
from dubito.tables.encoding import ClassOutcome, Encoding
from dubito.tables.fitting import TablePlan
from dubito.tables.models.recipe import EXACT, Recipe
from dubito.tables.posterior import TablePosterior
from dubito.tables.preparation import Prepared
from dubito.tables.validation import Rows, fit_rows


def default_methods(encoding: Encoding) -> list[str]:
    """Return the default, a linear model, and two other networks if the rows are independent."""
    line = "logistic" if isinstance(encoding.outcome, ClassOutcome) else "linear"
    design = encoding.design
    is_independent = design is None or (design.time is None and design.group is None)
    return ["auto", *["ensemble", "laplace"] * is_independent, line]


def compare_table(
    prepared: Prepared, methods: Sequence[str], effort: str, run: Run, device: torch.device
) -> Comparison:
    """Fit each method, and rank them on the rows that all of them held out."""
    tasks = {}
    for method in methods:
        name = Recipe.resolved(method, len(prepared.observed))
        work = functools.partial(_fit, prepared, name, effort, device)
        tasks[name] = functools.partial(attempt, work), replace(run, label=f"{name}: ")
    outcomes = dict(zip(tasks, run.map(list(tasks.values()), device), strict=True))
    models: dict[str, Any] = {n: r.posterior for n, r in outcomes.items() if not isinstance(r, str)}
    # All are judged on one kind of rows, and on a large table some score fewer of them.
    kind = next((model.scored_on for model in models.values()), "")
    scored = {name: model.held_out.scored[kind] for name, model in models.items()}
    shared: Any = min((lines for _, lines in scored.values()), key=len, default=[])
    for name, (values, lines) in scored.items():
        places = np.flatnonzero(np.isin(lines, shared))
        places = places[lines[places].argsort(kind="stable")]
        outcomes[name] = outcomes[name]._replace(values={k: v[places] for k, v in values.items()})  # type: ignore[union-attr]
    # A stack has one encoding. The default's serves plain networks if theirs is its first part.
    networks = [model for name, model in models.items() if name not in EXACT]
    features = networks[-1].encoding.features if networks else ()
    stackable = [model for model in networks if model.encoding.features == features]
    comparison = ranked(outcomes, lambda m: m.inner if any(m is s for s in stackable) else m)
    if not isinstance(stack := comparison.stacked, StackedPosterior):
        return comparison
    used = [next(m for m in stackable if m.inner is member) for member in stack.members]
    stack = replace(stack, columns=[model.encoding.total_width for model in used])
    widest = max(used, key=lambda model: model.encoding.total_width)
    stacked = TablePosterior(
        inner=stack, encoding=widest.encoding, row_filter=widest.row_filter, checks=stack.checks
    )
    return replace(comparison, stacked=stacked)


def _fit(
    prepared: Prepared, method: str, effort: str, device: torch.device, run: Run
) -> MethodResult:
    started, (_, encoding, recipe, _) = time.perf_counter(), TablePlan.of(prepared, method, effort)
    model = fit_rows(Rows.of(prepared, encoding, recipe, run), recipe, run, device)
    assert model.held_out is not None
    return MethodResult(
        model, model.held_out.scored[model.scored_on].values, time.perf_counter() - started
    )
