import json
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from structured_tables import shop_sales, visits
from torch.testing import assert_close

import dubito as db
from dubito.cli import main
from dubito.network.kernel import library
from dubito.sklearn import BayesianClassifier, BayesianRegressor
from dubito.tables.models import recipe

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


@pytest.fixture(autouse=True, scope="module")
def _short_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(recipe._EFFORTS, "normal", (0.1, 0.1))
        yield


@pytest.fixture(scope="module")
def sales(_short_runs):
    # A fifth of the rows are missing, and the price acts more on some stores.
    frame = shop_sales(0).sample(frac=0.8, random_state=0)
    frame["sales"] += 2 * np.sin(2 * frame["price"])
    is_past = frame["date"] < "2022-11-15"
    return db.fit_table(frame[is_past], "sales"), frame[~is_past]


@pytest.fixture(scope="module")
def patients(_short_runs):
    return db.fit_table(visits(0), "y")


def test_a_forecast_holds_and_widens(sales):
    model, later = sales
    real = db.evaluate(model, later)
    assert (model.scored_on, list(model.other_scores)) == ("later", ["shuffled"])
    assert model.other_scores["shuffled"]["rmse"] < model.scores["rmse"] < 1.7
    assert real["rmse"] < 1.7  # The noise is 1, and a line would leave 1.4 more.
    assert real["coverage"] > 0.9
    dates = pd.to_datetime(["2022-11-16", "2023-02-15", "2024-11-13"])
    p = model.predict({"date": dates, "store": ["a"] * 3, "price": [0.0] * 3})
    assert (p.std.diff() > 0.3).all()
    assert model.unfamiliar({"date": dates, "store": ["a"] * 3, "price": [0.0] * 3}).tolist() == [
        False,
        False,
        True,
    ]


def test_growth_goes_on_with_its_season():
    rng, month = np.random.default_rng(0), np.arange(144)
    y = np.exp(0.015 * month + 0.3 * np.sin(month * np.pi / 6) + 0.03 * rng.normal(size=144))
    frame = pd.DataFrame({"year": 1990 + month / 12, "y": 100 * y})
    p = db.fit_table(frame[:120], "y").predict(frame[120:])
    assert abs(p.mean.numpy() / frame["y"][120:] - 1).max() < 0.12
    assert p.mean.max() > 1.3 * frame["y"][:120].max()


def test_scores_are_those_of_new_groups(patients):
    real = db.evaluate(patients, pd.concat([visits(seed) for seed in range(1, 6)]))
    assert patients.scored_on == "new groups"
    # The best NLL is log √(2πe(1 + 1.5²)) = 2.01, and 80 patients give an error of 0.06.
    assert real["nll"] < 2.06
    assert patients.scores["nll"] == pytest.approx(real["nll"], abs=0.15)
    assert patients.other_scores["shuffled"]["nll"] < 1.8


def test_a_new_groups_density_is_smooth_where_the_noise_is_tiny():
    frames = [visits(seed, 200, spread=100) for seed in (0, 1)]
    model = db.fit_table(frames[0], "y", method="linear")
    best = np.log(100 * np.sqrt(2 * np.pi * np.e))
    assert [model.scores["nll"], db.evaluate(model, frames[1])["nll"]] == pytest.approx(
        [best] * 2, abs=0.15
    )


def test_rows_of_one_new_group_err_together_and_of_two_apart(patients):
    rows = {"patient": ["new", "new", "other", "third"], "age": [0.0] * 4, "dose": [0.0] * 4}
    samples = patients.predict(rows).sample(4000)
    # One effect has 69% of the variance. 400 draws give a correlation an error of 0.05.
    assert samples.T.corrcoef()[0, 1] > 0.55
    assert samples[:, 1:].T.corrcoef().triu(1).abs().max() < 0.2


@pytest.mark.parametrize("which", ["sales", "patients"])
def test_the_file_onnx_and_torch_give_one_answer(which, request, tmp_path):
    model, rows = (fit := request.getfixturevalue(which)), visits(1)[:9]
    if which == "sales":
        model, rows = fit[0], fit[1][:9].assign(store=list("abcabcab?"))
    rows = rows.iloc[:, :3].copy()
    rows.iloc[0, 2] = np.nan
    expected = model.predict(rows)
    assert_close(model.predict(rows[4:5]).std, expected.std[4:5], rtol=1e-5, atol=0)
    model.save(tmp_path / "m")
    assert torch.equal(db.load(tmp_path / "m").predict(rows).mean, expected.mean)
    assert db.load(tmp_path / "m").other_scores == model.other_scores
    db.export(model, tmp_path / "m.onnx")
    feed = {name: rows[name].to_numpy() for name in rows}
    feed |= {name: model.as_tensor(rows)[:, 0].numpy() for name in ["date"] if name in feed}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    values = model.as_tensor(rows).requires_grad_()
    module = model.as_module()(values)
    assert torch.autograd.grad(module["std"].sum(), values)[0].isfinite().all()
    served = session.run(["mean", "std"], feed)
    for answer in (served, [module["mean"].detach(), module["std"].detach()]):
        assert_close(torch.as_tensor(answer[0]), expected.mean, rtol=1e-4, atol=1e-4)
        assert_close(torch.as_tensor(answer[1]), expected.std, rtol=1e-4, atol=1e-4)


def test_torch_alone_fits_groups_of_classes(monkeypatch):
    monkeypatch.setattr(library, "variant", lambda: None)
    monkeypatch.setitem(recipe._EFFORTS, "normal", (0.02, 0.1))
    frame = visits(0, 40, 8, spread=3)
    frame["y"] = pd.cut(
        frame["y"] + 4 * np.sin(3 * frame["dose"]), [-99, -2, 2, 99], labels=[*"abc"]
    )
    model = db.fit_table(frame, "y")
    assert (model.engine, model.scored_on) == ("vmap", "new groups")
    assert db.evaluate(model, frame)["accuracy"] > 0.7 > model.scores["accuracy"]


def test_the_command_prints_both_scores_and_draws_both_pictures(tmp_path, capsys):
    frame = shop_sales(0, 40, 8)
    frame.assign(sales=frame["sales"] + np.arange(320) / 50).to_csv(tmp_path / "t.csv", index=False)
    words = f"fit {tmp_path}/t.csv --target sales --group store --method linear".split()
    assert main([*words, "--report", f"{tmp_path}/t.html"]) == 0
    out, err = capsys.readouterr()
    headings = out.split("Scores")[1].splitlines()[1].split()
    assert headings == ["new", "groups", "guessing", "later", "shuffled"]
    assert '"date", which is taken as the time' in err
    page = (tmp_path / "t.html").read_text()
    assert 'id="series"' in page
    assert 'alt="The effects of store"' in page
    assert main([*words, "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["other_scores"]) == ["later", "shuffled"]


def test_a_method_without_terms_is_refused_or_scored_honestly():
    with pytest.raises(db.InputError, match="--method swag cannot model --group"):
        db.fit_table(visits(0), "y", method="swag", group="patient")
    model = db.fit_table(visits(0), "y", method="gp")
    assert model.scored_on == "new groups"
    assert model.scores["rmse"] > 1.5
    assert "--method gp has no trend" in model.notices[-1]


def test_estimators_take_groups():
    frame = visits(0)
    x, labels = frame[["age", "dose"]].to_numpy(), frame["patient"]
    model = BayesianRegressor("linear").fit(x, frame["y"], groups=labels)
    assert model.posterior_.scored_on == "new groups"
    assert pickle.loads(pickle.dumps(model)).predict(x, return_std=True)[1].min() > 1.5
    named = BayesianClassifier("logistic", group=0).fit(frame.iloc[:, :3], frame["y"] > 0)
    assert named.score(frame.iloc[:, :3], frame["y"] > 0) > named.scores_["accuracy"] + 0.1


def test_an_oversampled_class_is_no_new_evidence():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_400, 6))
    y = rng.random(20_400) < 1 / (1 + np.exp(3 - x[:, 0]))
    rare = np.flatnonzero(y[:400])
    balanced = np.r_[np.arange(400), np.resize(rare, 400 - 2 * len(rare))]
    model = BayesianClassifier().fit(x[balanced], y[balanced])
    right = model.predict(x[400:]) == y[400:]
    real = (right[y[400:]].mean() + right[~y[400:]].mean()) / 2
    assert real > 0.62
    assert model.scores_["accuracy"] == pytest.approx(real, abs=0.1)


def test_a_hundred_labels_are_all_known():
    rng = np.random.default_rng(0)
    shop, effects = rng.integers(0, 100, 2000), 3 * rng.normal(size=100)
    y = effects[shop] + (size := rng.normal(size=2000)) + 0.3 * rng.normal(size=2000)
    frame = pd.DataFrame({"size": size, "shop": [f"s{i}" for i in shop], "y": y})
    # Ten rows leave the noise of 0.3 a twentieth larger.
    assert db.evaluate(db.fit_table(frame[:1000], "y"), frame[1000:])["rmse"] < 0.34


@pytest.mark.parametrize("method", ["auto", "linear"])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_a_straight_line_goes_on(method, is_skewed):
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.2, 300) if is_skewed else rng.uniform(0, 10, 300)
    model = db.fit_table({"x": x, "y": 3 * x + rng.normal(size=300)}, "y", method=method)
    far = np.array([2.0, 10]) * x.max()
    assert model.predict({"x": far}).mean.numpy() == pytest.approx(3 * far, rel=0.03)


def test_far_beyond_the_data_a_skewed_target_stays_finite():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5, 300)
    frame = pd.DataFrame({"x": x, "y": np.exp(1 + x + 0.2 * rng.normal(size=300))})
    model = db.fit_table(frame[:200], "y", method="linear")
    assert model.predict({"x": [8.0]}).mean.item() == pytest.approx(np.exp(9), rel=0.3)
    for each in (model, db.calibrate(model, frame[200:], method="temperature")):
        p = each.predict({"x": [1e3, 1e30, -1e140]})
        assert torch.stack([p.mean, p.std, *p.interval()]).isfinite().all()


@pytest.mark.parametrize("method", ["auto", "linear", "gp", "map"])
def test_a_new_gap_is_as_unsure_as_its_conditional(method, short_training):
    rng = np.random.default_rng(0)
    a, rest = rng.normal(size=(2, 400))
    frame = pd.DataFrame({"a": a, "b": 0.8 * a + 0.6 * rest, "c": rng.normal(size=400)})
    model = db.fit_table(
        frame.assign(y=3 * frame["b"] + 0.3 * rng.normal(size=400)), "y", method=method
    )
    p = model.predict({"a": [1.0, 1, np.nan], "b": [0.8, np.nan, np.nan], "c": [0.0] * 3})
    assert p.mean.tolist() == pytest.approx([2.4, 2.4, 0], abs=0.3)
    assert p.std[1:].tolist() == pytest.approx([1.8, 3], rel=0.15)
    assert p.std[0] < p.std[1] / 3


def test_few_smooth_rows_are_fitted_as_by_a_process_with_no_row_stored():
    x = np.random.default_rng(0).random((540, 3))
    y = np.exp(-4 * np.square(x - 0.4).sum(1))
    ours, process = (BayesianRegressor(m).fit(x[:40], y[:40]) for m in ("auto", "gp"))
    errors = [np.sqrt(np.square(m.predict(x[40:]) - y[40:]).mean()) for m in (ours, process)]
    assert errors[0] < 1.5 * errors[1]
    assert all(40 not in tensor.shape for tensor in ours.posterior_.serialise()[1].values())


@pytest.mark.parametrize("bend", [0.0, 0.5])
def test_a_difference_of_collinear_inputs_is_learned(bend):
    rng = np.random.default_rng(0)
    a, gap, noise = rng.normal(size=(3, 1000))
    c = rng.uniform(-2, 2, 1000)
    frame = pd.DataFrame({"a": a, "b": a + 0.02 * gap, "c": c})
    frame["y"] = gap + bend * np.sin(2 * c) + 0.1 * noise
    model = db.fit_table(frame[:500], "y", effort="quick")
    assert db.evaluate(model, frame[500:])["rmse"] < 0.13
