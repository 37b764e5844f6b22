"""Training batches without end."""

from collections.abc import Iterator
from typing import Any

from dubito.base import randomness
from dubito.base.batches import Batch
from dubito.errors import InputError
from dubito.inference.problem import Problem


class Endless(Iterator[Batch]):
    """Shuffled anew in each epoch. After a checkpoint, the epoch is replayed up to its place."""

    _carried = ("_epoch_start", "_taken")

    def __init__(self, problem: Problem) -> None:
        self._data, self._device = problem.data, problem.network.placement.device
        # BatchNorm cannot train on one row, which is what a loader's last batch may hold.
        self._least = 2 if problem.starts.buffers and problem.sample[0].divisible else 1
        self._epoch: Iterator[Batch] = iter(())
        self._epoch_start: list[Any] | None = None
        self._taken = 0

    def __next__(self) -> Batch:
        with self._data.team.apart(self._device):
            if (batch := next(self._epoch, None)) is None:
                self._epoch_start, self._taken = randomness.state_of_all(self._device), 0
                self._epoch = self._batches()
                batch = next(self._epoch, None)
        if batch is None:
            raise InputError(
                "there is no batch to train on. Batches need two rows or more for BatchNorm."
            )
        self._taken += 1
        return batch

    def _batches(self) -> Iterator[Batch]:
        return (batch for batch in self._data.batches(shuffle=True) if batch.rows >= self._least)

    def _resumed(self) -> None:
        if self._epoch_start is not None:
            randomness.set_all(self._epoch_start, self._device)
            self._epoch = self._batches()
            for _ in range(self._taken):
                next(self._epoch)
