"""To guess is to ignore the inputs, and to predict the scored targets' own distribution.

A score means little unless it stands beside what guessing gets.
"""

import math

import torch
from torch import Tensor

from dubito.predictive.ranking import Ranking
from dubito.predictive.scores import Pointwise


def pointwise(values: Pointwise) -> Pointwise:
    """Return the scores that guessing has at each element, with one guess for each column."""
    guessed: Pointwise = {}
    weights = values.get("weight", torch.ones_like(values["target"]))
    for rows in by_column(values).values():
        of_one = _of_classes if "correct" in values else _of_numbers
        shares = weights[rows] / weights[rows].sum().clamp_min(1e-300)
        for name, scores in of_one(values["target"][rows], shares).items():
            guessed.setdefault(name, torch.zeros_like(weights))[rows] = scores
    return guessed


def scores(values: Pointwise) -> dict[str, float]:
    """Return those of the summary scores that mean something for a guess."""
    if "censored" in values:
        return {}
    weights = values.get("weight", torch.ones_like(values["target"]))
    shares = weights / weights.sum()
    means = {name: (shares @ column).item() for name, column in pointwise(values).items()}
    if "correct" not in values:
        return {"rmse": math.sqrt(means["squared_error"]), "crps": means["crps"]}
    result = {"nll": means["nll"], "perplexity": math.exp(means["nll"])}
    result |= {"accuracy": means["correct"], "brier": means["brier"]}
    if "log_odds" in values and not values["column"].any():
        result |= Ranking.of(0 * weights, values["target"], weights).scores()
    return result


def by_column(values: Pointwise) -> dict[int, Tensor]:
    """Return the places of each column's elements."""
    columns, counts = values["column"].long().unique(return_counts=True)
    places = values["column"].argsort(stable=True).split(counts.tolist())
    return dict(zip(columns.tolist(), places, strict=True))


def _of_classes(targets: Tensor, shares: Tensor) -> Pointwise:
    chances = targets.long().bincount(shares)
    of_target = chances[targets.long()]
    return {
        "nll": of_target.clamp(1e-300, 1).reciprocal().log(),
        "correct": (targets == chances.argmax()).double(),
        "brier": chances.square().sum() - 2 * of_target + 1,
    }


def _of_numbers(targets: Tensor, shares: Tensor) -> Pointwise:
    errors = targets - shares @ targets
    ordered, order = errors.sort()
    # E|X - y| for each y, by the share and the sum of the values up to it.
    below, total = shares[order].cumsum(0), (shares[order] * ordered).cumsum(0)
    distances = torch.empty_like(errors).index_copy(0, order, ordered * (2 * below - 1) - 2 * total)
    return {"squared_error": errors.square(), "crps": distances - shares @ distances / 2}
