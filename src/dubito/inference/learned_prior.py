"""Normal priors that are fitted to weights, one for each tensor."""

import glob

from torch import Tensor

from dubito.network.layout import Layout
from dubito.priors import Normal, Prior

#: Smaller tensors share one prior, since a prior fitted to a few numbers collapses onto them.
_OWN = 32


def as_wide_as(layout: Layout, weights: Tensor, *, centred: bool = True) -> dict[str, Prior]:
    """The likeliest for these draws `(S, D)` (Graves 2011); if centred, among those around 0."""
    parts = {
        name: weights[:, place] for name, place in layout.slices.items() if place.stop > place.start
    }
    small = [part for part in parts.values() if part.shape[1] < _OWN]
    pooled = sum(part.square().sum().item() for part in small) / max(
        1, sum(p.numel() for p in small)
    )
    # A tensor of zeros, such as a bias that was never trained, must still be free to move.
    least = 1e-2 * weights.square().mean().item() or 1.0
    priors: dict[str, Prior] = {}
    for name, part in parts.items():
        mean = 0.0 if centred or part.shape[1] < _OWN else part.mean().item()
        variance = pooled if part.shape[1] < _OWN else (part - mean).square().mean().item()
        priors[glob.escape(name)] = Normal(precision=1 / max(variance, least), mean=mean)
    return priors
