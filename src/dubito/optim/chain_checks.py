"""This module checks a chain that a user's loop has run, with settings of their choice."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from dubito.checks import Check, judge, roughly
from dubito.diagnostics import fit_checks, held_out_checks, quality
from dubito.inference import Problem, Segments, batch_norm_layers
from dubito.methods.sgmcmc.temperatures import temperature_check
from dubito.network import engines
from dubito.posterior import Draws, NetworkPosterior

#: By kind of temperature and by parameter, pairs of what was measured and what was aimed at.
Readings = Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]

LONGER = "Run longer, leave out the first draws, and take more steps between the others."
_GIVE_THE_MODEL = "Give the sampler the model itself, or call collect(model)."
#: The weights' norm may grow so much where validation rows show harm, and where there are none.
#: On handwritten digits, harmless runs grew by up to 2.5, and clearly harmful ones by 3.5 or more.
_MAX_GROWTH, _MAX_UNCHECKED_GROWTH = 1.5, 2.5
#: Growth is excused if it costs fewer nats. Its harm is a few huge misses, which no test can prove.
_HARMLESS = 0.03
#: The sampler's `rows` may be off by this factor, as when a last small batch is dropped.
_ROWS_SLACK = 1.25


def temperatures(readings: Readings, problem: Problem) -> tuple[list[Check], dict[str, float]]:
    """Return the checks of `db.SGMCMC` on the measured temperatures, and their means by tensor."""
    checks, estimates, sizes = [], {}, problem.tensor_sizes()
    for kind, series in readings.items():
        # A tensor that was frozen for a time has fewer readings, and is judged with its like.
        by_count: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name in filter(series.get, sizes):
            measured, aims = torch.tensor(series[name], dtype=torch.float64).T
            estimates[f"{kind}_temperature/{name}"] = measured.mean().item()
            if len(ratios := (measured / aims)[aims > 0]):
                by_count[len(ratios)][name] = ratios
        for columns in by_count.values():
            table = torch.stack(list(columns.values()), dim=1)
            tensors = Segments({name: sizes[name] for name in columns})
            remedy = "Lower lr, or use larger batches."
            checks.append(temperature_check(kind, table, tensors, 1, remedy))
    return checks, estimates


def rows(problem: Problem, given: int) -> list[Check]:
    """Warn if the sampler was told another size than the data have, or else return nothing.

    A loss that is a mean over tokens or outputs needs their number, so that passes too.
    """
    values = sum(b.targets.numel() for b in problem.sample) / sum(b.rows for b in problem.sample)
    if problem.rows / _ROWS_SLACK <= given <= _ROWS_SLACK * problem.rows * max(1, values):
        return []
    finding = f"The sampler was given rows={given:,}, and the data have {problem.rows:,}."
    remedy = (
        "So the data counted for too little. Give it the number of training rows, which is not "
        "the length of a loader or of an (X, y) pair."
        if given < problem.rows
        else "Unless these are only a part of the training rows, the posterior is too narrow."
    )
    return [judge("row_count", given / problem.rows, finding, remedy, warn=True)]


def growth(problem: Problem, posterior: NetworkPosterior) -> list[Check]:
    """Warn if a trained network's weights have spread far beyond their size, or return nothing.

    Weights that the data leave free spread over the prior, and a prior that is much wider than the
    trained weights then spoils unseen rows while the training rows still look well. Validation
    rows that show no harm settle the matter.
    """
    before = problem.starts.weights.norm().item()
    ratio = posterior.draws.weights.norm(dim=1).max().item() / max(before, 1e-30)
    limit = _MAX_UNCHECKED_GROWTH if problem.validation is None else _MAX_GROWTH
    if ratio <= limit or problem.is_linear:
        return []
    if [check.verdict for check in fit_checks.looks_trained(problem)] != ["ok"]:
        return []
    remedy = "Lower temperature, or raise prior_precision."
    if problem.validation is None:
        remedy = f"That often spoils unseen rows. Give validation data to find out. {remedy}"
    else:
        point = quality.with_noise_from_validation(problem, quality.point_estimate(problem))
        values, of_point = (each.pointwise(problem.validation) for each in (posterior, point))
        gains = held_out_checks.against_the_point(values, held_out_checks.Baselines(of_point))
        if any(gain.value > -_HARMLESS for gain in gains):
            return []
    finding = f"The weights have spread to {roughly(ratio)} times the size of the trained ones."
    return [judge("growth", ratio, finding, remedy, warn=True)]


def unseen_buffers(problem: Problem, names: Sequence[str]) -> list[Check]:
    """Warn of buffers that move in training, were not collected, and cannot be computed again."""
    norms = batch_norm_layers(problem)
    lost = [name for name in names if name.rpartition(".")[0] not in norms]
    if not lost:
        return []
    finding = f"{lost[0]} changes in training and was not collected, so all draws share its last."
    return [judge("buffers", len(lost), finding, _GIVE_THE_MODEL, warn=True)]


def padding(problem: Problem, draws: Draws) -> list[Check]:
    """Warn if the sampler moved a padding row that the predictions use, or else return nothing."""
    network, last = problem.network, draws[-1:]
    inputs = problem.sample[0].inputs
    for name, (row, _) in network.layout.padding_rows.items():
        if name in draws.buffers:
            table, start = last.buffers[name].clone(), problem.starts.buffers[name]
            table[:, row] = start[:, row]
            pinned = replace(last, buffers={**last.buffers, name: table})
            moved, still = (network.outputs(d.weights, d.buffers, inputs) for d in (last, pinned))
            if not engines.agree(moved, still):
                shift = (table - last.buffers[name]).abs().max().item()
                finding = f"The padding row of {name} gets no gradient, and noise has moved it."
                remedy = "Give the sampler the model itself, so that it holds the row still."
                return [judge("padding", shift, finding, remedy, warn=True)]
    return []
