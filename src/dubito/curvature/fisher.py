"""This module writes a curvature that is a sum of outer products as a sum over gradients.

Each function returns columns `(rows, K)` that depend on the outputs. The curvature is the sum,
over rows and columns, of each entry's gradient times its transpose. The generalised Gauss-Newton
(GGN) and empirical Fisher matrices are compared in Martens 2020, https://arxiv.org/abs/1412.1193.
"""

import math

import torch
from torch import Tensor

from dubito.data import Batch
from dubito.likelihoods import Likelihood, log_likelihood, observe

#: Each column costs a backward pass, so beyond this many in a row they are sampled.
FEW_OUTPUTS = 16


def ggn_columns(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> tuple[Tensor, bool]:
    """Return the distribution's parameters in coordinates where its Fisher matrix is the identity.

    The flag says whether that is exact. An unknown family gives the score at a simulated target.
    """
    predicted, _, observed = observe(likelihood, outputs[None], batch, log_noise)
    columns, distribution = predicted.fisher_coordinates(), predicted.components
    is_exact = columns is not None
    if columns is None:
        columns = distribution.log_prob(distribution.sample())[..., None]
    roots = (observed * batch.weights_like(observed)).sqrt().to(columns.dtype)
    return (columns * roots[..., None])[0].reshape(len(outputs), -1), is_exact


def empirical_columns(
    likelihood: Likelihood, outputs: Tensor, batch: Batch, log_noise: Tensor
) -> tuple[Tensor, bool]:
    """Return the one column of the empirical Fisher matrix, which is each row's log-likelihood."""
    roots = None if batch.weights is None else batch.weights.sqrt()
    terms = log_likelihood(likelihood, outputs[None], batch._replace(weights=roots), log_noise)
    return terms.T.to(outputs.dtype), True


def sketched(columns: Tensor, count: int) -> Tensor:
    """Return `count` columns that give the same curvature on average.

    They mix the columns with random signs, which vary less than simulated labels.
    """
    sketches = [(columns * signs(columns)).sum(1) for _ in range(count)]
    return torch.stack(sketches, 1) / math.sqrt(count)


def signs(like: Tensor) -> Tensor:
    """Draw independent random signs, in the shape of `like`."""
    return torch.empty_like(like).bernoulli_().mul_(2).sub_(1)
