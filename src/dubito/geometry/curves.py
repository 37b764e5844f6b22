"""This module finds a path of low loss between two trained models."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.errors import InputError
from dubito.fitting import posed
from dubito.geometry import landscape
from dubito.inference import Problem, recompute_batch_norm
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.subspace import curves
from dubito.network import Output
from dubito.plots import style
from dubito.priors import PriorChoice
from dubito.runtime import Run, seeded
from dubito.settings import real_number, whole_number


@dataclass(frozen=True, eq=False)
class Curve:
    """A curve is a path of low loss between two models.

    Attributes:
        barrier: The highest loss on the way, above that of the worse end.
        line_barrier: The same on the straight line.
        t: Places on the way, from 0 to 1.
        loss: The NLL per row at each.
        line_loss: The same on the straight line.
    """

    barrier: float
    line_barrier: float
    t: Tensor = field(repr=False)
    loss: Tensor = field(repr=False)
    line_loss: Tensor = field(repr=False)
    _path: curves.Bezier = field(repr=False)
    _problem: Problem = field(repr=False)

    def state_dict(self, t: float) -> dict[str, Tensor]:
        """Return the model at `t`, from 0 to 1. BatchNorm statistics take a pass over the data."""
        problem, weights = self._problem, self._path(real_number("t", t))
        with seeded(0, weights.device):
            point = recompute_batch_norm(problem, problem.starts.at(weights[None]), Run())
        return problem.network.state_dict(weights, point.buffers_of(0))

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the loss on the curve and on the straight line."""
        x_label = "From the first model (0) to the second (1)"
        ax = style.axis(ax, x_label, "Training NLL (nats per row)")
        ax.plot(self.t, self.loss, label="the curve", **style.line(0, marked=True))
        ax.plot(self.t, self.line_loss, label="the straight line", **style.line(1, marked=True))
        return style.legend(ax)


def curve(
    models: Sequence[nn.Module],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    prior: PriorChoice | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    points: int = 21,
    batch_size: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Curve:
    """Train the bend of a quadratic Bézier curve between two models, whose ends stay fixed.

    The curve is θ(t) = (1 - t)² θ₀ + 2t(1 - t) b + t² θ₁, and its bend b minimises the mean loss
    over t (Garipov et al. 2018, https://arxiv.org/abs/1802.10026).

    Args:
        models: Two trained models of one architecture.
        prior: A normal one acts as weight decay along the curve.
        epochs, learning_rate: As for `MAP`.
        points: The number of places at which the loss is then taken.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    >>> curve(models, (x, y), likelihood="gaussian", epochs=20, points=5).loss.shape
    torch.Size([5])
    """
    if not isinstance(models, list | tuple) or len(models) != 2:
        raise InputError("a curve joins two models. Give them as a list: [first, second].")
    t = torch.linspace(0, 1, whole_number("points", points, at_least=3), dtype=torch.float64)
    epochs = None if epochs is None else whole_number("epochs", epochs, at_least=1)
    if learning_rate is not None:
        learning_rate = real_number("learning_rate", learning_rate, above=0)
    options = {"prior": prior, "batch_size": batch_size, "output": output}
    run = Run.start(seed, None, progress)
    with posed(models, data, likelihood, run, **options) as problem:
        problem = problem.with_fixed_noise()
        training = landscape.as_given(problem)
        path = curves.connect(training, run, epochs=epochs, learning_rate=learning_rate)
        problem = replace(problem, prior=None, starts=problem.starts[:1])
        with run.stage("Loss", 2 * points) as bar:
            bent = landscape.losses(problem, map(path, t.tolist()), bar) / problem.rows
            line = (path.first.lerp(path.second, share) for share in t.tolist())
            straight = landscape.losses(problem, line, bar) / problem.rows

    ends = bent[[0, -1]].max()
    barrier, line_barrier = (bent.max() - ends).item(), (straight.max() - ends).item()
    return Curve(barrier, line_barrier, t, bent, straight, path, problem)
