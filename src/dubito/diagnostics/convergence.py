"""This module checks whether chains, particles and ensemble members can be trusted.

Weights are not identifiable, so all is judged on predictions. A network's chains sit in
different modes and pooling them is the point, so R-hat and the effective sample size are taken
within each chain. Between chains we ask only that none fits much worse than the others.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dubito.algorithms.smc import Population
from dubito.checks import Check, judge
from dubito.diagnostics import mixing
from dubito.inference import Problem, mean_log_likelihood
from dubito.likelihoods import observe
from dubito.posterior import Draws

#: Mixing is judged on so many predictions: more would steady the median, and take longer.
_PROBES = 24
#: R-hat compares the quarters of a chain, and each needs two draws to have a variance.
_MIN_DRAWS = 8
#: R-hat within a chain warns and fails above these. Lower limits would ask for longer runs.
_R_HAT_WARN, _R_HAT_FAIL = 1.4, 2.5
#: Chains warn and fail at these gaps in nats per value, beyond so many sds within a chain.
_GAP_WARN, _GAP_FAIL, _GAP_SDS = 1, 20, 3
#: SMC's evidence is too low with fewer particles than this, or a higher correlation over moves.
_MIN_PARTICLES, _MAX_MEMORY = 32, 0.6
#: Members that differ by less than this share of the spread between rows count as one solution.
_MIN_VARIETY = 1e-4
_LONGER = "Run longer: raise warmup and thin, or for a table use --effort thorough."


def of_chains(
    problem: Problem, draws: Draws, chains: int, least: int = 20, longer: str = _LONGER
) -> list[Check]:
    """Check that chains have mixed and agree. `least` is the fewest effective draws that pass."""
    length = len(draws) // chains
    if length < _MIN_DRAWS:
        finding = f"Each chain kept {length} draws, too few to tell whether it mixed."
        return [judge("ess", length, finding, f"Keep at least {_MIN_DRAWS}.", warn=True)]
    probes = _predictions(problem, draws)
    if problem.region is None and problem.is_linear:
        # Its weights are identifiable, and show directions that the training rows do not.
        probes = draws.weights[:, _evenly(torch.arange(draws.weights.shape[1]))].double()
    series = probes.reshape(chains, length, -1).mT.cpu()
    checks = _mixing(series, least, longer)
    if chains > 1:
        checks.append(_agreement(problem, draws, chains))
    return checks


def _mixing(series: Tensor, least: int, longer: str = _LONGER) -> list[Check]:
    """Check R-hat and the effective sample size, of predictions `(chains, probes, draws)`."""
    chains, _, length = series.shape
    frozen = series.amin(-1) == series.amax(-1)
    r_hats = mixing.r_hat(series, 4).nan_to_num(math.inf, math.inf).masked_fill(frozen, math.inf)
    sizes = mixing.effective_size(series).nan_to_num(1).clamp(1, length).masked_fill(frozen, 1)
    r_hat, ess = float(np.median(r_hats.numpy())), float(np.median(sizes.numpy(), axis=1).sum())

    finding = f"R-hat of predictions within chains is {r_hat:.2f}; 1 means settled."
    remedy = f"The chains are still drifting. {longer}"
    warn, fail = r_hat > _R_HAT_WARN, r_hat > _R_HAT_FAIL
    drift = judge("r_hat", r_hat, finding, remedy, warn=warn, fail=fail)

    finding = f"The {chains * length:,} draws are worth about {ess:,.0f} independent ones."
    remedy = f"That is too few to trust the intervals. {longer}"
    return [drift, judge("ess", ess, finding, remedy, warn=ess < max(least, 5 * chains))]


def _agreement(problem: Problem, draws: Draws, chains: int) -> Check:
    """Check that no chain fits the training rows much worse than the best does."""
    length = len(draws) // chains
    offsets = torch.linspace(0, length - 1, min(length, 16)).long()
    index = (length * torch.arange(chains)[:, None] + offsets).flatten()
    fits = mean_log_likelihood(problem, draws[index], problem.sample).reshape(chains, -1)
    elements = sum(b.targets.numel() for b in problem.sample) / sum(b.rows for b in problem.sample)
    typical = fits.median(1).values / elements
    gap = (typical.max() - typical.min()).nan_to_num(math.inf, math.inf).item()
    within_sd = (fits.std(1) / elements).nan_to_num(0).median().item()
    return judge(
        "agreement",
        gap,
        f"The best and worst chains differ by {gap:.2f} in log-likelihood per training value.",
        "Some are stuck in a poor mode, which blurs the predictions. Outliers and a target that "
        "is often exactly one value can cause this; otherwise try another seed.",
        warn=gap > _GAP_WARN + _GAP_SDS * within_sd,
        fail=gap > _GAP_FAIL + _GAP_SDS * within_sd,
    )


def of_particles(population: Population) -> Check:
    """Check that SMC had enough particles, and that its moves decorrelated them."""
    few = len(population.particles) < _MIN_PARTICLES
    return judge(
        "mixing",
        population.memory,
        f"Over {population.stages} stages, the particles' fit after their moves was correlated "
        f"{population.memory:.2f} with that before.",
        "They are too few, so the evidence is too low. Raise draws."
        if few
        else "They lag behind, so the evidence is too low. Raise moves, or use db.NUTS().",
        warn=few or population.memory > _MAX_MEMORY,
    )


def variety(problem: Problem, draws: Draws) -> Check:
    """Check that an ensemble's members differ, as otherwise it claims a false certainty."""
    predictions = _predictions(problem, draws)
    size = predictions.std(correction=0).clamp_min(1e-30)
    ratio = (predictions.std(0).mean() / size).item()
    finding = f"Members' predictions differ by {ratio:.1%} of the spread between rows."
    remedy = "They found the same solution, so the epistemic part means nothing. Use db.MCLMC()."
    return judge("variety", ratio, finding, remedy, warn=ratio < _MIN_VARIETY)


def _predictions(problem: Problem, draws: Draws) -> Tensor:
    """Return means, or the log-odds of the observed class, on training rows: `(draws, probes)`."""
    batch = max(problem.sample, key=lambda b: int(problem.likelihood.observed(b.targets).sum()))
    if batch.divisible:
        counted = problem.likelihood.observed(batch.targets).reshape(batch.rows, -1).any(1)
        batch = batch.take(_evenly(counted.nonzero()[:, 0]))
    parts = []
    for start in range(0, len(draws), 32):
        part = draws[start : start + 32]
        outputs = problem.network.outputs(part.weights, part.buffers, batch.inputs).double()
        log_noise = part.log_noise.double()
        predicted, targets, observed = observe(problem.likelihood, outputs, batch, log_noise)
        chosen = _evenly(observed.flatten().nonzero()[:, 0])
        parts.append(predicted.locations(targets).flatten(1)[:, chosen])
    return torch.cat(parts)


def _evenly(index: Tensor) -> Tensor:
    """Return up to `_PROBES` evenly spaced entries of the index."""
    return index[torch.linspace(0, len(index) - 1, min(len(index), _PROBES)).long()]
