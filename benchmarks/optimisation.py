"""Bayesian optimisation with the default model, beside random search and a Gaussian process.

All sides start from the same 10 random trials. Each then chooses one trial at a time. To save fits,
Dubito chooses two on Hartmann-6 and within the disc.
"""

import argparse
import math
import warnings

import numpy as np
import torch
from joblib import Parallel, delayed
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import dubito as db

HARTMANN_RATES = torch.tensor(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14],
     [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)  # fmt: skip
HARTMANN_CENTRES = 1e-4 * torch.tensor(
    [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991],
     [2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
)  # fmt: skip


def branin(unit):
    a, b = 15 * unit[:, 0] - 5, 15 * unit[:, 1]
    valley = b - 5.1 / (4 * math.pi**2) * a**2 + 5 / math.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10


def hartmann(unit):
    wells = (-(HARTMANN_RATES * (unit[:, None] - HARTMANN_CENTRES) ** 2).sum(2)).exp()
    return -wells @ torch.tensor([1, 1.2, 3, 3.2], dtype=unit.dtype)


#: Each problem's minimum, inputs and trials, and how many of those Dubito chooses at a time.
PROBLEMS = (
    ("Branin", branin, 5 / (4 * math.pi), 2, 30, 1),
    ("Hartmann-6", hartmann, -3.322368, 6, 60, 2),
)


def disc(unit):
    """Return how far outside a disc the points are. It holds none of Branin's three minima."""
    return (unit - torch.tensor([0.6, 0.55])).square().sum(1) - 0.25**2


def by_default(function, x, count):
    names = [f"x{i}" for i in range(x.shape[1])]
    model = db.fit_table(dict(zip(names, x.numpy().T, strict=True), y=function(x).numpy()), "y")
    bounds = dict.fromkeys(names, (0, 1))
    return db.decisions.to_try(model, None, count, goal="min", bounds=bounds, seed=len(x)).rows


def by_process(function, x, count):
    """Maximise scikit-learn's expected improvement by L-BFGS, from the best of 5,000 points."""
    y, size = function(x).numpy(), x.shape[1]
    kernel = kernels.ConstantKernel() * kernels.Matern([0.5] * size, (0.01, 100), nu=2.5)
    process = GaussianProcessRegressor(kernel, alpha=1e-6, normalize_y=True).fit(x.numpy(), y)

    def loss(points):
        mean, sd = process.predict(np.atleast_2d(points), return_std=True)
        z = (y.min() - mean) / (sd := sd + 1e-12)
        return -np.log(sd * (z * stats.norm.cdf(z) + np.exp(-z * z / 2) / 2.5066283) + 1e-300)

    points = torch.rand(5000, size).double().numpy()
    start = points[loss(points).argmin()]
    end = optimize.minimize(lambda p: loss(p)[0], start, bounds=[(0, 1)] * size).x
    return torch.tensor(end)[None]


def at_random(function, x, count):
    return torch.rand(count, x.shape[1]).double()


def within_disc(function, x, count):
    y = torch.stack([function(x), disc(x)], 1)
    model = db.exact.gaussian_process(x, y, kernel=db.exact.RBF(per_column=True))
    options = {"bounds": ([0, 0], [1, 1]), "output": 0, "limits": {1: (None, 0)}}
    return db.decisions.to_try(model, None, count, goal="min", seed=len(x), **options).rows


def trials(function, size, total, count, choose, seed):
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    x = torch.rand(10, size).double()
    while len(x) < total:
        x = torch.cat([x, choose(function, x, min(count, total - len(x)))])
    return x


def cell(values):
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.2g} ({low:.2g} to {high:.2g}) |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    def runs(*arguments):
        return Parallel(options.jobs)(delayed(trials)(*arguments, seed) for seed in seeds)

    print("| Problem | Trials | Dubito | Gaussian process | Random |\n" + "|---" * 5 + "|")
    for name, f, least, size, total, count in PROBLEMS:
        sides = (runs(f, size, total, count, side) for side in (by_default, by_process, at_random))
        cells = [cell([f(x).min() - least for x in side]) for side in sides]
        print(f"| {name} | {total} |", *cells, flush=True)
    angles = torch.linspace(0, 2 * math.pi, 10**6).double()
    least = branin(torch.tensor([0.6, 0.55]) + 0.25 * torch.stack([angles.cos(), angles.sin()], 1))
    ours, random = (
        cell([branin(x).where(disc(x) <= 0, math.inf).min() - least.min() for x in side])
        for side in (runs(branin, 2, 30, 2, choose) for choose in (within_disc, at_random))
    )
    print("| Branin within a disc | 30 |", ours, "|", random)


if __name__ == "__main__":
    main()
