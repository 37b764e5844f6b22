"""A posterior as the prior, and normal priors with tensors, against conjugate regression."""

import copy
import math

import pytest
import torch
from linear_models import assert_moments
from problems import mlp, trained_mlp, verdicts, wave
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import dubito as db

NOISE = db.likelihoods.Gaussian(noise_sd=0.5)
PRIOR = db.priors.Normal(precision=2.0)


def rows(count=40, outputs=1):
    x = torch.randn(count, 3, dtype=torch.float64) @ torch.randn(3, 3, dtype=torch.float64) + 0.5
    return x, x @ torch.randn(3, outputs).double() + 0.5 * torch.randn(count, outputs).double()


def with_ones(x):
    return torch.cat([x, torch.ones_like(x[:, :1])], 1)


def conjugate(x, y, precision=2.0, mean=0.0):
    """Return the means `(4, outputs)`, with the bias last, and the covariance of each column."""
    prior = torch.as_tensor(precision).double().expand(4)
    covariance = (with_ones(x).T @ with_ones(x) / 0.25 + prior.diag()).inverse()
    return covariance @ (with_ones(x).T @ y / 0.25 + (prior * mean)[:, None]), covariance


def line_at(means):
    model = nn.Linear(3, means.shape[1], dtype=torch.float64)
    model.load_state_dict({"weight": means[:3].T, "bias": means[3]})
    return model


def assert_predicts(posterior, means, covariance):
    x = torch.randn(7, 3, dtype=torch.float64)
    p, features = posterior.predict(x), with_ones(x)
    # The mode is found to a thousandth of an sd.
    assert_close(p.mean, features @ means, rtol=0, atol=1e-3)
    variances = (features @ covariance * features).sum(1, keepdim=True)
    assert_close(p.epistemic, variances.expand_as(p.mean), rtol=1e-5, atol=0)


LAPLACES = {"default": None, "kfac": db.Laplace(), "full": db.Laplace(structure="full")}


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("second", LAPLACES)
@pytest.mark.parametrize("first", LAPLACES)
def test_parts_learnt_in_turn_give_the_posterior_of_the_whole(first, second, outputs):
    x, y = rows(45, outputs)
    model = line_at(conjugate(x[:15], y[:15])[0])
    before = copy.deepcopy(model.state_dict())
    posterior = db.fit(
        model, (x[:15], y[:15]), likelihood=NOISE, prior=PRIOR, method=LAPLACES[first]
    )
    for part in (slice(15, 30), slice(30, 45)):
        data = x[part], y[part]
        posterior = db.fit(model, data, likelihood=NOISE, prior=posterior, method=LAPLACES[second])
    assert_predicts(posterior, *conjugate(x, y))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", LAPLACES)
def test_the_evidences_of_two_halves_add_up_to_that_of_the_whole(name):
    x, y = rows()
    options = {"likelihood": NOISE, "method": LAPLACES[name]}
    model = line_at(conjugate(x[:20], y[:20])[0])
    first = db.fit(model, (x[:20], y[:20]), prior=PRIOR, **options)
    second = db.fit(model, (x[20:], y[20:]), prior=first, **options)
    covariance = with_ones(x) @ with_ones(x).T / 2 + 0.25 * torch.eye(40)
    whole = torch.distributions.MultivariateNormal(0 * y[:, 0], covariance).log_prob(y[:, 0])
    assert first.log_evidence + second.log_evidence == pytest.approx(whole.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("method", "effective"),
    [(db.NUTS(chains=2, draws=400), 300), (db.VI(family="full"), 500), (db.SMC(draws=1000), 400)],
)
def test_samplers_and_vi_go_on_from_laplace(method, effective):
    x, y = rows()
    model = line_at(conjugate(x[:20], y[:20])[0])
    first = db.fit(model, (x[:20], y[:20]), likelihood=NOISE, prior=PRIOR)
    untrained = nn.Linear(3, 1, dtype=torch.float64)
    second = db.fit(untrained, (x[20:], y[20:]), likelihood=NOISE, prior=first, method=method)
    means, covariance = conjugate(x, y)
    assert_moments(second, means[:, 0], covariance, effective)


@pytest.mark.parametrize("family", ["diag", "full"])
def test_laplace_goes_on_from_the_very_gaussian_that_vi_found(family):
    (x, y), model = rows(), nn.Linear(3, 1, dtype=torch.float64)
    method = db.VI(family=family, epochs=300)
    first = db.fit(model, (x[:20], y[:20]), likelihood=NOISE, prior=PRIOR, method=method)
    gaussian, features = first.representation.gaussian, with_ones(x[20:])
    prior = (gaussian.sd.square().diag() + gaussian.factor.T @ gaussian.factor).inverse()
    covariance = (prior + features.T @ features / 0.25).inverse()
    means = covariance @ (prior @ gaussian.mean[:, None] + features.T @ y[20:] / 0.25)
    assert_predicts(
        db.fit(model, (x[20:], y[20:]), likelihood=NOISE, prior=first), means, covariance
    )


def test_a_classifier_learnt_in_turn_is_near_that_of_the_whole():
    x = torch.randn(1200, 4)
    y = torch.distributions.Categorical(logits=x @ torch.randn(4, 3)).sample()
    options = {"likelihood": "categorical", "prior": PRIOR}

    def laplace(x, y):
        model = nn.Linear(4, 3)
        model.load_state_dict(db.fit(model, (x, y), method=db.MAP(), **options).sample(1)[0])
        return model, db.fit(model, (x, y), **options)

    (model, half), (_, whole) = laplace(x[:600], y[:600]), laplace(x, y)
    both = db.fit(model, (x[600:], y[600:]), likelihood="categorical", prior=half)
    ours, before, expected = (posterior.predict(x) for posterior in (both, half, whole))
    # Laplace's Gaussian is not exact here, so the gap is held to a share of what the half misses.
    assert (ours.probs - expected.probs).norm() < 0.3 * (before.probs - expected.probs).norm()
    assert ours.epistemic.mean().item() == pytest.approx(expected.epistemic.mean().item(), rel=0.1)


def test_the_noise_is_pooled_over_old_and_new_rows():
    x = torch.randn(1000, 3, dtype=torch.float64)
    y = (
        x.sum(1, keepdim=True)
        + torch.randn_like(x[:, :1]) * torch.tensor([0.2, 1]).repeat_interleave(500)[:, None]
    )
    model = line_at(conjugate(x[:500], y[:500])[0])
    first = db.fit(model, (x[:500], y[:500]), likelihood="gaussian", prior=PRIOR)
    for new, expected in ((slice(2), 0.2), (slice(500, None), math.sqrt(1.04 / 2))):
        second = db.fit(model, (x[new], y[new]), likelihood="gaussian", prior=first)
        assert second.predict(x[:1]).aleatoric.sqrt().item() == pytest.approx(expected, rel=0.15)
    method = db.MCLMC(chains=2, draws=100)
    sampled = db.fit(model, (x[:2], y[:2]), likelihood="gaussian", prior=first, method=method)
    assert sampled.draws.log_noise.exp().mean().item() == pytest.approx(0.2, rel=0.1)


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
@pytest.mark.parametrize("method", [None, db.Laplace()])
def test_a_network_learns_a_new_region_and_keeps_the_old(method, tmp_path):
    x, y = wave(900, noise=0.1)
    old, new = ((x[mask], y[mask]) for mask in (x[:, 0] < 0.3, x[:, 0] >= 0.3))
    model, noise = trained_mlp(old, 3, 24, 1), db.likelihoods.Gaussian(noise_sd=0.12)
    first = db.fit(model, old, likelihood=noise, method=method, prior=PRIOR)
    first.save(path := tmp_path / "first.dubito")
    second = db.fit(model, new, likelihood=noise, prior=db.load(path, model))
    errors = [[db.evaluate(p, part)["rmse"] for part in (old, new)] for p in (first, second)]
    assert errors[1][1] < 0.5 * errors[0][1]
    assert errors[1][0] < 0.25 * y.std()
    second.save(path)
    assert_close(db.load(path, model).predict(x).std, second.predict(x).std)


def test_a_tuned_softmax_temperature_is_carried_on():
    x, model = torch.randn(2000, 4), nn.Linear(4, 3)
    y = torch.distributions.Categorical(logits=2 * model(x)).sample()
    vector_to_parameters(6 * parameters_to_vector(model.parameters()), model.parameters())
    options = {"likelihood": "categorical", "validation": (x[1000:], y[1000:])}
    first = db.fit(model, (x[:1000], y[:1000]), **options)
    assert first.representation.softmax_temperature > 2
    second = db.fit(model, (x[:1], y[:1]), likelihood="categorical", prior=first)
    assert (second.predict(x).probs - first.predict(x).probs).abs().mean() < 0.01


def test_what_cannot_be_gone_on_from_is_refused_by_name():
    data = wave(100)
    model = trained_mlp(data, 3, 4, 1, epochs=200)
    first, options = db.fit(model, data, likelihood=NOISE), {"likelihood": NOISE}
    moved = copy.deepcopy(model)
    moved[0].bias.data += 0.1
    with pytest.raises(db.InputError, match=r"holds 0\.bias fixed"):
        db.fit(moved, data, prior=first, **options)
    with pytest.raises(db.InputError, match="another architecture"):
        db.fit(mlp(3, 5, 1), data, prior=first, **options)
    with pytest.raises(db.InputError, match=r"by MAP.*no Gaussian"):
        db.fit(
            model, data, prior=db.fit(model, data, method=db.MAP(epochs=0), **options), **options
        )
    with pytest.raises(db.InputError, match="would forget"):
        db.fit(model, data, prior=first, method=db.Subspace(), **options)
    assert verdicts(db.fit(model, data, prior=first, **options))["prior"] == "ok"


@pytest.mark.parametrize("name", LAPLACES)
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_normal_prior_takes_tensors(name, is_flat):
    x, y = rows()
    mean, precision = torch.randn(4).double(), 50 * torch.rand(4).double()
    means, covariance = conjugate(x, y, precision, mean)
    prior = db.priors.Normal(mean=mean, precision=precision)
    if not is_flat:
        parts = {"weight": slice(3), "bias": slice(3, 4)}
        prior = {
            n: db.priors.Normal(mean=mean[i], precision=precision[i]) for n, i in parts.items()
        }
    posterior = db.fit(line_at(means), (x, y), likelihood=NOISE, prior=prior, method=LAPLACES[name])
    assert_predicts(posterior, means, covariance)
    spread = with_ones(x) / precision @ with_ones(x).T + 0.25 * torch.eye(40)
    evidence = torch.distributions.MultivariateNormal(with_ones(x) @ mean, spread).log_prob(y[:, 0])
    assert posterior.log_evidence == pytest.approx(evidence.item(), abs=1e-3)


def test_the_kernel_samples_under_a_prior_around_given_weights(tmp_path):
    (x, y), model = rows(), nn.Linear(3, 1)
    centre = parameters_to_vector(model.parameters()).detach().double()
    prior = {n: db.priors.Normal(mean=p, precision=80) for n, p in model.named_parameters()}
    nn.init.zeros_(model.weight)  # The prior holds a copy.
    posterior = db.fit(model, (x, y), likelihood=NOISE, prior=prior, method=db.MCLMC())
    means, covariance = conjugate(x, y, 80.0, centre)
    assert_moments(posterior, means[:, 0], covariance, 1000)
    posterior.save(path := tmp_path / "p.dubito")
    assert db.load(path, model).prior == prior


def test_tensors_that_cannot_be_a_prior_are_refused():
    with pytest.raises(db.InputError, match=r"precision is 0\.0"):
        db.priors.Normal(precision=torch.tensor([1.0, 0.0]))
    with pytest.raises(db.InputError, match=r"prior of weight has a tensor of shape \(5,\)"):
        db.fit(
            nn.Linear(3, 1), rows(), likelihood=NOISE, prior=db.priors.Normal(mean=torch.ones(5))
        )


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
@pytest.mark.parametrize("count", [10, 300])
def test_the_earlier_rows_stay_familiar(count, tmp_path):
    x, y = wave(300)
    model = trained_mlp((x, y), 3, 8, 1, epochs=200)
    first = db.fit(model, (x, y), likelihood=NOISE)
    second = db.fit(model, (x[:count] + 8, y[:count]), likelihood=NOISE, prior=first)
    second.save(tmp_path / "p.dubito")
    for each in (second, db.load(tmp_path / "p.dubito", model)):
        assert each.unfamiliar(x).float().mean() < 0.1
        assert (each.unfamiliar(x + 8).float().mean() < 0.1) == (count == 300)
        assert each.unfamiliar(x - 30).all()


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
def test_other_batch_norm_statistics_are_refused():
    data = wave(100)
    model = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).eval()
    first = db.fit(model, data, likelihood=NOISE)
    model[1].running_mean += 2
    with pytest.raises(db.InputError, match=r"holds 1\.running_mean fixed"):
        db.fit(model, data, likelihood=NOISE, prior=first)
