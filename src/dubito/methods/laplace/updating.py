"""Under an earlier posterior as its prior, Laplace first moves the weights to the new mode.

Nobody's training has used that prior, so the model's own weights would be the wrong centre.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from dubito.inference import Problem
from dubito.methods.laplace.approximation import LaplaceApproximation, fit_statistics
from dubito.methods.laplace.expansion import Linearised
from dubito.methods.laplace.mode import ModeSearch
from dubito.runtime import Run, Stage

#: L-BFGS makes at most so many steps, each a pass over the new rows.
_STEPS = 60


def at_new_mode(approximation: LaplaceApproximation, run: Run) -> Problem:
    """Return the problem with its start at the mode, and with the noise of old and new rows."""
    rounds = 1 + bool(approximation.problem.starts.log_noise.numel())
    with run.stage("Moving to the mode", rounds * _STEPS) as progress, torch.no_grad():
        return _Update(approximation, run.seed, progress).problem()


class _Update(ModeSearch):
    """An update searches on the network itself, unless that is linear in the uncertain weights."""

    def __init__(self, approximation: LaplaceApproximation, seed: int, progress: Stage) -> None:
        super().__init__(approximation, seed)
        self._progress = progress

    def problem(self) -> Problem:
        approximation, problem = self._approximation, self._problem
        blocks, given = approximation.blocks, approximation.by_evidence(False, keeps_noise=True)
        steps = self._towards_mode(self._no_steps(), blocks, given, _STEPS)
        if problem.starts.log_noise.numel():
            given = given._replace(noise_precision=1 / self._pooled_variance(steps))
            steps = self._towards_mode(steps, blocks, given, _STEPS)
        weights = self._expansion.moved(steps).point.weights[None]
        starts = replace(problem.starts, weights=weights, log_noise=approximation.log_noise(given))
        return replace(problem, starts=starts)

    def _pooled_variance(self, steps: dict[str, Tensor]) -> float:
        """Return the noise's variance as a multiple of the earlier one, by its conjugate update.

        The prior's penalty counts beside the residuals, so that together they are the errors of
        predicting the new rows, and learning those by heart cannot lower them.
        """
        problem = self._problem
        totals = sum(fit_statistics(problem, y, piece.batch) for piece, y in self._outputs(steps))
        _, misfit, elements = problem.data.processes.all_reduce(torch.as_tensor(totals)).tolist()
        penalty = sum(square for square, _ in self._approximation.penalties(steps).values())
        before = max(1, getattr(problem.prior, "observations", 0))
        return (before + misfit + penalty) / (before + elements)

    def _outputs(self, steps: dict[str, Tensor]) -> Iterable[tuple[Linearised, Tensor]]:
        self._progress(1)
        if self._expansion.head is not None:
            return super()._outputs(steps)
        pieces = self._expansion.moved(steps).linearised()
        return ((piece, piece.centre.to(torch.float64, copy=True)) for piece in pieces)
