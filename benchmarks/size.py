"""Time and peak memory of `dubito fit` and `predict` on 20 columns. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl


def write(path, rows, seed):
    """Friedman's function of 5 of the 20 columns, with noise of sd 1: the best NLL is 1.419."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 20))
    y = (
        10 * np.sin(np.pi * x[:, 0] * x[:, 1])
        + 20 * (x[:, 2] - 0.5) ** 2
        + 10 * x[:, 3]
        + 5 * x[:, 4]
    )
    pl.DataFrame(x).with_columns(y=y + rng.normal(size=rows)).write_csv(path)


def measured(*arguments):
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "dubito", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"dubito {arguments[0]} failed")
    return f"{time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write(options.write[0], int(options.write[1]), 0)
    print("| Rows | File | `fit` | `predict` on them all | NLL on new rows |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        data, new, model = (Path(folder, name) for name in ("t.csv", "new.csv", "t.dubito"))
        write(new, 10_000, 1)
        for rows in options.rows:
            # In a process of its own, since a child's peak starts at its parent's size.
            subprocess.run([sys.executable, __file__, "--write", data, str(rows)], check=True)
            fit = measured("fit", data, "--target", "y")
            predict = measured("predict", model, data)
            command = [sys.executable, "-m", "dubito", "evaluate", model, new, "--json"]
            nll = json.loads(subprocess.check_output(command))["nll"]
            size = f"{data.stat().st_size / 2**20:.0f} MiB"
            print(f"| {rows:,} | {size} | {fit} | {predict} | {nll:.3f} |", flush=True)
    return None


if __name__ == "__main__":
    main()
