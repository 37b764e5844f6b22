"""A model's input may be an object that holds tensors, as a graph or a dataclass does."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_graph(value: Any) -> bool:
    """Tell whether this keeps its tensors as PyTorch Geometric's graphs and batches do."""
    return hasattr(type(value), "stores") and hasattr(type(value), "apply")


def is_container(value: Any) -> bool:
    """Tell whether this is a graph, or an object with a tensor among its attributes."""
    if isinstance(value, Tensor | nn.Module | type) or hasattr(type(value), "__array__"):
        return False
    return is_graph(value) or bool(_tensor_attributes(value))


def rebuilt(container: Any, convert: Callable[[Tensor], Any]) -> Any:
    """Return a shallow copy with each tensor converted. A model may then assign to the copy."""
    other = copy.copy(container)
    if is_graph(container):
        return other.apply(lambda value: convert(value) if isinstance(value, Tensor) else value)
    for name, tensor in _tensor_attributes(container).items():
        object.__setattr__(other, name, convert(tensor))
    return other


def _tensor_attributes(value: Any) -> dict[str, Tensor]:
    attributes = getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):  # It may have slots.
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: item for name, item in attributes.items() if isinstance(item, Tensor)}
