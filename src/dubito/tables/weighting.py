"""A weight counts as so many rows. This module rescales weights that cannot be meant that way."""

from dataclasses import replace

from torch import Tensor

from dubito.tables.encoding import Observations
from dubito.tables.structure.copies import codes_of

#: A mean weight within this factor of 1 needs no word.
_USUAL_WEIGHT = 1.5
#: Only in a tally is the mean weight above this. Elsewhere, so many rows never agree in all cells.
_MAX_REPEATS = 10
#: A tally has this share of its cells, and this share of its rows are different cells.
_FILLED = 0.75


def as_counts(values: Tensor, observed: Observations) -> tuple[Observations, list[str]]:
    """Return the rows with weights that say how much evidence each is, and a notice of that.

    A survey's weights count people who were never asked, and shares count less than one row.
    """
    if observed.weights is None:
        return observed, []
    mean, rows = observed.weights.mean().item(), len(observed)
    if 1 / _USUAL_WEIGHT <= mean <= _USUAL_WEIGHT:
        return observed, []
    opening = f"The weights have a mean of {mean:.3g}"
    if mean < 1 or (mean > _MAX_REPEATS and not _is_tally(values, observed)):
        notice = f"{opening}, and cannot be numbers of rows, so they are divided by that mean."
        return replace(observed, weights=observed.weights / mean), [notice]
    notice = f"{opening}, so the {rows:,} rows count as {mean * rows:,.0f}. "
    return observed, [f"{notice}If they only say which rows matter more, divide them by that mean."]


def _is_tally(values: Tensor, observed: Observations) -> bool:
    """Tell whether whole weights count the cases in the cells of a grid of inputs and targets.

    A tally has one row for a cell, and fills most cells. A survey has many rows for a cell, or else
    only one target for most inputs.
    """
    assert observed.weights is not None
    inputs, targets = codes_of(list(values.numpy().T)), codes_of([observed.targets.numpy()])
    cells = codes_of([inputs, targets]).max() + 1
    filled = cells / (inputs.max() + 1) / (targets.max() + 1)
    is_whole = (observed.weights % 1 == 0).all()
    return bool(is_whole and filled > _FILLED and cells > _FILLED * len(observed))
