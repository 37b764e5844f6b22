"""Every table is fitted here, whether by the command, by an estimator or by `fit_table` itself."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dubito.checks import warn_about
from dubito.errors import InputError
from dubito.inference import identity
from dubito.runtime import Run, as_device, digest
from dubito.runtime.run import exclusive
from dubito.tables.encoding import Encoding, Task
from dubito.tables.io.reading import read_table
from dubito.tables.models.recipe import Recipe
from dubito.tables.posterior import TablePosterior
from dubito.tables.preparation import Prepared, prepare
from dubito.tables.roles import Roles
from dubito.tables.table import ReadOptions, Table
from dubito.tables.validation import Rows, fit_rows


class TablePlan(NamedTuple):
    """A plan holds what `fit_table` has read, and what it is about to run."""

    table: Table
    encoding: Encoding
    recipe: Recipe
    notices: list[str]

    @classmethod
    def of(cls, prepared: Prepared, method: str, effort: str) -> "TablePlan":
        rows = len(prepared.observed)
        has_terms = Recipe.has_terms(method, rows)
        encoding = prepared.encoding_for(method, has_terms=has_terms)
        recipe = Recipe.choose(rows, encoding, method, effort)
        return cls(
            prepared.table, encoding, recipe, prepared.notices_for(method, has_terms=has_terms)
        )


def fit_table(
    data: Any,
    target: str,
    *,
    method: str = "auto",
    task: Task | None = None,
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    min: float | None = None,
    max: float | None = None,
    exposure: str | None = None,
    event: str | None = None,
    weight: str | None = None,
    time: str | None = None,
    group: str | None = None,
    independent: bool = False,
    effort: str = "normal",
    seed: int = 0,
    device: str | torch.device = "cpu",
    checkpoint: str | os.PathLike[str] | None = None,
    n_jobs: int | None = None,
    progress: bool | None = None,
    on_start: Callable[[TablePlan], None] | None = None,
    **reading: Any,
) -> TablePosterior:
    """Fit a model to a table, and score it on rows that it has not seen, as `dubito fit` does.

    The default is a small network beside a linear term, effects of labels, and any trend and
    seasons. It predicts class probabilities, or a number's mean and noise. Its weights are sampled
    by MCLMC (Robnik et al. 2023, https://arxiv.org/abs/2212.08549), or
    beyond 20,000 rows by SGHMC (Chen et al. 2014, https://arxiv.org/abs/1402.4102). Each check
    that is not "ok" is also issued as a `TrustWarning`.

    Args:
        data: A file's path, a pandas or polars frame, or a mapping from names to columns.
        target: The name of the column to predict.
        method: One of the names that `dubito fit --method` takes.
        task: "regression", "classification", "count" or "ordinal". None takes text and two-valued
            targets as classes, and finds out what kind any other number is. So does "number", for
            all targets.
        drop: Columns to leave out.
        keep: Columns to use although they look like identifiers.
        min, max: The ends of the target's range. None guesses, and infinity means no end.
        exposure: A column that multiplies a count's mean, such as the years at risk.
        event: A column that is false where the target is only known to be larger.
        weight: A column that multiplies each row's log-likelihood and scores.
        time: A column of dates or numbers, if the rows to predict lie in the future.
        group: A column of labels, if the rows to predict may belong to new groups.
        independent: The rows have neither. Otherwise the fit finds out what is not given.
        effort: "quick" takes a quarter of the steps, and "thorough" four times as many.
        seed, checkpoint, n_jobs, progress: As for `fit`.
        device: Where the networks run. They are so small that the CPU is usually faster.
        on_start: Is called once before the long work, with a plan whose `notices` are complete.
        reading: `header`, `separator`, `decimal`, `dates`, `encoding` or `sheet`, where a file
            leaves them open. They mean what the command's flags do.

    Returns:
        A model with `scores`, `checks` and `notices`.

    >>> area = [30, 45, 50, 62, 70, 81, 95, 120]
    >>> rent = [610, 890, 1020, 1230, 1410, 1600, 1920, 2390]
    >>> model = db.fit_table({"area": area, "rent": rent}, "rent", method="linear")
    >>> round(model.predict({"area": [100]}).mean.item(), -2)
    2000.0
    """
    run, place = Run.start(seed, n_jobs, progress), as_device(device)
    if not isinstance(target, str):
        raise InputError(f"target is of type {type(target).__name__}. Give the name of a column.")
    if unknown := sorted(reading.keys() - vars(ReadOptions())):
        raise InputError(f"fit_table has no option {unknown[0]!r}.")
    roles = Roles(
        task=task,
        drop=drop,
        keep=keep,
        time=time,
        group=group,
        independent=independent,
        min=min,
        max=max,
        exposure=exposure,
        event=event,
        weight=weight,
    )
    Recipe.resolved(method, 0)
    prepared = prepare(read_table(data, [target], ReadOptions(**reading)), target, roles)
    plan = TablePlan.of(prepared, method, effort)
    if on_start is not None:
        on_start(plan)
    _, encoding, recipe, notices = plan
    rows = Rows.of(prepared, encoding, recipe, run)
    del prepared, plan, _  # The table's text takes far more room than its numbers.
    with exclusive(checkpoint):
        if checkpoint is not None:
            data = digest(
                [
                    rows.values.nan_to_num(1e300),
                    rows.observed.targets,
                    *rows.observed.beside,
                    rows.repeats,
                ]
            )
            parts = {"data": data, "settings": repr((recipe, roles))}
            run = identity.checkpointed(run, checkpoint, parts, place)
        model = replace(fit_rows(rows, recipe, run, place), notices=notices)
    warn_about(model.checks)
    return model
