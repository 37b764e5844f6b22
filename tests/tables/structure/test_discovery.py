import numpy as np
import pandas as pd
import pytest
from structured_tables import shop_sales, visits

from dubito.errors import InputError
from dubito.tables.io.reading import read_table
from dubito.tables.preparation import prepare
from dubito.tables.roles import Roles


def prepared(frame, **roles):
    return prepare(read_table(frame), frame.columns[-1], Roles(**roles))


def found(frame, **roles):
    encoding = prepared(frame, **roles).encoding
    indices = encoding.design.time, encoding.design.group
    return tuple(None if index is None else encoding.names[index] for index in indices)


def as_classes(frame):
    target = frame.columns[-1]
    return frame.assign(**{target: frame[target] > frame[target].median()})


@pytest.mark.parametrize("form", [lambda frame: frame, as_classes])
def test_drift_and_groups_are_found_and_harmless_columns_are_not(form):
    seeds = range(10)
    assert sum(found(form(shop_sales(s, 200))) == ("date", None) for s in seeds) >= 9
    assert all(found(form(visits(s))) == (None, "patient") for s in seeds)
    harmless = [shop_sales(s, 200, drift=0) for s in seeds] + [visits(s, spread=0) for s in seeds]
    assert sum(found(form(frame)) != (None, None) for frame in harmless) <= 1


def test_a_number_is_a_time_only_under_a_heading_that_says_so():
    frame = shop_sales(0).assign(date=lambda f: np.arange(len(f)) // 3)
    for heading in ("time", "Day", "week_no", "fiscal_year"):
        assert found(frame.rename(columns={"date": heading}))[0] == heading
    for heading in ("dose", "reaction_time", "birth_year"):
        assert found(frame.rename(columns={"date": heading}))[0] is None
    assert found(frame.rename(columns={"date": "dose"}), time="dose")[0] == "dose"


def test_the_season_of_a_counted_time_is_found():
    rng, steps = np.random.default_rng(0), np.arange(1, 200)
    y = rng.normal(size=12)[steps % 12] + 0.3 * rng.normal(size=199)
    design = prepared(pd.DataFrame({"t": steps, "y": y})).encoding.design
    periods = {b.period for e in design.effects for b in e.bases if hasattr(b, "period")}
    assert {12} <= periods <= {4, 12, 24}


@pytest.mark.parametrize("are_names", [False, True])
def test_a_heading_does_not_make_names_of_numbers_whose_effect_is_a_line(are_names):
    rng = np.random.default_rng(0)
    school, effects = rng.integers(0, 19, 2000), 0.05 * np.arange(19)
    effects += are_names * rng.normal(size=19)
    frame = pd.DataFrame({"school": school, "y": effects[school] + rng.normal(size=2000)})
    assert any("taken as labels" in notice for notice in prepared(frame).notices) == are_names


def test_a_number_with_one_value_for_each_time_is_no_group():
    rng, month = np.random.default_rng(0), np.arange(3000) // 100
    adverts, shocks = rng.permutation(300)[:30], 0.5 * rng.normal(size=30)
    y = 0.1 * month + shocks[month] + rng.normal(size=3000)
    frame = pd.DataFrame({"month": month, "adverts": adverts[month], "y": y})
    assert found(frame, time="month") == ("month", None)
    assert not any("taken as labels" in notice for notice in prepared(frame, time="month").notices)


def test_whole_numbers_are_names_only_if_neighbours_differ():
    named = visits(0, name=lambda i: 7 * i + 13)
    assert found(named) == (None, "patient")
    assert "taken as labels" in prepared(named).notices[0]
    smooth = visits(0, spread=0, name=int)
    smooth = smooth.assign(y=smooth["y"] + 3 * np.sin(smooth["patient"] / 9))
    assert found(smooth.rename(columns={"patient": "tag"})) == (None, None)
    assert found(named.rename(columns={"patient": "tag"})) == (None, "tag")
    assert found(named, independent=True) == (None, None)


def test_groups_are_found_behind_a_curve_in_their_slopes_and_among_few_people():
    frame = visits(0, 40, 12, spread=0).rename(columns={"patient": "key"})
    effects, (a, b) = frame["age"], np.random.default_rng(1).normal(size=(2, len(frame)))
    noise, frame = 0.3 * (frame["y"] - frame["dose"]), frame[["key"]].assign(a=a, b=b)
    assert found(frame.assign(y=10 * a * b + effects + noise)) == (None, "key")
    assert found(frame.assign(y=a * effects + noise)) == (None, "key")
    few = visits(0, 10, 20, name=int)
    assert found(few.assign(patient=few["patient"].where(few.index > 0))) == (None, "patient")


def test_drift_is_found_within_one_year_in_a_slope_and_in_eight_digits():
    frame = shop_sales(0, 350, 1, drift=0).drop(columns="store")
    trend, digits = np.linspace(-1.5, 1.5, 350), frame["date"].dt.strftime("%Y%m%d").astype(int)
    assert found(frame.assign(sales=frame["sales"] + trend))[0] == "date"
    assert found(frame.assign(sales=frame["sales"] + trend * frame["price"]))[0] == "date"
    assert prepared(frame.assign(date=digits)).encoding.features[0].cycles == ("year", "week")


def test_labels_with_few_rows_get_no_seasons_of_their_own():
    frame = shop_sales(0, 800, 1)
    frame["store"] = [f"u{i}" for i in np.random.default_rng(0).permutation(800) // 4]
    assert [b.width for b in prepared(frame, group="store").encoding.layout.blocks] == [1]


def test_groups_that_come_and_go_are_no_drift():
    def staggered(seed):
        frame = visits(seed).sort_values("patient")
        return frame.assign(date=pd.date_range("2020-01-01", periods=len(frame)))[
            ["date", *frame.columns]
        ]

    assert [found(staggered(seed)) for seed in range(5)] == [(None, "patient")] * 5


def test_only_rows_with_continuous_values_are_copies():
    rng = np.random.default_rng(0)
    measured = pd.DataFrame(rng.normal(size=(100, 3)), columns=list("aby"))
    twice = prepared(pd.concat([measured, measured[:30]]))
    assert twice.repeats.tolist() == [2] * 30 + [1] * 70
    answers = pd.DataFrame(rng.integers(0, 3, (300, 3)), columns=list("aby"))
    assert len(prepared(answers).observed) == 300
    # An experiment repeats its doses, and the outcomes differ.
    trials = pd.concat([measured[["a", "b"]]] * 5).assign(y=rng.random(500) < 0.3)
    assert len((replicated := prepared(trials)).observed) == 500
    assert replicated.clusters.max() == 99


@pytest.mark.parametrize("jitter", [0, 0.05])
def test_visits_with_no_label_are_near_copies(jitter):
    rng, who = np.random.default_rng(0), np.arange(600) // 6
    x = rng.normal(size=(100, 4))[who] + jitter * rng.normal(size=(600, 4))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(e=rng.normal(size=600) * (not jitter))
    clusters = prepared(frame.assign(y=rng.normal(size=100)[who] + rng.normal(size=600))).clusters
    assert (clusters.reshape(100, 6) == clusters[::6, None]).all()
    assert clusters.max() > 85
    apart = pd.DataFrame(rng.normal(size=(600, 4)), columns=list("abcy"))
    assert prepared(apart).clusters is None


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"time": "store"}, "holds labels"),
        ({"time": "sales"}, "is the target"),
        ({"time": "dat"}, 'Did you mean "date"'),
        ({"group": "store"}, "3 different values"),
        ({"group": "price"}, "most of its values differ"),
        ({"time": "date", "group": "date"}, "is the time"),
        ({"time": "date", "drop": "date"}, "is dropped"),
        ({"time": "date", "independent": True}, "contradict"),
        ({"group": ["store"]}, "one column"),
    ],
)
def test_a_column_that_cannot_have_its_role_is_refused(roles, message):
    with pytest.raises(InputError, match=message):
        prepared(shop_sales(0, 30), **roles)
