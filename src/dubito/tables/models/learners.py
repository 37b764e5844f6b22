"""A learner fits a recipe to all of a table's rows, and to the training rows of each split."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubito import exact
from dubito.data import Batch
from dubito.errors import TrustWarning
from dubito.inference import Problem
from dubito.methods.ensemble.method import Ensemble
from dubito.methods.map import MAP
from dubito.methods.sgmcmc.method import SGMCMC
from dubito.methods.smc import SMC
from dubito.posterior import Posterior
from dubito.runtime import Run
from dubito.tables.encoding import NumberOutcome, Outcome
from dubito.tables.models.recipe import Recipe


@dataclass(frozen=True)
class PlainLearner:
    """A plain learner fits a network or a Gaussian process alone, each subset on any worker."""

    batch: Batch
    outcome: Outcome
    recipe: Recipe
    device: torch.device

    def fit(self, subsets: Sequence[Tensor], run: Run) -> list[Posterior]:
        """Return the posterior given each subset.

        The largest should come first, so that a refusal for want of memory comes at once.
        """
        fit = self._network if self.recipe.network else self._process
        tasks = [
            (functools.partial(fit, rows), child_run(run, index, len(subsets)))
            for index, rows in enumerate(subsets)
        ]
        return run.map(tasks, self.device)

    def _network(self, rows: Tensor, run: Run) -> Posterior:
        """Let an eighth of the rows say where training stops, and tune what else is left open."""
        recipe, stop = self.recipe, torch.arange(len(rows)) % 8 == 0
        problem = self._problem(run, rows[~stop], rows[stop])
        method = recipe.method(problem)
        if not isinstance(method, MAP | Ensemble):
            start = recipe.training.fit(problem, run.child("training")).draws
            # Samplers have nothing to tune on those rows.
            problem = self._problem(run, rows) if isinstance(method, SGMCMC | SMC) else problem
            prior = None if recipe.tunes_its_prior else problem.prior
            problem = replace(problem, starts=start, prior=prior)
        return replace(method.fit(problem, run), point=None, blueprint=recipe.network)

    def _problem(self, run: Run, rows: Tensor, stop: Tensor | None = None) -> Problem:
        assert self.recipe.network is not None
        return Problem.pose(
            [self.recipe.network.build(seed).to(self.device) for seed in run.seeds("start", 1)],
            self.batch.take(rows),
            self.outcome.likelihood,
            prior=self.recipe.prior,
            validation=None if stop is None else self.batch.take(stop),
        )

    def _process(self, rows: Tensor, run: Run) -> Posterior:
        assert isinstance(self.outcome, NumberOutcome)
        batch = self.batch.take(rows)
        inputs, floor = batch.inputs.args[0].to(self.device), self.outcome.min_sd / self.outcome.sd
        with warnings.catch_warnings(action="ignore", category=TrustWarning):  # The caller warns.
            kernel = exact.RBF(per_column=True)
            return exact.gaussian_process(
                inputs, batch.targets, kernel=kernel, min_noise_sd=floor, weights=batch.weights
            )


def child_run(run: Run, index: int, count: int) -> Run:
    return run.child("fit", index, label=f"{index + 1} of {count}")
