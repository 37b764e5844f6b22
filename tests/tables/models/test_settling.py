"""On minibatches, a table gets all of its steps only if its second round of training paid."""

import numpy as np
import pytest

import dubito as db
from dubito.tables.models.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::dubito.TrustWarning")


@pytest.mark.parametrize(("noise", "share"), [(1, 0.5), (0.001, 1)])
def test_an_easy_table_takes_half_of_the_steps(noise, share, monkeypatch):
    a, b, errors = np.random.default_rng(0).normal(size=(3, 5000))
    shares, streamed = [], Recipe.streamed
    monkeypatch.setattr(
        Recipe, "streamed", lambda *given: shares.append(given[1]) or streamed(*given)
    )
    rows = {"a": a, "b": b, "y": a * b + noise * errors}
    db.fit_table(rows, "y", method="sgmcmc", effort="quick")
    assert sum(shares) == pytest.approx(share)
