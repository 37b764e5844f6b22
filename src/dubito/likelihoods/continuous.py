"""These likelihoods are for targets that are real numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, distributions
from torch.distributions import Distribution

from dubito.distributions import TransformedMixture
from dubito.distributions.transformed import exact_constant
from dubito.errors import InputError
from dubito.likelihoods.base import Likelihood, clamp_log_scale
from dubito.settings import real_number

_TWO_PER_TARGET = "The last layer needs two outputs per target column: means, then log scales."
#: This floor keeps the log noise finite where a model fits its targets exactly.
_MIN_NOISE_VARIANCE = 1e-12


@dataclass(frozen=True, kw_only=True)
class Gaussian(Likelihood):
    """Each target is its output plus Gaussian noise: y ~ N(output, noise_sd²).

    Args:
        noise_sd: One number, or one per output. None infers it with the weights, per output:
            along the last axis, or the channels of `(B, C, H, W)`.
        shared_noise: Infer one level for all outputs, as sequences of varying length need.

    >>> outputs = torch.zeros(1, 2, 1)  # One draw, two rows and one output.
    >>> db.likelihoods.Gaussian(noise_sd=1.0).log_prob(outputs, torch.tensor([0.0, 1.0]))
    tensor([[-0.9189, -1.4189]])
    """

    keyword = "gaussian"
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
            sd = clamp_log_scale(log_noise).exp()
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

    def means(self, width: int) -> int:
        return width

    def log_noise_of(self, residuals: Tensor) -> Tensor:
        if self.noise_sd is not None:
            return residuals.new_zeros(0)
        if self.shared_noise or residuals.ndim == 2:
            columns = residuals.reshape(-1, 1)
        else:
            columns = residuals.movedim(_output_axis(residuals), -1).flatten(0, -2)
        return 0.5 * columns.square().mean(0).clamp_min(_MIN_NOISE_VARIANCE).log()


@dataclass(frozen=True, kw_only=True)
class Heteroscedastic(Likelihood):
    """The network predicts its own noise: y ~ N(m, exp(2s) + min_sd²).

    The last axis holds k means m and then k log scales s (Nix and Weigend 1994,
    https://doi.org/10.1109/ICNN.1994.374138).

    Args:
        min_sd: A floor under the noise. For targets on a grid, step/√12 stops its collapse.
        max_sd: A cap on exp(s), which otherwise explodes in a few draws far from the data.

    >>> outputs = torch.tensor([[[0.5, 0.693147]]])
    >>> Heteroscedastic().log_prob(outputs, torch.tensor([1.5]))
    tensor([[-1.7371]])
    """

    keyword = "heteroscedastic"
    _shape_advice = _TWO_PER_TARGET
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
            scale = (scale.square() + exact_constant(self.min_sd**2, scale)).sqrt()
        return distributions.Normal(mean, scale, validate_args=False)

    def means(self, width: int) -> int:
        return width // 2


@dataclass(frozen=True, kw_only=True)
class GaussianMixture(Likelihood):
    """One target comes from a mixture of k Gaussians: y ~ Σ_j softmax(a)_j N(m_j, exp(2 s_j)).

    The last axis holds k means m, k log scales s and then k logits a, as in a mixture density
    network (Bishop 1994, https://publications.aston.ac.uk/id/eprint/373/). It suits noise that is
    skewed, heavy-tailed or has several peaks. The bounds on each scale are those of
    `Heteroscedastic`.

    >>> outputs = torch.tensor([[[-2.0, 2.0, 0.0, 0.0, 0.0, 0.0]]])  # Equal peaks at -2 and 2.
    >>> db.likelihoods.GaussianMixture().distribution(outputs).variance.round()
    tensor([[5.]])
    """

    _shape_advice = "GaussianMixture predicts one target."
    min_sd: float = 0.0
    max_sd: float | None = None

    def __post_init__(self) -> None:
        Heteroscedastic.__post_init__(self)  # type: ignore[arg-type]

    def distribution(self, outputs: Tensor) -> TransformedMixture:
        if outputs.ndim < 3 or outputs.shape[-1] % 3:
            raise InputError(
                f"the model returns {tuple(outputs.shape[1:])}, but GaussianMixture needs three "
                "outputs for each Gaussian: the means, then log scales, then logits."
            )
        shapes, logits = outputs.tensor_split([2 * outputs.shape[-1] // 3], dim=-1)
        parts = Heteroscedastic.distribution(self, shapes)  # type: ignore[arg-type]
        # Along a short last axis, softmax takes ten times as long.
        log_shares = logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)
        return TransformedMixture(parts.mean, parts.stddev, log_shares)

    def means(self, width: int) -> int:
        return width // 3


@dataclass(frozen=True, kw_only=True)
class StudentT(Likelihood):
    """Heavy tails make this likelihood robust to outliers: y ~ m + exp(s) t(dof).

    The last axis holds k means m and then k log scales s.

    Args:
        dof: Degrees of freedom; above 2, so that the variance exists.

    >>> db.likelihoods.StudentT(dof=4).distribution(torch.zeros(1, 1, 2)).variance
    tensor([[[2.]]])
    """

    keyword = "student_t"
    _shape_advice = _TWO_PER_TARGET
    dof: float = 4.0

    def __post_init__(self) -> None:
        self._real("dof", above=2)

    def distribution(self, outputs: Tensor) -> Distribution:
        mean, scale = _means_and_scales(outputs, self)
        return distributions.StudentT(self.dof, mean, scale, validate_args=False)

    def means(self, width: int) -> int:
        return width // 2


def _means_and_scales(outputs: Tensor, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """Split the last axis into the means and the scales, which it holds as logs."""
    if outputs.ndim < 3 or outputs.shape[-1] % 2:
        raise InputError(
            f"the model returns {tuple(outputs.shape[1:])}, which the {type(likelihood).__name__} "
            f'likelihood cannot halve. {_TWO_PER_TARGET} For means alone use "gaussian".'
        )
    mean, log_scale = outputs.chunk(2, dim=-1)
    return mean, clamp_log_scale(log_scale).exp()


def _output_axis(outputs: Tensor) -> int:
    """Return the axis that noise levels run along: an image's channels, or else the last."""
    return 2 if outputs.ndim > 4 else -1
