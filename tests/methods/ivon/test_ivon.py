"""`db.IVON`, against the mean-field optimum of a line."""

import pytest
import torch
from problems import LINE_COVARIANCE, LINE_MEAN, fit_line, mlp, verdicts, wave
from torch.testing import assert_close

import dubito as db


@pytest.mark.parametrize("ess", [None, 20])
def test_it_reaches_the_mean_field_optimum_of_a_line(ess):
    gaussian, factor = fit_line(db.IVON(ess=ess)).representation.gaussian, (ess or 5) / 5
    prior, precision = 3 * torch.eye(2), LINE_COVARIANCE.inverse()
    tempered = factor * (precision - prior) + prior
    mean, sds = tempered.inverse() @ (factor * precision @ LINE_MEAN), tempered.diagonal().rsqrt()
    # The Hessian is a mean over 250 steps, which leaves the sds a standard error of about 4%.
    assert_close(gaussian.sd.double(), sds, rtol=0.16, atol=0)
    assert ((gaussian.mean - mean) / sds).abs().max() < 0.3


def test_it_trains_a_new_network_whose_intervals_hold():
    posterior = db.fit(mlp(3, 32, 1), wave(400), likelihood="gaussian", method=db.IVON())
    scores = db.evaluate(posterior, wave(2000))
    assert scores["rmse"] < 0.27
    assert 0.92 < scores["coverage"] < 0.99
    assert set(verdicts(posterior).values()) == {"ok"}


def test_a_bounded_prior_is_refused():
    with pytest.raises(db.InputError, match="bounded prior"):
        fit_line(db.IVON(), prior=db.priors.Uniform())
