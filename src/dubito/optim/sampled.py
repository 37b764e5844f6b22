"""This module makes a posterior from the draws of a sampler in a user's loop."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.diagnostics import convergence, fit_checks, quality
from dubito.errors import InputError
from dubito.fitting import fit
from dubito.inference import Problem, batch_norm, mean_log_likelihood
from dubito.inference.flat_prior import prior_of_each
from dubito.methods import noise
from dubito.methods.base import Method
from dubito.optim import chain_checks
from dubito.optim.chain_checks import Readings
from dubito.optim.parameters import training_only
from dubito.posterior import Draws, NetworkPosterior, Posterior
from dubito.priors import Normal, PriorChoice
from dubito.runtime import Run
from dubito.storage.codec import TRANSIENT

#: A sampler with no prior reports a normal one of this precision, which is flat for any network.
_FLAT_PRECISION = 1e-12


@dataclass(frozen=True, kw_only=True)
class CollectedChain:
    """A collected chain is what a sampler has kept, under the names that the model uses.

    Attributes:
        method: What the posterior names as its method.
        states: The start, and then the draws.
        precisions: The `prior_precision` of each parameter that was sampled.
        rows: What the sampler was told of the size of the data.
    """

    method: Method | None
    states: Sequence[Mapping[str, Tensor]]
    readings: Readings
    precisions: Mapping[str, float]
    rows: int

    def posterior(self, model: nn.Module, data: Any, **options: Any) -> Posterior:
        """Return the draws as a posterior, with all the checks of `db.fit`."""
        with training_only(model, self.precisions):
            return fit(model, data, method=_Sampled(self), **options)


@dataclass(frozen=True)
class _Sampled(Method):
    """This method is SG-MCMC with draws that were collected already, so it takes no step."""

    chain: CollectedChain = field(metadata=TRANSIENT)

    remedy = "Collect more draws, further apart, or adjust the posterior with db.calibrate."

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        chain, prior = self.chain, self._prior(problem)
        points = _with_statistics(problem, _as_draws(problem, chain.states), chain.states, run)
        if points.log_noise.numel():
            levels = [problem.with_fitted_noise(points[i : i + 1]) for i in range(len(points))]
            points = replace(points, log_noise=torch.cat([draw.log_noise for draw in levels]))
        start, draws = points[:1], points[1:]
        posterior = self._posterior(problem, draws, "loop", prior=prior, point=start)
        posterior = quality.with_noise_from_validation(problem, posterior)
        unseen = [name for name in problem.starts.buffers if name not in chain.states[-1]]
        problem = replace(problem, starts=start)
        checks, estimates = chain_checks.temperatures(chain.readings, problem)
        checks += chain_checks.rows(problem, chain.rows)
        checks += chain_checks.growth(problem, posterior)
        checks += chain_checks.unseen_buffers(problem, unseen)
        checks += chain_checks.padding(problem, draws)
        checks += convergence.of_chains(problem, draws, 1, least=5, longer=chain_checks.LONGER)
        checks += fit_checks.kept_quality(problem, draws[-quality.DRAWS :])
        posterior = replace(posterior, checks=tuple(checks), estimates=estimates)
        return replace(noise.checked(problem, posterior, run), method=chain.method)

    def _prior(self, problem: Problem) -> PriorChoice:
        """Return the prior that was sampled under, and refuse another."""
        layout = problem.network.layout
        precisions = {name: self.chain.precisions[name] for name in layout.shapes}
        if problem.prior is None:
            return prior_of_weight_decay(precisions)
        for name, given in prior_of_each(layout, problem.prior).items():
            if precisions[name] and given != Normal(precision=precisions[name]):
                raise InputError(
                    f"the prior of {name} is {given!r}, but it was sampled with prior_precision="
                    f"{precisions[name]:g}. A prior cannot change the draws, so leave it out."
                )
        return problem.prior


def prior_of_weight_decay(precisions: Mapping[str, float]) -> PriorChoice:
    """Return normal priors around 0 with each parameter's precision, where 0 stands for none."""
    priors = {name: Normal(precision=p or _FLAT_PRECISION) for name, p in precisions.items()}
    if len(distinct := set(priors.values())) == 1:
        return distinct.pop()
    return {glob.escape(name): prior for name, prior in priors.items()}


def _as_draws(problem: Problem, states: Sequence[Mapping[str, Tensor]]) -> Draws:
    """Return the states as draws. Whatever a state lacks has the value that the model now holds."""
    layout, tensors = problem.network.layout, problem.network.tensors

    def column(name: str) -> list[Tensor]:
        return [state.get(name, tensors[name]).detach().to(tensors[name]) for state in states]

    weights = problem.starts.weights.new_empty(len(states), layout.size)
    for name, part in layout.slices.items():
        weights[:, part] = torch.stack([value.reshape(-1) for value in column(name)])
    recorded = {name for state in states for name in state}
    varying = set(problem.starts.buffers)
    for name in recorded - layout.shapes.keys() - varying:
        if not all(torch.equal(value, tensors[name]) for value in column(name)):
            varying.add(name)
    # The layout pins a padding row. If it has moved, the whole table goes beside the buffers.
    for name, (row, pinned) in layout.padding_rows.items():
        if not all(torch.equal(table[row], pinned) for table in column(name)):
            varying.add(name)
    buffers = {name: torch.stack(column(name)) for name in tensors if name in varying}
    return Draws(weights, problem.starts.log_noise.repeat(len(states), 1), buffers)


def _with_statistics(
    problem: Problem, draws: Draws, states: Sequence[Mapping[str, Tensor]], run: Run
) -> Draws:
    """Give BatchNorm statistics to the draws that were collected without them.

    The model's present ones are right if it was sampled in eval mode, and fresh ones if it was in
    training mode. The sampler cannot see which, so a draw takes those that fit the data better.
    """
    means = {f"{path}.running_mean".lstrip(".") for path in batch_norm.batch_norm_layers(problem)}
    lacking = [index for index, state in enumerate(states) if means - state.keys()]
    if not lacking:
        return draws
    present = draws[torch.tensor(lacking)]
    fresh = batch_norm.recompute_batch_norm(replace(problem, starts=present), present, run)
    fits = [mean_log_likelihood(problem, each, problem.sample) for each in (present, fresh)]
    chosen = present.where(fits[0] > fits[1], fresh)
    for name, values in draws.buffers.items():
        values[lacking] = chosen.buffers[name]
    return draws
