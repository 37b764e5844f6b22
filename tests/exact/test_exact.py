"""The exact models against worked examples, quadrature and scikit-learn."""

import math

import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import LINE_X, LINE_Y, wave
from sklearn import gaussian_process as sklearn_gp
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import dubito as db
from dubito import exact

LABELS = torch.tensor([0, 0, 1, 1, 1])


def at_four(posterior):
    p = posterior.predict([[4.0]])
    return p.mean.item(), p.epistemic.item(), p.variance.item(), posterior.log_evidence


def test_linear_regression():
    posterior = exact.linear_regression(LINE_X, LINE_Y, prior_precision=3, noise_sd=0.5)
    assert at_four(posterior) == pytest.approx((3.244995, 0.258341, 0.508341, -6.681639), abs=1e-6)
    assert (*posterior.mle.tolist(), posterior.bic) == pytest.approx((0.2, 0.8, 9.876789))
    assert_close(posterior.map, torch.tensor([220, 796]).double() / 1049)
    assert_close(posterior.covariance.inverse(), torch.tensor([[23, 20], [20, 63]]).double())
    draws = torch.tensor([[state["bias"], state["weight"]] for state in posterior.sample(8000)])
    assert_close(draws.double().T.cov(), posterior.covariance, rtol=0.1, atol=0)
    nn.Linear(1, 1).load_state_dict(posterior.sample(1)[0])


def test_both_regressions_tune_to_the_same_highest_evidence():
    linear = exact.linear_regression(LINE_X, LINE_Y)
    gp = exact.gaussian_process(LINE_X, LINE_Y, kernel=exact.Linear())
    for precision, posterior in ((linear.prior.precision, linear), (1 / gp.prior.variance, gp)):
        tuned = precision, posterior.likelihood.noise_sd**2, posterior.log_evidence
        assert tuned == pytest.approx((2.81078, 0.34384, -6.586001), rel=2e-4)
    assert linear.bic == pytest.approx(3 * math.log(5) + 5 * (1 + math.log(2 * math.pi * 1.1 / 5)))


@pytest.mark.filterwarnings("ignore:.*The (evidence|coefficients)")
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 3), st.booleans())
def test_any_shape_matches_the_dense_marginal_likelihood(rows, columns, outputs, collinear):
    torch.manual_seed(rows)
    x, y = torch.randn(rows, columns).double(), torch.randn(rows, outputs).double()
    x = x[:, :1].repeat(1, columns) if collinear else x
    posterior = exact.linear_regression(x, y, prior_precision=2, noise_sd=0.3)
    gp = exact.gaussian_process(x, y, kernel=exact.Linear(variance=0.5), noise_sd=0.3)
    covariance = (1 + x @ x.T) / 2 + 0.09 * torch.eye(rows).double()
    marginal = torch.distributions.MultivariateNormal(0 * y[:, 0], covariance).log_prob(y.T).sum()
    assert [posterior.log_evidence, gp.log_evidence] == pytest.approx([marginal.item()] * 2)
    assert_close(posterior.predict(x + 1).log_prob(y), gp.predict(x + 1).log_prob(y))
    assert_close(posterior.mle, nn.functional.pad(x, (1, 0), value=1).pinverse(rcond=1e-12) @ y)
    assert exact.linear_regression(x, y).predict(x).std.isfinite().all()


@pytest.mark.parametrize("fit", [exact.linear_regression, exact.gaussian_process])
@pytest.mark.parametrize("targets", ["zero", "noiseless", "noise", "huge"])
@pytest.mark.filterwarnings("ignore:(A variance of|The evidence finds)")
def test_tuning_survives_degenerate_targets(fit, targets):
    x, noise = torch.randn(40, 2).double(), torch.randn(40).double()
    y = {
        "zero": 0 * noise,
        "noiseless": x.sum(1),
        "noise": noise,
        "huge": 1e6 * (x[:, 0] + 30 + noise),
    }
    p = fit(x, y[targets]).predict(x)
    assert ((p.mean - y[targets]).abs() <= 4 * p.std).all()
    assert p.std.max() < {"zero": 0.01, "noiseless": 0.01, "noise": 1.5, "huge": 1.5e6}[targets]


def test_logistic_regression_matches_quadrature():
    posterior = exact.logistic_regression(
        LINE_X, LABELS, prior_precision=0.5, intercept=False, draws=40_000
    )
    assert posterior.map.item() == pytest.approx(1.281347, abs=1e-6)
    # 4 standard errors at 30,000 effective draws.
    assert (posterior.mean.item(), posterior.covariance.item()) == pytest.approx(
        (1.574724, 0.805954), abs=0.03
    )
    assert posterior.log_evidence == pytest.approx(-2.170539, abs=0.015)
    assert posterior.predict([2.0]).probs.item() == pytest.approx(0.901118, abs=0.004)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_logistic_mode_is_scikit_learns(classes):
    x = torch.randn(300, 3).double() * torch.tensor([0.1, 1, 30])
    y = torch.distributions.Categorical(
        logits=x / x.std(0) @ torch.randn(3, classes).double()
    ).sample()
    theirs = LogisticRegression(
        C=0.5, fit_intercept=False, solver="newton-cholesky", tol=1e-12
    ).fit(x, y)
    ours = exact.logistic_regression(x, y, prior_precision=2, intercept=False, draws=200)
    assert_close(ours.map.reshape(3, -1), torch.from_numpy(theirs.coef_).T, rtol=1e-5, atol=1e-6)
    tuned = exact.logistic_regression(x, y, draws=200)
    assert db.evaluate(tuned, (x, y))["nll"] < 0.9 * math.log(classes)


def test_the_rbf_kernel():
    kernel = exact.RBF(variance=2, length_scale=1.5)
    posterior = exact.gaussian_process(LINE_X, LINE_Y, kernel=kernel, noise_sd=0.5)
    assert at_four(posterior) == pytest.approx((1.166910, 0.764188, 1.014188, -7.416105), abs=1e-6)


def test_tuning_and_joint_draws_match_scikit_learn():
    (x, y), new, kernels = wave(80), torch.randn(4, 3), sklearn_gp.kernels
    kernel = kernels.ConstantKernel() * kernels.RBF([1, 1]) + kernels.WhiteKernel(0.1)
    x, new = x[:, :2].double(), new[:, :2].double()
    theirs = sklearn_gp.GaussianProcessRegressor(kernel).fit(x.numpy(), y.double().numpy())
    ours = exact.gaussian_process(x, y, kernel=exact.RBF(per_column=True))
    assert ours.log_evidence == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-4)
    mean, covariance = map(torch.from_numpy, theirs.predict(new.numpy(), return_cov=True))
    assert_close(ours.predict(new).mean, mean, rtol=0, atol=1e-3)
    drawn = ours.functions(new, 50_000).T.cov() + ours.likelihood.noise_sd**2 * torch.eye(4)
    assert_close(drawn, covariance, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize(("activation", "value"), [("relu", 0.534155), ("erf", 0.345455)])
def test_infinite_networks(activation, value):
    kernel = exact.InfiniteNetwork(activation=activation, bias_sd=0)
    assert kernel([[1, 0]], [[1, 1]]).item() == pytest.approx(value, abs=1e-6)
    deep = exact.InfiniteNetwork(activation=activation, depth=2, weight_sd=1.3, bias_sd=0.4)
    hidden = x = torch.randn(3, 2)
    for fan_in in (1, 4000):
        weights = 1.3 * torch.randn(hidden.shape[1], 4000) / fan_in**0.5
        hidden = getattr(torch, activation)(hidden @ weights + 0.4 * torch.randn(4000))
    assert_close(deep(x, x).float(), hidden @ hidden.T / 4000, rtol=0.15, atol=0.03)


@pytest.mark.parametrize(
    "kernel",
    [
        exact.RBF(variance=2, length_scale=[0.7, 2]),
        exact.InfiniteNetwork(variance=2, weight_sd=0.7, bias_sd=0.3),
        exact.InfiniteNetwork(activation="erf", variance=2, weight_sd=0.7, bias_sd=0.3),
    ],
)
def test_random_features_tend_to_their_kernel_and_are_linear_regression(kernel):
    x, y = torch.randn(6, 2), torch.randn(6)
    assert_close(
        exact.RandomFeatures(kernel, width=400_000)(x, x), kernel(x, x), rtol=0.02, atol=0.015
    )
    few = exact.RandomFeatures(kernel, width=5)
    linear = exact.linear_regression(
        few.features(x), y, prior_precision=1, noise_sd=0.5, intercept=False
    )
    gp = exact.gaussian_process(x, y, kernel=few, noise_sd=0.5)
    assert_close(gp.predict(2 * x).std, linear.predict(few.features(2 * x)).std)


@pytest.mark.parametrize(
    "fit",
    [
        exact.linear_regression,
        exact.logistic_regression,
        exact.gaussian_process,
        lambda *data: exact.gaussian_process(*data, kernel=exact.InfiniteNetwork(depth=2)),
        lambda *data: exact.gaussian_process(*data, kernel=exact.RandomFeatures(width=200)),
    ],
)
def test_they_are_posteriors_like_any_other(fit, tmp_path):
    x, y = wave(200)
    y = (y > 0).float() if fit is exact.logistic_regression else y
    posterior = fit(x[:100].numpy(), y[:100].numpy())
    scores = db.evaluate(posterior, DataLoader(TensorDataset(x[100:], y[100:]), 30))
    assert scores["nll"] < (0.69 if "brier" in scores else 1.2)
    posterior.save(tmp_path / "model.dubito")
    loaded = db.load(tmp_path / "model.dubito").to("cpu")
    assert (repr(loaded), loaded.log_evidence) == (repr(posterior), posterior.log_evidence)
    assert db.evaluate(loaded, (x[100:], y[100:])) == pytest.approx(scores, rel=1e-6)
    assert_close(loaded.predict(x[7:8]).outputs, posterior.predict(x).outputs[:, 7:8])
    with pytest.raises(db.InputError, match="2 columns, and the model has 3"):
        posterior.predict(x[:, :2])


def test_jitter_is_added_only_where_needed_and_reported():
    x, kernel = torch.zeros(50), exact.RBF(variance=1, length_scale=1)
    assert exact.gaussian_process(x, x, kernel=kernel, noise_sd=1e-3).checks == ()
    with pytest.warns(db.TrustWarning, match="added to the noise"):
        exact.gaussian_process(x, x, kernel=kernel, noise_sd=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exact.linear_regression([1, 2], [1, math.nan]), "nan in row 1"),
        (lambda: exact.linear_regression([1, 2], [1]), "one target"),
        (lambda: exact.logistic_regression([1, 2], [-1, 1]), "whole number from 0"),
        (lambda: exact.gaussian_process([1], [1], kernel="rbf"), "RBF"),
        (
            lambda: exact.gaussian_process([1], [1], kernel=exact.RBF(length_scale=[1, 2])),
            "2 entries",
        ),
        (lambda: exact.gaussian_process(torch.ones(10**6), torch.ones(10**6)), "RandomFeatures"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(db.InputError, match=message):
        call()


@pytest.mark.parametrize("fit", [exact.linear_regression, exact.logistic_regression])
def test_a_prior_that_would_collapse_stops_short_and_says_so(fit):
    x = torch.randn(20, 5).repeat(2, 1)
    y = torch.arange(40) // 20 if fit is exact.logistic_regression else torch.arange(40) // 20 - 0.5
    with pytest.warns(db.TrustWarning, match="Give prior_precision"):
        assert fit(x, y).covariance.diag().min() > 1e-4


def test_a_noise_that_would_collapse_stops_short_and_says_so():
    x = torch.randn(10, 100)
    with pytest.warns(db.TrustWarning, match="Give noise_sd"):
        posterior = exact.linear_regression(x, x @ x[0])
    assert posterior.likelihood.noise_sd > 1
    assert "bic" not in posterior.estimates


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_of_a_frame_are_found_by_name(frame):
    x, y = wave(50)
    table = frame(dict(zip("abc", x.T.numpy(), strict=True)))
    posterior, shuffled = exact.linear_regression(table, y), table[["c", "a", "b"]]
    assert_close(posterior.predict(shuffled).mean, posterior.predict(x).mean)
    assert db.evaluate(posterior, (shuffled, y)) == pytest.approx(db.evaluate(posterior, (x, y)))
    with pytest.raises(db.InputError, match=r"lack the columns \['b'\]"):
        posterior.predict(table[["a", "c"]])
