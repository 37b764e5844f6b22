"""Checks on a table's held-out predictions that compare them with the table itself."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.checks import Check, judge
from dubito.predictive.scores import Pointwise


def skill(unseen: Pointwise, targets: Tensor) -> Check:
    """Does the model beat ignoring the inputs? By RMSE for numbers, and by NLL for classes."""
    if targets.is_floating_point():
        ratio = math.sqrt(unseen["squared_error"].mean() / targets.var())
        baseline = "always predicting the mean"
    else:
        shares = targets.bincount() / len(targets)
        ratio = float(unseen["nll"].mean() / torch.special.entr(shares).sum())
        baseline = "guessing by how common each class is"
    return judge(
        "skill",
        ratio,
        f"The error on unseen rows is {ratio:.2g} times that of {baseline}.",
        "The model found nothing in these columns that carries over to new rows.",
        warn=ratio >= 1,
    )


def outliers(unseen: Pointwise, lines: NDArray[np.int64], unit: str) -> list[Check]:
    """Name the rows that ruin the mean NLL by themselves. Listed only if there are any."""
    nll = unseen["nll"]
    excess = nll - nll.median()
    worst = excess.argsort(descending=True)[:3]
    worst = worst[excess[worst] > max(50, len(nll) / 2)]
    if not len(worst):
        return []
    rest = nll.index_fill(0, worst, math.nan).nanmean().item()
    places = (
        f"{unit}{'s' * (len(worst) > 1)} {', '.join(map(str, sorted(lines[worst.numpy()].flat)))}"
    )
    finding = (
        f"The target on {places} is far from its prediction; the other rows' nll is {rest:.3g}."
    )
    remedy = "Look for a typing error or a totals row. If there is none, rare misses can be large."
    return [judge("outliers", excess[worst[0]].item(), finding, remedy, warn=True)]
