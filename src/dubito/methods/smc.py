"""This module runs tempered sequential Monte Carlo from the prior."""

from dataclasses import dataclass

import torch

from dubito.algorithms import smc
from dubito.algorithms.mcmc import shared_noise
from dubito.diagnostics import convergence
from dubito.inference import Problem, Target
from dubito.methods.base import Method
from dubito.posterior import NetworkPosterior
from dubito.runtime import Run, require_memory


@dataclass(frozen=True, kw_only=True)
class SMC(Method):
    """Sequential Monte Carlo starts from the prior, and brings the likelihood in by stages.

    Each stage reweights, resamples and moves the particles towards `prior(θ) likelihood(θ)^β`, as β
    rises from 0 to 1 (Del Moral et al. 2006, https://doi.org/10.1111/j.1467-9868.2006.00553.x). The
    posterior's weights have shape `(draws, weights)`.

    It ignores the model's weights, weighs modes against each other, and gives `log_evidence`,
    which is biased low. It suits up to some hundred weights.

    Args:
        draws: The particles. None means 4,000 for a tiny model, down to 64 for a large one.
        moves: The most HMC moves in a stage. It stops sooner once the particles have mixed.

    >>> x = torch.randn(40, 1)
    >>> y = 2 * x + 0.3 * torch.randn(40, 1)
    >>> method = db.SMC(draws=200)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    draws: int | None = None
    moves: int = 8

    runs_in_subspace = has_evidence = True

    def __post_init__(self) -> None:
        self._whole("draws", at_least=8)
        self._whole("moves", at_least=1)

    def leaves_noise_untested(self, problem: Problem) -> bool:
        return False

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("SMC")
        flat, weights = problem.flat_prior(), problem.starts.weights
        work = problem.rows * weights.shape[1]
        count = self.draws or min(4000, max(64, 2**24 // work))
        require_memory(
            16 * count * weights.shape[1] * weights.element_size(),
            weights.device,
            f"{count} particles of {weights.shape[1]:,} weights",
            "Freeze layers, or use db.SGMCMC().",
        )
        buffers = problem.starts[torch.zeros(count, dtype=torch.long)].buffers
        target = Target(problem, flat, buffers=problem.starts.buffers, threads=run.threads)
        generator = torch.Generator().manual_seed(run.child("prior").seed)
        noise = shared_noise(run.child("moves").seed, weights.device)
        sampler = smc.TemperedSMC(target.prior_alone, target, noise, self.moves)
        with run.stage("Tempering", smc.PROGRESS_STEPS) as progress:
            population = sampler.run(target.prior.sample(count, generator).to(weights), progress)
        return self._posterior(
            problem,
            target.draws(population.particles[torch.randperm(count, generator=generator)], buffers),
            target.engine,
            checks=(convergence.of_particles(population),),
            estimates={"log_evidence": population.log_evidence},
        )
