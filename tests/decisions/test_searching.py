"""Searches within bounds, with pending runs and with limits on other outputs."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import dubito as db
from dubito.cli import main
from dubito.decisions import to_label, to_try

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
SQUARE = [0, 0], [1, 1]


def bowl(x):
    return (x - torch.tensor([0.3, 0.7])).square().sum(1)


@pytest.fixture(scope="module")
def runs():
    return torch.rand(14, 2, generator=torch.Generator().manual_seed(0)).double()


def test_a_search_finds_what_a_dense_grid_does(runs):
    posterior = db.exact.gaussian_process(runs, torch.sin(6 * runs).sum(1), noise_sd=0.1)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 60).double()] * 2)
    found = to_try(posterior, None, bounds=SQUARE, best=1.5)
    assert ((found.rows >= 0) & (found.rows <= 1)).all()
    assert found.scores >= 0.999 * to_try(posterior, grid, best=1.5).scores


@pytest.mark.parametrize("choose", [to_try, to_label])
def test_a_pending_run_is_not_chosen_again(runs, choose):
    posterior = db.exact.gaussian_process(runs, torch.sin(6 * runs).sum(1), noise_sd=0.1)
    first = choose(posterior, None, 1, bounds=SQUARE).rows
    assert (choose(posterior, None, 1, bounds=SQUARE, pending=first).rows - first).norm() > 0.02


@pytest.mark.parametrize("rule", ["improvement", "thompson"])
def test_a_run_without_noise_is_not_repeated(rule):
    x = torch.linspace(0, 1, 6).double()
    posterior = db.exact.gaussian_process(
        x, x, kernel=db.exact.RBF(length_scale=0.2), noise_sd=1e-3
    )
    chosen = to_try(posterior, torch.cat([x, x[:-1] + 0.1]), 3, rule=rule)
    assert (chosen.rows >= len(x)).all()


def test_a_limit_on_another_output_is_kept(runs):
    posterior = db.exact.gaussian_process(runs, torch.stack([bowl(runs), runs[:, 0]], 1))
    options = {"goal": "min", "bounds": SQUARE, "output": 0}
    free = to_try(posterior, None, **options).rows[0]
    held = to_try(posterior, None, limits={1: (0.6, None)}, **options).rows[0]
    assert free.tolist() == pytest.approx([0.3, 0.7], abs=0.05)
    assert held.tolist() == pytest.approx([0.6, 0.7], abs=0.05)
    with pytest.raises(db.InputError, match="Say which is the goal"):
        to_try(posterior, None, bounds=SQUARE)


def test_with_few_rows_a_result_is_to_beat_the_best_so_far(runs):
    y = runs[:, 0] + 0.3 * torch.randn(14)
    model = db.fit_table({"a": runs[:, 0].numpy(), "y": y.numpy()}, "y", method="linear")
    chosen, p = to_try(model, {"a": [0.1, 0.9]}), model.predict({"a": [0.9]})
    expected = stats.norm(p.mean.item(), p.std.item()).expect(
        lambda v: v - y.max().item(), lb=y.max().item()
    )
    assert (chosen.rows.item(), chosen.scores.item()) == (1, pytest.approx(expected, rel=0.03))


def test_the_command_searches_numbers_whole_numbers_and_labels(tmp_path, capfd):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"heat": generator.random(200), "coats": generator.integers(1, 9, 200)})
    table["metal"] = generator.choice(["tin", "zinc"], 200)
    table["y"] = table.heat + table.coats + (table.metal == "zinc") + generator.normal(0, 0.2, 200)
    db.fit_table(table, "y", method="linear").save(path := tmp_path / "model.dubito")
    command = ["suggest", str(path), "--goal", "max", "--count", "1", "--bounds"]
    assert main([*command, "heat=-1:0.5"]) == 0
    best = pd.read_csv(io.StringIO(capfd.readouterr().out)).iloc[0]
    assert (best.heat, best.coats, best.metal) == (0.5, 8, "zinc")
    assert main([*command, "cold=0:1"]) != 0
    assert "the inputs are" in capfd.readouterr().err


def test_a_search_of_a_small_grid_takes_the_cells_that_are_untried():
    grid = pd.DataFrame([(i, j) for i in range(5) for j in range(5)], columns=["i", "j"])
    made = grid.drop([3, 7, 12, 16]).assign(y=lambda t: 1.37 * t.i + np.sin(t.j / 2))
    chosen = to_try(db.fit_table(made, "y", method="gp"), None, 1).rows[0].tolist()
    assert chosen in grid.loc[[3, 7, 12, 16]].to_numpy().tolist()
    exact = db.exact.gaussian_process(made[["i", "j"]].to_numpy(float), made.y.to_numpy())
    assert set(to_try(exact, grid.to_numpy(float), 4).rows.tolist()) == {3, 7, 12, 16}


@pytest.mark.parametrize("rule", ["improvement", "thompson"])
def test_limits_that_nothing_meets_are_warned_of_and_approached(runs, rule):
    posterior = db.exact.linear_regression(runs, runs, noise_sd=0.05)
    with pytest.warns(db.TrustWarning, match="meet the limits"):
        chosen = to_try(
            posterior, [[1.0, 0.0], [0.0, 1.0]], output=0, limits={1: (2, None)}, rule=rule
        )
    assert chosen.rows.tolist() == [1]


def test_a_skewed_result_is_promised_no_value_that_it_cannot_have():
    generator = np.random.default_rng(0)
    x = np.linspace(0, 1, 30)
    y = np.exp(6 * x + 0.7 * generator.normal(size=30))
    chosen = to_try(db.fit_table({"x": x, "y": y}, "y"), {"x": [1.0, 0.02]}, 2, goal="min")
    assert chosen.rows[0] == 1
    assert chosen.scores[1] < 0.01 * y.min()


def test_a_long_tail_does_not_draw_a_search_away_from_the_peak():
    x = torch.rand(40, 3, generator=torch.Generator().manual_seed(0)).double()
    y = (-12 * (x - 0.4).square().sum(1)).exp() * (1 + 0.3 * (9 * x).sin().prod(1))
    model = db.fit_table(dict(zip("abc", x.numpy().T, strict=True), y=y.numpy()), "y")
    assert model.encoding.outcome.transform is not None
    rows = to_try(model, None, 2, bounds=dict.fromkeys("abc", (-1, 2))).rows
    assert (rows - 0.4).norm(dim=1).max() < 0.3


def test_a_search_takes_a_likely_gain_before_it_explores():
    x = np.linspace(0, 1, 11)
    model = db.fit_table({"x": x, "y": np.cos(4 * (x - 0.53))}, "y")
    first = to_try(model, None, bounds={"x": (0, 5)}).rows
    assert first.item() == pytest.approx(0.53, abs=0.005)
