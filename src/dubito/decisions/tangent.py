"""A search must not believe the long tail of a skewed target that few runs have shown.

Under that tail the least known place always looks best, and the search never settles.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dubito.distributions import AsinhTransform
from dubito.likelihoods import Heteroscedastic
from dubito.posterior import Posterior
from dubito.predictive import Predictive


def without_long_tail(posterior: Posterior, sign: int) -> Posterior:
    """Return a posterior whose target's transform, if any, is a straight line in each row."""
    if (unskewed := posterior.unskewed()) is None or posterior.target_range is None:
        return posterior
    latent, transform = unskewed
    best = torch.tensor(posterior.target_range[sign > 0], dtype=torch.float64)
    tangent: Any = _Tangent(transform, transform.forward(best).item())
    return replace(latent, adjustments=(*latent.adjustments, tangent))


@dataclass(frozen=True)
class _Tangent:
    """This maps transformed predictions back by the transform's tangent, which keeps them Gaussian.

    It is the flatter of two: that at a row's own prediction, and that at the `best` result so far.
    """

    transform: AsinhTransform
    best: float

    def __call__(self, p: Predictive) -> Predictive:
        point = p.mean.where(p.mean.abs() < abs(self.best), self.best)
        value = self.transform.inverse(point)
        log_stretch = -self.transform.log_jacobian(value)
        means = value + log_stretch.exp() * (p.per_draw() - point)
        log_sds = (log_stretch + p.aleatoric.log() / 2).expand_as(means)
        return Predictive(torch.stack([means, log_sds], dim=-1), Heteroscedastic())
