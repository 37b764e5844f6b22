"""All that a run depends on, so that a checkpoint serves no other."""

import os
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from dubito.base.checkpoints import Checkpoint, digest
from dubito.base.data import Data
from dubito.base.run import Run
from dubito.base.settings import describe
from dubito.inference.problem import Problem
from dubito.network.kernel import library


def of(problem: Problem, method: Any) -> dict[str, Any]:
    network = problem.network
    trainable = [name for name in network.tensors if name in network.layout.shapes]
    return {
        "model": digest(
            [
                *map(_outline, network.module.modules()),
                trainable,
                *network.tensors.values(),
                problem.starts.weights,
            ]
        ),
        "data": [_of_data(problem.data), _of_data(problem.validation)],
        "settings": [
            _of_settings(one) for one in (method, problem.likelihood, problem.prior, network.output)
        ],
    }


def checkpointed(
    run: Run, folder: str | os.PathLike[str], parts: Mapping[str, Any], device: torch.device
) -> Run:
    try:
        release = version("dubito")
    except PackageNotFoundError:  # It runs from its source.
        release = ""
    engine = [device.type, library.variant(), run.workers is None, run.is_cluster]
    identity = {**parts, "seed": run.seed, "device or workers": engine, "version": release}
    return replace(run, checkpoint=Checkpoint.open(folder, identity, device))


def _outline(part: torch.nn.Module) -> str:
    return f"{type(part).__name__}({part.extra_repr()})"


def _of_data(data: Data | None) -> str | None:
    """With its batches, which a run depends on too."""
    if data is None:
        return None
    values = (value for batch in data for value in (*batch.inputs.values, batch.targets))
    return digest(values)


def _of_settings(value: Any) -> Any:
    """A file holds only the name of a user's own class, but here its fields count."""
    is_own = is_dataclass(value) and not type(value).__module__.startswith("dubito.")
    return [describe(value), digest(asdict(value).values()) if is_own else None]
