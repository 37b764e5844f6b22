"""Warm-started chains of microcanonical Langevin Monte Carlo."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.base.memory import require_memory
from dubito.base.run import Run
from dubito.checks import Check, judge
from dubito.errors import FitError, InputError
from dubito.inference import diagnostics
from dubito.inference.compiled import CompiledChains
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import DEFAULT_PRIOR, FlatPrior
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.inference.training import train
from dubito.methods.method import Method
from dubito.samplers import adaptation
from dubito.samplers.mclmc import Chains, Pace, TorchChains

_DEFAULT_STEPS = 5000


@dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Full-batch MCMC that tunes itself (Robnik et al. 2023), from trained starts.

    Each chain is first trained by Adam (Sommer et al. 2025), and then samples with the model in
    eval mode. There is no accept step, so draws are biased by an amount that grows with
    `energy_variance`; at the default it is a few percent of a variance.

    Args:
        chains: None means 4, or one for each model in a list.
        draws: Kept from each chain. None means 500 for a tiny model, down to 25 for a large one.
        thin: Steps from one draw to the next. None spreads the draws over 5,000 steps.
        warmup: Steps spent on tuning, and not kept.
        epochs: Of the warm start, as for `MAP`; 0 skips it.
        learning_rate: Of the warm start, as for `MAP`.
        energy_variance: The step size is tuned to this mean squared energy error per parameter.
        step_size: A fixed distance in weight space, in place of that tuning.
        decoherence_length: The distance over which a chain forgets its direction; None tunes it.
        temperature: Samples exp(-U/temperature): 1 is Bayes, and less is a cold posterior.
        redraw: Start every chain but the first from fresh weights. Turn it off for a
            pretrained model.
    """

    chains: int | None = None
    draws: int | None = None
    thin: int | None = None
    warmup: int = 2000
    epochs: int | None = None
    learning_rate: float | None = None
    energy_variance: float = 5e-4
    step_size: float | None = None
    decoherence_length: float | None = None
    temperature: float = 1.0
    redraw: bool = True

    def __post_init__(self) -> None:
        self._whole("chains", "draws", "thin", at_least=1)
        self._flag("redraw")
        self._whole("warmup", "epochs", at_least=0)
        self._real("learning_rate", "energy_variance", "temperature", above=0)
        self._real("step_size", "decoherence_length", above=0)

    def _fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        count, size = problem.count("chains", self.chains, default=4), problem.network.layout.size
        draws = self.draws or min(500, max(25, 2**16 // size))
        thin = self.thin or math.ceil(_DEFAULT_STEPS / draws)
        if size + problem.starts.log_noise.shape[1] < 2:
            raise InputError("MCLMC needs at least two parameters, and the model has one.")
        require_memory(
            count * (draws + 16) * size * problem.starts.weights.element_size(),
            problem.network.placement.device,
            f"{count} chains of {draws} draws of {size:,} weights",
            "Lower chains or draws, or freeze layers.",
        )
        prior = problem.prior or DEFAULT_PRIOR
        flat = FlatPrior.over(problem.network.layout, prior)
        starts = Draws.join(
            [problem.starting_point(i, run, redraw=self.redraw) for i in range(count)]
        )
        mode = Target(problem, flat, buffers=starts.buffers, for_mode=True, threads=run.threads)
        starts, _ = train(mode, starts, run, epochs=self.epochs, learning_rate=self.learning_rate)

        target = Target(
            problem, flat, buffers=starts.buffers, temperature=self.temperature, threads=run.threads
        )
        positions, errors = self._sample(target, target.position(starts), draws, thin, run)
        buffers = {name: own.repeat_interleave(draws, 0) for name, own in starts.buffers.items()}
        kept = target.draws(positions.flatten(0, 1), buffers)
        checks = self._step_checks(errors, target.size)
        if problem.row_weights is None:  # Otherwise the chains do not sample one posterior.
            checks += diagnostics.of_chains(problem, kept, count)
        return NetworkPosterior(
            method=self,
            likelihood=problem.likelihood,
            prior=prior,
            engine=target.engine,
            checks=tuple(checks),
            network=problem.network,
            draws=kept,
            chains=count,
        )

    def _sample(
        self, target: Target, position: Tensor, draws: int, thin: int, run: Run
    ) -> tuple[Tensor, Tensor]:
        chains = self._chains(target, position, run)
        aim = self.energy_variance if self.step_size is None else None
        with run.stage("Sampling", self.warmup + draws * thin) as show:
            adaptation.warm_up(
                chains,
                target,
                self.warmup,
                energy_variance=aim,
                prior_precision=target.prior_precision.to(position),
                tune_length=self.decoherence_length is None,
                show=show,
            )
            return adaptation.draw(chains, draws, thin, energy_variance=aim, show=show)

    def _chains(self, target: Target, position: Tensor, run: Run) -> Chains:
        value, gradient = target(position)
        if not (value.isfinite().all() and gradient.norm(dim=1).isfinite().all()):
            raise FitError(
                "the log density or its gradient is not finite where the chains start. "
                "Bring the inputs and targets to a scale near 1."
            )
        ones, root = torch.ones_like(value), math.sqrt(target.size)
        pace = Pace.start(
            (self.step_size or 1e-3) * ones, (self.decoherence_length or 0.5 * root) * ones
        )
        # As with HMC's divergences, an error of 1,000 nats is no rounding of the true path.
        max_error = max(1000, 30 * root * math.sqrt(self.energy_variance))
        seeds = run.seeds("chain", len(position))
        if target.compiled is not None:
            return CompiledChains(target.compiled, position, pace, max_error, seeds)
        return TorchChains(target, position, pace, max_error, seeds)

    def _step_checks(self, errors: Tensor, size: int) -> list[Check]:
        remedy = (
            "Lower energy_variance, or for a table use --effort thorough."
            if self.step_size is None
            else "Leave step_size to be tuned."
        )
        shares = errors.isnan().double().mean(1)
        if shares.mean() > 0.5:
            raise FitError(
                f"{shares.mean():.0%} of the sampler's steps broke down and were rejected. {remedy}"
            )
        worst = shares.max().item()
        # The median, since even a healthy chain now and then makes a very large error.
        typical = errors.square().nanmedian(1).values.nan_to_num(0).max().item() / size
        checks = [
            judge(
                "rejected",
                worst,
                f"The worst chain had {worst:.1%} of its steps rejected.",
                f"The posterior has cliffs that these steps cannot follow. {remedy}",
                warn=worst > 0.1,
                fail=worst > 0.3,
            )
        ]
        if typical > 20 * self.energy_variance:
            finding = f"The energy variance is {typical / self.energy_variance:,.0f} times its aim."
            checks.append(
                judge("energy", typical, finding, f"The draws are biased. {remedy}", warn=True)
            )
        return checks
