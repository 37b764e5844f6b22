"""This module takes a model and data to a posterior."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dubito.checks import Check, warn_about, worst_of_each
from dubito.data import BatchReader, Shard
from dubito.diagnostics import baselines, fit_checks, held_out_checks, novelty, quality
from dubito.errors import InputError
from dubito.inference import Problem, identity
from dubito.likelihoods import LikelihoodChoice
from dubito.methods import noise
from dubito.methods.base import Method, as_method
from dubito.methods.laplace import default
from dubito.methods.laplace.method import Laplace
from dubito.methods.units import in_standard_units
from dubito.network import Output, placement_of
from dubito.posterior import NetworkPosterior, Posterior
from dubito.priors import Prior, PriorChoice, holds_tensors
from dubito.runtime import Run, seeded
from dubito.runtime.precision import without_autocast
from dubito.runtime.run import exclusive
from dubito.settings import brief, whole_number


def fit(
    model: nn.Module | Sequence[nn.Module],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    method: Method | None = None,
    prior: PriorChoice | Posterior | None = None,
    validation: Any = None,
    batch_size: int | None = None,
    batch: BatchReader | None = None,
    output: Output = None,
    max_rows: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Posterior:
    """Infer the posterior over the model's weights, `p(θ | data) ∝ p(data | θ) p(θ)`.

    The model and the global random state stay as they are.

    Args:
        model: Any module, or a list of trained ones as the starts of chains or members.
        data: An `(X, y)` pair, a `Dataset`, or a re-iterable of batches such as a `DataLoader`.
            Under torchrun, `db.Shard` of any of these.
        likelihood: "gaussian", "heteroscedastic", "student_t", "poisson", "negative_binomial",
            "bernoulli", "categorical", an object from `db.likelihoods`, or a loss such as
            `nn.CrossEntropyLoss()`.
        method: How to infer, with its settings. None is for a model that is trained: it picks
            the settings of `db.Laplace` that suit the model, and says which.
        prior: One for all parameters, a mapping by name pattern, or a Gaussian posterior from
            which to go on learning. None lets the method choose.
        validation: Unseen rows in any form of `data`, for early stopping and for checks.
        batch_size: Rows in a training step, for a pair or a `Dataset`.
        batch: Turns a batch of any form into `(inputs, targets)`, or `(inputs, targets, weights)`
            with a weight for each row. The posterior keeps it, to read further batches.
        output: Picks the tensor from what the model returns: an index, a name or a function.
        max_rows: Laplace's curvature is estimated from so many random rows, and scaled to all.
        seed: On one machine and engine, a seed gives one posterior for any `n_jobs`.
        progress: Show bars on standard error. None shows them in a terminal or a notebook.
        n_jobs: Processes for members and chains, or threads for the fused kernel; -1 for all cores,
            and -2 for all but one. None follows `joblib.parallel_config`, and without one works
            in this process, with as many threads as torch uses.
        checkpoint: A folder. The same call, made again after an interruption, goes on from there.

    Raises:
        InputError: Before the long work, if something cannot be used.
        FitError: If the run breaks down.

    >>> x = torch.tensor([[-1.0], [0.0], [1.0], [2.0], [3.0]])
    >>> y = torch.tensor([-1.0, 0.5, 1.0, 2.5, 2.0])
    >>> noise = db.likelihoods.Gaussian(noise_sd=0.5)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood=noise, method=db.MCLMC())
    >>> p = posterior.predict(torch.tensor([[4.0]]))
    >>> f"{p.mean.item():.0f} ± {p.std.item():.1f}"
    '3 ± 0.7'
    """
    method, run = None if method is None else as_method(method), Run.start(seed, n_jobs, progress)
    options: dict[str, Any] = {"prior": prior, "validation": validation, "batch_size": batch_size}
    options |= {"batch": batch, "output": output}
    if max_rows is not None:
        max_rows = whole_number("max_rows", max_rows, at_least=1)
        if method is not None and not isinstance(getattr(method, "method", method), Laplace):
            raise InputError(
                f"max_rows is for Laplace's curvature, and {brief(method)} needs all the rows."
            )
    # Shards can have no checkpoint, and every process should say so.
    folder, device = None if isinstance(data, Shard) else checkpoint, placement_of(model).device
    with exclusive(folder), _neutral(run, device):
        # A list of models is refused later, and a prior may speak of any parameter.
        is_general = prior is None or (isinstance(prior, Prior) and not holds_tensors(prior))
        if method is None and is_general and not isinstance(model, list | tuple):
            options["prepare"] = default.with_last_layer_only
        problem = Problem.pose(model, data, likelihood, **options)
        if max_rows is not None and max_rows < problem.rows:
            problem = replace(problem, max_rows=max_rows)
        if method is None:
            method, choice = default.chosen(problem)
            problem = replace(problem, checks=(choice, *problem.checks))
        if problem.data.processes.is_distributed:
            identity.require_same_everywhere(problem, method, run.seed)
            run = replace(run, workers=None, is_cluster=False)
        if checkpoint is not None:
            problem.require_unsharded("a checkpoint")
            device = problem.network.placement.device
            run = identity.checkpointed(run, checkpoint, identity.of(problem, method), device)
        posterior = fitted(problem, method, run)
    warn_about(posterior.checks)
    return posterior


def fitted(problem: Problem, method: Method, run: Run) -> Posterior:
    """Fit the method and attach all its checks, leaving any warning to the caller."""
    with seeded(run.child("method").seed, problem.network.placement.device):
        fit_checks.require_summaries(problem)
        posterior = in_standard_units(method, problem, run)
        if method.leaves_noise_untested(problem):
            posterior = noise.tested(problem, posterior, run.child("tested"))
        checks = [*problem.checks, *posterior.checks]
        checks += fit_checks.on_training_rows(problem, posterior)
        if posterior.familiarity is None:
            survey = novelty.InputSurvey(problem, posterior.draws)
            posterior = replace(posterior, familiarity=survey.familiarity())
        if (earlier := getattr(problem.prior, "familiarity", None)) is not None:
            latest = posterior.familiarity
            posterior = replace(posterior, familiarity=latest.after(earlier) if latest else earlier)
        if problem.validation is not None:
            checks += fit_checks.validation_is_unseen(problem)
            checks += _on_validation_rows(problem, posterior, method.remedy)
    observations = problem.observations if posterior.draws.log_noise.numel() else 0
    return replace(posterior, checks=worst_of_each(checks), point=None, observations=observations)


def _on_validation_rows(problem: Problem, posterior: NetworkPosterior, remedy: str) -> list[Check]:
    """Check the posterior, and compare it with the one network that it started from."""
    values = posterior.pointwise(problem.validation)
    if posterior.is_point_estimate:
        return held_out_checks.of(values, None, remedy)
    start = problem.starts if posterior.point is None else posterior.point
    point = quality.point_estimate(replace(problem, starts=start[:1]))
    tempered = baselines.with_one_temperature(problem, point)
    scores = (rival and rival.pointwise(problem.validation) for rival in (point, tempered))
    name = "the model" if len(problem.starts) == 1 else "the first model"
    name = name if posterior.point is None else "one trained network"
    return held_out_checks.of(values, held_out_checks.Baselines(*scores, name), remedy)  # type: ignore[arg-type, call-arg]


@contextlib.contextmanager
def posed(model: Any, data: Any, likelihood: Any, run: Run, /, **options: Any) -> Iterator[Problem]:
    """Pose a problem for anything but `fit`. Inside, the global random state is the run's."""
    with exclusive(), _neutral(run, placement_of(model).device):
        problem = Problem.pose(model, data, likelihood, **options)
        problem.require_unsharded("this function")
        yield problem


@contextlib.contextmanager
def _neutral(run: Run, device: torch.device) -> Iterator[None]:
    """Set aside the caller's random state, inference mode and autocast."""
    with torch.inference_mode(False), without_autocast(device), seeded(run.seed, device):
        yield
