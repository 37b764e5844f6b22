"""This module fits Gaussian-process regression exactly."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from dubito.checks import judge, warn_about
from dubito.curvature.linearised import safe_sqrt
from dubito.data import as_tensor
from dubito.errors import InputError
from dubito.exact.arrays import as_table, column_names, normal_noise, training_rows
from dubito.exact.covariances import RBF, CovarianceFunction, RandomFeatures
from dubito.exact.kernel_evidence import factored, log_evidence, tuned
from dubito.exact.posterior import DRAWS, ExactPosterior
from dubito.exact.separate import SeparateOutputs
from dubito.exact.units import (
    ColumnUnits,
    has_own_units,
    is_off_centre,
    spreads_differ,
    stored_units,
    units_check,
)
from dubito.likelihoods import Gaussian
from dubito.posterior import Outputs
from dubito.runtime import require_memory
from dubito.settings import real_number, whole_number
from dubito.storage.codec import TRANSIENT

_DEFAULT_KERNEL = RBF()
#: Settings are tuned on at most so many rows, since each try costs their cube.
_TUNING_ROWS = 1000
#: Rows are predicted in pieces of so many covariances, which bounds the memory.
_PIECE_ELEMENTS = 2**22
#: Standard units must gain so many nats of evidence, or the simpler prior on raw columns stays.
_MIN_EVIDENCE_GAIN = 1.0
#: Exact joint draws cost the cube of the rows, which is seconds at the first number. Beyond it,
#: `coherent` draws through the second number of anchor rows.
_MAX_JOINT_ROWS, _ANCHORS = 2000, 1000


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GaussianProcessPosterior(ExactPosterior):
    """This posterior holds the training rows, and as `prior` the kernel with all its settings."""

    prior: CovarianceFunction  # type: ignore[assignment]
    likelihood: Gaussian
    _inputs: Tensor
    _targets: Tensor
    #: The units that standardise the columns for the kernel, if it does not take them as they are.
    _centre: Tensor | None = None
    _scale: Tensor | None = None
    #: The prior mean of each column of the targets, if it is not 0.
    _offset: Tensor | None = None
    _weights: Tensor | None = None
    _is_joint: bool = field(default=False, metadata=TRANSIENT)

    def functions(self, inputs: Any, count: int, *, seed: int = 0) -> Tensor:
        """Draw the noise-free function jointly at all the inputs, shape (count, rows, ...)."""
        mean, table = self.predict(inputs).mean, as_table(self._in_order(inputs)).to(self._inputs)
        count = whole_number("count", count, at_least=1)
        seed = whole_number("seed", seed, at_least=0)
        return self._joint_draws(self._for_kernel(table), mean, count, seed)

    def _for_kernel(self, table: Tensor) -> Tensor:
        units = stored_units(self._centre, self._scale)
        return units.standardise(table) if units else table

    def _joint_draws(self, table: Tensor, mean: Tensor, count: int, seed: int) -> Tensor:
        explained = self._explained(table)
        values, vectors = torch.linalg.eigh(self.prior(table, table) - explained.T @ explained)
        noise = normal_noise((count, len(table), self._targets[0].numel()), seed, table)
        return mean + (vectors * values.clamp_min(0).sqrt() @ noise).view(count, *mean.shape)

    def _anchored_draws(self, table: Tensor, latent: Tensor, count: int) -> Tensor:
        """Draw jointly at evenly spaced anchor rows, and at each row given those.

        This is a Nyström factor of the posterior covariance with an independent remainder. Each row
        keeps its exact variance, and time is linear in the rows.
        """
        anchors = table[torch.linspace(0, len(table) - 1, _ANCHORS, dtype=torch.float64).long()]
        settings, explained = self.prior.values(table), self._explained(anchors)
        covariance = self.prior.between(settings, anchors, anchors)
        values, vectors = torch.linalg.eigh(covariance - explained.T @ explained)
        # The subtraction leaves errors in proportion to the prior's variance, not the posterior's.
        is_kept = values > covariance.trace() * torch.finfo(values.dtype).eps
        whitening = vectors[:, is_kept] / values[is_kept].sqrt()
        explained, outputs = explained @ whitening, self._targets[0].numel()
        shared = normal_noise((whitening.shape[1], count * outputs), 0, table)
        draws = normal_noise((len(table), count * outputs), 1, table)
        variances = latent[..., 1].reshape(len(table), -1)[:, :1]
        rows, parts = max(1, _PIECE_ELEMENTS // max(_ANCHORS, len(self._inputs))), []
        for piece, variance, noise in zip(
            *(t.split(rows) for t in (table, variances, draws)), strict=True
        ):
            factor = self.prior.between(settings, piece, anchors) @ whitening
            factor = factor - self._explained(piece).T @ explained
            remainder = variance - factor.square().sum(1, keepdim=True)
            parts.append(factor @ shared + safe_sqrt(remainder) * noise)
        deviations = torch.cat(parts).view(len(table), count, outputs).transpose(0, 1)
        return latent[..., 0] + deviations.reshape(count, *latent.shape[:-1])

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        raise InputError("a Gaussian process has no weights. Use functions(inputs, count).")

    @cached_property
    def _factor(self) -> tuple[Tensor, Tensor, float]:
        assert isinstance(self.likelihood.noise_sd, float)
        table = self._for_kernel(self._inputs)
        matrix = self.prior.between(self.prior.values(table), table, table)
        targets = self._targets if self._offset is None else self._targets - self._offset
        return factored(matrix, matrix.new_tensor(self.likelihood.noise_sd), targets, self._weights)

    @property
    def training_inputs(self) -> Tensor:
        return self._inputs

    def coherent(self) -> Self:
        joint = copy.copy(self)  # A copy keeps the Cholesky factor.
        vars(joint).update(_factor=self._factor, _is_joint=True)
        return joint

    def _explained(self, table: Tensor) -> Tensor:
        """Return L⁻¹k(X, table), whose Gram matrix is the covariance that the data explain."""
        inputs = self._for_kernel(self._inputs)
        between = self.prior.between(self.prior.values(table), table, inputs).T
        return torch.linalg.solve_triangular(self._factor[0], between, upper=False)

    def _outputs(self, table: Tensor) -> Outputs:
        joint = partial(self._joint_outputs, table)
        table, parts = self._for_kernel(table), []
        for piece in table.split(max(1, _PIECE_ELEMENTS // len(self._inputs))):
            explained = self._explained(piece)
            variance = self.prior.diagonal(self.prior.values(piece), piece)
            variance = (variance - explained.square().sum(0)).clamp_min(0)[:, None]
            mean = explained.T @ self._factor[1]
            mean = mean if self._offset is None else mean + self._offset
            parts.append(torch.stack(torch.broadcast_tensors(mean, variance), -1))
        latent = torch.cat(parts).view(1, len(table), *self._targets.shape[1:], 2)
        if self._is_joint and len(table) > _MAX_JOINT_ROWS:
            return Outputs(self._anchored_draws(table, latent[0], 4 * DRAWS), latent)
        if self._is_joint:
            return Outputs(self._joint_draws(table, latent[0, ..., 0], 4 * DRAWS, 0), latent)
        noise = normal_noise((DRAWS, 1, *self._targets.shape[1:]), 0, table)
        return Outputs(latent[..., 0] + safe_sqrt(latent[..., 1]) * noise, latent, joint=joint)

    def _joint_outputs(self, table: Tensor) -> Outputs:
        return self.coherent().outputs(self.arguments(table))


def gaussian_process(
    inputs: Any,
    targets: Any,
    *,
    kernel: CovarianceFunction = _DEFAULT_KERNEL,
    noise_sd: float | None = None,
    min_noise_sd: float = 0.0,
    weights: Any = None,
) -> GaussianProcessPosterior | SeparateOutputs:
    """Fit y = f(x) + noise, with f ~ GP(0, kernel). Time grows with the cube of the rows.

    With C = k(X, X) + σ²I, the posterior of f(x) has the mean k(x, X) C⁻¹y and the variance
    k(x, x) - k(x, X) C⁻¹k(X, x) (Rasmussen and Williams 2006,
    https://doi.org/10.7551/mitpress/3206.001.0001).

    Tuning allows for data in their own units. Where the evidence prefers it, an `RBF` gets length
    scales in proportion to the columns' sds, and other kernels get standardised columns. Targets
    far from 0 are centred if the kernel's variance is tuned. A check named "units" reports
    standardising and centring.

    Args:
        inputs: Shape (rows, columns), or (rows,) for one column.
        targets: Shape (rows,) or (rows, outputs). Each output tunes its own settings.
        kernel, noise_sd: Settings left at None maximise the evidence of up to 1,000 rows.
        min_noise_sd: A floor under a noise that is tuned.
        weights: A positive factor on each row's log-likelihood, which divides its noise variance.

    >>> kernel = RBF(variance=2, length_scale=1.5)
    >>> gp = gaussian_process([-1, 0, 1, 2, 3], [-1, 0.5, 1, 2.5, 2], kernel=kernel, noise_sd=0.5)
    >>> round(gp.predict([4.0]).mean.item(), 6), round(gp.log_evidence, 6)
    (1.16691, -7.416105)
    """
    table, values = training_rows(inputs, targets)
    if not isinstance(kernel, CovarianceFunction):
        raise InputError(f"kernel is {kernel!r}. Give one such as db.exact.RBF().")
    noise_sd = None if noise_sd is None else real_number("noise_sd", noise_sd, above=0)
    if values[0].numel() > 1 and (noise_sd is None or None in kernel.settings.values()):
        settings = {"kernel": kernel, "noise_sd": noise_sd, "min_noise_sd": min_noise_sd}
        fit_one = partial(gaussian_process, table, weights=weights, **settings)  # type: ignore[arg-type]
        return SeparateOutputs.fit(
            fit_one, values, _columns=table.shape[1], _names=column_names(inputs)
        )
    if weights is not None:
        weights = as_tensor(weights, "the weights").to(table)
        if weights.shape != (len(table),) or not (weights.isfinite() & (weights > 0)).all():
            raise InputError("weights must hold one positive number for each row.")
    what = f"the covariances of {len(table):,} rows"
    remedy = "Use a network, or linear_regression on RandomFeatures(...).features(inputs)."
    require_memory(48 * len(table) ** 2, table.device, what, remedy)
    min_noise_sd = real_number("min_noise_sd", min_noise_sd, at_least=0)
    is_centred = kernel.settings["variance"] is None and is_off_centre(values)
    offset = values.reshape(len(values), -1).mean(0) if is_centred else None
    residuals = values if offset is None else values - offset
    kernel, noise_sd, units = _tuned_in_best_units(
        kernel, noise_sd, min_noise_sd, table, residuals, weights
    )
    rows = units.standardise(table) if units else table
    root, whitened, jitter = factored(
        kernel(rows, rows), table.new_tensor(noise_sd), residuals, weights
    )
    finding = f"A variance of {jitter:.2g} was added to the noise, to factor the covariance."
    checks = [judge("jitter", jitter, finding, "Raise noise_sd.", warn=jitter > noise_sd**2)]
    conversions = units_check(standardised=units is not None, centred=is_centred)
    posterior = GaussianProcessPosterior(
        method="gaussian_process",
        likelihood=Gaussian(noise_sd=noise_sd),
        prior=kernel,
        checks=(*(checks if jitter else ()), *conversions),
        estimates={"log_evidence": log_evidence(root, whitened).item()},
        _inputs=table,
        _targets=values,
        _centre=units.centre if units else None,
        _scale=units.scale if units else None,
        _offset=offset,
        _weights=weights,
        _columns=table.shape[1],
        _names=column_names(inputs),
    )
    vars(posterior)["_factor"] = root, whitened, jitter
    warn_about(posterior.checks)
    return posterior


def _tuned_in_best_units(
    kernel: CovarianceFunction,
    noise_sd: float | None,
    floor: float,
    table: Tensor,
    targets: Tensor,
    weights: Tensor | None,
) -> tuple[CovarianceFunction, float, ColumnUnits | None]:
    """Return the tuned kernel and noise sd, and any units that standardise the kernel's inputs.

    An RBF needs no units, since it ignores shifts and its length scales can hold the spreads.
    """
    subset = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))[:_TUNING_ROWS]
    rows, targets = table[subset], targets[subset]
    weights = None if weights is None else weights[subset]
    plain = tuned(kernel, noise_sd, floor, rows, targets, weights)
    inner = kernel.kernel if isinstance(kernel, RandomFeatures) else kernel
    if isinstance(inner, RBF):
        may_gain = inner.length_scale is None and not inner.per_column and spreads_differ(table)
    else:
        # A given setting that acts on the inputs is in their units. A lone variance is such a one.
        on_inputs = [value for name, value in kernel.settings.items() if name != "variance"]
        is_free = all(value is None for value in on_inputs or kernel.settings.values())
        may_gain = is_free and (has_own_units(table) or spreads_differ(table))
    if not may_gain:
        return plain.kernel, plain.noise_sd, None
    units = ColumnUnits.of(table)
    # Random features depend on the origin, which length scales cannot move.
    converted = rows / units.scale if isinstance(inner, RBF) else units.standardise(rows)
    standard = tuned(kernel, noise_sd, floor, converted, targets, weights)
    if standard.log_evidence < plain.log_evidence + _MIN_EVIDENCE_GAIN:
        return plain.kernel, plain.noise_sd, None
    if not isinstance(inner, RBF):
        return standard.kernel, standard.noise_sd, units
    length_scales = standard.kernel.settings["length_scale"] * units.scale
    return standard.kernel.with_values({"length_scale": length_scales}), standard.noise_sd, None
