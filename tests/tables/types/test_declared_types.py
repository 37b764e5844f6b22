"""What a frame or a typed file declares is believed, and every form gives one model."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
import xlsxwriter
from torch.testing import assert_close

import dubito as db
from dubito.sklearn import BayesianClassifier, BayesianRegressor
from dubito.tables.encoding import CategoryFeature, Encoding, NumberFeature
from dubito.tables.io.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
VALUES = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def feature_of(column, heading="x"):
    table = read_table({heading: column, "z": np.sin(range(len(column))), "y": range(len(column))})
    feature = Encoding.learn(table, "y")[0].features[0]
    return feature, feature.read(table).tolist()


@pytest.mark.parametrize(
    "column",
    [
        *(np.array(VALUES, dtype) for dtype in ("i1", "u1", "i2", "u8", "f2", "f4", ">f8", object)),
        *(pd.Series(VALUES, dtype=dtype) for dtype in ("Int8", "UInt16", "Float32", "Sparse[int]")),
        *(pl.Series(VALUES).cast(d) for d in (pl.Int8, pl.Int128, pl.Float16, pl.Decimal(9, 2))),
        [decimal.Decimal(value) for value in VALUES],
        torch.tensor(VALUES),
    ],
    ids=lambda column: str(getattr(column, "dtype", "list")),
)
def test_numbers_of_any_width_are_numbers(column):
    feature, values = feature_of(column)
    assert (type(feature), values) == (NumberFeature, VALUES)


@pytest.mark.parametrize(("heading", "start"), [("amount", 20240101), ("date", 45_000)])
def test_declared_numbers_are_no_dates(heading, start):
    assert type(feature_of(np.add(start, VALUES), heading)[0]) is NumberFeature


def test_integers_under_the_heading_of_a_code_stay_labels():
    assert type(feature_of(np.array([7, 8, 9] * 4, "i1"), "store_id")[0]) is CategoryFeature


@pytest.mark.parametrize(
    "labels",
    [
        [1, 2, 3],
        [1.5, 2.5],
        ["AA", "Aa", "aa"],
        ["1", "01", "1.0"],
        ["NA", "null", "?"],
        ["yes", "Y", "no"],
        ["2024-01-01", "2024-02-01"],
        ["a", "a ", "a."],
    ],
    ids=str,
)
@pytest.mark.parametrize("library", ["pandas", "polars", "enum"])
def test_categories_are_labels_and_never_merge(labels, library):
    cells, words = [*labels, None] * 5, [*map(str, labels)]
    dtype = pl.Enum(words) if library == "enum" else pl.Categorical
    column = (
        pd.Categorical(cells) if library == "pandas" else pl.Series([*words, None] * 5, dtype=dtype)
    )
    feature, codes = feature_of(column)
    assert (type(feature), len(set(codes)), min(codes)) == (CategoryFeature, len(labels) + 1, 0)
    assert feature.read(read_table({"x": [*words, ""]})).tolist() == codes[: len(labels) + 1]


def test_a_new_category_does_not_pass_for_a_known_one():
    feature, _ = feature_of(pd.Categorical(["aa", "b"] * 6))
    assert feature.read(read_table({"x": ["Aa", " aa"]})).tolist() == [-1, 0]


def test_pandas_categories_of_integers_survive_parquet(tmp_path):
    noted = {"columns": [{"field_name": "shop", "pandas_type": "categorical"}]}
    frame = pl.DataFrame({"shop": [1, 2, 3] * 4, "y": VALUES})
    frame.write_parquet(tmp_path / "t", metadata={"pandas": json.dumps(noted)})
    assert Encoding.learn(read_table(tmp_path / "t"), "y")[0].features[0].spellings == (
        "1",
        "2",
        "3",
    )


def test_a_categorical_target_is_classes():
    table = read_table({"x": VALUES, "y": pd.Categorical([10, 2, 3] * 4)})
    assert Encoding.learn(table, "y")[0].outcome.classes == ("2", "3", "10")


@pytest.mark.parametrize("name", ["^a$", "*", "^.*$", "0"])
def test_a_name_is_never_a_pattern(name, tmp_path):
    frame = pl.DataFrame({name: VALUES, "a": ["u", "v"] * 6, "y": np.sin(VALUES)})
    frame.write_parquet(tmp_path / "t")
    for source in (frame, tmp_path / "t"):
        table = read_table(source)
        assert Encoding.learn(table, "y")[0].values(table)[:, 0].tolist() == VALUES


def test_columns_with_integer_names_are_matched_by_name(rng):
    frame = pd.DataFrame(rng.normal(size=(30, 2)), columns=[2019, 2020])
    model = BayesianRegressor("linear").fit(frame, 2 * frame[2019] + 0.1 * rng.normal(size=30))
    expected = model.predict(frame)
    for same in (frame[[2020, 2019]], frame.to_numpy()):
        np.testing.assert_array_equal(model.predict(same), expected)
    with pytest.raises(db.InputError, match='no column "2020"'):
        model.predict(frame.set_axis([2019, 2021], axis=1))


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_matrix_is_its_dense_equal_and_has_no_totals(rng, kind):
    x, y = np.eye(4)[rng.integers(0, 4, 20)], np.r_[np.arange(19), 171]
    sparse, dense = (BayesianRegressor("linear").fit(given, y) for given in (kind(x), x))
    np.testing.assert_array_equal(sparse.predict(kind(x)), dense.predict(x))


def test_every_class_of_an_estimator_counts_in_evaluation(rng):
    frame = pd.DataFrame({"x": rng.normal(size=60)})
    labels = np.array(["NA", "a", "A"])[np.digitize(frame["x"], [-0.5, 0.5])]
    model = BayesianClassifier("logistic").fit(frame, labels)
    truth = np.r_[["NA"] * 20, ["a"] * 10, labels[30:]]
    scores = db.evaluate(model.posterior_, frame.assign(target=truth))
    assert scores["accuracy"] == pytest.approx(np.mean(model.predict(frame) == truth))


def test_instants_give_one_model_and_one_answer_in_any_zone(rng):
    when = pd.Series(
        pd.Timestamp("2022-03-01", tz="UTC") + pd.to_timedelta(rng.integers(0, 1500, 80), "h")
    )
    y = np.sin(2 * np.pi * when.dt.hour / 24) + 0.1 * rng.normal(size=80)
    berlin = when.dt.tz_convert("Europe/Berlin")
    typed = pl.Series(when.dt.tz_localize(None).to_numpy()).dt.replace_time_zone("UTC")
    forms = when, berlin, berlin.astype(str), typed.dt.convert_time_zone("America/New_York")
    models = [db.fit_table({"when": form, "y": y}, "y", method="linear") for form in forms]
    means = [model.predict({"when": form}).mean for model in models for form in forms]
    assert_close(torch.stack(means), means[0].expand(16, -1))


def test_days_in_a_zone_keep_their_weekend_and_plain_dates_are_in_that_zone():
    days = pd.date_range("2024-03-01", periods=60)
    table = read_table({"day": days.tz_localize("Asia/Tokyo"), "y": np.sin(range(60))})
    encoding, _ = Encoding.learn(table, "y")
    inputs = encoding.inputs(table)
    assert inputs[:, -1].tolist() == (days.weekday >= 5).tolist()
    assert torch.equal(encoding.inputs(read_table({"day": days})), inputs)


def random_table(rng):
    rows = int(rng.integers(20, 70))
    start = datetime.datetime(2020, 1, 1)
    columns = {
        "dose": np.arange(rows).tolist(),
        "mass (kg)": (rng.lognormal(2, 2, rows)).round(int(rng.integers(1, 6))).tolist(),
        "rent": rng.integers(300, 3000, rows).tolist(),
        "ratio": rng.uniform(1, 9, rows).round(3).tolist(),
        "^share$": rng.random(rows).tolist(),
        "store_id": rng.integers(1, 4, rows).tolist(),
        "region": rng.choice(["EU", "AS", "NA"], rows).tolist(),
        "town": rng.choice(["Århus", "Bern, BE", 'The "Hague"'], rows).tolist(),
        "grade": rng.choice(["T", "F", "N"], rows).tolist(),
        "name": [f"person {i}" for i in rng.integers(0, rows // 3, rows)],
        "is new": (rng.random(rows) < 0.5).tolist(),
        "day": [start.date() + datetime.timedelta(int(d)) for d in rng.integers(0, 900, rows)],
        "moment": [
            start + datetime.timedelta(minutes=int(m)) for m in rng.integers(0, 10**5, rows)
        ],
    }
    chosen = rng.choice(list(columns), int(rng.integers(2, 8)), replace=False).tolist()
    gaps = {name: rng.random(rows) < rng.choice([0, 0.15]) for name in chosen}
    table = {
        n: [None if gap else c for c, gap in zip(columns[n], gaps[n], strict=True)] for n in chosen
    }
    return table | {"y": rng.normal(50, 9, rows).round(2).tolist()}


def as_workbook(columns, path):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        sheet = book.add_worksheet()
        for place, (name, cells) in enumerate(columns.items()):
            sheet.write_column(0, place, [name, *cells])
    return path


FORMS = {
    "pandas": lambda columns, path: pd.DataFrame(columns),
    "polars": lambda columns, path: pl.DataFrame(columns),
    "parquet": lambda columns, path: pl.DataFrame(columns).write_parquet(path) or path,
    "csv": lambda columns, path: pd.DataFrame(columns).to_csv(path, index=False) or path,
    "workbook": as_workbook,
}


@pytest.mark.parametrize("seed", range(10))
def test_one_table_gives_one_linear_model_in_every_form_and_order(seed, tmp_path):
    rng = np.random.default_rng(seed)
    table = random_table(rng)
    expected = db.fit_table(table, "y", method="linear").predict(table)
    for name, form in FORMS.items():
        rows = rng.permutation(len(table["y"]))
        columns = {n: [table[n][i] for i in rows] for n in rng.permutation(list(table)).tolist()}
        model = db.fit_table(source := form(columns, tmp_path / name), "y", method="linear")
        # The evidence is maximised to a tolerance, from float32 inputs summed in any order.
        for got, order in ((model.predict(table), slice(None)), (model.predict(source), rows)):
            assert_close(got.mean, expected.mean[order], rtol=0, atol=1e-3, msg=name)
            assert_close(got.std, expected.std[order], rtol=0, atol=1e-3, msg=name)


def test_categories_of_times_match_their_own_values():
    days = pd.to_datetime(["2024-01-01", "2024-02-01"] * 6)
    feature, codes = feature_of(pd.Categorical(days))
    for same in (days, days.strftime("%Y-%m-%d")):
        assert feature.read(read_table({"x": same})).tolist() == codes
