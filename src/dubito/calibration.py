"""This module corrects a posterior's predictions on rows that it has never seen."""

import math
import warnings
from dataclasses import replace
from typing import Any, Literal, TypeVar, cast

from torch import Tensor

from dubito.checks import Check, judge, updated, warn_about
from dubito.data import Shard
from dubito.diagnostics import held_out_checks, quality
from dubito.errors import InputError, TrustWarning
from dubito.posterior import Posterior, with_data
from dubito.predictive import Adjustment, Conformal, Predictive, Temperature

Calibrated = TypeVar("Calibrated")

#: With fewer values, there is no finite 95% conformal interval, and a temperature is noisy.
_MIN_CONFORMAL_VALUES, _MIN_TEMPERATURE_VALUES = 19, 50
#: The search covers this factor either side of 1. A best value at an end counts as unsettled.
_MAX_TEMPERATURE = 100.0
#: These checks judged the posterior before calibration.
_OUTDATED = (*held_out_checks.NAMES, "conformal")


def calibrate(
    posterior: Calibrated, data: Any, *, method: Literal["conformal", "temperature"] = "conformal"
) -> Calibrated:
    """Return a new posterior with the same draws, whose predictions are calibrated on `data`.

    `data` must have had no part in training or tuning. Split conformal prediction covers at level
    1 - α by the ⌈(n + 1)(1 - α)⌉-th smallest of n scores (Angelopoulos and Bates 2021,
    https://arxiv.org/abs/2107.07511). Temperature scaling turns class probabilities p into
    softmax(log p / T) (Guo et al. 2017, https://arxiv.org/abs/1706.04599).

    Args:
        posterior: Or a fitted estimator, whose data are `(X, y)`. The result is then an estimator.
        method: "conformal" changes only `interval` and `prediction_set`, which then hold at least
            their level on average, however wrong the model. "temperature" scales the logarithms
            of the probabilities, or for numbers the noise, to the least NLL.

    >>> x = torch.randn(600)
    >>> y = 2 * x + 0.5 * torch.randn(600)
    >>> posterior = db.exact.linear_regression(x[:100], y[:100])
    >>> calibrated = db.calibrate(posterior, (x[100:], y[100:]))
    >>> 0.94 < db.evaluate(calibrated, (x[100:], y[100:]))["coverage"] < 0.96
    True
    """
    if method not in ("conformal", "temperature"):
        raise InputError(f'method is {method!r}. Choose "conformal" or "temperature".')
    if isinstance(data, Shard):
        raise InputError("calibrate cannot work on a Shard. Give every process all the rows.")
    calibrated, new_checks = _calibrated(*with_data(posterior, data, "calibrate"), method)
    warn_about(new_checks)
    holder: Any = posterior
    return (
        cast(Calibrated, calibrated)
        if isinstance(holder, Posterior)
        else holder.with_posterior(calibrated)
    )


def _calibrated(posterior: Posterior, data: Any, method: str) -> tuple[Posterior, list[Check]]:
    """Return the calibrated posterior, and its checks on these rows."""
    earlier = posterior.adjustments
    temperatures = tuple(step for step in earlier if isinstance(step, Temperature))
    if method == "temperature" and len(temperatures) < len(earlier):
        raise InputError("a temperature would void the conformal guarantee. Scale first.")
    if posterior.has_seen(data):
        raise InputError("the model was fitted to many of these rows. Calibrate on others.")
    posterior = replace(posterior, adjustments=temperatures)
    adjustment: Adjustment
    if method == "conformal":
        adjustment = Conformal.of(posterior.predictions(data))
        count = len(adjustment.scores)
        finding = f"Intervals and sets hold their level on average, by {count:,} unseen values."
        remedy = "So few give wide ones, or none."
        check = judge("conformal", count, finding, remedy, warn=count < _MIN_CONFORMAL_VALUES)
    else:
        adjustment, check, count = _best_temperature(posterior, data)
    if not count:
        raise InputError("there is nothing to calibrate on: every label is ignored.")
    posterior = replace(posterior, adjustments=(*temperatures, adjustment))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TrustWarning)  # Of too few values, as the check says.
        values = posterior.pointwise(data)
    alternative = "temperature" if method == "conformal" else "conformal"
    new_checks = [*held_out_checks.of(values, None, f'Try method="{alternative}".'), check]
    new_checks = [c for c in new_checks if c.name != "width" or method == "temperature"]
    checks = [check for check in posterior.checks if check.name not in _OUTDATED]
    return replace(posterior, checks=updated(checks, new_checks)), new_checks


def _best_temperature(posterior: Posterior, data: Any) -> tuple[Temperature, Check, int]:
    """Return the temperature of least NLL, its check, and the number of values behind it."""
    from scipy.optimize import minimize_scalar

    pairs = [_averaged_over_draws(p, targets) for p, targets in posterior.predictions(data)]
    count = sum(int(p.likelihood.observed(p.align(targets)).sum()) for p, targets in pairs)

    def nll(log_value: float) -> float:
        scaled = Temperature(math.exp(log_value))
        return quality.summed_nll((scaled(p).scored_like(p), targets) for p, targets in pairs)

    bound = math.log(_MAX_TEMPERATURE)
    best = minimize_scalar(nll, bounds=(-bound, bound), options={"xatol": 1e-7}).x
    is_flat = min(nll(-bound), nll(bound)) <= nll(best) + 1e-6
    # With no mistake among the rows, the best temperature is 0, which would claim certainty.
    value = 1.0 if is_flat and nll(-bound) <= nll(bound) else math.exp(best)
    is_classes = pairs[0][0].is_classes
    what = "temperature" if is_classes else "factor on the noise"
    name = "softmax_temperature" if is_classes else "noise_factor"
    finding = f"The {what} is {value:.3g}, from {count:,} unseen values."
    remedy = "They do not settle it. Give more, with some that the model gets wrong."
    check = judge(name, value, finding, remedy, warn=is_flat or count < _MIN_TEMPERATURE_VALUES)
    return Temperature(value), check, count


def _averaged_over_draws(p: Predictive, targets: Tensor) -> tuple[Predictive, Tensor]:
    """Reduce a classifier's prediction to its mean over draws, all that a temperature needs."""
    if not p.is_classes:
        return p, targets
    logits = p.reduce(lambda part: part.log_probs_per_draw().logsumexp(0))
    labels = p.align(targets.to(logits.device))
    observed = p.likelihood.observed(labels)
    averaged = Predictive(logits[observed][None].double(), "categorical")
    averaged.weights, averaged.probabilities = (
        None if values is None else values[observed] for values in (p.weights, p.probabilities)
    )
    return averaged, labels[observed].long()
