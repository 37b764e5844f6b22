"""This module trains a mean-field Gaussian by IVON, with settings that it finds itself."""

import glob
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from dubito.algorithms import ivon
from dubito.algorithms.adam import cosine_decay
from dubito.algorithms.moments import LowRankNormal
from dubito.checks import Check, judge
from dubito.diagnostics import fit_checks, quality
from dubito.errors import FitError, InputError
from dubito.inference import (
    Problem,
    Segments,
    StochasticGradients,
    Target,
    default_steps,
    mean_log_likelihood,
    recompute_batch_norm,
)
from dubito.methods.base import Method
from dubito.methods.noise import mended
from dubito.methods.vi.elbo import antithetic_noise
from dubito.posterior import Draws, LowRankGaussian, NetworkPosterior
from dubito.priors import Normal, PriorChoice
from dubito.runtime import Run, Stage, Stateful, require_memory, seeded

#: As multiples of each tensor's typical weight: the default prior's sd, the posterior's first, and
#: its greatest under that prior. A network cannot learn under noise as large as its weights.
_PRIOR_SD, _FIRST_SD, _MAX_SD = 3.0, 0.03, 0.3
#: The Hessian's memory is a share of the steps so far, so that it soon forgets its start. It lies
#: between so many steps and a share of the whole run.
_MEMORY_SO_FAR, _MIN_MEMORY, _MAX_MEMORY = 1 / 3, 10, 1 / 8
#: The rates tried. Each costs a trial of one step in `_TRIAL_DIVISOR`.
_RATES, _TRIAL_DIVISOR = (1.0, 0.1, 0.01), 20
#: No weight moves by more than this share of its tensor's typical weight in a step, at a rate of 1.
_MAX_STEP = 0.3
#: The gradient's memory, as in the paper.
_BETA1 = 0.9
#: A run is saved and scored in so many rounds.
_ROUNDS = 20
#: The sds are halved at most so many times.
_MAX_HALVINGS = 6


@dataclass(frozen=True, kw_only=True)
class IVON(Method):
    """IVON trains a mean-field Gaussian over the weights, at about the cost of Adam.

    It is the improved variational online Newton method (Shen et al. 2024,
    https://arxiv.org/abs/2402.17641). Each step takes the gradient at one draw, which also gives an
    estimate h of the Hessian's diagonal. The means take a Newton step, and the variances are
    1/(ess h + prior precision). The posterior's weights have shape `(draws, weights)`.

    The model may be trained, pretrained or new. With no prior given, it is normal around the
    model's weights, with an sd of three times each tensor's typical weight. A network's posterior
    sds then stay below a tenth of that.

    Args:
        epochs: None makes 2,000 steps or 10 epochs, whichever is more.
        learning_rate: The share of a Newton step, at the start of a cosine decay. None tries three.
        ess: The effective number of rows; more make the posterior narrower. None means the rows.
            With no prior given either, the posterior is then narrowed while it keeps too little of
            its mean's gain over a constant.
        draws: Kept for predictions. None means 1,000 for a tiny model, down to 32.

    >>> x = torch.randn(40, 1)
    >>> y = 2 * x + 0.3 * torch.randn(40, 1)
    >>> method = db.IVON(epochs=300)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    epochs: int | None = None
    learning_rate: float | None = None
    ess: float | None = None
    draws: int | None = None

    gives_a_prior = True

    def __post_init__(self) -> None:
        self._real("learning_rate", "ess", above=0)
        self._whole("epochs", at_least=1)
        self._whole("draws", at_least=2)

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("IVON")
        weights, count = problem.starts.weights, self._count(problem)
        what = f"IVON and {count} draws of {weights.shape[1]:,} weights"
        remedy = "Lower draws, or freeze layers."
        require_memory((12 + 3 * count) * weights.nbytes, weights.device, what, remedy)
        sizes = _typical_sizes(problem)
        prior = problem.prior or _around(problem, sizes)
        if any(math.isfinite(end) for _, p in problem.flat_prior(prior).parts for end in p.bounds):
            raise InputError("IVON's Gaussian would leave a bounded prior. Use db.VI().")
        target = Target(
            problem,
            problem.flat_prior(prior),
            buffers=problem.starts.buffers,
            likelihood_temperature=problem.rows / (self.ess or problem.rows),
            threads=run.threads,
        )
        with seeded(run.child("noise").seed, weights.device):
            trainer = self._trained(target, sizes, run)
        mean = target.draws(trainer.mean, {})
        sd = trainer.sd[0, : weights.shape[1]]
        start = recompute_batch_norm(problem, mean, run)
        posterior, factor = self.around(problem, start, sd, run), 1.0
        skill = quality.SkillScore(replace(problem, starts=start))
        for _ in range(_MAX_HALVINGS if self.ess is None and problem.prior is None else 0):
            if skill.kept(posterior) >= skill.enough:
                break
            posterior = self.around(problem, start, (factor := factor / 2) * sd, run)
        posterior = quality.with_noise_from_validation(problem, posterior)
        checks = (
            self.spread(replace(problem, starts=start), posterior, factor),
            *fit_checks.kept_quality(problem, start),
        )
        engine = trainer.gradients.engine(1)
        posterior = replace(posterior, prior=prior, engine=engine, checks=checks)
        return mended(replace(problem, starts=problem.with_fitted_noise(start)), posterior, run)

    def around(self, problem: Problem, mean: Draws, sd: Tensor, run: Run) -> NetworkPosterior:
        """Return the posterior N(mean, sd²), with BatchNorm statistics for each draw."""
        noise = antithetic_noise(self._count(problem), mean.weights, run.child("draws").seed)
        draws = mean.at(noise.mul_(sd).add_(mean.weights))
        draws = recompute_batch_norm(replace(problem, starts=mean), draws, run)
        gaussian = LowRankNormal(mean.weights[0].clone(), sd.clone(), sd.new_zeros(0, len(sd)))
        representation = LowRankGaussian(gaussian)
        return self._posterior(problem, draws, "loop", point=mean, representation=representation)

    def spread(self, problem: Problem, posterior: NetworkPosterior, factor: float = 1) -> Check:
        """Check the spread around the problem's start, whose sds were multiplied by `factor`."""
        skill = quality.SkillScore(problem)
        kept = skill.kept(posterior)
        opening = "Around its mean," if factor == 1 else f"With its sds divided by {1 / factor:g},"
        remedy = "The posterior is too wide. Raise ess."
        finding = f"{opening} {skill.finding(kept)}."
        return judge("spread", kept, finding, remedy, warn=kept < quality.MIN_KEPT)

    def _count(self, problem: Problem) -> int:
        return self.draws or min(1000, max(32, 2**16 // problem.network.layout.size * 2))

    def _trained(self, target: Target, sizes: Tensor, run: Run) -> "_IVONTrainer":
        per_epoch = StochasticGradients(target, target.problem.starts.buffers).per_epoch
        steps = self.epochs * per_epoch if self.epochs else default_steps(per_epoch)
        trial_steps = 0 if self.learning_rate else math.ceil(steps / _TRIAL_DIVISOR)
        with run.stage("Training", steps + len(_RATES) * trial_steps) as progress:

            def density_after_trial(rate: float) -> float:
                trainer = _IVONTrainer(target, sizes, rate, trial_steps, steps)
                trainer.run(1, progress)
                return trainer.log_density()

            rate = self.learning_rate or max(_RATES, key=density_after_trial)
            trainer = _IVONTrainer(target, sizes, rate, steps, steps)
            trainer.run(_ROUNDS, progress)
        if not (trainer.mean.sum() + trainer.sd.sum()).isfinite():
            raise FitError(
                "IVON diverged. Lower learning_rate, and bring the inputs and targets to a scale "
                "near 1."
            )
        return trainer


class _IVONTrainer(Stateful):
    """A trainer runs IVON on a target's summed loss, so that λ is 1 and δ is the prior's precision.

    Args:
        whole: The steps of the whole run, which set the Hessian's memory in a trial too.
    """

    state_keys = ("mean", "gradients", "_hessian", "_momentum")

    def __init__(self, target: Target, sizes: Tensor, rate: float, steps: int, whole: int) -> None:
        starts, self._target = target.problem.starts, target
        self.gradients, self.mean = (
            StochasticGradients(target, starts.buffers),
            target.position(starts),
        )
        self._decay, self._centre = target.prior_precision, target.prior_mean
        self._hessian, self._momentum = (_FIRST_SD * sizes) ** -2, torch.zeros_like(sizes)
        self._rates, self._clip = (rate * cosine_decay(steps)).tolist(), _MAX_STEP * sizes
        is_capped = target.problem.prior is None and not target.problem.is_linear
        self._floor = (_MAX_SD * sizes) ** -2 if is_capped else None
        self._longest_memory = _MAX_MEMORY * whole

    @property
    def sd(self) -> Tensor:
        return (self._hessian + self._decay).rsqrt()

    def run(self, rounds: int, progress: Stage) -> None:
        stretches = torch.arange(len(self._rates)).split(math.ceil(len(self._rates) / rounds))
        for index in progress.loop(len(stretches), SimpleNamespace(carried=[self])):
            for step in stretches[index].tolist():
                self._step(step)
                progress(1)

    def log_density(self) -> float:
        """Estimate the log posterior at the mean, from the sample of the rows."""
        target, problem = self._target, self._target.problem
        draws = target.draws(self.mean, self.gradients.buffers)
        fit = (
            problem.rows
            * target.likelihood_scale
            * mean_log_likelihood(problem, draws, problem.sample)
        )
        return (fit + target.log_prior(self.mean)).nan_to_num(-math.inf).item()

    def _step(self, step: int) -> None:
        noise, decay = torch.randn_like(self.mean), self._decay
        weights = ivon.draw(self.mean, self._hessian, noise, decay, 1)
        # The prior's share of the gradient is known at the mean, where it has no noise.
        gradient = self.gradients(weights).neg_().addcmul_(decay, weights - self._centre, value=-1)
        beta2 = 1 - 1 / max(_MIN_MEMORY, min(self._longest_memory, _MEMORY_SO_FAR * step))
        self._momentum.lerp_(gradient, 1 - _BETA1)
        ivon.update_hessian(self._hessian, noise.mul_(gradient), decay, 1, beta2)
        if self._floor is not None:
            self._hessian.clamp_(min=self._floor)
        direction = torch.div(self._momentum, 1 - _BETA1 ** (step + 1), out=gradient)
        direction.addcmul_(decay, self.mean - self._centre)
        ivon.move(self.mean, direction, self._hessian, decay, self._rates[step], self._clip)


def _typical_sizes(problem: Problem) -> Tensor:
    """Return the typical weight of each coordinate's tensor `(1, K)`, and 1 for a log noise level.

    It is the root mean square, but at least that of a new layer, since many tensors start at 0.
    """
    layout, starts = problem.network.layout, problem.starts
    tensors = Segments({name: shape.numel() for name, shape in layout.shapes.items()})
    shapes = [shape for shape in layout.shapes.values() if shape.numel()]
    fresh = [(shape[0] / shape.numel() / 3) ** 0.5 if len(shape) > 1 else 0 for shape in shapes]
    sizes = tensors.means(starts.weights.square()).sqrt().maximum(starts.weights.new_tensor(fresh))
    is_matrix = sizes.new_tensor(fresh) > 0
    typical = sizes[:, is_matrix].min() if is_matrix.any() else sizes.new_ones(())
    sizes = tensors.spread(sizes.maximum(typical))
    return torch.cat([sizes, torch.ones_like(starts.log_noise)], dim=1)


def _around(problem: Problem, sizes: Tensor) -> PriorChoice:
    """Return normal priors around the model's weights."""
    layout, weights = problem.network.layout, problem.starts.weights[0]
    return {
        glob.escape(name): Normal(
            precision=(_PRIOR_SD * sizes[0, part.start].item()) ** -2
            if part.stop > part.start
            else 1,
            mean=weights[part].view(layout.shapes[name]),
        )
        for name, part in layout.slices.items()
    }
