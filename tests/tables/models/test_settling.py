"""On minibatches, a table gets all of its steps only if its second round of training paid."""

import numpy as np
import pytest

import dubito as db
from dubito.tables.models.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore::dubito.TrustWarning")


@pytest.mark.parametrize(("noise", "share"), [(1, 0.5), (0.001, 1)])
def test_an_easy_table_takes_half_of_the_steps(noise, share, monkeypatch):
    """Without noise, a round's gain is large but erratic, so one table of three must go on."""
    shares, streamed, totals = [], Recipe.streamed, []
    monkeypatch.setattr(
        Recipe, "streamed", lambda *given: shares.append(given[1]) or streamed(*given)
    )
    for a, b, errors in np.random.default_rng(0).normal(size=(3, 3, 5000)):
        rows = {"a": a, "b": b, "y": a * b + noise * errors}
        db.fit_table(rows, "y", method="sgmcmc", effort="quick")
        totals.append(sum(shares))
        shares.clear()
    assert max(totals) == pytest.approx(share)
