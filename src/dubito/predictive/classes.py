"""Summaries of a mixture of class distributions. Laws have batch shape `(draws, rows, ...)`."""

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution


def is_classes(law: Distribution) -> bool:
    return isinstance(law, Bernoulli | Categorical)


def probabilities(law: Distribution) -> Tensor:
    """Per draw, with the classes last; a Bernoulli has two."""
    if isinstance(law, Bernoulli):
        return torch.stack([(-law.logits).sigmoid(), law.logits.sigmoid()], dim=-1)
    assert isinstance(law, Categorical)
    return law.probs


def log_probabilities(law: Distribution) -> Tensor:
    if isinstance(law, Bernoulli):
        return torch.nn.functional.logsigmoid(torch.stack([-law.logits, law.logits], dim=-1))
    assert isinstance(law, Categorical)
    return law.logits


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def mutual_information(probs: Tensor) -> Tensor:
    """What the label would teach us about the weights: H(mean p) - mean H(p), in nats.

    Args:
        probs: Class probabilities under each draw, shape (draws, rows, classes).

    >>> mutual_information(torch.tensor([[[1.0, 0.0]], [[0.0, 1.0]]]))
    tensor([0.6931])
    """
    return (entropy(probs.mean(0)) - entropy(probs).mean(0)).clamp_min(0)


def variation_ratio(probs: Tensor) -> Tensor:
    """The share of draws whose favourite class is not the most frequent favourite."""
    favourites = probs.argmax(-1).movedim(0, -1)
    votes = torch.zeros_like(probs[0]).scatter_add(-1, favourites, probs.new_ones(favourites.shape))
    return 1 - votes.amax(-1) / len(probs)


def smallest_set(probs: Tensor, level: float) -> Tensor:
    """Mark the likeliest classes, until together they hold `level` of the probability.

    >>> smallest_set(torch.tensor([0.15, 0.5, 0.35]), 0.8)
    tensor([False,  True,  True])
    """
    ranked, order = probs.sort(dim=-1, descending=True, stable=True)
    needed = ranked.cumsum(-1) - ranked < level
    return torch.zeros_like(needed).scatter(-1, order, needed)
