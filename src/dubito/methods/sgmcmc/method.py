"""This module runs stochastic-gradient MCMC."""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.checks import Check
from dubito.diagnostics import convergence
from dubito.errors import FitError, InputError
from dubito.inference import (
    Problem,
    Segments,
    StochasticGradients,
    Target,
    learned_prior,
    linear_whitening,
    recompute_batch_norm,
)
from dubito.methods.base import Method
from dubito.methods.map import MAX_TINY_WEIGHTS, trained_start
from dubito.methods.noise import checked
from dubito.methods.sgmcmc.chains import LangevinChains, kernel_density
from dubito.methods.sgmcmc.temperatures import temperature_check
from dubito.methods.sgmcmc.tuning import USUAL_MOMENTUM, LangevinTuner
from dubito.posterior import Draws, NetworkPosterior
from dubito.runtime import Run, require_memory, seeded

#: Warm-up retunes so many times after its start, since the curvature changes as chains spread.
_TUNINGS = 4
#: A step that was right at the start may still diverge later, so the run is retried with less.
_STEP_FACTORS = (1, 0.3, 0.1)
#: A chain in the kernel gets so many multiply-adds, which take a few seconds, and stretches of up
#: to so many steps. A network spreads over its prior only in far more steps than torch can afford.
_KERNEL_WORK, _MAX_KERNEL_THIN = 2**34, 4000
#: Each epoch returns to Python, so a stretch has at most so many.
_MAX_KERNEL_EPOCHS = 32


class _Plan(NamedTuple):
    """A plan gives the length of a run. Its `warmup` counts stretches of `thin` steps."""

    draws: int
    thin: int
    warmup: int


class _Samples(NamedTuple):
    """A run yields positions and the temperatures at them, each `(chains, draws, ...)`."""

    positions: Tensor
    kinetic: Tensor
    configurational: Tensor
    learning_rate: float
    momentum: float
    is_anchored: bool


@dataclass(frozen=True, kw_only=True)
class SGMCMC(Method):
    """Stochastic-gradient MCMC samples on minibatches, by SGHMC or, with no momentum, by SGLD.

    A step is `m ← βm - h∇U + √(2(1 - β)TM) ξ` and then `θ ← θ + hM⁻¹m`, for the negative log
    posterior U, momentum β, temperature T, masses M and `h = √(learning_rate/rows)` (Wenzel et al.
    2020, https://arxiv.org/abs/2002.02405; Chen et al. 2014, https://arxiv.org/abs/1402.4102;
    Welling & Teh 2011). A model that looks untrained is trained first. The posterior's weights have
    shape `(chains × draws, weights)`.

    By default the masses, the step and the momentum follow from the measured curvature and
    minibatch noise, and a control variate lowers that noise where it pays. With a `learning_rate`,
    the algorithm is the published one.

    There is no accept step, so the checks measure the temperature that each tensor runs at.
    `posterior.estimates` has them as "kinetic_temperature/NAME" and
    "configurational_temperature/NAME". With no prior given, each tensor's is twice as wide as its
    trained weights.

    Args:
        chains: None means 1; 4 for a tiny model; or one for each model in a list.
        draws: Kept from each chain. None means 40, or up to 200 for a tiny model.
        thin: Steps from one draw to the next. None means an epoch, but from 100 to 500 steps,
            and up to 4,000 for a small network in the kernel.
        warmup: Steps spent on tuning, and not kept. None means a quarter of the others.
        epochs: Passes over the data in all, which then set `thin`.
        learning_rate: As for SGD on the mean loss. None finds the largest that is accurate.
        momentum: SGD's; 0 gives SGLD. None finds it with the learning rate, or is 0.9 if that is
            given.
        temperature: Samples exp(-U/temperature): 1 is Bayes, and less is a cold posterior.
        likelihood_temperature: Divides the log-likelihood alone; above 1 the prior counts for more.
        cyclical: Between two draws the step falls along a cosine, so draws have little bias.
        precondition: Give each tensor a mass, by the size of its gradients in warm-up.
        control_variate: Allow one where it speeds up exploring. A step then costs three gradients.
        redraw: Train every chain but the first from fresh weights. Turn it off for a
            pretrained model.

    >>> x = torch.randn(40, 1)
    >>> y = 2 * x + 0.3 * torch.randn(40, 1)
    >>> method = db.SGMCMC(draws=100, thin=10)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    chains: int | None = None
    draws: int | None = None
    thin: int | None = None
    warmup: int | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    momentum: float | None = None
    temperature: float = 1.0
    likelihood_temperature: float = 1.0
    cyclical: bool = True
    precondition: bool = True
    control_variate: bool = True
    redraw: bool = True

    runs_in_subspace = is_compared_by_default = True

    def __post_init__(self) -> None:
        self._whole("chains", "draws", "thin", "epochs", at_least=1)
        self._whole("warmup", at_least=0)
        self._real("learning_rate", "temperature", "likelihood_temperature", above=0)
        self._real("momentum", at_least=0, below=1)
        self._flag("cyclical", "precondition", "control_variate", "redraw")
        if self.epochs and self.thin:
            raise InputError("SGMCMC's epochs and thin both set the length of the run. Give one.")

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        weights, inputs = problem.starts.weights, problem.sample[0].inputs
        tiny = (
            weights.shape[1] <= MAX_TINY_WEIGHTS and problem.network.torch_engine(inputs) == "vmap"
        )
        count = problem.count("chains", self.chains, default=4 if tiny else 1)
        draws = self.draws or (40 if not tiny else 200 if problem.network.mlp(inputs) else 80)
        require_memory(
            count * (2 * draws + 12) * weights.shape[1] * weights.element_size(),
            weights.device,
            f"{count * draws} draws of {weights.shape[1]:,} weights",
            "Lower chains or draws, or freeze layers.",
        )
        distinct = count if self.redraw else len(problem.starts)
        starts = [trained_start(problem, i, run) for i in range(distinct)] * (count // distinct)
        problem = replace(problem, starts=Draws.join(starts))
        layout = problem.network.layout
        prior = problem.prior or learned_prior.around_mode(layout, starts[0].weights)
        target = Target(
            problem,
            problem.flat_prior(prior),
            buffers=problem.starts.buffers,
            likelihood_temperature=self.likelihood_temperature,
            threads=run.threads,
        )
        may_whiten = self.precondition and not self.learning_rate
        whitening = linear_whitening(target) if may_whiten else None
        for step_factor in _STEP_FACTORS if self.learning_rate is None else (1,):
            with seeded(run.child("batches").seed, weights.device):
                gradients = StochasticGradients(target, problem.starts.buffers, whitening)
                plan = self._plan(draws, gradients)
                if samples := self._run(gradients, plan, step_factor, run):
                    kept = target.draws(samples.positions.flatten(0, 1), {})
                    kept = recompute_batch_norm(problem, kept, run)
                    break
        else:
            remedy = "Bring inputs and targets to a scale near 1."
            if self.learning_rate:
                remedy = "Lower learning_rate, or leave it to be found."
            raise FitError(f"the chain diverged: its weights became NaN or infinite. {remedy}")
        checks, estimates = self._temperatures(samples, Segments(problem.tensor_sizes()))
        checks += convergence.of_chains(problem, kept, count, least=5)
        posterior = self._posterior(
            problem,
            kept,
            gradients.engine(count),
            prior=prior,
            checks=tuple(checks),
            estimates=estimates,
            chains=count,
            point=problem.starts,
        )
        return checked(problem, posterior, run)

    def _plan(self, draws: int, gradients: StochasticGradients) -> _Plan:
        """Choose the lengths. By default, warm-up is a fifth of all the steps."""
        per_epoch = gradients.per_epoch
        thin = min(500, max(100, per_epoch))
        if density := kernel_density(gradients):
            longest = _MAX_KERNEL_THIN if gradients.exact else _MAX_KERNEL_EPOCHS * per_epoch
            thin = max(thin, min(longest, _MAX_KERNEL_THIN, _KERNEL_WORK // density.work // draws))
        thin = self.thin or thin
        if self.epochs:
            steps = self.epochs * per_epoch
            thin = max(1, (4 * steps // 5 if self.warmup is None else steps - self.warmup) // draws)
        warmup = math.ceil(draws / 4 if self.warmup is None else self.warmup / thin)
        return _Plan(draws, thin, warmup)

    def _run(
        self, gradients: StochasticGradients, plan: _Plan, step_factor: float, run: Run
    ) -> _Samples | None:
        """Warm up and sample, with tuned steps times `step_factor`. Return None on divergence."""
        problem = gradients.target.problem
        position, whitening = gradients.target.position(problem.starts), gradients.whitening
        chains = LangevinChains(
            gradients,
            0 * position if whitening else position,
            Segments(problem.tensor_sizes()),
            run.seeds("chain", len(position)),
            momentum=USUAL_MOMENTUM if self.momentum is None else self.momentum,
            temperature=self.temperature,
            stretch=plan.thin,
            is_cyclical=self.cyclical,
        )
        tuner = LangevinTuner(
            chains,
            step_factor,
            finds_friction=self.momentum is None,
            may_anchor=self.control_variate,
        )
        kinetic, configurational = list[Tensor](), list[Tensor]()
        loop = SimpleNamespace(carried=[chains, tuner, kinetic, configurational])
        loop.kept = position.new_zeros(len(position), plan.draws, position.shape[1])
        tunings = {index * plan.warmup // _TUNINGS for index in range(_TUNINGS + 1)}
        with run.stage("Sampling", (plan.warmup + plan.draws) * plan.thin) as progress:
            for index in progress.loop(plan.warmup + plan.draws, loop):
                if index in tunings:
                    self._tune(chains, tuner, problem.rows)
                chains.advance(progress, record_gradients=index < plan.warmup)
                if not chains.position.square().sum().isfinite():
                    return None
                if index >= plan.warmup:
                    draw = whitening(chains.position) if whitening else chains.position
                    loop.kept[:, index - plan.warmup] = draw
                    kinetic.append(chains.kinetic())
                    configurational.append(chains.configurational)
                if self.learning_rate is None and 2 * index >= plan.warmup:
                    tuner.slow_down_if_hot()
        rate = problem.rows * chains.step_size.square().median().item()
        readings = torch.stack(kinetic, 1), torch.stack(configurational, 1)
        is_finite = all(reading.isfinite().all() for reading in readings)
        samples = _Samples(loop.kept, *readings, rate, 1 - chains.friction, chains.is_anchored)
        return samples if is_finite else None

    def _tune(self, chains: LangevinChains, tuner: LangevinTuner, rows: int) -> None:
        chains.centre, previous_scale = chains.position.clone(), chains.scale
        if self.learning_rate is None:
            if self.precondition:
                tuner.set_masses_by_curvature()
            tuner.find_step(previous_scale)
        else:
            if self.precondition:
                tuner.set_published_masses()
            chains.step_size.fill_(math.sqrt(self.learning_rate / rows))

    def _temperatures(
        self, samples: _Samples, tensors: Segments
    ) -> tuple[list[Check], dict[str, float]]:
        """Return the checks on the measured temperatures, and their means by tensor."""
        finding = (
            f"The chains ran at a learning rate of {samples.learning_rate:.2g} and a momentum of "
            f"{samples.momentum:.3g}{', with a control variate' * samples.is_anchored}."
        )
        checks, estimates = [Check("learning_rate", samples.learning_rate, "ok", finding)], {}
        # SGLD has no momentum whose temperature could be read.
        for kind in ("kinetic", "configurational")[not samples.momentum :]:
            readings = getattr(samples, kind).flatten(0, 1)
            remedy = "Lower learning_rate, or use larger batches."
            checks.append(temperature_check(kind, readings, tensors, self.temperature, remedy))
            for name, value in zip(tensors.sizes, readings.mean(0).tolist(), strict=True):
                estimates[f"{kind}_temperature/{name}"] = value
        return checks, estimates
