"""This module computes a Gaussian process's evidence, and tunes a kernel to maximise it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.errors import FitError
from dubito.exact.covariances import CovarianceFunction

#: Bounds keep the covariance factorable. A tuned setting's logarithm stays so near its guess's,
#: and the noise sd stays above that share of the targets' sd.
_MAX_LOG_RATIO, _MIN_NOISE_SHARE = 12, 1e-4


class TunedKernel(NamedTuple):
    """This is a kernel and a noise with no setting left open, and their evidence."""

    kernel: CovarianceFunction
    noise_sd: float
    log_evidence: float


def factored(
    matrix: Tensor, noise_sd: Tensor, targets: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor, float]:
    """Return the Cholesky factor L of the targets' covariance, L⁻¹y, and the jitter it took.

    A row's weight divides the variance of its noise.
    """
    variances = noise_sd**2 if weights is None else noise_sd**2 / weights
    for jitter in (0, *(matrix.diagonal().mean().item() * 10.0**power for power in range(-14, -3))):
        diagonal = (variances + jitter).expand(len(matrix))
        root, failed = torch.linalg.cholesky_ex(matrix + diagonal.diag())
        if not failed:
            columns = targets.reshape(len(targets), -1)
            return root, torch.linalg.solve_triangular(root, columns, upper=False), jitter
    raise FitError("the kernel's covariance cannot be factored. Standardise the inputs.")


def log_evidence(root: Tensor, whitened: Tensor) -> Tensor:
    volume = whitened.shape[1] * root.diagonal().log().sum()
    return -(whitened.square().sum() + whitened.numel() * math.log(2 * math.pi)) / 2 - volume


@torch.inference_mode(False)
def tuned(
    kernel: CovarianceFunction,
    noise_sd: float | None,
    floor: float,
    table: Tensor,
    targets: Tensor,
    weights: Tensor | None = None,
    *,
    is_rough: bool = False,
) -> TunedKernel:
    """Maximise the evidence over the settings left at None, by L-BFGS on their logarithms.

    It begins at the best of several starts, since the evidence has several peaks. The loss's
    gradient is tr((K⁻¹ - ααᵀ) dK)/2 with α = K⁻¹y, far cheaper than autograd through L.

    Args:
        is_rough: Stop once a step gains a hundredth of a nat, however few the rows are.
    """
    from scipy.optimize import minimize

    table, targets = table.clone(), targets.clone()
    mean_square = targets.square().mean().item() or 1.0
    spread = math.sqrt(targets.var(correction=0).item() or mean_square)
    fixed = kernel.values(table) | {"noise": table.new_tensor(noise_sd or 0.3 * spread)}
    guesses = kernel.guesses(table, mean_square)
    free = {name: guess for name, guess in guesses.items() if kernel.settings[name] is None}
    free |= {} if noise_sd else {"noise": fixed["noise"].clamp_min(floor)}
    if not free:
        root, whitened, _ = factored(kernel(table, table), fixed["noise"], targets, weights)
        return TunedKernel(kernel, fixed["noise"].item(), log_evidence(root, whitened).item())
    powers = table.new_ones(len(table)) if weights is None else weights.clone()
    names = [name for name, guess in free.items() for _ in range(guess.numel())]

    def settings(logs: Tensor) -> dict[str, Tensor]:
        parts = zip(free.items(), logs.split([g.numel() for g in free.values()]), strict=True)
        return fixed | {name: guess * part.view_as(guess).exp() for (name, guess), part in parts}

    @torch.enable_grad()
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = table.new_tensor(point, requires_grad=True)
        values = settings(logs)
        matrix = kernel.between(values, table, table)
        root, whitened, _ = factored(matrix.detach(), values["noise"].detach(), targets, weights)
        solved = torch.linalg.solve_triangular(root.T, whitened, upper=True)
        adjoint = (whitened.shape[1] * root.cholesky_inverse() - solved @ solved.T) / 2
        # A likelihood to the power w is a narrower Gaussian, times the noise sd to the 1 - w.
        surplus = (powers - 1).sum() * whitened.shape[1] * values["noise"].log()
        on_noise = (adjoint.diagonal() / powers).sum() * values["noise"] ** 2
        gradient = torch.autograd.grad((adjoint * matrix).sum() + on_noise + surplus, logs)[0]
        value = surplus.item() - log_evidence(root, whitened).item()
        return value / len(table), (gradient / len(table)).cpu().numpy()

    floor = max(floor, _MIN_NOISE_SHARE * spread)
    lowest = math.log(floor / free["noise"]) if "noise" in free else 0
    bounds = [(lowest if name == "noise" else -_MAX_LOG_RATIO, _MAX_LOG_RATIO) for name in names]
    finer = np.array([{"length_scale": -1.0, "weight_sd": 1.0}.get(name, 0) for name in names])
    start = min((step * finer for step in range(-1, 5)), key=lambda point: loss(point)[0])
    tolerance = 0.01 / len(table) if is_rough else 1e-9 if len(table) < 200 else 1e-5
    options = {"maxiter": 100, "ftol": tolerance}
    result = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    values = settings(table.new_tensor(result.x))
    kernel = kernel.with_values({name: values[name] for name in free if name != "noise"})
    return TunedKernel(kernel, values["noise"].item(), -result.fun * len(table))
