"""A stack mixes several posteriors, each with the weight that predicts best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubito.data import Inputs, Placement
from dubito.likelihoods import Categorical
from dubito.posterior.base import DerivedPosterior
from dubito.posterior.network import NetworkPosterior
from dubito.posterior.representations.base import Outputs
from dubito.runtime import Run
from dubito.settings import whole_number


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StackedPosterior(DerivedPosterior):
    """Each member of a stack gives its count of the draws, and all have one likelihood.

    The counts follow the stacking weights (Yao et al. 2018, https://arxiv.org/abs/1704.02030).

    Attributes:
        columns: For a table, how many of the encoded columns each member takes, from the first.
    """

    members: Sequence[NetworkPosterior]
    counts: Sequence[int]
    columns: Sequence[int] = ()

    def __post_init__(self) -> None:
        self._describe_as(self._largest, method="stacking", estimates={})

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        run = Run(whole_number("seed", seed, at_least=0))
        count = whole_number("count", count, at_least=1)
        weights = torch.tensor(self.counts).double()
        generator = torch.Generator().manual_seed(run.child("members").seed)
        chosen = torch.multinomial(weights, count, replacement=True, generator=generator).tolist()
        states = {
            i: self.members[i].sample(chosen.count(i), seed=run.child("draws", i).seed % 2**63)
            for i in set(chosen)
        }
        return [states[index].pop() for index in chosen]

    @property
    def placement(self) -> Placement:
        return self.members[0].placement

    @property
    def is_random(self) -> bool:
        return any(member.is_random for member in self.members)

    @property
    def _largest(self) -> NetworkPosterior:
        return self.members[self.counts.index(max(self.counts))]

    def scored_novelty(self, inputs: Inputs) -> Tensor:
        return self._largest.scored_novelty(inputs)

    def novelty_limit(self, false_alarms: float) -> float:
        return self._largest.novelty_limit(false_alarms)

    def flags(self, inputs: Inputs, outputs: Outputs) -> dict[str, Tensor]:
        return self._largest.flags(inputs, outputs)

    def outputs(self, inputs: Inputs) -> Outputs:
        draws, noises = [], []
        for place, (member, count) in enumerate(zip(self.members, self.counts, strict=True)):
            part = (
                Inputs((inputs.args[0][:, : self.columns[place]],), {}) if self.columns else inputs
            )
            p = member.predictive(member.outputs(part).drawn())
            outputs, log_noise = (
                p.given,
                member.draws.log_noise if p.log_noise is None else p.log_noise,
            )
            if isinstance(p.likelihood, Categorical) and p.likelihood != member.likelihood:
                # A temperature puts the classes last.
                axis = getattr(member.likelihood, "class_dim", -1)
                outputs = outputs.movedim(-1, axis + (axis > 0))
            # By the golden ratio, which no pattern among chains or pairs of draws can match.
            index = (torch.arange(len(outputs)) * (math.sqrt(5) - 1) / 2 % 1).argsort()
            index = index[torch.arange(count) % len(index)]
            draws.append(outputs[index])
            noises.append(log_noise[index // (len(outputs) // len(member.draws))])
        return Outputs(torch.cat(draws), log_noise=torch.cat(noises))

    def without_base(self) -> Self:
        return replace(self, members=[member.without_base() for member in self.members])

    def coherent(self) -> Self:
        return replace(self, members=[member.coherent() for member in self.members])

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, members=[member.map_tensors(change) for member in self.members])
