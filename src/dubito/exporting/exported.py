"""`export` builds an ONNX file, and checks it against the posterior."""

import importlib.util
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.data import Inputs
from dubito.errors import FitError, InputError, summarise
from dubito.posterior import Empirical, LaplaceGaussian, NetworkPosterior, Outputs
from dubito.posterior.base import Posterior, with_data
from dubito.posterior.stacked import StackedPosterior
from dubito.predictive import Conformal
from dubito.predictive.mixture import CLASS_SUMMARIES, NUMBER_SUMMARIES
from dubito.runtime import seeded
from dubito.settings import whole_number
from dubito.storage.files import as_path, replacing, require_writable
from dubito.tables.posterior import TablePosterior

if TYPE_CHECKING:
    from dubito.exporting.graphs import Graph

#: The file may differ from `predict` by this share of an output's size, as rounding makes it do.
_TOLERANCE = 1e-4
#: Tracing would fix a size of 0 or 1, and more rows than the upper bound only slow the check.
_MIN_ROWS, _MAX_ROWS = 3, 64
#: Protocol buffers hold less than 2 GiB.
_MAX_BYTES = 2**31 - 2**26


class Exported(NamedTuple):
    """`export` returns this record of the file that it wrote.

    Attributes:
        inputs: The names of the graph's inputs.
        outputs: The names of its outputs.
        draws: The number of draws that it holds.
        mismatch: The largest difference from `predict`, as a share of each output's size.
        thinning_cost: What thinning added to the NLL on `data`, in nats. None without thinning.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    draws: int
    mismatch: float
    thinning_cost: float | None


def export(
    posterior: Any,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    draws: int | None = None,
    data: Any = None,
) -> Exported:
    """Write one ONNX file with a free number of rows. It is kept only if it matches `predict`.

    Its outputs are `mean`, `std`, `aleatoric` and `epistemic`, or for classes `probs`, `entropy`,
    `aleatoric` and `epistemic`, and then `unfamiliar` and `novelty`. This needs `dubito[onnx]`.

    Args:
        posterior: Or a fitted estimator.
        example_inputs: One batch, which fixes all sizes but the rows. A table model needs none.
        draws: Keep only so many draws, for a smaller and faster file.
        data: Unseen rows with targets, on which the cost of that is measured.
    """
    require_writable(path := as_path(path))
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("exporting needs more packages: pip install 'dubito[onnx]'.")
    from dubito.exporting.graphs import Graph

    (posterior, data), cost = with_data(posterior, data, "export"), None
    if draws is not None:
        if data is None:
            raise InputError("thinning needs unseen rows with targets, to say what it costs.")
        whole, posterior = posterior, _thinned(posterior, whole_number("draws", draws, at_least=2))
        cost = (posterior.pointwise(data)["nll"] - whole.pointwise(data)["nll"]).mean().item()
    posterior = posterior.to("cpu")
    if sum(tensor.nbytes for tensor in _tensors_of(posterior)) > _MAX_BYTES:
        raise InputError("an ONNX file holds under 2 GiB. Keep fewer draws, or use a last layer.")
    if any(isinstance(adjustment, Conformal) for adjustment in posterior.adjustments):
        raise InputError(
            "the graph has no intervals or sets, so conformal calibration would be lost. "
            "Export the posterior from before it."
        )
    graph, notes = Graph(), {}
    with torch.inference_mode(False), torch.no_grad(), seeded(0, torch.device("cpu")):
        if isinstance(posterior, TablePosterior):
            arguments, names, feed = _table_inputs(graph, posterior)
            notes = {"target": posterior.encoding.outcome.name}
            notes |= {"classes": json.dumps(posterior.classes)} if posterior.classes else {}
            named = zip(feed, posterior.encoding.features, strict=True)
            salts = {name: salt for name, f in named if (salt := getattr(f, "salt", None))}
            notes |= {"salts": json.dumps(salts)} if salts else {}
        else:
            arguments, names, feed = _network_inputs(posterior, example_inputs)
        outputs = posterior.outputs(posterior.encode(arguments)[0])
        expected = _in_float64(posterior.answers(arguments))
        values = _add_pipeline(graph, posterior, arguments, names, outputs)
    answers = {name: tensor.numpy() for name, tensor in expected.items()}
    content = graph.model(feed, answers, values, notes)
    error = _largest_error(content, feed, answers)
    with replacing(path) as file:
        file.write(content)
    return Exported(tuple(feed), tuple(answers), len(outputs.draws), error, cost)


def _add_pipeline(
    graph: "Graph", posterior: Posterior, arguments: Inputs, names: list[str], example: Outputs
) -> list[str]:
    """Trace the posterior's own stages, and return the names of their results in the graph."""
    inner, (inputs, extras) = _network_of(posterior), posterior.encode(arguments)
    values = dict(zip(names, arguments.tensors, strict=True))

    def for_network(*tensors: Tensor) -> list[Tensor]:
        """Return a table's encoded rows, what finishes their outputs, and its flags."""
        assert isinstance(posterior, TablePosterior)
        given, flags = posterior.encode(arguments.with_tensors(tensors))
        _, encoded, finishing = posterior.network_inputs(given)
        return [encoded, *finishing.values(), *flags.values()]

    def pipeline(*tensors: Tensor) -> list[Tensor]:
        return list(_in_float64(posterior.answers(arguments.with_tensors(tensors))).values())

    def summaries(draws: Tensor, *others: Tensor) -> list[Tensor]:
        """Summarise draws, given what finishes a table's or else a network's novelty."""
        outputs = Outputs(draws, log_noise=example.log_noise)
        if isinstance(posterior, TablePosterior):
            outputs = posterior.finished(outputs, **dict(zip(finishing, others, strict=True)))
        elif others:
            outputs = outputs._replace(novelty=others[0])
        flags = {} if outputs.novelty is None else posterior.flags(inputs, outputs)
        return list(_in_float64(posterior.predictive(outputs).summaries() | flags).values())

    finishing: dict[str, Tensor] = {}
    if isinstance(posterior, TablePosterior):
        _, encoded, finishing = posterior.network_inputs(inputs)
        example = inner.outputs(inputs := Inputs((encoded,), {}))
    if (loop := inner.representation.draw_loop(inner.network, inner.draws, inputs)) is None:
        return graph.call(pipeline, values)
    # A trace would repeat the network for each draw, so the stages go around a loop of ONNX's.
    names = graph.call(for_network, values) if isinstance(posterior, TablePosterior) else names
    named = dict(zip(names, inputs.tensors, strict=False))
    results = {graph.scan(loop, inputs, list(named)): example.draws}
    results |= dict(zip(names[1:], finishing.values(), strict=False))
    if inner.familiarity is not None:
        (name,) = graph.call(lambda *t: [inner.distances(inputs.with_tensors(t))], named)
        results[name] = inner.distances(inputs)
    return graph.call(summaries, results, row_axis=1) + names[len(names) - len(extras) :]


def _tensors_of(posterior: Posterior) -> Iterable[Tensor]:
    return replace(_network_of(posterior), estimates={}).serialise()[1].values()


def _in_float64(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.double() if t.is_floating_point() else t for name, t in outputs.items()}


def _network_inputs(posterior: Posterior, given: Any) -> tuple[Inputs, list[str], dict[str, Any]]:
    """Return example arguments for the pipeline, their names in the graph, and the file's feed."""
    if given is None:
        raise InputError("export needs example_inputs: one batch, as predict takes it.")
    inputs = next(iter(posterior.input_batches(given)))
    if not inputs.rows:
        raise InputError(
            "the inputs must be tensors with the rows first, which the model treats one by one."
        )
    inputs = inputs.take(torch.arange(min(_MAX_ROWS, max(_MIN_ROWS, inputs.rows))) % inputs.rows)
    inputs.require_finite()
    names = _input_names(inputs)
    return inputs, names, {name: t.numpy() for name, t in zip(names, inputs.tensors, strict=True)}


def _table_inputs(
    graph: "Graph", posterior: TablePosterior
) -> tuple[Inputs, list[str], dict[str, Any]]:
    """Return what `_network_inputs` does for a table, whose examples are made up."""
    from dubito.exporting import columns

    if isinstance(_network_of(posterior).representation, LaplaceGaussian):
        raise InputError(
            "Laplace over all weights has no graph. Fit without --method, or with swag."
        )
    features, values = posterior.encoding.features, columns.examples(posterior.encoding)
    if unread := [f.name for f in features if not getattr(f, "is_read", True)]:
        raise InputError(
            f'a graph needs every input as a column, and "{unread[0]}" is none. Put the groups '
            "into X, and name that column with the setting group."
        )
    names = [_unlike_outputs(feature.name) for feature in features]
    feed = dict(zip(names, map(columns.as_given, features, values), strict=True))
    matrix = torch.from_numpy(np.stack(values, axis=1))
    return Inputs((matrix,), {}), [columns.add_matrix(graph, features, names)], feed


def _network_of(posterior: Posterior) -> NetworkPosterior:
    """Return the network's posterior that this one is or wraps, and refuse any other kind."""
    inner = posterior.inner if isinstance(posterior, TablePosterior) else posterior
    if not isinstance(inner, NetworkPosterior):
        raise InputError(
            "a stack has no graph. Export its best member."
            if isinstance(inner, StackedPosterior)
            else "an exact model has no graph. Export a network, or serve it from its own file."
        )
    return inner


def _thinned(posterior: Posterior, count: int) -> Posterior:
    """Keep `count` of the stored draws, spaced evenly so that each chain keeps its share."""
    inner = _network_of(posterior)
    if not inner.representation.has_stored_draws:
        raise InputError("its draws are not stored. Set their number in the method, with draws=.")
    if count >= len(inner.draws):
        return posterior
    index = ((torch.arange(count) + 0.5) * len(inner.draws) / count).long()
    index[0] *= inner.familiarity is None  # Novelty is measured under the first draw.
    thinned = inner.draws[index]
    inner = replace(inner, draws=thinned, representation=Empirical(), chains=1)
    return replace(posterior, inner=inner) if isinstance(posterior, TablePosterior) else inner


def _unlike_outputs(name: str) -> str:
    """Return an input's name, with a prefix if an output has that name already."""
    taken = {*CLASS_SUMMARIES, *NUMBER_SUMMARIES, "novelty", "unfamiliar"}
    return f"input {name}" if name in taken else name


def _input_names(inputs: Inputs) -> list[str]:
    if len(inputs.tensors) == 1 and not inputs.kwargs:
        return ["input"]
    if not inputs.args and all(isinstance(value, Tensor) for value in inputs.kwargs.values()):
        return list(map(_unlike_outputs, inputs.kwargs))
    return [f"input_{index}" for index in range(len(inputs.tensors))]


def _largest_error(content: bytes, feed: Mapping[str, Any], answers: Mapping[str, Any]) -> float:
    """Return the file's largest relative error, on all the examples and on one row alone.

    It raises `FitError` if that is beyond the tolerance.
    """
    import onnxruntime

    options, worst = onnxruntime.SessionOptions(), 0.0
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        parts = slice(None), slice(1)
        served = [session.run(None, {n: v[rows] for n, v in feed.items()}) for rows in parts]
    except Exception as error:  # Its errors have no base class of their own.
        raise InputError(
            f"onnxruntime cannot run this model ({summarise(error)}). If it is not in float32, "
            "try that. Otherwise serve it from posterior.save."
        ) from error
    expected = {name: values.astype(float) for name, values in answers.items()}
    # Each row's parts are held to their sum, and its mean to its sd too.
    total = expected["std"] ** 2 if "std" in expected else np.ones(1)
    # A variance has twice the relative error of its sd.
    sizes = {"aleatoric": 2 * total, "epistemic": 2 * total, "std": np.sqrt(total)}
    # Novelty divides a difference of large squares by a small sd, and so has a digit less.
    sizes["novelty"] = 10 * (1 + abs(expected.get("novelty", np.zeros(1))))
    sizes["mean"] = np.sqrt(total) + np.std(expected.get("mean", 0))
    for rows, answer in zip(parts, served, strict=True):
        for (name, values), actual in zip(expected.items(), answer, strict=True):
            size = sizes.get(name, np.ones(1))[rows]
            same_shape = actual.shape == values[rows].shape
            miss = float(np.max(abs(actual - values[rows]) / size)) if same_shape else np.inf
            if not miss <= _TOLERANCE:
                raise FitError(f"the graph's {name} is off by {miss:.2g}, so no file was written.")
            worst = max(worst, miss)
    return worst
