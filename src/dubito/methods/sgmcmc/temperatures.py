"""This module checks the temperatures that SG-MCMC's chains run at."""

import math

import torch
from torch import Tensor

from dubito.algorithms.mcmc import langevin
from dubito.checks import Check, judge
from dubito.inference import Segments

#: A tensor warns or fails at these multiples of the temperature, beyond four standard errors.
_WARN_RATIO, _FAIL_RATIO = 1.5, 10


def temperature_check(
    kind: str, readings: Tensor, tensors: Segments, temperature: float, remedy: str
) -> Check:
    """Check the measured temperatures `(draws, tensors)` against the one that was asked for.

    Only a high one counts, since a chain that has yet to spread out reads cold.
    """
    ratios, sizes = readings.double().cpu() / temperature, list(tensors.sizes.values())
    means = ratios.mean(0)
    assume_chi_square = kind == "kinetic" or len(ratios) < 2
    errors = (2 / torch.tensor(sizes)).sqrt() if assume_chi_square else ratios.std(0)
    excess = means - 4 * errors / math.sqrt(len(ratios))
    worst = int(excess.argmax())
    finding = (
        f"The {kind} temperature is {means[worst]:.3g} times its aim in "
        f"{list(tensors.sizes)[worst]}, the hottest tensor"
    )
    if kind == "kinetic":
        low, high = torch.tensor([langevin.kinetic_interval(size) for size in sizes]).T
        inside = ((ratios > low) & (ratios < high)).double().mean()
        finding += f"; {inside:.0%} of all readings are within their 99% interval"
    else:
        overall = (means * torch.tensor(sizes)).sum() / sum(sizes)
        finding += f", and {overall:.2f} over all weights, which reads low until they have spread"
    return judge(
        f"{kind}_temperature",
        means[worst].item(),
        f"{finding}.",
        f"The sampler runs hot, so the posterior is too wide. {remedy}",
        warn=bool(excess[worst] > _WARN_RATIO),
        fail=bool(excess[worst] > _FAIL_RATIO),
    )
