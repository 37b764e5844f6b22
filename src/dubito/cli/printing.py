"""What the command says. Results go to standard output, notes and warnings to standard error."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence

from dubito.checks import Check
from dubito.network.kernel import library
from dubito.tables.encoding import Encoding
from dubito.tables.features import CategoryFeature, DateFeature, NumberFeature
from dubito.tables.outcomes import ClassOutcome
from dubito.tables.recipe import Recipe
from dubito.tables.table import Table, listed, quoted

_KINDS = {NumberFeature: "numeric", DateFeature: "dated", CategoryFeature: "categorical"}
_MEANINGS = {
    "nll": "negative log-likelihood; lower is better",
    "rmse": "typical error, in the target's units",
    "crps": "error of the whole distribution, in the target's units",
    "coverage": "share inside the 95% interval",
    "perplexity": "as unsure as between this many classes",
    "accuracy": "share predicted correctly",
    "brier": "squared error of the probabilities, from 0 to 2",
    "ece": "gap between confidence and accuracy",
}


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def notes(texts: Sequence[str]) -> None:
    for text in texts:
        note(text)


def what_was_read(
    table: Table, labelled: Table, encoding: Encoding, notices: Sequence[str]
) -> None:
    outcome = encoding.outcome
    print(f"data:   {table.name}, {len(labelled):,} rows")
    if isinstance(outcome, ClassOutcome):
        kind = f"{outcome.width} classes ({listed(outcome.classes)})"
    else:
        values = outcome.targets(labelled).numpy()
        kind = f"a number with mean {_number(values.mean())} and sd {_number(values.std())}"
        kind += ", fitted on a log-like scale" * bool(outcome.bend)
    print(f"target: {quoted(outcome.name)}, {kind}")
    kinds = []
    for feature, word in _KINDS.items():
        if names := [one.name for one in encoding.features if isinstance(one, feature)]:
            kinds.append(f"{len(names):,} {word}" + f" ({listed(names)})" * (word != "numeric"))
    print(f"inputs: {', '.join(kinds)}", flush=True)
    skipped(len(table), len(labelled), table, encoding)
    notes(notices)


def skipped(rows: int, labelled: int, some: Table, encoding: Encoding) -> None:
    if labelled < rows:
        name = encoding.outcome.name
        cells = some.column(name).filter(~encoding.outcome.present(some)).str.strip_chars()
        spellings = [cell for cell in cells.unique(maintain_order=True) if cell]
        note(
            f"Skipped {rows - labelled:,} of {rows:,} rows, which have no {quoted(name)}."
            + (f" {listed(spellings)} counts as missing." if spellings else "")
        )


def what_will_run(recipe: Recipe, encoding: Encoding) -> None:
    widths = "-".join(map(str, [encoding.width, *recipe.hidden, encoding.outcome.width]))
    print(f"method: {recipe.summary}" + f", network {widths}" * bool(recipe.hidden), flush=True)
    if recipe.hidden and not library.variants():
        note(
            "The fused kernel is not compiled, so this runs on torch and takes far longer. "
            "Install a C compiler, then install Dubito again."
        )


def scores(title: str, values: Mapping[str, float], *, spaced: bool = True) -> None:
    print("\n" * spaced + title)
    for name, value in values.items():
        print(f"  {name:<10} {_number(value):>9}  {_MEANINGS[name]}")


def checks(results: Sequence[Check]) -> None:
    print("\nChecks")
    for check in results:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10**6
        print(textwrap.fill(f"  {check}", width, subsequent_indent=" " * 8, break_on_hyphens=False))
    if not sys.stdout.isatty():
        doubts(results)


def doubts(results: Sequence[Check]) -> None:
    for check in results:
        if check.verdict != "ok":
            print(f"warning: {check.advice}", file=sys.stderr)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"
