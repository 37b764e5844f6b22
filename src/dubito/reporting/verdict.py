"""This module writes the banner of a report, in words that need no statistics.

Each figure stands beside what guessing would score, and a difference within its error is not
called better.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.checks import Check
from dubito.diagnostics import held_out_checks
from dubito.predictive import Pointwise, guessing
from dubito.predictive.ranking import RARE_SHARE, Ranking

Lead = Literal["better", "unclear", "worse"]
#: A difference counts beyond so many of its standard errors.
_STANDARD_ERRORS = 2.0
#: A rare class is sought among this share of the rows.
LIKELIEST = 0.1
_TECHNICAL = "A technical check of the fitting objects; see the end of this page."
_UNSETTLED = "The search through the possible models had not settled."
#: These checks are worded for specialists. The others' own words are plain.
_PLAIN = {
    "skill": "It predicts no better than guessing.",
    "coverage": "Its ranges are too narrow: the truth falls outside them too often.",
    "evenness": "Its ranges are too narrow for the highest or the lowest predictions.",
    "calibration": "The chances that it states cannot be taken at face value.",
    "width": "Its ranges are far wider than they need be.",
    "point_estimate": "It predicts worse than the plain network that it started from.",
    "linear_baseline": "A simple straight-line model predicts better.",
    "outliers": "A few rows are very far from their predictions, as typing errors would be.",
    "total": "Its predictions do not add up to the true total.",
    "fit": "It fits its own training rows poorly.",
    "r_hat": _UNSETTLED,
    "ess": _UNSETTLED,
    "agreement": _UNSETTLED,
}
_ALREADY_PLAIN = ("few", "leak", "range")


class Gains(NamedTuple):
    """Gains say how many of a rare class's cases are among the rows likeliest to be such.

    Attributes:
        rows, cases: The curve, as shares of all rows and of all cases.
        share: That of the rows which are cases.
        recall: The share of the cases among the `LIKELIEST` rows.
        picked: The share of the cases for which the class is the model's first guess.
    """

    label: int
    rows: Tensor
    cases: Tensor
    total: int
    share: float
    recall: float
    picked: float
    lead: Lead


class Headline(NamedTuple):
    """A headline holds the main figures of one output.

    Attributes:
        score, guessed: The RMSE or the accuracy, of the model and of guessing.
        lead: How the two compare.
        in_chances: How the model's whole distribution compares with guessing.
        honesty: The coverage, or the calibration error.
        commonest: For classes, the one that guessing picks.
        median_miss: For numbers, the median size of the error.
    """

    output: int
    score: float
    guessed: float
    lead: Lead
    in_chances: Lead
    honesty: float
    commonest: int
    median_miss: float
    gains: Gains | None

    @classmethod
    def of(cls, output: int, values: Pointwise, honesty: float) -> "Headline":
        values = held_out_checks.resampled(values)
        guessed, is_classes = guessing.pointwise(values), "correct" in values
        main, whole = ("correct", "brier") if is_classes else ("squared_error", "crps")
        # Dividing first keeps the sums of the largest squares finite.
        unit = max(guessed[main].max().item(), values[main].max().item()) or 1.0
        means = [(scores[main] / unit).mean().item() for scores in (values, guessed)]
        score, guess = (m * unit if is_classes else math.sqrt(m) * math.sqrt(unit) for m in means)
        gain = (guessed[main] - values[main]) / unit * (-1 if is_classes else 1)
        leads = (_lead(each, values["row"]) for each in (gain, guessed[whole] - values[whole]))
        commonest = int(values["target"].long().bincount().argmax()) if is_classes else 0
        miss = 0.0 if is_classes else values[main].median().sqrt().item()
        return cls(output, score, guess, *leads, honesty, commonest, miss, _gains(values))  # type: ignore[call-arg,arg-type]

    @property
    def has_skill(self) -> bool:
        """Tell whether the model is surely better than guessing in some way."""
        return "better" in (self.lead, self.in_chances, self.gains and self.gains.lead)


def plain_doubts(doubts: Sequence[Check]) -> list[str]:
    """Return a plain sentence for each kind of doubt. One about an output keeps its number."""
    sentences = []
    for check in doubts:
        output = "" if check.output is None else f"Output {check.output}: "
        is_plain = check.name in _ALREADY_PLAIN
        sentences.append(check.advice if is_plain else output + _PLAIN.get(check.name, _TECHNICAL))
    return list(dict.fromkeys(sentences))


def _lead(gains: Tensor, rows: Tensor) -> Lead:
    gains = gains / gains.abs().max().clamp_min(1e-300)
    margin, gain = _STANDARD_ERRORS * held_out_checks.standard_error(gains, rows), gains.mean()
    return "better" if gain > margin else "worse" if gain < -margin else "unclear"


def _gains(values: Pointwise) -> Gains | None:
    """Return the gains of the rare one of two classes, if there is such a one."""
    if "log_odds" not in values:
        return None
    targets = values["target"]
    ranking = Ranking.of(values["log_odds"], targets, torch.ones_like(targets))
    (others, hits), label = ranking.found(), ranking.positive
    count, share = int(hits[-1]), (hits[-1] / len(targets)).item()
    if not 0 < share < RARE_SHARE:
        return None
    rows, cases = (others + hits) / len(targets), hits / count
    recall = float(np.interp(LIKELIEST, rows, cases))
    margin = _STANDARD_ERRORS * math.sqrt(LIKELIEST * (1 - LIKELIEST) / count)
    lead: Lead = "better" if recall > LIKELIEST + margin else "unclear"
    picked = values["correct"][targets == label].mean().item()
    return Gains(label, rows, cases, count, share, recall, picked, lead)
