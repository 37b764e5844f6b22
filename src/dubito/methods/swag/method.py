"""This module defines stochastic weight averaging (SWA) and its Gaussian (SWAG)."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

from dubito.algorithms.moments import IterateMoments, LowRankNormal
from dubito.checks import Check, judge
from dubito.diagnostics import fit_checks, quality
from dubito.errors import InputError
from dubito.inference import Problem, Target, batch_norm, mean_log_likelihood
from dubito.methods import noise
from dubito.methods.base import Method
from dubito.methods.swag import sgd
from dubito.posterior import Draws, LowRankGaussian, NetworkPosterior
from dubito.runtime import Run, require_memory, seeded

#: Snapshots that vary by less than this share of the weights' size give next to no uncertainty.
_MIN_MOVEMENT = 1e-5


@dataclass(frozen=True, kw_only=True)
class _Averaging(Method):
    """An averaging method runs SGD, and makes a posterior from the moments of its iterates."""

    epochs: int | None = None
    start: int | None = None
    learning_rate: float | None = None
    initial_learning_rate: float | None = None

    needs_trained_model = True

    def __post_init__(self) -> None:
        self._whole("epochs", at_least=2)
        self._whole("start", at_least=0)
        self._real("learning_rate", "initial_learning_rate", above=0)
        if (self.start or 0) > (self.epochs or sgd.EPOCHS) - 2:
            raise InputError(
                f"start is {self.start}, which leaves fewer than two epochs to average."
            )

    @property
    def _rank(self) -> int:
        return 0

    @abstractmethod
    def from_moments(self, problem: Problem, moments: IterateMoments, run: Run) -> NetworkPosterior:
        """Return the posterior that the snapshots' moments describe."""

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model(type(self).__name__)
        moments, rate = sgd.trajectory(
            problem,
            run,
            self._rank,
            epochs=self.epochs,
            start=self.start,
            learning_rate=self.learning_rate,
            initial_learning_rate=self.initial_learning_rate,
            needs_spread=isinstance(self, SWAG),
        )
        with seeded(run.child("statistics").seed, problem.network.placement.device):
            posterior = self.from_moments(problem, moments, run)
        finding = f"SGD took {moments.count} snapshots at a rate of {rate:.2g}."
        rate_check = Check("learning_rate", rate, "ok", finding)
        doubts = fit_checks.kept_quality(problem, posterior.draws[:8])
        posterior = replace(posterior, checks=(rate_check, *posterior.checks, *doubts))
        return noise.mended(problem, posterior, run)

    def _at_the_mean(self, problem: Problem, moments: IterateMoments, run: Run) -> NetworkPosterior:
        mean = sgd.at(problem, problem.starts.at(moments.mean[None]), run)
        engine = Target(problem, problem.flat_prior()).minibatch_engine()
        return self._posterior(problem, mean, engine)


@dataclass(frozen=True, kw_only=True)
class SWA(_Averaging):
    """Stochastic weight averaging takes the mean of SGD's iterates.

    From T snapshots, it is θ = Σₜ θₜ/T (Izmailov et al. 2018, https://arxiv.org/abs/1803.05407).
    That is one draw, with outputs of shape `(1, rows, ...)`, and so no epistemic uncertainty.

    Args:
        epochs: Of SGD, with a snapshot after each from `start` on. None means 30, each of 10 to
            200 steps.
        start: None means after a third of the epochs.
        learning_rate: While averaging. None finds the largest that keeps the model's quality.
        initial_learning_rate: Until half-way to `start`, from where it falls to `learning_rate`.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> model.weight.data[:], model.bias.data[:] = 2.0, 0.0  # in place of training
    >>> method = db.SWA(epochs=10, learning_rate=0.01)
    >>> db.fit(model, (x, y), likelihood="gaussian", method=method).predict(x).outputs.shape
    torch.Size([1, 100, 1])
    """

    def from_moments(self, problem: Problem, moments: IterateMoments, run: Run) -> NetworkPosterior:
        """Return the point estimate at the snapshots' mean."""
        centre = self._at_the_mean(problem, moments, run)
        return quality.with_noise_from_validation(problem, centre)


@dataclass(frozen=True, kw_only=True)
class SWAG(_Averaging):
    """SWAG fits a Gaussian, low-rank plus diagonal, to SGD's iterates.

    It is N(mean, scale (diag v + D Dᵀ/(rank - 1))), where v holds the iterates' variances, shape
    `(weights,)`, and D their last deviations, shape `(weights, rank)` (Maddox et al. 2019,
    https://arxiv.org/abs/1902.02476). The settings of SGD are as for `SWA`.

    It describes the iterates, not the Bayes posterior: the spread grows with the learning rate.
    So the default rate is raised where the training loss, and with it the spread, would vanish.
    The posterior has `log_density`, and in `estimates` three of the log evidence: "log_evidence"
    in Laplace's style, "log_evidence_bound" from below, and "log_evidence_importance", which is
    biased low and rests on "importance_ess" draws.

    Args:
        rank: How many of the last deviations D to keep; 0 makes it diagonal.
        scale: None means 1/2, as both terms estimate the same variances, or 1 if diagonal. With
            validation data it is the best of that, a quarter of it and four times it.
        draws: Each with BatchNorm statistics of its own.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> model.weight.data[:], model.bias.data[:] = 2.0, 0.0  # in place of training
    >>> method = db.SWAG(epochs=10, learning_rate=0.01, rank=5, draws=20)
    >>> db.fit(model, (x, y), likelihood="gaussian", method=method).predict(x).outputs.shape
    torch.Size([20, 100, 1])
    """

    rank: int = 20
    scale: float | None = None
    draws: int = 30

    has_evidence = is_compared_by_default = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("rank", at_least=0)
        self._whole("draws", at_least=2)
        self._real("scale", above=0)
        if self.rank == 1:
            raise InputError("SWAG's rank is 1. It must be at least 2, or 0 for a diagonal.")

    @property
    def _rank(self) -> int:
        return self.rank

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        weights = problem.starts.weights
        require_memory(
            2 * (self.rank + self.draws + 4) * weights.shape[1] * weights.element_size(),
            weights.device,
            f"{self.rank} deviations and {self.draws} draws of {weights.shape[1]:,} weights",
            "Lower rank and draws, or freeze layers.",
        )
        return super().fit(problem, run)

    def from_moments(self, problem: Problem, moments: IterateMoments, run: Run) -> NetworkPosterior:
        """Return the Gaussian of the snapshots, with its draws and estimates of the evidence."""
        centre = self._at_the_mean(problem, moments, run)
        problem = replace(problem, starts=centre.draws)

        def with_scale(scale: float) -> tuple[NetworkPosterior, LowRankGaussian]:
            representation = LowRankGaussian(moments.gaussian(scale))
            weights = representation.gaussian.sample(self.draws, run.child("draws").seed)
            draws = Draws(weights, centre.draws.log_noise.repeat(len(weights), 1), {})
            draws = batch_norm.recompute_batch_norm(problem, draws, run)
            posterior = replace(centre, draws=draws, representation=representation)
            return quality.with_noise_from_validation(problem, posterior), representation

        scale = self.scale or (0.5 if self.rank else 1.0)
        if self.scale is None and problem.validation_sample:
            scale = min(
                (scale, scale / 4, 4 * scale),
                key=lambda s: quality.mean_nll(with_scale(s)[0], problem.validation_sample),
            )
        posterior, representation = with_scale(scale)
        gaussian = representation.gaussian
        estimates = evidence_estimates(problem, gaussian, centre.draws, posterior.draws)
        return replace(posterior, estimates=estimates, checks=(_movement_check(moments, scale),))


def _movement_check(moments: IterateMoments, scale: float) -> Check:
    """Check that the snapshots differ enough to give any spread."""
    spread = (moments.squares.sum() / moments.count).sqrt()
    ratio = (spread / moments.mean.norm().clamp_min(1e-30)).item()
    finding = f"The snapshots vary by {ratio:.2%} of the weights' size. "
    finding += f"Their covariance is multiplied by {scale:g}."
    remedy = "So the epistemic part is near zero. Use a higher, constant rate, or smaller batches."
    return judge("movement", ratio, finding, remedy, warn=ratio < _MIN_MOVEMENT)


def evidence_estimates(
    problem: Problem, gaussian: LowRankNormal, centre: Draws, draws: Draws
) -> dict[str, float]:
    """Return the three estimates of log p(data) that `SWAG` describes, at the given noise."""
    points = Draws.join([centre, draws])
    prior = problem.flat_prior()
    log_likelihood = problem.rows * mean_log_likelihood(problem, points, problem.data)
    log_joint = log_likelihood + prior.log_prob(points.weights)
    log_q = gaussian.log_prob(points.weights)
    # At the mean, -log q is (D/2) log 2π + log det Σ/2; the entropy is D/2 more.
    log_weights = (log_joint - log_q)[1:]
    estimates = {
        "log_evidence": log_joint[0] - log_q[0],
        "log_evidence_bound": log_joint[1:].mean() - log_q[0] + len(gaussian.mean) / 2,
        "log_evidence_importance": log_weights.logsumexp(0) - math.log(len(draws)),
        "importance_ess": 1 / log_weights.softmax(0).square().sum(),
    }
    return {name: value.item() for name, value in estimates.items() if value.isfinite()}
