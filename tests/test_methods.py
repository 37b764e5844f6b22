"""MAP, ensembles and MCLMC against closed forms, and what `fit` promises about its inputs."""

import copy
import random

import numpy as np
import pytest
import torch
from problems import BRIEF, LINE_COVARIANCE, LINE_MEAN, LINE_X, fit_line, mlp, wave
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

import dubito as db

brief = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


@pytest.mark.parametrize(
    ("settings", "bias"), [({}, 0.04), ({"step_size": 0.1, "decoherence_length": 0.3}, 0.01)]
)
def test_the_bias_of_mclmc_is_as_small_as_documented(settings, bias):
    weights = fit_line(db.MCLMC(chains=32, draws=2000, thin=10, **settings)).draws.weights.double()
    # Beyond the bias, 4 standard errors at 50,000 effective draws.
    assert_close(weights.var(0), LINE_COVARIANCE.diag(), rtol=bias + 0.025, atol=0)


def test_the_noise_of_each_output_is_inferred():
    x, sd = torch.randn(800, 2), torch.tensor([0.05, 3.0])
    y = x + sd * torch.randn(800, 2)
    posterior = db.fit(nn.Linear(2, 2), (x, y), likelihood="gaussian", method=db.MCLMC())
    assert_close(posterior.predict(x[:1]).aleatoric[0].sqrt(), (y - x).std(0), rtol=0.01, atol=0)


@pytest.mark.parametrize("likelihood", ["student_t", "poisson"])
def test_likelihoods_outside_the_kernel_recover_a_slope(likelihood):
    x = torch.randn(500, 1)
    noise = torch.distributions.StudentT(4.0).sample(x.shape)
    y = torch.poisson((0.7 * x + 1).exp()) if likelihood == "poisson" else 0.7 * x + 0.3 * noise
    method = db.MCLMC(draws=50, thin=4, warmup=200, epochs=40, learning_rate=0.05, chains=2)
    posterior = db.fit(
        nn.Linear(1, 1 + (likelihood != "poisson")), (x, y), likelihood=likelihood, method=method
    )
    slope = posterior.draws.weights[:, 0]
    assert posterior.engine == "vmap"
    assert abs(slope.mean() - 0.7) < 4 * slope.std() < 0.15
    assert db.evaluate(posterior, (x, y))["coverage"] > 0.92


@pytest.mark.parametrize(
    ("dtype", "batch_size"), [(torch.float32, None), (torch.float64, None), (torch.float32, 2)]
)
def test_map_finds_the_mode(dtype, batch_size):
    posterior = fit_line(db.MAP(), dtype, batch_size=batch_size)
    tolerance = 1e-4 if batch_size is None else 0.03  # Unequal minibatches weigh rows unequally.
    assert_close(posterior.draws.weights[0].double(), LINE_MEAN, rtol=0, atol=tolerance)
    assert posterior.predict(LINE_X).epistemic.max() == 0


def test_priors_by_name():
    posterior = fit_line(db.MAP(), prior={"w*": db.priors.Normal(precision=1e6, mean=2)})
    # The slope is pinned at 2, and the bias has the default prior: Σ(y - 2x)/σ² / (5/σ² + 1).
    assert posterior.draws.weights[0].tolist() == pytest.approx([2, -20 / 21], abs=1e-3)
    assert posterior.prior["*"] == db.priors.Normal(precision=1)


def test_members_of_a_linear_model_coincide_and_it_says_so():
    with pytest.warns(db.TrustWarning, match="same solution"):
        posterior = fit_line(db.Ensemble())
    assert_close(posterior.draws.weights.double(), LINE_MEAN.expand(5, 2), rtol=0, atol=1e-4)


def test_an_ensemble_of_trained_models_is_their_mixture():
    models = [nn.Sequential(nn.BatchNorm1d(3), mlp(3, 4, 2)) for _ in range(3)]
    x, y = torch.randn(30, 3), torch.randint(2, (30,))
    for shift, model in enumerate(models):
        model(x + shift)
    posterior = db.fit(
        models, (x, y), likelihood="categorical", method=db.Ensemble(db.MAP(epochs=0))
    )
    expected = torch.stack([model.eval()(x).softmax(1) for model in models]).mean(0)
    assert_close(posterior.predict(x).probs, expected)


@brief
def test_validation_data_stop_overfitting():
    model, train, held_out, test = mlp(3, 32, 32, 2), wave(60), wave(60), wave(500)
    options = {"likelihood": "heteroscedastic", "method": db.MAP(), "prior": db.priors.Normal()}
    stopped = db.fit(model, train, validation=held_out, **options)
    assert (
        db.evaluate(stopped, test)["nll"]
        < 1.2
        < db.evaluate(db.fit(model, train, **options), test)["nll"]
    )
    assert "coverage" in [check.name for check in stopped.checks]


@brief
@pytest.mark.parametrize("activation", [nn.SiLU, nn.GELU])
@pytest.mark.parametrize(
    "method", [BRIEF, db.Ensemble(BRIEF, members=2), db.Ensemble(db.MAP(epochs=1), members=2)]
)
def test_a_seed_gives_one_posterior_on_any_number_of_threads(method, activation):
    model, data = mlp(3, 32, 32, 1, activation=activation), wave(3000)

    def weights(**options):
        return db.fit(model, data, likelihood="gaussian", method=method, **options).draws.weights

    first = weights(seed=3, n_jobs=1)
    torch.rand(1)
    assert torch.equal(first, weights(seed=3, n_jobs=2))
    assert not torch.equal(first, weights(seed=4))


@brief
def test_all_forms_of_data_give_one_posterior():
    model, (x, y) = mlp(3, 4, 1), wave(50)
    rows = TensorDataset(x, y)
    forms = [
        (x.double().numpy(), y.numpy()[:, None]),
        [x.tolist(), y.tolist()],
        rows,
        Subset(rows, range(50)),
        DataLoader(rows, batch_size=7),
        [(x[:20], y[:20]), (x[20:], y[20:])],
    ]
    expected = db.fit(model, (x, y), likelihood="gaussian", method=BRIEF)
    scores = db.evaluate(expected, (x, y))
    for data in forms:
        posterior = db.fit(model, data, likelihood="gaussian", method=BRIEF)
        assert torch.equal(posterior.draws.weights, expected.draws.weights)
        assert db.evaluate(posterior, data) == pytest.approx(scores)
    for inputs in (x.numpy(), (x,), rows, TensorDataset(x), DataLoader(x, batch_size=9)):
        assert torch.equal(expected.predict(inputs).outputs, expected.predict(x).outputs)


@brief
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_untouched(fails):
    model = nn.Sequential(mlp(3, 4), nn.BatchNorm1d(4), nn.Dropout(), mlp(4, 1))
    x, y = wave(33)
    model(x).sum().backward()
    before, gradient = copy.deepcopy(model.state_dict()), model[0][0].weight.grad.clone()
    states = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    data = DataLoader(TensorDataset(x, y), batch_size=8, shuffle=True)
    if fails:
        with pytest.raises(db.FitError, match="diverged by step"):
            db.fit(model, data, likelihood="gaussian", method=db.MAP(learning_rate=1e30))
    else:
        posterior = db.fit(model, data, likelihood="gaussian", method=BRIEF)
        db.evaluate(posterior, data), posterior.predict(data), posterior.sample(2)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1].tolist(), random.getstate()) == states[1:]
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model[0][0].weight.grad, gradient)
    assert all(part.training and not part._forward_hooks for part in model.modules())


@brief
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fitting_works_where_gradients_are_off(mode):
    model, data = mlp(3, 4, 1, activation=nn.GELU), wave(20)
    expected = db.fit(model, data, likelihood="gaussian", method=BRIEF).predict(data[0]).mean
    with mode():
        x = data[0].clone()
        posterior = db.fit(model, (x, data[1].clone()), likelihood="gaussian", method=BRIEF)
        assert torch.equal(posterior.predict(x).mean, expected)


def test_progress_goes_to_standard_error_and_only_when_wanted(capsys):
    fit_line(db.MCLMC())
    assert capsys.readouterr() == ("", "")
    fit_line(db.MCLMC(), progress=True)
    out, err = capsys.readouterr()
    assert (out, err.count("100%")) == ("", 2)
