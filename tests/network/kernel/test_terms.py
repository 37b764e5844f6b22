import dataclasses

import pytest
import torch
from kernel_oracle import LIKELIHOODS, written_out
from problems import mlp
from torch import nn
from torch.testing import assert_close

from dubito.data.batches import Batch, Inputs
from dubito.network.additive import AdditiveNetwork, Locations
from dubito.network.kernel import library
from dubito.network.kernel.density import FusedDensity
from dubito.network.kernel.mlp import Mlp
from dubito.network.layout import ParameterLayout

CASES = [
    ("bounded noise", 2, Locations()),
    ("mixture", 9, Locations(repeats=3)),
    ("categorical", 2, Locations(first=1)),
    ("categorical", 5, Locations(5)),
]


def by_hand(module, position, x, width):
    """The outputs, with the look-ups written out as one dense matrix."""
    size, locations = len(module.factors), module.locations
    scales = torch.cat([position.new_ones(1), position[size:].exp()])
    weights = position[:size] * module.factors * scales[module.scale_of]
    hidden, terms = x[:, :3], x[:, 3:]
    for index, (before, after) in enumerate([(3, 6), (6, width)]):
        matrix, bias, weights = weights.tensor_split([before * after, (before + 1) * after])
        hidden = (nn.functional.silu(hidden) if index else hidden) @ matrix.view(after, -1).T + bias
    coefficients = weights.view(-1, locations.width)
    dense, indices, values = terms.tensor_split([module.dense, module.dense + module.look_ups], 1)
    design = nn.functional.pad(dense, (0, len(coefficients) - module.dense))
    added = design.scatter_add(1, indices.long(), values) @ coefficients
    added = added.repeat_interleave(locations.repeats, 1)
    return hidden + nn.functional.pad(
        added, (locations.first, width - locations.first - added.shape[1])
    )


@pytest.mark.parametrize("variant", library.variants())
@pytest.mark.parametrize(("name", "width", "locations"), CASES)
@pytest.mark.parametrize(("dense", "look_ups"), [(5, 0), (0, 1), (19, 3)])
def test_terms_match_autograd(variant, name, width, locations, dense, look_ups):
    rows, layers, count = 131, mlp(3, 6, width, activation=nn.SiLU), dense + 40 * bool(look_ups)
    size = sum(p.numel() for p in layers.parameters()) + count * locations.width
    scale_of = torch.randint(4, (size // 20 + 1,)).repeat_interleave(20)[:size]
    arguments = dense, look_ups, 0.5 + torch.rand(size), scale_of, {"scales": 3}
    module = AdditiveNetwork(layers, locations, *arguments)
    indices = dense + torch.randint(40, (rows, look_ups))
    x = torch.cat([torch.randn(rows, 3 + dense), indices, torch.randn(rows, look_ups)], 1)
    y = torch.randint(width, (rows,)) if name == "categorical" else torch.randn(rows, 1)
    network = dataclasses.replace(Mlp.recognise(module, ParameterLayout(module)), variant=variant)
    masks = torch.rand(2, rows).round()
    density = FusedDensity.pack(network, LIKELIHOODS[name], Batch(Inputs((x,), {}), y), masks, 2)
    positions = 0.2 * torch.randn(2, size + 3)
    values, gradients = density(positions)
    for chain, position in enumerate(positions.double().requires_grad_()):
        expected = by_hand(module, position, x.double(), width)
        total = (written_out(name, expected, y, None) * masks[chain]).sum()
        (gradient,) = torch.autograd.grad(total, position)
        # float32 rounds at 6e-8, and these are sums of some thousand terms.
        for outputs in (network.outputs(positions, x), module.outputs(positions, x)):
            assert_close(outputs[chain].double(), expected.detach(), rtol=1e-5, atol=1e-5)
        assert_close(values[chain], total.detach(), rtol=1e-5, atol=1e-5)
        assert_close(
            gradients[chain].double(), gradient, rtol=0, atol=1e-5 * gradient.abs().max().item()
        )
