"""The default on counts, bounded targets and censored times, beside statsmodels and CatBoost."""

import argparse
import math
import warnings

import numpy as np
import pandas as pd
import real_tables
import statsmodels.api as sm
from structure import catboost, fit, heading, row

import dubito as db

FREE = {"task": "regression", "min": -math.inf, "max": math.inf}


def splits(name, count):
    frame = real_tables.load(name)
    frame = frame[frame["service"] > 0] if name == "ships" else frame
    return [real_tables.at_random(frame, seed) for seed in range(count)]


def matrices(train, test, drop=()):
    x = pd.get_dummies(
        pd.concat([train, test]).iloc[:, :-1].drop(columns=list(drop)), drop_first=True
    )
    x = x.astype(float).fillna(x.iloc[: len(train)].median())
    x = ((x - x.mean()) / x.std()).dropna(axis=1).to_numpy()
    return np.split(x, [len(train)])


def rmse(predicted, test):
    return np.sqrt(np.square(np.asarray(predicted) - test.iloc[:, -1].to_numpy()).mean())


def glm(name, train, test):
    """Return a Poisson regression's means for counts, or a binomial one's within the range."""
    y, exposure = train.iloc[:, -1], dict(real_tables.KINDS[name].given).get("exposure")
    old, new = (
        sm.add_constant(x, has_constant="add")
        for x in matrices(train, test, [exposure] * bool(exposure))
    )
    if name in ("Tobacco", "Affairs"):
        low, width = (0, 1) if name == "Tobacco" else (y.min(), np.ptp(y))
        return low + width * sm.GLM((y - low) / width, old, sm.families.Binomial()).fit().predict(
            new
        )
    given = [{"exposure": part[exposure].to_numpy()} if exposure else {} for part in (train, test)]
    return (
        sm.GLM(y.to_numpy(), old, sm.families.Poisson(), **given[0]).fit().predict(new, **given[1])
    )


def ranges(options):
    heading("Table", "Fitted total", "Held-out total", "Coverage", "Zeros", "CRPS", "RMSE")
    for name in ("DoctorVisits", "rwm1984", "ships", "Tobacco", "Affairs"):
        results, given = [], dict(real_tables.KINDS[name].given)
        for train, test in splits(name, 8 if name == "ships" else options.splits):
            model, truth = fit(train, **given), test.iloc[:, -1]
            p, scores = model.predict(test), db.evaluate(model, test)
            loss = "RMSE" if name in ("Tobacco", "Affairs") else "Poisson"
            trees = catboost(options, train, test, loss)["predictions"]
            totals = [
                model.predict(train).mean.sum(),
                train.iloc[:, -1].sum(),
                p.mean.sum(),
                truth.sum(),
            ]
            zeros = [p.cdf(0).mean(), (truth == 0).mean()]
            crps = [scores["crps"], db.evaluate(fit(train, **FREE), test)["crps"]]
            errors = [rmse(each, test) for each in (p.mean, glm(name, train, test), trees)]
            results.append([*totals, scores["coverage"], *zeros, *crps, *errors])
        means = np.mean(results, 0)
        ratios = [f"{a / b:.3f}" for a, b in means[:4].reshape(2, 2)]
        lists = ("; ".join(f"{v:#.3g}" for v in part) for part in np.split(means[5:], [2, 4]))
        row(name, *ratios, f"{means[4]:.1%}", *lists)


def concordance(risks, times, events):
    is_known = (times[:, None] < times) & events[:, None]
    return (np.sign(risks[:, None] - risks)[is_known].mean() + 1) / 2


def kaplan_meier(times, events, at):
    curve = sm.SurvfuncRight(times, events)
    return np.r_[1, curve.surv_prob][np.searchsorted(curve.surv_times, at, "right")]


def censored_crps(cdfs, grid, times, events):
    """Return the integrated Brier score, with each known state weighted up for those unknown."""
    has_happened = (grid >= times[:, None]) & events[:, None]
    weights = has_happened / kaplan_meier(times, ~events, times - 0.5).clip(1e-9)[:, None]
    weights = weights + (grid < times[:, None]) / kaplan_meier(times, ~events, grid)
    return (weights * np.square(cdfs - has_happened)).sum(1).mean() * grid[0]


def survival(options):
    heading("Table", "Gap on fitted rows", "Gap on held-out rows", "CRPS", "Concordance")
    for name in ("flchain", "gbsg"):
        results, event = [], dict(real_tables.KINDS[name].given)["event"]
        for train, test in splits(name, options.splits):
            times, events = test.iloc[:, -1].to_numpy(), test[event].to_numpy() == 1
            grid = np.linspace(0, np.quantile(times, 0.9), 30)[1:]
            models, gaps = (fit(train, event=event), fit(train, drop=event, **FREE)), []
            for part in (train, test):
                predictions = [model.predict(part) for model in models]
                cdfs = [np.stack([p.cdf(time).numpy() for time in grid], 1) for p in predictions]
                observed = kaplan_meier(part.iloc[:, -1].to_numpy(), part[event].to_numpy(), grid)
                gaps += [abs(1 - each.mean(0) - observed).max() for each in cdfs]
            crps = [censored_crps(each, grid, times, events) for each in cdfs]
            old, new = matrices(train, test, [event])
            cox = sm.PHReg(train.iloc[:, -1].to_numpy(), old, train[event].to_numpy())
            signed = train.iloc[:, -1].clip(1) * (2 * train[event] - 1)
            parts = [train.assign(**{train.columns[-1]: signed}), test]
            trees = catboost(options, *(part.drop(columns=event) for part in parts), "Cox")
            risks = cdfs[0][:, len(grid) // 2], new @ cox.fit(method="bfgs").params
            risks += (np.array(trees["predictions"]),)
            results.append([*gaps, *crps, *(concordance(r, times, events) for r in risks)])
        parts = np.split(np.mean(results, 0), [2, 4, 6])
        row(name, *("; ".join(f"{v:#.3g}".rstrip(".") for v in part) for part in parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["ranges", "survival"])
    parser.add_argument("--peer-python", help="one that has boosting_peers.txt")
    parser.add_argument("--splits", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    {"ranges": ranges, "survival": survival}[options.part](options)


if __name__ == "__main__":
    main()
