"""This module scores how unlike the training rows an input is, by distances in several layers.

A softmax hides that: on inputs that are 255 times too large, its entropy falls. Early layers see
noise and wrong scaling, and late ones see unknown content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor

from dubito.network.observation import Observation, Site
from dubito.posterior.mahalanobis import Mahalanobis
from dubito.registry import Registered

#: The share of ordinary rows that `unfamiliar` flags, unless it is told another.
FALSE_ALARMS = 0.05
#: The log entropy is turned into a normal score by straight lines between these scores.
KNOT_SCORES = tuple(step / 2 for step in range(-5, 6))
#: A site's score counts from so many sds on, with this weight. More finds noise, and less finds
#: unseen classes. Stored thresholds rest on both, so changing either needs a field for it.
_EXCESS_FROM, _EXCESS_WEIGHT = 0.5, 1.25
#: Scores stop here, so that the widening of an absurd input stays finite.
_MAX_SCORE = 1e3
#: Each earlier fit that is remembered costs as much time and room as the present one.
_MAX_EARLIER = 8


@dataclass(frozen=True, kw_only=True)
class Familiarity(Registered):
    """These are the statistics of ordinary rows, under the posterior's first stored point.

    A site's score z is log(1 + D/typical), standardised on ordinary rows, where D is the squared
    Mahalanobis distance. The last two sites tell of unknown content, and count in full and by half.
    Earlier ones are noise unless they stand out, so every site but the last adds its excess over
    a threshold. For a classifier, the novelty also adds the normal score of the entropy.

    The distance, by which predictions widen, is that sum without the entropy. A classifier's is the
    mean score of the later half of its sites: a change that has faded by then does it no harm.

    Attributes:
        typical: The mean D at each site.
        centres, spreads: What standardises each site's score, then the distance, then the novelty.
        knots: The quantiles of the log entropy at `KNOT_SCORES`, or none if it does not count.
        certainty: 1 less the mean entropy of ordinary rows, as a share of the largest possible.
        scores: The sorted novelty of ordinary rows, rounded up so that it tells of no one row.
        earlier: The statistics of the fits that this one went on from. Their rows are ordinary too.
    """

    sites: Sequence[Site]
    distances: Sequence[Mahalanobis]
    typical: Sequence[float]
    centres: Sequence[float]
    spreads: Sequence[float]
    knots: Sequence[float] = ()
    entropy_weight: float = 1.0
    certainty: float = 1.0
    scores: Sequence[float]
    earlier: Sequence["Familiarity"] = ()

    def after(self, earlier: "Familiarity") -> "Familiarity":
        """Return these statistics with those of the first fit before it, and of the latest."""
        first, *later = (*earlier.earlier, replace(earlier, earlier=()))
        kept = (first, *later[1 - _MAX_EARLIER :])
        return replace(self, earlier=tuple(each for each in kept if [*each.sites] == [*self.sites]))

    def __call__(self, observation: Observation) -> Tensor:
        """Return each row's distance and its novelty, `(rows, 2)`."""
        pairs = zip(self.distances, observation.features, strict=True)
        squares = torch.stack([distance(features) for distance, features in pairs], dim=1)
        entropies = log_entropies(observation.outputs) if self.knots else None
        scores = self.scored(squares, entropies)
        for each in self.earlier:
            scores = scores.minimum(each(observation))
        return scores

    def scored(self, squares: Tensor, entropies: Tensor | None) -> Tensor:
        """Return the same from the squared distances `(rows, sites)` and the log entropies."""
        centres, spreads = squares.new_tensor(self.centres), squares.new_tensor(self.spreads)
        z = ((1 + squares / squares.new_tensor(self.typical)).log() - centres[:-2]) / spreads[:-2]
        novelty = z[:, -1]
        if len(self.sites) > 1:
            excess = (z[:, :-1] - _EXCESS_FROM).clamp_min(0).sum(1)
            novelty = novelty + z[:, -2] / 2 + _EXCESS_WEIGHT * excess
        is_classifier = self.sites[-1].is_normalised
        distance = z[:, len(self.sites) // 2 :].mean(1) if is_classifier else novelty
        distance, novelty = (t.where(t < _MAX_SCORE, _MAX_SCORE) for t in (distance, novelty))
        if entropies is not None:
            knots = squares.new_tensor(self.knots)
            passed = ((entropies[:, None] - knots[:-1]) / (knots[1:] - knots[:-1])).clamp(0, 1)
            novelty = novelty + self.entropy_weight * (2 * passed.mean(1) - 1) * KNOT_SCORES[-1]
        return (torch.stack([distance, novelty], dim=1) - centres[-2:]) / spreads[-2:]

    def limit(self, false_alarms: float) -> float:
        """Return the conformal threshold, which a new ordinary row passes with at most that chance.

        Too few rows for so small a share give their largest score, or a normal tail's if higher.
        """
        scores = self.scores
        rank = math.ceil((len(scores) + 1) * (1 - false_alarms) - 1e-9)
        if rank <= len(scores):
            return scores[max(1, rank) - 1]
        return max(scores[-1], -NormalDist().inv_cdf(false_alarms))

    def factors(self, distances: Tensor, widening: float) -> Tensor:
        """Return 1 + widening × the excess of each distance over that of 95% of ordinary rows.

        That level is raised by two standard errors, since few rows set the scale poorly. A
        classifier that is unsure anyway has less to take back, so its certainty scales the excess.
        """
        level = NormalDist().inv_cdf(1 - FALSE_ALARMS)
        level += 2 * math.sqrt((1 + level**2 / 2) / len(self.scores))
        return 1 + widening * self.certainty * (distances - level).clamp_min(0)


def log_entropies(logits: Tensor) -> Tensor:
    """Return log(H/log classes) for each row's softmax. A single logit stands for two classes."""
    logits = logits.double() if logits.ndim == 2 else logits.double()[:, None]
    if logits.shape[1] == 1:
        logits = torch.cat([logits, torch.zeros_like(logits)], dim=1)
    log_probs = logits.log_softmax(1)
    shares = -(log_probs.exp() * log_probs).sum(1) / math.log(logits.shape[1])
    return shares.clamp_min(1e-12).log()
