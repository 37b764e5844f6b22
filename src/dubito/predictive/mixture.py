"""The predictive distribution for some inputs."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from dubito.base.batches import as_tensor
from dubito.base.randomness import seeded
from dubito.base.settings import real_number, whole_number
from dubito.errors import InputError
from dubito.likelihoods import Gaussian, Likelihood, as_likelihood
from dubito.predictive import classes, numbers

#: Rows are summarised in pieces of this many elements, which stay in the processor's cache.
_PIECE = 2**17
_KEPT = 2**21


class WrongKindError(InputError, AttributeError):
    """A summary of classes was asked of numbers, or the reverse."""


class _AroundLatent(Likelihood):
    """For outputs that hold a latent mean and variance on their last axis."""

    def __init__(self, gaussian: Likelihood) -> None:
        self._gaussian = gaussian

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.distribution_given(outputs, None)

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        noise = self._gaussian.distribution_given(outputs[..., 0], log_noise)
        return numbers.Widened(noise, outputs[..., 1])


class Predictive:
    """p(y | x) = mean over draws of p(y | x, θ).

    Numbers have the shape of the model's outputs, or of the means where it predicts scales
    too. Summaries are computed in float64 and returned in the outputs' type, or at least float32.

    Attributes:
        outputs: The network's outputs under each draw, `(draws, rows, ...)`.

    >>> p = Predictive(torch.tensor([[[0.0, 0.0]], [[3.0, -0.693147]]]), "heteroscedastic")
    >>> p.mean, p.aleatoric, p.epistemic
    (tensor([[1.5000]]), tensor([[0.6250]]), tensor([[2.2500]]))
    >>> p.log_prob(torch.tensor([1.0]))
    tensor([-2.1110])
    """

    def __init__(
        self,
        outputs: Tensor,
        likelihood: str | Likelihood,
        log_noise: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> None:
        """`log_noise` has a row for each of some equal groups of draws.

        `latent` has the exact mean and variance of each group's outputs on a last axis, where
        those are Gaussian. With Gaussian noise it then takes the place of the draws.
        """
        self.outputs, self._given = outputs, (log_noise, latent)
        self.likelihood = as_likelihood(likelihood)
        self._dtype = torch.promote_types(outputs.dtype, torch.float32)
        # For a row as large as a language model's, float64 would take gigabytes.
        self._precise = self._dtype if outputs[:, :1].numel() > 2**22 else torch.float64
        self._log_noise = None if log_noise is None else log_noise.to(self._precise)
        self._components, self._model = outputs, self.likelihood
        if latent is not None and type(self.likelihood) is Gaussian:
            self._components, self._model = latent, _AroundLatent(self.likelihood)
        elif self._log_noise is not None:
            self._log_noise = self._log_noise.repeat_interleave(
                len(outputs) // len(self._log_noise), 0
            )
        self._laws: dict[int, Distribution] = {}
        # A law with the shape and type of the real one, at the cost of a single draw.
        self._outline = self._law(self._components[:1], slice(1))

    def __len__(self) -> int:
        return self.outputs.shape[1]

    def __repr__(self) -> str:
        return f"Predictive({len(self)} rows, {len(self.outputs)} draws, {self.likelihood!r})"

    @property
    def is_classes(self) -> bool:
        """The targets are classes, and not numbers."""
        return classes.is_classes(self._outline)

    # For any target

    @cached_property
    def aleatoric(self) -> Tensor:
        """Noise in the data, as the mean over draws of the variance, or of the entropy."""
        if self.is_classes:
            return self._of_classes("aleatoric", lambda probs: classes.entropy(probs).mean(0))
        return self._map_rows(numbers.aleatoric)

    @cached_property
    def epistemic(self) -> Tensor:
        """What more data would remove, as the means' variance or the mutual information."""
        if self.is_classes:
            return self._of_classes("epistemic", classes.mutual_information)
        return self._map_rows(numbers.epistemic)

    def log_prob(self, targets: Any) -> Tensor:
        """One value per target element, 0 where the label is ignored."""
        targets = self._checked(targets)
        pieces = [
            self._model.log_prob(outputs.to(self._precise), part, self._log_noise).logsumexp(0)
            for outputs, part in self._pieces(targets)
        ]
        observed = self.likelihood.observed(self._aligned(targets)).reshape(targets.shape)
        values = (torch.cat(pieces) - math.log(len(self._components))).where(observed, 0)
        return values.to(self._dtype)

    def sample(self, count: int, *, seed: int = 0) -> Tensor:
        """Simulated targets, `(count, rows, ...)`. Each sample uses one draw for all rows."""
        if self._components is not self.outputs:
            return self._of_draws().sample(count, seed=seed)
        count = whole_number("count", count, at_least=1)
        with seeded(whole_number("seed", seed, at_least=0), self.outputs.device):
            draws = torch.randint(len(self.outputs), (count,))
            samples = self._law(self.outputs[draws], draws).sample()
        return samples.long() if self.is_classes else samples.to(self._dtype)

    # For numbers

    @cached_property
    def mean(self) -> Tensor:
        """Over the draws and the noise."""
        return self._of_numbers("mean", numbers.mean)

    @cached_property
    def variance(self) -> Tensor:
        """`aleatoric + epistemic`."""
        return self._of_numbers("variance", numbers.variance)

    @cached_property
    def std(self) -> Tensor:
        """The root of `variance`."""
        return self._of_numbers("std", lambda law: numbers.variance(law).sqrt())

    @cached_property
    def covariance(self) -> Tensor:
        """Between the outputs of each row, noise included, as `(rows, outputs, outputs)`."""
        return self._of_draws()._of_numbers("covariance", numbers.covariance)

    def cdf(self, values: Any) -> Tensor:
        """P(y ≤ value), for one number or one per target element, in the shape given."""
        values = as_tensor(values, "the values").to(self.outputs.device, torch.float64)
        if values.isnan().any():
            raise InputError("cdf was given NaN.")
        if values.ndim == 0:
            values = values.expand(self._outline.batch_shape[1:])
        self._require(False, "cdf")
        return self._map_rows(numbers.cdf, self._aligned(values)).reshape(values.shape)

    def quantile(self, level: Any) -> Tensor:
        """The mixture's own quantile; a sequence of levels adds a first axis."""
        if np.ndim(level) > 0:
            return torch.stack([self.quantile(one) for one in level] or [self.mean])[: len(level)]
        level = real_number("the quantile's level", level, above=0, below=1)
        return self._of_numbers("quantile", lambda law: numbers.quantile(law, level))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The ends of the central interval that holds `level` of the probability."""
        self._require(False, "interval")
        level = real_number("the interval's level", level, above=0, below=1)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    # For classes

    @cached_property
    def probs(self) -> Tensor:
        """Class probabilities with the classes last; for a Bernoulli P(1), like the logits."""
        probs = self._of_classes("probs", lambda probs: probs.mean(0))
        return probs[..., 1] if isinstance(self._outline, Bernoulli) else probs

    @cached_property
    def entropy(self) -> Tensor:
        """Of the mean probabilities, in nats."""
        return self._of_classes("entropy", lambda probs: classes.entropy(probs.mean(0)))

    @cached_property
    def variation_ratio(self) -> Tensor:
        """The share of draws that do not vote for the class with the most votes."""
        return self._of_classes("variation_ratio", classes.variation_ratio)

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """A mask of the fewest classes that hold `level` together; a Bernoulli has two."""
        level = real_number("the set's level", level, above=0, below=1)
        return self._of_classes(
            "prediction_set", lambda probs: classes.smallest_set(probs.mean(0), level)
        )

    def _aligned(self, targets: Tensor) -> Tensor:
        """The targets in the shape of the predictions."""
        return self.likelihood.align(self._outline, targets)

    def _map_rows(self, summary: Callable[..., Tensor], *by_row: Tensor) -> Tensor:
        """Join `summary(law, *by_row)` over pieces of the rows, to bound the memory."""
        try:
            pieces = [
                summary(self._law_of_piece(index, part), *rest)
                for index, (part, *rest) in enumerate(self._pieces(*by_row))
            ]
        except NotImplementedError:
            raise _lacking(self._outline) from None
        result = torch.cat(pieces)
        if result.isnan().any():
            raise _lacking(self._outline)
        return result.to(self._dtype) if result.is_floating_point() else result

    def _law_of_piece(self, index: int, outputs: Tensor) -> Distribution:
        """Kept where there is room, since making a law costs as much as a summary of it."""
        law = self._laws.get(index) or self._law(outputs)
        if self._components.numel() <= _KEPT:
            self._laws[index] = law
        return law

    def _covered(self, targets: Tensor, level: float) -> Tensor:
        """Whether each aligned target lies in `interval`."""
        return self._map_rows(lambda law, part: numbers.covered(law, part, level), targets)

    def _rescaled(self, shift: float, factor: float) -> "Predictive":
        """Of shift + factor y, for an exact model with one noise level."""
        assert isinstance(self.likelihood, Gaussian)
        assert isinstance(self.likelihood.noise_sd, float)
        mean, variance = self._components.unbind(-1)
        latent = torch.stack([shift + factor * mean, factor**2 * variance], -1)
        noise = Gaussian(noise_sd=factor * self.likelihood.noise_sd)
        return Predictive(shift + factor * self.outputs, noise, latent=latent)

    def _by_draw(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Each draw's means, or its probabilities with the classes last."""
        law = self._of_draws()._law(self.outputs[:, rows])
        return classes.probabilities(law) if self.is_classes else law.mean

    def _of_draws(self) -> "Predictive":
        """For what is joint over outputs or rows, which only the draws know."""
        return Predictive(self.outputs, self.likelihood, self._log_noise)

    def _pieces(self, *by_row: Tensor) -> list[tuple[Tensor, ...]]:
        rows = max(1, _PIECE // max(1, self._components[:, :1].numel()))
        parts = [self._components.split(rows, dim=1), *(tensor.split(rows) for tensor in by_row)]
        return list(zip(*parts, strict=True))

    def _law(self, outputs: Tensor, draws: slice | Tensor = slice(None)) -> Distribution:
        log_noise = None if self._log_noise is None else self._log_noise[draws]
        return self._model.distribution_given(outputs.to(self._precise), log_noise)

    def _checked(self, targets: Any) -> Tensor:
        tensor = as_tensor(targets, "the targets").to(self.outputs.device)
        self._aligned(tensor)
        self.likelihood.check_targets(self.outputs, tensor)
        return tensor

    def _of_numbers(self, name: str, summary: Callable[[Distribution], Tensor]) -> Tensor:
        self._require(False, name)
        return self._map_rows(summary)

    def _of_classes(self, name: str, summary: Callable[[Tensor], Tensor]) -> Tensor:
        self._require(True, name)
        return self._map_rows(lambda law: summary(classes.probabilities(law)))

    def _require(self, is_classes: bool, name: str) -> None:
        if self.is_classes and not is_classes:
            raise WrongKindError(
                f"{name} is for numbers, and these are classes. "
                "Use probs, entropy or prediction_set."
            )
        if is_classes and not self.is_classes:
            raise WrongKindError(
                f"{name} is for classes, and these are numbers. Use mean, std or interval."
            )


def _lacking(law: Distribution) -> InputError:
    return InputError(
        f"the likelihood's {type(law).__name__} has no finite mean and variance, and Dubito needs "
        "both. Return a law that has them, or a subclass that defines them."
    )
