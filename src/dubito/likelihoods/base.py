"""This module defines what every likelihood offers, and finds one by its name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from dubito.data import Batch, require_finite
from dubito.errors import InputError
from dubito.registry import registered
from dubito.settings import Settings

#: Log scales and log rates are clamped here, so that their squares stay within float32.
MAX_LOG_SCALE = 30.0


class Likelihood(Settings, ABC):
    """A likelihood gives p(y | outputs), the distribution of the targets given the outputs.

    Subclass this and write `distribution`; the rest has defaults. The class attribute `keyword` is
    the word by which `likelihood=` asks for a class with its defaults, if it has one.

    >>> class Absolute(Likelihood):
    ...     def distribution(self, outputs):
    ...         return torch.distributions.Laplace(outputs, 0.5)
    >>> Absolute().log_prob(torch.zeros(1, 2, 1), torch.tensor([0.0, 1.0]))
    tensor([[-0., -2.]])
    """

    namespace = "likelihoods."
    keyword: ClassVar[str | None] = None
    _shape_advice: ClassVar[str] = "Give the last layer one output for each target column."

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Distribution:
        """Return the distribution of each target element, with batch shape `(draws, rows, ...)`."""

    def distribution_given(self, outputs: Tensor, log_noise: Tensor | None) -> Distribution:
        """Return the distribution, given the inferred log noise levels `(draws, k)`."""
        return self.distribution(outputs)

    def log_noise_of(self, residuals: Tensor) -> Tensor:
        """Return the `(k,)` log noise levels that these residuals suggest; empty for none."""
        return residuals.new_zeros(0)

    def means(self, width: int) -> int:
        """Return how many of the outputs, from the first on, are means in the targets' units."""
        return 0

    def resolve(self, outputs: Tensor, targets: Tensor) -> "Likelihood":
        """Settle, from one batch, whatever was left open."""
        return self

    def labels_of(
        self, targets: Tensor, outputs: Tensor, seed: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Return the targets as the other methods take them, and any soft labels behind them."""
        return targets, None

    def with_class_weights(self, batch: Batch, outputs: Tensor) -> Batch:
        """Return the batch with the likelihood's own weights among those that it carries."""
        return batch

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        """Raise `InputError` for a value that this likelihood cannot have produced."""
        require_finite(targets, "the targets", rows_before)
        distribution = self.distribution_given(outputs, outputs.new_zeros(1, 1))
        # A support that depends on the outputs can be held only against their own rows.
        support = distribution.support
        if support is None or distribution.event_shape:
            return
        if not any(isinstance(value, Tensor) for value in vars(support).values()):
            valid = support.check(targets.double()) | ~self.observed(targets)
            rule = f"{type(distribution).__name__} cannot produce that."
            require_valid(valid, targets, rows_before, rule)

    def align(self, law: Distribution, targets: Tensor) -> Tensor:
        """Return the targets in one draw's shape of `law`. Only axes of length 1 may differ."""
        shape = law.batch_shape[1:]
        if squeezed_shape(shape) != squeezed_shape(targets.shape):
            raise InputError(
                f"the targets have shape {tuple(targets.shape)}, but with the "
                f"{type(self).__name__} likelihood the model predicts {tuple(shape)}. "
                f"{self._shape_advice}"
            )
        return targets.reshape(shape)

    def observed(self, aligned: Tensor) -> Tensor:
        """Return the mask of the target elements that count."""
        return torch.ones_like(aligned, dtype=torch.bool)

    def log_prob(self, outputs: Tensor, targets: Tensor, log_noise: Tensor | None = None) -> Tensor:
        """Return log p(y | outputs) as `(draws, *targets.shape)`, with 0 where y is ignored."""
        distribution = self.distribution_given(outputs, log_noise)
        aligned = self.align(distribution, targets)
        observed = self.observed(aligned)
        is_label = isinstance(distribution, distributions.Categorical)
        values = aligned.to(torch.long if is_label else outputs.dtype).where(observed, 0)
        log_probs = distribution.log_prob(values).where(observed, 0)
        return log_probs.reshape(len(outputs), *targets.shape)


def as_likelihood(given: "str | Likelihood") -> Likelihood:
    """Return the likelihood given, or the one that a keyword names."""
    if isinstance(given, Likelihood):
        return given
    by_name = {cls.keyword: cls for cls in registered(Likelihood) if cls.keyword}
    if isinstance(given, str) and given in by_name:
        return by_name[given]()
    raise InputError(
        f"likelihood is {given!r}. Choose from {', '.join(map(repr, by_name))}, "
        "or give an object such as db.likelihoods.Gaussian(noise_sd=0.5) or nn.CrossEntropyLoss()."
    )


def clamp_log_scale(log_scale: Tensor) -> Tensor:
    return log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)


def squeezed_shape(shape: Sequence[int]) -> list[int]:
    """Return the shape without its axes of length 1, but always with the rows."""
    return [*shape[:1], *(length for length in shape[1:] if length != 1)]


def require_valid(valid: Tensor, targets: Tensor, rows_before: int, rule: str) -> None:
    """Refuse the first target that is not valid, naming its row and the rule that it breaks."""
    if not valid.all():
        place = tuple((~valid).nonzero()[0].tolist())
        raise InputError(
            f"the targets hold {targets[place].item():g} in row {rows_before + place[0]} "
            f"(counting from 0). {rule}"
        )
