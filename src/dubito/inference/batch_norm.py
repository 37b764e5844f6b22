"""BatchNorm's statistics, which belong to one point in weight space."""

from typing import Any

import torch
from torch import nn

from dubito.base.run import Run
from dubito.inference.draws import Draws
from dubito.inference.problem import Problem
from dubito.inference.target import shared_statistics
from dubito.network import Network


def batch_norms(problem: Problem) -> list[str]:
    """The layers whose running statistics belong to a point in weight space."""
    return [
        path
        for path, part in problem.network.module.named_modules()
        if f"{path}.running_mean".lstrip(".") in problem.starts.buffers
        and part not in problem.network.frozen_statistics
    ]


@torch.no_grad()
def with_own_statistics(problem: Problem, draws: Draws, run: Run) -> Draws:
    """Give each the buffers of its start, and BatchNorm statistics from a pass over the data."""
    each = len(draws) // len(problem.starts)
    buffers = {name: own.repeat_interleave(each, 0) for name, own in problem.starts.buffers.items()}
    draws = Draws(draws.weights, draws.log_noise, buffers)
    network = problem.network
    norms: list[Any] = [network.module.get_submodule(path) for path in batch_norms(problem)]
    if norms:
        with run.stage("BatchNorm statistics", len(draws)) as show:
            for index in range(len(draws)):
                with network.holding(draws.weights[index], draws.buffers_of(index)):
                    _recount(network, norms, problem)
                show(1)
    return draws


def _recount(network: Network, norms: list[nn.BatchNorm1d], problem: Problem) -> None:
    momenta, seen, team = [norm.momentum for norm in norms], 0, problem.data.team
    try:
        with team.apart(network.placement.device):
            for batch in problem.data.batches(shuffle=True):
                if batch.rows > 1 or not batch.divisible:
                    seen += batch.rows
                    for norm in norms:
                        # A mean weighted by rows, in which the first batch replaces the old values.
                        norm.training, norm.momentum = True, batch.rows / seen
                    network.run(batch.inputs)
        if team.is_shared:
            shared_statistics(team, [own for norm in norms for own in norm.buffers()], seen)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.training, norm.momentum = False, momentum
