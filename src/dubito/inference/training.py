"""Climbing a target's log density by Adam, with a cosine decay of the learning rate."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.run import Run, seeded
from dubito.errors import FitError, InputError
from dubito.inference.compiled import run_adam
from dubito.inference.draws import Draws
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.network.engines import Engine
from dubito.samplers.adam import Adam, cosine_decay

_RATES = (1e-1, 1e-2, 1e-3, 1e-4)
#: How often a run stops to look at the validation data.
_LOOKS = 40
#: Rows times weights up to which a full-batch step in the kernel beats a minibatch in torch.
_MAX_FULL_BATCH_WORK = 10**8


def train(
    target: Target, starts: Draws, run: Run, *, epochs: int | None, learning_rate: float | None
) -> tuple[Draws, Engine]:
    """Train each start by itself.

    Args:
        epochs: None makes 2,000 steps or 10 epochs, whichever is more, and with validation
            data keeps the weights that did best on it.
        learning_rate: None tries several for a twentieth of the steps each.
    """
    problem = target.problem
    whole = _takes_all_rows(target)
    engine: Engine = target.engine if whole else target.minibatch_engine()
    if epochs == 0:
        return starts, engine
    batches = 1 if whole else problem.batches
    steps = default_steps(batches) if epochs is None else batches * epochs
    trial_steps = 0 if learning_rate else math.ceil(steps / 20)
    together = whole or target.minibatches() is not None
    groups = [starts] if together else [starts[i : i + 1] for i in range(len(starts))]

    trained = []
    with run.stage("Training", len(groups) * (steps + len(_RATES) * trial_steps)) as show:
        for index, group in enumerate(groups):
            with seeded(run.child("batches", index).seed, problem.network.placement.device):
                trainer = _Trainer(target, group, whole, show)
                rates = torch.full((len(group),), learning_rate or 0.0, dtype=torch.float64)
                if trial_steps:
                    rates = trainer.best_rates(trial_steps)
                trained.append(trainer.train(rates, steps, stop_early=epochs is None))
    return Draws.join(trained), engine


def default_steps(batches: int) -> int:
    """Whole epochs: 2,000 steps or 10 epochs, whichever is more."""
    return batches * max(10, math.ceil(2000 / batches))


def log_likelihood(problem: Problem, draws: Draws, batches: Iterable[Batch]) -> Tensor:
    """Each draw's mean over the rows, and -inf for one that has broken down."""
    total, rows = draws.weights.new_zeros(len(draws), dtype=torch.float64), 0
    for batch in batches:
        outputs = problem.network.outputs(draws.weights, draws.buffers, batch.inputs)
        broken = outputs.flatten(1).isnan().any(1)
        terms = problem.likelihood.log_prob(outputs.nan_to_num(), batch.targets, draws.log_noise)
        total += terms.flatten(1).sum(1, dtype=torch.float64).masked_fill(broken, -math.inf)
        rows += batch.rows
    return (total / rows).nan_to_num(-math.inf, -math.inf, -math.inf)


def _takes_all_rows(target: Target) -> bool:
    problem = target.problem
    if problem.row_weights is not None:
        return True
    if problem.trains_differently or problem.data.batch_size is not None:
        return False
    return problem.rows * target.size <= _MAX_FULL_BATCH_WORK and target.engine == "fused"


@dataclass(frozen=True)
class _Trainer:
    target: Target
    start: Draws
    whole: bool
    show: Callable[[int], None]

    def best_rates(self, steps: int) -> Tensor:
        """For each start, the rate that reaches the highest density in a short run."""
        problem, densities = self.target.problem, []
        for rate in _RATES:
            *_, end = self._climb(
                torch.full((len(self.start),), rate, dtype=torch.float64), steps, 1
            )
            if self.whole:
                density = self.target(self.target.position(end))[0]
            else:
                density = problem.rows * log_likelihood(problem, end, problem.sample)
                density += self.target.log_prior(self.target.position(end))
            densities.append(density.nan_to_num(-math.inf).cpu())
        return torch.tensor(_RATES, dtype=torch.float64)[torch.stack(densities).argmax(0)]

    def train(self, rates: Tensor, steps: int, *, stop_early: bool) -> Draws:
        problem = self.target.problem
        held_out = problem.validation if stop_early else None
        best = self.target.draws(self.target.position(self.start), self.start.buffers)
        best_score = None if held_out is None else log_likelihood(problem, best, held_out.whole)
        for look, draws in enumerate(self._climb(rates, steps, _LOOKS), start=1):
            if not (draws.weights.sum() + draws.log_noise.sum()).isfinite():
                raise FitError(
                    f"training diverged by step {min(steps, look * math.ceil(steps / _LOOKS))} of "
                    f"{steps}: the weights became NaN or infinite. Lower learning_rate, and bring "
                    "the inputs and targets to a scale near 1."
                )
            if held_out is None or best_score is None:
                best = draws
            else:
                score = log_likelihood(problem, draws, held_out.whole)
                best, best_score = draws.where(score > best_score, best), score.maximum(best_score)
        return best

    def _climb(self, rates: Tensor, steps: int, looks: int) -> Iterator[Draws]:
        """Train from the start, and yield the state so many times along the way."""
        target, compiled = self.target, self.target.compiled if self.whole else None
        adam = Adam(target.position(self.start))
        buffers = {name: values.clone() for name, values in self.start.buffers.items()}
        batches, stream = endless(target.problem), None if self.whole else target.minibatches()
        at_once = compiled or stream
        for stretch in (rates[:, None] * cosine_decay(steps)).split(
            math.ceil(steps / looks), dim=1
        ):
            for block in stretch.split(at_once.steps_per_call if at_once else 1, dim=1):
                if stream:
                    run_adam(stream.next(block.shape[1]), adam, block)
                elif compiled:
                    run_adam(compiled, adam, block)
                elif self.whole:
                    adam.step(target(adam.position)[1], block)
                else:
                    adam.step(
                        target.minibatch_gradient(adam.position, buffers, next(batches)), block
                    )
                self.show(block.shape[1])
            yield target.draws(adam.position, buffers).map(torch.clone)


def endless(problem: Problem) -> Iterator[Batch]:
    # BatchNorm cannot train on one row, which is what a loader's last batch may hold.
    least = 2 if problem.starts.buffers and problem.sample[0].divisible else 1
    while True:
        empty = True
        for batch in problem.data.batches(shuffle=True):
            if batch.rows >= least:
                empty = False
                yield batch
        if empty:
            raise InputError(
                "there is no batch to train on. Batches need two rows or more for BatchNorm."
            )
