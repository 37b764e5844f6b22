"""The subcommands. Their signatures and docstrings are the help."""

import os
import sys
import time
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from dubito.base.files import replacing, require_writable
from dubito.base.settings import real_number, whole_number
from dubito.errors import InputError

if TYPE_CHECKING:
    from dubito.tables.posterior import TablePosterior

MethodName = Literal[
    "mclmc", "nuts", "hmc", "slice", "smc", "sgmcmc", "vi", "vi-full", "vi-flow", "laplace",
    "swag", "swa", "dropout", "ensemble", "map", "linear", "logistic", "gp",
]  # fmt: skip


def fit(
    data: Path,
    /,
    *,
    target: str,
    out: Path | None = None,
    method: MethodName = "mclmc",
    task: Literal["regression", "classification"] | None = None,
    drop: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    effort: Literal["quick", "normal", "thorough"] = "normal",
    seed: int = 0,
) -> None:
    """Fit a model to a table, score it on rows that it has not seen, and save it.

    Args:
        data: A CSV file with headings in its first line.
        target: The column to predict.
        out: The model file to write. By default NAME.dubito, beside the data.
        method: The default predicts best; the others are for comparing with it.
        task: By default, text and two-valued targets are classes and other numbers are not.
        drop: A column to leave out. Repeat it for more.
        effort: Quick takes a quarter of the steps, and thorough four times as many.
        seed: The same seed gives the same model.
    """
    started = time.perf_counter()
    from dubito.cli import printing
    from dubito.tables.encoding import Encoding
    from dubito.tables.reading import read_table

    whole_number("--seed", seed, at_least=0)
    table = read_table(data)
    if out is None:
        folder = data.parent if data.is_file() and os.access(data.parent, os.W_OK) else Path()
        out = folder / (Path(data.name.removesuffix(".gz")).stem + ".dubito")
    _require_safe_output(out, data)
    _require_model_or_nothing(out)
    encoding, notices = Encoding.learn(table, target, task, drop)
    rows = len(encoding.labelled(table))
    printing.what_was_read(table, rows, encoding, notices)

    from dubito.base.run import Run
    from dubito.tables.fitting import fit_table
    from dubito.tables.recipe import Recipe

    recipe = Recipe.choose(rows, encoding, method, effort)
    printing.what_will_run(recipe, encoding)
    posterior, scores = fit_table(table, encoding, recipe, Run.start(seed, None, None))
    posterior.save(out)
    print(f"engine: {posterior.engine}")
    printing.scores(f"Scores on {rows:,} rows, each predicted without having seen it", scores)
    printing.checks(posterior.checks)
    print(f"\nSaved {out} after {time.perf_counter() - started:.1f} s.")


def predict(model: Path, data: Path, /, *, out: Path | None = None, level: float = 0.95) -> None:
    """Write the table's rows as CSV, each with its prediction and uncertainty.

    Args:
        model: A file written by dubito fit.
        data: A CSV file with the model's input columns, in any order.
        out: The CSV file to write. By default, standard output.
        level: The probability that the interval from lower to upper holds.
    """
    from dubito.cli import printing
    from dubito.tables.reading import read_table
    from dubito.tables.writing import write_predictions

    real_number("--level", level, above=0, below=1)
    if out is not None:
        _require_safe_output(out, model, data)
        if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".json", ".jsonl", ".gz", ".dubito"):
            raise InputError(f"predict writes CSV, and {out} is not the name of a CSV file.")
    posterior, table = _table_model(model), read_table(data)
    if out is None:
        unfamiliar = write_predictions(posterior, table, level, sys.stdout.buffer)
    else:
        with replacing(out) as file:
            unfamiliar = write_predictions(posterior, table, level, file)
    printing.doubts(posterior.checks)
    if unfamiliar:
        printing.note(
            f"{unfamiliar:,} of {len(table):,} rows are unlike the training data, "
            'and are marked in the column "unfamiliar".'
        )


def evaluate(
    model: Path, data: Path, /, *, json: Annotated[bool, Parameter(negative=())] = False
) -> None:
    """Score a model on a table that has the target column. Use rows that it was not fitted to.

    Args:
        model: A file written by dubito fit.
        data: A CSV file with the model's input columns and its target.
        json: Print the scores as one JSON object.
    """
    from dubito import evaluation
    from dubito.cli import printing
    from dubito.tables.reading import read_table

    posterior, table = _table_model(model), read_table(data)
    labelled = posterior._encoding.labelled(table)
    scores = evaluation.evaluate(posterior, labelled)
    printing.skipped(table, len(labelled), posterior._encoding)
    printing.doubts(posterior.checks)
    if json:
        print(dumps(scores))
    else:
        printing.scores(f"Scores on {len(labelled):,} rows of {data}", scores, spaced=False)


def _table_model(path: Path) -> "TablePosterior":
    from dubito.loading import load
    from dubito.tables.posterior import TablePosterior

    posterior = load(path)
    assert isinstance(posterior, TablePosterior)  # Any other is refused for want of a model.
    return posterior


def _require_model_or_nothing(out: Path) -> None:
    if out.is_file() and out.suffix != ".dubito":
        with out.open("rb") as file:
            start = file.read(10)
        if start and start[8:] != b'{"':  # Safetensors: the header's length, then JSON.
            raise InputError(f"{out} exists and is not a model file. Choose another --out.")


def _require_safe_output(out: Path, *sources: Path) -> None:
    require_writable(out)
    for source in sources:
        if out.is_file() and source.exists() and out.samefile(source):
            raise InputError(f"writing {out} would overwrite the input. Choose another --out.")
