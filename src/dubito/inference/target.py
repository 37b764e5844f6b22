"""This module defines the log density that methods maximise or sample."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from dubito.data import Batch
from dubito.inference.batch_norm import all_reduce_statistics
from dubito.inference.flat_prior import FlatPrior
from dubito.inference.minibatches import TileBatches
from dubito.inference.problem import Problem, Region
from dubito.inference.spaces import AllWeights
from dubito.likelihoods import log_likelihood
from dubito.network import Engine
from dubito.network.engines import select
from dubito.network.kernel.density import FusedDensity
from dubito.posterior import Draws

#: On a minibatch, the kernel beats torch's matrix products up to about so many weights.
_MAX_FUSED_MINIBATCH_WEIGHTS = 20_000
#: From so many rows, and rows in a batch, batches made of fixed tiles of rows vary enough.
_MIN_TILED_ROWS, _MIN_TILED_BATCH_SIZE = 4096, 48


class Target:
    """A target is the tempered, unnormalised log posterior density of a problem.

    log p(position) = (log likelihood / likelihood_temperature + log prior) / temperature.

    It alone knows the prior, the data size and the temperatures. A position `(chains, K)`
    holds coordinates in the problem's space, made free of any bounds, and then the inferred log
    noise levels. All normalising constants are kept.

    Args:
        prior: The prior on the coordinates in the space.
        buffers: Each chain's buffers, as in `Draws`, or one set for all.
        for_mode: Leave out the Jacobian of the bounds, which would move the mode.
    """

    def __init__(
        self,
        problem: Problem,
        prior: FlatPrior,
        *,
        buffers: Mapping[str, Tensor] | None = None,
        temperature: float = 1.0,
        likelihood_temperature: float = 1.0,
        for_mode: bool = False,
        threads: int = 1,
    ) -> None:
        region = problem.region or Region(AllWeights(), prior)
        self.problem, self._space, self._threads = problem, region.space, threads
        self._processes = problem.data.processes
        self._noise_prior = problem.noise_prior()
        self.prior = prior + self._noise_prior
        self._buffers, self.may_fuse = buffers or {}, True
        self._temperature, self._for_mode = temperature, for_mode
        tempering = likelihood_temperature * region.likelihood_temperature
        self.likelihood_scale = 1 / (temperature * tempering)
        self.size = self.prior.size
        self._coordinates = self.size - problem.starts.log_noise.shape[1]

    def with_prior(self, prior: FlatPrior) -> "Target":
        """Return the target under another prior, without packing the data again."""
        other = copy.copy(self)
        other.prior = prior + self._noise_prior
        for name, member in vars(Target).items():
            if isinstance(member, cached_property) and name != "fused_likelihood":
                vars(other).pop(name, None)
        return other

    def without_kernel(self) -> "Target":
        other = copy.copy(self)
        other.may_fuse, other.fused_likelihood, other.compiled = False, None, None
        return other

    @property
    def engine(self) -> Engine:
        return "fused" if self.fused_likelihood else self.torch_engine

    @property
    def torch_engine(self) -> Engine:
        return self.problem.network.torch_engine(self.problem.sample[0].inputs)

    def minibatch_engine(self, chains: int = 1) -> Engine:
        if self._fuses_minibatches():
            return "fused"
        return self.torch_engine if chains > 1 and not self.problem.has_training_mode else "loop"

    @cached_property
    def is_plain(self) -> bool:
        """Return whether a position is the weights themselves, under normal priors."""
        return self.prior.is_normal and isinstance(self._space, AllWeights)

    @cached_property
    def compiled(self) -> FusedDensity | None:
        """Return the whole density in the kernel, up to a constant, if the kernel covers it."""
        if not self.is_plain or self._processes.is_distributed or self.fused_likelihood is None:
            return None
        return self._add_prior(self.fused_likelihood)

    def minibatches(self, min_rows: int = _MIN_TILED_ROWS) -> TileBatches | None:
        """Return batches for loops in the kernel, if it covers the density and rows are many."""
        rows, size = self.problem.rows, self.problem.rows // self.problem.batches
        if rows < min_rows or size < _MIN_TILED_BATCH_SIZE or self._processes.is_distributed:
            return None
        if not (self.is_plain and self.may_fuse) or self._shuffled_likelihood is None:
            return None
        return TileBatches(self._add_prior(self._shuffled_likelihood), size)

    def _add_prior(self, likelihood: FusedDensity) -> FusedDensity:
        return likelihood.with_prior(self.likelihood_scale, self.prior_mean, self.prior_precision)

    def _fuses_minibatches(self) -> bool:
        return bool(self._fuse(self.problem.sample[0].take(slice(2)), minibatch=True))

    @cached_property
    def _shuffled_likelihood(self) -> FusedDensity | None:
        """Return the kernel's likelihood of all rows in a fixed random order, if it has one."""
        data = self.problem.data
        if not (self._fuses_minibatches() and data.in_memory and len(data.full_batches) == 1):
            return None
        order = torch.randperm(self.problem.rows, generator=torch.Generator().manual_seed(0))
        return self._fuse(data.full_batches[0].take(order), minibatch=True)

    @cached_property
    def prior_precision(self) -> Tensor:
        """Return the tempered prior's curvature `(K,)`, which is a guess where it is not normal."""
        precision = self.prior.normal_setting("precision", otherwise=1) / self._temperature
        return precision.to(self.problem.starts.weights)

    def position(self, draws: Draws) -> Tensor:
        """Return the free positions `(chains, K)` that are nearest to the draws."""
        coordinates = self._space.coordinates(draws.weights)
        return self.prior.free(torch.cat([coordinates, draws.log_noise], dim=1))

    def draws(self, position: Tensor, buffers: Mapping[str, Tensor]) -> Draws:
        """Return the weights and noise levels at positions `(chains, K)`, with these buffers."""
        values = position if self.prior.is_normal else self.prior.constrain(position)[0]
        weights, log_noise = self._unpack(values)
        return Draws(
            weights, log_noise, {**buffers, **self.problem.network.derived_buffers(weights)}
        )

    def __call__(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density `(chains,)` on all rows, in float64, and its gradient."""
        if self.compiled is not None:
            value, gradient = self.compiled(position)
            return value + self._prior_constant, gradient
        point, scale = self._parameters_at(position), self.likelihood_scale
        buffers = self._buffers_at(point)
        if self.fused_likelihood:
            value, gradient = self.fused_likelihood(point)
        else:
            value, gradient = self._torch_likelihood(point, buffers, self.problem.data.full_batches)
        value, gradient = self._processes.all_reduce(value), self._processes.all_reduce(gradient)
        value = scale * value + self.log_prior(position)
        return value, self._pullback(position, gradient.mul_(scale))

    def value(self, position: Tensor) -> Tensor:
        """Return the log density `(chains,)` without its gradient."""
        problem = self.problem
        if self.fused_likelihood or problem.fold_masks is not None:
            return self(position)[0]
        weights, log_noise = self._parameters_at(position).tensor_split(
            [problem.network.layout.size], 1
        )
        buffers = self._buffers_at(weights)
        total = position.new_zeros(len(position), dtype=torch.float64)
        for batch in problem.data.full_batches:
            for chains, rows in problem.network.pieces(len(weights), batch.inputs):
                piece, chain_buffers = batch.take(rows), select(buffers, chains)
                outputs = problem.network.outputs(weights[chains], chain_buffers, piece.inputs)
                terms = log_likelihood(problem.likelihood, outputs, piece, log_noise[chains])
                total[chains] += self.likelihood_scale * terms.sum(1)
        return self._processes.all_reduce(total) + self.log_prior(position)

    def minibatch_gradient(
        self, position: Tensor, buffers: Mapping[str, Tensor], batch: Batch
    ) -> Tensor:
        """Return an unbiased gradient estimate. Training mode updates `buffers` in place."""
        point, processes = self._parameters_at(position), self._processes
        with processes.local_rng(position.device):
            gradient = self._batch_gradient(point, buffers, batch)
        if processes.is_distributed and self.problem.has_training_mode:
            all_reduce_statistics(processes, buffers.values(), batch.rows)
        # Each process's batch stands for its own rows, however many those are.
        scale = self.likelihood_scale * self.problem.local_rows / batch.rows
        return self._pullback(position, processes.all_reduce(gradient.mul_(scale)))

    def _buffers_at(self, point: Tensor) -> dict[str, Tensor]:
        buffers = {name: b.expand(len(point), *b.shape[1:]) for name, b in self._buffers.items()}
        return buffers | self.problem.network.derived_buffers(point)

    def _batch_gradient(self, point: Tensor, buffers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        if density := self._fuse(batch, minibatch=True):
            return density(point)[1]
        if len(point) > 1 and not self.problem.has_training_mode:
            return self._torch_likelihood(point, buffers, [batch])[1]
        chains = range(len(point))
        gradients = [self._chain_gradient(point[i], select(buffers, i), batch) for i in chains]
        return torch.stack(gradients) if len(gradients) > 1 else gradients[0][None]

    def log_prior(self, position: Tensor) -> Tensor:
        """Return the tempered log prior `(chains,)` of free positions."""
        if self.prior.is_normal:
            offset = position - self.prior_mean
            squares = (self.prior_precision * offset.square()).sum(1, dtype=torch.float64)
            return self._prior_constant - squares / 2
        return self._values_and_log_prior(position)[1]

    def prior_alone(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density and its gradient, as they are before any data."""
        return self.log_prior(position), self._pullback(position, None)

    def _parameters_at(self, position: Tensor) -> Tensor:
        """Return the point for a position: the weights, followed by the log noise levels."""
        if self.is_plain:
            return position
        return torch.cat(self._unpack(self.prior.constrain(position)[0]), dim=1)

    def _pullback(self, position: Tensor, gradient: Tensor | None) -> Tensor:
        """Return the log density's gradient at a position, from the likelihood's at its point.

        The likelihood's gradient is overwritten, and None stands for zero.
        """
        if self.is_plain:
            gradient = torch.zeros_like(position) if gradient is None else gradient
            offset = position if self._is_centred else position - self.prior_mean
            return gradient.addcmul_(self.prior_precision, offset, value=-1)
        with torch.enable_grad():
            position = position.detach().requires_grad_()
            values, log_prior = self._values_and_log_prior(position)
            total = log_prior.sum()
            if gradient is not None:
                total = total + (torch.cat(self._unpack(values), dim=1) * gradient).sum()
            return torch.autograd.grad(total, position)[0]

    def _values_and_log_prior(self, position: Tensor) -> tuple[Tensor, Tensor]:
        values, log_jacobian = self.prior.constrain(position)
        log_prior = self.prior.log_prob(values) / self._temperature
        return values, log_prior if self._for_mode else log_prior + log_jacobian

    def _unpack(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._space.weights(values[:, : self._coordinates]), values[:, self._coordinates :]

    @cached_property
    def prior_mean(self) -> Tensor:
        return self.prior.normal_setting("mean", otherwise=0).to(self.problem.starts.weights)

    @cached_property
    def _is_centred(self) -> bool:
        return not self.prior_mean.any()

    @cached_property
    def _prior_constant(self) -> Tensor:
        return self._values_and_log_prior(self.prior_mean[None].double())[1]

    @cached_property
    def fused_likelihood(self) -> FusedDensity | None:
        data = self.problem.data
        covered = self.problem.network.mlp(self.problem.sample[0].inputs) is not None
        if not all(self._processes.all_gather(covered and len(data.full_batches) == 1)):
            return None
        return self._fuse(data.full_batches[0], minibatch=False)

    def _fuse(self, batch: Batch, *, minibatch: bool) -> FusedDensity | None:
        """Pack a batch's log likelihood for the kernel, if it is covered and worthwhile."""
        problem = self.problem
        if not self.may_fuse or (minibatch and problem.has_training_mode):
            return None
        mlp = problem.network.mlp(problem.sample[0].inputs)
        if mlp is None or (minibatch and mlp.dense_size > _MAX_FUSED_MINIBATCH_WEIGHTS):
            return None
        row_weights = None if minibatch else problem.fold_masks
        return FusedDensity.pack(mlp, problem.likelihood, batch, row_weights, self._threads)

    @torch.enable_grad()
    def _chain_gradient(self, point: Tensor, buffers: Mapping[str, Tensor], batch: Batch) -> Tensor:
        """Return the log likelihood's gradient for a single chain, in training mode."""
        problem, point = self.problem, point.detach().requires_grad_()
        weights, log_noise = point, point.new_zeros(0)
        if len(point) > (size := problem.network.layout.size):
            weights, log_noise = point.split([size, len(point) - size])
        with problem.network.with_parameters(weights, buffers, training=problem.has_training_mode):
            outputs = problem.network.run(batch.inputs)
            total = log_likelihood(problem.likelihood, outputs, batch, log_noise).sum()
            return torch.autograd.grad(total, point)[0]

    @torch.enable_grad()
    def _torch_likelihood(
        self, point: Tensor, buffers: Mapping[str, Tensor], batches: Sequence[Batch]
    ) -> tuple[Tensor, Tensor]:
        """Return the log likelihood and its gradient, holding one piece's activations at a time."""
        network, likelihood = self.problem.network, self.problem.likelihood
        total, gradient = point.new_zeros(len(point), dtype=torch.float64), torch.zeros_like(point)
        start, fold_masks = 0, self.problem.fold_masks
        for batch in batches:
            for chains, rows in network.pieces(len(point), batch.inputs):
                part, piece = point[chains].detach().requires_grad_(), batch.take(rows)
                of_chains = select(buffers, chains)
                weights, log_noise = part.tensor_split([network.layout.size], dim=1)
                with network.differentiable_outputs(weights, of_chains, piece.inputs) as outputs:
                    by_row = log_likelihood(likelihood, outputs, piece, log_noise)
                    if fold_masks is not None:
                        counts = fold_masks[chains, start : start + batch.rows][:, rows]
                        by_row = (by_row * counts).where(counts != 0, 0)
                    total[chains] += by_row.detach().sum(1)
                    gradient[chains] += torch.autograd.grad(by_row.sum(), part)[0]
            start += batch.rows
        return total, gradient
