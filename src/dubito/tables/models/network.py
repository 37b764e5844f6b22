"""A table's network is described by a few numbers, which its file stores."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dubito.network import Blueprint
from dubito.network.additive import AdditiveNetwork, Locations
from dubito.runtime import seeded
from dubito.tables.encoding import ClassOutcome, CountOutcome, Encoding


@dataclass(frozen=True)
class TableNetwork(Blueprint):
    """A table's network is a multilayer perceptron with SiLU activations.

    Attributes:
        widths: The sizes of the input, of each hidden layer, and of the output.
        components: The number of Gaussians that it predicts.
        terms: If it has any beside it: a row's dense columns and look-ups, and the coefficients.
    """

    widths: tuple[int, ...]
    components: int = 1
    terms: tuple[int, int, int] | None = None
    is_classes: bool = False

    @property
    def locations(self) -> Locations:
        """Return where the terms add: to each mean, to each logit, or to the second of two."""
        if not self.is_classes:
            return Locations(repeats=self.components)
        return Locations(first=1) if self.widths[-1] == 2 else Locations(self.widths[-1])

    def build(self, seed: int = 0) -> nn.Module:
        layers = self.layers(seed)
        if self.terms is None:
            return layers
        dense, look_ups, coefficients = self.terms
        size = sum(p.numel() for p in layers.parameters()) + coefficients * self.locations.width
        factors, scale_of = (
            torch.ones(size, dtype=torch.float32),
            torch.zeros(size, dtype=torch.long),
        )
        return AdditiveNetwork(layers, self.locations, dense, look_ups, factors, scale_of, {})

    def layers(self, seed: int) -> nn.Sequential:
        layers: list[nn.Module] = []
        with seeded(seed, torch.device("cpu")), torch.no_grad():
            for before, after in itertools.pairwise(self.widths[:-1]):
                layers += [nn.Linear(before, after, dtype=torch.float32), nn.SiLU()]
            last = nn.Linear(self.widths[-2], self.widths[-1], dtype=torch.float32)
            # Starting near a constant prediction keeps the first steps from chasing the noise.
            for parameter in last.parameters():
                parameter.mul_(0.1)
            if self.components > 1:  # Equal components would stay equal.
                last.bias[: self.components] += torch.linspace(-0.5, 0.5, self.components)
        return nn.Sequential(*layers, last)


class Weights(NamedTuple):
    """These are draws of the layers' last weights, or of all, and of the coefficients."""

    layers: Tensor
    coefficients: Tensor


def biases(encoding: Encoding, noise_sds: Tensor) -> Tensor:
    """Return the last layer's biases, `(draws, outputs)`, that give noise of these sds."""
    outcome = encoding.outcome
    result = torch.zeros(len(noise_sds), outcome.width)
    if isinstance(outcome, CountOutcome):
        result[:, 1] = -2 * noise_sds.log()
    elif not isinstance(outcome, ClassOutcome):
        floor, count = getattr(outcome.likelihood, "min_sd", 0), outcome.components
        variances = (noise_sds.square() - floor**2).clamp_min(floor**2 / 100)
        result[:, count : 2 * count] = variances.log()[:, None] / 2
    return result
