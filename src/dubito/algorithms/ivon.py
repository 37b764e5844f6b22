"""This module takes the steps of IVON, the improved variational online Newton method.

See Shen et al. (2024, https://arxiv.org/abs/2402.17641). The posterior is N(m, σ²) with
σ² = 1/(λ(h + δ)): λ counts the effective rows, δ is the weight decay, and h estimates the diagonal
Hessian of the mean loss. Every function works on one tensor, and in place where it can.
"""

import math

import torch
from torch import Tensor

Decay = float | Tensor


def draw(mean: Tensor, hessian: Tensor, noise: Tensor, decay: Decay, ess: float) -> Tensor:
    """Return θ = m + σ ξ, and turn the standard normal `noise` ξ into ξ √(h + δ).

    √λ times that, times the gradient at θ, is an unbiased estimate of h (Price 1958).
    """
    root = (hessian + decay).sqrt_()
    weights = torch.addcdiv(mean, noise, root, value=ess**-0.5)
    noise.mul_(root)
    return weights


def update_hessian(
    hessian: Tensor, product: Tensor, decay: Decay, ess: float, beta2: float
) -> None:
    """Move h towards √λ `product`, which is overwritten. The square keeps h + δ above zero."""
    change = product.mul_(math.sqrt(ess) * (1 - beta2)).sub_(hessian, alpha=1 - beta2)
    precision = hessian + decay
    hessian.add_(change).addcdiv_(change.square_(), precision, value=0.5)


def move(
    mean: Tensor, gradient: Tensor, hessian: Tensor, decay: Decay, rate: float, clip: Decay | None
) -> None:
    """Take the Newton step m - rate × gradient/(h + δ). The gradient is overwritten."""
    if clip is None:
        mean.addcdiv_(gradient, hessian + decay, value=-rate)
    else:
        mean.sub_(gradient.div_(hessian + decay).clamp_(-clip, clip), alpha=rate)  # type: ignore[arg-type]
