"""This module treats SGD as a stochastic process (Mandt et al. 2017; Smith & Le 2018).

With L the mean loss, Ā its Hessian and C the covariance of one row's gradient, a step is
v ← βv + ĝ, θ ← θ - εv, as in torch. Batches are taken to be independent.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.checks import Check, judge, roughly
from dubito.fitting import posed
from dubito.geometry import landscape
from dubito.inference import Problem
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.swag import sgd
from dubito.network import Output
from dubito.plots import style
from dubito.priors import PriorChoice
from dubito.runtime import Run, require_memory
from dubito.settings import real_number, whole_number
from dubito.studies import scatter

#: Normality is tested on so many batches, in so many random directions; more would only cost time.
_TEST_BATCHES, _RANDOM_DIRECTIONS = 200, 8
#: The size of the short run that watches the noise, which trades its cost against what it can see.
_CHECKPOINTS, _CHECKPOINT_STEPS, _CHECKPOINT_ROWS, _TRAINING_ROWS = 3, 50, 256, 50_000
#: The checks warn beyond these. No network meets the theory exactly, so only a clear miss counts.
_MAX_SKEWNESS, _MAX_KURTOSIS, _MAX_TRACE_RATIO = 0.5, 1, 2
_MAX_SHARE_OF_STABLE_STEP, _MAX_PARABOLA_ERROR = 0.1, 0.25


@dataclass(frozen=True, repr=False, eq=False)
class SGDNoise:
    """This result describes what SGD samples near a minimum.

    C is the covariance of one row's gradient, and Ā the mean loss's Hessian.

    Attributes:
        trace: The trace of C.
        diagonal: The diagonal of C, by parameter name.
        curvatures: Ā's positive eigenvalues, falling. Beyond 300 weights, only the first 10.
        directions: Their eigenvectors, over the trainable parameters in the model's order.
        stationary: The iterates' covariance along these, exact for the finite step. Directions in
            which the step is unstable have inf.
        continuous: The same in the limit of small steps.
        assumptions: Verdicts on Gaussian noise, constant noise, small steps and a quadratic loss.
        noise_sd: Of a Gaussian likelihood, given or fitted. It scales the loss, and so every rate.
    """

    learning_rate: float
    batch_size: int
    momentum: float
    rows: int
    trace: float
    diagonal: dict[str, Tensor]
    curvatures: Tensor
    directions: Tensor
    stationary: Tensor
    continuous: Tensor
    assumptions: tuple[Check, ...] = field(default=())
    noise_sd: tuple[float, ...] = ()

    @property
    def noise_scale(self) -> float:
        """Return ε(N/B - 1)/(1 - β), for rate ε, N rows, batch size B and momentum β."""
        return self.learning_rate * (self.rows / self.batch_size - 1) / (1 - self.momentum)

    @property
    def best_learning_rate(self) -> float:
        """Return the constant rate whose iterates are nearest to the posterior.

        For d weights it is 2Bd(1 - β)/(N tr C).
        """
        size = self.directions.shape[1]
        rate = 2 * self.batch_size * size * (1 - self.momentum) / self.rows
        return rate / self.trace if self.trace else math.inf

    @property
    def stationary_covariance(self) -> Tensor:
        """Return `stationary` over the weights themselves, `(D, D)`, from its stable directions."""
        stable = self.stationary.diagonal().isfinite()
        return dense(self.directions[stable], self.stationary[stable][:, stable])

    def batch_size_for(
        self,
        *,
        learning_rate: float | None = None,
        momentum: float | None = None,
        rows: int | None = None,
    ) -> int:
        """Return the batch size that keeps the noise scale when these settings change."""
        rate, beta = checked(
            self.learning_rate if learning_rate is None else learning_rate,
            self.momentum if momentum is None else momentum,
        )
        rows = self.rows if rows is None else whole_number("rows", rows, at_least=1)
        return max(1, round(rate * rows / (self.noise_scale * (1 - beta) + rate)))

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the iterates' spread beside the posterior's."""
        settings = f"a rate of {self.learning_rate:.2g} and batches of {self.batch_size}"
        title = f"Along the Hessian's eigenvectors, at {settings}"
        x_label = "Curvature of the mean loss\n(nats per squared unit of weight)"
        ax = style.axis(ax, x_label, "Standard deviation (units of weight)", title)
        variances = {
            "SGD's iterates": self.stationary.diagonal(),
            "the same for small steps": self.continuous.diagonal(),
            "the posterior": 1 / (self.rows * self.curvatures),
        }
        for index, (name, variance) in enumerate(variances.items()):
            ax.plot(self.curvatures, variance.sqrt(), label=name, **style.line(index, marked=True))
        sds = torch.cat([*variances.values()]).sqrt()
        ax.set(xscale=style.scale(self.curvatures), yscale=style.scale(sds))
        if not self.stationary.isfinite().all():
            limit = 2 * (1 + self.momentum) / self.learning_rate
            ax.axvline(limit, label="unstable from here", **style.line(3))
        return style.legend(ax)

    def __repr__(self) -> str:
        summary = (
            f"SGD at a rate of {self.learning_rate:.3g}, momentum {self.momentum:g}, and "
            f"batches of {self.batch_size} from {self.rows:,} rows\n"
            f"noise scale: {self.noise_scale:.3g}\n"
            f"trace of the gradient noise: {self.trace:.3g}\n"
            f"best constant rate for sampling: {self.best_learning_rate:.3g}"
        )
        if self.best_learning_rate > (limit := 2 * (1 + self.momentum) / self.curvatures[0].item()):
            summary += f" in theory, but SGD is stable only below {limit:.3g}"
        if self.noise_sd:
            levels = ", ".join(f"{sd:.3g}" for sd in self.noise_sd)
            summary += f"\nnoise sd: {levels}; a rate for the squared error is ours over 2 sd²"
        return "\n".join([summary, *map(str, self.assumptions)])


def sgd_noise(
    model: nn.Module,
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    learning_rate: float,
    batch_size: int | None = None,
    momentum: float = 0.0,
    prior: PriorChoice | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> SGDNoise:
    """Work out what SGD samples near the model's weights, and check whether the theory holds.

    For small steps, the iterates' covariance Σ solves ĀΣ + ΣĀ = εC/(B(1 - β)), where ε is the rate,
    B the batch size and β the momentum, and Ā and C are as in `SGDNoise` (Mandt et al. 2017,
    https://arxiv.org/abs/1704.04289; Smith & Le 2018, https://arxiv.org/abs/1710.06451).

    Args:
        learning_rate: For the mean NLL per row.
        batch_size: None takes the data's own.
        prior: As weight decay.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> study = sgd_noise(model, (x, y), likelihood="gaussian", learning_rate=0.01, batch_size=10)
    >>> round(study.noise_scale, 2), study.batch_size_for(learning_rate=0.02)
    (0.09, 18)
    """
    rate, momentum = checked(learning_rate, momentum)
    options = {"prior": prior, "batch_size": batch_size, "output": output}
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, **options) as problem:
        scatter.require_rows(problem)
        problem, weights = problem.with_fixed_noise(), problem.starts.weights[0]
        size = min(problem.rows, batch_size or problem.data.first().rows)
        basin = scatter.basin(problem, run)
        streams = (run.child("noise", index) for index in range(_RANDOM_DIRECTIONS))
        probes = torch.stack([landscape.random_direction(weights, stream) for stream in streams])
        rows = scatter.sample_rows(problem, scatter.MAX_ROWS, run)
        directions = torch.cat([basin.directions, probes])
        diagonal, projections = scatter.scatter(problem, rows, directions, run)
        in_basin, at_random = projections.tensor_split([len(basin.directions)], dim=1)
        noise = in_basin.T @ in_basin / len(in_basin) / size
        values = basin.curvatures
        study = SGDNoise(
            rate,
            size,
            momentum,
            problem.rows,
            diagonal.sum(dtype=torch.float64).item(),
            by_name(problem, diagonal),
            values,
            basin.directions,
            _stationary(values, noise, rate, momentum),
            rate / (1 - momentum) * noise / (values[:, None] + values),
        )
        assumptions = (
            _check_gaussian(at_random, size),
            _check_constant(problem, study, noise, run),
            _check_small_steps(study),
            _check_quadratic(problem, study, basin.smallest),
        )
    levels = torch.tensor(getattr(problem.likelihood, "noise_sd", None) or []).reshape(-1)
    return replace(study, assumptions=assumptions, noise_sd=tuple(levels.tolist()))


def checked(learning_rate: float, momentum: float) -> tuple[float, float]:
    """Return the learning rate and the momentum, or raise if either is out of range."""
    rate = real_number("learning_rate", learning_rate, above=0)
    return rate, real_number("momentum", momentum, at_least=0, below=1)


def by_name(problem: Problem, flat: Tensor) -> dict[str, Tensor]:
    """Split a vector over the weights into the parameters' names and shapes."""
    layout = problem.network.layout
    return {name: flat[part].view(layout.shapes[name]) for name, part in layout.slices.items()}


def dense(directions: Tensor, covariance: Tensor) -> Tensor:
    """Expand a covariance `(k, k)` along `directions` `(k, D)` to the weights, `(D, D)`."""
    size = directions.shape[1]
    what = f"covariances of {size:,} weights"
    require_memory(8 * size**2, torch.device("cpu"), what, "Use their parts.")
    directions = directions.double().cpu()
    return directions.T @ covariance @ directions


def _stationary(curvatures: Tensor, noise: Tensor, rate: float, beta: float) -> Tensor:
    """Return the iterates' stationary covariance `(k, k)` along the eigenvectors.

    Along one of curvature a, θ' = φθ - βθ₋ - ε n with φ = 1 + β - εa, which is an AR(2) process.
    """
    phi_j = 1 + beta - rate * curvatures
    phi_i = phi_j[:, None]
    crossed = beta * (phi_i.square() + phi_j.square() - 2 * beta * phi_i * phi_j) / (1 - beta**2)
    covariance = rate**2 * noise / (1 - phi_i * phi_j - beta**2 + crossed)
    unstable = rate * curvatures >= 2 * (1 + beta)
    return covariance.masked_fill(unstable[:, None] | unstable, math.inf)


def _check_gaussian(gradients: Tensor, batch_size: int) -> Check:
    """Check that a batch's gradient is Gaussian, from the rows' gradients `(rows, directions)`.

    A batch's mean has the rows' skewness over √B, and their excess kurtosis over B.
    """
    from scipy import stats

    gradients = gradients[:, gradients.any(0)]
    if not gradients.numel():
        finding = "All rows have one gradient, so there is no noise."
        return Check("gaussian_noise", 0, "warn", finding)
    standard = gradients / gradients.square().mean(0).sqrt()
    skewness = standard.pow(3).mean(0).abs().median().item() / math.sqrt(batch_size)
    kurtosis = (standard.pow(4).mean(0) - 3).median().item() / batch_size
    batches = (torch.randint(len(gradients), (batch_size,)) for _ in range(_TEST_BATCHES))
    means = torch.stack([standard[rows].mean(0) for rows in batches])
    rejected = int((stats.normaltest(means.numpy()).pvalue < 0.01).sum())
    finding = (
        f"A batch's gradient has skewness {skewness:.2f} and excess kurtosis {kurtosis:.2f}; "
        f"{_TEST_BATCHES} batches fail a normality test in {rejected} of {gradients.shape[1]} "
        "random directions."
    )
    remedy = "A few rows make most of the noise, so it is not Gaussian. Larger batches help."
    warn = skewness > _MAX_SKEWNESS or abs(kurtosis) > _MAX_KURTOSIS
    return judge("gaussian_noise", kurtosis, finding, remedy, warn=warn)


def _check_constant(problem: Problem, study: SGDNoise, noise: Tensor, run: Run) -> Check:
    """Check that the noise's trace, on the same rows, stays constant over a short run of SGD."""
    size, rows = study.directions.shape[1], scatter.sample_rows(problem, _CHECKPOINT_ROWS, run)
    pool = scatter.sample_rows(problem, _TRAINING_ROWS, run)
    data = problem.data.with_batches(pool, study.batch_size)
    training = replace(landscape.as_given(problem), data=data)
    descent, point, traces = sgd.MomentumSGD(training, study.momentum), problem.starts, []
    for index in range(1 + _CHECKPOINTS):
        if index:
            point = descent.advance(_CHECKPOINT_STEPS, study.learning_rate, lambda done: None)
        there = replace(problem, starts=point)
        traces.append(scatter.scatter(there, rows, study.directions[:0], run).diagonal.sum().item())
    if not math.isfinite(sum(traces)):
        return Check("constant_noise", math.inf, "fail", "SGD diverged at this learning rate.")
    ratio = max(traces) / max(min(traces), 1e-300) if max(traces) else 1
    steps = _CHECKPOINT_STEPS * _CHECKPOINTS
    finding = f"Over {steps} steps, the noise's trace varied by a factor of {roughly(ratio)}."
    doubts = (
        ["So it is not constant, and nor is the best rate."] if ratio > _MAX_TRACE_RATIO else []
    )
    if size >= problem.rows:
        doubts.append(f"With {size:,} weights and {problem.rows:,} rows it cannot have full rank.")
    elif (rank := int(torch.linalg.matrix_rank(noise, rtol=1e-10, hermitian=True))) < len(noise):
        doubts.append(f"It reaches only {rank} of {len(noise)} directions.")
    return judge("constant_noise", ratio, finding, " ".join(doubts), warn=bool(doubts))


def _check_small_steps(study: SGDNoise) -> Check:
    """Check that the step is a small share of the largest stable one.

    In one direction, the finite step's variance is that of small steps over 1 - share.
    """
    share = study.learning_rate * study.curvatures[0].item() / (2 * (1 + study.momentum))
    finding = f"The step is {share:.2g} of the largest that is stable"
    remedy = "SGD cannot stay at this minimum."
    if share < 1:
        excess = share / (1 - share)
        finding += f", which adds {excess:.0%} to the variance in the stiffest direction"
        remedy = "Continuous time is a poor guide."
    warn = share > _MAX_SHARE_OF_STABLE_STEP
    return judge("small_steps", share, f"{finding}.", remedy, warn=warn, fail=share >= 1)


def _check_quadratic(problem: Problem, study: SGDNoise, smallest: float) -> Check:
    """Check that the loss rises as a parabola does, 3 sd out along the leading directions."""
    centre, curvatures = problem.starts.weights[0], study.curvatures[:3]
    # No nearer than the posterior's sd, so that the rise is not lost in rounding.
    reach = 3 * study.continuous.diagonal()[:3].maximum(1 / (problem.rows * curvatures)).sqrt()
    steps = reach[:, None].to(centre) * study.directions[:3]
    points = [centre, *(centre + steps), *(centre - steps)]
    loss = landscape.losses(problem, points, lambda done: None) / problem.rows
    rise = loss[1:].view(2, -1).mean(0) - loss[0]
    miss = (rise / (curvatures * reach.square() / 2) - 1).abs().max().nan_to_num(math.inf).item()
    largest = curvatures[0].item()
    doubts = ["It is not quadratic where SGD goes."] if miss > _MAX_PARABOLA_ERROR else []
    if smallest < scatter.FLAT * largest:
        shape = "curves downward" if smallest < -scatter.FLAT * largest else "is flat"
        doubts.append(f"It {shape} in some directions, along which SGD drifts away.")
    finding = f"The loss's curvatures run from {smallest:.3g} to {largest:.3g}"
    finding += f", and it rises within {miss:.0%} of a parabola."
    return judge("quadratic_loss", miss, finding, " ".join(doubts), warn=bool(doubts))
