"""Choosing labels by BALD beside choosing at random.

The digits are scikit-learn's, by Alpaydin and Kaynak. All sides start from the same rows.
"""

import argparse
import warnings

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import dubito as db

SAMPLER = db.MCLMC(
    chains=4, draws=40, thin=20, warmup=600, epochs=300, learning_rate=0.02, energy_variance=0.1
)


def labelling(rule, seed, rounds=8):
    """Test accuracy after each round of 10 labels, from 20."""
    torch.manual_seed(seed)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x))
    x, y, known = (x[order] / 8 - 0.6).float(), y[order], torch.arange(20)
    accuracies = []
    for _ in range(rounds + 1):
        model = nn.Sequential(nn.Linear(64, 16), nn.SiLU(), nn.Linear(16, 10))
        posterior = db.fit(model, (x[known], y[known]), likelihood="categorical", method=SAMPLER)
        accuracies.append(db.evaluate(posterior, (x[1200:], y[1200:]))["accuracy"])
        pool = torch.arange(1200)[~torch.isin(torch.arange(1200), known)]
        chosen = db.decisions.to_label(posterior, x[pool], 10).rows if rule == "BALD" else slice(10)
        known = torch.cat([known, pool[chosen]])
    return accuracies


def cell(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore", db.TrustWarning)
    print("| Labels chosen by | 20 | 40 | 60 | 100 |\n" + "|---" * 5 + "|")
    for rule in ("random", "BALD"):
        runs = np.array([labelling(rule, seed) for seed in seeds])
        print(f"| {rule} |", *map(cell, runs.T[[0, 2, 4, 8]]), flush=True)


if __name__ == "__main__":
    main()
