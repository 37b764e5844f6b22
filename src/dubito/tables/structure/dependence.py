"""This module tests whether a linear model's residuals go with a label, or with a time.

If they do, that model predicts new labels or later rows worse than shuffled ones. The tests ask
for that directly, which takes one fit and is far less noisy than a difference of held-out scores.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dubito.tables.encoding import CategoryFeature, ClassOutcome, Encoding, Observations
from dubito.tables.encoding.design import Design, DesignMatrix, Effect
from dubito.tables.linear import BlockMatrix, MixedModel, likelihood_of, regress, training_inputs
from dubito.tables.linear.likelihoods import Exact
from dubito.tables.linear.matrix import Array
from dubito.tables.structure import timing
from dubito.tables.structure.copies import Codes, codes_of

#: A pilot fit takes at most so many rows, and so many multiplications for its Gram matrices.
_MAX_ROWS, _MAX_WORK = 20_000, 2e9
#: Curves and slopes are tried for so many inputs each, in tables of at most so many rows.
_MAX_CURVED, _MAX_SLOPES, _MAX_VIEWED_ROWS = 8, 3, 200_000
#: Residuals are cut off at so many sds, so that no outlier makes a group or a drift.
_MAX_RESIDUAL = 3.0
#: Dependence counts from this share of the residual variance, which costs a hundredth of a nat.
MIN_SHARE = 0.02
#: It must also be beyond chance, by so many standard errors or so many nats of evidence.
_MIN_Z_SCORE, MIN_GAIN = 3.3, 4.0


def pilot_rows(encoding: Encoding, rows: int) -> Tensor:
    """Return the rows of a pilot fit: all of them, or as many as are quick."""
    locations = encoding.outcome.width - 1 if isinstance(encoding.outcome, ClassOutcome) else 0.1
    count = min(_MAX_ROWS, max(1000, int(_MAX_WORK / (10 * locations * encoding.layout.dense**2))))
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:count].sort().values


def residuals_of(encoding: Encoding, values: Tensor, observed: Observations) -> Array:
    """Return all rows' residuals under a pilot fit, for a number or for the commonest classes.

    They are the gradients of the rows' log-likelihoods, which any kind of target has.
    """
    outcome, rows = encoding.outcome, pilot_rows(encoding, len(values))
    inputs, batch = (
        training_inputs(encoding, values),
        outcome.batch(observed)._replace(weights=None),
    )
    model = regress(encoding, inputs[rows], batch.take(rows))
    outputs, likelihood = (
        BlockMatrix.of(inputs, encoding.layout).times(model.mean),
        likelihood_of(outcome, batch),
    )
    commonest = np.argsort(-likelihood.targets.sum(0), kind="stable")[: min(3, outcome.width - 1)]
    return likelihood.derivatives(outputs[None], model.noise_sd).gradient[:, commonest]


def with_other_views(residuals: Array, inputs: Array) -> Array:
    """Add the first column's residuals after a quadratic in the inputs, and those times inputs.

    A curve that the line has missed can hide the groups' effects, and groups may differ in their
    slopes alone.
    """
    if not inputs.shape[1] or len(inputs) > _MAX_VIEWED_ROWS:
        return residuals
    rest = residuals[:, :1]
    count = min(_MAX_CURVED, int(math.sqrt(len(inputs) / 10)))
    links = abs((np.square(inputs) - 1).T @ np.square(standardised(rest))[:, 0])
    chosen = inputs[:, np.argsort(-links, kind="stable")[: max(1, count)]].clip(-3, 3)
    first, second = np.triu_indices(chosen.shape[1])
    terms = np.c_[np.ones(len(rest)), chosen, chosen[:, first] * chosen[:, second]]
    rest = rest - terms @ np.linalg.solve(terms.T @ terms + np.eye(len(terms.T)), terms.T @ rest)
    return np.c_[residuals, rest, rest * chosen[:, :_MAX_SLOPES]]


def standardised(residuals: Array) -> Array:
    """Centre and scale residuals, and cut off the largest. A rare class keeps its large ones."""
    centred = residuals - residuals.mean(0)
    limits = np.maximum(_MAX_RESIDUAL * centred.std(0), np.quantile(abs(centred), 0.99, axis=0))
    cut = centred.clip(-limits, limits)
    return (cut - cut.mean(0)) / np.maximum(cut.std(0), 1e-12)


def correlation_within(residuals: Array, codes: Codes, least: float = MIN_SHARE) -> float:
    """Return the correlation of residuals that share a code, or 0 unless it is beyond chance.

    The statistic sums the products of different rows within each label, so its mean is 0 where
    rows are independent, whatever their variances are.
    """
    sizes, best = np.bincount(codes), 0.0
    weights = (sizes > 1) / np.maximum(sizes - 1, 1)
    for column in standardised(residuals).T:
        sums, squares, fourths = (np.bincount(codes, column**power) for power in (1, 2, 4))
        products = float(weights @ (sums**2 - squares))
        variance = float(2 * weights**2 @ (squares**2 - fourths))
        if products > _MIN_Z_SCORE * math.sqrt(max(variance, 0)) > 0:
            best = max(best, products / len(codes))
    return best if best > least else 0.0


def without_means(residuals: Array, codes: Codes) -> Array:
    """Subtract from each residual the mean of its label."""
    sizes = np.maximum(np.bincount(codes), 1)
    means = np.stack([np.bincount(codes, column) / sizes for column in residuals.T], 1)
    return residuals - means[codes]


def is_straight(residuals: Array, numbers: Array) -> bool:
    """Tell whether the numbers have an effect beyond chance, and a straight line leaves none of it.

    The residuals must come from a fit without this column.
    """
    if np.isnan(numbers).any():
        return False
    line = (numbers - numbers.mean()) / numbers.std()
    errors = standardised(residuals)
    correlations = line @ errors / len(line)
    is_clear = abs(correlations).max() * math.sqrt(len(line)) > _MIN_Z_SCORE
    return bool(is_clear) and not correlation_within(
        errors - np.outer(line, correlations), codes_of([numbers])
    )


def names_groups(residuals: Array, numbers: Array) -> float:
    """Return `correlation_within` for whole numbers that are names, and 0 for a quantity.

    Neighbouring values of a quantity have like effects, and neighbouring names do not. The
    residuals must come from a fit without this column.
    """
    codes = codes_of([numbers])
    if not (whole := correlation_within(residuals, codes)):
        return 0.0
    stretches = codes * min(50, max(2, (codes.max() + 1) // 5)) // (codes.max() + 1)
    rough = without_means(residuals, stretches)
    share = correlation_within(rough, codes, 0) * (rough.var(0) / residuals.var(0)).min()
    # Names that are given in order, as to litters, are somewhat alike. Their rows come in runs.
    if np.count_nonzero(np.diff(codes)) < 1.1 * codes.max():
        return whole if share > 0.3 * whole else 0.0
    return whole if share > max(0.6 * whole, 2 * MIN_SHARE) else 0.0


class ResidualModels:
    """These are fits of some effects alone to residuals, on a pilot's rows."""

    def __init__(self, encoding: Encoding, values: Tensor, residuals: Array, time: int) -> None:
        self._rows = np.random.default_rng(0).permutation(len(values))[:_MAX_ROWS]
        self._features, self._values = list(encoding.features), values
        self._residuals = standardised(residuals)
        self._times = timing.distinct(values[:, time].numpy())

    def take_as_labels(self, column: int, codes: Codes) -> None:
        """Let effects look up a column of numbers by these codes."""
        names = ("",) * (codes.max() + 1)
        self._features[column] = CategoryFeature(
            name="", categories=names, spellings=names, indicators=0
        )
        self._values = self._values.index_copy(
            1, torch.tensor([column]), torch.from_numpy(codes[:, None]).double()
        )

    def fit(self, effects: Sequence[Effect], others: Array | None = None) -> list[MixedModel]:
        """Return a model for each column of the residuals, or of others."""
        residuals = self._residuals if others is None else standardised(others)
        matrix, families = self._matrix(effects, self._values[self._rows])
        return [MixedModel.fit(matrix, families, Exact(r)) for r in residuals[self._rows].T]

    def without_shared(self, effects: Sequence[Effect], models: Sequence[MixedModel]) -> Array:
        """Return all rows' residuals, less those of the fitted effects that have no label."""
        shared, parts = [effect for effect in effects if effect.label is None], []
        means = np.concatenate([model.mean for model in models], 1)
        for piece in self._values.split(_MAX_ROWS):
            matrix = self._matrix(shared, piece)[0]
            parts.append(matrix.times(means[: matrix.size]))
        return self._residuals - np.concatenate(parts)

    def _matrix(self, effects: Sequence[Effect], values: Tensor) -> tuple[BlockMatrix, Codes]:
        design = Design(effects=tuple(effects), omitted=tuple(range(len(self._features))))
        columns = DesignMatrix(design.over(self._times), self._features)
        return BlockMatrix.of(
            columns(values, torch.float64), columns.layout
        ), columns.layout.families


def improvement(before: Sequence[MixedModel], after: Sequence[MixedModel]) -> float:
    """Return the nats of evidence that the later models gain, or 0 unless that is material."""
    gains = [
        new.log_evidence - old.log_evidence
        for old, new in zip(before, after, strict=True)
        if new.noise_sd**2 < (1 - MIN_SHARE) * old.noise_sd**2
    ]
    return max([0.0, *(gain for gain in gains if gain > MIN_GAIN)])
