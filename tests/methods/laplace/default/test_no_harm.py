"""Tuning never spoils the model, and a regression that has memorised gets honest noise."""

import copy
import functools
import math

import pytest
import torch
from problems import mlp, wave
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import dubito as db
from dubito.methods import noise

METHODS = pytest.mark.parametrize("method", [None, db.Laplace()], ids=["default", "all weights"])


def trained(model, x, y, loss, steps, rate=3e-3):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model


@functools.cache
def digits(steps):
    """Return a model after so many steps on noisy digits, and three sets of rows."""
    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    x, y = x[order].float() / 16 + 0.3 * torch.randn(x.shape), y[order]
    train, validation, test = zip(x.split(599), y.split(599), strict=True)
    model = trained(mlp(64, 64, 10, activation=nn.ReLU), *train, F.cross_entropy, steps)
    return model.requires_grad_(), train, validation, test


@torch.no_grad()
def nll(model, data, temperature=1):
    return F.cross_entropy(model(data[0]) / temperature, data[1]).item()


def one_temperature(model, validation):
    return minimize_scalar(functools.partial(nll, model, validation), bounds=(0.1, 10)).x


@METHODS
@pytest.mark.parametrize(("steps", "most"), [(70, 1.1), (600, 0.92)])
def test_without_validation_it_keeps_a_calibrated_model_and_mends_an_overconfident_one(
    method, steps, most
):
    model, train, _, test = digits(steps)
    posterior = db.fit(model, train, likelihood="categorical", method=method)
    assert db.evaluate(posterior, test)["nll"] < most * nll(model, test)
    assert posterior.predict(test[0]).epistemic.min() > 0


@METHODS
@pytest.mark.parametrize("steps", [70, 600])
def test_with_validation_it_matches_one_temperature_and_says_so(method, steps, tmp_path):
    model, train, validation, test = digits(steps)
    posterior = db.fit(model, train, likelihood="categorical", method=method, validation=validation)
    best = one_temperature(model, validation)
    assert db.evaluate(posterior, test)["nll"] < 1.01 * nll(model, test, best)
    plain, tempered = nll(model, validation), nll(model, validation, best)
    comparison = f"against {plain:.3g} for the model and {tempered:.3g} with one temperature"
    db.report(posterior, test, tmp_path / "report.html")
    assert comparison in str(posterior)
    assert comparison in (tmp_path / "report.html").read_text("utf-8")


def test_under_shift_it_beats_one_temperature_and_the_added_spread_is_epistemic():
    model, train, validation, (x, y) = digits(600)
    posterior = db.fit(model, train, likelihood="categorical", validation=validation)
    shifted = x + 0.6 * torch.randn(x.shape), y
    best = one_temperature(model, validation)
    assert db.evaluate(posterior, shifted)["nll"] < 0.95 * nll(model, shifted, best)
    ordinary, strange = posterior.predict(x), posterior.predict(shifted[0])
    assert (strange.epistemic / strange.entropy).mean() > 2 * (
        ordinary.epistemic / ordinary.entropy
    ).mean()


@pytest.mark.parametrize("change", ["noise", "brightness", "contrast"])
def test_a_harmless_change_is_noticed_and_costs_next_to_nothing(change):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    parts = torch.randperm(len(y)).tensor_split([600, 900])
    train, validation, (x, y) = ((x[rows].float() / 16, y[rows]) for rows in parts)
    model = trained(mlp(64, 64, 10, activation=nn.ReLU), *train, F.cross_entropy, 400)
    posterior = db.fit(model, train, likelihood="categorical", validation=validation)
    changed = {
        "noise": x + 0.1 * torch.randn(x.shape),
        "brightness": x + 0.1,
        "contrast": 0.8 * x + 0.06,
    }
    x = changed[change].clamp(0, 1)
    assert posterior.unfamiliar(x).float().mean() > 0.9
    best = one_temperature(model, validation)
    assert db.evaluate(posterior, (x, y))["nll"] < 1.1 * nll(model, (x, y), best)


@METHODS
@pytest.mark.filterwarnings("ignore:Confidence was off")  # True of this prior.
def test_a_given_prior_is_not_tuned_on_validation_rows(method):
    model, train, validation, (x, _) = digits(70)
    options = {
        "likelihood": "categorical",
        "method": method,
        "prior": db.priors.Normal(precision=50),
    }
    plain, validated = (db.fit(model, train, validation=v, **options) for v in (None, validation))
    assert_close(validated.predict(5 * x).probs, plain.predict(5 * x).probs)


@functools.cache
def memorised(rows):
    torch.manual_seed(rows)
    x, y = wave(rows, 0.5)
    model = mlp(3, 96, 96, 1, activation=nn.ReLU)
    return trained(model, x, y[:, None], F.mse_loss, 800, 1e-2), (x, y), wave(2000, 0.5)


@METHODS
@pytest.mark.parametrize("rows", [60, 200])
def test_a_regression_that_knows_its_rows_by_heart_gets_honest_intervals(method, rows):
    model, train, test = memorised(rows)
    assert F.mse_loss(model(train[0])[:, 0], train[1]) < 0.02
    posterior = db.fit(model, train, likelihood="gaussian", method=method)
    scores = db.evaluate(posterior, test)
    assert scores["coverage"] > 0.88
    assert posterior.predict(test[0]).std.median() < 1.5 * scores["rmse"]
    assert "copies trained anew" in str(posterior)


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
@pytest.mark.parametrize(
    "method", [db.SWA(), db.SWAG(), db.Subspace(), db.IVON(), db.SGMCMC()], ids=repr
)
def test_so_does_it_under_the_other_methods_that_stay_near_the_model(method):
    model, train, test = memorised(200)
    posterior = db.fit(model, train, likelihood="gaussian", method=method)
    scores = db.evaluate(posterior, test)
    assert scores["coverage"] > 0.88
    assert posterior.predict(test[0]).std.median() < 1.5 * scores["rmse"]


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
@pytest.mark.parametrize("is_validated", [False, True])
def test_a_chain_that_never_leaves_such_a_model_gets_them_too(is_validated):
    model, train, test = memorised(200)
    options = {"method": db.SGMCMC(temperature=0.01), "validation": wave(300, 0.5)}
    options["validation"] = options["validation"] if is_validated else None
    posterior = db.fit(model, train, likelihood="gaussian", **options)
    assert 0.88 < db.evaluate(posterior, test)["coverage"] < 0.99


@pytest.mark.parametrize("method", [None, db.MAP(epochs=0)], ids=repr)
def test_a_few_of_many_training_rows_do_not_pass_as_validation_rows(method):
    model, x = mlp(3, 80, 80, 2), torch.randn(9000, 3)
    y = model(x).argmax(1)
    with pytest.warns(db.TrustWarning) as caught:
        db.fit(
            model, (x, y), likelihood="categorical", method=method, validation=(x[:900], y[:900])
        )
    assert any("100% are training rows" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
@pytest.mark.parametrize("method", [db.VI(epochs=200, kl_weight=1), db.IVON(epochs=100)], ids=repr)
def test_a_few_new_rows_keep_the_noise_that_many_earlier_ones_showed(method):
    x, y = wave(2000, 0.1)
    model = trained(mlp(3, 32, 1, activation=nn.Tanh), x, y[:, None], F.mse_loss, 800, 0.02)
    first = db.fit(model, (x, y), likelihood="gaussian", method=db.Laplace())
    second = db.fit(model, wave(40, 0.1), likelihood="gaussian", method=method, prior=first)
    assert second.predict(x).aleatoric.mean().sqrt().item() == pytest.approx(0.1, rel=0.3)


def test_repeated_rows_do_not_hide_it():
    model, (x, y), test = memorised(200)
    posterior = db.fit(model, (x.repeat(3, 1), y.repeat(3)), likelihood="gaussian")
    assert db.evaluate(posterior, test)["coverage"] > 0.88


def test_the_order_and_the_batches_of_the_rows_do_not_change_the_noise():
    model, (x, y), _ = memorised(60)
    batches = [*zip(x.flip(0).split(7), y.flip(0).split(7), strict=True)]
    first, second = (db.fit(model, data, likelihood="gaussian") for data in ((x, y), batches))
    assert_close(first.predict(x).std, second.predict(x).std, rtol=1e-3, atol=0)


def test_frozen_layers_and_validation_rows_that_it_has_seen_draw_a_warning():
    model, train, _ = memorised(200)
    with pytest.warns(db.TrustWarning, match="100% are training rows"):
        db.fit(model, train, likelihood="gaussian", validation=train)
    model = copy.deepcopy(model)
    model[:-1].requires_grad_(False)
    with pytest.warns(db.TrustWarning, match="by heart"):
        db.fit(model, train, likelihood="gaussian")


def test_counts_that_are_fitted_too_well_draw_a_warning():
    x = torch.randn(100, 8)
    y = torch.poisson((1.5 + x[:, :1] / 2).exp())
    model = trained(mlp(8, 64, 1, activation=nn.ReLU), x, y, F.poisson_nll_loss, 600, 1e-2)
    with pytest.warns(db.TrustWarning, match="variance that Poisson counts have"):
        db.fit(model, (x, y), likelihood="poisson")


@pytest.mark.parametrize("rows", [0, 300])
def test_predicted_sds_get_a_floor_with_or_without_validation(rows):
    def loss(outputs, y):
        return F.gaussian_nll_loss(outputs[:, 0], y, (2 * outputs[:, 1]).exp())

    train, validation = wave(100, 0.5), wave(rows, 0.5) if rows else None
    model = trained(mlp(3, 64, 64, 2, activation=nn.ReLU), *train, loss, 800)
    posterior = db.fit(model, train, likelihood="heteroscedastic", validation=validation)
    assert db.evaluate(posterior, wave(2000, 0.5))["coverage"] > 0.88


def test_it_is_refused_where_copies_would_cost_too_much(monkeypatch):
    model, train, test = memorised(200)
    monkeypatch.setattr(noise, "_AFFORDABLE", 1e6)
    with pytest.raises(db.InputError, match=r"by heart.*validation=.*noise_sd"):
        db.fit(model, train, likelihood="gaussian")
    validated = db.fit(model, train, likelihood="gaussian", validation=wave(300, 0.5))
    assert 0.92 < db.evaluate(validated, test)["coverage"] < 0.98
    given = db.fit(model, train, likelihood=db.likelihoods.Gaussian(noise_sd=0.7))
    assert_close(given.predict(test[0]).aleatoric, torch.full((2000, 1), 0.49))


def test_a_regression_widens_far_from_its_rows_and_all_its_answers_agree():
    data = wave(600)
    model = trained(
        mlp(3, 8, 1, activation=nn.Tanh), data[0], data[1][:, None], F.mse_loss, 500, 0.02
    )
    posterior = db.fit(model, data, likelihood="gaussian")
    near, far = (posterior.predict(scale * data[0][:50].sign()) for scale in (0.5, 30))
    # The tanh saturates, so that the last layer's own variance hardly grows.
    assert (far.std > 1.5 * near.std).all()
    assert_close(far.aleatoric, near.aleatoric)
    lower, upper = far.interval(0.95)
    assert_close((upper - lower) / 2, 1.959964 * far.std, rtol=1e-3, atol=0)
    assert_close(
        far.log_prob(far.mean), -(far.std * math.sqrt(2 * math.pi)).log(), atol=1e-3, rtol=0
    )
    assert_close(far.sample(4000).std(0), far.std, rtol=0.1, atol=0)
