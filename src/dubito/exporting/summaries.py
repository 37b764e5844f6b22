"""The end of the graph: from the outputs under all draws to what `Predictive` says of them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from dubito.errors import InputError
from dubito.predictive import Predictive, numbers
from dubito.predictive.adjustments import Adjustment, Temperature

OF_CLASSES = ("probs", "entropy", "aleatoric", "epistemic")
OF_NUMBERS = ("mean", "std", "aleatoric", "epistemic")


def temperatures(adjustments: Sequence[Adjustment]) -> list[Temperature]:
    if not all(isinstance(one, Temperature) for one in adjustments):
        raise InputError(
            "the graph has no intervals or sets, so conformal calibration would be lost. "
            "Export the posterior from before it."
        )
    return [one for one in adjustments if isinstance(one, Temperature)]


def summarised(
    like: Predictive, scalings: Sequence[Temperature], components: Tensor
) -> list[Tensor]:
    """In float64. `like` has the law; for classes it is from before the scalings."""
    law = like._law(components)
    if not like.is_classes:
        aleatoric, epistemic = numbers.aleatoric(law), numbers.epistemic(law)
        return [numbers.mean(law), (aleatoric + epistemic).sqrt(), aleatoric, epistemic]
    assert isinstance(law, Bernoulli | Categorical)
    logits = (
        torch.stack([0 * law.logits, law.logits], -1) if isinstance(law, Bernoulli) else law.logits
    )
    for scaling in scalings:
        logits = scaling.logits(logits.log_softmax(-1))
    each = logits.softmax(-1)
    probs, aleatoric = each.mean(0), _entropy(each).mean(0)
    entropy, shown = _entropy(probs), probs[..., 1] if isinstance(law, Bernoulli) else probs
    return [shown, entropy, aleatoric, (entropy - aleatoric).clamp_min(0)]


def _entropy(probs: Tensor) -> Tensor:
    return -(probs * probs.clamp_min(1e-30).log()).sum(-1)
