"""A few directions in weight space, and the problem of inference along them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base.batches import Inputs
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.base.spaces import Affine
from dubito.inference.batch_norm import batch_norms
from dubito.inference.beliefs import Belief, Empirical, Outputs
from dubito.inference.draws import Draws
from dubito.inference.problem import Problem
from dubito.network import Network

#: A tempered likelihood is estimated from so many rows, or so many for each that it is worth.
_ROWS, _ROWS_FOR_EACH = 2048, 100
#: Rows that share their BatchNorm statistics.
_BATCH = 256


@dataclass(frozen=True)
class InSubspace(Belief):
    """The stored points are draws of origin + z basis, with a basis of shape `(k, D)`."""

    kind = "subspace"
    origin: Tensor
    basis: Tensor
    prior_sd: float
    likelihood_temperature: float
    #: The noise levels that were held fixed in sampling.
    log_noise: Tensor
    sampled: Empirical

    @property
    def space(self) -> Affine:
        return Affine(self.origin, self.basis.T)

    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        return self.sampled.outputs(network, points, inputs)

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        return self.sampled.sample(network, points, count, seed)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header = {"prior_sd": self.prior_sd, "likelihood_temperature": self.likelihood_temperature}
        own = {"origin": self.origin, "basis": self.basis, "log_noise": self.log_noise}
        return header, own | dict(self.sampled.statistics)

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        rest = dict(tensors)
        own: dict[str, Any] = {name: rest.pop(name) for name in ("origin", "basis", "log_noise")}
        return cls(**own, **header, sampled=Empirical(rest))


def random_basis(like: Tensor, rank: int, seed: int) -> Tensor:
    """Gaussian directions of length 1."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.randn(min(rank, len(like)), len(like), generator=generator).to(like)
    return basis.div_(basis.norm(dim=1, keepdim=True))


def with_fixed_likelihood(problem: Problem, temperature: float, run: Run) -> Problem:
    """One whose likelihood is a cheap, deterministic function of the weights alone.

    A likelihood that is worth only rows/temperature rows needs only a sample of them. And stored
    BatchNorm statistics fit one point in weight space, so those of fixed batches take their place.
    """
    share = max(_ROWS / problem.rows, _ROWS_FOR_EACH / temperature)
    return with_batch_statistics(problem.with_fixed_noise(), run, share)


def with_batch_statistics(problem: Problem, run: Run, share: float = 1) -> Problem:
    """On that share of the rows, with BatchNorm working on fixed batches as it does in training."""
    norms = batch_norms(problem)
    if share >= 1 and not norms:
        return replace(problem, trains_differently=False, validation=None, unseen=())
    with seeded(run.child("rows").seed, problem.network.placement.device):
        data = problem.data.sampled(share, _BATCH if norms else None)
    network, start = problem.network, problem.starts
    if norms:
        module = copy.deepcopy(network.module)
        for path in norms:
            norm: Any = module.get_submodule(path)
            norm.track_running_stats = False
            norm.running_mean = norm.running_var = norm.num_batches_tracked = None
        network = Network(module, network.output, by_rows=network.placement.by_rows)
        buffers = {name: own for name, own in start.buffers.items() if name in network.tensors}
        start = replace(start, buffers=buffers)
    return replace(
        problem,
        network=network,
        starts=start,
        data=data,
        rows=sum(batch.rows for batch in data.whole),
        batches=sum(1 for _ in data),
        sample=data.whole[: math.ceil(1024 / _BATCH)] if norms else problem.sample,
        trains_differently=False,
        validation=None,
        unseen=(),
    )
