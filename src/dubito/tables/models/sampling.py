"""This module samples a network together with the terms beside it, for all rows and each split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from dubito.data import Batch
from dubito.inference import FlatPrior, Problem, Target, train
from dubito.likelihoods import log_mean_likelihood
from dubito.posterior import Draws, NetworkPosterior
from dubito.runtime import Run
from dubito.tables.encoding.design import Design
from dubito.tables.linear import training_inputs
from dubito.tables.models import relevance
from dubito.tables.models.learners import child_run
from dubito.tables.models.members import LinearMember, SampledMember
from dubito.tables.models.parametrisation import Parametrisation
from dubito.tables.models.recipe import BATCH_SIZE, DRAWS, Recipe
from dubito.tables.models.splits import FOLDS

#: A chain is lost if its held-out rows cost it more nats than this for each row or weight.
_LOST_NATS = 5
#: Adam's rates. Minibatches are too noisy for that of full batches.
_RATE, _MINIBATCH_RATE = 0.01, 0.005
#: So many unseen rows say whether training has settled, each by at most so many nats.
_JUDGED_ROWS, _MAX_ROW_GAIN = 10_000, 1.0


class Subset(NamedTuple):
    """A subset is some rows, and the linear model of them, from which the chains start."""

    rows: Tensor
    linear: LinearMember


@dataclass(frozen=True)
class Sampler:
    """A sampler holds the rows' values, and the batch of their targets."""

    values: Tensor
    batch: Batch
    recipe: Recipe
    device: torch.device

    def fit(self, subsets: Sequence[Subset], run: Run) -> list[SampledMember]:
        """Return a member for each subset, of which the first has all the rows."""
        whole, *parts = subsets
        design = whole.linear.encoding.design
        if self.recipe.is_screened or (design is not None and design.time is not None):
            # Neither the choice of columns nor the chains of a forecast may see scored rows.
            counts = [FOLDS, *[self.recipe.chains // FOLDS] * len(parts)]
            return [
                self._alone(subset, chains, child_run(run, index, len(subsets)), is_kept=not index)
                for index, (subset, chains) in enumerate(zip(subsets, counts, strict=True))
            ]
        form, inputs = self._parametrised(whole)
        two_parts = self._on_minibatches if self.recipe.is_streamed else self._on_folds
        posteriors = two_parts(form, inputs, parts, run)
        return [self._member(s, form, p) for s, p in zip(subsets, posteriors, strict=True)]

    def _rows_worth(self, design: Design | None) -> float:
        """Return how many independent rows of numbers would tell about as much as these."""
        targets, weights = self.batch.targets, self.batch.weights
        rows = len(targets) if weights is None else weights.sum().item()
        if design is not None and design.group is not None:
            rows = math.sqrt(rows * len(self.values[:, design.group].unique()))
        if targets.is_floating_point():
            return rows
        shares = targets.bincount(weights) / targets.bincount(weights).sum()
        return rows * min(1.0, 2 * (1 - shares.square().sum().item())) or 1.0

    def _alone(self, subset: Subset, chains: int, run: Run, *, is_kept: bool) -> SampledMember:
        form, inputs = self._parametrised(subset)
        problem = self._problem(form, inputs, self.batch.take(subset.rows), [subset] * chains, run)
        recipe = self.recipe
        if (rounds := recipe.rounds) is None:
            method = recipe.streamed(0.5, chains) if recipe.is_streamed else recipe.on_folds(chains)
            return self._member(subset, form, method.fit(self._trained(form, problem, run), run))
        _, settled = rounds.settle(problem, run)
        if is_kept:
            return self._member(subset, form, rounds.sample(problem, settled, DRAWS // chains, run))
        return self._member(subset, form, rounds.posterior(problem, settled))

    def _on_folds(
        self, form: Parametrisation, inputs: Tensor, parts: Sequence[Subset], run: Run
    ) -> list[NetworkPosterior]:
        """Let each chain sample one subset at first, and then go on from there with all rows."""
        recipe, each = self.recipe, self.recipe.chains // len(parts)
        by_chain = [part for part in parts for _ in range(each)]
        problem = self._problem(form, inputs, self.batch, by_chain, run)
        masks = torch.zeros(len(by_chain), problem.rows)
        for mask, part in zip(masks, by_chain, strict=True):
            mask[part.rows] = 1
        masked = replace(problem, fold_masks=masks.to(self.device))
        child, run = run.child("held out", label="1 of 2"), run.child("all rows", label="2 of 2")
        if rounds := recipe.rounds:
            held_out, settled = rounds.settle(masked, child)
            first = rounds.posterior(masked, held_out)
            is_sound = _is_sound(settled.ends, masked, run)
            if len(sound := is_sound.nonzero()[:, 0]):  # A lost chain goes on from another's end.
                chains = torch.arange(len(is_sound), device=self.device)
                settled = settled.of_chains(chains.where(is_sound, sound[chains % len(sound)]))
            else:
                _, settled = rounds.settle(problem, run)
            whole = rounds.sample(problem, settled, DRAWS // recipe.chains, run)
        else:
            first = recipe.on_folds(recipe.chains).fit(self._trained(form, masked, child), child)
            if not (is_sound := _is_sound(ends := _last_draws(first), masked, run)).all():
                ends = ends.where(is_sound, self._trained(form, problem, run).starts)
            whole = recipe.on_all_rows.fit(replace(problem, starts=ends), run)
        draws = torch.arange(len(first.draws)).chunk(len(parts))
        return [whole, *(replace(first, draws=first.draws[index]) for index in draws)]

    def _on_minibatches(
        self, form: Parametrisation, inputs: Tensor, parts: Sequence[Subset], run: Run
    ) -> list[NetworkPosterior]:
        """Run Adam and SGHMC on one subset at first, and then SGHMC on all rows."""
        recipe, (part,) = self.recipe, parts
        rows = part.rows if part.rows[-1] >= len(part.rows) else slice(len(part.rows))
        problem = self._problem(
            form, inputs[rows], self.batch.take(rows), [part] * recipe.chains, run
        )
        child, is_held_out = run.child("held out", label="1 of 2"), torch.ones(len(inputs)).bool()
        is_held_out[rows] = False
        judged = is_held_out.nonzero()[:, 0]
        unseen = self.batch.with_inputs(inputs).take(judged[:: 1 + len(judged) // _JUDGED_ROWS])
        problem, share = self._trained_until_settled(form, problem, unseen, child)
        first = recipe.streamed(0.4 * share, recipe.chains).fit(problem, child)
        problem = self._problem(form, inputs, self.batch, [part], run)
        problem = replace(problem, starts=_last_draws(first))
        method = recipe.streamed(0.6 * share, recipe.chains)
        return [method.fit(problem, run.child("all rows", label="2 of 2")), first]

    def _parametrised(self, subset: Subset) -> tuple[Parametrisation, Tensor]:
        """Return the parametrisation for a subset, and its rows as that takes them."""
        encoding, network = subset.linear.encoding, self.recipe.network
        assert network is not None
        inputs, scales = training_inputs(encoding, self.values[subset.rows]), None
        if self.recipe.is_screened:
            scales = relevance.scales(inputs[:, : encoding.width], self.batch.targets[subset.rows])
        model, rows = subset.linear.model, self._rows_worth(encoding.design)
        form = Parametrisation(encoding, network, self.recipe.prior, model, inputs, rows, scales)
        return form, form.inputs(inputs)

    def _problem(
        self,
        form: Parametrisation,
        inputs: Tensor,
        batch: Batch,
        by_chain: Sequence[Subset],
        run: Run,
    ) -> Problem:
        pairs = zip(by_chain, run.seeds("start", len(by_chain)), strict=True)
        modules = [form.start(subset.linear.model, seed).to(self.device) for subset, seed in pairs]
        problem = Problem.pose(
            modules[0],
            batch.with_inputs(inputs),
            by_chain[0].linear.encoding.outcome.likelihood,
            prior=form.prior(is_held=False),
            batch_size=BATCH_SIZE if self.recipe.is_streamed else None,
        )
        weights = torch.stack([parameters_to_vector(m.parameters()).detach() for m in modules])
        return replace(problem, starts=problem.starts.at(weights))

    def _trained(self, form: Parametrisation, problem: Problem, run: Run) -> Problem:
        """Return the problem with its starts trained towards a mode."""
        ends = self._descended(form, problem, problem.starts, self.recipe.epochs, run)
        return _starting_at(form, problem, ends)

    def _trained_until_settled(
        self, form: Parametrisation, problem: Problem, unseen: Batch, run: Run
    ) -> tuple[Problem, float]:
        """Train for a quarter of the epochs, for another, and for the rest only if that one paid.

        Returns:
            The problem with the trained starts, and the share of the steps that the table needs.
        """
        unseen, quarter = Batch.of(unseen, problem.network.placement), -(-self.recipe.epochs // 4)
        ends, fits = problem.starts, []
        for index in range(2):
            ends = self._descended(form, problem, ends, quarter, run.child("round", index))
            outputs = problem.network.outputs(ends.weights, ends.buffers, unseen.inputs)
            fits.append(log_mean_likelihood(problem.likelihood, outputs, unseen, ends.log_noise))
        gain = (fits[1] - fits[0]).nan_to_num(0).clamp(-_MAX_ROW_GAIN, _MAX_ROW_GAIN).mean()
        if gain < self.recipe.settled_nats:
            return _starting_at(form, problem, ends), 0.5
        ends = self._descended(form, problem, ends, 2 * quarter, run.child("round", 2))
        return _starting_at(form, problem, ends), 1.0

    def _descended(
        self, form: Parametrisation, problem: Problem, starts: Draws, epochs: int, run: Run
    ) -> Draws:
        prior = FlatPrior.over(problem.network.layout, form.prior(is_held=True))
        mode = Target(problem, prior, for_mode=True, threads=run.threads)
        rate = _MINIBATCH_RATE if self.recipe.is_streamed else _RATE
        return train(mode, starts, run, epochs=epochs, learning_rate=rate)[0]

    def _member(
        self, subset: Subset, form: Parametrisation, posterior: NetworkPosterior
    ) -> SampledMember:
        assert self.recipe.network is not None
        return SampledMember(subset.linear.encoding, self.recipe.network, posterior, form)


def _starting_at(form: Parametrisation, problem: Problem, ends: Draws) -> Problem:
    weights = form.rewound(ends.weights, problem.starts.weights)
    return replace(problem, starts=replace(ends, weights=weights))


def _last_draws(posterior: NetworkPosterior) -> Draws:
    length = len(posterior.draws) // posterior.chains
    return posterior.draws[length - 1 :: length]


def _is_sound(ends: Draws, folded: Problem, run: Run) -> Tensor:
    """Return a mask of the chains that their folds did not take wholly by surprise.

    A chain that predicts almost no noise where a new row is far off stands on a cliff, and the
    sampler's steps there are too short ever to bring it down. It must start elsewhere.
    """
    problem, prior = replace(folded, fold_masks=None), folded.flat_prior()
    on_all, on_fold = (Target(p, prior, threads=run.threads) for p in (problem, folded))
    position = on_all.position(ends)
    tolerance = _LOST_NATS * max(problem.rows, on_all.size)
    return on_all(position)[0] > on_fold(position)[0] - tolerance
