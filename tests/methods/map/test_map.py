"""MAP finds the mode, and validation data stop it from overfitting."""

import pytest
import torch
from problems import LINE_MEAN, LINE_X, fit_line, mlp, wave
from torch.testing import assert_close

import dubito as db

brief = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")


@pytest.mark.parametrize(
    ("dtype", "batch_size"), [(torch.float32, None), (torch.float64, None), (torch.float32, 2)]
)
def test_map_finds_the_mode(dtype, batch_size):
    posterior = fit_line(db.MAP(), dtype, batch_size=batch_size)
    tolerance = 1e-4 if batch_size is None else 0.03  # Unequal minibatches weigh rows unequally.
    assert_close(posterior.draws.weights[0].double(), LINE_MEAN, rtol=0, atol=tolerance)
    assert posterior.predict(LINE_X).epistemic.max() == 0


@brief
def test_validation_data_stop_overfitting():
    model, train, held_out, test = mlp(3, 32, 32, 1), wave(60), wave(60), wave(500)
    options = {"likelihood": "gaussian", "method": db.MAP(), "prior": db.priors.Normal()}
    stopped = db.fit(model, train, validation=held_out, **options)
    early, late = (db.evaluate(p, test) for p in (stopped, db.fit(model, train, **options)))
    assert early["nll"] < 0.6 < late["nll"]
    assert early["rmse"] < 0.7 * late["rmse"]
    assert "coverage" in [check.name for check in stopped.checks]
