"""`export`: building the file, and checking it against the posterior."""

import importlib.util
import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.base.batches import Inputs
from dubito.base.data import input_batches
from dubito.base.files import as_path, replacing, require_writable
from dubito.base.randomness import seeded
from dubito.base.settings import whole_number
from dubito.errors import FitError, InputError, summarise
from dubito.exporting import summaries
from dubito.inference.beliefs import Empirical
from dubito.inference.draws import Draws
from dubito.inference.laplace.gaussian import BlockGaussian
from dubito.inference.posterior import NetworkPosterior, Posterior, as_posterior
from dubito.inference.stacking import Stacked
from dubito.predictive import Predictive
from dubito.tables.posterior import TablePosterior

if TYPE_CHECKING:
    from dubito.exporting.graphs import Graph

_TOLERANCE, _ROWS = 1e-4, 64
#: Protocol buffers hold less than 2 GiB.
_MAX_BYTES = 2**31 - 2**26


class Exported(NamedTuple):
    """What was written.

    Attributes:
        inputs: The graph's, by name.
        outputs: The same.
        draws: How many it holds.
        mismatch: The largest difference from `predict`, as a share of each output's size.
        thinning_cost: What thinning added to the NLL on `data`, in nats. None without thinning.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    draws: int
    mismatch: float
    thinning_cost: float | None


class _Built(NamedTuple):
    feed: dict[str, Any]
    #: Each output's name in the graph, and its values according to the posterior.
    outputs: dict[str, tuple[str, Any]]
    draws: int


def export(
    posterior: Posterior,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    draws: int | None = None,
    data: Any = None,
) -> Exported:
    """Write one ONNX file with a free number of rows. It is kept only if it matches `predict`.

    Its outputs are `mean`, `std`, `aleatoric` and `epistemic`, or for classes `probs`, `entropy`,
    `aleatoric` and `epistemic`; a table's has `unfamiliar` too. This needs `dubito[onnx]`.

    Args:
        example_inputs: One batch, which fixes all sizes but the rows. A table model needs none.
        draws: Keep only so many, for a smaller and faster file.
        data: Unseen rows with targets, on which the cost of that is measured.
    """
    require_writable(path := as_path(path))
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("exporting needs more packages: pip install 'dubito[onnx]'.")
    from dubito.exporting.graphs import Graph

    posterior, cost = as_posterior(posterior, "export").to("cpu"), None
    if draws is not None:
        if data is None:
            raise InputError("thinning needs unseen rows with targets, to say what it costs.")
        whole, posterior = posterior, _thinned(posterior, whole_number("draws", draws, at_least=2))
        cost = (posterior._pointwise(data)["nll"] - whole._pointwise(data)["nll"]).mean().item()
    if sum(t.nbytes for t in _network_of(posterior)._stored()[1].values()) > _MAX_BYTES:
        raise InputError("an ONNX file holds under 2 GiB. Keep fewer draws, or use a last layer.")
    graph, notes = Graph(), {}
    with torch.inference_mode(False), seeded(0, torch.device("cpu")):
        if isinstance(posterior, TablePosterior):
            built = _of_a_table(graph, posterior)
            notes = {"target": posterior._encoding.outcome.name}
            notes |= {"classes": json.dumps(posterior.classes)} if posterior.classes else {}
        else:
            built = _of_a_network(graph, _network_of(posterior), example_inputs)
    content = graph.model(built.feed, built.outputs, notes)
    error = _largest_error(content, built)
    with replacing(path) as file:
        file.write(content)
    return Exported(tuple(built.feed), tuple(built.outputs), built.draws, error, cost)


def _network_of(posterior: Posterior) -> NetworkPosterior:
    inner = posterior._inner if isinstance(posterior, TablePosterior) else posterior
    if not isinstance(inner, NetworkPosterior):
        raise InputError(
            "a stack has no graph. Export its best member."
            if isinstance(inner, Stacked)
            else "an exact model has no graph. Export a network, or serve it from its own file."
        )
    return inner


def _thinned(posterior: Posterior, count: int) -> Posterior:
    from dubito.exporting.networks import are_stored

    inner = _network_of(posterior)
    if not are_stored(inner.belief):
        raise InputError("its draws are not stored. Set their number in the method, with draws=.")
    if count >= len(inner.draws):
        return posterior
    # Evenly, so that each chain keeps its share.
    kept: Draws = inner.draws[((torch.arange(count) + 0.5) * len(inner.draws) / count).long()]
    inner = replace(inner, draws=kept, belief=Empirical(), chains=1)
    return replace(posterior, _inner=inner) if isinstance(posterior, TablePosterior) else inner


def _of_a_network(graph: "Graph", posterior: NetworkPosterior, given: Any) -> _Built:
    if given is None:
        raise InputError("export needs example_inputs: one batch, as predict takes it.")
    inputs = next(input_batches(given, posterior.network.placement))
    if not inputs.rows:
        raise InputError(
            "the inputs must be tensors with the rows first, which the model treats one by one."
        )
    inputs = inputs.take(torch.arange(min(_ROWS, max(3, inputs.rows))) % inputs.rows)
    inputs.require_finite()
    names = _input_names(inputs)
    outputs, draws = _summaries(graph, posterior, posterior, inputs, names)
    return _Built(
        {n: t.numpy() for n, t in zip(names, inputs.tensors, strict=True)}, outputs, draws
    )


def _of_a_table(graph: "Graph", posterior: TablePosterior) -> _Built:
    from dubito.exporting import columns

    encoding = posterior._encoding
    if isinstance(_network_of(posterior).belief, BlockGaussian):
        raise InputError(
            "Laplace over all weights has no graph. Fit without --method, or with swag."
        )
    names = [_unlike_outputs(feature.name) for feature in encoding.features]
    values = columns.examples(encoding)
    encoded, marks = columns.add(graph, encoding, names, values)
    inputs, unfamiliar = encoding.of_values(iter(values), len(values[0]))
    outputs, draws = _summaries(
        graph, posterior, _network_of(posterior), Inputs((inputs,), {}), [encoded]
    )
    given = map(columns.as_given, encoding.features, values)
    return _Built(
        dict(zip(names, given, strict=True)),
        outputs | {"unfamiliar": (marks, unfamiliar.numpy())},
        draws,
    )


def _summaries(
    graph: "Graph", posterior: Posterior, inner: NetworkPosterior, inputs: Inputs, names: list[str]
) -> tuple[dict[str, tuple[str, Any]], int]:
    from dubito.exporting import networks

    scalings = summaries.temperatures(posterior._adjustments)
    plain = replace(inner, _adjustments=())._predictive(inner._outputs(inputs))
    if isinstance(posterior, TablePosterior):
        plain = posterior._encoding.outcome.predictive(plain)
    final = posterior._adjusted(plain)
    like: Predictive = plain if plain.is_classes else final
    found = networks.add(graph, inner, inputs, names)
    source = found.draws if like._components is like.outputs else found.latent
    assert source is not None
    example: Tensor = like._components.to(inner.draws.weights.dtype)
    values = graph.call(lambda c: summaries.summarised(like, scalings, c), {source: example}, 1)
    keys = summaries.OF_CLASSES if plain.is_classes else summaries.OF_NUMBERS
    expected = (getattr(final, key).double().numpy() for key in keys)
    return dict(zip(keys, zip(values, expected, strict=True), strict=True)), len(plain.outputs)


def _unlike_outputs(name: str) -> str:
    taken = {*summaries.OF_CLASSES, *summaries.OF_NUMBERS, "unfamiliar"}
    return f"input {name}" if name in taken else name


def _input_names(inputs: Inputs) -> list[str]:
    if len(inputs.tensors) == 1 and not inputs.kwargs:
        return ["input"]
    if not inputs.args and all(isinstance(value, Tensor) for value in inputs.kwargs.values()):
        return list(map(_unlike_outputs, inputs.kwargs))
    return [f"input_{index}" for index in range(len(inputs.tensors))]


def _largest_error(content: bytes, built: _Built) -> float:
    """On all the examples, and on one row alone."""
    import onnxruntime

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        parts = slice(None), slice(1)
        answers = [session.run(None, {n: v[rows] for n, v in built.feed.items()}) for rows in parts]
    except Exception as error:  # Its errors have no base class of their own.
        raise InputError(
            f"onnxruntime cannot run this model ({summarise(error)}). If it is not in float32, "
            "try that. Otherwise serve it from posterior.save."
        ) from error
    expected = {name: values.astype(float) for name, (_, values) in built.outputs.items()}
    # Each row's parts are held to their sum, and its mean to its sd too.
    total = expected["std"] ** 2 if "std" in expected else np.ones(1)
    sizes = {"aleatoric": total, "epistemic": total, "std": np.sqrt(total)}
    sizes["mean"] = np.sqrt(total) + np.std(expected.get("mean", 0))
    for rows, answer in zip(parts, answers, strict=True):
        for (name, values), own in zip(expected.items(), answer, strict=True):
            size = sizes.get(name, np.ones(1))[rows]
            same = own.shape == values[rows].shape
            miss = float(np.max(abs(own - values[rows]) / size)) if same else np.inf
            if not miss <= _TOLERANCE:
                raise FitError(f"the graph's {name} is off by {miss:.2g}, so no file was written.")
            worst = max(worst, miss)
    return worst
