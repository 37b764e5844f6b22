"""Roles are what the user has said of a table's columns."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import numpy as np

from dubito.errors import InputError
from dubito.tables.encoding import Task
from dubito.tables.table import Table, quoted

#: These roles each name one column.
_OF_COLUMNS = ("time", "group", "weight", "event", "exposure")
#: What says that the target is a number, and the tasks that each goes with.
_TASKS = {
    "min": ("regression", "ordinal"),
    "max": ("regression", "ordinal"),
    "event": ("regression",),
    "exposure": ("count",),
}

_OF_COUNTS = (("min", 0), ("max", math.inf))


@dataclass(frozen=True, kw_only=True)
class Roles:
    """`fit_table` explains each role."""

    task: Task | None = None
    drop: Any = ()
    keep: Any = ()
    time: str | None = None
    group: str | None = None
    independent: bool = False
    min: float | None = None
    max: float | None = None
    weight: str | None = None
    event: str | None = None
    exposure: str | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *get_args(Task)):
            raise InputError(f"task is {self.task!r}. Choose from {get_args(Task)}.")
        for name in _OF_COLUMNS:
            if not isinstance(given := getattr(self, name), str | None):
                raise InputError(f"{name} is {given!r}. Give the name of one column.")
        if not isinstance(self.independent, bool | np.bool_):
            raise InputError(f"independent is {self.independent!r}. Give True or False.")
        for name in ("time", "group"):
            if getattr(self, name) is not None and self.independent:
                raise InputError(f"--independent and --{name} contradict each other. Give one.")
        for name in ("drop", "keep"):
            given = getattr(self, name)
            is_many = isinstance(given, Iterable) and not isinstance(given, str)
            names = given if is_many else [] if given is None else [given]
            object.__setattr__(self, name, list(map(str, names)))
        self._settle_the_target()

    def _settle_the_target(self) -> None:
        for name in ("min", "max"):
            if (given := getattr(self, name)) is not None:
                if not isinstance(given, Real) or math.isnan(given):
                    raise InputError(f"{name} is {given!r}. Give a number.")
                object.__setattr__(self, name, float(given))
        low, high = (
            (-math.inf if self.min is None else self.min),
            (math.inf if self.max is None else self.max),
        )
        if low >= high:
            raise InputError(
                f"the range from {low:g} to {high:g} is empty. --min must be below --max."
            )
        task = "count" if self.exposure is not None and self.task in (None, "number") else self.task
        for name, tasks in _TASKS.items():
            if getattr(self, name) is not None:
                is_implied = task == "count" and (name, getattr(self, name)) in _OF_COUNTS
                if task not in (None, "number", *tasks) and not is_implied:
                    other = "--exposure" if task != self.task else f"--task {task}"
                    raise InputError(f"--{name} does not go with {other}. Leave one out.")
                task = task or "number"
        object.__setattr__(self, "task", task)

    def named(self, table: Table, target: str) -> dict[str, str]:
        """Return the column of each role that has one, if no column has two."""
        given = {role: getattr(self, role) for role in _OF_COLUMNS}
        named = {role: table.find(name) for role, name in given.items() if name is not None}
        taken = {table.find(name): "dropped" for name in self.drop} | {
            table.find(target): "the target"
        }
        for role, name in named.items():
            # Counts may be weighted by their exposure.
            if name in taken and (role, taken[name]) != ("exposure", "the weight"):
                raise InputError(f"{quoted(name)} is {taken[name]}, so it cannot be the {role}.")
            taken[name] = f"the {role}"
        return named
