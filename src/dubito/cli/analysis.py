"""These subcommands compare, explain and suggest."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from dubito.cli import files, options
from dubito.cli.options import HERE, NO_FLAGS, Columns, DataPath, ReadingFlags, Switch, Workers
from dubito.errors import InputError
from dubito.settings import whole_number
from dubito.storage.files import replacing

if TYPE_CHECKING:
    from dubito.tables.encoding import Encoding


def compare(
    data: DataPath,
    /,
    *,
    target: str,
    method: options.MethodNames = (),
    out: Path | None = None,
    task: options.TaskName | None = None,
    drop: Columns = (),
    keep: Columns = (),
    effort: options.Effort = "normal",
    seed: int = 0,
    device: str = "cpu",
    json: Switch = False,
    kind: options.TargetFlags = options.ANY_KIND,
    dependence: options.Dependence = options.UNKNOWN,
    workers: Workers = HERE,
    flags: ReadingFlags = NO_FLAGS,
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
        device: As for dubito fit.
        json: Print the result as one JSON object.
    """
    from dubito.cli import printing
    from dubito.runtime import Run, as_device
    from dubito.tables import comparing
    from dubito.tables.io.reading import read_table
    from dubito.tables.preparation import prepare
    from dubito.tables.roles import Roles

    if out is not None:
        files.require_room_for_a_model(out, data)
    whole_number("--seed", seed, at_least=0)
    place = as_device(device)
    roles = Roles(task=task, drop=drop, keep=keep, **asdict(kind), **asdict(dependence))
    prepared = prepare(read_table(data, [target], flags.options()), target, roles)
    if json:
        printing.notes(prepared.notices)
    else:
        printing.what_was_read(prepared.table, prepared.encoding, prepared.notices)
    methods = method or comparing.default_methods(prepared.encoding)
    with workers.connected():
        run = Run.start(seed, workers.jobs, None)
        ranking = comparing.compare_table(prepared, methods, effort, run, place)
    if json:
        entries = [
            {"method": e.name, **e.scores, "behind": e.behind, "is_tied": e.is_tied}
            | {"standard_error": e.standard_error, "seconds": e.seconds}
            | {"doubts": [check.advice for check in e.doubts]}
            for e in ranking.entries
        ]
        stacked = {"weights": ranking.weights, "stacked_nll": ranking.stacked_nll}
        print(dumps({"methods": entries, "failures": ranking.failures, **stacked}))
    else:
        print(f"\n{ranking}")
    if out is not None:
        files.require_room_for_a_model(out, data)  # A file may have appeared meanwhile.
        first = ranking.entries[0]
        stacks = ranking.stacked_nll is not None and ranking.stacked_nll < first.scores["nll"]
        (ranking.stacked if stacks and ranking.stacked else ranking.best).save(out)
        printing.note(f"Saved {'the stack' if stacks else first.name} as {out}.")


def report(
    model: Path,
    data: DataPath,
    /,
    *,
    out: Path,
    device: str = "cpu",
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Write one HTML page on whether to trust a model. Use rows that it was not fitted to.

    Args:
        model: A file written by dubito fit.
        data: A table with the model's input columns and its target.
        out: The HTML file to write.
        device: Such as cuda.
    """
    from dubito.cli import printing
    from dubito.reporting import page

    files.require_room_for_a_page(out, model, data)
    posterior = files.table_model(model, device)
    with printing.warnings_as_notes():
        page.report(posterior, posterior.read(data, flags.options()), out)
    print(f"Wrote {out}.")


def suggest(
    model: Path,
    candidates: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    goal: Literal["learn", "max", "min"] = "learn",
    count: int = 10,
    bounds: Columns = (),
    pending: Path | None = None,
    rule: Literal["improvement", "thompson"] = "improvement",
    best: float | None = None,
    label: str | None = None,
    out: Path | None = None,
    seed: int = 0,
    device: str = "cpu",
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Write the rows to label or to try next, the most urgent first.

    Args:
        model: A file written by dubito fit.
        candidates: A table with the model's input columns. Without one, it searches for rows.
        goal: Learn takes the rows whose targets would teach most; max and min seek the best target.
        count: How many rows.
        bounds: For a search: COLUMN=LOW:HIGH, or COLUMN=VALUE to hold it. Repeat it for more. Each
            other input keeps to its training range.
        pending: A table of runs that have started and have no result yet.
        rule: For max and min: by expected improvement, or the best under a random draw each.
        best: The value to beat. By default the best prediction, up to the best training value.
        label: For max and min of a class: the one whose chance counts.
        out: As for dubito predict.
        seed: Of the search, and of the draws for thompson.
        device: Such as cuda.
    """
    from dubito.cli import printing
    from dubito.tables import suggesting
    from dubito.tables.io import writing

    whole_number("--count", count, at_least=1)
    if goal == "learn" and (best is not None or label is not None or rule != "improvement"):
        raise InputError("--best, --label and --rule are for --goal max or --goal min.")
    if bounds and candidates is not None:
        raise InputError("--bounds are for a search with no candidates. Give one or the other.")
    if out is not None:
        files.require_safe_output(out, model, *filter(None, (candidates, pending)))
        writing.require_format(out)
    posterior = files.table_model(model, device)
    table, runs = (
        posterior.read(path, flags.options()) if path else None for path in (candidates, pending)
    )
    waiting = None if runs is None else posterior.encoding.values(runs)
    request = suggesting.SuggestionRequest(count, goal, rule, best, label, waiting, seed)
    if table is None:
        output = [request.within(posterior, _parsed(bounds, posterior.encoding))]
    else:
        output = [request.among(posterior, table)]
    printing.notes(
        [notice for read in (table, runs) if read is not None for notice in read.notices]
    )
    if out is None:
        writing.write(output, sys.stdout.buffer, None, posterior.encoding.formats)
    else:
        with replacing(out) as file:
            writing.write(output, file, out, posterior.encoding.formats)
    printing.doubts(posterior.checks)


def _parsed(bounds: Sequence[str], encoding: "Encoding") -> dict[str, str | tuple[str, str]]:
    """Split each COLUMN=LOW:HIGH. A label or a time may itself have colons."""
    from dubito.tables.encoding import CategoryFeature
    from dubito.tables.table import key_of

    labelled = {key_of(f.name) for f in encoding.features if isinstance(f, CategoryFeature)}
    parsed: dict[str, str | tuple[str, str]] = {}
    for text in bounds:
        if "=" not in text:
            raise InputError(f"--bounds is {text!r}. Write COLUMN=LOW:HIGH, as in speed=10:25.")
        name, _, value = text.rpartition("=")
        if name in parsed:
            raise InputError(f"--bounds names {name} twice.")
        parts = value.split(":")
        is_pair = len(parts) % 2 == 0 and key_of(name) not in labelled
        half = len(parts) // 2
        parsed[name] = (":".join(parts[:half]), ":".join(parts[half:])) if is_pair else value
    return parsed
