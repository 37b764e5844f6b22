"""This module ranks methods by their NLL on the same unseen rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.comparison import stacking
from dubito.diagnostics.held_out_checks import resampled, standard_error
from dubito.errors import FitError, InputError, summarise
from dubito.inference.ranking import Entry
from dubito.plots import style
from dubito.posterior import Posterior
from dubito.predictive import Pointwise, scores
from dubito.runtime import Run


class MethodResult(NamedTuple):
    """A result holds a method's posterior, its scores on each test value and its fitting time."""

    posterior: Posterior
    values: Pointwise
    seconds: float


def attempt(work: Callable[[Run], MethodResult], run: Run) -> MethodResult | str:
    """Return the work's result, or the message of an error, which then ends only this method."""
    try:
        return work(run)
    except (RuntimeError, ValueError, MemoryError) as error:
        return str(error) if isinstance(error, InputError | FitError) else summarise(error)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """A comparison ranks methods on the same unseen rows.

    Attributes:
        entries: One for each method that ran, the best first.
        failures: The error, for each method that was refused or broke down.
        weights: The weights, by name, of the mixture that predicts the same rows best.
        stacked: That mixture. None if nothing can be mixed.
        stacked_nll: The mixture's NLL, with each row scored by weights that were found without it.
    """

    entries: tuple[Entry, ...]
    failures: dict[str, str]
    weights: dict[str, float]
    stacked: Posterior | None
    stacked_nll: float | None

    @property
    def best(self) -> Posterior:
        """Return the posterior of the first entry."""
        return self.entries[0].posterior

    @property
    def verdict(self) -> str:
        """Return a sentence that names the winner, or the methods that tie."""
        first, *others = self.entries
        if not (tied := [entry for entry in others if entry.is_tied]):
            return f"{first.name} predicts best." if others else f"Only {first.name} ran."
        fastest = min([first, *tied], key=lambda entry: entry.seconds)
        names = ", ".join(entry.name for entry in (first, *tied[:-1]))
        speed = f"; {fastest.name} is the fastest of them" * bool(fastest.seconds)
        return f"A tie between {names} and {tied[-1].name}{speed}."

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Plot how far each method's NLL is behind the best, with two standard errors."""
        ax = style.axis(ax, "NLL behind the best (nats)", "Method")
        entries, rows = self.entries[::-1], range(len(self.entries))
        gaps = [entry.behind for entry in entries]
        errors = [2 * entry.standard_error for entry in entries]
        ax.errorbar(gaps, rows, xerr=errors, fmt="o", capsize=3, label="±2 standard errors")
        ax.axvline(0, label="the best", **style.line(1))
        ax.set_yticks(rows, [style.plain(entry.name) for entry in entries])
        return style.legend(ax)

    def __repr__(self) -> str:
        available = self.entries[0].scores
        shown = [name for name in ("rmse", "coverage", "accuracy", "ece") if name in available]
        is_timed = any(entry.seconds for entry in self.entries)
        rows = [["method", "nll", "behind the best ± s.e.", *shown, "seconds" * is_timed, ""]]
        for rank, entry in enumerate(self.entries):
            behind = f"{entry.behind:.3f} ± {entry.standard_error:.3f}" + " (tie)" * entry.is_tied
            doubts = ", ".join(check.name for check in entry.doubts)
            nll, seconds = (
                f"{entry.scores['nll']:.3f}",
                f"{entry.seconds:.1f}" * bool(entry.seconds),
            )
            others = [f"{entry.scores[name]:#.3g}".rstrip(".") for name in shown]
            warning = doubts and f"warned of {doubts}"
            rows.append([entry.name, nll, behind if rank else "", *others, seconds, warning])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"{name} failed: {error}" for name, error in self.failures.items()]
        lines += ["", self.verdict]
        if self.weights:
            mix = ", ".join(f"{w:.0%} {name}" for name, w in self.weights.items() if w >= 0.005)
            lines.append(f"Stacked as {mix}, the nll is {self.stacked_nll:.3f}.")
            if (best := self.entries[0].name) not in self.weights:
                lines.append(f"That leaves out {best}, whose draws do not mix with the others'.")
        return "\n".join(lines)


def ranked(
    outcomes: Mapping[str, MethodResult | str], inner: Callable[[Any], Posterior] = lambda p: p
) -> Comparison:
    """Rank the methods that ran, and stack those whose `inner` posterior is a network's."""
    results = {name: item for name, item in outcomes.items() if isinstance(item, MethodResult)}
    failures = {name: item for name, item in outcomes.items() if isinstance(item, str)}
    if not results:
        errors = (f"{name}: {error}" for name, error in failures.items())
        raise FitError(" ".join(["every method failed.", *errors]))
    first, *others = (result.values["target"].cpu() for result in results.values())
    if not all(t.shape == first.shape and t.allclose(first, equal_nan=True) for t in others):
        raise InputError("the posteriors score different targets among the test rows.")
    order = sorted(results, key=lambda name: _losses(results[name].values).mean().item())
    best = results[order[0]].values
    entries = tuple(_entry(name, results[name], best) for name in order)
    inners = {name: inner(result.posterior) for name, result in results.items()}
    members = stacking.stackable(inners, order)
    if len(members) < 2:
        return Comparison(entries, failures, {}, None, None)
    evenly = [resampled(results[name].values) for name in members]
    log_densities = -torch.stack([values["nll"] for values in evenly], dim=1)
    shares = stacking.weights(log_densities).tolist()
    nll = -stacking.held_out_log_density(log_densities, evenly[0]["row"]).mean().item()
    weights = dict(zip(members, shares, strict=True))
    return Comparison(entries, failures, weights, stacking.stack(members, shares), nll)


def _losses(values: Pointwise) -> Tensor:
    """Return each target's NLL times its weight, with the weights scaled to a mean of 1."""
    weights = values.get("weight", torch.ones(1))
    return (values["nll"] * weights / weights.mean()).where(weights > 0, 0)


def _entry(name: str, result: MethodResult, best: Pointwise) -> Entry:
    gaps = (_losses(result.values) - _losses(best)).nan_to_num(0, 1e30)
    return Entry(
        name,
        scores.summarise(result.values),
        gaps.mean().item(),
        standard_error(gaps, best["row"]),
        result.seconds,
        tuple(check for check in result.posterior.checks if check.verdict != "ok"),
        result.posterior,
    )
