"""This module checks what a posterior predicts, whichever method made it."""

import math

from dubito.checks import Check, judge, roughly
from dubito.data import overlap
from dubito.diagnostics.quality import DRAWS, error_ratio, has_classes
from dubito.inference import Problem
from dubito.inference.examination import SAMPLE_ROWS
from dubito.posterior import Draws, NetworkPosterior
from dubito.predictive import Predictive

#: A trained model must beat a constant's error, and a posterior may not be clearly worse.
_UNTRAINED, _UNLEARNED = 0.95, 1.25
#: The default prior explains targets above this size as noise, so they get this stricter ratio.
_LARGE_TARGETS, _UNLEARNED_IF_LARGE = 20, 0.5
#: Training on must keep this share of the gain, unless the error ratio left little gain to keep.
_MIN_KEPT_IN_TRAINING, _LITTLE_GAIN = 0.7, 0.9
#: A model that misses less than this share of the variance has probably fitted the noise too.
_MEMORISED = 0.005
#: From so many weights for each target on, a model may know its rows by heart.
VERY_FLEXIBLE = 0.5
MEMORISED_ADVICE = (
    "The model can fit its rows by heart, so its noise is a guess. Give validation data."
)


def require_summaries(problem: Problem) -> None:
    """Find out now if a likelihood of the user's own lacks what the checks will ask of it."""
    start, batch = problem.starts[:1], problem.sample[0]
    batch = batch.take(slice(2)) if batch.divisible else batch
    outputs = problem.network.outputs(start.weights, start.buffers, batch.inputs)
    predictive = Predictive(outputs, problem.likelihood, start.log_noise)
    if not predictive.is_classes:
        _ = predictive.variance if problem.validation is None else predictive.quantile(0.4)


def looks_trained(problem: Problem) -> list[Check]:
    """Check that the model beats a constant, for methods that take its weights as they are."""
    remedy = "The model looks untrained. Train it first, or use db.MCLMC() or db.Ensemble()."
    return _against_a_constant(problem, problem.starts, remedy, _UNTRAINED, _UNTRAINED)


def on_training_rows(problem: Problem, posterior: NetworkPosterior) -> list[Check]:
    """Check that the posterior is not clearly worse than a constant on rows that it has seen."""
    if any(check.name == "fit" for check in posterior.checks):
        return []
    return _against_a_constant(
        problem,
        posterior.draws[:: math.ceil(len(posterior.draws) / DRAWS)],
        "The model has not learned the data. Standardise the inputs and numeric targets, "
        "widen the prior, or train for more epochs.",
        _UNLEARNED,
        _UNLEARNED_IF_LARGE if problem.prior is None else _UNLEARNED,
    )


def kept_quality(before: Problem, after: Draws) -> list[Check]:
    """Warn if training on from a trained model lost much of its gain, or else return nothing."""
    rows = before.validation_sample or before.sample
    old, new = (error_ratio(before, draws, rows) for draws in (before.starts, after))
    if old is None or new is None or old > _LITTLE_GAIN:
        return []
    if (kept := (1 - new) / (1 - old)) > _MIN_KEPT_IN_TRAINING:
        return []
    finding = f"Training on kept only {max(0, kept):.0%} of the model's gain over a constant."
    remedy = "Lower learning_rate, standardise the inputs, or use db.Laplace()."
    return [judge("quality", kept, finding, remedy, warn=True)]


def target_count(problem: Problem) -> int:
    return problem.rows * problem.sample[0].targets[0].numel()


def validation_is_unseen(problem: Problem) -> list[Check]:
    """Warn if the validation rows are training rows and would flatter the model."""
    weights = sum(parameter.numel() for parameter in problem.network.module.parameters())
    # One graph for both is an easy slip, where only a mask tells the rows apart.
    if weights < VERY_FLEXIBLE * target_count(problem) and problem.sample[0].divisible:
        return []
    is_sample_enough = problem.max_rows or sum(b.rows for b in problem.sample) == problem.rows
    training = problem.sample if is_sample_enough else problem.data.chunks(SAMPLE_ROWS)
    if (share := overlap.copied_share(training, problem.validation_sample)) < 1 / 2:
        return []
    finding = f"Of the validation rows that were compared, {share:.0%} are training rows."
    remedy = "They flatter the model, so the tuning and the checks are wrong. Give unseen rows."
    return [judge("validation", share, finding, remedy, warn=True)]


def memorisation(problem: Problem, draws: Draws) -> list[Check]:
    """Warn if a regression has fitted its rows by heart, or else return nothing.

    This is for methods that train to a mode, or stay near the model's weights.
    """
    targets = target_count(problem)
    if problem.validation_sample or not draws.log_noise.numel() or draws.weights.shape[1] < targets:
        return []
    ratio = error_ratio(problem, draws[-DRAWS:], problem.sample)
    if ratio is None or ratio > _MEMORISED:
        return []
    finding = f"With more weights than targets, it misses only {ratio:.2%} of their variance."
    return [judge("noise", ratio, finding, MEMORISED_ADVICE, warn=True)]


def _against_a_constant(
    problem: Problem, draws: Draws, remedy: str, limit: float, limit_if_large: float
) -> list[Check]:
    """Warn if the ratio of the training error to a constant's is above the limit.

    `limit_if_large` takes the place of `limit` where the targets are large numbers.
    """
    if (ratio := error_ratio(problem, draws, problem.sample)) is None:
        return []
    sizes = [b.targets.double().square().mean().sqrt().item() for b in problem.sample]
    if not has_classes(problem) and max(sizes) > _LARGE_TARGETS:
        limit = limit_if_large
    error = "error" if has_classes(problem) else "squared error"
    finding = f"The {error} on training rows is {roughly(ratio)} times "
    finding += "that of a constant prediction."
    return [judge("fit", ratio, finding, remedy, warn=ratio > limit)]
