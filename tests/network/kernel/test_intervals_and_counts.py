import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

from dubito import likelihoods
from dubito.data.batches import Batch, Inputs
from dubito.network.kernel import library
from dubito.network.kernel.density import FusedDensity
from dubito.network.kernel.mlp import Mlp
from dubito.network.layout import ParameterLayout

pytestmark = pytest.mark.parametrize("variant", library.variants())


def row_by_row(variant, likelihood, outputs, batch):
    """Each row's value and gradient, from the kernel and from autograd in float64.

    A chain for each row masks the others, and its biases are the row's outputs.
    """
    rows, width = outputs.shape
    model, batch = nn.Linear(1, width), batch._replace(inputs=Inputs((torch.zeros(rows, 1),), {}))
    mlp = dataclasses.replace(Mlp.recognise(model, ParameterLayout(model)), variant=variant)
    density = FusedDensity.pack(mlp, likelihood, batch, torch.eye(rows), 1)
    values, gradients = density(torch.cat([torch.zeros(rows, width), outputs], 1))
    exact = outputs.double().requires_grad_()
    expected = likelihoods.log_likelihood(likelihood, exact, batch, torch.zeros(0))
    (slopes,) = torch.autograd.grad(expected.sum(), exact)
    return values, gradients[:, width:].double(), expected.detach(), slopes


def test_counts_far_into_the_tails(variant):
    grid = torch.cartesian_prod(
        torch.tensor([0.0, 1, 2, 7, 100, 5e4]),
        torch.tensor([-9.0, -1, 0.4, 2, 4.6, 10.8]),
        torch.tensor([-7.0, -1, 0.7, 1.2, 5, 13]),
    )
    counts, outputs = grid[:, 0], grid[:, 1:]
    extras = {"offsets": torch.tensor([[0.25, 0]]).expand(len(grid), 2), "weights": 1 + counts % 2}
    batch = Batch(None, counts, **extras)
    values, gradients, expected, slopes = row_by_row(
        variant, likelihoods.NegativeBinomial(), outputs, batch
    )
    mean, size = (outputs.double() + extras["offsets"]).exp().T
    peer = stats.nbinom(size, size / (size + mean)).logpmf(counts) * extras["weights"].numpy()
    assert expected.numpy() == pytest.approx(peer, rel=1e-6, abs=1e-6)
    # exp(10.8) is off by 1e-6 in float32, which moves the gradient by 0.05 where r is large too.
    slack = 2e-5 + 2e-6 * torch.minimum(mean, size)[:, None]
    assert_close(values, expected, rtol=3e-5, atol=3e-5)
    assert ((gradients - slopes).abs() <= slack * 5 + 3e-5 * slopes.abs()).all()


@pytest.mark.parametrize("parts", [1, 3])
def test_intervals_far_into_the_tails(variant, parts):
    ends = [(-math.inf, 0), (0, math.inf), (-0.5, 0.5), (1, 1.05), (0.3, 0.3)]
    means = [-60, -9, -2, 0, 0.3, 1.5, 6, 40]
    bounds = torch.tensor([end for end in ends for _ in means])
    outputs = 0.3 * torch.randn(len(bounds), 2 if parts == 1 else 3 * parts)
    outputs[:, :parts] += torch.tensor(means * len(ends))[:, None]
    batch = Batch(None, bounds.clamp(-1, 1).mean(1), bounds=bounds)
    kind = likelihoods.Heteroscedastic if parts == 1 else likelihoods.GaussianMixture
    values, gradients, expected, slopes = row_by_row(variant, kind(min_sd=0.1), outputs, batch)
    if parts == 1:
        peer = stats.norm(outputs[:, 0].double(), np.hypot(outputs[:, 1].double().exp(), 0.1))
        assert expected[:16].numpy() == pytest.approx(
            np.r_[peer.logcdf(0)[:8], peer.logsf(0)[8:16]]
        )
    assert_close(values, expected, rtol=1e-5, atol=2e-5)
    # A mixture's shares come from differences of log densities near 2,000.
    assert_close(gradients, slopes, rtol=1e-4 if parts == 1 else 2e-3, atol=1e-4)
