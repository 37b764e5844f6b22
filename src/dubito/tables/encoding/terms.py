"""A term is one function of one column. All encoding of inputs is done by terms, in torch.

The functions take values `(rows, terms)` in float64, with NaN for a gap, and one constant for each
term in every further argument. So the number of operations does not grow with the columns.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: Standardised values beyond this grow only logarithmically, so that no outlier dominates.
LINEAR_RANGE = 3.0
#: A straight line ends after so many sds, which keeps its outputs finite in float32.
_STRAIGHT_RANGE = 1e6


class Term(NamedTuple):
    """A term applies `function(values, *constants)` to one column."""

    function: Callable[..., Tensor]
    constants: tuple[float, ...] = ()


class TermMatrix:
    """A term matrix evaluates each column's terms, and lays the results side by side in order."""

    def __init__(self, terms_by_column: Iterable[Sequence[Term]]) -> None:
        groups = defaultdict(list)
        pairs = ((column, term) for column, terms in enumerate(terms_by_column) for term in terms)
        for place, (column, term) in enumerate(pairs):
            groups[term.function].append((place, column, *term.constants))
        # Arrays, since tensors that were made during a trace would be of no use after it.
        self._groups = {function: np.array(rows, float).T for function, rows in groups.items()}
        self._order = np.concatenate([[], *(g[0] for g in self._groups.values())]).argsort()

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Map values `(rows, columns)` to `(rows, terms)`."""
        if not self._groups:
            return values[:, :0].to(dtype)
        parts = []
        for function, (_, columns, *constants) in self._groups.items():
            chosen = values[:, torch.as_tensor(columns.astype(int), device=values.device)]
            tensors = (torch.tensor(constant, device=values.device) for constant in constants)
            parts.append(function(chosen, *tensors).to(dtype))
        return torch.cat(parts, 1)[:, torch.as_tensor(self._order, device=values.device)]


def standardised(values: Tensor, median: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    """Fill gaps with the median, standardise, and compress what is beyond `LINEAR_RANGE`."""
    standard = (_filled(values, median) - mean) / sd
    inside = standard.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return inside + standard.sign() * (standard - inside).abs().log1p()


def straight(values: Tensor, median: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    """Fill gaps with the median, and standardise."""
    return ((_filled(values, median) - mean) / sd).clamp(-_STRAIGHT_RANGE, _STRAIGHT_RANGE)


def held(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Map the range to ±√3, and hold the value at its end beyond it."""
    middle = (low + high) / 2
    return (straight(values, middle, middle, high - middle).clamp(-1, 1)) * math.sqrt(3)


def asinh_standardised(
    values: Tensor, median: Tensor, mean: Tensor, sd: Tensor, knee: Tensor
) -> Tensor:
    """Standardise asinh((x - median)/knee), which tames heavy tails."""
    return standardised(((_filled(values, median) - median) / knee).asinh(), median, mean, sd)


def sine(days: Tensor, period: Tensor) -> Tensor:
    """Return the sine of each day's phase in the period, and 0 for a gap."""
    return _phase(days, period).sin()


def cosine(days: Tensor, period: Tensor) -> Tensor:
    """Return the cosine of each day's phase in the period, and 0 for a gap."""
    return _phase(days, period).cos().where(~is_missing(days), 0)


def is_weekend(days: Tensor, offset: Tensor) -> Tensor:
    """Tell whether it is Saturday or Sunday, on a clock that is `offset` days ahead."""
    # 1970 began on a Thursday. The last term keeps midnight from rounding to the day before.
    return (days + offset + 5 + 1e-9) % 7 < 2


def is_missing(values: Tensor) -> Tensor:
    return values != values


def is_outside(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (values < low) | (values > high)


def _phase(days: Tensor, period: Tensor) -> Tensor:
    return 2 * math.pi * (_filled(days, period) % period) / period


def _filled(values: Tensor, default: Tensor) -> Tensor:
    """Fill the gaps before any arithmetic, which would spread their NaN to the gradients."""
    return torch.where(is_missing(values), default, values)
