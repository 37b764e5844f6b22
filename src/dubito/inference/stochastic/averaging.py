"""SGD at a constant rate, and the posterior that its iterates describe."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base.batches import Batch, Inputs
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.errors import FitError
from dubito.inference import quality
from dubito.inference.batch_norm import with_own_statistics
from dubito.inference.beliefs import Belief, Empirical, Outputs
from dubito.inference.draws import Draws
from dubito.inference.epochs import Endless
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.inference.training import log_likelihood
from dubito.network import Network
from dubito.samplers.iterates import LowRank, Moments

MOMENTUM, EPOCHS = 0.9, 30
_RATES = [10 ** (power / 2) for power in range(-12, 1)]
_TRIAL_STEPS = 40
#: The share of the model's gain over a constant that SGD's jitter may cost on training rows.
_TOLERATED_LOSS = 0.1


class Descent:
    """SGD with momentum on the mean loss, the prior being its weight decay. The noise is fixed."""

    _carried = ("_position", "_velocity", "_buffers", "_batches")

    def __init__(
        self, problem: Problem, momentum: float = MOMENTUM, batches: Iterator[Batch] | None = None
    ) -> None:
        self._problem, self._target = problem, Target(problem, problem.flat_prior(), for_mode=True)
        self._position = self._target.position(problem.starts)
        self._velocity = torch.zeros_like(self._position)
        self._buffers = {name: values.clone() for name, values in problem.starts.buffers.items()}
        self._momentum, self._batches = momentum, batches or Endless(problem)

    def advance(self, steps: int, rate: float, show: Callable[[int], None]) -> Draws:
        size = self._problem.network.layout.size
        for _ in range(steps):
            gradient = self._target.minibatch_gradient(
                self._position, self._buffers, next(self._batches)
            )
            self._velocity.mul_(self._momentum).add_(gradient, alpha=1 / self._problem.rows)
            self._position[:, :size] += rate * self._velocity[:, :size]
            show(1)
        return self._target.draws(self._position, self._buffers).map(torch.clone)


def trajectory(
    problem: Problem,
    run: Run,
    rank: int,
    *,
    epochs: int | None,
    learning_rate: float | None,
    start: int | None = None,
    initial_learning_rate: float | None = None,
) -> tuple[Moments, float]:
    """A snapshot after each epoch from `start` on, and the rate. The settings are `SWA`'s."""
    steps = problem.batches if epochs else min(200, max(10, problem.batches))
    epochs = epochs or EPOCHS
    start = min(epochs // 3, epochs - 2) if start is None else start
    parts = min(steps, max(math.ceil(20 / epochs), steps // 100))  # A checkpoint can follow each.

    def collect(rate: float) -> Moments | None:
        descent, moments = Descent(problem), Moments.empty(problem.starts.weights[0], rank)
        with run.stage("Averaging", epochs * steps) as show:
            for index in show.loop(epochs * parts, SimpleNamespace(carried=[descent, moments])):
                epoch, part = divmod(index, parts)
                current = schedule(epoch, start, initial_learning_rate or rate, rate)
                weights = descent.advance((steps + part) // parts, current, show).weights[0]
                if not weights.square().sum().isfinite():
                    return None
                if epoch >= start and part + 1 == parts:
                    moments.add(weights)
        return moments

    with seeded(run.child("batches").seed, problem.network.placement.device):
        rate = learning_rate or largest_safe_rate(problem, run)
        # A rate that passed its short trial may still diverge in the long run.
        for factor in (1,) if learning_rate else (1, 0.3, 0.1):
            if moments := collect(factor * rate):
                return moments, factor * rate
    raise FitError(f"SGD diverged at a learning rate of {factor * rate:.2g}. Lower learning_rate.")


def largest_safe_rate(problem: Problem, run: Run) -> float:
    with run.stage("Finding a learning rate", len(_RATES) * _TRIAL_STEPS) as show:
        return _largest_safe_rate(problem, show)


def _largest_safe_rate(problem: Problem, show: Callable[[int], None]) -> float:
    """The posterior widens with the rate, so take the largest that keeps the model's quality."""
    rows = quality.some_rows(problem.sample, 512)
    per_row = sum(int(problem.likelihood.observed(b.targets).sum()) for b in rows) / sum(
        b.rows for b in rows
    )

    def nll(draws: Draws) -> float:
        return -log_likelihood(problem, draws, rows).item() / max(per_row, 1e-9)

    def loss_at(rate: float) -> float:
        descent = Descent(problem)
        # The worse of two looks, since one may catch a swinging run at a lucky moment.
        return max(nll(descent.advance(_TRIAL_STEPS // 2, rate, show)) for _ in range(2))

    def is_safe(loss: float) -> bool:
        return loss <= best + _TOLERATED_LOSS * max(constant - best, 0.1)

    best, constant, chosen = nll(problem.starts), quality.constant_nll(problem), None
    for rate in _RATES:
        if not is_safe(loss := loss_at(rate)):
            break
        best, chosen = min(best, loss), rate
    lower = (_RATES[0] / 10**power for power in range(1, 13))  # For inputs on a large scale.
    return chosen or next((rate for rate in lower if is_safe(loss_at(rate))), _RATES[0])


def schedule(epoch: int, start: int, initial: float, final: float) -> float:
    """The initial rate up to half of `start`, then a line down to the final one at nine tenths.

    >>> [schedule(epoch, 10, 1.0, 0.0) for epoch in (5, 7, 9)]
    [1.0, 0.5, 0.0]
    """
    share = min(1, max(0, (10 * epoch - 5 * start) / (4 * start))) if start else 1
    return initial + share * (final - initial)


def at(problem: Problem, point: Draws, run: Run) -> Draws:
    """One point, with the BatchNorm statistics and the noise level that suit its weights."""
    problem = replace(problem, starts=point)
    return problem.with_fitted_noise(with_own_statistics(problem, point, run))


def evidence_estimates(
    problem: Problem, gaussian: LowRank, centre: Draws, draws: Draws
) -> dict[str, float]:
    """Three estimates of log p(data), at the given noise: see `SWAG`."""
    both = Draws.join([centre, draws])
    prior = problem.flat_prior()
    log_joint = problem.rows * log_likelihood(problem, both, problem.data) + prior.log_prob(
        both.weights
    )
    log_q = gaussian.log_prob(both.weights)
    # At the mean, -log q is (D/2) log 2π + log det Σ/2; the entropy is D/2 more.
    log_weights = (log_joint - log_q)[1:]
    estimates = {
        "log_evidence": log_joint[0] - log_q[0],
        "log_evidence_bound": log_joint[1:].mean() - log_q[0] + len(gaussian.mean) / 2,
        "log_evidence_importance": log_weights.logsumexp(0) - math.log(len(draws)),
        "importance_ess": 1 / log_weights.softmax(0).square().sum(),
    }
    return {name: value.item() for name, value in estimates.items() if value.isfinite()}


@dataclass(frozen=True)
class Iterates(Belief):
    """The stored points are draws from this Gaussian, each with its BatchNorm statistics."""

    kind = "low_rank"
    gaussian: LowRank

    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        return Empirical().outputs(network, points, inputs)

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        if points.buffers:  # A fresh draw's statistics would need the data.
            return Empirical().sample(network, points, count, seed)
        return Draws(self.gaussian.sample(count, seed), points.log_noise[:1].expand(count, -1), {})

    def log_density(self, weights: Tensor) -> Tensor:
        return self.gaussian.log_prob(weights)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {}, vars(self.gaussian)

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        return cls(LowRank(**tensors))
