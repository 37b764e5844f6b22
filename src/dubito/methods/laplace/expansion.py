"""This module gives a network's curvature and linearisation, for any weights or a plain head."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.curvature import linearised
from dubito.curvature.estimation import CurvatureEstimator, CurvatureRequest
from dubito.curvature.heads import Head, HeadEstimator
from dubito.curvature.jacobians import LinearisationPoint
from dubito.data import Batch
from dubito.inference import Problem
from dubito.network import trials
from dubito.network.observation import Observation, observe
from dubito.runtime import Run

#: Curvature is gathered in chunks of up to so many rows and activations: speed against memory.
_CHUNK_ROWS, _CHUNK_ACTIVATIONS = 1024, 2**22
#: A head's pass keeps no graph, and its outputs alone are copied, so its chunks can be larger.
_HEAD_CHUNK_OUTPUTS = 2**23

AnyEstimator = CurvatureEstimator | HeadEstimator


class Linearised(NamedTuple):
    """These are some rows under the linearised network, whose outputs are centre + J δ.

    Attributes:
        jvp: Takes δ by parameter name, with a first axis of length 1, and returns J δ.
        vjp: Takes a gradient at the outputs, and returns that of each parameter.
        elements: How many numbers it keeps alive.
    """

    batch: Batch
    centre: Tensor
    jvp: Callable[[Mapping[str, Tensor]], Tensor]
    vjp: Callable[[Tensor], Mapping[str, Tensor]]
    elements: int
    observation: Observation | None = None


class Expansion:
    """An expansion is a problem's network near its trained weights.

    Attributes:
        head: The plain head that holds all the uncertain weights, if closed forms are to be used.
        replayed: The share of a pass that comes before the uncertain weights, if that is most.
    """

    def __init__(self, problem: Problem, request: CurvatureRequest, head: Head | None) -> None:
        self.problem, self.request, self.head = problem, request, head
        start, first = problem.starts, problem.data.first()
        self.point = LinearisationPoint(problem.network, start.weights[0], start.buffers_of(0))
        if problem.data.processes.is_distributed:  # All must come to the same blocks.
            first = problem.sample[0].take(slice(32) if first.divisible else slice(None))
        self._first, self.replayed = first, 0.0
        if head is None:
            share = self.point.replayed_share(trials.few_rows(first.inputs), request.names)
            self.replayed = share if share > 0.5 else 0.0

    def estimator(self) -> AnyEstimator:
        if self.head is not None:
            return HeadEstimator(self.head, self.request.likelihood, self.request.log_noise)
        return CurvatureEstimator(self.point, self.request, self._first)

    def moved(self, steps: Mapping[str, Tensor]) -> "Expansion":
        """Return the expansion at θ₀ + steps."""
        other, weights = copy.copy(self), self.point.weights.clone()
        for name, step in steps.items():
            weights[self.problem.network.layout.slices[name]] += step.flatten()
        other.point = replace(self.point, weights=weights)
        return other

    def batches(
        self, *, keeps_batches: bool = False, share: float = 1, run: Run | None = None
    ) -> Iterable[Batch]:
        """Return one pass over the data or a random share of them, in chunks that suit the work."""
        network, data, first = self.problem.network, self.problem.data, self._first
        if self.head is not None:
            rows = _HEAD_CHUNK_OUTPUTS * first.rows // max(1, network.output_size(first.inputs))
        else:
            rows = _CHUNK_ACTIVATIONS * first.rows // network.activations(first.inputs)
        rows = max(1, min(_CHUNK_ROWS, rows))
        if share < 1 and run is not None:
            chunks = data.thinned(share, torch.Generator().manual_seed(run.child("rows").seed))
        elif self.head is None and (keeps_batches or rows <= first.rows):
            return data
        else:
            chunks = data.chunks(rows)
        return (piece for chunk in chunks for piece in chunk.split(rows)) if self.head else chunks

    def observed(self, batch: Batch) -> Observation:
        point, path = self.point, self.head.path if self.head else None
        return observe(point.network, point.weights, point.buffers, batch.inputs, (), path)

    def linearised(self) -> Iterator[Linearised]:
        """Yield one pass over the data."""
        for batch in self.batches():
            if self.head is not None:
                yield self._of_head(self.head, batch)
                continue
            cuts = self.point.cuts(batch.inputs, 2) if batch.divisible else [slice(None)]
            yield from (self._of_network(batch.take(rows)) for rows in cuts)

    def _of_head(self, head: Head, batch: Batch) -> Linearised:
        observation, shapes = self.observed(batch), self.problem.network.layout.shapes
        features, centre = head.features(observation), observation.outputs

        def jvp(steps: Mapping[str, Tensor]) -> Tensor:
            return (features @ head.matrices(steps)[0].T).view(centre.shape)

        def vjp(gradient: Tensor) -> dict[str, Tensor]:
            matrix = gradient.to(features).reshape(len(features), -1).T @ features
            widths = [shapes[name].numel() // len(matrix) for name in head.parameters]
            return dict(zip(head.parameters, matrix.split(widths, dim=1), strict=True))

        return Linearised(
            batch, centre, jvp, vjp, 2 * features.numel() + centre.numel(), observation
        )

    def _of_network(self, batch: Batch) -> Linearised:
        point, inputs, names = self.point, batch.inputs, self.request.names
        if self.replayed:
            point = replace(point, recording=point.recorded(inputs, names))
        with torch.no_grad(), point.with_parameters({}):
            centre = point.run(inputs)
        elements = inputs.elements + (
            point.recording.elements if point.recording else centre.numel()
        )
        vjp = functools.partial(linearised.vjp, point, inputs, names)
        return Linearised(
            batch, centre, lambda step: linearised.jvp(point, inputs, step)[0], vjp, elements
        )
