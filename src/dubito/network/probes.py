"""A probe is a made-up batch. A file keeps the answers to it, which identify the model's code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.data import Inputs, Placement
from dubito.registry import Registered

#: So many of the outputs are kept, evenly spaced.
_ANSWERS = 64
#: The values are squares modulo this prime, which are the same on every machine and in every torch.
_PRIME = 1_000_003


@dataclass(frozen=True)
class MadeUp(Registered):
    """This describes a tensor by its shape and a round range, which tell nothing of any row."""

    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float

    @classmethod
    def like(cls, tensor: Tensor) -> Self:
        values = tensor.to_dense().double().nan_to_num(0, 0, 0) if tensor.numel() else torch.ones(1)
        high = values.abs().max().clamp_min(2**-64).log2().floor().exp2().item()
        low = -high if values.min() < 0 else 0.0
        return cls(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), low, high)

    def tensor(self, whole: float | None) -> Tensor:
        """Return values across the range, or whole numbers at the share `whole` of it."""
        index = torch.arange(torch.Size(self.shape).numel()).reshape(self.shape) % _PRIME
        shares = (index.square() * 7919 + 611_953 * index + 271_829) % _PRIME / _PRIME
        dtype = getattr(torch, self.dtype)
        if dtype.is_floating_point:
            return self.low + (self.high - self.low) * shares
        shares = shares if whole is None else torch.full_like(shares, whole)
        return (self.high * shares.double()).round().to(dtype)


@dataclass(frozen=True)
class Probe(Registered):
    """A probe holds the form of a call, and in a file what the first draw answered to it.

    Attributes:
        whole: The share of their range at which all whole numbers are, or None if they vary. Masks
            and lengths are not valid at every value.
    """

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    whole: float | None = None
    answers: Tensor | None = None
    rounding: float = 0.0

    @classmethod
    def like(cls, inputs: Inputs) -> Self | None:
        """Describe the inputs, or return None if they hold text or objects."""
        if not all(isinstance(value, Tensor | int | float | None) for value in inputs.outer_values):
            return None
        described = inputs.map(lambda v: MadeUp.like(v) if isinstance(v, Tensor) else v)
        return cls(described.args, described.kwargs)

    def variants(self) -> Iterator[Self]:
        """Yield the probes to try, the most telling first."""
        return (replace(self, whole=whole) for whole in (None, 1.0, 0.0))

    def inputs(self, placement: Placement) -> Inputs:
        def build(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: build(item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                return tuple(map(build, value))
            return placement.put(value.tensor(self.whole)) if isinstance(value, MadeUp) else value

        return Inputs(build(self.args), build(self.kwargs), placement.by_rows)

    def answered(self, outputs: Tensor, rounding: float) -> Self:
        return replace(self, answers=_thinned(outputs), rounding=rounding)

    def matches(self, outputs: Tensor, rounding: float) -> bool:
        """Tell whether these are the stored answers, but for rounding on another device or type."""
        ours, theirs = self.answers, _thinned(outputs)
        if ours is None or ours.shape != theirs.shape:
            return False
        # A deep network magnifies rounding, by far less than other code changes its answers.
        slack = 32 * max(self.rounding, rounding) * ours.norm() + 0.01 * (ours - ours.mean()).norm()
        return bool((ours - theirs).norm() <= slack + 1e-6)


def _thinned(outputs: Tensor) -> Tensor:
    flat = outputs.detach().flatten()
    return flat[:: -(-len(flat) // _ANSWERS) | 1].double().cpu()
