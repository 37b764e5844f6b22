"""R-hat and the effective sample size are computed here for many series at once.

Both are the rank-normalised forms of Vehtari et al. (2021, https://arxiv.org/abs/1903.08008).
"""

import math

import torch
from torch import Tensor


def r_hat(series: Tensor, parts: int) -> Tensor:
    """Return the R-hat between so many equal parts of each series, which lies on the last axis."""
    scores = _normal_scores(series, parts)
    length = scores.shape[-1]
    return (scores.mean(-1).var(-1) / scores.var(-1).mean(-1) + (length - 1) / length).sqrt()


def effective_size(series: Tensor) -> Tensor:
    """Return the bulk effective sample size of each series, from its two halves.

    The autocorrelations are summed in pairs, for as long as those are positive and without letting
    them rise (Geyer 1992, https://doi.org/10.1214/ss/1177011137).
    """
    scores = _normal_scores(series, 2)
    length, means = scores.shape[-1], scores.mean(-1, keepdim=True)
    power = torch.fft.rfft(scores - means, 2 * length).abs().square()
    covariances = torch.fft.irfft(power)[..., :length].mean(-2) / length
    variance = covariances[..., :1]
    correlations = 1 - (variance * length / (length - 1) - covariances) / (variance + means.var(-2))
    correlations[..., 0] = 1
    count = max(0, length - 3) // 2
    pairs = correlations[..., : 2 * count].unflatten(-1, (count, 2)).sum(-1).cummin(-1).values
    # The first correlation that is left out counts once, which steadies antithetic chains.
    following = correlations.gather(-1, 2 * (pairs > 0).sum(-1, keepdim=True))[..., 0]
    time = 2 * pairs.clamp_min(0).sum(-1) - 1 + following.clamp_min(0)
    return 2 * length / time.clamp_min(1 / math.log10(2 * length))


def _normal_scores(series: Tensor, parts: int) -> Tensor:
    """Return the normal quantiles of the values' ranks, as `(..., parts, length)`."""
    series = series[..., series.shape[-1] % parts :].contiguous()
    ordered = series.sort().values
    below, up_to = (torch.searchsorted(ordered, series, right=right) for right in (False, True))
    ranks = (below + up_to + 1).double() / 2
    scores = torch.special.ndtri((ranks - 3 / 8) / (series.shape[-1] + 1 / 4))
    return scores.unflatten(-1, (parts, -1))
