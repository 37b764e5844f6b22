"""An outcome encodes the column to be predicted, which is a number or a class."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.distributions import AsinhTransform, TransformedMixture
from dubito.distributions.transformed import LARGEST, MAX_MOMENT_SCALE, exact_constant, saturated
from dubito.errors import InputError
from dubito.likelihoods import Categorical, Gaussian, GaussianMixture, Heteroscedastic, Likelihood
from dubito.posterior import Outputs
from dubito.predictive import Predictive
from dubito.registry import Registered
from dubito.tables.limits import MAX_CLASSES, MIN_ROWS
from dubito.tables.parsing import dates, labels, numbers
from dubito.tables.parsing.numbers import NumberFormat, Values
from dubito.tables.table import Table, listed, quoted

Task = Literal["regression", "classification"]

#: Numeric targets with no more distinct values than this may be class codes.
_FEW_VALUES = 12
#: A transform must make the values so much more Gaussian, in nats for each, to be worth having.
_MIN_TRANSFORM_GAIN = 0.2
#: The noise is a mixture from so many rows on, unless a grid has few enough points to learn.
_COMPONENTS, _MIXED_ROWS, _MIXED_VALUES = 3, 2000, 100
#: It is one from fewer rows if this share of them have one value, among enough distinct values.
_SPIKED_ROWS, _SPIKE_SHARE, _SPIKED_VALUES = 100, 0.1, 30
#: Under a transform, no Gaussian's mean is more than so many times the largest plausible value,
#: which lies so many sds beyond the draws' mean, if the training values do not go further.
_MAX_OVERSHOOT, _PLAUSIBLE_SDS = 3, 2
#: No sd or knee is finer than this, so that its square and a target's ratio to it fit in float64.
_FINEST = 1e-150


@dataclass(frozen=True, kw_only=True)
class NumberOutcome(Registered):
    """A numeric target is standardised, after an asinh transform if it is skewed.

    The network predicts one or several Gaussians for that standardised value.

    Attributes:
        mean, sd: The moments of the transformed values.
        min_sd, max_sd: The bounds of the noise, after the transform. Rounding to a grid is noise
            of sd step/√12, so no less is real.
        step: The spacing of the grid that the values lie on.
        max_abs: The largest magnitude of a transformed value.
        extremes: The least and the greatest value, in the target's units.
        components: The number of Gaussians that each draw predicts.
        extrapolates: Values beyond the training range can be plausible, as under a linear term.
    """

    name: str
    mean: float
    sd: float
    min_sd: float
    max_sd: float
    step: float
    max_abs: float
    extremes: tuple[float, float]
    number_format: NumberFormat
    transform: AsinhTransform | None = None
    components: int = 1
    extrapolates: bool = False

    @property
    def width(self) -> int:
        """Return the number of the network's outputs."""
        return 2 if self.components == 1 else 3 * self.components

    @property
    def likelihood(self) -> Likelihood:
        kind = Heteroscedastic if self.components == 1 else GaussianMixture
        return kind(min_sd=self.min_sd / self.sd, max_sd=self.max_sd / self.sd)

    def present(self, table: Table) -> NDArray[np.bool_]:
        """Return a mask of the rows that have a target."""
        return ~self.targets(table).isnan().numpy()

    def targets(self, table: Table) -> Tensor:
        """Return the targets `(rows,)` in their own units, with NaN where one is missing."""
        values, number_format = numbers.read(table, self.name, self.number_format)
        is_percent, largest = number_format.unit == "%", number_format.largest
        if is_percent != (self.number_format.unit == "%") and largest:
            exceeds_one = largest > 1
            if exceeds_one == is_percent and exceeds_one != (abs(self.mean) + self.sd > 1):
                complaint = "must have % if the training table had it, and otherwise not."
                raise table.fault(self.name, abs(values) > 0, complaint)
        return torch.tensor(values)

    def for_network(self, targets: Tensor) -> Tensor:
        """Return the transformed and standardised targets, in float32."""
        if self.transform:
            # A transform makes the grid uneven, so no one noise floor serves. Dithering does.
            dither = torch.rand(len(targets), generator=torch.Generator().manual_seed(0)) - 0.5
            targets = self.transform.forward(targets + self.step * dither)
        return ((targets - self.mean) / self.sd).float()

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        """Return the distribution in the target's units, given the standardised outputs."""
        if not isinstance(likelihood, Gaussian):
            return Predictive(self._without_strays(outputs.draws.double()), _InTargetUnits(self))
        # An exact model has one noise level and Gaussian outputs, and both are simply rescaled.
        assert outputs.latent is not None
        mean, variance = outputs.latent.unbind(-1)
        mean, draws = (saturated(self.mean + self.sd * t) for t in (mean, outputs.draws))
        latent = torch.stack([mean, saturated(self.sd**2 * variance, LARGEST**2)], -1)
        noise = Gaussian(noise_sd=np.multiply(self.sd, likelihood.noise_sd or 0).item())
        return Predictive(draws, noise, latent=latent)

    def _without_strays(self, outputs: Tensor) -> Tensor:
        """Pull back the means of the few draws that would swamp all others under the transform."""
        if not self.transform:
            return outputs
        parts: Any = self.likelihood.distribution(outputs)
        shift, sd = (exact_constant(v, outputs) for v in (self.mean / self.sd, self.sd))
        loc, scale = sd * (shift + parts.loc), sd * parts.scale
        plausible = exact_constant(self.max_abs, outputs)
        if self.extrapolates:
            means = loc if self.components == 1 else loc * parts.log_shares.exp()
            means = means.sum(-1, keepdim=True)
            centre = means.mean(0)
            spread = (means - centre).square().mean(0).clamp_min(1e-20).sqrt()
            largest = exact_constant(math.log(LARGEST) - math.log(self.transform.knee), outputs)
            plausible = (centre.abs() + _PLAUSIBLE_SDS * spread).maximum(plausible).minimum(largest)
        log_mean_to_median = scale.clamp_max(MAX_MOMENT_SCALE).square() / 2
        overshoot = exact_constant(math.log(_MAX_OVERSHOOT), outputs)
        limit = (plausible + overshoot - log_mean_to_median).clamp_min(0)
        means = loc.clamp(-limit, limit) / sd - shift
        return torch.cat([means, outputs[..., self.components :]], -1)


@dataclass(frozen=True)
class _InTargetUnits(Likelihood):
    """This is the network's likelihood, mapped back to the target's own units."""

    outcome: NumberOutcome

    def distribution(self, outputs: Tensor) -> torch.distributions.Distribution:
        outcome = self.outcome
        distribution = outcome.likelihood.distribution(outputs)
        assert isinstance(distribution, TransformedMixture | torch.distributions.Normal)
        # The shift is made in standard units, since onnxruntime drops a term that is 0 in float32.
        shift, sd = (exact_constant(v, outputs) for v in (outcome.mean / outcome.sd, outcome.sd))
        loc, scale = saturated(sd * (shift + distribution.loc)), sd * distribution.scale
        if isinstance(distribution, TransformedMixture):
            return TransformedMixture(loc, scale, distribution.log_shares, outcome.transform)
        if outcome.transform:
            return TransformedMixture(loc, scale, torch.zeros_like(loc), outcome.transform)
        return torch.distributions.Normal(loc[..., 0], scale[..., 0], validate_args=False)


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

    def for_network(self, targets: Tensor) -> Tensor:
        return targets

    def predictive(self, outputs: Outputs, likelihood: Any) -> Predictive:
        logits = outputs.draws.double()
        logits = logits + logits.new_tensor(self.log_repeats) if self.log_repeats else logits
        return Predictive(logits, self.likelihood)


Outcome = NumberOutcome | ClassOutcome


def learn_outcome(table: Table, name: str, task: Task | None) -> tuple[Outcome, list[str]]:
    """Return the encoding of the target column, and notices.

    Unless `task` decides, text and two-valued columns are classes, and other numbers are not.
    """
    if task == "classification":
        return _learn_classes(table, name, must_repeat=False), []
    if task is None and not numbers.holds_numbers(table, name):
        if dates.holds_dates(table, name):
            raise InputError(
                f"{table.name}: {quoted(name)} holds dates. Predict a number of days instead, or "
                "add --task classification."
            )
        return _learn_classes(table, name, must_repeat=True), []
    values, number_format = numbers.read(table, name)
    _require_no_total(table, name, values)
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    _require_variety(table, name, len(distinct))
    if task is None and len(distinct) == 2:
        return _learn_classes(table, name, must_repeat=True), []
    notices = []
    if task is None and len(distinct) <= min(_FEW_VALUES, len(values) / 2):
        notices.append(
            f"{quoted(name)} has only {len(distinct)} distinct values and is taken as a quantity. "
            "If they stand for classes, add --task classification."
        )
    if values.std() == 0:
        raise InputError(f"{table.name}: the values of {quoted(name)} are too small. Rescale them.")
    step = float(np.diff(distinct).min())
    transform = None if len(distinct) <= _FEW_VALUES else _choose_transform(values, step)
    return number_outcome(name, values, number_format, transform), notices


def number_outcome(
    name: str,
    values: Values,
    written: NumberFormat,
    transform: AsinhTransform | None,
    *,
    plain: bool = False,
) -> NumberOutcome:
    """Return the outcome for these values under a transform. With `plain` it has one Gaussian."""
    distinct, counts = np.unique(values, return_counts=True)
    outcome = _gaussian_outcome(name, values, float(np.diff(distinct).min()), written, transform)
    has_spike = counts.max() > _SPIKE_SHARE * len(values) and len(values) >= _SPIKED_ROWS
    if has_spike and len(distinct) > _SPIKED_VALUES and not plain:
        # The mixture's peak there has no width but this, and a narrow one would stall the sampler.
        min_sd = max(outcome.min_sd, 0.01 * outcome.sd)
        outcome = replace(outcome, components=_COMPONENTS, min_sd=min_sd)
    elif len(values) >= _MIXED_ROWS and len(distinct) > _MIXED_VALUES and not plain:
        outcome = replace(outcome, components=_COMPONENTS)
    if transform and outcome.components > 1:  # Together they can still spread as far.
        outcome = replace(outcome, max_sd=max(outcome.max_sd / 2, 2 * outcome.min_sd))
    return outcome


def _require_no_total(table: Table, name: str, values: Values) -> None:
    """Refuse a last row that is the sum of the others: a total that no label gave away."""
    present = np.flatnonzero(~np.isnan(values))
    if table.kind != "typed" and len(present) > MIN_ROWS:
        last, others = values[present[-1]], values[present[:-1]]
        # Among rare counts, the last is often the sum of the few others by chance.
        is_beyond = abs(last) > np.abs(others).max() and np.count_nonzero(others) >= MIN_ROWS
        if is_beyond and math.isclose(last, others.sum(), rel_tol=1e-4):
            complaint = "is the sum of the rows above it. Remove this row of totals."
            raise table.fault(name, np.arange(len(values)) == present[-1], complaint)


def _gaussian_outcome(
    name: str, values: Values, step: float, written: NumberFormat, transform: AsinhTransform | None
) -> NumberOutcome:
    """Return the outcome with one Gaussian, whose noise is bounded by the grid and the range."""
    if values.std() < _FINEST:
        raise InputError(
            f"the values of {quoted(name)} differ by less than {_FINEST:g}, which is too little to "
            "compute with. Rescale them."
        )
    finest_step, extremes = step, (float(values.min()), float(values.max()))
    if transform:
        finest_step *= transform.log_jacobian(torch.tensor(values)).min().exp().item()
        values = transform.forward(torch.tensor(values)).numpy()
    sd, half_range = float(values.std()), float(np.ptp(values)) / 2
    # The second floor is about what float32 resolves of a standardised value.
    min_sd = max(finest_step / math.sqrt(12), 1e-4 * sd)
    return NumberOutcome(
        name=name,
        mean=float(values.mean()),
        sd=sd,
        min_sd=min_sd,
        # No sd exceeds half the range. Under a transform, even that would make the mean explode.
        max_sd=max(min(half_range, 1.2 * sd), 2 * min_sd) if transform else half_range,
        step=min(step, torch.finfo(torch.float32).max),  # The dither is made in float32.
        extremes=extremes,
        max_abs=float(np.abs(values).max()),
        number_format=written,
        transform=transform,
    )


def _choose_transform(values: Values, step: float) -> AsinhTransform | None:
    """Return the asinh transform that makes the values most Gaussian, if it gains enough.

    It is centred on 0 if the values keep to one side of it, and otherwise on their median.
    """
    sample = torch.tensor(np.sort(values)[:: max(1, len(values) // 20_000)])
    centre = 0.0 if values.min() >= 0 or values.max() <= 0 else float(np.median(values))
    offsets = np.abs(values - centre)
    # Not so sharp that the few values nearest to the centre, or those at it, are flung far out.
    nearest = float(np.quantile(offsets[offsets > 0], 0.25 if centre else 0.02))
    sharpest = max(step, nearest, 3 * _FINEST)  # The search starts at a third of this.

    def log_likelihood(transform: AsinhTransform) -> float:
        log_jacobian = transform.log_jacobian(sample).mean()
        return (log_jacobian - transform.forward(sample).std().log()).item()

    powers = range(-(not centre), 8)
    best = max((AsinhTransform(centre, sharpest * 3**p) for p in powers), key=log_likelihood)
    return best if log_likelihood(best) + sample.std().log() > _MIN_TRANSFORM_GAIN else None


def _learn_classes(table: Table, name: str, *, must_repeat: bool) -> ClassOutcome:
    """Return the classes as they are first spelled, in numeric or else alphabetical order."""
    column = table.column(name)
    keys = labels.grouped(table, name, None)
    column = column if table.raw(name).dtype == pl.Categorical else column.str.strip_chars()
    present = keys != ""
    first = keys.is_first_distinct() & present
    spellings = dict(zip(keys.filter(first), column.filter(first), strict=True))
    _require_variety(table, name, len(spellings))
    if len(spellings) > min(MAX_CLASSES, max(2 if must_repeat else 20, present.sum() / 2)):
        raise InputError(
            f"{table.name}: {quoted(name)} has {len(spellings):,} different labels in "
            f"{present.sum():,} rows, such as {quoted(next(iter(spellings.values())))}. Classes "
            f"must repeat, and be no more than {MAX_CLASSES:,}; a quantity must be numbers."
        )
    try:
        order = sorted(spellings, key=float)
    except ValueError:
        loose = dict(zip(spellings, labels.keys(pl.Series(list(spellings.values()))), strict=True))
        order = sorted(spellings, key=lambda key: (loose[key], key))
    return ClassOutcome(name=name, classes=tuple(spellings[key] for key in order))


def _require_variety(table: Table, name: str, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row (letter case aside)" if distinct else "is empty"
        raise InputError(f"{table.name}: {quoted(name)} {state}, so there is nothing to learn.")
