"""The manual's loop does no harm to a real classifier, and a loop that does harm is reported."""

import copy
import re
from pathlib import Path

import pytest
import torch
from problems import mlp, verdicts
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import dubito as db

PAGE = (Path(__file__).parents[2] / "docs" / "samplers.md").read_text("utf-8")
RECIPE = re.search(r"### In your own loop.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
doubted = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


@pytest.fixture(scope="module")
def digits():
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]
    model = mlp(64, 64, 10, activation=nn.ReLU)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(300, (600, 64)):
        optimiser.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
    return {"model": model, "train": (x[:300], y[:300]), "held_out": (x[1200:], y[1200:])}


def scores(log_probs, labels):
    return (log_probs.argmax(1) == labels).float().mean().item(), F.nll_loss(
        log_probs, labels
    ).item()


def run(digits, old="", new=""):
    """Return the names that the recipe leaves, and its gains in accuracy and in NLL."""
    assert old in RECIPE
    torch.manual_seed(0)
    names = {"db": db, "torch": torch, "F": F, **copy.deepcopy(digits)}
    exec(RECIPE.replace(old, new), names)
    x, y = digits["held_out"]
    before = scores(digits["model"](x).log_softmax(1), y)
    after = scores(names["posterior"].predict(x).probs.log(), y)
    return names, after[0] - before[0], before[1] - after[1]


def test_the_recipe_does_no_harm_and_says_what_it_gained(digits):
    names, accuracy, nll = run(digits)
    checks = {check.name: check for check in names["posterior"].checks}
    # Each is about one standard error of its score on 597 rows.
    assert accuracy > -0.01
    assert nll > -0.02
    assert checks["point_estimate"].value == pytest.approx(nll, abs=1e-5)
    assert {"kinetic_temperature", "configurational_temperature", "ess"} <= checks.keys()
    assert {check.verdict for check in checks.values()} == {"ok"}


@doubted
def test_a_prior_far_wider_than_the_weights_is_reported_also_without_validation(digits):
    names, _, nll = run(digits, "lr=0.1, temperature=0.02, prior_precision=0.5, ", "")
    assert nll < -0.05
    assert verdicts(names["posterior"])["growth"] == "warn"
    blind = names["sampler"].posterior(digits["train"], likelihood="categorical")
    assert verdicts(blind)["growth"] == "warn"


@doubted
def test_the_length_of_a_pair_as_the_rows_is_reported(digits):
    names, accuracy, _ = run(
        digits, "len(labels), lr=0.1, temperature=0.02, prior_precision=0.5", "len(train)"
    )
    assert accuracy < -0.2
    checks = {check.name: check for check in names["posterior"].checks}
    assert "rows=2, and the data have 300" in checks["row_count"].advice
    assert "costs more than it gives" in checks["point_estimate"].advice
    assert [checks[name].verdict for name in ("row_count", "point_estimate")] == ["warn", "warn"]


@doubted
def test_a_step_that_is_too_long_reads_hot(digits):
    names, _, _ = run(digits, "lr=0.1", "lr=1.0")
    assert verdicts(names["posterior"])["kinetic_temperature"] != "ok"
