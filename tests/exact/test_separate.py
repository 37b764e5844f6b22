"""Several outputs of an exact model each have their own noise, scores and checks."""

import pytest
import torch
from torch.testing import assert_close

import dubito as db


@pytest.mark.parametrize("fit", [db.exact.linear_regression, db.exact.gaussian_process])
def test_each_output_is_as_if_fitted_alone(fit, tmp_path):
    x, noise = torch.randn(300, 2).double(), torch.tensor([0.01, 1.0])
    y = 2 * x + noise * torch.randn(300, 2)
    fit(x[:100], y[:100]).save(tmp_path / "model.dubito")
    posterior = db.load(tmp_path / "model.dubito")
    p, scores = posterior.predict(x), db.evaluate(posterior, (x[100:], y[100:]), by_output=True)
    for index in range(2):
        alone = fit(x[:100], y[:100, index])
        assert_close(p.std[:, index], alone.predict(x).std)
        assert scores[index] == pytest.approx(
            db.evaluate(alone, (x[100:], y[100:, index])), rel=0.02
        )
    assert p.aleatoric[0].sqrt().tolist() == pytest.approx(noise.tolist(), rel=0.25)


def test_a_process_knows_its_training_rows(tmp_path):
    x, y = torch.randn(60, 2), torch.randn(60)
    posterior = db.exact.gaussian_process(x[:30], (x.sum(1) + 0.3 * y)[:30])
    for rows, is_seen in ((slice(30), True), (slice(30, 60), False)):
        db.report(posterior, (x[rows], (x.sum(1) + 0.3 * y)[rows]), tmp_path / "r.html")
        assert ("flatter the model" in (tmp_path / "r.html").read_text("utf-8")) == is_seen
