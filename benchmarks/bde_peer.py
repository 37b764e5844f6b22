"""The side of sklearn-contrib-bde in fit_time.py: prints its test NLL and CPU seconds as JSON.

It samples eight 16-16 networks, with the settings that its README gives for a regression. The time
includes compiling, which it does at each fit.
"""

import json
import os
import sys
import time

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=1"

import numpy as np
import pandas as pd
from bde import BdeClassifier, BdeRegressor
from scipy import special, stats

train, test = (pd.read_csv(path) for path in sys.argv[1:3])
both, rows, is_classes = pd.concat([train, test]), len(train), sys.argv[3] == "classes"
x, y = pd.get_dummies(both.iloc[:, :-1], dtype=float), both.iloc[:, -1].to_numpy()
x = x.loc[:, x[:rows].std() > 0]
x = ((x - x[:rows].mean()) / x[:rows].std()).fillna(0).to_numpy(np.float32)
sd = 1 if is_classes else y[:rows].std()
y = np.unique(y, return_inverse=True)[1] if is_classes else (y - y[:rows].mean()) / sd
training = {
    "epochs": 200,
    "validation_split": 0.15,
    "lr": 1e-3,
    "weight_decay": 1e-4,
    "patience": 10,
}
sampling = {"warmup_steps": 5000, "n_samples": 2000, "n_thinning": 2}
estimator = BdeClassifier if is_classes else BdeRegressor
model = estimator(hidden_layers=[16, 16], n_members=8, seed=0, **training, **sampling)
started = time.process_time()
model.fit(x[:rows], y[:rows])
np.asarray(model.predict(x[:1]))  # JAX returns before its work is done.
seconds = time.process_time() - started
if is_classes:
    log_probs = np.log(np.asarray(model.predict_proba(x[rows:]))[np.arange(len(test)), y[rows:]])
else:
    means, raw_sds = (
        np.asarray(model.predict(x[rows:], raw=True), float).reshape(-1, len(test), 2).T
    )
    terms = stats.norm.logpdf(y[rows:, None], means, np.logaddexp(0, raw_sds) + 1e-6)
    terms = terms[:, ~np.isnan(terms).any(0)]  # A chain that broke down is left out.
    log_probs = special.logsumexp(terms, 1) - np.log(terms.shape[1] * sd)
print(json.dumps({"nll": -float(log_probs.mean()), "seconds": seconds}))
