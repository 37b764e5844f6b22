"""The default with no flags, on series, groups, many labels and few rows, beside simple models."""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import real_tables
from scipy import stats
from sklearn.linear_model import LogisticRegressionCV, Ridge, RidgeCV
from sklearn.preprocessing import OneHotEncoder
from statsmodels.tsa.exponential_smoothing.ets import ETSModel

import dubito as db
from dubito.tables.io.reading import read_table
from dubito.tables.preparation import prepare
from dubito.tables.roles import Roles
from dubito.tables.structure.discovery import StructureSearch


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def fit(train, **options):
    return db.fit_table(train, train.columns[-1], progress=False, **options)


def found(encoding):
    indices = encoding.design.time, encoding.design.group
    return [None if index is None else encoding.names[index] for index in indices]


def catboost(options, train, test, kind):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("train.csv", "test.csv")]
        for frame, path in zip((train, test), paths, strict=True):
            frame.to_csv(path, index=False)
        script = Path(__file__).with_name("catboost_peer.py")
        command = [options.peer_python, script, *paths, kind, "1"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def with_calendar(frame, source):
    """Give a tree model the place in the season, as its user would."""
    if source.column == "date":  # The table has the calendar's columns already.
        return frame.drop(columns="date")
    steps = frame[source.column].rank(method="dense").astype(int)
    return pd.concat([(steps % source.season).rename("phase"), frame], axis=1)


def smoothed(values, source):
    """Return the means and 95% intervals of the exponential smoothing with the best AICc."""
    period = 7 if source.season > 52 else source.season
    seasons = [("add", "add"), ("mul", "mul")] if period > 1 else [("add", None), ("mul", None)]
    fits = [
        ETSModel(pd.Series(values, dtype=float), error, trend, False, season, period).fit(
            disp=False
        )
        for error, season in seasons
        for trend in (None, "add")
    ]
    best = min(fits, key=lambda result: result.aicc)
    forecast = best.get_prediction(len(values), len(values) + source.horizon - 1, rng=0)
    return forecast.summary_frame()[["mean", "pi_lower", "pi_upper"]].to_numpy()


def series(options):
    heading("Series", "Dubito", "As dates", "Exponential smoothing", "CatBoost")
    results = []
    for name, source in real_tables.SERIES.items():
        frame = real_tables.load(name)
        train, test = real_tables.by_time(frame, source.column, source.horizon)
        truth = test[source.target].to_numpy()
        parts = (
            [train] if name != "Guns" else [part for _, part in train.groupby("state", sort=False)]
        )
        pasts = [part[source.target].to_numpy() for part in parts]
        naive = np.concatenate([np.resize(p[-source.season :], source.horizon) for p in pasts])
        mean, lower, upper = np.concatenate([smoothed(past, source) for past in pasts]).T
        covered = ((lower <= truth) & (truth <= upper)).mean()
        ets = {"rmse": np.sqrt(np.square(mean - truth).mean()), "coverage": covered}
        ours = dated = db.evaluate(fit(train), test)
        if has_dates := source.season in (4, 12):
            old, new = real_tables.by_time(real_tables.with_dates(frame), "time", source.horizon)
            dated = db.evaluate(fit(old), new)
        trees = with_calendar(frame, source)
        trees = trees.loc[train.sort_values(source.column).index], trees.loc[test.index]
        scores = ours, dated, ets, catboost(options, *trees, "series")
        error = np.sqrt(np.square(naive - truth).mean())
        results.append([(each["rmse"] / error, each["coverage"]) for each in scores])
        cells = [f"{ratio:.2f}, {coverage:.0%}" for ratio, coverage in results[-1]]
        row(name, cells[0], cells[1] * has_dates, *cells[2:])
    ratios, coverages = np.transpose(results)
    pairs = zip(stats.gmean(ratios, 1), coverages.mean(1), strict=True)
    row("All", *(f"{ratio:.2f}, {coverage:.0%}" for ratio, coverage in pairs))


def regression_nll(train, test):
    """Return the NLL of scikit-learn's ridge or logistic regression, on indicators of labels."""
    both = pd.concat([train, test])
    x, y = pd.get_dummies(both.iloc[:, :-1], dtype=float), both.iloc[:, -1].to_numpy()
    x = ((x - x[: len(train)].mean()) / x[: len(train)].std().clip(1e-3)).fillna(0).to_numpy()
    (old, new), (seen, truth) = np.split(x, [len(train)]), np.split(y, [len(train)])
    if len(set(y)) == 2:
        model = LogisticRegressionCV(scoring="neg_log_loss").fit(old, seen)
        return -np.log(model.predict_proba(new)[truth[:, None] == model.classes_]).mean()
    model = RidgeCV(np.logspace(-2, 4, 13)).fit(old, seen)
    return -stats.norm(model.predict(new), np.sqrt(-model.best_score_)).logpdf(truth).mean()


def groups(options):
    heading("Table", "Found", "Dubito", "Printed", "Shuffled", "Regression")
    for name, source in real_tables.GROUPS.items():
        results, names = [], []
        for seed in range(options.splits):
            train, test = real_tables.by_group(real_tables.load(name), source.column, seed)
            model = fit(train, seed=seed)
            shuffled = model.other_scores.get("shuffled", model.scores)
            peer = regression_nll(*(part.drop(columns=source.column) for part in (train, test)))
            results.append(
                [db.evaluate(model, test)["nll"], model.scores["nll"], shuffled["nll"], peer]
            )
            names.append(" and ".join(filter(None, found(model.encoding))) or "nothing")
        row(name, "; ".join(dict.fromkeys(names)), *(f"{v:.3f}" for v in np.mean(results, 0)))


def labels(options):
    heading("Table", "Rows", "Labels", "Dubito", "One-hot ridge")
    for rows in (20_000, None):
        train, test = real_tables.at_random(real_tables.load("movielens", rows))
        encoder = OneHotEncoder(handle_unknown="ignore").fit(train.iloc[:, :-1])

        def error(alpha, old, new, encoder=encoder):
            x, later = (encoder.transform(part.iloc[:, :-1]) for part in (old, new))
            predicted = Ridge(alpha).fit(x, old["rating"]).predict(later)
            return np.sqrt(np.square(predicted - new["rating"]).mean())

        alpha = min((1, 2, 3, 5, 8, 15), key=lambda a: error(a, *real_tables.at_random(train)))
        count, ours = sum(map(len, encoder.categories_)), db.evaluate(fit(train), test)["rmse"]
        row(
            "movielens",
            f"{len(train):,}",
            f"{count:,}",
            f"{ours:.4f}",
            f"{error(alpha, train, test):.4f}",
        )


def few(options):
    heading("Rows", "Fits", "Mean NLL above the linear model's", "Worst")
    for rows in (25, 80):
        gaps = []
        for name in sorted({*real_tables.NUMBERS, *real_tables.CLASSES} - {"leaf_id_flavia"}):
            for seed in range(2):
                train, test = real_tables.at_random(real_tables.load(name), seed, rows)
                if train.iloc[:, -1].nunique() > 1:
                    line = "linear" if name in real_tables.NUMBERS else "logistic"
                    ours, linear = (fit(train, method=method) for method in ("auto", line))
                    gaps.append(
                        np.subtract(*(db.evaluate(m, test[:1000])["nll"] for m in (ours, linear)))
                    )
        row(rows, len(gaps), f"{np.mean(gaps):+.3f}", f"{max(gaps):+.3f}")


def simulated(rng, column, is_real, is_classes):
    """Return a table of a random size, whose date or label matters or does not."""
    rows = int(rng.integers(300, 3000))
    x = rng.normal(size=(rows, 4))
    if column == "date":
        codes = np.sort(rng.integers(0, rng.integers(60, 1500), rows))
        effects = np.cumsum(rng.normal(size=1500)) if rng.random() < 0.5 else np.arange(1500.0)
        cells = pd.Timestamp("2020-01-01") + pd.to_timedelta(codes, "D")
    else:
        codes, effects = rng.integers(0, rng.integers(25, rows // 4), rows), rng.normal(size=rows)
        cells = codes if column == "number" else [f"g{code}" for code in codes]
    effect = rng.uniform(0.8, 1.5) * stats.zscore(effects[codes])
    y = x[:, 0] + np.sin(2 * x[:, 1]) + is_real * effect + rng.standard_t(5, rows)
    return pd.DataFrame(x, columns=list("abcd")).assign(key=cells, y=y > 0 if is_classes else y)


def detection(options):
    heading("Column", "Target", "Found where real", "Found where harmless")
    for column in ("date", "text", "number"):
        for is_classes in (False, True):
            rates = []
            for is_real in (True, False):
                frames = (
                    simulated(np.random.default_rng(s), column, is_real, is_classes)
                    for s in range(100)
                )
                rates.append(
                    np.mean(
                        [any(found(prepare(read_table(f), "y", Roles()).encoding)) for f in frames]
                    )
                )
            row(column, "classes" if is_classes else "number", *(f"{rate:.0%}" for rate in rates))
    shares = {}
    for name in ("BirthsSSA", "Guns", "Males", "Exam", "ohio", "Hitters", "OJ"):
        frame = real_tables.load(name)
        plain = prepare(read_table(frame), frame.columns[-1], Roles(independent=True))
        started = time.process_time()
        StructureSearch(plain.plain, plain.values, plain.observed).run(
            None, None, is_independent=False
        )
        searched = time.process_time()
        fit(frame)
        shares[name] = (searched - started) / (time.process_time() - searched)
    print(
        f"\nOn {len(shares)} real tables, the search took at most {max(shares.values()):.1%} "
        "of the fit's time."
    )


def main():
    parts = {part.__name__: part for part in (series, groups, labels, few, detection)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--peer-python", help="one that has boosting_peers.txt")
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    parts[options.part](options)


if __name__ == "__main__":
    main()
