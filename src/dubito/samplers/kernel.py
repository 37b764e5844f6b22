"""What every sampler looks like."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

#: Positions `(chains, K)` give log densities `(chains,)` in float64, and their gradients.
LogDensity = Callable[[Tensor], tuple[Tensor, Tensor]]
#: Fresh standard normal noise in the shape of its argument.
Noise = Callable[[Tensor], Tensor]

State = TypeVar("State")
Info = TypeVar("Info", covariant=True)


class Kernel(Protocol[State, Info]):
    """One step of all chains. The state carries on; the info is for diagnostics only."""

    def init(self, position: Tensor, noise: Noise) -> State: ...

    def step(self, state: State, noise: Noise) -> tuple[State, Info]: ...


def chain_noise(seeds: Sequence[int], device: torch.device) -> Noise:
    """A stream for each chain, so that none depends on which others run beside it."""
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def noise(like: Tensor) -> Tensor:
        values = torch.empty_like(like)
        for row, generator in zip(values, generators, strict=True):
            row.normal_(generator=generator)
        return values

    return noise
