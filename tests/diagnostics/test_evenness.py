"""Intervals that hold on average must also hold for the highest and the lowest predictions."""

import pytest
import torch

import dubito as db
from dubito.diagnostics import held_out_checks


def doubts(growth):
    x = 2 * torch.rand(4000) - 1
    y = 9 * x + torch.exp(growth * x) * torch.randn(4000)
    posterior = db.exact.linear_regression(x[:2000], y[:2000])
    checks = held_out_checks.of(posterior.pointwise((x[2000:], y[2000:])), None, "")
    return [check for check in checks if check.verdict != "ok"]


@pytest.mark.parametrize(("growth", "end"), [(1.2, "highest"), (-1.2, "lowest")])
def test_noise_that_changes_with_the_prediction_draws_a_warning(growth, end):
    (doubt,) = doubts(growth)
    assert doubt.name == "evenness"
    assert f"the {end} fifth" in doubt.advice


def test_even_noise_draws_none():
    assert not any(doubts(0) for _ in range(20))
