"""A posterior that takes tables and answers in the target's own units."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dubito.base.run import seeded
from dubito.checks import Check
from dubito.errors import InputError
from dubito.inference.posterior import Posterior
from dubito.predictive import Predictive
from dubito.predictive.scores import Pointwise, pointwise
from dubito.tables.encoding import Encoding
from dubito.tables.outcomes import ClassOutcome
from dubito.tables.reading import opened, read_table
from dubito.tables.table import Table, quoted

#: Outputs held at a time, over all draws.
_PIECE = 2**21


def table_network(
    encoding: Encoding, hidden: Sequence[int], seed: int = 0, inputs: int | None = None
) -> nn.Sequential:
    layers: list[nn.Module] = []
    with seeded(seed, torch.device("cpu")), torch.no_grad():
        for before, after in zip([inputs or encoding.width, *hidden], hidden, strict=False):
            layers += [nn.Linear(before, after, dtype=torch.float32), nn.SiLU()]
        last = nn.Linear(hidden[-1], encoding.outcome.width, dtype=torch.float32)
        # Starting near a constant prediction keeps the first steps from chasing the noise.
        for parameter in last.parameters():
            parameter.mul_(0.1)
        if (parts := getattr(encoding.outcome, "parts", 1)) > 1:  # Equal parts would stay equal.
            last.bias[:parts] += torch.linspace(-0.5, 0.5, parts)
    return nn.Sequential(*layers, last)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TablePosterior(Posterior):
    """`predict` and `evaluate` take a file's path, a data frame or a mapping of columns."""

    _inner: Posterior
    _encoding: Encoding
    _hidden: tuple[int, ...]

    @classmethod
    def around(
        cls,
        inner: Posterior,
        encoding: Encoding,
        hidden: Sequence[int],
        checks: Sequence[Check] = (),
    ) -> Self:
        inner = replace(inner, checks=(*checks, *inner.checks))
        return cls(
            method=inner.method,
            likelihood=inner.likelihood,
            prior=inner.prior,
            engine=inner.engine,
            checks=inner.checks,
            estimates=inner.estimates,
            _inner=inner,
            _encoding=encoding,
            _hidden=tuple(hidden),
        )

    @classmethod
    def restore(
        cls, stored: Mapping[str, Any], fill: Callable[[nn.Module | None], Posterior]
    ) -> Self:
        encoding, hidden = Encoding.from_json(stored), stored["hidden"]
        return cls.around(
            fill(table_network(encoding, hidden) if hidden else None), encoding, hidden
        )

    @property
    def classes(self) -> list[str] | None:
        """The labels of the columns of `probs`; None for a numeric target."""
        outcome = self._encoding.outcome
        return list(outcome.classes) if isinstance(outcome, ClassOutcome) else None

    def predict(self, inputs: Any) -> Predictive:
        return self._encoding.outcome.predictive(self._inner.predict(self._encoded(inputs)[0]))

    def unfamiliar(self, inputs: Any) -> Tensor:
        """Which rows are unlike the training data."""
        return self._encoded(inputs)[1]

    def _with_classes(self, classes: Iterable[str]) -> Self:
        outcome = ClassOutcome(name=self._encoding.outcome.name, classes=tuple(map(str, classes)))
        return replace(self, _encoding=replace(self._encoding, outcome=outcome))

    def _encoded(self, inputs: Any) -> tuple[Tensor, Tensor]:
        encoding = self._encoding
        return encoding.inputs(encoding.matched(read_table(inputs, encoding.names)))

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        return self._inner.sample(count, seed=seed)

    def to_arviz(self) -> Any:
        return self._inner.to_arviz()

    def to(self, device: str | torch.device) -> Self:
        return replace(self, _inner=self._inner.to(device))

    def _pointwise(self, data: Any) -> Pointwise:
        with opened(data, self._encoding.names) as tables:
            return pointwise(self._predictions(tables))

    def _predictions(self, tables: Iterable[Table]) -> Iterator[tuple[Predictive, Tensor]]:
        """For the rows that have a target, with those targets."""
        encoding, rows = self._encoding, 0
        for table in tables:
            table = encoding.labelled(encoding.matched(table))
            if len(table):
                encoding, rows = encoding.adapted(table), rows + len(table)
                inputs, targets = encoding.inputs(table)[0], encoding.outcome.targets(table)
                yield from in_pieces(self._inner, encoding, inputs, targets)
        if not rows:
            raise InputError(f"{table.name}: {quoted(encoding.outcome.name)} is empty.")

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = self._inner._stored()
        return header | {"table": self._encoding.to_json() | {"hidden": self._hidden}}, tensors


def in_pieces(
    posterior: Posterior, encoding: Encoding, inputs: Tensor, beside: Tensor
) -> Iterator[tuple[Predictive, Tensor]]:
    """Predictions for a few rows at a time, each with its rows of `beside`."""
    rows = max(1, _PIECE // max(1, posterior.predict(inputs[:1]).outputs.numel()))
    for part, companion in zip(inputs.split(rows), beside.split(rows), strict=True):
        yield encoding.outcome.predictive(posterior.predict(part)), companion
