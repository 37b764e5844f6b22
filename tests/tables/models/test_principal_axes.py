import pytest
import torch
from torch.testing import assert_close

from dubito.tables.models.principal_axes import PrincipalAxes


def with_indicators(rows):
    return torch.cat([torch.randn(rows, 6) + 3, torch.eye(3)[torch.arange(rows) % 3]], 1)


@pytest.mark.parametrize(("rows", "rank"), [(200, 8), (5, 4)])
def test_the_plain_layer_does_what_the_turned_one_does(rows, rank):
    inputs = with_indicators(rows)
    axes = PrincipalAxes.of(inputs, torch.rand(9) + 0.5)
    turned = axes(inputs)
    assert_close(turned.T.corrcoef(), torch.eye(rank), rtol=0, atol=1e-4)
    weights, biases = torch.randn(4, rank), torch.randn(4)
    plain, shifts = axes.layer(weights, biases, torch.randn(4, 9))
    assert_close(inputs @ plain.T + shifts, turned @ weights.T + biases, rtol=0, atol=1e-4)


def test_draws_from_the_prior_give_the_prior_in_every_direction():
    axes = PrincipalAxes.of(with_indicators(50), torch.ones(9))
    plain, _ = axes.layer(torch.randn(40_000, 8), torch.zeros(40_000), torch.randn(40_000, 9))
    assert_close(plain.T.cov(), torch.eye(9), rtol=0, atol=0.03)  # 4 standard errors.


def test_a_tiny_difference_of_two_inputs_keeps_its_axis():
    first = torch.randn(500, 1)
    inputs = torch.cat([first, first + 1e-4 * torch.randn(500, 1), first], 1)
    assert PrincipalAxes.of(inputs, torch.ones(3)).axes.shape == (3, 2)
