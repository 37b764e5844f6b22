"""A model, data and a likelihood that have been checked against each other."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.base.batches import Batch, Inputs, join
from dubito.base.data import Data
from dubito.base.run import Run, seeded
from dubito.errors import InputError, TrustWarning
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import FlatPrior, PriorChoice, completed
from dubito.likelihoods import Categorical, Likelihood, as_likelihood
from dubito.network import Network
from dubito.network.architecture import Architecture
from dubito.network.layout import tensors_of
from dubito.network.modules import Output, private_copy
from dubito.priors import Normal

#: Checks and first guesses look at no more than about this many rows and input elements.
_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 1024, 2**22


@dataclass(frozen=True)
class Problem:
    """All that a method is given to work on.

    Attributes:
        prior: None where the method is to choose.
        starts: The weights of the model, or of each model in the user's list.
        sample: Some of the training rows, fixed.
        trains_differently: The model has dropout, BatchNorm or the like.
        row_weights: `(chains, rows)`, for chains that are each to see other rows.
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
    trains_differently: bool
    row_weights: Tensor | None = None

    @classmethod
    def pose(
        cls,
        model: nn.Module | Sequence[nn.Module],
        data: Any,
        likelihood: str | Likelihood,
        *,
        prior: PriorChoice | None = None,
        validation: Any = None,
        batch_size: int | None = None,
        output: Output = None,
    ) -> "Problem":
        """Go through the data once, so that bad input is found before the long work."""
        likelihood = as_likelihood(likelihood)
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not models:
            raise InputError("the list of models is empty.")
        network = Network(models[0], output)
        states = [network.tensors, *(_state_like(network, other) for other in models[1:])]
        for state in states:
            _require_finite_weights(network, state)
        prior = None if prior is None else completed(prior, network.layout)
        training = Data(data, network.placement, batch_size)
        first = _first_batch(training)
        outputs = network.outputs(network.weights[None], {}, first.inputs)
        likelihood = _with_own_loss(network, likelihood, first, outputs)
        rows, batches, sample = _scan(training, likelihood, outputs)
        held_out = None
        if validation is not None:
            held_out = Data(validation, network.placement, batch_size, "validation")
            unseen = _first_batch(held_out)
            likelihood.log_prob(*_trial(network, unseen, likelihood))
            _scan(held_out, likelihood, outputs)

        trains_differently, own = network.training_effects(first.inputs)
        fixed = [name for name in states[0] if name not in network.layout.shapes]
        own += [n for n in fixed if any(not torch.equal(s[n], states[0][n]) for s in states[1:])]
        starts = Draws.join([_start(network, likelihood, sample, state, own) for state in states])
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
            trains_differently,
        )

    def count(self, name: str, wanted: int | None, default: int) -> int:
        """How many chains or members to run: as many as there are models in a list."""
        if len(self.starts) == 1:
            return default if wanted is None else wanted
        if wanted not in (None, len(self.starts)):
            raise InputError(
                f"{name} is {wanted}, but the list holds {len(self.starts)} models. "
                f"Leave {name} out, or give one model for each."
            )
        return len(self.starts)

    def starting_point(self, index: int, run: Run, *, redraw: bool) -> Draws:
        """A listed model; or the model itself for the first, and fresh weights for the rest."""
        if index < len(self.starts):
            return self.starts[index : index + 1]
        if not redraw:
            return self.starts[:1]
        with seeded(run.child("redraw", index).seed, self.network.placement.device):
            state = self.network.redrawn()
        # Frozen tensors stay as they are, and only statistics that training moves start anew.
        kept = {
            n: t for n, t in self.starts.buffers_of(0).items() if isinstance(state[n], nn.Parameter)
        }
        return _start(
            self.network, self.likelihood, self.sample, state | kept, list(self.starts.buffers)
        )

    def with_own_validation(self, run: Run) -> "Problem":
        """Where none was given, set a seventh of the rows apart.

        Not for very few rows, which cannot spare them; nor for very many, which would have to be
        kept in memory and are in less danger of being learned by heart.
        """
        tensors = self.sample[0].inputs.tensors
        elements = self.rows * sum(tensor.numel() for tensor in tensors) / self.sample[0].rows
        if self.validation is not None or not 35 <= self.rows <= 50_000 or elements > 2**26:
            return self
        generator = torch.Generator().manual_seed(run.child("validation").seed)
        rest, apart = self.data.split(7, math.ceil(self.rows / self.batches), generator)
        sizes = [batch.rows for batch in rest]
        if not apart.whole:
            return self
        return replace(self, data=rest, validation=apart, rows=sum(sizes), batches=len(sizes))

    def noise_prior(self) -> FlatPrior:
        """Broad on each inferred log noise level, around that of a constant prediction."""
        if not self.starts.log_noise.shape[1]:
            return FlatPrior(())
        levels = []
        for batch in self.sample:
            outputs = self.network.outputs(self.network.weights[None], {}, batch.inputs)
            targets = batch.targets.reshape(outputs.shape).double()
            levels.append(self.likelihood.log_noise_of(targets - targets.mean(1, keepdim=True)))
        # Constant targets, or a single row, say nothing about the scale.
        spread = torch.stack(levels).amax(0)
        centres = spread.where(spread > -13, 0).tolist()
        return FlatPrior(tuple((1, Normal(mean=centre - 1, precision=1 / 4)) for centre in centres))


def _first_batch(data: Data) -> Batch:
    batch = next(iter(data), None)
    if batch is None:
        raise InputError(f"{data.name} is empty.")
    batch.inputs.require_finite()
    return batch


def _trial(network: Network, batch: Batch, likelihood: Likelihood) -> tuple[Tensor, Tensor, Tensor]:
    outputs = network.checked_outputs(network.weights[None], {}, batch.inputs)
    likelihood.check_targets(outputs, batch.targets)
    return outputs, batch.targets, outputs.new_zeros(1, 1)


def _scan(data: Data, likelihood: Likelihood, outputs: Tensor) -> tuple[int, int, list[Batch]]:
    """Check every row. Returns the number of rows and of batches, and an even sample."""
    rows = batches = observed = 0
    kept: list[Batch] = []
    stride = 1
    for batch in data:
        try:
            batch.inputs.require_finite(rows)
            likelihood.check_targets(outputs, batch.targets, rows)
        except InputError as error:
            raise InputError(f"in {data.name}, {error}") from None
        observed += int(likelihood.observed(batch.targets).sum())
        if batches % stride == 0:
            kept.append(batch)
            elements = sum(tensor.numel() for one in kept for tensor in one.inputs.tensors)
            too_many = sum(one.rows for one in kept) > _SAMPLE_ROWS or elements > _SAMPLE_ELEMENTS
            if too_many and len(kept) > 1:
                kept, stride = kept[::2], 2 * stride
        rows, batches = rows + batch.rows, batches + 1
    if not observed:
        raise InputError(
            f"{data.name} has only ignored labels."
            if rows
            else f"{data.name} is empty on a second pass. Give a list, a Dataset or a DataLoader."
        )
    return rows, batches, join(kept)


def _start(
    network: Network,
    likelihood: Likelihood,
    sample: Sequence[Batch],
    state: Mapping[str, Tensor],
    own: Sequence[str],
) -> Draws:
    """One model as a draw, with the noise level that its residuals suggest."""
    weights = network.layout.flatten(state)[None]
    buffers = {name: state[name].detach().clone()[None] for name in own}
    levels: list[Tensor] = []
    for batch in sample:
        outputs = network.checked_outputs(weights, buffers, batch.inputs)
        level = likelihood.log_noise_of(outputs)
        # This raises if the shapes disagree, also those of this batch and the first.
        likelihood.log_prob(outputs, batch.targets, (levels[0] if levels else level)[None])
        if not len(level):
            return Draws(weights, weights.new_zeros(1, 0), buffers)
        levels.append(
            likelihood.log_noise_of(outputs - batch.targets.reshape(outputs.shape).double())
        )
    return Draws(weights, torch.stack(levels).mean(0, keepdim=True).to(weights.dtype), buffers)


def _state_like(network: Network, model: nn.Module) -> dict[str, Tensor]:
    other = private_copy(model)
    if difference := Architecture.of(network.module).difference(Architecture.of(other)):
        raise InputError(f"the models in the list must share one architecture, but {difference}.")
    return {
        name: network.placement.put(tensor.detach()) for name, tensor in tensors_of(other).items()
    }


def _require_finite_weights(network: Network, state: Mapping[str, Tensor]) -> None:
    for name in network.layout.shapes:
        if not state[name].isfinite().all():
            raise InputError(f"the model's {name} holds NaN or infinity. Its training diverged.")


def _with_own_loss(
    network: Network, likelihood: Likelihood, batch: Batch, outputs: Tensor
) -> Likelihood:
    """Resolve the likelihood, and shift the labels where the model's own loss does."""
    if not (isinstance(likelihood, Categorical) and likelihood.shift_labels is None):
        return likelihood.resolve(outputs, batch.targets)
    loss = _own_loss(network, batch) if batch.labelled else None
    if loss is None:
        return likelihood.resolve(outputs, batch.targets)
    # Models that compute their own loss keep the classes last wherever the shapes allow it.
    if likelihood.class_dim is None and outputs.shape[1:-1] == batch.targets.shape:
        likelihood = replace(likelihood, class_dim=-1)
    likelihood = likelihood.resolve(outputs, batch.targets)
    likelihood.check_targets(outputs, batch.targets)
    misses = {}
    for shift in (False, True)[: batch.targets.ndim]:
        option = replace(likelihood, shift_labels=shift)
        count = option.observed(option.align(option.distribution(outputs), batch.targets)).sum()
        ours = -option.log_prob(outputs.double(), batch.targets).sum() / count.clamp_min(1)
        misses[option] = abs(ours.item() - loss)
    closest = min(misses, key=misses.__getitem__)
    if misses[closest] <= max(1e-3, 4 * torch.finfo(outputs.dtype).eps) * max(1, loss):
        return closest
    warnings.warn(
        f"the model's own loss on the first batch, {loss:.4g}, is not the cross-entropy of its "
        "logits, with or without shifting the labels. Dubito uses the unshifted cross-entropy; "
        "likelihood=db.likelihoods.Categorical(shift_labels=...) settles it.",
        TrustWarning,
        stacklevel=5,
    )
    return likelihood


@torch.no_grad()
def _own_loss(network: Network, batch: Batch) -> float | None:
    inputs = Inputs(batch.inputs.args, batch.inputs.kwargs | {"labels": batch.targets})
    try:
        result = network.raw_call(network.weights, {}, inputs.copied())
    except (TypeError, ValueError, RuntimeError, IndexError):
        return None  # It takes no labels, or not these; our own checks will say what is wrong.
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    is_number = isinstance(loss, Tensor) and loss.numel() == 1 and math.isfinite(loss.item())
    return loss.item() if loss is not None and is_number else None
