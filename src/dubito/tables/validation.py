"""This module fits a recipe to all rows and to each split, and scores the splits' test rows."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.checks import Check
from dubito.diagnostics import held_out_checks
from dubito.predictive import Pointwise, Predictive, scores
from dubito.runtime import Run, seeded
from dubito.tables import checks
from dubito.tables.encoding import CountOutcome, Encoding, Observations
from dubito.tables.linear import regress, smooth, training_inputs, with_recent_noise
from dubito.tables.linear.mixed import PLAIN_GUESS, Guess
from dubito.tables.models import members
from dubito.tables.models.learners import PlainLearner
from dubito.tables.models.members import LinearMember, MixtureMember, SampledMember
from dubito.tables.models.recipe import DRAWS, Recipe
from dubito.tables.models.sampling import Sampler, Subset
from dubito.tables.models.splits import Kind, Split, Splitter
from dubito.tables.posterior import HeldOut, History, RowSample, ScoredRows, TablePosterior
from dubito.tables.preparation import Prepared
from dubito.tables.recognition import RowFilter

#: A fit keeps so many rows for its report, which bounds the time of the plots.
_REPORT_ROWS = 2000
#: Each split's model has so many draws.
_SPLIT_DRAWS = 100
#: The total of counts is matched on at most so many rows.
_BALANCED_ROWS = 50_000
_Mix = Callable[[Sequence[MixtureMember], Sequence[int]], TablePosterior]
_NAMES = {"linear": "a linear model", "smooth": "a Gaussian process", "network": "a network"}


@dataclass(frozen=True)
class Rows:
    """This holds a table's distinct rows, in the splitter's order.

    Attributes:
        encoding: The method's own.
        additive: That of the linear model, which every method is compared with.
        lines: Where each row came from, in the `source` and counted in the `unit`.
        repeats: How many of the table's rows each stands for.
    """

    encoding: Encoding
    additive: Encoding
    values: Tensor
    observed: Observations
    lines: NDArray[np.int64]
    repeats: Tensor
    splitter: Splitter
    source: str
    unit: str

    @classmethod
    def of(cls, prepared: Prepared, encoding: Encoding, recipe: Recipe, run: Run) -> Self:
        design, values, table = prepared.encoding.design, prepared.values, prepared.table
        assert design is not None
        clusters = None if prepared.clusters is None else torch.from_numpy(prepared.clusters)
        splitter = Splitter(
            clusters,
            prepared.are_groups,
            None if design.time is None else values[:, design.time],
            recipe.is_streamed,
        )
        order, splitter = splitter.ordered(prepared.observed.targets, run.child("folds").seed)
        return cls(
            encoding,
            encoding if encoding.design else prepared.encoding,
            values[order],
            prepared.observed[order],
            table.lines[prepared.rows][order.numpy()],
            torch.from_numpy(prepared.repeats)[order],
            splitter,
            table.name,
            table.unit,
        )


class _Test(NamedTuple):
    """A test is one kind of held-out rows, with the index of the split that holds out each part."""

    kind: Kind
    parts: list[tuple[int, Tensor]]

    @property
    def rows(self) -> Tensor:
        return torch.cat([rows for _, rows in self.parts])

    def predictions(
        self, models: Sequence[TablePosterior], values: Tensor, observed: Observations
    ) -> Iterator[tuple[Predictive, Tensor]]:
        for index, rows in self.parts:
            yield from models[index].predict_observed(values[rows], observed[rows])

    def losses(self, models: Sequence[TablePosterior], rows: Rows) -> Tensor:
        """Return each row's NLL."""
        pairs = self.predictions(models, rows.values, rows.observed)
        return torch.cat([p.losses(targets, p.censored).double().cpu() for p, targets in pairs])


class _Choice(NamedTuple):
    """A choice holds each split's model, and a function that gives a linear model's NLLs on a test.

    Attributes:
        shares: Each kind of member's, where the model is a mixture.
    """

    models: Sequence[TablePosterior]
    linear_losses: Callable[[_Test], Tensor]
    shares: Tensor | None = None


def fit_rows(rows: Rows, recipe: Recipe, run: Run, device: torch.device) -> TablePosterior:
    """Return the model of all the rows, with the scores and the checks of the splits' models."""
    splits = rows.splitter.splits(len(rows.observed))
    subsets, tests = [torch.arange(len(rows.observed)), *(s.train for s in splits)], _tests(splits)
    mix = functools.partial(_mixed, seed=run.child("draws").seed, device=device)
    with torch.inference_mode(False), seeded(run.seed, device):
        if rows.encoding.design is None:
            linear = [
                mix([member], [_SPLIT_DRAWS]) for member in _linear_members(rows, subsets[1:])
            ]
            model, *on_splits = _plain_models(rows, subsets, recipe, run, device)
            chosen = _Choice(on_splits, functools.partial(_Test.losses, models=linear, rows=rows))
        else:
            fitted = _members(rows, subsets, recipe, run, device)
            chosen = _weighed(rows, fitted, tests, mix)
        on_splits = [_balanced(m, rows, s) for m, s in zip(chosen.models, subsets[1:], strict=True)]
        results = {test.kind: _scored(rows, test, on_splits) for test in tests}
        notes = list[Check]()
        if chosen.shares is not None:
            information = max(values["information"].mean().item() for values, _ in results.values())
            model, notes = _final_mixture(fitted, chosen.shares, recipe.draws_for(information), mix)
    model = _balanced(model, rows, subsets[0])
    summaries = {kind: scores.summarise(values) for kind, (values, _) in results.items()}
    dependent = [test for test in tests if test.kind != "shuffled"]
    test = max(dependent or tests, key=lambda test: summaries[test.kind]["nll"])
    values, places = results[test.kind]
    baseline = None if recipe.is_linear else chosen.linear_losses(test)[places]
    verdicts = _checks(rows, values, test.rows[places], baseline)
    scored: dict[str, ScoredRows] = {
        t.kind: ScoredRows(results[t.kind][0], rows.lines[t.rows[results[t.kind][1]].numpy()])
        for t in tests
    }
    return replace(
        model,
        row_filter=RowFilter.of(model.encoding.inputs(rows.values)),
        training_rows=len(rows.values),
        checks=(*verdicts, *notes, *model.inner.checks),
        scores=summaries[test.kind],
        scored_on=test.kind,
        other_scores={kind: other for kind, other in summaries.items() if kind != test.kind},
        held_out=_held_out(rows, test, on_splits, scored),
    )


def _tests(splits: Sequence[Split]) -> list[_Test]:
    kinds = dict.fromkeys(kind for split in splits for kind in split.tests)
    return [
        _Test(kind, [(i, s.tests[kind]) for i, s in enumerate(splits) if kind in s.tests])
        for kind in kinds
    ]


def _plain_models(
    rows: Rows, subsets: Sequence[Tensor], recipe: Recipe, run: Run, device: torch.device
) -> list[TablePosterior]:
    encoding, outcome = rows.encoding, rows.encoding.outcome
    batch = outcome.batch(rows.observed).with_inputs(encoding.inputs(rows.values))
    posteriors = PlainLearner(batch, outcome, recipe, device).fit(subsets, run)
    return [TablePosterior(inner=posterior, encoding=encoding) for posterior in posteriors]


def _linear_members(rows: Rows, subsets: Sequence[Tensor]) -> list[LinearMember]:
    """Fit the subsets from the smallest up, each with a search that starts from the last's sds.

    That of all rows starts afresh, so that the saved model does not depend on the folds.
    """
    fitted, guess = dict[int, LinearMember](), PLAIN_GUESS
    for index in sorted(range(len(subsets)), key=lambda index: len(subsets[index])):
        is_whole = len(subsets[index]) == len(rows.observed)
        fitted[index] = _linear(rows, subsets[index], PLAIN_GUESS if is_whole else guess)
        guess = fitted[index].model.as_guess
    return [fitted[index] for index in range(len(subsets))]


def _linear(
    rows: Rows, subset: Tensor, guess: Guess, curve: smooth.TunedProcess | None = None
) -> LinearMember:
    values = rows.values[subset]
    encoding = rows.additive.up_to(values)
    encoding = curve.added_to(encoding) if curve else encoding
    batch = encoding.outcome.batch(rows.observed).take(subset)
    model = regress(encoding, inputs := training_inputs(encoding, values), batch, guess)
    if encoding.design and encoding.design.time is not None:
        model = with_recent_noise(model, encoding, inputs, batch, values[:, encoding.design.time])
    return LinearMember(encoding, model)


def _members(
    rows: Rows, subsets: Sequence[Tensor], recipe: Recipe, run: Run, device: torch.device
) -> dict[str, Sequence[MixtureMember]]:
    """Return each kind of member, fitted to each subset."""
    linear, encoding = _linear_members(rows, subsets), rows.encoding
    fitted: dict[str, Sequence[MixtureMember]] = {"linear": linear}
    if recipe.is_linear:
        return fitted
    batch, curves = encoding.outcome.batch(rows.observed), list[MixtureMember]()
    for subset in subsets:
        curve = smooth.tuned(encoding, rows.values[subset], batch.take(subset))
        if curve is None or (not curves and curve.log_evidence < linear[0].model.log_evidence + 1):
            break
        curves.append(_linear(rows, subset, curve.guess, curve))
    else:
        fitted["smooth"] = curves
    if recipe.network:
        sampler = Sampler(rows.values, batch, recipe, device)
        fitted["network"] = sampler.fit(list(map(Subset, subsets, linear)), run)
    return fitted


def _mixed(
    parts: Sequence[MixtureMember], counts: Sequence[int], *, seed: int, device: torch.device
) -> TablePosterior:
    posterior, encoding = members.mixture(parts, counts, seed, device)
    return TablePosterior(inner=posterior, encoding=encoding)


def _weighed(
    rows: Rows, fitted: dict[str, Sequence[MixtureMember]], tests: Sequence[_Test], mix: _Mix
) -> _Choice:
    """Give the members their shares, and mix them for each split.

    They are weighed on later rows and new groups, where there are such tests. Each kind decides
    an equal part, so that a member which fails on one never gets all.
    """
    alone = [[mix([m], [m.enough_of(_SPLIT_DRAWS)]) for m in kind[1:]] for kind in fitted.values()]
    if len(fitted) == 1:
        linear_losses = functools.partial(_Test.losses, models=alone[0], rows=rows)
        return _Choice(alone[0], linear_losses, torch.ones(1))
    tests = [test for test in tests if test.kind != "shuffled"] or tests
    weights = rows.repeats * (1 if rows.observed.weights is None else rows.observed.weights)
    losses = {t.kind: torch.stack([t.losses(models, rows) for models in alone], 1) for t in tests}
    by_test = [
        members.shares(losses[t.kind], rows.splitter.units(t.kind, t.rows), weights[t.rows])
        for t in tests
    ]
    counts = members.counts_of(shares := torch.stack(by_test).mean(0), DRAWS)
    on_splits = alone[counts.index(max(counts))]
    if max(counts) < DRAWS:
        by_split = list(zip(*fitted.values(), strict=True))[1:]
        on_splits = [mix(parts, [2 * (count // 8) for count in counts]) for parts in by_split]
    return _Choice(on_splits, lambda test: losses[test.kind][:, 0], shares)


def _final_mixture(
    fitted: dict[str, Sequence[MixtureMember]], shares: Tensor, draws: int, mix: _Mix
) -> tuple[TablePosterior, list[Check]]:
    """Return the mixture for all rows, and a note on it. Only a network is cut to so many draws."""
    whole = [kind[0] for kind in fitted.values()]
    if len(whole) == 1:
        return mix(whole, [DRAWS]), []
    counts = members.counts_of(shares, DRAWS)
    if isinstance(whole[-1], SampledMember) and counts[-1]:
        counts = members.counts_of(shares, draws)
    used = {name: count for name, count in zip(fitted, counts, strict=True) if count}
    parts = ", ".join(f"{count / sum(counts):.0%} {_NAMES[name]}" for name, count in used.items())
    finding = f"The model is {parts}, as chosen by the scores on unseen rows."
    finding += f" It keeps {draws} of its {DRAWS} draws, as more would change little." * (
        sum(counts) < DRAWS
    )
    return mix(whole, counts), [Check("mixture", len(used), "ok", finding)]


def _balanced(model: TablePosterior, rows: Rows, subset: Tensor) -> TablePosterior:
    """Scale a model of counts, so that its means add up to the total of its training rows.

    A negative binomial discounts the rows with large means, and so leaves their sum to chance.
    """
    if not isinstance(outcome := model.encoding.outcome, CountOutcome):
        return model
    thinned = subset[:: -(-len(subset) // _BALANCED_ROWS)]
    values, observed = rows.values[thinned], rows.observed[thinned]
    weights = rows.repeats[thinned] * (1.0 if observed.weights is None else observed.weights)
    means = torch.cat([p.mean.cpu() for p, _ in model.predict_pieces(values, values)])
    shift = math.log(
        (weights * observed.targets).sum().item() / (weights * means).sum().item() or 1
    )
    outcome = replace(outcome, log_rate=outcome.log_rate + shift)
    return replace(model, encoding=replace(model.encoding, outcome=outcome))


def _scored(rows: Rows, test: _Test, models: Sequence[TablePosterior]) -> tuple[Pointwise, Tensor]:
    """Return the scores of a test's rows, each as often as it occurs, and their places in it."""
    values = scores.pointwise(
        test.predictions(models, rows.values, rows.observed), with_information=True
    )
    values["row"] = rows.splitter.units(test.kind, test.rows).double()
    places = torch.arange(len(test.rows)).repeat_interleave(rows.repeats[test.rows])
    return {name: column[places] for name, column in values.items()}, places


def _checks(rows: Rows, values: Pointwise, index: Tensor, baseline: Tensor | None) -> list[Check]:
    """Check the held-out scores of these rows, beside the NLL of a linear model."""
    # Outliers have a check of their own, and would swamp these.
    usual = ~checks.outlier_mask(values)
    scored = {name: column[usual] for name, column in values.items()}
    remedy = "db.calibrate corrects that on fresh rows, and dubito compare tries other methods."
    return [
        *held_out_checks.of(scored, None, remedy),
        *([] if baseline is None else checks.against_a_line(scored, baseline[usual])),
        *checks.total(scored),
        *checks.outliers(values, rows.lines[index.numpy()], rows.unit),
        *checks.leaks(rows.additive, rows.values, rows.observed.targets),
    ]


def _held_out(
    rows: Rows, test: _Test, models: Sequence[TablePosterior], scored: dict[str, ScoredRows]
) -> HeldOut:
    """Keep copies of only some rows, so that the model does not hold on to the whole table."""
    step = -(-len(test.rows) // _REPORT_ROWS)
    thinned = _Test(test.kind, [(index, part[::step]) for index, part in test.parts])
    kept, sizes = thinned.rows, [len(part) for _, part in thinned.parts]
    sample = RowSample(rows.source, rows.unit, rows.lines[kept.numpy()], rows.values[kept])
    local = zip((i for i, _ in thinned.parts), torch.arange(len(kept)).split(sizes), strict=True)
    arguments = models, sample.values, rows.observed[kept]
    predictions = functools.partial(_Test(test.kind, list(local)).predictions, *arguments)
    return HeldOut(
        scored, sample, predictions, History.of(rows.encoding, rows.values, rows.observed.targets)
    )
