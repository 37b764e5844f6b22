"""This module takes the loss along eigenvectors, with the region that a posterior covers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dubito.errors import InputError
from dubito.fitting import posed
from dubito.geometry import landscape, projection, trajectories
from dubito.inference import Problem
from dubito.likelihoods import LikelihoodChoice
from dubito.network import Output
from dubito.plots import style
from dubito.posterior import Posterior
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import real_number, whole_number

Along = Literal["hessian", "ggn", "trajectory"]
_MATRIX_NAMES = landscape.MATRIX_NAMES | {"trajectory": "SGD trajectory"}
_DISTANCE = "distance in weight space"
#: The default reach in standard deviations, which leaves a margin around the 3σ region.
_REACH = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class _Section:
    """A section holds what `Slices` and `Surface` share."""

    along: str
    _loss_name: str = field(repr=False)
    directions: tuple[int, ...]
    eigenvalues: Tensor
    region: str
    mean: Tensor = field(repr=False)
    covariance: Tensor = field(repr=False)
    offsets: Tensor = field(repr=False)
    loss: Tensor = field(repr=False)

    def _name(self, index: int) -> str:
        return f"eigenvector {self.directions[index]} (eigenvalue {self.eigenvalues[index]:.3g})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Slices(_Section):
    """Slices hold the loss on lines through a centre.

    Attributes:
        loss: `(directions, points)`.
        offsets: The distances from the centre at which it was taken.
        eigenvalues: Of the directions.
        mean: The mean of the posterior that is shown, along the directions.
        covariance: Its covariance along them.
    """

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw a line for each direction."""
        title = f"Along eigenvectors of the {_MATRIX_NAMES[self.along]}"
        x_label, y_label = f"Distance (σ of {self.region})", f"Rise in {self._loss_name} (nats)"
        ax = style.axis(ax, x_label, y_label, title)
        sd = self.covariance.diagonal().sqrt()
        for index, offsets in enumerate(self.offsets):
            unit = sd[index] if sd[index] > 0 else offsets[-1] / _REACH
            label = f"{self._name(index)}, σ = {unit:.2g}"
            rise = self.loss[index] - self.loss[index, len(offsets) // 2]
            ax.plot((offsets - self.mean[index]) / unit, rise, label=label, **style.line(index))
        ax.axvspan(-3, 3, color=style.GREY, alpha=0.15, label="±3σ")
        return style.legend(ax)


@dataclass(frozen=True, eq=False, kw_only=True)
class Surface(_Section):
    """A surface holds the loss on a plane, with the same attributes as `Slices`.

    Here `loss[i, j]` is at `offsets[0, i]` and `offsets[1, j]`.
    """

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the contours of the loss, with the 3σ region."""
        names = [f"Along {self._name(index)}\n({_DISTANCE})" for index in range(2)]
        ax = style.axis(ax, names[0], names[1], f"Eigenvectors of the {_MATRIX_NAMES[self.along]}")
        x, y = self.offsets
        style.contours(ax, x, y, self.loss - self.loss.min(), f"Rise in {self._loss_name} (nats)")
        style.ellipse(ax, self.mean, self.covariance, f"3σ of {self.region}", 0)
        ax.plot(0, 0, "+", color=style.INK, markersize=10, label="centre")
        return style.legend(ax, loc="upper right")


def slices(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    along: Along = "hessian",
    directions: Sequence[int] | None = None,
    posterior: Posterior | None = None,
    prior: PriorChoice | None = None,
    points: int = 41,
    reach: float | None = None,
    steps: int = 50,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Slices:
    """Take the loss on lines through the model's weights, or through the mean of its trajectory.

    Each line is L(θ + t v), where L is the summed NLL and v a unit eigenvector (Maddox et al. 2019,
    https://arxiv.org/abs/1902.02476).

    Args:
        model: For a trajectory, this may be a list of snapshots.
        along: Whose eigenvectors to follow.
        directions: Which, from 0 for the largest eigenvalue; -1 is the smallest. None takes
            the first three.
        posterior: Whose 3σ region is shown. None means Laplace's, or for a trajectory SWAG's.
        prior: Added to the loss.
        points: In each direction. Each takes a pass over the data, and one more for BatchNorm.
        reach: The distance to each side. None goes somewhat beyond the 3σ region.
        steps: Of Lanczos's method.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> slices(nn.Linear(1, 1), (x, y), likelihood="gaussian", points=5).loss.shape
    torch.Size([2, 5])
    """
    request = _Request(along, _listed(directions), posterior, points, reach, steps)
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, prior=prior, output=output) as problem:
        centre, vectors, fields = request.locate(problem, run)
        lines = zip(vectors, fields["offsets"].tolist(), strict=True)
        with run.stage("Loss", fields["offsets"].numel()) as bar:
            weights = (centre + t * vector for vector, offsets in lines for t in offsets)
            return Slices(**fields, loss=landscape.losses(problem, weights, bar).view(-1, points))


def surface(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    along: Along = "hessian",
    directions: Sequence[int] = (0, 1),
    posterior: Posterior | None = None,
    prior: PriorChoice | None = None,
    points: int = 21,
    reach: float | None = None,
    steps: int = 50,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Surface:
    """Take the loss L(θ + s u + t v) on the plane of two eigenvectors u and v.

    The arguments are those of `slices`.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> surface(nn.Linear(1, 1), (x, y), likelihood="gaussian", points=5).loss.shape
    torch.Size([5, 5])
    """
    request = _Request(along, _listed(directions), posterior, points, reach, steps)
    if len(request.directions) != 2:
        raise InputError(f"a surface has two directions, and {len(request.directions)} were given.")
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, prior=prior, output=output) as problem:
        centre, vectors, fields = request.locate(problem, run)
        grid = torch.cartesian_prod(*fields["offsets"]).to(centre)
        with run.stage("Loss", len(grid)) as bar:
            loss = landscape.losses(problem, (centre + pair @ vectors for pair in grid), bar)
    return Surface(**fields, loss=loss.view(points, points))


@dataclass(frozen=True)
class _Request:
    """A request holds the checked arguments that `slices` and `surface` share."""

    along: Along
    directions: tuple[int, ...]
    posterior: Posterior | None
    points: int
    reach: float | None
    steps: int

    def __post_init__(self) -> None:
        if self.along not in _MATRIX_NAMES:
            raise InputError(f"along is {self.along!r}. Choose from {tuple(_MATRIX_NAMES)}.")
        whole_number("points", self.points, at_least=3)
        whole_number("steps", self.steps, at_least=2)
        for index in self.directions:
            whole_number("a direction", index, at_least=-self.steps)
        if self.reach is not None:
            real_number("reach", self.reach, above=0)

    def locate(self, problem: Problem, run: Run) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Return the centre `(D,)`, the directions `(k, D)`, and all fields but the loss."""
        if (posterior := self.posterior) is not None:
            posterior = projection.require_network(posterior, problem.network)
        if self.along == "trajectory":
            moments, _ = trajectories.snapshots(problem, run)
            centre, (values, axes) = moments.mean, moments.principal()
            index = self._index(len(values))
            vectors = torch.nn.functional.normalize(axes[index], dim=1, eps=1e-30)
            region = "SWAG"
            mean, covariance = projection.of_gaussian(moments.gaussian(0.5), centre, vectors)
        else:
            landscape.require_one(problem)
            values, vectors_at = landscape.eigenpairs(problem, self.along, self.steps, run)
            index, is_exact = self._index(len(values)), len(values) == problem.network.layout.size
            depth = index.minimum(len(values) - 1 - index)
            if not is_exact and (depth > max(2, self.steps // 8)).any():
                raise InputError("Lanczos finds the eigenvectors at the ends first. Raise steps.")
            centre, vectors, region = problem.starts.weights[0], vectors_at(index), "Laplace"
            # Without a prior, or at a saddle, a direction's width is that of the default prior.
            precision = values[index].clamp_min(0) + (problem.prior is None)
            mean, covariance = 0 * precision, (1 / precision.where(precision > 0, 1)).diag()
        default_sd = covariance.diagonal().sqrt()
        if posterior:
            region = type(posterior.method).__name__
            mean, covariance = projection.moments(posterior, centre, vectors)
        sd = covariance.diagonal().sqrt()
        reach = mean.abs() + _REACH * sd.where(sd > 0, default_sd)
        reach = reach if self.reach is None else torch.full_like(reach, self.reach)
        fields = {
            "along": self.along,
            "_loss_name": landscape.loss_name(problem),
            "directions": self.directions or tuple(index.tolist()),
            "eigenvalues": values[index],
            "region": region,
            "mean": mean,
            "covariance": covariance,
            "offsets": reach[:, None] * torch.linspace(-1, 1, self.points, dtype=torch.float64),
        }
        return centre, vectors, fields

    def _index(self, count: int) -> Tensor:
        """Return the positions of the chosen directions among `count` eigenvectors."""
        if not all(-count <= index < count for index in self.directions):
            raise InputError(
                f"directions is {self.directions}, but there are {count} eigenvectors, from 0."
            )
        index = torch.tensor(self.directions or range(min(3, count))) % count
        if len(index.unique()) < len(index):
            raise InputError(f"directions is {self.directions}. Name different eigenvectors.")
        return index


def _listed(directions: Any) -> tuple[int, ...]:
    """Return the directions as a tuple, which is empty for the default."""
    if directions is None:
        return ()
    return tuple(directions) if isinstance(directions, Iterable) else (directions,)
