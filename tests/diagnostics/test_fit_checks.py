"""Checks are quiet on a healthy fit and loud on a broken one."""

import pytest
import torch
from problems import fit_line, mlp, verdicts, wave
from torch import nn

import dubito as db


def fit_wave(method, model=None, **options):
    return db.fit(
        model or mlp(3, 16, 16, 2),
        wave(300),
        likelihood="heteroscedastic",
        method=method,
        **options,
    )


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("seed", range(2))
def test_a_healthy_network_passes_although_its_chains_sit_in_different_modes(activation, seed):
    torch.manual_seed(seed)
    posterior = fit_wave(db.MCLMC(), mlp(3, 16, 16, 2, activation=activation), validation=wave(300))
    names = ["rejected", "r_hat", "ess", "agreement", "fit", "skill", "point_estimate", "coverage"]
    assert verdicts(posterior) == dict.fromkeys(names, "ok")


@pytest.mark.parametrize(
    ("method", "loud"),
    [
        (db.MCLMC(step_size=1e-6), ["r_hat", "ess"]),
        (db.MCLMC(step_size=1e-12), ["r_hat", "ess"]),
        (db.MCLMC(epochs=0, warmup=0, draws=50, thin=1), ["r_hat", "ess"]),
        (db.MCLMC(draws=3), ["ess"]),
    ],
)
def test_a_broken_run_warns_once_for_each_check(method, loud):
    with pytest.warns(db.TrustWarning) as caught:
        posterior = fit_wave(method)
    assert all(verdicts(posterior)[name] != "ok" for name in loud)
    assert [str(w.message) for w in caught] == [
        f"{c.advice} [{c.name}]" for c in posterior.checks if c.verdict != "ok"
    ]


def test_ever_longer_steps_are_biased_then_rejected_and_then_end_the_run():
    with pytest.warns(db.TrustWarning):
        assert verdicts(fit_line(db.MCLMC(step_size=0.6)))["energy"] == "warn"
    with pytest.warns(db.TrustWarning):
        assert verdicts(fit_line(db.MCLMC(step_size=2.0)))["rejected"] != "ok"
    with pytest.raises(db.FitError, match="rejected"):
        fit_line(db.MCLMC(step_size=1e4))


def test_a_chain_in_a_dead_mode_is_noticed():
    x = torch.rand(400, 1) + 1
    models = [mlp(1, 1, 1, activation=nn.ReLU) for _ in range(2)]
    for model, weight in zip(models, (1.0, -30.0), strict=True):
        nn.utils.vector_to_parameters(torch.tensor([weight, 0, 1, 0]), model.parameters())
    prior = {"0.weight": db.priors.Normal(precision=1e-8)}
    with pytest.warns(db.TrustWarning):
        posterior = db.fit(
            models,
            (x, x + 0.05 * torch.randn(400, 1)),
            likelihood="gaussian",
            prior=prior,
            method=db.MCLMC(step_size=0.003, epochs=200, learning_rate=0.01),
        )
    assert verdicts(posterior)["agreement"] == "warn"


def test_targets_that_the_prior_cannot_reach_are_noticed():
    x, y = wave(100)
    with pytest.warns(db.TrustWarning, match="Standardise"):
        db.fit(nn.Linear(3, 1), (x, 1e4 + y), likelihood="gaussian", method=db.MCLMC())
