"""These likelihoods are for targets that are class labels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from dubito.data import Batch
from dubito.errors import InputError
from dubito.likelihoods.base import Likelihood, require_valid, squeezed_shape

#: This is the default `ignore_index` of torch's cross-entropy.
IGNORED_LABEL = -100
#: Soft labels may miss a sum of 1 by this much, as they do once they are rounded or in bfloat16.
_SUM_SLACK = 0.02


@dataclass(frozen=True, kw_only=True)
class Bernoulli(Likelihood):
    """Each output is the logit of a binary target of its own: P(y = 1) = sigmoid(output).

    Targets are 0, 1 or a probability, in the shape of one draw's outputs. The label -100 is
    ignored.

    Args:
        positive_weight: In fitting, a label of 1 counts so many times. It is one number, or one
            for each output.
        output_weights: In fitting, each output's labels count so many times.

    >>> db.likelihoods.Bernoulli().log_prob(torch.zeros(1, 2), torch.tensor([1, -100]))
    tensor([[-0.6931,  0.0000]])
    """

    keyword = "bernoulli"
    _shape_advice = 'Give one logit for each target, or use "categorical" for one logit per class.'

    positive_weight: Any = None
    output_weights: Any = None

    def __post_init__(self) -> None:
        self._weights("positive_weight", "output_weights")

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Bernoulli(logits=outputs, validate_args=False)

    def labels_of(
        self, targets: Tensor, outputs: Tensor, seed: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        if not targets.is_floating_point() or not (is_soft := (targets > 0) & (targets < 1)).any():
            return targets, None
        shares = targets.clamp(0, 1).to(torch.promote_types(targets.dtype, torch.float32))
        probabilities = torch.stack([1 - shares, shares], dim=-1)
        return _drawn(probabilities, seed).to(targets).where(is_soft, targets), probabilities

    def with_class_weights(self, batch: Batch, outputs: Tensor) -> Batch:
        if self.positive_weight is None and self.output_weights is None:
            return batch
        shape = (*batch.targets.shape, 2)
        positive, both = (
            self._by_target(name, batch.targets) for name in ("positive_weight", "output_weights")
        )
        weights = torch.stack([both, both * positive], dim=-1).expand(shape)
        if batch.probabilities is not None:
            return _reweighted(batch, batch.probabilities * weights)
        return _weighted(batch, weights[..., 1].where(batch.targets == 1, weights[..., 0]))

    def _by_target(self, name: str, targets: Tensor) -> Tensor:
        given = getattr(self, name)
        weights = torch.tensor(1.0 if given is None else given, device=targets.device)
        try:
            return (weights.flatten()[0] if weights.numel() == 1 else weights).expand(
                1, *targets.shape[1:]
            )
        except RuntimeError:
            theirs = "pos_weight" if name == "positive_weight" else "weight"
            raise InputError(
                f"{name} (a loss's {theirs}) has the shape {tuple(weights.shape)}, and a row has "
                f"{targets[0].numel()} outputs. Give one number, or one for each output. To "
                "weight rows, let batch= return (inputs, targets, weights)."
            ) from None

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        valid = (targets == 0) | (targets == 1) | ~self.observed(targets)
        rule = "Bernoulli targets are 0 or 1 or a probability, or -100 to ignore."
        require_valid(valid, targets, rows_before, rule)

    def observed(self, aligned: Tensor) -> Tensor:
        return aligned.double() != IGNORED_LABEL


@dataclass(frozen=True, kw_only=True)
class Categorical(Likelihood):
    """The outputs are the logits of the classes: P(y = c) = softmax(outputs)[c].

    Targets are class numbers, in the logits' shape without the class axis. The label -100 is
    ignored. Targets in the logits' own shape are probabilities q, and have the log-likelihood
    Σ q log P.

    Args:
        class_dim: The axis of the model's output that holds the classes. None finds it from
            the shape of the targets.
        shift_labels: Position t predicts label t + 1, as in a causal language model. None
            finds that out from the model's own loss, where it has one.
        class_weights: In fitting, each class's labels count so many times.
        label_smoothing: In fitting, this share of each label is spread evenly over the classes.
        ignore_index: A further label to ignore.

    >>> logits = torch.zeros(1, 1, 4)  # One draw, one row and four classes.
    >>> db.likelihoods.Categorical().log_prob(logits, torch.tensor([2])).exp()
    tensor([[0.2500]])
    """

    keyword = "categorical"
    _shape_advice = "Give a class number for each prediction, or a probability for each class."
    class_dim: int | None = None
    shift_labels: bool | None = None
    class_weights: Any = None
    label_smoothing: float = 0.0
    ignore_index: int = IGNORED_LABEL

    def __post_init__(self) -> None:
        self._whole("class_dim", at_least=-8)
        self._flag("shift_labels")
        self._weights("class_weights")
        self._real("label_smoothing", at_least=0, below=1)
        self._whole("ignore_index", at_least=-(2**63))

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Categorical(logits=self._classes_last(outputs), validate_args=False)

    def resolve(self, outputs: Tensor, targets: Tensor) -> "Categorical":
        shape = outputs.shape[1:]
        if self.class_dim is not None or len(shape) <= 2:
            return self
        wanted = squeezed_shape(targets.shape)
        last = squeezed_shape(shape[:-1]) == wanted and shape[-1] > 1
        second = squeezed_shape((shape[0], *shape[2:])) == wanted and shape[1] > 1
        if targets.shape == shape and not (last or second):
            last, second = (shape[i] > 1 and bool(_sums_to_one(targets, i).all()) for i in (-1, 1))
        if last and second:
            raise InputError(
                f"the classes of logits {tuple(shape)} could be on axis 1 or on the last. Say "
                "which with likelihood=db.likelihoods.Categorical(class_dim=1) or (class_dim=-1)."
            )
        return replace(self, class_dim=1 if second else -1)

    def labels_of(
        self, targets: Tensor, outputs: Tensor, seed: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        if not self.is_soft(targets, outputs):
            if self.ignore_index == IGNORED_LABEL:
                return targets, None
            labels = targets if targets.is_floating_point() else targets.long()
            return labels.masked_fill(labels == self.ignore_index, IGNORED_LABEL), None
        if self.shift_labels:
            raise InputError("shift_labels needs class numbers. Shift the probabilities yourself.")
        shares = self._classes_last(targets[None])[0]
        shares = shares.to(torch.promote_types(shares.dtype, torch.float32))
        if not (is_valid := _sums_to_one(shares, -1)).all():
            first = shares[~is_valid][0]
            raise InputError(
                "the targets have the logits' shape, so they are probabilities, but some run from "
                f"{first.min():g} to {first.max():g} and sum to {first.sum():g}. They must sum to "
                '1, or be all 0 to be ignored. For several labels a row, use "bernoulli".'
            )
        totals = shares.sum(-1, keepdim=True)
        shares = shares / totals.where(totals > 0, 1)
        labels = _drawn(shares, seed).where(totals[..., 0] > 0, IGNORED_LABEL)
        return labels, shares if ((shares > 0) & (shares < 1)).any() else None

    def is_soft(self, targets: Tensor, outputs: Tensor) -> bool:
        """Tell whether the targets have a value for each class, as logits like these do."""
        if targets.ndim != outputs.ndim - 1 or targets.ndim < 2:
            return False
        return self._classes_last(outputs).shape[-1] == targets.shape[self.class_dim or -1]

    def with_class_weights(self, batch: Batch, outputs: Tensor) -> Batch:
        """Apply any smoothing too, unless `log_likelihood` can do that with no soft labels."""
        shares, labels = batch.probabilities, batch.targets.long()
        if self.class_weights is None and (shares is None or not self.label_smoothing):
            return batch
        classes = self._classes_last(outputs).shape[-1]
        weights = torch.tensor(self.class_weights or [1.0] * classes, device=labels.device)
        if weights.shape != (classes,):
            raise InputError(
                f"class_weights (a loss's weight) has the shape {tuple(weights.shape)}, and the "
                f"model has {classes} classes. Give one weight for each."
            )
        labels = (_shifted(labels) if self.shift_labels else labels).clamp(0, classes - 1)
        if shares is None and not self.label_smoothing:
            return _weighted(batch, weights[labels])
        shares = torch.nn.functional.one_hot(labels, classes) if shares is None else shares
        smoothing = self.label_smoothing
        return _reweighted(batch, ((1 - smoothing) * shares + smoothing / classes) * weights)

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        classes, values = self._classes_last(outputs).shape[-1], targets.double()
        valid = ((values >= 0) & (values < classes) & (values % 1 == 0)) | ~self.observed(values)
        rule = f"The model has {classes} classes, so labels are 0 to {classes - 1}, or -100."
        require_valid(valid, targets, rows_before, rule)

    def align(self, law: Distribution, targets: Tensor) -> Tensor:
        aligned = super().align(law, targets).long()
        return _shifted(aligned) if self.shift_labels else aligned

    def observed(self, aligned: Tensor) -> Tensor:
        return aligned != IGNORED_LABEL

    def _classes_last(self, outputs: Tensor) -> Tensor:
        """Move the class axis last. `class_dim` counts axes without the one for the draws."""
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


def _shifted(labels: Tensor) -> Tensor:
    if labels.ndim < 2:
        raise InputError("shift_labels needs a sequence of labels in each row.")
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED_LABEL)


def _sums_to_one(shares: Tensor, axis: int) -> Tensor:
    """Return a mask of where the values along an axis are probabilities, or all 0."""
    totals = shares.sum(axis, dtype=torch.float32)
    return (shares >= 0).all(axis) & (((totals - 1).abs() < _SUM_SLACK) | (totals == 0))


def _drawn(probabilities: Tensor, seed: int) -> Tensor:
    """Draw a label from each set of probabilities. The likeliest would look too sure."""
    ends = probabilities.cumsum(-1)
    levels = torch.rand(ends.shape[:-1], generator=torch.Generator().manual_seed(seed))
    is_passed = (ends <= levels.to(ends)[..., None] * ends[..., -1:]).sum(-1)
    return is_passed.clamp_max(ends.shape[-1] - 1)


def _weighted(batch: Batch, factors: Tensor) -> Batch:
    """Multiply each target's weight by its factor."""
    weights = (batch.weights_like(factors) * factors).reshape(batch.rows, -1)
    return batch._replace(weights=weights.squeeze(1))


def _reweighted(batch: Batch, masses: Tensor) -> Batch:
    """Split each class's mass, `(rows, ..., classes)`, into a weight and soft labels."""
    totals = masses.sum(-1, keepdim=True)
    batch = batch._replace(probabilities=masses / totals.where(totals > 0, 1))
    return _weighted(batch, totals[..., 0])
