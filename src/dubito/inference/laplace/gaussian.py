"""A Gaussian around one point, in blocks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base.batches import Inputs
from dubito.base.run import Run
from dubito.curvature import linearised
from dubito.curvature.blocks import Block
from dubito.curvature.slopes import Point
from dubito.inference.beliefs import Belief, Outputs
from dubito.inference.draws import Draws
from dubito.network import Network
from dubito.network.replay import Recording

#: Directions are made so many numbers at a time, and kept between calls up to the second size.
_PIECE, _KEPT = 2**24, 2**27


@dataclass
class Memo:
    """Recordings by the identity of their inputs, which are held so that it stays theirs."""

    room: int = _KEPT
    kept: dict[int, tuple[Inputs, list[Recording]]] = field(default_factory=dict)


@dataclass(frozen=True)
class BlockGaussian(Belief):
    """The blocks' values are standard deviations. Draws come in opposite pairs.

    Attributes:
        mode: "exact" and "directions" linearise the network. The first computes each row's
            covariance; the second follows drawn directions. "sampled" runs drawn weights.
        replayed: The share of a pass that comes before the uncertain weights and is run once.
        memo: Shared by the posteriors that are tried on the same rows in tuning.
    """

    kind = "gaussian"
    blocks: Sequence[Block]
    mode: str
    draws: int
    seed: int
    replayed: float = 0.0
    memo: Memo | None = None
    _kept: list[dict[str, Tensor]] = field(default_factory=list, init=False, compare=False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def outputs(self, network: Network, points: Draws, inputs: Inputs) -> Outputs:
        if self.mode == "sampled":
            each = (self._moved(network, points, d, pairs=True) for d in self._directions(network))
            return Outputs(torch.cat([network.outputs(p.weights, p.buffers, inputs) for p in each]))
        point = Point(network, points.weights[0], points.buffers_of(0))
        if not self.replayed or inputs.rows == 0:
            centre = network.outputs(points.weights, points.buffers, inputs)[0]
            return self._linearised(point, inputs, centre)
        parts = [
            self._linearised(replace(point, recording=one), one.inputs, one.outputs)
            for one in self._recordings(point, inputs)
        ]
        return Outputs.join(parts, 1)

    def _recordings(self, point: Point, inputs: Inputs) -> Iterator[Recording]:
        memo = Memo(room=0) if self.memo is None else self.memo
        if id(inputs) in memo.kept:
            yield from memo.kept[id(inputs)][1]
            return
        names, made = [name for block in self.blocks for name in block.names], []
        for rows in point.cuts(inputs, 1 + (1 - self.replayed) * self.draws / 2):
            recording = point.recorded(inputs.take(rows), names)
            memo.room -= recording.elements
            made += [recording] if memo.room >= 0 else []
            yield recording
        if memo.room >= 0:
            memo.kept[id(inputs)] = inputs, made

    def _linearised(self, point: Point, inputs: Inputs, centre: Tensor) -> Outputs:
        centre = centre.to(point.weights.dtype)
        draws = centre.new_empty(self.draws, *centre.shape)
        offsets = draws[: self.draws // 2]
        if not len(centre):
            variance = centre
        elif self.mode == "exact" and inputs.rows:
            variance = self._exactly(point, inputs, offsets.view(len(offsets), len(centre), -1))
        else:
            variance = self._along_directions(point, inputs, offsets)
        torch.sub(centre, offsets, out=draws[len(offsets) :])
        offsets += centre
        return Outputs(draws, torch.stack([centre, variance.view_as(centre)], dim=-1)[None])

    def sample(self, network: Network, points: Draws, count: int, seed: int) -> Draws:
        seeds = Run(seed).seeds("sample", count)
        return Draws.join([self._moved(network, points, self._drawn(network, [s])) for s in seeds])

    def coherent(self) -> Belief:
        return replace(self, mode="directions") if self.mode == "exact" else self

    def fixed_noise(self, outputs: int) -> Tensor:
        """`(pairs, outputs)`, with exactly the right covariance where there are enough."""
        generator, pairs = torch.Generator().manual_seed(self.seed), self.draws // 2
        noise = torch.randn(pairs, outputs, generator=generator, dtype=torch.float64)
        return math.sqrt(pairs) * torch.linalg.qr(noise).Q if pairs >= outputs else noise

    def _exactly(self, point: Point, inputs: Inputs, offsets: Tensor) -> Tensor:
        outputs = offsets.shape[2]
        covariance = linearised.covariance(point, self.blocks, inputs, outputs)
        values, vectors = torch.linalg.eigh(covariance.nan_to_num())
        # The symmetric root, which unlike the eigenvectors does not jump with rounding.
        root = vectors * values.clamp_min(0).sqrt()[:, None] @ vectors.mT
        offsets.copy_((root @ self.fixed_noise(outputs).T.to(root.device)).permute(2, 0, 1))
        return covariance.diagonal(dim1=1, dim2=2).to(offsets.dtype)

    def _along_directions(self, point: Point, inputs: Inputs, offsets: Tensor) -> Tensor:
        done, variance = 0, torch.zeros_like(offsets[0])
        for directions in self._directions(point.network):
            count = len(next(iter(directions.values())))
            for rows in point.cuts(inputs, count):
                slopes = linearised.slopes_along(point, inputs.take(rows), directions)
                offsets[done : done + count, rows] = slopes
                variance[rows] += slopes.square().sum(0) / len(offsets)
            done += count
        return variance

    def _directions(self, network: Network) -> Iterator[dict[str, Tensor]]:
        if self._kept:
            yield from self._kept
            return
        size, made = sum(block.values.numel() for block in self.blocks), []
        seeds, step = Run(self.seed).seeds("direction", self.draws // 2), max(1, _PIECE // size)
        for start in range(0, len(seeds), step):
            directions = self._drawn(network, seeds[start : start + step])
            made += [directions] if size * len(seeds) <= _KEPT else []
            yield directions
        self._kept[:] = made

    @torch.inference_mode(False)
    def _drawn(self, network: Network, seeds: Sequence[int]) -> dict[str, Tensor]:
        """On the CPU and in float32, so that they are the same for any device and type."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        directions: dict[str, Tensor] = {}
        for block in self.blocks:
            noise = [
                torch.randn(block.values.shape, generator=g, dtype=torch.float32)
                for g in generators
            ]
            scaled = torch.stack(noise).to(block.values).mul_(block.values)
            directions |= block.out_of_basis(scaled, network.layout.shapes)
        for name, (row, _) in network.layout.padding_rows.items():
            if name in directions:
                directions[name][:, row] = 0
        return directions

    def _moved(
        self, network: Network, points: Draws, directions: Mapping[str, Tensor], pairs: bool = False
    ) -> Draws:
        signed = {n: torch.cat([d, -d]) if pairs else d for n, d in directions.items()}
        moved = points[torch.zeros(len(next(iter(signed.values()))), dtype=torch.long)]
        for name, offsets in signed.items():
            moved.weights[:, network.layout.slices[name]] += offsets.reshape(len(offsets), -1)
        return moved

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        blocks = [{"names": block.names, "layer": block.layer} for block in self.blocks]
        tensors = {
            f"{index}/{part}": tensor
            for index, block in enumerate(self.blocks)
            for part in ("values", "left", "right")
            if (tensor := getattr(block, part)) is not None
        }
        return {
            "blocks": blocks,
            "mode": self.mode,
            "draws": self.draws,
            "seed": self.seed,
            "replayed": self.replayed,
        }, tensors

    @classmethod
    def restore(cls, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        blocks = [
            Block(
                tuple(one["names"]),
                tensors[f"{i}/values"],
                tensors.get(f"{i}/left"),
                tensors.get(f"{i}/right"),
                one["layer"],
            )
            for i, one in enumerate(header["blocks"])
        ]
        return cls(blocks, header["mode"], header["draws"], header["seed"], header["replayed"])
