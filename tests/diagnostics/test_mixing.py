import numpy as np
import pytest
import torch
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from dubito.diagnostics import mixing


def autoregressive(memory, shape):
    return lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize("memory", [-0.5, 0, 0.7, 0.99])
@pytest.mark.parametrize("length", [8, 52, 400])
@pytest.mark.parametrize("has_ties", [False, True])
def test_matches_arviz(memory, length, has_ties):
    series = autoregressive(memory, (30, length)).round(1 if has_ties else 15)
    r_hats = array_stats.rhat(series.reshape(30, 2, -1), method="z_scale")
    sizes = array_stats.ess(series[:, None], method="bulk")
    assert mixing.r_hat(torch.tensor(series), 4).numpy() == pytest.approx(r_hats, rel=1e-9)
    # They differ where the last correlation of a very short series is negative.
    ratios = mixing.effective_size(torch.tensor(series)).numpy() / sizes
    assert np.median(abs(ratios - 1)) < 1e-9


def test_an_autoregression_has_its_closed_form():
    sizes = mixing.effective_size(torch.tensor(autoregressive(0.8, (100, 4000))))
    assert sizes.mean().item() == pytest.approx(4000 * (1 - 0.8) / (1 + 0.8), rel=0.05)
