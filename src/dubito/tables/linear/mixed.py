"""A mixed model is linear in its coefficients, and infers the sd of each family of them.

The sds maximise the evidence, by MacKay's fixed point τ² = Σw²/γ, in which γ counts the family's
coefficients that the data determine. For classes and counts the posterior is the best Gaussian
in the variational sense. Laplace's is far too wide where classes are nearly separable, and its mean
count is too large.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dubito.tables.encoding.design import INTERCEPT
from dubito.tables.linear.likelihoods import Exact, RowLikelihood
from dubito.tables.linear.matrix import Array, BlockMatrix, Factor
from dubito.tables.linear.noise import balanced

_INTERCEPT_SD, _INITIAL_SD = 5.0, 0.3
#: Separable classes would raise an sd without end, and an exact fit of collinear inputs nearly so.
_MIN_SD, _MAX_SD, _MAX_LOGIT_SD = 1e-5, 1e3, 30.0
#: Each sd has the prior τ^this on its logarithm, so that it is never taken to be exactly 0.
_PULL_FROM_ZERO = 0.5
#: The search ends once no log sd moves by this share of its standard error.
_TOLERANCE, _MAX_ROUNDS = 0.05, 60
_MAX_CG_STEPS = 100
#: Means over the Gaussian take at most so many draws, or as many as make so many outputs.
_MAX_DRAWS, _OUTPUTS = 16, 2**19
#: The noise is found from differences over this step in its logarithm, and is at most this.
_NOISE_STEP, _MAX_NOISE_SD = 0.05, 100.0
#: With fewer degrees of freedom than this, the noise would have no finite variance.
_MIN_FREEDOM = 3


class Guess(NamedTuple):
    """The search starts from these sds of the last family and of the noise.

    Attributes:
        sds: If given, those of all the families instead.
    """

    last_sd: float = _INITIAL_SD
    noise_sd: float = 0.5
    sds: Array | None = None


PLAIN_GUESS = Guess()


class _RowSpace(NamedTuple):
    """A family with more columns than there are rows is fitted within the span of those rows."""

    columns: NDArray[np.int64]
    basis: Array


@dataclass(frozen=True)
class MixedModel:
    """This is a fitted mixed model, for standardised numbers, log means or logits.

    Attributes:
        mean: The coefficients, `(size, locations)`. Two classes have one location.
        sds, determined: Each family's prior sd, and its γ.
        noise_sd, freedom: The noise, and the degrees of freedom that are left for it. They are
            infinite where the coefficients' errors do not grow with the noise.
        is_informed: A mask of the coefficients that some row depends on.
        volatility: Equally likely factors on the noise, where it changes over time.
    """

    mean: Array
    families: NDArray[np.int64]
    sds: Array
    determined: Array
    noise_sd: float
    freedom: float
    log_evidence: float
    is_informed: NDArray[np.bool_]
    factors: list[Factor]
    row_space: _RowSpace | None = None
    volatility: tuple[float, ...] = (1.0,)

    @staticmethod
    def fit(
        matrix: BlockMatrix,
        families: NDArray[np.int64],
        likelihood: RowLikelihood,
        *,
        min_noise_sd: float = 1e-4,
        guess: Guess = PLAIN_GUESS,
    ) -> "MixedModel":
        settings = likelihood, min_noise_sd, guess
        rows, width = matrix.dense.shape
        widest = np.flatnonzero(families[:width] == np.bincount(families[:width]).argmax())
        if len(widest) <= 1.5 * rows:
            return _EvidenceSearch(matrix, families, *settings).run()
        basis, triangle = np.linalg.qr(matrix.dense[:, widest].T.astype(float))
        kept = np.delete(np.arange(matrix.size), widest[rows:])
        dense = np.delete(matrix.dense, widest[rows:], 1).astype(float)
        dense[:, widest[:rows]] = triangle.T
        blocks = [b._replace(start=b.start - len(widest) + rows) for b in matrix.blocks]
        reduced = replace(matrix, dense=dense, blocks=blocks)
        model = _EvidenceSearch(reduced, families[kept], *settings).run()
        model = replace(model, families=families, row_space=_RowSpace(widest, basis))
        return replace(model, mean=model.expanded(model.mean), is_informed=matrix.is_informed)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[NDArray[np.float32], Array]:
        """Return coefficients `(count, size, locations)`, and each draw's noise sd."""
        from scipy.special import chdtri

        ratios, space = np.ones(count), self.row_space
        if math.isfinite(self.freedom):
            pairs, freedom = -(-count // 2), max(_MIN_FREEDOM, self.freedom)
            squares = chdtri(freedom, rng.permutation(np.arange(pairs) + 0.5) / pairs)
            ratios = np.sqrt(freedom / squares) * np.resize(self.volatility, pairs)
            ratios = ratios.repeat(2)[:count]
        # A log sd has a standard error of 1/√(2γ), which matters where the prior is all there is.
        doubts = np.exp(1 / (2 * self.determined.clip(1)))[:, None]
        draws = np.empty((count, *self.mean.shape), np.float32)
        for location, factor in enumerate(self.factors):
            size = len(self.mean) - (0 if space is None else -np.diff(space.basis.shape)[0])
            offsets = self.expanded(factor.draw(balanced(size, count, rng, ratios)))
            if space is not None:  # Across the span of the rows, the prior stands.
                free = balanced(len(space.columns), count, rng, ratios)
                free -= space.basis @ (space.basis.T @ free)
                offsets[space.columns] += self.sds[self.families[space.columns[0]]] * free
            offsets[~self.is_informed] *= doubts[self.families[~self.is_informed]]
            draws[..., location] = self.mean[:, location] + offsets.T
        return draws, self.noise_sd * ratios

    @property
    def as_guess(self) -> Guess:
        """Return a start for like rows. An sd that these rows leave open starts afresh."""
        sds = np.where(self.determined < 1, _INITIAL_SD, self.sds)
        return Guess(noise_sd=self.noise_sd, sds=sds)

    def expanded(self, reduced: Array) -> Array:
        """Return all coefficients, given those that were fitted in the row space."""
        if self.row_space is None:
            return reduced
        columns, basis = self.row_space
        result = np.zeros((len(self.families), reduced.shape[1]))
        result[np.delete(np.arange(len(result)), columns[basis.shape[1] :])] = reduced
        result[columns] = basis @ result[columns[: basis.shape[1]]]
        return result


class _EvidenceSearch:
    """A search alternates between a Newton step for the coefficients and an update of the sds."""

    def __init__(
        self,
        matrix: BlockMatrix,
        families: NDArray[np.int64],
        likelihood: RowLikelihood,
        min_noise_sd: float,
        guess: Guess,
    ) -> None:
        self.matrix, self.families, self.likelihood = matrix, families, likelihood
        self.mean = np.zeros((matrix.size, likelihood.locations))
        self.mean[0] = likelihood.intercept()
        self.sds = np.full(families.max() + 1, _INITIAL_SD)
        self.sds[-1], self.sds[INTERCEPT] = guess.last_sd, _INTERCEPT_SD
        if guess.sds is not None and len(guess.sds) == len(self.sds):
            self.sds = guess.sds
        self.noise_sd, self.min_noise_sd = guess.noise_sd * likelihood.has_noise, min_noise_sd
        self.outputs = matrix.times(self.mean)
        #: What the draws add to the outputs, and the rows' curvatures.
        self.offsets, self.curvature = np.zeros((1, 1, 1)), np.zeros(0)
        self.noise = None
        if likelihood.is_skewed:
            pairs = min(_MAX_DRAWS, _OUTPUTS // max(self.outputs.size, self.mean.size)) // 2
            noise = balanced(self.mean.size, 2 * max(1, pairs), np.random.default_rng(0))
            self.noise = noise.reshape(likelihood.locations, matrix.size, -1)
        self.gram = matrix.gram(likelihood.weights[:, 0]) if type(likelihood) is Exact else None

    @property
    def precisions(self) -> Array:
        return self.sds[self.families] ** -2.0

    def run(self) -> MixedModel:
        for index in range(_MAX_ROUNDS):
            factors, gain = self._newton_step()
            shares = sum(1 - factor.variances() * self.precisions for factor in factors)
            determined = np.bincount(self.families, shares, len(self.sds)).clip(0)
            freedom = self.curvature.sum() * self.noise_sd**2 - determined.sum()
            sds, noise_sd = self._next_sds(determined), self._next_noise(determined.sum(), freedom)
            moves = abs(np.log(sds / self.sds)) * np.sqrt(determined.clip(0.25, 25))
            tolerance = _TOLERANCE / (5 if self.gram else 20)
            is_settled = moves.max() < _TOLERANCE and math.isclose(
                noise_sd, self.noise_sd, rel_tol=tolerance, abs_tol=1e-3 * (self.noise is not None)
            )
            if (is_settled and gain < 0.05 * self.mean.shape[1]) or index == _MAX_ROUNDS - 1:
                break
            self.sds, self.noise_sd = sds, noise_sd
            if self.noise is not None:
                draws = [f.draw(noise) for f, noise in zip(factors, self.noise, strict=True)]
                offsets = self.matrix.times(np.stack(draws, 2).reshape(self.matrix.size, -1))
                offsets = offsets.reshape(len(offsets), -1, len(factors))
                self.offsets = offsets.swapaxes(0, 1).copy()
        volume = sum(np.log(self.precisions).sum() - f.log_determinant for f in factors) / 2
        volume += determined.sum() / 2 * (self.noise is not None)
        return MixedModel(
            self.mean,
            self.families,
            self.sds,
            determined,
            self.noise_sd,
            freedom if self.likelihood.has_scale else math.inf,
            self._log_joint(self.outputs, self.mean) + volume,
            self.matrix.is_informed,
            factors,
        )

    def _next_sds(self, determined: Array) -> Array:
        squares = np.bincount(self.families, np.square(self.mean).sum(1), len(self.sds))
        sds = np.sqrt((squares + _PULL_FROM_ZERO * self.sds**2) / determined.clip(1e-9))
        sds = sds.clip(self.sds / 10, 3 * self.sds)
        sds = sds.clip(_MIN_SD, _MAX_SD if self.likelihood.has_scale else _MAX_LOGIT_SD)
        # A family that the rows cannot inform at all would be pulled up for ever.
        sds = np.where(determined < 2 * _PULL_FROM_ZERO, sds.clip(max=self.sds.clip(1)), sds)
        sds[INTERCEPT] = _INTERCEPT_SD
        return sds

    def _next_noise(self, determined: float, freedom: float) -> float:
        """Return the noise's own fixed point if it is Gaussian, and otherwise a Newton step."""
        likelihood, noise = self.likelihood, self.noise_sd
        if not likelihood.has_noise:
            return 0.0
        if self.gram is not None:
            errors = (likelihood.weights * np.square(likelihood.targets - self.outputs)).sum()
            best = math.sqrt(
                (errors + _PULL_FROM_ZERO * noise**2) / max(freedom, _PULL_FROM_ZERO / 2)
            )
            return max(best, self.min_noise_sd, noise / 10)
        outputs, steps = self.outputs + self.offsets, np.array([-1, 0, 1]) * _NOISE_STEP
        below, here, above = (likelihood.value(outputs, noise * math.exp(step)) for step in steps)
        # Without draws, γ stands for the errors of the outputs.
        gradient = (above - below) / (2 * _NOISE_STEP) + _PULL_FROM_ZERO
        gradient += determined * (self.noise is None)
        curvature = max((2 * here - above - below) / _NOISE_STEP**2, abs(gradient), 1e-9)
        return float(
            np.clip(noise * math.exp(gradient / curvature), self.min_noise_sd, _MAX_NOISE_SD)
        )

    def _log_joint(self, outputs: Array, mean: Array) -> float:
        """Return the log likelihood and the log prior, without the prior's constant."""
        fit = self.likelihood.value(outputs + self.offsets, self.noise_sd)
        return fit - float(self.precisions @ np.square(mean).sum(1)) / 2

    def _newton_step(self) -> tuple[list[Factor], float]:
        """Step towards the mode, and return each location's factor and what the step gained."""
        matrix, precisions = self.matrix, self.precisions
        rows = self.likelihood.derivatives(self.outputs + self.offsets, self.noise_sd)
        # Undamped, wide draws and narrow ones would take turns.
        is_damped = self.noise is not None and len(self.curvature)
        self.curvature = (rows.curvature + self.curvature) / 2 if is_damped else rows.curvature
        if self.gram is None:
            grams = (matrix.gram(self.curvature[:, k]) for k in range(self.mean.shape[1]))
            factors = [Factor(matrix.blocks, gram, 1, precisions) for gram in grams]
        else:
            factors = [Factor(matrix.blocks, self.gram, self.noise_sd**-2, precisions)]

        def curved(vector: Array) -> Array:
            change = matrix.times(vector)
            change = rows.product(change) if rows.product else rows.curvature * change
            return matrix.transposed_times(change) + precisions[:, None] * vector

        def solve(vector: Array) -> Array:
            return np.stack([f.solve(v) for f, v in zip(factors, vector.T, strict=True)], 1)

        gradient = matrix.transposed_times(rows.gradient) - precisions[:, None] * self.mean
        step = direction = solve(gradient)
        if len(factors) > 1 or len(matrix.blocks) > 1:  # The factors precondition CG.
            step, size = 0 * step, (gradient * step).sum()
            enough = max(1e-3, (1e-5 if self.gram else 1e-3) * size)
            for _ in range(_MAX_CG_STEPS):
                if size < enough:
                    break
                image = curved(direction)
                length = size / (direction * image).sum()
                step, gradient = step + length * direction, gradient - length * image
                solved = solve(gradient)
                size, before = (gradient * solved).sum(), size
                direction = solved + size / before * direction
        change, gain = matrix.times(step), 0.0
        if self.gram is None:
            start = self._log_joint(self.outputs, self.mean)
            for _ in range(20):
                if (gain := self._log_joint(self.outputs + change, self.mean + step) - start) >= 0:
                    break
                step, change = step / 2, change / 2
        self.mean, self.outputs = self.mean + step, self.outputs + change
        return factors, gain
