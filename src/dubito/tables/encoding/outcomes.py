"""An outcome encodes the column to be predicted: a number, a count, a grade or a class.

Each makes the batch that a model is fitted to, and turns the model's outputs into a distribution.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from dubito.data import Batch, Inputs
from dubito.distributions import AsinhTransform, TransformedMixture, ranges
from dubito.distributions.counts import GammaPoisson
from dubito.distributions.transformed import LARGEST, MAX_MOMENT_SCALE, exact_constant, saturated
from dubito.likelihoods import (
    Categorical,
    Gaussian,
    GaussianMixture,
    Heteroscedastic,
    Likelihood,
    NegativeBinomial,
)
from dubito.posterior import Outputs
from dubito.predictive import Predictive
from dubito.registry import Registered
from dubito.tables.encoding.observations import Observations
from dubito.tables.encoding.shortcuts import ClassShortcut, NumberShortcut, where_covered
from dubito.tables.parsing import labels, numbers
from dubito.tables.parsing.numbers import NumberFormat, Values
from dubito.tables.table import Table, listed

#: On a log scale, no draw's mean is more than so many times the largest plausible value, which
#: lies so many sds beyond the draws' mean, if the training values do not go further.
_MAX_OVERSHOOT, _PLAUSIBLE_SDS = 3, 2
#: The noise is at least this share of the sd between the draws, which adds 1% to the total.
_LEAST_NOISE = 0.15
#: Under bounds, a process's draws carry this share of its variance, and their noise the rest.
_DRAWN_SHARE = 0.9
#: Censored times that span fewer steps than this count whole periods.
_MAX_PERIODS = 30
_NO_INPUTS = Inputs((), {})


@dataclass(frozen=True, kw_only=True)
class Quantity(Registered):
    """A quantity is any target that is written as a number.

    Attributes:
        extremes: The least and the greatest training value.
    """

    name: str
    extremes: tuple[float, float]
    number_format: NumberFormat

    #: The number of the network's outputs.
    width: ClassVar[int] = 2

    def present(self, table: Table) -> NDArray[np.bool_]:
        """Return a mask of the rows that have a target."""
        return ~np.isnan(self.written(table))

    def written(self, table: Table) -> Values:
        """Return the values as the table has them, with NaN where one is missing."""
        values, number_format = numbers.read(table, self.name, self.number_format)
        is_percent, largest = number_format.unit == "%", number_format.largest
        if is_percent != (self.number_format.unit == "%") and largest:
            exceeds_one = largest > 1
            if exceeds_one == is_percent and exceeds_one != (max(map(abs, self.extremes)) > 1):
                complaint = "must have % if the training table had it, and otherwise not."
                raise table.fault(self.name, abs(values) > 0, complaint)
        return values

    def targets(self, table: Table) -> Tensor:
        """Return the targets `(rows,)`.

        An impossible value is refused if the user said so, and otherwise becomes the nearest one.
        """
        values = self.written(table)
        nearest, is_declared, rule = self._nearest(values)
        if (is_refused := (abs(nearest - values) > 0) & is_declared).any():
            raise table.fault(self.name, is_refused, f"{rule} Correct or remove the row.")
        return torch.tensor(nearest)

    def _nearest(self, values: Values) -> tuple[Values, Any, str]:
        """Return the nearest possible values, where the rule was declared, and the rule."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class NumberOutcome(Quantity):
    """A number is standardised, after an asinh transform if it is skewed.

    The network predicts one or several Gaussians for that standardised value.

    Attributes:
        mean, sd: The moments of the transformed values.
        min_sd, max_sd: The bounds of the noise, after the transform. Rounding to a grid is noise
            of sd step/√12, so no less is real.
        step: The spacing of the grid that the values lie on.
        max_abs: The largest magnitude of a transformed value.
        components: The number of Gaussians that each draw predicts.
        extrapolates: Values beyond the training range can be plausible, as under a linear term.
        bounds: The Gaussians' values are clipped to these.
        declared: Whether the user gave each bound.
    """

    mean: float
    sd: float
    min_sd: float
    max_sd: float
    step: float
    max_abs: float
    transform: AsinhTransform | None = None
    components: int = 1
    extrapolates: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    declared: tuple[bool, bool] = (False, False)

    @property
    def width(self) -> int:  # type: ignore[override]
        return 2 if self.components == 1 else 3 * self.components

    @property
    def is_bounded(self) -> bool:
        return any(map(math.isfinite, self.bounds))

    @property
    def latent_bounds(self) -> tuple[float, float]:
        """Return the bounds after the transform."""
        ends = torch.tensor(self.bounds, dtype=torch.float64)
        if self.transform:
            ends = self.transform.forward(ends).where(ends.isfinite(), ends)
        return ends[0].item(), ends[1].item()

    @property
    def likelihood(self) -> Likelihood:
        kind = Heteroscedastic if self.components == 1 else GaussianMixture
        return kind(min_sd=self.min_sd / self.sd, max_sd=self.max_sd / self.sd)

    def _nearest(self, values: Values) -> tuple[Values, Any, str]:
        low, high = self.bounds
        is_declared = np.where(values < low, *self.declared)
        return (
            values.clip(low, high),
            is_declared,
            f"is outside the range from {low:g} to {high:g}.",
        )

    def batch(self, observations: Observations) -> Batch:
        """Return the standardised targets, with intervals for those at a bound or censored."""
        targets = observations.targets
        is_inside = (targets > self.bounds[0]) & (targets < self.bounds[1]) & bool(self.transform)
        # A transform makes the grid uneven, so no one noise floor serves. Dithering does.
        dither = torch.rand(len(targets), generator=torch.Generator().manual_seed(0)) - 0.5
        points = self._standard(targets + self.step * dither * is_inside)
        lower, upper = ranges.clipped_edges(targets, points, *self.bounds)
        if observations.censored is not None:
            if np.ptp(self.extremes) < _MAX_PERIODS * self.step:  # An event fell within its period.
                upper, start = self._standard(targets), targets - self.step
                lower = self._standard(start).where(start > self.bounds[0], -math.inf)
                points = upper
            lower = torch.where(observations.censored, points, lower)
            upper = upper.where(~observations.censored, math.inf)
        bounds = torch.stack([lower, upper], 1) if (lower < upper).any() else None
        return _batch(points, observations, bounds=bounds)

    def _standard(self, values: Tensor) -> Tensor:
        values = self.transform.forward(values) if self.transform else values
        return ((values - self.mean) / self.sd).float()

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        """Return the distribution in the target's units, given the standardised outputs."""
        if not isinstance(likelihood, Gaussian):
            return Predictive(
                where_covered(NumberShortcut(outputs.draws, self)), _OfOneColumn(self)
            )
        # An exact model has one noise level and Gaussian outputs, and both are simply rescaled.
        assert outputs.latent is not None
        if self.is_bounded:
            return Predictive(self._as_a_networks(outputs, likelihood), _OfOneColumn(self))
        mean, variance = outputs.latent.unbind(-1)
        mean, draws = (saturated(self.mean + self.sd * t) for t in (mean, outputs.draws))
        latent = torch.stack([mean, saturated(self.sd**2 * variance, LARGEST**2)], -1)
        noise = Gaussian(noise_sd=np.multiply(self.sd, likelihood.noise_sd or 0).item())
        return Predictive(draws, noise, latent=latent)

    def finished(self, outputs: Tensor) -> Tensor:
        """Return a network's outputs as `distribution` takes them."""
        return self._without_strays(self._smoothed(outputs.double()))

    @property
    def kernel_settings(self) -> dict[str, float]:
        """Return what the kernel needs to do the work of `finished` and of `distribution`.

        The noise's bounds are in standard units. Without `extrapolates`, the least noise and the
        plausible sds are 0. The latent ends are the bounds after the transform.
        """
        transform, latent = self.transform, self.latent_bounds
        return {
            "components": self.components,
            "mean": self.mean,
            "sd": self.sd,
            "min_sd": self.min_sd / self.sd,
            "max_sd": self.max_sd / self.sd,
            "least_noise": _LEAST_NOISE * self.extrapolates,
            "centre": transform.centre if transform else 0,
            "knee": transform.knee if transform else 0,
            "max_moment_scale": MAX_MOMENT_SCALE,
            "max_abs": self.max_abs,
            "plausible_sds": _PLAUSIBLE_SDS * self.extrapolates,
            "max_plausible": math.log(LARGEST) - math.log(transform.knee if transform else 1),
            "log_overshoot": math.log(_MAX_OVERSHOOT),
            "low": self.bounds[0],
            "high": self.bounds[1],
            "latent_low": latent[0],
            "latent_high": latent[1],
            "negligible_sds": ranges.NEGLIGIBLE_SDS,
            "least_share": ranges.LEAST_SHARE,
        }

    def distribution(self, outputs: Tensor) -> Distribution:
        """Return the network's distribution, mapped back to the target's own units."""
        parts: Any = self.likelihood.distribution(outputs)
        # The shift is made in standard units, since onnxruntime drops a term that is 0 in float32.
        shift, sd = (exact_constant(v, outputs) for v in (self.mean / self.sd, self.sd))
        loc, scale = saturated(sd * (shift + parts.loc)), sd * parts.scale
        log_shares = parts.log_shares if self.components > 1 else torch.zeros_like(loc)
        if self.is_bounded:
            return ranges.ClippedMixture(loc, scale, log_shares, self.transform, self.bounds)
        if self.transform or self.components > 1:
            return TransformedMixture(loc, scale, log_shares, self.transform)
        return torch.distributions.Normal(loc[..., 0], scale[..., 0], validate_args=False)

    def _as_a_networks(self, outputs: Outputs, likelihood: Gaussian) -> Tensor:
        """Return means and log sds whose mixture has a Gaussian process's mean and variance."""
        assert outputs.latent is not None
        latent = outputs.latent.repeat_interleave(len(outputs.draws) // len(outputs.latent), 0)
        mean, variance = latent.unbind(-1)
        offsets = outputs.draws - mean
        offsets = offsets - offsets.mean(0)
        factors = _DRAWN_SHARE * variance.mean(0) / offsets.square().mean(0).clamp_min(1e-300)
        noise = np.square(likelihood.noise_sd or 0).item() - (self.min_sd / self.sd) ** 2
        log_sds = (max(noise, 1e-20) + (1 - _DRAWN_SHARE) * variance).log() / 2
        return torch.stack(
            [mean + factors.clamp_min(1e-300).sqrt() * offsets, log_sds], -1
        ).double()

    def _smoothed(self, outputs: Tensor) -> Tensor:
        """Keep the noise wide enough that the draws overlap, as they must for a new group's row.

        Otherwise the density would be a comb, with a narrow tooth at each draw.
        """
        if not self.extrapolates:
            return outputs
        means, log_sds, logits = outputs.tensor_split([self.components, 2 * self.components], -1)
        centres = means
        if self.components > 1:
            centres = (logits.movedim(-1, 0).softmax(0) * means.movedim(-1, 0)).sum(0)[..., None]
        variances = (centres - centres.mean(0)).square().mean(0).clamp_min(1e-30)
        least = (_LEAST_NOISE**2 * variances).log() / 2
        return torch.cat([means, log_sds.maximum(least), logits], -1)

    def _without_strays(self, outputs: Tensor) -> Tensor:
        """Pull back the means of the few draws that would swamp all others under the transform."""
        if not self.transform:
            return outputs
        parts: Any = self.likelihood.distribution(outputs)
        shift, sd = (exact_constant(v, outputs) for v in (self.mean / self.sd, self.sd))
        loc = sd * (shift + parts.loc)
        log_mean_to_median = (sd * parts.scale).clamp_max(MAX_MOMENT_SCALE).square() / 2
        plausible = exact_constant(self.max_abs, outputs)
        if self.extrapolates:
            # Beyond a bound at the centre, a value is clipped however far out it is.
            low, high = (self.bounds[i] == self.transform.centre for i in (0, 1))
            sizes = loc.clamp_min(0) if low else (-loc).clamp_min(0) if high else loc.abs()
            logs = sizes + log_mean_to_median
            logs = logs if self.components == 1 else logs * parts.log_shares.exp()
            largest = exact_constant(math.log(LARGEST) - math.log(self.transform.knee), outputs)
            plausible = _plausible(logs.sum(-1, keepdim=True)).maximum(plausible).minimum(largest)
        overshoot = exact_constant(math.log(_MAX_OVERSHOOT), outputs)
        limit = (plausible + overshoot - log_mean_to_median).clamp_min(0)
        least = -limit if self.bounds[0] < self.transform.centre else -plausible - 100
        most = limit if self.bounds[1] > self.transform.centre else plausible + 100
        means = loc.clamp(least, most) / sd - shift
        return torch.cat([means, outputs[..., self.components :]], -1)


@dataclass(frozen=True, kw_only=True)
class CountOutcome(Quantity):
    """A count is negative binomial. The network predicts its log mean and its log size.

    Attributes:
        log_rate: The log of the training rows' count for each unit of exposure.
        is_declared: The user said that it is a count.
    """

    log_rate: float
    is_declared: bool = False

    components: ClassVar[int] = 1
    bounds: ClassVar[tuple[float, float]] = (0.0, math.inf)

    @property
    def likelihood(self) -> Likelihood:
        return NegativeBinomial()

    def _nearest(self, values: Values) -> tuple[Values, Any, str]:
        return values.round().clip(0), self.is_declared, "is no count: 0, 1, 2 and so on."

    def batch(self, observations: Observations) -> Batch:
        offsets = torch.zeros(len(observations), 2)
        exposures = observations.exposures
        offsets[:, 0] = self.log_rate + (0 if exposures is None else exposures.log())
        return _batch(observations.targets.float(), observations, offsets=offsets)

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        log_means, log_sizes = outputs.draws.double().chunk(2, -1)
        overshoot = exact_constant(math.log(_MAX_OVERSHOOT), log_means)
        for _ in range(3):  # A very wild draw loosens the first limits itself.
            log_means = log_means.minimum(_plausible(log_means) + overshoot)
        log_means = log_means + exact_constant(self.log_rate, log_means)
        log_sizes = log_sizes.maximum(self._least_log_size(log_means, log_sizes))
        return Predictive(torch.cat([log_means, log_sizes], -1), _OfOneColumn(self))

    def _least_log_size(self, log_means: Tensor, log_sizes: Tensor) -> Tensor:
        """Return a floor for the few draws whose tiny r would swamp the others' variance.

        Counts up to M with a mean of μ have a variance below μM, so r is above μ/M. Counts may
        outgrow the training rows', so an r near that of the other draws always stands.
        """
        log_largest = exact_constant(math.log(max(1, self.extremes[1])), log_means)
        usual = log_sizes.mean(0) - exact_constant(math.log(_MAX_OVERSHOOT), log_means)
        return (log_means - log_largest).minimum(usual)

    def distribution(self, outputs: Tensor) -> Distribution:
        parts: Any = self.likelihood.distribution(outputs)
        return GammaPoisson(parts.log_mean[..., 0], parts.log_size[..., 0])


@dataclass(frozen=True, kw_only=True)
class GradeOutcome(Quantity):
    """A grade says between which two cut points a latent Gaussian falls.

    Attributes:
        is_declared: The user said that the values are grades.
    """

    grades: tuple[float, ...]
    cuts: tuple[float, ...]
    is_declared: bool = False

    components: ClassVar[int] = 1

    @property
    def bounds(self) -> tuple[float, float]:
        return self.extremes

    @property
    def likelihood(self) -> Likelihood:
        return Heteroscedastic(min_sd=0.01, max_sd=5.0)

    def _nearest(self, values: Values) -> tuple[Values, Any, str]:
        grades = np.array(self.grades)
        nearest = grades[np.searchsorted((grades[1:] + grades[:-1]) / 2, values)] + 0 * values
        return (
            nearest,
            self.is_declared,
            f"is none of the grades {', '.join(f'{g:g}' for g in grades)}.",
        )

    def batch(self, observations: Observations) -> Batch:
        grades, cuts = map(observations.targets.new_tensor, (self.grades, self.cuts))
        bounds = torch.stack(ranges.graded_edges(observations.targets, grades, cuts), 1).float()
        middles = bounds.clamp(self.cuts[0] - 1, self.cuts[-1] + 1).mean(1)
        return _batch(middles, observations, bounds=bounds)

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        return Predictive(outputs.draws.double(), _OfOneColumn(self))

    def distribution(self, outputs: Tensor) -> Distribution:
        parts: Any = self.likelihood.distribution(outputs)
        log_shares = torch.zeros_like(parts.loc)
        return ranges.GradedMixture(parts.loc, parts.scale, log_shares, self.grades, self.cuts)


@dataclass(frozen=True)
class _OfOneColumn(Likelihood):
    """This is an outcome's distribution, with one value for each row in the target's units."""

    outcome: NumberOutcome | CountOutcome | GradeOutcome

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.outcome.distribution(outputs)


@dataclass(frozen=True, kw_only=True)
class ClassOutcome(Registered):
    """The network predicts a logit for each class, in the order of `classes`.

    Attributes:
        log_repeats: Adds to each logit what its class lost when copies of rows were left out.
    """

    name: str
    classes: tuple[str, ...]
    log_repeats: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def likelihood(self) -> Likelihood:
        return Categorical()

    def present(self, table: Table) -> NDArray[np.bool_]:
        """Return a mask of the rows that have a target."""
        return self.codes(table) != self.width

    def codes(self, table: Table) -> NDArray[np.int64]:
        """Return each row's class index. A gap has `width`, and any other cell -1."""
        known = [*self.classes, ""]
        numeric = labels.are_numeric(pl.Series(self.classes))
        return labels.codes(table.raw(self.name), known, labels.known_keys(known), numeric=numeric)

    def targets(self, table: Table) -> Tensor:
        """Return each row's class index, and refuse a label that is not one of the classes."""
        codes = self.codes(table)
        if (unknown := (codes < 0) | (codes == self.width)).any():
            complaint = f"is not one of the model's classes ({listed(self.classes, 8)})."
            raise table.fault(self.name, unknown, f"{complaint} Correct or remove the row.")
        return torch.from_numpy(codes)

    def batch(self, observations: Observations) -> Batch:
        return _batch(observations.targets, observations)

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        return Predictive(where_covered(ClassShortcut(outputs.draws, self)), self.likelihood)

    def finished(self, outputs: Tensor) -> Tensor:
        logits = outputs.double()
        return logits + logits.new_tensor(self.log_repeats) if self.log_repeats else logits


Outcome = NumberOutcome | CountOutcome | GradeOutcome | ClassOutcome


def _batch(targets: Tensor, observations: Observations, **extras: Any) -> Batch:
    weights = None if observations.weights is None else observations.weights.float()
    return Batch(_NO_INPUTS, targets, weights=weights, **extras)


def _plausible(logs: Tensor) -> Tensor:
    """Return the largest value that the draws, on the first axis, find plausible."""
    centre = logs.mean(0)
    return centre + _PLAUSIBLE_SDS * (logs - centre).square().mean(0).clamp_min(1e-20).sqrt()
