"""The log density that methods climb or sample."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.spaces import AllWeights, Space
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import FlatPrior
from dubito.inference.problem import Problem
from dubito.network.engines import Engine
from dubito.network.kernel.density import FusedDensity

_ALL_WEIGHTS = AllWeights()


class Target:
    """log p(position) = (log likelihood / likelihood_temperature + log prior) / temperature.

    It alone knows the prior, the data size and the temperatures. A position `(chains, K)`
    holds coordinates in the space, made free of any bounds, and then the inferred log noise
    levels. All normalising constants are kept.

    Args:
        prior: On the coordinates in the space.
        buffers: Each chain's own, as in `Draws`.
        for_mode: Leave out the Jacobian of the bounds, which would move the mode.
    """

    def __init__(
        self,
        problem: Problem,
        prior: FlatPrior,
        *,
        space: Space = _ALL_WEIGHTS,
        buffers: Mapping[str, Tensor] | None = None,
        temperature: float = 1.0,
        likelihood_temperature: float = 1.0,
        for_mode: bool = False,
        threads: int = 1,
    ) -> None:
        self.problem, self._space, self._threads = problem, space, threads
        self._prior = prior + problem.noise_prior()
        self._buffers = buffers or {}
        self._temperature, self._for_mode = temperature, for_mode
        self._likelihood_scale = 1 / (temperature * likelihood_temperature)
        self.size = sum(length for length, _ in self._prior.parts)
        self._coordinates = self.size - problem.starts.log_noise.shape[1]

    @property
    def engine(self) -> Engine:
        return "fused" if self._fused_likelihood else self.torch_engine

    @property
    def torch_engine(self) -> Engine:
        return self.problem.network.torch_engine(self.problem.sample[0].inputs)

    @cached_property
    def compiled(self) -> FusedDensity | None:
        """The whole density in the kernel, up to a constant, where the kernel covers it."""
        plain = self._prior.is_normal and isinstance(self._space, AllWeights)
        if not plain or self._fused_likelihood is None:
            return None
        mean = self._prior.of_normals("mean", otherwise=0)
        return self._fused_likelihood.with_prior(self._likelihood_scale, mean, self.prior_precision)

    @cached_property
    def prior_precision(self) -> Tensor:
        """The tempered prior's curvature at each coordinate; where it is not normal, a guess."""
        return self._prior.of_normals("precision", otherwise=1) / self._temperature

    def position(self, draws: Draws) -> Tensor:
        coordinates = self._space.coordinates(draws.weights)
        return self._prior.free(torch.cat([coordinates, draws.log_noise], dim=1))

    def draws(self, position: Tensor, buffers: Mapping[str, Tensor]) -> Draws:
        return Draws(*self._unpack(self._prior.constrain(position)[0]), buffers)

    @torch.enable_grad()
    def __call__(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """The log density on all rows, in float64, and its gradient."""
        if self.compiled is not None:
            value, gradient = self.compiled(position)
            return value + self._prior_constant, gradient
        position = position.detach().requires_grad_()
        values, log_prior = self._values_and_log_prior(position)
        point = torch.cat(self._unpack(values), dim=1)
        log_likelihood, slope = (self._fused_likelihood or self._torch_likelihood)(point.detach())
        # A function with the right gradient, which leaves the chain rule to autograd.
        surrogate = self._likelihood_scale * (point * slope).sum() + log_prior.sum()
        value = self._likelihood_scale * log_likelihood + log_prior.detach()
        return value, torch.autograd.grad(surrogate, position)[0]

    @torch.enable_grad()
    def minibatch_gradient(
        self, position: Tensor, buffers: Mapping[str, Tensor], batch: Batch
    ) -> Tensor:
        """An unbiased estimate for one chain `(1, K)`, with the network in training mode."""
        problem = self.problem
        position = position.detach().requires_grad_()
        values, log_prior = self._values_and_log_prior(position)
        weights, log_noise = self._unpack(values)
        scale = self._likelihood_scale * problem.rows / batch.rows
        with problem.network.holding(weights[0], buffers, training=problem.trains_differently):
            outputs = problem.network.run(batch.inputs)[None]
            log_likelihood = problem.likelihood.log_prob(outputs, batch.targets, log_noise).sum()
            return torch.autograd.grad(scale * log_likelihood + log_prior.sum(), position)[0]

    def log_prior(self, position: Tensor) -> Tensor:
        return self._values_and_log_prior(position)[1]

    def _values_and_log_prior(self, position: Tensor) -> tuple[Tensor, Tensor]:
        values, log_jacobian = self._prior.constrain(position)
        log_prior = self._prior.log_prob(values) / self._temperature
        return values, log_prior if self._for_mode else log_prior + log_jacobian

    def _unpack(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._space.weights(values[:, : self._coordinates]), values[:, self._coordinates :]

    @cached_property
    def _prior_constant(self) -> Tensor:
        assert self.compiled is not None
        assert self.compiled.prior_mean is not None
        return self.log_prior(self.compiled.prior_mean[None].double())

    @cached_property
    def _fused_likelihood(self) -> FusedDensity | None:
        problem = self.problem
        mlp = problem.network.mlp(problem.sample[0].inputs)
        if mlp is None or len(problem.data.whole) > 1:
            return None
        batch = problem.data.whole[0]
        return FusedDensity.pack(mlp, problem.likelihood, batch, problem.row_weights, self._threads)

    def _torch_likelihood(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Piece by piece, so that memory holds the activations of one piece only."""
        network, likelihood = self.problem.network, self.problem.likelihood
        total, slope = point.new_zeros(len(point), dtype=torch.float64), torch.zeros_like(point)
        start = 0
        for batch in self.problem.data.whole:
            for chains, rows in network.pieces(len(point), batch.inputs):
                part, piece = point[chains].requires_grad_(), batch.take(rows)
                buffers = {name: values[chains] for name, values in self._buffers.items()}
                weights, log_noise = part.tensor_split([network.layout.size], dim=1)
                with network.traced(weights, buffers, piece.inputs) as outputs:
                    terms = likelihood.log_prob(outputs, piece.targets, log_noise)
                    by_row = terms.reshape(len(part), piece.rows, -1).sum(2, dtype=torch.float64)
                    if self.problem.row_weights is not None:
                        counts = self.problem.row_weights[chains, start : start + batch.rows][
                            :, rows
                        ]
                        by_row = (by_row * counts).where(counts != 0, 0)
                    total[chains] += by_row.detach().sum(1)
                    slope[chains] += torch.autograd.grad(by_row.sum(), part)[0]
            start += batch.rows
        return total, slope
