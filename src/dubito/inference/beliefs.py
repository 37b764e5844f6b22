"""How a posterior's stored points become draws of the network's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dubito.base import storage
from dubito.base.batches import Inputs
from dubito.errors import InputError
from dubito.inference.draws import Draws
from dubito.network import Network

NO_DENSITY = "only the Gaussians of SWAG and VI have a log_density."


class Outputs(NamedTuple):
    """`(draws, rows, ...)`, with as many draws for each stored point."""

    draws: Tensor
    #: Where each point's outputs are exactly Gaussian: mean and variance, on a last axis.
    latent: Tensor | None = None

    @classmethod
    def join(cls, parts: Sequence["Outputs"], axis: int) -> "Outputs":
        if len(parts) == 1:
            return parts[0]
        latents = [part.latent for part in parts if part.latent is not None]
        latent = torch.cat(latents, axis) if len(latents) == len(parts) else None
        return cls(torch.cat([part.draws for part in parts], axis), latent)


class Belief(ABC):
    #: Its name in a file.
    kind: ClassVar[str]

    @abstractmethod
    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        """The same at every call."""

    @abstractmethod
    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws: ...

    def coherent(self) -> "Belief":
        """One whose draws are each a function of all rows, and not only right row by row."""
        return self

    def log_density(self, weights: Tensor) -> Tensor:
        raise InputError(NO_DENSITY)

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """JSON and tensors."""

    @classmethod
    @abstractmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self: ...

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        header, tensors = self.stored()
        return self.restore(header, {name: change(tensor) for name, tensor in tensors.items()})


def belief_of_kind(kind: str) -> type[Belief]:
    """Among Dubito's own classes that are imported already, as those of all methods are."""
    classes = Belief.__subclasses__()
    return {cls.kind: cls for cls in classes if cls.__module__.startswith("dubito.")}[kind]


@dataclass(frozen=True)
class Empirical(Belief):
    """The stored points are the draws.

    Attributes:
        statistics: What a sampler noted at each, `(chains, draws)`.
    """

    kind = "draws"
    statistics: Mapping[str, Tensor] = field(default_factory=dict)

    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        return Outputs(network.outputs(points.weights, points.buffers, inputs))

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
        return points[order[torch.arange(count) % len(points)]]

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {}, dict(self.statistics)

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        return cls(tensors)


@dataclass(frozen=True)
class Mixture(Belief):
    """Equally weighted members, each with as many of the points."""

    kind = "mixture"
    members: Sequence[Belief]

    @staticmethod
    def of(members: Sequence[Belief]) -> Belief:
        return (
            Empirical() if all(isinstance(one, Empirical) for one in members) else Mixture(members)
        )

    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        return Outputs.join(
            [one.outputs(network, own, inputs) for one, own in self._shares(points)], 0
        )

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.randint(len(self.members), (count,), generator=generator)
        seeds = torch.randint(2**62, (len(self.members),), generator=generator).tolist()
        parts = [
            one.sample(network, own, wanted, seeds[index])
            for index, (one, own) in enumerate(self._shares(points))
            if (wanted := int((chosen == index).sum()))
        ]
        return Draws.join(parts)[torch.randperm(count, generator=generator)]

    def coherent(self) -> Belief:
        return Mixture([member.coherent() for member in self.members])

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        headers = []
        tensors: dict[str, Tensor] = {}
        for index, member in enumerate(self.members):
            header, own = member.stored()
            headers.append({"kind": member.kind, "belief": header})
            tensors |= {f"{index}/{name}": tensor for name, tensor in own.items()}
        return {"members": headers}, tensors

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        return cls(
            [
                belief_of_kind(member["kind"]).restore(
                    member["belief"], storage.under(f"{index}/", tensors)
                )
                for index, member in enumerate(header["members"])
            ]
        )

    def _shares(self, points: Draws) -> list[tuple[Belief, Draws]]:
        share = len(points) // len(self.members)
        return [(one, points[i * share : (i + 1) * share]) for i, one in enumerate(self.members)]
