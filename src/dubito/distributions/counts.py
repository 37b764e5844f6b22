"""The negative binomial is the distribution of a count whose rate is itself unsure."""

import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from dubito.distributions.numeric import CountMarginal, marginal
from dubito.distributions.transformed import crps_of_points

#: The CDF is tabulated for at most so many counts, or until every row leaves this much above.
_MAX_TABULATED, _TAIL = 400, 1e-5
#: For larger counts, about so many points stand for the mixture in the CRPS.
_POINTS = 1024


class GammaPoisson(Distribution):
    """This is the negative binomial with the mean μ and the variance μ + μ²/r."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.nonnegative_integer

    def __init__(self, log_mean: Tensor, log_size: Tensor) -> None:
        self.log_mean, self.log_size = torch.broadcast_tensors(log_mean, log_size)
        super().__init__(self.log_mean.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.log_mean.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean + (2 * self.log_mean - self.log_size).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        # In float32, the log gamma functions of a large r would cancel.
        counts, size = value.double(), self.log_size.double().exp()
        log_odds, log_sigmoid = (
            (self.log_mean - self.log_size).double(),
            torch.nn.functional.logsigmoid,
        )
        ways = (counts + size).lgamma() - size.lgamma() - (counts + 1).lgamma()
        log_probs = ways + counts * log_sigmoid(log_odds) + size * log_sigmoid(-log_odds)
        return log_probs.where((counts >= 0) & (counts % 1 == 0), -math.inf).to(self.log_mean.dtype)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        size = self.log_size.exp()
        factors = torch.distributions.Gamma(size, size, validate_args=False).sample(sample_shape)
        return torch.poisson(self.mean.detach() * factors)


@marginal.register(GammaPoisson)
class GammaPoissonMarginal(CountMarginal):
    """This marginal sums the probabilities of small counts, which is quicker than their CDF."""

    def cdf(self, values: Tensor) -> Tensor:
        from scipy.special import betainc

        parts = self.components
        arguments = parts.log_size.exp(), values.floor().clamp(0, 1e300) + 1
        shares = (parts.log_size - parts.log_mean).sigmoid()
        cdfs = betainc(*(tensor.detach().cpu().numpy() for tensor in (*arguments, shares)))
        return torch.as_tensor(cdfs, device=values.device).mean(0) * (values >= 0)

    def quantile(self, level: float) -> Tensor:
        result = (self._table < level).sum(0).to(self._table)
        if (is_beyond := self._table[-1] < level).any():
            result[is_beyond] = CountMarginal.quantile(self._only(is_beyond), level)
        return result

    def crps(self, targets: Tensor) -> Tensor:
        table = self._table
        counts = torch.arange(len(table), device=table.device).view(-1, *[1] * targets.ndim)
        scores = (table - (counts >= targets).to(table)).square().sum(0)
        scores += (targets - len(table)).clamp_min(0)
        if (is_beyond := table[-1] < 1 - 100 * _TAIL).any():
            scores[is_beyond] = self._only(is_beyond).crps_of_large(targets[is_beyond])
        return scores

    def crps_of_large(self, targets: Tensor) -> Tensor:
        """Return the CRPS under gamma distributions that have each draw's mean and variance."""
        from scipy.special import gammaincinv

        parts, draws = self.components, len(self.components.mean)
        count = math.ceil(_POINTS / draws)
        places = (torch.arange(draws) * (math.sqrt(5) - 1) / 2 % 1)[:, None] + torch.arange(count)
        shapes = (parts.mean.square() / parts.variance).T[..., None]
        points = gammaincinv(
            shapes.cpu().numpy(), ((places + 0.5 / draws) / (count + 1 / draws)).numpy()
        )
        points = (parts.mean.T[..., None] / shapes * targets.new_tensor(points)).round().flatten(1)
        return crps_of_points(points, torch.full_like(points, 1 / points.shape[1]), targets)

    def widened(self, factor: float) -> Distribution:
        """Return the components with the sd of their rates multiplied by a factor."""
        return GammaPoisson(
            self.components.log_mean, self.components.log_size - 2 * math.log(factor)
        )

    def locations(self, targets: Tensor) -> Tensor:
        return self.components.log_mean

    def fisher_coordinates(self) -> Tensor:
        """Return coordinates that are exact for the mean, and a Gaussian's for the size."""
        parts = self.components
        share = (parts.log_mean - parts.log_size).sigmoid().detach()
        on_mean = (parts.log_size.exp().detach() * share).sqrt()
        return torch.stack([on_mean * parts.log_mean, share / math.sqrt(2) * parts.log_size], -1)

    def _only(self, mask: Tensor) -> "GammaPoissonMarginal":
        parts = self.components
        return GammaPoissonMarginal(GammaPoisson(parts.log_mean[:, mask], parts.log_size[:, mask]))

    @cached_property
    def _table(self) -> Tensor:
        """Return the mixture's CDF at 0, 1, 2 and so on, on a first axis.

        Rows drop out as they reach their tail, and those with a large mean take no part.
        """
        shape, parts = self.components.batch_shape, self.components
        log_mean, log_size = (t.detach().flatten(1) for t in (parts.log_mean, parts.log_size))
        table = log_mean.new_zeros(_MAX_TABULATED, log_mean.shape[1])
        active = (log_mean.mean(0) < math.log(_MAX_TABULATED / 2)).nonzero()[:, 0]
        size, log_odds = log_size[:, active].exp(), (log_mean - log_size)[:, active]
        probs, share = (size * torch.nn.functional.logsigmoid(-log_odds)).exp(), log_odds.sigmoid()
        rise, count = size * share, 0
        while count < _MAX_TABULATED and len(active):
            table[count, active] = probs.mean(0)
            count += 1
            probs.mul_(rise).div_(count)
            rise.add_(share)
            if count % 16 == 0:
                going = table[:count, active].sum(0) < 1 - _TAIL
                active, probs, rise, share = (t[..., going] for t in (active, probs, rise, share))
        return table[: max(1, count)].cumsum(0).view(max(1, count), *shape[1:])
