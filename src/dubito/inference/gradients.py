"""This module gives stochastic methods their gradients, of minibatches or of all rows."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.algorithms.whitening import WhiteningTransform
from dubito.data import Batch
from dubito.inference.minibatches import CyclingBatches
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.network import Engine
from dubito.runtime import Stateful, seeded

#: Up to so many multiply-adds and activations, all rows cost little more than a minibatch.
_CHEAP_WORK, _CHEAP_ACTIVATIONS = 2**21, 2**17
#: Whitening forms a dense matrix, so it is limited to so many coordinates and multiply-adds.
_MAX_WHITENED_SIZE, _MAX_WHITENING_WORK = 1000, 2**33
#: A sampler needs only unbiased gradients, so fewer fixed tiles of rows serve than in training.
_MIN_STREAM_ROWS = 1024


def takes_all_rows(problem: Problem) -> bool:
    """Return whether to use all rows: they are one batch, or few and no batch size is given.

    All rows are read once and kept, which would end their augmentation.
    """
    first = problem.sample[0]
    activations = problem.network.activations(first.inputs) * problem.rows / first.rows
    cheap = problem.rows * problem.network.layout.size <= _CHEAP_WORK
    cheap = cheap and activations <= _CHEAP_ACTIVATIONS and problem.data.batch_size is None
    is_few = cheap or problem.batches == 1
    return is_few and not (problem.has_training_mode or problem.data.is_augmented)


def linear_whitening(target: Target) -> WhiteningTransform | None:
    """Return a whitening by the curvature, if that is affordable and the same everywhere.

    One curvature serves everywhere when the outputs are linear in the weights.
    """
    problem, first = target.problem, target.problem.sample[0]
    per_row = target.size + 8 * problem.network.activations(first.inputs) / first.rows
    work = problem.rows * per_row * target.size
    affordable = target.size <= _MAX_WHITENED_SIZE and work <= _MAX_WHITENING_WORK
    if not (affordable and target.is_plain and problem.is_linear) or problem.has_training_mode:
        return None
    start = target.position(problem.starts)
    return WhiteningTransform.at_mode(target, start, target.prior_precision, rounds=2)


class Anchor(NamedTuple):
    """An anchor is a position with its gradient on all rows, each `(chains, K)`.

    It gives the control variate ĝ(θ) - ĝ(anchor) + g(anchor), whose noise falls with the distance
    from the anchor (Dubey et al. 2016, "Variance Reduction in Stochastic Gradient Langevin
    Dynamics"; Baker et al. 2019, https://arxiv.org/abs/1706.05439).
    """

    position: Tensor
    gradient: Tensor


class StochasticGradients(Stateful):
    """Each call estimates the target's gradient `(chains, K)` on the next minibatch.

    All chains see the same batches, in an order that does not depend on their number.

    With a `whitening`, positions and gradients are in its coordinates.

    Attributes:
        exact: Every gradient is of all rows.
        stream: Batches for loops inside the kernel, where it covers the target.
        rows: The rows of the latest batch.
        buffers: Each chain's, as training has moved them.
    """

    state_keys = ("_batches", "buffers", "rows", "stream")

    def __init__(
        self,
        target: Target,
        buffers: Mapping[str, Tensor],
        whitening: WhiteningTransform | None = None,
    ) -> None:
        problem, self.whitening = target.problem, whitening
        self.target, self._batches = target, CyclingBatches(problem)
        self.buffers = {name: values.clone() for name, values in buffers.items()}
        self.exact = takes_all_rows(problem)
        self.per_epoch = 1 if self.exact else problem.batches
        self.stream = None if self.exact or whitening else target.minibatches(_MIN_STREAM_ROWS)
        self.rows = problem.rows

    def disable_kernel(self) -> None:
        """Run the module in torch, since the kernel would bypass hooks on its layers."""
        self.target = self.target.without_kernel()

    def engine(self, chains: int) -> Engine:
        engine = self.target.engine if self.exact else self.target.minibatch_engine(chains)
        return "loop" if engine == "vmap" and chains == 1 else engine

    def __call__(self, position: Tensor, anchor: Anchor | None = None) -> Tensor:
        if self.exact:
            return self._gradient(position, None)
        batch = next(self._batches)
        self.rows = self.target.problem.data.processes.total(batch.rows)
        gradient = self._gradient(position, batch)
        if anchor is None:
            return gradient
        return gradient.sub_(self._gradient(anchor.position, batch)).add_(anchor.gradient)

    def anchor_at(self, position: Tensor) -> Anchor:
        """Make a pass over the rows. A loader is read anew, since its rows may be augmented."""
        problem = self.target.problem
        if problem.data.in_memory:
            return Anchor(position.clone(), self._gradient(position, None))
        total, rows = torch.zeros_like(position), 0
        for batch in itertools.islice(CyclingBatches(problem), self.per_epoch):
            count = problem.data.processes.total(batch.rows)
            total, rows = total.add_(self._gradient(position, batch), alpha=count), rows + count
        return Anchor(position.clone(), total / rows)

    def of_one_batch(self) -> Callable[[Tensor], Tensor]:
        """Return a gradient function that always uses the same rows and dropout masks."""
        if self.exact:
            return self
        # The larger of two, since an epoch's last batch may be tiny.
        batch = max(next(self._batches), next(self._batches), key=lambda batch: batch.rows)
        seed = int(torch.randint(2**31, ()))

        def gradient(position: Tensor) -> Tensor:
            with seeded(seed, position.device):
                return self._gradient(position, batch)

        return gradient

    def _gradient(self, position: Tensor, batch: Batch | None) -> Tensor:
        position = self.whitening(position) if self.whitening else position
        if batch is None:
            gradient = self.target(position)[1]
        else:
            gradient = self.target.minibatch_gradient(position, self.buffers, batch)
        return self.whitening.pullback(gradient) if self.whitening else gradient
