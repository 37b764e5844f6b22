"""This module defines what every representation offers. The defaults suit stored draws."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.data import Inputs
from dubito.errors import InputError
from dubito.network import Network
from dubito.network.additive import AdditiveNetwork
from dubito.posterior.draws import Draws
from dubito.registry import Registered

NO_DENSITY = "only the Gaussians of SWAG and VI have a log_density."
EXPORT_ADVICE = "Leave method out, or fit db.SWAG(), and export that."


class Outputs(NamedTuple):
    """These are a network's outputs under all draws, in an equal group for each stored point.

    Attributes:
        draws: `(draws, rows, ...)`.
        latent: Where each group is exactly Gaussian, its mean and variance on a last axis.
        log_noise: Each group's inferred noise levels.
        joint: Where `draws` are right only row by row, this makes draws that are each one function
            of all rows. In a closed form, `draws` has a single entry that stands for all.
        epistemic_share: In a closed form for classes, this gives that share of each entropy.
        novelty: Each row's standardised distance and its novelty, `(1, rows, 2)`.
    """

    draws: Tensor
    latent: Tensor | None = None
    log_noise: Tensor | None = None
    joint: Callable[[], "Outputs"] | None = None
    epistemic_share: Callable[[], Tensor] | None = None
    novelty: Tensor | None = None

    @classmethod
    def join(cls, parts: Sequence["Outputs"], axis: int) -> "Outputs":
        """Concatenate along the draws or the rows. The noise levels are those of the first part."""
        if len(parts) == 1:
            return parts[0]
        parts = parts if axis else [part.drawn() for part in parts]
        fields: dict[str, Any] = {"log_noise": parts[0].log_noise}
        for name in ("draws", "latent", "novelty"):
            tensors = [getattr(part, name) for part in parts]
            fields[name] = None if any(t is None for t in tensors) else torch.cat(tensors, axis)
        if makers := [part.joint for part in parts if part.joint]:
            is_whole = len(makers) == len(parts)
            fields["joint"] = functools.partial(_joined, makers, axis) if is_whole else None
        if all(shares := [part.epistemic_share for part in parts]):
            fields["epistemic_share"] = functools.partial(_joined_shares, shares)
        return cls(**fields)

    def jointly(self) -> "Outputs":
        """Return these outputs with draws that are each one function of all the rows."""
        if self.joint is None:
            return self
        return self.joint()._replace(log_noise=self.log_noise, novelty=self.novelty)

    def drawn(self) -> "Outputs":
        """Return these outputs with real draws in the place of any closed form."""
        return self.jointly() if len(self.draws) == 1 else self


def _joined(makers: Sequence[Callable[[], Outputs]], axis: int) -> Outputs:
    return Outputs.join([make() for make in makers], axis)


def _joined_shares(makers: Sequence[Any]) -> Tensor:
    return torch.cat([make() for make in makers])


class DrawLoop(NamedTuple):
    """A draw loop is `Representation.outputs` in a form that ONNX holds once for all draws.

    Attributes:
        body: Takes one slice of each stack, and the inputs. It returns that draw's outputs.
        stacks: Whatever differs between the draws, with those on the first axis.
    """

    body: Callable[[Sequence[Tensor], Inputs], Tensor]
    stacks: Sequence[Tensor]


class Representation(Registered):
    """A representation turns a posterior's stored points into draws.

    A subclass is a frozen dataclass of tensors and plain values, which files then store.
    """

    @property
    def has_stored_draws(self) -> bool:
        """Tell whether the stored points are themselves the draws."""
        return True

    @property
    def is_random(self) -> bool:
        """Tell whether `outputs` uses the global generators."""
        return False

    def count(self, points: int) -> int:
        """Return how many draws `outputs` makes from so many stored points."""
        return points

    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        """Return the same outputs at every call, with gradients if the inputs require them."""
        return Outputs(network.outputs(points.weights, points.buffers, inputs))

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        """Draw weights. Stored draws do not repeat until all are used."""
        order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
        return points[order[torch.arange(count) % len(points)]]

    def coherent(self) -> "Representation":
        """Return a representation in which each draw is one function of all the rows."""
        return self

    def log_density(self, weights: Tensor) -> Tensor:
        """Return the log density of each row of the flat weights `(S, D)`, where there is one."""
        raise InputError(NO_DENSITY)

    def draw_loop(self, network: Network, points: Draws, inputs: Inputs) -> DrawLoop | None:
        """Prepare for ONNX, or refuse. None means that `outputs` is best traced as it is."""
        # All the draws of these are a few batched products.
        if network.mlp(inputs) is not None or type(network.module) is AdditiveNetwork:
            return None

        def body(slices: Sequence[Tensor], inputs: Inputs) -> Tensor:
            buffers = dict(zip(points.buffers, slices[1:], strict=True))
            return network.call(slices[0], buffers, inputs)

        return DrawLoop(body, [points.weights, *points.buffers.values()])
