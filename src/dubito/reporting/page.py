"""This module puts the findings on an HTML page."""

import base64
import io
import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dubito import plots
from dubito.checks import Check, worst_of_each
from dubito.data import Inputs
from dubito.diagnostics import held_out_checks
from dubito.posterior import Posterior, with_data
from dubito.predictive import Pointwise, Predictive, guessing, scores
from dubito.reporting import findings, structure, targets, verdict
from dubito.reporting.findings import Findings
from dubito.settings import brief
from dubito.storage.files import as_path, replacing, require_writable
from dubito.tables import checks as table_checks
from dubito.tables.encoding import CategoryFeature, DateFeature, NumberFeature
from dubito.tables.posterior import History, RowSample, TablePosterior
from dubito.tables.table import quoted

_OF_CALIBRATION = ("conformal", "softmax_temperature", "noise_factor")
_OF_PREDICTIONS = (
    *held_out_checks.NAMES,
    *_OF_CALIBRATION,
    "few",
    "outliers",
    "leak",
    "mixture",
    "total",
    "range",
)
_KINDS = {NumberFeature: "numbers", DateFeature: "dates", CategoryFeature: "labels"}
#: So many of the least certain rows fit on the page.
_DOUBTFUL_ROWS = 8
#: The page warns below so many targets, since their scores are then largely chance.
_MIN_TARGETS = 30
#: A model that picks a rare class for less than this share of its cases is good only for ranking.
_FEW_PICKED = 0.2
_QUOTATION = re.compile(r'"(?:[^"\\]|\\.)*"')
_REMEDY = "Calibrate the model on fresh rows, or fit it again with rows like these."


@dataclass(frozen=True)
class Subject:
    """A subject holds all that a page is about.

    Attributes:
        sample: For a table model, the rows of `findings`, in their order.
        values: The scores of all rows.
        rows: How many were scored.
        fresh: Those of the checks that were made on these rows. The others are from the fit.
        are_seen: Whether they are the training rows.
        history: For a table with a time, the rows that the picture of the series is drawn from.
        scored_on: How the rows differ from those that predicted them, as in `TablePosterior`.
    """

    posterior: Posterior
    findings: Findings
    values: Pointwise
    rows: int
    checks: Sequence[Check]
    fresh: Sequence[Check]
    sample: RowSample | None = None
    inputs: Tensor | None = None
    notices: Sequence[str] = ()
    are_seen: bool = False
    history: History | None = None
    scored_on: str = "shuffled"


def report(posterior: Any, data: Any, path: str | os.PathLike[str]) -> None:
    """Write one self-contained HTML file on how the posterior does on `data`.

    Args:
        posterior: Or a fitted estimator.
        data: Rows that it has not seen, in any form that `evaluate` takes.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> posterior = db.fit(model, (x[:60], y[:60]), likelihood="gaussian", method=db.Laplace())
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     db.report(posterior, (x[60:], y[60:]), f"{folder}/report.html")
    """
    require_writable(path := as_path(path))
    table, sample, inputs, are_seen, history = None, None, None, False, None
    posterior, data = with_data(posterior, data, "report")
    if isinstance(posterior, TablePosterior):
        table = posterior.encoding.labelled(posterior.read(data))
        data = table = table.rows(np.random.default_rng(0).permutation(len(table)))
        are_seen = len(table) > 0 and posterior.has_seen(table)
        sample = RowSample.of(table.rows(slice(2 * findings.SHOWN)), posterior.encoding)
        encoding = posterior.encoding
        history = History.of(encoding, encoding.values(table), encoding.outcome.targets(table))
    gathered = Findings(targets.grid_for(posterior))
    values = scores.pointwise(gathered.noting(posterior.predictions(data)))
    if table is None:
        inputs, are_seen = _columns_of(posterior, data), posterior.has_seen(data)
    fresh = [] if are_seen else held_out_checks.of(values, None, _REMEDY)
    stored = [check for check in posterior.checks if check.name not in {c.name for c in fresh}]
    if isinstance(posterior, TablePosterior) and table:
        fresh[:0] = table_checks.range_of(posterior.encoding.outcome, table)
    notices = table.notices if table else ()
    rows, count = int(values["row"][-1]) + 1, len(values["row"])
    if count < _MIN_TARGETS:
        advice = f"It takes {_MIN_TARGETS} rows or more to judge a model."
        fresh.insert(0, Check("few", count, "warn", advice))
    if any(check.name == "conformal" for check in stored):
        fresh = [check for check in fresh if check.name != "width"]
    subject = Subject(posterior, gathered, values, rows, [*fresh, *stored], fresh, sample, inputs)
    write(replace(subject, notices=notices, are_seen=are_seen, history=history), path)


def report_fit(model: TablePosterior, path: Path) -> None:
    """Write the page of a model that was just fitted, from its held-out predictions."""
    assert model.held_out is not None
    (scored, sample, predictions, history), gathered = (
        model.held_out,
        Findings(targets.grid_for(model)),
    )
    for _ in gathered.noting(predictions()):
        pass
    values, lines = scored[model.scored_on]
    fresh = [check for check in model.checks if check.name in _OF_PREDICTIONS]
    subject = Subject(model, gathered, values, len(lines), model.checks, fresh, sample)
    write(replace(subject, notices=model.notices, history=history, scored_on=model.scored_on), path)


def write(subject: Subject, path: Path) -> None:
    """Render the page, and put it in place of `path`."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dubito.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    page = environment.get_template("page.html").render(_content(subject))
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))


def _content(subject: Subject) -> dict[str, Any]:
    """Return the variables of the template page.html, with the figures drawn."""
    posterior, sample, columns = subject.posterior, subject.sample, subject.findings.columns
    columns = held_out_checks.resampled(columns)
    model = posterior if isinstance(posterior, TablePosterior) else None
    names = model.classes if model else None
    target = model.encoding.outcome.name if model else "value"
    checks = worst_of_each(subject.checks)
    doubts = [check for check in checks if check.verdict != "ok"]
    if model and sample:
        subject = replace(subject, inputs=sample.values)
        dials = findings.dials_of_a_table(model.encoding, sample.values)
    else:
        dials = [] if subject.inputs is None else findings.dials_of_columns(subject.inputs)
    coherent = posterior.coherent()

    def predict(inputs: Tensor) -> Predictive:
        if isinstance(coherent, TablePosterior):
            return coherent.predictive(coherent.outputs(coherent.as_inputs(inputs)))
        return coherent.predictive(coherent.outputs(Inputs.of(inputs, posterior.placement)))

    effects, trace = [], None
    if subject.inputs is not None:
        effects = findings.effects(predict, subject.inputs, dials, target, names)
    if (series := _trace(subject, predict)) is not None:
        trace = _figure(lambda ax: plots.chains(series, of="Average prediction", ax=ax))
    is_classes, summary = "probs" in columns, scores.summarise(subject.values)
    by_output, headlines = guessing.by_column(subject.values), []
    for output, places in by_output.items():
        part = scores.of_column(subject.values, places)
        honesty = scores.summarise(part)["ece" if is_classes else "coverage"]
        headlines.append(verdict.Headline.of(output, part, honesty))
    # Of many outputs, those that draw a doubt are shown first.
    doubted = {check.output for check in doubts}
    shown = sorted(headlines, key=lambda h: h.output not in doubted)[: held_out_checks.MAX_OUTPUTS]
    shown = sorted(
        (h for h in shown if (columns["output"] == h.output).any()), key=lambda h: h.output
    )
    unskilled = [check for check in doubts if check.name == "skill"]
    is_unfit = any(check.verdict == "fail" for check in doubts)
    is_unfit |= any(c.output is None for c in unskilled) or len(unskilled) == len(headlines)
    is_unproven = "censored" not in columns and not any(h.has_skill for h in headlines)
    is_weak = any(h.gains and h.gains.picked < _FEW_PICKED for h in headlines)
    least_certain = subject.findings.least_certain(_DOUBTFUL_ROWS)
    fresh = [check for check in checks if check in subject.fresh]
    stored = [check for check in checks if check not in subject.fresh]
    return {
        "target": target if model else None,
        "source": Path(sample.source).name if sample else None,
        "rows": subject.rows,
        "drawn_rows": len(subject.findings.columns["row"].unique()),
        "background_rows": min(findings.BACKGROUND_ROWS, len(subject.inputs) if effects else 0),  # type: ignore[arg-type]
        "are_seen": subject.are_seen,
        "is_classes": is_classes,
        "names": names,
        "is_conformal": any(check.name == "conformal" for check in checks),
        "scores": summary,
        "guessed": guessing.scores(subject.values),
        "outputs": len(headlines),
        "headlines": [(h, _figures(h, columns, subject, target, names)) for h in shown],
        "doubts": verdict.plain_doubts([check for check in doubts if check in fresh]),
        "earlier_doubts": verdict.plain_doubts([check for check in doubts if check in stored]),
        "grade": "fail" if is_unfit else "warn" if doubts or is_unproven else "ok",
        "is_unproven": is_unproven,
        "is_weak": is_weak,
        "fresh": fresh,
        "of_earlier_rows": [check for check in stored if check.name in _OF_PREDICTIONS],
        "of_the_run": [check for check in stored if check.name not in _OF_PREDICTIONS],
        "is_censored": "censored" in columns,
        "order": next((1 - c.value / 2 for c in fresh if c.name == "skill"), None),
        "unit": sample.unit if sample else "row",
        "doubtful": [_row(subject, place, names) for place in least_certain],
        "effects": [(effect.name, _effect_figure(effect)) for effect in effects],
        "scored_on": subject.scored_on,
        "other_scores": model.other_scores if model and subject.scored_on != "shuffled" else {},
        "series": _series_figure(model, subject.history) if model and subject.history else None,
        "spreads": [(s, _spread_figure(s)) for s in structure.spreads(model)] if model else [],
        "trace": trace,
        "method": brief(posterior.method),
        "used": _features_by_kind(model) if model else {},
        "set_aside": model.encoding.set_aside if model else (),
        "notices": _without_cells(subject.notices, model.encoding.columns) if model else [],
    }


def _figures(
    headline: verdict.Headline,
    all_columns: dict[str, Tensor],
    subject: Subject,
    target: str,
    names: list[str] | None,
) -> dict[str, Any]:
    """Draw one output's predictions against the truth, their honesty, and what suits its kind."""
    is_its = all_columns["output"] == headline.output
    columns, name = {key: values[is_its] for key, values in all_columns.items()}, _short(target)
    figures: dict[str, Any] = {"gains": None, "frequencies": None}
    if "probs" in columns:
        pair = columns["probs"], columns["truth"]
        figures["truth"] = _figure(lambda ax: plots.confusion(*pair, names=names, ax=ax))
        figures["honesty"] = _figure(lambda ax: plots.reliability(*pair, ax=ax))
        if gains := headline.gains:
            label = f'"{_short(names[gains.label])}"' if names else f"of class {gains.label}"
            figures["gains"] = _figure(lambda ax: plots.gains(*gains[1:3], name=label, ax=ax))
        return figures
    figures["honesty"] = _figure(lambda ax: plots.coverage(columns["level"], ax=ax))
    if (grid := subject.findings.grid) is not None and "censored" in columns:
        curves = targets.survival(columns, grid)
        return figures | {
            "truth": _figure(lambda ax: plots.survival(grid, *curves, name=name, ax=ax))
        }
    values = [columns[key] for key in ("truth", "mean", "lower", "upper")]
    figures["truth"] = _figure(lambda ax: plots.predictions(*values, name=name, ax=ax))
    if grid is not None:
        counted = targets.frequencies(columns, grid)
        figures["frequencies"] = _figure(lambda ax: plots.frequencies(*counted, name=name, ax=ax))
        figures["totals"] = [columns[key].sum().item() for key in ("truth", "mean")]
    return figures


def _features_by_kind(model: TablePosterior) -> dict[str, list[str]]:
    features = model.encoding.features
    return {word: [f.name for f in features if isinstance(f, cls)] for cls, word in _KINDS.items()}


def _without_cells(notices: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Return the notices with no quotation but the columns' names. Any other may be a cell."""
    harmless = {*map(quoted, columns), '"."', '","', '"NA"'}
    return [
        _QUOTATION.sub(lambda match: match[0] if match[0] in harmless else "…", notice)
        for notice in notices
        if not notice.startswith("Set aside")
    ]


def _row(subject: Subject, place: int, names: list[str] | None) -> dict[str, Any]:
    """Return one of the least certain rows, as its line and the model's answer but no cell."""
    at = {name: values[place] for name, values in subject.findings.columns.items()}
    if "probs" in at:
        chances, labels = at["probs"].topk(2)
        likeliest = zip(chances.tolist(), labels.tolist(), strict=True)
        answer = [f"{names[i] if names else i} ({p:.0%})" for p, i in likeliest]
    else:
        width = (at["upper"] - at["lower"]).item()
        mean, lower, upper = (_number(at[key].item(), width) for key in ("mean", "lower", "upper"))
        answer = [mean, f"{lower} to {upper}"]
    row = int(at["row"])
    return {
        "line": subject.sample.lines[row] if subject.sample else row,
        "output": int(at["output"]),
        "answer": answer,
    }


def _trace(subject: Subject, predict: Callable[[Tensor], Predictive]) -> Tensor | None:
    """Return the mean prediction under each draw, `(chains, draws)`, or None without chains."""
    inner = getattr(subject.posterior, "inner", subject.posterior)
    if subject.inputs is None or not any(check.name == "r_hat" for check in inner.checks):
        return None
    if any(check.name == "mixture" and check.value > 1 for check in subject.checks):
        return None  # Its draws come from several models in turn.
    values = predict(subject.inputs[:64]).per_draw()
    series = values.reshape(*values.shape[:2], -1)[..., -1].mean(1)
    return series.view(getattr(inner, "chains", 1), -1)


def _columns_of(posterior: Posterior, data: Any) -> Tensor | None:
    """Return the inputs if they are one matrix of numbers, and otherwise None."""
    inputs = posterior.as_data(data).first(uncut=True).inputs
    if len(inputs.args) != 1 or inputs.kwargs or not isinstance(first := inputs.args[0], Tensor):
        return None
    return first if inputs.rows and first.ndim == 2 and first.is_floating_point() else None


def _series_figure(model: TablePosterior, history: History) -> tuple[structure.Series, str]:
    series = structure.series(model, history)
    names = {"name": _short(series.name), "of": _short(series.of)}
    drawn = series.past, series.truth, series.times, *series.band
    return series, _figure(lambda ax: plots.forecast(*drawn, **names, ax=ax), width=9.2)


def _spread_figure(spread: structure.LabelEffects) -> str:
    names = {"name": _short(spread.name), "unit": _short(spread.unit)}
    return _figure(lambda ax: plots.spread(spread.effects, spread.new, **names, ax=ax), height=2.9)


def _effect_figure(effect: findings.PartialEffect) -> str:
    name, of, (mean, lower, upper) = _short(effect.name), _short(effect.of), effect.band
    curves = effect.values, mean, lower, upper
    return _figure(lambda ax: plots.effect(*curves, name=name, of=of, ax=ax), height=2.9)


def _figure(draw: Callable[[Any], Any], height: float = 3.6, width: float = 4.6) -> str:
    """Draw a figure as an image's data URL, in which no text of the user's can become markup."""
    from matplotlib import rc_context, style
    from matplotlib.figure import Figure

    # The browser draws the text, so it has the reader's fonts for any script.
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "dubito", "font.family": "sans-serif"}
    with style.context("default"), rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(ax := figure.subplots())
        ax.spines[["top", "right"]].set_visible(False)
        figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def _short(text: str) -> str:
    return text if len(text) <= 36 else text[:35] + "…"


def _number(value: float, spread: float | None = None) -> str:
    """Format a number to three digits of the spread, or of the number itself."""
    size = abs(spread or value)
    if not (math.isfinite(value) and 1e-5 < size < 1e15):
        return f"{value:.4g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(size)))}f}"
