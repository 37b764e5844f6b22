"""Settings that users fill in are validated and printed here."""

import dataclasses
import numbers
from math import inf, isfinite
from typing import Any

import numpy as np

from dubito.errors import InputError
from dubito.registry import Registered


def whole_number(name: str, value: Any, *, at_least: int) -> int:
    """Return the value as an int, or refuse it in a message that calls it `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < at_least:
        raise InputError(f"{name} is {value!r}. It must be a whole number of at least {at_least}.")
    return int(value)


def real_number(
    name: str, value: Any, *, above: float = -inf, at_least: float = -inf, below: float = inf
) -> float:
    """Return the value as a finite float within the limits, or refuse it under `name`."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_real and above < float(value) < below and float(value) >= at_least:
        return float(value)
    limits = {"above": above, "of at least": at_least, "below": below}
    bounds = [f" {word} {limit:g}" for word, limit in limits.items() if isfinite(limit)]
    raise InputError(f"{name} is {value!r}. It must be a finite number{' and'.join(bounds)}.")


class Settings(Registered):
    """Methods, likelihoods and priors derive from this, as frozen dataclasses that users fill in.

    The validators store plain Python numbers, so that numpy's and torch's can be saved too.
    """

    def _whole(self, *names: str, at_least: int) -> None:
        for name in self._given(names):
            value = whole_number(self._label(name), getattr(self, name), at_least=at_least)
            object.__setattr__(self, name, value)

    def _real(self, *names: str, **limits: float) -> None:
        for name in self._given(names):
            value = real_number(self._label(name), getattr(self, name), **limits)
            object.__setattr__(self, name, value)

    def _weights(self, *names: str) -> None:
        """Store a number or an array of any shape as plain numbers, in nested tuples."""
        for name in self._given(names):
            given = getattr(self, name)
            try:
                values = np.array(given.tolist() if hasattr(given, "tolist") else given, float)
            except (TypeError, ValueError):
                values = np.array(np.nan)
            if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
                raise InputError(
                    f"{self._label(name)} is {given!r}. Give finite numbers of at least 0, and "
                    "not all of them 0."
                )
            object.__setattr__(self, name, _nested(values))

    def _choice(self, name: str, *options: str) -> None:
        if (value := getattr(self, name)) not in options:
            raise InputError(f"{self._label(name)} is {value!r}. Choose from {options}.")

    def _flag(self, *names: str) -> None:
        for name in self._given(names):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{self._label(name)} is {value!r}. It must be True or False.")

    def _label(self, name: str) -> str:
        return f"{type(self).__name__}'s {name}"

    def _given(self, names: tuple[str, ...]) -> list[str]:
        """Return the names, less those of the settings that were left at a default of None."""
        optional = {name for name in names if getattr(type(self), name, 0) is None}
        return [name for name in names if getattr(self, name) is not None or name not in optional]


def _nested(values: Any) -> Any:
    return tuple(map(_nested, values)) if values.ndim else values.item()


def brief(value: Any) -> str:
    """Format settings as they would be typed, without those left at their defaults."""
    if getattr(value, "ndim", 0):
        return f"tensor of shape {tuple(value.shape)}"
    if not isinstance(value, Settings) or not dataclasses.is_dataclass(value):
        return value if isinstance(value, str) else repr(value)
    given = []
    for field in dataclasses.fields(value):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(item := getattr(value, field.name), "ndim", 0) or item != default:
            given.append(f"{field.name}={repr(item) if isinstance(item, str) else brief(item)}")
    return f"{type(value).__name__}({', '.join(given)})"
