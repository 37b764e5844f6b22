"""This module makes a SWAG posterior from the snapshots of a training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dubito.algorithms.moments import IterateMoments
from dubito.errors import InputError
from dubito.fitting import fit
from dubito.inference import Problem, mean_log_likelihood
from dubito.methods import noise
from dubito.methods.base import Method
from dubito.methods.swag.method import SWAG
from dubito.network import private_copy, tensors_of
from dubito.network.modules import unwrapped
from dubito.optim import parameters
from dubito.posterior import Draws, NetworkPosterior, Posterior
from dubito.runtime import Run
from dubito.settings import whole_number
from dubito.storage.codec import TRANSIENT

_OTHER_MODEL = "the state is not that of a collector for this model."


class SWAGCollector:
    """A collector gathers SWAG's moments from a model as it trains.

    They are the weights' mean and variance, and their last `rank` deviations (Maddox et al. 2019,
    https://arxiv.org/abs/1902.02476). Call `collect` once an epoch, while the rate is high and
    constant. It collects the parameters that are trainable at the first call, also if they are
    frozen later, and refuses to go on once any other has changed.

    >>> model = nn.Linear(2, 1)
    >>> collector = SWAGCollector(model)
    >>> for epoch in range(3):
    ...     collector.collect()  # after the epoch's training
    >>> collector.state_dict()["count"]
    3
    """

    def __init__(self, model: nn.Module, *, rank: int = 20) -> None:
        self._model, self._method = unwrapped(model), SWAG(rank=rank)
        weights = self._trainable()
        tensors = weights | dict(self._model.named_buffers())
        self._start = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in tensors.items()
            if not is_lazy(tensor) and tensor.layout == torch.strided
        }
        self._shapes: dict[str, torch.Size] = {}
        self._checksums: dict[str, int] = {}
        self._moments = IterateMoments.empty(torch.empty(0), self._method.rank)

    def collect(self) -> None:
        """Take a snapshot of the model's weights."""
        if self._moments.count:
            self._require_same_model()
        else:
            self._fix_layout(list(self._trainable()))
        tensors = dict(self._model.named_parameters())
        weights = {name: tensors[name].detach() for name in self._shapes}
        parameters.require_finite(weights)
        mean = self._moments.mean
        self._moments.add(torch.cat([t.reshape(-1).to(mean) for t in weights.values()]))

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and numbers, for `torch.save` beside the optimiser's."""
        layout = {"names": list(self._shapes), "checksums": dict(self._checksums)}
        return vars(self._moments) | layout | {"start": dict(self._start)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave, with the parameters that were collected then."""
        names, tensors = state.get("names"), dict(self._model.named_parameters())
        if names is None or not set(names) <= tensors.keys():
            raise InputError(_OTHER_MODEL)
        parameters.require_initialised({name: tensors[name] for name in names})
        if state["mean"].shape != (sum(tensors[name].numel() for name in names),):
            raise InputError(_OTHER_MODEL)
        rank = whole_number("the state's rank", state["rank"], at_least=0)
        self._method = replace(self._method, rank=rank)
        self._start = dict(state.get("start", {}))
        if not state["count"]:
            self._moments = IterateMoments.empty(torch.empty(0), rank)
            return
        self._fix_layout(names)
        self._checksums, like = dict(state.get("checksums", {})), self._moments.mean
        deviations = [deviation.to(like) for deviation in state["deviations"]]
        self._moments = IterateMoments(
            rank, state["count"], state["mean"].to(like), state["squares"].to(like), deviations
        )

    def averaged(self) -> nn.Module:
        """Return a copy of the model with the mean of the snapshots, which is SWA.

        It is in eval mode. BatchNorm statistics need `torch.optim.swa_utils.update_bn`.
        """
        if not self._moments.count:
            raise InputError("there is nothing to average, since collect has not been called.")
        self._require_same_model()
        model = private_copy(self._model)
        tensors = tensors_of(model)
        means = self._moments.mean.split([shape.numel() for shape in self._shapes.values()])
        for (name, shape), mean in zip(self._shapes.items(), means, strict=True):
            tensors[name].detach().copy_(mean.view(shape))
        return model

    def posterior(
        self, data: Any, *, draws: int = 30, scale: float | None = None, **options: Any
    ) -> Posterior:
        """Return the posterior of `db.SWAG`.

        The data give the BatchNorm statistics, the noise and the checks. With `validation`, it is
        compared with the model as it was when the collector was made or as it is now, whichever
        is the better.

        Args:
            options: As for `db.fit`, of which `likelihood` is required.
        """
        if self._moments.count < 2:
            raise InputError(
                f"SWAG needs two snapshots, and collect was called {self._moments.count} times."
            )
        self._require_same_model()
        swag = replace(self._method, draws=draws, scale=scale)
        method = _Collected(swag, self._moments, self._shapes, self._start)
        with parameters.training_only(self._model, self._shapes):
            return fit(self._model, data, method=method, **options)

    def _trainable(self) -> dict[str, Tensor]:
        """Return the parameters that are not frozen, if they can be collected."""
        weights = parameters.trainable(self._model)
        if not any(is_lazy(tensor) or tensor.numel() for tensor in weights.values()):
            raise InputError("the model has no trainable parameters. Unfreeze at least one layer.")
        parameters.require_real(weights)
        return weights

    def _fix_layout(self, names: Sequence[str]) -> None:
        """Start empty moments for these parameters, and note the values of all others."""
        tensors = dict(self._model.named_parameters())
        parameters.require_initialised(tensors)
        self._shapes = {name: tensors[name].shape for name in names}
        self._checksums = {n: _checksum(t) for n, t in tensors.items() if n not in self._shapes}
        # Half precision is too coarse for the small differences between snapshots.
        is_double = any(tensors[name].dtype == torch.float64 for name in names)
        size = sum(shape.numel() for shape in self._shapes.values())
        like = tensors[names[0]].new_empty(
            size, dtype=torch.float64 if is_double else torch.float32
        )
        self._moments = IterateMoments.empty(like, self._method.rank)

    def _require_same_model(self) -> None:
        """Refuse a model in which anything but the collected weights has changed."""
        tensors = dict(self._model.named_parameters())
        parameters.require_initialised(tensors)
        known = {*self._shapes, *self._checksums}
        reshaped = [n for n in self._shapes if n in tensors and tensors[n].shape != self._shapes[n]]
        added = [n for n, t in tensors.items() if n not in known and t.requires_grad]
        if changed := [*sorted(known - tensors.keys()), *reshaped, *added]:
            raise InputError(
                f"{changed[0]} was added, removed or reshaped after the first snapshot. "
                "Make a new collector after changing the model."
            )
        for name, checksum in self._checksums.items():
            if _checksum(tensors[name]) != checksum:
                raise InputError(
                    f"{name} was frozen at the first snapshot and has changed since, so the "
                    "snapshots lack it. Unfreeze it before the first collect, or make a new "
                    "collector now."
                )


def _checksum(tensor: Tensor) -> int:
    """Return a number that changes with the values, and is the same on any device."""
    values = tensor.detach()
    values = torch.view_as_real(values) if values.is_complex() else values
    return int(values.float().view(torch.int32).sum(dtype=torch.int64))


@dataclass(frozen=True)
class _Collected(Method):
    """This method is SWAG with moments that were collected already, so it runs no SGD."""

    swag: SWAG
    moments: IterateMoments = field(metadata=TRANSIENT)
    shapes: Mapping[str, torch.Size] = field(metadata=TRANSIENT)
    start: Mapping[str, Tensor] = field(metadata=TRANSIENT)

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        layout = problem.network.layout
        if cut_off := [name for name in self.shapes if name not in layout.shapes]:
            raise InputError(
                f"{cut_off[0]} was collected, but the model cuts it off from its gradient. "
                "Freeze it before the first collect."
            )

        def arranged(vector: Tensor) -> Tensor:
            return layout.reordered(vector[None], list(self.shapes))[0].to(problem.starts.weights)

        moments = replace(
            self.moments,
            mean=arranged(self.moments.mean),
            squares=arranged(self.moments.squares),
            deviations=[arranged(deviation) for deviation in self.moments.deviations],
        )
        posterior = self.swag.from_moments(problem, moments, run)
        return replace(noise.mended(problem, posterior, run), point=self._point(problem))

    def _point(self, problem: Problem) -> Draws:
        """Return the first weights or the last, whichever predict validation rows better."""
        if not problem.validation_sample:
            return problem.starts
        layout, tensors = problem.network.layout, problem.network.tensors
        first = {
            name: self.start[name].to(tensor)
            for name, tensor in tensors.items()
            if name in self.start and self.start[name].shape == tensor.shape
        }
        first = tensors | first
        buffers = {name: first[name][None] for name in problem.starts.buffers}
        start = Draws(layout.flatten(first)[None], problem.starts.log_noise, buffers)
        both = Draws.join([start, problem.starts])
        fits = mean_log_likelihood(problem, both, problem.validation_sample)
        return problem.with_fitted_noise(start) if fits[0] > fits[1] else problem.starts
