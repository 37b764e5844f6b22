"""The command fits a numeric target with each method."""

import io
import json
import typing

import house_prices
import polars as pl
import pytest
from house_prices import houses, printed_score

from dubito.cli.options import MethodName
from dubito.tables.models import recipe

folder, run = house_prices.folder, house_prices.run


@pytest.mark.parametrize(
    "method", [m for m in typing.get_args(MethodName) if m not in ("auto", "logistic")]
)
def test_numbers_with_each_method(method, folder, run, monkeypatch):
    monkeypatch.setattr("dubito.inference.training._STEPS", 400)
    monkeypatch.setattr("dubito.methods.vi.method._MAX_TRIES", 2)
    monkeypatch.setattr(recipe, "DRAWS", 100)
    if method != "smc":  # With fewer particles, its error varies threefold between seeds.
        monkeypatch.setitem(recipe._EFFORTS, "quick", (0.12, 0.1))
    table, distribution = houses(100, 2)
    table.write_csv(folder / "few.csv")
    status, out, _ = run(f"fit few.csv --target price --method {method} --effort quick")
    # A constant's error is 10 times the noise.
    assert (status, printed_score(out, "rmse") < 3 * distribution.std().mean()) == (0, True)
    scores = json.loads(run("evaluate few.dubito new.csv --json")[1])
    frame = pl.read_csv(io.StringIO(run("predict few.dubito new.csv")[1]))
    inside = frame["price"].is_between(frame["lower"], frame["upper"]).mean()
    assert inside == pytest.approx(scores["coverage"], abs=0.002)
    assert inside > 0.7
