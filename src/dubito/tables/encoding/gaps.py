"""A gap in a column that had none gets several plausible values, and each draw takes one of them.

The values are quantiles of the column's Gaussian conditional on the row's other numbers. So the
answer is repeatable, depends on no other row, and is as unsure as the missing value is.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dubito.posterior import Outputs
from dubito.runtime import is_traced, untraced
from dubito.tables.encoding import terms
from dubito.tables.encoding.features import CategoryFeature, Feature
from dubito.tables.encoding.terms import TermMatrix

#: The outermost of so many quantiles lie at the ends of a 95% interval. Each costs a prediction.
FILLINGS = 20
#: Beyond so many columns of numbers, each is taken as independent of the others.
_MAX_COLUMNS = 200
#: Conjugate gradients are exact for as many gaps in a row as they take steps.
_STEPS = 4


def precision_of(features: Sequence[Feature], values: Tensor) -> Tensor | None:
    """Return the inverse covariance of the standardised numbers and dates, or None if too many."""
    filler = GapFiller(features, None)
    if not 1 < len(filler.columns) <= _MAX_COLUMNS:
        return None
    covariance = filler.standardised(values).T.cov(correction=0)
    # As if each column had one more row of its own, which keeps few rows from seeming collinear.
    share = max(1e-4, len(covariance) / (len(values) + len(covariance)))
    return torch.linalg.inv(covariance.lerp(torch.eye(len(covariance)).double(), share))


class GapFiller:
    """A gap filler copies the rows that have a new gap, once for each of the `FILLINGS`."""

    def __init__(self, features: Sequence[Feature], precision: Tensor | None) -> None:
        scales = {i: f.scale for i, f in enumerate(features) if not isinstance(f, CategoryFeature)}
        self.columns = list(scales)
        with untraced():
            self._precision = None if precision is None else precision.numpy()
        self._standardise = TermMatrix(
            scales[i].terms()[:1] if i in scales else [] for i in range(len(features))
        )
        # Arrays, since tensors that were made during a trace would be of no use after it.
        self._is_complete = np.array(
            [i in scales and not scales[i].has_gaps for i in range(len(features))]
        )
        self._constants = np.array(
            [(s.mean, s.sd, s.median, s.knee or 0, s.low, s.high) for s in scales.values()]
        ).T
        self._order = np.searchsorted(self.columns, range(len(features))).clip(0, len(scales) - 1)

    def standardised(self, values: Tensor) -> Tensor:
        return self._standardise(values, torch.float64)

    def has_gap(self, values: Tensor) -> Tensor:
        """Return a mask of the rows that lack a value which all training rows had."""
        return self._gaps(values).to(values).sum(1) > 0

    def __call__(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the rows followed by the filled copies, and where each row's copies are.

        Those places are `(FILLINGS, rows)`, or None if there is no gap. A complete row is its own
        copy.
        """
        has_gap = self.has_gap(values)
        if not self._is_complete.any() or not (is_traced(values) or has_gap.any()):
            return values, None
        rows, ranks = values.shape[0], has_gap.long().cumsum(0) - 1
        # A trace cannot allow for an empty selection, so one row more is filled, and then dropped.
        chosen = values[torch.cat([has_gap.nonzero()[:, 0], ranks.new_zeros(1)])]
        copies = torch.where(self._gaps(chosen)[:, None], self._fillings(chosen), chosen[:, None])
        originals, steps = (torch.arange(count, device=values.device) for count in (rows, FILLINGS))
        places = torch.where(has_gap, rows + FILLINGS * ranks + steps[:, None], originals)
        return torch.cat([values, copies.flatten(0, 1)])[:-FILLINGS], places

    def _gaps(self, values: Tensor) -> Tensor:
        return terms.is_missing(values) & torch.tensor(self._is_complete, device=values.device)

    def _fillings(self, values: Tensor) -> Tensor:
        """Return `(rows, FILLINGS, features)`, which is meaningful at the gaps."""
        noise = values.new_tensor(self._noise)
        standard = self.standardised(values)[:, None]
        if self._precision is None:
            standard = 0 * standard + noise
        else:
            is_gap = terms.is_missing(values[:, None, self.columns]).to(values)
            standard = _conditional(values.new_tensor(self._precision), standard, is_gap, noise)
        mean, sd, median, knee, low, high = map(values.new_tensor, self._constants)
        plain = mean + sd * standard
        exponent = torch.where(knee > 0, plain, 0).clamp(-50, 50)
        unsquashed = median + knee * (exponent.exp() - (-exponent).exp()) / 2
        filled = torch.minimum(torch.maximum(torch.where(knee > 0, unsquashed, plain), low), high)
        return filled[..., torch.tensor(self._order, device=values.device)]

    @cached_property
    def _noise(self) -> np.ndarray:
        """Return `(FILLINGS, columns)` from N(0, precision), with exact quantiles by column."""
        from scipy.special import ndtri

        noise = np.random.RandomState(0).standard_normal((FILLINGS // 2, len(self.columns)))
        sds = np.ones(1)
        if self._precision is not None:
            precision = self._precision
            noise, sds = noise @ np.linalg.cholesky(precision).T, precision.diagonal() ** 0.5
        # Opposite values stand side by side, so that a part of them is balanced too.
        ranks = np.stack([noise, -noise], 1).reshape(FILLINGS, -1).argsort(0).argsort(0)
        return sds * ndtri((ranks + 0.5) / FILLINGS)


def _conditional(precision: Tensor, known: Tensor, is_gap: Tensor, noise: Tensor) -> Tensor:
    """Solve P z = noise at the gaps, given z elsewhere. For noise from N(0, P) that is a draw."""
    residual = is_gap * (noise - known @ precision)
    point, direction, size = known, residual, residual.square().sum(-1, keepdim=True)
    for _ in range(_STEPS):
        image = is_gap * (direction @ precision)
        step = size / (direction * image).sum(-1, keepdim=True).clamp_min(1e-20)
        point, residual = point + step * direction, residual - step * image
        size, before = residual.square().sum(-1, keepdim=True), size
        direction = residual + size / before.clamp_min(1e-20) * direction
    return point


def gathered(outputs: Outputs, places: Tensor | None, *, is_joint: bool = False) -> Outputs:
    """Give each draw one copy of each row. Fewer draws than `FILLINGS` are repeated."""
    if places is None:
        return outputs

    def gather(draws: Tensor) -> Tensor:
        count = len(draws) if len(draws) >= FILLINGS else math.lcm(len(draws), FILLINGS)
        index = torch.arange(count, device=draws.device)
        chosen = places[index % FILLINGS]
        if is_joint:  # Different rows' missing values are independent.
            order = torch.rand(chosen.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
            chosen = chosen.gather(0, order.to(chosen.device))
        return draws[(index * len(draws) // count)[:, None], chosen]

    def joint() -> Outputs:
        return gathered(outputs.jointly(), places, is_joint=True)

    draws, latent = outputs.draws, outputs.latent
    latent = None if latent is None else gather(latent)
    return Outputs(gather(draws), latent, outputs.log_noise, None if is_joint else joint)
