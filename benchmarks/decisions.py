"""Choosing labels by BALD beside choosing at random, and Bayesian optimisation beside a GP.

The digits are scikit-learn's, by Alpaydin and Kaynak. All sides start from the same rows.
"""

import argparse
import math
import warnings

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import dubito as db

HARTMANN_RATES = torch.tensor(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14],
     [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)  # fmt: skip
HARTMANN_CENTRES = 1e-4 * torch.tensor(
    [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
     [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
)  # fmt: skip
SAMPLER = db.MCLMC(
    chains=4, draws=40, thin=20, warmup=600, epochs=300, learning_rate=0.02, energy_variance=0.1
)


def branin(unit):
    a, b = 15 * unit[:, 0] - 5, 15 * unit[:, 1]
    valley = b - 5.1 / (4 * math.pi**2) * a**2 + 5 / math.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10 - 0.397887


def hartmann(unit):
    wells = (-(HARTMANN_RATES * (unit[:, None] - HARTMANN_CENTRES) ** 2).sum(2)).exp()
    return 3.32237 - wells @ torch.tensor([1, 1.2, 3, 3.2])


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


def optimising(function, size, side, seed, trials):
    """The distance from the true minimum, after 10 random trials and then batches of 2."""
    torch.manual_seed(seed)
    x = torch.rand(trials if side == "random" else 10, size)
    while len(x) < trials:
        y = function(x)
        y, inputs = (y - y.mean()) / y.std(), 3.5 * (x - 0.5)
        near = x[y.argmin()] + torch.randn(400, size) * 0.2 ** (1 + 2 * torch.rand(400, 1))
        candidates = torch.cat([torch.rand(400, size), near.clamp(0, 1)])
        if side == "GP":
            kernel = db.exact.RBF(per_column=True)
            posterior = db.exact.gaussian_process(inputs, y, kernel=kernel, noise_sd=0.02)
        else:
            model = nn.Sequential(
                nn.Linear(size, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
            )
            noise, prior = db.likelihoods.Gaussian(noise_sd=0.02), db.priors.Normal(precision=4)
            posterior = db.fit(model, (inputs, y), likelihood=noise, method=SAMPLER, prior=prior)
        options = {"goal": "min", "seed": len(x)}
        options |= {"rule": "thompson"} if "Thompson" in side else {"best": y.min().item()}
        rows = db.decisions.to_try(posterior, 3.5 * (candidates - 0.5), 2, **options).rows
        x = torch.cat([x, candidates[rows]])
    return function(x).min().item()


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
    print("\n| | Branin, 40 trials | Hartmann-6, 60 trials |\n|---|---|---|")
    for side in ("random", "GP", "network, expected improvement", "network, Thompson"):
        problems = (branin, 2, 40), (hartmann, 6, 60)
        runs = [
            [optimising(f, size, side, s, trials) for s in seeds] for f, size, trials in problems
        ]
        print(f"| {side} |", *map(cell, runs), flush=True)


if __name__ == "__main__":
    main()
