"""This module judges which of very many inputs bear on the target, alone or in pairs."""

import math

import torch
from torch import Tensor

#: However many columns there are, a unit's input varies no more than with so many under N(0, 1).
INPUT_VARIANCE = 16
#: A higher rate finds more of the weak inputs, and lets in more noise.
_FALSE_DISCOVERY_RATE = 0.1
#: The share of the prior's variance that is left to inputs that show nothing by themselves.
_UNSELECTED_SHARE = 0.1
#: From so many of those on, they are left out.
_MAX_UNSELECTED = 200
#: Pairs are sought among as many inputs as so many multiplications pay for, and so many classes.
_PAIR_WORK, _PAIR_CLASSES = 1e10, 3


def scales(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return a factor of at most 1 for each input. Their squares sum to `INPUT_VARIANCE` or less.

    Each column of `inputs`, shape `(rows, width)`, is tested for a linear and for a quadratic link
    with the target, and for its best product with another. The least p-value is tripled. The
    columns that pass at the false discovery rate
    (Benjamini & Hochberg 1995, https://doi.org/10.1111/j.2517-6161.1995.tb02031.x)
    share most of the variance.
    """
    if targets.is_floating_point():
        ranks = torch.searchsorted(targets.sort().values, targets.contiguous()).float()
        columns = ranks[:, None]
    else:
        columns = (targets[:, None] == targets.bincount().argsort(descending=True)[:20]).float()
        columns = columns[:, : max(1, int(columns.any(0).sum()) - 1)]
    # Orthonormal columns on both sides make the summed squares chi-squared where nothing is linked.
    columns = torch.linalg.qr(columns - columns.mean(0)).Q
    linear = _normalised(inputs)
    quadratic = inputs.clamp(-3, 3).square()
    quadratic = _normalised(quadratic - linear * (linear * quadratic).sum(0))
    log_p_values = []
    for basis in (linear, quadratic):
        statistic = len(inputs) * (columns.T @ basis).square().sum(0)
        halves = statistic.double().new_tensor(columns.shape[1] / 2), statistic.double() / 2
        log_p_values.append(torch.special.gammaincc(*halves).log())
    alone = torch.stack(log_p_values).amin(0)
    log_p = alone.minimum(_in_pairs(linear, columns, alone)).clamp_min(-500) + math.log(3)
    ordered = log_p.sort().values
    thresholds = _FALSE_DISCOVERY_RATE * torch.arange(1, len(ordered) + 1) / len(ordered)
    if not (passed := ordered.exp() <= thresholds).any():
        return torch.full((len(ordered),), min(1, INPUT_VARIANCE / len(ordered)) ** 0.5)
    chosen = log_p <= ordered[passed][-1]
    strength, unselected = (-log_p).clamp_min(0).sqrt() * chosen, int((~chosen).sum())
    shares = (1 - _UNSELECTED_SHARE) * strength / strength.sum()
    shares[~chosen] = _UNSELECTED_SHARE / max(1, unselected) if unselected < _MAX_UNSELECTED else 0
    return (INPUT_VARIANCE * shares).clamp_max(1).sqrt().float()


def _in_pairs(inputs: Tensor, targets: Tensor, alone: Tensor) -> Tensor:
    """Return the log p-value of each normalised input's best product, allowing for their number."""
    targets = targets[:, :_PAIR_CLASSES]
    count = int(math.sqrt(_PAIR_WORK / targets.numel()))
    tried, best = alone.argsort()[:count], torch.zeros(min(count, inputs.shape[1]))
    columns = inputs[:, tried] * math.sqrt(len(inputs))
    for target in targets.T:
        weighted = columns * target[:, None]
        # Each sum is measured against its own terms, so that rare values cannot make it large.
        squares = (weighted.T @ columns).square() / (weighted.square().T @ columns.square() + 1e-9)
        best = best.maximum(squares.fill_diagonal_(0).amax(1))
    log_p = torch.special.log_ndtr(-best.double().sqrt()) + math.log(
        2 * targets.shape[1] * len(tried)
    )
    return torch.zeros_like(alone).index_copy(0, tried, log_p.to(alone))


def _normalised(columns: Tensor) -> Tensor:
    """Centre each column and scale it to length 1. A constant column becomes 0."""
    centred = columns - columns.mean(0)
    lengths = centred.norm(dim=0)
    return centred / lengths.where(lengths > 1e-3, torch.inf)
