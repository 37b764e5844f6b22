"""The coverage of totals and the cost of decisions, on simulated tables with the default model."""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import dubito as db


def simulated(kind, rows, generator):
    x = generator.normal(size=(rows, 3))
    shop = generator.integers(0, 5, rows)
    signal = x[:, 0] + 0.7 * np.sin(2 * x[:, 1]) + 0.4 * x[:, 0] * x[:, 2] + 0.2 * shop
    y = {
        "numbers": lambda: signal + generator.normal(size=rows),
        "skewed": lambda: np.exp(0.5 * signal + 0.5 * generator.normal(size=rows)),
        "counts": lambda: generator.poisson(np.exp(0.5 * signal)),
        "classes": lambda: np.where(generator.random(rows) < expit(1.5 * signal - 3), "yes", "no"),
    }[kind]()
    return pd.DataFrame(x, columns=list("abc")).assign(shop=[f"shop {s}" for s in shop], y=y)


def fitted(kind, rows, seed):
    generator = np.random.default_rng(seed)
    model = db.fit_table(simulated(kind, rows, generator), "y", seed=seed)
    return model, simulated(kind, 4000 if rows > 500 else 1000, generator)


def covered(kind, seed):
    """Return whether the total of all new rows is in its interval, and that share of the shops'."""
    model, new = fitted(kind, 300, seed)
    options = {"total": True} | ({"positive": "yes"} if kind == "classes" else {})
    values = new.y == "yes" if kind == "classes" else new.y
    whole, shops = (model.predict_frame(new, by=by, **options) for by in (None, "shop"))
    sums = values.groupby(new.shop).sum()[shops.shop].to_numpy()
    return [
        ((f.lower <= t) & (t <= f.upper)).mean() for f, t in ((whole, values.sum()), (shops, sums))
    ]


def excess(model, new, miss):
    """Return the decisions' cost over that of the best threshold on these very rows, less 1."""
    answers = model.predict_frame(new, positive="yes", cost=(miss, 1))
    is_yes, chosen = (new.y == "yes").to_numpy(), (answers.decision == "yes").to_numpy()
    ranked = is_yes[np.argsort(-answers.p_yes.to_numpy())]
    costs = miss * is_yes.sum() + np.cumsum([0, *np.where(ranked, -miss, 1)])
    return (miss * (is_yes & ~chosen).sum() + (~is_yes & chosen).sum()) / costs.min() - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=25)
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore", db.TrustWarning)
    print("| Target | Total of all rows | Total of each shop |\n|---|---|---|")
    shares = []
    for index, kind in enumerate(("numbers", "skewed", "counts", "classes")):
        shares.append(np.mean([covered(kind, index * seeds + seed) for seed in range(seeds)], 0))
        print("| {} | {:.0%} | {:.0%} |".format(kind, *shares[-1]), flush=True)
    print("| all | {:.0%} | {:.0%} |".format(*np.mean(shares, 0)))
    print("\n| Costs | Mean excess | Worst of 5 tables |\n|---|---|---|")
    models = [fitted("classes", 2000, seed) for seed in range(5)]
    for miss in (1, 5, 20):
        excesses = [excess(model, new, miss) for model, new in models]
        print(f"| {miss}:1 | {np.mean(excesses):.1%} | {max(excesses):.1%} |")


if __name__ == "__main__":
    main()
