"""These likelihoods are for targets that are counts."""

from dataclasses import dataclass

from torch import Tensor, distributions
from torch.distributions import Distribution

from dubito.distributions.counts import GammaPoisson
from dubito.errors import InputError
from dubito.likelihoods.base import Likelihood, clamp_log_scale, require_valid

#: Beyond this log r, the variance is Poisson's for any count below a thousand or so.
MAX_LOG_SIZE = 15.0


@dataclass(frozen=True, kw_only=True)
class Poisson(Likelihood):
    """Each output is the log rate of a count: y ~ Poisson(exp(output)).

    Targets are whole numbers from 0, in the shape of one draw's outputs.

    >>> db.likelihoods.Poisson().log_prob(torch.zeros(1, 2), torch.tensor([0, 2]))
    tensor([[-1.0000, -1.6931]])
    """

    keyword = "poisson"

    def distribution(self, outputs: Tensor) -> Distribution:
        return distributions.Poisson(clamp_log_scale(outputs).exp(), validate_args=False)

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        _require_counts(self, targets, rows_before)


@dataclass(frozen=True, kw_only=True)
class NegativeBinomial(Likelihood):
    """Counts may vary more than Poisson's: their mean is μ, and their variance μ + μ²/r.

    The last axis holds k log means, and then k values of log r. A large r gives Poisson's.

    >>> outputs = torch.tensor([[[1.5, 2.0]]]).log()
    >>> db.likelihoods.NegativeBinomial().log_prob(outputs, torch.tensor([3]))
    tensor([[-2.2748]])
    """

    keyword = "negative_binomial"
    _shape_advice = "The last layer needs two outputs per target column: log means, then log r."

    def distribution(self, outputs: Tensor) -> Distribution:
        if outputs.ndim < 3 or outputs.shape[-1] % 2:
            raise InputError(
                f"the model returns {tuple(outputs.shape[1:])}, which the NegativeBinomial "
                f'likelihood cannot halve. {self._shape_advice} For means alone use "poisson".'
            )
        log_mean, log_size = outputs.chunk(2, dim=-1)
        return GammaPoisson(clamp_log_scale(log_mean), log_size.clamp(-MAX_LOG_SIZE, MAX_LOG_SIZE))

    def check_targets(self, outputs: Tensor, targets: Tensor, rows_before: int = 0) -> None:
        _require_counts(self, targets, rows_before)


def _require_counts(likelihood: Likelihood, targets: Tensor, rows_before: int) -> None:
    values, rule = targets.double(), "targets are counts: 0, 1, 2 and so on."
    valid = (values >= 0) & (values % 1 == 0)
    require_valid(valid, targets, rows_before, f"{type(likelihood).__name__} {rule}")
