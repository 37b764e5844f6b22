import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import dubito as db
from dubito.distributions import AsinhTransform, marginal
from dubito.distributions.ranges import ClippedMixture, GradedMixture, log_mass


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_the_probabilities_of_intervals():
    lower, upper = double(1.5, 3, -math.inf), double(2.5, math.inf, 0)
    logs = log_mass(double(1), double(2), lower, upper)
    assert logs.tolist() == pytest.approx([-1.744878, -1.841022, -1.175912], abs=1e-6)
    far, standard = double(5, 30, 300), (double(0), double(1))
    assert log_mass(*standard, far, far + math.inf).numpy() == pytest.approx(stats.norm.logsf(far))
    assert log_mass(*standard, -far - 9, -far).numpy() == pytest.approx(stats.norm.logcdf(-far))


@pytest.mark.parametrize("mean", [1e-6, 1.5, 80, 1e6])
@pytest.mark.parametrize("size", [0.01, 2, 1e5])
def test_the_negative_binomial_matches_scipy(mean, size):
    peer = stats.nbinom(size, size / (size + mean))
    p = db.Predictive(double(mean, size).log().expand(1, 5, 2), "negative_binomial")
    counts = np.array([0, 1, 3, round(mean), round(30 * mean) + 500])
    assert p.log_prob(counts).numpy() == pytest.approx(peer.logpmf(counts), rel=1e-5, abs=1e-8)
    assert p.cdf(counts).numpy() == pytest.approx(peer.cdf(counts), rel=1e-5)
    assert [p.mean[0].item(), p.variance[0].item()] == pytest.approx(peer.stats(), rel=1e-4)
    for level in (0.025, 0.5, 0.975, 1 - 1e-7):
        assert p.quantile(level)[0].item() == pytest.approx(peer.ppf(level), rel=1e-4)


@pytest.mark.parametrize("scale", [1, 300])
def test_the_crps_of_counts_is_its_sum(scale):
    means, sizes, counts = scale * double(2, 5, 9), double(1, 4, 50), np.arange(100 * scale)
    cdf = stats.nbinom(sizes[:, None], (sizes / (sizes + means))[:, None]).cdf(counts).mean(0)
    outputs = torch.stack([means, sizes], 1).log()[:, None]
    part = marginal(db.likelihoods.NegativeBinomial().distribution(outputs))
    # Large counts are scored by 1,024 points of a gamma distribution.
    exact = pytest.approx(
        np.square(cdf - (counts >= 4 * scale)).sum(), rel=1e-4 if scale == 1 else 0.01
    )
    assert part.crps(double(4 * scale)[None]).item() == exact


@pytest.mark.parametrize("transform", [None, AsinhTransform(0.0, 0.3), AsinhTransform(2.0, 0.5)])
@pytest.mark.parametrize("bounds", [(0, math.inf), (-math.inf, 2), (0, 2)])
@pytest.mark.parametrize(("loc", "scale"), [(0.4, 1.0), (-3, 0.7), (1.1, 0.01), (4, 0.5)])
def test_clipped_moments_match_quadrature(transform, bounds, loc, scale):
    mixture = ClippedMixture(*(double(v).view(1, 1, 1) for v in (loc, scale, 0)), transform, bounds)
    z = np.linspace(-12, 12, 400_001)
    values = mixture.untransformed(torch.tensor(loc + scale * z)).numpy()
    mean = integrate.trapezoid(values * stats.norm.pdf(z), z)
    variance = integrate.trapezoid((values - mean) ** 2 * stats.norm.pdf(z), z)
    assert mixture.mean.item() == pytest.approx(mean, abs=1e-7)
    assert mixture.variance.item() == pytest.approx(variance, rel=1e-5, abs=1e-8)


def test_a_bound_has_a_probability_and_the_rest_a_density():
    parts = [double(v).view(1, 1, 1) for v in (1, 2, 0)]
    mixture, peer = ClippedMixture(*parts, None, (0, 3)), stats.norm(1, 2)
    values = double(-1, 0, 1.5, 3, 4)
    expected = [-math.inf, peer.logcdf(0), peer.logpdf(1.5), peer.logsf(3), -math.inf]
    assert mixture.log_prob(values)[0].tolist() == pytest.approx(expected)
    assert mixture.cdf(values)[0].tolist() == pytest.approx([0, peer.cdf(0), peer.cdf(1.5), 1, 1])
    graded = GradedMixture(*parts, (1, 2, 5), (0, 2.5))
    chances = np.diff(peer.cdf([-math.inf, 0, 2.5, math.inf]))
    assert graded.log_prob(double(1, 2, 5, 3)).exp()[0].tolist() == pytest.approx([*chances, 0])
    discrete = stats.rv_discrete(values=([1, 2, 5], chances))
    assert [graded.mean.item(), graded.variance.item()] == pytest.approx(discrete.stats())
    assert marginal(graded).quantile(0.5).item() == discrete.median()
