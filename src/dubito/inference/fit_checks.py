"""Checks on what a posterior predicts, whichever method made it."""

import math

import torch

from dubito.checks import Check, judge
from dubito.inference.posterior import SampledPosterior
from dubito.inference.problem import Problem
from dubito.predictive import Predictive, scores
from dubito.predictive.scores import COVERAGE_LEVEL, Pointwise

#: Misses smaller than this are not worth a warning, however many rows prove them.
_SLACK = 0.02
#: Enough draws for the mean prediction.
_DRAWS = 16


def on_unseen_rows(values: Pointwise, remedy: str) -> Check:
    """Is it overconfident by more than chance explains?"""
    count = len(values["nll"])
    if "covered" in values:
        coverage = values["covered"].mean().item()
        error = math.sqrt(COVERAGE_LEVEL * (1 - COVERAGE_LEVEL) / count)
        return judge(
            "coverage",
            coverage,
            f"95% intervals held {coverage:.0%} of {count:,} unseen values.",
            f"They are too narrow. {remedy}",
            warn=coverage < COVERAGE_LEVEL - _SLACK - 2.5 * error,
        )
    # Even perfect probabilities show some error on a finite sample, so simulate how much.
    confidence, generator = values["confidence"], torch.Generator().manual_seed(0)
    by_chance = torch.stack(
        [
            scores.calibration_error(confidence, torch.bernoulli(confidence, generator=generator))
            for _ in range(100 if count < 10**5 else 5)
        ]
    )
    gap = scores.calibration_error(confidence, values["correct"]).item()
    return judge(
        "calibration",
        gap,
        f"Confidence was off by {gap:.1%} on {count:,} unseen labels; "
        f"chance alone gives {by_chance.mean():.1%}.",
        f"The probabilities cannot be taken at face value. {remedy}",
        warn=gap > _SLACK + by_chance.quantile(0.99).item(),
    )


def require_summaries(problem: Problem) -> None:
    """Find out now if a likelihood of the user's own lacks what the checks will ask of it."""
    start, batch = problem.starts[:1], problem.sample[0]
    batch = batch.take(slice(2)) if batch.divisible else batch
    outputs = problem.network.outputs(start.weights, start.buffers, batch.inputs)
    predictive = Predictive(outputs, problem.likelihood, start.log_noise)
    if not predictive.is_classes:
        _ = predictive.variance if problem.validation is None else predictive.quantile(0.4)


def on_training_rows(problem: Problem, posterior: SampledPosterior) -> list[Check]:
    """Does it do clearly worse than ignoring the inputs, even on the rows that it has seen?"""
    draws = posterior.draws[:: math.ceil(len(posterior.draws) / _DRAWS)]
    ours = constant = size = 0.0
    for batch in problem.sample:
        outputs = problem.network.checked_outputs(draws.weights, draws.buffers, batch.inputs)
        predictive = Predictive(outputs, problem.likelihood, draws.log_noise)
        targets = predictive.align(batch.targets)
        if predictive.is_classes:
            labels = targets[problem.likelihood.observed(targets)]
            counts = labels.unique(return_counts=True)[1].double()
            ours -= predictive.log_prob(batch.targets).sum().item()
            constant -= (counts * (counts / len(labels)).log()).sum().item()
        else:
            targets = targets.double()
            ours += (predictive.mean - targets).square().sum().item()
            constant += (targets - targets.mean(0)).square().sum().item()
            size = max(size, targets.square().mean().sqrt().item())
    if problem.rows < 20 * len(problem.sample) or constant <= 0:
        return []  # The constant is fitted to each batch, which flatters it on a few rows.
    ratio = min(ours / constant, 1e30)
    return [
        judge(
            "fit",
            ratio,
            f"The error on training rows is {ratio:.2g} times that of a constant prediction.",
            "The model has not learned the data. Standardise the inputs and numeric targets, "
            "widen the prior, or train for more epochs.",
            # The default prior explains large targets as noise, and ends near a constant.
            warn=ratio > (0.5 if problem.prior is None and size > 20 else 1.25),
        )
    ]
