"""MCLMC runs here in rounds of doubling length, for as many as the problem turns out to need.

The chains start untrained. On a small network they find the posterior as soon as Adam finds a mode,
and from a mode, which has learnt the noise, they would take several times as long to come back.
Every decision rests on the chains' own rows and on counts of steps, never on the clock.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubito.algorithms.adaptation import mclmc_tuning
from dubito.algorithms.adaptation.mclmc_tuning import Tuning
from dubito.diagnostics import convergence, quality
from dubito.inference import Problem, Target
from dubito.methods.chains import over_chains, require_finite_start
from dubito.methods.mclmc.method import MCLMC, initial_chains, step_checks
from dubito.network import Engine
from dubito.posterior import Draws, Empirical, NetworkPosterior
from dubito.priors import DEFAULT_PRIOR
from dubito.runtime import Run

#: A round that tunes keeps so many draws of each chain.
TUNING_DRAWS = 50
#: Chains that have found the same structure differ by fewer nats a row.
_PLATEAU_NATS = 0.1
#: A regression that misses over this share of its targets' variance has found nothing yet, and
#: goes on looking for so many times the first round.
_NOTHING_FOUND, _PATIENCE = 0.95, 32


class Round(NamedTuple):
    """A round holds what the chains did in it. Each tensor has the chains as its first axis.

    Attributes:
        errors: The energy error of each step, or NaN if it was rejected.
        log_likelihoods: At each draw, of the chain's own rows and up to a constant.
        tuning: The one that the steps had.
        retuning: The one that the draws suggest, whose step size is yet to be tuned.
    """

    positions: Tensor
    errors: Tensor
    log_likelihoods: Tensor
    tuning: Tuning
    retuning: Tuning
    engine: Engine

    @classmethod
    def join(cls, groups: list[Self]) -> Self:
        *tensors, tunings, retunings, engines = zip(*groups, strict=True)
        tuning, retuning = (
            Tuning(*map(torch.cat, zip(*parts, strict=True))) for parts in (tunings, retunings)
        )
        positions, errors, log_likelihoods = map(torch.cat, tensors)
        return cls(positions, errors, log_likelihoods, tuning, retuning, engines[0])

    def of_chains(self, index: Tensor) -> Self:
        tunings = (Tuning(*(part[index] for part in t)) for t in (self.tuning, self.retuning))
        tensors = self.positions[index], self.errors[index], self.log_likelihoods[index]
        return type(self)(*tensors, next(tunings), next(tunings), self.engine)

    @property
    def late(self) -> Tensor:
        """Return the log-likelihoods of the second half of the draws."""
        return self.log_likelihoods[:, self.log_likelihoods.shape[1] // 2 :]

    @property
    def ends(self) -> Draws:
        return _as_draws(self.positions[:, -1])


@dataclass(frozen=True)
class Rounds:
    """These are the settings of the rounds, for a problem whose priors are normal.

    Attributes:
        first_steps: The length of the first round, and so the unit of all the others.
        least_steps, most_steps: Settling goes on until it has taken the first, unless it would then
            pass the second. The round that is kept does not pass that either.
        tolerance: Chains have settled once a round surely gains fewer nats than this for each row,
            on average and for each of them.
    """

    energy_variance: float
    first_steps: int
    least_steps: int
    most_steps: int
    tolerance: float

    def settle(self, problem: Problem, run: Run) -> tuple[Round, Round]:
        """Run a chain from each start until the fit has settled, and return the last round twice.

        It is as long as all the rounds before it. In the second, chains that were left on a plateau
        have given way to others, which may have seen their held-out rows.
        """
        masks = problem.fold_masks
        masks = problem.starts.weights.new_ones(len(problem.starts), 1) if masks is None else masks
        rows = problem.rows if problem.fold_masks is None else masks.sum(1, keepdim=True)
        same_rows = torch.stack([(masks == mask).all(1) for mask in masks])
        last = self._round(problem, None, self.first_steps, TUNING_DRAWS, run.child("round", 0))
        steps, first = self.first_steps, (last.late / rows).mean(1)
        for index in itertools.count(1):
            problem, child = replace(problem, starts=last.ends), run.child("round", index)
            before, last = last, self._round(problem, last.retuning, steps, TUNING_DRAWS, child)
            steps *= 2
            fit = last.late / rows
            gains, noise = (fit - before.late / rows).mean(1), 3 * fit.std(1).median()
            # On few rows the fit wanders by more than the tolerance, however long the run is.
            sure_gain = gains.mean() - gains.std().nan_to_num(0) / math.sqrt(len(gains))
            # Chains leave a plateau one at a time, so the first to do so is not noise.
            is_rising = max(sure_gain, gains.max() - noise) >= self.tolerance
            trails = _trails(fit.mean(1), first, noise + _PLATEAU_NATS)
            is_settled = not (is_rising or trails.any()) and steps >= self.least_steps
            if is_settled and steps < _PATIENCE * self.first_steps:
                is_settled = not _has_found_nothing(problem, last)
            # The first round has no preconditioner, and so may not have got anywhere.
            if index > 1 and (is_settled or 2 * steps > self.most_steps):
                break
            leaders = _leaders(trails & same_rows)
            last, first = last.of_chains(leaders), first[leaders]
        return last, last.of_chains(_leaders(trails))

    def sample(self, problem: Problem, settled: Round, draws: int, run: Run) -> NetworkPosterior:
        """Go on from settled chains, which may have had fewer rows, until they pass their checks.

        The round that is kept has a fixed step size, and so many draws of each chain.
        """
        steps, last = settled.errors.shape[1], settled
        for index in itertools.count():
            problem, child = replace(problem, starts=last.ends), run.child("tuning", index)
            last = self._round(problem, last.retuning, steps // 2, TUNING_DRAWS, child)
            problem, child = replace(problem, starts=last.ends), run.child("kept", index)
            last = self._round(problem, last.tuning, 2 * steps, draws, child, is_tuned=False)
            posterior = self.posterior(problem, last)
            checks = convergence.of_chains(problem, posterior.draws, posterior.chains)
            objections = {c.name for c in (*posterior.checks, *checks) if c.verdict != "ok"}
            if (
                not objections & {"rejected", "r_hat", "ess"}
                or 2 * (steps := 2 * steps) > self.most_steps
            ):
                break
        return replace(posterior, checks=(*posterior.checks, *checks))

    def posterior(self, problem: Problem, last: Round) -> NetworkPosterior:
        """Return a round's draws as a posterior, with the checks of its steps."""
        chains, draws, size = last.positions.shape
        thin = last.errors.shape[1] // draws
        diverging = last.errors.isnan().unflatten(1, (draws, thin)).any(2).float()
        method = MCLMC(
            chains=chains, draws=draws, thin=thin, epochs=0, energy_variance=self.energy_variance
        )
        return NetworkPosterior(
            method=method,
            likelihood=problem.likelihood,
            prior=problem.prior or DEFAULT_PRIOR,
            engine=last.engine,
            checks=tuple(step_checks(method, last.errors, size)),
            network=problem.network,
            draws=_as_draws(last.positions.flatten(0, 1)),
            representation=Empirical({"diverging": diverging}),
            chains=chains,
        )

    def _round(
        self,
        problem: Problem,
        tuning: Tuning | None,
        steps: int,
        draws: int,
        run: Run,
        *,
        is_tuned: bool = True,
    ) -> Round:
        thin = math.ceil(steps / draws)
        work = functools.partial(_advanced, self.energy_variance, tuning, draws, thin, is_tuned)
        return Round.join(over_chains(work, problem, problem.starts, run))


def _advanced(
    energy_variance: float,
    tuning: Tuning | None,
    draws: int,
    thin: int,
    is_tuned: bool,
    problem: Problem,
    starts: Draws,
    run: Run,
) -> Round:
    """Run one round of some of the chains, which begin at `run.first_chain`."""
    target = Target(problem, problem.flat_prior(), threads=run.threads)
    position = target.position(starts)
    require_finite_start(target, position)
    chains = initial_chains(MCLMC(energy_variance=energy_variance), target, position, run)
    if tuning is not None:
        Tuning(*(part[run.first_chain :][: len(starts)] for part in tuning)).apply_to(chains)
    with run.stage("Tuning" if is_tuned else "Sampling", draws * thin) as progress:
        trace = mclmc_tuning.draw(
            chains,
            draws,
            thin,
            energy_variance=energy_variance,
            progress=progress,
            is_tuned=is_tuned,
        )
    log_priors = torch.stack([target.log_prior(chain) for chain in trace.positions])
    return Round(
        trace.positions,
        trace.errors,
        trace.log_densities - log_priors,
        *trace.tunings(chains.scale, target.prior_precision),
        target.engine,
    )


def _has_found_nothing(problem: Problem, last: Round) -> bool:
    """Tell whether a regression is still on its first plateau, where a fit is flat but not done."""
    if quality.has_classes(problem):
        return False
    ratio = quality.error_ratio(problem, last.ends, problem.sample)
    return ratio is not None and ratio > _NOTHING_FOUND


def _trails(fit: Tensor, first: Tensor, margin: Tensor) -> Tensor:
    """Return whether chain i is on a plateau that chain j has left, from their fits then and now.

    It has made less than half the progress. Its fit must be worse too, as a slow start is no lead.
    """
    progress = fit - first
    lags = torch.minimum(fit - fit[:, None], progress - progress[:, None])
    return lags > (progress / 2).maximum(margin)


def _leaders(trails: Tensor) -> Tensor:
    """Return the chain from which each goes on: itself, or in turn one of those that it trails."""
    leaders = torch.arange(len(trails), device=trails.device)
    for chain, row in enumerate(trails & ~trails.any(1)):
        if len(ahead := row.nonzero()[:, 0]):
            leaders[chain] = ahead[chain % len(ahead)]
    return leaders


def _as_draws(weights: Tensor) -> Draws:
    return Draws(weights, weights[:, :0], {})
