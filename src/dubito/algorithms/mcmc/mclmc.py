"""This module takes steps of microcanonical Langevin Monte Carlo.

The chain moves at unit speed, and the gradient only turns it (Robnik et al. 2023,
https://arxiv.org/abs/2212.08549). There is no accept step, so the distribution is off by an amount
that grows with the energy error of a step. The twin in C is network/kernel/mclmc.h.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.algorithms.mcmc.base import LogDensity, Noise, TransitionKernel, chain_noise
from dubito.algorithms.mcmc.hmc import select
from dubito.runtime import Stateful

#: The share of a step in each outer kick, for McLachlan's minimal-norm integrator.
_OUTER_KICK = 0.1931833275037836
#: The tuner's decay (n - 1)/(n + 1), which makes it average over about n = 150 steps.
_TUNER_MEMORY = 149 / 151


class MCLMCState(NamedTuple):
    position: Tensor
    velocity: Tensor
    log_density: Tensor
    gradient: Tensor


class MCLMCInfo(NamedTuple):
    energy_error: Tensor
    accepted: Tensor


class AdaptationState(NamedTuple):
    """This holds each chain's two lengths and its tuner's memory, as in kernel.h.

    Each field is `(chains,)` in float64.
    """

    step_size: Tensor
    decoherence_length: Tensor
    error_sum: Tensor
    weight_sum: Tensor
    max_step_size: Tensor

    @classmethod
    def start(cls, step_size: Tensor, decoherence_length: Tensor) -> "AdaptationState":
        zero = torch.zeros_like(step_size)
        return cls(step_size, decoherence_length, zero, zero, zero + math.inf)


def kick(velocity: Tensor, gradient: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the unit velocity u towards the gradient's direction e; also return ΔK.

    With c = u·e, δ = length ‖gradient‖/(d - 1) and ζ = exp(-δ), u becomes the unit vector along
    2ζu + (1 - ζ)(1 + ζ + c(1 - ζ))e, and ΔK = (d - 1) log(cosh δ + c sinh δ).
    """
    freedom = velocity.shape[1] - 1
    norm = gradient.norm(dim=1).double()
    inverse = norm.reciprocal().where(norm > 0, 0)
    cosine = (torch.linalg.vecdot(velocity, gradient) * inverse).clamp(-1, 1)
    delta = length * norm / freedom
    turned = -(-delta).expm1()
    towards = turned * (2 - turned + cosine * turned) * inverse
    velocity = _unit(_scaled(velocity, 2 * (1 - turned)) + _scaled(gradient, towards))
    # In this form, cosh cannot overflow and nothing cancels at large d.
    return velocity, freedom * (delta + (0.5 * (1 - cosine) * (-2 * delta).expm1()).log1p())


def refresh(velocity: Tensor, noise: Tensor, step_size: Tensor, length: Tensor) -> Tensor:
    """Add noise to the velocity, so that it forgets its direction over the decoherence length."""
    noise_scale = ((step_size / length).clamp_max(20).expm1() / velocity.shape[1]).sqrt()
    return _unit(velocity + _scaled(noise, noise_scale))


@dataclass(frozen=True)
class MCLMCKernel(TransitionKernel[MCLMCState, MCLMCInfo]):
    """A step is McLachlan's integrator between two refreshes, preconditioned by `scale`.

    A step whose energy error is not finite, or is beyond `max_error`, is undone.
    """

    log_density: LogDensity
    adaptation: AdaptationState
    scale: Tensor | float = 1.0
    max_error: float = math.inf

    def init(self, position: Tensor, noise: Noise) -> MCLMCState:
        return MCLMCState(position, _unit(noise(position)), *self.log_density(position))

    def step(self, state: MCLMCState, noise: Noise) -> tuple[MCLMCState, MCLMCInfo]:
        lengths = self.adaptation.step_size, self.adaptation.decoherence_length
        refreshed = refresh(state.velocity, noise(state.velocity), *lengths)
        new, error = self.integrate(state._replace(velocity=refreshed))
        accepted = error.isfinite() & (error.abs() <= self.max_error)
        second = noise(state.velocity)
        new = new._replace(velocity=refresh(new.velocity, second, *lengths))
        old = state._replace(velocity=_unit(second))
        chosen = MCLMCState(*(select(accepted, a, b) for a, b in zip(new, old, strict=True)))
        return chosen, MCLMCInfo(error, accepted)

    def integrate(self, state: MCLMCState) -> tuple[MCLMCState, Tensor]:
        """Kick, drift, kick, drift and kick. Return the new state and the energy error."""
        position, velocity, log_density, gradient = state
        step_size = self.adaptation.step_size
        velocity, error = kick(velocity, self.scale * gradient, _OUTER_KICK * step_size)
        for share in (1 - 2 * _OUTER_KICK, _OUTER_KICK):
            position = position + _scaled(self.scale * velocity, step_size / 2)
            log_density, gradient = self.log_density(position)
            velocity, change = kick(velocity, self.scale * gradient, share * step_size)
            error = error + change
        error = error + state.log_density - log_density
        error = error.where(velocity.sum(1).isfinite(), math.nan)
        return MCLMCState(position, velocity, log_density, gradient), error


def tune(adaptation: AdaptationState, error: Tensor, aim: float, size: int) -> AdaptationState:
    """Move the step size h towards E[ΔE²]/d = aim, by a weighted mean of ΔE²/h⁶."""
    ratio = error.square() / (size * aim) + 1e-8
    weight = (-0.5 * (ratio.log() / 9).square()).exp()
    finite = error.isfinite()
    error_sum = _TUNER_MEMORY * adaptation.error_sum + weight * ratio / adaptation.step_size**6
    weight_sum = _TUNER_MEMORY * adaptation.weight_sum + weight
    limit = adaptation.max_step_size.where(finite, 0.8 * adaptation.step_size)
    return AdaptationState(
        (weight_sum / error_sum).pow(1 / 6).minimum(limit).where(finite, limit),
        adaptation.decoherence_length,
        error_sum.where(finite, adaptation.error_sum),
        weight_sum.where(finite, adaptation.weight_sum),
        limit,
    )


class MCLMCChains(Stateful, ABC):
    """These chains keep their state. A tuner may set `adaptation` and `scale` between advances.

    Attributes:
        log_density, gradient: Those at `position`. The former may lack a constant.
    """

    log_density: Tensor
    gradient: Tensor

    def __init__(self, position: Tensor, adaptation: AdaptationState, max_error: float) -> None:
        self.position, self.adaptation, self.max_error = position, adaptation, max_error
        self.scale = torch.ones_like(position)

    @abstractmethod
    def advance(self, steps: int, aims: Tensor | None = None) -> Tensor:
        """Take steps, tuning each to its energy variance in `aims` if those are given.

        Returns the energy errors `(chains, steps)`, with NaN for a rejected step.
        """

    @property
    @abstractmethod
    def steps_per_call(self) -> int:
        """Return how many steps to take before progress is shown."""


class TorchChains(MCLMCChains):
    """These chains take their steps in torch, on any log density and device."""

    state_keys = (
        "position",
        "log_density",
        "gradient",
        "adaptation",
        "scale",
        "_velocity",
        "_noise",
    )

    def __init__(
        self,
        log_density: LogDensity,
        position: Tensor,
        adaptation: AdaptationState,
        max_error: float,
        seeds: Sequence[int],
    ) -> None:
        super().__init__(position, adaptation, max_error)
        self._log_density, self._noise = log_density, chain_noise(seeds, position.device)
        state = self._kernel().init(position, self._noise)
        self.position, self._velocity, self.log_density, self.gradient = state

    def advance(self, steps: int, aims: Tensor | None = None) -> Tensor:
        state, errors = (
            MCLMCState(self.position, self._velocity, self.log_density, self.gradient),
            [],
        )
        for step in range(steps):
            state, info = self._kernel().step(state, self._noise)
            errors.append(info.energy_error.where(info.accepted, math.nan))
            if aims is not None:
                size = self.position.shape[1]
                self.adaptation = tune(self.adaptation, info.energy_error, float(aims[step]), size)
        self.position, self._velocity, self.log_density, self.gradient = state
        return torch.stack(errors, dim=1)

    @property
    def steps_per_call(self) -> int:
        return 10

    def _kernel(self) -> MCLMCKernel:
        return MCLMCKernel(self._log_density, self.adaptation, self.scale, self.max_error)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


def _scaled(vectors: Tensor, factors: Tensor) -> Tensor:
    return vectors * factors.to(vectors.dtype)[:, None]
