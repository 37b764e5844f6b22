"""This module scores a posterior at several temperatures, to see whether Bayes's is best."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from dubito.data import Data
from dubito.diagnostics import quality
from dubito.errors import FitError, InputError
from dubito.fitting import fitted, posed
from dubito.geometry import landscape
from dubito.inference import Problem, batch_norm
from dubito.likelihoods import LikelihoodChoice
from dubito.methods.base import Method, as_method
from dubito.methods.sgmcmc.method import SGMCMC
from dubito.methods.vi.method import VI
from dubito.network import Output
from dubito.plots import style
from dubito.posterior import Posterior
from dubito.predictive import scores
from dubito.priors import PriorChoice
from dubito.runtime import Run
from dubito.settings import real_number, whole_number
from dubito.studies.baseline import by_sgd

Knob = Literal["temperature", "kl_weight", "likelihood_temperature"]
_NAMES = {
    "temperature": "temperature",
    "kl_weight": "KL weight",
    "likelihood_temperature": "likelihood temperature",
}
_LABELS = {
    "nll": "Test NLL (nats)",
    "accuracy": "Test accuracy (share of labels)",
    "rmse": "Test RMSE (the targets' units)",
    "crps": "Test CRPS (the targets' units)",
    "coverage": "Share of test targets in the 95% interval",
}
_READINGS = ("kinetic", "configurational")
#: A value fails if a reading is off its aim by over this factor, beyond two standard errors.
_MAX_READING_RATIO = 1.25


@dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """A sweep holds the test scores at each value of a temperature.

    Attributes:
        values: Of the setting named by `over`, rising. Those whose runs broke down are left out.
        scores: By name, the mean over runs at each value. With `SGMCMC` they include
            "kinetic_temperature" and "configurational_temperature", over the one aimed at.
        errors: Their standard errors.
        baseline: The scores of SGD's point estimate.
        baseline_errors: Their standard errors.
        gains: The test NLL at 1, less that at each value.
        gain_errors: Paired. They count the luck of the test rows as well as that of the runs.
        doubts: The checks that warned or failed, or the error, by value.
        caveats: What makes the likelihood other than Bayes's rule assumes, such as augmentation.
    """

    over: str
    values: Tensor
    scores: dict[str, Tensor]
    errors: dict[str, Tensor]
    baseline: dict[str, float]
    baseline_errors: dict[str, float]
    gains: Tensor
    gain_errors: Tensor
    doubts: dict[float, tuple[str, ...]]
    caveats: tuple[str, ...]

    @property
    def failed(self) -> Tensor:
        """Return for each value whether the sampler's measured temperatures miss their aim.

        They miss it if a check doubted one, or if either is clearly above 1.25 or below 0.8 times
        the aim over all weights. The scores there are not those of the posterior.
        """
        names = [f"{kind}_temperature" for kind in _READINGS]
        doubts = [self.doubts.get(value, ()) for value in self.values.tolist()]
        failed = torch.tensor([any(name in doubted for name in names) for doubted in doubts])
        for name in self.scores.keys() & names:
            reading, margin = self.scores[name], 2 * self.errors[name]
            failed |= reading - margin > _MAX_READING_RATIO
            failed |= reading + margin < 1 / _MAX_READING_RATIO
        return failed

    @property
    def best_value(self) -> float:
        """Return the value with the least test NLL, among 1 and those that have not `failed`."""
        return self.values[self._best].item()

    @property
    def cold_effect(self) -> bool:
        """Return whether the best value is below 1, and beats 1 by over two standard errors."""
        return self.best_value < 1 and self._is_clear

    @property
    def verdict(self) -> str:
        """Return a few sentences on whether there is a cold effect, and what to suspect."""
        name, index = _NAMES[self.over], self._best
        gain = f"{self.gains[index]:.3g} ± {self.gain_errors[index]:.2g} nats"
        best = f"{self.best_value:.3g}"
        is_hidden = self.failed & (self.values < 1) & (self.gains > 2 * self.gain_errors)
        if is_hidden.any() and not self.cold_effect:
            parts = [f"Undecided: a lower {name} beats 1, but only where the sampler failed."]
        elif self.best_value == 1:
            parts = [f"No cold effect: a {name} of 1 predicts best."]
        elif not self._is_clear:
            parts = [f"No cold effect: the gain at {best} over 1, {gain}, could be chance."]
        elif self.best_value > 1:
            parts = [f"No cold effect, but a warm one: {best} beats 1 by {gain}."]
        else:
            parts = [f"There is a cold effect: a {name} of {best} beats 1 by {gain}."]
            parts.append(self._causes())
            if doubts := self.doubts.get(self.best_value):
                parts.append(f"At {best}, checks doubted {', '.join(doubts)}.")
        doubted = {*self.doubts, *self.values[self.failed].tolist()}
        if not (self.cold_effect or is_hidden.any()) and (
            cold := [value for value in doubted if value < 1]
        ):
            at = ", ".join(f"{value:.3g}" for value in sorted(cold))
            parts.append(f"But the fits at {at} are in doubt, which could hide one.")
        if failed := ", ".join(f"{value:.3g}" for value in self.values[self.failed].tolist()):
            parts.append(f"The sampler missed its temperature at {failed}.")
        ahead = self.baseline["nll"] - self.scores["nll"][self.values == 1].item()
        side = "better" if ahead > 0 else "worse"
        return " ".join([*parts, f"At 1, the NLL is {abs(ahead):.3g} {side} than SGD's."])

    def plot(self, ax: "style.Axes | None" = None, *, score: str = "nll") -> "style.Axes":
        """Draw a score against the setting.

        `score` is one of `scores`, or "temperatures" for both of the sampler's readings. Values
        that `failed` are crossed out.
        """
        readings = [f"{kind}_temperature" for kind in _READINGS]
        shown = [name for name in readings if name in self.scores]
        if score not in (options := [*self.scores, *["temperatures"][: len(shown)]]):
            raise InputError(f"score is {score!r}. Choose from {options}.")
        names = shown if score == "temperatures" else [score]
        of_sampler = names[0] in readings
        label = "Measured temperature over its aim" if of_sampler else f"Test {score}"
        knob = _NAMES[self.over]
        ax = style.axis(ax, f"{knob[0].upper()}{knob[1:]} (1 is Bayes)", _LABELS.get(score, label))
        for index, name in enumerate(names):
            source = name.removesuffix("_temperature") if of_sampler else "posterior"
            line: Any = style.line(index, marked=True) | {"capsize": 3, "label": f"{source}, ±1 se"}
            ax.errorbar(self.values, self.scores[name], self.errors[name], **line)
        if (failed := self.failed).any():
            crossed = torch.cat([self.scores[name][failed] for name in names])
            cross: Any = {"color": "#b00020", "markersize": 13, "markeredgewidth": 2, "zorder": 3}
            where = self.values[failed].repeat(len(names))
            ax.plot(where, crossed, "x", label="failed its diagnostics", **cross)
        level, error = self.baseline.get(score, 1), self.baseline_errors.get(score, 0)
        ax.axhline(level, label="the aim" if of_sampler else "SGD, ±1 se", **style.line(2))
        ax.axhspan(level - error, level + error, color=style.GREY, alpha=0.2, linewidth=0)
        ax.set_xscale(style.scale(self.values))
        return style.legend(ax)

    def __repr__(self) -> str:
        names: list[str] = [n for n in ("nll", "accuracy", "rmse") if n in self.scores]
        names += [name for name in self.scores if name.endswith("_temperature")]
        headings = "".join(f"{name.removesuffix('_temperature'):>20}" for name in names)
        lines = [self.verdict, f"{'value':>8}{headings}  doubts"]
        for index, value in enumerate(self.values.tolist()):
            cells = [f"{self.scores[n][index]:.4g} ± {self.errors[n][index]:.2g}" for n in names]
            doubts = ", ".join(["FAILED"] * int(self.failed[index]) + [*self.doubts.get(value, ())])
            lines.append(f"{value:>8.3g}{''.join(f'{cell:>20}' for cell in cells)}  {doubts}")
        cells = [f"{self.baseline[n]:.4g} ± {self.baseline_errors[n]:.2g}" for n in names[:2]]
        lines.append(f"{'SGD':>8}{''.join(f'{cell:>20}' for cell in cells)}")
        lost = sorted(set(self.doubts) - set(self.values.tolist()))
        lines += [f"At {value:.3g}, {self.doubts[value][0]}" for value in lost]
        return "\n".join(line.rstrip() for line in lines)

    @property
    def _best(self) -> Tensor:
        return self.gains.masked_fill(self.failed & (self.values != 1), -math.inf).argmax()

    @property
    def _is_clear(self) -> bool:
        return bool(self.gains[self._best] > 2 * self.gain_errors[self._best])

    def _causes(self) -> str:
        if doubts := self.doubts.get(1.0):
            return f"Suspect the inference first: at 1, checks doubted {', '.join(doubts)}."
        if self.failed[self.values == 1].item():
            return "Suspect the inference first."
        if caveats := " and ".join(self.caveats):
            return f"Suspect the likelihood first, which is altered by {caveats}."
        if self.over == "kl_weight":
            return "Suspect the variational family, then a likelihood or a prior that is too wide."
        return "The checks pass at 1, so suspect a likelihood or a prior that is too wide."


class _FitScores(NamedTuple):
    """This record holds the test scores of one fit.

    Attributes:
        nll: Each test row's, scaled so that the mean is that of the elements. Rows are independent.
        doubts: The names of the checks that warned or failed.
    """

    nll: Tensor
    scores: dict[str, float]
    doubts: tuple[str, ...]


def sweep(
    model: nn.Module,
    data: Any,
    test: Any,
    *,
    likelihood: LikelihoodChoice,
    over: Knob = "temperature",
    values: Sequence[float] | None = None,
    runs: int = 3,
    method: Method | None = None,
    validation: Any = None,
    prior: PriorChoice | None = None,
    batch_size: int | None = None,
    output: Output = None,
    seed: int = 0,
    progress: bool | None = None,
    n_jobs: int | None = None,
) -> Sweep:
    """Fit at each value of a setting, and score on `test`, which is never used for fitting.

    At temperature T the posterior is `p(θ | data)^(1/T)`. It has a cold effect if some T below 1
    predicts better than Bayes's T = 1 (Wenzel et al. 2020, https://arxiv.org/abs/2002.02405).

    Each run trains a baseline by SGD from the model's weights, and starts its fits there.

    Args:
        over: "temperature", "kl_weight" or "likelihood_temperature".
        values: 1 is always added. None means 0.001, 0.01, 0.03, 0.1 and 0.3, and for the
            likelihood temperature also 3 and 10.
        runs: At each value, with different seeds.
        method: One that has the setting. None means `SGMCMC`, or `VI` for the KL weight.
        validation: Rows that choose the baseline's rate and stop. None holds some of `data` out
            for that.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> train, test = (x[:70], y[:70]), (x[70:], y[70:])
    >>> result = sweep(model, train, test, likelihood="gaussian", values=[0.1])  # doctest: +SKIP
    >>> result.values.tolist()  # doctest: +SKIP
    [0.1, 1.0]
    """
    if over not in _NAMES:
        raise InputError(f"over is {over!r}. Choose from {tuple(_NAMES)}.")
    default = VI() if over == "kl_weight" else SGMCMC(redraw=False)
    chosen: Any = as_method(default if method is None else method)
    if over not in {field.name for field in dataclasses.fields(chosen)}:
        raise InputError(f"{type(chosen).__name__} has no {over} to sweep over.")
    if values is None:
        values = [0.001, 0.01, 0.03, 0.1, 0.3] + [3, 10] * (over == "likelihood_temperature")
    others = sorted({real_number(f"a {_NAMES[over]}", value, above=0) for value in values} - {1})
    if not others:
        raise InputError("values has nothing to compare with 1.")
    runs = whole_number("runs", runs, at_least=2)
    options = {"validation": validation, "prior": prior, "batch_size": batch_size, "output": output}
    run = Run.start(seed, n_jobs, progress)
    with posed(model, data, likelihood, run, **options) as problem:
        landscape.require_one(problem)
        unseen = problem.test_rows(test)
        device, grid = problem.network.placement.device, (1.0, *others)
        epochs = chosen.epochs if isinstance(chosen, SGMCMC | VI) else None
        train = functools.partial(by_sgd, problem, epochs)
        trainings = [(train, run.child("sgd", i, label=f"Run {i + 1}")) for i in range(runs)]
        alone = replace(problem, validation=None, validation_sample=(), validation_rows=0)
        problems = [replace(alone, starts=start) for start in run.map(trainings, device)]
        tasks = []
        for value in grid:
            tempered = replace(chosen, **{over: value})
            for index, trained in enumerate(problems):
                child = run.child("run", index, label=f"At {value:.3g}, run {index + 1}")
                tasks.append((functools.partial(_fitted, tempered, trained, unseen), child))
        outcomes, points, doubts = iter(run.map(tasks, device)), {}, {}
        for value in grid:
            row = [next(outcomes) for _ in problems]
            if not (errors := [outcome for outcome in row if isinstance(outcome, str)]):
                points[value] = [outcome for outcome in row if isinstance(outcome, _FitScores)]
            elif value == 1:
                raise FitError(errors[0])
            else:
                doubts[value] = (errors[0],)
        of_sgd = [_scored(quality.point_estimate(trained), problem, unseen) for trained in problems]
        caveats = _caveats(problem)
    return _summary(over, dict(sorted(points.items())), of_sgd, doubts, caveats)


def _fitted(method: Method, problem: Problem, test: Data, run: Run) -> _FitScores | str:
    """Fit and score, or return the error's message if the fit breaks down."""
    try:
        return _scored(fitted(problem, method, run), problem, test)
    except FitError as error:
        return str(error)


def _scored(posterior: Posterior, problem: Problem, test: Data) -> _FitScores:
    """Score a posterior on the test rows, with the temperatures that its sampler measured."""
    values = posterior.pointwise(test)
    nll = values["row"].long().bincount(values["nll"])
    summary, sizes = scores.summarise(values), problem.tensor_sizes()
    for kind in _READINGS:
        names = {f"{kind}_temperature/{name}": size for name, size in sizes.items() if size}
        if names.keys() <= posterior.estimates.keys():
            total = sum(posterior.estimates[name] * size for name, size in names.items())
            measured = total / sum(sizes.values())
            summary[f"{kind}_temperature"] = measured / posterior.method.temperature
    doubts = tuple(check.name for check in posterior.checks if check.verdict != "ok")
    return _FitScores(nll * len(nll) / len(values["nll"]), summary, doubts)


def _caveats(problem: Problem) -> tuple[str, ...]:
    """Name what makes the training likelihood other than the one that Bayes's rule assumes."""
    with_norms = bool(batch_norm.batch_norm_layers(problem))
    caveats = {
        "augmentation": problem.data.is_augmented,
        "BatchNorm": with_norms,
        "dropout": problem.has_training_mode and not with_norms,
    }
    return tuple(name for name, present in caveats.items() if present)


def _summary(
    over: str,
    points: dict[float, list[_FitScores]],
    baseline: list[_FitScores],
    doubts: dict[float, Any],
    caveats: tuple[str, ...],
) -> Sweep:
    """Reduce the runs at each value to means, standard errors and paired gains over 1."""

    def table(rows: Any) -> dict[str, Tensor]:
        """Return each score as a tensor `(values, runs)`."""
        return {
            name: torch.tensor([[p.scores[name] for p in row] for row in rows], dtype=torch.float64)
            for name in rows[0][0].scores
        }

    root, tempered, sgd = math.sqrt(len(baseline)), table(list(points.values())), table([baseline])
    nll = torch.stack([torch.stack([point.nll for point in row]) for row in points.values()])
    gains = nll[list(points).index(1)] - nll
    of_rows = gains.mean(1).var(1, correction=min(1, gains.shape[2] - 1)) / gains.shape[2]
    for value, row in points.items():
        if names := tuple(dict.fromkeys(name for point in row for name in point.doubts)):
            doubts[value] = names
    return Sweep(
        over,
        torch.tensor(list(points), dtype=torch.float64),
        {name: score.mean(1) for name, score in tempered.items()},
        {name: score.std(1) / root for name, score in tempered.items()},
        {name: score.mean().item() for name, score in sgd.items()},
        {name: score.std().item() / root for name, score in sgd.items()},
        gains.mean((1, 2)),
        (of_rows + gains.mean(2).var(1) / len(baseline)).sqrt(),
        doubts,
        caveats,
    )
