"""Files as people save them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import resource
import sys
import warnings
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import dubito as db
from dubito.tables import limits
from dubito.tables.encoding.schema import Encoding
from dubito.tables.io import columnar, reading
from dubito.tables.io.reading import read_table
from dubito.tables.parsing import numbers
from dubito.tables.table import ReadOptions

HEADINGS = ["size", "town", "sold", "lift", "price"]
ROWS = [
    [
        None if i == 3 else i * 7 % 24 + 0.25,
        ["Århus", "Bern", None][i % 3],
        datetime.date(2022, 1, 1) + datetime.timedelta(23 * i),
        i % 5 < 2,
        900 * (i * 5 % 24) + 0.5,
    ]
    for i in range(24)
]


def text(headings=HEADINGS, separator=",", above=(), below=(), gap="", **writers):
    """The table, with a function for how each named column is written."""
    out = io.StringIO()
    rows = [
        [
            gap if v is None else writers.get(name, str)(v)
            for name, v in zip(HEADINGS, row, strict=True)
        ]
        for row in ROWS
    ]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(
        [*above, *[headings] * bool(headings), *rows, *below]
    )
    return out.getvalue()


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def workbook(rows, top=0, cover=False):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy"}) as book:
        if cover:
            book.add_worksheet("About").write(0, 0, "price")
        sheet = book.add_worksheet("Data")
        for index, row in enumerate(rows):
            sheet.write_row(top + index, top, row)
    return file.getvalue()


def parquet():
    file = io.BytesIO()
    pl.DataFrame(ROWS, HEADINGS, orient="row").write_parquet(file)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


CLEAN = text()
RECORDS = [dict(zip(HEADINGS, row, strict=True)) for row in ROWS]
SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("Bern", '"BERN"', 1).replace("True", "TRUE"),
    "headings in capitals": text([h.upper() + " " for h in HEADINGS]),
    "NA": text(gap="NA"),
    "question marks": text(gap=" ?"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n", 2) + ",,,,\n",
    "declared separator": "sep=;\n" + text(separator=";"),
    "decimal commas": text(separator=";", size=german, price=german),
    "quoted decimal commas": text(size=german, price=german),
    "euros": text(separator=";", size=german, price=lambda v: german(v) + "\xa0€"),
    "dollars": text(price=lambda v: f"${v:,.2f}"),
    "francs": text(price=lambda v: f"CHF {v:,}".replace(",", "’")),
    "percent": text(size=lambda v: f"{v}%"),
    "units": text(size=lambda v: f"{v} m²"),
    "american dates": text(sold=lambda d: f"{d.month}/{d.day}/{d.year}"),
    "dotted dates": text(sold=lambda d: f"{d:%d.%m.%y}"),
    "named months": text(sold=lambda d: f"{d:%A, %B %d, %Y}"),
    "compact dates": text(sold=lambda d: f"{d:%Y%m%d}"),
    "json with a comment": "// sales\n"
    + "\n".join(json.dumps(row, default=str) for row in RECORDS),
    "day numbers": text(
        [h.replace("sold", "date") for h in HEADINGS], sold=lambda d: d.toordinal() - 693_594
    ),
    "midnights": text(sold=lambda d: f"{d}T00:00:00Z"),
    "ctime": text(sold=lambda d: d.ctime()),
    "eastern digits": text(
        price=lambda v: str(v).translate(str.maketrans("0123456789.", "٠١٢٣٤٥٦٧٨٩٫"))
    ),
    "note beside": CLEAN.replace("\n", ",,,\n").replace("4500.5,,,", "4500.5,,checked,12"),
    "summary rows": text(below=[["Mean", "", "", "", "10350.5"], ["Std", "", "", "", "6363.9"]]),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped({"sales/t.csv": CLEAN, "__MACOSX/._t.csv": "junk"}),
    "gzipped parquet": gzip.compress(parquet(), mtime=0),
    "feather": pl.DataFrame(ROWS, HEADINGS, orient="row")
    .write_ipc(None, compression="zstd")
    .getvalue(),
    "wrapped json": json.dumps({"count": 24, "rows": RECORDS}, default=str),
    "wrapped and indented json": json.dumps({"rows": RECORDS}, default=str, indent=1),
    "yes and no": text(lift=lambda v: "yes" if v else "No"),
    "ones and zeros": text(lift=int),
    "title": text(above=[["Sales, by price", "", "", "", ""], []]),
    "comments": "# exported today\n# price\n" + CLEAN,
    "export details": text(above=[["Exported", "2024-01-01"], ["Target", "price"]]),
    "groups": text(above=[["Flat", "", "Sale", "", ""]]),
    "units row": text(above=[HEADINGS], headings=["", "", "", "", "EUR"]),
    "total": text(below=[["Total", "", "", "", "248412"]]),
    "source": text(below=[[], ["Source: the land registry"]]),
    "repeated headings": CLEAN.replace("\n7.25", "\n" + ",".join(HEADINGS) + "\n7.25"),
    "fence": f"```csv\n{CLEAN}```\n",
    "index": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
    "row names": "".join(f"{i}," * bool(i) + row for i, row in enumerate(CLEAN.splitlines(True))),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": text(separator="\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "json lines": "\n".join(json.dumps(row, default=str) for row in RECORDS),
    "json array": json.dumps(RECORDS, default=str, indent=1),
    "parquet": parquet(),
    "excel": workbook([HEADINGS, *ROWS]),
    "excel report": workbook(
        [["Sales"], [], HEADINGS, *ROWS, ["Total", None, None, None, 1]], top=2, cover=True
    ),
}


@pytest.fixture
def table_of(tmp_path):
    def read(content, wanted=("price",), **flags):
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t", wanted, ReadOptions(**flags))

    return read


def tensors(table, target="price", encoding=None):
    encoding = encoding or Encoding.learn(table, target)[0]
    table = encoding.labelled(encoding.matched(table))
    return encoding.inputs(table), encoding.outcome.targets(table)


@pytest.mark.parametrize("name", SAME)
def test_a_file_saved_another_way_gives_the_same_numbers(table_of, name):
    clean, other = table_of(CLEAN), table_of(SAME[name])
    expected = tensors(clean)
    assert expected[0].shape == (24, 2 + 3 + 6 + 1)
    assert_close(tensors(other), expected, rtol=0, atol=0)
    if name not in ("units", "day numbers"):  # These say what the training table did not.
        encoding = Encoding.learn(clean, "price")[0]
        other = table_of(SAME[name], encoding.names)
        assert_close(tensors(other, encoding=encoding), expected, rtol=0, atol=0)


def test_frames_and_standard_input_read_like_the_file(table_of, monkeypatch):
    expected, frame = tensors(table_of(CLEAN)), pl.DataFrame(ROWS, HEADINGS, orient="row")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAME["gzip"])))
    typed = pd.read_csv(io.StringIO(CLEAN), parse_dates=["sold"], dtype={"town": "category"})
    for source in (frame, frame.to_dict(as_series=False), typed, typed.convert_dtypes(), "-"):
        assert_close(tensors(read_table(source)), expected, rtol=0, atol=0)


def test_a_file_without_headings_goes_by_number(table_of):
    table = table_of(text(headings=None), ["5"])
    encoding, _ = Encoding.learn(table, "5")
    assert_close(tensors(table, "5"), tensors(table_of(CLEAN)), rtol=0, atol=0)
    first = encoding.matched(table_of("0.25,Århus,2022-01-01,True\n", encoding.names))
    assert torch.equal(encoding.inputs(first), encoding.inputs(table)[:1])


def test_pieces_make_the_same_table(table_of, monkeypatch):
    content = text(
        below=[*(["1", "Bern", "2024-01-01", "1", i] for i in range(700)), ["Total", *"1234"]]
    )
    whole = table_of(content)
    monkeypatch.setattr(reading, "_PIECE", 1)
    cut = table_of(content)
    assert cut.cells.equals(whole.cells)
    assert (len(cut), cut.lines[-1], cut.notices) == (724, 725, whole.notices)


def test_a_workbook_keeps_all_digits_and_leading_zeros(table_of):
    table = table_of(workbook([["a", "price"], ["007", 1.2345678901234e-12], ["x", 0.1]]))
    assert table.cells.rows() == [("007", "1.2345678901234e-12"), ("x", "0.1")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("size,price\n", "no rows"),
        ("size,price\n1,2\n3,5\n4,7\n", "at least 8"),
        (CLEAN.replace("price", "prize"), 'no column "price". Did you mean "prize"'),
        (text(headings=None), "no headings, so its columns are 1 to 5"),
        (CLEAN.replace("town", "size"), '2 columns named "size"'),
        (CLEAN.replace("\n4.25", "\ninf"), 'line 6, column "size": "inf" is not a finite number'),
        (CLEAN.replace(",18000.5", ",1e200"), "too large"),
        (CLEAN.replace(",18000.5", ",12..5"), 'line 6, column "price": "12..5" is not a number'),
        (CLEAN.replace(",18000.5", ',"18000,5"'), 'line 6.*does not fit the decimal mark "."'),
        (text(price=lambda v: f"${v}").replace("$18000", "€18000"), 'line 6.*is not in "\\$"'),
        (text(size=lambda v: f"{v}%").replace("\n4.25%", "\n0.0425"), 'line 6.*by "%"'),
        (CLEAN.replace("\n4.25", "\nfour").replace("Bern", '"Be\nrn"', 1), 'line 7, column "size"'),
        (CLEAN.replace("2022-04-03", "2022-02-30"), "line 6.*is not a date"),
        (CLEAN.replace(",18000.5", ",18000.5,1"), "line 6: 6 cells"),
        (CLEAN.replace(",18000.5", ""), "line 6: 4 cells"),
        (CLEAN[:-16], "line 25: 3 cells"),
        (CLEAN.replace("Bern", '"Bern', 2), "line 3.*quote"),
        (CLEAN.replace("\n4.25", "\nabout 4"), '"about 4" is not a number.*--drop'),
        (CLEAN.replace(",18000.5", ",$1.8M"), r'"\$1.8M" differs'),
        (CLEAN.replace("\n4.25", '\n"4.25').replace("\n8.25", '\n8.25"'), "line 6.*whole rows"),
        (text(below=[["", "", "", "", "248412"]]), "line 26.*row of totals"),
        ("size;price\n" + "".join(f"{i}.125;{i}\n0;1\n" for i in range(1, 9)), "--decimal"),
        (text(sold=lambda d: f"{d:%y-%m-%d}"), "start or end with its year"),
        ('{"price": 1}\n{"price": \n', "line 2 is not valid JSON"),
        (b"PK\x03\x04rest", "no workbook"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), 'zip file of 2 files \\("a.csv", "b.csv"'),
        (gzip.compress(gzip.compress(b"a,b")), "packed twice"),
        (b"<stata_dta><header>", "Stata format"),
        (b"$FL2@(#) IBM", "SPSS format"),
        (pd.DataFrame(ROWS, columns=HEADINGS).to_json(date_format="iso"), "JSON by columns"),
        ('{"price": 1, "a.b": 2, "a": {"b": 3}}', 'both come to "a.b"'),
        (
            CLEAN.replace("Bern", '"', 1)
            .replace("17.25,,", '17.25,",')
            .replace("14.25,,", '14.25,",'),
            "line 3.*whole rows",
        ),
        (text(size=lambda v: f"<{v}" if v < 6 else v), 'line 2, column "size": "<0.25" is not'),
        (text(size=lambda v: f"{v:.0f}+" if v > 17 else int(v)), '"18\\+" is not a number'),
        (text(sold=lambda d: "open" if d.month < 4 else d), 'line 2, column "sold": "open" is not'),
        (text(size=lambda v: f"{v} {'mM'[v > 20]}W"), 'is not in "mW"'),
        (CLEAN.replace("\n4.25", "\n10²"), '"10²" is not a number'),
        (CLEAN.replace("\n4.25", "\n1½"), '"1½" is not a number'),
        (text(sold=lambda d: f"{d} 10:00 IST"), "unclear time zone"),
        (b"PAR1 and so on", "as Parquet"),
        (b"\x1f\x8bnot really", "cannot be read"),
        (bytes(range(128)), "not a text file"),
        ("size,price\n、,1\n".encode("shift_jis"), "--encoding"),
        ("size,price\n" + "1,2\n" * 9, "same value in every row"),
        ("size,price\n" + "1,\n" * 9, '"price" is empty'),
        ("size,price\n" + "".join(f"1,{i}\n" for i in range(9)), "no column to predict"),
        ("size,price\n" + "".join(f"{i},id{i}\n" for i in range(9)), "9 different labels"),
    ],
    ids=lambda _: "",
)
def test_a_bad_file_is_refused_by_its_cause(table_of, content, message):
    with pytest.raises(db.InputError, match=message):
        Encoding.learn(table_of(content), "price")


def test_what_is_ambiguous_names_its_flag_and_is_remembered(table_of):
    content = "size;sold;price\n" + "".join(
        f"{i},{i}25;0{i}/02/2024;{i % 4}\n" for i in range(1, 10)
    )
    with pytest.raises(db.InputError, match=r'line 2, column "size": "1,125".*--decimal'):
        Encoding.learn(table_of(content), "price")
    with pytest.raises(db.InputError, match=r'line 2, column "sold".*--dates day-first'):
        Encoding.learn(table_of(content, decimal=","), "price")
    encoding, _ = Encoding.learn(table_of(content, decimal=",", dates="month-first"), "price")
    size, sold = (feature.read(table_of(content)) for feature in encoding.features)
    assert (size[0], sold[1] - sold[0]) == (1.125, 31)


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ("decimal commas", '{"size": 12.125}', 12.125),
        ("decimal commas", "size,x\n12.125,1", 12.125),
        ("decimal commas", workbook([["size", "x"], [12.125, 1]]), 12.125),
        ("crlf", "size;x\n12,125;1", 12.125),
        ("crlf", "size,x\n$ -,1", 0),
        ("crlf", "size,x\n#DIV/0!,1", np.nan),
    ],
    ids=lambda _: "",
)
def test_a_new_number_is_read_on_the_training_tables_scale(table_of, training, new, expected):
    size = Encoding.learn(table_of(SAME[training]), "price")[0].features[0]
    np.testing.assert_equal(size.read(table_of(new, ["size"])), [expected])
    with pytest.raises(db.InputError, match="has a unit"):
        size.read(table_of("size,x\n$5k,1", ["size"]))


def test_a_percentage_does_not_depend_on_the_rows_beside_it(table_of):
    size = Encoding.learn(table_of(text(size=lambda v: v / 24)), "price")[0].features[0]
    assert size.read(table_of("size,x\n1%,1", ["size"])) == 0.01


@pytest.mark.parametrize("last", ["Average,4,1", "Mean Girls,4,1", "New York,,"])
def test_a_last_row_that_may_be_data_is_kept(table_of, last):
    assert len(table_of(f"a,b,price\nGood,3,1\n{last}\n")) == 2


def test_a_share_is_not_taken_for_a_percentage(table_of):
    encoding, _ = Encoding.learn(table_of(SAME["percent"]), "price")
    with pytest.raises(db.InputError, match="share or a percentage"):
        encoding.inputs(table_of(text(size=lambda v: v / 100)))


@pytest.mark.parametrize("content", ["x,y\n1,\n,\n\n2,\n,\n", "x\n1\n\n2\n\n"])
def test_a_row_of_missing_cells_keeps_its_place(table_of, content):
    assert table_of(content, ["x"]).column("x").to_list() == ["1", "", "2"]


def test_what_is_too_large_is_refused(table_of, monkeypatch):
    with pytest.raises(db.InputError, match="unpacks to over"):
        table_of(gzip.compress(b"1,2\n" * 2**25))
    with pytest.raises(db.InputError, match="a line of more than"):
        table_of(b"1" * (limits.MAX_LINE + 2**21))
    with pytest.raises(db.InputError, match="20,000 columns"):
        table_of(",".join(f"c{i}" for i in range(20_001)) + "\n" + "1," * 20_000 + "1\n")
    with pytest.raises(db.InputError, match="nested more than 32"):
        table_of('{"a":' * 40 + "1" + "}" * 40)
    with pytest.raises(db.InputError, match="nested more than 32"):
        table_of('{"a":' * 100_000 + "1" + "}" * 100_000)
    for wide in ({f"c{i}": [1] for i in range(20_001)}, pd.DataFrame(np.ones((1, 20_001)))):
        with pytest.raises(db.InputError, match="20,000 columns"):
            read_table(wide)
    with pytest.raises(db.InputError, match="20,000 columns"):
        table_of("\n".join(json.dumps({f"c{i}": 1}) for i in range(20_001)))
    monkeypatch.setattr(limits, "MAX_ROWS", 20)
    for content in (SAME[kind] for kind in ("cr", "parquet", "feather", "excel", "json lines")):
        with pytest.raises(db.InputError, match="more than 20 rows"):
            table_of(content)


WORDS = st.text('abcdefgÄé ,;"', min_size=1, max_size=8).map(lambda word: f"q{word}q")


@given(
    st.lists(WORDS, min_size=3, max_size=6, unique=True),
    st.lists(st.lists(WORDS.map(lambda word: f"T {word}"), max_size=1), max_size=4),
    st.sampled_from(",;\t|"),
    st.booleans(),
    st.booleans(),
)
def test_the_headings_are_found_below_any_titles(
    tmp_path_factory, headings, titles, separator, padded, named
):
    rows = [[str(3 * i + j) for j in range(len(headings))] for i in range(1, 10)]
    titles = [title + [""] * (len(headings) - len(title)) * padded for title in titles]
    path = tmp_path_factory.mktemp("titles") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([*titles, headings, *rows])
    table = read_table(path, headings[-1:] * named)
    assert (table.names, table.cells.rows()) == (headings, list(map(tuple, rows)))


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc"])
@pytest.mark.parametrize("is_repeated", [True, False])
def test_a_small_typed_file_of_vast_text_is_refused(tmp_path, write, is_repeated):
    """One string may be stored once in a dictionary, or many may be compressed."""
    words = pl.Series(["x" * 100_000], dtype=pl.Categorical).gather([0] * 1000)
    if not is_repeated:
        words = words.cast(pl.String) + pl.Series(range(1000)).cast(pl.String)
    getattr(pl.DataFrame({"words": words}), write)(path := tmp_path / "t", compression="zstd")
    with pytest.raises(db.InputError, match="unpacks to over"):
        read_table(path)
    if not is_repeated:  # The file says so itself, before anything is unpacked.
        kind = "Parquet" if "parquet" in write else "Arrow"
        assert columnar._decompressed_size(path, kind) == pytest.approx(1e8, rel=0.01)


@pytest.mark.parametrize("name", ["crlf", "byte-order mark", "utf-16", "parquet", "excel", "zip"])
def test_a_clean_file_draws_no_notice(table_of, name):
    assert Encoding.learn(table_of(SAME[name]), "price")[1] == []


def test_an_encoding_that_is_assumed_is_named_however_late_it_shows(table_of):
    content = ("town,price\n" + "Bern,1\n" * 200_000 + "Plzeň,2\n").encode("cp1250")
    assert "Windows-1252" in table_of(content).notices[0]
    named = table_of(content, encoding="cp1250")
    assert (named.column("town")[-1], named.notices) == ("Plzeň", [])
    with pytest.raises(db.InputError, match="no known encoding"):
        table_of(content, encoding="klingon")


def test_a_long_cell_is_read(table_of):
    assert len(table_of(f"a,price\n{'word ' * 40_000},1\n").column("a")[0]) == 200_000


@pytest.mark.parametrize("delimiter", [",", " "])
def test_numpys_headings_lose_their_comment_mark(table_of, delimiter):
    values = np.arange(18.0).reshape(9, 2)
    np.savetxt(file := io.BytesIO(), values, delimiter=delimiter, header=f"price{delimiter}x")
    assert table_of(file.getvalue()).names == ["price", "x"]
    assert table_of("# of rooms,price\n1,2\n3,4\n").names[0] == "# of rooms"


def test_units_with_a_digit_are_skipped(table_of):
    table = table_of("rate,area,price\n1/s,m2,EUR\n" + "".join(f"{i},2,3\n" for i in range(9)))
    assert (len(table), table.notices) == (
        9,
        ["Skipped line 2, which seems to hold units or notes."],
    )


@pytest.mark.parametrize("flags", [{"header": 0}, {}])
def test_first_rows_with_many_gaps_are_data_and_a_title_is_announced(table_of, flags):
    rows = "4.0,,,\n,,oak,\n" + "3.1,1,elm,3\n" * 3
    assert table_of(rows, ["1"], **flags).lines.tolist() == [1, 2, 3, 4, 5]
    titled = table_of("Trees of 2024,,,\n" + rows, ["1"], **flags)
    assert (len(titled), titled.notices[0][:28]) == (5, "Skipped what is above line 2")


@pytest.mark.parametrize(
    "label", ["{} Total", "Total {}", "Subtotal", "Sub-total", "Summe {}", "", "{} (all)", "合计"]
)
@pytest.mark.parametrize("write", [str, german])
def test_subtotals_are_skipped(table_of, label, write):
    lines, data = ["site;x;price"], []
    for site in ("north", "south", "east"):
        rows = [(site, 1.5 * i + len(site), 400.25 * i) for i in range(1, 5)]
        sums = label.format(site), *(sum(row[c] for row in rows) for c in (1, 2))
        data += range(len(lines) + 1, len(lines) + 5)
        lines += [f"{name};{write(x)};{write(y)}" for name, x, y in (*rows, sums)]
    table = table_of("\n".join([*lines, "Grand Total;1;1"]))
    assert table.lines.tolist() == data
    assert any("subtotal on line 6" in notice for notice in table.notices)


def test_a_label_that_only_sounds_like_a_total_is_kept(table_of):
    brands = ["Shell", "Total", "Esso", "Total Access"] * 3
    table = table_of("brand,price\n" + "".join(f"{b},{i + 10}\n" for i, b in enumerate(brands)))
    assert (table.column("brand").to_list(), table.notices) == (brands, [])


@pytest.mark.parametrize(("last", "rows"), [("Average,5.5", 10), ("Max,10", 10), ("Max,3", 11)])
def test_a_lone_summary_must_have_the_right_value(table_of, last, rows):
    content = "name,price\n" + "".join(f"p{i},{i}\n" for i in range(1, 11)) + last
    assert len(table_of(content)) == rows


def test_rare_counts_are_not_taken_for_a_total(table_of):
    counts = [0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 2]
    content = "x,price\n" + "".join(f"{i},{count}\n" for i, count in enumerate(counts))
    assert Encoding.learn(table_of(content), "price")[0].outcome.extremes == (0, 2)


@pytest.mark.parametrize(
    ("trained", "early", "last", "expected"),
    [
        ("01/13/2023", "01/02/2023", "25/03/2023", 19389),
        ("1200.5", "1.200", "1.234,5", 1200),
        ("1200,5", "1.200", "12.5", 1.2),
    ],
)
def test_what_only_the_last_row_shows_holds_for_every_piece(
    tmp_path, table_of, monkeypatch, trained, early, last, expected
):
    training = "x\tprice\n" + "".join(
        f"{trained.replace('2', str(i), 1)}\t{i}\n" for i in range(1, 10)
    )
    encoding = Encoding.learn(table_of(training), "price")[0]
    (path := tmp_path / "new.tsv").write_text("x\tprice\n" + f"{early}\t1\n" * 450 + f"{last}\t1\n")
    monkeypatch.setattr(reading, "_PIECE", 1)
    with reading.opened(path, encoding.names) as pieces:
        values = [encoding.values(piece) for piece in pieces]
    assert len(values) == 3
    assert torch.equal(torch.cat(values), encoding.values(whole := read_table(path)))
    assert values[0][0] == encoding.values(whole.rows(slice(1)))[0] == expected


def test_two_decimal_marks_are_refused_in_pieces_too(tmp_path, monkeypatch):
    (path := tmp_path / "t.tsv").write_text("x\ty\n" + "1.5\t1\n" * 200 + "1,5\t1\n" * 400)
    monkeypatch.setattr(reading, "_PIECE", 1)
    with reading.opened(path) as pieces, pytest.raises(db.InputError, match="line 202"):
        [numbers.read(piece, "x") for piece in pieces]


@pytest.mark.parametrize(
    "rows",
    [
        ["Wedge,1,2", "Subtotal gastrectomy,0,3", "Total gastrectomy,1,4", "Wedge,0,5"],
        ["Partial knee,0,1", "Partial knee,0,2", "Total knee,0,3", "Hip,1,1"],
        ["partial,1,100.0", "partial,1,107.3", "total,2,114.6", "total,1,99.5", "partial,2,98.1"],
        ["Shell,1,3", "Total,1,3", "Shell,1,4"],
        ["Alien,6,8", "Heat,7,9", "Total Recall,5,7"],
        ["Ann,1,5", "Bo,2,9", "Max,1,6", "Min,2,7"],
    ],
)
def test_rows_that_are_only_named_like_summaries_are_data(table_of, rows):
    assert len(table_of("\n".join(["kind,x,price", *rows]))) == len(rows)


def test_a_row_with_a_label_that_the_model_knows_is_never_skipped(tmp_path):
    (path := tmp_path / "new.csv").write_text("brand,x\nShell,1\nShell,2\nTotal,3\nBP,4\nTotal,5\n")
    assert len(read_table(path, ["brand"])) < 5
    training = {"brand": ["Shell", "Total"] * 6, "x": range(12), "y": np.sin(range(12))}
    with warnings.catch_warnings(action="ignore", category=db.TrustWarning):
        assert len(db.fit_table(training, "y", method="linear").predict(path)) == 5


def test_a_sparse_column_after_an_empty_one_stays_and_a_list_of_codes_goes(table_of):
    rows = [f"{i},{i},,{'x' * (i % 4 == 1)},,{f'c{i}' * (i < 14)}\n" for i in range(24)]
    table = table_of("a,price,,flag,,codes\n" + "".join(rows))
    assert (table.names, len(table.notices)) == (["a", "price", "flag"], 1)


def test_a_heading_may_be_merged_over_two_rows(table_of):
    assert table_of("price,Size,\nprice,w,h\n1,2,3\n4,5,6\n").names == ["price", "w", "h"]


@pytest.mark.parametrize(("first_total", "rows"), [("3,120.5", 7), ("9,999", 8)])
def test_an_odd_first_group_does_not_spoil_the_later_subtotals(table_of, first_total, rows):
    groups = "".join(f"{g},1,10.5\n{g},2,20.25\nTotal,3,30.75\n" for g in "bcd")
    assert len(table_of(f"site,x,price\na,3,120.5\nTotal,{first_total}\n{groups}")) == rows


def test_a_full_temporary_folder_is_not_blamed_on_the_input(tmp_path):
    (path := tmp_path / "t.gz").write_bytes(gzip.compress(CLEAN.encode() * 100))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write a temporary copy of .*TMPDIR"):
            read_table(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
