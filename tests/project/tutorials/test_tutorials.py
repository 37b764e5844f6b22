"""Every tutorial runs from top to bottom at a small size, on a stand-in for the data folder."""

import gzip
import random
import runpy
from pathlib import Path

import huggingface_hub
import polars as pl
import pytest

from dubito.tables.models import recipe

RUNNER = runpy.run_path(str(Path(__file__).parents[3] / "docs" / "tutorials" / "run.py"))
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def write_reviews(folder):
    words, choose = (["dull", "awful", "boring"], ["great", "moving", "superb"]), random.Random(0)
    folder.mkdir(parents=True)
    for part in ("train", "test"):
        labels = [index % 2 for index in range(400)]
        texts = [
            f"Part {i} was {' and '.join(choose.choices(words[y], k=2))}."
            for i, y in enumerate(labels)
        ]
        with gzip.open(folder / f"imdb_{part}.csv.gz", "wt") as file:
            file.write(pl.DataFrame({"text": texts, "label": labels}).write_csv())


@pytest.mark.parametrize("page", RUNNER["PAGES"], ids=lambda page: page.stem)
def test_a_tutorial_runs_and_has_a_place_for_each_output(
    page, tmp_path, monkeypatch, short_training
):
    monkeypatch.setitem(recipe._EFFORTS, "normal", (0.03, 0.1))
    monkeypatch.setattr(recipe, "DRAWS", 80)
    if PRETRAINED in (text := page.read_text("utf-8")):
        try:
            huggingface_hub.hf_hub_download(PRETRAINED, "model.safetensors")
        except OSError:
            pytest.skip(f"{PRETRAINED} cannot be downloaded")
    write_reviews(tmp_path / "data" / "text")
    fresh = RUNNER["executed"](page, tmp_path / "data", tmp_path, is_small=True)
    assert fresh.count("<!-- end -->") == text.count("<!-- end -->")
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn == {path.name for path in page.parent.glob(f"images/{page.stem}_*.png")} != set()
