"""Rows whose numbers are each familiar, but not in that combination."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_MAX_COLUMNS, _ROWS_FOR_EACH = 100, 10
#: Added to the variances, so that a sliver off an exact relation between columns does not count.
_RIDGE = 0.01


@dataclass(frozen=True, kw_only=True)
class Novelty:
    """A row is new if its squared Mahalanobis distance is well beyond nearly all training rows'."""

    columns: tuple[int, ...]
    mean: tuple[float, ...]
    #: The rows of the covariance's inverse root, which is lower triangular.
    whitening: tuple[tuple[float, ...], ...]
    limit: float

    @classmethod
    def of(cls, inputs: NDArray[np.float32], columns: list[int]) -> Self | None:
        if not 2 <= len(columns) <= min(_MAX_COLUMNS, len(inputs) / _ROWS_FOR_EACH):
            return None
        values = inputs[:: max(1, len(inputs) // 50_000), columns].astype(float)
        covariance = np.cov(values.T) + _RIDGE * np.eye(len(columns))
        whitening, mean = np.linalg.inv(np.linalg.cholesky(covariance)).round(5), values.mean(0)
        distances = np.square((values - mean) @ whitening.T).sum(1)
        return cls(
            columns=tuple(columns),
            mean=tuple(mean.round(5).tolist()),
            whitening=tuple(tuple(row[: i + 1]) for i, row in enumerate(whitening.tolist())),
            limit=float(f"{2 * np.quantile(distances, 0.999):.4g}"),
        )

    @property
    def matrix(self) -> NDArray[np.float64]:
        return np.array([np.pad(row, (0, len(self.columns) - len(row))) for row in self.whitening])

    def marks(self, inputs: NDArray[np.float32]) -> NDArray[np.bool_]:
        offsets = inputs[:, self.columns] - np.array(self.mean)
        return np.square(offsets @ self.matrix.T).sum(1) > self.limit
