"""Turns any curvature that is a sum of outer products into a sum over gradients.

Each function returns columns `(rows, K)` that depend on the outputs. The curvature is the sum,
over rows and columns, of each entry's gradient times its transpose.
"""

import math

import torch
from torch import Tensor, distributions

from dubito.likelihoods import Likelihood

#: Up to this many columns a row are all followed back, and more are sampled.
FEW_OUTPUTS = 16


def fisher(
    likelihood: Likelihood, outputs: Tensor, targets: Tensor, log_noise: Tensor
) -> tuple[Tensor, bool]:
    """The GGN: the law's parameters, in coordinates where its Fisher matrix is the identity.

    Also says whether that is exact. For an unknown law it is the score at a simulated target.
    """
    law = likelihood.distribution_given(outputs[None], log_noise)
    observed = likelihood.observed(likelihood.align(law, targets))
    parts = _whitened(law)
    exact = parts is not None
    stacked = law.log_prob(law.sample())[..., None] if parts is None else parts
    return (stacked * observed[..., None])[0].reshape(len(outputs), -1), exact


def empirical(
    likelihood: Likelihood, outputs: Tensor, targets: Tensor, log_noise: Tensor
) -> tuple[Tensor, bool]:
    """The empirical Fisher: each row's log-likelihood at its real target."""
    terms = likelihood.log_prob(outputs[None], targets, log_noise)
    return terms.reshape(len(outputs), -1).sum(1, keepdim=True), True


def sketched(columns: Tensor, count: int) -> Tensor:
    """Fewer columns with the same curvature on average. Random signs vary less than labels."""
    return torch.stack([(columns * signs(columns)).sum(1) for _ in range(count)], 1) / math.sqrt(
        count
    )


def signs(like: Tensor) -> Tensor:
    return torch.empty_like(like).bernoulli_().mul_(2).sub_(1)


def _whitened(law: distributions.Distribution) -> Tensor | None:
    if isinstance(law, distributions.Categorical):
        # The gradients of √p log p have rank C - 1, and a reflection turns the last one to zero.
        roots, logs = law.probs.detach().sqrt(), law.logits
        return roots[..., :-1] * (logs[..., :-1] - (roots * logs / (1 + roots))[..., -1:])
    if isinstance(law, distributions.Bernoulli):
        logits = law.logits.detach()
        return ((logits.sigmoid() * (-logits).sigmoid()).sqrt() * law.logits)[..., None]
    if isinstance(law, distributions.Poisson):
        return 2 * law.rate.sqrt()[..., None]
    if isinstance(law, distributions.Normal):
        on_mean, on_scale = 1.0, 2.0
    elif isinstance(law, distributions.StudentT) and not law.df.requires_grad:
        on_mean, on_scale = (law.df + 1) / (law.df + 3), 2 * law.df / (law.df + 3)  # type: ignore[assignment]
    else:
        return None
    parts = [on_mean**0.5 * law.loc / law.scale.detach()]
    if law.scale.requires_grad:
        parts.append(on_scale**0.5 * law.scale.log())
    return torch.stack(parts, dim=-1)
