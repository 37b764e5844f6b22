"""A posterior that takes tables and answers in the target's own units."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dubito.base.randomness import seeded
from dubito.checks import Check
from dubito.errors import InputError
from dubito.inference.posterior import Posterior
from dubito.predictive import Predictive
from dubito.tables.encoding import Encoding
from dubito.tables.outcomes import ClassOutcome
from dubito.tables.reading import opened, read_table
from dubito.tables.table import Table, quoted

#: Outputs held at a time, over all draws.
_PIECE = 2**21


def table_network(widths: Sequence[int], seed: int = 0, parts: int = 1) -> nn.Sequential:
    """From the inputs' width to the outputs', for so many Gaussians."""
    layers: list[nn.Module] = []
    with seeded(seed, torch.device("cpu")), torch.no_grad():
        for before, after in itertools.pairwise(widths[:-1]):
            layers += [nn.Linear(before, after, dtype=torch.float32), nn.SiLU()]
        last = nn.Linear(widths[-2], widths[-1], dtype=torch.float32)
        # Starting near a constant prediction keeps the first steps from chasing the noise.
        for parameter in last.parameters():
            parameter.mul_(0.1)
        if parts > 1:  # Equal parts would stay equal.
            last.bias[:parts] += torch.linspace(-0.5, 0.5, parts)
    return nn.Sequential(*layers, last)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class TablePosterior(Posterior):
    """`predict` and `evaluate` take a file's path, a data frame or a mapping of columns."""

    _inner: Posterior
    _encoding: Encoding
    #: The least hashes of the training rows, by which those are recognised.
    _sketch: tuple[int, ...] = ()

    @classmethod
    def _around(
        cls,
        inner: Posterior,
        encoding: Encoding,
        sketch: Sequence[int],
        checks: Sequence[Check] = (),
    ) -> Self:
        return cls(
            method=inner.method,
            likelihood=inner.likelihood,
            prior=inner.prior,
            engine=inner.engine,
            checks=(*checks, *inner.checks),
            estimates=inner.estimates,
            _inner=inner,
            _encoding=encoding,
            _sketch=tuple(sketch),
        )

    @property
    def classes(self) -> list[str] | None:
        """The labels of the columns of `probs`; None for a numeric target."""
        outcome = self._encoding.outcome
        return list(outcome.classes) if isinstance(outcome, ClassOutcome) else None

    def predict(self, inputs: Any) -> Predictive:
        found = self._inner.predict(self._encoded(inputs)[0])
        return self._adjusted(self._encoding.outcome.predictive(found))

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

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        return self._inner.log_density(state)

    def to_arviz(self) -> Any:
        return self._inner.to_arviz()

    def to(self, device: str | torch.device) -> Self:
        return replace(self, _inner=self._inner.to(device))

    @property
    def _range(self) -> Sequence[float] | None:
        return getattr(self._encoding.outcome, "extremes", None)

    def _functions(self, inputs: Any) -> Predictive:
        return self._of_encoded(self._encoded(inputs)[0])

    def _of_encoded(self, inputs: Tensor) -> Predictive:
        return self._adjusted(self._encoding.outcome.predictive(self._inner._functions(inputs)))

    def _pieces(self, inputs: Tensor, beside: Tensor) -> Iterator[tuple[Predictive, Tensor]]:
        for predictive, companion in in_pieces(self._inner, self._encoding, inputs, beside):
            yield self._adjusted(predictive), companion

    def _labelled(self, data: Any) -> Table:
        encoding = self._encoding
        return encoding.labelled(encoding.matched(read_table(data, encoding.names)))

    def _has_seen(self, data: Any) -> bool:
        table = self._labelled(data)
        inputs, targets = self._encoding.inputs(table)[0], self._encoding.outcome.targets(table)
        hashes = np.unique(row_hashes(inputs, targets))
        comparable = hashes[hashes <= max(self._sketch, default=0)]
        return len(comparable) > 0 and bool(np.isin(comparable, self._sketch).mean() > 0.3)

    def _on(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        with opened(data, self._encoding.names) as tables:
            yield from self._predictions(tables)

    def _predictions(self, tables: Iterable[Table]) -> Iterator[tuple[Predictive, Tensor]]:
        """For the rows that have a target, with those targets."""
        encoding, rows = self._encoding, 0
        for table in tables:
            table = encoding.labelled(encoding.matched(table))
            if len(table):
                encoding, rows = encoding.adapted(table), rows + len(table)
                inputs, targets = encoding.inputs(table)[0], encoding.outcome.targets(table)
                yield from self._pieces(inputs, targets)
        if not rows:
            raise InputError(f"{table.name}: {quoted(encoding.outcome.name)} is empty.")

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = self._inner._stored()
        return header | {"table": self._encoding.to_json() | {"sketch": self._sketch}}, tensors


def network_in(header: Mapping[str, Any]) -> nn.Sequential:
    """The one that a stored posterior of a table has."""
    shapes = [header["architecture"]["shapes"][name] for name in header["trainable"][::2]]
    return table_network([shapes[0][1], *(shape[0] for shape in shapes)])


def row_hashes(inputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
    """Of 48 bits. Inputs are rounded, so that another processor's arithmetic finds the same."""
    total = targets.double().numpy().view(np.uint64).copy()
    for column in inputs.numpy().T[:64]:
        total = (total ^ total >> 29) * np.uint64(0x9E3779B97F4A7C15)
        total += (4096 * column).round().astype(np.int64).view(np.uint64)
    return ((total ^ total >> 32) * np.uint64(0x9E3779B97F4A7C15) >> 16).astype(np.int64)


def in_pieces(
    posterior: Posterior, encoding: Encoding, inputs: Tensor, beside: Tensor
) -> Iterator[tuple[Predictive, Tensor]]:
    """Predictions for a few rows at a time, each with its rows of `beside`."""
    rows = max(1, _PIECE // max(1, posterior.predict(inputs[:1]).outputs.numel()))
    for part, companion in zip(inputs.split(rows), beside.split(rows), strict=True):
        yield encoding.outcome.predictive(posterior.predict(part)), companion
