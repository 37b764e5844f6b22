"""All new labels of a column share one set of coefficients, which is right for any one row.

For sums over rows, different labels must be independent. Each then takes the draws of that set in
an order of its own, which depends on the label alone.
"""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubito.network.additive import AdditiveNetwork
from dubito.posterior import NetworkPosterior, Outputs, Posterior

if TYPE_CHECKING:
    from dubito.tables.encoding.schema import Encoding


def apart(
    outputs: Outputs, inner: Posterior, encoding: "Encoding", values: Tensor, encoded: Tensor
) -> Outputs:
    """Return the outputs, with joint draws in which different new labels are independent."""
    if encoding.design is None or not isinstance(inner, NetworkPosterior):
        return outputs
    if not any((values[:, block.column] < 0).any() for block in encoding.layout.blocks):
        return outputs
    return outputs._replace(
        joint=functools.partial(_joint, outputs, inner, encoding, values, encoded)
    )


def _joint(
    outputs: Outputs, inner: NetworkPosterior, encoding: "Encoding", values: Tensor, encoded: Tensor
) -> Outputs:
    module, layout, draws = inner.network.module, encoding.layout, outputs.draws
    assert isinstance(module, AdditiveNetwork)
    count, start = len(draws), encoded.shape[1] - layout.look_ups
    coefficients = inner.draws.weights[:, module.layer_weights :].unflatten(
        1, (len(layout.families), -1)
    )
    for block in layout.blocks:
        codes, spare = values[:, block.column], coefficients[:, block.place][:, -block.width :]
        columns = encoded[:, start : start + block.width] * (codes < 0)[:, None]
        shared = torch.einsum("rk,dkl->drl", columns, spare)
        checksums = (-1 - codes).clamp_min(0).long()
        # Opposite draws stand side by side. Pairs move together, and swap by a bit of a hash.
        steps = torch.arange(count, device=draws.device)[:, None]
        swaps = (checksums * 2654435761 + steps // 2 * (checksums % 9973 * 40503 + 1)) % 1000003 % 2
        index = ((steps + 2 * checksums) % count) ^ swaps
        separate = shared.gather(0, index.clamp_max(count - 1)[..., None].expand_as(shared))
        draws, start = module.locations.added(draws, separate - shared), start + block.width
    return Outputs(draws)
