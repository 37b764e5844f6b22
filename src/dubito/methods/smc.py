"""Tempered sequential Monte Carlo, from the prior."""

from dataclasses import dataclass

import torch

from dubito.base.memory import require_memory
from dubito.base.run import Run
from dubito.inference.checking import diagnostics
from dubito.inference.flat_prior import DEFAULT_PRIOR
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.methods.method import Method
from dubito.samplers import tempering
from dubito.samplers.kernel import shared_noise


@dataclass(frozen=True, kw_only=True)
class SMC(Method):
    """Particles start from the prior, and the likelihood is brought in by stages.

    It ignores the model's weights, weighs modes against each other, and gives `log_evidence`,
    which is biased low. It suits up to some hundred weights.

    Args:
        draws: The particles. None means 4,000 for a tiny model, down to 64 for a large one.
        moves: The most HMC moves in a stage. It stops sooner once the particles have mixed.
    """

    draws: int | None = None
    moves: int = 8

    def __post_init__(self) -> None:
        self._whole("draws", at_least=8)
        self._whole("moves", at_least=1)

    def _fit(self, problem: Problem, run: Run) -> NetworkPosterior:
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
        sampler = tempering.Tempering(target.prior_alone, target, noise, self.moves)
        with run.stage("Tempering", tempering.PROGRESS) as show:
            found = sampler.run(target.prior.sample(count, generator).to(weights), show)
        return NetworkPosterior(
            method=self,
            likelihood=problem.likelihood,
            prior=problem.prior or DEFAULT_PRIOR,
            engine=target.engine,
            checks=(diagnostics.of_particles(found),),
            estimates={"log_evidence": found.log_evidence},
            network=problem.network,
            # Resampling leaves relatives side by side.
            draws=target.draws(
                found.particles[torch.randperm(count, generator=generator)], buffers
            ),
        )
