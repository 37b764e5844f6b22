"""How a whole table is turned into tensors, the same way at fitting and ever after."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.tables.features import CategoryFeature, Feature, NumberFeature, learn_feature
from dubito.tables.notices import about_headings, about_labels
from dubito.tables.outcomes import ClassOutcome, NumberOutcome, Outcome, Task, learn_outcome
from dubito.tables.reading import Table, quoted

MIN_ROWS = 8
_FEATURES: dict[str, type[Feature]] = {"number": NumberFeature, "category": CategoryFeature}
_OUTCOMES: dict[str, type[Outcome]] = {"number": NumberOutcome, "class": ClassOutcome}


@dataclass(frozen=True)
class Encoding:
    features: Sequence[Feature]
    outcome: Outcome

    @classmethod
    def learn(
        cls, table: Table, target: str, task: Task | None, drop: Sequence[str]
    ) -> tuple["Encoding", list[str]]:
        """Also gives notices of whatever is set aside or assumed."""
        target, dropped = table.find(target), [table.find(name) for name in drop]
        if target in dropped:
            raise InputError(f"{quoted(target)} is the target, so it cannot be dropped.")
        outcome, notices = learn_outcome(table, target, task)
        usable = cls([], outcome).labelled(table)
        if len(usable) < MIN_ROWS:
            raise InputError(
                f"{table.name} has {len(usable)} rows with a value for {quoted(target)}. "
                f"Fitting needs at least {MIN_ROWS}."
            )
        features = []
        for name, heading in zip(table.names, table.headings, strict=True):
            if name == target or name in dropped:
                continue
            try:
                feature = learn_feature(usable, name) if heading.strip() else "it has no heading"
            except InputError as error:
                raise InputError(f"{error} To do without the column, use --drop.") from None
            if isinstance(feature, str):
                notices.append(f"Set aside {quoted(name)}: {feature}.")
            else:
                features.append(feature)
        for column in (*features, outcome):
            if isinstance(column, CategoryFeature | ClassOutcome):
                notices += about_labels(usable, column.name)
        numeric = [
            c.name for c in (*features, outcome) if isinstance(c, NumberFeature | NumberOutcome)
        ]
        notices += about_headings(numeric)
        if not features:
            raise InputError(
                " ".join(
                    [f"{table.name} has no column to predict {quoted(target)} from.", *notices[:3]]
                )
            )
        return cls(features, outcome), notices

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.features)

    def labelled(self, table: Table) -> Table:
        """The rows that have a target."""
        present = np.flatnonzero(self.outcome.present(table))
        if not len(present):
            raise InputError(f"{table.name}: {quoted(self.outcome.name)} is empty.")
        return table if len(present) == len(table) else table.rows(present)

    def inputs(self, table: Table) -> tuple[Tensor, Tensor]:
        """The network's inputs, and which rows hold a value unlike those in training."""
        parts, unfamiliar = zip(*(feature.encode(table) for feature in self.features), strict=True)
        return torch.from_numpy(np.hstack(parts)), torch.from_numpy(np.any(unfamiliar, axis=0))

    def to_json(self) -> dict[str, Any]:
        return {
            "features": [_tagged(feature, _FEATURES) for feature in self.features],
            "outcome": _tagged(self.outcome, _OUTCOMES),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Encoding":
        features = [_untagged(feature, _FEATURES) for feature in stored["features"]]
        return cls(features, _untagged(stored["outcome"], _OUTCOMES))


def _tagged(column: Feature | Outcome, kinds: Mapping[str, type]) -> dict[str, Any]:
    return {
        "kind": next(k for k, cls in kinds.items() if isinstance(column, cls)),
        **asdict(column),
    }


def _untagged(stored: Mapping[str, Any], kinds: Mapping[str, type]) -> Any:
    return kinds[stored["kind"]](**{key: value for key, value in stored.items() if key != "kind"})
