"""What `fit` returns."""

import html
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dubito.base import storage
from dubito.base.batches import Batch, Inputs, Placement
from dubito.base.data import Data, input_batches
from dubito.base.files import as_path
from dubito.base.memory import as_device
from dubito.base.randomness import apart, seeded
from dubito.base.settings import brief, describe, whole_number
from dubito.base.shards import Team
from dubito.checks import Check, checks_to_json
from dubito.errors import InputError
from dubito.inference import conversion
from dubito.inference.beliefs import NO_DENSITY, Belief, Empirical, Outputs
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import PriorChoice
from dubito.likelihoods import Likelihood
from dubito.network import Network, trials
from dubito.network.architecture import Architecture
from dubito.predictive import Predictive, adjustments
from dubito.predictive.adjustments import Adjustment
from dubito.predictive.scores import Pointwise, pointwise

_RESOLVED = ("class_dim", "shift_labels")
_SCORED_OUTPUTS = 2**20
_ON_UNSEEN_ROWS = ("coverage", "calibration", "stacking")


class DescriptionLength(NamedTuple):
    total: float
    weights: float
    misfit: float


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Posterior(ABC):
    """What is known about a network's weights, with the checks that were run.

    Attributes:
        method: The method and its settings.
        likelihood: With whatever the data settled, such as the class axis.
        prior: The one given, or the one that the method chose; in an ensemble, for member 1.
        engine: What computed the gradients: "fused", "vmap" or "loop".
        checks: Each with a verdict and advice in plain words.
        estimates: Whatever the method says of the evidence, by name.
    """

    method: Any
    likelihood: Likelihood
    prior: PriorChoice
    engine: str
    checks: tuple[Check, ...] = ()
    estimates: Mapping[str, float] = field(default_factory=dict)
    _adjustments: tuple[Adjustment, ...] = ()

    @property
    def log_evidence(self) -> float:
        """log p(data), where the method estimates it."""
        return self._estimate("log_evidence")

    @property
    def log_occam_factor(self) -> float:
        """The log of the share of the prior's volume that the data leave."""
        return self._estimate("log_occam_factor")

    @property
    def log_ratio_to_null(self) -> float:
        """For classes, the log evidence less that of guessing. Above 0 beats guessing."""
        return self._estimate("log_ratio_to_null")

    @property
    def elbo(self) -> float:
        """VI's lower bound on the log evidence, with the KL divergence at its full weight."""
        return self._estimate("elbo")

    @property
    def description_length(self) -> DescriptionLength:
        """Of VI. It is minus the ELBO in bits, as `total`, `weights` and `misfit`."""
        return DescriptionLength(*map(self._estimate, ("bits", "weight_bits", "misfit_bits")))

    def _estimate(self, name: str) -> float:
        if name not in self.estimates:
            raise AttributeError(f"this posterior by {brief(self.method)} has no {name}.")
        return self.estimates[name]

    @abstractmethod
    def predict(self, inputs: Any) -> Predictive:
        """The predictive distribution, the same at every call."""

    @abstractmethod
    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        """State dicts for the model. Stored draws do not repeat until all are used."""

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """This posterior on another device."""

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        """Of the trainable weights in a state dict, under SWAG's or VI's Gaussian."""
        raise InputError(NO_DENSITY)

    def to_arviz(self) -> Any:
        """The draws by chain, as an xarray DataTree. It needs the package arviz-base."""
        raise InputError("this posterior has no draws of weights to convert.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which replaces an existing one only when it is complete."""
        storage.write(as_path(path), *self._file())

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), *map(str, self.checks), self._next_step()])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left">{}</td>'.format
        rows = [f"<tr>{cell(c.verdict)}{cell(html.escape(c.advice))}</tr>" for c in self.checks]
        title, *details = map(html.escape, self._heading())
        return (
            f"<p><b>{title}</b><br>{'<br>'.join(details)}</p><table>{''.join(rows)}</table>"
            f"<p><b>{html.escape(self._next_step())}</b></p>"
        )

    def _heading(self) -> list[str]:
        prior = brief(self.prior)
        if isinstance(self.prior, Mapping) and len(self.prior) > 3:
            prior = f"one for each of {len(self.prior)} groups of weights"
        return [
            f"Posterior by {brief(self.method)}",
            f"likelihood: {brief(self.likelihood)}",
            f"prior: {prior}",
            f"engine: {self.engine}",
        ]

    def _next_step(self) -> str:
        if doubts := sum(check.verdict != "ok" for check in self.checks):
            failed = any(check.verdict == "fail" for check in self.checks)
            verdict = "Do not rely on it" if failed else "Use it with care"
            return f"{verdict}: {doubts} of {len(self.checks)} checks object, and say what to try."
        if any(check.name in _ON_UNSEEN_ROWS for check in self.checks):
            return "No check objects, so it can be trusted on rows like those that it was given."
        return "No check objects, but none had unseen rows. Give validation=, or try db.report."

    @property
    def _placement(self) -> Placement:
        return Placement(torch.device("cpu"), torch.float32)

    @property
    def _range(self) -> Sequence[float] | None:
        """Of the training targets, where it is known."""
        return None

    def _has_seen(self, data: Any) -> bool:
        """Are many of these rows known to be among those that it was fitted to?"""
        return False

    def _adjusted(self, predictive: Predictive) -> Predictive:
        for adjustment in self._adjustments:
            predictive = adjustment(predictive)
        return predictive

    def _functions(self, inputs: Any) -> Predictive:
        """As `predict`, with each draw one function of all the rows."""
        return self.predict(inputs)

    @abstractmethod
    def _on(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        """Predictions for a few rows at a time, with their targets."""

    def _pointwise(self, data: Any) -> Pointwise:
        team = data.team if isinstance(data, Data) else Team.of(data)
        with team.refusing_together():
            own = pointwise(self._on(data))
        if not team.is_shared:
            return own
        parts, rows = team.gathered(own), 0
        for part in parts:
            part["row"], rows = part["row"] + rows, rows + int(part["row"][-1]) + 1
        return {name: torch.cat([part[name] for part in parts]) for name in own}

    def _file(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        (header, tensors), (steps, own) = self._stored(), adjustments.stored(self._adjustments)
        return header | {"calibration": steps, "checks": checks_to_json(self.checks)}, tensors | own

    @abstractmethod
    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header and the tensors of its file."""


def as_posterior(given: Any, function: str) -> Posterior:
    if not isinstance(given, Posterior):
        raise InputError(
            f"{function} was given a {type(given).__name__}. It needs what fit or load returns."
        )
    return given


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NetworkPosterior(Posterior):
    """Points in weight space, chain after chain, and a belief that turns them into draws."""

    network: Network
    draws: Draws
    belief: Belief = field(default_factory=Empirical)
    chains: int = 1
    #: The point estimate that the method started from, if it made one. It is not stored.
    point: Draws | None = None

    @property
    def _is_a_point(self) -> bool:
        return len(self.draws) == 1 and isinstance(self.belief, Empirical)

    def predict(self, inputs: Any) -> Predictive:
        parts, rows = [], 0
        with seeded(0, self.network.placement.device):
            for batch in input_batches(inputs, self.network.placement):
                batch.require_finite(rows)
                parts.append(self._outputs(batch))
                rows += parts[-1].draws.shape[1]
        if not parts:
            raise InputError("there are no inputs to predict for.")
        if len(shapes := {part.draws.shape[2:] for part in parts}) > 1:
            raise InputError(
                f"the batches give outputs of {len(shapes)} different shapes. "
                "Pad them to one length, or call predict on each batch."
            )
        return self._predictive(Outputs.join(parts, 1))

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        count, seed = (
            whole_number("count", count, at_least=1),
            whole_number("seed", seed, at_least=0),
        )
        draws = self.belief.sample(self.network, self.draws, count, seed)
        return [
            self.network.state_dict(draws.weights[i], draws.buffers_of(i)) for i in range(count)
        ]

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        layout = self.network.layout
        for name, shape in layout.shapes.items():
            if name not in state or state[name].shape != shape:
                raise InputError(f"the state dict has no {name} of shape {tuple(shape)}.")
        return self.belief.log_density(layout.flatten(state).to(self.draws.weights)[None]).item()

    def to_arviz(self) -> Any:
        draws, chains = self.draws, self.chains
        if self.belief.kind not in ("draws", "low_rank"):
            draws, chains = self.belief.sample(self.network, draws, 100, seed=0), 1
        statistics = self.belief.statistics if isinstance(self.belief, Empirical) else {}
        return conversion.to_arviz(self.network.layout, draws, chains, statistics)

    def to(self, device: str | torch.device) -> Self:
        place = as_device(device)
        return replace(
            self,
            network=self.network.to(place),
            draws=self.draws.map(lambda tensor: tensor.to(place)),
            belief=self.belief.mapped(lambda tensor: tensor.to(place)),
        )

    def _outputs(self, inputs: Inputs) -> Outputs:
        with trials.refusing(inputs):
            outputs = self.belief.outputs(self.network, self.draws, inputs)
        trials.finite(outputs.draws)
        return outputs

    def _predictive(self, outputs: Outputs) -> Predictive:
        found = Predictive(outputs.draws, self.likelihood, self.draws.log_noise, outputs.latent)
        return self._adjusted(found)

    @property
    def _placement(self) -> Placement:
        return self.network.placement

    def _functions(self, inputs: Any) -> Predictive:
        return replace(self, belief=self.belief.coherent()).predict(inputs)

    def _on(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        data = data if isinstance(data, Data) else Data(data, self.network.placement)
        return apart(self._predictions(data), self.network.placement.device)

    def _predictions(self, data: Iterable[Batch]) -> Iterator[tuple[Predictive, Tensor]]:
        rows = 0
        for batch in (piece for whole in data for piece in self._pieces(whole)):
            batch.inputs.require_finite(rows)
            outputs = self._outputs(batch.inputs)
            self.likelihood.check_targets(outputs.draws, batch.targets, rows)
            yield self._predictive(outputs), batch.targets
            rows += batch.rows

    def _pieces(self, batch: Batch) -> list[Batch]:
        """A language model's outputs for a whole batch, under all draws, can take gigabytes."""
        size = self.network.output_size(batch.inputs) if batch.divisible else 0
        if size <= _SCORED_OUTPUTS:
            return [batch]
        rows = max(1, batch.rows * _SCORED_OUTPUTS // size)
        return [batch.take(slice(start, start + rows)) for start in range(0, batch.rows, rows)]

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        network, (belief, own) = self.network, self.belief.stored()
        header = {
            "kind": self.belief.kind,
            "belief": belief,
            "estimates": dict(self.estimates),
            **{name: describe(getattr(self, name)) for name in ("method", "likelihood", "prior")},
            # What the data settled, which a subclass of the user's own would otherwise lose.
            "resolved": {
                n: getattr(self.likelihood, n) for n in _RESOLVED if hasattr(self.likelihood, n)
            },
            "output": describe(network.output),
            "by_rows": network.placement.by_rows,
            "engine": self.engine,
            "chains": self.chains,
            "checks": checks_to_json(self.checks),
            "architecture": asdict(Architecture.of(network.module)),
            "trainable": list(network.layout.shapes),
        }
        drawn: Mapping[str, Any] = network.layout.shapes | dict(self.draws.buffers)
        tensors = {f"fixed/{n}": t for n, t in network.tensors.items() if n not in drawn}
        tensors |= {
            f"padding/{n}": values for n, (_, values) in network.layout.padding_rows.items()
        }
        tensors |= {f"belief/{name}": tensor for name, tensor in own.items()}
        return header, tensors | {f"draws/{n}": t for n, t in self.draws.tensors().items()}
