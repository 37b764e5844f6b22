"""A basis turns one or several columns into the columns of a linear term.

Each takes values `(rows, features)` in float64, with NaN for a gap, and returns `(rows, width)`.
Its columns are scaled so that all their coefficients have one prior sd.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.distributions.transformed import exact_constant
from dubito.registry import Registered
from dubito.tables.encoding import terms

#: Towards the past, a drift's steps grow by this factor until they are long enough to get there.
_COARSENING = 1.15
#: A drift goes on for so many times the training span.
_MAX_HORIZON = 30


@dataclass(frozen=True)
class Line(Registered):
    """A line is one column as it is, standardised."""

    column: int
    centre: float
    sd: float

    @classmethod
    def of(cls, values: Tensor, column: int) -> Self:
        present = values[:, column][~values[:, column].isnan()]
        return cls(column, present.mean().item(), present.std(correction=0).item() or 1.0)

    @property
    def width(self) -> int:
        return 1

    def __call__(self, values: Tensor) -> Tensor:
        centre, sd = (exact_constant(number, values) for number in (self.centre, self.sd))
        return terms.straight(values[:, self.column, None], centre, centre, sd)


@dataclass(frozen=True)
class Lines(Registered):
    """Several lines side by side share one prior sd."""

    lines: tuple[Line, ...]

    @property
    def width(self) -> int:
        return len(self.lines)

    def __call__(self, values: Tensor) -> Tensor:
        return torch.cat([line(values) for line in self.lines], 1)


@dataclass(frozen=True)
class Season(Registered):
    """A season is a Fourier series in time, whose k-th harmonic has an sd of 1/k^decay."""

    column: int
    period: float
    harmonics: int
    decay: float = 1.0

    @property
    def width(self) -> int:
        return 2 * self.harmonics

    def __call__(self, values: Tensor) -> Tensor:
        orders = values.new_tensor([k**self.decay for k in range(1, self.harmonics + 1)])
        periods = values.new_tensor([self.period / k for k in range(1, self.harmonics + 1)])
        times = values[:, self.column, None]
        waves = [wave(times, periods) / orders for wave in (terms.sine, terms.cosine)]
        return torch.cat(waves, 1)


@dataclass(frozen=True)
class Drift(Registered):
    """A drift is a Gaussian process in time, with a coefficient for each step between two knots.

    A "level" is a random walk, a "slope" is the integral of one, and a "shock" is an
    Ornstein–Uhlenbeck process, which fades within `memory`. The knots go on into the future. No
    row informs those steps, so they keep their prior, and the variance grows with the horizon.

    Attributes:
        start, span: Of the training times. The knots and the memory count in spans from the start.
        steps: The most that it takes within the training times.
    """

    column: int
    kind: Literal["level", "slope", "shock"]
    steps: int
    memory: float = 0.0
    is_fine_at_the_end: bool = True
    start: float = 0.0
    span: float = 1.0
    knots: tuple[float, ...] = ()

    def over(self, times: NDArray[np.float64]) -> "Drift":
        """Return this drift with knots for these distinct times, which are finest at their end.

        The knots depend only on the first time, the last and the usual gap, and so reveal no row.
        """
        span = float(times[-1] - times[0]) or 1.0
        finest = max(float(np.median(np.diff(times))) / span if len(times) > 1 else 1, 1e-4)
        # At most a quarter of the steps are spent on the recent past.
        coarsest = finest if finest * self.steps >= 1 else 4 / 3 / self.steps
        recent = self.steps // 4 * self.is_fine_at_the_end
        first = max(finest, coarsest / _COARSENING**recent)
        ends = np.minimum(first * _COARSENING ** np.arange(2 * self.steps), coarsest).cumsum()
        past = [0.0, *(1 - ends[ends < 1 - first / 2])[::-1], 1.0]
        # The variance ahead is exact with any knots. More of them make its correlations so too.
        ahead = [*np.geomspace(first, 1, self.steps // 12 + 1), _MAX_HORIZON]
        knots = tuple(map(float, (-_MAX_HORIZON, -1, *past, *(1 + np.unique(ahead)))))
        return replace(self, start=float(times[0]), span=span, knots=knots)

    @property
    def width(self) -> int:
        return len(self.knots) - 1

    def __call__(self, values: Tensor) -> Tensor:
        numbers = self.start + self.span / 2, self.start, self.span
        times = terms.straight(
            values[:, self.column, None], *(exact_constant(n, values) for n in numbers)
        )
        starts, ends = np.array(self.knots[:-1]), np.array(self.knots[1:])
        # A walk spreads both ways from the middle, and a shock only goes forward.
        is_forward = (starts + ends > 1) | (self.kind == "shock")
        origins, directions, lengths, is_outside = map(
            values.new_tensor,
            (
                np.where(is_forward, starts, ends),
                np.where(is_forward, 1.0, -1.0),
                ends - starts,
                (ends > 1) | (starts < 0),
            ),
        )
        elapsed = ((times - origins) * directions).clamp_min(0)
        within = torch.minimum(elapsed, lengths)
        if self.kind == "slope":
            return (within.square() / 2 + lengths * (elapsed - within)) / lengths.sqrt()
        variance, whole, fading = within, lengths, values.new_ones(1)
        if self.kind == "shock":
            memory = exact_constant(self.memory, values)
            variance, whole = (1 - (-2 * time / memory).exp() for time in (within, lengths))
            fading = ((within - elapsed) / memory).exp()
        # Within the data a step is a ramp. Beyond it, the variance is exact at every time.
        exact = torch.where(within > 0, variance, whole).sqrt() * (within > 0)
        return fading * torch.where(is_outside > 0, exact, within / lengths * whole.sqrt())


@dataclass(frozen=True, eq=False)
class FourierFeatures(Registered):
    """Sines and cosines of some inputs make a Gaussian process that holds no training rows.

    Attributes:
        frequencies: `(lines, waves)`, drawn from the kernel's spectrum.
        amplitudes: Each wave's share of the kernel's sd.
    """

    lines: Lines
    frequencies: Tensor = field(repr=False)
    amplitudes: Tensor = field(repr=False)

    @property
    def width(self) -> int:
        return 2 * len(self.amplitudes)

    def __call__(self, values: Tensor) -> Tensor:
        phases = self.lines(values) @ self.frequencies.to(values)
        amplitudes = self.amplitudes.to(values)
        return torch.cat([amplitudes * phases.sin(), amplitudes * phases.cos()], 1)


Basis = Line | Lines | Season | Drift | FourierFeatures
