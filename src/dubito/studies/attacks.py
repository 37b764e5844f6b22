"""Does the uncertainty notice inputs that were made to mislead?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.data import Data
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.base.settings import real_number
from dubito.errors import InputError
from dubito.inference.beliefs import Empirical
from dubito.inference.draws import Draws
from dubito.inference.laplace.gaussian import BlockGaussian
from dubito.inference.posterior import NetworkPosterior, Posterior
from dubito.inference.stochastic.masks import Masks
from dubito.plots import style
from dubito.predictive import scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Attack:
    """Scores on inputs that were moved to mislead.

    Attributes:
        scores: `evaluate`'s at each of `sizes`, and the mean "uncertainty": entropy or variance.
    """

    sizes: Tensor
    scores: dict[str, Tensor]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Scores and uncertainty against the size of the step."""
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
    steps = sorted({0.0, *(real_number("a size", size, at_least=0) for size in sizes)})
    low, high = (
        (-math.inf, math.inf) if limits is None else (real_number("limits", x) for x in limits)
    )
    network, draws = posterior.network, posterior.draws
    are_at_hand = isinstance(posterior.belief, Empirical) and len(draws) <= _DRAWS
    if not (are_at_hand or isinstance(posterior.belief, Masks)):
        draws = posterior.belief.sample(network, draws, _DRAWS, 0)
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
