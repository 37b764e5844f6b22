"""This module prints results to standard output, and notes and warnings to standard error."""

import contextlib
import json
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch

from dubito.checks import Check
from dubito.errors import TrustWarning
from dubito.network.kernel import library
from dubito.predictive import guessing
from dubito.tables.encoding import (
    CategoryFeature,
    ClassOutcome,
    CountOutcome,
    DateFeature,
    Encoding,
    GradeOutcome,
    NumberFeature,
    NumberOutcome,
)
from dubito.tables.encoding.observations import Observations, censored
from dubito.tables.posterior import TablePosterior
from dubito.tables.table import Table, listed, quoted

if TYPE_CHECKING:
    from dubito.tables.fitting import TablePlan

_KINDS = {NumberFeature: "numeric", DateFeature: "dated", CategoryFeature: "categorical"}
_QUANTITIES = {NumberOutcome: "a number", CountOutcome: "a count", GradeOutcome: "a grade"}
_TITLES = {
    "shuffled": "Scores on {:,} rows, each predicted without having seen it",
    "later": "Scores on {:,} later rows, each predicted from earlier ones",
    "new groups": "Scores on {:,} rows, each predicted without having seen its group",
}
_KNOWN = {"later": "times", "new groups": "groups"}
_MEANINGS = {
    "nll": "negative log-likelihood; lower is better",
    "rmse": "typical error, in the target's units",
    "crps": "error of the whole distribution, in the target's units",
    "coverage": "share inside the 95% interval",
    "perplexity": "as unsure as between this many classes",
    "accuracy": "share predicted correctly",
    "brier": "squared error of the probabilities, from 0 to 2",
    "ece": "gap between confidence and accuracy",
    "auroc": "chance of putting two rows of different classes in order",
    "average_precision": "share of real cases among the rows ranked as high as one",
}


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def notes(texts: Sequence[str]) -> None:
    for text in texts:
        note(text)


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Print each different warning that is issued inside as a note, at the end."""
    with warnings.catch_warnings(record=True, action="always", category=TrustWarning) as caught:
        yield
    notes(
        list(dict.fromkeys(str(each.message) for each in caught if each.category is TrustWarning))
    )


def what_was_read(table: Table, encoding: Encoding, notices: Sequence[str]) -> None:
    """Print the size of the table, its target and the kinds of its inputs."""
    outcome = encoding.outcome
    print(f"data:   {table.name}, {len(table):,} rows")
    if isinstance(outcome, ClassOutcome):
        kind = f"{outcome.width} classes ({listed(outcome.classes)})"
    else:
        values = outcome.targets(table).numpy()
        kind = f"{_QUANTITIES[type(outcome)]} with mean {_number(values.mean())}"
        kind += f" and sd {_number(values.std())}"
        kind += ", fitted on a log-like scale" * bool(getattr(outcome, "transform", None))
        if encoding.event is not None:
            kind += (
                f", censored in {censored(table, encoding.event).double().mean():.0%} of the rows"
            )
    print(f"target: {quoted(outcome.name)}, {kind}")
    kinds, inputs = [], encoding.features[: encoding.exposure]
    for feature_type, word in _KINDS.items():
        if names := [f.name for f in inputs if isinstance(f, feature_type)]:
            kinds.append(f"{len(names):,} {word}" + f" ({listed(names)})" * (word != "numeric"))
    print(f"inputs: {', '.join(kinds)}", flush=True)
    if encoding.exposure is not None:
        print(f"per:    {quoted(encoding.names[encoding.exposure])}", flush=True)
    if design := encoding.design:
        if design.time is not None:
            print(f"time:   {quoted(encoding.names[design.time])}", flush=True)
        if design.group is not None:
            print(f"group:  {quoted(encoding.names[design.group])}", flush=True)
    notes(notices)


def plan(plan: "TablePlan") -> None:
    """Print what was read and what is about to be fitted."""
    what_was_read(plan.table, plan.encoding, plan.notices)
    network = plan.recipe.network
    widths = f", network {'-'.join(map(str, network.widths))}" if network else ""
    print(f"method: {plan.recipe.summary}{widths}", flush=True)
    if network and not library.variants():
        note(library.why_missing())


def fit_as_text(model: TablePosterior) -> None:
    assert model.held_out is not None
    print(f"engine: {model.engine}")
    count = len(model.held_out.scored[model.scored_on].lines)
    title = _TITLES[model.scored_on].format(count)
    guessed = guessing.scores(model.held_out.scored[model.scored_on].values)
    first = model.scored_on if model.other_scores else "model"
    _score_table(f"\n{title}", {first: model.scores, "guessing": guessed, **model.other_scores})
    if "shuffled" in model.other_scores:
        kinds = {model.scored_on, *model.other_scores}
        known = " and ".join(word for kind, word in _KNOWN.items() if kind in kinds)
        print(f"  Shuffled scores hold only for rows from the {known} in this table.")
    checks(model.checks)


def fit_as_json(model: TablePosterior) -> None:
    """Print the scores, checks and notices. JSON has no infinity, so that becomes null."""
    verdicts = [asdict(check) for check in model.checks]
    result = {"scores": model.scores, "checks": verdicts, "notices": model.notices}
    if model.other_scores:
        result |= {"scored_on": model.scored_on, "other_scores": model.other_scores}
    print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    doubts(model.checks)


def scores(title: str, values: Mapping[str, float], observed: Sequence[Observations]) -> None:
    """Print the scores of these rows, beside those of guessing."""
    first, targets = observed[0], torch.cat([part.targets for part in observed])
    rows = {"target": targets.double(), "column": torch.zeros(len(targets))}
    if first.weights is not None:
        rows["weight"] = torch.cat([part.weights for part in observed if part.weights is not None])
    if "accuracy" in values:
        rows["correct"] = rows["column"]
    guessed = guessing.scores(rows) if first.censored is None else {}
    _score_table(title, {"model": values, "guessing": guessed})


def _score_table(title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    """Print the first column's scores, with each other column's beside them."""
    columns = {heading: values for heading, values in columns.items() if values}
    names = list(next(iter(columns.values())))
    width = max(10, *map(len, names))
    print(title)
    if len(columns) > 1:
        print(" " * (2 + width) + "".join(f" {heading:>10}" for heading in columns))
    for name in names:
        cells = (_number(values[name]) if name in values else "" for values in columns.values())
        print(f"  {name:<{width}}{''.join(f' {cell:>10}' for cell in cells)}  {_MEANINGS[name]}")


def checks(results: Sequence[Check]) -> None:
    """Print every check, and repeat the doubts as warnings if the output is redirected."""
    print("\nChecks")
    for check in results:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10**6
        print(textwrap.fill(f"  {check}", width, subsequent_indent=" " * 8, break_on_hyphens=False))
    if not sys.stdout.isatty():
        doubts(results)


def doubts(results: Sequence[Check]) -> None:
    """Print a warning for each check that did not pass."""
    for check in results:
        if check.verdict != "ok":
            print(f"warning: {check.message}", file=sys.stderr)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"
