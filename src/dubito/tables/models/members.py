"""The default model mixes members, such as a linear model and a network, by how well they predict.

All members are draws of one `AdditiveNetwork`. In a linear member's, the layers are zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubito.network import Network
from dubito.posterior import Draws, Empirical, NetworkPosterior
from dubito.priors import DEFAULT_PRIOR
from dubito.tables.encoding import ClassOutcome, Encoding
from dubito.tables.encoding.gaps import FILLINGS
from dubito.tables.linear import MixedModel
from dubito.tables.models.network import TableNetwork, Weights, biases
from dubito.tables.models.parametrisation import Parametrisation

#: A row counts against a member by at most so many nats, so that no outlier decides alone.
_MAX_ROW_LOSS = 6.0
#: A member with less weight than this is left out, since a far worse one would spoil the mean.
_MIN_SHARE = 0.15
#: The bootstrap takes so many samples, of at most so many sums of rows.
_SAMPLES, _MAX_UNITS = 1000, 1000


@dataclass(frozen=True)
class MixtureMember(ABC):
    """A member is one kind of model, fitted to some rows."""

    encoding: Encoding

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> Weights:
        """Return so many draws."""

    def enough_of(self, count: int) -> int:
        """Return that count of draws, or as many different ones as there are."""
        return count


@dataclass(frozen=True)
class LinearMember(MixtureMember):
    """A linear member has the terms alone, and noise of one size."""

    model: MixedModel

    def draw(self, count: int, rng: np.random.Generator) -> Weights:
        coefficients, noise = map(torch.from_numpy, self.model.draw(count, rng))
        return Weights(biases(self.encoding, noise), coefficients)


@dataclass(frozen=True)
class SampledMember(MixtureMember):
    """A sampled member holds the draws of a network and of the terms beside it.

    Attributes:
        sampled: The sampler's own posterior, for its checks and statistics.
    """

    network: TableNetwork
    sampled: NetworkPosterior
    parametrisation: Parametrisation

    def draw(self, count: int, rng: np.random.Generator) -> Weights:
        stored = self.sampled.draws.weights
        return self.parametrisation.weights(stored[_evenly(count, len(stored))].cpu(), rng)

    def enough_of(self, count: int) -> int:
        return min(count, len(self.sampled.draws))


def shares(losses: Tensor, units: Tensor, weights: Tensor) -> Tensor:
    """Return each member's chance of predicting best, given held-out NLLs `(rows, members)`.

    These are pseudo-BMA+ weights (Yao et al. 2018, https://arxiv.org/abs/1704.02030): the mean of
    softmax(-total NLL) over a Bayesian bootstrap of the `units`, whose rows may err together.
    """
    losses = losses.nan_to_num(1e30, 1e30)
    excess = (losses - losses.amin(1, keepdim=True)).clamp_max(_MAX_ROW_LOSS)
    excess = excess * (weights / weights.double().mean())[:, None]
    codes = units.unique(return_inverse=True)[1] % _MAX_UNITS
    sums = excess.new_zeros(int(codes.max()) + 1, excess.shape[1]).index_add(0, codes, excess)
    samples = torch.from_numpy(np.random.default_rng(0).dirichlet(np.ones(len(sums)), _SAMPLES))
    return (-len(sums) * samples @ sums).softmax(1).mean(0)


def counts_of(weights: Tensor, draws: int) -> list[int]:
    """Deal the draws in whole sets of `FILLINGS`, among the members that have a fair share."""
    sets, weights = draws // FILLINGS, weights * (weights >= _MIN_SHARE)
    edges = (weights.cumsum(0) / weights.sum() * sets).round().long()
    return (FILLINGS * edges.diff(prepend=edges.new_zeros(1))).tolist()


def mixture(
    members: Sequence[MixtureMember], counts: Sequence[int], seed: int, device: torch.device
) -> tuple[NetworkPosterior, Encoding]:
    """Return a posterior with so many draws of each member, and the encoding of its inputs."""
    used = [(member, count) for member, count in zip(members, counts, strict=True) if count]
    encoding = max((member.encoding for member, _ in used), key=lambda e: e.layout.dense)
    sampled = next((member for member, _ in used if isinstance(member, SampledMember)), None)
    outcome, layout = encoding.outcome, encoding.layout
    blueprint = TableNetwork(
        (encoding.width, *(sampled.network.widths[1:-1] if sampled else ()), outcome.width),
        getattr(outcome, "components", 1),
        terms=(layout.dense, layout.look_ups, len(layout.families)),
        is_classes=isinstance(outcome, ClassOutcome),
    )
    network, rng = Network(blueprint.build().to(device)), np.random.default_rng(seed)
    weights, start = torch.zeros(sum(counts), network.layout.size), 0
    first = network.layout.slices["terms.coefficients"].start
    for member, count in used:
        (layers, coefficients), rows = member.draw(count, rng), weights[start : start + count]
        dense, looked_up = coefficients.tensor_split([member.encoding.layout.dense], 1)
        rows[:, first - layers.shape[1] : first] = layers
        rows[:, first:][:, : dense[0].numel()] = dense.flatten(1)
        rows[:, rows.shape[1] - looked_up[0].numel() :] = looked_up.flatten(1)
        start += count
    weights = weights.to(device)
    fields = {"network": network, "draws": Draws(weights, weights[:, :0], {})}
    fields |= {"blueprint": blueprint, "likelihood": outcome.likelihood}
    if sampled is None:
        method = "logistic_regression" if blueprint.is_classes else "linear_regression"
        model = next(m.model for m, _ in used if isinstance(m, LinearMember))
        estimates = {"log_evidence": model.log_evidence} if len(used) == 1 else {}
        described = {"method": method, "prior": DEFAULT_PRIOR, "engine": "exact"}
        return NetworkPosterior(**described, estimates=estimates, **fields), encoding  # type: ignore[arg-type]
    posterior, statistics = sampled.sampled, {}
    chains = posterior.chains if len(used) == 1 and not len(weights) % posterior.chains else 1
    if chains > 1 and isinstance(posterior.representation, Empirical):
        for name, values in posterior.representation.statistics.items():
            statistics[name] = values[:, _evenly(len(weights) // chains, values.shape[1])]
    fields |= {"point": None, "chains": chains, "representation": Empirical(statistics)}
    return replace(posterior, **fields), encoding  # type: ignore[arg-type]


def _evenly(count: int, length: int) -> Tensor:
    return (2 * torch.arange(count) + 1) * length // (2 * count)
