"""Scores of the order of two classes, and the scores that guessing has."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from dubito.predictive import guessing
from dubito.predictive.ranking import Ranking


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_the_scores_match_scikit_learn_with_ties_and_weights(share):
    labels, weights = (torch.rand(2000) < share).double(), torch.rand(2000).double()
    odds = (labels + torch.randn(2000)).round(decimals=1)
    rare = (1 - labels, -odds) if share > 0.8 else (labels, odds)
    assert Ranking.of(odds, labels, weights).scores() == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(labels, odds, sample_weight=weights),
            "average_precision": metrics.average_precision_score(*rare, sample_weight=weights),
        }
    )


def test_guessing_a_number_takes_the_targets_own_distribution():
    y = torch.randn(300).double().exp()
    scores = guessing.scores({"target": y, "column": torch.zeros(300)})
    crps = (y - y[:, None]).abs().mean().item() / 2
    assert scores == pytest.approx({"rmse": np.std(y.numpy()), "crps": crps})
