"""Stacking mixes several posteriors by the weights that predict best.

It is the stacking of predictive distributions (Yao et al. 2018, https://arxiv.org/abs/1704.02030).
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from dubito.checks import Check, worst_of_each
from dubito.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood
from dubito.posterior import NetworkPosterior, Posterior
from dubito.posterior.stacked import StackedPosterior
from dubito.predictive import Temperature

#: More draws resolve smaller weights, and more folds give a less biased score. Both cost time.
_DRAWS, _FOLDS = 400, 5
#: EM gets the steps that this many multiplications pay for, within bounds, or stops at a tolerance.
_EM_BUDGET, _MIN_STEPS, _MAX_STEPS, _TOLERANCE = 10**8, 200, 10_000, 1e-9


def weights(log_densities: Tensor) -> Tensor:
    """Return the weights w that maximise the mean of log Σₖ wₖ pᵢₖ, found by EM.

    Args:
        log_densities: log pᵢₖ, shape (values, members).

    >>> densities = torch.tensor([[0.8, 0.2]] * 3 + [[0.1, 0.7]], dtype=torch.float64)
    >>> round(weights(densities.log())[0].item() * 24, 5)
    19.0
    """
    densities = log_densities.double().clamp_min(-1e300).softmax(1)
    shares = densities.new_full(densities.shape[1:], 1 / densities.shape[1])
    for _ in range(max(_MIN_STEPS, min(_MAX_STEPS, _EM_BUDGET // densities.numel()))):
        gradient = densities.T @ (1 / (densities @ shares).clamp_min(1e-300)) / len(densities)
        shares = shares * gradient
        if gradient.max() < 1 + _TOLERANCE:
            break
    return shares / shares.sum()


def held_out_log_density(log_densities: Tensor, rows: Tensor) -> Tensor:
    """Return the stack's log density at each value, under weights fitted without its row."""
    result = log_densities.new_empty(len(log_densities))
    for fold in range(_FOLDS):
        in_fold = rows % _FOLDS == fold
        if in_fold.any():
            shares = weights(log_densities if in_fold.all() else log_densities[~in_fold])
            log_shares = shares.clamp_min(0.5 / _DRAWS).log()
            result[in_fold] = (log_densities[in_fold] + log_shares).logsumexp(1)
    return result


def stackable(
    posteriors: Mapping[str, Posterior], order: Sequence[str]
) -> dict[str, NetworkPosterior]:
    """Return the networks whose draws are of one kind with those of the best, which comes first."""
    kinds = {name: kind for name in order if (kind := _kind_of_draws(posteriors[name]))}
    best = next(iter(kinds.values()), None)
    return {
        name: posterior
        for name, posterior in posteriors.items()
        if isinstance(posterior, NetworkPosterior) and best and kinds.get(name) == best
    }


def _kind_of_draws(posterior: Posterior) -> tuple[Likelihood, int] | None:
    """Return the likelihood and its count of noise levels, unless calibration changed those."""
    if not isinstance(posterior, NetworkPosterior):
        return None
    likelihood, levels = posterior.likelihood, posterior.draws.log_noise.shape[1]
    is_plain = type(likelihood) is Bernoulli or (type(likelihood) is Gaussian and levels > 0)
    is_plain = is_plain or (type(likelihood) is Categorical and likelihood.class_dim in (-1, 1))
    is_tempered = any(isinstance(step, Temperature) for step in posterior.adjustments)
    return (likelihood, levels) if is_plain or not is_tempered else None


def stack(members: Mapping[str, NetworkPosterior], shares: Sequence[float]) -> StackedPosterior:
    """Mix the members by these shares, which are rounded to whole draws."""
    counts = [round(_DRAWS * share) for share in shares]
    used = {name: count for name, count in zip(members, counts, strict=True) if count}
    mix = ", ".join(f"{count / sum(counts):.0%} {name}" for name, count in used.items())
    doubts = [check for name in used for check in members[name].checks if check.verdict != "ok"]
    checks = Check("stacking", len(used), "ok", f"It mixes {mix}."), *worst_of_each(doubts)
    posteriors = [members[name] for name in used]
    return StackedPosterior(members=posteriors, counts=list(used.values()), checks=checks)
