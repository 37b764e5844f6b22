"""A posterior is measured against what a user would otherwise do: the model, or one temperature."""

import math
from collections.abc import Callable
from dataclasses import replace

from dubito.diagnostics import quality
from dubito.diagnostics.quality import summed_nll
from dubito.inference import Problem
from dubito.posterior import NetworkPosterior
from dubito.predictive import Temperature

#: A search covers this factor on either side of 1, and ends at this precision in the logarithm.
_MAX_TEMPERATURE, _LOG_TOLERANCE = 100.0, 0.005


def best_temperature(nll: Callable[[float], float]) -> float:
    """Return the temperature that minimises a summed NLL.

    A standard normal prior on its logarithm, three times narrower below 1, keeps rows with no
    mistake among them from claiming certainty.
    """
    from scipy.optimize import minimize_scalar

    def loss(log_value: float) -> float:
        return nll(math.exp(log_value)) + log_value**2 / 2 * (1 if log_value > 0 else 10)

    bound = math.log(_MAX_TEMPERATURE)
    best = minimize_scalar(loss, bounds=(-bound, bound), options={"xatol": _LOG_TOLERANCE})
    return math.exp(best.x)


def with_one_temperature(problem: Problem, point: NetworkPosterior) -> NetworkPosterior | None:
    """Return the point estimate with the temperature, or the noise, that suits validation data.

    None means that the likelihood has neither, or that the user gave its noise.
    """
    if point.draws.log_noise.numel():
        return quality.with_noise_from_validation(problem, point)
    if not quality.has_classes(problem):
        return None
    pairs = list(point.predict_batches(quality.many_batches(problem, held_out=True)))

    def nll(value: float) -> float:
        return summed_nll((Temperature(value)(p).scored_like(p), y) for p, y in pairs)

    return replace(point, adjustments=(Temperature(best_temperature(nll)),))
