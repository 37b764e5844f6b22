"""The UCI regression sets and their standard splits; docs/benchmarks.md has their origin."""

import json
from pathlib import Path

import numpy as np


def table_path(folder: Path, name: str) -> Path:
    for path in (folder / "uci" / f"{name}.csv", folder / "uci" / f"{name}.csv.gz"):
        if path.is_file():
            return path
    raise SystemExit(f"{folder}/uci has no {name}.csv. docs/benchmarks.md says where to get it.")


def split(folder: Path, name: str, index: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the test rows."""
    test = np.array(json.loads((folder / "uci" / f"{name}.splits.json").read_text())["test"][index])
    return np.setdiff1d(np.arange(rows), test), test
