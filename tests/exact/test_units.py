"""The exact models on data in their own units, against standardised twins and dense algebra."""

import math

import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn
from torch.testing import assert_close

import dubito as db
from dubito import exact

pytestmark = pytest.mark.filterwarnings("ignore:The (evidence|coefficients)")

KERNELS = [
    exact.RBF(),
    exact.RBF(per_column=True),
    exact.Linear(),
    exact.InfiniteNetwork(),
    exact.RandomFeatures(width=100),
    exact.RandomFeatures(exact.InfiniteNetwork(), width=100),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def houses(rows, weak=0):
    """Return an area, a rate, a year and any weak columns, with prices near 300,000."""
    z = normal(rows, 3 + weak)
    prices = 3e5 + 2e4 * (z[:, 0] - z[:, 1] + 0.05 * z[:, 2:].sum(1) + 0.3 * normal(rows))
    z[:, :3] = z[:, :3] * torch.tensor([400, 1e-3, 9]) + torch.tensor([1500, 0.05, 2005])
    return z, prices


def standardised(rows, training):
    return (rows - training.mean(0)) / training.std(0, correction=0)


def with_ones(x):
    return nn.functional.pad(x, (1, 0), value=1)


def is_converted(posterior):
    return any((check.name, check.verdict) == ("units", "ok") for check in posterior.checks)


def log_evidence_by_hand(design, y, precision, variance):
    """Solve the stacked least-squares problem by QR, which is stable for calendar years."""
    size = design.shape[1]
    stacked = torch.cat([design / variance**0.5, precision**0.5 * torch.eye(size).double()])
    right = torch.cat([y / variance**0.5, y.new_zeros(size)])
    q, r = torch.linalg.qr(stacked)
    energy = (right - q @ (q.T @ right)).square().sum()
    occam = 2 * r.diag().abs().log().sum() - size * math.log(precision)
    return -(len(y) * math.log(2 * math.pi * variance) + energy + occam).item() / 2


@pytest.mark.parametrize("given", [{}, {"noise_sd": 1.0}, {"prior_precision": 1e-3}])
@pytest.mark.parametrize("trend", [0.02, 0.5, -3.0])
def test_no_point_of_a_grid_has_more_evidence_on_calendar_years(trend, given):
    year = 1990 + 30 * torch.rand(60, 1).double()
    y = trend * (year[:, 0] - 2000) + normal(60)
    posterior = exact.linear_regression(year, y, **given)
    precisions = [1e-3] if "prior_precision" in given else torch.logspace(-9, 6, 46).tolist()
    variances = [1.0] if "noise_sd" in given else torch.logspace(-1, 3, 25).tolist()
    grid = [log_evidence_by_hand(with_ones(year), y, p, v) for p in precisions for v in variances]
    assert posterior.log_evidence > max(grid) - 1e-3
    if is_converted(posterior):
        year, y = standardised(year, year), y - y.mean()
    settings = posterior.prior.precision, posterior.likelihood.noise_sd**2
    by_hand = log_evidence_by_hand(with_ones(year), y, *settings)
    assert posterior.log_evidence == pytest.approx(by_hand)


@pytest.mark.parametrize("weak_effect", [0.5, 1, 2, 4])
def test_the_higher_of_two_peaks_is_found_where_standardising_cannot_help(weak_effect):
    """Two near copies of a column give one peak that uses their difference, and one that cannot."""
    z = normal(20, 2)
    x, y = z[:, :1] + z[:, 1:] * torch.tensor([1e-3, -1e-3]), 3 * z[:, 0] + weak_effect * z[:, 1]
    posterior = exact.linear_regression(x, y := y + normal(20))
    precisions, variances = torch.logspace(-8, 2, 31).tolist(), torch.logspace(-1, 2, 25).tolist()
    grid = [log_evidence_by_hand(with_ones(x), y, p, v) for p in precisions for v in variances]
    assert not is_converted(posterior)
    assert posterior.log_evidence > max(grid) - 1e-3


@pytest.mark.parametrize("tick", [1, 10**3, 10**9], ids=["s", "ms", "ns"])
def test_timestamps_and_a_constant_give_scikit_learns_coefficients(tick):
    seconds, rate = torch.randint(10**6, (400, 1)), 0.05 + 1e-3 * normal(400, 1)
    shifted = torch.cat([seconds / 1e6, 1e3 * rate], 1)
    signal = 4 * shifted[:, 0] - shifted[:, 1] + 48
    x = torch.cat([(1_700_000_000 + seconds).double() * tick, rate], 1)
    per_unit = torch.tensor([1e-6 / tick, 1e3], dtype=torch.float64)
    y, labels = 1e9 + signal + 0.1 * normal(400), signal.sigmoid().bernoulli()
    line = torch.from_numpy(LinearRegression().fit(shifted, y - 1e9).coef_) * per_unit
    odds = torch.from_numpy(LogisticRegression(C=1e9).fit(shifted, labels).coef_[0]) * per_unit
    assert_close(exact.linear_regression(x, y).mle[1:], line, rtol=1e-5, atol=0)
    x = nn.functional.pad(x, (0, 1), value=20_240_101.1)
    posterior = exact.linear_regression(x, y)
    # The prior shrinks a line by its noise over its signal, and the odds by several percent.
    assert_close(posterior.mean[1:3], line, rtol=1e-3, atol=0)
    assert posterior.likelihood.noise_sd == pytest.approx(0.1, rel=0.15)
    assert_close(exact.logistic_regression(x, labels, draws=200).map[1:3], odds, rtol=0.08, atol=0)


@pytest.mark.parametrize(("rows", "weak"), [(100, 40), (30, 40)])
@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.filterwarnings("ignore:Output .. The coefficients can fit every row")
def test_linear_regression_is_its_standardised_twin(rows, weak, outputs):
    (x, y), new = houses(rows, weak), houses(5, weak)[0]
    x, new = (torch.cat([t, t[:, 1:2].repeat(1, 20)], 1) for t in (x, new))
    y = torch.stack([y, 1e6 - y], 1) if outputs else y
    posterior = exact.linear_regression(x, y)
    twin = exact.linear_regression(standardised(x, x), y - y.mean(0))
    assert is_converted(posterior)
    assert not is_converted(twin)
    p, expected = posterior.predict(new), twin.predict(standardised(new, x))
    assert_close(p.mean, expected.mean + y.mean(0))
    assert_close(p.epistemic, expected.epistemic, rtol=1e-6, atol=0)
    assert_close(with_ones(new) @ posterior.mean, p.mean)
    covariance = posterior.covariance[0] if outputs else posterior.covariance
    variance = (with_ones(new) @ covariance @ with_ones(new).T).diag()
    assert_close(variance, p.epistemic.view(5, -1)[:, 0], rtol=1e-6, atol=0)
    drawn = torch.stack([new @ s["weight"][0] + s["bias"][0] for s in posterior.sample(3000)])
    # 4 standard errors at 3,000 draws.
    assert_close(drawn.var(0), variance, rtol=0.11, atol=0)
    assert_close(posterior.mle, with_ones(x).pinverse(rcond=1e-13) @ y, rtol=1e-4, atol=1e-2)


def test_without_an_intercept_columns_are_only_scaled():
    x = normal(80, 20) * torch.logspace(-3, 3, 20)
    y = x / x.std(0) @ normal(20) + 3 * normal(80)
    posterior, scale = exact.linear_regression(x, y, intercept=False), x.square().mean(0).sqrt()
    twin = exact.linear_regression(x / scale, y, intercept=False)
    assert_close(posterior.mean * scale, twin.mean)
    assert_close(posterior.mle * scale, twin.mle)


def test_prices_with_many_weak_columns_are_centred():
    x = normal(600, 60)
    y = 3e5 + 1e3 * x.sum(1) + 2e4 * normal(600)
    posterior, twin = (exact.linear_regression(x[:80], t) for t in (y[:80], y[:80] - y[:80].mean()))
    assert_close(posterior.predict(x).mean, twin.predict(x).mean + y[:80].mean())


@pytest.mark.parametrize("intercept", [True, False])
def test_few_rows_match_the_dense_posterior(intercept):
    x, y, new = normal(8, 30), normal(8), normal(4, 30)
    x[1] = x[0]
    posterior = exact.linear_regression(x, y, prior_precision=2, noise_sd=0.5, intercept=intercept)
    design, rows = (with_ones(t) if intercept else t for t in (x, new))
    covariance = (4 * design.T @ design + 2 * torch.eye(design.shape[1])).inverse()
    assert_close(posterior.covariance, covariance)
    assert_close(posterior.mean, 4 * covariance @ design.T @ y)
    assert_close(posterior.predict(new).epistemic, (rows @ covariance @ rows.T).diag())
    drawn = torch.cat([state["weight"] for state in posterior.sample(4000)])
    # 5 standard errors at 4,000 draws, for variances of at most 0.5.
    assert_close(drawn.T.cov(), covariance[-30:, -30:], rtol=0, atol=0.056)


def test_few_rows_cost_nothing_in_the_square_of_the_columns(tmp_path):
    x, y = normal(3, 200_000), normal(3)
    posterior = exact.linear_regression(x, y, prior_precision=1e5, noise_sd=1)
    posterior.save(path := tmp_path / "wide.dubito")
    assert path.stat().st_size < 4 * 8 * x.numel()
    assert posterior.sample(2)[0]["weight"].shape == (1, 200_000)
    gram = (1 + x @ x.T) / 1e5
    explained = gram @ (gram + torch.eye(3)).inverse()
    p = db.load(path).predict(x)
    assert_close(p.mean, explained @ y)
    assert_close(p.epistemic, (gram - explained @ gram).diag())
    with pytest.raises(db.InputError, match="Use sample or predict"):
        _ = posterior.covariance


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression_is_its_standardised_twin(classes):
    x, prices = houses(150)
    labels = prices.argsort().argsort() * classes // 150
    posterior = exact.logistic_regression(x, labels, draws=200)
    twin = exact.logistic_regression(z := standardised(x, x), labels, draws=200)
    assert is_converted(posterior)
    assert not is_converted(twin)
    assert_close(posterior.predict(x).probs, twin.predict(z).probs)
    assert_close(with_ones(x) @ posterior.map, with_ones(z) @ twin.map)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
def test_a_gaussian_process_is_its_standardised_twin(kernel):
    (x, y), new = houses(60), houses(20)[0]
    posterior = exact.gaussian_process(x, y, kernel=kernel)
    # Random Fourier features depend on the origin, and an RBF's columns are only scaled.
    is_fourier = kernel == exact.RandomFeatures(width=100)
    shift = x.mean(0) / x.std(0, correction=0) * is_fourier
    twin = exact.gaussian_process(standardised(x, x) + shift, standardised(y, y), kernel=kernel)
    assert is_converted(posterior)
    assert not is_converted(twin)
    p, expected = posterior.predict(new), twin.predict(standardised(new, x) + shift)
    # The two searches stop at slightly different points of one peak.
    assert_close(standardised(p.mean, y), expected.mean, rtol=0, atol=0.02)
    assert_close(p.std / y.std(correction=0), expected.std, rtol=0.02, atol=0)
    # 5 standard errors at 4,000 draws.
    assert_close(posterior.functions(new, 4000).var(0), p.epistemic, rtol=0.11, atol=0)


def test_length_scales_follow_the_columns_only_if_the_evidence_agrees():
    x, y = houses(60)
    ratios = torch.tensor(exact.gaussian_process(x, y).prior.length_scale) / x.std(0)
    assert_close(ratios, ratios[:1].expand(3), rtol=1e-5, atol=0)
    x = normal(60, 4) * torch.tensor([1, 0.01, 0.01, 0.01])
    only_the_first = exact.gaussian_process(x, (3 * x[:, 0]).sin() + 0.1 * normal(60))
    assert isinstance(only_the_first.prior.length_scale, float)


def test_given_settings_apply_to_the_data_as_they_are():
    x, y = houses(40)
    line = exact.linear_regression(x, y, prior_precision=1e-4, noise_sd=1e4)
    gp = exact.gaussian_process(x, y, kernel=exact.Linear(variance=1e4), noise_sd=1e4)
    by_hand = log_evidence_by_hand(with_ones(x), y, 1e-4, 1e8)
    assert [line.log_evidence, gp.log_evidence] == pytest.approx([by_hand] * 2)
    assert not is_converted(exact.logistic_regression(x, y > 3e5, prior_precision=1, draws=200))
    network = exact.InfiniteNetwork(weight_sd=1e-3)
    assert not is_converted(exact.gaussian_process(x, y - y.mean(), kernel=network))


def test_data_near_standard_units_are_left_alone():
    rare = torch.arange(100)[:, None] == 7
    x = torch.cat([normal(100, 2), torch.rand(100, 3), rare, torch.ones(100, 1)], 1)
    y = x[:, 0] + x[:, 2] + 0.5 * normal(100)
    for fit, targets in ((exact.linear_regression, y), (exact.logistic_regression, y > 0.5)):
        tuned = fit(x, targets)
        assert not is_converted(tuned)
        assert_close(fit(x, targets, prior_precision=tuned.prior.precision).map, tuned.map)


def test_columns_in_one_unit_stay_so_where_the_evidence_prefers_it():
    x = normal(80, 40) * torch.tensor([1.0] + [0.01] * 39)
    y = 3 * x[:, 0] + normal(80)
    assert not is_converted(exact.linear_regression(x, y))
    assert not is_converted(exact.logistic_regression(x, y > 0, draws=200))
    assert not is_converted(exact.gaussian_process(x, y, kernel=exact.InfiniteNetwork()))


def test_a_rare_indicator_is_not_blown_up():
    x, y = houses(100)
    x = torch.cat([x, torch.arange(100)[:, None] == 7], 1)
    scales = exact.gaussian_process(x, y).prior.length_scale
    assert scales[3] / scales[0] == pytest.approx(0.5 / x[:, 0].std(correction=0))


def test_a_gaussian_process_learns_a_small_wave_on_a_huge_offset():
    x, new = normal(60, 1), torch.linspace(-1, 1, 9).double()
    y = (2 * x[:, 0]).sin() + 0.05 * normal(60)
    p, twin = (exact.gaussian_process(x, t).predict(new) for t in (y + 1e9, y - y.mean()))
    # Adding the offset rounds the targets to 1e-7.
    assert_close(p.mean - 1e9, twin.mean + y.mean(), rtol=0, atol=1e-4)
    assert_close(p.std, twin.std, rtol=1e-3, atol=0)
    assert_close(p.mean - 1e9, (2 * new).sin(), rtol=0, atol=0.05)


@pytest.mark.parametrize("model", ["tall", "wide", "process"])
def test_units_survive_saving_and_moving_and_have_gradients(model, tmp_path):
    x, y = houses(30, weak=10)
    x = torch.cat([x, x[:, 1:2].repeat(1, 30)], 1) if model == "wide" else x
    y = y + 3e7 * x[:, 1]
    if model == "process":
        posterior = exact.gaussian_process(x, y, kernel=exact.InfiniteNetwork())
    else:
        posterior = exact.linear_regression(x, y)
    assert is_converted(posterior)
    posterior.save(tmp_path / "model.dubito")
    loaded, new = db.load(tmp_path / "model.dubito").to("cpu"), x[:2] * 1.001
    assert repr(loaded) == repr(posterior)
    assert_close(loaded.predict(new).outputs, posterior.predict(new).outputs)
    module, shift = loaded.as_module(), torch.zeros(1, dtype=torch.float64, requires_grad=True)
    assert_close(module(new)["std"], posterior.predict(new).std)
    for key in ("mean", "std"):
        moved = lambda step, key=key: module(new + step * x.std(0))[key]  # noqa: E731
        assert torch.autograd.gradcheck(moved, shift, eps=1e-4)
