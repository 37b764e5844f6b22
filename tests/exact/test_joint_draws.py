"""A Gaussian process's joint draws at many rows, against dense algebra."""

import pytest
import torch
from torch.testing import assert_close

from dubito import exact


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize("length_scale", [1e-3, 1.0])
def test_joint_draws_at_many_rows_have_the_dense_covariance(length_scale, outputs):
    torch.manual_seed(0)
    x, y, new = normal(10, 1), normal(10, *outputs), 3 * normal(2500, 1)
    kernel = exact.RBF(variance=1, length_scale=length_scale)
    p = exact.gaussian_process(x, y, kernel=kernel, noise_sd=0.5).coherent().predict(new)
    errors = ((p.outputs - p.mean) / p.epistemic.sqrt()).view(400, 2500, -1)[..., -1]
    cross = kernel(few := new[1:200:10], x)
    covariance = kernel(few, few) - cross @ (kernel(x, x) + torch.eye(10) / 4).inverse() @ cross.T
    sds = covariance.diag().sqrt()
    # About 4 standard errors of a variance at 400 draws, and of the mean of several.
    assert_close(errors[:, 1:200:10].T.cov(), covariance / sds.outer(sds), rtol=0, atol=0.28)
    assert errors.square().mean().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_samples_are_correlated_as_the_function_is(outputs):
    torch.manual_seed(0)
    x = torch.linspace(-2, 2, 30)
    y = (2 * x).sin().view(-1, *[1] * len(outputs)) + 0.05 * torch.randn(30, *outputs)
    p = exact.gaussian_process(x, y).predict(torch.tensor([-50.0, 50.0, 50.01]))
    samples = p.sample(4000).reshape(4000, 3, -1)
    correlations = torch.corrcoef(samples[..., 0].T)
    # They rest on 400 draws of the function, which leaves an error of 0.05.
    assert abs(correlations[0, 1]) < 0.15
    assert correlations[1, 2] > 0.98
    assert samples.std(0).flatten().tolist() == pytest.approx(p.std.flatten().tolist(), rel=0.12)
