"""This module estimates the noise of a regression that may have learnt its rows by heart.

Its residuals then say nothing, and nor does leaving a row out of the last layer, whose features
have seen that row. So a copy is trained anew without some rows, until it fits the others as well
as the model does. What it loses on the rows that it never saw is added to the noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.algorithms.adam import Adam, cosine_decay
from dubito.checks import Check, judge
from dubito.data import Batch, Data
from dubito.data.sources import DEFAULT_BATCH_SIZE
from dubito.diagnostics import fit_checks, quality
from dubito.diagnostics.fit_checks import VERY_FLEXIBLE
from dubito.errors import InputError
from dubito.inference import Problem, Target
from dubito.inference.examination import SAMPLE_ROWS
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.inference.minibatches import CyclingBatches
from dubito.likelihoods import Poisson
from dubito.methods.base import Method
from dubito.methods.units import in_standard_units
from dubito.network import inspection, modules
from dubito.posterior import Draws, NetworkPosterior
from dubito.predictive import Predictive
from dubito.priors import Normal
from dubito.runtime import Run

#: From so many weights for each target, the residuals flatter the model, and copies are made.
_FLEXIBLE = 0.1
#: A copy leaves out one row in so many. Up to as many are made, until so many rows were left out.
_STRIDE, _ENOUGH_ROWS = 4, 300
#: A copy makes at most so many steps at each of these rates, and is scored at so many of them.
_STEPS, _RATES, _SCORINGS = 1500, (1e-2, 1e-3), 100
#: The copies may make so many multiplications, which is some tens of seconds on one core.
_AFFORDABLE = 1e12
#: A model that misses less than this share of the variance has probably fitted the noise too.
_MEMORISED = 0.05
#: A copy loses on a row at most so many times what it loses on one row in twenty.
_WILDEST = 3
#: Counts whose squared residuals are below this share of their rates have been fitted too well.
_MIN_DISPERSION = 0.5
#: A loss on unseen rows counts if it is so many standard errors above zero.
_STANDARD_ERRORS = 2
#: A copy that misses less than this share of the variance is near enough to any model.
_NEARLY_ALL = 0.005
#: A noise that was inferred stands, unless the error on unseen rows is so many times as large.
_CONTRADICTED = 2
#: Where there is hardly any noise, a copy's error is mostly that of its own brief training. It can
#: then be four times the sd of a model that is right.
_CONTRADICTED_IF_PRECISE = 5
_FLAT_PRIOR = Normal(precision=1e-10)

_RowSource = Data | Sequence[Batch]


class HonestNoise(NamedTuple):
    """This is a problem whose noise holds for unseen rows, as far as that can be told.

    Attributes:
        is_raised: The noise is now the whole error on unseen rows.
    """

    problem: Problem
    checks: Sequence[Check] = ()
    is_raised: bool = False


def mended(problem: Problem, posterior: NetworkPosterior, run: Run) -> NetworkPosterior:
    """Raise the noise of a posterior that stays near the model and has its training residuals."""
    if isinstance(problem.prior, GaussianPrior):  # No copy could know what the earlier rows taught.
        return posterior
    draws = posterior.draws
    if problem.validation is not None or not draws.log_noise.numel() or len(problem.starts) > 1:
        return replace(
            posterior, checks=(*posterior.checks, *fit_checks.memorisation(problem, draws))
        )
    honest = with_honest_noise(problem, run.child("noise"), may_refuse=False)
    if honest.is_raised:
        draws = replace(draws, log_noise=draws.log_noise.maximum(honest.problem.starts.log_noise))
    checks = honest.checks or fit_checks.memorisation(problem, draws)
    return replace(posterior, draws=draws, checks=(*posterior.checks, *checks))


def checked(problem: Problem, posterior: NetworkPosterior, run: Run) -> NetworkPosterior:
    """Mend a noise that was inferred with the weights, if unseen rows clearly contradict it.

    A chain or a family that starts at a model which knows its rows by heart may never leave it.
    """
    draws = posterior.draws
    if not (_is_flexible(problem, draws) and draws.log_noise.numel()) or problem.region is not None:
        return posterior
    problem = replace(problem, starts=problem.with_fitted_noise(draws[-1:]))
    other = mended(problem, quality.with_noise_from_validation(problem, posterior), run)
    if (other.draws.log_noise - draws.log_noise).mean(0).max() > math.log(_CONTRADICTED):
        return other
    return replace(posterior, checks=(*posterior.checks, *fit_checks.memorisation(problem, draws)))


def tested(problem: Problem, posterior: NetworkPosterior, run: Run) -> NetworkPosterior:
    """Raise a noise that only training rows vouch for, if unseen rows clearly contradict it.

    A floor is one number for all outputs, so `problem` must be in the user's units.
    """
    draws = posterior.draws
    has_noise = draws.log_noise.numel() or hasattr(problem.likelihood, "min_sd")
    if not (has_noise and _is_flexible(problem, draws)) or isinstance(problem.prior, GaussianPrior):
        return posterior
    start = problem.starts if posterior.point is None else posterior.point
    honest = with_honest_noise(replace(problem, starts=start[:1]), run, may_refuse=False)
    others = tuple(check for check in posterior.checks if check.name != "noise")
    raised = replace(posterior, checks=(*others, *honest.checks))
    if honest.is_raised:
        draws = replace(draws, log_noise=draws.log_noise.maximum(honest.problem.starts.log_noise))
        raised = replace(raised, likelihood=honest.problem.likelihood, draws=draws)
    if rows := problem.validation_sample:
        raised = quality.with_noise_from_validation(problem, raised)
        gain = quality.mean_nll(posterior, rows) - quality.mean_nll(raised, rows)
        return raised if gain > math.log(_CONTRADICTED) else posterior
    if not honest.is_raised:
        return raised if any(check.value < _MEMORISED for check in honest.checks) else posterior
    added, variances = honest.checks[0].value ** 2, _target_variances(problem)
    old, new = (_typical_sds(p, problem, variances.numel()) for p in (posterior, raised))
    is_floor = not draws.log_noise.numel()
    widening = ((new / old).min() if is_floor else (new / old).log().mean().exp()).item()
    needed: float = _CONTRADICTED
    if added < _MEMORISED * variances.mean():
        # Separate runs agree on the training rows, but their spread on new ones holds such errors.
        needed = math.inf if posterior.chains > 1 else _CONTRADICTED_IF_PRECISE
    if widening < needed:
        return posterior
    if is_floor and added > _CONTRADICTED**2 * variances.min():
        finding = "Its sds are too small for unseen rows, and no one floor suits all its outputs."
        doubt = judge("noise", widening, finding, "Standardise the targets.", warn=True)
        return replace(posterior, checks=(*others, doubt))
    return raised


def _is_flexible(problem: Problem, draws: Draws) -> bool:
    return draws.weights.shape[1] >= VERY_FLEXIBLE * fit_checks.target_count(problem)


def _typical_sds(posterior: NetworkPosterior, problem: Problem, columns: int) -> Tensor:
    """Return the geometric mean of each column's predictive sd on the training rows."""
    sds = [p.std.reshape(-1, columns) for p, _ in posterior.predict_batches(problem.sample)]
    return torch.cat(sds).double().clamp_min(1e-300).log().mean(0).exp()


def _target_variances(problem: Problem) -> Tensor:
    """Return the variance of each column of targets, or of them all if their shapes differ."""
    targets = torch.cat([batch.targets.double().flatten() for batch in problem.sample])
    if len(shapes := {batch.targets.shape[1:] for batch in problem.sample}) == 1:
        targets = targets.view(-1, shapes.pop().numel())
    return targets.var(0, correction=0)


def with_honest_noise(problem: Problem, run: Run, *, may_refuse: bool = True) -> HonestNoise:
    network, likelihood = problem.network, problem.likelihood
    targets = fit_checks.target_count(problem)
    size = network.layout.size + sum(network.tensors[name].numel() for name in network.set_aside)
    whole = sum(parameter.numel() for parameter in network.module.parameters())
    is_very_flexible = whole >= VERY_FLEXIBLE * targets
    is_open = likelihood.means(6) > 0 and not getattr(likelihood, "noise_sd", None)
    has_floor = hasattr(likelihood, "min_sd")
    if problem.validation is not None:
        if not (is_open and has_floor and problem.validation_sample):
            return HonestNoise(problem)  # Tuning sets any other noise.
        gaps = _gaps(problem, problem.starts, problem.sample, problem.validation_sample)
        return _raised(problem, gaps, "the model")
    if type(likelihood) is Poisson and is_very_flexible:
        return HonestNoise(problem, _underdispersion(problem))
    if not is_open or whole < _FLEXIBLE * targets:
        return HonestNoise(problem)
    ratio = quality.error_ratio(problem, problem.starts, problem.sample, least=2 * _STRIDE)
    if ratio is None or ratio > 1 or (whole == network.layout.size and problem.is_linear):
        return HonestNoise(problem)
    finding = f"With {whole:,} weights, it misses {ratio:.2%} of the training targets' variance."
    doubt = judge("noise", ratio, finding, fit_checks.MEMORISED_ADVICE, warn=True)
    can_copy = size >= _FLEXIBLE * targets and (problem.starts.log_noise.numel() or has_floor)
    if can_copy and (copies := _gaps_of_copies(problem, run)) is not None:
        honest = _raised(problem, copies, "copies trained anew")
    elif size < VERY_FLEXIBLE * targets:
        honest = HonestNoise(problem)
    elif ratio < _MEMORISED and may_refuse:
        raise InputError(
            f"the model may have learnt its rows by heart, so they cannot show its noise. "
            f"{finding} Give validation=, or likelihood=db.likelihoods.Gaussian(noise_sd=...)."
        )
    else:
        return HonestNoise(problem, [doubt])
    # Frozen layers may have seen these rows too, and no copy can forget that.
    if whole - size >= VERY_FLEXIBLE * targets and ratio < _MEMORISED:
        return honest._replace(checks=[doubt])
    return honest


def _raised(problem: Problem, gaps: Tensor, loser: str) -> HonestNoise:
    """Add to the noise what was lost on unseen rows, `(rows, columns)`, unless that is chance."""
    by_row = gaps.mean(1)
    # A few huge losses inflate the standard error, so the losses are also judged with a cap.
    tried = by_row, by_row.clamp_max(by_row.quantile(0.9))
    if not any(t.mean() > _STANDARD_ERRORS * t.std() / math.sqrt(len(t)) for t in tried):
        return HonestNoise(problem)
    added, log_noise = gaps.mean(0).clamp_min(0), problem.starts.log_noise
    if log_noise.numel():
        added = added if len(added) == log_noise.shape[1] else added.mean()
        log_noise = ((2 * log_noise).exp() + added.to(log_noise)).log() / 2
        problem = replace(problem, starts=replace(problem.starts, log_noise=log_noise))
    else:
        likelihood: Any = problem.likelihood
        floor = math.sqrt(likelihood.min_sd**2 + added.mean().item())
        cap = likelihood.max_sd if (likelihood.max_sd or 0) > floor else None
        problem = replace(problem, likelihood=replace(likelihood, min_sd=floor, max_sd=cap))
    sd = added.mean().sqrt().item()
    finding = f"The noise includes an sd of {sd:.3g}, "
    finding += f"for the extra error of {loser} on {len(gaps):,} unseen rows."
    return HonestNoise(problem, [Check("noise", sd, "ok", finding)], is_raised=True)


def _underdispersion(problem: Problem) -> list[Check]:
    """Warn if counts are fitted better than their own noise allows, or else return nothing."""
    pairs = list(quality.point_estimate(problem).predict_batches(problem.sample))
    squares = sum((p.mean - p.align(targets)).square().sum().item() for p, targets in pairs)
    share = squares / sum(p.mean.sum().item() for p, _ in pairs)
    finding = f"The training residuals have {share:.0%} of the variance that Poisson counts have."
    remedy = "The model may know its rows by heart. Give validation data, or stop training earlier."
    return [judge("noise", share, finding, remedy, warn=True)] if share < _MIN_DISPERSION else []


def _gaps_of_copies(problem: Problem, run: Run) -> Tensor | None:
    """Return the `_gaps` of all the copies, or None if they would cost too much or break down."""
    copies = min(_STRIDE, math.ceil(_ENOUGH_ROWS * _STRIDE / problem.rows))
    batch = problem.sample[0]
    one_pass = problem.network.operations(batch.inputs) / batch.rows * problem.rows
    passes = len(_RATES) * (3 * _STEPS * min(1, DEFAULT_BATCH_SIZE / problem.rows) + _SCORINGS)
    if not (copies := min(copies, int(_AFFORDABLE / (passes * one_pass)))):
        return None
    whole, gaps = _on_distinct_rows(_with_all_weights(problem)), []
    if (ratio := quality.error_ratio(whole, whole.starts, whole.sample, least=2)) is None:
        return None
    ratio = float(f"{ratio:.2g}")
    for index in range(copies):
        child = run.child("copy", index, label=f"Noise, copy {index + 1} of {copies}")
        split = whole.with_validation_split(run, _STRIDE, 2 * _STRIDE, fold=index)
        if split.validation is None:
            return None
        training = replace(split, validation=None, prior=None)
        copy = in_standard_units(_Retraining(ratio), training, child).draws
        copy = replace(copy, log_noise=problem.starts.log_noise)
        gaps.append(_gaps(split, copy, split.data, split.validation))
    if not (joined := torch.cat(gaps)).isfinite().all():
        return None
    # A copy lacks whatever regularised the model, so its few wildest misses say little of it.
    return joined.clamp_max(_WILDEST * joined.quantile(0.95, dim=0).clamp_min(0))


def _on_distinct_rows(problem: Problem) -> Problem:
    """Return the problem in a form that depends only on the set of its rows.

    A row that repeats would be on both sides of a split. And every process makes the same copies.
    """
    data = problem.data.distinct()
    rows, sample = sum(b.rows for b in data.full_batches), list(data.chunks(SAMPLE_ROWS))
    starts = replace(problem.starts, log_noise=problem.starts.log_noise.round())
    sizes: Any = {"rows": rows, "batches": math.ceil(rows / DEFAULT_BATCH_SIZE), "shard_rows": None}
    return replace(
        problem, data=data, sample=quality.thin_rows(sample, SAMPLE_ROWS), starts=starts, **sizes
    )


def _gaps(problem: Problem, draws: Draws, seen: _RowSource, unseen: _RowSource) -> Tensor:
    """Return the unseen rows' squared errors less the mean of the seen, `(rows, columns)`."""
    return _squared_errors(problem, draws, unseen) - _squared_errors(problem, draws, seen).mean(0)


def _with_all_weights(problem: Problem) -> Problem:
    """Return the problem with all the weights trainable that were so in the user's model."""
    network = problem.network
    if not network.set_aside:
        return problem
    names = [*network.layout.shapes, *network.set_aside]
    network = network.with_module(modules.private_copy(network.module)).restricted_to(names)
    has_training_mode, moved = inspection.training_effects(network, problem.sample[0].inputs)
    buffers = {name: network.tensors[name].detach().clone()[None] for name in moved}
    starts = Draws(network.weights[None], problem.starts.log_noise, buffers)
    return replace(problem, network=network, starts=starts, has_training_mode=has_training_mode)


def _squared_errors(problem: Problem, draws: Draws, rows: _RowSource) -> Tensor:
    """Return each row's mean squared error for each noise level."""
    levels, parts = max(1, draws.log_noise.shape[1]), []
    for batch in rows.chunks(SAMPLE_ROWS) if isinstance(rows, Data) else rows:
        outputs = problem.network.outputs(draws.weights, draws.buffers, batch.inputs)
        p = Predictive(outputs.nan_to_num(1e15, 1e15, -1e15), problem.likelihood, draws.log_noise)
        squares = (p.mean.double() - p.align(batch.targets)).square()
        is_by_column = squares.ndim in (2, 3) and squares.shape[-1] == levels
        parts.append(squares.reshape(len(squares), -1, levels if is_by_column else 1).mean(1).cpu())
    return torch.cat(parts)


@dataclass(frozen=True)
class _Retraining(Method):
    """This trains fresh weights until their error, over a constant's, is `ratio`."""

    ratio: float = 0.0

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem = replace(problem, starts=problem.starting_point(1, run, redraw=True))
        problem = problem.with_fixed_noise()
        target = Target(
            problem, problem.flat_prior(_FLAT_PRIOR), for_mode=True, threads=run.threads
        )
        variance = _target_variances(problem).mean().item()
        best = SimpleNamespace(error=math.inf, draws=problem.starts)
        with run.stage("Training", len(_RATES) * _STEPS) as progress:
            for rate in _RATES:
                adam, batches = Adam(target.position(problem.starts)), CyclingBatches(problem)
                buffers = {name: values.clone() for name, values in problem.starts.buffers.items()}
                schedule = (rate * cosine_decay(_STEPS)).view(_SCORINGS, -1, 1, 1)
                best.carried = [adam, buffers, batches]
                for index in progress.loop(_SCORINGS, best):
                    if best.error <= self.ratio * variance:
                        continue  # A loop that runs to its end is marked as done in a checkpoint.
                    for step in schedule[index]:
                        adam.step(
                            target.minibatch_gradient(adam.position, buffers, next(batches)), step
                        )
                    progress(len(schedule[index]))
                    draws = target.draws(adam.position, buffers).map(torch.clone)
                    error = _squared_errors(problem, draws, problem.data).mean().item()
                    if error < best.error:
                        best.error, best.draws = error, draws
                if best.error <= max(self.ratio, _NEARLY_ALL) * variance:
                    break
        return self._posterior(problem, best.draws, "loop")
