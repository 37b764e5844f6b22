"""Dubito's side of fit_time.py, for this version and for 0.1. It prints its figures as JSON.

The effort "stored" fits nothing, and predicts from the file that is there.
"""

import json
import sys
import time
import warnings

import numpy as np
import pandas as pd

import dubito as db
from dubito.sklearn import BayesianClassifier, BayesianRegressor

ROWS = 5000

train, test = (pd.read_csv(path) for path in sys.argv[1:3])
kind, effort, path = sys.argv[3:]
estimator, figures = BayesianClassifier if kind == "classes" else BayesianRegressor, {}
warnings.simplefilter("ignore", db.TrustWarning)
if effort != "stored":
    few = np.random.default_rng(0).normal(size=(40, 2))  # This fit pays for the imports.
    estimator(effort="quick", n_jobs=1).fit(
        few, few[:, 0] > 0 if kind == "classes" else few[:, 0] ** 2
    )
    started = time.process_time()
    model = estimator(effort=effort, n_jobs=1).fit(train.iloc[:, :-1], train.iloc[:, -1])
    figures["seconds"] = time.process_time() - started
    model.save(path)
posterior, rows = db.load(path), test.sample(ROWS, replace=True, random_state=0)
for part in (rows[:10], rows):
    started = time.process_time()
    p = posterior.predict(part)
    answers = (p.probs, p.entropy, p.epistemic) if p.is_classes else (*p.interval(), p.mean, p.std)
    figures["microseconds"] = 1e6 * (time.process_time() - started) / ROWS
print(json.dumps(figures | db.evaluate(posterior, test)))
