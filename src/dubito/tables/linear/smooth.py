"""For few rows, a Gaussian process becomes one more linear term, on Fourier features."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.data import Batch
from dubito.exact import RBF, kernel_evidence
from dubito.tables.encoding import CategoryFeature, Encoding, NumberOutcome
from dubito.tables.encoding.bases import FourierFeatures, Line, Lines
from dubito.tables.encoding.design import Effect
from dubito.tables.linear.mixed import Guess

#: Tuning takes the cube of the rows, and beyond so many the network is as good.
_MAX_ROWS, _MAX_COLUMNS = 400, 20
#: It takes every target as exact, so at most this share may be intervals.
_MAX_INTERVALS = 0.05
#: The waves must far outnumber the rows, or the process is sure where it has seen nothing.
_WAVES_PER_ROW, _MIN_WAVES, _MAX_WAVES = 4, 256, 1024


class TunedProcess(NamedTuple):
    """This is a squared exponential kernel, with the length scales that the evidence prefers."""

    lines: Lines
    length_scales: Tensor
    log_evidence: float
    rows: int
    guess: Guess

    def added_to(self, encoding: Encoding) -> Encoding:
        """Return the encoding with the process as its last effect.

        The frequencies are quasi-random, and drawn wider than the spectrum, with amplitudes that
        make up for it. Rows without noise need its tails.
        """
        assert encoding.design is not None
        columns, waves = len(self.length_scales), _WAVES_PER_ROW * self.rows
        power = math.ceil(math.log2(min(_MAX_WAVES, max(_MIN_WAVES, waves))))
        points = torch.quasirandom.SobolEngine(columns, True, 0).draw_base2(
            power, dtype=torch.float64
        )
        widening = 1 + 2 / columns
        draws = widening * torch.special.ndtri(points.clamp(1e-9, 1 - 1e-9))
        shares = (draws.square().sum(1) * (widening**-2 - 1) / 2).softmax(0)
        frequencies = (draws / self.length_scales).T.contiguous()
        effect = Effect((FourierFeatures(self.lines, frequencies, shares.sqrt()),))
        design = replace(encoding.design, effects=(*encoding.design.effects, effect))
        return replace(encoding, design=design)


def tuned(encoding: Encoding, values: Tensor, batch: Batch) -> TunedProcess | None:
    """Tune a process to a batch's targets, or return None for a table that it does not suit."""
    outcome, design = encoding.outcome, encoding.design
    columns = [i for i, f in enumerate(encoding.features) if not isinstance(f, CategoryFeature)]
    is_small = len(values) <= _MAX_ROWS and 0 < len(columns) <= min(_MAX_COLUMNS, len(values) / 2)
    if not (is_small and isinstance(outcome, NumberOutcome) and design and design.time is None):
        return None
    if batch.bounds is not None and (batch.bounds.diff() > 0).double().mean() > _MAX_INTERVALS:
        return None
    lines = Lines(tuple(Line.of(values, column) for column in columns))
    kernel, floor = RBF(per_column=True), outcome.min_sd / outcome.sd
    weights = None if batch.weights is None else batch.weights.double()
    result = kernel_evidence.tuned(
        kernel, None, floor, lines(values), batch.targets.double(), weights, is_rough=True
    )
    lengths = values.new_tensor(result.kernel.settings["length_scale"]).expand(len(columns))
    guess = Guess(math.sqrt(result.kernel.settings["variance"]), result.noise_sd)
    return TunedProcess(lines, lengths, result.log_evidence, len(values), guess)
