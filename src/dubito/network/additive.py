"""An additive network has a linear term and effects beside its layers, with inferred scales."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Locations(NamedTuple):
    """The terms give `width` locations, and each adds to `repeats` outputs from the `first` on.

    So one location moves all the means of a mixture, or the second of two logits.
    """

    width: int = 1
    first: int = 0
    repeats: int = 1

    def added(self, outputs: Tensor, locations: Tensor) -> Tensor:
        """Return outputs moved by locations `(..., width)`."""
        stop = self.first + self.width * self.repeats
        moved = outputs[..., self.first : stop] + locations
        return torch.cat([outputs[..., : self.first], moved, outputs[..., stop:]], -1)


class AdditiveNetwork(nn.Module):
    """This module computes layers(x) + Σ dense column × coefficient + Σ value × coefficient[index].

    A row of its input holds x, the dense columns, the indices and then their values. Each weight
    is its parameter times a fixed factor, and times the exponential of one of the log scales. That
    is the non-centred form of a hierarchical prior, in which all parameters have normal priors.

    Args:
        layers: `Linear` layers with biases, and activations.
        dense, look_ups: How many columns and indices a row has.
        factors: One for each weight of the layers, and then `locations.width` for each coefficient.
        scale_of: Each weight's log scale, counted from 1, or 0 for none.
        log_scales: How many there are in each named parameter.
    """

    factors: Tensor
    scale_of: Tensor

    def __init__(
        self,
        layers: nn.Sequential,
        locations: Locations,
        dense: int,
        look_ups: int,
        factors: Tensor,
        scale_of: Tensor,
        log_scales: dict[str, int],
    ) -> None:
        super().__init__()
        self.layers, self.locations, self.dense, self.look_ups = layers, locations, dense, look_ups
        self.layer_weights = sum(parameter.numel() for parameter in layers.parameters())
        coefficients = factors.new_zeros(len(factors) - self.layer_weights)
        self.terms = nn.ParameterDict([("coefficients", coefficients.view(-1, locations.width))])
        for name, count in log_scales.items():
            self.terms[name] = factors.new_zeros(count)
        self.register_buffer("factors", factors)
        self.register_buffer("scale_of", scale_of)

    def scales(self, parameters: Tensor) -> Tensor:
        """Return what the log scales in flat parameters `(..., D)` stand for, after a first 1."""
        return nn.functional.pad(parameters[..., len(self.factors) :], (1, 0)).exp()

    def weights(self, parameters: Tensor) -> Tensor:
        """Return the weights of the layers and the coefficients, for flat parameters `(..., D)`."""
        scales = self.scales(parameters)[..., self.scale_of]
        return parameters[..., : len(self.factors)] * self.factors * scales

    def forward(self, inputs: Tensor) -> Tensor:
        return self.outputs(torch.cat([p.flatten() for p in self.parameters()])[None], inputs)[0]

    def outputs(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        """Return the outputs `(draws, rows, width)` under flat parameters `(draws, D)`."""
        weights, ends = self.weights(parameters), [self.dense, self.look_ups, self.look_ups]
        hidden, dense, indices, values = inputs.split([inputs.shape[1] - sum(ends), *ends], 1)
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                sizes = [layer.weight.numel(), layer.out_features]
                matrix, bias, weights = weights.split([*sizes, weights.shape[1] - sum(sizes)], 1)
                hidden = hidden @ matrix.unflatten(1, layer.weight.shape).mT + bias[:, None]
            else:
                hidden = layer(hidden)
        if not weights.shape[1]:
            return hidden
        coefficients = weights.unflatten(1, (-1, self.locations.width))
        locations = hidden[..., :1] * 0 if not self.dense else dense @ coefficients[:, : self.dense]
        for k in range(self.look_ups):
            places = indices[:, k].long().clamp(0, coefficients.shape[1] - 1)
            locations = locations + values[:, k, None] * coefficients.index_select(1, places)
        return self.locations.added(hidden, locations)
