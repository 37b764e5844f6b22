"""`compare`: several methods on one model, scored on the same rows."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dubito.base.data import Data
from dubito.base.run import Run
from dubito.base.settings import brief
from dubito.checks import updated
from dubito.errors import InputError
from dubito.fitting import fitted
from dubito.inference import landscape
from dubito.inference.checking import fit_checks, unseen_checks
from dubito.inference.flat_prior import PriorChoice
from dubito.inference.problem import Problem
from dubito.inference.ranking import Comparison, Trial, attempt, ranked
from dubito.likelihoods import Likelihood
from dubito.methods import MAP, SGMCMC, SWAG, Laplace, Subspace
from dubito.methods.map import trained_start
from dubito.methods.method import Method, as_method
from dubito.network.modules import Output

_DEFAULTS = {
    "as it is": MAP(epochs=0),
    "Laplace": Laplace(),
    "SWAG": SWAG(),
    "Subspace": Subspace(),
    "SGMCMC": SGMCMC(),
}


def compare(
    model: nn.Module,
    data: Any,
    test: Any,
    *,
    likelihood: str | Likelihood,
    methods: Sequence[Method] | Mapping[str, Method] | None = None,
    prior: PriorChoice | None = None,
    validation: Any = None,
    batch_size: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
    n_jobs: int | None = None,
) -> Comparison:
    """Fit each method to `data`, and rank them by their NLL on `test`. The rest is as for `fit`.

    A model that looks untrained is trained once, for all of them. Doubts are listed in the result
    and not issued as warnings, and a method that fails does not stop the others.

    Args:
        methods: A list, or a mapping from names. None means the model as it is, `Laplace`,
            `SWAG`, `Subspace` and `SGMCMC`.
    """
    named = _named(_DEFAULTS if methods is None else methods)
    options = {"prior": prior, "validation": validation, "batch_size": batch_size, "output": output}
    with landscape.posed(model, data, likelihood, seed, progress, n_jobs, **options) as (
        problem,
        run,
    ):
        unseen = problem.test_rows(test)
        if len(problem.starts) == 1 and any(
            c.verdict != "ok" for c in fit_checks.looks_trained(problem)
        ):
            problem = replace(problem, starts=trained_start(problem, 0, run))
        tasks = [
            (functools.partial(_trial, problem, method, unseen), replace(run, label=f"{name}: "))
            for name, method in named.items()
        ]
        outcomes = dict(zip(named, run.each(tasks, problem.network.placement.device), strict=True))
    return ranked(outcomes)


def _trial(problem: Problem, method: Method, test: Data, run: Run) -> Trial | str:
    def work() -> Trial:
        started = time.perf_counter()
        posterior = fitted(problem, method, run)
        seconds, values = time.perf_counter() - started, posterior._pointwise(test)
        checks = updated(posterior.checks, unseen_checks.of(values, None, method._remedy))
        return Trial(replace(posterior, checks=checks), values, seconds)

    return attempt(work)


def _named(methods: Any) -> dict[str, Method]:
    if isinstance(methods, Mapping):
        named = {str(name): as_method(method) for name, method in methods.items()}
    elif isinstance(methods, list | tuple):
        named = {brief(as_method(method)).removesuffix("()"): method for method in methods}
    else:
        raise InputError("methods must be a list, as in [db.Laplace(), db.SWAG()].")
    if not named:
        raise InputError("methods is empty.")
    return named
