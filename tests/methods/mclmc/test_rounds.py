from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from problems import mlp
from torch import nn
from torch.testing import assert_close

import dubito as db
from dubito.inference import Problem
from dubito.methods.mclmc.rounds import Rounds
from dubito.runtime import Run

ROUNDS = Rounds(energy_variance=0.1, first_steps=50, least_steps=0, most_steps=6400, tolerance=0.01)


def posed(model, x, y, likelihood, chains=4):
    problem = Problem.pose(model, (x, y), likelihood, prior=db.priors.Normal())
    weights = 0.2 * torch.randn(chains, problem.network.layout.size)
    return replace(problem, starts=problem.starts.at(weights))


def steps_to_settle(noise, rounds=ROUNDS):
    x = torch.randn(1500, 3, generator=torch.Generator().manual_seed(0))
    y = torch.sin(2 * x[:, 0]) * x[:, 1] + noise * torch.randn(1500)
    problem = posed(mlp(3, 12, 12, 2, activation=nn.SiLU), x, y, "heteroscedastic")
    return 2 * rounds.settle(problem, Run())[0].errors.shape[1]


def test_noisy_rows_settle_long_before_exact_ones():
    assert 4 * steps_to_settle(3.0) <= steps_to_settle(0.02)


def test_the_bounds_on_the_steps_hold():
    assert steps_to_settle(0.02, replace(ROUNDS, most_steps=700)) == 400
    assert steps_to_settle(3.0, replace(ROUNDS, least_steps=1000)) == 1600


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_chains_from_folds_end_in_the_posterior_of_all_rows(engine, monkeypatch):
    if engine == "torch":
        monkeypatch.setenv("DUBITO_KERNEL", "off")
    x = torch.randn(80, 20)
    y = x @ torch.randn(20, 1) + torch.randn(80, 1)
    problem = posed(nn.Linear(20, 1, bias=False), x, y, db.likelihoods.Gaussian(noise_sd=1.0))
    masks = (torch.arange(80) % 4 != torch.arange(4)[:, None]).float()
    rounds = replace(ROUNDS, energy_variance=1e-3, least_steps=800)
    _, settled = rounds.settle(replace(problem, fold_masks=masks), Run())
    posterior = rounds.sample(problem, settled, 200, Run(1))
    covariance = torch.linalg.inv(x.T @ x + torch.eye(20))
    draws, sds = posterior.draws.weights, covariance.diagonal().sqrt()
    assert (posterior.engine == "fused") == (engine == "fused")
    assert all(check.verdict == "ok" for check in posterior.checks)
    # 4 standard errors at 300 effective draws.
    assert ((draws.mean(0) - covariance @ x.T @ y[:, 0]).abs() < 0.23 * sds).all()
    assert_close(draws.std(0), sds, rtol=0.17, atol=0)


def test_chains_that_have_not_mixed_go_on():
    x = torch.randn(300, 1) + 0.03 * torch.randn(300, 30)
    problem = posed(nn.Linear(30, 1), x, x[:, :1], db.likelihoods.Gaussian(noise_sd=0.1))
    rounds = replace(ROUNDS, energy_variance=1e-3, tolerance=1e9)
    _, settled = rounds.settle(problem, Run())
    short, free = (
        replace(rounds, most_steps=most).sample(problem, settled, 50, Run(1))
        for most in (200, 6400)
    )
    assert any(check.verdict != "ok" for check in short.checks)
    assert all(check.verdict == "ok" for check in free.checks)
    assert free.method.thin > short.method.thin


def test_structure_that_one_chain_finds_is_not_taken_for_noise():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(3000, 6))).add_prefix("x")
    table["y"] = np.sin(4 * table.x0) * np.sign(table.x1) + 0.3 * generator.normal(size=3000)
    posterior = db.fit_table(table[:2000], "y")
    # The truth scores 0.21, and a model that misses the wave 1.15.
    assert db.evaluate(posterior, table[2000:])["nll"] < 0.4
