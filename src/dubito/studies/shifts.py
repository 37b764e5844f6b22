"""Does the uncertainty notice inputs of another kind, or inputs that were made to mislead?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.data import Data
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.base.settings import real_number
from dubito.errors import InputError
from dubito.inference.draws import Draws
from dubito.inference.gaussian import BlockGaussian
from dubito.inference.masks import Masks
from dubito.inference.posterior import NetworkPosterior, Posterior, as_posterior
from dubito.plots import style
from dubito.predictive import Predictive, scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Score = Literal["total", "epistemic", "confidence"]
_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Shift:
    """Attributes:
    auroc: The chance that a shifted row scores above a familiar one; ties count half.
    symmetric_kl: For classes, between the histograms of the entropies (Maddox et al. 2019). It
        depends on the bins and is blind to direction.
    familiar, shifted: Each row's score.
    """

    auroc: float
    symmetric_kl: float | None
    of: str
    familiar: Tensor = field(repr=False)
    shifted: Tensor = field(repr=False)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        ax = style.axis(ax, self.of, "Share of rows up to this value", f"AUROC {self.auroc:.3f}")
        for index, name in enumerate(("familiar", "shifted")):
            ax.ecdf(getattr(self, name).numpy(), label=name, **style.line(index))
        return style.legend(ax, loc="lower right")


def shift(
    posterior: Posterior, familiar: Any, shifted: Any, *, score: Score | None = None
) -> Shift:
    """How well uncertainty tells two sets of inputs apart. A row's elements are averaged.

    Args:
        score: "total" is the entropy or the variance, and "confidence" 1 less the highest
            probability. None means "total" for classes and "epistemic" for numbers.
    """
    if score not in (None, "total", "epistemic", "confidence"):
        raise InputError(f'score is {score!r}. Choose "total", "epistemic" or "confidence".')
    pair = [as_posterior(posterior, "shift").predict(inputs) for inputs in (familiar, shifted)]
    if not all(map(len, pair)):
        raise InputError("shift needs some rows of each kind.")
    is_classes = pair[0].is_classes
    chosen = score or ("total" if is_classes else "epistemic")
    inside, outside = (_by_row(p, chosen) for p in pair)
    if chosen == "epistemic" and len(pair[0].outputs) < 2:
        raise InputError('a point estimate has no epistemic part. Try score="total".')
    kl = _symmetric_kl(*(_by_row(p, "total") for p in pair)) if is_classes else None
    unit = "nats" if is_classes else "squared units of the target"
    name = f"{chosen.capitalize()} uncertainty ({unit})"
    return Shift(
        _auroc(inside, outside),
        kl,
        "1 - confidence" if chosen == "confidence" else name,
        inside,
        outside,
    )


def _by_row(p: Predictive, score: str) -> Tensor:
    if score == "confidence":
        each = p._of_classes("confidence", lambda probs: 1 - probs.mean(0).amax(-1))
    else:
        each = p.epistemic if score == "epistemic" else p.entropy if p.is_classes else p.variance
    return each.reshape(len(p), -1).mean(1).double().cpu()


def _auroc(inside: Tensor, outside: Tensor) -> float:
    """
    >>> round(6 * _auroc(torch.tensor([0.1, 0.4, 0.4]), torch.tensor([0.4, 0.8])), 6)
    5.0
    """
    ordered = inside.sort().values
    below = sum(
        torch.searchsorted(ordered, outside, right=side).sum().item() for side in (False, True)
    )
    return below / (2 * len(inside) * len(outside))


def _symmetric_kl(inside: Tensor, outside: Tensor) -> float:
    edges = torch.logspace(-8, 0.5, 30, dtype=torch.float64)[1:-1]
    counts = [
        torch.bucketize(one, edges, right=True).bincount(minlength=29) for one in (inside, outside)
    ]
    one, other = ((count.double() + 1e-7) / (count.sum() + 29e-7) for count in counts)
    return ((one - other) * (one / other).log()).sum().item()


@dataclass(frozen=True, eq=False)
class Attack:
    """Attributes:
    scores: `evaluate`'s at each of `sizes`, and the mean "uncertainty": entropy or variance.
    """

    sizes: Tensor
    scores: dict[str, Tensor]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        is_classes = "accuracy" in self.scores
        label = "Accuracy (share), entropy (nats)" if is_classes else "Units of the target"
        ax = style.axis(ax, "Step against each input (its own units)", label)
        spread = self.scores["uncertainty"]
        lines = {"accuracy": self.scores["accuracy"], "mean entropy": spread} if is_classes else {}
        lines = lines or {"error (RMSE)": self.scores["rmse"], "predicted sd": spread.sqrt()}
        for index, (name, values) in enumerate(lines.items()):
            ax.plot(self.sizes, values, label=name, **style.line(index, marked=True))
        return style.legend(ax)


def adversarial(
    posterior: Posterior,
    data: Any,
    sizes: Sequence[float] = (0.01, 0.03, 0.1, 0.3),
    *,
    limits: tuple[float, float] | None = None,
    progress: bool | None = None,
) -> Attack:
    """FGSM: move each floating-point input by a size, against the averaged prediction.

    The gradient comes from 32 fixed draws, and for dropout from its mean network.

    Args:
        sizes: 0 is always added.
        limits: The inputs' range, such as (0, 1) for pixels.
    """
    if not isinstance(posterior, NetworkPosterior):
        raise InputError(
            "adversarial needs what db.fit returns, since it follows the network back."
        )
    sizes = [sizes] if isinstance(sizes, int | float) else sizes
    if limits is not None and not (
        isinstance(limits, Sequence) and len(limits) == 2 and limits[0] < limits[1]
    ):
        raise InputError(f"limits is {limits!r}. Give the least and the greatest input.")
    steps = sorted({0.0, *(real_number("a size", size, above=-1e-300) for size in sizes)})
    low, high = (
        (-math.inf, math.inf) if limits is None else (real_number("limits", x) for x in limits)
    )
    network, draws = posterior.network, posterior.draws
    if not isinstance(posterior.belief, Masks) and (
        len(draws) > 1 or posterior.belief.kind != "draws"
    ):
        is_plain = posterior.belief.kind != "draws" or len(draws) > _DRAWS
        draws = posterior.belief.sample(network, draws, _DRAWS, 0) if is_plain else draws
    with torch.inference_mode(False), seeded(0, network.placement.device):
        batches = list(Data(data, network.placement))
        with Run(progress=progress).stage("Attacking", len(batches)) as show:
            signs = []
            for batch in batches:
                signs.append(_signs(posterior, draws, batch))
                show(1)
        rows = []
        for size in steps:
            moved = [_moved(b, s, size, low, high) for b, s in zip(batches, signs, strict=True)]
            values = scores.pointwise(posterior._predictions(moved), with_uncertainty=True)
            rows.append(
                scores.summarise(values) | {"uncertainty": values["uncertainty"].mean().item()}
            )
    return Attack(
        torch.tensor(steps), {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    )


def _moved(batch: Batch, signs: list[Tensor], size: float, low: float, high: float) -> Batch:
    each = iter(signs)

    def move(value: Any) -> Any:
        if not _is_float(value):
            return value
        # An input that is beyond the limits already goes no further.
        return (value + size * next(each)).clamp(value.clamp_max(low), value.clamp_min(high))

    return batch._replace(inputs=batch.inputs._convert(move)) if size else batch


@torch.enable_grad()
def _signs(posterior: NetworkPosterior, draws: Draws, batch: Batch) -> list[Tensor]:
    """∇ log mean p sums the draws' ∇ log p by their shares, so one is held at a time."""
    list(posterior._predictions([batch]))  # Which refuses bad inputs and targets.
    inputs = batch.inputs._convert(lambda v: v.clone().requires_grad_() if _is_float(v) else v)
    if not (leaves := list(filter(_is_float, inputs.values))):
        raise InputError(
            "the inputs are all whole numbers, such as tokens, which have no gradient."
        )
    network, belief, centre = posterior.network, posterior.belief, posterior.draws.weights[0]

    def log_prob(index: int) -> Tensor:
        weights, buffers = draws.weights[index], draws.buffers_of(index)
        if isinstance(belief, BlockGaussian) and belief.mode != "sampled":
            near = (centre.lerp(weights, share) for share in (0, 0.01, -0.01))
            here, ahead, behind = (network.call(point, buffers, inputs) for point in near)
            outputs = here + (ahead - behind) / 0.02
        else:
            outputs = network.call(weights, buffers, inputs)
        return posterior.likelihood.log_prob(
            outputs[None], batch.targets, draws.log_noise[index, None]
        )[0]

    with torch.no_grad():
        shares = torch.stack([log_prob(index) for index in range(len(draws))]).softmax(0)
    totals = [torch.zeros_like(leaf) for leaf in leaves]
    for index, share in enumerate(shares):
        slopes = torch.autograd.grad(log_prob(index), leaves, share, materialize_grads=True)
        totals = [total - slope for total, slope in zip(totals, slopes, strict=True)]
    return [total.nan_to_num().sign() for total in totals]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
