"""This module checks predictions for rows that the posterior has never seen."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.checks import Check, judge, roughly
from dubito.predictive import Pointwise, guessing, scores
from dubito.predictive.scores import COVERAGE_LEVEL

#: Smaller misses, in probability or in nats, are not worth a warning however many rows prove them.
_SLACK, _NLL_SLACK = 0.02, 0.05
#: The coverage of a part of the rows may fall short by this.
_EVEN_SLACK = 0.05
#: A miss must also exceed so many standard errors, so that chance alone rarely warns.
_STANDARD_ERRORS = 2.5
#: With fewer values than these, a mean, a width or an error over rows is too noisy to judge.
_MIN_VALUES, _MIN_FOR_WIDTH, _MIN_ROWS = 8, 20, 30
#: Intervals say nothing once the predicted sd is so many times the typical error.
_MAX_WIDTH = 10
#: One value then counts for at most so many nats.
_MAX_ROW_GAIN = 1.0
#: The concordance takes all pairs of at most so many rows.
_MAX_PAIRED = 3000
#: So many outputs are each listed. Of more, only the first ones that draw a doubt are.
MAX_OUTPUTS = 8
NAMES = (
    "skill",
    "coverage",
    "evenness",
    "calibration",
    "width",
    "point_estimate",
    "linear_baseline",
)


class Baselines(NamedTuple):
    """These are the same rows' values under one network, and under that with one temperature."""

    model: Pointwise
    tempered: Pointwise | None = None
    name: str = "the model"


def of(values: Pointwise, baselines: Baselines | None, remedy: str) -> list[Check]:
    """Return all the held-out checks. Several numeric outputs are checked one by one."""
    values = resampled(values)
    columns = guessing.by_column(values) if "covered" in values else {}
    checks = [*skill(values), calibration(values, remedy), *width(values)]
    checks += evenness(values) if len(columns) == 1 else []
    if len(columns) > 1:
        # With more outputs a miss must be larger, so that chance warns no more often in all.
        errors = -NormalDist().inv_cdf(NormalDist().cdf(-_STANDARD_ERRORS) / len(columns))
        parts = {output: scores.of_column(values, places) for output, places in columns.items()}
        each = [
            check.of_output(output)
            for output, part in parts.items()
            for check in (
                *skill(part),
                calibration(part, remedy, errors),
                *width(part),
                *evenness(part, errors),
            )
        ]
        doubts = [check for check in each if check.verdict != "ok"]
        checks = each if len(columns) <= MAX_OUTPUTS else [*doubts[:MAX_OUTPUTS], *checks]
    if baselines is None:
        return checks
    model, tempered, name = baselines
    baselines = Baselines(resampled(model), tempered and resampled(tempered), name)
    return checks + against_the_point(values, baselines)


def resampled(values: Pointwise) -> Pointwise:
    """Return as many rows, in which each occurs in proportion to its weight, if it has one."""
    if "weight" not in values:
        return values
    ends, count = values["weight"].cumsum(0), len(values["weight"])
    places = torch.searchsorted(ends, (torch.arange(count).double() + 0.5) * ends[-1] / count)
    return {name: column[places] for name, column in values.items() if name != "weight"}


def concordance(values: Pointwise) -> list[Check]:
    """Check that, of two rows whose order is known, the earlier is mostly predicted to be so."""
    step = math.ceil(len(values["target"]) / _MAX_PAIRED)
    times, medians, censored = (values[name][::step] for name in ("target", "median", "censored"))
    is_known = (times[:, None] < times) & (censored == 0)[:, None]
    if is_known.sum() < _MIN_VALUES:
        return []
    share = ((medians - medians[:, None]).sign()[is_known].mean().item() + 1) / 2
    finding = (
        f"Of two unseen rows, it says rightly which event comes first {share:.0%} of the time."
    )
    remedy = "The model found nothing in these inputs that carries over to new rows."
    return [judge("skill", 2 * (1 - share), finding, remedy, warn=share <= 0.5)]


def skill(values: Pointwise) -> list[Check]:
    """Check that the model beats ignoring the inputs: by RMSE for numbers, by NLL for classes.

    A few values can decide either score. So where it fails, a bounded score is asked too: the
    error in ranks for numbers, and the Brier score for classes.
    """
    if "censored" in values:
        return concordance(values)
    targets, columns = values["target"], values["column"].long()
    sizes = columns.bincount().clamp_min(1)
    if "squared_error" in values:
        deviations = targets - (columns.bincount(targets) / sizes)[columns]
        # Dividing first keeps the sums of the largest squares finite.
        error, constant = (
            math.sqrt((squares / len(targets)).sum())
            for squares in (values["squared_error"], deviations.square())
        )
        ratio = error / constant if constant else None
        ratio = ratio and ratio * math.sqrt(1 - len(sizes) / len(targets))
        baseline = "always predicting the mean"
    else:
        _, kinds, counts = (columns + len(sizes) * targets).unique(False, True, True)
        frequencies = counts[kinds] / sizes[columns]
        constant = -frequencies.log().sum()
        ratio = (values["nll"].sum() / constant).item() if constant else None
        if ratio and ratio >= 1:  # Overconfidence ruins the NLL, but not the Brier score.
            ratio = min(ratio, (values["brier"].sum() / (1 - frequencies).sum()).item())
        baseline = "guessing by how common each class is"
    if ratio is None or len(targets) < _MIN_VALUES:
        return []
    finding = f"The error on unseen rows is {roughly(ratio)} times that of {baseline}."
    if ratio >= 1 and "median" in values and (in_ranks := _skill_in_ranks(values)) is not None:
        finding = (
            f"Measured in ranks, the error on unseen rows is {roughly(in_ranks)} times that of "
            "always predicting the median. The RMSE, which the largest misses decide, is "
            f"{roughly(ratio)} times that of {baseline}."
        )
        ratio = in_ranks
    elif ratio < 1 and not _is_surely_better(values):
        finding += " That difference is within its error."
    remedy = "The model found nothing in these inputs that carries over to new rows."
    return [judge("skill", ratio, finding, remedy, warn=ratio >= 1)]


def _is_surely_better(values: Pointwise) -> bool:
    """Tell whether a bounded score or the main one beats guessing by two standard errors."""
    guessed = guessing.pointwise(values)
    gains = (guessed[name] - values[name] for name in (guessed.keys() & values) - {"correct"})
    scaled = (gain / gain.abs().max().clamp_min(1e-300) for gain in gains)
    return any(gain.mean() > 2 * standard_error(gain, values["row"]) for gain in scaled)


def _skill_in_ranks(values: Pointwise) -> float | None:
    """Return the error in ranks over a constant's, or None unless it is less, and not by chance.

    Each target and each predicted median is replaced by its place among its column's targets, from
    -1/2 to 1/2. No value can then count for much, and the target's scale does not matter. Unlike a
    rank correlation, the error also grows if the predictions are all too high or too low.
    """
    columns = values["column"].long()
    error = constant = covariance = spread = 0.0
    for members in filter(len, columns.argsort().split(columns.bincount().tolist())):
        targets, medians = values["target"][members].numpy(), values["median"][members].numpy()
        distinct, kinds, counts = np.unique(targets, return_inverse=True, return_counts=True)
        places = (counts.cumsum() - counts / 2) / len(targets) - 0.5
        actual, predicted = places[kinds], np.interp(medians, distinct, places)
        error += np.square(predicted - actual).sum()
        constant += actual @ actual
        covariance += predicted @ actual
        spread += len(targets) * predicted.var()
    # With no skill, the correlation of n independent rows has a standard error of 1/√(n - 1).
    rows = len(values["row"].unique())
    is_chance = covariance * math.sqrt(rows - 1) <= _STANDARD_ERRORS * math.sqrt(constant * spread)
    return None if is_chance or error >= constant else math.sqrt(error / constant)


def calibration(values: Pointwise, remedy: str, errors: float = _STANDARD_ERRORS) -> Check:
    """Check that the model is not overconfident by more than chance explains."""
    count = len(values["nll"])
    if "covered" in values:
        coverage = values["covered"].mean().item()
        error = math.sqrt(COVERAGE_LEVEL * (1 - COVERAGE_LEVEL) / count)
        if values["row"].max() >= _MIN_ROWS:  # The values of one row tend to miss together.
            error = max(error, standard_error(values["covered"], values["row"]))
        finding = f"95% intervals held {coverage:.0%} of {count:,} unseen values."
        finding += " Censored ones are completed by the model." * ("censored" in values)
        warn = coverage < COVERAGE_LEVEL - _SLACK - errors * error
        return judge("coverage", coverage, finding, f"They are too narrow. {remedy}", warn=warn)
    # Even perfect probabilities show some error on a finite sample, so simulate how much.
    confidence, generator = values["confidence"], torch.Generator().manual_seed(0)
    repeats = 100 if count < 10**5 else 5
    simulated = (torch.bernoulli(confidence, generator=generator) for _ in range(repeats))
    by_chance = torch.stack([scores.calibration_error(confidence, hits) for hits in simulated])
    if "row" in values and _MIN_ROWS < len(values["row"].unique()) < count:
        misses = values["correct"] - confidence  # Those of one row tend to go together.
        by_chance *= max(
            1, standard_error(misses, values["row"]) * count / misses.norm().clamp_min(1e-9).item()
        )
    gap = scores.calibration_error(confidence, values["correct"]).item()
    finding = f"Confidence was off by {gap:.1%} on {count:,} unseen labels; "
    limit = _SLACK + by_chance.quantile(0.99).item()
    finding += f"chance alone gives {by_chance.mean():.1%}, and up to {limit:.1%} passes."
    # Conformal calibration, which is the default, leaves the probabilities as they are.
    remedy = remedy.replace("db.calibrate", 'db.calibrate with method="temperature"')
    remedy = f"The probabilities cannot be taken at face value. {remedy}"
    return judge("calibration", gap, finding, remedy, warn=gap > limit)


def evenness(values: Pointwise, errors: float = _STANDARD_ERRORS) -> list[Check]:
    """Warn if the intervals hold on average, but not for the highest or the lowest predictions."""
    count, covered = len(values["covered"]) // 5, values["covered"]
    if count < _MIN_ROWS or "censored" in values or calibration(values, "").verdict != "ok":
        return []
    order = values["mean"].argsort(stable=True)
    ends = {"lowest": order[:count], "highest": order[-count:]}
    end, rows = min(ends.items(), key=lambda pair: covered[pair[1]].mean())
    if len(values["row"][rows].unique()) < _MIN_ROWS:  # They may be one season, or one group.
        return []
    coverage, least = covered[rows].mean().item(), COVERAGE_LEVEL - _EVEN_SLACK
    error = math.sqrt(least * (1 - least) / count)
    if coverage >= least - errors * max(error, standard_error(covered[rows], values["row"][rows])):
        return []
    finding = f"For the {end} fifth of the predictions, 95% intervals held only {coverage:.0%}."
    remedy = (
        "The noise is larger there than the model allows. Predict the target's logarithm, or "
        'give a network a second output and likelihood="heteroscedastic".'
    )
    return [judge("evenness", coverage, finding, remedy, warn=True)]


def width(values: Pointwise) -> list[Check]:
    """Warn of intervals so wide that they say nothing, or else return no check."""
    if "variance" not in values or "censored" in values or len(values["variance"]) < _MIN_FOR_WIDTH:
        return []
    ratio = (values["variance"].median() / values["squared_error"].mean()).sqrt().item()
    finding = f"The predicted sd is {roughly(ratio)} times the typical error on unseen rows."
    remedy = "The intervals are far wider than they need be. db.calibrate can narrow them."
    return [judge("width", ratio, finding, remedy, warn=True)] if ratio > _MAX_WIDTH else []


def against_the_point(values: Pointwise, baselines: Baselines) -> list[Check]:
    """Check that the NLL is not clearly worse than that of one network."""
    advice = "The uncertainty costs more than it gives. Compare methods, with their defaults."
    return against(values, baselines, "point_estimate", advice)


def against(values: Pointwise, baselines: Baselines, check: str, advice: str) -> list[Check]:
    """Check that the NLL is not clearly worse than that of a simpler model.

    For numbers, a network gets the noise that suits these rows, as it has none of its own.
    """
    model, tempered, name = baselines
    is_classes, count = "correct" in values, len(values["nll"])
    rival = model if is_classes or tempered is None else tempered
    gains = (rival["nll"] - values["nll"]).clamp(-1e6, 1e6).nan_to_num(0)
    if count < _MIN_VALUES:
        return []
    gain, error = gains.mean().item(), standard_error(gains, values["row"])
    finding = f"On {count:,} unseen values its NLL is {_mean_nll(values)}, against "
    finding += f"{_mean_nll(model)} for {name}"
    if tempered is not None:
        remedy = "one temperature" if is_classes else "its noise fitted to them"
        finding += f" and {_mean_nll(tempered)} with {remedy}"
    # A few huge losses inflate the error, so the losses are also judged with a cap on each.
    capped = gains.clamp(-_MAX_ROW_GAIN, _MAX_ROW_GAIN)
    is_clear = capped.mean() < -_STANDARD_ERRORS * standard_error(capped, values["row"])
    warn = gain < -_NLL_SLACK - (0 if is_clear else _STANDARD_ERRORS * error)
    return [judge(check, gain, f"{finding}.", advice, warn=warn)]


def _mean_nll(values: Pointwise) -> str:
    return f"{values['nll'].mean().item():.3g}"


def standard_error(values: Tensor, rows: Tensor) -> float:
    """Return the standard error of the mean, where only different rows need be independent."""
    sums = rows.long().bincount(values - values.mean())[rows.long().unique()]
    if len(sums) < 2:
        return math.inf
    return math.sqrt(sums.square().sum() * len(sums) / (len(sums) - 1)) / len(values)
