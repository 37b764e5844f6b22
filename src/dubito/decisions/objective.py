"""An objective says which output is to be made high or low, and within which limits on others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubito.decisions.gains import Goal, expected_improvement, log_improvement, sign_of
from dubito.distributions import BernoulliMarginal
from dubito.distributions.ranges import log_mass
from dubito.errors import InputError
from dubito.posterior import Posterior
from dubito.predictive import Predictive
from dubito.settings import real_number, whole_number

Limits = Mapping[int, tuple[float | None, float | None]]
#: Data count as free of noise if its sd is below this share of the range of the values.
_NOISELESS = 0.01
#: A result is known if its sd is below so many of the noise's. At a run itself it is below 1.
_KNOWN_SDS = 1.5
#: A known result is still worth a run if it beats the best by so many of its total sds.
_SURE_SDS = 3.0
#: A search runs its best point first if that beats the best run by so many of its own sds.
_LIKELY_SDS = 2.0


@dataclass(frozen=True)
class SearchObjective:
    """Every value that an objective returns is signed, so that higher is better.

    Attributes:
        counts_noise: A run's result is to improve, and not its noise-free value. A model of few
            runs takes a narrow peak for noise, and would otherwise never go back to it.
    """

    sign: int
    label: int | None
    output: int | None
    limits: Mapping[int, tuple[float, float]]
    counts_noise: bool

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        goal: Goal,
        label: int | None,
        output: int | None,
        limits: Limits | None,
    ) -> Self:
        """Check the user's arguments, as far as that needs no prediction."""
        if not isinstance(limits or {}, Mapping):
            raise InputError("limits must map outputs to their ends, as in {1: (None, 250.0)}.")
        ranges = {}
        for index, ends in (limits or {}).items():
            if not isinstance(ends, list | tuple) or len(ends) != 2:
                raise InputError(f"the limits of output {index} are {ends!r}. Give (low, high).")
            low, high = (
                far if end in (None, far) else real_number(f"a limit of output {index}", end)
                for end, far in zip(ends, (-math.inf, math.inf), strict=True)
            )
            if low >= high:
                raise InputError(f"the limits of output {index} leave no room: {ends!r}.")
            ranges[whole_number("an output in limits", index, at_least=0)] = low, high
        label, output = (
            None if index is None else whole_number(name, index, at_least=0)
            for name, index in (("label", label), ("output", output))
        )
        return cls(sign_of(goal), label, output, ranges, posterior.is_sparse)

    def draws(self, p: Predictive) -> tuple[Tensor, Tensor]:
        """Return each draw's noise-free value `(draws, rows)`, and whether it meets the limits."""
        values = self._per_draw(p).double().cpu()
        is_feasible = torch.ones_like(values[..., 0], dtype=torch.bool)
        for index, (low, high) in self.limits.items():
            is_feasible &= (low <= values[..., index]) & (values[..., index] <= high)
        return self.sign * values[..., self._index(values)], is_feasible

    def log_gains(self, p: Predictive, to_beat: float, *, is_smooth: bool = False) -> Tensor:
        """Return the log of each row's expected improvement times its chance of meeting the limits.

        With nothing to beat, that chance alone counts.

        Args:
            is_smooth: Take each value as Gaussian, which gives gradients where no draw improves.
                That is also done where no draw does.
        """
        means, sds = self._moments(p)
        index, logs = self._index(means), self._log_chances(means, sds)
        if not math.isfinite(to_beat):
            return logs
        sd = p.std.reshape(len(p)).double() if self.counts_noise else sds[:, index]
        smooth = log_improvement(self.sign * means[:, index] - to_beat, sd)
        if is_smooth or self.counts_noise:
            return logs + smooth
        if p.is_classes:
            gains = (self.draws(p)[0] - to_beat).clamp_min(0).mean(0).to(logs)
        else:  # The closed form, which is exact for an exact model.
            goal: Goal = "max" if self.sign > 0 else "min"
            gains = expected_improvement(p, self.sign * to_beat, goal=goal).reshape(len(p), -1)
            gains = gains[:, index].double()
        least = gains[gains > 0].min().log() if gains.any() else math.inf
        return logs + gains.log().where(gains > 0, smooth.clamp_max(least))

    def to_beat(self, posterior: Posterior, p: Predictive) -> float:
        """Return the best prediction that meets the limits, or -∞ if there is none.

        It is capped at the best training value where that is known. That value owes much to its
        noise, and often no prediction can beat it. Where noise counts, it is that value.
        """
        best = math.inf if self.counts_noise else self._best_of(p)
        if (inputs := posterior.training_inputs) is not None:
            return min(best, self._best_of(posterior.predict(inputs)))
        ends = posterior.target_range or (-math.inf, math.inf)
        return min(best, max(self.sign * end for end in ends))

    def feasible_values(self, p: Predictive) -> Tensor:
        """Return each row's mean, lowered where the limits are unlikely to be met.

        Where noise counts, it is the value that the row very likely reaches.
        """
        means, sds = self._moments(p)
        index = self._index(means)
        values = self.sign * means[:, index] - self.counts_noise * _LIKELY_SDS * sds[:, index]
        shortfall = (self._log_chances(means, sds) + math.log(2)).clamp_max(0)
        return values + values.detach().std() * shortfall

    def is_known(self, posterior: Posterior, p: Predictive, to_beat: float) -> Tensor:
        """Return a mask of the rows that a run would only confirm, as the data have no noise."""
        if p.is_classes or len(p) < 2:
            return torch.zeros(len(p), dtype=torch.bool)
        means, sds = self._moments(p)
        index, noises = self._index(means), p.aleatoric.reshape(len(p), -1).double().sqrt()
        mean, sd, noise = (values[:, index] for values in (means, sds, noises))
        # The candidates of a search lie close together, so the training values set the scale too.
        values = torch.cat([mean, mean.new_tensor(posterior.target_range or ())])
        if (inputs := posterior.training_inputs) is not None:
            values = torch.cat([values, self._moments(posterior.predict(inputs))[0][:, index]])
        is_noiseless = noise.median() < _NOISELESS * (values.max() - values.min())
        may_gain = self.sign * mean - to_beat > _SURE_SDS * sd.hypot(noise)
        return (is_noiseless & (sd < _KNOWN_SDS * noise) & ~may_gain).cpu()

    def likely_gain(self, p: Predictive, to_beat: float, is_new: Tensor) -> Tensor:
        """Return a mask of the best of the new rows that very likely beat the value, if any do.

        Expected improvement puts off such a run for as long as anything is left to explore, and a
        search may end at any time.
        """
        means, sds = self._moments(p)
        index = self._index(means)
        gains = (self.sign * means[:, index] - to_beat).cpu()
        is_likely = is_new & (gains > _LIKELY_SDS * sds[:, index].cpu())
        return is_likely & (torch.arange(len(p)) == gains.where(is_likely, 0).argmax())

    def log_chances(self, p: Predictive) -> Tensor:
        """Return the log of each row's chance of meeting the limits."""
        return self._log_chances(*self._moments(p)).cpu()

    def _best_of(self, p: Predictive) -> float:
        means, sds = self._moments(p)
        is_likely = self._log_chances(means, sds) > math.log(0.5)
        return (self.sign * means[:, self._index(means)]).where(is_likely, -math.inf).max().item()

    def _moments(self, p: Predictive) -> tuple[Tensor, Tensor]:
        """Return the means and the sds of the noise-free values, each `(rows, outputs)`."""
        if p.is_classes or self.label is not None:
            values = self._per_draw(p)
            means, variances = values.mean(0), values.var(0, correction=0)
        else:
            means, variances = (values.reshape(len(p), -1) for values in (p.mean, p.epistemic))
        return means.double(), variances.double().clamp_min(1e-300).sqrt()

    def _log_chances(self, means: Tensor, sds: Tensor) -> Tensor:
        """Return the log chance of meeting all limits, for independent Gaussian outputs."""
        logs = torch.zeros_like(means[:, 0])
        for index, ends in self.limits.items():
            logs = logs + log_mass(means[:, index], sds[:, index], *means.new_tensor(ends))
        return logs

    def _per_draw(self, p: Predictive) -> Tensor:
        """Return the noise-free values under each draw, `(draws, rows, outputs)`."""
        draws = p.per_draw()
        if p.is_classes:
            if self.label is None and not isinstance(p.prototype, BernoulliMarginal):
                raise InputError("the target is a class. Say which one's probability counts.")
            if (label := 1 if self.label is None else self.label) >= (classes := draws.shape[-1]):
                raise InputError(f"label is {label}, and the classes are 0 to {classes - 1}.")
            draws = draws[..., label]
        elif self.label is not None:
            raise InputError("label is for classes, and the target is a number.")
        values = draws.reshape(len(draws), len(p), -1)
        self._index(values)
        return values

    def _index(self, values: Tensor) -> int:
        """Return the goal's place on the last axis, and refuse any index that is not there."""
        outputs = values.shape[-1]
        if self.output is None and outputs > 1:
            raise InputError(f"each row has {outputs} outputs. Say which is the goal, by output=.")
        if (highest := max([self.output or 0, *self.limits])) >= outputs:
            raise InputError(f"there is no output {highest}: they run from 0 to {outputs - 1}.")
        return self.output or 0
