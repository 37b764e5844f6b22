"""Reading tables and encoding their columns."""

import gzip
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dubito as db
from dubito.tables import cells
from dubito.tables.encoding import Encoding
from dubito.tables.features import CategoryFeature, NumberFeature
from dubito.tables.reading import read_table

CLEAN = "size,town,price\n" + "".join(
    f"{'' if i == 3 else i + 0.5},{['Århus', 'Bern', ''][i % 3]},{10 * i}\n" for i in range(12)
)


@pytest.fixture
def table_of(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv")

    return read


def learned(table, target="price", task=None, drop=()):
    return Encoding.learn(read_table(table), target, task, drop)


def test_columns_and_gaps(table_of):
    table = table_of(CLEAN)
    encoding, notices = learned(table)
    size, town = encoding.features
    assert (size.median, size.has_gaps, town.categories, notices) == (
        6.5,
        True,
        ["", "bern", "århus"],
        [],
    )
    assert encoding.outcome.min_sd == pytest.approx(10 / math.sqrt(12))
    inputs, unfamiliar = encoding.inputs(table)
    assert inputs[3].tolist() == pytest.approx([(6.5 - size.mean) / size.sd, 1, 0, 0, 1])
    assert not unfamiliar.any()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("Bern", '"BERN"', 1),
        CLEAN.replace(",,", ",NA,").replace("\n,", "\nNaN,"),
        CLEAN.replace("\n", ",\n"),
        "\n" + CLEAN.replace("\n", "\n\n", 2) + ",,\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
    ids=lambda _: "",
)
def test_a_file_saved_another_way_reads_the_same(table_of, content):
    clean, other = table_of(CLEAN), table_of(content)
    encoding, _ = learned(other)
    assert encoding == learned(clean)[0]
    assert torch.equal(encoding.inputs(other)[0], encoding.inputs(clean)[0])


def test_frames_read_like_the_file(table_of, tmp_path):
    expected = learned(table_of(CLEAN))
    frame = pl.read_csv(tmp_path / "t.csv")
    for source in (frame, frame.to_dict(as_series=False), pd.read_csv(tmp_path / "t.csv")):
        assert learned(source) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("size,price\n", "no rows"),
        ("size,price\n1,2\n3,5\n4,7\n", "at least 8"),
        (CLEAN.replace("price", "prize"), 'no column "price". Did you mean "prize"'),
        (CLEAN.replace("town", "size"), '2 columns named "size"'),
        (CLEAN.replace("4.5", "inf"), 'line 6, column "size": "inf" is not a finite number'),
        (CLEAN.replace(",40", ",1e999"), 'line 6, column "price": "1e999" is not a finite'),
        (CLEAN.replace(",40", ",1e200"), "too large"),
        (CLEAN.replace(",40", ",12..5"), 'line 6, column "price": "12..5" is not a number'),
        (CLEAN.replace("4.5", "four").replace("Bern", '"Be\nrn"', 1), 'line 7, column "size"'),
        (CLEAN.replace(",", ";").replace(".", ","), '"0,5" is not a number. Write it plainly'),
        (CLEAN.replace(",40", ",40,1"), "line 6: 4 cells"),
        (CLEAN.replace(",40", ""), "line 6: 2 cells"),
        (CLEAN.replace(",100", ',"100'), "quote"),
        ("Report,,\n" + CLEAN, "If line 2 has the headings"),
        ("# exported today\n" + CLEAN, "line 2: 3 cells, but the heading line has 1"),
        (CLEAN.replace("Bern", '"Bern', 2), "line 3.*quote"),
        (CLEAN.replace(",110", ',"110'), "line 13.*quote"),
        (
            "size,price\n" + "1,5\n2,6\n3,7\n" * 4 + "#DIV/0!,8\n",
            '"#DIV/0!" is not a number.*--drop',
        ),
        (b"PK\x03\x04rest", "Excel"),
        (b"\x1f\x8bnot really", "cannot be read"),
        (bytes(range(256)), "not a text file"),
        ("size,price\n" + "1,2\n" * 9, "same value in every row"),
        ("size,price\n" + "1,\n" * 9, '"price" is empty'),
        ("size,price\n" + "".join(f"1,{i}\n" for i in range(9)), "no column to predict"),
        ("size,price\n" + "".join(f"{i},id{i}\n" for i in range(9)), "9 different labels"),
    ],
    ids=lambda _: "",
)
def test_a_bad_file_is_refused_by_its_cause(table_of, content, message):
    with pytest.raises(db.InputError, match=message):
        learned(table_of(content))


@pytest.mark.parametrize(
    ("values", "task", "classes", "notice"),
    [
        (["no", "Yes", " yes", "none"], None, ["no", "none", "Yes"], False),
        (["true", "false"], None, ["false", "true"], False),
        (["1", "0", "1.0"], None, ["0", "1"], False),
        (["1", "0", "-"], None, ["0", "1"], False),
        (["1", "0"], "regression", None, True),
        (["10", "9", "2"], None, None, True),
        (["10", "9", "2"], "classification", ["2", "9", "10"], False),
    ],
)
def test_which_targets_are_classes(values, task, classes, notice):
    encoding, notices = learned({"x": range(24), "price": values * (24 // len(values))}, task=task)
    assert getattr(encoding.outcome, "classes", None) == classes
    assert any("--task" in text for text in notices) == (notice and task is None)


def test_useless_columns_are_set_aside_with_a_notice():
    columns = {
        "x": range(60),
        "one": [1] * 60,
        "name": [f"1.2.{1950 + i}" for i in range(60)],
        "z": range(60),
    }
    encoding, notices = learned(
        columns | {"rooms": ["1", "2", "3+"] * 20, "price": range(60)}, drop=["z"]
    )
    assert [(type(f), f.name) for f in encoding.features] == [
        (NumberFeature, "x"),
        (CategoryFeature, "rooms"),
    ]
    assert [notice.split('"')[1] for notice in notices] == ["one", "name", "rooms"]


@pytest.mark.parametrize(
    ("columns", "notice"),
    [
        ({"x": ["12 kg", "3 kg"] * 6}, '"12 kg" is not a plain number'),
        ({"x": ["AA", "Aa", "b"] * 4}, '"AA" and "Aa" count as one label'),
        ({"39": range(12), "price": ["a", "b"] * 6}, "add a line of headings"),
    ],
)
def test_a_doubtful_reading_gets_a_notice(columns, notice):
    assert notice in " ".join(learned({"price": range(12)} | columns)[1])


@pytest.mark.parametrize("content", ["x,y\n1,\n,\n\n2,\n,\n", "x\n1\n\n2\n\n"])
def test_a_row_of_missing_cells_keeps_its_place(table_of, content):
    assert table_of(content).column("x").to_list() == ["1", "", "2"]


def test_new_rows_are_matched_by_name_and_marked_when_unfamiliar(table_of):
    encoding, _ = learned(table_of(CLEAN))
    inputs, unfamiliar = encoding.inputs(
        table_of("Town,other,size\nBern,a,2\nOslo,b,2\nBern,c,1e99\n")
    )
    assert unfamiliar.tolist() == [False, True, True]
    assert inputs[:, 2:].tolist() == [[0, 1, 0], [0, 0, 0], [0, 1, 0]]
    assert inputs.isfinite().all()


@given(
    st.lists(st.none() | st.floats(-1e100, 1e100), min_size=1),
    st.sampled_from(["{!r}", " {:+.17e} "]),
)
def test_numbers_are_read_exactly(values, form):
    table = read_table({"x": ["" if value is None else form.format(value) for value in values]})
    np.testing.assert_array_equal(cells.numbers(table, "x"), np.array(values, dtype=float))


def test_spellings_of_a_label_share_one_key():
    spellings = pl.Series(["Yes", " yes. ", "ＹＥＳ", "U.S.", "1.0", "."])
    assert cells.labels(spellings).to_list() == ["yes", "yes", "yes", "u.s.", "1", "."]
