"""This module fits Bayesian linear regression in closed form."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.checks import warn_about
from dubito.errors import InputError
from dubito.exact.arrays import column_names, normal_noise, training_rows, with_intercept
from dubito.exact.posterior import DRAWS, ExactPosterior, as_state_dict, collapsed
from dubito.exact.ridge import SpectralRidge
from dubito.exact.separate import SeparateOutputs
from dubito.exact.units import ColumnUnits, has_own_units, is_off_centre, stored_units, units_check
from dubito.likelihoods import Gaussian
from dubito.posterior import Outputs
from dubito.priors import Normal
from dubito.runtime import require_memory
from dubito.settings import real_number, whole_number


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LinearPosterior(ExactPosterior):
    """This posterior is a Gaussian over the coefficients of a linear regression.

    Coefficients have any intercept first, and a column for each column of targets.

    Attributes:
        mean: The posterior mean, which is also the MAP estimate.
        mle: The least-squares solution, or the shortest one if there are many.
    """

    mean: Tensor
    mle: Tensor
    _root: Tensor
    _intercept: bool
    #: With fewer rows than coefficients, `_root` covers only the span of the rows, of which this
    #: is an orthonormal basis. The null space keeps the prior.
    _row_basis: Tensor | None = None
    #: The units in which that basis is orthonormal, if they are not the columns' own.
    _centre: Tensor | None = None
    _scale: Tensor | None = None

    @property
    def map(self) -> Tensor:
        return self.mean

    @property
    def covariance(self) -> Tensor:
        """Return the covariance of one output's coefficients, which is built at each call."""
        if self._row_basis is None:
            return self._root @ self._root.T
        size, device = len(self.mean), self.mean.device
        what = f"the covariances of {size:,} coefficients"
        require_memory(32 * size**2, device, what, "Use sample or predict, which need none.")
        root = self._deviations(torch.eye(size, dtype=self.mean.dtype, device=device))
        return root @ root.T

    @property
    def bic(self) -> float:
        """Return d log N - 2 log L, where L is the greatest likelihood. Lower is better.

        A noise that was tuned counts in d.
        """
        return self._estimate("bic")

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        count = whole_number("count", count, at_least=1)
        draws = self._draws(count, whole_number("seed", seed, at_least=0))
        return [as_state_dict(draw, self._intercept) for draw in draws]

    def _draws(self, count: int, seed: int) -> Tensor:
        noise = normal_noise((count, len(self.mean), self.mean[0].numel()), seed, self.mean)
        return self.mean + self._deviations(noise).view(count, *self.mean.shape)

    def _deviations(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise (..., coefficients, k) into deviations from the mean."""
        if self._row_basis is None:
            return self._root @ noise
        in_span = self._row_basis.T @ noise
        outside = self._prior_sd * (noise - self._row_basis @ in_span)
        if units := stored_units(self._centre, self._scale):
            outside = units.restore(outside, self._intercept)
        return self._root @ in_span + outside

    def _null_space_variance(self, table: Tensor, basis: Tensor) -> Tensor:
        """Return the prior variance of the part of each row that the training rows do not span."""
        units = stored_units(self._centre, self._scale)
        design = with_intercept(units.standardise(table) if units else table, self._intercept)
        return (self._prior_sd * (design - design @ basis @ basis.T)).square().sum(1)

    @property
    def _prior_sd(self) -> float:
        assert isinstance(self.prior, Normal)
        assert self.prior.precision is not None
        return self.prior.precision**-0.5

    def _outputs(self, table: Tensor) -> Outputs:
        design = with_intercept(table, self._intercept)
        mean, variance = design @ self.mean, (design @ self._root).square().sum(1)
        if self._row_basis is not None:
            variance = variance + self._null_space_variance(table, self._row_basis)
        variance = variance[:, None].expand_as(mean) if mean.ndim > 1 else variance
        outputs = torch.einsum("rc,sc...->sr...", design, self._draws(DRAWS, 0))
        return Outputs(outputs, torch.stack([mean, variance], -1)[None])


def linear_regression(
    inputs: Any,
    targets: Any,
    *,
    prior_precision: float | None = None,
    noise_sd: float | None = None,
    intercept: bool = True,
    min_noise_sd: float = 0.0,
) -> LinearPosterior | SeparateOutputs:
    """Fit y = Xθ + noise, with θ ~ N(0, I/λ) and noise of variance σ².

    The posterior is N(A⁻¹Xᵀy/σ², A⁻¹) with A = XᵀX/σ² + λI (MacKay 1992,
    https://doi.org/10.1162/neco.1992.4.3.415).

    If λ is tuned and the data are far from standard units, the prior is put on standardised
    columns and centred targets wherever that has the higher evidence. A check named "units" then
    says so. The coefficients are always in the data's own units.

    Args:
        inputs: Shape (rows, columns), or (rows,) for one column.
        targets: Shape (rows,) or (rows, outputs).
        prior_precision, noise_sd: Those left at None maximise the evidence. If the noise is, each
            output tunes its own.
        intercept: Add a first column of ones, which has the same prior as the others.
        min_noise_sd: A floor under a noise that is tuned.

    >>> x, y = [-1, 0, 1, 2, 3], [-1, 0.5, 1, 2.5, 2]
    >>> posterior = linear_regression(x, y, prior_precision=3, noise_sd=0.5)
    >>> posterior.mean, round(posterior.log_evidence, 6)
    (tensor([0.2097, 0.7588], dtype=torch.float64), -6.681639)
    """
    table, values = training_rows(inputs, targets)
    if values[0].numel() > 1 and noise_sd is None:
        settings = {"prior_precision": prior_precision, "min_noise_sd": min_noise_sd}
        fit_one = partial(linear_regression, table, intercept=intercept, **settings)  # type: ignore[arg-type]
        return SeparateOutputs.fit(
            fit_one, values, _columns=table.shape[1], _names=column_names(inputs)
        )
    design = with_intercept(table, intercept)
    if not design.shape[1]:
        raise InputError("the inputs have no columns.")
    what = f"{len(table):,} rows of {table.shape[1]:,} columns"
    require_memory(64 * (design.numel() + min(design.shape) ** 2), table.device, what, "Use fewer.")
    if prior_precision is not None:
        prior_precision = real_number("prior_precision", prior_precision, above=0)
    noise_variance = None if noise_sd is None else real_number("noise_sd", noise_sd, above=0) ** 2
    min_variance = real_number("min_noise_sd", min_noise_sd, at_least=0) ** 2
    columns = values.reshape(len(values), -1)
    fit = SpectralRidge(design, columns)
    plain = chosen = least_squares = _TunedRidge(
        fit, *fit.tuned(prior_precision, noise_variance, min_variance)
    )
    if prior_precision is None and (
        standard := _in_standard_units(table, columns, intercept, noise_variance, min_variance)
    ):
        chosen = max(plain, standard, key=lambda candidate: candidate.log_evidence)
        # Standard units round less, but change which of many solutions is the shortest.
        least_squares = standard if standard.fit.rank == design.shape[1] else plain
    fit, precision, variance, units, offset = chosen
    determined = fit.determined(precision * variance)
    checks = collapsed("prior_precision", determined) if prior_precision is None else []
    checks += collapsed("noise_sd", values.numel() - determined) if noise_sd is None else []
    checks += units_check(standardised=units is not None, centred=offset is not None)
    warn_about(checks)
    estimates = {"log_evidence": chosen.log_evidence}
    best_fit = max(least_squares.fit, fit, key=lambda candidate: candidate.rank)
    if noise_sd is not None or best_fit.rank < len(design):
        estimates["bic"] = best_fit.bic(noise_variance)
    shape, is_wide = (design.shape[1], *values.shape[1:]), len(design) < design.shape[1]
    root = fit.basis / (fit.singular**2 / variance + precision).sqrt().T
    return LinearPosterior(
        method="linear_regression",
        likelihood=Gaussian(noise_sd=math.sqrt(variance)),
        prior=Normal(precision=precision),
        checks=tuple(checks),
        estimates=estimates,
        mean=chosen.coefficients(precision * variance, intercept).view(shape),
        mle=least_squares.coefficients(0, intercept).view(shape),
        _root=units.restore(root, intercept) if units else root,
        _intercept=bool(intercept),
        _row_basis=fit.basis if is_wide else None,
        _centre=units.centre if units and is_wide else None,
        _scale=units.scale if units and is_wide else None,
        _columns=table.shape[1],
        _names=column_names(inputs),
    )


class _TunedRidge(NamedTuple):
    """This is a regression with its settings, and with any change of units that it was given.

    Attributes:
        offset: What was taken from each column of the targets.
    """

    fit: SpectralRidge
    precision: float
    variance: float
    units: ColumnUnits | None = None
    offset: Tensor | None = None

    @property
    def log_evidence(self) -> float:
        return self.fit.log_evidence(self.precision, self.variance)

    def coefficients(self, ridge: float, intercept: bool) -> Tensor:
        """Return the coefficients in the data's own units, shape (columns, outputs)."""
        coefficients = self.fit.basis @ self.fit.coefficients(ridge)
        if self.offset is not None:
            coefficients[0] += self.offset
        return self.units.restore(coefficients, intercept) if self.units else coefficients


def _in_standard_units(
    table: Tensor, targets: Tensor, intercept: bool, variance: float | None, min_variance: float
) -> _TunedRidge | None:
    """Tune a prior on standardised data, unless they are near standard units already.

    Only an intercept can make up for centring.
    """
    units = ColumnUnits.of(table, centred=intercept) if has_own_units(table) else None
    is_centred = intercept and (units is not None or is_off_centre(targets))
    if not (units or is_centred):
        return None
    offset = targets.mean(0) if is_centred else None
    design = with_intercept(units.standardise(table) if units else table, intercept)
    fit = SpectralRidge(design, targets if offset is None else targets - offset)
    return _TunedRidge(fit, *fit.tuned(None, variance, min_variance), units, offset)
