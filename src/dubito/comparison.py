"""`compare`: several methods on one model, scored on the same rows."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dubito.base.data import Data
from dubito.base.settings import brief
from dubito.errors import FitError, InputError, TrustWarning, summarise
from dubito.fitting import fitted
from dubito.inference import examination, fit_checks, landscape, unseen_checks
from dubito.inference.flat_prior import PriorChoice
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.ranking import Comparison, Trial
from dubito.inference.stacking import Stacked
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
    trials: dict[str, Trial] = {}
    failures: dict[str, str] = {}
    with landscape.posed(model, data, likelihood, seed, progress, n_jobs, **options) as (
        problem,
        run,
    ):
        unseen = Data(test, problem.network.placement, name="test")
        examination.scan(unseen, problem.network, problem.likelihood)
        unseen = unseen.holding(unseen.whole)  # So that all see the same rows in the same order.
        if len(problem.starts) == 1 and any(
            c.verdict != "ok" for c in fit_checks.looks_trained(problem)
        ):
            problem = replace(problem, starts=trained_start(problem, 0, run))
        for name, method in named.items():
            started = time.perf_counter()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", TrustWarning)
                    posterior = fitted(problem, method, replace(run, label=f"{name}: "))
                    seconds, values = time.perf_counter() - started, posterior._pointwise(unseen)
            except (RuntimeError, ValueError, MemoryError) as error:
                ours = isinstance(error, InputError | FitError)
                failures[name] = str(error) if ours else summarise(error)
                continue
            found = unseen_checks.of(values, None, method._remedy)
            others = [c for c in posterior.checks if c.name not in {check.name for check in found}]
            trials[name] = Trial(replace(posterior, checks=(*others, *found)), values, seconds)
    comparison = Comparison.of(trials, failures, list(trials))
    members = {
        n: t.posterior for n, t in trials.items() if isinstance(t.posterior, NetworkPosterior)
    }
    if not comparison.weights:
        return comparison
    return replace(comparison, stacked=Stacked.of(members, list(comparison.weights.values())))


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
