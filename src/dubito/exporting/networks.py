"""The part of the graph that turns a network's inputs into its outputs under all draws."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dubito.base.batches import Inputs
from dubito.errors import InputError
from dubito.exporting.graphs import Graph
from dubito.inference.beliefs import Mixture
from dubito.inference.draws import Draws
from dubito.inference.laplace.gaussian import BlockGaussian
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.stochastic.masks import Masks
from dubito.network import Network, dropout
from dubito.network.kernel.library import ACTIVATIONS

_FUNCTIONS: Mapping[str, Any] = {
    "identity": lambda values: values,
    "relu": torch.relu,
    "silu": nn.functional.silu,
    "tanh": torch.tanh,
}
_LAST_LAYER = (
    'Fit db.Laplace(weights="last_layer") of a plain nn.Linear, or db.SWAG(), and export that.'
)


class Found(NamedTuple):
    """Names in the graph, as in `Outputs`."""

    draws: str
    latent: str | None = None


class _Uncounted(Inputs):
    """Asking for the number of rows would fix it in the graph."""

    @property
    def rows(self) -> None:
        return None


def add(graph: Graph, posterior: NetworkPosterior, inputs: Inputs, names: list[str]) -> Found:
    belief, network, draws = posterior.belief, posterior.network, posterior.draws
    values = dict(zip(names, inputs.tensors, strict=True))
    if isinstance(belief, BlockGaussian):
        return _last_layer(graph, network, draws, belief, inputs, values)
    if isinstance(belief, Masks):
        return Found(_masked(graph, network, draws, belief, inputs, values))
    if not are_stored(belief):
        raise InputError(
            "an ensemble of Laplace or dropout members has no graph. Export each alone."
        )
    if (mlp := network.mlp(inputs)) is not None:
        layers = mlp.layers.tolist()
        return Found(*graph.call(lambda x: [_all_at_once(layers, draws.weights, x)], values))

    def one(weights: Tensor, *rest: Tensor) -> list[Tensor]:
        buffers = dict(zip(draws.buffers, rest, strict=False))
        return [network.call(weights, buffers, _with(inputs, rest[len(buffers) :]))]

    return Found(graph.scan(one, [draws.weights, *draws.buffers.values()], values))


def are_stored(belief: Any) -> bool:
    """The stored points are themselves the draws."""
    if isinstance(belief, Mixture):
        return all(map(are_stored, belief.members))
    return not isinstance(belief, BlockGaussian | Masks)


def _with(inputs: Inputs, tensors: Any) -> Inputs:
    each = iter(tensors)
    changed = inputs._convert(lambda value: next(each) if isinstance(value, Tensor) else value)
    return _Uncounted(changed.args, changed.kwargs)


def _all_at_once(layers: list[list[int]], weights: Tensor, values: Tensor) -> Tensor:
    for before, after, activation, start, bias in layers:
        values = values @ weights[:, start : start + after * before].view(-1, after, before).mT
        values = values + weights[:, None, bias : bias + after] if bias >= 0 else values
        values = _FUNCTIONS[ACTIVATIONS[activation]](values)
    return values


def _masked(
    graph: Graph,
    network: Network,
    point: Draws,
    belief: Masks,
    inputs: Inputs,
    values: dict[str, Tensor],
) -> str:
    masks: list[Tensor] = []

    def run(masker: dropout.Masker, inputs: Inputs) -> Tensor:
        with (
            dropout.active(network, point.weights[0], point.buffers_of(0), belief.added),
            dropout.Intercepting(masker),
        ):
            return network.run(inputs)

    def note(site: int, values: Tensor, rate: float, shape: tuple[int, ...]) -> Tensor:
        masks.append(belief.of_site(site, rate, shape).to(values.dtype))
        return values

    with torch.no_grad():
        first, again = run(note, inputs), run(lambda site, values, *_: values, inputs)
    if not torch.equal(first, again) or any(site.row_axis is None for site in belief.sites):
        raise InputError(
            "dropout inside attention or recurrent layers, or on reshaped rows, has no fixed masks "
            f"to export. {_LAST_LAYER}"
        )

    def one(*given: Tensor) -> list[Tensor]:
        rest = _with(inputs, given[len(masks) :])
        return [run(lambda site, values, *_: values * given[site], rest)]

    return graph.scan(one, masks, values)


def _last_layer(
    graph: Graph,
    network: Network,
    point: Draws,
    belief: BlockGaussian,
    inputs: Inputs,
    values: dict[str, Tensor],
) -> Found:
    """The outputs are linear in that layer's weights, so the rest of the network runs once."""
    block, *others = belief.blocks
    layer = None if block.layer is None else network.module.get_submodule(block.layer)
    if others or type(layer) is not nn.Linear:
        raise InputError(f"only a Kronecker or diagonal last layer has a graph. {_LAST_LAYER}")
    is_exact, pairs = belief.mode == "exact", belief.draws // 2
    noise = belief.fixed_noise(layer.out_features).to(point.weights) if is_exact else None
    steps = None
    if not is_exact:
        parts = [
            torch.cat(
                [each[n].view(len(each[n]), layer.out_features, -1) for n in block.names], dim=2
            )
            for each in belief._directions(network)
        ]
        steps = torch.cat(parts)
    has_bias = len(block.names) > 1

    def run(tensors: Any) -> tuple[Tensor, ...]:
        seen: list[Tensor] = []
        with layer.register_forward_hook(lambda _, args, result: seen.extend([args[0], result])):
            return network.call(
                point.weights[0], point.buffers_of(0), _with(inputs, tensors)
            ), *seen[:2]

    with torch.no_grad():
        centre, _, own = run(inputs.tensors)
    if centre.numel() != own.numel() or not torch.equal(centre.flatten(), own.flatten()):
        raise InputError(f"the model changes its last layer's outputs. {_LAST_LAYER}")

    def outputs(*tensors: Tensor) -> list[Tensor]:
        centre, features, _ = run(tensors)
        features = features.flatten(0, -2)
        features = nn.functional.pad(features, (0, 1), value=1.0) if has_bias else features
        if steps is not None:
            offsets = features @ steps.mT
            variance = offsets.square().mean(0)
        else:
            assert noise is not None
            left = torch.eye(layer.out_features).to(noise) if block.left is None else block.left
            features = features if block.right is None else features @ block.right
            spectrum = features.square() @ block.values.square().T
            offsets = ((noise @ left)[:, None] * spectrum.sqrt()) @ left.T
            variance = spectrum @ left.square().T
        offsets = offsets.reshape(pairs, *centre.shape)
        latent = torch.stack([centre, variance.reshape(centre.shape)], dim=-1)[None]
        return [torch.cat([centre + offsets, centre - offsets]), latent]

    draws, latent = graph.call(outputs, values)
    return Found(draws, None if belief.mode == "sampled" else latent)
