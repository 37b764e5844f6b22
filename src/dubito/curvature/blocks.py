"""This module stores curvature block by block, each in its eigenbasis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubito.registry import Registered


@dataclass(frozen=True)
class CurvatureBlock(Registered):
    """A block holds a symmetric matrix over some parameters, in its eigenbasis.

    The parameters, each reshaped to as many rows as `values` has, side by side form a matrix W.
    In the block's own coordinates W is leftᵀ W right, and there `values` is the diagonal. So a
    Kronecker block has both bases, a dense one has one row and only `right`, and a diagonal one
    has neither.

    Attributes:
        layer: The layer whose inputs and output gradients give those of the parameters, if any.
    """

    names: tuple[str, ...]
    values: Tensor
    left: Tensor | None = None
    right: Tensor | None = None
    layer: str | None = None

    def as_matrices(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """Lay named stacks `(count, ...)` side by side, as matrices `(count, rows, columns)`."""
        parts = [parameters[name] for name in self.names]
        return torch.cat([part.reshape(len(part), len(self.values), -1) for part in parts], dim=2)

    def into_basis(self, matrices: Tensor) -> Tensor:
        """Turn matrices `(..., rows, columns)` into the block's coordinates."""
        matrices = matrices if self.right is None else matrices @ self.right
        return matrices if self.left is None else self.left.T @ matrices

    def out_of_basis(self, matrices: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """Turn matrices `(count, rows, columns)` in the block's coordinates into parameters."""
        matrices = matrices if self.right is None else matrices @ self.right.T
        matrices = matrices if self.left is None else self.left @ matrices
        widths = [shapes[name].numel() // len(self.values) for name in self.names]
        parts = zip(self.names, matrices.split(widths, dim=-1), strict=True)
        return {name: part.contiguous().view(-1, *shapes[name]) for name, part in parts}

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> Self:
        values, left, right = (
            tensor if tensor is None else tensor.to(device, dtype)
            for tensor in (self.values, self.left, self.right)
        )
        return replace(self, values=values, left=left, right=right)  # type: ignore[arg-type]

    def partial_trace(self, side: int) -> Tensor:
        """Return the matrix summed over the other side, in float64: 0 is the left, 1 the right."""
        sums, basis = self.values.double().sum(1 - side), (self.left, self.right)[side]
        return sums.diag() if basis is None else basis.double() * sums @ basis.double().T

    def diagonal_in(self, left: Tensor | None, right: Tensor | None) -> Tensor:
        """Return the matrix's diagonal in other orthogonal bases. None is the standard one."""
        values = self.values
        for ours, theirs in ((self.left, left), (self.right, right)):
            if ours is not None:
                values = (ours if theirs is None else theirs.T @ ours).square() @ values
            elif theirs is not None:
                values = theirs.T.square() @ values
            values = values.T
        return values.contiguous()


@dataclass(frozen=True)
class RelativeBlock(CurvatureBlock):
    """This block's values are a curvature's diagonal over that of a prior's precision.

    Attributes:
        prior: The prior's diagonal.
        log_determinant: Summed over all blocks, what those diagonals add to the prior's own.
    """

    prior: Tensor | float = 1.0
    log_determinant: float = 0.0


def diagonalised(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return a symmetric matrix's eigenvalues and eigenvectors, from its lower triangle.

    A vector stands for a diagonal matrix. The solver works in float64, since collinear float32
    inputs give factors too singular for float32's.
    """
    if matrix.ndim == 1:
        return matrix.to(dtype), None
    # An input or a unit that is always 0 is an eigenvector already, and the cost is cubic.
    live = matrix.diagonal().nonzero()[:, 0]
    values = matrix.new_zeros(len(matrix), dtype=torch.float64)
    vectors = torch.eye(len(matrix), dtype=torch.float64, device=matrix.device)
    values[live], vectors[live[:, None], live] = torch.linalg.eigh(matrix[live][:, live].double())
    # Contiguous as in a file, since the order in memory changes how products round.
    return values.to(dtype), vectors.to(dtype).contiguous()
