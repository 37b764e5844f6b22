"""What a network's outputs say about the targets.

Everywhere here, outputs have the draws as their first axis: `(draws, rows, ...)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from dubito.base.batches import require_finite
from dubito.base.blend import Blend
from dubito.base.settings import Settings, real_number
from dubito.errors import InputError

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "GaussianMixture",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]

IGNORED_LABEL = -100
#: Log scales and log rates are clamped here, so that their squares stay within float32.
MAX_LOG_SCALE = 30.0


class Likelihood(Settings, ABC):
    """Subclass this and write `distribution`; the rest has defaults.

    >>> class Absolute(Likelihood):
    ...     def distribution(self, outputs):
    ...         return torch.distributions.Laplace(outputs, 0.5)
    >>> Absolute().log_prob(torch.zeros(1, 2, 1), torch.tensor([0.0, 1.0]))
    tensor([[-0., -2.]])
    """

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Distribution:
        """The law of each target element under each draw: batch shape `(draws, rows, ...)`."""

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        """The same, for a likelihood whose noise `(draws, k)` is inferred with the weights."""
        return self.distribution(outputs)

    def log_noise_of(self, residuals: Tensor) -> Tensor:
        """The `(k,)` inferred noise levels that these residuals suggest; empty for none."""
        return residuals.new_zeros(0)

    def resolve(self, outputs: Tensor, targets: Tensor) -> "Likelihood":
        """Settle, from one batch, whatever was left open."""
        return self

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        """Raise `InputError` for a value that this likelihood cannot have produced."""
        require_finite(targets, "the targets", rows_before)
        law = self.distribution_given(outputs, outputs.new_zeros(1, 1))
        # A support that depends on the outputs can be held only against their own rows.
        bounds = [value for value in vars(law.support).values() if isinstance(value, Tensor)]
        if law.support is not None and not bounds and not law.event_shape:
            valid = law.support.check(targets.double()) | ~self.observed(targets)
            _require(valid, targets, rows_before, f"{type(law).__name__} cannot produce that.")

    def align(self, law: Distribution, targets: Tensor) -> Tensor:
        """The targets in the shape of one draw's law. Only axes of length 1 may differ."""
        shape = law.batch_shape[1:]
        if _without_ones(shape) != _without_ones(targets.shape):
            raise InputError(
                f"the targets have shape {tuple(targets.shape)}, but with the "
                f"{type(self).__name__} likelihood the model predicts {tuple(shape)}. "
                f"{self._shape_advice()}"
            )
        return targets.reshape(shape)

    def observed(self, aligned: Tensor) -> Tensor:
        """Which target elements count."""
        return torch.ones_like(aligned, dtype=torch.bool)

    def log_prob(self, outputs: Tensor, targets: Tensor, log_noise: Tensor | None = None) -> Tensor:
        """Per draw and target element, 0 where ignored: `(draws, *targets.shape)`."""
        law = self.distribution_given(outputs, log_noise)
        aligned = self.align(law, targets)
        observed = self.observed(aligned)
        is_label = isinstance(law, distributions.Categorical)
        values = aligned.to(torch.long if is_label else outputs.dtype).where(observed, 0)
        return law.log_prob(values).where(observed, 0).reshape(len(outputs), *targets.shape)

    def _total(self, outputs: Tensor, targets: Tensor, log_noise: Tensor) -> Tensor:
        """The sum of `log_prob` for one draw, whose axis is left out."""
        return self.log_prob(outputs[None], targets, log_noise[None]).sum()

    def _shape_advice(self) -> str:
        return "Give the last layer one output for each target column."


@dataclass(frozen=True, kw_only=True)
class Gaussian(Likelihood):
    """y ~ N(output, noise_sd²).

    Args:
        noise_sd: One number, or one per output. None infers it with the weights, per output:
            along the last axis, or the channels of `(B, C, H, W)`.
        shared_noise: Infer one level for all outputs, as sequences of varying length need.
    """

    noise_sd: float | Sequence[float] | None = None
    shared_noise: bool = False

    def __post_init__(self) -> None:
        given: Any = self.noise_sd
        self._flag("shared_noise")
        if np.ndim(given) > 0:
            levels = tuple(real_number("Gaussian's noise_sd", sd, above=0) for sd in given)
            object.__setattr__(self, "noise_sd", levels or real_number("noise_sd", given))
        else:
            self._real("noise_sd", above=0)

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.distribution_given(outputs, None)

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        if self.noise_sd is not None:
            sd = outputs.new_tensor(self.noise_sd).reshape(1, -1)
        elif log_noise is None:
            raise InputError("Gaussian() has no noise level outside a posterior. Give noise_sd.")
        else:
            sd = _bounded(log_noise).exp()
        shape = [len(sd)] + [1] * (outputs.ndim - 1)
        if sd.shape[1] > 1:
            axis = _output_axis(outputs)
            if outputs.ndim == 2 or outputs.shape[axis] != sd.shape[1]:
                raise InputError(
                    f"there are {sd.shape[1]} noise levels, but the model returns "
                    f"{tuple(outputs.shape[1:])}. Give one noise_sd, or one per output; if the "
                    "length varies, use Gaussian(shared_noise=True)."
                )
            shape[axis] = sd.shape[1]
        return distributions.Normal(outputs, sd.reshape(shape), validate_args=False)

    def log_noise_of(self, residuals: Tensor) -> Tensor:
        if self.noise_sd is not None:
            return residuals.new_zeros(0)
        if self.shared_noise or residuals.ndim == 2:
            columns = residuals.reshape(-1, 1)
        else:
            columns = residuals.movedim(_output_axis(residuals), -1).flatten(0, -2)
        return 0.5 * columns.square().mean(0).clamp_min(1e-12).log()


@dataclass(frozen=True, kw_only=True)
class Heteroscedastic(Likelihood):
    """y ~ N(m, exp(2s) + min_sd²), from k means m and then k log scales s on the last axis.

    Args:
        min_sd: A floor under the noise. For targets on a grid, step/√12 stops its collapse.
        max_sd: A cap on exp(s), which otherwise explodes in a few draws far from the data.

    >>> outputs = torch.tensor([[[0.5, 0.693147]]])
    >>> Heteroscedastic().log_prob(outputs, torch.tensor([1.5]))
    tensor([[-1.7371]])
    """

    min_sd: float = 0.0
    max_sd: float | None = None

    def __post_init__(self) -> None:
        self._real("min_sd", at_least=0)
        self._real("max_sd", above=self.min_sd)

    def distribution(self, outputs: Tensor) -> Distribution:
        mean, scale = _means_and_scales(outputs, self)
        if self.max_sd:
            scale = scale.clamp_max(self.max_sd)
        if self.min_sd:
            scale = (scale.square() + self.min_sd**2).sqrt()
        return distributions.Normal(mean, scale, validate_args=False)

    def _shape_advice(self) -> str:
        return _TWO_PER_TARGET


@dataclass(frozen=True, kw_only=True)
class GaussianMixture(Likelihood):
    """One target from k Gaussians: k means, k log scales and then k logits (Bishop 1994).

    It suits noise that is skewed, heavy-tailed or has several peaks. The bounds on each scale are
    those of `Heteroscedastic`.
    """

    min_sd: float = 0.0
    max_sd: float | None = None

    def __post_init__(self) -> None:
        Heteroscedastic.__post_init__(self)  # type: ignore[arg-type]

    def distribution(self, outputs: Tensor) -> Blend:
        if outputs.ndim < 3 or outputs.shape[-1] % 3:
            raise InputError(
                f"the model returns {tuple(outputs.shape[1:])}, but GaussianMixture needs three "
                "outputs for each Gaussian: the means, then log scales, then logits."
            )
        shapes, logits = outputs.tensor_split([2 * outputs.shape[-1] // 3], dim=-1)
        parts = Heteroscedastic.distribution(self, shapes)  # type: ignore[arg-type]
        return Blend(parts.mean, parts.stddev, logits.log_softmax(-1))

    def _shape_advice(self) -> str:
        return "GaussianMixture predicts one target."


@dataclass(frozen=True, kw_only=True)
class StudentT(Likelihood):
    """y ~ m + exp(s) t(dof), from k means m and then k log scales s: robust to outliers.

    Args:
        dof: Degrees of freedom; above 2, so that the variance exists.
    """

    dof: float = 4.0

    def __post_init__(self) -> None:
        self._real("dof", above=2)

    def distribution(self, outputs: Tensor) -> Distribution:
        mean, scale = _means_and_scales(outputs, self)
        return distributions.StudentT(self.dof, mean, scale, validate_args=False)

    def _shape_advice(self) -> str:
        return _TWO_PER_TARGET


@dataclass(frozen=True, kw_only=True)
class Poisson(Likelihood):
    """y ~ Poisson(exp(output)), for counts."""

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Poisson(_bounded(outputs).exp(), validate_args=False)

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        values = targets.double()
        valid = (values >= 0) & (values % 1 == 0)
        _require(valid, targets, rows_before, "Poisson targets are counts: 0, 1, 2 and so on.")


@dataclass(frozen=True, kw_only=True)
class Bernoulli(Likelihood):
    """P(y = 1) = sigmoid(output), for each output by itself. The label -100 is ignored."""

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Bernoulli(logits=outputs, validate_args=False)

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        valid = (targets == 0) | (targets == 1) | ~self.observed(targets)
        _require(valid, targets, rows_before, "Bernoulli targets are 0 or 1, or -100 to ignore.")

    def observed(self, aligned: Tensor) -> Tensor:
        return aligned.double() != IGNORED_LABEL

    def _shape_advice(self) -> str:
        return 'Give one logit for each target, or use "categorical" for one logit per class.'


@dataclass(frozen=True, kw_only=True)
class Categorical(Likelihood):
    """P(y = c) = softmax(outputs)[c]. The label -100 is ignored.

    Args:
        class_dim: The axis of the model's output that holds the classes. None finds it from
            the shape of the targets.
        shift_labels: Position t predicts label t + 1, as in a causal language model. None
            finds that out from the model's own loss, where it has one.
    """

    class_dim: int | None = None
    shift_labels: bool | None = None

    def __post_init__(self) -> None:
        self._whole("class_dim", at_least=-8)
        self._flag("shift_labels")

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Categorical(logits=self._classes_last(outputs), validate_args=False)

    def resolve(self, outputs: Tensor, targets: Tensor) -> "Categorical":
        shape = outputs.shape[1:]
        if self.class_dim is not None or len(shape) <= 2:
            return self
        wanted = _without_ones(targets.shape)
        last = _without_ones(shape[:-1]) == wanted and shape[-1] > 1
        second = _without_ones((shape[0], *shape[2:])) == wanted and shape[1] > 1
        if last and second:
            raise InputError(
                f"the classes of logits {tuple(shape)} could be on axis 1 or on the last. Say "
                "which with likelihood=db.likelihoods.Categorical(class_dim=1) or (class_dim=-1)."
            )
        return replace(self, class_dim=1 if second else -1)

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        classes, values = self._classes_last(outputs).shape[-1], targets.double()
        valid = ((values >= 0) & (values < classes) & (values % 1 == 0)) | ~self.observed(values)
        rule = f"The model has {classes} classes, so labels are 0 to {classes - 1}, or -100."
        _require(valid, targets, rows_before, rule)

    def align(self, law: Distribution, targets: Tensor) -> Tensor:
        aligned = super().align(law, targets).long()
        if self.shift_labels:
            if aligned.ndim < 2:
                raise InputError("shift_labels needs a sequence of labels in each row.")
            return torch.nn.functional.pad(aligned[..., 1:], (0, 1), value=IGNORED_LABEL)
        return aligned

    def observed(self, aligned: Tensor) -> Tensor:
        return aligned != IGNORED_LABEL

    def _total(self, outputs: Tensor, targets: Tensor, log_noise: Tensor) -> Tensor:
        if type(self) is Categorical and outputs.ndim == 2 and targets.ndim == 1:
            # One operation in place of a dozen, which shows in a training step.
            return -torch.nn.functional.cross_entropy(outputs, targets.long(), reduction="sum")
        return super()._total(outputs, targets, log_noise)

    def _classes_last(self, outputs: Tensor) -> Tensor:
        shape = tuple(outputs.shape[1:])
        axis = -1 if self.class_dim is None else self.class_dim
        if self.class_dim is not None and not 0 < abs(axis) < len(shape):
            raise InputError(f"class_dim is {axis}, which is no class axis of logits {shape}.")
        if len(shape) < 2 or shape[axis] < 2:
            raise InputError(
                f'the model returns {shape}, but "categorical" needs one logit for each of at '
                'least two classes. For a single logit use "bernoulli".'
            )
        return outputs.movedim(axis if axis < 0 else axis + 1, -1)

    def _shape_advice(self) -> str:
        return "Give one class number for each prediction, not one-hot rows or probabilities."


BY_NAME: dict[str, type[Likelihood]] = {
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "student_t": StudentT,
    "poisson": Poisson,
    "bernoulli": Bernoulli,
    "categorical": Categorical,
}


def as_likelihood(given: "str | Likelihood") -> Likelihood:
    if isinstance(given, Likelihood):
        return given
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]()
    raise InputError(
        f"likelihood is {given!r}. Choose from {', '.join(map(repr, BY_NAME))}, "
        "or give an object such as db.likelihoods.Gaussian(noise_sd=0.5)."
    )


_TWO_PER_TARGET = "The last layer needs two outputs per target column: means, then log scales."


def _means_and_scales(outputs: Tensor, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    if outputs.ndim < 3 or outputs.shape[-1] % 2:
        raise InputError(
            f"the model returns {tuple(outputs.shape[1:])}, which the {type(likelihood).__name__} "
            f'likelihood cannot halve. {_TWO_PER_TARGET} For means alone use "gaussian".'
        )
    mean, log_scale = outputs.chunk(2, dim=-1)
    return mean, _bounded(log_scale).exp()


def _bounded(log_scale: Tensor) -> Tensor:
    return log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)


def _output_axis(outputs: Tensor) -> int:
    return 2 if outputs.ndim > 4 else -1


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [*shape[:1], *(length for length in shape[1:] if length != 1)]


def _require(valid: Tensor, targets: Tensor, rows_before: int, rule: str) -> None:
    if not valid.all():
        place = tuple((~valid).nonzero()[0].tolist())
        raise InputError(
            f"the targets hold {targets[place].item():g} in row {rows_before + place[0]} "
            f"(counting from 0). {rule}"
        )
