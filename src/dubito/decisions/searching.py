"""This module finds candidates within bounds, by gradients through the posterior's own pipeline.

Many starts climb a score side by side. The points where they end, and some on their way and at
random, are then candidates like any others.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.decisions.objective import SearchObjective
from dubito.errors import InputError
from dubito.posterior import Posterior
from dubito.posterior.box import Box
from dubito.predictive import Predictive

PointScore = Callable[[Tensor], Tensor]
#: So many quasi-random points are scored, and so many of the best then climb, for so many steps.
_SAMPLES, _STARTS, _STEPS = 1024, 16, 30
#: A step's length falls from the first share of each range to the second.
_FIRST_STEP, _LAST_STEP = 0.05, 0.0005
#: So many points at random stay among the candidates, for each that is asked for and at least.
_SPARES_EACH, _MIN_SPARES = 20, 200


def box_for(posterior: Posterior, candidates: Any, bounds: Any) -> Box | None:
    """Return the box to search, or None if there are candidates."""
    if candidates is None:
        return posterior.box(bounds)
    if bounds is not None:
        raise InputError("bounds are for a search with no candidates. Give one or the other.")
    return None


def as_rows(posterior: Posterior, given: Any) -> Tensor:
    """Return rows as the one tensor that `as_module` takes."""
    inputs = posterior.arguments(given)
    if len(inputs.tensors) != 1 or inputs.kwargs:
        raise InputError("pending runs need a model that takes one tensor of inputs.")
    return inputs.tensors[0].detach()


def differentiable(posterior: Posterior, score: Callable[[Predictive], Tensor]) -> PointScore:
    """Return a score of predictions as a function of points `(rows, columns)`."""
    return lambda points: score(posterior.differentiable(posterior.arguments(points))).cpu()


def promising(
    posterior: Posterior,
    box: Box,
    objective: SearchObjective,
    to_beat: float | None,
    count: int,
    seed: int,
) -> tuple[Tensor, float]:
    """Return candidates of high expected improvement, and the value that they are to beat."""
    best = shortlist(box, differentiable(posterior, objective.feasible_values), 1, seed)
    if to_beat is None:
        to_beat = objective.to_beat(posterior, posterior.predict(best))
    gains = differentiable(posterior, lambda p: objective.log_gains(p, to_beat, is_smooth=True))
    return torch.cat([shortlist(box, gains, count, seed), best]).unique(dim=0), to_beat


@torch.inference_mode(False)
def shortlist(box: Box, score: PointScore, count: int, seed: int) -> Tensor:
    """Return distinct points with high scores, of which at least `count` lie apart."""
    spares = max(_MIN_SPARES, _SPARES_EACH * count)
    samples = max(_SAMPLES, 2 * spares)
    sobol = torch.quasirandom.SobolEngine(len(box.low), scramble=True, seed=seed)
    shares = sobol.draw(samples, dtype=torch.float64)
    # Whole numbers and labels round many shares to one point, which would crowd out the rest.
    shares = shares[np.sort(np.unique(box.points(shares).numpy(), return_index=True, axis=0)[1])]
    with torch.no_grad():
        order = score(box.points(shares)).nan_to_num(-math.inf).argsort(descending=True)
    climbers, passed = shares[order[:_STARTS]], [shares[order[:spares]]]
    # Adam's steps do not depend on the score's scale, which spans many decades.
    optimiser = torch.optim.Adam([climbers.requires_grad_()], maximize=True, betas=(0.7, 0.9))
    for step, length in enumerate(np.geomspace(_FIRST_STEP, _LAST_STEP, _STEPS)):
        with torch.enable_grad():
            scores = score(box.points(climbers, is_rounded=False))
            if not scores.requires_grad:  # Only labels vary.
                break
            climbers.grad = torch.autograd.grad(scores.sum(), climbers)[0].nan_to_num(0, 0, 0)
        optimiser.param_groups[0]["lr"] = length.item()
        optimiser.step()
        climbers.data.clamp_(0, 1)
        if (step + 1) % (_STEPS // 10) == 0:
            passed.append(climbers.detach().clone())
    return box.points(torch.cat(passed)).unique(dim=0)
