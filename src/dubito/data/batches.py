"""This module reads a batch, in whatever form it arrives, as model arguments and targets."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubito.data import containers, frames, sparse
from dubito.errors import InputError, TrustWarning, summarise
from dubito.runtime import BUDGET, is_traced

#: Takes a batch as the user's loader yields it. It returns the inputs, the targets and any weights
#: of the rows, or one mapping with "labels".
BatchReader = Callable[[Any], Any]
#: An encoder-decoder of transformers takes these in the place of the labels.
DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")


class Placement(NamedTuple):
    """A placement says where a model's inputs must be, and in what form it was fitted to them.

    Attributes:
        by_rows: The model treats rows one by one.
        arguments: How many positional inputs it was given, where that is known.
        columns: The column names of each data frame that it was given.
        keeps_sparse: Sparse inputs stay as they are until they are cut into rows.
        takes_labels: The model's outputs depend on `labels`, as a decoder's do on those before.
        reader: The user's `batch=`. Other data than the training rows may do without it.
        insists_on_reader: These are the training rows.
        is_rescaled: The reader changed the inputs' values, so raw ones look right but are not.
    """

    device: torch.device
    dtype: torch.dtype
    by_rows: bool = True
    arguments: int | None = None
    columns: frames.FrameColumns = ()
    keeps_sparse: bool = False
    takes_labels: bool = False
    reader: BatchReader | None = None
    insists_on_reader: bool = False
    is_rescaled: bool = False

    def read(self, batch: Any) -> Any:
        """Apply the reader, which may pop items from a dict without harm to the user's."""
        assert self.reader is not None
        return self.reader(dict(batch) if type(batch) is dict else batch)

    def warn_of_unread(self) -> None:
        """Warn if it matters that some inputs did not go through the reader."""
        if self.is_rescaled:
            warnings.warn(
                "batch= changed the values of the training inputs, and has not been applied to "
                "these. Unless you changed them in the same way, the answers are wrong. Give a "
                "DataLoader of batches like the training data's, and give db.load batch= too.",
                TrustWarning,
                stacklevel=2,
            )

    def fitted_to(self, inputs: "Inputs") -> "Placement":
        """Return this placement with the form of the training inputs."""
        return self._replace(arguments=len(inputs.args), columns=inputs.columns)

    def put(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device, and cast it if it is floating-point."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)


@dataclass(frozen=True)
class Inputs:
    """Inputs hold the arguments of one call of the model.

    Attributes:
        columns: The column names of each data frame that they were read from.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_rows: bool = True
    columns: frames.FrameColumns = ()

    @classmethod
    def of(cls, given: Any, placement: Placement, *, detach: bool = True) -> "Inputs":
        """Read a tensor or an array, a sequence of arguments, or a mapping of keywords."""

        def convert(value: Any) -> Tensor:
            keeps_graph = isinstance(value, Tensor) and not detach
            if hasattr(type(value), "tocoo"):
                return sparse.from_scipy(value)
            return value if keeps_graph else as_tensor(value, "the inputs")

        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        if isinstance(given, Mapping):
            kwargs = {k: v for k, v in given.items() if k != "labels" or placement.takes_labels}
        elif isinstance(given, tuple | list) and not is_nested_numbers(given):
            args = tuple(given)
        else:
            is_ready = is_array(given) or containers.is_container(given)
            args = (given if is_ready else convert(given),)
        if placement.takes_labels and not kwargs.keys() & {"labels", *DECODER_INPUTS}:
            raise InputError(
                "the model predicts each token from those before it, so its inputs need "
                '"labels" or "decoder_input_ids" too.'
            )
        args, kwargs = frames.matched((args, kwargs), placement.columns)
        inputs = cls(args, kwargs, placement.by_rows, frames.columns_of((args, kwargs)))
        inputs = inputs.map(lambda v: placement.put(convert(v)) if is_array(v) else v)
        return inputs if placement.keeps_sparse else inputs.compact()

    @property
    def values(self) -> list[Any]:
        """Return the arguments, with any containers among them replaced by what they hold."""
        leaves: list[Any] = []
        self.map(lambda value: leaves.append(value) or value)  # type: ignore[func-returns-value]
        return leaves

    @property
    def outer_values(self) -> list[Any]:
        """Return the same, but with objects such as graphs left whole."""
        leaves: list[Any] = []
        self.map(leaves.append, opens_objects=False)
        return leaves

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.values if isinstance(value, Tensor)]

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    @property
    def pairs(self) -> float:
        """Return the number of pairs of elements that share a row, summed over the rows."""
        return self.elements**2 / (self.rows or 1)

    @property
    def rows(self) -> int | None:
        """Return the length that all arguments share, or None if they cannot be cut into rows."""
        lengths = [
            value.shape[0] if isinstance(value, Tensor) and value.ndim else None
            for value in self.outer_values
            if not isinstance(value, bool | int | float | str | None)
        ]
        # Under torch.export a length may be a symbol, which any comparison would pin down.
        is_known = self.by_rows and all(isinstance(length, int) for length in lengths)
        return lengths[0] if is_known and len(set(lengths)) == 1 else None

    @property
    def is_traced(self) -> bool:
        return is_traced(*self.tensors)

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)

    def grad_mode(self) -> contextlib.AbstractContextManager[Any]:
        """Record a graph only if these inputs ask for one. A trace is left to record its own."""
        if self.is_traced:
            return contextlib.nullcontext()
        return torch.set_grad_enabled(self.requires_grad)

    @property
    def has_sparse_rows(self) -> bool:
        """Return whether any input is sparse and can be cut, which a graph's adjacency cannot."""
        return any(map(sparse.is_sparse, self.tensors)) and self.rows is not None

    @property
    def dense_rows(self) -> int:
        """Return how many rows, but at least one, may be made dense at once."""
        return max(1, BUDGET * (self.rows or 1) // max(1, self.elements))

    def compact(self) -> "Inputs":
        """Make sparse rows dense where they fit in one pass, and otherwise quick to cut."""
        return self.map_tensors(sparse.compact) if self.has_sparse_rows else self

    def take(self, rows: slice | Tensor) -> "Inputs":
        """Return some rows. Sparse ones become dense, unless very many are picked by index."""
        if isinstance(rows, slice) and rows == slice(None):
            return self.map_tensors(sparse.dense) if self.has_sparse_rows else self
        return self.map_tensors(lambda tensor: sparse.take(tensor, rows))

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.map(lambda value: change(value) if isinstance(value, Tensor) else value)

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Inputs":
        """Return the same arguments, with others in the place of `self.tensors`."""
        remaining = iter(tensors)
        return self.map_tensors(lambda _: next(remaining))

    def require_finite(self, rows_before: int = 0) -> None:
        """Refuse NaN and infinity, but in an object, of which the model may use only a part."""
        tensors = [value for value in self.outer_values if isinstance(value, Tensor)]
        for tensor in tensors:
            # A mask that is added to attention scores holds -inf by design.
            is_mask = tensor.ndim > 1 and len(tensors) > 1 and _is_additive_mask(tensor)
            if not is_mask:
                require_finite(tensor, "the inputs", rows_before)

    def map(self, convert: Callable[[Any], Any], *, opens_objects: bool = True) -> "Inputs":
        """Apply `convert` to every argument, looking inside whatever holds arrays."""

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor):
                return convert(value)
            if type(value) is dict:
                return {key: visit(item) for key, item in value.items()}
            # Lists of numbers or of text are opaque, and so are never cut into rows.
            if type(value) in (list, tuple) and any(is_array(v) or type(v) is dict for v in value):
                return type(value)(map(visit, value))
            if opens_objects and containers.is_container(value):
                return containers.rebuilt(value, convert)
            return convert(value)

        return Inputs(tuple(map(visit, self.args)), visit(self.kwargs), self.by_rows, self.columns)


class Batch(NamedTuple):
    """A batch holds the inputs and the targets of the same rows.

    Attributes:
        labelled: It came as one mapping with "labels", so the model may compute a loss of its own.
        offsets: What is added to the model's outputs before the likelihood reads them.
        weights: A factor on each row's log-likelihood, or on each of its targets'.
        bounds: `(rows, 2)`. Where these differ, the target is only known to lie between them.
        probabilities: Soft labels, with the classes last. Each target is then a label drawn from
            them, for whatever needs a single one.
    """

    inputs: Inputs
    targets: Tensor
    labelled: bool = False
    offsets: Tensor | None = None
    weights: Tensor | None = None
    bounds: Tensor | None = None
    probabilities: Tensor | None = None

    @classmethod
    def of(cls, given: Any, placement: Placement) -> "Batch":
        """Read an `(inputs, targets)` pair, a mapping with "labels", or what the reader takes."""
        if isinstance(given, Batch):
            extras = (None if t is None else t.to(placement.device) for t in given.extras)
            placed = given.inputs.map_tensors(placement.put)
            return cls(placed, given.targets.to(placement.device), given.labelled, *extras)
        inputs, targets, weights = _parts(given, placement)
        targets = sparse.dense(as_tensor(targets, "the targets")).to(placement.device)
        if targets.ndim == 0:
            raise InputError(
                "a batch has a single number as its targets, so it looks like one row. "
                "Put the rows in a DataLoader, or give (X, y)."
            )
        labelled = isinstance(inputs, Mapping) and "labels" in inputs
        if placement.takes_labels and isinstance(inputs, Mapping):
            inputs = {"labels": targets, **inputs}
        weights = None if weights is None else _row_weights(weights, targets)
        return cls(Inputs.of(inputs, placement), targets, labelled, weights=weights)

    @property
    def rows(self) -> int:
        return len(self.targets)

    @property
    def divisible(self) -> bool:
        """Return whether the inputs can be cut into rows that match the targets."""
        return self.inputs.rows == self.rows

    @property
    def extras(self) -> tuple[Tensor | None, ...]:
        """Return what it may carry for each row, beside the inputs and the targets."""
        return self.offsets, self.weights, self.bounds, self.probabilities

    def weights_like(self, elements: Tensor) -> Tensor:
        """Return a weight for each of the target elements `(rows, ...)`, in their shape."""
        if self.weights is None:
            return torch.ones_like(elements, dtype=torch.float32)
        by_row = self.weights.reshape(self.rows, -1)
        return by_row.expand(-1, elements[0].numel()).reshape(elements.shape)

    def take(self, rows: slice | Tensor) -> "Batch":
        extras = (None if tensor is None else tensor[rows] for tensor in self.extras)
        return Batch(self.inputs.take(rows), self.targets[rows], self.labelled, *extras)

    def with_inputs(self, table: Tensor) -> "Batch":
        return self._replace(inputs=Inputs((table,), {}))

    def split(self, rows: int) -> Iterator["Batch"]:
        """Cut it into batches of so many rows, but of at least one, where it can be cut."""
        if self.inputs.has_sparse_rows:
            rows = min(rows, self.inputs.dense_rows)
        if not self.divisible or (step := max(1, rows)) >= self.rows:
            yield self.take(slice(None)) if self.divisible else self
        else:
            yield from (self.take(slice(i, i + step)) for i in range(0, self.rows, step))


def _parts(given: Any, placement: Placement) -> tuple[Any, Any, Any]:
    """Return a batch's inputs, its targets, and its weights or None."""
    is_pair, is_read = isinstance(given, tuple | list) and len(given) == 2, False
    if placement.reader is not None:
        try:
            given, is_read = placement.read(given), True
        except Exception as error:
            is_plain = is_pair or (isinstance(given, Mapping) and "labels" in given)
            if placement.insists_on_reader or not is_plain:
                kind = type(given).__name__
                raise InputError(f"batch= fails on a {kind} ({summarise(error)}).") from error
    if not is_read:
        placement.warn_of_unread()
    if isinstance(given, Mapping):
        if "labels" not in given:
            raise InputError(
                f'a batch is a mapping with the keys {list(given)} and no "labels". Put the '
                'targets under "labels", give (inputs, targets), or say where they are by batch=.'
            )
        return given, given["labels"], None
    if isinstance(given, tuple | list) and len(given) in (2, 2 + is_read):
        return given[0], given[1], given[2] if len(given) > 2 else None
    size = f" of {len(given)} items" if isinstance(given, tuple | list) else ""
    if is_read:
        raise InputError(
            f"batch= returns a {type(given).__name__}{size}. It must return (inputs, targets) or "
            "(inputs, targets, weights)."
        )
    raise InputError(
        f"a batch is a {type(given).__name__}{size}. It must be (inputs, targets), with several "
        'inputs in a tuple of their own, or a mapping with "labels". For any other form, give fit '
        "or load a function batch= that returns (inputs, targets) or (inputs, targets, weights)."
    )


def is_rescaled(given: Any, inputs: Inputs) -> bool:
    """Tell whether a reader made an input that has the size of a tensor in `given`, and is none."""
    raw = Inputs((dict(given) if isinstance(given, Mapping) else given,), {})
    dense = [tensor for tensor in raw.tensors if not sparse.is_sparse(tensor)]

    def is_new(tensor: Tensor) -> bool:
        alike = [t.flatten().to(tensor) for t in dense if t.numel() == tensor.numel()]
        return bool(alike) and not any(torch.equal(t, tensor.flatten()) for t in alike)

    return any(
        is_new(t) for t in inputs.tensors if t.is_floating_point() and not sparse.is_sparse(t)
    )


def _row_weights(given: Any, targets: Tensor) -> Tensor:
    weights = as_tensor(given, "the weights").to(targets.device)
    if weights.shape not in (targets.shape[:1], (len(targets), 1)):
        raise InputError(
            f"the weights have shape {tuple(weights.shape)}, and the batch has {len(targets)} "
            "rows. Give one weight for each row."
        )
    if not (is_valid := weights.isfinite() & (weights >= 0)).all():
        raise InputError(f"a row's weight is {weights[~is_valid][0]:g}. It must be 0 or more.")
    return weights.flatten().to(torch.promote_types(weights.dtype, torch.float32))


def join(batches: Sequence[Batch]) -> list[Batch]:
    """Concatenate neighbouring batches that share a signature, keeping the order of the rows."""
    runs: list[list[Batch]] = []
    for batch in batches:
        can_join = runs and batch.divisible and runs[-1][0].divisible
        if can_join and batch_signature(batch) == batch_signature(runs[-1][0]):
            runs[-1].append(batch)
        else:
            runs.append([batch])
    return [run[0] if len(run) == 1 else _concatenate(run) for run in runs]


def batch_signature(batch: Batch) -> list[Any]:
    """Return what two batches share if they differ only in their rows."""
    extras = [None if tensor is None else tensor.shape[1:] for tensor in batch.extras]
    return [*inputs_signature(batch.inputs), (batch.targets.shape[1:], batch.targets.dtype), extras]


def inputs_signature(inputs: Inputs) -> list[Any]:
    """Return what two sets of inputs share if they differ only in their rows."""
    forms = [
        (v.shape[1:], v.dtype, v.layout) if isinstance(v, Tensor) else v for v in inputs.values
    ]
    return [*inputs.kwargs, *forms]


def concatenated(parts: Sequence[Inputs]) -> Inputs:
    """Return the rows of inputs that share a signature, one after another."""
    columns = zip(*(map(sparse.by_rows, part.tensors) for part in parts), strict=True)
    return parts[0].with_tensors(map(torch.cat, columns)).compact()


def _concatenate(batches: Sequence[Batch]) -> Batch:
    inputs = concatenated([batch.inputs for batch in batches])
    targets = torch.cat([batch.targets for batch in batches])
    columns: Any = zip(*(batch.extras for batch in batches), strict=True)
    extras = (None if parts[0] is None else torch.cat(parts) for parts in columns)
    return Batch(inputs, targets, batches[0].labelled, *extras)


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array__") or hasattr(type(value), "tocoo")


def is_nested_numbers(value: Any) -> bool:
    """Return whether this is a number or a nested list of them, judging by its first item."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | np.number)


def as_tensor(value: Any, what: str) -> Tensor:
    """Return a detached tensor, without a copy where possible. `what` names it in an error."""
    if isinstance(value, Tensor):
        return value.detach()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # Read-only arrays: we never write.
            array = np.asarray(value, order="C")
            # A frame whose columns differ in type gives objects.
            return torch.as_tensor(array.astype(float) if array.dtype == object else array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{what} are a {type(value).__name__} that does not hold only numbers. "
            "Give a tensor or a numeric array."
        ) from error


def require_finite(tensor: Tensor, what: str, rows_before: int = 0) -> None:
    """Refuse NaN or infinity, naming the first such row as counted from `rows_before`."""
    tensor = sparse.by_rows(tensor)
    values = tensor.values() if tensor.is_sparse else tensor
    # A finite sum settles it, in a fraction of the time.
    if values.is_floating_point() and not (values.sum().isfinite() or values.isfinite().all()):
        values = torch.atleast_1d(values)
        place = tuple((~values.isfinite()).nonzero()[0].tolist())
        row = int(tensor.indices()[0, place[0]]) if tensor.is_sparse else place[0]
        raise InputError(
            f"{what} hold {values[place].item()} in row {rows_before + row} "
            "(counting from 0). Remove that row, or fill in the value."
        )


def _is_additive_mask(tensor: Tensor) -> bool:
    return not sparse.is_sparse(tensor) and bool(((tensor == 0) | (tensor == -torch.inf)).all())
