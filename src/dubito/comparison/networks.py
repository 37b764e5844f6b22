"""This module fits several methods to one model, and scores them on the same rows."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from dubito.checks import updated
from dubito.comparison.ranking import Comparison, MethodResult, attempt, ranked
from dubito.data import BatchReader, Data
from dubito.diagnostics import fit_checks, held_out_checks
from dubito.errors import InputError
from dubito.fitting import fitted, posed
from dubito.inference import Problem
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.base import Method, all_methods, as_method
from dubito.methods.map import MAP, trained_start
from dubito.network import Output
from dubito.posterior.base import HoldsPosterior, Posterior, as_posterior, with_data
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import brief


def compare(
    model: nn.Module | None,
    data: Any,
    test: Any,
    *,
    likelihood: LikelihoodChoice | None = None,
    methods: Sequence[Method | Posterior] | Mapping[str, Method | Posterior] | None = None,
    prior: PriorChoice | Posterior | None = None,
    validation: Any = None,
    batch_size: int | None = None,
    batch: BatchReader | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
    n_jobs: int | None = None,
) -> Comparison:
    """Fit each method to `data`, and rank them by their NLL on `test`.

    The other arguments are as for `fit`. The result also stacks the methods: it finds the weights
    w that maximise Σᵢ log Σₖ wₖ pₖ(yᵢ) (Yao et al. 2018, https://arxiv.org/abs/1704.02030).

    A model that looks untrained is trained once, for all of them. Doubts are listed in the result
    and not issued as warnings, and a method that fails does not stop the others.

    Args:
        methods: A list, or a mapping from names. None means the model as it is, `Laplace`,
            `SWAG`, `Subspace` and `SGMCMC`. Posteriors or estimators that are already fitted may
            stand among them. If all are, `model`, `data` and `likelihood` may be None.

    >>> x = torch.randn(200, 1)
    >>> y = 2 * x[:, 0] + 0.5 * torch.randn(200)
    >>> train, test = (x[:100], y[:100]), (x[100:], y[100:])
    >>> model, methods = nn.Linear(1, 1), [db.Laplace()]
    >>> _ = nn.init.constant_(model.weight, 2), nn.init.zeros_(model.bias)
    >>> db.compare(model, train, test, likelihood="gaussian", methods=methods).verdict
    'Only Laplace ran.'
    """
    if methods is None:
        defaults = {cls.__name__: cls() for cls in all_methods() if cls.is_compared_by_default}
        methods = {"as it is": MAP(epochs=0), **defaults}
    named = _named(methods)
    options = {"prior": prior, "validation": validation, "batch_size": batch_size, "output": output}
    run = Run.start(seed, n_jobs, progress)
    fresh = {name: method for name, method in named.items() if isinstance(method, Method)}
    outcomes: dict[str, MethodResult | str] = {}
    if fresh:
        if model is None or likelihood is None:
            raise InputError(
                f"{next(iter(fresh))} is yet to be fitted. Give model, data and likelihood."
            )
        with posed(model, data, likelihood, run, batch=batch, **options) as problem:
            test = problem.test_rows(test)
            checks = fit_checks.looks_trained(problem) if len(problem.starts) == 1 else []
            if any(check.verdict != "ok" for check in checks):
                problem = replace(problem, starts=trained_start(problem, 0, run))
            fits = {name: partial(_fit, problem, method, test) for name, method in fresh.items()}
            tasks = [
                (partial(attempt, fits[name]), replace(run, label=f"{name}: ")) for name in fits
            ]
            outcomes |= zip(fresh, run.map(tasks, problem.network.placement.device), strict=True)
    for name in (name for name in named if name not in fresh):
        posterior, rows = with_data(named[name], test, "compare")
        outcomes[name] = attempt(partial(_as_fitted, posterior, rows), run)
    return ranked({name: outcomes[name] for name in named})


def _as_fitted(posterior: Posterior, test: Any, run: Run) -> MethodResult:
    if posterior.has_seen(test):
        raise InputError("it was fitted to many of the test rows.")
    return _scored(posterior, test, Method.remedy, 0.0)


def _fit(problem: Problem, method: Method, test: Data, run: Run) -> MethodResult:
    started = time.perf_counter()
    posterior = fitted(problem, method, run)
    return _scored(posterior, test, method.remedy, time.perf_counter() - started)


def _scored(posterior: Posterior, test: Any, remedy: str, seconds: float) -> MethodResult:
    values = posterior.pointwise(test)
    checks = updated(posterior.checks, held_out_checks.of(values, None, remedy))
    return MethodResult(replace(posterior, checks=checks), values, seconds)


def _named(methods: Any) -> dict[str, Any]:
    """Return the entries by name. Methods in a list are named as they would be typed."""
    if not isinstance(methods, Mapping | list | tuple):
        raise InputError("methods must be a list, as in [db.Laplace(), db.SWAG()].")
    named: dict[str, Any] = {}
    for key, entry in methods.items() if isinstance(methods, Mapping) else enumerate(methods):
        if isinstance(entry, Posterior | HoldsPosterior) and not isinstance(entry, type):
            name = f"fitted {brief(as_posterior(entry, 'compare').method).partition('(')[0]}"
            name += f" ({key})" * (name in named)
        else:
            name = brief(as_method(entry)).removesuffix("()")
        named[str(key) if isinstance(methods, Mapping) else name] = entry
    if not named:
        raise InputError("methods is empty.")
    return named
