"""This module recognises a plain MLP, and describes it to the kernel."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dubito.data import Inputs
from dubito.network.additive import AdditiveNetwork
from dubito.network.kernel import library
from dubito.network.kernel.library import address
from dubito.network.layout import ParameterLayout

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Tanh: "tanh"}
#: These do nothing to a table of rows in eval mode.
_NO_OPS = (nn.Identity, nn.Dropout, nn.Flatten)
#: Starting a thread costs as much as some million multiply-adds.
_WORK_PER_THREAD = 2**21


class TermLayout:
    """This holds an `AdditiveNetwork`'s terms as kernel.h has them, and keeps their memory."""

    def __init__(self, module: AdditiveNetwork) -> None:
        scales, lengths = module.scale_of.unique_consecutive(return_counts=True)
        stops = lengths.cumsum(0)
        self._stretches = torch.stack([stops - lengths, stops, scales], 1)
        self._factors = module.factors.clone()
        self.columns = module.dense + 2 * module.look_ups
        self.dense_size = module.layer_weights + module.dense * module.locations.width
        self.struct = library.Terms(
            module.dense,
            module.look_ups,
            *module.locations,
            coefficients=module.layer_weights,
            log_scales=len(self._factors),
            runs=len(stops),
            stretches=address(self._stretches, torch.int64),
            factors=address(self._factors),
        )


@dataclass(frozen=True)
class Mlp:
    """An MLP is described to the kernel by a table of its layers.

    Attributes:
        layers: A row per layer, as in kernel.h: inputs, outputs, activation, and the offsets of
            its weight and bias.
        size: The number of weights.
        variant: The instruction set to run on.
    """

    layers: Tensor
    size: int
    variant: str
    terms: TermLayout | None = None

    @classmethod
    def recognise(cls, module: nn.Module, layout: ParameterLayout) -> "Mlp | None":
        """Describe the module, or return None unless the kernel has all its layers in float32."""
        variant = library.variant()
        if variant is None or any(p.dtype != torch.float32 for p in module.parameters()):
            return None
        if type(module) is AdditiveNetwork:
            mlp = cls.recognise(module.layers, ParameterLayout(module.layers))
            return mlp and replace(mlp, size=layout.size, terms=TermLayout(module))
        parameters = dict(module.named_parameters())
        offsets = {id(parameters[name]): part.start for name, part in layout.slices.items()}
        layers: list[list[int]] = []
        for step in _in_call_order(module):
            if step._forward_hooks or step._forward_pre_hooks or "forward" in vars(step):
                return None
            if type(step) is nn.Linear:
                fits = not layers or layers[-1][1] == step.weight.shape[1]
                if not (fits and step.weight.numel() and step.weight.is_cpu):
                    return None
                if any(id(parameter) not in offsets for parameter in step.parameters()):
                    return None
                bias = -1 if step.bias is None else offsets[id(step.bias)]
                layers.append([*reversed(step.weight.shape), 0, offsets[id(step.weight)], bias])
            elif type(step) in _ACTIVATIONS and layers and not layers[-1][2]:
                layers[-1][2] = library.ACTIVATIONS.index(_ACTIVATIONS[type(step)])
            elif type(step) not in _NO_OPS and not _is_sequence(step):
                return None
        return cls(torch.tensor(layers, device="cpu"), layout.size, variant) if layers else None

    @property
    def width(self) -> int:
        """Return the number of outputs."""
        return int(self.layers[-1, 1])

    @property
    def dense_size(self) -> int:
        """Return the number of weights that every row uses, which leaves out those looked up."""
        return self.terms.dense_size if self.terms else self.size

    def table(self, inputs: Inputs) -> Tensor | None:
        """Return the inputs as `(rows, features)` if that is what they are, and otherwise None."""
        if inputs.kwargs or len(inputs.args) != 1 or not isinstance(inputs.args[0], Tensor):
            return None
        table = inputs.args[0]
        plain = table.dtype == torch.float32 and table.is_cpu and table.layout == torch.strided
        columns = int(self.layers[0, 0]) + (self.terms.columns if self.terms else 0)
        return table if plain and table.shape[1:] == (columns,) else None

    def job(
        self, positions: Tensor, tiles: Tensor, rows: int, threads: int, steps: int = 1
    ) -> library.Job:
        """Return a job that describes the network and its inputs, with no likelihood or prior."""
        chains, size = positions.shape
        if size < self.size:
            raise TypeError(f"positions have {size} entries, and the network has {self.size}")
        return library.Job(
            variant=library.VARIANTS.index(self.variant),
            threads=min(
                threads, 1 + chains * steps * (rows * self.dense_size + size) // _WORK_PER_THREAD
            ),
            chains=chains,
            size=size,
            positions=address(positions),
            depth=len(self.layers),
            layers=address(self.layers, torch.int64),
            terms=self.terms and ctypes.addressof(self.terms.struct),
            rows=rows,
            inputs=address(tiles),
        )

    def outputs(self, weights: Tensor, table: Tensor) -> Tensor:
        """Return the outputs `(draws, rows, width)` for weights `(draws, size)`."""
        weights, tiles = weights.contiguous(), library.tiled(table)
        result = weights.new_empty(len(weights), len(table), self.width)
        job = self.job(weights, tiles, len(table), torch.get_num_threads())
        library.run(job, library.KernelTask.OUTPUTS, result)
        return result


def has_only_mlp_layers(module: nn.Module) -> bool:
    supported = (nn.Linear, *_ACTIVATIONS, *_NO_OPS)
    return all(type(part) in supported or _is_sequence(part) for part in module.modules())


def _is_sequence(module: nn.Module) -> bool:
    """Return whether the module is an `nn.Sequential` that is called in the usual way."""
    names = ("forward", "__call__")
    plain = all(getattr(type(module), name) is getattr(nn.Sequential, name) for name in names)
    return isinstance(module, nn.Sequential) and plain


def _in_call_order(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and its layers as they are called, so one used twice comes twice."""
    yield module
    if isinstance(module, nn.Sequential) and _is_sequence(module):
        for child in module:
            yield from _in_call_order(child)
