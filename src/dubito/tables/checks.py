"""These checks are a table's own: against a line, of totals, and for outliers and leaks."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.checks import Check, judge, roughly
from dubito.diagnostics import held_out_checks
from dubito.predictive import Pointwise
from dubito.tables.encoding import CategoryFeature, ClassOutcome, Encoding, Outcome
from dubito.tables.table import Table, listed, quoted

#: A total may be off by this factor, and this share of new targets may leave a guessed range.
_TOTAL_SLACK, _OUTSIDE_SHARE = 1.1, 0.02
#: A column leaks if it leaves less than this share of the misses that chance would.
_LEAK_OF_NUMBERS, _LEAK_OF_CLASSES = 0.001, 0.02


def against_a_line(unseen: Pointwise, losses: Tensor) -> list[Check]:
    """Check that the NLL is not clearly worse than a linear model's on the same rows."""
    unseen = held_out_checks.resampled(unseen | {"line": losses})
    rival = held_out_checks.Baselines({"nll": unseen["line"]}, name="a linear model")
    remedy = "That model is what --method linear or logistic fits."
    return held_out_checks.against(unseen, rival, "linear_baseline", remedy)


def total(unseen: Pointwise) -> list[Check]:
    """Warn if the means of a target that is never negative do not add up, or return no check."""
    unseen = held_out_checks.resampled(unseen)
    if "mean" not in unseen or "censored" in unseen or unseen["target"].min() < 0:
        return []
    misses, size = unseen["mean"] - unseen["target"], unseen["target"].mean().item()
    error = held_out_checks.standard_error(misses, unseen["row"])
    ratio = 1 + misses.mean().item() / size if size else 1
    # A few huge means have a huge standard error too.
    is_clear = abs(misses.mean()) > 3 * min(
        error, held_out_checks.standard_error(unseen["target"], unseen["row"])
    )
    if 1 / _TOTAL_SLACK < ratio < _TOTAL_SLACK or not is_clear or len(misses) < 30:
        return []
    finding = f"The predictions for unseen rows add up to {roughly(ratio)} times their targets."
    remedy = "Use their intervals, and not their sum."
    return [judge("total", ratio, finding, remedy, warn=True)]


def range_of(outcome: Outcome, table: Table) -> list[Check]:
    """Warn if many targets cannot be predicted, or return no check."""
    if isinstance(outcome, ClassOutcome):
        return []
    share = float((outcome.targets(table).numpy() != outcome.written(table)).mean())
    finding = f"{share:.0%} of the targets lie outside the range that the fit guessed."
    remedy = "The model cannot predict them. Fit again with --min and --max."
    return [judge("range", share, finding, remedy, warn=True)] if share > _OUTSIDE_SHARE else []


def outlier_mask(unseen: Pointwise) -> Tensor:
    """Return a mask of the rows, up to three, that ruin the mean NLL or the RMSE by themselves.

    A row ruins the NLL if its excess over the median is above 50 nats and adds half a nat to the
    mean. It ruins the RMSE if its excess is above 10 nats and its squared error is ten times the
    sum over all but the worst three rows.
    """
    excess = unseen["nll"] - unseen["nll"].median()
    ruins = excess > max(50, len(excess) / 2)
    if "squared_error" in unseen and len(excess) >= 30:
        # On a log-like scale, a wild value costs little NLL.
        errors = unseen["squared_error"]
        ruins |= (excess > 10) & (errors > 10 * errors.sort().values[:-3].sum())
    return ruins & (excess >= excess.topk(min(3, len(excess))).values[-1])


def outliers(unseen: Pointwise, lines: NDArray[np.int64], unit: str) -> list[Check]:
    """Return a warning that names the outliers' lines, or no check if there are none."""
    nll, worst = unseen["nll"], outlier_mask(unseen).nonzero()[:, 0]
    if not len(worst):
        return []
    usual = nll.index_fill(0, worst, math.nan).nanmean().item()
    numbers = ", ".join(map(str, np.unique(lines[worst.numpy()])))
    finding = f"The target on {unit}{'s' * (len(worst) > 1)} {numbers} is far from its prediction; "
    finding += f"the other rows' nll is {usual:.3g}."
    remedy = "Look for a typing error or a totals row. If there is none, rare misses can be large."
    return [judge("outliers", (nll[worst].max() - nll.median()).item(), finding, remedy, warn=True)]


def leaks(encoding: Encoding, values: Tensor, targets: Tensor) -> list[Check]:
    """Return a warning if one column nearly gives the target away, and otherwise no check.

    The rows are sorted by the column, and each is predicted by the next. A miss is a change of
    class, or the squared change in a number's rank.
    """
    if len(encoding.features) < 2 or len(targets) < 30:
        return []
    generator = torch.Generator().manual_seed(0)
    sample = torch.randperm(len(targets), generator=generator)[:5000]
    values, targets = values[sample].nan_to_num(math.inf), targets[sample]
    is_number = targets.is_floating_point()
    if is_number:
        targets = torch.searchsorted(targets.sort().values, targets.contiguous())

    def miss(ordered: Tensor) -> float:
        changes = ordered.diff().double()
        return (changes.square() if is_number else changes != 0).sum().item()

    shuffled = torch.randperm(len(targets), generator=generator)
    # Each border between two groups of equal targets costs a miss even in a perfect order.
    by_chance, borders = miss(targets[shuffled]), miss(targets.sort().values)
    shares, design = {}, encoding.design
    for index, (feature, keys) in enumerate(zip(encoding.features, values.T, strict=True)):
        if design and (index == design.group or getattr(feature, "time_input", None)):
            continue  # The scores are for new groups and later times, which it cannot give away.
        keys = keys.clamp_min(-1) + 1 if isinstance(feature, CategoryFeature) else keys
        ordered = targets[keys.argsort(stable=True)]
        shares[feature.name] = max(0, miss(ordered) - borders) / max(by_chance - borders, 1e-9)
        if isinstance(feature, CategoryFeature) and is_number:
            keys = keys.sort().values
            same = (keys.diff() == 0) & (keys[1:] > 0)  # Rare labels have no number.
            if same.double().mean() > 0.8:
                within = ordered.diff()[same].double().square().sum().item()
                shares[feature.name] = within / max(by_chance, 1e-9)
    limit = _LEAK_OF_NUMBERS if is_number else _LEAK_OF_CLASSES
    names = [name for name in sorted(shares, key=shares.__getitem__) if shares[name] < limit]
    if not names:
        return []
    finding = f"{listed(names)} by itself nearly gives {quoted(encoding.outcome.name)} away."
    remedy = "If it is not known when you predict, the scores are too good: use --drop."
    return [judge("leak", shares[names[0]], finding, remedy, warn=True)]
