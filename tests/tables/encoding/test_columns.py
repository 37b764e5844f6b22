"""What becomes of a table's columns."""

import datetime
import json
import math

import numpy as np
import polars as pl
import pytest

import dubito as db
from dubito.storage import codec
from dubito.tables import checks
from dubito.tables.encoding.features import CategoryFeature, NumberFeature
from dubito.tables.encoding.schema import Encoding
from dubito.tables.io.reading import read_table
from dubito.tables.parsing import labels
from dubito.tables.preparation import prepare
from dubito.tables.roles import Roles

SMALL = {
    "size": [None if i == 3 else i + 0.5 for i in range(12)],
    "town": ["Århus", "Bern", ""] * 4,
    "price": range(0, 120, 10),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def learned(columns, target="price", **options):
    encoding, notices = Encoding.learn(table := read_table(columns), target, **options)
    return encoding.familiar_with(encoding.values(encoding.labelled(table))), notices


def encoded(encoding, columns):
    return encoding.inputs(table := read_table(columns)), encoding.unfamiliar(table)


def test_columns_and_gaps():
    encoding, notices = learned(SMALL)
    size, town = encoding.features
    assert (size.scale.median, town.categories, notices) == (6.5, ("", "bern", "århus"), [])
    assert encoding.outcome.min_sd == pytest.approx(10 / math.sqrt(12))
    inputs, unfamiliar = encoded(encoding, SMALL)
    assert inputs[3].tolist() == pytest.approx(
        [(6.5 - size.scale.mean) / size.scale.sd, 1, 0, 0, 1]
    )
    assert not unfamiliar.any()
    assert codec.decode(json.loads(json.dumps(codec.encode(encoding, {}))), {}) == encoding


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["no", "Yes", " yes", "none"], None, ("no", "none", "Yes")),
        (["true", "false", "Y", "0"], None, ("false", "true")),
        (["1", "0", "1.0"], None, ("0", "1")),
        (["1", "0", "-"], None, ("0", "1")),
        (["1", "0"], "regression", None),
        (["10", "9", "2"], None, None),
        (["10", "9", "2"], "classification", ("2", "9", "10")),
    ],
)
def test_which_targets_are_classes(values, task, classes):
    columns = {"x": range(24), "price": values * (24 // len(values))}
    prepared = prepare(read_table(columns), "price", Roles(task=task))
    assert getattr(prepared.encoding.outcome, "classes", None) == classes
    is_doubtful = any("--task classification" in text for text in prepared.notices)
    assert is_doubtful == (classes is None and task is None)


def test_useless_columns_are_set_aside_with_a_notice(rng):
    columns = {
        "day": range(60),
        "No.": range(1, 61),
        "CustomerID": rng.permutation(10_000)[:60],
        "store_id": [7, 8, 9] * 20,
        "postal": ["01234", "99999"] * 30,
        "one": [1] * 60,
        "name": [f"Ms {i}" for i in range(60)],
        "remark": [f"this is what row {i} has to say" for i in range(60)],
        "rooms": ["1", "2", "3+"] * 20,
        "z": range(60),
        "price": range(60),
    }
    encoding, notices = learned(columns, drop=["z"])
    assert [(type(f), f.name) for f in encoding.features] == [
        (NumberFeature, "day"),
        *((CategoryFeature, name) for name in ("store_id", "postal", "rooms")),
    ]
    assert [text.split('"')[1] for text in notices] == [
        "No.",
        "CustomerID",
        "one",
        "name",
        "remark",
        "rooms",
    ]
    assert len(learned(columns, keep=["No.", "CustomerID"], drop=["z"])[0].features) == 6


@pytest.mark.parametrize(
    ("column", "notice"),
    [
        (["12 kg", "3 g", "1 t"] * 4, '"12 kg" is no number'),
        (["Bern", "BERN", "Oslo"] * 4, "count as one"),
        (["AA", "Aa", "b"] * 4, "are different labels"),
        (["EU", "NA", "AS"] * 4, '"NA" is a label'),
    ],
)
def test_a_doubtful_reading_gets_a_notice(column, notice):
    assert notice in " ".join(learned({"price": range(12), "x": column})[1])


def test_dates_give_the_time_the_season_the_weekend_and_the_hour():
    start = datetime.datetime(2023, 1, 2)  # A Monday.
    moments = [start + datetime.timedelta(hours=31 * i) for i in range(400)]
    table = read_table({"when": moments, "price": range(400)})
    encoding, _ = Encoding.learn(table, "price")
    time, *_, weekend, sine, _ = encoding.inputs(table).T
    assert encoding.features[0].cycles == ("year", "week", "day")
    assert (time.diff() > 0).all()
    assert weekend.tolist() == [moment.weekday() >= 5 for moment in moments]
    assert sine.tolist() == pytest.approx(
        [math.sin(m.hour * math.pi / 12) for m in moments], abs=1e-5
    )


def test_one_huge_value_does_not_squash_the_others(rng):
    table = read_table({"x": [*rng.normal(size=199), 1e9], "price": range(200)})
    inputs = Encoding.learn(table, "price")[0].inputs(table)
    assert inputs[:-1].std() > 0.2
    assert inputs.max() < 6


def test_only_values_that_stand_out_become_landmarks(rng):
    x = rng.integers(0, 100, 5000)
    y = np.sin(x / 15) + 2 * (x == 42) + 0.3 * rng.normal(size=5000)
    encoding, _ = learned({"x": x, "other": rng.permutation(x), "price": y})
    assert 42 in encoding.features[0].point_masses
    assert set(encoding.features[0].point_masses) <= set(range(39, 46))
    assert encoding.features[1].point_masses == ()


def test_new_rows_are_matched_by_name_and_marked_when_unfamiliar():
    new = {"Town": ["Bern", "Oslo", "Bern"], "other": list("abc"), "size": [2, 2, 1e99]}
    inputs, unfamiliar = encoded(learned(SMALL)[0], new)
    assert unfamiliar.tolist() == [False, True, True]
    assert inputs[:, 2:].tolist() == [[0, 1, 0], [0, 0, 0], [0, 1, 0]]
    assert inputs.isfinite().all()


def test_a_strange_combination_of_usual_values_is_unfamiliar(rng):
    def people(count):
        height = rng.normal(size=count)
        return {"height": height, "weight": height + 0.2 * rng.normal(size=count)}

    encoding, _ = learned(people(500) | {"price": rng.normal(size=500)})
    assert encoding.unfamiliar(read_table(people(2000))).double().mean() < 0.01
    assert encoding.unfamiliar(read_table({"height": [1.5], "weight": [-1.5]})).item()


def test_spellings_of_a_label_share_one_key():
    spellings = pl.Series(["Yes", " yes. ", "ＹＥＳ", "U.S.", "1.0", ".", "O’Neil", "O'Neil"])
    assert labels.keys(spellings).to_list() == ["yes"] * 3 + ["u.s.", "1", ".", "o'neil", "o'neil"]
    assert labels.keys(pl.Series(["01234", "1234"])).n_unique() == 1


@pytest.mark.parametrize("kind", ["number", "class"])
@pytest.mark.parametrize("leak", ["tax", "band", "gap", None])
def test_a_column_that_gives_the_target_away_draws_a_warning(rng, kind, leak):
    x = rng.normal(size=400)
    y = x + 0.3 * rng.normal(size=400)
    y = y > 0 if kind == "class" else np.round(y) if leak == "band" else y
    columns = {"x": x, "town": rng.choice(list("abc"), 400), "price": y}
    given = {
        "tax": np.exp(y * 1.0),
        "band": [f"b{v + 0}" for v in y],
        "gap": np.where(y, x, np.nan),
    }
    if leak == "gap" and kind == "number":
        leak = None
    table = read_table(columns | ({leak: given[leak]} if leak else {}))
    encoding, _ = Encoding.learn(table, "price")
    leak_checks = checks.leaks(encoding, encoding.values(table), encoding.outcome.targets(table))
    assert [check.advice.split('"')[1] for check in leak_checks] == [leak] * bool(leak)


def test_only_skewed_targets_are_bent(rng):
    def transform(values):
        return learned({"x": rng.normal(size=500), "price": values})[0].outcome.transform

    assert transform(rng.normal(size=500)) is transform(rng.uniform(size=500)) is None
    assert transform(rng.lognormal(5, 1.5, 500)).centre == 0
    assert transform(100 + rng.standard_cauchy(500) - 200 * (np.arange(500) == 0)).centre != 0


def groups_of(column, effects=None):
    """Return the spellings that share each of the network's encodings."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(column * 12).tolist()
    price = rng.normal(size=len(cells)) + [(effects or {}).get(cell, 0) for cell in cells]
    encoding, _ = learned({"x": cells, "price": price})
    inputs = encoding.inputs(read_table({"x": column})).tolist()
    return [
        [c for c, row in zip(column, inputs, strict=True) if row == first]
        for i, first in enumerate(inputs)
        if first not in inputs[:i]
    ]


@pytest.mark.parametrize(
    "groups",
    [
        [["T"], ["F"], ["N"]],
        [["SI"], ["NO"], ["JA"]],
        [["AA"], ["Aa"], ["aa"]],
        [["AaBb"], ["AABB"], ["aabb"]],
        [["mW"], ["MW"], ["kW"]],
        [["07"], ["7"], ["x"], ["y"]],
        [["x²"], ["x2"]],
        [["EU"], ["AS"], ["NA"], ["", "n/a"]],
        [["Na"], ["K"], ["Ca"], ["", "NA"]],
        [["red"], ["green"], ["", "NA"]],
        [["Yes", "Y", "true"], ["no", "N"], ["unknown"]],
        [["m", "M"], ["f", "F"]],
        [["McDonald", "MCDONALD", "mcdonald"], ["Smith"]],
    ],
    ids=str,
)
def test_spellings_are_one_label_only_where_they_mean_the_same(groups):
    assert groups_of([cell for group in groups for cell in group]) == groups


def test_spellings_whose_targets_differ_are_two_labels():
    column = ["polish", "Polish", "wax"]
    assert len(groups_of(column)) == 2
    assert len(groups_of(column, {"Polish": 4})) == 3


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (["EU", "AS", "NA"] * 8, ("NA", "AS", "EU")),
        (["EU", "AS"] * 11 + ["NA", ""], ("NA", "AS", "EU")),
        (["APAC", "EMEA", "NA"] * 8, ("NA", "APAC", "EMEA")),
        (["male", "female"] * 11 + ["NA"] * 2, ("female", "male")),
        (["yes", "no", "NA"] * 8, ("no", "yes")),
        (["yes", "no", "unknown", "Y"] * 6, ("no", "unknown", "yes")),
        (["1", "0", "unknown"] * 8, ("0", "1", "unknown")),
        (["NA", "EU"] * 12, ("EU", "NA")),
        (["AA", "Aa", "aa"] * 8, ("AA", "Aa", "aa")),
    ],
)
def test_which_words_are_classes(values, classes):
    table = read_table({"x": range(24), "price": values})
    outcome = Encoding.learn(table, "price")[0].outcome
    assert sorted(outcome.classes) == sorted(classes)
    assert outcome.present(table).tolist() == [cell in (*classes, "Y") for cell in values]


def test_na_is_a_gap_among_codes_if_it_is_one_among_numbers():
    columns = {"x": ["NA", *map(str, range(23))], "price": ["NY", "CA", "NA"] * 8}
    assert learned(columns)[0].outcome.classes == ("CA", "NY")


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    ("heading", "step", "is_used"),
    [
        ("dose", 1, True),
        ("index", 7, True),
        ("index", 1, False),
        ("Sr. No", 1, False),
        ("", 7, False),
        ("Unnamed: 0", 7, False),
    ],
)
def test_a_counter_is_known_by_its_heading_in_any_order(rng, heading, step, is_used, is_shuffled):
    values = step * (rng.permutation(30) if is_shuffled else np.arange(30))
    encoding, _ = learned({heading: values, "z": rng.normal(size=30), "price": rng.normal(size=30)})
    assert [type(f) for f in encoding.features] == [NumberFeature] * (1 + is_used)


def test_an_odd_combination_is_unfamiliar_in_the_unit_range_too(rng):
    first = np.r_[0, 1, rng.random(200)]
    columns = {"a": first, "b": np.clip(first + 0.01 * rng.normal(size=202), 0, 1)}
    encoding, _ = learned(columns | {"price": rng.normal(size=202)})
    assert encoding.unfamiliar(read_table({"a": [0.1, 0.5], "b": [0.9, 0.5]})).tolist() == [
        True,
        False,
    ]


def test_a_column_does_not_stand_in_for_one_that_is_named_alike(rng):
    encoding, _ = learned({name: rng.normal(size=12) for name in ("x2", "x²", "price")})
    with pytest.raises(db.InputError, match='no column "x²"'):
        encoding.matched(read_table({"x2": [1.0]}))
