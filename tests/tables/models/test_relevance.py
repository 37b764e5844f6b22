"""Relevance picks out the columns that matter."""

import pytest
import torch

from dubito.tables.models import relevance


@pytest.mark.parametrize("classes", [False, True])
def test_relevance_finds_the_few_columns_that_matter(classes):
    x = torch.randn(400, 1000)
    y = x[:, 7] + x[:, 500].square() + 0.3 * torch.randn(400)
    scales = relevance.scales(x, (y > 0.7).long() if classes else y)
    assert set(scales.topk(2).indices.tolist()) == {7, 500}
    assert scales.count_nonzero() < 6
    assert scales.max() == 1


def test_inputs_that_matter_only_together_are_kept():
    inputs = torch.randn(600, 400)
    inputs[:, 1:3] = inputs[:, 1:3].sign()
    targets = inputs[:, 0] + 2 * inputs[:, 1] * inputs[:, 2] + 0.3 * torch.randn(600)
    chosen = relevance.scales(inputs, targets)
    assert chosen[:3].min() == 1
    assert chosen.count_nonzero() < 10
