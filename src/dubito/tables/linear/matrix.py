"""A matrix multiplies by a design's columns, in time that is linear in rows plus labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dubito.tables.encoding.design import Block, Layout

Array = NDArray[np.float64]
#: So many numbers are held in float64 at a time.
_PIECE = 2**23


class Gram(NamedTuple):
    """These are the parts of ZᵀWZ that its factor needs.

    Attributes:
        blocks: For each block, `(labels, width, width)`.
        coupling: Between the first block and the dense columns, `(labels, width, dense)`.
    """

    dense: Array
    blocks: list[Array]
    coupling: Array | None


@dataclass(frozen=True)
class BlockMatrix:
    """A matrix Z has dense columns, followed by blocks of which each row touches one label's.

    Attributes:
        blocks: The largest first.
        codes, values: For each block, the rows' labels and their values `(rows, width)`.
    """

    dense: NDArray[Any]
    blocks: list[Block]
    codes: list[NDArray[np.int64]]
    values: list[Array]

    @classmethod
    def of(cls, encoded: Tensor, layout: Layout) -> Self:
        """Take the design's columns, which end each encoded row."""
        columns = encoded.numpy()[:, encoded.shape[1] - layout.width :]
        dense, parts, start = columns[:, : layout.dense], [], layout.dense
        for block in layout.blocks:
            codes = (columns[:, start].astype(np.int64) - block.start) // block.width
            values = columns[:, layout.look_ups + start :][:, : block.width].astype(float)
            parts.append((block, codes, values))
            start += block.width
        parts.sort(key=lambda part: -part[0].labels * part[0].width)
        dense = dense.astype(float) if dense.size <= _PIECE else dense
        return cls(dense, *([part[i] for part in parts] for i in range(3)))  # type: ignore[arg-type]

    @property
    def size(self) -> int:
        """Return the number of coefficients."""
        return max([self.dense.shape[1], *(block.place.stop for block in self.blocks)])

    def times(self, coefficients: Array) -> Array:
        """Return Z w, for coefficients `(size, k)`."""
        dense = coefficients[: self.dense.shape[1]]
        result = np.concatenate([piece @ dense for _, piece in self._pieces()])
        for block, sparse in zip(self.blocks, self._sparse, strict=True):
            result += sparse @ coefficients[block.place]
        return result

    def transposed_times(self, residuals: Array) -> Array:
        """Return Zᵀ r, for residuals `(rows, k)`."""
        result = np.zeros((self.size, residuals.shape[1]))
        for rows, piece in self._pieces():
            result[: piece.shape[1]] += piece.T @ residuals[rows]
        for block, sparse in zip(self.blocks, self._sparse, strict=True):
            result[block.place] = sparse.T @ residuals
        return result

    def gram(self, weights: Array) -> Gram:
        """Return ZᵀWZ, for a weight on each row."""
        width, roots, blocks = self.dense.shape[1], np.sqrt(weights)[:, None], []
        dense, coupling = np.zeros((width, width)), None
        for block, sparse, values in zip(self.blocks, self._sparse, self.values, strict=True):
            products = sparse.T @ (weights[:, None] * values)
            blocks.append(products.reshape(block.labels, block.width, block.width))
        for rows, piece in self._pieces():
            scaled = roots[rows] * piece
            dense += scaled.T @ scaled
            if self.blocks:
                first = self._sparse[0]
                first = first if len(piece) == len(weights) else first[rows]
                part = (first.T @ (roots[rows] * scaled)).reshape(*blocks[0].shape[:2], width)
                coupling = part if coupling is None else coupling + part
        return Gram(dense, blocks, coupling)

    @cached_property
    def is_informed(self) -> NDArray[np.bool_]:
        """Return a mask of the coefficients that some row depends on."""
        informed = np.zeros(self.size, bool)
        informed[: self.dense.shape[1]] = self.dense.any(0)
        for block, sparse in zip(self.blocks, self._sparse, strict=True):
            informed[block.start + sparse.indices[sparse.data != 0]] = True
        return informed

    @cached_property
    def _sparse(self) -> list[Any]:
        if not self.blocks:
            return []
        from scipy.sparse import csr_array

        matrices = []
        for block, codes, values in zip(self.blocks, self.codes, self.values, strict=True):
            places = block.width * codes[:, None] + np.arange(block.width)
            starts = block.width * np.arange(len(codes) + 1)
            shape = len(codes), block.labels * block.width
            matrices.append(csr_array((values.ravel(), places.ravel(), starts), shape))
        return matrices

    def _pieces(self) -> Iterator[tuple[slice, Array]]:
        step = max(1, _PIECE // self.dense.shape[1])
        for start in range(0, len(self.dense), step):
            rows = slice(start, start + step)
            yield rows, self.dense[rows].astype(float, copy=False)


class Factor:
    """A factor solves with H = scale ZᵀWZ + diag(precisions), and draws from N(0, H⁻¹).

    It eliminates the first block label by label, which is exact. Any further block is taken as
    independent of all else, so that the factor is then only a preconditioner.
    """

    def __init__(self, blocks: list[Block], gram: Gram, scale: float, precisions: Array) -> None:
        from scipy.linalg import lapack

        self._blocks, self._dense = blocks, len(gram.dense)
        schur = scale * gram.dense + np.diag(precisions[: self._dense])
        #: For each block, R with RᵀR the inverse of its part of H.
        self._roots: list[Array] = []
        self.log_determinant = 0.0
        for block, part in zip(blocks, gram.blocks, strict=True):
            part = scale * part + np.diag(precisions[block.place][: block.width])
            root = part**-0.5 if block.width == 1 else np.linalg.inv(np.linalg.cholesky(part))
            self._roots.append(root)
            self.log_determinant -= 2 * np.log(root.diagonal(axis1=1, axis2=2)).sum()
        self._response = np.zeros((0, self._dense))
        if gram.coupling is not None:
            whitened = self._roots[0] @ (scale * gram.coupling)
            flat = whitened.reshape(-1, self._dense)
            schur -= flat.T @ flat
            #: How the first block's coefficients fall as the dense ones rise.
            self._response = (self._roots[0].mT @ whitened).reshape(-1, self._dense)
        # Without noise, rounding can exceed the prior's precision.
        schur[np.diag_indices(self._dense)] += 1e-13 * scale * gram.dense.diagonal()
        lower = np.linalg.cholesky(schur)
        self._root: Array = lapack.dtrtri(lower.T)[0].T
        self.log_determinant += 2 * np.log(lower.diagonal()).sum()

    def solve(self, vector: Array) -> Array:
        result, dense = np.empty_like(vector), vector[: self._dense]
        for block, root in zip(self._blocks, self._roots, strict=True):
            part = vector[block.place].reshape(block.labels, block.width, 1)
            result[block.place] = (root.mT @ (root @ part)).ravel()
        dense = self._root.T @ (self._root @ (dense - vector[self._first] @ self._response))
        result[: self._dense] = dense
        result[self._first] -= self._response @ dense
        return result

    def variances(self) -> Array:
        """Return the diagonal of H⁻¹."""
        result = np.empty(max([self._dense, *(block.place.stop for block in self._blocks)]))
        result[: self._dense] = np.square(self._root).sum(0)
        for block, root in zip(self._blocks, self._roots, strict=True):
            result[block.place] = np.square(root).sum(1).ravel()
        result[self._first] += np.square(self._response @ self._root.T).sum(1)
        return result

    def draw(self, noise: Array) -> Array:
        """Turn standard normal noise `(size, draws)` into draws."""
        result = np.empty_like(noise)
        result[: self._dense] = self._root.T @ noise[: self._dense]
        for block, root in zip(self._blocks, self._roots, strict=True):
            part = noise[block.place].reshape(block.labels, block.width, -1)
            result[block.place] = (root.mT @ part).reshape(-1, noise.shape[1])
        result[self._first] -= self._response @ result[: self._dense]
        return result

    @property
    def _first(self) -> slice:
        return self._blocks[0].place if self._blocks else slice(0)
