"""One codec turns Dubito's objects into JSON and named tensors, and back.

| Value | JSON |
|---|---|
| a `Registered` dataclass | `{"class": key, "settings": {field: value}}` |
| any object of the user's own | `{"custom": name}` |
| a mapping | `{"pairs": [[key, value]]}`, which keeps the order of a prior's patterns |
| a tensor | `{"tensor": name}` |
| an infinite number | `{"float": "inf"}` |
| a list or a tuple | a list, which comes back as a tuple |
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from dubito.errors import InputError
from dubito.registry import CLASSES

Value = TypeVar("Value")

#: The metadata of a dataclass field that files leave out.
TRANSIENT = {"transient": True}


@dataclass(frozen=True)
class Custom:
    """This stands for the user's own class or function, of which a file holds only the name."""

    name: str

    def __repr__(self) -> str:
        return self.name


def encode(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Return the value as JSON, and add its tensors to `tensors` under their paths within it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors[name := path.rstrip("/")] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"pairs": [[k, encode(v, tensors, f"{path}{k}/")] for k, v in value.items()]}
    if isinstance(value, tuple | list):
        return [encode(item, tensors, f"{path}{index}/") for index, item in enumerate(value)]
    if not type(value).__module__.startswith("dubito."):
        return {"custom": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, Custom) or isinstance(value := value.stored(), Custom):
        return {"custom": value.name}
    names = [f.name for f in fields(value) if f.init and f.metadata != TRANSIENT]
    settings = {name: encode(getattr(value, name), tensors, f"{path}{name}/") for name in names}
    return {"class": value.namespace + type(value).__name__, "settings": settings}


def decode(
    stored: Any, tensors: Mapping[str, Tensor], finish: Callable[[Any], Any] = lambda built: built
) -> Any:
    """Invert `encode`. A class is looked up in the registry, and is never imported by its name.

    Args:
        finish: Receives each dataclass as it is built, and returns what takes its place.
    """
    match stored:
        case list():
            return tuple(decode(item, tensors, finish) for item in stored)
        case {"float": text}:
            return float(text)
        case {"tensor": name}:
            return tensors[name]
        case {"custom": name}:
            return Custom(name)
        case {"pairs": pairs}:
            return dict(decode(pairs, tensors, finish))
        case {"class": key, "settings": settings}:
            names = inspect.signature(CLASSES[key]).parameters if key in CLASSES else None
            unknown = [key] if names is None else [f"{key}.{n}" for n in settings if n not in names]
            if unknown:
                raise InputError(f"this Dubito does not know {unknown[0]!r}. Upgrade Dubito.")
            values = {name: decode(item, tensors, finish) for name, item in settings.items()}
            return finish(CLASSES[key](**values))
    return stored


def map_tensors(value: Value, change: Callable[[Tensor], Tensor]) -> Value:
    """Return a copy of a value that can be stored, with `change` applied to each tensor in it."""
    tensors: dict[str, Tensor] = {}
    stored = encode(value, tensors)
    return decode(stored, {name: change(tensor) for name, tensor in tensors.items()})
