"""This module fingerprints a run, so that a checkpoint serves no other and shards agree."""

import os
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import torch

from dubito import __version__
from dubito.data import Data
from dubito.errors import InputError
from dubito.inference.problem import Problem
from dubito.likelihoods import log_likelihood
from dubito.network.kernel import library
from dubito.runtime import Run, digest, seeded
from dubito.runtime.checkpoints import BEHAVIOUR, Checkpoint
from dubito.storage import codec


def of(problem: Problem, method: Any) -> dict[str, Any]:
    """Return all that a run depends on, under the words that an error uses for each part."""
    network = problem.network
    trainable = [name for name in network.tensors if name in network.layout.shapes]
    outlines = map(_outline, network.module.modules())
    settings = method, problem.likelihood, problem.prior, network.output
    return {
        "model": digest([*outlines, trainable, *network.tensors.values(), problem.starts.weights]),
        "data": [_digest_data(problem.data), _digest_data(problem.validation)],
        "settings": [_encode_settings(setting) for setting in settings],
        "batch size": problem.data.batch_size,
        "max_rows": problem.max_rows,
        BEHAVIOUR: _behaviour(problem),
    }


def require_same_everywhere(problem: Problem, method: Any, seed: int) -> None:
    """Raise unless the processes that share data will take every step alike."""
    held_out = problem.validation
    is_local = held_out is not None and not held_out.processes.is_distributed
    ours = {
        "seeds": seed,
        "settings": list(map(_encode_settings, (method, problem.likelihood, problem.prior))),
        "validation rows": _digest_data(held_out) if is_local else held_out is None,
    }
    for theirs in problem.data.processes.all_gather(ours):
        if differing := [name for name in ours if theirs[name] != ours[name]]:
            raise InputError(
                f"the processes' {differing[0]} differ. Give each the same, and wrap rows that are "
                "a process's own in db.Shard."
            )


@torch.no_grad()
def _behaviour(problem: Problem) -> list[float]:
    """Return checksums of what the model, likelihood and prior compute.

    Code cannot be compared, but its results can. Sums of positive terms round well.
    """
    network, start, batch = problem.network, problem.starts[:1], problem.sample[0]
    outputs = network.outputs(start.weights, start.buffers, batch.inputs)
    results = [outputs, log_likelihood(problem.likelihood, outputs, batch, start.log_noise)]
    results.append(problem.flat_prior().log_prob(start.weights))
    if problem.has_training_mode and batch.rows > 1:
        buffers = {name: buffer.clone() for name, buffer in start.buffers_of(0).items()}
        in_training = network.with_parameters(start.weights[0], buffers, training=True)
        with seeded(0, outputs.device), in_training:
            results.append(network.run(batch.inputs))
    values = [tensor.double().nan_to_num(0, 0, 0) for tensor in results]
    return [(tensor.abs() + tensor / 2).sum().item() for tensor in values]


def checkpointed(
    run: Run, folder: str | os.PathLike[str], parts: Mapping[str, Any], device: torch.device
) -> Run:
    """Return the run with a checkpoint in the folder, tied to `parts` and to the engine.

    Call this, and use the run, inside `exclusive(folder)`.
    """
    engine = [device.type, library.variant(), run.workers is None, run.is_cluster]
    identity = {**parts, "seed": run.seed, "device or workers": engine, "version": __version__}
    return replace(run, checkpoint=Checkpoint.open(folder, identity, device))


def _outline(part: torch.nn.Module) -> str:
    return f"{type(part).__name__}({part.extra_repr()})"


def _digest_data(data: Data | None) -> str | None:
    """Return a digest of the data and of its batching, which a run depends on too."""
    if data is None:
        return None
    return digest(v for batch in data for v in (*batch.inputs.values, batch.targets, *batch.extras))


def _encode_settings(value: Any) -> Any:
    """Encode settings as a file does, adding the fields of a user's class, which a file omits."""
    is_custom = is_dataclass(value) and not type(value).__module__.startswith("dubito.")
    tensors: dict[str, torch.Tensor] = {}
    encoded = codec.encode(value, tensors)
    return [encoded, digest([*(asdict(value).values() if is_custom else ()), *tensors.values()])]
