"""This module tests whether the uncertainty notices inputs of another kind."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.plots import style
from dubito.posterior import Posterior, as_posterior
from dubito.predictive import Predictive

Score = Literal["total", "epistemic", "confidence", "novelty"]


@dataclass(frozen=True, eq=False)
class Shift:
    """A shift says how well uncertainty tells two sets of inputs apart.

    Attributes:
        auroc: The chance that a shifted row scores above a familiar one; ties count half.
        symmetric_kl: For classes, between the histograms of the entropies (Maddox et al. 2019). It
            depends on the bins and is blind to direction.
        familiar: Each familiar row's score.
        shifted: Each shifted row's.
    """

    auroc: float
    symmetric_kl: float | None
    _label: str = field(repr=False)
    familiar: Tensor = field(repr=False)
    shifted: Tensor = field(repr=False)

    def plot(self, ax: "style.Axes | None" = None) -> "style.Axes":
        """Draw the distributions of the two sets' scores."""
        title = f"AUROC {self.auroc:.3f}"
        ax = style.axis(ax, self._label, "Share of rows up to this value", title)
        for index, name in enumerate(("familiar", "shifted")):
            ax.ecdf(getattr(self, name).numpy(), label=name, **style.line(index))
        return style.legend(ax, loc="lower right")


def shift(
    posterior: Posterior, familiar: Any, shifted: Any, *, score: Score | None = None
) -> Shift:
    """Measure how well uncertainty tells two sets of inputs apart.

    The AUROC is P(a shifted row's score > a familiar row's), as in Hendrycks & Gimpel (2017,
    https://arxiv.org/abs/1610.02136). A row's elements are averaged.

    Args:
        score: "total" is the entropy or the variance, "confidence" 1 less the highest
            probability, and "novelty" `posterior.novelty`.
            None means "total" for classes and "epistemic" for numbers.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.5 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> _ = model.load_state_dict({"weight": torch.tensor([[2.0]]), "bias": torch.zeros(1)})
    >>> posterior = db.fit(model, (x, y), likelihood="gaussian", method=db.Laplace())
    >>> shift(posterior, x, x + 20).auroc
    1.0
    """
    if score not in (None, *get_args(Score)):
        raise InputError(f"score is {score!r}. Choose from {', '.join(get_args(Score))}.")
    posterior = as_posterior(posterior, "shift")
    pair = [posterior.predict(inputs) for inputs in (familiar, shifted)]
    if not all(map(len, pair)):
        raise InputError("shift needs some rows of each kind.")
    is_classes = pair[0].is_classes
    chosen = score or ("total" if is_classes else "epistemic")
    inside, outside = (
        posterior.novelty(inputs).double().cpu() if chosen == "novelty" else _by_row(p, chosen)
        for inputs, p in zip((familiar, shifted), pair, strict=True)
    )
    if chosen == "epistemic" and len(pair[0].outputs) < 2:
        raise InputError('a point estimate has no epistemic part. Try score="total".')
    kl = _symmetric_kl(*(_by_row(p, "total") for p in pair)) if is_classes else None
    unit = "nats" if is_classes else "squared units of the target"
    name = f"{chosen.capitalize()} uncertainty ({unit})"
    label = {"confidence": "1 - confidence", "novelty": "Novelty"}.get(chosen, name)
    return Shift(_auroc(inside, outside), kl, label, inside, outside)


def _by_row(p: Predictive, score: str) -> Tensor:
    """Return each row's score, averaged over its elements."""
    if score == "confidence":
        p.require_kind("confidence", classes=True)
        values = p.reduce(lambda part: 1 - part.probs().amax(-1))
    else:
        values = p.epistemic if score == "epistemic" else p.entropy if p.is_classes else p.variance
    return values.reshape(len(p), -1).mean(1).double().cpu()


def _auroc(inside: Tensor, outside: Tensor) -> float:
    """Return the chance that a score outside exceeds one inside, where ties count half.

    >>> round(6 * _auroc(torch.tensor([0.1, 0.4, 0.4]), torch.tensor([0.4, 0.8])), 6)
    5.0
    """
    ordered = inside.sort().values
    ranks = (torch.searchsorted(ordered, outside, right=side) for side in (False, True))
    return sum(rank.sum().item() for rank in ranks) / (2 * len(inside) * len(outside))


def _symmetric_kl(inside: Tensor, outside: Tensor) -> float:
    """Return KL(p‖q) + KL(q‖p) between two histograms of entropies, in 29 logarithmic bins.

    Each bin gets a tiny count, so that an empty one keeps the divergence finite (Maddox et al.
    2019, https://arxiv.org/abs/1902.02476).
    """
    edges = torch.logspace(-8, 0.5, 30, dtype=torch.float64)[1:-1]
    bins = (torch.bucketize(entropies, edges, right=True) for entropies in (inside, outside))
    counts = (index.bincount(minlength=29) for index in bins)
    p, q = ((count.double() + 1e-7) / (count.sum() + 29e-7) for count in counts)
    return ((p - q) * (p / q).log()).sum().item()
