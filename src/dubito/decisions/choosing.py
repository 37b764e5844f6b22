"""This module chooses rows to label or to try, among candidates or within bounds."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dubito.decisions import searching
from dubito.decisions.gains import Goal, information, sign_of
from dubito.decisions.objective import Limits, SearchObjective
from dubito.decisions.tangent import without_long_tail
from dubito.errors import InputError, TrustWarning
from dubito.posterior import Posterior
from dubito.posterior.base import with_data
from dubito.predictive import Predictive
from dubito.settings import real_number, whole_number

Rule = Literal["improvement", "thompson"]
#: These are masks of the rows to prefer, the most important first.
Wishes = tuple[Tensor, ...]
#: So many candidates are weighed against each other at once, which bounds the memory.
_HEAT = 4000
#: Rows are shortlisted so that their draws hold at most so many numbers, which bounds the memory.
_SHORTLIST_ELEMENTS = 2**25
#: Rows whose draws have a squared correlation this near to 1 are copies of each other.
_COPY = 1e-6
#: It warns if no candidate has even this chance of meeting the limits.
_HOPELESS = 0.01


class Suggestions(NamedTuple):
    """Suggestions list what was chosen, the most urgent first.

    Attributes:
        rows: Their indices among the candidates. After a search within bounds they are the inputs
            themselves, `(count, columns)`, which a table model's `as_frame` makes readable.
        scores: Each one's own information, expected improvement, or value in its draw.
    """

    rows: Tensor
    scores: Tensor


def to_label(
    posterior: Posterior,
    candidates: Any,
    count: int = 10,
    *,
    bounds: Any = None,
    pending: Any = None,
    seed: int = 0,
) -> Suggestions:
    """Choose the rows whose targets would teach most, leaving out near duplicates of each other.

    Two rows are alike where the draws disagree about them in the same way. A row's information
    counts by 1 - ρ², with ρ its greatest such correlation with a row that is chosen or pending.

    Args:
        candidates, bounds, pending, seed: As for `to_try`.

    >>> x = torch.linspace(-1, 1, 50)
    >>> posterior = db.exact.linear_regression(x, 2 * x + 0.5 * torch.randn(50))
    >>> db.decisions.to_label(posterior, [0.0, 5.0, 1.0], count=1).rows
    tensor([1])
    """
    count, pending = (
        whole_number("count", count, at_least=1),
        with_data(posterior, pending, "to_label")[1],
    )
    posterior, candidates = with_data(posterior, candidates, "to_label")
    box = searching.box_for(posterior, candidates, bounds)
    if box is not None:
        score = searching.differentiable(posterior, lambda p: information(p).clamp_min(1e-30).log())
        candidates = searching.shortlist(box, score, count, whole_number("seed", seed, at_least=0))
    p, waiting = _joint_predictive(posterior, candidates, pending)
    gains = information(p).double()
    limit = max(count, _SHORTLIST_ELEMENTS // p.outputs[:, :1].numel())
    shortlist = waiting + gains[waiting:].argsort(descending=True, stable=True)[:limit]
    rows = torch.cat([torch.arange(waiting).to(shortlist), shortlist])
    values = p.per_draw(rows).sqrt() if p.is_classes else p.per_draw(rows)
    deviations = _unit_rows((values - values.mean(0)).movedim(1, 0).flatten(1))
    novelty, chosen = torch.ones_like(gains[rows]), list[int]()
    for step in range(waiting + min(count, len(shortlist))):
        priority = (gains[rows] + 1e-300) * novelty
        priority[chosen] = -1
        chosen.append(step if step < waiting else int(priority.argmax()))
        novelty = novelty.minimum(1 - (deviations @ deviations[chosen[-1]]).square()).clamp_min(0)
    rows = rows[chosen[waiting:]]
    places = (rows - waiting).cpu()
    return Suggestions(places if box is None else candidates[places], gains[rows].cpu())


def to_try(
    posterior: Posterior,
    candidates: Any,
    count: int = 1,
    *,
    goal: Goal = "max",
    best: float | None = None,
    rule: Rule = "improvement",
    label: int | None = None,
    bounds: Any = None,
    pending: Any = None,
    output: int | None = None,
    limits: Limits | None = None,
    seed: int = 0,
) -> Suggestions:
    """Choose the runs to try next, to find the highest or the lowest target.

    This is one round of Bayesian optimisation, by `expected_improvement` or by Thompson sampling
    (Russo et al. 2018, https://arxiv.org/abs/1707.02038). On data without noise, a run whose
    result the posterior is sure of comes last, unless it surely beats the best. For a table model
    of few rows, a run's result counts with its noise, and is to beat the best so far. A
    search under such a model starts with its best point, if that is very likely to do so.

    Args:
        candidates: Rows in any form that `predict` takes, or None to search within `bounds`.
        best: The value to beat. None means the best prediction among the candidates that meet the
            limits, or the best training value if that is known and they are predicted to beat it.
        rule: "improvement" takes the greatest expected improvement, each over those chosen before
            it too. "thompson" takes the best candidate under one draw each.
        label: For classes: the one whose probability is the target, by its place in `probs`.
        bounds: The least and the greatest value of each input, as `(lows, highs)`. For a table
            model it is a mapping from some columns to `(low, high)` or to one value, and each other
            column keeps to its training range.
        pending: Runs that have started and have no result yet, in the form of the candidates.
            They count as chosen already.
        output: With several outputs, the index of the one that is the goal.
        limits: For other outputs by index, the least and the greatest allowed value, or None for
            no such end. An improvement counts only where they are met (Gardner et al. 2014,
            https://proceedings.mlr.press/v32/gardner14.html).

    >>> x = torch.linspace(-1, 1, 50)
    >>> posterior = db.exact.linear_regression(x, 2 * x + 0.5 * torch.randn(50))
    >>> db.decisions.to_try(posterior, [0.0, 2.0, -2.0], goal="min").rows
    tensor([2])
    >>> db.decisions.to_try(posterior, None, bounds=([-3], [3])).rows
    tensor([[3.]], dtype=torch.float64)
    """
    count, pending = (
        whole_number("count", count, at_least=1),
        with_data(posterior, pending, "to_try")[1],
    )
    posterior, candidates = with_data(posterior, candidates, "to_try")
    seed = whole_number("seed", seed, at_least=0)
    objective = SearchObjective.of(posterior, goal, label, output, limits)
    if rule not in ("improvement", "thompson"):
        raise InputError(f'rule is {rule!r}. Choose "improvement" or "thompson".')
    if rule == "thompson" and best is not None:
        raise InputError("Thompson sampling has no value to beat. Leave best out.")
    to_beat = None if best is None else sign_of(goal) * real_number("best", best)
    box = searching.box_for(posterior, candidates, bounds)
    if objective.counts_noise:
        posterior = without_long_tail(posterior, objective.sign)
    if box is not None:
        candidates, to_beat = searching.promising(posterior, box, objective, to_beat, count, seed)
    p, waiting = _joint_predictive(posterior, candidates, pending)
    draws, is_feasible = objective.draws(p)
    count = min(count, len(p) - waiting)
    to_beat = objective.to_beat(posterior, p) if to_beat is None else to_beat
    is_known, log_chances = objective.is_known(posterior, p, to_beat), objective.log_chances(p)
    # A search has runs to spare, and few rows may pass for noisy when they are not.
    is_repeat = is_known | (box is not None and objective.counts_noise)
    if is_repeat.any():
        is_repeat[waiting:] &= posterior.may_have_seen(candidates)
    # Between its runs, such a model's noise is only the limit of its precision.
    is_refining = box is not None and objective.counts_noise and not box.is_whole.all()
    wishes: Wishes = (~is_repeat,) if is_refining else (~is_repeat, ~is_known)
    if is_refining and rule == "improvement":
        wishes += (objective.likely_gain(p, to_beat, ~is_repeat),)
    if log_chances[waiting:].max() < math.log(_HOPELESS):
        warnings.warn("No run is likely to meet the limits.", TrustWarning, stacklevel=2)
    if rule == "thompson":
        chosen, scores = _thompson(draws, is_feasible, log_chances, wishes, waiting, count, seed)
        scores = objective.sign * scores
    else:
        log_gains = objective.log_gains(p, to_beat).cpu()
        gaps = (draws - to_beat).where(is_feasible, -math.inf)
        chosen = _greedy_improvement(draws, gaps, log_gains, wishes, waiting, count)
        scores = log_gains[chosen].exp() * math.isfinite(to_beat)
    places = torch.tensor(chosen) - waiting
    return Suggestions(places if box is None else candidates[places], scores)


def tournament(choose: Callable[[Tensor], Suggestions], candidates: int, count: int) -> Suggestions:
    """Choose among any number of candidates in heats, whose winners go on to the next round.

    Args:
        choose: Takes the places of some candidates, and returns the best `count` among those.
    """
    rows, size = torch.arange(candidates), max(_HEAT, 4 * count)
    while len(rows) > size:
        heats = rows.tensor_split(math.ceil(len(rows) / size))
        rows = torch.cat([heat[choose(heat).rows] for heat in heats])
    final = choose(rows)
    return final._replace(rows=rows[final.rows])


def _thompson(
    draws: Tensor,
    is_feasible: Tensor,
    log_chances: Tensor,
    wishes: Wishes,
    waiting: int,
    count: int,
    seed: int,
) -> tuple[list[int], Tensor]:
    """Return the best row under one draw each, and its value there."""
    order = torch.randperm(len(draws), generator=torch.Generator().manual_seed(seed))
    index, chosen = order[torch.arange(count) % len(order)], list(range(waiting))
    deviations, is_taken = _unit_rows((draws - draws.mean(0)).T), torch.zeros_like(wishes[0])
    is_copy = (deviations @ deviations[:waiting].T > 1 - _COPY).any(1)
    for values, is_met in zip(draws[index], is_feasible[index], strict=True):
        is_taken[chosen] = True
        eligible = _first_choice(~is_taken, ~is_copy, *wishes, is_met)
        priority = values if is_met[eligible].any() else log_chances
        chosen.append(int(eligible[priority[eligible].argmax()]))
    return chosen[waiting:], draws[index, chosen[waiting:]]


def _greedy_improvement(
    draws: Tensor, gaps: Tensor, log_gains: Tensor, wishes: Wishes, waiting: int, count: int
) -> list[int]:
    """Choose rows one by one, each for its expected improvement over those before it.

    A row's overlap is its greatest squared positive correlation with a chosen one. Copies of a
    chosen row come last, since rounding alone would give them some gain. Where no draw gains any
    more, a row's own gain and a low overlap decide.

    Args:
        gaps: Each draw's value less the value to beat, `(draws, rows)`, or -∞ beyond the limits.
        log_gains: Each row's expected improvement on its own, `(rows,)`.
        waiting: So many first rows are pending.
    """
    deviations, log_gains = _unit_rows((draws - draws.mean(0)).T), log_gains.clamp_min(-1e200)
    overlap, is_taken, chosen = (
        torch.zeros_like(log_gains),
        torch.zeros_like(wishes[0]),
        list[int](),
    )
    gains = log_gains.exp()
    for step in range(waiting + count):
        eligible = _first_choice(~is_taken, overlap < 1 - _COPY, *wishes)
        fallback = log_gains + (1 - overlap).clamp_min(1e-300).log()
        priority = gains if gains[eligible].any() and gains.isfinite().all() else fallback
        chosen.append(step if step < waiting else int(eligible[priority[eligible].argmax()]))
        is_taken[chosen[-1]] = True
        gaps = gaps - gaps[:, chosen[-1], None].clamp_min(0)
        gains = gaps.clamp_min(0).mean(0)
        overlap = overlap.maximum((deviations @ deviations[chosen[-1]]).clamp_min(0).square())
    return chosen[waiting:]


def _first_choice(is_possible: Tensor, *wishes: Tensor) -> Tensor:
    """Return the indices of the possible rows, narrowed by each wish that leaves any."""
    for wish in wishes:
        is_possible = is_possible & wish if (is_possible & wish).any() else is_possible
    return is_possible.nonzero()[:, 0]


def _unit_rows(matrix: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrix.double(), dim=1, eps=1e-300)


def _joint_predictive(
    posterior: Posterior, candidates: Any, pending: Any
) -> tuple[Predictive, int]:
    """Predict the pending rows and then the candidates under the same draws, and count the former.

    Draws that do not differ are refused.
    """
    posterior, waiting = posterior.coherent(), 0
    if pending is not None and not (isinstance(pending, list | tuple) and not pending):
        first, rest = (searching.as_rows(posterior, rows) for rows in (pending, candidates))
        if first.shape[1:] != rest.shape[1:]:
            shapes = f"{tuple(first.shape[1:])}, and a candidate {tuple(rest.shape[1:])}"
            raise InputError(f"a pending run has the shape {shapes}.")
        candidates, waiting = torch.cat([first, rest]), len(first)
    p = posterior.predict(candidates)
    if len(p) == waiting:
        raise InputError("there are no candidates.")
    if (p.outputs == p.outputs[:1]).all():
        raise InputError("choosing needs draws that differ, and this is a point estimate.")
    return p, waiting
