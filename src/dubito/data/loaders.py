"""This module makes passes over a `DataLoader`, with the rows that its sampler yields.

A sampler is known by the indices that it yields in a few trial passes. The loader is never changed:
each pass runs on a shallow copy, which is handed the indices to fetch.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, default_collate

from dubito.data import samplers
from dubito.errors import InputError, summarise
from dubito.runtime import seeded

#: The indices of each batch. They are whatever the data set takes as keys, and mostly integers.
IndexBatches = list[list[Any]]

_CPU = torch.device("cpu")
#: A shuffle of few batches often repeats its order, so that it takes more passes to be noticed.
_FEW_BATCHES, _TRIALS_OF_FEW, _TRIALS_OF_MANY = 8, 24, 1
#: In so many passes, a row that is drawn half of the time is missed once in 4 billion cases.
_COVERING_PASSES = 32
#: If a row came up less often in those passes, there may be others that never did.
_MIN_APPEARANCES = 4
#: A sampler counts as endless once it yields twice the batches expected of it, and so many more.
_SPARE_KEYS = 1000


@dataclass(frozen=True)
class SampledLoader:
    """A sampled loader is a `DataLoader`, with what is known of the indices that it fetches.

    Attributes:
        batches: One pass of the sampler, with no last batch dropped.
        shuffles: Other passes come in another order, or with other rows.
        resamples: Other passes come with other rows.
        may_regroup: It does not matter which rows share a batch.
        is_pinned: The rows stay those of `batches`, and the sampler is not asked again.
        as_key: Makes the sampler's form of a batch from its indices.
    """

    loader: DataLoader[Any]
    batches: IndexBatches
    as_key: Callable[[list[Any]], Any]
    shuffles: bool = False
    resamples: bool = False
    may_regroup: bool = False
    is_pinned: bool = False

    @classmethod
    def of(cls, loader: Any) -> "SampledLoader | None":
        """Try the sampler, or return None if the source does not fetch its rows by index."""
        if not _is_ordinary(loader) or isinstance(loader.dataset, IterableDataset):
            return None
        passes = _passes(loader)
        if (keys := next(passes)) is None:
            # A subclass may keep its workers alive on an endless sampler, and count the batches.
            if type(loader).__iter__ is not DataLoader.__iter__:
                return None
            raise InputError(
                f"the loader's {type(_sampler(loader)).__name__} does not end. "
                "Give a sampler that stops after one pass over the rows."
            )
        sampled = cls(loader, [], _key_form(loader, keys))
        batches = sampled._indices(keys)
        try:
            counts = Counter(_flat(batches))
        except TypeError:  # Keys that cannot be hashed cannot be told apart.
            return None
        trials = _TRIALS_OF_FEW if len(batches) <= _FEW_BATCHES else _TRIALS_OF_MANY
        others = (sampled._indices(keys or []) for keys in itertools.islice(passes, trials))
        resampled = [Counter(_flat(other)) != counts for other in others if other != batches]
        return replace(
            sampled,
            batches=batches,
            shuffles=bool(resampled),
            resamples=any(resampled),
            may_regroup=samplers.is_torchs(_sampler(loader)),
        )

    @property
    def rows(self) -> list[Any]:
        """Return the indices of one pass."""
        return _flat(self.batches)

    @property
    def dataset_length(self) -> int | None:
        return _length(self.loader.dataset)

    def keeping(self, rows: Iterable[Any]) -> "SampledLoader":
        """Return a loader that fetches only these rows, each once, in every pass."""
        waiting, batches = dict.fromkeys(rows, True), []
        for batch in self.batches:
            if kept := [index for index in batch if waiting.pop(index, False)]:
                batches.append(kept)
        return replace(self, batches=batches, is_pinned=True)

    def for_scoring(self) -> Iterable[Any]:
        """Return a pass that is the same at every call."""
        if self.shuffles and self.may_regroup:
            return self.fetch(lambda: self._cut(_in_order(self.rows)))
        return self.fetch(lambda: self.batches)

    def for_training(self, by_rows: bool) -> Iterable[Any]:
        """Return a pass that is shuffled by the global generator, as far as the sampler allows."""
        return self.fetch(lambda: self._shuffled(by_rows))

    def for_prediction(self) -> tuple[Iterable[Any], int]:
        """Return a pass over every row that is covered, and up to how many rows to join again.

        The order is the sampler's if that is fixed, and otherwise the data set's.
        """
        if not self.shuffles:
            return self.for_scoring(), 0
        rows = _in_order(self._covered())
        if self.may_regroup:
            return self.fetch(lambda: self._cut(rows)), 0
        # Rows may collate only with those that the sampler put beside them, as of equal length.
        home = {index: place for place, batch in enumerate(self.batches) for index in batch}
        runs = itertools.groupby(rows, lambda index: home.get(index, (index,)))
        batches = [list(run) for _, run in runs]
        return self.fetch(lambda: batches), self._batch_size

    def fetch(self, batches: Callable[[], IndexBatches], **settings: Any) -> DataLoader[Any]:
        """Return a copy of the loader that fetches these indices, with any other `settings`."""
        loader = _copy(self.loader, **settings)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        keys = _Keys(lambda: map(self.as_key, batches()), len(self.batches), getattr(loader, name))
        vars(loader)[name] = keys
        return loader

    @property
    def _batch_size(self) -> int:
        return max(map(len, self.batches), default=1)

    def _cut(self, rows: list[Any]) -> IndexBatches:
        size = self._batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _indices(self, keys: list[Any]) -> IndexBatches:
        keys = [[key] for key in keys] if self.as_key is _only else keys
        return [_plain(key) for key in keys]

    def _shuffled(self, by_rows: bool) -> IndexBatches:
        if self.shuffles and not self.is_pinned and (self.resamples or not self.may_regroup):
            sampler = samplers.copied(_sampler(self.loader), self.loader.dataset, reseed=True)
            batches = self._indices(samplers.one_pass(sampler, _limit(self.loader)) or [])
            # A sampler that counts its own passes starts again in each copy.
            return _permuted(batches) if batches == self.batches else batches
        if not (self.shuffles or by_rows):
            return self.batches
        rows = self.rows
        ordered, is_cut_by_count = _in_order(rows), self.loader.batch_size is not None
        if self.may_regroup or (is_cut_by_count and not self.shuffles and rows == ordered):
            return self._cut(_permuted(ordered))
        return _permuted(self.batches) if self.shuffles or is_cut_by_count else self.batches

    def _covered(self) -> list[Any]:
        """Return every row that the sampler may yield, or a distributed one yields this epoch."""
        sampler = _sampler(self.loader)
        if not self.resamples or samplers.distributed_part(sampler) is not None:
            return list(dict.fromkeys(self.rows))
        if (rows := samplers.support(sampler)) is not None:
            return rows
        appearances: Counter[Any] = Counter()
        for keys in itertools.islice(_passes(self.loader), _COVERING_PASSES):
            appearances.update(set(_flat(self._indices(keys or []))))
            if len(appearances) == self.dataset_length:
                return list(appearances)
        if min(appearances.values()) < _MIN_APPEARANCES:
            raise InputError(
                f"the loader's {type(samplers.parts_of(sampler)[-1]).__name__} draws other rows in "
                "each pass, so predictions could not be matched to rows. Give its data set instead."
            )
        return list(appearances)


class _Keys:
    """This stands in for a sampler, whose attributes a subclass of `DataLoader` may still read."""

    def __init__(self, keys: Callable[[], Iterable[Any]], length: int, sampler: Any) -> None:
        self._keys, self._length, self._sampler = keys, length, sampler

    def __iter__(self) -> Iterator[Any]:
        yield from self._keys()

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)


def collated(rows: list[Any]) -> Any:
    """Stack the rows of a data set that came without a loader, as torch does by default."""
    try:
        return default_collate(rows)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"the data set's rows cannot be stacked ({summarise(error)}). Give a DataLoader that "
            "collates them, such as PyTorch Geometric's for graphs."
        ) from error


def unsampled(source: Any) -> Iterable[Any]:
    """Return one pass over a source that has no `SampledLoader`, with no last batch dropped."""
    if _is_ordinary(source) and isinstance(source.dataset, IterableDataset):
        return _copy(source)
    return source


def _is_ordinary(loader: Any) -> bool:
    """Return whether this is a `DataLoader` that holds its settings as torch's does."""
    names = {"dataset", "sampler", "batch_sampler"}
    return isinstance(loader, DataLoader) and names <= vars(loader).keys()


def _copy(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """Return a copy that drops no rows, keeps their order, and draws from the global generator."""
    other = copy.copy(loader)
    # A DataLoader refuses to have most of these set by attribute.
    vars(other).update(
        sampler=samplers.copied(loader.sampler, loader.dataset),
        batch_sampler=samplers.copied(loader.batch_sampler, loader.dataset),
        drop_last=False,
        in_order=True,
        generator=None,
        persistent_workers=False,
        _iterator=None,
        **settings,
    )
    return other


def _sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _passes(loader: DataLoader[Any]) -> Iterator[list[Any] | None]:
    """Yield the keys of pass after pass, the first at the sampler's present epoch."""
    sampler, limit = samplers.copied(_sampler(loader), loader.dataset), _limit(loader)
    for epoch in itertools.count(1):
        with seeded(epoch, _CPU):
            keys = samplers.one_pass(sampler, limit)
            samplers.set_epoch(sampler, epoch)
        yield keys


def _limit(loader: DataLoader[Any]) -> int:
    """Return how many keys a pass may have. A sampler's own length is often a guess."""
    keys = _length(loader) or _length(loader.dataset) or _SPARE_KEYS**2
    return 2 * keys + _SPARE_KEYS


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _key_form(loader: DataLoader[Any], keys: list[Any]) -> Callable[[list[Any]], Any]:
    """Return what makes a key of indices. With `batch_size=None`, the data set gets it whole."""
    key = keys[0] if keys else None
    if loader.batch_sampler is not None or isinstance(key, list | range):
        return list
    if isinstance(key, Tensor | np.ndarray) and key.ndim == 1:
        return torch.tensor if isinstance(key, Tensor) else np.array
    return _only


def _only(indices: list[Any]) -> Any:
    return indices[0]


def _plain(key: Iterable[Any]) -> list[Any]:
    """Return a batch's indices so that they compare by their values, which tensors do not."""
    indices = list(key)
    if set(map(type, indices)) == {int}:
        return indices
    return [index.tolist() if hasattr(index, "tolist") else index for index in indices]


def _flat(batches: IndexBatches) -> list[Any]:
    return list(itertools.chain.from_iterable(batches))


def _in_order(rows: list[Any]) -> list[Any]:
    try:
        return sorted(rows)
    except TypeError:
        return rows


def _permuted(items: list[Any]) -> list[Any]:
    return [items[place] for place in RandomSampler(items)] if items else []
