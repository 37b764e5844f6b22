"""This module runs MCLMC chains through warm-up and sampling, and tunes each by itself."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.algorithms.mcmc import AdaptationState, MCLMCChains
from dubito.algorithms.moments import IterateMoments
from dubito.runtime import Stage

#: Warm-up has so many segments, and reads the chains after each. The next constants count them.
_SEGMENTS = 100
#: Until here the tuner keeps no memory, since its first steps say little about later ones.
_BURN_IN = 8
#: The preconditioner is set after each window. The last ends early, to let the step size settle.
_WINDOW_ENDS = (20, 45, 70)
#: The last step sizes are averaged, since one rare large error halves the tuner's for a while.
_AVERAGED = 15
#: In sampling, a step size is judged on so many steps: fewer react sooner, and more often to luck.
_MONITORED_STEPS = 40


class Tuning(NamedTuple):
    """A tuning holds each chain's two lengths `(chains,)`, and its preconditioner `(chains, K)`."""

    step_size: Tensor
    decoherence_length: Tensor
    scale: Tensor

    def apply_to(self, chains: MCLMCChains) -> None:
        chains.adaptation = AdaptationState.start(self.step_size, self.decoherence_length)
        chains.scale = self.scale


class Trace(NamedTuple):
    """A trace holds each chain's draws, and what was measured along the way.

    Attributes:
        errors: The energy error of each step, or NaN if it was rejected.
        log_densities, step_sizes: At each draw, `(chains, draws)`.
        mean_squares: Of the gradients at the draws, `(chains, K)`.
    """

    positions: Tensor
    errors: Tensor
    log_densities: Tensor
    step_sizes: Tensor
    mean_squares: Tensor
    adaptation: AdaptationState

    def tunings(self, scale: Tensor, prior_precision: Tensor) -> tuple[Tuning, Tuning]:
        """Return the tuning that the chains had with this scale, and the one that they suggest."""
        step_size = _typical(self.step_sizes[:, -_AVERAGED:], self.adaptation)
        better = _preconditioner(self.mean_squares + prior_precision)
        variances = torch.stack([draws.var(0) for draws in self.positions]) / better**2
        length = _decoherence_length(variances, self.adaptation)
        kept = Tuning(step_size, self.adaptation.decoherence_length, scale)
        return kept, Tuning(step_size, length, better)


def warm_up(
    chains: MCLMCChains,
    steps: int,
    *,
    energy_variance: float | None,
    prior_precision: Tensor,
    tune_length: bool,
    progress: Stage,
) -> None:
    """Tune the step size, the preconditioner and the decoherence length.

    The aim for the energy variance starts ten times higher, which helps chains leave their start.

    Args:
        energy_variance: None leaves the step size as it is, and uses no preconditioner.
    """
    relaxation = torch.linspace(10, -2, steps, dtype=torch.float64).clamp_min(1)
    positions, gradients = (IterateMoments.empty(chains.position) for _ in range(2))
    step_sizes: list[Tensor] = []
    stretches = relaxation.tensor_split(_SEGMENTS)
    loop = SimpleNamespace(carried=[chains, positions, gradients, step_sizes])
    for index in progress.loop(_SEGMENTS, loop):
        segment, factors = index + 1, stretches[index]
        aims = None if energy_variance is None else energy_variance * factors
        _advance(chains, len(factors), aims, progress)
        step_sizes.append(chains.adaptation.step_size)
        if segment <= _BURN_IN:
            chains.adaptation = AdaptationState.start(*chains.adaptation[:2])
        elif segment <= _WINDOW_ENDS[-1] and steps >= _SEGMENTS:
            positions.add(chains.position)
            gradients.add(chains.gradient)
        if segment in _WINDOW_ENDS and positions.count:
            if energy_variance is not None:
                mean_square = gradients.variance + gradients.mean.square()
                chains.scale = _preconditioner(mean_square + prior_precision)
                chains.adaptation = AdaptationState.start(*chains.adaptation[:2])
            if tune_length:
                variances = positions.variance / chains.scale**2
                length = _decoherence_length(variances, chains.adaptation)
                chains.adaptation = chains.adaptation._replace(decoherence_length=length)
            positions.clear()
            gradients.clear()
    if energy_variance is not None and steps >= _SEGMENTS:
        step_size = _typical(torch.stack(step_sizes[-_AVERAGED:], dim=1), chains.adaptation)
        chains.adaptation = chains.adaptation._replace(step_size=step_size)


def draw(
    chains: MCLMCChains,
    draws: int,
    thin: int,
    *,
    energy_variance: float | None,
    progress: Stage,
    is_tuned: bool = False,
) -> Trace:
    """Keep a draw of each chain after every `thin` steps.

    Args:
        energy_variance: If given, a chain that keeps missing this aim has its step shortened for
            good. It has come to a narrower place than any that it saw in warm-up.
        is_tuned: Tune the step size to that aim at every step instead, as in warm-up.
    """
    count, size = chains.position.shape
    errors: list[Tensor] = []
    loop = SimpleNamespace(carried=[chains, errors], squares=torch.zeros_like(chains.position))
    loop.kept = chains.position.new_zeros(count, draws, size)
    loop.readings = chains.log_density.new_zeros(2, count, draws)
    aims = torch.full((thin,), energy_variance or 0, dtype=torch.float64) if is_tuned else None
    every = math.ceil(_MONITORED_STEPS / thin)
    for index in progress.loop(draws, loop):
        errors.append(_advance(chains, thin, aims, progress))
        step_size = chains.adaptation.step_size
        loop.kept[:, index] = chains.position
        loop.readings[:, :, index] = torch.stack([chains.log_density, step_size])
        loop.squares += chains.gradient.square()
        if is_tuned:
            if index < _BURN_IN * draws / _SEGMENTS:
                chains.adaptation = AdaptationState.start(*chains.adaptation[:2])
        elif energy_variance is not None and (index + 1) % every == 0:
            recent = torch.cat(errors[-every:], dim=1)
            too_long = recent.square().nanmedian(1).values > size * energy_variance
            step_size = step_size.where(~too_long, 0.85 * step_size)
            step_size = step_size.where(recent.isnan().double().mean(1) <= 0.05, 0.7 * step_size)
            chains.adaptation = chains.adaptation._replace(step_size=step_size)
    log_densities, step_sizes = loop.readings
    measured = torch.cat(errors, dim=1), log_densities, step_sizes, loop.squares / draws
    return Trace(loop.kept, *measured, chains.adaptation)


def _advance(chains: MCLMCChains, steps: int, aims: Tensor | None, progress: Stage) -> Tensor:
    """Advance in pieces short enough to show progress, and return the energy errors."""
    errors = [chains.adaptation.step_size.new_empty(len(chains.position), 0)]
    for start in range(0, steps, chains.steps_per_call):
        count = min(chains.steps_per_call, steps - start)
        errors.append(chains.advance(count, None if aims is None else aims[start : start + count]))
        progress(count)
    return torch.cat(errors, dim=1)


def _typical(step_sizes: Tensor, adaptation: AdaptationState) -> Tensor:
    """Return each chain's geometric mean, but no step that is known to break down."""
    return step_sizes.log().mean(1).exp().minimum(adaptation.max_step_size)


def _preconditioner(curvature: Tensor) -> Tensor:
    """Return a scale `(chains, K)` from mean squared gradients.

    Those estimate the Hessian's diagonal without any mixing.

    The power -1/2 would be right for a Gaussian. A network's curvature changes as units switch
    on and off, and -3/8 leaves room for that.
    """
    # Not by **, whose rounding depends on an element's place, and so on the other chains.
    scale = (-0.375 * curvature.clamp(1e-30, 1e30).log()).exp()
    return scale / scale.square().mean(1, keepdim=True).sqrt()


def _decoherence_length(variances: Tensor, adaptation: AdaptationState) -> Tensor:
    """Return the width of the region visited, but at least several steps.

    Without that floor, a slow chain would stay slow.
    """
    least = min(10, math.sqrt(variances.shape[1])) * adaptation.step_size
    return variances.sum(1).sqrt().double().maximum(least)
