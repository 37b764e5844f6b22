"""Quantiles, chances, totals and decisions, from Python and from the command."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from scipy.special import expit

import dubito as db
from dubito.cli import main
from dubito.sklearn import BayesianClassifier, BayesianRegressor


def shops(rows, seed):
    generator = np.random.default_rng(seed)
    x, shop = generator.normal(size=rows), generator.choice(["north", "south"], rows)
    sales = 10 + 2 * x + (shop == "north") + generator.normal(size=rows)
    buys = np.where(generator.random(rows) < expit(2 * x - 2), "yes", "no")
    return pd.DataFrame({"x": x, "shop": shop, "sales": sales, "buys": buys})


@pytest.fixture(scope="module")
def numbers():
    return db.fit_table(shops(60, 0).drop(columns="buys"), "sales", method="linear")


@pytest.fixture(scope="module")
def classes():
    return db.fit_table(shops(1500, 0).drop(columns="sales"), "buys", method="logistic")


def test_a_frame_keeps_its_kind_its_index_and_its_cells(numbers):
    new = shops(5, 1).set_axis(list("edcba"))
    answers, p = numbers.predict_frame(new, quantiles=[0.1], above=11), numbers.predict(new)
    pd.testing.assert_frame_equal(answers[new.columns], new)
    np.testing.assert_allclose(answers.prediction, p.mean, rtol=1e-6)
    np.testing.assert_allclose(p.cdf(torch.tensor(answers["q_0.1"].to_numpy())), 0.1, atol=1e-4)
    np.testing.assert_allclose(answers.p_above, stats.norm.sf(11, p.mean, p.std), atol=0.02)
    assert isinstance(numbers.predict_frame(new.to_dict("list")), pl.DataFrame)


def test_a_total_holds_the_error_that_its_rows_share(numbers):
    new = shops(500, 1)
    total, p = numbers.predict_frame(new, total=True).iloc[0], numbers.predict(new)
    sd = (p.per_draw().sum(1).var() + p.aleatoric.sum()).sqrt().item()
    assert sd > 2 * p.variance.sum().sqrt()
    assert (total.rows, total.prediction) == (500, pytest.approx(p.mean.sum().item()))
    assert total.sd == pytest.approx(sd, rel=0.07)
    assert total.upper - total.lower == pytest.approx(2 * 1.96 * sd, rel=0.1)


def test_totals_by_a_column_add_up(numbers, classes):
    new = shops(300, 1)
    totals = numbers.predict_frame(new, total=True, by="shop").set_index("shop")
    expected = numbers.predict_frame(new).groupby("shop").prediction.sum()
    np.testing.assert_allclose(totals.prediction[expected.index], expected, rtol=1e-5)
    count = classes.predict_frame(new, total=True, positive="yes").iloc[0]
    assert count.prediction == pytest.approx(classes.predict_frame(new).p_yes.sum(), rel=1e-5)
    assert count.lower <= (new.buys == "yes").sum() <= count.upper


@pytest.mark.parametrize("miss", [1, 9])
def test_a_decision_has_the_least_expected_cost(classes, miss):
    answers = classes.predict_frame(shops(500, 1), positive="yes", cost=(miss, 1))
    is_cheaper = miss * answers.p_yes > answers.p_no
    assert 0 < is_cheaper.mean() < 1
    assert ((answers.decision == "yes") == is_cheaper).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("numbers", {"by": "shop"}, "needs --total"),
        ("numbers", {"quantiles": [90]}, "--quantiles"),
        ("numbers", {"positive": "yes", "cost": (1, 1)}, "for classes"),
        ("classes", {"total": True}, "say which class"),
        ("classes", {"positive": "maybe", "cost": (1, 1)}, "say which class"),
        ("classes", {"positive": "yes", "cost": (0, 1)}, "a cost"),
    ],
)
def test_a_question_that_does_not_fit_is_refused(request, model, options, message):
    with pytest.raises(db.InputError, match=message):
        request.getfixturevalue(model).predict_frame(shops(5, 1), **options)


def test_the_command_gives_the_same_answers(numbers, classes, tmp_path, capfd):
    (new := shops(40, 1)).to_csv(data := tmp_path / "new.csv", index=False)
    for model, flags, options in (
        (numbers, "--quantiles 0.1,0.9 --above -3", {"quantiles": [0.1, 0.9], "above": -3}),
        (numbers, "--total --by shop", {"total": True, "by": "shop"}),
        (classes, "--positive yes --cost 9:1", {"positive": "yes", "cost": (9, 1)}),
    ):
        model.save(path := tmp_path / "model.dubito")
        assert main(["predict", str(path), str(data), *flags.split()]) == 0
        printed = pd.read_csv(io.StringIO(capfd.readouterr().out))
        expected = model.predict_frame(new, **options)
        pd.testing.assert_frame_equal(printed, expected, check_dtype=False, atol=1e-5)


def test_the_functions_take_an_estimator(tmp_path):
    train, new = shops(200, 0), shops(200, 1)
    estimator, test = (
        BayesianRegressor("linear").fit(train[["x"]], train.sales),
        (new[["x"]], new.sales),
    )
    error = np.sqrt(np.mean((estimator.predict(test[0]) - new.sales) ** 2))
    assert db.evaluate(estimator, test)["rmse"] == pytest.approx(error, rel=1e-5)
    assert isinstance(db.calibrate(estimator, test), BayesianRegressor)
    np.testing.assert_allclose(
        estimator.predict_frame(test[0]).prediction, estimator.predict(test[0]), rtol=1e-5
    )
    db.export(estimator, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 0
    classifier = BayesianClassifier("logistic").fit(train[["x"]], train.buys)
    db.report(classifier, (new[["x"]], new.buys), tmp_path / "report.html")
    assert "guessing" in (tmp_path / "report.html").read_text("utf-8")


def test_a_conformal_model_refuses_what_it_would_get_wrong(numbers):
    calibrated = db.calibrate(numbers, shops(200, 2))
    assert len(calibrated.predict_frame(shops(5, 1))) == 5
    with pytest.raises(db.InputError, match="temperature"):
        calibrated.predict_frame(shops(5, 1), total=True)


def test_an_estimator_answers_in_its_own_labels_and_takes_its_own_arrays():
    table = shops(300, 0)
    x, y = table[["x"]].to_numpy(), np.where(table.buys == "yes", 10, 2)
    estimator = BayesianClassifier("logistic").fit(x, y)
    answers = estimator.predict_frame(x, positive=10, cost=(1, 1))
    assert answers["decision"].to_list() == estimator.predict(x).tolist()
    assert db.decisions.to_try(estimator, x, label=1).rows.item() == x.argmax()


def test_models_of_different_targets_are_not_compared(numbers):
    other = db.fit_table(shops(60, 0).drop(columns="buys"), "x", method="linear")
    with pytest.raises(db.InputError, match="different targets"):
        db.compare(None, None, shops(50, 1), methods=[numbers, other])
