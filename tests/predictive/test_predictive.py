import math

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import scoringrules
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dubito as db
from dubito.likelihoods import Gaussian, Likelihood
from dubito.predictive import scores


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def normals(means, sds):
    """A mixture for a single row."""
    return db.Predictive(
        torch.stack([double(means), double(sds).log()], -1)[:, None], "heteroscedastic"
    )


def scored(predictive, targets):
    return scores.summarise(scores.pointwise([(predictive, torch.as_tensor(targets))]))


def digits(value):
    return pytest.approx(value, abs=1e-6)


def test_worked_values_for_numbers():
    p = db.Predictive(double([[[0]], [[3]]]), Gaussian(noise_sd=0.5))
    assert (p.mean.item(), p.variance.item()) == (1.5, 2.5)
    assert p.log_prob([1.0]).item() == digits(-2.916463)
    assert p.cdf(1.0).item() == digits(0.488641)
    assert scored(p, [1.0])["crps"] == digits(0.613201)
    assert normals([0, 3], [1, 0.5]).variance.item() == digits(2.875)
    assert normals([0], [1]).interval()[1].item() == digits(1.959964)


def test_worked_values_for_classes():
    p = db.Predictive(double([[[0.9, 0.1]], [[0.6, 0.4]], [[0.3, 0.7]]]).log(), "categorical")
    assert p.entropy.item() == digits(0.673012)
    assert p.epistemic.item() == digits(0.136692)
    assert p.aleatoric.item() == digits(0.673012 - 0.136692)
    assert p.variation_ratio.item() == digits(1 / 3)
    assert p.prediction_set(0.55).tolist() == [[True, False]]
    assert p.prediction_set(0.65).tolist() == [[True, True]]


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_worked_scores_for_classes(likelihood):
    probs = double([[[0.92, 0.08], [0.92, 0.08], [0.38, 0.62], [0.62, 0.38], [0.5, 0.5]]])
    outputs = probs.log() if likelihood == "categorical" else probs[..., 1:].logit()
    p = db.Predictive(outputs, likelihood)
    assert_close(p.probs, probs[0] if likelihood == "categorical" else probs[0, :, 1:])
    assert p.log_prob([0, 1, 1, 0, -100])[-1] == 0
    expected = {
        "nll": 0.891295,
        "perplexity": math.exp(0.891295),
        "accuracy": 0.75,
        "brier": 0.5708,
        "ece": 0.4,
        "auroc": 0.625,
        "average_precision": 0.75,
    }
    assert scored(p, [0, 1, 1, 0, -100]) == pytest.approx(expected, rel=1e-6)


def test_class_scores_match_scikit_learn():
    p, y = (
        db.Predictive(torch.randn(7, 30_000, 4).double(), "categorical"),
        torch.randint(4, (30_000,)),
    )
    probs, ours = p.outputs.softmax(-1).mean(0), scored(p, y)
    assert ours["nll"] == digits(sklearn.metrics.log_loss(y, probs))
    assert ours["brier"] == digits(sklearn.metrics.brier_score_loss(y, probs))
    assert ours["accuracy"] == digits(sklearn.metrics.accuracy_score(y, probs.argmax(1)))


def test_coverage_of_intervals_half_as_wide_as_they_should_be():
    y = 2 * torch.special.ndtri((torch.arange(20_000.0).double() + 0.5) / 20_000)
    p = db.Predictive(torch.zeros(1, 20_000).double(), Gaussian(noise_sd=1))
    assert scored(p, y)["coverage"] == pytest.approx(0.672905, abs=1e-4)  # The grid's step.


@pytest.mark.parametrize(
    ("draws", "tolerance"), [(1, 1e-9), (2, 1e-9), (7, 1e-9), (128, 1e-9), (400, 2e-3)]
)
def test_crps_matches_scoringrules(draws, tolerance):
    # Sorted, as draws stored chain after chain tend to be.
    means, log_sds = (
        torch.randn(draws, 20).double().sort(0).values,
        0.5 * torch.randn(draws, 20).double(),
    )
    y = torch.randn(20).double()
    p = db.Predictive(torch.stack([means, log_sds], -1), "heteroscedastic")
    theirs = scoringrules.crps_mixnorm(y.numpy(), means.T.numpy(), log_sds.exp().T.numpy())
    assert scored(p, y)["crps"] == pytest.approx(theirs.mean(), rel=tolerance)


@pytest.mark.parametrize("y", [-300.0, -1.0, 0.4, 8.0])
def test_student_t_mixture_matches_scipy(y):
    parts = [scipy.stats.t(4, 0, 1), scipy.stats.t(4, 3, 0.5)]
    p = db.Predictive(double([[[0, 0]], [[3, math.log(0.5)]]]), "student_t")

    def cdf(x):
        return np.mean([part.cdf(x) for part in parts])

    below = scipy.integrate.quad(lambda x: cdf(x) ** 2, -np.inf, y)[0]
    above = scipy.integrate.quad(lambda x: (1 - cdf(x)) ** 2, y, 50, limit=200)[0]
    assert p.cdf(y).item() == digits(cdf(y))
    assert p.aleatoric.item() == digits(np.mean([part.var() for part in parts]))
    assert cdf(p.quantile(0.9).item()) == digits(0.9)
    assert scored(p, [y])["crps"] == pytest.approx(below + above, rel=1e-4)


@pytest.mark.parametrize(
    ("rates", "y"), [([0.01], 0), ([2, 9], 4), ([2, 9], 90), ([9e3, 1e4], 9500), ([500], 0)]
)
def test_poisson_mixture_matches_scipy(rates, y):
    p, counts = db.Predictive(double(rates).log()[:, None], "poisson"), np.arange(12_000)
    cdf = np.mean([scipy.stats.poisson.cdf(counts, rate) for rate in rates], axis=0)
    lower, upper = (int(np.argmax(cdf >= level)) for level in (0.025, 0.975))
    assert [end.item() for end in p.interval()] == [lower, upper]
    assert p.cdf(y + 0.5).item() == digits(cdf[y])
    assert p.cdf(-1).item() == 0
    result = scored(p, [y])
    assert result["crps"] == pytest.approx(((cdf - (counts >= y)) ** 2).sum(), rel=1e-4)
    assert result["coverage"] == (lower <= y <= upper)


@given(
    parts=st.lists(st.tuples(st.floats(-1e3, 1e3), st.floats(-6, 12)), min_size=1, max_size=8),
    level=st.floats(1e-6, 1 - 1e-6),
)
def test_the_quantile_inverts_the_cdf(parts, level):
    means, sds = [mean for mean, _ in parts], [math.exp(log_sd) for _, log_sd in parts]
    value = normals(means, sds).quantile(level).item()
    assert scipy.stats.norm.cdf(value, means, sds).mean() == pytest.approx(level, rel=1e-6)


def test_samples_have_the_stated_moments_and_covariance():
    outputs = torch.randn(6, 2, 1).double() + 0.3 * torch.randn(6, 2, 3).double()
    p = db.Predictive(outputs, Gaussian(), log_noise=0.3 * torch.randn(6, 3))
    state = torch.get_rng_state()
    samples = p.sample(100_000)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(samples, p.sample(100_000))
    # 4 standard errors, with variances below 3.
    assert_close(samples.mean(0), p.mean, rtol=0, atol=0.025)
    assert_close(samples[:, 1].T.cov(), p.covariance[1], rtol=0, atol=0.055)
    assert_close(p.covariance.diagonal(dim1=1, dim2=2), p.aleatoric + p.epistemic)
    assert p.quantile([0.1, 0.5]).shape == (2, 2, 3)


def test_a_likelihood_of_ones_own_with_bounded_support():
    class Waiting(Likelihood):
        def distribution(self, outputs):
            return torch.distributions.Exponential((-outputs).exp())

    p = db.Predictive(double([[math.log(2)]]), Waiting())
    assert p.quantile(0.025).item() == digits(scipy.stats.expon(scale=2).ppf(0.025))
    assert scored(p, [1.0])["crps"] == pytest.approx(
        scoringrules.crps_exponential(1.0, 0.5), rel=1e-3
    )


@pytest.mark.parametrize("likelihood", ["heteroscedastic", "student_t", "poisson"])
def test_extreme_outputs_give_no_nan(likelihood):
    p = db.Predictive(torch.tensor([[[1e6, 1e6]], [[-1e6, -1e6]]]), likelihood)
    assert all(value.isfinite().all() for value in (p.mean, p.std, p.epistemic, *p.interval()))


def test_the_wrong_kind_of_summary_names_the_right_ones():
    numbers, classes = normals([0], [1]), db.Predictive(torch.zeros(1, 1, 2), "categorical")
    assert not hasattr(numbers, "probs")
    with pytest.raises(db.InputError, match="Use probs"):
        classes.interval()
    with pytest.raises(db.InputError, match="below 1"):
        numbers.interval(95)
