"""This module works out the report's pictures of counts, of grades and of censored times."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dubito.posterior import Posterior
from dubito.tables.encoding import CountOutcome, GradeOutcome, NumberOutcome
from dubito.tables.posterior import TablePosterior

#: A survival curve has so many points, and a picture of counts at most so many bars.
_POINTS, _BARS = 40, 14
_RISK_GROUPS = 3


def grid_for(posterior: Posterior) -> Tensor | None:
    """Return the values at which the picture needs each row's CDF, or None if there is none."""
    if not isinstance(posterior, TablePosterior):
        return None
    outcome = posterior.encoding.outcome
    if isinstance(outcome, GradeOutcome):
        return torch.tensor(outcome.grades, dtype=torch.float64)
    if isinstance(outcome, CountOutcome):
        low, high = outcome.extremes
        return (torch.from_numpy(np.geomspace(low + 1, high + 1, _BARS)).round() - 1).unique()
    if isinstance(outcome, NumberOutcome) and posterior.encoding.event is not None:
        return torch.linspace(*outcome.extremes, _POINTS, dtype=torch.float64)
    return None


def frequencies(columns: Mapping[str, Tensor], grid: Tensor) -> tuple[list[str], Tensor, Tensor]:
    """Return the names of stretches of values, and how many rows each has and should have."""
    cumulative = (columns["truth"][:, None] <= grid).sum(0).double(), columns["cdfs"].sum(0)
    ends = grid.new_zeros(1), grid.new_tensor([len(columns["truth"])])
    observed, expected = (t[:-1].diff(prepend=ends[0], append=ends[1]) for t in cumulative)
    starts = torch.cat([grid[:1], grid[:-1] + min(1, grid.diff().min().item())]).tolist()
    names = [
        f"{b:g}" if a >= b else f"{a:g}–{b:g}" for a, b in zip(starts, grid.tolist(), strict=True)
    ]
    if expected[-1] > columns["cdfs"].sum(0).diff()[-1] + 1e-6:
        names[-1] = f"{starts[-1]:g}+"
    return names, observed, expected


def survival(columns: Mapping[str, Tensor], grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the observed and the predicted share beyond each time, `(groups, times)` each."""
    groups = (
        columns["median"]
        .argsort(stable=True)
        .tensor_split(min(_RISK_GROUPS, len(columns["median"])))
    )
    observed = [kaplan_meier(columns["truth"][g], columns["censored"][g], grid) for g in groups]
    return torch.stack(observed), torch.stack([1 - columns["cdfs"][g].mean(0) for g in groups])


def kaplan_meier(times: Tensor, censored: Tensor, grid: Tensor) -> Tensor:
    """Return the product-limit estimate of the share beyond each point of the grid.

    It is NaN after the last time, where the rows say nothing.
    """
    distinct, codes, counts = times.unique(return_inverse=True, return_counts=True)
    at_risk = counts.flip(0).cumsum(0).flip(0)
    shares = (1 - codes.bincount((~censored).double()) / at_risk).cumprod(0)
    shares = torch.cat([shares.new_ones(1), shares])[torch.searchsorted(distinct, grid, right=True)]
    return shares.where(grid <= distinct[-1], torch.nan)
