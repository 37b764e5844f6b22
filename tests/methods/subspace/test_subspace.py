import dataclasses
import math

import pytest
import torch
from problems import LINE, LINE_X, LINE_Y, line_at_mode, mlp, trained_mlp, verdicts, wave
from torch import nn
from torch.testing import assert_close

import dubito as db
from dubito.algorithms.moments import IterateMoments
from dubito.inference.flat_prior import FlatPrior
from dubito.inference.problem import Problem, Region
from dubito.inference.spaces import Affine
from dubito.methods.subspace.curves import Bezier
from dubito.runtime.run import Run


@pytest.mark.parametrize(
    "infer",
    [
        db.EllipticalSlice(draws=200, thin=1, warmup=10),
        db.NUTS(draws=200, warmup=100),
        db.MCLMC(draws=200, thin=5, warmup=300),
        db.SGMCMC(draws=120, thin=50),
        db.SMC(draws=1000),
        db.VI(family="full", epochs=500),
        db.VI(family="flow", epochs=300),
    ],
    ids=repr,
)
def test_any_method_inside_matches_the_closed_form(infer):
    method = db.Subspace(
        basis="random", rank=2, infer=infer, likelihood_temperature=3, prior_sd=0.2
    )
    posterior = db.fit(
        line_at_mode(), (LINE_X, LINE_Y), likelihood=LINE["likelihood"], method=method
    )
    origin, basis = posterior.representation.origin, posterior.representation.basis
    design = torch.cat([LINE_X, torch.ones(5, 1)], dim=1).double()
    features, rest = design @ basis.T, LINE_Y - design @ origin
    covariance = (4 / 3 * features.T @ features + 25 * torch.eye(2)).inverse()
    z = (posterior.draws.weights - origin) @ basis.inverse()
    assert_close(basis.norm(dim=1), torch.ones(2).double())
    # 4 standard errors at 400 effective draws.
    assert_close(z.mean(0), covariance @ features.T @ rest * 4 / 3, rtol=0, atol=0.04)
    assert_close(z.var(0), covariance.diagonal(), rtol=0.28, atol=0)


def test_a_flows_bound_in_the_whole_space_nears_the_evidence():
    problem = Problem.pose(nn.Linear(1, 1), (LINE_X, LINE_Y), **LINE)
    region = Region(
        Affine(torch.zeros(2), torch.eye(2) / 3**0.5), FlatPrior(((2, db.priors.Normal()),))
    )
    flow = db.VI(family="flow", epochs=300).fit(dataclasses.replace(problem, region=region), Run())
    assert flow.elbo == pytest.approx(-6.681639, abs=0.02)


def test_the_pca_basis_is_the_best_low_rank_root_of_the_deviations():
    moments = IterateMoments.empty(torch.zeros(9).double(), 6)
    for snapshot in torch.randn(8, 9).double():
        moments.add(snapshot)
    _, values, vectors = torch.linalg.svd(torch.stack(moments.deviations) / 5**0.5)
    basis, expected = moments.principal()[1][:3], values[:3, None] * vectors[:3]
    assert_close(basis.T @ basis, expected.T @ expected)


def test_a_curves_ends_and_middle_lie_on_its_planes_unit_circle():
    curve = Bezier(*torch.tensor([[-1, 0], [0, 2.121320], [1, 0]]).double())
    origin, basis = curve.plane()
    z = Affine(origin, basis.T).coordinates(torch.stack([curve(t) for t in (0, 0.5, 1)]))
    root = math.sqrt(3) / 2
    assert_close(z, torch.tensor([[-root, -0.5], [0, 1], [root, -0.5]]).double())


@pytest.mark.parametrize("basis", ["pca", "random", "curve"])
def test_validation_chooses_a_narrower_posterior_that_predicts_as_well(basis):
    """On some data the start is the best already, so a few sets may be needed."""
    for _ in range(3):
        data, held_out = wave(200), wave(300)
        model, method = trained_mlp(data, 3, 16, 1), db.Subspace(basis=basis)
        options = {"likelihood": "gaussian", "validation": held_out}
        tuned = db.fit(model, data, method=method, **options)
        start = 200 / len(tuned.representation.basis)
        if start not in [c.value for c in tuned.checks if c.name == "likelihood_temperature"]:
            break
    with pytest.MonkeyPatch.context() as quiet:
        quiet.setattr("dubito.fitting.warn_about", lambda checks: None)
        method = dataclasses.replace(method, likelihood_temperature=start)
        fixed = db.fit(model, data, method=method, **options)
    losses = tuned.pointwise(held_out)["nll"] - fixed.pointwise(held_out)["nll"]
    assert losses.mean() < 2 * losses.std() / 300**0.5
    assert tuned.predict(data[0]).epistemic.mean() < fixed.predict(data[0]).epistemic.mean()
    assert db.evaluate(tuned, wave(500))["nll"] < 0.1


@pytest.mark.parametrize("basis", ["pca", "random"])
def test_the_default_prior_leaves_the_spread_to_the_data(basis):
    """In all the directions of a linear model, it then gives the variances of least squares."""
    x = torch.randn(300, 3)
    y = x @ torch.tensor([5.0, -5, 5]) + torch.randn(300)
    model, noise = nn.Linear(3, 1, bias=False), db.likelihoods.Gaussian(noise_sd=1)
    model.weight.data = torch.linalg.lstsq(x, y[:, None]).solution.T
    infer = db.EllipticalSlice(draws=200, thin=1, warmup=10)
    method = db.Subspace(basis=basis, likelihood_temperature=100, infer=infer)
    posterior = db.fit(model, (x, y), likelihood=noise, method=method, batch_size=30)
    expected = 100 * (x.T @ x).inverse().diagonal()
    assert_close(posterior.draws.weights.var(0), expected, rtol=0.28, atol=0)


@pytest.mark.parametrize("basis", ["pca", "curve"])
def test_the_defaults_widen_in_a_gap(basis):
    def rows(count):
        x = (torch.rand(count, 1) + 1) * torch.randn(count, 1).sign()
        return x, (2 * x[:, 0]).sin() + 0.1 * torch.randn(count)

    data, held_out, method = rows(200), rows(100), db.Subspace(basis=basis)
    model = mlp(1, 50, 50, 1, activation=nn.ReLU)
    model.load_state_dict(db.fit(model, data, likelihood="gaussian", method=db.MAP()).sample(1)[0])
    posterior = db.fit(model, data, likelihood="gaussian", method=method, validation=held_out)
    gap, near = (posterior.predict(x).epistemic.sqrt().mean() for x in (data[0] / 3, data[0]))
    assert gap > 1.4 * near


def test_inferred_noise_and_validation_go_together():
    data, method = wave(100), db.Subspace(epochs=10, likelihood_temperature=20)
    model = trained_mlp(data, 3, 8, 1)
    posterior = db.fit(model, data, likelihood="gaussian", method=method, validation=wave(100))
    assert verdicts(posterior)["point_estimate"] == "ok"


def test_a_temperature_far_too_high_draws_a_warning():
    data = wave(200)
    method = db.Subspace(basis="random", likelihood_temperature=1e6, prior_sd=10)
    with pytest.warns(db.TrustWarning) as caught:
        posterior = db.fit(trained_mlp(data, 3, 16, 1), data, likelihood="gaussian", method=method)
    assert verdicts(posterior)["likelihood_temperature"] == "warn"
    assert any("too wide" in str(warning.message) for warning in caught)


def test_a_sample_of_many_rows_gives_the_tempered_posterior_of_all():
    x = torch.randn(30_000, 1).sort(0).values
    model, noise = nn.Linear(1, 1, bias=False), db.likelihoods.Gaussian(noise_sd=1)
    nn.init.ones_(model.weight)
    infer = db.EllipticalSlice(draws=200, thin=1, warmup=10)
    method = db.Subspace(basis="random", likelihood_temperature=3000, infer=infer)
    posterior = db.fit(model, (x, x[:, 0] + torch.randn(30_000)), likelihood=noise, method=method)
    assert posterior.draws.weights.var().item() == pytest.approx(1 / 11, rel=0.28)


def test_a_curve_of_batchnorm_networks_gives_each_draw_its_statistics(monkeypatch):
    monkeypatch.setattr("dubito.inference.training._STEPS", 400)
    model, (x, y) = nn.Sequential(mlp(3, 8), nn.BatchNorm1d(8), nn.Tanh(), mlp(8, 1)), wave(128)
    posterior = db.fit(model, (x + 2, y), likelihood="gaussian", method=db.Subspace(basis="curve"))
    for state in posterior.sample(3):
        model.load_state_dict(state)
        assert_close(model[1].running_mean, model[0](x + 2).mean(0), rtol=0, atol=1e-4)
    assert db.evaluate(posterior, (x + 2, y))["rmse"] < 0.6 * y.std()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"infer": db.Laplace()}, "cannot run in a subspace"),
        ({"infer": db.NUTS}, "Call it"),
        ({"basis": "curve", "rank": 3}, "plane"),
        ({"rank": 1, "infer": db.VI(family="flow")}, "two directions"),
        ({"epochs": 5}, "too few snapshots"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(db.InputError, match=message):
        db.Subspace(**settings)
