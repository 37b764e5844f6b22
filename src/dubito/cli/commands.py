"""These subcommands fit, predict, export and score. Their docstrings are the help."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from dubito.cli import files, options
from dubito.cli.options import HERE, NO_FLAGS, Columns, DataPath, ReadingFlags, Switch, Workers
from dubito.errors import InputError, TrustWarning
from dubito.settings import whole_number
from dubito.storage.files import replacing


def fit(
    data: DataPath,
    /,
    *,
    target: str,
    out: Path | None = None,
    method: options.MethodName = "auto",
    task: options.TaskName | None = None,
    drop: Columns = (),
    keep: Columns = (),
    effort: options.Effort = "normal",
    seed: int = 0,
    report: Path | None = None,
    device: str = "cpu",
    checkpoint: Path | None = None,
    json: Switch = False,
    kind: options.TargetFlags = options.ANY_KIND,
    dependence: options.Dependence = options.UNKNOWN,
    workers: Workers = HERE,
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Fit a model to a table, score it on rows that it has not seen, and save it.

    Args:
        data: A CSV, TSV, Excel, Parquet, Feather or JSON file, or - for standard input.
        target: The column to predict.
        out: The model file to write. By default NAME.dubito beside the data, or
            NAME.TARGET.dubito if that holds anything but a model of this target.
        method: The default is mclmc, or sgmcmc beyond 20,000 rows. The others are for comparing.
        task: By default, text and two-valued targets are classes, and the fit finds out the rest.
        drop: A column to leave out. Repeat it for more.
        keep: A column to use although it looks like an identifier.
        effort: Quick takes a quarter of the steps, and thorough four times as many.
        seed: The same seed gives the same model.
        report: An HTML page to write, on whether to trust the model.
        device: Such as cuda. The default network is so small that the CPU is usually faster.
        checkpoint: A folder, from which the same command goes on after an interruption.
        json: Print only the scores, checks and notices, as one JSON object.
    """
    started = time.perf_counter()
    from dubito.cli import printing
    from dubito.reporting.page import report_fit
    from dubito.tables.fitting import TablePlan, fit_table

    whole_number("--seed", seed, at_least=0)
    usual = files.usual_model_path(data)

    def destination(column: str) -> Path:
        path = out or files.model_path_for(column, usual)
        files.require_room_for_a_model(path, data)
        return path

    def announce(plan: TablePlan) -> None:
        # Only the table knows which column a loosely spelt --target means.
        path = destination(plan.encoding.outcome.name)
        if not json:
            printing.plan(plan)
        if out is None and path != usual:
            printing.note(f"{usual} is not this target's model, so this one goes to {path}.")

    if out is not None:
        destination(target)
    if report is not None:
        files.require_room_for_a_page(report, data)
        files.require_no_other_page(report)
        if report.resolve() == (out or usual).resolve():
            raise InputError("--report and --out name the same file.")
    # The checks are printed below, and so are not issued as warnings.
    with workers.connected(), warnings.catch_warnings(action="ignore", category=TrustWarning):
        model = fit_table(
            data,
            target,
            method=method,
            task=task,
            drop=drop,
            keep=keep,
            effort=effort,
            seed=seed,
            device=device,
            checkpoint=checkpoint,
            n_jobs=workers.jobs,
            on_start=announce,
            **asdict(kind),
            **asdict(dependence),
            **asdict(flags),
        )
    # This is asked again, since another fit may have taken the name meanwhile.
    model.save(saved := destination(model.encoding.outcome.name))
    if json:
        printing.fit_as_json(model)
    else:
        printing.fit_as_text(model)
    say = printing.note if json else print
    say("\n" * (not json) + f"Saved {saved} after {time.perf_counter() - started:.1f} s.")
    if report is not None:
        report_fit(model, report)
        say(f"Wrote {report}.")


def predict(
    model: Path,
    data: DataPath,
    /,
    *,
    out: Path | None = None,
    level: float = 0.95,
    quantiles: str | None = None,
    above: Annotated[float | None, Parameter(allow_leading_hyphen=True)] = None,
    total: Switch = False,
    by: Columns = (),
    positive: str | None = None,
    cost: str | None = None,
    device: str = "cpu",
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Write the table's rows, each with its prediction and uncertainty.

    Args:
        model: A file written by dubito fit.
        data: A table with the model's input columns, in any order.
        out: A .csv, .tsv, .xlsx, .parquet or .jsonl file. By default, CSV on standard output.
        level: The probability that the interval from lower to upper holds.
        quantiles: Levels such as 0.1,0.9, each of which adds a column such as q_0.1.
        above: Add p_above, the chance that the target exceeds this value.
        total: Write one row, for the sum of the rows' targets.
        by: With --total, write a row for each value of this column. Repeat it for more.
        positive: The class that --cost is about, or whose rows --total counts.
        cost: MISS:FALSE_ALARM, such as 10:1. It adds the decision that is expected to cost least.
        device: Such as cuda.
    """
    from dubito.cli import printing
    from dubito.runtime import Run
    from dubito.tables import answers
    from dubito.tables.io import writing
    from dubito.tables.questions import Questions

    if out is not None:
        files.require_safe_output(out, model, data)
        writing.require_format(out)
    posterior, rows, unfamiliar = files.table_model(model, device), 0, 0
    encoding = posterior.encoding
    asked: dict[str, Any] = {"level": level, "above": above, "positive": positive, "cost": cost}
    questions = Questions.of(
        posterior.classes, posterior.adjustments, quantiles=quantiles, total=total, by=by, **asked
    )
    with posterior.opened(data, flags.options()) as tables:
        # A first pass, so that a bad cell stops it before any output.
        for table in map(encoding.matched, tables):
            rows += len(encoding.values(table))
        printing.notes(table.notices)
        run = Run(progress=None if out or total or not sys.stdout.isatty() else False)

        def pieces() -> Iterator[Any]:
            nonlocal unfamiliar
            with run.stage("Predicting", rows) as progress:
                for piece in map(encoding.matched, tables):
                    yield (answered := answers.with_predictions(posterior, piece, questions))
                    unfamiliar += int(answered.cells.to_series(-1).sum())
                    progress(len(piece))

        output: Iterable[Any] = pieces()
        added = 10 + len(posterior.classes or getattr(encoding.outcome, "grades", ()))
        shape = rows, len(table.names) + added + len(questions.quantiles)
        if total:
            with run.stage("Summing", rows) as progress:
                sums, _ = answers.summed(
                    posterior, map(encoding.matched, tables), questions, progress
                )
            output, shape = [sums], sums.cells.shape
            unfamiliar = int(sums.cells.to_series(-1).sum())
        if out is None:
            writing.write(output, sys.stdout.buffer, None, encoding.formats)
        else:
            writing.require_format(out, *shape)
            with replacing(out) as file:
                writing.write(output, file, out, encoding.formats)
    printing.doubts(posterior.checks)
    if unfamiliar:
        printing.note(
            f"{unfamiliar:,} of {rows:,} rows are unlike the training data, "
            f'and are {"counted" if total else "marked"} in the column "unfamiliar".'
        )


def export(
    model: Path,
    /,
    *,
    out: Path,
    draws: int | None = None,
    data: DataPath | None = None,
    device: str = "cpu",
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Write a model as one ONNX file, which gives predictions and their uncertainty without Python.

    Args:
        model: A file written by dubito fit.
        out: The .onnx file to write.
        draws: Keep only so many, for a smaller and faster file.
        data: A table of unseen rows with the target, on which the cost of that is measured.
        device: Where that is measured, such as cuda. The file is the same for any.
    """
    from dubito.exporting import exported
    from dubito.tables.table import listed

    files.require_safe_output(out, model, *[data] if data else [])
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} does not end in .onnx.")
    if (draws is None) != (data is None):
        raise InputError("--draws and --data go together: the rows show what the thinning costs.")
    posterior = files.table_model(model, device)
    table = data and posterior.read(data, flags.options())
    result = exported.export(posterior, out, draws=draws, data=table)
    print(f"inputs:  {listed(result.inputs, 20)}\noutputs: {listed(result.outputs)}")
    if hashed := [f.name for f in posterior.encoding.features if getattr(f, "salt", None)]:
        print(
            f"Give {listed(hashed, 20)} as hashes: the SHA-256, in hexadecimal, of the "
            'salt followed by the label. The metadata key "salts" has each salt.'
        )
    if result.thinning_cost is not None:
        print(f"Keeping {result.draws} draws changes the nll by {result.thinning_cost:+.4f}.")
    print(f"Wrote {out}, whose {result.draws} draws match predict to {result.mismatch:.0e}.")


def evaluate(
    model: Path,
    data: DataPath,
    /,
    *,
    json: Switch = False,
    device: str = "cpu",
    flags: ReadingFlags = NO_FLAGS,
) -> None:
    """Score a model on a table that has the target column. Use rows that it was not fitted to.

    Args:
        model: A file written by dubito fit.
        data: A table with the model's input columns and its target.
        json: Print the scores as one JSON object.
        device: Such as cuda.
    """
    from dubito.cli import printing
    from dubito.tables.encoding.notices import about_missing_targets

    posterior, rows, strange, observed = files.table_model(model, device), 0, 0, []
    encoding = posterior.encoding
    with posterior.opened(data, flags.options()) as tables:
        for table in map(encoding.matched, tables):
            rows += len(table)
            if len(labelled := encoding.labelled(table)):
                values = encoding.values(labelled)
                strange += int(encoding.unfamiliar(values, posterior.placement.dtype).sum())
                observed.append(encoding.observations(labelled))
        with printing.warnings_as_notes():
            summary, scored = posterior.summary_scores(tables)
    printing.notes([*table.notices, *about_missing_targets(rows, scored, table, encoding.outcome)])
    if strange:
        printing.note(f"{strange:,} of {scored:,} rows are unfamiliar: unlike the training rows.")
    printing.doubts(posterior.checks)
    if json:
        print(dumps(summary))
    else:
        title = f"Scores on {scored:,} rows of {table.name}"
        printing.scores(title, summary, observed)
