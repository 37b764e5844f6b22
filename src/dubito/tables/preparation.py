"""This module turns a table that has been read into rows to fit, and says what it assumed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.runtime import require_memory
from dubito.tables.encoding import CategoryFeature, ClassOutcome, Encoding, NumberOutcome, Task
from dubito.tables.encoding.columns import learn_labels
from dubito.tables.encoding.notices import about_missing_targets
from dubito.tables.encoding.outcomes import number_outcome
from dubito.tables.encoding.schema import standardised_targets
from dubito.tables.limits import MIN_ROWS
from dubito.tables.models.splits import FOLDS
from dubito.tables.structure import copies, terms, timing
from dubito.tables.structure.copies import Codes
from dubito.tables.structure.discovery import Findings, Search
from dubito.tables.table import Table, listed, quoted

_WAY_OUT = "--independent turns this off."


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Roles are what the user has said of the columns. `fit_table` explains each."""

    task: Task | None = None
    drop: Any = ()
    keep: Any = ()
    time: str | None = None
    group: str | None = None
    independent: bool = False

    def __post_init__(self) -> None:
        if self.task not in (None, *get_args(Task)):
            raise InputError(f"task is {self.task!r}. Choose from {get_args(Task)}.")
        for name in ("time", "group"):
            if not isinstance(given := getattr(self, name), str | None):
                raise InputError(f"{name} is {given!r}. Give the name of one column.")
            if given is not None and self.independent:
                raise InputError(f"--independent and --{name} contradict each other. Give one.")
        if not isinstance(self.independent, bool | np.bool_):
            raise InputError(f"independent is {self.independent!r}. Give True or False.")
        for name in ("drop", "keep"):
            given = getattr(self, name)
            is_many = isinstance(given, Iterable) and not isinstance(given, str)
            names = given if is_many else [] if given is None else [given]
            object.__setattr__(self, name, list(map(str, names)))


@dataclass(frozen=True)
class Prepared:
    """This holds a table's distinct rows that have a target, and all that was learnt of them.

    Attributes:
        table: All rows that have a target, copies too.
        encoding: With the design of the default model.
        plain: For a network alone.
        rows, repeats: The distinct rows' places in the table, and how many rows each stands for.
        clusters: A code for each row, shared by those that must stay in one fold.
        are_groups: The clusters are groups or near copies, and new rows may be of new ones.
        named: The columns that the user has named as the "time" and the "group".
    """

    table: Table
    encoding: Encoding
    plain: Encoding
    values: Tensor
    targets: Tensor
    rows: Codes
    repeats: Codes
    clusters: Codes | None
    are_groups: bool
    named: dict[str, str]
    notices: list[str]

    def encoding_for(self, method: str, *, has_terms: bool) -> Encoding:
        """Return a method's encoding, or refuse a method that cannot model what was asked for."""
        outcome = self.encoding.outcome
        if self.named and not has_terms:
            raise InputError(
                f"--method {method} cannot model --{next(iter(self.named))}. Leave --method out, "
                "or use linear or logistic."
            )
        encoding = self.encoding if has_terms else self.plain
        if method not in ("linear", "gp") or not isinstance(outcome, NumberOutcome):
            return encoding
        transform, written = outcome.transform if has_terms else None, outcome.number_format
        outcome = number_outcome(outcome.name, self.targets.numpy(), written, transform, plain=True)
        return replace(encoding, outcome=replace(outcome, extrapolates=True))

    def notices_for(self, method: str, *, has_terms: bool) -> list[str]:
        design = self.encoding.design
        if has_terms or design is None or (design.time is None and design.group is None):
            return self.notices
        lack = f"--method {method} has no trend and no effects of groups, though it is scored as if"
        return [*self.notices, f"{lack} it had. The default, linear and logistic have them."]


def prepare(table: Table, target: str, roles: Roles) -> Prepared:
    """Learn the encoding, leave out copies, find the time and the groups, and choose the terms."""
    named = _named(table, target, roles)
    keep, group_name = [*roles.keep, *named.values()], named.get("group")

    def learn(rows: Table) -> tuple[Encoding, list[str]]:
        return Encoding.learn(rows, target, roles.task, roles.drop, keep, group=group_name)

    encoding, notices = learn(table)
    labelled = encoding.labelled(table)
    notices[:0] = about_missing_targets(len(table), len(labelled), table, encoding.outcome)
    what = f"{len(labelled):,} rows of {encoding.width:,} inputs"
    remedy = "Drop columns, or take a part of the rows."
    require_memory(10 * 4 * len(labelled) * encoding.width, torch.device("cpu"), what, remedy)
    values, targets = encoding.values(labelled), encoding.outcome.targets(labelled)
    repeats = copies.repeats(values.numpy(), targets.numpy(), _numbers(encoding))
    if not MIN_ROWS <= len(rows := np.flatnonzero(repeats)) < len(repeats):
        rows, repeats, distinct = np.arange(len(repeats)), np.ones_like(repeats), labelled
    else:
        distinct, repeats = labelled.rows(rows), repeats[rows]
        encoding, said = learn(distinct)
        notices += [notice for notice in said if notice not in notices]
        notices.append(
            f"{len(labelled) - len(rows):,} rows are exact copies of others, and no new evidence. "
            "Each row is fitted once, and scored as often as it occurs."
        )
        values, targets = encoding.values(distinct), encoding.outcome.targets(distinct)
        encoding = _keeping_class_shares(encoding, targets, repeats)
    time, group = (_index(encoding, values, role, named.get(role)) for role in ("time", "group"))
    found = Search(encoding, values, targets).run(time, group, is_independent=roles.independent)
    notices += _about(found, encoding, named)
    if found.names:
        encoding = _with_labels(encoding, distinct, found.names)
        values = encoding.values(distinct)
    clusters = found.clusters
    if found.group is not None:
        codes = values[:, found.group].numpy()  # A label that was not kept has one row.
        clusters = copies.codes_of([np.where(codes < 0, -1 - np.arange(len(codes)), codes)])
    if not (are_groups := clusters is not None):
        clusters = copies.same_inputs(values.numpy(), _numbers(encoding))
    additive = terms.chosen(encoding, values, targets, found).familiar_with(values)
    plain = replace(additive, design=None)
    if additive.features != encoding.features:
        plain = replace(plain, features=encoding.features).familiar_with(values)
    return Prepared(
        labelled,
        additive,
        plain,
        values,
        targets,
        rows,
        repeats,
        clusters,
        are_groups,
        named,
        notices,
    )


def _named(table: Table, target: str, roles: Roles) -> dict[str, str]:
    """Return the columns that are named as the time and the group, if they can be."""
    given = {"time": roles.time, "group": roles.group}
    named = {role: table.find(name) for role, name in given.items() if name is not None}
    taken = {table.find(name): "dropped" for name in roles.drop} | {
        table.find(target): "the target"
    }
    for role, name in named.items():
        if name in taken:
            raise InputError(f"{quoted(name)} is {taken[name]}, so it cannot be the {role}.")
        taken[name] = f"the {role}"
    return named


def _numbers(encoding: Encoding) -> list[int]:
    return [i for i, f in enumerate(encoding.features) if not isinstance(f, CategoryFeature)]


def _index(encoding: Encoding, values: Tensor, role: str, name: str | None) -> int | None:
    """Return the index of a named feature, or refuse one that cannot have its role."""
    if name is None:
        return None
    problem = f"{quoted(name)} cannot be the {role}:"
    if reason := dict(encoding.set_aside).get(name):
        raise InputError(f"{problem} {reason.partition(';')[0]}.")
    index = encoding.names.index(name)
    if role == "time" and isinstance(encoding.features[index], CategoryFeature):
        raise InputError(f"{problem} it holds labels. Give dates, such as 2024-03-01, or numbers.")
    count = len(timing.distinct(values[:, index].numpy()))
    if count < (least := timing.MIN_TIMES if role == "time" else FOLDS):
        raise InputError(f"{problem} it has {count} different values, and scoring needs {least}.")
    return index


def _keeping_class_shares(encoding: Encoding, targets: Tensor, repeats: Codes) -> Encoding:
    """Keep the classes as common as the table has them, since it may be balanced on purpose."""
    if not isinstance(encoding.outcome, ClassOutcome):
        return encoding
    logs = np.log(np.bincount(targets, repeats) / np.bincount(targets))
    return replace(encoding, outcome=replace(encoding.outcome, log_repeats=tuple(logs.tolist())))


def _with_labels(encoding: Encoding, table: Table, columns: Sequence[int]) -> Encoding:
    """Learn these columns of whole numbers again, as labels."""
    features, targets = list(encoding.features), standardised_targets(encoding.outcome, table)
    for column in columns:
        feature = learn_labels(table, features[column].name, targets, keep=True)
        assert not isinstance(feature, str)
        features[column] = feature
    return replace(encoding, features=tuple(features))


def _about(found: Findings, encoding: Encoding, named: dict[str, str]) -> list[str]:
    """Return a notice of each thing that was found, and not given."""
    names, target, notices = encoding.names, quoted(encoding.outcome.name), []
    if found.names:
        notices.append(
            f"The numbers in {listed([names[i] for i in found.names])} are taken as labels, since "
            f"each has an effect of its own, unlike its neighbours'. {_WAY_OUT}"
        )
    if found.time is not None and "time" not in named:
        notices.append(
            f"{target} changes over {quoted(names[found.time])}, which is taken as the time, as "
            f"with --time. {_WAY_OUT}"
        )
    if found.group is not None and "group" not in named:
        notices.append(
            f"Rows with one {quoted(names[found.group])} are alike, so it is taken as their group, "
            f"as with --group. {_WAY_OUT}"
        )
    if found.clusters is not None:
        notices.append(
            f"The rows fall into {found.clusters.max() + 1:,} clusters of near copies, as repeated "
            "measurements do, so whole clusters are held out for the scores. If a column says "
            "whose each row is, give it with --group."
        )
    return notices
