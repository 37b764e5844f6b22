"""Every answer is finite, for targets of any size that a table may hold."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import johnsonsu
from torch.testing import assert_close

import dubito as db
from dubito.distributions import AsinhTransform, TransformedMixture, marginal
from dubito.posterior import Outputs
from dubito.predictive import scores

pytestmark = pytest.mark.filterwarnings("ignore::dubito.TrustWarning")

X, NOISE = np.random.default_rng(0).normal(size=(2, 200))
UNIT = np.tanh(0.4 * X + 0.2 * NOISE)
TARGETS = {
    "80 decades": 10 ** (40 * UNIT),
    "450 decades": 10 ** (225 * UNIT - 75),
    "only noise": 10 ** (150 * np.tanh(NOISE)),
    "both signs": np.sign(UNIT) * 10 ** (150 * abs(UNIT)),
    "all huge and skewed": 10 ** (140 + 10 * UNIT),
    "all huge": 1e150 * UNIT,
    "all tiny": 1e-148 * UNIT,
}
FAR = {"x": [*X[150:], 9e149, -9e149, 0], "y": [*UNIT[150:], 9e149, -9e149, 9e149]}


def fitted(name, method="map"):
    table = {"x": X[:150], "y": TARGETS[name][:150]}
    return db.fit_table(table, "y", method=method, effort="quick")


def assert_finite(p):
    for answer in *p.summaries().values(), *p.interval(1 - 1e-9), p.sample(50):
        assert answer.isfinite().all()


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "map") for name in TARGETS), ("all huge", "linear")]
)
def test_answers_scores_and_checks_are_finite_and_the_intervals_hold(name, method):
    model = fitted(name, method)
    assert_finite(model.predict(FAR))
    numbers = *model.scores.values(), *db.evaluate(model, FAR).values()
    assert all(map(math.isfinite, [*numbers, *(check.value for check in model.checks)]))
    # One network is somewhat overconfident, and 150 rows have a standard error of 0.02.
    assert model.scores["coverage"] > 0.8


def test_the_report_and_the_onnx_file_are_finite(tmp_path):
    pytest.importorskip("onnxruntime")
    model = fitted("80 decades")
    db.report(model, FAR, tmp_path / "page.html")
    page = re.sub('base64,[^"]*', "", (tmp_path / "page.html").read_text())
    assert not re.search(r"\b(inf|nan)\b", page)
    # An infinity in either the file or `predict` makes `export` refuse.
    assert db.export(model, tmp_path / "model.onnx").mismatch < 1e-4


@pytest.mark.parametrize("components", [1, 3])
@pytest.mark.parametrize("knee", [1e-250, 1e-20, 1e140])
def test_a_stored_outcome_is_finite_whatever_its_network_says(knee, components):
    outcome = db.fit_table({"x": X, "y": UNIT}, "y", method="linear").encoding.outcome
    top = min(700, math.log(2e150) - math.log(knee))
    outcome = replace(outcome, transform=AsinhTransform(0.0, knee), components=components)
    outcome = replace(outcome, max_abs=top, mean=top / 2, sd=top / 3, min_sd=0.01, max_sd=top / 2)
    draws = torch.randn(20, 60, outcome.width) * torch.logspace(-1, 4, 60)[:, None]
    p = outcome.predictive(Outputs(draws), None)
    assert_finite(p)
    summary = scores.Totals.of([(p, torch.full((60,), 9e149, dtype=torch.float64))]).scores()
    assert all(map(math.isfinite, summary.values()))


def part(loc, scale, knee):
    loc, scale = (torch.tensor([[[value]]], dtype=torch.float64) for value in (loc, scale))
    return marginal(TransformedMixture(loc, scale, 0 * loc, AsinhTransform(0.0, knee)))


@pytest.mark.parametrize(("loc", "scale"), [(0.3, 0.01), (-5, 1), (40, 3.9)])
def test_moments_are_those_of_johnsons_distribution(loc, scale):
    mean, variance = johnsonsu(-loc / scale, 1 / scale, scale=1e-9).stats()
    ours = part(loc, scale, 1e-9)
    assert (ours.mean().item(), ours.variance().item()) == pytest.approx((mean, variance), 1e-9, 0)


def test_moments_are_right_where_only_a_factor_of_them_overflows():
    ours, median = part(600, 1, 2e-150), math.exp(600) * 1e-150
    assert ours.mean().item() == pytest.approx(median * math.exp(0.5))
    assert ours.variance().item() == pytest.approx(median**2 * math.e * (math.e - 1))


def test_a_very_wide_part_keeps_its_quantiles_and_has_its_mean_within_them():
    ours = part(200, 40, 2.0)
    assert_close(ours.quantile(0.975).log().item(), 200 + 40 * 1.959964, rtol=1e-7, atol=0)
    assert ours.quantile(0.5) < ours.mean() < ours.quantile(0.975)


def test_a_target_too_fine_for_its_variance_is_refused_before_the_fit():
    with pytest.raises(db.InputError, match="Rescale"):
        db.fit_table({"x": X, "y": 1e-158 * UNIT}, "y", on_start=pytest.fail)


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (np.arange(14) / 3, 1 / 3),
        (np.array([0, 0.33, 0.67, 1] * 4), 0.33),
        (np.arange(1, 15) ** 2 + np.arange(14) / 100, 0.01),
        (np.arange(1, 15) ** 2.0, 1),
    ],
)
def test_the_grid_is_one_that_the_targets_keep_to(values, step):
    rows = {"x": NOISE[: len(values)], "y": values}
    model = db.fit_table(rows, "y", task="regression", method="linear")
    assert model.encoding.outcome.step == pytest.approx(step)
