"""The checks on held-out rows tell chance from overconfidence."""

import pytest
import torch
from problems import trained_mlp, verdicts, wave

import dubito as db
from dubito.diagnostics import held_out_checks


def share_flagged(make):
    return sum(held_out_checks.calibration(make(), "").verdict != "ok" for _ in range(100)) / 100


@pytest.mark.parametrize(("width", "low", "high"), [(1, 0, 0.02), (0.5, 0.98, 1)])
def test_the_coverage_check_tells_chance_from_overconfidence(width, low, high):
    def values():
        return {
            "nll": torch.zeros(200),
            "row": torch.arange(200),
            "covered": (torch.randn(200).abs() < 1.96 * width).double(),
        }

    assert low <= share_flagged(values) <= high


@pytest.mark.parametrize(("sharpening", "low", "high"), [(1, 0, 0.02), (4, 0.9, 1)])
def test_the_calibration_check_tells_chance_from_overconfidence(sharpening, low, high):
    def values():
        logits = torch.randn(400).double().abs()
        confidence = (sharpening * logits).sigmoid()
        return {"nll": logits, "confidence": confidence, "correct": logits.sigmoid().bernoulli()}

    assert low <= share_flagged(values) <= high


def flagged_fits(width):
    """Of 100 exact fits to data from their own prior, whose noise is so many times the true one."""
    flags = 0
    for _ in range(100):
        x = torch.randn(300, 3)
        y = x @ torch.randn(3) + 0.5 * torch.randn(300)
        line = db.exact.linear_regression(x[:100], y[:100], noise_sd=width / 2, prior_precision=1)
        checks = held_out_checks.of(line.pointwise((x[100:], y[100:])), None, "")
        flags += any(check.verdict != "ok" for check in checks)
    return flags


def test_few_right_fits_are_flagged_and_nearly_all_that_are_half_as_wide():
    assert flagged_fits(1) < 10
    assert flagged_fits(0.5) > 90


def test_a_posterior_that_is_worse_than_its_model_or_a_constant_is_told_so():
    data, held_out = wave(300), wave(300)
    options = {"likelihood": "gaussian", "validation": held_out}
    model = trained_mlp(data, 3, 16, 1)
    good = db.fit(model, data, **options)
    assert {"skill", "coverage", "point_estimate"} <= set(verdicts(good))
    assert repr(good).endswith("All checks passed.")
    with pytest.warns(db.TrustWarning):
        wide = db.fit(model, data, method=db.Laplace(temperature=1e4, linearised=False), **options)
    assert verdicts(wide)["point_estimate"] == verdicts(wide)["skill"] == "warn"
    assert repr(wide).startswith("Posterior by Laplace(linearised=False, temperature=10000.0)")
    assert "with care" in wide._repr_html_()
    assert "none had unseen rows" in repr(db.fit(model, data, likelihood="gaussian"))
