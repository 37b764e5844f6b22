"""This module holds what the full-batch MCMC methods share.

To add a sampler, subclass `ChainMethod` and write `_sample`. The base class trains the starts, sets
the number of draws, spreads chains over workers, checks that they mixed and builds the posterior.
`methods/elliptical.py` is the shortest example.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from dubito.checks import Check
from dubito.diagnostics import convergence
from dubito.errors import FitError
from dubito.inference import Problem, Target, train
from dubito.methods.base import Method
from dubito.posterior import Draws, Empirical, NetworkPosterior
from dubito.runtime import Run, require_memory

Result = TypeVar("Result")

#: Memory is reserved for so many vectors per chain beside its draws, as for a warm-up window.
_WORKING_VECTORS = 160


@dataclass(frozen=True)
class ChainDraws:
    """A sampler returns this for the chains that it was given, in their order.

    Attributes:
        positions: The kept draws in the target's coordinates, `(chains, draws, K)`.
        statistics: A value for each kept draw, `(chains, draws)`, under ArviZ's names such as
            "diverging". They are stored with the posterior.
        readings: Whatever `ChainMethod._step_checks` needs, each `(chains, steps)`. They are not
            stored.
    """

    positions: Tensor
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    readings: Sequence[Tensor] = ()


class _ChainGroup(NamedTuple):
    """A group holds the trained starts and the draws of chains that ran in one process."""

    starts: Draws
    kept: Draws
    statistics: Mapping[str, Tensor]
    readings: Sequence[Tensor]
    engine: str


@dataclass(frozen=True, kw_only=True)
class ChainMethod(Method):
    """A chain method trains a start for each chain, and then samples on the full batch.

    A subclass is a frozen dataclass of its further settings, and implements `_sample`. The shared
    settings are described at `MCLMC`. `_sample` must itself honour `warmup` and `thin`, and choose
    their defaults; this class applies the others.
    """

    chains: int | None = None
    draws: int | None = None
    thin: int | None = None
    warmup: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    temperature: float = 1.0
    likelihood_temperature: float = 1.0
    redraw: bool = True

    runs_in_subspace = True
    remedy = "Try more chains, or a likelihood with heavier tails."

    def __post_init__(self) -> None:
        self._whole("chains", "draws", "thin", at_least=1)
        self._flag("redraw")
        self._whole("warmup", "epochs", at_least=0)
        self._real("learning_rate", "temperature", "likelihood_temperature", above=0)

    @abstractmethod
    def _sample(self, target: Target, position: Tensor, draws: int, run: Run) -> ChainDraws:
        """Warm up a chain from each row of `position`, and return `draws` draws of each.

        It is called once with all the chains, or in each worker with one. A chain's draws must not
        depend on which others run beside it, so tune each by itself.

        Args:
            target: The log posterior, with the temperatures applied. `target(position)` returns
                log densities `(chains,)` in float64 and gradients `(chains, K)`, and
                `target.value(position)` the densities alone. Pass one row for each chain, in
                order, since chains may differ in their buffers and their folds of the data.
            position: The trained starts, `(chains, K)` with K = `target.size`, where the density
                and its gradient are finite. A row holds unconstrained coordinates for the
                weights (or for a subspace), followed by any inferred log noise levels.
            draws: How many draws to keep from each chain, after warm-up and thinning.
            run: The source of all randomness: `run.seeds("chain", len(position))` gives a seed
                for each chain, for `chain_noise`. `run.stage(label, steps)` opens a progress bar,
                whose `loop` also saves and resumes checkpoints.

        Returns:
            `ChainDraws` whose positions are `(chains, draws, K)`, in the coordinates, dtype and
            device of `position`.
        """

    def _step_checks(self, readings: Sequence[Tensor], size: int) -> list[Check]:
        """Return the sampler's checks on its steps, or raise `FitError` if they broke down.

        Args:
            readings: Those of `ChainDraws`, each joined over all chains, wherever they ran.
            size: K, the number of coordinates.
        """
        return []

    def _require_size(self, size: int) -> None:
        """Refuse a number of coordinates that the sampler cannot work with."""

    def _default_draws(self, size: int) -> int:
        """Return the draws per chain for `size` weights: fewer for more, to bound their memory."""
        return min(500, max(25, 2**16 // size))

    def leaves_noise_untested(self, problem: Problem) -> bool:
        return False

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        count, size = problem.count("chains", self.chains, default=4), problem.network.layout.size
        flat, draws = problem.flat_prior(), self.draws or self._default_draws(size)
        self._require_size(coordinates := flat.size + problem.starts.log_noise.shape[1])
        require_memory(
            count * (draws + _WORKING_VECTORS) * size * problem.starts.weights.element_size(),
            problem.network.placement.device,
            f"{count} chains of {draws} draws of {size:,} weights",
            "Lower chains or draws, freeze layers, or use db.SGMCMC().",
        )
        points = [problem.starting_point(i, run, redraw=self.redraw) for i in range(count)]
        starts = Draws.join(points)
        groups = over_chains(partial(self._run_chains, draws), problem, starts, run)
        kept = Draws.join([group.kept for group in groups])
        readings = [torch.cat(rows) for rows in zip(*(g.readings for g in groups), strict=True)]
        checks = self._step_checks(readings, coordinates)
        statistics = {n: torch.cat([g.statistics[n] for g in groups]) for n in groups[0].statistics}
        if problem.fold_masks is None:  # Otherwise the chains do not sample one posterior.
            checks += convergence.of_chains(problem, kept, count)
        return self._posterior(
            problem,
            kept,
            groups[0].engine,
            checks=tuple(checks),
            representation=Empirical(statistics),
            chains=count,
            point=None if self.epochs == 0 else Draws.join([group.starts for group in groups]),
        )

    def _run_chains(self, draws: int, problem: Problem, starts: Draws, run: Run) -> _ChainGroup:
        """Train the starts towards a mode, and sample from there."""
        flat = problem.flat_prior()
        mode = Target(problem, flat, buffers=starts.buffers, for_mode=True, threads=run.threads)
        # A subspace is laid around weights that are trained already.
        epochs = self.epochs or 0 if problem.region else self.epochs
        starts, _ = train(mode, starts, run, epochs=epochs, learning_rate=self.learning_rate)

        target = Target(
            problem,
            flat,
            buffers=starts.buffers,
            temperature=self.temperature,
            likelihood_temperature=self.likelihood_temperature,
            threads=run.threads,
        )
        position = target.position(starts)
        require_finite_start(target, position)
        sampled = self._sample(target, position, draws, run)
        buffers = {name: b.repeat_interleave(draws, 0) for name, b in starts.buffers.items()}
        kept = target.draws(sampled.positions.flatten(0, 1), buffers)
        return _ChainGroup(starts, kept, sampled.statistics, sampled.readings, target.engine)


def over_chains(
    work: Callable[[Problem, Draws, Run], Result], problem: Problem, starts: Draws, run: Run
) -> list[Result]:
    """Call `work` once with all the starts, or in each worker with one and with its fold."""
    is_fused = problem.network.mlp(problem.sample[0].inputs) is not None
    # On one machine, the kernel has threads for its chains.
    if not run.is_cluster and (run.workers is None or is_fused):
        return [work(problem, starts, run)]
    masks, tasks = problem.fold_masks, []
    for index in range(len(starts)):
        alone = problem if masks is None else replace(problem, fold_masks=masks[index, None])
        call = partial(work, alone, starts[index : index + 1])
        tasks.append((call, replace(run, first_chain=index)))
    return run.map(tasks, problem.network.placement.device)


def require_finite_start(target: Target, position: Tensor) -> None:
    value, gradient = target(position)
    if not (value.isfinite().all() and gradient.norm(dim=1).isfinite().all()):
        raise FitError(
            "the log density or its gradient is not finite where the chains start. "
            "Bring the inputs and targets to a scale near 1."
        )
