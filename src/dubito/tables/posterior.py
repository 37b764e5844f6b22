"""A table's posterior reads named columns, and answers in the target's own units."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.data import Inputs, Placement
from dubito.distributions import AsinhTransform
from dubito.distributions.transformed import exact_constant
from dubito.errors import InputError, TrustWarning
from dubito.posterior import Outputs, Posterior
from dubito.posterior.base import NO_NOVELTY, DerivedPosterior
from dubito.posterior.box import Box
from dubito.posterior.familiarity import Familiarity
from dubito.predictive import Pointwise, Predictive
from dubito.storage.codec import TRANSIENT
from dubito.tables import answers, boxes
from dubito.tables.encoding import (
    CategoryFeature,
    ClassOutcome,
    Encoding,
    NumberOutcome,
    Observations,
    gaps,
    new_labels,
)
from dubito.tables.encoding.terms import is_missing
from dubito.tables.io.reading import DEFAULT_OPTIONS, opened, read_table
from dubito.tables.questions import Questions
from dubito.tables.recognition import RowFilter, is_training_table
from dubito.tables.table import ReadOptions, Table, listed, quoted

#: A history holds at most so many numbers.
_HISTORY_VALUES = 2**19
#: Up to so many rows, and so many for each input, what looks like noise may be detail.
_SPARSE_ROWS, _ROWS_AN_INPUT = 400, 30
_HELD_OUT = {"shuffled": "shuffled rows", "later": "later rows", "new groups": "new groups"}


class RowSample(NamedTuple):
    """A report gets some rows as their places and parsed values, and never as their cells.

    Attributes:
        source, unit, lines: As a `Table`'s name, unit and lines.
        values: `(rows, features)`, from `Encoding.values`.
    """

    source: str
    unit: str
    lines: NDArray[np.int64]
    values: Tensor

    @classmethod
    def of(cls, table: Table, encoding: Encoding) -> Self:
        return cls(table.name, table.unit, table.lines, encoding.values(table))


class History(NamedTuple):
    """A history is the values and the targets of some rows of a series, in the order of time."""

    values: Tensor
    targets: Tensor

    @classmethod
    def of(cls, encoding: Encoding, values: Tensor, targets: Tensor) -> Self | None:
        """Take the rows, or a sample of many, or return None if the model has no time."""
        if encoding.design is None or encoding.design.time is None:
            return None
        times = values[:, encoding.design.time]
        order = times.argsort(stable=True)[: int((~times.isnan()).sum())]
        if (count := _HISTORY_VALUES // values.shape[1]) < len(order):
            chosen = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))[:count]
            order = order[chosen.sort().values]
        return cls(values[order], targets[order]) if len(order) else None


class ScoredRows(NamedTuple):
    """These are the scores of some held-out rows, and the lines that the rows came from."""

    values: Pointwise
    lines: NDArray[np.int64]


class HeldOut(NamedTuple):
    """This holds a fit's predictions of rows by draws that never saw them, for reports.

    Attributes:
        scored: Each kind of such rows.
        sample: Some of the kind that the model's `scores` are from.
        predictions: Returns the predictions of the sample, with their targets.
    """

    scored: Mapping[str, ScoredRows]
    sample: RowSample
    predictions: Callable[[], Iterator[tuple[Predictive, Tensor]]]
    history: History | None


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TablePosterior(DerivedPosterior):
    """A table model predicts from named columns, in the target's own units.

    `fit_table` returns one. Its `predict` and `evaluate` take a path, a data frame or a mapping of
    columns.

    Attributes:
        row_filter: Recognises a table of training rows, but no single row.
        training_rows: Their number, or None for a stack and for a model that Dubito 0.1 saved.
        scores: The scores of `evaluate`, on rows that the scored draws never saw, from before
            any calibration. They are empty for a stack, and for a model that Dubito 0.1 saved.
        scored_on: What those rows were: "later" ones, those of "new groups", or "shuffled".
        other_scores: By those words, the scores on any other kinds of rows.
        notices: What was skipped, set aside or assumed in reading. They may quote cells, so a
            file does not keep them.
    """

    inner: Posterior
    encoding: Encoding
    row_filter: RowFilter | None = None
    training_rows: int | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    scored_on: str = "shuffled"
    other_scores: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    notices: Sequence[str] = field(default=(), metadata=TRANSIENT)
    held_out: HeldOut | None = field(default=None, metadata=TRANSIENT)

    def __post_init__(self) -> None:
        self._describe_as(self.inner)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out of a pickle what a file leaves out, which holds parts of training rows."""
        return vars(self) | {"notices": (), "held_out": None}

    def _heading(self) -> list[str]:
        """Speak of the table, since the network and its prior were not the user's choice."""
        rows = f", fitted to {self.training_rows:,} rows" if self.training_rows else ""
        lines = [f"Model of {quoted(self.encoding.outcome.name)}{rows}"]
        lines.append(f"inputs: {listed(self.encoding.names[:-1], 8)}")
        for kind, values in {self.scored_on: self.scores, **self.other_scores}.items():
            figures = ", ".join(f"{name} {float(f'{v:.4g}'):,g}" for name, v in values.items())
            lines += [f"scores of the fit on {_HELD_OUT[kind]}: {figures}"] * bool(values)
        return [*lines, *(f"note: {notice}" for notice in self.notices)]

    @property
    def classes(self) -> list[str] | None:
        """Return the labels of the columns of `probs`, or None for a numeric target."""
        outcome = self.encoding.outcome
        return list(outcome.classes) if isinstance(outcome, ClassOutcome) else None

    def predict_frame(
        self,
        rows: Any,
        *,
        level: float = 0.95,
        quantiles: Sequence[float] = (),
        above: float | None = None,
        total: bool = False,
        by: str | Sequence[str] | None = None,
        positive: Any = None,
        cost: tuple[float, float] | None = None,
    ) -> Any:
        """Return the rows with the columns that `dubito predict` adds.

        The result is a pandas frame if `rows` is one, and otherwise a polars frame.

        Args:
            level: The probability that the interval from `lower` to `upper` holds.
            quantiles: Levels, each of which adds a column such as `q_0.1`.
            above: Adds `p_above`, the chance that the target exceeds this value.
            total: Answer for the sum of the rows' targets, in one row.
            by: Columns, for each of whose values `total` gives a row.
            positive: The class that `cost` is about, or whose rows `total` counts.
            cost: That of missing the positive class and that of a false alarm. It adds the
                `decision` that is expected to cost least.

        >>> area = [30, 45, 50, 62, 70, 81, 95, 120]
        >>> rent = [610, 890, 1020, 1230, 1410, 1600, 1920, 2390]
        >>> model = db.fit_table({"area": area, "rent": rent}, "rent", method="linear")
        >>> round(model.predict_frame({"area": [40, 60]}, total=True)["prediction"].item(), -2)
        2000.0
        """
        questions = Questions.of(
            self.classes,
            self.adjustments,
            level=level,
            quantiles=quantiles,
            above=above,
            total=total,
            by=by,
            positive=positive,
            cost=cost,
        )
        table = self.read(rows)
        if not questions.is_total:
            answered = answers.with_predictions(self, table, questions)
            return answers.as_frame(answered, len(table.names), rows)
        answered, firsts = answers.summed(self, [table], questions)
        return answers.as_frame(
            answered, len({*map(table.find, questions.by)}), rows, firsts.numpy()
        )

    def novelty(self, inputs: Any) -> Tensor:
        """Return one number for each row, which is larger the less it is like the training rows.

        It is the Mahalanobis distance of the row's numbers, scaled to a mean of 0 and an sd of 1 on
        ordinary rows. A new label, a new gap or a value out of range makes it large too.
        """
        self._familiarity()
        values, dtype = self.arguments(inputs).args[0].detach(), self.placement.dtype
        pieces = values.split(self.encoding.rows_per_piece)
        return torch.cat([self.encoding.flags(v, dtype)["novelty"] for v in pieces]).to(dtype).cpu()

    def unfamiliar(self, inputs: Any, false_alarms: float | None = None) -> Tensor:
        """Return a mask `(rows,)` of the rows that are unlike the training data.

        Args:
            false_alarms: Also flag about this share of ordinary rows, by their `novelty`. None
                flags what `dubito predict` does, which is hardly any ordinary row.
        """
        values = self.arguments(inputs).args[0]
        mask = self.encoding.unfamiliar(values, self.placement.dtype)
        return mask if false_alarms is None else mask | super().unfamiliar(values, false_alarms)

    def novelty_limit(self, false_alarms: float) -> float:
        return self._familiarity().limit(false_alarms)

    def _familiarity(self) -> Familiarity:
        novelty = self.encoding.novelty
        if novelty is None or not novelty.familiarity.scores:
            raise InputError(NO_NOVELTY)
        return novelty.familiarity

    def as_tensor(self, inputs: Any) -> Tensor:
        """Return the rows as the one tensor that `as_module()` takes, which `torch.export` needs.

        It is `(rows, input columns)` in float64, in the training table's order. It holds numbers as
        they are, dates as days since 1970 in UTC, NaN for a gap in either, and labels as codes. In
        a mapping, numbers and dates may be such tensors already, and then keep their gradients.
        """
        features, tensors = self.encoding.features, {}
        if isinstance(inputs, Mapping):
            quantities = (f.name for f in features if not isinstance(f, CategoryFeature))
            tensors = {n: inputs[n] for n in quantities if isinstance(inputs.get(n), Tensor)}
            inputs = {name: cells for name, cells in inputs.items() if name not in tensors}
        if len(tensors) < len(features):
            table = self.read(inputs)
            unread = (f for f in features if f.name not in tensors)
            tensors |= {f.name: torch.tensor(f.read(table)) for f in unread}
        columns = [tensors[f.name].to(self.placement.device, torch.float64) for f in features]
        if any(column.ndim != 1 or column.shape != columns[0].shape for column in columns):
            raise InputError("the columns must be vectors of one length.")
        return torch.stack(columns, dim=1)

    def as_frame(self, values: Tensor) -> Any:
        """Return the rows of a tensor like that of `as_tensor`, as a polars frame."""
        return boxes.frame_of(self.encoding, self.arguments(values).args[0])

    def box(self, bounds: Any) -> Box:
        return boxes.box_of(self.encoding, bounds)

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        return self.inner.sample(count, seed=seed)

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        return self.inner.log_density(state)

    def to_arviz(self) -> Any:
        return self.inner.to_arviz()

    def arguments(self, given: Any) -> Inputs:
        values = given if isinstance(given, Tensor) else self.as_tensor(given)
        if values.shape[1:] != (count := len(self.encoding.features),):
            problem = f"the tensor is not (rows, {count})."
            raise InputError(f"{problem} Make it with the model's as_tensor.")
        return Inputs((values.to(self.placement.device, torch.float64),), {})

    def encode(self, arguments: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
        values = arguments.args[0]
        return self.as_inputs(values), self.encoding.flags(values, self.placement.dtype)

    def as_inputs(self, values: Tensor) -> Inputs:
        """Return what `outputs` takes. Inputs must be finite, so the gaps go beside the values."""
        values = values.to(self.placement.device)
        is_gap = is_missing(values)
        return Inputs((torch.where(is_gap, 0, values), is_gap), {})

    def outputs(self, inputs: Inputs) -> Outputs:
        values, encoded, finishing = self.network_inputs(inputs)
        outputs = self.inner.outputs(Inputs((encoded,), {}))
        if not inputs.is_traced:
            outputs = new_labels.apart(outputs, self.inner, self.encoding, values, encoded)
        return self.finished(outputs, **finishing)

    def network_inputs(self, inputs: Inputs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the values with filled copies, their encoding, and what `finished` takes."""
        (values, is_gap), encoding = inputs.args, self.encoding
        values, places = encoding.gap_filler(torch.where(is_gap, torch.nan, values))
        encode = encoding.encode if inputs.is_traced or inputs.requires_grad else encoding.inputs
        finishing = {} if places is None else {"places": places}
        if encoding.exposure is not None:
            exposures = values[None, :, encoding.exposure]
            finishing["offsets"] = exposures.maximum(exact_constant(1e-300, values)).log()
        return values, encode(values, self.placement.dtype), finishing

    def finished(
        self, outputs: Outputs, places: Tensor | None = None, offsets: Tensor | None = None
    ) -> Outputs:
        """Add the log exposures to the log means, and give each draw one copy of each row."""
        if offsets is not None:
            draws, joint = outputs.draws, outputs.joint
            draws = torch.stack([draws[..., 0] + offsets, draws[..., 1].to(offsets)], -1)
            later = joint and (lambda: self.finished(joint(), offsets=offsets))
            outputs = outputs._replace(draws=draws, joint=later)
        return gaps.gathered(outputs, places)

    def distribution(self, outputs: Outputs) -> Predictive:
        return self.encoding.outcome.predictive(outputs, self.likelihood)

    def read(self, source: Any, options: ReadOptions = DEFAULT_OPTIONS) -> Table:
        """Read a whole table, and give it the training table's headings if it has none."""
        encoding = self.encoding
        return encoding.matched(read_table(source, encoding.names, options, encoding.labels))

    def opened(self, source: Any, options: ReadOptions = DEFAULT_OPTIONS) -> Any:
        """Open a table, so that it can be read in pieces."""
        return opened(source, self.encoding.names, options, self.encoding.labels)

    def input_batches(self, source: Any) -> Iterable[Inputs]:
        return [self.as_inputs(self.arguments(source).args[0].detach())]

    def predict_pieces(self, values: Tensor, beside: Any) -> Iterator[tuple[Predictive, Any]]:
        """Predict a few rows' values at a time, and yield each piece with its rows of `beside`."""
        most = min(
            self.rows_per_piece(self.as_inputs(values[:1])), 16 * self.encoding.rows_per_piece
        )
        costs = 1 + gaps.FILLINGS * self.encoding.gap_filler.has_gap(values).long()
        sizes = ((costs.cumsum(0) - costs) // most).unique_consecutive(return_counts=True)[1]
        for piece, other in zip(
            *(t.split(sizes.tolist() or [0]) for t in (values, beside)), strict=True
        ):
            yield self.predictive(self.outputs(self.as_inputs(piece))), other

    def predict_observed(
        self, values: Tensor, observed: Observations
    ) -> Iterator[tuple[Predictive, Tensor]]:
        """Yield pieces with their targets, and note in each how its rows are to be scored."""
        for p, piece in self.predict_pieces(values, observed):
            marks = piece.weights, piece.censored, piece.written
            p.weights, p.censored, p.written = (t if t is None else t.to(p.device) for t in marks)
            yield p, piece.targets

    def predictions(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        encoding, outcome, rows, moved = self.encoding, self.encoding.outcome, 0, 0
        with self.opened(data) as tables:
            for table in tables:
                table = encoding.labelled(encoding.matched(table))
                if len(table):
                    rows, observed = rows + len(table), encoding.observations(table)
                    if not isinstance(outcome, ClassOutcome):
                        written = torch.tensor(outcome.written(table))
                        if count := int((observed.targets != written).sum()):
                            moved, observed = moved + count, replace(observed, written=written)
                    yield from self.predict_observed(encoding.values(table), observed)
        if not rows:
            raise InputError(f"{table.name}: {quoted(outcome.name)} is empty.")
        if moved:
            warnings.warn(
                f"{moved:,} of {rows:,} values of {quoted(outcome.name)} lie outside the range "
                "that the fit guessed. The NLL takes the nearest value within it, since theirs is "
                "infinite.",
                TrustWarning,
                stacklevel=2,
            )

    def has_seen(self, data: Any) -> bool:
        table = self.encoding.labelled(self.read(data))
        return len(table) > 0 and is_training_table(self.encoding, self.row_filter, table)

    def may_have_seen(self, inputs: Any) -> Tensor:
        values = self.arguments(inputs).args[0]
        if self.row_filter is None:
            return torch.ones(len(values), dtype=torch.bool)
        return torch.from_numpy(self.row_filter.may_hold(self.encoding.inputs(values.cpu())))

    @property
    def placement(self) -> Placement:
        return self.inner.placement

    @property
    def is_random(self) -> bool:
        return self.inner.is_random

    @property
    def target_range(self) -> Sequence[float] | None:
        return getattr(self.encoding.outcome, "extremes", None)

    @property
    def is_sparse(self) -> bool:
        inputs, rows = len(self.encoding.features), self.training_rows or math.inf
        return self.target_range is not None and rows <= min(_SPARSE_ROWS, _ROWS_AN_INPUT * inputs)

    def unskewed(self) -> tuple[Posterior, AsinhTransform] | None:
        outcome = self.encoding.outcome
        if not isinstance(outcome, NumberOutcome) or outcome.transform is None:
            return None
        plain = replace(outcome, transform=None, bounds=outcome.latent_bounds)
        return replace(self, encoding=replace(self.encoding, outcome=plain)), outcome.transform

    def coherent(self) -> Self:
        return replace(self, inner=self.inner.coherent())

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, inner=self.inner.map_tensors(change))
