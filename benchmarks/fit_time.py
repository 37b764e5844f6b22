"""CPU time and test scores of the default on one core, beside CatBoost and Dubito 0.1.

Each fit runs in a process of its own, in turn, and imports are left out on all sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import real_tables
from scipy.stats import gmean

HERE = Path(__file__).parent
#: CatBoost takes over ten minutes for the 32 classes of leaves.
TABLES = [name for name in real_tables.NUMBERS | real_tables.CLASSES if name != "leaf_id_flavia"]
MAX_ROWS = 12_000
PLOTTED = ("car_prices", "biomass", "OJ")


def answer(python, script, *arguments, source=None):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    environment = os.environ | threads | ({"PYTHONPATH": str(source)} if source else {})
    command = [python, HERE / script, *arguments]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def written(name, folder):
    """Write a table's training and test rows, and return their paths and the kind of target."""
    paths = Path(folder, "train.csv"), Path(folder, "test.csv")
    parts = real_tables.at_random(real_tables.load(name, MAX_ROWS))
    for frame, path in zip(parts, paths, strict=True):
        frame.to_csv(path, index=False)
    return *paths, "classes" if name in real_tables.CLASSES else "numbers"


def ours(*arguments, source=None):
    return answer(sys.executable, "fit_time_peer.py", *arguments, source=source)


def table(options, folder):
    print(
        "| Table | Seconds | Times CatBoost's | 0.1: times CatBoost's | NLL | 0.1's | CatBoost's ",
        end="",
    )
    print("| CRPS over 0.1's | µs a row | 0.1's file: µs | There, times as fast |")
    print("|---" * 11 + "|")
    results, old_file, new_file = [], Path(folder, "old.dubito"), Path(folder, "new.dubito")
    for name in TABLES:
        split = written(name, folder)
        trees = answer(options.catboost_python, "catboost_peer.py", *split, "1")
        old = ours(*split, "normal", old_file, source=options.previous)
        new, stored = ours(*split, "normal", new_file), ours(*split, "stored", old_file)
        results.append(
            [
                new["seconds"],
                *(fit["seconds"] / trees["seconds"] for fit in (new, old)),
                *(fit["nll"] for fit in (new, old, trees)),
                new.get("crps", np.nan) / old.get("crps", np.nan),
                new["microseconds"],
                stored["microseconds"],
                old["microseconds"] / stored["microseconds"],
            ]
        )
        row(name, results[-1])
    means = gmean(results, nan_policy="omit")
    means[3:6] = np.mean(results, 0)[3:6]
    row("All", means)


def row(name, values):
    digits = 1, 1, 1, 3, 3, 3, 3, 0, 0, 1
    cells = (f"{v:.{n}f}".replace("nan", "") for v, n in zip(values, digits, strict=True))
    print("|", " | ".join([name, *cells]), "|", flush=True)


def plot(options, folder):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for name, axes in zip(PLOTTED, figure.subplots(1, len(PLOTTED), sharex=True), strict=True):
        split, efforts = written(name, folder), ("quick", "normal", "thorough")
        fits = [ours(*split, effort, Path(folder, "new.dubito")) for effort in efforts]
        trees = answer(options.catboost_python, "catboost_peer.py", *split, "1")
        sampled = answer(options.bde_python, "bde_peer.py", *split)
        for label, style, results in (
            ("Dubito: quick, normal, thorough", "o-", fits),
            ("CatBoost", "s", [trees]),
            ("sklearn-contrib-bde", "^", [sampled]),
        ):
            axes.plot(
                *([r[key] for r in results] for key in ("seconds", "nll")), style, label=label
            )
        axes.set(title=name, xscale="log", xlabel="CPU seconds to fit")
        axes.xaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("test NLL (lower is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(HERE.parent / "docs/images/effort.png", dpi=110)
    print("![Test NLL against the time to fit, on three tables](images/effort.png)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table", "plot"])
    parser.add_argument("--catboost-python", required=True, help="one with boosting_peers.txt")
    parser.add_argument("--bde-python", help="for the plot: one with bde_peers.txt")
    parser.add_argument("--previous", type=Path, help="for the table: a folder that holds 0.1")
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as folder:
        {"table": table, "plot": plot}[options.part](options, folder)


if __name__ == "__main__":
    main()
