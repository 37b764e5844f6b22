"""This module turns a whole table into tensors, the same way at fitting and ever after."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.registry import Registered
from dubito.tables.encoding.columns import learn_feature, learn_labels
from dubito.tables.encoding.design import Design, DesignMatrix, Layout
from dubito.tables.encoding.features import CategoryFeature, DateFeature, Feature, NumberFeature
from dubito.tables.encoding.gaps import GapFiller, precision_of
from dubito.tables.encoding.notices import about_labels, about_set_aside
from dubito.tables.encoding.novelty import Novelty
from dubito.tables.encoding.observations import Observations, amounts, censored
from dubito.tables.encoding.outcomes import ClassOutcome, Outcome
from dubito.tables.encoding.point_masses import point_masses
from dubito.tables.encoding.targets import Task, learn_outcome
from dubito.tables.encoding.terms import TermMatrix
from dubito.tables.limits import MIN_ROWS
from dubito.tables.parsing.dates import DateFormat
from dubito.tables.parsing.numbers import NumberFormat, Values
from dubito.tables.table import Table, key_of, quoted

#: Point masses and novelty are learnt from at most so many rows, which bounds their cost.
_SAMPLE_ROWS = 100_000
#: So many inputs are encoded at a time, which keeps the float64 steps in the cache.
_INPUTS_PER_PIECE = 2**18


@dataclass(frozen=True)
class Encoding(Registered):
    """An encoding says how a table's columns become inputs and targets.

    Attributes:
        columns: The names of all the training table's columns, in order.
        set_aside: The name and the reason, for each column that is neither an input nor the target.
        design: The terms beside the network, whose columns follow the network's inputs.
        precision: Of the standardised numbers and dates, for filling new gaps.
        weight, event: The columns that say how much each row counts, and whether it is complete.
    """

    features: tuple[Feature, ...]
    outcome: Outcome
    columns: Sequence[str] = ()
    has_headings: bool = True
    novelty: Novelty | None = None
    set_aside: Sequence[tuple[str, str]] = ()
    design: Design | None = None
    precision: Tensor | None = field(default=None, compare=False, repr=False)
    weight: str | None = None
    event: str | None = None

    @classmethod
    def learn(
        cls,
        table: Table,
        target: str,
        task: Task | None = None,
        drop: Sequence[str] = (),
        keep: Sequence[str] = (),
        *,
        roles: Mapping[str, str] | None = None,
    ) -> tuple["Encoding", list[str]]:
        """Return the encoding of a training table, and notices of what is set aside or assumed.

        `roles` names columns. The "group" is read as labels, whatever it holds. The "weight", the
        "event" and the "exposure" are no inputs.
        """
        target, dropped, forced = table.find(target), *({*map(table.find, n)} for n in (drop, keep))
        if target in dropped:
            raise InputError(f"{quoted(target)} is the target, so it cannot be dropped.")
        outcome, notices, roles = learn_outcome(table, target, task), list[str](), roles or {}
        usable = cls((), outcome).labelled(table)
        if len(usable) < MIN_ROWS:
            raise InputError(
                f"{table.name} has {len(usable)} rows with a value for {quoted(target)}. "
                f"Fitting needs at least {MIN_ROWS}."
            )
        learnt: dict[str, Feature | str] = dict.fromkeys(sorted(dropped), "it was dropped")
        learnt |= {
            roles[r]: f"it is the {r}" for r in ("weight", "event", "exposure") if r in roles
        }
        said = set(learnt)
        others = [name for name in table.names if name != target and name not in said]
        targets = standardised_targets(outcome, usable)
        for name in others:
            try:
                is_kept = name in forced or len(others) == 1
                learn = learn_labels if name == roles.get("group") else learn_feature
                learnt[name] = learn(usable, name, targets, keep=is_kept)
            except InputError as error:
                raise InputError(f"{error} To do without the column, use --drop.") from None
        features = tuple(feature for feature in learnt.values() if not isinstance(feature, str))
        set_aside = tuple((name, why) for name, why in learnt.items() if isinstance(why, str))
        notices += about_set_aside([pair for pair in set_aside if pair[0] not in said])
        if not features:
            problem = f"{table.name} has no column to predict {quoted(target)} from."
            raise InputError(" ".join([problem, *notices[:3]]))
        for column in (*features, outcome):
            if isinstance(column, CategoryFeature | ClassOutcome):
                notices += about_labels(usable, column)
        encoding = cls(features, outcome, tuple(table.names), table.has_headings, None, set_aside)
        encoding = encoding._with_point_masses(usable)
        return replace(encoding, weight=roles.get("weight"), event=roles.get("event")), [
            *table.notices,
            *notices,
        ]

    def _with_point_masses(self, table: Table) -> "Encoding":
        table = table.rows(slice(None, None, -(-len(table) // _SAMPLE_ROWS)))
        targets = standardised_targets(self.outcome, table)
        features = (
            replace(f, point_masses=point_masses(f.read(table), targets))
            if isinstance(f, NumberFeature)
            else f
            for f in self.features
        )
        return replace(self, features=tuple(features))

    def familiar_with(self, values: Tensor) -> "Encoding":
        """Add what needs all the columns at once: the novelty test, and how to fill gaps."""
        values, columns = values[:: -(-len(values) // _SAMPLE_ROWS)], []
        for feature, place, column in zip(self.features, self.places, values.T, strict=True):
            if isinstance(feature, NumberFeature) and not (
                feature.time_input or feature.is_exposure
            ):
                # An indicator is far from Gaussian, and its rare value is no novelty.
                is_quantity = ((column != 0) & (column != 1) & ~column.isnan()).any()
                columns += [place.start] * bool(is_quantity)
        plain = replace(self, design=None, novelty=None)
        columns = columns or list(range(self.places[-1].stop))
        novelty = Novelty.of(plain.inputs(values), columns) if columns else None
        return replace(self, novelty=novelty, precision=precision_of(self.features, values))

    def without_reading(self, name: str) -> "Encoding":
        """Return the encoding for rows that lack this column of weights, or of labels.

        Their labels then count as new.
        """
        features = (
            replace(f, is_read=False) if f.name == name and isinstance(f, CategoryFeature) else f
            for f in self.features
        )
        columns = tuple(column for column in self.columns if column != name)
        set_aside = tuple(pair for pair in self.set_aside if pair[0] != name)
        return replace(self, features=tuple(features), columns=columns, set_aside=set_aside)

    def up_to(self, values: Tensor) -> "Encoding":
        """Return the encoding for a fit whose time runs only as far as it does in these rows."""
        if self.design is None or (index := self.design.time) is None:
            return self
        features, times = list(self.features), values[:, index].numpy()
        times, feature = np.unique(times[~np.isnan(times)]), features[index]
        assert not isinstance(feature, CategoryFeature)
        features[index] = replace(feature, scale=replace(feature.scale, high=float(times[-1])))
        return replace(self, features=tuple(features), design=self.design.over(times))

    @property
    def width(self) -> int:
        """Return the number of the network's inputs. If no feature gives one, it gets a 0."""
        return max(1, self.places[-1].stop)

    @property
    def total_width(self) -> int:
        """Return the number of columns that a row is encoded in, with those of the design."""
        return self.width + (self.layout.width if self.design else 0)

    @property
    def layout(self) -> Layout:
        return self.design_matrix.layout

    @cached_property
    def design_matrix(self) -> DesignMatrix:
        assert self.design is not None
        return DesignMatrix(self.design, self.features)

    @cached_property
    def gap_filler(self) -> GapFiller:
        return GapFiller(self.features, self.precision)

    @property
    def rows_per_piece(self) -> int:
        return max(1, _INPUTS_PER_PIECE // max(self.total_width, len(self.features)))

    @cached_property
    def places(self) -> list[slice]:
        """Return each feature's slice of the network's inputs."""
        edges = itertools.accumulate((len(feature.terms()) for feature in self.features), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    @property
    def names(self) -> list[str]:
        """Return the names of the columns that are read, with the target last."""
        return [column.name for column in (*self.features, self.outcome)]

    @cached_property
    def labels(self) -> frozenset[str]:
        """Return the labels of all columns and the classes, in lower case."""
        spellings = [f.spellings for f in self.features if isinstance(f, CategoryFeature)]
        known = itertools.chain(*spellings, getattr(self.outcome, "classes", ()))
        return frozenset(label.strip().lower() for label in known) - {""}

    @property
    def formats(self) -> dict[str, NumberFormat | DateFormat]:
        """Return how the training table wrote each column of numbers or dates."""
        columns: Any = (*self.features, self.outcome)
        return {
            c.name: c.date_format if isinstance(c, DateFeature) else c.number_format
            for c in columns
            if not isinstance(c, CategoryFeature | ClassOutcome)
        }

    def matched(self, table: Table) -> Table:
        """Give a table without headings the training table's, with or without the target."""
        if table.has_headings:
            self._require_distinct(table)
            return table
        without = [name for name in self.columns if name != self.outcome.name]
        names = next((n for n in (self.columns, without) if len(n) == len(table.names)), None)
        if names is None or (self.has_headings and table.reading.header != 0):
            raise InputError(
                f"{table.name} seems to have no headings, and has {len(table.names)} columns. Add "
                f"headings; or give the training table's {len(self.columns)} columns in order, "
                "with or without the target, and add --header 0."
            )
        return replace(table, headings=tuple(names), has_headings=True)

    def _require_distinct(self, table: Table) -> None:
        """Refuse to let one column stand in for another that differs only in case or spacing."""
        present = set(table.names)
        if not (absent := [f.name for f in self.features if f.name not in present]):
            return
        taken = {key_of(name) for name in self.columns if name in present}
        for name in absent:
            if key_of(name) in taken:
                raise InputError(f"{table.name} has no column {quoted(name)}.")

    def labelled(self, table: Table) -> Table:
        """Return the rows that have a target."""
        present = np.flatnonzero(self.outcome.present(table))
        return table if len(present) == len(table) else table.rows(present)

    def observations(self, table: Table, exposure: str | None = None) -> Observations:
        """Return the targets of rows that have one. If they lack the weights, all count alike."""
        targets, weights, exposures = self.outcome.targets(table), None, None
        if self.weight is not None and key_of(self.weight) in map(key_of, table.names):
            weights = amounts(table, self.weight, "weight")
        if self.exposure is not None:
            exposure = self.features[self.exposure].name
        if exposure is not None:
            exposures = amounts(table, exposure, "exposure")
            if (is_impossible := (exposures == 0) & (targets > 0)).any():
                complaint = (
                    f"leaves no room for a count, and {quoted(self.outcome.name)} is above 0."
                )
                raise table.fault(exposure, is_impossible.numpy(), complaint)
        is_censored = None if self.event is None else censored(table, self.event)
        return Observations(targets, weights, is_censored, exposures)

    @cached_property
    def exposure(self) -> int | None:
        """Return the index of the feature that multiplies a count's mean, if there is one."""
        marked = (i for i, f in enumerate(self.features) if getattr(f, "is_exposure", False))
        return next(marked, None)

    def values(self, table: Table) -> Tensor:
        """Return `(rows, features)` in float64: numbers, days since 1970, and labels' codes."""
        columns = np.empty((len(self.features), len(table)))
        for column, feature in zip(columns, self.features, strict=True):
            column[:] = feature.read(table)
        return torch.from_numpy(columns).T

    def encode(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the inputs `(rows, total_width)`."""
        inputs = self._matrices[0](values, dtype)
        inputs = inputs if self.places[-1].stop else torch.zeros_like(values[:, :1], dtype=dtype)
        return torch.cat([inputs, self.design_matrix(values, dtype)], 1) if self.design else inputs

    def flags(self, values: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return by name how unlike the training rows these are.

        "unfamiliar" is a mask. "novelty" is there if the encoding has the scores that scale it.
        """
        terms, flags = self._matrices
        has_odd_cell = flags(values, dtype).sum(1) > 0
        if self.novelty is None:
            return {"unfamiliar": has_odd_cell}
        novelty = self.novelty(terms(values, dtype), has_odd_cell)
        scored = {"novelty": novelty} if self.novelty.familiarity.scores else {}
        return {"unfamiliar": novelty > self.novelty.limit} | scored

    def inputs(self, rows: Table | Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return what `encode` does, a piece at a time, for a table or its values."""
        values = self.values(rows) if isinstance(rows, Table) else rows.detach()
        inputs = values.new_empty(len(values), self.total_width, dtype=dtype)
        step = self.rows_per_piece
        for start in range(0, len(values), step):
            inputs[start : start + step] = self.encode(values[start : start + step], dtype)
        return inputs

    def unfamiliar(self, rows: Table | Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return that one of the `flags` on the CPU, for a table or its values."""
        values = self.values(rows) if isinstance(rows, Table) else rows.detach().cpu()
        pieces = values.split(self.rows_per_piece)
        return torch.cat([self.flags(piece, dtype)["unfamiliar"] for piece in pieces])

    @cached_property
    def _matrices(self) -> tuple[TermMatrix, TermMatrix]:
        terms = TermMatrix(feature.terms() for feature in self.features)
        return terms, TermMatrix(feature.flags() for feature in self.features)


def standardised_targets(outcome: Outcome, table: Table) -> Values:
    """Return `(rows, k)`: the targets' ranks, or indicators of the ten commonest classes."""
    targets = outcome.targets(table).numpy()
    if isinstance(outcome, ClassOutcome):
        columns = targets[:, None] == np.argsort(-np.bincount(targets), kind="stable")[:10]
    else:
        columns = np.searchsorted(np.sort(targets), targets)[:, None]
    return (columns - columns.mean(0)) / np.maximum(columns.std(0), 0.1)
