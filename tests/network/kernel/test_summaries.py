"""The kernel's summaries of a table's predictions are those of the pipeline in torch."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from dubito.distributions import AsinhTransform
from dubito.network.kernel import library
from dubito.posterior import Outputs
from dubito.predictive import Conformal, Temperature
from dubito.predictive.shortcut import Shortcut
from dubito.tables.encoding import ClassOutcome, NumberOutcome
from dubito.tables.parsing.numbers import NumberFormat

LEVELS = [1e-9, 0.025, 0.3, 0.5, 0.975, 1 - 1e-9]
FREE = NumberOutcome(
    name="y",
    extremes=(0.0, 9.0),
    number_format=NumberFormat(),
    mean=1.5,
    sd=0.8,
    min_sd=1e-4,
    max_sd=5.0,
    step=0.0,
    max_abs=3.0,
)
KINDS = {
    "free": {},
    "skewed": {"transform": AsinhTransform(2.0, 30.0)},
    "positive": {"transform": AsinhTransform(0.0, 7.0), "bounds": (0.0, math.inf)},
    "floor": {"bounds": (0.5, math.inf)},
    "ceiling": {"bounds": (-math.inf, 2.0)},
    "share": {"bounds": (0.0, 1.0)},
    "under a ceiling": {"transform": AsinhTransform(9.0, 1.0), "bounds": (0.0, 9.0), "mean": -1.5},
}


@pytest.fixture(params=library.variants(), scope="module", autouse=True)
def variant(request):
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("DUBITO_KERNEL", request.param)
        yield


def both_ways(outcome, draws):
    """The kernel reads only float32, so the same outputs in float64 go through torch."""
    fast, plain = (outcome.predictive(Outputs(t), None) for t in (draws, draws.double()))
    assert isinstance(fast.source, Shortcut)
    assert not isinstance(plain.source, Shortcut)
    return fast, plain


def assert_same_numbers(fast, plain):
    quantiles, expected = fast.quantile(LEVELS), plain.quantile(LEVELS)
    # Where the density is almost 0 a quantile is ill-defined, and its probability decides.
    is_near = (quantiles - expected).abs() <= 1e-6 * (plain.std + expected.abs())
    for level, values, near in zip(LEVELS, quantiles, is_near, strict=True):
        assert (near | ((plain.cdf(values) - level).abs() < 1e-6 * min(level, 1 - level))).all()
    assert_close(fast.mean, plain.mean, rtol=1e-9, atol=1e-10)
    for name in ("aleatoric", "epistemic", "variance", "std"):
        assert_close(getattr(fast, name), getattr(plain, name), rtol=1e-6, atol=1e-11)
    assert "given" not in vars(fast), "torch did the work"


@given(
    kind=st.sampled_from(list(KINDS)),
    components=st.sampled_from([1, 3]),
    extrapolates=st.booleans(),
    draws=st.sampled_from([1, 2, 45]),
    rows=st.integers(1, 140),
    spread=st.sampled_from([0.02, 0.5, 3.0]),
    log_sd=st.sampled_from([-6.0, -1.0, 1.0]),
)
@example(kind="free", components=1, extrapolates=False, draws=2, rows=120, spread=0.5, log_sd=-6.0)
def test_numbers_match_torch(kind, components, extrapolates, draws, rows, spread, log_sd):
    torch.manual_seed(rows)
    outcome = replace(FREE, **KINDS[kind], components=components, extrapolates=extrapolates)
    outputs = torch.randn(rows, outcome.width) + spread * torch.randn(draws, rows, outcome.width)
    outputs[..., components : 2 * components] += log_sd
    assert_same_numbers(*both_ways(outcome, outputs))


@pytest.mark.parametrize("kind", KINDS)
def test_calibration_keeps_the_shortcut(kind):
    outcome = replace(FREE, **KINDS[kind], components=3, extrapolates=True)
    fast, plain = map(Temperature(1.7), both_ways(outcome, torch.randn(30, 20, 9)))
    assert_same_numbers(fast, plain)
    fast, plain = map(Conformal(torch.linspace(0, 1.5, 50)), (fast, plain))
    assert_close(fast.interval(0.9), plain.interval(0.9), rtol=1e-6, atol=1e-9)
    assert "given" not in vars(fast)


def test_one_draw_is_a_gaussian():
    outcome = replace(FREE, mean=0.0, sd=1.0, min_sd=0.0)
    p, _ = both_ways(outcome, torch.tensor([[[2.0, 0.0]]]))
    assert p.quantile(LEVELS)[:, 0].numpy() == pytest.approx(stats.norm(2).ppf(LEVELS), rel=1e-9)


def test_two_draws_have_scipys_tails():
    outcome, levels = replace(FREE, mean=0.0, sd=1.0, min_sd=0.0), np.logspace(-200, -1, 30)
    p, _ = both_ways(outcome, torch.tensor([[[2.0, 0.0]], [[-1.0, -0.5]]]))
    values = p.quantile(levels)[:, 0].numpy()
    chances = (stats.norm(2).cdf(values) + stats.norm(-1, math.exp(-0.5)).cdf(values)) / 2
    assert chances == pytest.approx(levels, rel=1e-7, abs=0)


def test_sizes_that_could_overflow_are_left_to_torch():
    outcome = replace(FREE, transform=AsinhTransform(0.0, 1e140), max_abs=25.0, mean=24.0)
    fast, plain = both_ways(outcome, torch.randn(5, 3, 2))
    assert_close((fast.std, *fast.interval()), (plain.std, *plain.interval()), rtol=0, atol=0)
    assert fast.std.isfinite().all()


def test_a_rows_answer_does_not_depend_on_its_neighbours():
    outcome, outputs = replace(FREE, **KINDS["positive"], components=3), torch.randn(40, 70, 9)
    together, alone = (both_ways(outcome, t)[0] for t in (outputs, outputs[:, 66:67]))
    # torch's sinh, which undoes the transform, rounds by an element's place.
    assert_close(together.quantile(LEVELS)[:, 66], alone.quantile(LEVELS)[:, 0], rtol=1e-15, atol=0)
    assert torch.equal(together.std[66], alone.std[0])


@given(
    classes=st.integers(2, 20),
    draws=st.sampled_from([1, 33]),
    rows=st.integers(1, 140),
    size=st.sampled_from([0.1, 5.0, 900.0]),
)
def test_classes_match_torch(classes, draws, rows, size):
    torch.manual_seed(rows)
    repeats = tuple(torch.rand(classes).tolist()) * (rows % 2)
    outcome = ClassOutcome(name="y", classes=tuple(map(str, range(classes))), log_repeats=repeats)
    fast, plain = both_ways(outcome, size * torch.randn(draws, rows, classes))
    assert_close(fast.probs, plain.probs, rtol=1e-11, atol=1e-300)
    for name in ("entropy", "aleatoric", "epistemic"):
        assert_close(getattr(fast, name), getattr(plain, name), rtol=1e-10, atol=1e-12)
    assert "given" not in vars(fast)
