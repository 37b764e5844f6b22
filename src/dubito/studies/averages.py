"""This module averages SGD's iterates, and measures how precise the average is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.checks import Check, judge, warn_about
from dubito.data import Batch
from dubito.errors import FitError
from dubito.fitting import posed
from dubito.geometry import landscape
from dubito.inference import Problem, default_steps
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.swag import sgd
from dubito.network import Output
from dubito.plots import style
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import whole_number
from dubito.studies import noise, scatter

#: Neighbouring blocks may be correlated so much, or by so many standard errors of chance if more.
_MAX_CORRELATION, _MAX_STANDARD_ERRORS = 0.3, 2.5


@dataclass(frozen=True, repr=False, eq=False)
class PolyakAverage:
    """This result holds the average of SGD's iterates, and its precision.

    Matrices are over the trainable parameters, flat and in the model's order.

    Attributes:
        sd: The average's standard error by parameter name, from the means of the blocks.
        sandwich: Its covariance in theory, Ā⁻¹CĀ⁻¹/(steps × batch size), over the directions of
            positive curvature. None beyond 300 weights, and for batches of differing shapes,
            whose rows cannot be mixed.
        checks: Whether the blocks are long enough to be independent.
    """

    _state: dict[str, Tensor]
    sd: dict[str, Tensor]
    sandwich: Tensor | None
    steps: int
    checks: tuple[Check, ...]
    _offsets: Tensor

    def state_dict(self) -> dict[str, Tensor]:
        """Return the model at the average, with BatchNorm statistics recomputed there."""
        return dict(self._state)

    @property
    def covariance(self) -> Tensor:
        """Return the average's covariance `(D, D)`, from the means of the blocks.

        This is the batch-means estimator (Chen et al. 2016, https://arxiv.org/abs/1610.08637).
        """
        blocks = len(self._offsets)
        return noise.dense(self._offsets, torch.eye(blocks).double() / (blocks * (blocks - 1)))

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw how the average settles."""
        title = "Along the direction in which the blocks vary most"
        ax = style.axis(ax, "Steps averaged", "From the final average (units of weight)", title)
        series = _principal_scores(self._offsets)
        counts = torch.arange(1, len(series) + 1)
        steps, band = counts * self.steps / len(series), 2 * (series.std() / counts.sqrt())
        ax.fill_between(steps, -band, band, color=style.GREY, alpha=0.3, label="±2 standard errors")
        ax.plot(steps, series, "x", color=style.ORANGE, label="mean of one block")
        ax.plot(steps, series.cumsum(0) / counts, label="average so far", **style.line(0))
        return style.legend(ax)

    def __repr__(self) -> str:
        return f"The average of {self.steps:,} steps of SGD\n{self.checks[0]}"


def polyak_average(
    model: nn.Module,
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    learning_rate: float,
    batch_size: int | None = None,
    momentum: float = 0.0,
    steps: int | None = None,
    blocks: int = 20,
    prior: PriorChoice | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> PolyakAverage:
    """Run SGD at a constant rate, and return the average of its iterates.

    The average is Σₜ θₜ/steps (Polyak & Juditsky 1992, https://doi.org/10.1137/0330046). Batches
    are drawn independently, for which the data are held in memory.

    Args:
        learning_rate, batch_size, momentum, prior: As for `sgd_noise`.
        steps: How many are averaged, after a tenth as many that are not. None means 2,000 or
            10 epochs.
        blocks: The iterates are cut into so many, whose means give the covariance.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> settings = {"learning_rate": 0.1, "batch_size": 10, "steps": 600}
    >>> average = polyak_average(model, (x, y), likelihood="gaussian", **settings)
    >>> abs(average.state_dict()["weight"].item() - 2) < 0.3, average.covariance.shape
    (True, torch.Size([2, 2]))
    """
    rate, momentum = noise.checked(learning_rate, momentum)
    blocks = whole_number("blocks", blocks, at_least=4)
    steps = None if steps is None else whole_number("steps", steps, at_least=blocks)
    options = {"prior": prior, "batch_size": batch_size, "output": output}
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, **options) as problem:
        scatter.require_rows(problem)
        problem, size = problem.with_fixed_noise(), batch_size or problem.data.first().rows
        length = math.ceil((steps or default_steps(math.ceil(problem.rows / size))) / blocks)
        steps = length * blocks
        batches = _independent_batches(problem, size)
        descent = sgd.MomentumSGD(landscape.as_given(problem), momentum, batches)
        means = problem.starts.weights.new_zeros(blocks, problem.network.layout.size)
        with run.stage("Averaging", steps + steps // 10) as bar:
            descent.advance(steps // 10, rate, bar)
            for mean in means:
                for count in range(1, length + 1):
                    mean.lerp_(descent.advance(1, rate, bar).weights[0], 1 / count)
                if not mean.square().sum().isfinite():
                    raise FitError(f"SGD diverged at a learning rate of {rate:.2g}. Lower it.")
        average = sgd.at(problem, problem.starts.at(means.mean(0, keepdim=True)), run)
        sandwich = _sandwich(replace(problem, starts=average), steps * size, run)
    offsets, sd = means - average.weights, means.std(0) / math.sqrt(blocks)
    warn_about(checks := (_check_independence(offsets),))
    state = problem.network.state_dict(average.weights[0], average.buffers_of(0))
    return PolyakAverage(state, noise.by_name(problem, sd), sandwich, steps, checks, offsets)


def _sandwich(problem: Problem, rows_drawn: int, run: Run) -> Tensor | None:
    """Return Ā⁻¹CĀ⁻¹/rows_drawn, or None for a large network or batches of differing shapes."""
    size = problem.network.layout.size
    if size > scatter.MAX_DENSE_WEIGHTS or len(problem.data.full_batches) != 1:
        return None
    basin, rows = scatter.basin(problem, run), scatter.sample_rows(problem, scatter.MAX_ROWS, run)
    scaled = scatter.scatter(problem, rows, basin.directions, run).projections / basin.curvatures
    return noise.dense(basin.directions, scaled.T @ scaled / len(scaled) / rows_drawn)


def _independent_batches(problem: Problem, size: int) -> Iterator[Batch]:
    """Yield batches drawn with replacement: reshuffling each epoch would make the noise cancel."""
    parts = problem.data.full_batches
    lengths = torch.tensor([float(part.rows) for part in parts])
    while True:
        part = parts[int(torch.multinomial(lengths, 1))]
        yield part.take(torch.randint(part.rows, (size,)))


def _principal_scores(offsets: Tensor) -> Tensor:
    """Return each block's coordinate along the first principal axis of `offsets` `(blocks, D)`."""
    values, vectors = torch.linalg.eigh((offsets @ offsets.T).double().cpu())
    return vectors[:, -1] * values[-1].clamp_min(0).sqrt()


def _check_independence(offsets: Tensor) -> Check:
    """Check the autocorrelation of the blocks' means at a lag of one."""
    lagged = ((offsets[1:] * offsets[:-1]).sum() / offsets.square().sum()).nan_to_num(0).item()
    finding = f"The means of neighbouring blocks are correlated {lagged:.2f}."
    remedy = "So SGD is still drifting or forgets slowly, and the covariance is too small."
    limit = max(_MAX_CORRELATION, _MAX_STANDARD_ERRORS / math.sqrt(len(offsets)))
    return judge("blocks", lagged, finding, f"{remedy} Raise steps.", warn=lagged > limit)
