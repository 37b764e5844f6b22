"""`Predictive` is the predictive distribution for some inputs."""

import math
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dubito.data import Batch, as_tensor
from dubito.distributions import BernoulliMarginal, LatentNormal, Marginal, marginal
from dubito.errors import InputError
from dubito.likelihoods import Gaussian, Likelihood, as_likelihood
from dubito.predictive.shortcut import Shortcut
from dubito.runtime import is_traced, seeded
from dubito.settings import real_number, whole_number

#: Rows are summarised in pieces of this many elements, which stay in the processor's cache.
_PIECE_ELEMENTS = 2**17
#: Marginals are kept for outputs up to this size, since making one costs as much as a summary.
_CACHE_ELEMENTS = 2**21
#: For a row larger than this, such as a language model's, float64 would take gigabytes.
_MAX_FLOAT64_ROW = 2**20
#: A censored value that none of so many samples passes is far out as it is.
_COMPLETING_SAMPLES = 200
NUMBER_SUMMARIES = ("mean", "std", "aleatoric", "epistemic")
CLASS_SUMMARIES = ("probs", "entropy", "aleatoric", "epistemic")


class WrongKindError(InputError, AttributeError):
    """A summary of classes was asked of numbers, or the reverse."""


class _AroundLatent(Likelihood):
    """This likelihood reads outputs that hold a latent mean and variance on their last axis."""

    def __init__(self, gaussian: Likelihood) -> None:
        self._gaussian = gaussian

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.distribution_given(outputs, None)

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        noise = self._gaussian.distribution_given(outputs[..., 0], log_noise)
        return LatentNormal(noise, outputs[..., 1])


class Predictive:
    """A predictive distribution is the mean of p(y | x, θ) over the posterior's draws of θ.

    Numbers have the shape of the model's outputs, or of the means where it predicts scales
    too. Summaries are computed in float64 and returned in the outputs' type, or at least float32.

    >>> p = Predictive(torch.tensor([[[0.0, 0.0]], [[3.0, -0.693147]]]), "heteroscedastic")
    >>> p.mean, p.aleatoric, p.epistemic
    (tensor([[1.5000]]), tensor([[0.6250]]), tensor([[2.2500]]))
    >>> p.log_prob(torch.tensor([1.0]))
    tensor([-2.1110])
    """

    def __init__(
        self,
        outputs: Tensor | Shortcut,
        likelihood: str | Likelihood,
        log_noise: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> None:
        """Mix the likelihood's distributions over the draws of the outputs.

        Args:
            log_noise: The inferred noise levels, with a row for each equal group of draws.
            latent: The exact mean and variance of each group's outputs on a last axis, where
                those are Gaussian. With Gaussian noise it then takes the place of the draws.
        """
        self.source, self.log_noise, self.latent = outputs, log_noise, latent
        self._shortcut = outputs if isinstance(outputs, Shortcut) else None
        outputs = outputs.outputs if isinstance(outputs, Shortcut) else outputs
        self.device, self._shape = outputs.device, outputs.shape
        #: Where `given` is right only row by row, this makes draws that are each one function.
        self.draw_jointly: Callable[[], Predictive] | None = None
        #: Where the draws do not show it, this gives the share of the entropy that is epistemic.
        self.epistemic_share: Callable[[], Tensor] | None = None
        #: For scoring: each target's weight, its soft label with the classes last, whether its
        #: true value is only known to be larger, and that value if the target only stands in for
        #: one that cannot be predicted.
        self.weights: Tensor | None = None
        self.probabilities: Tensor | None = None
        self.censored: Tensor | None = None
        self.written: Tensor | None = None
        self.likelihood = as_likelihood(likelihood)
        least = torch.float64 if self._shortcut else torch.float32
        self.dtype = torch.promote_types(outputs.dtype, least)
        self._work_dtype = self.dtype if _row_size(outputs) > _MAX_FLOAT64_ROW else torch.float64
        self._log_noise = None if log_noise is None else log_noise.to(self._work_dtype)
        self._model = self.likelihood
        if latent is not None and type(self.likelihood) is Gaussian:
            self._components = outputs = latent
            self._model = _AroundLatent(self.likelihood)
        elif self._log_noise is not None:
            group_size = len(outputs) // len(self._log_noise)
            self._log_noise = self._log_noise.repeat_interleave(group_size, 0)
        self._marginals: dict[int, Marginal] = {}
        # A marginal with the shape and type of the real one, at the cost of a single draw.
        self.prototype = self._marginal(outputs[:1], slice(1))

    def __len__(self) -> int:
        return self._shape[1]

    def __repr__(self) -> str:
        form = "closed form" if self.is_closed_form else f"{self._shape[0]} draws"
        return f"Predictive({len(self)} rows, {form}, {self.likelihood!r})"

    @property
    def outputs(self) -> Tensor:
        """Return the network's outputs under each draw, `(draws, rows, ...)`.

        Where the summaries have closed forms, the draws are made only now.
        """
        return self._joint.given if self.is_closed_form else self.given

    @property
    def is_classes(self) -> bool:
        """Tell whether the targets are classes, and not numbers."""
        return self.prototype.is_classes

    # For any target

    @cached_property
    def aleatoric(self) -> Tensor:
        """Return the noise in the data: the mean over draws of the variance, or of the entropy."""
        if self.epistemic_share is not None:
            return self.entropy - self.epistemic
        return self._summary("aleatoric")

    @cached_property
    def epistemic(self) -> Tensor:
        """Return the doubt about the weights: the means' variance, or the mutual information.

        For classes this is H(mean p) - mean H(p) in nats, the BALD score (Houlsby et al. 2011,
        https://arxiv.org/abs/1112.5745).
        """
        if self.epistemic_share is not None:
            return self.entropy * self.epistemic_share().to(self.dtype)
        return self._summary("epistemic")

    def log_prob(self, targets: Any) -> Tensor:
        """Return log p(y | x) for each target element, and 0 where the label is ignored.

        For class probabilities q as the targets, it is Σ q log p.
        """
        targets = as_tensor(targets, "the targets").to(self.device)
        targets, probabilities = self.likelihood.labels_of(targets, self.given)
        self.align(targets)  # A wrong shape is reported before any wrong value.
        self.likelihood.check_targets(self.given, targets)
        if probabilities is not None:
            return self._log_prob_of_soft(targets, probabilities)
        pieces = [
            self._model.log_prob(outputs.to(self._work_dtype), part, self._log_noise).logsumexp(0)
            for outputs, part in self._pieces(targets)
        ]
        observed = self.likelihood.observed(self.align(targets)).reshape(targets.shape)
        values = (torch.cat(pieces) - math.log(len(self._components))).where(observed, 0)
        return values.to(self.dtype)

    def sample(self, count: int, *, seed: int = 0) -> Tensor:
        """Simulate targets, `(count, rows, ...)`. Each sample uses one draw for all rows."""
        count, seed = (
            whole_number("count", count, at_least=1),
            whole_number("seed", seed, at_least=0),
        )
        return self.sample_under(count, seed)

    # For numbers

    @cached_property
    def mean(self) -> Tensor:
        """Return the mean over the draws and the noise."""
        return self._of_numbers("mean")

    @cached_property
    def variance(self) -> Tensor:
        """Return the total variance, `aleatoric + epistemic`."""
        return self._of_numbers("variance")

    @cached_property
    def std(self) -> Tensor:
        """Return the square root of `variance`."""
        return self._of_numbers("std")

    @cached_property
    def covariance(self) -> Tensor:
        """Return the covariance of each row's outputs, with noise: `(rows, outputs, outputs)`."""
        if self.is_closed_form:
            self.require_kind("covariance", classes=False)
            if self.given.ndim > 3:  # A head's outputs are independent, but its positions are not.
                return self._joint.covariance
            return self.variance.reshape(len(self), math.prod(self.given.shape[2:])).diag_embed()
        if self._components is not self.given:
            return self._without_latent().covariance
        return self._of_numbers("covariance")

    def cdf(self, values: Any) -> Tensor:
        """Return P(y ≤ value), for one number or one per target element, in the shape given."""
        values = as_tensor(values, "the values").to(self.device, torch.float64)
        if values.isnan().any():
            raise InputError("cdf was given NaN.")
        if values.ndim == 0:
            values = values.expand(self.prototype.components.batch_shape[1:])
        self.require_kind("cdf", classes=False)
        return self.reduce(lambda part, at: part.cdf(at), self.align(values)).reshape(values.shape)

    def quantile(self, level: Any) -> Tensor:
        """Return the mixture's own quantile. A sequence of levels adds a first axis."""
        if np.ndim(level) == 0:
            return self.quantile([level])[0]
        if np.ndim(level) > 1:
            return torch.stack([*map(self.quantile, level)])
        self.require_kind("quantile", classes=False)
        levels = [real_number("the quantile's level", each, above=0, below=1) for each in level]
        if self._shortcut and (values := self._shortcut.quantiles(levels)) is not None:
            return values
        quantiles = [self._summary("quantile", each) for each in levels]
        return torch.stack(quantiles or [self.mean])[: len(levels)]

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds `level` of the probability.

        >>> p = db.Predictive(torch.zeros(1, 1), db.likelihoods.Gaussian(noise_sd=1.0))
        >>> [round(end.item(), 2) for end in p.interval(0.95)]
        [-1.96, 1.96]
        """
        self.require_kind("interval", classes=False)
        level = real_number("the interval's level", level, above=0, below=1)
        lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return lower, upper

    # For classes

    @cached_property
    def probs(self) -> Tensor:
        """Return probabilities with the classes last, or a Bernoulli's P(1) for each logit."""
        probs = self._of_classes("probs")
        return probs[..., 1] if isinstance(self.prototype, BernoulliMarginal) else probs

    @cached_property
    def entropy(self) -> Tensor:
        """Return the entropy -Σ p log p of the mean probabilities, in nats."""
        return self._of_classes("entropy")

    @cached_property
    def variation_ratio(self) -> Tensor:
        """Return the share of draws that do not vote for the class with the most votes."""
        if self.is_closed_form:
            return self._joint.variation_ratio
        return self._of_classes("variation_ratio")

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """Return a mask of the fewest classes that hold `level` together. A Bernoulli has two.

        >>> logits = torch.tensor([[[0.15, 0.5, 0.35]]]).log()
        >>> db.Predictive(logits, "categorical").prediction_set(0.8)
        tensor([[False,  True,  True]])
        """
        level = real_number("the set's level", level, above=0, below=1)
        return self._of_classes("prediction_set", level)

    # For Dubito's own use

    @cached_property
    def given(self) -> Tensor:
        """Return the outputs that the summaries rest on. A closed form has one draw for all."""
        return self.source.finished() if isinstance(self.source, Shortcut) else self.source

    @cached_property
    def _components(self) -> Tensor:
        return self.given

    @property
    def is_closed_form(self) -> bool:
        return self.draw_jointly is not None and self._shape[0] == 1

    @cached_property
    def _joint(self) -> "Predictive":
        return self if self.draw_jointly is None else self.draw_jointly()

    def sample_under(self, draws: Tensor | int, seed: int) -> Tensor:
        """Simulate targets under the draws of these indices, which wrap, or so many at random."""
        if self.draw_jointly is not None:
            return self._joint.sample_under(draws, seed)
        if self._components is not self.given:
            return self._without_latent().sample_under(draws, seed)
        with seeded(seed, self.device):
            draws = torch.randint(len(self.given), (draws,)) if isinstance(draws, int) else draws
            draws = draws % len(self.given)
            samples = self._marginal(self.given[draws], draws).components.sample()
        return samples.long() if self.is_classes else samples.to(self.dtype)

    def losses(self, targets: Tensor, censored: Tensor | None) -> Tensor:
        """Return each target's NLL, which for a censored one is that of all larger values."""
        if self.probabilities is not None:
            return -self._log_prob_of_soft(targets, self.probabilities)
        losses = -self.log_prob(targets)
        if censored is None:
            return losses
        return torch.where(censored, -(1 - self.cdf(targets)).clamp_min(1e-15).log(), losses)

    def weighted_losses(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the NLL and the weight of each observed target, flat and in float64."""
        observed = self.likelihood.observed(self.align(targets)).flatten()
        losses = self.losses(targets, self.censored).flatten()[observed].double()
        if self.weights is None:
            return losses, torch.ones_like(losses)
        return losses, self.weights.flatten()[observed].double()

    def for_scoring(self, batch: Batch) -> Self:
        """Take on the batch's weights and soft labels, and return this distribution."""
        if batch.weights is not None:
            self.weights = batch.weights_like(self.align(batch.targets))
        if batch.probabilities is not None:
            self.probabilities = batch.probabilities.reshape(*self.align(batch.targets).shape, -1)
        return self

    def scored_like(self, other: "Predictive") -> Self:
        """Take on what another distribution of the same rows has for scoring, and return this."""
        self.weights, self.probabilities = other.weights, other.probabilities
        self.censored, self.written = other.censored, other.written
        return self

    def _log_prob_of_soft(self, labels: Tensor, probabilities: Tensor) -> Tensor:
        logs = self.reduce(lambda part: part.log_probs_per_draw().logsumexp(0))
        logs = logs - math.log(len(self._components))
        values = (logs * probabilities.reshape(logs.shape).to(logs)).sum(-1)
        return (values * self.likelihood.observed(self.align(labels))).reshape(labels.shape)

    def completed(self, targets: Tensor) -> Tensor:
        """Replace each censored target by a draw from the predicted values beyond it."""
        if self.censored is None:
            return targets
        samples = self.sample(_COMPLETING_SAMPLES)
        is_beyond = samples > targets
        drawn = samples.gather(0, is_beyond.long().argmax(0, keepdim=True))[0]
        return torch.where(self.censored & is_beyond.any(0), drawn, targets)

    def summaries(self) -> dict[str, Tensor]:
        """Return the outputs of `Posterior.as_module` and of an ONNX file."""
        names = CLASS_SUMMARIES if self.is_classes else NUMBER_SUMMARIES
        return {name: getattr(self, name) for name in names}

    def align(self, targets: Tensor) -> Tensor:
        """Return the targets in the shape of the predictions."""
        return self.likelihood.align(self.prototype.components, targets)

    def reduce(self, summary: Callable[..., Tensor], *by_row: Tensor) -> Tensor:
        """Join `summary(marginal, *by_row)` over pieces of the rows, which bounds the memory."""
        try:
            pieces = [
                summary(self._marginal_of_piece(index, part), *row_values)
                for index, (part, *row_values) in enumerate(self._pieces(*by_row))
            ]
        except NotImplementedError:
            raise _no_moments_error(self.prototype.components) from None
        result = torch.cat(pieces)
        if not is_traced(result) and result.isnan().any():
            raise _no_moments_error(self.prototype.components)
        return result.to(self.dtype) if result.is_floating_point() else result

    def covers(self, targets: Tensor, level: float) -> Tensor:
        """Return whether each aligned target lies in `interval`."""
        return self.reduce(lambda part, values: part.covers(values, level), targets)

    def per_draw(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return each draw's means, or its probabilities with the classes last."""
        if self.is_closed_form:
            return self._joint.per_draw(rows)
        if self._components is not self.given:
            return self._without_latent().per_draw(rows)
        return self._marginal(self.given[:, rows]).per_draw()

    def require_kind(self, name: str, *, classes: bool) -> None:
        """Refuse the summary of this name, unless the targets are of the kind that it is for."""
        if self.is_classes != classes:
            raise WrongKindError(
                f"{name} is for classes, and these are numbers. Use mean, std or interval."
                if classes
                else f"{name} is for numbers, and these are classes. "
                "Use probs, entropy or prediction_set."
            )

    def _marginal_of_piece(self, index: int, outputs: Tensor) -> Marginal:
        """Return the marginal of one piece of the rows, and keep it where there is room."""
        part = self._marginals.get(index) or self._marginal(outputs)
        if is_traced(outputs) or self._components.numel() <= _CACHE_ELEMENTS:
            self._marginals[index] = part
        return part

    def _without_latent(self) -> "Predictive":
        """Drop the latent moments, for what is joint over outputs or rows."""
        return Predictive(self.given, self.likelihood, self._log_noise)

    def _pieces(self, *by_row: Tensor) -> list[tuple[Tensor, ...]]:
        """Split the components and these tensors by rows. A trace takes all rows as one piece."""
        if is_traced(self._components):
            return [(self._components, *by_row)]
        rows = max(1, _PIECE_ELEMENTS // max(1, _row_size(self._components)))
        parts = [self._components.split(rows, dim=1), *(tensor.split(rows) for tensor in by_row)]
        return list(zip(*parts, strict=True))

    def _marginal(self, outputs: Tensor, draws: slice | Tensor = slice(None)) -> Marginal:
        log_noise = None if self._log_noise is None else self._log_noise[draws]
        return marginal(self._model.distribution_given(outputs.to(self._work_dtype), log_noise))

    def _summary(self, name: str, *arguments: float) -> Tensor:
        """Return what the marginal's method of this name does, by the shortcut if it has that."""
        if self._shortcut and (values := self._shortcut.summary(name)) is not None:
            return values
        return self.reduce(operator.methodcaller(name, *arguments))

    def _of_numbers(self, name: str, *arguments: float) -> Tensor:
        self.require_kind(name, classes=False)
        return self._summary(name, *arguments)

    def _of_classes(self, name: str, *arguments: float) -> Tensor:
        self.require_kind(name, classes=True)
        return self._summary(name, *arguments)


def _row_size(outputs: Tensor) -> int:
    """Return the number of outputs that one row has under all the draws."""
    return len(outputs) * math.prod(outputs.shape[2:])


def _no_moments_error(distribution: Distribution) -> InputError:
    return InputError(
        f"the likelihood's {type(distribution).__name__} has no finite mean and variance, and "
        "Dubito needs both. Return a distribution that has them, or a subclass that defines them."
    )
