"""This module estimates the summed NLL's curvature, as blocks that cover chosen parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dubito.curvature import fisher, kronecker
from dubito.curvature.blocks import CurvatureBlock
from dubito.curvature.jacobians import (
    Layer,
    LayerGradients,
    LinearisationPoint,
    PlainWeightNorm,
    keep_rows_apart,
    plain_kernels,
)
from dubito.data import Batch, Inputs, ProcessGroup
from dubito.likelihoods import Likelihood, log_likelihood

Structure = Literal["kfac", "diag", "full"]
CurvatureKind = Literal["ggn", "hessian", "empirical"]

#: Beyond so many single-row passes, or passes times weights, a noisy diagonal saves time.
_MAX_PASSES, _MAX_PASS_WORK = 8000, 2 * 10**9
#: Sampled columns in all, and at most for a row. Each lowers the noise and costs a backward pass.
_SKETCH_COLUMNS, _MAX_SKETCHES = 4096, 16
#: Sums are in float64, lest small batches round away, up to a size at which memory matters more.
_MAX_DOUBLE_ELEMENTS = 2**20
#: A row's number goes through the backward pass, where one rounding may move it by this much.
_MARK_MARGIN = 1 / 8


@dataclass(frozen=True)
class CurvatureRequest:
    """A request says which curvature is wanted, and of which parameters.

    Attributes:
        groups: The parameters, those of one layer together if they may share a block.
    """

    structure: Structure
    kind: CurvatureKind
    groups: Sequence[Sequence[str]]
    likelihood: Likelihood
    log_noise: Tensor
    rows: int

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


class CurvatureEstimator:
    """An estimator sums curvature over batches: `add` every batch, then ask for `blocks`.

    Attributes:
        sampled: Whether labels, in effect, are sampled.
        noisy_diagonal: Whether the diagonal outside linear and convolutional layers is estimated
            by sampling.
    """

    def __init__(self, point: LinearisationPoint, request: CurvatureRequest, first: Batch) -> None:
        self._point, self._request = point, request
        is_hessian, is_empirical = request.kind == "hessian", request.kind == "empirical"
        self._columns_of = fisher.empirical_columns if is_empirical else fisher.ggn_columns
        outputs = point.network.call(point.weights, point.buffers, first.inputs).detach()
        with torch.enable_grad():
            outputs.requires_grad_()
            columns, exact = self._columns_of(request.likelihood, outputs, first, request.log_noise)
        self.sampled = not is_hessian and (not exact or columns.shape[1] > fisher.FEW_OUTPUTS)
        self._count = columns.shape[1]
        if self.sampled:
            self._count = min(_MAX_SKETCHES, max(1, _SKETCH_COLUMNS // request.rows))

        layers = {} if is_hessian else point.layers(first.inputs, request.groups)
        if request.structure == "full" and not first.divisible:
            layers = {}
        is_kfac = request.structure == "kfac"
        self._layers = {
            layer: use.by_rows for layer, use in layers.items() if use.by_rows or is_kfac
        }
        self._shared = {layer for layer, use in layers.items() if use.is_shared}
        covered = {name for layer in self._layers for name in layer.names}
        self._other_names = [name for name in request.names if name not in covered]
        passes = request.rows * self._count
        affordable = passes <= _MAX_PASSES and passes * point.network.layout.size <= _MAX_PASS_WORK
        needs_diagonal = bool(self._other_names) and request.structure != "full" and not is_hessian
        self.noisy_diagonal = needs_diagonal and not (affordable and first.divisible)
        self._has_rows = first.divisible
        self._marks_rows = is_kfac and self._has_rows and not all(self._layers.values())
        self._sums: dict[Any, Tensor] = {}

    @property
    def is_finite(self) -> bool:
        return all(total.sum().isfinite() for total in self._sums.values())

    def add(self, batch: Batch) -> Tensor:
        """Add a batch's curvature to the sums, and return the model's outputs on it."""
        self._outputs: list[Tensor] = []
        shapes, request = self._point.network.layout.shapes, self._request
        sizes = [sum(shapes[name].numel() for name in group) for group in request.groups]
        extra = {"kfac": 0, "diag": max(sizes), "full": sum(sizes)}[request.structure]
        add_rows = self._add_hessian if request.kind == "hessian" else self._add_products
        cuts = [slice(None)]
        if batch.divisible:
            cuts = self._point.cuts(batch.inputs, self._count, extra)
        if self._marks_rows:
            most = max(1, int(_MARK_MARGIN / self._point.network.rounding))
            if min(batch.rows, cuts[0].stop or batch.rows) > most:
                cuts = [slice(start, start + most) for start in range(0, batch.rows, most)]
        for rows in cuts:
            add_rows(batch.take(rows))
        if sum(map(len, self._outputs)) == batch.rows:
            return torch.cat(self._outputs)
        with torch.no_grad():
            return self._point.network.call(self._point.weights, self._point.buffers, batch.inputs)

    def share(self, processes: ProcessGroup) -> None:
        """Add the sums of the other processes."""
        self._sums = {key: processes.all_reduce(total) for key, total in self._sums.items()}

    def blocks(self) -> list[CurvatureBlock]:
        """Return the curvature of all batches added so far."""
        dtype, shapes = self._point.weights.dtype, self._point.network.layout.shapes
        if self._request.structure == "full":
            return [self._dense_block()]
        blocks = []
        for layer, by_rows in self._layers.items():
            path = layer.path if by_rows else None
            if self._request.structure == "diag":
                blocks.append(CurvatureBlock(layer.names, self._sums[layer].to(dtype), layer=path))
                continue
            sums = {key[1]: t for key, t in self._sums.items() if key[0] is layer}
            blocks.append(CurvatureBlock(layer.names, *kronecker.factorised(sums, dtype), path))
        for name in self._other_names:
            diagonal = self._sums[name].to(dtype).reshape(1, shapes[name].numel())
            blocks.append(CurvatureBlock((name,), diagonal))
        return blocks

    def _accumulate(self, key: object, term: Tensor) -> None:
        term = term.double() if term.numel() < _MAX_DOUBLE_ELEMENTS else term
        self._sums[key] = term if key not in self._sums else self._sums[key].add_(term)

    def _columns(self, outputs: Tensor, batch: Batch) -> Tensor:
        outputs = outputs.to(self._point.weights.dtype)
        columns, _ = self._columns_of(
            self._request.likelihood, outputs, batch, self._request.log_noise
        )
        return fisher.sketched(columns, self._count) if self.sampled else columns

    def _add_products(self, batch: Batch) -> None:
        """Add the outer products of the columns' gradients, in the requested structure."""
        marks_rows = self._marks_rows

        def with_signs(outputs: Tensor) -> Tensor:
            self._outputs.append(outputs.detach())
            # With a random sign on each row, the square of a sum estimates the sum of squares.
            columns = self._columns(outputs, batch)
            columns = columns * fisher.signs(columns) if self.noisy_diagonal else columns
            if not marks_rows:
                return columns
            marks = torch.arange(1, len(columns) + 1).to(columns)
            return torch.cat([columns, (marks * columns.sum(1))[:, None]], dim=1)

        def of_row(outputs: Tensor, rows: slice) -> Tensor:
            return self._columns(outputs, batch.take(rows))

        if self._request.structure == "full":
            # If columns are random, one pass cannot supply some parameters and another the rest.
            layers, names = [] if self._other_names else list(self._layers), self._request.names
            jacobian = dense_jacobian(self._point, batch.inputs, names, layers, with_signs, of_row)
            jacobian = jacobian.flatten(0, 1)
            self._accumulate("dense", jacobian.double().T @ jacobian.double())
            return
        summed = self._other_names if self.noisy_diagonal else ()
        signals, totals = self._point.layer_gradients(
            batch.inputs, list(self._layers), with_signs, summed
        )
        is_diagonal = self._request.structure == "diag"
        if is_diagonal and not keep_rows_apart(signals.values(), batch.inputs):
            self._outputs.pop()
            for row in range(batch.rows):
                self._add_products(batch.take(slice(row, row + 1)))
            return
        for layer, pair in signals.items():
            if marks_rows and not (self._layers[layer] and len(pair.inputs) == batch.rows):
                pair = kronecker.by_row(pair, batch.rows)
            elif marks_rows:
                pair = pair._replace(cotangents=pair.cotangents[:, :-1])
            self._add_layer(layer, pair)
        totals = {name: total[: len(total) - marks_rows] for name, total in totals.items()}
        to_square: Iterable[Mapping[str, Tensor]] = [totals]
        if self._other_names and not self.noisy_diagonal:
            to_square = self._point.row_by_row(batch.inputs, self._other_names, of_row)
        for gradients in to_square:
            for name, gradient in gradients.items():
                self._accumulate(name, gradient.square().sum(0))

    def _add_layer(self, layer: Layer, signals: LayerGradients) -> None:
        if self._request.structure == "kfac":
            terms = kronecker.moments(signals, is_shared=layer in self._shared and self._has_rows)
            for name, term in terms.items():
                self._accumulate((layer, name), term)
        elif signals.inputs.shape[1] == 1:
            squares = signals.cotangents[:, :, 0].square().sum(1)
            self._accumulate(layer, squares.T @ signals.inputs[:, 0].square())
        else:
            self._accumulate(layer, signals.gradients().square().sum((0, 1)))

    @torch.enable_grad()
    def _add_hessian(self, batch: Batch) -> None:
        """Add the exact Hessian or its diagonal, by one backward pass for each weight."""
        point, request = self._point, self._request
        parameters = point.parameters(request.names)
        sizes = [p.numel() for p in parameters.values()]
        flat = torch.cat([p.flatten() for p in parameters.values()]).detach().requires_grad_()
        parts = zip(parameters.items(), flat.split(sizes), strict=True)
        views = {name: part.view_as(p) for (name, p), part in parts}
        with plain_kernels(), point.with_parameters(views):
            with PlainWeightNorm():
                outputs = point.network.run(batch.inputs)[None]
            nll = -log_likelihood(request.likelihood, outputs, batch, request.log_noise).sum()
            (gradient,) = torch.autograd.grad(nll, flat, create_graph=True)
            rows = (torch.autograd.grad(entry, flat, retain_graph=True)[0] for entry in gradient)
            if request.structure == "full":
                self._accumulate("dense", torch.stack(list(rows)))
                return
            diagonal = torch.stack([row[i].clone() for i, row in enumerate(rows)])
        for name, part in zip(parameters, diagonal.split(sizes), strict=True):
            self._accumulate(name, part)

    def _dense_block(self) -> CurvatureBlock:
        request, dtype = self._request, self._point.weights.dtype
        values, vectors = torch.linalg.eigh(self._sums["dense"].double())
        values = values if request.kind == "hessian" else values.clamp_min(0)
        basis = vectors.to(dtype).contiguous()
        return CurvatureBlock(tuple(request.names), values[None].to(dtype), right=basis)


def dense_jacobian(
    point: LinearisationPoint,
    inputs: Inputs,
    names: Sequence[str],
    layers: Sequence[Layer],
    of_batch: Callable[[Tensor], Tensor],
    of_row: Callable[[Tensor, slice], Tensor],
) -> Tensor:
    """Return the Jacobian `(rows, K, weights)`, from the layers' signals or else row by row."""
    shapes = point.network.layout.shapes
    signals = point.layer_gradients(inputs, layers, of_batch)[0] if layers else {}
    if not layers or len(signals) < len(layers) or not keep_rows_apart(signals.values(), inputs):
        rows = point.row_by_row(inputs, names, of_row)
        return torch.stack([torch.cat(list(row.values()), dim=1) for row in rows])
    parts: dict[str, Tensor] = {}
    for layer, pair in signals.items():
        widths = [shapes[name].numel() // pair.cotangents.shape[-1] for name in layer.names]
        parts.update(zip(layer.names, pair.gradients().split(widths, dim=-1), strict=True))
    return torch.cat([parts[name].flatten(2) for name in names], dim=2)
