"""The subcommands that compare, explain and suggest."""

import dataclasses
import functools
import json as json_format
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from dubito.base.files import replacing
from dubito.base.settings import whole_number
from dubito.cli import files
from dubito.cli.options import (
    HERE,
    NO_FLAGS,
    Columns,
    Data,
    Effort,
    Flags,
    MethodName,
    Switch,
    Task,
    Workers,
)
from dubito.errors import InputError

#: Candidates that are weighed against each other at once.
_AT_ONCE = 4000


def compare(
    data: Data,
    /,
    *,
    target: str,
    method: Annotated[tuple[MethodName, ...], Parameter(negative=(), show_default=False)] = (),
    out: Path | None = None,
    task: Task | None = None,
    drop: Columns = (),
    keep: Columns = (),
    effort: Effort = "normal",
    seed: int = 0,
    json: Switch = False,
    workers: Workers = HERE,
    flags: Flags = NO_FLAGS,
) -> None:
    """Fit several methods on the same folds, and rank them by their NLL on unseen rows.

    Args:
        data: A table, as for dubito fit.
        target: The column to predict.
        method: Repeat it for each. By default auto, ensemble, laplace and a linear model.
        out: A model file for the stacked networks, or for the best method if that beats them.
        task: As for dubito fit.
        drop: A column to leave out.
        keep: A column to use although it looks like an identifier.
        effort: As for dubito fit.
        seed: The same seed gives the same result.
        json: Print the result as one JSON object.
    """
    from dubito.cli import printing
    from dubito.tables import comparing
    from dubito.tables.encoding import Encoding
    from dubito.tables.reading import read_table
    from dubito.tables.recipe import EXACT

    if out is not None:
        files.require_room_for_a_model(out, data)
    table = read_table(data, [target], flags.reading())
    learned = functools.cache(
        lambda plain: Encoding.learn(table, target, task, drop, keep, plain=plain)
    )
    encoding, notices = learned(False)
    labelled = encoding.labelled(table)
    if json:
        printing.notes(notices)
    else:
        printing.what_was_read(table, labelled, encoding, notices)
    methods = method or comparing.default_methods(encoding)
    with workers.run(seed) as run:
        found = comparing.compare_table(
            labelled, lambda name: learned(name in EXACT)[0], methods, effort, run
        )
    if json:
        entries = [
            {"method": e.name, **e.scores, "behind": e.behind, "is_tied": e.is_tied}
            | {
                "standard_error": e.standard_error,
                "seconds": e.seconds,
                "doubts": [check.advice for check in e.doubts],
            }
            for e in found.entries
        ]
        stacked = {"weights": found.weights, "stacked_nll": found.stacked_nll}
        print(json_format.dumps({"methods": entries, "failures": found.failures, **stacked}))
    else:
        print(f"\n{found}")
    if out is not None:
        first = found.entries[0]
        stacks = found.stacked_nll is not None and found.stacked_nll < first.scores["nll"]
        (found.stacked if stacks and found.stacked else found.best).save(out)
        printing.note(f"Saved {'the stack' if stacks else first.name} as {out}.")


def report(model: Path, data: Data, /, *, out: Path, flags: Flags = NO_FLAGS) -> None:
    """Write one HTML page on whether to trust a model. Use rows that it was not fitted to.

    Args:
        model: A file written by dubito fit.
        data: A table with the model's input columns and its target.
        out: The HTML file to write.
    """
    from dubito import reporting
    from dubito.tables.reading import read_table

    files.require_room_for_a_page(out, model, data)
    posterior = files.table_model(model)
    reporting.report(posterior, read_table(data, posterior._encoding.names, flags.reading()), out)
    print(f"Wrote {out}.")


def suggest(
    model: Path,
    candidates: Data,
    /,
    *,
    goal: Literal["learn", "max", "min"] = "learn",
    count: int = 10,
    rule: Literal["improvement", "thompson"] = "improvement",
    best: float | None = None,
    label: str | None = None,
    out: Path | None = None,
    seed: int = 0,
    flags: Flags = NO_FLAGS,
) -> None:
    """Write the candidates to label or to try next, the most urgent first.

    Args:
        model: A file written by dubito fit.
        candidates: A table with the model's input columns.
        goal: Learn takes the rows whose targets would teach most; max and min seek the best target.
        count: How many rows.
        rule: For max and min: by expected improvement, or the best under a random draw each.
        best: The value to beat. By default the best prediction, up to the best training value.
        label: For max and min of a class: the one whose chance counts.
        out: As for dubito predict.
        seed: Of the draws for thompson.
    """
    import numpy as np
    import polars as pl
    import torch

    from dubito import decisions
    from dubito.cli import printing
    from dubito.tables import answers, writing
    from dubito.tables.reading import read_table

    whole_number("--count", count, at_least=1)
    if goal == "learn" and (best is not None or label is not None or rule != "improvement"):
        raise InputError("--best, --label and --rule are for --goal max or --goal min.")
    if out is not None:
        files.require_safe_output(out, model, candidates)
        writing.require_format(out)
    posterior = files.table_model(model)
    encoding = posterior._encoding
    place = None if goal == "learn" else _class_place(posterior.classes, label)
    table = encoding.matched(read_table(candidates, encoding.names, flags.reading()))
    posterior = dataclasses.replace(posterior, _encoding=encoding.adapted(table))
    printing.notes(table.notices)
    # One bar for all the heats below.
    if best is None and goal != "learn" and rule == "improvement":
        pieces = posterior._pieces(*posterior._encoded(table))
        means = torch.cat([p.mean if place is None else p.probs[:, place] for p, _ in pieces])
        best = decisions._to_beat(posterior, means, goal)

    def winners(rows: Any) -> Any:
        if goal == "learn":
            return decisions.to_label(posterior, table.rows(rows), count)
        options = {"goal": goal, "best": best, "rule": rule, "label": place, "seed": seed}
        return decisions.to_try(posterior, table.rows(rows), count, **options)  # type: ignore[arg-type]

    rows, size = np.arange(len(table)), max(_AT_ONCE, 4 * count)
    while len(rows) > size:  # The winners of each heat go on to the next round.
        heats = np.array_split(rows, -(-len(rows) // size))
        rows = np.concatenate([heat[winners(heat).rows.numpy()] for heat in heats])
    index, scores = winners(rows)
    chosen = table.rows(rows[index.numpy()])
    name = "information" if goal == "learn" else "drawn" if rule == "thompson" else "improvement"
    added = {"rank": pl.int_range(1, len(chosen) + 1, eager=True), name: answers.rounded(scores)}
    added |= answers.added_columns(posterior.predict(chosen), posterior.classes, 0.95)
    added["unfamiliar"] = pl.Series(posterior.unfamiliar(chosen).numpy())
    output = [answers.beside(chosen, pl.DataFrame(added))]
    if out is None:
        writing.write(output, sys.stdout.buffer, None)
    else:
        with replacing(out) as file:
            writing.write(output, file, out)
    printing.doubts(posterior.checks)


def _class_place(classes: list[str] | None, label: str | None) -> int | None:
    from dubito.tables.table import key_of, listed

    if classes is None:
        if label is not None:
            raise InputError("--label is for a class, and the target is a number.")
        return None
    if label in classes:
        return classes.index(label)
    if label is None or key_of(label) not in (keys := list(map(key_of, classes))):
        raise InputError(f"say whose chance counts, with --label and one of {listed(classes, 12)}.")
    return keys.index(key_of(label))
