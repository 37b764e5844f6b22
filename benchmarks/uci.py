"""Test scores of the default for tables, as `dubito fit` runs it, on the UCI splits."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from uci_data import split, table_path

import dubito as db
from dubito.tables.io.reading import read_table

SPLITS = {
    "boston": 20,
    "concrete": 20,
    "energy": 20,
    "yacht": 20,
    "kin8nm": 3,
    "naval": 3,
    "power": 3,
}


#: Published scores are densities, and a value at a bound would get a probability.
FREE = {"task": "regression", "min": -np.inf, "max": np.inf}


def run_split(folder: Path, name: str, index: int, options: argparse.Namespace) -> list[float]:
    table = read_table(table_path(folder, name))
    train, test = map(table.rows, split(folder, name, index, len(table)))
    settings = {"method": options.method, "effort": options.effort, "n_jobs": options.threads}
    with warnings.catch_warnings(action="ignore", category=db.TrustWarning):
        posterior = db.fit_table(
            train, train.names[-1], seed=index, **FREE, progress=False, **settings
        )
    scores = db.evaluate(posterior, test)
    if options.verbose:
        values = " ".join(
            f"{c.name}={c.value:.3g}{'!' * (c.verdict != 'ok')}" for c in posterior.checks
        )
        print(f"{name} {index}: {-scores['nll']:.3f} {values}", flush=True)
    warned = any(check.verdict != "ok" for check in posterior.checks)
    return [-scores["nll"], scores["rmse"], scores["coverage"], -posterior.scores["nll"], warned]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/")
    parser.add_argument("--sets", nargs="+", default=list(SPLITS))
    parser.add_argument("--splits", type=int, help="only the first so many")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--verbose", action="store_true", help="print each split's checks")
    options = parser.parse_args()

    print("| Set | Splits | Log-likelihood | RMSE | Coverage | Own estimate | Warned |")
    print("|---|---|---|---|---|---|---|")
    for name in options.sets:
        count = options.splits or SPLITS.get(name, 3)
        results = np.array([run_split(options.data, name, i, options) for i in range(count)])
        mean = results.mean(0)
        error = results[:, 0].std(ddof=1) / np.sqrt(count) if count > 1 else np.nan
        print(
            f"| {name} | {count} | {mean[0]:.3f} ± {error:.3f} | {mean[1]:.3g} | {mean[2]:.3f} "
            f"| {mean[3]:.2f} | {results[:, 4].sum():.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
