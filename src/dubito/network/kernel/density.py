"""This module gives an MLP's log density on data that are packed once for the kernel."""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubito import likelihoods
from dubito.data import Batch
from dubito.likelihoods import Likelihood, observe
from dubito.network.kernel import library
from dubito.network.kernel.library import address
from dubito.network.kernel.mlp import Mlp

_LIKELIHOOD_CODES = {getattr(likelihoods, name): i for i, name in enumerate(library.LIKELIHOODS)}
#: A row's likelihood, or a weight's update, costs about so many multiply-adds.
_OVERHEAD = 64


@dataclass(frozen=True)
class FusedDensity:
    """The kernel computes scale × Σ row weight × log likelihood - Σ precision (x - mean)²/2.

    A position is the network's weights, followed by any inferred log noise levels.

    Attributes:
        batches: The tiles that stand for all rows at each step, `(steps, tiles)`; None uses all.
    """

    mlp: Mlp
    likelihood: Likelihood
    rows: int
    size: int
    inputs: Tensor
    targets: Tensor
    row_weights: Tensor
    log_noise: Tensor | None
    threads: int
    scale: float = 1.0
    prior_mean: Tensor | None = None
    prior_precision: Tensor | None = None
    batches: Tensor | None = None
    offsets: Tensor | None = None
    bounds: Tensor | None = None

    @classmethod
    def pack(
        cls,
        mlp: Mlp,
        likelihood: Likelihood,
        batch: Batch,
        row_weights: Tensor | None,
        threads: int,
    ) -> "FusedDensity | None":
        """Lay out the batch in tiles, or return None if the kernel does not cover this case.

        `row_weights` are `(chains, rows)`.
        """
        table = mlp.table(batch.inputs)
        if table is None or type(likelihood) not in _LIKELIHOOD_CODES:
            return None
        smoothing = getattr(likelihood, "label_smoothing", 0)
        if smoothing or batch.probabilities is not None or getattr(batch.weights, "ndim", 1) > 1:
            return None
        size, log_noise = mlp.size, None
        if isinstance(likelihood, likelihoods.Gaussian):
            if likelihood.noise_sd is not None:
                sd = table.new_tensor(likelihood.noise_sd)
                log_noise = sd.log().expand(mlp.width).contiguous()
            elif mlp.terms or (likelihood.shared_noise and mlp.width > 1):
                return None
            else:
                size += mlp.width
        outputs = table.new_zeros(1, 1, mlp.width).expand(-1, len(table), -1)
        targets = observe(likelihood, outputs, batch, table.new_zeros(1, 1))[1]
        targets = library.tiled(targets.reshape(len(table), -1))
        weights = table.new_ones(1, len(table)) if row_weights is None else row_weights
        weights = weights if batch.weights is None else weights * batch.weights
        weights = torch.nn.functional.pad(weights.float(), (0, -len(table) % library.TILE))
        inputs = library.tiled(table)
        density = cls(
            mlp, likelihood, len(table), size, inputs, targets, weights, log_noise, threads
        )
        offsets, bounds = (
            t if t is None else library.tiled(t) for t in (batch.offsets, batch.bounds)
        )
        return replace(density, offsets=offsets, bounds=bounds)

    def with_prior(self, scale: float, mean: Tensor, precision: Tensor) -> "FusedDensity":
        return replace(self, scale=scale, prior_mean=mean, prior_precision=precision)

    @property
    def steps_per_call(self) -> int:
        """Return the gradients in some 30 ms of one chain, so that bars move and Ctrl-C works."""
        return math.ceil(2**28 / self.work)

    @property
    def work(self) -> int:
        """Return a step's cost in multiply-adds, with an allowance for each row and each weight."""
        looked_up = self.mlp.size - self.mlp.dense_size
        dense = (self._rows_per_step + _OVERHEAD) * (self.size - looked_up + _OVERHEAD)
        return dense + _OVERHEAD * looked_up

    @property
    def _rows_per_step(self) -> int:
        tiles = len(self.inputs) if self.batches is None else self.batches.shape[1]
        return tiles * library.TILE

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().contiguous()
        values = positions.new_empty(len(positions), dtype=torch.float64)
        gradients = torch.empty_like(positions)
        results = library.GradientsArguments(address(values, torch.float64), address(gradients))
        self.run(library.KernelTask.GRADIENTS, positions, results)
        return values, gradients

    def run(
        self,
        task: library.KernelTask,
        positions: Tensor,
        arguments: ctypes.Structure,
        steps: int = 1,
    ) -> None:
        """Run a task on positions `(chains, size)`; `steps` counts the gradients that it takes."""
        chains = len(positions)
        shared = len(self.row_weights) == 1
        padded_rows = len(self.inputs) * library.TILE
        job: Any = self.mlp.job(positions, self.inputs, self._rows_per_step, self.threads, steps)
        job.rows = self.rows
        if self.batches is not None:
            assert 0 <= self.batches.min() <= self.batches.max() < len(self.inputs)
            job.batch_tiles = self.batches.shape[1]
            job.batches = address(self.batches, torch.int64, (steps, job.batch_tiles))
        job.positions = address(positions, shape=(chains, self.size))
        job.likelihood = _LIKELIHOOD_CODES[type(self.likelihood)]
        job.target_columns = self.targets.shape[1]
        job.targets = address(self.targets)
        job.offsets, job.bounds = address(self.offsets), address(self.bounds)
        job.row_weights = address(self.row_weights, shape=(1 if shared else chains, padded_rows))
        job.row_weight_stride = 0 if shared else padded_rows
        job.log_noise = address(self.log_noise)
        if isinstance(self.likelihood, likelihoods.Heteroscedastic | likelihoods.GaussianMixture):
            job.min_variance = self.likelihood.min_sd**2
            job.max_log_sd = math.log(self.likelihood.max_sd or math.inf)
        job.likelihood_scale = self.scale
        job.prior_mean = address(self.prior_mean, shape=(self.size,))
        job.prior_precision = address(self.prior_precision, shape=(self.size,))
        library.run(job, task, arguments)
