"""Where each trainable parameter lies in the flat vector of weights."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn


class Layout:
    """A tensor that has several names, as tied weights do, is known by its first."""

    def __init__(self, module: nn.Module) -> None:
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = {name: p.shape for name, p in trainable.items()}
        self._dtypes = {name: p.dtype for name, p in trainable.items()}
        self._sizes = [p.numel() for p in trainable.values()]
        self.size = sum(self._sizes)
        edges = itertools.pairwise(itertools.accumulate(self._sizes, initial=0))
        self.slices = {name: slice(*edge) for name, edge in zip(trainable, edges, strict=True)}
        #: Half precision is too coarse for a step of a sampler or an optimiser.
        self.dtype = torch.float64 if torch.float64 in self._dtypes.values() else torch.float32

        first = {id(tensor): name for name, tensor in tensors_of(module).items()}
        #: Every name of every parameter and buffer, with the first name of that tensor.
        self.first_names = {name: first[id(t)] for name, t in _named(module, shared_modules=True)}
        # A shared submodule is set through one of its names only: functional_call would
        # otherwise "restore" the value that it had itself put there.
        self._slots = {name: first[id(t)] for name, t in _named(module, shared_modules=False)}

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return torch.cat(
            [tensors[name].detach().reshape(-1).to(self.dtype) for name in self.shapes]
        )

    def unflatten(self, weights: Tensor) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), weights.split(self._sizes), strict=True)
        return {name: part.view(shape).to(self._dtypes[name]) for (name, shape), part in parts}

    def reordered(self, weights: Tensor, order: Sequence[str]) -> Tensor:
        """Draws `(S, D)` from a module that declared the same parameters in this other order."""
        if list(order) == list(self.shapes):
            return weights
        parts = weights.split([self.shapes[name].numel() for name in order], dim=1)
        return torch.cat([parts[order.index(name)] for name in self.shapes], dim=1)

    def in_every_slot(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {slot: tensors[name] for slot, name in self._slots.items() if name in tensors}


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """All parameters and buffers, each under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _named(module: nn.Module, *, shared_modules: bool) -> Iterator[tuple[str, Tensor]]:
    for prefix, part in module.named_modules(remove_duplicate=not shared_modules):
        yield from part.named_parameters(prefix, recurse=False, remove_duplicate=False)
        yield from part.named_buffers(prefix, recurse=False, remove_duplicate=False)
