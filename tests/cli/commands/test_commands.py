"""The command, as its users run it."""

import contextlib
import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import house_prices
import numpy as np
import polars as pl
import pytest
from house_prices import houses, printed_score

import dubito as db
from dubito.cli import main
from dubito.errors import FitError
from dubito.tables.io.reading import read_table

folder, run = house_prices.folder, house_prices.run
COMMAND = [sys.executable, "-m", "dubito"]


@pytest.fixture(scope="module")
def fitted(folder):
    command = [*COMMAND, "fit", "houses.csv", "--target", "price"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def test_fit_reports_and_its_scores_hold_on_new_rows(fitted, run):
    assert fitted.stderr == ""
    assert "engine: fused" in fitted.stdout
    assert fitted.stdout.count("  ok  ") == 8
    status, out, _ = run("evaluate houses.dubito new.csv --json")
    scores, (new, distribution) = json.loads(out), houses(1000, 1)
    best = -distribution.logpdf(new["price"]).mean()
    assert status == 0
    assert best - 0.02 < scores["nll"] < best + 0.15
    assert 0.92 < scores["coverage"] < 0.985
    # 3 standard errors on 400 rows.
    assert printed_score(fitted.stdout, "nll") == pytest.approx(scores["nll"], abs=0.15)


def test_predict_agrees_with_python_and_keeps_the_users_cells(fitted, folder, run):
    status, out, _ = run("predict houses.dubito new.csv --level 0.8")
    given, written = (folder / "new.csv").read_text().splitlines(), out.splitlines()
    assert status == 0
    assert (
        written[0] == given[0] + ",prediction,lower,upper,sd,sd_aleatoric,sd_epistemic,unfamiliar"
    )
    assert all(ours.startswith(theirs + ",") for ours, theirs in zip(written, given, strict=True))

    frame, p = pl.read_csv(io.StringIO(out)), db.load("houses.dubito").predict("new.csv")
    for name, values in {"prediction": p.mean, "upper": p.interval(0.8)[1], "sd": p.std}.items():
        assert (np.abs(frame[name].to_numpy() - values.numpy()) < 1e-3 * p.std.numpy()).all()
    assert run("predict houses.dubito new.csv --level 0.8 --out out.csv")[:2] == (0, "")
    assert (folder / "out.csv").read_text() == out


def test_a_row_far_from_the_data_is_marked_and_less_sure(fitted, folder, run):
    (folder / "far.csv").write_text("age,town,size\n0.5,west,100\n0.5,west,2000\n")
    _, out, err = run("predict houses.dubito far.csv")
    near, far = pl.read_csv(io.StringIO(out)).iter_rows(named=True)
    assert (near["unfamiliar"], far["unfamiliar"]) == (False, True)
    assert far["sd_epistemic"] > 10 * near["sd_epistemic"]
    assert "1 of 2 rows" in err


def test_text_never_becomes_a_formula_and_no_column_is_lost(fitted, folder, run):
    (folder / "odd.csv").write_text(
        'size,town,age,=x,sd\n50,west,-0.5,"=1+1",@a\n50,west,-,"-a,b",\n'
    )
    header, first, second = csv.reader(io.StringIO(run("predict houses.dubito odd.csv")[1]))
    assert (header[3:5], header[8]) == (["'=x", "sd"], "dubito_sd")
    assert (first[2:5], second[2:5]) == (["-0.5", "'=1+1", "'@a"], ["-", "'-a,b", ""])


@pytest.mark.parametrize("name", ["p.xlsx", "p.parquet", "p.jsonl", "p.tsv", "p.csv.gz"])
def test_every_format_holds_the_same_predictions_and_the_users_text(fitted, folder, run, name):
    (folder / "text.csv").write_text(
        "size,town,age,code,note\n50,west,0.5,007,=1+1\n60,west,,1,a\n"
    )
    expected = pl.read_csv(io.StringIO(run("predict houses.dubito text.csv")[1]))
    assert run(f"predict houses.dubito text.csv --out {name}")[0] == 0
    table = read_table(folder / name)
    assert table.column("upper").cast(float).to_list() == expected["upper"].to_list()
    assert table.column("code")[0] == "007"
    assert table.column("note")[0] == ("'=1+1" if "sv" in name else "=1+1")
    if name == "p.xlsx":
        assert b"<f>" not in zipfile.ZipFile(folder / name).read("xl/worksheets/sheet1.xml")


def test_predict_streams_from_standard_input(fitted, folder, run, monkeypatch):
    expected = run("predict houses.dubito new.csv")[1]
    monkeypatch.setattr("dubito.tables.io.reading._PIECE", 1)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO((folder / "new.csv").read_bytes()))
    )
    assert run("predict houses.dubito -")[:2] == (0, expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv --target price", "absent.csv: no such file"),
        ("fit houses.csv --target cost", 'no column "cost"'),
        ("fit houses.csv --target price --drop rooms", 'no column "rooms"'),
        ("fit empty.csv --target price", "empty.csv is empty"),
        ("fit infinite.csv --target price", "not a finite number"),
        ("fit houses.csv", "--target"),
        ("fit houses.csv --target price --method magic", "magic"),
        ("fit houses.csv --target price --seed -1", "--seed"),
        ("fit houses.csv --target town --task regression", "is not a number"),
        ("fit houses.csv --target price --out nowhere/m.dubito", "does not exist"),
        ("fit houses.csv --target price --out houses.csv", "overwrite the input"),
        ("fit houses.csv --target price --out new.csv", "not a model file"),
        ("predict houses.dubito new.csv --out p.xls", "Name a .csv"),
        ("predict absent.dubito new.csv", "no such file"),
        ("predict new.csv houses.dubito", "not a Dubito model"),
        ("predict houses.dubito infinite.csv", "not a finite number"),
        ("predict houses.dubito new.csv --level 95", "--level"),
        ("predict houses.dubito sizes.csv", 'no column "town"'),
        ("evaluate houses.dubito sizes.csv", 'no column "price"'),
        ("guess", "guess"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(fitted, folder, run, line, message):
    (folder / "empty.csv").write_text("")
    (folder / "sizes.csv").write_text("size\n1\n")
    (folder / "infinite.csv").write_text((folder / "houses.csv").read_text() + "inf,west,1,1\n")
    model = (folder / "houses.dubito").read_bytes()
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ")
    assert message in err
    assert (folder / "houses.dubito").read_bytes() == model


def test_a_failed_fit_leaves_the_model_file(fitted, folder, run, monkeypatch):
    def broken(*_):
        raise FitError("it broke down")

    monkeypatch.setattr("dubito.methods.mclmc.rounds.Rounds.settle", broken)
    model = (folder / "houses.dubito").read_bytes()
    status, _, err = run("fit houses.csv --target price")
    assert (status, err) == (1, "error: it broke down\n")
    assert (folder / "houses.dubito").read_bytes() == model


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_fit_leaves_the_model_file(fitted, folder, stop):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with subprocess.Popen(
        [*COMMAND, "fit", "houses.csv", "--target", "price", "--effort", "thorough"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("method:"))
        os.kill(process.pid, stop)
        _, err = process.communicate()
    assert (process.returncode, err) == (1, "error: interrupted.\n")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_an_interruption_that_a_library_swallows_comes_again(folder, monkeypatch, capsys):
    def deaf(*_):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        for _ in range(600):
            time.sleep(0.05)

    monkeypatch.setattr("dubito.tables.fitting.fit_rows", deaf)
    assert main(["fit", str(folder / "houses.csv"), "--target", "price"]) == 1
    assert capsys.readouterr().err.endswith("error: interrupted.\n")


@pytest.mark.parametrize(
    "line",
    [
        "fit houses.csv --target price",
        "compare houses.csv --target price",
        "predict houses.dubito houses.csv",
        "evaluate houses.dubito houses.csv",
        "report houses.dubito houses.csv --out page.html",
        "suggest houses.dubito houses.csv",
        "export houses.dubito --out houses.onnx",
    ],
)
def test_every_command_takes_a_device(line, fitted, run):
    status, _, err = run(f"{line} --device cuda:99")
    assert (status, "cuda:99" in err, "--device" in err) == (2, True, False)


def test_windows_is_told_that_it_runs_on_torch(monkeypatch):
    from dubito.network.kernel import library

    monkeypatch.setattr(library.sys, "platform", "win32")
    assert "no fused kernel for Windows" in library.why_missing()
