"""Several posteriors as one, each with the weight that predicts best (Yao et al. 2018)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubito.base.batches import Placement
from dubito.base.data import Data
from dubito.base.randomness import apart
from dubito.base.run import Run
from dubito.base.settings import whole_number
from dubito.checks import Check, checks_to_json, worst_of_each
from dubito.inference.posterior import NetworkPosterior, Posterior
from dubito.predictive import Predictive

_DRAWS, _FOLDS = 400, 5


def weights(log_densities: Tensor) -> Tensor:
    """Maximises the mean log of their mixture. They are `(values, members)`.

    >>> densities = torch.tensor([[0.8, 0.2]] * 3 + [[0.1, 0.7]], dtype=torch.float64)
    >>> round(weights(densities.log())[0].item() * 24, 5)
    19.0
    """
    densities = log_densities.double().clamp_min(-1e300).softmax(1)
    shares = densities.new_full(densities.shape[1:], 1 / densities.shape[1])
    for _ in range(max(200, min(10_000, 10**8 // densities.numel()))):
        pull = densities.T @ (1 / (densities @ shares).clamp_min(1e-300)) / len(densities)
        shares = shares * pull
        if pull.max() < 1 + 1e-9:
            break
    return shares / shares.sum()


def held_out_log_density(log_densities: Tensor, rows: Tensor) -> Tensor:
    """Of the stack at each value, under weights that were found without its row."""
    result = log_densities.new_empty(len(log_densities))
    for fold in range(_FOLDS):
        own = rows % _FOLDS == fold
        if own.any():
            shares = weights(log_densities if own.all() else log_densities[~own])
            result[own] = (log_densities[own] + shares.clamp_min(0.5 / _DRAWS).log()).logsumexp(1)
    return result


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Stacked(Posterior):
    """Each member gives so many of the draws. All have one likelihood."""

    _members: Sequence[NetworkPosterior]
    _counts: Sequence[int]

    @classmethod
    def of(cls, members: Mapping[str, NetworkPosterior], shares: Sequence[float]) -> Self:
        counts = [round(_DRAWS * share) for share in shares]
        kept = {name: n for name, n in zip(members, counts, strict=True) if n}
        mix = ", ".join(f"{n / sum(counts):.0%} {name}" for name, n in kept.items())
        checks = [check for name in kept for check in members[name].checks if check.verdict != "ok"]
        return cls.around(
            [members[name] for name in kept],
            list(kept.values()),
            (Check("stacking", len(kept), "ok", f"It mixes {mix}."), *worst_of_each(checks)),
        )

    @classmethod
    def around(
        cls, members: Sequence[NetworkPosterior], counts: Sequence[int], checks: Sequence[Check]
    ) -> Self:
        largest = members[counts.index(max(counts))]
        return cls(
            method="stacking",
            likelihood=largest.likelihood,
            prior=largest.prior,
            engine=largest.engine,
            checks=tuple(checks),
            _members=members,
            _counts=counts,
        )

    def predict(self, inputs: Any) -> Predictive:
        return self._mixed([member.predict(inputs) for member in self._members])

    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        run = Run(whole_number("seed", seed, at_least=0))
        chosen = torch.multinomial(
            torch.tensor(self._counts).double(),
            whole_number("count", count, at_least=1),
            replacement=True,
            generator=torch.Generator().manual_seed(run.child("members").seed),
        ).tolist()
        states = {
            i: self._members[i].sample(chosen.count(i), seed=run.child("draws", i).seed % 2**63)
            for i in set(chosen)
        }
        return [states[index].pop() for index in chosen]

    def to(self, device: str | torch.device) -> Self:
        return replace(self, _members=[member.to(device) for member in self._members])

    @property
    def _placement(self) -> Placement:
        return self._members[0]._placement

    def _functions(self, inputs: Any) -> Predictive:
        return self._mixed([member._functions(inputs) for member in self._members])

    def _on(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        rows = data if isinstance(data, Data) else Data(data, self._placement)
        return apart(self._predictions(rows), self._placement.device)

    def _predictions(self, data: Data) -> Iterator[tuple[Predictive, Tensor]]:
        for batch in data:
            each = (member._predictions([batch]) for member in self._members)
            for pairs in zip(*each, strict=True):
                yield self._mixed([p for p, _ in pairs]), pairs[0][1]

    def _mixed(self, parts: Sequence[Predictive]) -> Predictive:
        outputs, noises = [], []
        for p, count in zip(parts, self._counts, strict=True):
            # By the golden ratio, which no pattern among chains or pairs of draws can match.
            index = (torch.arange(len(p.outputs)) * (math.sqrt(5) - 1) / 2 % 1).argsort()
            index = index[torch.arange(count) % len(index)]
            log_noise = p._of_draws()._log_noise
            assert log_noise is not None
            outputs.append(p.outputs[index])
            noises.append(log_noise[index])
        return self._adjusted(Predictive(torch.cat(outputs), self.likelihood, torch.cat(noises)))

    def _stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        headers, tensors = zip(*(member._stored() for member in self._members), strict=True)
        header = {"kind": "stacked", "members": headers, "counts": self._counts}
        return header | {"checks": checks_to_json(self.checks)}, {
            f"{i}/{name}": tensor for i, own in enumerate(tensors) for name, tensor in own.items()
        }
