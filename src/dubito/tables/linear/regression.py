"""This module fits the mixed model of an encoding to some rows."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from dubito.data import Batch
from dubito.tables.encoding import ClassOutcome, CountOutcome, Encoding, Outcome
from dubito.tables.linear import likelihoods
from dubito.tables.linear.matrix import BlockMatrix
from dubito.tables.linear.mixed import PLAIN_GUESS, Guess, MixedModel

#: The noise of a series is measured in at most so many stretches, each of at least so many rows.
_STRETCHES, _STRETCH_ROWS = 10, 12
#: A count's rate has at least this relative sd, at which it is as good as Poisson's.
_MIN_DISPERSION = 1e-3


def training_inputs(encoding: Encoding, values: Tensor) -> Tensor:
    """Encode training rows. One whose label was not kept must not inform that of new labels."""
    inputs, layout = encoding.inputs(values), encoding.layout
    columns, start = inputs[:, encoding.width :], layout.dense + layout.look_ups
    columns[:, layout.spares] = 0
    for block in layout.blocks:
        columns[values[:, block.column] < 0, start : start + block.width] = 0
        start += block.width
    return inputs


def likelihood_of(outcome: Outcome, batch: Batch) -> likelihoods.RowLikelihood:
    """Return the linear model's form of the likelihood of a batch's targets."""
    rows = batch.targets.numpy(), None if batch.weights is None else batch.weights.numpy()
    if isinstance(outcome, ClassOutcome):
        return likelihoods.Classes(*rows, outcome.width)
    if isinstance(outcome, CountOutcome):
        assert batch.offsets is not None
        return likelihoods.Counts(*rows, batch.offsets[:, 0].numpy())
    if batch.bounds is None:
        return likelihoods.Exact(*rows)
    return likelihoods.Intervals(*rows, batch.bounds.numpy())


def regress(
    encoding: Encoding, inputs: Tensor, batch: Batch, guess: Guess = PLAIN_GUESS
) -> MixedModel:
    """Fit to encoded rows, and to the targets of a batch."""
    outcome, layout = encoding.outcome, encoding.layout
    floor = getattr(outcome.likelihood, "min_sd", _MIN_DISPERSION)
    matrix, likelihood = BlockMatrix.of(inputs, layout), likelihood_of(outcome, batch)
    return MixedModel.fit(matrix, layout.families, likelihood, min_noise_sd=floor, guess=guess)


def with_recent_noise(
    model: MixedModel, encoding: Encoding, inputs: Tensor, batch: Batch, times: Tensor
) -> MixedModel:
    """Let the noise to come be that of some stretch of the past, most likely of the latest."""
    likelihood, count = likelihood_of(encoding.outcome, batch), len(times) // _STRETCH_ROWS
    if not likelihood.has_scale or count < 2:
        return model
    outputs = BlockMatrix.of(inputs, encoding.layout).times(model.mean)
    gradient, curvature, _ = likelihood.derivatives(outputs[None], model.noise_sd)
    squares = (gradient**2 / curvature)[np.argsort(-times.numpy(), kind="stable"), 0] + 1e-300
    stretches = np.array_split(squares / squares.mean(), min(count, _STRETCHES))
    factors = [np.sqrt((part.sum() + 1) / (len(part) + 1)) for part in stretches]
    # The latest is taken every second time, the one before it every fourth, and so on.
    ages = [(index & -index).bit_length() - 1 for index in range(1, 17)]
    return replace(model, volatility=tuple(factors[min(age, len(factors) - 1)] for age in ages))
