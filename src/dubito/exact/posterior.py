"""What the exact models share: plain tables of numbers, in float64."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base.batches import Inputs, Placement, as_tensor, require_finite
from dubito.base.data import Data, input_batches
from dubito.base.memory import as_device
from dubito.base.settings import describe
from dubito.checks import Check, checks_to_json, judge
from dubito.errors import InputError
from dubito.inference.posterior import Posterior
from dubito.predictive import Predictive

#: Of the outputs, for a model whose own summaries need none.
DRAWS = 100
#: Tuning leaves the data so much of a coefficient to determine, and the noise so much of a row.
LEAST_DETERMINED = 0.5


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ExactPosterior(Posterior):
    """Its own fields are tensors or settings, and all are stored."""

    engine: str = "exact"
    _columns: int
    _names: Sequence[str] = ()

    def predict(self, inputs: Any) -> Predictive:
        parts = [
            self._table(batch) for batch in input_batches(self._in_order(inputs), self._placement)
        ]
        if not parts:
            raise InputError("there are no inputs to predict for.")
        table = torch.cat(parts)
        require_finite(table, "the inputs")
        return self._adjusted(self._predict(table))

    def to(self, device: str | torch.device) -> Self:
        moved: dict[str, Any] = {n: t.to(as_device(device)) for n, t in self._tensors.items()}
        return replace(self, **moved)

    @abstractmethod
    def _predict(self, table: Tensor) -> Predictive: ...

    def _on(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        if isinstance(data, tuple | list) and len(data) == 2:
            data = self._in_order(data[0]), data[1]
        for batch in Data(data, self._placement):
            yield self.predict(self._table(batch.inputs)), batch.targets

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        plain = {f.name for f in fields(self)} - {"checks", "_adjustments", *self._tensors}
        settings = {name: describe(getattr(self, name)) for name in sorted(plain)}
        header = {"kind": "exact", "model": type(self).__name__, "settings": settings}
        return header | {"checks": checks_to_json(self.checks)}, dict(self._tensors)

    @property
    def _tensors(self) -> Mapping[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @property
    def _placement(self) -> Placement:
        return Placement(next(iter(self._tensors.values())).device, torch.float64)

    def _in_order(self, inputs: Any) -> Any:
        """A data frame's columns are found by name, if the training rows had names."""
        if not (self._names and (given := column_names(inputs))):
            return inputs
        if missing := [name for name in self._names if name not in given]:
            raise InputError(f"the inputs lack the columns {missing}.")
        return inputs[list(self._names)]

    def _table(self, inputs: Inputs) -> Tensor:
        if len(inputs.args) != 1 or inputs.kwargs:
            raise InputError("an exact model takes one table of inputs, (rows, columns).")
        table = as_table(inputs.args[0])
        if table.shape[1] != self._columns:
            raise InputError(
                f"the inputs have {table.shape[1]} columns, and the model has {self._columns}."
            )
        return table


def column_names(inputs: Any) -> tuple[str, ...]:
    names = tuple(getattr(inputs, "columns", ()))
    return (
        names if {type(name) for name in names} == {str} and len(set(names)) == len(names) else ()
    )


def collapsed(setting: str, left: float) -> list[Check]:
    """A check, if tuning stopped at `LEAST_DETERMINED`."""
    finding = {
        "prior_precision": "The evidence finds no effect, and would shrink the prior to a point.",
        "noise_sd": "The coefficients can fit every row, so the evidence finds no noise.",
    }[setting]
    remedy = f"Tuning stopped short of that, so the spread is a guess. Give {setting}."
    return (
        [judge(setting, left, finding, remedy, warn=True)] if left < 1.1 * LEAST_DETERMINED else []
    )


def as_table(inputs: Any) -> Tensor:
    table = as_tensor(inputs, "the inputs").double()
    if table.ndim not in (1, 2):
        raise InputError(f"the inputs have shape {tuple(table.shape)}. Give (rows, columns).")
    return table if table.ndim == 2 else table[:, None]


def training_rows(inputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """Copies, so that a later change to the user's arrays cannot reach the posterior."""
    table = as_table(inputs).clone()
    values = as_tensor(targets, "the targets").to(table, copy=True)
    if values.ndim not in (1, 2) or len(values) != len(table) or not values.numel():
        raise InputError(
            f"the inputs have shape {tuple(table.shape)} and the targets {tuple(values.shape)}. "
            "Give at least one row, with one target or one row of targets for each."
        )
    for what, tensor in (("the inputs", table), ("the targets", values)):
        require_finite(tensor, what)
        if not tensor.square().sum().square().isfinite():
            raise InputError(f"{what} are too large to square. Standardise them.")
    return table, values


def with_intercept(table: Tensor, intercept: bool) -> Tensor:
    return torch.nn.functional.pad(table, (int(intercept), 0), value=1)


def as_state_dict(coefficients: Tensor, intercept: bool) -> dict[str, Tensor]:
    """`(columns, ...)`, the intercept first, as the state of an nn.Linear."""
    matrix = coefficients.reshape(len(coefficients), -1).T.clone()
    return {"weight": matrix[:, 1:], "bias": matrix[:, 0]} if intercept else {"weight": matrix}


def normal_noise(shape: tuple[int, ...], seed: int, like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(like.device)
