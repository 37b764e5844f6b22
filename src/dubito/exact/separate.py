"""Several outputs of an exact model are fitted one by one, so that each has its own noise."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from dubito.checks import warn_about
from dubito.data import Placement
from dubito.errors import TrustWarning
from dubito.exact.posterior import ExactPosterior
from dubito.likelihoods import Gaussian
from dubito.posterior import Outputs
from dubito.runtime import Run
from dubito.settings import whole_number

#: Members draw from one stream of noise. Each turns its draws by this prime to be independent.
_TURN = 37


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class SeparateOutputs(ExactPosterior):
    """This posterior joins an exact model of each output, and has their attributes side by side.

    Attributes:
        members: The posterior of each output, with its own `prior` and noise.
    """

    members: Sequence[Any]

    @classmethod
    def fit(cls, fit_one: Callable[[Tensor], Any], targets: Tensor, **columns: Any) -> Self:
        """Fit each column of the targets `(rows, outputs)`."""
        with warnings.catch_warnings(action="ignore", category=TrustWarning):
            members = [fit_one(column) for column in targets.T]
        checks = [
            check.of_output(index)
            for index, member in enumerate(members)
            for check in member.checks
        ]
        warn_about(checks)
        shared = set.intersection(*(set(member.estimates) for member in members))
        return cls(
            method=members[0].method,
            likelihood=Gaussian(noise_sd=[member.likelihood.noise_sd for member in members]),
            prior={f"output {index}": member.prior for index, member in enumerate(members)},
            checks=tuple(checks),
            estimates={name: sum(m.estimates[name] for m in members) for name in sorted(shared)},
            members=members,
            **columns,
        )

    @property
    def mean(self) -> Tensor:
        """Return a linear regression's coefficients, `(coefficients, outputs)`."""
        return torch.stack([member.mean for member in self.members], -1)

    map = mean

    @property
    def mle(self) -> Tensor:
        return torch.stack([member.mle for member in self.members], -1)

    @property
    def covariance(self) -> Tensor:
        """Return the covariance of each output's coefficients, with the outputs first."""
        return torch.stack([member.covariance for member in self.members])

    @property
    def bic(self) -> float:
        return self._estimate("bic")

    def functions(self, inputs: Any, count: int, *, seed: int = 0) -> Tensor:
        """Draw a Gaussian process's noise-free functions, `(count, rows, outputs)`."""
        inputs = self._in_order(inputs)
        return torch.stack([m.functions(inputs, count, seed=s) for m, s in self._seeded(seed)], -1)

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        by_member = [member.sample(count, seed=child) for member, child in self._seeded(seed)]
        return [
            {name: torch.cat([state[name] for state in states]) for name in states[0]}
            for states in zip(*by_member, strict=True)
        ]

    def _seeded(self, seed: int) -> list[tuple[Any, int]]:
        seeds = Run(whole_number("seed", seed, at_least=0)).seeds("output", len(self.members))
        return [(member, s % 2**63) for member, s in zip(self.members, seeds, strict=True)]

    def _outputs(self, table: Tensor) -> Outputs:
        parts = [member.outputs(member.arguments(table)) for member in self.members]
        joint = partial(_side_by_side, parts, jointly=True) if parts[0].joint else None
        return _side_by_side(parts)._replace(joint=joint)

    def coherent(self) -> Self:
        return replace(self, members=[member.coherent() for member in self.members])

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, members=[member.map_tensors(change) for member in self.members])

    @property
    def placement(self) -> Placement:
        return self.members[0].placement

    @property
    def training_inputs(self) -> Tensor | None:
        return self.members[0].training_inputs


def _side_by_side(parts: Sequence[Any], *, jointly: bool = False) -> Outputs:
    """Return the members' outputs as the columns of one."""
    parts = [part.jointly() for part in parts] if jointly else parts
    draws = [part.draws.roll(_TURN * index, 0) for index, part in enumerate(parts)]
    return Outputs(torch.stack(draws, 2), torch.stack([part.latent for part in parts], 2))
