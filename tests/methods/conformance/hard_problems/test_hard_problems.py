"""On collinear inputs and from overfitted starts, methods are right or they warn."""

import warnings

import pytest
import torch
from linear_models import fit_linear
from problems import LINE, mlp, wave
from torch import nn

import dubito as db


@pytest.mark.parametrize("method", [db.SGMCMC(draws=400), db.VI(family="full", draws=2000)])
@pytest.mark.parametrize("rows", [50, 1000])
def test_stochastic_methods_match_it_with_a_hundred_collinear_inputs(method, rows):
    x = 0.05 * torch.randn(rows, 100) + torch.randn(rows, 1)
    y = x @ torch.randn(100) / 3**0.5 + 0.5 * torch.randn(rows)
    exact = db.exact.linear_regression(x, y, prior_precision=3, noise_sd=0.5, intercept=False)
    weights = fit_linear(method, x, y, None).draws.weights
    errors = (weights.mean(0) - exact.mean) / exact.covariance.diag().sqrt()
    assert errors.square().mean() < 0.03
    assert (weights.var(0) / exact.covariance.diag()).mean().item() == pytest.approx(1, abs=0.12)


def test_a_linear_model_that_mixes_only_where_it_has_data_draws_a_warning():
    x = torch.randn(50, 100)
    options = LINE | {"likelihood": db.likelihoods.Gaussian(noise_sd=0.02)}
    method = db.SGMCMC(precondition=False, thin=100)
    with pytest.warns(db.TrustWarning, match="Run longer"):
        db.fit(nn.Linear(100, 1), (x, x[:, 0]), method=method, **options)


def learnt_by_heart(outputs, losses):
    """Return a wide network that has minimised these losses on 50 noisy rows, and those rows."""
    torch.manual_seed(0)
    model, (x, y) = mlp(3, 100, outputs, activation=nn.ReLU), wave(50, 0.4)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(1500):
        optimiser.zero_grad()
        losses(y, *model(x).T).mean().backward()
        optimiser.step()
    return model, (x, y)


@pytest.fixture(scope="module")
def overfitted():
    return *learnt_by_heart(1, lambda y, mean: (mean - y).square()), wave(500, 0.4)


@pytest.mark.parametrize("method", [db.Laplace(), db.SWAG(), db.SGMCMC(), db.VI()])
def test_from_an_overfitted_start_it_is_calibrated_or_it_warns(method, overfitted):
    model, train, test = overfitted
    with warnings.catch_warnings(record=True, action="always") as caught:
        posterior = db.fit(model, train, likelihood="gaussian", method=method)
    warned = any("by heart" in str(warning.message) for warning in caught)
    assert warned or db.evaluate(posterior, test)["coverage"] > 0.8


@pytest.mark.parametrize(
    ("method", "prior"),
    [(db.MAP(), None), (db.MAP(), db.priors.Normal()), (db.Ensemble(members=2), None)],
)
def test_a_mode_that_knows_its_rows_by_heart_gets_the_noise_of_new_rows(method, prior, overfitted):
    model, train, test = overfitted
    posterior = db.fit(model, train, likelihood="gaussian", method=method, prior=prior)
    scores = db.evaluate(posterior, test)
    assert scores["coverage"] > 0.88
    assert posterior.predict(test[0]).std.mean() < 1.6 * scores["rmse"]
    assert posterior.method == method


def test_a_model_that_is_scored_as_it_is_keeps_its_noise_and_warns(overfitted):
    model, train, test = overfitted
    with pytest.warns(db.TrustWarning, match="by heart"):
        posterior = db.fit(model, train, likelihood="gaussian", method=db.MAP(epochs=0))
    assert db.evaluate(posterior, test)["coverage"] < 0.3


@pytest.fixture(scope="module")
def too_sure():
    """This network predicts its own sds, and has shrunk them to its training residuals."""

    def nlls(y, mean, log_sd):
        return log_sd + ((mean - y) / log_sd.exp()).square() / 2

    return *learnt_by_heart(2, nlls), wave(100, 0.4), wave(500, 0.4)


@pytest.mark.parametrize(
    ("method", "has_validation"),
    [
        (db.MAP(), False),
        (db.Ensemble(members=2), False),
        (db.Ensemble(members=2), True),
        (db.SWAG(), False),
        (db.SWAG(), True),
        (db.Subspace(), False),
    ],
)
def test_sds_that_were_learnt_by_heart_get_a_floor(method, has_validation, too_sure, tmp_path):
    model, train, held_out, test = too_sure
    options = {"likelihood": "heteroscedastic", "validation": held_out if has_validation else None}
    db.fit(model, train, method=method, **options).save(tmp_path / "m.dubito")
    posterior = db.load(tmp_path / "m.dubito", model)
    scores = db.evaluate(posterior, test)
    assert scores["coverage"] > 0.85
    assert 0 < posterior.likelihood.min_sd < 1.6 * scores["rmse"]


def test_sds_that_rightly_differ_between_rows_get_no_floor():
    x = 2 * torch.rand(1300, 1) - 1
    sds = 0.2 * (2 * (x[:, 0] - 1)).exp()
    y = 2 * x[:, 0] + sds * torch.randn(1300)
    model, method = mlp(1, 100, 2), db.MAP()
    posterior = db.fit(model, (x[:300], y[:300]), likelihood="heteroscedastic", method=method)
    assert posterior.likelihood.min_sd == 0
    assert db.evaluate(posterior, (x[300:], y[300:]))["nll"] < sds.log().mean() + 1.42 + 0.3


def test_the_noise_is_reported_in_the_targets_units_and_a_cap_stays(too_sure):
    model, (x, y), held_out, _ = too_sure
    capped, method = db.likelihoods.Heteroscedastic(max_sd=3), db.SWAG()
    posterior = db.fit(model, (x, y), likelihood=capped, method=method, validation=held_out)
    assert (posterior.likelihood.min_sd > 0, posterior.likelihood.max_sd) == (True, 3)
    method = db.MAP(epochs=2000, learning_rate=0.01)
    posterior = db.fit(mlp(3, 100, 1), (x, 1000 * y), likelihood="gaussian", method=method)
    added = next(check.value for check in posterior.checks if check.name == "noise")
    assert posterior.predict(x).std.mean().item() == pytest.approx(added, rel=0.1)


def test_outputs_in_unlike_units_share_no_floor(too_sure):
    model, (x, y), _, _ = too_sure
    twice = nn.Linear(2, 4)  # The second target is the first in other units.
    weight, bias = torch.tensor([[1.0, 0], [8, 0], [0, 1], [0, 1]]), torch.tensor([1.0, 1, 1, 8])
    twice.load_state_dict({"weight": weight, "bias": bias.log()})
    data, method = (x, torch.stack([y, 8 * y], 1)), db.Ensemble(db.MAP(epochs=0), members=1)
    with pytest.warns(db.TrustWarning, match="no one floor"):
        posterior = db.fit(
            nn.Sequential(model, twice), data, likelihood="heteroscedastic", method=method
        )
    assert posterior.likelihood.min_sd == 0
