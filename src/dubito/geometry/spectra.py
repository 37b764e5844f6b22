"""This module estimates the eigenvalues of the loss's curvature."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dubito.curvature.lanczos import lanczos
from dubito.curvature.products import Matrix
from dubito.fitting import posed
from dubito.geometry import landscape
from dubito.inference import Problem
from dubito.likelihoods import LikelihoodChoice
from dubito.network import Output
from dubito.plots import style
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import real_number, whole_number

#: A pass is cheap, and so worth several starts, below so many weights and activations in all rows.
_CHEAP_PASS, _STARTS_IF_CHEAP = 2**23, 4


@dataclass(frozen=True, eq=False)
class Spectrum:
    """A spectrum holds the eigenvalues of a curvature matrix.

    Attributes:
        largest: The greatest eigenvalue.
        smallest: The least, which is negative at a saddle.
        largest_error: A true eigenvalue lies within so much of `largest`.
        smallest_error: The same for `smallest`.
        trace: Estimated from the starts, so it is rough where a few eigenvalues make up most of it.
        values: The density as point masses.
        shares: Their masses, which sum to 1.
    """

    _title: str = field(repr=False)
    largest: float
    smallest: float
    largest_error: float
    smallest_error: float
    trace: float
    values: Tensor = field(repr=False)
    shares: Tensor = field(repr=False)

    def density(self, at: Any, width: float | None = None) -> Tensor:
        """Return the density at the eigenvalues `at`, smoothed by a Gaussian.

        Its sd is `width`, and None means 0.5% of the range.
        """
        width = self._width if width is None else real_number("width", width, above=0)
        offsets = (torch.as_tensor(at, dtype=torch.float64)[..., None] - self.values) / width
        return (-offsets.square() / 2).exp() @ self.shares / (width * math.sqrt(2 * math.pi))

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the density, with its extremes."""
        x_label = "Eigenvalue (nats per squared unit of weight)"
        ax = style.axis(ax, x_label, "Density (log scale)", self._title)
        margin = 8 * self._width
        at = torch.linspace(self.smallest - margin, self.largest + margin, 2000)
        density = self.density(at)
        floor = max(self.density(self.values).min().item() / 30, density.max().item() * 1e-10)
        ax.semilogy(at, density.clamp_min(floor), label="spectral density", **style.line(0))
        ax.axvline(self.largest, label=f"largest: {self.largest:.4g}", **style.line(1))
        ax.axvline(self.smallest, label=f"smallest: {self.smallest:.4g}", **style.line(3))
        ax.set_ylim(bottom=floor * 1.01)
        return style.legend(ax, loc="upper center")

    @property
    def _width(self) -> float:
        return 0.005 * max(self.largest - self.smallest, 0.1 * abs(self.largest), 1e-30)


def spectrum(
    model: nn.Module,
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    curvature: Matrix = "hessian",
    prior: PriorChoice | None = None,
    per_row: bool = False,
    steps: int = 100,
    starts: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Spectrum:
    """Estimate the eigenvalues of the summed NLL's curvature, by Lanczos's method.

    The density Σᵢ δ(λ - λᵢ)/D of the D eigenvalues comes from stochastic Lanczos quadrature
    (Ghorbani et al. 2019, https://arxiv.org/abs/1901.10159). It is exact for up to `steps` weights.

    Args:
        curvature: "hessian", or "ggn", which is the Fisher matrix and is never negative.
        prior: Its curvature is added.
        per_row: Of the mean loss, which is what an optimiser sees.
        steps: Each is one pass over the data.
        starts: Random starts, over which the density is averaged. None means 4 where a pass is
            cheap, and otherwise 1.

    >>> x = torch.tensor([[-1.0], [0.0], [1.0], [2.0], [3.0]])
    >>> from dubito.likelihoods import Gaussian
    >>> result = spectrum(nn.Linear(1, 1), (x, x), likelihood=Gaussian(noise_sd=0.5))
    >>> f"{result.largest:.3f} {result.smallest:.3f}"
    '68.284 11.716'
    """
    steps = whole_number("steps", steps, at_least=2)
    starts = None if starts is None else whole_number("starts", starts, at_least=1)
    run = Run.start(seed, None, progress)
    with posed(model, data, likelihood, run, prior=prior, output=output) as problem:
        landscape.require_one(problem)
        values, errors, shares = _eigenvalues(problem, curvature, steps, starts, run)
    if curvature == "ggn" and prior is None:
        values = values.clamp_min(0)  # Only rounding makes one negative.
    if per_row:
        values, errors = values / problem.rows, errors / problem.rows
    name = landscape.loss_name(problem) + (", per row" if per_row else "")
    order = values.argsort()
    values, errors, shares = values[order], errors[order], shares[order]
    title = f"{landscape.MATRIX_NAMES[curvature]} of the {name}"
    extremes = values[-1].item(), values[0].item(), errors[-1].item(), errors[0].item()
    trace = problem.network.layout.size * (shares @ values).item()
    return Spectrum(title, *extremes, trace, values, shares)


def _eigenvalues(
    problem: Problem, curvature: Matrix, steps: int, starts: int | None, run: Run
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Ritz values, the bounds on their errors, and their masses in the density."""
    weights, product = problem.starts.weights[0], landscape.products(problem, curvature)
    if len(weights) <= steps:
        with run.stage("Curvature", len(weights)) as progress:
            values = torch.linalg.eigvalsh(product.dense(progress)).cpu()
        return values, torch.zeros_like(values), torch.full_like(values, 1 / len(values))
    first = problem.sample[0]
    work = problem.rows * (len(weights) + problem.network.activations(first.inputs) / first.rows)
    starts = starts or (_STARTS_IF_CHEAP if work < _CHEAP_PASS else 1)
    probes = (landscape.random_direction(weights, run.child("start", i)) for i in range(starts))
    with run.stage("Lanczos", starts * steps) as progress:
        results = [lanczos(product, probe, steps, progress) for probe in probes]
    values = torch.cat([ritz.values for ritz in results])
    errors = torch.cat([ritz.residuals for ritz in results])
    return values, errors, torch.cat([ritz.shares for ritz in results]) / starts
