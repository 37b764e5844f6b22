"""This module goes through the data before inference, to find what would go wrong in it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.checks import Check, judge
from dubito.data import Batch, Data, Inputs, Placement
from dubito.data.batches import batch_signature, is_rescaled, join
from dubito.errors import InputError
from dubito.likelihoods import Categorical, Likelihood, log_likelihood, observe, with_labels
from dubito.network import Network

#: Caps on the sample that checks and first guesses use. More would be steadier, but slower.
SAMPLE_ROWS, _SAMPLE_INPUTS, _SAMPLE_OUTPUTS = 1024, 2**22, 2**19
#: A batch that is tried or sampled has at most so many outputs, which are copied to float64.
_TRIAL_OUTPUTS = 2**23
#: The model is tried on at most this many batches of differing form, since each costs a pass.
_FORMS_TRIED = 8
#: A loader with no more elements is cached, which trades memory for reading it only to train.
_MAX_CACHED_ELEMENTS = 2**23
#: The relative gap that rounding may leave between the model's own loss and ours.
_LOSS_TOLERANCE = 1e-3


class DataSummary(NamedTuple):
    """A summary counts the rows and batches, and holds a sample from all parts of the data."""

    rows: int
    batches: int
    sample: list[Batch]


def prepared(
    data: Data, likelihood: Likelihood, outputs: Tensor, *, is_held_out: bool = False
) -> Data:
    """Return the data with the likelihood's options applied, given any outputs of the model.

    Held-out labels are not smoothed, since predictions are to be true of them as they are.
    """
    if is_held_out and isinstance(likelihood, Categorical) and likelihood.label_smoothing:
        likelihood = replace(likelihood, label_smoothing=0.0)
    like = outputs.new_zeros(()).expand(outputs.shape)
    return data.mapped(functools.partial(_with_options, likelihood, like))


def _with_options(likelihood: Likelihood, outputs: Tensor, batch: Batch) -> Batch:
    return likelihood.with_class_weights(with_labels(likelihood, batch, outputs), outputs)


def scan(data: Data, network: Network, likelihood: Likelihood) -> DataSummary:
    """Check every batch against the network and the likelihood, and summarise the data."""
    rows = batches = observed = 0
    sample: list[Batch] = []
    signatures: list[list[Any]] = []
    to_cache: list[Batch] = []
    stride, elements, has_weight = 1, 0, False
    for batch in data:
        try:
            batch.inputs.require_finite(rows)
            if len(signatures) < _FORMS_TRIED and batch_signature(batch) not in signatures:
                signatures.append(batch_signature(batch) if batch.divisible else [len(signatures)])
                trial = within_budget(batch, network)
                outputs = network.checked_outputs(network.weights[None], {}, trial.inputs)
                observe(likelihood, outputs, trial, outputs.new_zeros(1, 1))
            likelihood.check_targets(outputs, batch.targets, rows)
        except InputError as error:
            raise InputError(f"in {data.name}, {error}") from error.__cause__
        observed += int(likelihood.observed(batch.targets).sum())
        has_weight = has_weight or batch.weights is None or bool(batch.weights.any())
        if batches % stride == 0:
            sample.append(within_budget(batch, network))
            if len(sample) > 1 and _exceeds_sample_caps(sample, outputs[0, 0].numel()):
                sample, stride = sample[::2], 2 * stride
        rows, batches = rows + batch.rows, batches + 1
        elements += batch.inputs.elements + batch.targets.numel()
        to_cache.append(batch)
        if elements > _MAX_CACHED_ELEMENTS:
            to_cache.clear()
    if to_cache:
        data.cache(to_cache)
    if not observed:
        raise InputError(
            f"{data.name} has only ignored labels."
            if rows
            else f"{data.name} is empty. Give a list, a Dataset or a DataLoader with rows in it."
        )
    if not has_weight:
        raise InputError(f"every row of {data.name} has a weight of 0.")
    return DataSummary(rows, batches, join(sample))


def summary(data: Data, network: Network, likelihood: Likelihood) -> DataSummary:
    """Scan the rows of all processes."""
    return all_gather_summary(scan(data, network, likelihood), data, network)


def within_budget(batch: Batch, network: Network) -> Batch:
    """Return the batch, or evenly spaced rows of it if its outputs are huge, as a vocabulary's."""
    step = math.ceil(network.output_size(batch.inputs) / _TRIAL_OUTPUTS)
    step = min(step, batch.rows // 2)
    return batch.take(slice(None, None, step)) if step > 1 and batch.divisible else batch


def all_gather_summary(local: DataSummary, data: Data, network: Network) -> DataSummary:
    """Return the summary of all processes' rows, which is the same in each process."""
    if not data.processes.is_distributed:
        return local

    def moved(batch: Batch, put: Any) -> Batch:
        device = put(torch.zeros(())).device
        extras = (None if tensor is None else tensor.to(device) for tensor in batch.extras)
        return Batch(
            batch.inputs.map_tensors(put), batch.targets.to(device), batch.labelled, *extras
        )

    data.require_distinct_shards(rows := data.processes.total(local.rows))
    # Each process gives its share of the sample, by the share of the rows that it has.
    scaled_rows = sum(b.rows for b in local.sample) * rows / local.rows
    step = max(1, round(scaled_rows / SAMPLE_ROWS))
    thinned = [b.take(slice(None, None, step)) if b.divisible else b for b in local.sample]
    on_cpu = local._replace(sample=[moved(batch, torch.Tensor.cpu) for batch in thinned])
    shards = data.processes.all_gather(on_cpu)
    sample = [moved(batch, network.placement.put) for shard in shards for batch in shard.sample]
    return DataSummary(sum(s.rows for s in shards), max(s.batches for s in shards), join(sample))


def _exceeds_sample_caps(batches: list[Batch], outputs_per_row: int) -> bool:
    rows = sum(batch.rows for batch in batches)
    inputs = sum(batch.inputs.elements for batch in batches)
    outputs = rows * outputs_per_row
    return rows > SAMPLE_ROWS or inputs > _SAMPLE_INPUTS or outputs > _SAMPLE_OUTPUTS


def first_batch(data: Any, placement: Placement, batch_size: int | None) -> tuple[Batch, bool]:
    """Return the first batch uncut, and whether `batch=` changed the values of its inputs."""
    raw = []

    def noting(given: Any) -> Any:
        raw.append(given)
        return placement.read(given)

    watched = placement._replace(reader=noting) if placement.reader else placement
    first = Data(data, watched, batch_size).first(uncut=True)
    return first, bool(raw) and all(is_rescaled(given, first.inputs) for given in raw)


def remarks(network: Network, likelihood: Likelihood) -> list[Check]:
    """Return what the user should know of how the model and its likelihood are read."""
    checks = _row_independence(network)
    if any(getattr(likelihood, name, None) for name in ("class_weights", "positive_weight")):
        finding = (
            "The classes are weighted, so the probabilities and the checks are for rows in which "
            "each class is that much more common. db.evaluate scores rows as they are."
        )
        checks.append(Check("class_weights", 1, "ok", finding))
    return checks


def _row_independence(network: Network) -> list[Check]:
    """Return a warning if the model's output for a row depends on the other rows."""
    finding = "The model's answer for a row depends on the other rows, so batches are kept whole."
    remedy = (
        "That is right for a graph, or where time is the first axis. Otherwise look for BatchNorm "
        "without running statistics, or dropout that stays on in eval mode."
    )
    return [] if network.placement.by_rows else [judge("rows", 1, finding, remedy, warn=True)]


def resolve_likelihood(
    network: Network, likelihood: Likelihood, batch: Batch, outputs: Tensor
) -> tuple[Likelihood, list[Check]]:
    """Resolve the likelihood, and shift the labels where the model's own loss does."""
    if not (isinstance(likelihood, Categorical) and likelihood.shift_labels is None):
        return likelihood.resolve(outputs, batch.targets), []
    is_soft = batch.targets.shape == outputs.shape[1:]
    # Labels that come beside the inputs may have been shifted already, unless they repeat them.
    is_labelled = batch.labelled or any(
        given.shape == batch.targets.shape
        and ((given == batch.targets) | (batch.targets < 0)).all()
        for given in batch.inputs.tensors
        if batch.inputs.kwargs and not given.is_floating_point()
    )
    if is_soft or not is_labelled or (loss := _model_loss(network, batch)) is None:
        return likelihood.resolve(outputs, batch.targets), []
    # Models that compute their own loss keep the classes last wherever the shapes allow it.
    if likelihood.class_dim is None and outputs.shape[1:-1] == batch.targets.shape:
        likelihood = replace(likelihood, class_dim=-1)
    likelihood = likelihood.resolve(outputs, batch.targets)
    likelihood.check_targets(outputs, with_labels(likelihood, batch, outputs).targets)
    gaps, batch = {}, batch._replace(weights=None)
    for shift in (False, True)[: batch.targets.ndim]:
        option = replace(likelihood, shift_labels=shift)
        arguments = (
            replace(option, label_smoothing=0.0),
            outputs.double(),
            batch,
            outputs.new_zeros(1, 0),
        )
        cross_entropy = -log_likelihood(*arguments).sum() / observe(*arguments)[2].sum().clamp_min(
            1
        )
        gaps[option] = abs(cross_entropy.item() - loss)
    closest = min(gaps, key=gaps.__getitem__)
    if gaps[closest] <= max(_LOSS_TOLERANCE, 4 * torch.finfo(outputs.dtype).eps) * max(1, loss):
        return closest, []
    finding = (
        f"The model's own loss on the first batch, {loss:.4g}, is not the cross-entropy of its "
        "logits, with or without shifting the labels. Dubito uses the unshifted cross-entropy."
    )
    remedy = "likelihood=db.likelihoods.Categorical(shift_labels=...) settles it."
    return likelihood, [judge("loss", gaps[closest], finding, remedy, warn=True)]


@torch.no_grad()
def _model_loss(network: Network, batch: Batch) -> float | None:
    """Return the loss that the model computes when it is given `labels`, if it does."""
    inputs = Inputs(batch.inputs.args, batch.inputs.kwargs | {"labels": batch.targets})
    try:
        result = network.raw_call(inputs)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return None  # It takes no labels, or not these; our own checks will say what is wrong.
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    is_number = isinstance(loss, Tensor) and loss.numel() == 1 and math.isfinite(loss.item())
    return loss.item() if loss is not None and is_number else None
