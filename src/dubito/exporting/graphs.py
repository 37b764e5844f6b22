"""This module traces functions of tensors into ONNX graphs, and joins them end to end."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript import opset20
from torch import Tensor, nn

from dubito.data import Inputs
from dubito.errors import InputError, summarise
from dubito.posterior.representations.base import DrawLoop

OPSET = 20
ML_DOMAIN = "ai.onnx.ml"
#: A trace that allows fewer rows than this has a real limit, which a batch could reach.
_UNLIMITED_ROWS = 2**20
_ERFC_DEGREE = 24
op: Any = opset20
_Arrays = Mapping[str, Any]


def _asinh(x: Any) -> Any:
    size = op.Abs(x)
    sign, root = op.Sign(x), op.Sqrt(op.Add(op.Mul(x, x), op.CastLike(1.0, x)))
    return op.Mul(sign, op.Log(op.Add(size, root)))


def _cos(x: Any) -> Any:
    quarter_turn = op.Constant(value=numpy_helper.from_array(np.array(np.pi / 2)))
    return op.Sin(op.Add(x, op.CastLike(quarter_turn, x)))


def _erfc(x: Any) -> Any:
    """Return erfc(x) = t p(t) exp(-x²) with t = 1/(1 + |x|/2), to a relative error of 1e-13."""
    from scipy.special import erfcx

    def constant(value: float) -> Any:
        return op.CastLike(op.Constant(value=numpy_helper.from_array(np.array(value))), x)

    series = np.polynomial.chebyshev.chebinterpolate(
        lambda u: erfcx(4 / (u + 1) - 2) * 2 / (u + 1), _ERFC_DEGREE
    )
    t = op.Div(constant(2.0), op.Add(constant(2.0), op.Abs(x)))
    u, (*lower, highest) = (
        op.Sub(op.Add(t, t), constant(1.0)),
        np.polynomial.chebyshev.cheb2poly(series),
    )
    total = constant(highest)
    for coefficient in reversed(lower):
        total = op.Add(op.Mul(total, u), constant(coefficient))
    tail = op.Mul(op.Mul(t, total), op.Exp(op.Neg(op.Mul(x, x))))
    return op.Where(op.Less(x, constant(0.0)), op.Sub(constant(2.0), tail), tail)


#: onnxruntime lacks these in float64, in which tables are encoded and summarised.
_IN_FLOAT64: Any = {
    torch.ops.aten.asinh.default: _asinh,
    torch.ops.aten.cos.default: _cos,
    torch.ops.aten.erfc.default: _erfc,
}


class _Function(nn.Module):
    """This module wraps a function of tensors, since `torch.export` takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, tensors: list[Tensor]) -> Any:
        return self._function(*tensors)


class Graph:
    """A graph collects ONNX nodes, and knows their values by name.

    The names within each traced function are kept apart by a prefix.
    """

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._count = 0

    def call(
        self, function: Callable[..., list[Tensor]], values: Mapping[str, Tensor], row_axis: int = 0
    ) -> list[str]:
        """Add a function of the named values, traced on these examples, and name its results."""
        graph = self._traced(function, list(values.values()), [row_axis] * len(values))
        self._nodes += _linked(graph, list(values))
        self._constants += graph.initializer
        return [output.name for output in graph.output]

    def scan(self, loop: DrawLoop, inputs: Inputs, names: Sequence[str]) -> str:
        """Add the loop over draws on the named values, and return the name of its outputs.

        `inputs` are examples of those values.
        """
        count = len(loop.stacks)

        def body(*tensors: Tensor) -> list[Tensor]:
            return [loop.body(tensors[:count], inputs.with_tensors(tensors[count:]))]

        examples = [stack[0] for stack in loop.stacks] + inputs.tensors
        graph = self._traced(body, examples, [None] * count + [0] * len(names))
        slices = list(graph.input)[:count]
        nodes = _linked(graph, [*(value.name for value in slices), *names])
        (output,) = graph.output
        result = helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, None)
        self._constants += graph.initializer
        stacks = [self.constant(stack) for stack in loop.stacks]
        subgraph = helper.make_graph(nodes, "draw", slices, [result])
        return self.node("Scan", stacks, body=subgraph, num_scan_inputs=count)

    def node(self, kind: str, inputs: Sequence[str], **attributes: Any) -> str:
        """Add one ONNX operator, and return the name of its output."""
        self._nodes.append(helper.make_node(kind, inputs, [name := self._name()], **attributes))
        return name

    def constant(self, tensor: Tensor) -> str:
        self._constants.append(numpy_helper.from_array(tensor.numpy(), name := self._name()))
        return name

    def model(
        self, inputs: _Arrays, outputs: _Arrays, values: Sequence[str], notes: Mapping[str, str]
    ) -> bytes:
        """Return the bytes of the finished file.

        `inputs` and `outputs` hold example arrays, and the named `values` become the outputs.
        """
        pairs = zip(values, outputs, strict=True)
        nodes = self._nodes + [helper.make_node("Identity", [v], [name]) for v, name in pairs]
        input_infos = [_value_info(name, example) for name, example in inputs.items()]
        output_infos = [_value_info(name, example) for name, example in outputs.items()]
        graph = helper.make_graph(nodes, "posterior", input_infos, output_infos, self._constants)
        sets = [helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, 2)]
        model = helper.make_model(graph, opset_imports=sets, ir_version=10, producer_name="dubito")
        helper.set_model_props(model, dict(notes))
        return model.SerializeToString()

    def _name(self) -> str:
        self._count += 1
        return f"dubito/{self._count}"

    def _traced(self, function: Callable[..., Any], examples: list[Tensor], axes: list[Any]) -> Any:
        """Return the function as an ONNX graph. `axes` has each example's row axis, or None."""
        shapes = [None if axis is None else {axis: torch.export.Dim.DYNAMIC} for axis in axes]
        options: dict[str, Any] = {"opset_version": OPSET, "verbose": False, "dynamo": True}
        try:
            with _quietly():
                module, args = _Function(function), ([example.clone() for example in examples],)
                program = torch.export.export(module, args, dynamic_shapes=(shapes,), strict=False)
                _require_any_rows(program)
                result = torch.onnx.export(program, custom_translation_table=_IN_FLOAT64, **options)
        except InputError:
            raise
        except Exception as error:  # Tracing fails in as many ways as there are models.
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise InputError(
                f"torch cannot write this model for any number of rows ({summarise(cause)}). "
                "Branches on values are the usual cause. Serve it from posterior.save instead."
            ) from error
        assert result is not None
        graph = result.model_proto.graph
        for node in graph.node:  # These hold stack traces, with the exporting user's paths.
            del node.metadata_props[:]
        return onnx.compose.add_prefix_graph(graph, self._name() + "/")


def _require_any_rows(program: torch.export.ExportedProgram) -> None:
    """Refuse a trace that holds only up to some number of rows.

    Tracing narrows the range of a size without a word, and the graph is wrong beyond it.
    """
    for symbol, allowed in program.range_constraints.items():
        if symbol.is_symbol and symbol.name.startswith("s") and allowed.upper < _UNLIMITED_ROWS:
            raise InputError(
                f"the model takes another path beyond {allowed.upper} rows, as when it splits its "
                "batch. Export it without that, or serve it from posterior.save."
            )


def _linked(graph: Any, names: Sequence[str]) -> list[Any]:
    """Return the graph's nodes, after those that feed its inputs from the named values."""
    pairs = zip(names, (value.name for value in graph.input), strict=True)
    links = [helper.make_node("Identity", [old], [new]) for old, new in pairs if old != new]
    return links + list(graph.node)


def _value_info(name: str, example: Any) -> Any:
    """Declare a value with the example's type and shape, and any number of rows."""
    kind = helper.np_dtype_to_tensor_dtype(example.dtype)
    return helper.make_tensor_value_info(name, kind, ["rows", *example.shape[1:]])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which talks a lot. What matters is found by running the file."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
