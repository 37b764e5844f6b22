"""What `fit` returns."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base import storage
from dubito.base.batches import Inputs
from dubito.base.data import Data, input_batches
from dubito.base.files import as_path
from dubito.base.run import seeded
from dubito.base.settings import describe, whole_number
from dubito.checks import Check
from dubito.errors import InputError
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import PriorChoice
from dubito.likelihoods import Likelihood
from dubito.network import Network
from dubito.network.architecture import Architecture
from dubito.predictive import Predictive
from dubito.predictive.scores import Pointwise, pointwise

_RESOLVED = ("class_dim", "shift_labels")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Posterior(ABC):
    """What is known about a network's weights, with the checks that were run.

    Attributes:
        method: The method and its settings.
        likelihood: With whatever the data settled, such as the class axis.
        prior: The one given, or the one that the method chose.
        engine: What computed the gradients: "fused", "vmap" or "loop".
        checks: Each with a verdict and advice in plain words.
    """

    method: Any
    likelihood: Likelihood
    prior: PriorChoice
    engine: str
    checks: tuple[Check, ...] = ()

    @abstractmethod
    def predict(self, inputs: Any) -> Predictive:
        """The predictive distribution, the same at every call."""

    @abstractmethod
    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        """State dicts for the model, without repeats while the draws last."""

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """This posterior on another device."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which replaces an existing one only when it is complete."""
        storage.write(as_path(path), *self._stored())

    def __repr__(self) -> str:
        lines = [f"Posterior by {self.method!r}", f"likelihood: {self.likelihood!r}"]
        lines += [f"prior: {self.prior!r}", f"engine: {self.engine}", *map(str, self.checks)]
        return "\n".join(lines)

    @abstractmethod
    def _pointwise(self, data: Any) -> Pointwise:
        """What scores and checks need of each target element."""

    @abstractmethod
    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header and the tensors of its file."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SampledPosterior(Posterior):
    """Equally weighted draws, stored chain after chain."""

    network: Network
    draws: Draws
    chains: int

    def predict(self, inputs: Any) -> Predictive:
        parts, rows = [], 0
        with seeded(0, self.network.placement.device):
            for batch in input_batches(inputs, self.network.placement):
                batch.require_finite(rows)
                parts.append(self._outputs(batch))
                rows += parts[-1].shape[1]
        if not parts:
            raise InputError("there are no inputs to predict for.")
        if len(shapes := {part.shape[2:] for part in parts}) > 1:
            raise InputError(
                f"the batches give outputs of {len(shapes)} different shapes. "
                "Pad them to one length, or call predict on each batch."
            )
        outputs = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return Predictive(outputs, self.likelihood, self.draws.log_noise)

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        generator = torch.Generator().manual_seed(whole_number("seed", seed, at_least=0))
        order = torch.randperm(len(self.draws), generator=generator).tolist()
        chosen = [order[i % len(order)] for i in range(whole_number("count", count, at_least=1))]
        draws = self.draws
        return [self.network.state_dict(draws.weights[i], draws.buffers_of(i)) for i in chosen]

    def to(self, device: str | torch.device) -> Self:
        try:
            place = torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(f"{device!r} is not a device that torch can use here.") from error
        draws = self.draws.map(lambda tensor: tensor.to(place))
        return replace(self, network=self.network.to(place), draws=draws)

    def _outputs(self, inputs: Inputs) -> Tensor:
        return self.network.checked_outputs(self.draws.weights, self.draws.buffers, inputs)

    def _pointwise(self, data: Any) -> Pointwise:
        data = data if isinstance(data, Data) else Data(data, self.network.placement)
        with seeded(0, self.network.placement.device):
            return pointwise(self._predictions(data))

    def _predictions(self, data: Data) -> Iterator[tuple[Predictive, Tensor]]:
        rows = 0
        for batch in data:
            batch.inputs.require_finite(rows)
            outputs = self._outputs(batch.inputs)
            self.likelihood.check_targets(outputs, batch.targets, rows)
            yield Predictive(outputs, self.likelihood, self.draws.log_noise), batch.targets
            rows += batch.rows

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        network = self.network
        header = {
            "kind": "draws",
            **{name: describe(getattr(self, name)) for name in ("method", "likelihood", "prior")},
            # What the data settled, which a subclass of the user's own would otherwise lose.
            "resolved": {
                n: getattr(self.likelihood, n) for n in _RESOLVED if hasattr(self.likelihood, n)
            },
            "output": describe(network.output),
            "by_rows": network.placement.by_rows,
            "engine": self.engine,
            "chains": self.chains,
            # A value may be infinite, which JSON has no number for.
            "checks": [asdict(check) | {"value": repr(check.value)} for check in self.checks],
            "architecture": asdict(Architecture.of(network.module)),
            "trainable": list(network.layout.shapes),
        }
        drawn: Mapping[str, Any] = network.layout.shapes | dict(self.draws.buffers)
        tensors = {f"fixed/{n}": t for n, t in network.tensors.items() if n not in drawn}
        tensors |= {
            f"padding/{n}": values for n, (_, values) in network.layout.padding_rows.items()
        }
        return header, tensors | {f"draws/{n}": t for n, t in self.draws.tensors().items()}
