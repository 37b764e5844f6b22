"""This module tunes the prior, the noise and the softmax temperature, so that they do no harm.

The evidence assumes that the weights are a mode and that the curvature is exact. Far from either,
it chooses a spread that swamps the model. So its choice is only where each search starts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.checks import Check, judge
from dubito.data import Batch
from dubito.diagnostics import quality
from dubito.diagnostics.baselines import best_temperature
from dubito.diagnostics.quality import MAX_STRIDES, MIN_IMPROVEMENT, MIN_KEPT
from dubito.likelihoods import Bernoulli, Categorical, log_mean_likelihood
from dubito.methods.laplace.approximation import FEW_DRAWS, LaplaceApproximation
from dubito.methods.laplace.evidence import Hyperparameters
from dubito.network.observation import observe
from dubito.posterior import HeadGaussian
from dubito.posterior.representations.laplace import RecordingCache
from dubito.predictive import Predictive
from dubito.predictive.widening import widened

#: The spread is judged on so many training rows where each trial costs passes, and for classes on
#: up to so many where it does not.
_SPREAD_ROWS, _CLASS_ROWS = 256, 8192
#: A trial's draws hold at most so many outputs, since all are kept while a temperature is found.
_TRIAL_OUTPUTS = 2**25
#: On training rows, spread and temperature may cost this share of the gain over a constant, and
#: the spread alone half of it. For numbers a smaller gain counts as the floor, lest a weak signal's
#: honest spread be cut.
_TOLERATED_LOSS, _NUMBERS_GAIN_FLOOR = 0.025, 1.0
#: A classifier's training NLL may grow by the first factor, and up to the second if that NLL is
#: optimistic. benchmarks/defaults.py has models of both kinds.
_MIN_GROWTH, _MAX_GROWTH = 1.04, 8.0
#: The growth allowed is the optimism up to this, and beyond it the optimism's root.
_PLAIN_OPTIMISM = 1.5
#: A temperature that gains so many nats in all passes the likelihood ratio's test, at about 5%.
_SIGNIFICANT_NATS = 2
#: A model with 95% accuracy gets this many rows right by chance less than once in a hundred times.
_ROWS_THAT_SHOW_MEMORY = 100
#: A cost on training rows counts with so many standard errors added.
_MARGIN_ERRORS = 2
#: On validation rows, the widest prior is taken that is surely within this share of the best NLL.
_VALIDATION_SLACK = 0.005
#: A step narrows the prior by at most the first factor, and all steps by about the second.
_MAX_STEP, _MAX_NARROWING = 1e3, 1e9
#: A cost grows as a power of the prior's variance, which is 1 for small costs, and is taken as this
#: until a step has shown it. A step aims at this share of what is allowed.
_FIRST_EXPONENT, _AIM = 0.7, 0.7


class Tuned(NamedTuple):
    """This is the outcome of tuning.

    Attributes:
        counted_twice: The share of the noise's variance that the outputs' own variance stands for.
    """

    hyperparameters: Hyperparameters
    softmax_temperature: float = 1.0
    checks: Sequence[Check] = ()
    counted_twice: float = 0.0


#: Takes a softmax temperature, and returns the NLL of each observed target.
_Losses = Callable[[float], Tensor]


class _Trials:
    """Trials predict fixed rows under many priors, and share the passes that they can."""

    def __init__(
        self, approximation: LaplaceApproximation, batches: Sequence[Batch], *, held_out: bool
    ) -> None:
        self._approximation, self._memo = approximation, RecordingCache()
        self._problem, expansion = approximation.problem, approximation.expansion
        head, point = expansion.head, expansion.point
        if head is None:
            rows = _TRIAL_OUTPUTS // (FEW_DRAWS * approximation.example_outputs.numel())
            batches = quality.thin_rows(
                batches, max(1, rows if held_out else min(rows, _SPREAD_ROWS))
            )
        self._batches = list(batches)
        seen = [approximation.observed(b, held_out=True) for b in batches if head and held_out]
        familiarity = approximation.familiarity if approximation.widening and held_out else None
        sites = familiarity.sites if familiarity else ()
        if not seen or (sites and len(seen[0].features) != len(sites)):
            arguments = point.network, point.weights, point.buffers
            path = head.path if head else None
            seen = [observe(*arguments, batch.inputs, sites, path) for batch in batches]
        self._observations = seen
        self._factors = [
            familiarity.factors(familiarity(o)[:, 0], approximation.widening)
            if familiarity
            else None
            for o in seen
        ]

    def predictions(self, hyperparameters: Hyperparameters) -> Callable[[float], list[Predictive]]:
        """Predict at a covariance temperature of 1, since tuning would only undo any other."""
        network, points = self._problem.network, self._problem.starts
        gaussian = replace(self._approximation.gaussian(hyperparameters), memo=self._memo)
        if gaussian.mode != "exact":  # All candidates meet the same draws, so few can rank them.
            gaussian = replace(gaussian, draws=min(FEW_DRAWS, gaussian.draws))
        if isinstance(gaussian, HeadGaussian):
            parts = [gaussian.after(network, observation) for observation in self._observations]
        else:
            parts = [gaussian.outputs(network, points, batch.inputs) for batch in self._batches]
        pairs = [(part.draws, part.latent) for part in parts]
        gaussian = replace(gaussian, blocks=())
        arguments = self._problem.likelihood, self._approximation.log_noise(hyperparameters)

        def at(temperature: float) -> list[Predictive]:
            tempered = replace(gaussian, softmax_temperature=temperature).tempered
            return self._widened(
                [Predictive(tempered(d), *arguments, latent) for d, latent in pairs]
            )

        return at

    def losses(self, hyperparameters: Hyperparameters) -> _Losses:
        predictions = self.predictions(hyperparameters)
        return functools.cache(lambda temperature: self._nll(predictions(temperature)))

    def model_losses(self, hyperparameters: Hyperparameters) -> _Losses:
        """Return the losses of the model with no spread, and with these hyperparameters' noise."""
        problem = self._problem
        arguments = problem.likelihood, self._approximation.log_noise(hyperparameters)
        outputs = [o.outputs[None].to(problem.network.layout.dtype) for o in self._observations]

        def at(temperature: float) -> Tensor:
            plain = [Predictive(part / temperature, *arguments) for part in outputs]
            return self._nll(self._widened(plain))

        return functools.cache(at)

    def _widened(self, predictions: list[Predictive]) -> list[Predictive]:
        """Widen classes on validation rows, so that their temperature allows for it."""
        pairs = zip(predictions, self._factors, strict=True)
        return [widened(p, f) if f is not None and p.is_classes else p for p, f in pairs]

    def _nll(self, predictions: Sequence[Predictive]) -> Tensor:
        """Return each target's NLL times its weight, with the weights scaled to a mean of 1."""
        pairs = []
        for p, batch in zip(predictions, self._batches, strict=True):
            if batch.offsets is None and batch.bounds is None:
                pairs.append(p.for_scoring(batch).weighted_losses(batch.targets))
            else:
                logs = log_mean_likelihood(p.likelihood, p.given, batch, p.given.new_zeros(1, 0))
                pairs.append((-logs, batch.weights_like(logs).double()))
        losses, weights = map(torch.cat, zip(*pairs, strict=True))
        return losses * weights / weights.mean().clamp_min(1e-300)


def tuned(
    approximation: LaplaceApproximation, start: Hyperparameters, *, noise_is_honest: bool
) -> Tuned:
    """Tune what the user left open, on validation rows if there are any.

    Args:
        noise_is_honest: The noise is already the error on unseen rows, with the spread in it.
    """
    problem = approximation.problem
    has_logits = type(problem.likelihood) in (Categorical, Bernoulli)
    is_cheap = approximation.expansion.head is not None
    if problem.validation_sample:
        if problem.prior is not None and not problem.starts.log_noise.numel():
            return Tuned(start)
        batches = problem.validation_sample
        if is_cheap:
            batches = quality.many_batches(problem, held_out=True)
        trials = _Trials(approximation, batches, held_out=True)
        if has_logits:
            return _classes_on_validation(trials, start)
        return Tuned(_numbers_on_validation(approximation, trials, start))
    batches = problem.sample
    if is_cheap and has_logits:  # A few mistakes decide an accurate classifier's NLL.
        batches = quality.thin_rows(quality.many_batches(problem, held_out=False), _CLASS_ROWS)
    trials = _Trials(approximation, batches, held_out=False)
    if noise_is_honest:
        return _within_the_noise(approximation, trials, start)
    return _keeping_the_fit(approximation, trials, start, has_logits and problem.prior is None)


def _best(losses: _Losses) -> float:
    return best_temperature(lambda temperature: losses(temperature).sum().item())


def _upper_bound(values: Tensor, errors: float) -> float:
    """Return the mean plus so many standard errors."""
    return (values.mean() + errors * values.std(correction=0) / math.sqrt(len(values))).item()


def _narrowed(hyperparameters: Hyperparameters, factor: float) -> Hyperparameters:
    return hyperparameters._replace(precisions=factor * hyperparameters.precisions)


def _classes_on_validation(trials: _Trials, start: Hyperparameters) -> Tuned:
    """Give each prior its best temperature, and take the widest that is as good as the best.

    The model with one temperature is the limit of a narrow prior, and the first to beat.
    """
    model = trials.model_losses(start)
    best, tried = model(_best(model)), []

    def is_as_good(nll: Tensor) -> bool:
        return _upper_bound(nll - best, 1) <= _VALIDATION_SLACK * best.mean().item()

    for power in range(round(math.log10(_MAX_NARROWING)) + 1):
        losses = trials.losses(hyperparameters := _narrowed(start, 10.0**power))
        nll = losses(temperature := _best(losses))
        tried.append((Tuned(hyperparameters, temperature), nll))
        if nll.mean() < (1 - _VALIDATION_SLACK) * best.mean():
            best = nll
        elif any(is_as_good(nll) for _, nll in tried):
            break
    choice = next((choice for choice, nll in tried if is_as_good(nll)), tried[-1][0])
    finding = f"The softmax temperature is {choice.softmax_temperature:.3g}, tuned with the prior."
    return choice._replace(checks=[Check("tuning", choice.softmax_temperature, "ok", finding)])


def _numbers_on_validation(
    approximation: LaplaceApproximation, trials: _Trials, hyperparameters: Hyperparameters
) -> Hyperparameters:
    """Search factors on the noise's precision and on the prior's, in turn."""
    problem = approximation.problem
    fields = [("noise_precision", 3)] if problem.starts.log_noise.numel() else []
    fields += [("precisions", 10)] if problem.prior is None else []

    def nll(candidate: Hyperparameters) -> float:
        return trials.losses(candidate)(1).mean().item()

    for field, stride in fields * len(fields):
        hyperparameters = _line_search(nll, hyperparameters, field, stride)
    return hyperparameters


def _line_search(
    loss: Callable[[Hyperparameters], float], start: Hyperparameters, field: str, stride: float
) -> Hyperparameters:
    """Scale one field by ever smaller powers of `stride`, for as long as that lowers the loss."""

    def at(power: float) -> Hyperparameters:
        return start._replace(**{field: stride**power * getattr(start, field)})

    power, loss_at = 0.0, functools.cache(lambda power: loss(at(power)))
    for step in (1, -1, 0.5, -0.5, 0.25, -0.25):
        for _ in range(MAX_STRIDES):
            if not loss_at(power + step) < loss_at(power) - MIN_IMPROVEMENT:
                break
            power += step
    return at(power)


def _narrowed_until(
    excess: Callable[[Hyperparameters], float], hyperparameters: Hyperparameters
) -> tuple[Hyperparameters, float]:
    """Narrow the prior until a cost, as a share of what is allowed, is at most 1."""
    factor, exponent, share = 1.0, _FIRST_EXPONENT, excess(hyperparameters)
    while factor < _MAX_NARROWING and share > 1:
        step = min(_MAX_STEP, (share / _AIM) ** (1 / exponent))
        factor, hyperparameters = factor * step, _narrowed(hyperparameters, step)
        share, before = excess(hyperparameters), share
        exponent = min(1, max(_FIRST_EXPONENT, math.log(before / max(share, 1e-9), step)))
    return hyperparameters, factor


def _within_the_noise(
    approximation: LaplaceApproximation, trials: _Trials, hyperparameters: Hyperparameters
) -> Tuned:
    """Keep the outputs' variance to half of the error on unseen rows, of which it is a part."""

    def variance(candidate: Hyperparameters) -> float:
        parts = [
            p.epistemic.flatten() / p.aleatoric.flatten() for p in trials.predictions(candidate)(1)
        ]
        return torch.cat(parts).mean().item()

    if approximation.problem.prior is None:
        hyperparameters = _narrowed_until(lambda h: 2 * variance(h), hyperparameters)[0]
    return Tuned(hyperparameters, counted_twice=min(0.5, variance(hyperparameters)))


def _keeping_the_fit(
    approximation: LaplaceApproximation, trials: _Trials, start: Hyperparameters, tempers: bool
) -> Tuned:
    """Take the widest prior, and then the temperature, that nearly keep the training NLL."""
    problem, model = approximation.problem, trials.model_losses(start)
    # Overconfidence that shows even on training rows can only be greater on new ones.
    least = max(1.0, _best(model)) if tempers else 1.0
    if model(1).sum() - model(least).sum() < _SIGNIFICANT_NATS:
        least = 1.0
    nll = model(least).mean().item()
    gain = max(quality.constant_nll(problem) - nll, quality.GAIN_FLOOR)
    if not math.isfinite(gain):
        return Tuned(start)
    if quality.has_classes(problem):
        for_spread = min(_TOLERATED_LOSS * gain / 2, (_MIN_GROWTH - 1) * nll)
        for_both = min(_TOLERATED_LOSS * gain, (_growth(model) - 1) * nll) if tempers else 0
        for_spread = max(for_spread, for_both / 4, 1e-9)
    else:
        for_spread = for_both = _TOLERATED_LOSS * max(gain, _NUMBERS_GAIN_FLOOR) / 2
    latest: list[_Losses] = []

    def cost(temperature: float) -> float:
        """Return the growth of the NLL, with a margin since few rows may hide what it costs."""
        return _upper_bound(latest[0](temperature) - model(least), _MARGIN_ERRORS)

    def excess(candidate: Hyperparameters) -> float:
        latest[:] = [trials.losses(candidate)]
        return cost(least) / for_spread

    hyperparameters, factor, temperature = start, 1.0, least
    if problem.prior is None and not approximation.is_exact:
        hyperparameters, factor = _narrowed_until(excess, start)
    else:
        excess(start)
    if tempers and _growth(model) > _MIN_GROWTH:
        temperature = _largest(lambda t: cost(t) <= for_both, least)
    kept = min(1, max(0, 1 - (latest[0](temperature).mean().item() - nll) / gain))
    finding = f"On training rows it keeps {kept:.0%} of the model's gain over a constant"
    changes = [f"{factor:,.0f} times the evidence's prior precision"] * (factor > 1)
    changes += [f"a softmax temperature of {temperature:.3g}"] * (temperature > 1)
    finding += f", with {' and '.join(changes)}." if changes else "."
    remedy = "The posterior is too wide. Leave the prior to be tuned, or give validation data."
    if tempers and _growth(model) > _PLAIN_OPTIMISM:
        finding += " The model knows those rows by heart, so only validation data can show"
        finding += " whether it is still overconfident."
    check = judge("spread", kept, finding, remedy, warn=kept < MIN_KEPT)
    return Tuned(hyperparameters, temperature, [check])


def _growth(model: _Losses) -> float:
    """Return the factor by which the training NLL may grow.

    On unseen rows of a calibrated model, sharper logits raise the NLL. Where they lower it, the
    rows flatter the model, and the more so, the more overconfident it is on new ones.
    """
    if len(model(1)) < _ROWS_THAT_SHOW_MEMORY:
        return _MIN_GROWTH
    sharpest = min(model(temperature).sum().item() for temperature in (1, 0.8, 0.64, 0.5))
    total = model(1).sum().item()
    optimism = total / max(sharpest, 1e-12)
    if optimism < _PLAIN_OPTIMISM:
        return max(_MIN_GROWTH, optimism if total - sharpest > _SIGNIFICANT_NATS else 1)
    return min(_MAX_GROWTH, max(_PLAIN_OPTIMISM, math.sqrt(optimism)))


def _largest(holds: Callable[[float], bool], least: float) -> float:
    """Return the largest temperature, up to four times the least, for which a condition holds."""
    low, high = least, 4 * least
    for _ in range(8):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
