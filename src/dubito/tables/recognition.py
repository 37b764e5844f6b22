"""This module recognises a model's training table, and holds nothing that gives away a row.

No target enters the Bloom filter, and it says yes to half of all rows. So it tells little of one
row, and of many rows that they are the training rows.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dubito.registry import Registered
from dubito.tables.encoding import (
    CategoryFeature,
    ClassOutcome,
    Encoding,
    NumberOutcome,
    Observations,
)
from dubito.tables.encoding.features import Standardiser
from dubito.tables.table import Table

#: The filter holds a sample of so many rows, by so many inputs, which bounds its size and time.
_MAX_ROWS, _MAX_INPUTS = 2**15, 256
#: A table counts as seen if over this share of its rows are known, by so many standard errors.
_SEEN_SHARE, _ERRORS = 0.3, 4.0
#: Where new rows would repeat the inputs of old ones this often, they cannot be told apart.
_MAX_RECURRENCE = 0.6
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class RowFilter(Registered):
    """A row filter is a Bloom filter with one hash (Bloom 1970, https://doi.org/10.1145/362686.362692).

    Attributes:
        bits: In hexadecimal. About half of them are set.
        cutoff: Only rows whose hash is at most this are entered or looked up.
        recurrence: The chance that a new row has a training row's inputs.
    """

    bits: str
    cutoff: int
    recurrence: float

    @classmethod
    def of(cls, inputs: Tensor) -> Self | None:
        """Return the filter of some encoded rows, or None if they often recur."""
        hashes, repeats = np.unique(_hashes(inputs), return_counts=True)
        # This is Good and Turing's estimate.
        if (recurrence := float(1 - (repeats == 1).sum() / len(inputs))) > _MAX_RECURRENCE:
            return None
        cutoff = int(2**48 * min(1, _MAX_ROWS / len(hashes)))
        hashes = hashes[hashes <= cutoff]
        bits = np.zeros(8 * math.ceil(len(hashes) / math.log(2) / 8), bool)
        bits[hashes % len(bits)] = True
        return cls(np.packbits(bits).tobytes().hex(), cutoff, recurrence)

    def may_hold(self, inputs: Tensor) -> np.ndarray:
        """Return a mask that is true of every row that was entered, and of about half the rest."""
        bits, hashes = self._unpacked(), _hashes(inputs)
        return (hashes > self.cutoff) | (bits[hashes % len(bits)] > 0)

    def compare(self, inputs: Tensor) -> tuple[bool, bool]:
        """Tell whether many of these rows were entered, and whether they fill the whole filter."""
        bits, hashes = self._unpacked(), np.unique(_hashes(inputs))
        places = hashes[hashes <= self.cutoff] % len(bits)
        chance = self.recurrence + (1 - self.recurrence) * bits.mean()
        excess = bits[places].sum() - chance * len(places)
        noise = math.sqrt(len(places) * chance * (1 - chance))
        are_many = excess > max(_SEEN_SHARE * (1 - chance) * len(places), _ERRORS * noise)
        return bool(are_many), bool(np.isin(np.flatnonzero(bits), places).all())

    def _unpacked(self) -> NDArray[np.uint8]:
        return np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8))


def is_training_table(encoding: Encoding, known: RowFilter | None, table: Table) -> bool:
    """Tell whether the model was fitted to many of these rows, which all have a target."""
    values, outcome = encoding.values(table), encoding.outcome
    inputs = encoding.inputs(values)
    are_many, are_all = known.compare(inputs) if known else (False, False)
    if are_many and not are_all:
        return True
    targets = outcome.targets(table)
    if not isinstance(outcome, ClassOutcome) and not np.isin(outcome.extremes, targets).any():
        return False  # These are new measurements, though perhaps at the same inputs.
    if are_many:
        return True
    # Failing the filter, the whole table shows by the means that the encoding holds anyway.
    if not isinstance(outcome, NumberOutcome) and RowFilter.of(inputs) is None:
        return False  # A design that is run again has the same means, and classes cannot tell.
    columns = zip(encoding.features, values.numpy().T, strict=True)
    quantities = [(f.scale, column) for f, column in columns if not isinstance(f, CategoryFeature)]
    if not quantities:
        is_number = isinstance(outcome, NumberOutcome)
        return is_number and abs(outcome.batch(Observations(targets)).targets.mean().item()) < 1e-5
    return all(
        not np.isnan(column).all()
        and abs(Standardiser.of(column).mean - scale.mean) < 1e-9 * scale.sd
        for scale, column in quantities
    )


def _hashes(inputs: Tensor) -> NDArray[np.int64]:
    """Return 48 bits for each row. Inputs are rounded, so that other processors find the same."""
    total = np.ones(len(inputs), np.uint64)
    for column in inputs.numpy().T[:_MAX_INPUTS]:
        total = (total ^ total >> 29) * _MIXER
        total += (4096 * column).round().astype(np.int64).view(np.uint64)
    total = (total ^ total >> 29) * _MIXER
    return ((total ^ total >> 32) * _MIXER >> 16).astype(np.int64)
