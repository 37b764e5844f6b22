"""How much of a trained model's gain over a constant each method keeps, with its defaults.

The models are those of tests/zoo.py and tests/more_models.py; the gain is in test NLL.
"""

import argparse
import copy
import sys
import time
import warnings
from pathlib import Path

import torch

import dubito as db

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import more_models
import zoo

CASES = zoo.CASES | more_models.CASES
METHODS = ["None", "Laplace", "SWAG", "MCDropout", "Subspace", "VI", "SGMCMC"]


def cell(case, name, model):
    started, method = time.process_time(), None if name == "None" else getattr(db, name)()
    try:
        posterior = db.fit(model, case.train, likelihood=case.likelihood, method=method)
    except db.InputError as error:
        if "no dropout" in str(error):
            return ""
        raise
    seconds, constant = time.process_time() - started, zoo.constant_nll(case)
    kept = (constant - db.evaluate(posterior, case.test)["nll"]) / (constant - zoo.mean_nll(case))
    doubts = "".join(f", {check.name}" for check in posterior.checks if check.verdict != "ok")
    return f"{kept:.2f} ({seconds:.1f} s{doubts})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--also-untrained", action="store_true", help="from new weights too")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", db.TrustWarning)

    starts = ["", ", from new weights"][: 1 + options.also_untrained]
    print("| Model |", *(f"`{name}`{start} |" for name in options.methods for start in starts))
    print("|---" * (1 + len(options.methods) * len(starts)) + "|")
    for model in options.models:
        case = CASES[model]()
        models = [case.model, copy.deepcopy(case.model)][: len(starts)]
        zoo.train_map(case)
        cells = (cell(case, name, start) for name in options.methods for start in models)
        print(f"| {model} |", *(f"{text} |" for text in cells), flush=True)


if __name__ == "__main__":
    main()
