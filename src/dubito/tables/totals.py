"""A total is the sum of some rows' targets. Its interval allows for the errors that they share.

Each sample takes one draw for all rows, and then fresh noise for each.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dubito.exact.posterior import ExactPosterior
from dubito.runtime import require_memory

if TYPE_CHECKING:
    from dubito.tables.posterior import TablePosterior

#: With so many samples, the end of a 95% interval is off by about 0.06 sds.
_SAMPLES = 2000


class Sums(NamedTuple):
    """These are the mean `(groups,)` and samples `(samples, groups)` of each group's total."""

    mean: Tensor
    samples: Tensor


def sums(
    posterior: "TablePosterior",
    values: Tensor,
    groups: Tensor,
    label: int | None,
    progress: Callable[[int], None],
) -> Sums:
    """Sum the targets of the rows in each group, or count those of the class with this index."""
    count, device = int(groups.max()) + 1, posterior.placement.device
    remedy = "Sum by a column with fewer values."
    require_memory(24 * _SAMPLES * count, device, f"the totals of {count:,} groups", remedy)
    mean = torch.zeros(count, dtype=torch.float64, device=device)
    samples, posterior, groups = mean.repeat(_SAMPLES, 1), posterior.coherent(), groups.to(device)
    if isinstance(posterior.inner, ExactPosterior):  # Its draws are joint only within one call.
        pieces = iter([(posterior.predict(values), groups)])
    else:
        pieces = posterior.predict_pieces(values, groups)
    seed = 0
    for p, piece in pieces:
        mean.index_add_(0, piece, p.mean if label is None else p.probs[:, label])
        for first in range(0, _SAMPLES, step := max(1, 2**19 // len(piece))):
            draws, seed = torch.arange(first, min(_SAMPLES, first + step)), seed + 1
            drawn = p.sample_under(draws, seed)
            drawn = drawn if label is None else drawn == label
            samples[first : first + step].index_add_(1, piece, drawn.double())
        progress(len(piece))
    return Sums(mean.cpu(), samples.cpu())
