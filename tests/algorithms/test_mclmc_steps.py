"""MCLMC against worked values, on U = (x² + 4y² + 9z²)/2 and other Gaussians."""

import math

import pytest
import torch
from torch.testing import assert_close

from dubito.algorithms.adaptation import mclmc_tuning
from dubito.algorithms.mcmc import mclmc
from dubito.algorithms.mcmc.base import chain_noise
from dubito.runtime.run import Stage


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def gaussian(precision):
    return lambda x: (-0.5 * (precision * x**2).sum(1), -precision * x)


def assert_digits(actual, *expected):
    assert_close(actual.flatten(), double(*expected), rtol=0, atol=1e-6)


BOWL = gaussian(double(1, 4, 9))
POSITION, VELOCITY = double([1, 1, 1]), double([0.6, 0, 0.8])
START = mclmc.MCLMCState(POSITION, VELOCITY, *BOWL(POSITION))
PACE = mclmc.AdaptationState.start(double(0.5), double(2))


def test_kick():
    velocity, change = mclmc.kick(VELOCITY, START.gradient, double(0.5))
    assert_digits(velocity, 0.300182, -0.596984, -0.743977)
    assert_digits(change, 0.577909)


def test_no_force_is_no_kick():
    velocity, change = mclmc.kick(VELOCITY, 0 * VELOCITY, double(0.5))
    assert_digits(velocity, 0.6, 0, 0.8)
    assert_digits(change, 0)


def test_step_and_tuning():
    state, error = mclmc.MCLMCKernel(BOWL, PACE).integrate(START)
    assert_digits(state.position, 1.304205, 0.798676, 0.978445)
    assert_digits(state.velocity, 0.251343, -0.521876, -0.815151)
    assert_digits(error, 0.145570)
    assert_digits(mclmc.tune(PACE, error, 5e-4, 3).step_size, 0.321584)


def test_a_step_is_reversible():
    kernel = mclmc.MCLMCKernel(BOWL, PACE, scale=double(1, 0.5, 0.2))
    there, _ = kernel.integrate(START)
    back, _ = kernel.integrate(there._replace(velocity=-there.velocity))
    assert_close(back.position, POSITION)


def test_refresh():
    stirred = mclmc.refresh(VELOCITY, double([1, -1, 0]), double(0.5), double(2))
    assert_digits(stirred, 0.727067, -0.246464, 0.640804)


def test_a_step_into_nan_is_undone_and_caps_the_step_size():
    kernel = mclmc.MCLMCKernel(lambda x: (math.nan * x.sum(1), x), PACE)
    state, info = kernel.step(START, chain_noise([0], torch.device("cpu")))
    assert not info.accepted.item()
    assert torch.equal(state.position, POSITION)
    assert_digits(state.velocity.norm(), 1)
    adaptation = mclmc.tune(PACE, info.energy_error, 5e-4, 3)
    assert_digits(
        torch.cat([adaptation.step_size, adaptation.max_step_size, adaptation.error_sum]),
        0.4,
        0.4,
        0,
    )


def chains_on(density, size, count, step_size, length):
    ones = torch.ones(count, dtype=torch.float64)
    adaptation = mclmc.AdaptationState.start(step_size * ones, length * ones)
    return mclmc.TorchChains(
        density, torch.randn(count, size).double(), adaptation, 1e3, range(count)
    )


def test_the_known_bias_of_long_steps():
    chains = chains_on(gaussian(1.0), 100, 32, step_size=10, length=10)
    chains.advance(50)
    positions, *_ = mclmc_tuning.draw(chains, 1000, 1, energy_variance=None, progress=Stage())
    assert positions.square().mean().item() == pytest.approx(0.9875, abs=0.002)


def test_warm_up_copes_with_scales_a_thousand_apart():
    sd = torch.logspace(-2, 1, 20, dtype=torch.float64)
    density, quiet = gaussian(sd**-2), Stage()
    chains = chains_on(density, 20, 8, step_size=1e-3, length=1)
    floor = torch.full_like(sd, 1e-4)
    mclmc_tuning.warm_up(
        chains,
        1500,
        energy_variance=5e-4,
        prior_precision=floor,
        tune_length=True,
        progress=quiet,
    )
    positions, errors, *_ = mclmc_tuning.draw(chains, 300, 5, energy_variance=5e-4, progress=quiet)
    # 4 standard errors of an sd at 600 effective draws.
    assert_close(positions.flatten(0, 1).std(0), sd, rtol=0.12, atol=0)
    assert 1e-4 < errors.square().mean() / 20 < 2e-3
