"""This module compares models by how likely they made the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dubito.checks import Check, warn_about
from dubito.errors import InputError
from dubito.fitting import fitted, posed
from dubito.geometry import landscape
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.base import Method, as_method
from dubito.methods.laplace.method import Laplace
from dubito.methods.map import trained_start
from dubito.methods.subspace.method import Subspace
from dubito.network import Output
from dubito.plots import style
from dubito.posterior import Posterior
from dubito.priors import PriorChoice
from dubito.runtime import Run, seeded
from dubito.settings import real_number

_DEFAULT_METHOD = Laplace()
#: The scale of Kass & Raftery (1995), by the least log odds.
_STRENGTHS = ((5, "very strongly"), (3, "strongly"), (1, "somewhat"))


@dataclass(frozen=True, repr=False, eq=False)
class Odds:
    """Odds say how probable each model is.

    Attributes:
        log_evidence: By name, with the most probable model first.
        log_probabilities: That each is the true one, if one of them is.
        posteriors: What each model was fitted to, with its checks.
    """

    log_evidence: dict[str, float]
    log_probabilities: dict[str, float]
    posteriors: dict[str, Posterior]

    @property
    def probabilities(self) -> dict[str, float]:
        """Return the models' probabilities by name, which sum to 1."""
        return {name: math.exp(value) for name, value in self.log_probabilities.items()}

    def log_odds(self, first: str, second: str) -> float:
        """Return the log posterior odds of `first` against `second`."""
        if unknown := {first, second} - set(self.log_evidence):
            raise InputError(f"{unknown.pop()!r} is not among {list(self.log_evidence)}.")
        return self.log_probabilities[first] - self.log_probabilities[second]

    @property
    def verdict(self) -> str:
        """Return a sentence on the best model's odds against the second best."""
        best, second, *_ = self.log_evidence
        gap = self.log_odds(best, second)
        odds = f"{math.exp(gap):.3g}" if gap < 6.9 else f"10^{gap / math.log(10):.0f}"
        for least, strength in _STRENGTHS:
            if gap >= least:
                return f"The odds {strength} favour {best}: {odds} to 1 against {second}."
        return f"The data hardly tell {best} from {second}: the odds are {odds} to 1."

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw each model's log odds against the best."""
        x_label = "Log posterior odds against the best model (nats)"
        ax = style.axis(ax, x_label, "Model", self.verdict)
        names, best = list(self.log_evidence)[::-1], next(iter(self.log_evidence))
        gaps, rows = [self.log_odds(name, best) for name in names], range(len(names))
        ax.hlines(rows, gaps, 0, color=style.GREY)
        ax.plot(gaps, rows, "o", color=style.BLUE, label="model")
        ax.axvline(-3, label="20 to 1 against: strong evidence", **style.line(1))
        ax.set_yticks(rows, [style.plain(name) for name in names])
        ax.set_ylim(-0.5, len(names) - 0.3)
        return style.legend(ax, loc="upper left")

    def __repr__(self) -> str:
        width = max(map(len, ["model", *self.log_evidence]))
        lines = [self.verdict, f"{'model':<{width}}  log evidence  probability"]
        for name, value in self.log_evidence.items():
            lines.append(f"{name:<{width}}  {value:>12.2f}  {self.probabilities[name]:>11.3g}")
        return "\n".join(lines)


def compare_evidence(
    models: Mapping[str, nn.Module | Posterior],
    data: Any,
    *,
    likelihood: LikelihoodChoice,
    method: Method = _DEFAULT_METHOD,
    prior: PriorChoice | None = None,
    prior_odds: Mapping[str, float] | None = None,
    batch_size: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Odds:
    """Fit several models to the same data, and return their posterior odds.

    The posterior odds are the prior odds times the ratio of the evidences: `p(M | data) ∝ p(M)
    p(data | M)` (Kass & Raftery 1995, https://doi.org/10.1080/01621459.1995.10476572).

    Args:
        models: By name. One that looks untrained is trained first. A posterior that has
            `log_evidence` for the same data, such as an exact model's, is taken as it is.
        method: `Laplace`, `SMC`, `VI` or `SWAG`.
        prior_odds: By name, on any scale; a model left out has 1.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> models = {"line": model, "bounded": nn.Sequential(nn.Tanh(), model)}
    >>> compare_evidence(models, (x, y), likelihood="gaussian").log_odds("line", "bounded") > 0
    True
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InputError('give two models or more by name, as in {"small": one, "large": other}.')
    if not as_method(method).has_evidence:
        raise InputError(f"{type(method).__name__} has no evidence. Use Laplace, SMC, VI or SWAG.")
    log_prior = dict.fromkeys(map(str, models), 0.0)
    for name, odds in (prior_odds or {}).items():
        if name not in models:
            raise InputError(f"prior_odds names {name!r}, which is not among {list(models)}.")
        log_prior[str(name)] = math.log(real_number(f"the prior odds of {name}", odds, above=0))
    options = {"prior": prior, "batch_size": batch_size, "output": output}
    posteriors: dict[str, Posterior] = {}
    problems = {}
    for name, model in models.items():  # All are examined before any is fitted.
        if isinstance(model, Posterior):
            if "log_evidence" not in model.estimates:
                raise InputError(f"the posterior {name!r} has no log_evidence.")
            if isinstance(model.method, Subspace):
                raise InputError(
                    f"the subspace of {name!r} was fitted to the data, which flatters it."
                )
            posteriors[str(name)] = model
            continue
        try:
            run = Run.start(seed, None, progress)
            with posed(model, data, likelihood, run, **options) as problem:
                landscape.require_one(problem)
                problems[str(name)] = problem
        except InputError as error:
            raise InputError(f"for the model {name!r}, {error}") from error.__cause__
    doubts: list[Check] = []
    for name, problem in problems.items():
        run = Run.start(seed, None, progress).child("model", label=name)
        with torch.inference_mode(False), seeded(run.seed, problem.network.placement.device):
            if method.needs_trained_model:
                problem = replace(problem, starts=trained_start(problem, 0, run))
            posteriors[name] = fitted(problem, method, run)
        checks = posteriors[name].checks
        doubts += [replace(check, advice=f"{name}: {check.advice}") for check in checks]
    warn_about(doubts)
    joint = {name: p.log_evidence + log_prior[name] for name, p in posteriors.items()}
    total = torch.tensor(list(joint.values()), dtype=torch.float64).logsumexp(0).item()
    order = sorted(joint, key=joint.__getitem__, reverse=True)
    return Odds(
        {name: posteriors[name].log_evidence for name in order},
        {name: joint[name] - total for name in order},
        {name: posteriors[name] for name in order},
    )
