"""This module turns data in any accepted form into batches that can be read many times."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from dubito.data import containers, overlap, samplers
from dubito.data.batches import Batch, Placement, is_array, is_nested_numbers, join
from dubito.data.loaders import SampledLoader, collated, unsampled
from dubito.data.shards import ProcessGroup, Shard
from dubito.errors import InputError
from dubito.settings import whole_number

#: Larger batches give less noisy gradients, but take more memory and make fewer steps in a pass.
DEFAULT_BATCH_SIZE = 128
#: Rows are augmented if less than this share comes again. Mirroring alone repeats a half.
_MAX_REPEATED = 0.9
#: So many batches are read twice to find out, since some augmentations act on a whole batch.
_COMPARED_BATCHES = 8


class Data:
    """Data give repeatable passes over an `(X, y)` pair, a `Dataset` or a re-iterable of batches.

    Rows that are in memory are held in `_parts`, and are cut into batches here. For any other
    source `_parts` is None.
    """

    def __init__(
        self, source: Any, placement: Placement, batch_size: int | None = None, name: str = "data"
    ) -> None:
        if batch_size is not None:
            batch_size = whole_number("batch_size", batch_size, at_least=1)
        self.name, self.batch_size, self._placement = name, batch_size, placement
        self.processes = ProcessGroup.of(source)
        self._changes: tuple[Callable[[Batch], Batch], ...] = ()
        if isinstance(source, Shard):
            source = source.data
        elif (sampler := samplers.distributed_part(source)) is not None:
            raise InputError(
                f"{name} has a {type(sampler).__name__}, which gives this process only its share "
                "of the rows. Wrap the loader in db.Shard in every process, or give all the rows."
            )
        self._sampled = SampledLoader.of(source)
        if self.processes.is_distributed:
            self._sampled = overlap.without_shared_indices(self._sampled, self.processes, placement)
        if type(source) is TensorDataset and len(source.tensors) == 2 and not placement.reader:
            source = source.tensors
        self._source, self._size = source, batch_size or DEFAULT_BATCH_SIZE
        is_whole = _is_one_batch(source, placement)
        self._parts = [Batch.of(source, placement)] if is_whole else None
        is_iterable = isinstance(source, Iterable | Dataset)
        if self._parts is not None:
            _require_same_length(self._parts[0], name)
        elif isinstance(source, Iterator) and not isinstance(source, Dataset):
            raise InputError(
                f"{name} is a {type(source).__name__}, which can be read only once. "
                "Give a list of its batches, a Dataset or a DataLoader."
            )
        elif is_array(source) or isinstance(source, str) or not is_iterable:
            raise InputError(
                f"{name} is a {type(source).__name__}. Give an (X, y) pair, a Dataset, "
                "or a DataLoader or list of (inputs, targets) batches."
            )

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    @property
    def in_memory(self) -> bool:
        """Return whether the rows were given as tensors, and so are the same in every pass."""
        return self._parts is not None

    @functools.cached_property
    def is_augmented(self) -> bool:
        """Return whether rows differ from pass to pass, as under random crops or flips."""
        if self._parts is not None:
            return False

        def opening() -> Iterator[Batch]:
            passes = itertools.chain.from_iterable([self] * _COMPARED_BATCHES)
            return itertools.islice(passes, _COMPARED_BATCHES)

        with torch.random.fork_rng(devices=[]):
            if self._sampled is not None or self._indices():
                first, again = ([*map(_fingerprints, opening())] for _ in range(2))
                repeated = torch.cat([*map(torch.isin, first, again)])
            else:
                # Rows may come in another order, and tokens then with other padding.
                before, after = (
                    torch.cat([_fingerprints(batch, floats_only=True) for batch in batches])
                    for batches in (opening(), self)
                )
                repeated = torch.isin(before, after)
        return any(self.processes.all_gather(bool(repeated.double().mean() < _MAX_REPEATED)))

    def first(self, *, uncut: bool = False) -> Batch:
        """Return the first batch, or with `uncut` the whole first part of data in memory."""
        batch = self._parts[0] if uncut and self._parts else next(iter(self), None)
        if batch is None or not batch.rows:
            raise InputError(f"{self.name} is empty.")
        return batch

    def batches(self, *, shuffle: bool = False) -> Iterator[Batch]:
        """Yield one pass. Training shuffles, since SGD on a fixed cycle settles into an orbit.

        Rows in memory are cut into even sizes, since a last batch of one row would break BatchNorm.
        """
        if self._parts is None:
            for batch in self._read(self._placement, shuffle):
                is_too_large = batch.inputs.has_sparse_rows and not self._placement.keeps_sparse
                yield from batch.split(batch.rows) if is_too_large else [batch]
            return
        for part in self._parts:
            if part.divisible and part.rows:
                order = torch.randperm(part.rows) if shuffle else torch.arange(part.rows)
                size = self._size
                if part.inputs.has_sparse_rows:
                    size = min(size, part.inputs.dense_rows)
                yield from map(part.take, order.tensor_split(-(-part.rows // size)))
            elif part.rows:
                yield part

    def _read(self, placement: Placement, shuffle: bool = False) -> Iterator[Batch]:
        """Yield one pass over a source that is not in memory, in its own batches."""
        source, sampled = self._source, self._sampled
        if sampled is not None:
            raw = sampled.for_training(placement.by_rows) if shuffle else sampled.for_scoring()
        elif isinstance(source, Dataset):
            shuffle = shuffle and not isinstance(source, IterableDataset)
            raw = DataLoader(source, self._size, shuffle, collate_fn=collated)
        elif shuffle and isinstance(source, list | tuple):
            raw = (source[index] for index in torch.randperm(len(source)).tolist())
        else:
            raw = unsampled(source)
        for given in raw:
            if (batch := Batch.of(given, placement)).rows:
                yield functools.reduce(lambda result, change: change(result), self._changes, batch)

    @functools.cached_property
    def full_batches(self) -> list[Batch]:
        """Return one pass in as few batches as possible, cached so that its rows never change."""
        if self._parts is not None:
            return self._parts
        # Sparse batches that were each made dense could together be too large.
        batches = join(list(self._read(self._placement._replace(keeps_sparse=True))))
        return [batch._replace(inputs=batch.inputs.compact()) for batch in batches]

    def cache(self, batches: list[Batch]) -> None:
        """Keep a whole pass that was made anyway as `full_batches`."""
        if self._parts is None:
            self.full_batches = join(batches)

    def chunks(self, rows: int) -> Iterator[Batch]:
        """Yield one pass, `rows` at a time where the data are in memory."""
        if self._parts is None and "full_batches" not in vars(self):
            yield from self
            return
        for part in self.full_batches:
            yield from part.split(rows)

    def require_distinct_shards(self, rows: int) -> None:
        """Refuse processes that hold the same rows. `rows` counts those of all of them."""
        if self.processes.is_distributed:
            batches = self.chunks(DEFAULT_BATCH_SIZE)
            overlap.require_distinct_rows(batches, rows, self.processes, self.name)

    def split(
        self, every: int, size: int, generator: torch.Generator, fold: int = 0
    ) -> tuple["Data", "Data"]:
        """Hold out one row in `every` at random, and return the training and held-out data.

        Both come in batches of `size` rows. Under one seed, each `fold` holds out other rows.
        But augmented training rows that each have one index keep their own batches, and are still
        augmented anew in every pass.
        """
        if (rows := self._indices()) and self.is_augmented and len(set(rows)) == len(rows):
            count, order = len(rows) // every, torch.randperm(len(rows), generator=generator)
            shuffled = [rows[index] for index in order.roll(-fold * count).tolist()]
            held = self._keeping(shuffled[:count]).full_batches
            return self._keeping(shuffled[count:]), self.with_batches(held, size)
        training, held_out = [], []
        for index, part in enumerate(self.full_batches, start=1):
            if part.divisible and part.rows >= every:
                order = torch.randperm(part.rows, generator=generator)
                order = order.roll(-fold * (part.rows // every))
                held_out.append(part.take(order[: part.rows // every]))
                training.append(part.take(order[part.rows // every :]))
            else:
                (training if (index + fold) % every else held_out).append(part)
        return self.with_batches(training, size), self.with_batches(held_out, size)

    def _indices(self) -> Sequence[Any]:
        """Return the indices by which every pass fetches its rows, or none if there are no such."""
        if self._sampled is not None:
            return () if self._sampled.resamples else self._sampled.rows
        is_indexed = isinstance(self._source, Dataset) and isinstance(self._source, Sized)
        is_indexed = is_indexed and not isinstance(self._source, IterableDataset)
        return range(len(self._source)) if is_indexed else ()

    def _keeping(self, rows: Iterable[Any]) -> "Data":
        """Return these data with only some of their `_indices`."""
        data = copy.copy(self)
        vars(data).pop("full_batches", None)
        if self._sampled is not None:
            vars(data)["_sampled"] = self._sampled.keeping(rows)
        else:
            vars(data)["_source"] = Subset(self._source, sorted(rows))
        return data

    def distinct(self) -> "Data":
        """Return each different row once, however the rows were ordered, batched or sharded."""
        put, rows = self._placement.put, overlap.distinct_rows(self.full_batches, self.processes)
        parts = [
            Batch(b.inputs.map_tensors(put), b.targets.to(self._placement.device)) for b in rows
        ]
        data = self.with_batches(parts, DEFAULT_BATCH_SIZE)
        data.processes = ProcessGroup()
        return data

    def subsample(self, share: float, size: int | None) -> "Data":
        """Keep about `share` of the rows in memory. A `size` shuffles them into fixed batches."""
        selected: list[Batch] = []
        for batch in self.batches(shuffle=True):
            if not batch.divisible:
                selected += [batch] if not selected or torch.rand(()) < share else []
            elif (mask := torch.rand(batch.rows) < share).any():
                selected.append(batch.take(mask.nonzero()[:, 0]))
        if size is None:
            return self.with_batches(join(selected))
        mixed = self.with_batches(join(selected), size).batches(shuffle=True)
        usable = [batch for batch in mixed if batch.rows > 1 or not batch.divisible]
        return self.with_batches(usable)

    def thinned(self, share: float, generator: torch.Generator) -> Iterator[Batch]:
        """Yield one pass over about `share` of the rows, picked at random. None are kept."""
        if (rows := self._indices()) and "full_batches" not in vars(self):
            order = torch.randperm(len(rows), generator=generator)[: math.ceil(share * len(rows))]
            if len(set(rows)) == len(rows):
                yield from self._keeping(rows[index] for index in order.tolist())
                return
        due = 0.5  # So many rows are owed. Every stretch then has its share, however it is sorted.
        for index, batch in enumerate(self):
            due += share * batch.rows
            if batch.divisible and (count := min(batch.rows, max(int(due), not index))):
                yield batch.take(torch.randperm(batch.rows, generator=generator)[:count])
                due -= count
            elif not batch.divisible and (not index or due >= batch.rows / 2):
                yield batch
                due -= batch.rows

    def mapped(self, change: Callable[[Batch], Batch]) -> "Data":
        """Return these data with every batch changed. A loader's are changed as they are read."""
        if self._parts is not None:
            return self.with_batches([*map(change, self._parts)])
        data = copy.copy(self)
        data._changes = (*self._changes, change)  # noqa: SLF001
        if "full_batches" in vars(self):
            data.full_batches = [*map(change, self.full_batches)]
        return data

    def with_batches(self, parts: Sequence[Batch], size: int | None = None) -> "Data":
        """Return data like these with other rows, in batches of `size` or of the current size."""
        data = Data([], self._placement, self.batch_size, self.name)
        data._parts, data._size = list(parts), size or self._size
        data.processes = self.processes
        return data


def _fingerprints(batch: Batch, *, floats_only: bool = False) -> torch.Tensor:
    """Return a number for each row that changes if the row is flipped, cropped or jittered."""
    parts = [
        part for part in batch.inputs.tensors if part.ndim > 1 and part.layout == torch.strided
    ]
    rows = [p.flatten(1).cpu().double() for p in parts if p.is_floating_point() or not floats_only]
    sums = [(row * torch.arange(row.shape[1]).double().cos()).sum(1) for row in rows]
    return (torch.cat(sums) if sums else torch.zeros(1)).float()


def _is_one_batch(source: Any, placement: Placement) -> bool:
    if isinstance(source, Mapping | Batch) or containers.is_graph(source):
        return True
    if placement.reader is not None:
        if isinstance(source, tuple | list) and any(map(is_array, source)):
            return True
        if containers.is_container(source) and not isinstance(source, Iterable | Dataset):
            return True
    if not isinstance(source, tuple | list) or len(source) != 2:
        return False
    targets = source[1]
    is_text = isinstance(targets, list) and bool(targets) and isinstance(targets[0], str)
    return is_array(targets) or is_nested_numbers(targets) or is_text


def _require_same_length(batch: Batch, name: str) -> None:
    if batch.inputs.rows not in (None, batch.rows):
        raise InputError(
            f"{name} has {batch.inputs.rows} rows of inputs but {batch.rows} of targets. "
            "Give one target for each row."
        )
