"""This module shows what is gained by leaving the least certain cases to a person."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dubito.plots import style
from dubito.posterior import Posterior, with_data
from dubito.predictive import scores
from dubito.settings import real_number


@dataclass(frozen=True, eq=False)
class Deferral:
    """A deferral curve shows the error that is left when the least certain cases go to a person.

    Attributes:
        risk: The mean loss of the most certain cases, at each share in `coverage`: the share of
            wrong labels, or the squared error. Tied cases share their losses.
        threshold: The uncertainty, as entropy or variance, up to which cases are then kept.
        aurc: The mean of the risks.
        coverage: Shares of the cases that are kept, rising to 1.
    """

    aurc: float
    _loss: str
    coverage: Tensor = field(repr=False)
    risk: Tensor = field(repr=False)
    threshold: Tensor = field(repr=False)

    def threshold_for(self, risk: float) -> tuple[float, float]:
        """Return the highest uncertainty that keeps within `risk`, and the share of cases kept."""
        ends = torch.cat([self.threshold.diff() > 0, torch.tensor([True])])
        within = (ends & (self.risk <= real_number("risk", risk))).nonzero()[:, 0]
        if not len(within):
            return -math.inf, 0.0
        return self.threshold[within[-1]].item(), self.coverage[within[-1]].item()

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Plot risk against coverage."""
        ax = style.axis(ax, "Share of cases that the model keeps", f"Risk ({self._loss})")
        ax.plot(self.coverage, self.risk, label="deferring the least certain", **style.line(0))
        ax.axhline(self.risk[-1].item(), label="deferring at random", **style.line(1))
        return style.legend(ax)


def deferral(posterior: Posterior, data: Any) -> Deferral:
    """Return the curve of risk against coverage, on data in any form that `evaluate` takes.

    The risk at coverage k/n is the mean loss of the k most certain of n cases (Geifman et al. 2019,
    https://arxiv.org/abs/1805.08206).

    >>> x = torch.linspace(-1, 1, 50)
    >>> posterior = db.exact.linear_regression(x, 2 * x + 0.5 * torch.randn(50))
    >>> db.decisions.deferral(posterior, (x, 2 * x + 0.5 * torch.randn(50))).risk.shape
    torch.Size([50])
    """
    posterior, data = with_data(posterior, data, "deferral")
    values = scores.pointwise(posterior.predictions(data), with_uncertainty=True)
    if "correct" in values:
        return _risk_curve(values["uncertainty"], 1 - values["correct"], "share of wrong labels")
    return _risk_curve(values["uncertainty"], values["squared_error"], "mean squared error")


def _risk_curve(uncertainty: Tensor, losses: Tensor, loss: str) -> Deferral:
    """Return the running mean of the losses in order of uncertainty. Ties share their losses."""
    distinct, groups, counts = uncertainty.unique(return_inverse=True, return_counts=True)
    tied_losses = (groups.bincount(losses) / counts).repeat_interleave(counts)
    sizes = torch.arange(1, len(losses) + 1, dtype=torch.float64)
    risk = tied_losses.cumsum(0) / sizes
    threshold = distinct.repeat_interleave(counts)
    return Deferral(risk.mean().item(), loss, sizes / len(sizes), risk, threshold)
