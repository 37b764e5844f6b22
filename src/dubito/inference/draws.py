"""Points of a posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubito.base import storage


@dataclass(frozen=True)
class Draws:
    """All that differs between draws, each with the draws as its first axis.

    Attributes:
        weights: The trainable parameters, flat.
        log_noise: The likelihood's inferred noise levels; it has no columns if there are none.
        buffers: Fixed tensors that are a draw's own, such as BatchNorm statistics.
    """

    weights: Tensor
    log_noise: Tensor
    buffers: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, index: slice | Tensor) -> "Draws":
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Draws":
        return Draws.from_tensors({name: change(value) for name, value in self.tensors().items()})

    def at(self, weights: Tensor) -> "Draws":
        """Other weights `(S, D)`, each with the noise and the buffers of the first of these."""
        rest = Draws(self.weights[:1, :0], self.log_noise, self.buffers)
        return replace(rest[torch.zeros(len(weights), dtype=torch.long)], weights=weights)

    def where(self, keep: Tensor, other: "Draws") -> "Draws":
        """These draws where `keep` is true, and the other's elsewhere."""
        index = torch.arange(len(self), device=keep.device)
        return Draws.join([self, other])[index.where(keep, index + len(self))]

    def buffers_of(self, draw: int) -> dict[str, Tensor]:
        return {name: values[draw] for name, values in self.buffers.items()}

    def tensors(self) -> dict[str, Tensor]:
        buffers = {f"buffers/{name}": values for name, values in self.buffers.items()}
        return {"weights": self.weights, "log_noise": self.log_noise, **buffers}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Draws":
        return cls(tensors["weights"], tensors["log_noise"], storage.under("buffers/", tensors))

    @classmethod
    def join(cls, parts: Sequence["Draws"]) -> "Draws":
        each = [part.tensors() for part in parts]
        return cls.from_tensors({name: torch.cat([t[name] for t in each]) for name in each[0]})
