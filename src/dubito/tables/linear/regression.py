"""This module fits the mixed model of an encoding to some rows."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from dubito.tables.encoding import ClassOutcome, Encoding
from dubito.tables.linear.matrix import Matrix
from dubito.tables.linear.mixed import PLAIN_GUESS, Guess, MixedModel

#: The noise of a series is measured in at most so many stretches, each of at least so many rows.
_STRETCHES, _STRETCH_ROWS = 10, 12


def training_inputs(encoding: Encoding, values: Tensor) -> Tensor:
    """Encode training rows. One whose label was not kept must not inform that of new labels."""
    inputs, layout = encoding.inputs(values), encoding.layout
    columns, start = inputs[:, encoding.width :], layout.dense + layout.look_ups
    columns[:, layout.spares] = 0
    for block in layout.blocks:
        columns[values[:, block.column] < 0, start : start + block.width] = 0
        start += block.width
    return inputs


def with_recent_noise(
    model: MixedModel, encoding: Encoding, inputs: Tensor, targets: Tensor, times: Tensor
) -> MixedModel:
    """Let the noise to come be that of some stretch of the past, most likely of the latest."""
    if not model.noise_sd or (count := min(_STRETCHES, len(times) // _STRETCH_ROWS)) < 2:
        return model
    squares = np.square(
        targets.numpy() - Matrix.of(inputs, encoding.layout).times(model.mean)[:, 0]
    )
    stretches = np.array_split(squares[np.argsort(-times.numpy(), kind="stable")], count)
    factors = [
        np.sqrt((part.sum() + squares.mean()) / (len(part) + 1) / squares.mean())
        for part in stretches
    ]
    # The latest is taken every second time, the one before it every fourth, and so on.
    ages = [(index & -index).bit_length() - 1 for index in range(1, 17)]
    return replace(model, volatility=tuple(factors[min(age, count - 1)] for age in ages))


def regress(
    encoding: Encoding, inputs: Tensor, targets: Tensor, guess: Guess = PLAIN_GUESS
) -> MixedModel:
    """Fit to encoded rows, and to targets as the network takes them."""
    outcome, layout = encoding.outcome, encoding.layout
    arguments = Matrix.of(inputs, layout), layout.families, targets.numpy()
    if isinstance(outcome, ClassOutcome):
        return MixedModel.fit(*arguments, classes=outcome.width)
    return MixedModel.fit(*arguments, min_noise_sd=outcome.min_sd / outcome.sd, guess=guess)
