"""These scores say what one more row is worth: for learning, or for finding the best value."""

import math
from typing import Literal

import torch
from torch import Tensor

from dubito.distributions import NumericMarginal
from dubito.errors import InputError
from dubito.predictive import Predictive
from dubito.settings import real_number

Goal = Literal["max", "min"]
#: Beyond so many sds, the improvement's asymptote is as exact as its formula.
_FAR = 1e4


def information(predictive: Predictive) -> Tensor:
    """Return what each row's target would teach about the weights, in nats, shape (rows,).

    This is the BALD score (Houlsby et al. 2011, https://arxiv.org/abs/1112.5745). For classes it is
    H(mean p) - mean H(p), and for numbers log(1 + epistemic/aleatoric)/2. A row's elements are
    summed.

    >>> x = torch.linspace(-1, 1, 50)
    >>> posterior = db.exact.linear_regression(x, 2 * x + 0.5 * torch.randn(50))
    >>> near, far = db.decisions.information(posterior.predict([0.0, 5.0]))
    >>> bool(near < far)
    True
    """
    p = predictive
    gains = p.epistemic if p.is_classes else (p.epistemic / p.aleatoric).nan_to_num(0).log1p() / 2
    return gains.reshape(len(p), -1).sum(1)


def expected_improvement(predictive: Predictive, best: float, *, goal: Goal = "max") -> Tensor:
    """Return E max(f - best, 0) for each element, where f is the noise-free value.

    To minimise, it is E max(best - f, 0). For a Gaussian f with sd s and z = (mean - best)/s, it is
    s (z Φ(z) + φ(z)) (Jones et al. 1998, https://doi.org/10.1023/A:1008306431147).

    >>> latent = torch.tensor([[[0.0, 1.0]], [[3.0, 0.25]]])
    >>> from dubito.likelihoods import Gaussian
    >>> expected_improvement(Predictive(latent[..., 0], Gaussian(noise_sd=1), latent=latent), 2)
    tensor([0.5064])
    """
    predictive.require_kind("expected_improvement", classes=False)
    sign, best = sign_of(goal), real_number("best", best)

    def improvement(part: NumericMarginal) -> Tensor:
        return log_improvement(sign * (part.per_draw() - best), part.latent_sd()).exp().mean(0)

    return predictive.reduce(improvement)


def sign_of(goal: str) -> int:
    """Return 1 for the goal "max", and -1 for "min"."""
    if goal not in ("max", "min"):
        raise InputError(f'goal is {goal!r}. Choose "max" or "min".')
    return 1 if goal == "max" else -1


def log_improvement(gaps: Tensor, sd: Tensor) -> Tensor:
    """Return log E max(N(gap, sd²), 0), through erfcx where the plain sum would underflow.

    Each branch sees only the values that suit it, so that the gradients stay finite (Ament et al.
    2023, https://arxiv.org/abs/2310.20708).
    """
    is_sure, sd = sd <= 0, sd.where(sd > 0, 1)
    z = gaps / sd
    near, far, log_root = z.clamp_min(-1), z.clamp(-_FAR, -1), math.log(2 * math.pi) / 2
    direct = (near * torch.special.ndtr(near) + (-near.square() / 2 - log_root).exp()).log()
    mills = math.sqrt(math.pi / 2) * torch.special.erfcx(-far / math.sqrt(2))
    share = (far * mills).log1p().where(z > -_FAR, -2 * (-z).clamp_min(1).log())
    logs = sd.log() + direct.where(z > -1, share - z.square() / 2 - log_root)
    return logs.where(~is_sure, gaps.detach().clamp_min(0).log())
