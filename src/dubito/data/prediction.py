"""This module reads what `predict` takes: batches of inputs, with or without their targets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset

from dubito.data import containers
from dubito.data.batches import (
    Inputs,
    Placement,
    concatenated,
    inputs_signature,
    is_array,
    is_nested_numbers,
)
from dubito.data.loaders import SampledLoader, collated, unsampled
from dubito.data.sources import DEFAULT_BATCH_SIZE
from dubito.errors import InputError


def input_batches(source: Any, placement: Placement) -> Iterator[Inputs]:
    """Yield the inputs of a DataLoader or Dataset by batch, and anything else as one batch."""
    if not isinstance(source, DataLoader | Dataset):
        is_whole = isinstance(source, Mapping) or containers.is_container(source)
        if (inputs := _by_reader(source, placement) if is_whole else None) is None:
            placement.warn_of_unread()
        yield from _dense_pieces(Inputs.of(source if inputs is None else inputs, placement))
        return
    if isinstance(source, Dataset):
        batches, rows = unsampled(DataLoader(source, DEFAULT_BATCH_SIZE, collate_fn=collated)), 0
    else:
        sampled = SampledLoader.of(source)
        batches, rows = (unsampled(source), 0) if sampled is None else sampled.for_prediction()
    parts = (Inputs.of(_without_targets(batch, placement), placement) for batch in batches)
    for inputs in _joined(parts, rows) if rows else parts:
        yield from _dense_pieces(inputs)


def _by_reader(batch: Any, placement: Placement) -> Any:
    """Return the inputs that `batch=` finds, or None if there are no targets for it to find."""
    if placement.reader is None or is_array(batch):
        return None
    try:
        parts = placement.read(batch)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return _inputs_of(parts, placement) if isinstance(parts, tuple | list) else parts


def _inputs_of(parts: Sequence[Any], placement: Placement) -> Any:
    """Return the first part, with the targets in it if the model takes them."""
    if placement.takes_labels and len(parts) > 1 and isinstance(parts[0], Mapping):
        return {"labels": parts[1], **parts[0]}
    return parts[0]


def _without_targets(batch: Any, placement: Placement) -> Any:
    """Return a batch's inputs, by the form in which the model was fitted."""
    if (inputs := _by_reader(batch, placement)) is not None:
        return inputs
    placement.warn_of_unread()
    arguments = placement.arguments
    if not isinstance(batch, tuple | list) or is_nested_numbers(batch):
        return batch
    if len(batch) == 1 or (len(batch) == 2 and _holds_all_inputs(batch[0], arguments)):
        return _inputs_of(batch, placement)
    if len(batch) == 2 and arguments == 0:
        raise InputError(
            "the model was fitted with inputs by name, and a batch has two items without names, "
            "so the second could be an input or the targets. Give each batch as a mapping."
        )
    return batch[:-1] if arguments and len(batch) == arguments + 1 else batch


def _holds_all_inputs(item: Any, arguments: int | None) -> bool:
    if arguments in (None, 1):
        return True
    if isinstance(item, Mapping):
        return arguments in (0, len(item))
    return isinstance(item, tuple | list) and any(map(is_array, item))


def _joined(parts: Iterable[Inputs], rows: int) -> Iterator[Inputs]:
    """Concatenate neighbours that share a signature, until they have so many rows."""
    run: list[Inputs] = []
    count = 0
    for part in parts:
        is_open = run and run[0].rows and part.rows and count < rows
        if run and not (is_open and inputs_signature(part) == inputs_signature(run[0])):
            yield run[0] if len(run) == 1 else concatenated(run)
            run, count = [], 0
        run.append(part)
        count += part.rows or 0
    if run:
        yield run[0] if len(run) == 1 else concatenated(run)


def _dense_pieces(inputs: Inputs) -> Iterator[Inputs]:
    if not inputs.has_sparse_rows:
        yield inputs
        return
    for start in range(0, inputs.rows or 0, step := inputs.dense_rows):
        yield inputs.take(slice(start, start + step))
