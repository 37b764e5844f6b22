"""Fitting a table, and scoring every row by draws that never saw it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubito.base.run import Run, seeded
from dubito.inference import fit_checks
from dubito.inference.posterior import SampledPosterior
from dubito.inference.problem import Problem
from dubito.methods import Method
from dubito.predictive import Predictive, scores
from dubito.tables.encoding import Encoding
from dubito.tables.posterior import TablePosterior, in_pieces, table_network
from dubito.tables.reading import Table
from dubito.tables.recipe import FOLDS, PRIOR, Recipe

#: A posterior that has not seen some rows, and those rows.
HeldOut = tuple[SampledPosterior, Tensor]


def fit_table(
    table: Table, encoding: Encoding, recipe: Recipe, run: Run
) -> tuple[TablePosterior, dict[str, float]]:
    """The posterior given all rows, and held-out scores in the target's units."""
    with seeded(run.seed, torch.device("cpu")):
        rows = _Rows.of(encoding.labelled(table), encoding, recipe, run)
        if recipe.method is None:
            posterior, held_out = _sample(rows, run)
        else:
            posterior, held_out = _refit_by_fold(rows, recipe.method, run)
        unseen = scores.pointwise(rows.predictions(held_out))
    remedy = "Try --effort thorough." if recipe.method is None else "Try --method mclmc."
    check = fit_checks.on_unseen_rows(unseen, remedy)
    return TablePosterior.around(posterior, encoding, recipe.hidden, [check]), scores.summarise(
        unseen
    )


@dataclass(frozen=True)
class _Rows:
    """Encoded rows in a random order, of which any long stretch is a fair sample."""

    inputs: Tensor
    targets: Tensor
    encoding: Encoding
    recipe: Recipe

    @classmethod
    def of(cls, table: Table, encoding: Encoding, recipe: Recipe, run: Run) -> "_Rows":
        inputs, targets = encoding.inputs(table)[0], encoding.outcome.targets(table)
        generator = torch.Generator().manual_seed(run.child("folds").seed)
        order = torch.randperm(len(targets), generator=generator)
        # Dealt out by rank like cards, so that a rare class does not land in a single fold.
        ranked = order[targets[order].argsort(stable=True)]
        dealt = [ranked[hand::FOLDS] for hand in range(FOLDS)]
        order = torch.cat([hand[torch.randperm(len(hand), generator=generator)] for hand in dealt])
        return cls(inputs[order], targets[order], encoding, recipe)

    def folds(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.targets)).tensor_split(FOLDS)

    def problem(
        self, run: Run, models: int, train: Tensor | slice, stop: Tensor | None = None
    ) -> Problem:
        outcome = self.encoding.outcome
        targets = outcome.for_network(self.targets)
        return Problem.pose(
            [
                table_network(self.encoding, self.recipe.hidden, s)
                for s in run.seeds("start", models)
            ],
            (self.inputs[train], targets[train]),
            outcome.likelihood,
            prior=PRIOR,
            validation=None if stop is None else (self.inputs[stop], targets[stop]),
        )

    def predictions(self, held_out: list[HeldOut]) -> Iterator[tuple[Predictive, Tensor]]:
        for posterior, fold in held_out:
            yield from in_pieces(posterior, self.encoding, self.inputs[fold], self.targets[fold])


def _sample(rows: _Rows, run: Run) -> tuple[SampledPosterior, list[HeldOut]]:
    """Each chain leaves out a fold at first, and then goes on from there with all rows."""
    recipe, folds = rows.recipe, rows.folds()
    problem = rows.problem(run, recipe.chains, slice(None))
    # Folds are stretches of rows, which lets the kernel skip whole tiles.
    weights = torch.stack([torch.ones(problem.rows).index_fill(0, fold, 0) for fold in folds])
    weights = weights.repeat_interleave(recipe.chains // FOLDS, 0)
    first = recipe.on_folds._fit(
        replace(problem, row_weights=weights), run.child("held out", label="1 of 2")
    )
    length, per_fold = len(first.draws) // recipe.chains, len(first.draws) // FOLDS
    held_out = [
        (replace(first, draws=first.draws[index * per_fold : (index + 1) * per_fold]), fold)
        for index, fold in enumerate(folds)
    ]
    ends = replace(problem, starts=first.draws[length - 1 :: length])
    return recipe.on_all_rows._fit(ends, run.child("all rows", label="2 of 2")), held_out


def _refit_by_fold(rows: _Rows, method: Method, run: Run) -> tuple[SampledPosterior, list[HeldOut]]:
    """Cross-validation, then one more fit. Each fit keeps an eighth of its rows to stop on."""

    folds = rows.folds()

    def fitted(usable: Tensor, index: int) -> SampledPosterior:
        own = run.child("fit", index, label=f"{index + 1} of {len(folds) + 1}")
        stop = torch.arange(len(usable)) % 8 == 0
        return method._fit(rows.problem(own, 1, usable[~stop], usable[stop]), own)

    held_out = [
        (fitted(torch.cat(folds[:i] + folds[i + 1 :]), i), fold) for i, fold in enumerate(folds)
    ]
    return fitted(torch.cat(folds), len(folds)), held_out
