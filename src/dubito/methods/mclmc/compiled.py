"""MCLMC's loop runs inside the kernel here, as a twin of `algorithms/mcmc/mclmc.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dubito.algorithms.mcmc import AdaptationState, MCLMCChains
from dubito.network.kernel import library
from dubito.network.kernel.density import FusedDensity
from dubito.network.kernel.library import address, seed_keys


class CompiledChains(MCLMCChains):
    """These chains take their steps in C, where the noise is a function of seed and step."""

    state_keys = (
        "position",
        "log_density",
        "gradient",
        "adaptation",
        "scale",
        "_velocity",
        "_steps",
    )

    def __init__(
        self,
        density: FusedDensity,
        position: Tensor,
        adaptation: AdaptationState,
        max_error: float,
        seeds: Sequence[int],
    ) -> None:
        super().__init__(position, adaptation, max_error)
        self._density, self._seeds = density, seed_keys(seeds)
        self.log_density, self.gradient = density(position)
        # Step t uses draws 2t and 2t + 1, so step 0 is left for the first velocity.
        self._steps = 1
        self._velocity = torch.nn.functional.normalize(self.noise(0), dim=1)

    def noise(self, draw: int) -> Tensor:
        """Return the kernel's noise, which depends only on the chain's seed and on `draw`."""
        values = torch.empty(self.position.shape, dtype=torch.float32)
        arguments = library.NoiseArguments(self._seed_address(), draw, address(values))
        self._density.run(library.KernelTask.NOISE, values, arguments)
        return values

    def advance(self, steps: int, aims: Tensor | None = None) -> Tensor:
        position, shape = self.position.clone(), self.position.shape
        self.log_density, self.gradient = self.log_density.clone(), self.gradient.clone()
        adaptations = torch.stack(self.adaptation, dim=1)
        errors = adaptations.new_empty(shape[0], steps)
        arguments = library.MclmcArguments(
            first_step=self._steps,
            steps=steps,
            seeds=self._seed_address(),
            values=address(self.log_density, torch.float64, shape[:1]),
            gradients=address(self.gradient, shape=shape),
            velocities=address(self._velocity, shape=shape),
            scales=address(self.scale, shape=shape),
            adaptations=address(adaptations, torch.float64, (shape[0], len(self.adaptation))),
            max_error=self.max_error,
            energy_variances=address(aims, torch.float64, (steps,)),
            errors=address(errors, torch.float64),
        )
        self._density.run(library.KernelTask.MCLMC, position, arguments, 2 * steps)
        self.position, self.adaptation = position, AdaptationState(*adaptations.unbind(1))
        self._steps += steps
        return errors

    @property
    def steps_per_call(self) -> int:
        return max(1, self._density.steps_per_call // 2)

    def _seed_address(self) -> int | None:
        return address(self._seeds, torch.uint32, (len(self.position), 2))
