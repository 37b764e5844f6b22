"""This module finds the evidence at the mode of the linearised model.

Laplace's formula holds only at a mode, and training stops wherever it stops. The linearised model
has one that is cheap to find (Antorán et al. 2022, https://arxiv.org/abs/2206.08900).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.curvature.blocks import CurvatureBlock
from dubito.curvature.heads import HeadEstimator
from dubito.likelihoods import Gaussian, log_likelihood
from dubito.methods.laplace.approximation import LaplaceApproximation, fit_statistics
from dubito.methods.laplace.evidence import Evidence, Hyperparameters
from dubito.methods.laplace.expansion import Linearised
from dubito.posterior.estimates import LazyEstimates
from dubito.predictive import Predictive
from dubito.runtime import locks, seeded
from dubito.runtime.precision import full_float32, without_autocast

#: Each round makes steps of L-BFGS, and then renews the curvature and the prior. The first rounds
#: make few, since their prior will not last, and each later one more, up to a cap.
_MAX_ROUNDS, _STEPS, _MAX_STEPS = 20, 15, 60
#: The search ends when a round changes the log evidence by less than so many nats, or this share.
_NATS, _SHARE = 0.01, 1e-4
#: A search usually costs so many forward passes. A file waits for one of up to so many products.
_TYPICAL_PASSES, _AFFORDABLE = 500, 5e11
#: A step of L-BFGS takes as long for each weight as so many multiplications in a matrix product.
_STEP_COST = 1000
#: The linearised rows are kept between steps up to so many numbers, trading memory for time.
_KEPT_ELEMENTS = 2**27

_Steps = dict[str, Tensor]


def estimates(
    approximation: LaplaceApproximation, used: Hyperparameters, *, per_layer: bool, seed: int
) -> LazyEstimates:
    """Return the evidence under the best prior and under the one `used`, to be found on demand."""
    problem, outputs = approximation.problem, approximation.example_outputs
    predictive = Predictive(outputs, problem.likelihood, problem.starts.log_noise)
    classes = predictive.per_draw().shape[-1] if predictive.is_classes else 0

    def at_best_prior() -> dict[str, float]:
        def tuned(evidence: Evidence) -> Hyperparameters:
            return approximation.by_evidence(per_layer, evidence)

        evidence, best = ModeSearch(approximation, seed).run(tuned)
        total = evidence.log_evidence(best)
        values = {"log_evidence": total, "log_occam_factor": evidence.log_occam_factor(best)}
        if classes:
            values["log_ratio_to_null"] = total + evidence.elements * math.log(classes)
        return values

    def at_used_prior() -> dict[str, float]:
        evidence, _ = ModeSearch(approximation, seed).run(lambda _: used)
        return {"log_evidence_at_prior": evidence.log_evidence(used)}

    names = ["log_evidence", "log_occam_factor"] + ["log_ratio_to_null"] * bool(classes)
    groups: Any = [(names, at_best_prior), (["log_evidence_at_prior"], at_used_prior)]
    return LazyEstimates(groups, is_affordable=_cost(approximation) <= _AFFORDABLE)


def _cost(approximation: LaplaceApproximation) -> float:
    """Count the multiplications of a search."""
    problem, expansion = approximation.problem, approximation.expansion
    batch, network = problem.sample[0], problem.network
    one_pass = network.operations(batch.inputs) * problem.rows / batch.rows
    steps = _TYPICAL_PASSES * _STEP_COST * sum(b.values.numel() for b in approximation.blocks)
    if expansion.head is None:
        return steps + one_pass * (_MAX_ROUNDS + _TYPICAL_PASSES * (1 - expansion.replayed))
    outputs = network.output_size(batch.inputs) * problem.rows / batch.rows
    return (
        steps + 2 * one_pass + _TYPICAL_PASSES * outputs * approximation.blocks[0].values.shape[1]
    )


class ModeSearch:
    """A search alternates between the linearised model's mode and the prior that suits it."""

    def __init__(self, approximation: LaplaceApproximation, seed: int) -> None:
        self._approximation, self._seed = approximation, seed
        self._problem, self._expansion = approximation.problem, approximation.expansion
        self._kept: list[Linearised] = []

    def run(self, tuned: Callable[[Evidence], Hyperparameters]) -> tuple[Evidence, Hyperparameters]:
        """Return the evidence at the mode, and the hyperparameters that `tuned` gives there."""
        device = self._problem.network.placement.device
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            seeded(self._seed, device),
            locks.modules(),
            without_autocast(device),
            full_float32(device),
        ):
            blocks: Sequence[CurvatureBlock] = self._approximation.blocks
            evidence = self._approximation.evidence
            steps = self._no_steps()
            hyperparameters, previous = tuned(evidence), -math.inf
            for index in range(_MAX_ROUNDS):
                count = min(_MAX_STEPS, _STEPS * (index + 1))
                steps = self._towards_mode(steps, blocks, hyperparameters, count)
                blocks, evidence = self._expanded(steps, blocks)
                value = evidence.log_evidence(hyperparameters := tuned(evidence))
                if abs(value - previous) < max(_NATS, _SHARE * abs(value)):
                    break
                previous = value
        return evidence, hyperparameters

    def _rows(self) -> Iterable[Linearised]:
        if self._kept:
            yield from self._kept
            return
        room, pieces = _KEPT_ELEMENTS, list[Linearised]()
        for piece in self._expansion.linearised():
            room -= piece.elements
            pieces = [*pieces, piece] if room >= 0 else []
            yield piece
        self._kept = pieces

    def _outputs(self, steps: _Steps) -> Iterable[tuple[Linearised, Tensor]]:
        """Yield the rows, each piece with its outputs at θ₀ + steps in float64."""
        return ((piece, piece.centre.double() + piece.jvp(steps)) for piece in self._rows())

    def _no_steps(self) -> _Steps:
        point = self._expansion.point
        parameters = point.parameters(self._expansion.request.names)
        return {name: point.weights.new_zeros(1, *p.shape) for name, p in parameters.items()}

    def _expanded(
        self, steps: _Steps, blocks: Sequence[CurvatureBlock]
    ) -> tuple[Sequence[CurvatureBlock], Evidence]:
        """Return the curvature and the evidence of the linearised model at θ₀ + steps."""
        problem, kind = self._problem, self._expansion.request.kind
        is_fixed = kind == "hessian" or (kind == "ggn" and type(problem.likelihood) is Gaussian)
        totals = torch.zeros(3, dtype=torch.float64)
        with seeded(self._seed, problem.network.placement.device):  # Sketches must not wander.
            estimator = None if is_fixed else self._expansion.estimator()
            for piece in self._rows():
                given, offsets = piece.batch.offsets, piece.jvp(steps)
                batch = piece.batch._replace(offsets=offsets if given is None else offsets + given)
                totals += fit_statistics(problem, piece.centre, batch)
                if isinstance(estimator, HeadEstimator) and piece.observation:
                    estimator.add(batch, piece.observation)
                elif estimator is not None:
                    estimator.add(batch)  # type: ignore[call-arg]
        if estimator is not None:
            estimator.share(problem.data.processes)
            blocks = self._approximation.beside_prior(estimator.blocks())
        totals = problem.data.processes.all_reduce(totals)
        return blocks, self._approximation.evidence_of(blocks, totals, steps)

    def _towards_mode(
        self,
        start: _Steps,
        blocks: Sequence[CurvatureBlock],
        hyperparameters: Hyperparameters,
        count: int,
    ) -> _Steps:
        """Run L-BFGS in coordinates in which the curvature, as far as it is known, is 1."""
        from scipy.optimize import minimize

        scaled = self._approximation.scaled(blocks, hyperparameters)
        sizes, layout = [block.values.numel() for block in scaled], self._problem.network.layout

        def moved(position: Any) -> _Steps:
            steps: _Steps = {}
            for block, part in zip(scaled, torch.tensor(position).split(sizes), strict=True):
                matrix = part.to(block.values).view(1, *block.values.shape) * block.values
                steps |= block.out_of_basis(matrix, layout.shapes)
            return {name: start[name] + step for name, step in steps.items()}

        def objective(position: Any) -> tuple[float, Any]:
            loss, gradients = self._loss(moved(position), blocks, hyperparameters)
            parts = (b.into_basis(b.as_matrices(gradients)) * b.values for b in scaled)
            gradient = torch.cat([part.flatten() for part in parts]).double().cpu()
            if not (math.isfinite(loss) and gradient.isfinite().all()):
                return 1e300, np.zeros_like(position)
            return loss, gradient.numpy()

        options = {"maxiter": count, "maxfun": 2 * count, "gtol": 1e-3, "ftol": 1e-7}
        result = minimize(
            objective, np.zeros(sum(sizes)), jac=True, method="L-BFGS-B", options=options
        )
        return moved(result.x)

    def _loss(
        self, steps: _Steps, blocks: Sequence[CurvatureBlock], hyperparameters: Hyperparameters
    ) -> tuple[float, _Steps]:
        """Return the negative log posterior under `_outputs`, and its gradient."""
        problem, processes = self._problem, self._problem.data.processes
        log_noise = (
            problem.starts.log_noise.double() - math.log(hyperparameters.noise_precision) / 2
        )
        loss = torch.zeros((), dtype=torch.float64)
        gradients = {name: torch.zeros_like(step) for name, step in steps.items()}
        for piece, outputs in self._outputs(steps):
            outputs.requires_grad_()
            with torch.enable_grad():
                nll = -log_likelihood(
                    problem.likelihood, outputs[None], piece.batch, log_noise
                ).sum()
                (cotangent,) = torch.autograd.grad(nll, outputs)
            loss += nll.item()
            for name, gradient in piece.vjp(cotangent).items():
                gradients[name] += gradient.reshape(gradients[name].shape)
        total = processes.all_reduce(loss).item()
        gradients = {name: processes.all_reduce(g) for name, g in gradients.items()}
        penalties = self._approximation.penalties(steps)
        for block, precision in zip(blocks, hyperparameters.precisions.tolist(), strict=True):
            for name in block.names:
                total += precision * penalties[name][0] / 2
                gradients[name] += precision * penalties[name][1]
        return total, gradients
