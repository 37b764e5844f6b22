"""Test NLL and seconds of the default for tables, beside CatBoost and NGBoost."""

import argparse
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import tabular_data

import dubito as db
from dubito.sklearn import BayesianClassifier, BayesianRegressor

PEERS = {"catboost": "CatBoost", "ngboost": "NGBoost"}


def ours(options, name, index):
    train, test = tabular_data.load(options.data, name, index)
    kind = BayesianClassifier if name in tabular_data.CLASSES else BayesianRegressor
    # The peers' scores are densities, and a count or a bound would get a probability.
    free = (
        {} if kind is BayesianClassifier else {"task": "regression", "min": -np.inf, "max": np.inf}
    )
    started = time.perf_counter()
    model = kind(options.method, random_state=index, **free).fit(
        train.iloc[:, :-1], train.iloc[:, -1]
    )
    seconds = time.perf_counter() - started
    doubts = [check.name for check in model.checks_ if check.verdict != "ok"]
    return db.evaluate(model.posterior_, test)["nll"], seconds, doubts


def theirs(options, peer, name, index):
    script = Path(__file__).with_name("boosting_peer.py")
    command = [options.peer_python, script, peer, options.data, name, str(index)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return *map(float, output.split()[-2:]), []


def cell(results):
    nll, seconds, doubts = zip(*results, strict=True)
    named = "".join(f", {name}" for name in dict.fromkeys(n for names in doubts for n in names))
    return f"{np.mean(nll):.3f} ({np.mean(seconds):.0f} s{named})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", help="one that has boosting_peers.txt")
    parser.add_argument("--sets", nargs="+", default=list(tabular_data.SETS))
    parser.add_argument("--method", default="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore", db.TrustWarning)
    peers = list(PEERS) if options.peer_python else []
    print("| Set | Splits | Dubito |", *(f"{PEERS[peer]} |" for peer in peers))
    print("|---" * (3 + len(peers)) + "|")
    for name in options.sets:
        splits = range(tabular_data.SETS[name])
        cells = [cell([ours(options, name, index) for index in splits])]
        cells += [cell([theirs(options, peer, name, i) for i in splits]) for peer in peers]
        print(f"| {name} | {len(splits)} |", *(f"{text} |" for text in cells), flush=True)


if __name__ == "__main__":
    main()
