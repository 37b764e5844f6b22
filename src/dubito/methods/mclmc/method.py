"""This module runs warm-started chains of microcanonical Langevin Monte Carlo."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.algorithms.adaptation import mclmc_tuning
from dubito.algorithms.mcmc import AdaptationState, MCLMCChains
from dubito.algorithms.mcmc.hmc import MAX_ENERGY_RISE
from dubito.algorithms.mcmc.mclmc import TorchChains
from dubito.checks import Check, judge
from dubito.errors import FitError, InputError
from dubito.inference import Target
from dubito.methods.chains import ChainDraws, ChainMethod
from dubito.methods.mclmc.compiled import CompiledChains
from dubito.runtime import Run

#: More steps cost time, and lower the Monte Carlo error.
_DEFAULT_STEPS, _DEFAULT_WARMUP = 5000, 2000
#: The tuner starts from a short step, as in Sommer et al. (2025).
_INITIAL_STEP_SIZE = 1e-3


@dataclass(frozen=True, kw_only=True)
class MCLMC(ChainMethod):
    """Microcanonical Langevin Monte Carlo is full-batch MCMC that tunes itself.

    A chain moves at unit velocity u, which the gradient of the negative log posterior U only turns:
    `dθ/dt = u` and `du/dt = -(I - uuᵀ)∇U/(K - 1)` for K parameters, with a little noise on u at
    each step (Robnik et al. 2023, https://arxiv.org/abs/2212.08549). The posterior's weights have
    shape `(chains × draws, weights)`.

    Each chain is first trained by Adam (Sommer et al. 2025, https://arxiv.org/abs/2502.06335), and
    then samples with the model in eval mode. There is no accept step, so draws are biased by an
    amount that grows with `energy_variance`; at the default it is a few percent of a variance.

    Args:
        chains: None means 4, or one for each model in a list.
        draws: Kept from each chain. None means 500 for a tiny model, down to 25 for a large one.
        thin: Steps from one draw to the next. None spreads the draws over 5,000 steps.
        warmup: Steps spent on tuning, and not kept. None means 2,000.
        epochs: Of the warm start, as for `MAP`; 0 skips it.
        learning_rate: Of the warm start, as for `MAP`.
        temperature: Samples exp(-U/temperature): 1 is Bayes, and less is a cold posterior.
        likelihood_temperature: Divides the log-likelihood alone; above 1 the prior counts for more.
        redraw: Start every chain but the first from fresh weights. Turn it off for a
            pretrained model.
        energy_variance: The step size is tuned to this mean squared energy error per parameter.
        step_size: A fixed distance in weight space, in place of that tuning.
        decoherence_length: The distance over which a chain forgets its direction; None tunes it.

    >>> x = torch.randn(40, 1)
    >>> y = 2 * x + 0.3 * torch.randn(40, 1)
    >>> method = db.MCLMC()
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    energy_variance: float = 5e-4
    step_size: float | None = None
    decoherence_length: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._real("energy_variance", "step_size", "decoherence_length", above=0)

    def _require_size(self, size: int) -> None:
        if size < 2:
            raise InputError(
                "MCLMC needs at least two parameters, and the model has one. Use db.NUTS()."
            )

    def _sample(self, target: Target, position: Tensor, draws: int, run: Run) -> ChainDraws:
        warmup = _DEFAULT_WARMUP if self.warmup is None else self.warmup
        thin = self.thin or math.ceil(_DEFAULT_STEPS / draws)
        chains = initial_chains(self, target, position, run)
        aim = self.energy_variance if self.step_size is None else None
        with run.stage("Sampling", warmup + draws * thin) as progress:
            mclmc_tuning.warm_up(
                chains,
                warmup,
                energy_variance=aim,
                prior_precision=target.prior_precision,
                tune_length=self.decoherence_length is None,
                progress=progress,
            )
            positions, errors, *_ = mclmc_tuning.draw(
                chains, draws, thin, energy_variance=aim, progress=progress
            )
        diverging = errors.isnan().unflatten(1, (draws, thin)).any(2).float()
        return ChainDraws(positions, {"diverging": diverging}, [errors])

    def _step_checks(self, readings: Sequence[Tensor], size: int) -> list[Check]:
        return step_checks(self, readings[0], size)


def initial_chains(method: MCLMC, target: Target, position: Tensor, run: Run) -> MCLMCChains:
    """Return untuned chains at `position`, in C where the kernel covers the target."""
    ones, root = position.new_ones(len(position), dtype=torch.float64), math.sqrt(target.size)
    step_size = (method.step_size or _INITIAL_STEP_SIZE) * ones
    length = (method.decoherence_length or 0.5 * root) * ones
    adaptation = AdaptationState.start(step_size, length)
    max_error = max(MAX_ENERGY_RISE, 30 * root * math.sqrt(method.energy_variance))
    seeds = run.seeds("chain", len(position))
    if target.compiled is not None:
        return CompiledChains(target.compiled, position, adaptation, max_error, seeds)
    return TorchChains(target, position, adaptation, max_error, seeds)


def step_checks(method: MCLMC, errors: Tensor, size: int) -> list[Check]:
    """Check the energy errors `(chains, steps)`, or raise `FitError` if most steps broke down."""
    remedy = "Leave step_size to be tuned."
    if method.step_size is None:
        remedy = "Lower energy_variance, or for a table use --effort thorough."
    rejected = errors.isnan().double().mean(1)
    if rejected.mean() > 0.5:
        finding = f"{rejected.mean():.0%} of the sampler's steps broke down and were rejected."
        raise FitError(f"{finding} {remedy}")
    worst = rejected.max().item()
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
    if typical > 20 * method.energy_variance:
        finding = f"The energy variance is {typical / method.energy_variance:,.0f} times its aim."
        advice = f"The draws are biased. {remedy}"
        checks.append(judge("energy", typical, finding, advice, warn=True))
    return checks
