"""This module poses a problem: a model, data and a likelihood, checked against each other."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dubito.checks import Check
from dubito.data import Batch, BatchReader, Data, Inputs, ProcessGroup
from dubito.errors import InputError
from dubito.inference import earlier, examination, links
from dubito.inference.flat_prior import FlatPrior, completed
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.inference.spaces import Space
from dubito.likelihoods import (
    Gaussian,
    Likelihood,
    LikelihoodChoice,
    chosen_likelihood,
    observe,
    with_labels,
)
from dubito.network import Network, Output, inspection, modules, trials
from dubito.network.engines import select
from dubito.network.probes import Probe
from dubito.posterior import Draws, NetworkPosterior, Posterior
from dubito.priors import DEFAULT_PRIOR, Normal, PriorChoice
from dubito.runtime import Run, digest, seeded
from dubito.runtime.precision import full_float32

#: The relative second difference up to which outputs count as linear, which allows for rounding.
_LINEARITY_TOLERANCE = 1e-4
#: One row in so many is held out. More would judge better, and leave less to train on.
_VALIDATION_STRIDE = 7
#: Fewer rows cannot spare a validation split, and more would have to be kept in memory.
_MIN_SPLIT_ROWS, _MAX_SPLIT_ROWS, _MAX_SPLIT_ELEMENTS = 35, 50_000, 2**26
#: A log spread below this is that of constant targets or a single row, and gives no scale.
_MIN_LOG_SPREAD = -13


class Region(NamedTuple):
    """A region is a part of weight space, whose prior is on its own coordinates."""

    space: Space
    prior: FlatPrior
    likelihood_temperature: float = 1.0


@dataclass(frozen=True)
class Problem:
    """A problem holds all that an inference method is given to work on.

    Attributes:
        prior: None where the method is to choose.
        rows: The training rows of all processes together.
        batches: The number of minibatches in an epoch.
        starts: The weights of the model, or of each model in the user's list.
        sample: Some of the training rows, fixed.
        has_training_mode: The model has dropout, BatchNorm or the like.
        validation_sample: Some of the validation rows, fixed.
        checks: What was noticed in posing it.
        fold_masks: `(chains, rows)`, for chains that are each to see other rows.
        region: Where inference happens, if not over all weights.
        shard_rows: The rows of this process, if the data is sharded.
        validation_rows: The rows of the validation data that the user gave.
        max_rows: The curvature is estimated from so many rows, if there are more.
    """

    network: Network
    likelihood: Likelihood
    data: Data
    validation: Data | None
    prior: PriorChoice | None
    rows: int
    batches: int
    sample: Sequence[Batch]
    starts: Draws
    has_training_mode: bool
    checks: Sequence[Check] = ()
    validation_sample: Sequence[Batch] = ()
    fold_masks: Tensor | None = None
    region: Region | None = None
    shard_rows: int | None = None
    validation_rows: int = 0
    max_rows: int | None = None

    @classmethod
    def pose(
        cls,
        model: nn.Module | Sequence[nn.Module],
        data: Any,
        likelihood: LikelihoodChoice,
        *,
        prior: PriorChoice | Posterior | None = None,
        validation: Any = None,
        batch_size: int | None = None,
        output: Output = None,
        batch: BatchReader | None = None,
        prepare: Callable[[Network, Inputs], Network] = lambda network, _: network,
    ) -> "Problem":
        """Go through the data once, so that bad input is found before the long work.

        `prepare` may freeze weights that the method will not need, before any are copied.
        """
        likelihood = chosen_likelihood(likelihood)
        if batch is not None and not callable(batch):
            raise InputError(f"batch is {batch!r}. Give a function; a number is for batch_size.")
        if isinstance(prior, Posterior):
            prior = earlier.gaussian_posterior(prior)
            prepare = functools.partial(earlier.restricted, prior)
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not models:
            raise InputError("the list of models is empty.")
        processes = ProcessGroup.of(data)
        device = modules.placement_of(models[0]).device
        with processes.synchronised_errors(), full_float32(device):
            reading: Any = {"reader": batch, "insists_on_reader": True}
            as_given = modules.placement_of(models[0])._replace(keeps_sparse=True, **reading)
            first, is_rescaled = examination.first_batch(data, as_given, batch_size)
            network, first = inspection.examined(models[0], output, first)
            network.placement = network.placement._replace(reader=batch, is_rescaled=is_rescaled)
            network.placement = network.placement.fitted_to(first.inputs)
            inputs = replace(first.inputs, by_rows=network.placement.by_rows)
            network = inspection.without_cut_off(prepare(network, inputs), models[0], inputs)
            network, states = inspection.joined(network, models[1:], inputs)
            for state in states:
                _require_finite_weights(network, state)
            if not isinstance(prior, Posterior | None):
                prior = completed(prior, network.layout)
            training = Data(data, network.placement._replace(**reading), batch_size)
            first = training.first()
            first.inputs.require_finite()
            first = examination.within_budget(first, network)
            linked = links.link(network, likelihood, first.inputs)
            outputs = network.checked_outputs(network.weights[None], {}, first.inputs)
            likelihood, checks = examination.resolve_likelihood(network, likelihood, first, outputs)
            if isinstance(prior, NetworkPosterior):
                buffers = prior.draws.buffers_of(0).items()
                prior, continued = earlier.as_prior(prior, network, likelihood, first.inputs)
                checks.append(continued)
                if len(states) == 1:
                    states[0] |= {n: t.to(states[0][n]) for n, t in buffers if n in states[0]}
                    states[0] |= network.layout.unflatten(prior.mean)
            training = examination.prepared(training, likelihood, outputs)
            local = examination.scan(training, network, likelihood)
            if processes.is_distributed and local.rows < 2:
                raise InputError("its shard has one row. Give each process at least two.")
        if processes.is_distributed:
            digests = processes.all_gather(digest(network.tensors.values()))
            if len(set(digests)) > 1:
                raise InputError("the processes' models differ. Give each the same weights.")
        rows, batches, sample = examination.all_gather_summary(local, training, network)
        if processes.is_distributed:  # All must write the same file.
            network.probe = Probe.like(trials.few_rows(sample[0].inputs))
        held_out, unseen = None, examination.DataSummary(0, 0, [])
        if validation is not None:
            group = processes if processes.is_distributed else ProcessGroup.of(validation)
            with group.synchronised_errors():
                held_out = Data(validation, network.placement, batch_size, "validation")
                held_out = examination.prepared(held_out, likelihood, outputs, is_held_out=True)
                summary = examination.scan(held_out, network, likelihood)
            unseen = examination.all_gather_summary(summary, held_out, network)

        has_training_mode, varying = inspection.training_effects(network, first.inputs)
        fixed = {n: t for n, t in states[0].items() if n not in network.layout.shapes}
        for name, tensor in fixed.items():
            if not all(modules.same_values(state[name], tensor) for state in states[1:]):
                if tensor.layout != torch.strided:
                    raise InputError(f"the listed models differ in the sparse tensor {name}.")
                varying.append(name)
        starts = Draws.join([_as_draw(network, likelihood, sample, s, varying) for s in states])
        assert not isinstance(prior, Posterior)
        levels = getattr(prior, "log_noise", None)
        if levels is not None and levels.shape == starts.log_noise.shape[1:]:
            starts = replace(starts, log_noise=levels.repeat(len(starts), 1))
        elif isinstance(prior, GaussianPrior):
            prior = replace(prior, log_noise=None, observations=0)
        return cls(
            network,
            likelihood,
            training,
            held_out,
            prior,
            rows,
            batches,
            sample,
            starts,
            has_training_mode,
            (*linked, *checks, *examination.remarks(network, likelihood)),
            unseen.sample,
            shard_rows=local.rows if processes.is_distributed else None,
            validation_rows=unseen.rows,
        )

    @property
    def observations(self) -> int:
        """Return about how many targets the rows have, with those behind an earlier posterior."""
        weights = sum(batch.weights_like(batch.targets).sum().item() for batch in self.sample)
        targets = round(weights * self.rows / sum(batch.rows for batch in self.sample))
        return targets + getattr(self.prior, "observations", 0)

    @property
    def local_rows(self) -> int:
        """Return the number of training rows that this process holds."""
        return self.shard_rows or self.rows

    def test_rows(self, source: Any) -> Data:
        """Check test rows and hold them, so that every score sees them in the same order."""
        trial = trials.few_rows(self.sample[0].inputs)
        outputs = self.network.outputs(self.network.weights[None], {}, trial)
        rows = Data(source, self.network.placement, name="test")
        rows = rows.mapped(functools.partial(with_labels, self.likelihood, outputs=outputs))
        examination.scan(rows, self.network, self.likelihood)
        return rows.with_batches(rows.full_batches)

    def require_unsharded(self, what: str) -> None:
        if any(data and data.processes.is_distributed for data in (self.data, self.validation)):
            raise InputError(f"{what} cannot work on a Shard. Give it the rows in one process.")

    def count(self, name: str, wanted: int | None, default: int) -> int:
        """Return how many chains or members to run; a list of models gets one for each."""
        if len(self.starts) == 1:
            return default if wanted is None else wanted
        if wanted not in (None, len(self.starts)):
            raise InputError(
                f"{name} is {wanted}, but the list holds {len(self.starts)} models. "
                f"Leave {name} out, or give one model for each."
            )
        return len(self.starts)

    def flat_prior(self, chosen: PriorChoice = DEFAULT_PRIOR) -> FlatPrior:
        """Return the region's prior, or else the user's, or else the one that the method chose."""
        if self.region is not None:
            return self.region.prior
        return FlatPrior.over(self.network.layout, self.prior or chosen)

    @property
    def is_linear(self) -> bool:
        """Return whether a trial finds the outputs linear in the weights, as a last layer's are."""
        weights, generator = self.starts.weights[:1], torch.Generator().manual_seed(0)
        step = torch.randn(weights.shape, generator=generator).to(weights)
        inputs, buffers = trials.few_rows(self.sample[0].inputs), self.starts[:1].buffers
        points = weights - step, weights + step, weights
        behind, ahead, here = (self.network.outputs(w, buffers, inputs) for w in points)
        second_difference = (ahead + behind - 2 * here).norm()
        return bool(second_difference <= _LINEARITY_TOLERANCE * (ahead - behind).norm())

    def tensor_sizes(self) -> dict[str, int]:
        """Return the name and length of each part of a target's position."""
        sizes = {name: shape.numel() for name, shape in self.network.layout.shapes.items()}
        sizes = {"subspace": self.region.prior.size} if self.region else sizes
        return sizes | {"log noise": self.starts.log_noise.shape[1]}

    def require_one_model(self, method: str) -> None:
        if len(self.starts) > 1:
            raise InputError(
                f"{method} takes one model. For a list use db.Ensemble(db.{method}())."
            )

    def with_fitted_noise(self, draw: Draws) -> Draws:
        """Return the draw with the noise level that its own residuals suggest."""
        state = self.network.layout.unflatten(draw.weights[0]) | draw.buffers_of(0)
        fitted = _as_draw(self.network, self.likelihood, self.sample, state, list(draw.buffers))
        return replace(draw, log_noise=fitted.log_noise)

    def with_fixed_noise(self) -> "Problem":
        """Return the problem with its Gaussian noise fixed at the starts' mean log level."""
        log_noise = self.starts.log_noise
        if type(self.likelihood) is not Gaussian or not log_noise.numel():
            return self
        likelihood = Gaussian(noise_sd=log_noise.mean(0).exp().tolist())
        starts = replace(self.starts, log_noise=log_noise[:, :0])
        return replace(self, likelihood=likelihood, starts=starts)

    def starting_point(self, index: int, run: Run, *, redraw: bool) -> Draws:
        """Return the start of a chain or member: a given model, or else fresh weights.

        Beyond the given models, the first is reused if `redraw` is False, or if a region or an
        earlier posterior says where the weights belong.
        """
        if index < len(self.starts):
            return self.starts[index : index + 1]
        if not redraw or self.region is not None or isinstance(self.prior, GaussianPrior):
            return self.starts[:1]
        with seeded(run.child("redraw", index).seed, self.network.placement.device):
            state = self.network.redrawn()
        # Frozen tensors stay as they are, and only statistics that training moves start anew.
        buffers = self.starts.buffers_of(0)
        frozen = {name: t for name, t in buffers.items() if isinstance(state[name], nn.Parameter)}
        derived = self.network.derived_buffers(self.network.layout.flatten(state)[None])
        state |= frozen | select(derived, 0)
        return _as_draw(self.network, self.likelihood, self.sample, state, list(buffers))

    def with_validation_split(
        self,
        run: Run,
        stride: int = _VALIDATION_STRIDE,
        least: int = _MIN_SPLIT_ROWS,
        fold: int = 0,
    ) -> "Problem":
        """Hold out one row in `stride` for validation, if no validation data was given.

        Very few rows cannot spare them. Very many would have to be kept in memory, and are in less
        danger of being learned by heart. In both cases the problem is returned as it is.
        """
        elements = self.rows * self.sample[0].inputs.elements / self.sample[0].rows
        fits = least <= self.rows <= _MAX_SPLIT_ROWS and elements <= _MAX_SPLIT_ELEMENTS
        if self.validation is not None or not fits:
            return self
        generator = torch.Generator().manual_seed(run.child("validation").seed)
        batch_size = math.ceil(self.local_rows / self.batches)
        training, held_out = self.data.split(stride, batch_size, generator, fold)
        sizes = [batch.rows for batch in training]
        counts = sum(sizes), len(sizes), len(held_out.full_batches)
        rows, batches, held_out_batches = zip(*self.data.processes.all_gather(counts), strict=True)
        if not all(held_out_batches):
            return self
        split = replace(self, data=training, validation=held_out, batches=max(batches))
        return replace(split, rows=sum(rows), shard_rows=self.shard_rows and sum(sizes))

    def noise_prior(self) -> FlatPrior:
        """Return a broad prior on each inferred log noise level.

        It is normal with sd 2, and its mean is 1 below the level of a constant prediction. But an
        earlier posterior's level, from n targets, holds to within 1/√(2n).
        """
        if not (count := self.starts.log_noise.shape[1]):
            return FlatPrior(())
        if isinstance(prior := self.prior, GaussianPrior) and prior.log_noise is not None:
            precision = 2 * max(1, prior.observations / count)
            return FlatPrior(((count, Normal(mean=prior.log_noise, precision=precision)),))
        levels = []
        for batch in self.sample:
            outputs = self.network.outputs(self.network.weights[None], {}, batch.inputs)
            targets = batch.targets.reshape(outputs.shape).double()
            levels.append(self.likelihood.log_noise_of(targets - targets.mean(1, keepdim=True)))
        spread = torch.stack(levels).amax(0)
        centres = spread.where(spread > _MIN_LOG_SPREAD, 0).tolist()
        return FlatPrior(tuple((1, Normal(mean=centre - 1, precision=1 / 4)) for centre in centres))


def _as_draw(
    network: Network,
    likelihood: Likelihood,
    sample: Sequence[Batch],
    state: Mapping[str, Tensor],
    buffer_names: Sequence[str],
) -> Draws:
    """Return a model's tensors as one draw, with the noise level that its residuals suggest."""
    weights = network.layout.flatten(state)[None]
    buffers = {name: state[name].detach().clone()[None] for name in buffer_names}
    levels: list[Tensor] = []
    trial = network.checked_outputs(weights, buffers, trials.few_rows(sample[0].inputs))
    if not len(first := likelihood.log_noise_of(trial)):
        return Draws(weights, weights.new_zeros(1, 0), buffers)
    for batch in sample:
        outputs = network.checked_outputs(weights, buffers, batch.inputs)
        # This raises if the shapes disagree, also those of this batch and the first.
        observe(likelihood, outputs, batch, first[None])
        residuals = outputs - batch.targets.reshape(outputs.shape).double()
        if batch.weights is not None and batch.weights.any():
            shares = batch.weights_like(outputs[0])
            residuals = residuals * (shares / shares.mean()).sqrt()
        levels.append(likelihood.log_noise_of(residuals))
    return Draws(weights, torch.stack(levels).mean(0, keepdim=True).to(weights.dtype), buffers)


def _require_finite_weights(network: Network, state: Mapping[str, Tensor]) -> None:
    for name in network.layout.shapes:
        if not state[name].isfinite().all():
            raise InputError(f"the model's {name} holds NaN or infinity. Its training diverged.")
