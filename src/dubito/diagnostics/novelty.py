"""This module learns what ordinary inputs look like inside a network."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dubito.data import Batch
from dubito.diagnostics import quality
from dubito.errors import InputError
from dubito.inference import Problem
from dubito.likelihoods import Bernoulli, Categorical
from dubito.network.observation import Observation, Site, chosen_sites, observe
from dubito.posterior import Draws
from dubito.posterior.familiarity import KNOT_SCORES, Familiarity, log_entropies
from dubito.posterior.mahalanobis import Mahalanobis

#: Fewer rows cannot set a threshold that 95% stay within. More than the cap add only time.
_MIN_ROWS, MAX_ROWS = 20, 2048
#: Without validation rows, each of so many folds of the training rows is scored by the others,
#: until there are so many scores. Those set the share of false alarms to within 1%.
_FOLDS, _ENOUGH_SCORES = 4, 500
#: Stored scores are rounded up to this step, so that none can confirm a row.
_SCORE_STEP = 0.05
#: More weight on the entropy finds unseen classes, and less finds other kinds of input.
_MAX_ENTROPY_WEIGHT = 2
#: So many batches of the sample are tried, to find the layers that suit all of them.
_FORMS_TRIED = 3


class _Seen:
    """This holds some rows' features at each site, and for classes their entropies and labels."""

    def __init__(self, rows: int) -> None:
        self.stride, self.rows = math.ceil(max(1, rows) / MAX_ROWS), 0
        self.parts: list[list[Tensor]] = []

    def add(self, columns: Sequence[Tensor]) -> None:
        rows = slice(-self.rows % self.stride, None, self.stride)
        self.parts.append([column[rows].detach().clone() for column in columns])
        self.rows += len(columns[0])

    def columns(self) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*self.parts, strict=True)]


class InputSurvey:
    """A survey gathers features during passes that run anyway, and makes the rest itself."""

    def __init__(self, problem: Problem, point: Draws) -> None:
        self._problem, self._weights, self._buffers = problem, point.weights[0], point.buffers_of(0)
        first = problem.sample[0]
        is_class = type(problem.likelihood) in (Categorical, Bernoulli)
        self._has_labels = is_class and first.targets[0].numel() == 1 and first.divisible
        self._has_labels = self._has_labels and len(quality.output_shape(problem)) <= 1
        examples = [batch.inputs for batch in problem.sample[:_FORMS_TRIED]]
        self._sites: list[Site] = chosen_sites(problem.network, examples, classes=is_class)
        self._training, self._held_out = (
            _Seen(problem.max_rows or problem.rows),
            _Seen(problem.validation_rows),
        )

    def observed(self, batch: Batch, head: str | None, *, held_out: bool = False) -> Observation:
        """Run a batch that has not been shown before, and note its features."""
        arguments = self._problem.network, self._weights, self._buffers, batch.inputs
        try:
            observation = observe(*arguments, self._sites, head)
        except InputError:  # Rows take different paths, as through a mixture of experts.
            self._sites, self._training, self._held_out = [Site(head)], _Seen(0), _Seen(0)
            observation = observe(*arguments, self._sites, head)
        columns = list(observation.features)
        if self._has_labels:
            logits, labels = observation.outputs.reshape(batch.rows, -1), batch.targets.flatten()
            chosen = logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0
            columns += [log_entropies(logits), chosen == labels, labels]
        (self._held_out if held_out else self._training).add(columns)
        return observation

    def familiarity(self) -> Familiarity | None:
        """Return the statistics, or None if the rows are too few or give no finite ones."""
        problem = self._problem
        for held_out, sample in ((False, problem.sample), (True, problem.validation_sample)):
            if not (seen := self._held_out if held_out else self._training).rows:
                seen.stride = 1
                for batch in sample:
                    self.observed(batch, None, held_out=held_out)
        parts = self._training.parts + self._held_out.parts
        if not self._training.rows or len({_widths(part) for part in parts}) > 1:
            return None
        if not all(column.isfinite().all() for part in parts for column in part):
            return None
        return familiarity_of(self._sites, self._training.columns(), self._held_out.columns())


def familiarity_of(
    sites: Sequence[Site], training: Sequence[Tensor], held_out: Sequence[Tensor] = ()
) -> Familiarity | None:
    """Return the statistics of ordinary rows, or None if the training rows are too few.

    Each set of rows comes as its features at each site, and for a classifier then as its log
    entropies, hits and labels. Without enough held-out rows, the training rows score each other.
    """
    count = len(sites)

    def fitted(columns: Sequence[Tensor]) -> list[Mahalanobis]:
        labels = columns[-1] if len(columns) > count else None
        return [Mahalanobis.of(features, labels) for features in columns[:count]]

    if (rows := len(training[0])) < _MIN_ROWS:
        return None
    distances, weight = fitted(training), 1.0
    if held_out and len(held_out[0]) >= _MIN_ROWS:
        ordinary, squares = held_out, _squares(distances, held_out)
        if held_out[count:]:  # The entropy tells as much as the model is right on unseen rows.
            weight = round(_MAX_ENTROPY_WEIGHT * held_out[count + 1].float().mean().item() ** 2, 2)
    else:
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
        folds = (order % _FOLDS).to(training[0].device)
        scored = range(min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_SCORES / rows)))
        parts = [[column[folds == fold] for column in training] for fold in scored]
        others = (fitted([column[folds != fold] for column in training]) for fold in scored)
        ordinary = [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
        squares = torch.cat([*map(_squares, others, parts)])
    entropies = ordinary[count] if ordinary[count:] else None
    return _calibrated(sites, distances, squares, entropies, weight)


def _widths(columns: Sequence[Tensor]) -> tuple[torch.Size, ...]:
    return tuple(column.shape[1:] for column in columns)


def _squares(distances: Sequence[Mahalanobis], columns: Sequence[Tensor]) -> Tensor:
    pairs = zip(distances, columns, strict=False)
    return torch.stack([distance(features) for distance, features in pairs], dim=1)


def _calibrated(
    sites: Sequence[Site],
    distances: Sequence[Mahalanobis],
    squares: Tensor,
    entropies: Tensor | None,
    entropy_weight: float,
) -> Familiarity:
    """Standardise each term, their sum and the novelty on ordinary rows."""
    typical = squares.mean(0).clamp_min(1)
    terms = (1 + squares / typical).log()
    knots: list[float] = []
    if entropies is not None:
        quantiles = entropies.quantile(torch.special.ndtr(entropies.new_tensor(KNOT_SCORES)))
        knots = [round(q, 2) + 1e-3 * i for i, q in enumerate(quantiles.tolist())]  # With no ties.
    centres, spreads = terms.mean(0).tolist(), _spread(terms).tolist()
    familiarity = Familiarity(
        sites=tuple(sites),
        distances=tuple(distances),
        typical=tuple(typical.tolist()),
        centres=(*centres, 0.0, 0.0),
        spreads=(*spreads, 1.0, 1.0),
        knots=tuple(knots),
        entropy_weight=entropy_weight,
        certainty=1.0 if entropies is None else round(1 - entropies.exp().mean().item(), 2),
        scores=(),
    )
    totals = familiarity.scored(squares, entropies)
    centres, spreads = centres + totals.mean(0).tolist(), spreads + _spread(totals).tolist()
    familiarity = replace(familiarity, centres=tuple(centres), spreads=tuple(spreads))
    steps = (familiarity.scored(squares, entropies)[:, 1] / _SCORE_STEP).floor().sort().values + 1
    return replace(familiarity, scores=tuple(round(_SCORE_STEP * n, 2) for n in steps.tolist()))


def _spread(values: Tensor) -> Tensor:
    """Return the sd over the rows, with a floor for what never varies."""
    return values.std(0).clamp_min(0.02)
