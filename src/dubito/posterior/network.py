"""A network's posterior is some points in weight space, and a representation around them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.data import Inputs, Placement
from dubito.errors import InputError
from dubito.network import Blueprint, Network, trials
from dubito.network.observation import Observation, observe
from dubito.posterior import conversion
from dubito.posterior.base import NO_NOVELTY, Posterior, rows_within
from dubito.posterior.draws import Draws
from dubito.posterior.estimates import LazyEstimates
from dubito.posterior.familiarity import FALSE_ALARMS, Familiarity
from dubito.posterior.representations.base import Outputs, Representation
from dubito.posterior.representations.empirical import Empirical
from dubito.posterior.representations.head import HeadGaussian
from dubito.posterior.representations.low_rank import LowRankGaussian
from dubito.posterior.stored import StoredNetwork
from dubito.predictive import Predictive
from dubito.predictive.widening import widened
from dubito.priors import holds_tensors
from dubito.runtime import BUDGET, locks, untraced
from dubito.runtime.precision import without_autocast
from dubito.settings import whole_number
from dubito.storage import codec
from dubito.storage.codec import TRANSIENT

#: ArviZ gets so many fresh draws where none are stored. Each costs a copy of the weights.
_ARVIZ_DRAWS = 100


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NetworkPosterior(Posterior):
    """A network's posterior holds points in weight space, and a way to turn them into draws.

    Attributes:
        draws: The stored points, chain after chain.
        representation: What makes draws of the outputs from those points.
        point: The point estimate that the method started from, if it made one. It is not stored.
        blueprint: What rebuilds the model on loading, where Dubito chose its architecture.
        familiarity: What ordinary inputs look like to the first stored point.
        widening: The spread grows by this factor for each unit of distance beyond the ordinary.
        observations: The number of targets behind the inferred noise levels, if that is known.
        keeps_base: A file holds even the tensors that equal the model's.
    """

    network: Network
    draws: Draws
    representation: Representation = field(default_factory=Empirical)
    chains: int = 1
    point: Draws | None = field(default=None, metadata=TRANSIENT)
    blueprint: Blueprint | None = None
    familiarity: Familiarity | None = None
    widening: float = 0.0
    observations: int = 0
    keeps_base: bool = field(default=True, metadata=TRANSIENT)

    @property
    def is_point_estimate(self) -> bool:
        return len(self.draws) == 1 and isinstance(self.representation, Empirical)

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        count = whole_number("count", count, at_least=1)
        seed, network = whole_number("seed", seed, at_least=0), self.network
        draws = self.representation.sample(network, self.draws, count, seed)
        return [network.state_dict(draws.weights[i], draws.buffers_of(i)) for i in range(count)]

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        layout = self.network.layout
        state = {name.removeprefix(self.network.prefix): t for name, t in state.items()} | {**state}
        for name, shape in layout.shapes.items():
            if name not in state or state[name].shape != shape:
                raise InputError(f"the state dict has no {name} of shape {tuple(shape)}.")
        weights = layout.flatten(state).to(self.draws.weights)
        return self.representation.log_density(weights[None]).item()

    def to_arviz(self) -> Any:
        draws, chains, representation = self.draws, self.chains, self.representation
        if not isinstance(representation, Empirical | LowRankGaussian):
            draws, chains = representation.sample(self.network, draws, _ARVIZ_DRAWS, seed=0), 1
        statistics = representation.statistics if isinstance(representation, Empirical) else {}
        return conversion.to_arviz(self.network.layout, draws, chains, statistics)

    def rows_per_piece(self, inputs: Inputs) -> int:
        """Work it out with no trial, which for Laplace could cost as much as the whole batch."""
        outputs_per_row = self.network.output_size(inputs) / (inputs.rows or 1)
        draws = self.representation.count(len(self.draws))
        return rows_within(BUDGET, draws, outputs_per_row)

    @property
    def placement(self) -> Placement:
        return self.network.placement

    @property
    def is_random(self) -> bool:
        return self.network.conventions.is_random or self.representation.is_random

    def outputs(self, inputs: Inputs) -> Outputs:
        network, representation, novelty = self.network, self.representation, None
        with self._running(inputs):
            if self.widening and self.familiarity:
                head = representation if isinstance(representation, HeadGaussian) else None
                observation = self._observed(inputs, head.head.path if head else None)
                novelty = self.familiarity(observation)[None]
            if novelty is not None and head:
                outputs = head.after(network, observation)
            else:
                outputs = representation.outputs(network, self.draws, inputs)
        if not inputs.is_traced:
            trials.finite(outputs.draws.detach())
        return outputs._replace(log_noise=self.draws.log_noise, novelty=novelty)

    def distribution(self, outputs: Outputs) -> Predictive:
        predictive = super().distribution(outputs)
        if not (self.widening and self.familiarity) or outputs.novelty is None:
            return predictive
        return widened(
            predictive, self.familiarity.factors(outputs.novelty[0, :, 0], self.widening)
        )

    def distances(self, inputs: Inputs) -> Tensor:
        """Return what `Outputs.novelty` holds, by a pass of its own."""
        if self.familiarity is None:
            raise InputError(NO_NOVELTY)
        with self._running(inputs):
            return self.familiarity(self._observed(inputs))[None]

    def scored_novelty(self, inputs: Inputs) -> Tensor:
        return self.distances(inputs)[0, :, 1]

    def novelty_limit(self, false_alarms: float) -> float:
        if self.familiarity is None:
            raise InputError(NO_NOVELTY)
        return self.familiarity.limit(false_alarms)

    def flags(self, inputs: Inputs, outputs: Outputs) -> dict[str, Tensor]:
        if self.familiarity is None:
            return {}
        both = self.distances(inputs) if outputs.novelty is None else outputs.novelty
        novelty = both[0, :, 1].to(self.placement.dtype)
        return {"unfamiliar": novelty > self.familiarity.limit(FALSE_ALARMS), "novelty": novelty}

    def _observed(self, inputs: Inputs, head: str | None = None) -> Observation:
        sites = self.familiarity.sites if self.familiarity else ()
        if len(first := self.draws) > 1 and inputs.is_traced:
            with untraced():  # A graph would hold all the draws, to pick the first.
                first = first[:1].map(torch.clone)
        return observe(self.network, first.weights[0], first.buffers_of(0), inputs, sites, head)

    @contextlib.contextmanager
    def _running(self, inputs: Inputs) -> Iterator[None]:
        """Hold the network, and name the inputs in any error. Stored draws need no holding."""
        with contextlib.ExitStack() as stack:
            if not inputs.is_traced:
                stack.enter_context(trials.as_input_error(inputs))
                stack.enter_context(without_autocast(self.placement.device))
                if self.is_random:
                    stack.enter_context(locks.turn())
                if not isinstance(self.representation, Empirical):
                    stack.enter_context(locks.modules())
            yield

    def coherent(self) -> Self:
        return replace(self, representation=self.representation.coherent())

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        names = ("draws", "representation", "familiarity")
        parts: Any = {name: codec.map_tensors(getattr(self, name), change) for name in names}
        return replace(self, network=self.network.map_tensors(change), **parts)

    def without_base(self) -> Self:
        return replace(self, keeps_base=self.blueprint is not None)

    def stored(self) -> Any:
        """Return the form that a file holds, with a `StoredNetwork` in place of the network."""
        draws, estimates, probes = self.draws, self.estimates, self.blueprint is None
        network: Any = StoredNetwork.of(self.network, draws, self.likelihood, probes=probes)
        prior: Any = self.prior
        if not self.keeps_base:
            network, draws = network.without_base(self.network, draws)
            # Its means may be the very weights that are left out.
            prior = (
                codec.Custom("one with a value for each weight") if holds_tensors(prior) else prior
            )
        estimates = estimates.settled() if isinstance(estimates, LazyEstimates) else estimates
        return replace(self, network=network, draws=draws, prior=prior, estimates=estimates)
