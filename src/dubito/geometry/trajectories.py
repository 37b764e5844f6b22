"""This module finds the directions in which SGD moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dubito.algorithms.moments import IterateMoments
from dubito.errors import InputError
from dubito.fitting import posed
from dubito.geometry import landscape
from dubito.inference import Problem
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.swag import sgd
from dubito.network import Output
from dubito.plots import style
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import real_number, whole_number


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A trajectory describes how SGD's iterates spread.

    Attributes:
        eigenvalues: Of the last deviations' second moment, falling.
        learning_rate: None where the snapshots were given.
    """

    eigenvalues: Tensor
    snapshots: int
    learning_rate: float | None

    @property
    def explained(self) -> Tensor:
        """Return each direction's share of the variance."""
        return self.eigenvalues / self.eigenvalues.sum()

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the share of the variance in each direction."""
        from matplotlib.ticker import MaxNLocator

        title = f"Deviations from the running mean of {self.snapshots} snapshots"
        ax = style.axis(ax, "Direction", "Share of the variance (%)", title)
        number, shares = torch.arange(1, len(self.eigenvalues) + 1), 100 * self.explained
        ax.bar(number.tolist(), shares.tolist(), color=style.GREY, label="this direction")
        ax.plot(number, shares.cumsum(0), label="up to this one", **style.line(0, marked=True))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        return style.legend(ax, loc="center right")


def trajectory(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    prior: PriorChoice | None = None,
    rank: int = 20,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Trajectory:
    """Return the spectrum of SGD's last `rank` deviations from its running mean.

    These are the deviations that `SWAG` keeps (Maddox et al. 2019,
    https://arxiv.org/abs/1902.02476).

    Args:
        model: A model from which SGD goes on, or a list of snapshots from your own training.
        epochs, learning_rate: As for `SWAG`.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> models = [nn.Linear(1, 1) for _ in range(5)]
    >>> result = trajectory(models, (x, y), likelihood="gaussian")
    >>> result.snapshots, round(result.explained.sum().item(), 3)
    (5, 1.0)
    """
    rank = whole_number("rank", rank, at_least=2)
    epochs = None if epochs is None else whole_number("epochs", epochs, at_least=2)
    if learning_rate is not None:
        learning_rate = real_number("learning_rate", learning_rate, above=0)
    options = {"prior": prior, "batch_size": batch_size, "output": output}
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, **options) as problem:
        moments, rate = snapshots(problem, run, rank, epochs, learning_rate)
    return Trajectory(moments.principal()[0], moments.count, rate)


def snapshots(
    problem: Problem, run: Run, rank: int = 20, epochs: int | None = None, rate: float | None = None
) -> tuple[IterateMoments, float | None]:
    """Return the moments of the iterates, and the learning rate if SGD had to be run for them."""
    if len(problem.starts) == 1:
        problem = landscape.as_given(problem)
        moments, rate = sgd.trajectory(problem, run, rank, epochs=epochs, learning_rate=rate)
    else:
        moments, rate = IterateMoments.empty(problem.starts.weights[0], rank), None
        for weights in problem.starts.weights:
            moments.add(weights)
    if not moments.squares.any():
        raise InputError("the weights are the same in every snapshot, so there is no trajectory.")
    return moments, rate
