"""CatBoost's side of a benchmark: fits one CSV file, and prints its answers for another as JSON.

The target is the last column. It stops early on a fifth of the rows, and otherwise has its
defaults. For a series those are the last fifth. The kind "Poisson", "RMSE" or "Cox" names a loss,
and gives predictions in place of scores.
"""

import json
import sys
import time

import catboost
import numpy as np
import pandas as pd

train, test = (pd.read_csv(path) for path in sys.argv[1:3])
kind, threads = sys.argv[3], int(sys.argv[4])
started, both = time.process_time(), pd.concat([train, test])
x, y = both.iloc[:, :-1], both.iloc[:, -1].to_numpy()
y = np.unique(y, return_inverse=True)[1] if kind == "classes" else y
text = [column for column in x if not pd.api.types.is_numeric_dtype(x[column])]
x = x.fillna(dict.fromkeys(text, "")).astype(dict.fromkeys(text, str))
order = np.arange(len(train))[::-1]
order = order if kind == "series" else np.random.default_rng(0).permutation(order)
stop, fit = np.split(order, [len(train) // 5])
new = np.arange(len(train), len(both))

shared = {"iterations": 2000, "verbose": 0, "allow_writing_files": False, "cat_features": text}
if kind == "classes":
    model = catboost.CatBoostClassifier(thread_count=threads, **shared)
else:
    loss = "RMSEWithUncertainty" if kind in ("numbers", "series") else kind
    model = catboost.CatBoostRegressor(loss_function=loss, thread_count=threads, **shared)
model.fit(x.iloc[fit], y[fit], eval_set=(x.iloc[stop], y[stop]), early_stopping_rounds=100)
seconds = time.process_time() - started
if kind == "classes":
    nll = -np.log(model.predict_proba(x.iloc[new])[np.arange(len(new)), y[new]]).mean()
    print(json.dumps({"nll": nll, "seconds": seconds}))
elif loss == kind:
    print(json.dumps({"predictions": model.predict(x.iloc[new]).tolist()}))
else:
    mean, variance = model.predict(x.iloc[new]).T
    errors = (y[new] - mean) ** 2
    scores = {"rmse": errors.mean() ** 0.5, "coverage": (errors < 1.96**2 * variance).mean()}
    nll = (np.log(2 * np.pi * variance) + errors / variance).mean() / 2
    print(json.dumps(scores | {"nll": nll, "seconds": seconds}))
