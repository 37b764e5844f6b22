"""The loops of Adam, SGHMC, MCLMC and NUTS inside the kernel.

A gradient of a small network takes tens of microseconds, and a step of any in torch takes
hundreds. Each loop is tested step for step against its twin in `dubito.samplers`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubito.network.kernel import library
from dubito.network.kernel.density import FusedDensity
from dubito.network.kernel.library import address
from dubito.samplers.adam import Adam
from dubito.samplers.hamiltonian import Info, State
from dubito.samplers.mclmc import Chains, Pace
from dubito.samplers.nuts import NoUTurn


class Minibatches:
    """An endless stream of whole tiles, in a new order each epoch. The rows must be mixed."""

    _carried = ("_waiting",)

    def __init__(self, density: FusedDensity, rows: int) -> None:
        self._density, self._tiles = density, max(1, round(rows / library.TILE))
        self._waiting = torch.zeros(0, dtype=torch.long)
        self.steps_per_call = self.next(0).steps_per_call

    def next(self, steps: int) -> FusedDensity:
        wanted, tiles = steps * self._tiles, len(self._density.inputs)
        epochs = range(math.ceil((wanted - len(self._waiting)) / tiles))
        order = torch.cat([self._waiting, *(torch.randperm(tiles) for _ in epochs)])
        self._waiting = order[wanted:]
        return replace(self._density, batches=order[:wanted].view(steps, self._tiles))


def run_langevin(
    density: FusedDensity,
    seeds: Sequence[int],
    first_step: int,
    strides: Tensor,
    temperature: float,
    position: Tensor,
    **vectors: Tensor,
) -> None:
    """A step for each row of `strides`. The vectors are those of kernel.h."""
    keys = _keys(seeds)
    arguments = library.Langevin(
        first_step=first_step,
        steps=len(strides),
        seeds=address(keys, torch.uint32, (len(position), 2)),
        strides=address(strides, torch.float64, (len(strides), 3)),
        temperature=temperature,
        **{
            name: address(vectors[name], shape=position.shape)
            for name in ("reaches", "centres", "momenta", "virials", "squares")
        },
    )
    density.run(library.Task.LANGEVIN, position, arguments, len(strides))


def _keys(seeds: Sequence[int]) -> Tensor:
    return torch.tensor([divmod(seed, 2**32) for seed in seeds], dtype=torch.uint32)


def run_adam(density: FusedDensity, adam: Adam, rates: Tensor) -> None:
    """Take a step for each column of `rates`, which is `(chains, steps)`."""
    rates, shape = rates.contiguous(), adam.position.shape
    steps = rates.shape[1]
    arguments = library.Adam(
        first_step=adam.steps,
        steps=steps,
        rates=address(rates, torch.float64, (shape[0], steps)),
        mean=address(adam.mean, shape=shape),
        square=address(adam.square, shape=shape),
    )
    density.run(library.Task.ADAM, adam.position, arguments, steps)
    adam.steps += steps


@dataclass(frozen=True)
class CompiledNoUTurn(NoUTurn):
    log_density: FusedDensity

    def transition(self, state: State, momentum: Tensor, uniforms: Tensor) -> tuple[State, Info]:
        assert 0 < self.max_depth <= library.MAX_DEPTH
        state, shape = State(*(part.clone() for part in state)), state.position.shape
        strides, info = (
            self.step_size.float()[:, None] * self.scale,
            uniforms.new_empty(shape[0], 3),
        )
        count = 2 * self.max_depth + 2**self.max_depth
        arguments = library.Nuts(
            max_depth=self.max_depth,
            strides=address(strides, shape=shape),
            momenta=address(momentum, shape=shape),
            uniforms=address(uniforms, torch.float64, (shape[0], count)),
            values=address(state.log_density, torch.float64, shape[:1]),
            gradients=address(state.gradient, shape=shape),
            info=address(info, torch.float64),
        )
        self.log_density.run(library.Task.NUTS, state.position, arguments, steps=16)
        return state, Info(info[:, 0], info[:, 1] > 0, info[:, 2].long())


class CompiledChains(Chains):
    _carried = ("position", "pace", "scale", "_velocity", "_steps")

    def __init__(
        self,
        density: FusedDensity,
        position: Tensor,
        pace: Pace,
        max_error: float,
        seeds: Sequence[int],
    ) -> None:
        super().__init__(position, pace, max_error)
        self._density = density
        self._seeds = _keys(seeds)
        # Step t uses draws 2t and 2t + 1, so step 0 is left for the first velocity.
        self._steps = 1
        self._velocity = torch.nn.functional.normalize(self.noise(0), dim=1)

    def noise(self, draw: int) -> Tensor:
        """The kernel's noise, which depends only on the chain's seed and on `draw`."""
        values = torch.empty(self.position.shape, dtype=torch.float32)
        arguments = library.Noise(self._seed_address(), draw, address(values))
        self._density.run(library.Task.NOISE, values, arguments)
        return values

    def advance(self, steps: int, aims: Tensor | None = None) -> Tensor:
        position, shape = self.position.clone(), self.position.shape
        paces = torch.stack(self.pace, dim=1)
        errors = paces.new_empty(shape[0], steps)
        arguments = library.Mclmc(
            first_step=self._steps,
            steps=steps,
            seeds=self._seed_address(),
            velocities=address(self._velocity, shape=shape),
            scales=address(self.scale, shape=shape),
            paces=address(paces, torch.float64, (shape[0], len(Pace._fields))),
            max_error=self.max_error,
            energy_variances=address(aims, torch.float64, (steps,)),
            errors=address(errors, torch.float64),
        )
        self._density.run(library.Task.MCLMC, position, arguments, 2 * steps)
        self.position, self.pace = position, Pace(*paces.unbind(1))
        self._steps += steps
        return errors

    @property
    def steps_per_call(self) -> int:
        return max(1, self._density.steps_per_call // 2)

    def _seed_address(self) -> int | None:
        return address(self._seeds, torch.uint32, (len(self.position), 2))
