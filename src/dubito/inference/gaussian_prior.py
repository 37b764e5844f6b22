"""A Gaussian posterior becomes the prior of a later fit, with all its correlations.

Bayes' rule gives p(θ | old, new) ∝ p(new | θ) p(θ | old). With a Gaussian in the place of the last
factor, this is online Laplace (Ritter et al. 2018, https://arxiv.org/abs/1805.07810), or
variational continual learning (Nguyen et al. 2018, https://arxiv.org/abs/1710.10628).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from dubito.curvature.blocks import CurvatureBlock, RelativeBlock
from dubito.posterior.familiarity import Familiarity
from dubito.priors import Normal, Prior
from dubito.storage.codec import Custom


@dataclass(frozen=True, eq=False, repr=False)
class GaussianPrior(Prior):
    """This prior is N(mean, P⁻¹) over named tensors, which lie one after another in a flat vector.

    Attributes:
        blocks: The precision P, each block in orthogonal bases.
        method: What fitted the earlier posterior.
        log_noise: Its inferred noise levels, if it had any.
        observations: The number of targets behind those.
        familiarity: What its rows looked like.
    """

    shapes: Mapping[str, torch.Size]
    mean: Tensor
    blocks: Sequence[CurvatureBlock]
    method: Any = None
    log_noise: Tensor | None = None
    observations: int = 0
    familiarity: Familiarity | None = None

    has_tensors = True

    def __repr__(self) -> str:
        return f"an earlier posterior over {len(self.mean):,} weights"

    def stored(self) -> Custom:
        """Return only a description, since predicting needs no prior."""
        return Custom(repr(self))

    @classmethod
    def of_normals(cls, priors: Mapping[str, Normal], like: Mapping[str, Tensor]) -> Self:
        """Return independent normal priors on tensors like these as one Gaussian."""

        def flat(name: str, setting: str) -> Tensor:
            dtype = torch.promote_types(like[name].dtype, torch.float32)
            values = torch.as_tensor(getattr(priors[name], setting), dtype=dtype)
            return values.to(like[name].device).expand(like[name].shape).flatten()

        blocks = [CurvatureBlock((name,), flat(name, "precision")[None]) for name in like]
        mean = torch.cat([flat(name, "mean") for name in like])
        return cls({name: tensor.shape for name, tensor in like.items()}, mean, blocks)

    @property
    def is_diagonal(self) -> bool:
        return all(block.left is None and block.right is None for block in self.blocks)

    @property
    def is_dense(self) -> bool:
        """Tell whether it has correlations that no Kronecker block of one layer could hold."""
        rows = (b for b in self.blocks if len(b.values) == 1 and b.left is None and b.layer is None)
        return any(block.right is not None for block in rows)

    @cached_property
    def precision(self) -> Tensor:
        """Return the diagonal of P, `(D,)`."""
        parts: dict[str, Tensor] = {}
        for block in self.blocks:
            diagonal = replace(block, left=None, right=None)
            parts |= diagonal.out_of_basis(block.diagonal_in(None, None)[None], self.shapes)
        return self._flat(parts)[0]

    def named(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return vectors `(count, D)` as stacks of the tensors."""
        parts = vectors.split([shape.numel() for shape in self.shapes.values()], dim=1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(len(vectors), *shape) for (name, shape), part in pairs}

    def log_prob(self, weights: Tensor) -> Tensor:
        """Return a term for each of the blocks' own coordinates. Only their sum has a meaning."""
        offsets, terms = self.named(weights - self.mean), []
        for block in self.blocks:
            squares = block.into_basis(block.as_matrices(offsets).to(block.values)).square()
            terms.append(((block.values / (2 * math.pi)).log() - block.values * squares) / 2)
        return torch.cat([term.flatten(1) for term in terms], dim=1)

    def draws(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise `(count, D)` into draws."""
        stacks, parts = self.named(noise.to(self.mean)), dict[str, Tensor]()
        for block in self.blocks:
            parts |= block.out_of_basis(
                block.as_matrices(stacks) * block.values.rsqrt(), self.shapes
            )
        return self.mean + self._flat(parts)

    def times(self, offsets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Multiply stacks of the tensors by P, in their own type. Any that are missing are 0."""
        products, like = dict[str, Tensor](), next(iter(offsets.values()))
        for block in (block for block in self.blocks if offsets.keys() & set(block.names)):
            missing = (name for name in block.names if name not in offsets)
            zeros = {name: like.new_zeros(len(like), *self.shapes[name]) for name in missing}
            matrices = block.as_matrices({**offsets, **zeros})
            block = block.to(matrices.dtype)
            products |= block.out_of_basis(block.into_basis(matrices) * block.values, self.shapes)
        return products

    def joined(self, curvature: Sequence[CurvatureBlock]) -> list[CurvatureBlock]:
        """Return the curvature H relative to P, in bases that suit their sum.

        That is exact for a dense block and for a layer with one output. A sum of Kronecker products
        is no such product, so other layers keep its diagonal in the eigenbases of its two partial
        traces, as in EKFAC (George et al. 2018, https://arxiv.org/abs/1806.03884).
        """
        blocks = [
            self._exactly(block)
            if len(block.values) == 1 and block.right is not None
            else self._in_common_bases(block)
            for block in curvature
        ]
        ours = sum(block.values.double().log().sum().item() for block in self.blocks)
        return [replace(blocks[0], log_determinant=blocks[0].log_determinant - ours), *blocks[1:]]

    def _exactly(self, block: CurvatureBlock) -> RelativeBlock:
        """Solve H v = λ P v, so that P is the identity in the basis of the v."""
        assert block.right is not None
        plain, size = replace(block, left=None, right=None), block.values.numel()
        identity = torch.eye(size, dtype=torch.float64, device=self.mean.device)
        units = plain.out_of_basis(identity[:, None], self.shapes)
        root = torch.linalg.cholesky(plain.as_matrices(self.times(units))[:, 0])
        half = block.right.double() * block.values.double().sqrt()
        half = torch.linalg.solve_triangular(root, half, upper=False)
        values, vectors = torch.linalg.eigh(half @ half.T)
        right = torch.linalg.solve_triangular(root.T, vectors, upper=True).to(block.values)
        values, volume = values.clamp_min(0).to(block.values)[None], 2 * root.diagonal().log().sum()
        bases = block.left, right.contiguous()
        return RelativeBlock(block.names, values, *bases, block.layer, 1.0, volume.item())

    def _in_common_bases(self, block: CurvatureBlock) -> RelativeBlock:
        form = block.names, block.values.shape
        ours = next((b for b in self.blocks if (b.names, b.values.shape) == form), None)
        if ours is None:
            ours = CurvatureBlock(
                block.names, block.as_matrices(self.named(self.precision[None]))[0]
            )
        left, right = (
            None
            if basis is None
            else torch.linalg.eigh(block.partial_trace(side) + ours.partial_trace(side))[1]
            .to(block.values)
            .contiguous()
            for side, basis in enumerate((block.left, block.right))
        )
        prior = ours.diagonal_in(left, right)
        values, volume = block.diagonal_in(left, right) / prior, prior.double().log().sum().item()
        return RelativeBlock(block.names, values, left, right, block.layer, prior, volume)

    def _flat(self, stacks: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([stacks[name].reshape(len(stacks[name]), -1) for name in self.shapes], 1)
