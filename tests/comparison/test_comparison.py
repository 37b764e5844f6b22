"""Methods are ranked and stacked."""

import dataclasses

import pytest
import torch
from problems import (
    as_given,
    assert_readable,
    mlp,
    trained_mlp,
    wave,
)
from torch import nn
from torch.testing import assert_close

import dubito as db
from dubito.comparison import stacking


def test_stacking_reaches_its_optimum():
    densities = torch.tensor([[0.8, 0.2]] * 3 + [[0.1, 0.7]]).double()
    score = (densities @ stacking.weights(densities.log())).log().mean().item()
    assert score == pytest.approx(-0.667696, abs=1e-6)


def test_a_comparison_ranks_calls_ties_and_outlives_a_failure(tmp_path):
    data, test = wave(200), wave(300)
    model, narrow = trained_mlp(data, 3, 16, 1), db.Laplace(temperature=300)
    methods = [narrow, db.MCDropout(), db.Laplace(), db.Laplace(draws=50), db.SWAG()]
    comparison = db.compare(model, data, test, likelihood="gaussian", methods=methods)
    entries = {entry.name: entry for entry in comparison.entries}
    assert "no dropout" in comparison.failures["MCDropout"]
    assert comparison.entries[-1].name == "Laplace(temperature=300.0)"
    assert (entries["Laplace(draws=50)"].is_tied, comparison.entries[-1].is_tied) == (True, False)
    assert "tie" in comparison.verdict
    assert entries["SWAG"].scores == db.evaluate(
        db.fit(model, data, likelihood="gaussian", method=db.SWAG()), test
    )
    best, worst = (e.posterior.predict(test[0]).log_prob(test[1]) for e in comparison.entries[::3])
    assert comparison.entries[-1].standard_error == pytest.approx(
        (best - worst).std().item() / 300**0.5, rel=1e-4
    )
    assert_readable(comparison.plot())

    stacked = comparison.stacked
    assert db.evaluate(stacked, test)["nll"] < comparison.entries[0].scores["nll"] + 0.01
    stacked.save(tmp_path / "stack.dubito")
    loaded = db.load(tmp_path / "stack.dubito", mlp(3, 16, 1, activation=nn.Tanh))
    assert_close(loaded.predict(test[0]).std, stacked.predict(test[0]).std, rtol=0, atol=0)
    assert len(loaded.sample(5)) == 5


def test_a_stack_is_the_weighted_mixture_of_its_members():
    member = as_given(db.likelihoods.Gaussian(noise_sd=1))
    other = dataclasses.replace(member, draws=member.draws.at(3 * member.draws.weights))
    p = stacking.stack({"a": member, "b": other}, [0.75, 0.25]).predict(torch.ones(1, 1))
    assert (p.mean.item(), p.epistemic.item()) == pytest.approx((1.5, 0.75))


@pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
def test_fitted_posteriors_are_ranked_and_stacked():
    x = torch.randn(400, 1)
    y = 2 * x + 0.5 * torch.randn(400, 1)
    test, method = (x[200:], y[200:]), db.MCLMC(warmup=200, thin=2, draws=20)
    fitted = {
        name: db.fit(nn.Linear(1, 1), (x[:200], t[:200]), likelihood="gaussian", method=method)
        for name, t in (("wrong", -y), ("right", y))
    }
    comparison = db.compare(None, None, test, methods=fitted)
    assert [entry.name for entry in comparison.entries] == ["right", "wrong"]
    nll = db.evaluate(fitted["right"], test)["nll"]
    assert comparison.entries[0].scores["nll"] == pytest.approx(nll, rel=1e-5)
    assert comparison.weights["right"] > 0.95
