"""Fitting a table, and scoring every row by draws that never saw it."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito import exact
from dubito.base.checkpoints import digest
from dubito.base.memory import require_memory
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.errors import InputError, TrustWarning
from dubito.inference import identity
from dubito.inference.beliefs import Empirical
from dubito.inference.checking import unseen_checks
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import FlatPrior
from dubito.inference.posterior import NetworkPosterior, Posterior
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.inference.training import train
from dubito.methods import MAP, SGMCMC, SMC, Ensemble
from dubito.predictive import Predictive, scores
from dubito.tables import checks, relevance
from dubito.tables.encoding import Encoding
from dubito.tables.outcomes import NumberOutcome
from dubito.tables.posterior import TablePosterior, in_pieces, row_hashes, table_network
from dubito.tables.recipe import BATCH_SIZE, DRAWS, FOLDS, Recipe
from dubito.tables.table import Table

#: A posterior that has not seen some rows, and those rows.
HeldOut = tuple[Posterior, Tensor]
#: A chain is lost if its fold costs more nats than this for each row or weight.
_LOST = 5
_MAX_GP_ROWS, _MAX_HELD_OUT = 12_000, 10_000
_STREAM_RATE = 0.005
_CPU = torch.device("cpu")
_SKETCH, _SHOWN = 128, 2000


@dataclass(frozen=True)
class Fitted:
    """A table's model, with its held-out predictions.

    Attributes:
        posterior: Given all rows.
        values: In the target's units, for the last rows of the order, by draws that never saw them.
    """

    posterior: TablePosterior
    values: scores.Pointwise
    _rows: "Rows"
    _held_out: list[HeldOut]

    @property
    def scores(self) -> dict[str, float]:
        return scores.summarise(self.values)

    @property
    def scored(self) -> int:
        return len(self.values["nll"])

    def shown(self) -> tuple[Table, Iterator[tuple[Predictive, Tensor]]]:
        """Some of the scored rows, and their held-out predictions."""
        count, table = len(self._rows.targets), self._rows.last
        first = count - min(len(table), self.scored)
        some = [(own, fold[fold >= first]) for own, fold in self._held_out if fold[-1] >= first]
        return table.rows(slice(first - count, None)), self._rows.predictions(some)


def fit_table(table: Table, encoding: Encoding, recipe: Recipe, run: Run) -> Fitted:
    return fit_rows(Rows.of(encoding.labelled(table), encoding, recipe, run), run)


def fit_rows(rows: "Rows", run: Run) -> Fitted:
    recipe = rows.recipe
    plan = _sample if recipe.is_chained else _refit_by_fold
    plan = _stream if recipe.is_streamed else _screen if recipe.is_screened else plan
    with seeded(run.seed, rows.device):
        posterior, held_out = plan(rows, run)
        unseen = scores.pointwise(rows.predictions(held_out))
    scored = torch.cat([fold for _, fold in held_out])
    is_default = recipe.name == "mclmc" or recipe.is_streamed
    remedy = "Try --effort thorough." if is_default else "Leave --method out."
    points = [(_point_of(own), fold) for own, fold in held_out]
    point = None
    if all(own is not None for own, _ in points):
        point = scores.pointwise(rows.predictions([(own, fold) for own, fold in points if own]))
    usual = ~checks.strays(unseen)  # The others have a check of their own, and would swamp these.
    ours, plain = ({name: v[usual] for name, v in one.items()} for one in (unseen, point or {}))
    found = [
        *unseen_checks.of(ours, plain, remedy),
        *checks.outliers(unseen, rows.lines[scored.numpy()], rows.unit),
        *checks.leaks(rows.encoding, rows.inputs, rows.targets),
    ]
    hashes = np.unique(row_hashes(rows.inputs, rows.targets))
    # Where rows often recur, new ones cannot be told from these.
    sketch = hashes[:_SKETCH].tolist() if len(hashes) > 0.9 * len(rows.targets) else []
    model = TablePosterior._around(posterior, rows.encoding, sketch, found)
    return Fitted(model, unseen, rows, held_out)


def _point_of(posterior: Posterior) -> NetworkPosterior | None:
    """The trained network that its method started from."""
    if not isinstance(posterior, NetworkPosterior) or posterior.point is None:
        return None
    return replace(posterior, draws=posterior.point[:1], belief=Empirical())


@dataclass(frozen=True)
class Rows:
    """Encoded rows in a random order, of which any long stretch is a fair sample."""

    inputs: Tensor
    targets: Tensor
    lines: NDArray[np.int64]
    unit: str
    #: The cells of the last rows, for a report.
    last: Table
    encoding: Encoding
    recipe: Recipe
    #: Where the networks are. The rows stay on the CPU.
    device: torch.device

    @classmethod
    def of(
        cls, table: Table, encoding: Encoding, recipe: Recipe, run: Run, device: torch.device = _CPU
    ) -> "Rows":
        require_memory(
            5 * 4 * len(table) * encoding.width,
            torch.device("cpu"),
            f"{len(table):,} rows of {encoding.width:,} inputs",
            "Drop columns, or take a part of the rows.",
        )
        inputs, targets = encoding.inputs(table)[0], encoding.outcome.targets(table)
        generator = torch.Generator().manual_seed(run.child("folds").seed)
        order = torch.randperm(len(targets), generator=generator)
        # Dealt out by rank like cards, so that a rare class does not land in a single fold.
        ranked = order[targets[order].argsort(stable=True)]
        dealt = [ranked[hand::FOLDS] for hand in range(FOLDS)]
        order = torch.cat([hand[torch.randperm(len(hand), generator=generator)] for hand in dealt])
        lines = table.lines[order.numpy()]
        last = table.rows(order[-_SHOWN:].numpy())
        # A copy, or its cells would keep all the text alive.
        last = replace(
            last, cells=pl.DataFrame(last.cells.to_dict(as_series=False), last.cells.schema)
        )
        return cls(inputs[order], targets[order], lines, table.unit, last, encoding, recipe, device)

    def checkpointed(self, run: Run, folder: Path) -> Run:
        parts = {"data": digest([self.inputs, self.targets]), "settings": repr(self.recipe)}
        return identity.checkpointed(run, folder, parts, self.device)

    def folds(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.targets)).tensor_split(FOLDS)

    def problem(
        self, run: Run, models: int, rows: Tensor | slice, stop: Tensor | None = None
    ) -> Problem:
        outcome = self.encoding.outcome
        targets = outcome.for_network(self.targets)
        widths = [self.inputs.shape[1], *self.recipe.hidden, outcome.width]
        return Problem.pose(
            [
                table_network(widths, s, getattr(outcome, "parts", 1)).to(self.device)
                for s in run.seeds("start", models)
            ],
            (self.inputs[rows], targets[rows]),
            outcome.likelihood,
            prior=self.recipe.prior,
            validation=None if stop is None else (self.inputs[stop], targets[stop]),
            batch_size=BATCH_SIZE if self.recipe.is_streamed else None,
        )

    def predictions(self, held_out: list[HeldOut]) -> Iterator[tuple[Predictive, Tensor]]:
        for posterior, fold in held_out:
            yield from in_pieces(posterior, self.encoding, self.inputs[fold], self.targets[fold])


def _sample(rows: Rows, run: Run) -> tuple[Posterior, list[HeldOut]]:
    """Each chain leaves out a fold at first, and then goes on from there with all rows."""
    recipe, folds = rows.recipe, rows.folds()
    problem = rows.problem(run, recipe.chains, slice(None))
    # Folds are stretches of rows, which lets the kernel skip whole tiles.
    weights = torch.stack([torch.ones(problem.rows).index_fill(0, fold, 0) for fold in folds])
    weights = weights.repeat_interleave(recipe.chains // FOLDS, 0)
    folded = replace(problem, row_weights=weights.to(rows.device))
    first = recipe.on_folds._fit(folded, run.child("held out", label="1 of 2"))
    length, per_fold = len(first.draws) // recipe.chains, len(first.draws) // FOLDS
    assert first.point is not None
    held_out: list[HeldOut] = []
    for index, fold in enumerate(folds):
        draws = first.draws[index * per_fold : (index + 1) * per_fold]
        point = first.point[index * recipe.chains // FOLDS :]
        held_out.append((replace(first, draws=draws, point=point), fold))
    ends = first.draws[length - 1 :: length]
    second = run.child("all rows", label="2 of 2")
    starts = _retrained_if_lost(ends, folded, recipe, second)
    return recipe.on_all_rows._fit(replace(problem, starts=starts), second), held_out


def _stream(rows: Rows, run: Run) -> tuple[Posterior, list[HeldOut]]:
    """On minibatches: at first without the last rows, and then on from there with all."""
    recipe, count = rows.recipe, len(rows.targets)
    seen = count - min(count // 8, _MAX_HELD_OUT)
    problem, own = (
        rows.problem(run, recipe.chains, slice(seen)),
        run.child("held out", label="1 of 2"),
    )
    mode = Target(problem, problem.flat_prior(), for_mode=True, threads=run.threads)
    starts, _ = train(mode, problem.starts, own, epochs=recipe.epochs, learning_rate=_STREAM_RATE)
    del mode
    first = recipe.streamed(0.4)._fit(replace(problem, starts=starts), own)
    length = len(first.draws) // recipe.chains
    problem = replace(rows.problem(run, 1, slice(None)), starts=first.draws[length - 1 :: length])
    second = recipe.streamed(0.6)._fit(problem, run.child("all rows", label="2 of 2"))
    return second, [(first, torch.arange(seen, count))]


def _screen(rows: Rows, run: Run) -> tuple[Posterior, list[HeldOut]]:
    """Cross-validation, since the choice among very many columns must not see the scored rows."""
    folds, recipe = rows.folds(), rows.recipe
    whole = rows.problem(run, 1, slice(8)).network

    def fitted(usable: Tensor, chains: int, index: int) -> Posterior:
        own = run.child("fit", index, label=f"{index + 1} of {len(folds) + 1}")
        scales = relevance.scales(rows.inputs[usable], rows.targets[usable])
        kept = scales.nonzero()[:, 0]
        narrow = replace(rows, inputs=rows.inputs[:, kept] * scales[kept])
        method = replace(recipe.on_folds, chains=chains)
        found = method._fit(narrow.problem(own, chains, usable), own)
        # The scales go into the first weights, so that the network takes the inputs as they are.
        first, rest = found.draws.weights.tensor_split([recipe.hidden[0] * len(kept)], dim=1)
        wide = first.new_zeros(len(first), recipe.hidden[0], len(scales))
        wide[:, :, kept] = first.unflatten(1, (recipe.hidden[0], -1)) * scales[kept].to(first)
        draws = replace(found.draws, weights=torch.cat([wide.flatten(1), rest], dim=1))
        return replace(found, network=whole, draws=draws, point=None)

    others = (torch.cat(folds[:i] + folds[i + 1 :]) for i in range(len(folds)))
    held_out = [(fitted(usable, 2, i), folds[i]) for i, usable in enumerate(others)]
    return fitted(torch.cat(folds), FOLDS, len(folds)), held_out


def _retrained_if_lost(ends: Draws, folded: Problem, recipe: Recipe, run: Run) -> Draws:
    """Train afresh, on all rows, any chain that its fold took wholly by surprise.

    A chain that predicts almost no noise where a new row is far off stands on a cliff, and the
    sampler's steps there are too short ever to bring it down.
    """
    problem = replace(folded, row_weights=None)
    prior = FlatPrior.over(problem.network.layout, recipe.prior)
    on_all, on_fold = (Target(p, prior, threads=run.threads) for p in (problem, folded))
    position = on_all.position(ends)
    kept = on_all(position)[0] > on_fold(position)[0] - _LOST * max(problem.rows, on_all.size)
    if kept.all():
        return ends
    warm = recipe.on_folds
    fresh, _ = train(
        on_all, problem.starts, run, epochs=warm.epochs, learning_rate=warm.learning_rate
    )
    return ends.where(kept, fresh)


def _refit_by_fold(rows: Rows, run: Run) -> tuple[Posterior, list[HeldOut]]:
    """Cross-validation, then one more fit."""
    folds, fit = rows.folds(), _network_on if rows.recipe.hidden else _exact_on
    # The largest first, since a refusal should come at once.
    parts = [torch.cat(folds), *(torch.cat(folds[:i] + folds[i + 1 :]) for i in range(len(folds)))]
    tasks = [
        (
            functools.partial(fit, rows, usable),
            run.child("fit", i, label=f"{i + 1} of {len(parts)}"),
        )
        for i, usable in enumerate(parts)
    ]
    whole, *others = run.each(tasks, rows.device)
    return whole, list(zip(others, folds, strict=True))


def _network_on(rows: Rows, usable: Tensor, run: Run) -> Posterior:
    """An eighth of the rows say where training stops, and tune what else is left open."""
    recipe, stop = rows.recipe, torch.arange(len(usable)) % 8 == 0
    problem = rows.problem(run, 1, usable[~stop], usable[stop])
    method = recipe.method(problem)
    if not isinstance(method, MAP | Ensemble):
        start = recipe.training._fit(problem, run.child("training")).draws
        # Samplers have nothing to tune on them.
        problem = rows.problem(run, 1, usable) if isinstance(method, SGMCMC | SMC) else problem
        prior = None if recipe.tunes_its_prior else problem.prior
        problem = replace(problem, starts=start, prior=prior)
    found = method._fit(problem, run)
    if found._is_a_point:
        return replace(found, point=None)
    return found if isinstance(method, Ensemble) else replace(found, point=problem.starts)


def _exact_on(rows: Rows, usable: Tensor, run: Run) -> Posterior:
    outcome = rows.encoding.outcome
    inputs, targets = rows.inputs[usable].to(rows.device), outcome.for_network(rows.targets[usable])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TrustWarning)  # The command prints the checks itself.
        if not isinstance(outcome, NumberOutcome):
            return exact.logistic_regression(
                inputs, targets, classes=outcome.width, draws=DRAWS, seed=run.seed % 2**32
            )
        floor = outcome.min_sd / outcome.sd
        if rows.recipe.name == "linear":
            return exact.linear_regression(inputs, targets, min_noise_sd=floor)
        if len(inputs) > _MAX_GP_ROWS:
            raise InputError(f"--method gp takes up to {_MAX_GP_ROWS:,} rows. Leave --method out.")
        kernel = exact.RBF(per_column=True)
        return exact.gaussian_process(inputs, targets, kernel=kernel, min_noise_sd=floor)
