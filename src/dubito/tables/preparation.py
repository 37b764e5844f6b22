"""This module turns a table that has been read into rows to fit, and says what it assumed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubito.errors import InputError
from dubito.runtime import require_memory
from dubito.tables import kinds, weighting
from dubito.tables.encoding import (
    CategoryFeature,
    ClassOutcome,
    Encoding,
    GradeOutcome,
    NumberFeature,
    NumberOutcome,
    Observations,
)
from dubito.tables.encoding.columns import learn_labels
from dubito.tables.encoding.features import Standardiser
from dubito.tables.encoding.notices import about_missing_targets
from dubito.tables.encoding.schema import standardised_targets
from dubito.tables.encoding.targets import FEW_VALUES, learn_outcome, transformed
from dubito.tables.limits import MIN_ROWS
from dubito.tables.models.splits import FOLDS
from dubito.tables.parsing import numbers
from dubito.tables.roles import Roles
from dubito.tables.structure import copies, terms, timing
from dubito.tables.structure.copies import Codes
from dubito.tables.structure.discovery import RowDependence, StructureSearch
from dubito.tables.table import Table, listed, quoted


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
        named: The column that the user has named for each role.
    """

    table: Table
    encoding: Encoding
    plain: Encoding
    values: Tensor
    observed: Observations
    rows: Codes
    repeats: Codes
    clusters: Codes | None
    are_groups: bool
    named: dict[str, str]
    notices: list[str]

    def encoding_for(self, method: str, *, has_terms: bool) -> Encoding:
        """Return a method's encoding, or refuse a method that cannot model what was asked for."""
        outcome, encoding = self.encoding.outcome, self.encoding if has_terms else self.plain
        lacking = [] if has_terms else ["time", "group", *["event", "exposure"] * (method == "gp")]
        if asked := [f"--{role}" for role in lacking if role in self.named]:
            raise InputError(
                f"--method {method} cannot model {asked[0]}. Leave --method out, or use linear or "
                "logistic."
            )
        if method not in ("linear", "gp") or isinstance(outcome, ClassOutcome):
            return encoding
        if isinstance(outcome, NumberOutcome):
            # One Gaussian that spans both a pile and a skewed rest has a mean without measure.
            is_piled = np.isin(self.observed.targets, outcome.bounds).mean() > kinds.PILE_SHARE
            transform = outcome.transform if has_terms and not is_piled else None
            return replace(
                encoding, outcome=transformed(outcome, self.observed, transform, is_plain=True)
            )
        if has_terms:
            return encoding
        if outcome.is_declared:
            raise InputError("--method gp cannot model counts or grades. Leave --method out.")
        # A process has Gaussian noise, and keeps only the range of what was guessed.
        number = learn_outcome(self.table, outcome.name, "regression")
        assert isinstance(number, NumberOutcome)
        number = replace(number, bounds=outcome.bounds)
        return replace(encoding, outcome=transformed(number, self.observed, None, is_plain=True))

    def notices_for(self, method: str, *, has_terms: bool) -> list[str]:
        design = self.encoding.design
        if has_terms or design is None or (design.time is None and design.group is None):
            return self.notices
        lack = f"--method {method} has no trend and no effects of groups, though it is scored as if"
        return [*self.notices, f"{lack} it had. The default, linear and logistic have them."]


def prepare(table: Table, target: str, roles: Roles) -> Prepared:
    """Learn the encoding, leave out copies, find the time and the groups, and choose the terms."""
    named = roles.named(table, target)
    keep = [*roles.keep, *(named[role] for role in ("time", "group") if role in named)]

    def learn(rows: Table) -> tuple[Encoding, list[str]]:
        return Encoding.learn(rows, target, roles.task, roles.drop, keep, roles=named)

    encoding, notices = learn(table)
    distinct = labelled = encoding.labelled(table)
    notices[:0] = about_missing_targets(len(table), len(labelled), table, encoding.outcome)
    what = f"{len(labelled):,} rows of {encoding.width:,} inputs"
    remedy = "Drop columns, or take a part of the rows."
    require_memory(10 * 4 * len(labelled) * encoding.width, torch.device("cpu"), what, remedy)
    kinds.require_possible(encoding.outcome, labelled, roles)
    values = encoding.values(labelled)
    observed = encoding.observations(labelled, named.get("exposure"))
    repeats, said = _repeats(encoding, values, observed)
    if len(rows := np.flatnonzero(repeats)) < len(repeats):
        distinct, repeats = labelled.rows(rows), repeats[rows]
        encoding, again = learn(distinct)
        notices += [notice for notice in again if notice not in notices]
        values = encoding.values(distinct)
        observed = encoding.observations(distinct, named.get("exposure"))
        encoding = _keeping_class_shares(encoding, observed, repeats)
    observed, of_weights = weighting.as_counts(values, observed)
    free = encoding
    encoding = replace(free, outcome=kinds.settled(free, values, observed, roles))
    time, group = (_index(encoding, values, role, named.get(role)) for role in ("time", "group"))
    structure = StructureSearch(encoding, values, observed).run(
        time, group, is_independent=roles.independent
    )
    if structure.time is not None:
        outcome, times, targets = encoding.outcome, values[:, structure.time], observed.targets
        if (
            isinstance(outcome, GradeOutcome)
            and targets[times <= times.nanmedian()].max() < targets.max()
        ):
            outcome = kinds.settled(free, values, observed, roles, is_growing=True)
        encoding = replace(encoding, outcome=kinds.for_a_series(outcome, observed))
    notices += [
        *said,
        *_about_target(encoding, observed, roles),
        *of_weights,
        *_about(structure, encoding, named),
    ]
    if structure.names:
        encoding = _with_labels(encoding, distinct, structure.names)
        values = encoding.values(distinct)
    clusters, are_groups = _clusters(encoding, values, structure)
    additive = terms.chosen(encoding, values, observed, structure)
    if observed.exposures is not None:
        additive, encoding = (
            _with_exposure(e, distinct, named["exposure"]) for e in (additive, encoding)
        )
        values = torch.cat([values, observed.exposures[:, None]], 1)
    additive = additive.familiar_with(values)
    plain = replace(additive, design=None)
    if additive.features != encoding.features:
        plain = replace(plain, features=encoding.features).familiar_with(values)
    return Prepared(
        labelled,
        additive,
        plain,
        values,
        observed,
        rows,
        repeats,
        clusters,
        are_groups,
        named,
        notices,
    )


def _repeats(encoding: Encoding, values: Tensor, observed: Observations) -> tuple[Codes, list[str]]:
    """Return how many rows each stands for, which is 0 if it is a copy or tells nothing."""
    columns = values
    if observed.beside:
        columns = torch.cat([values, *(column[:, None] for column in observed.beside)], 1)
    repeats, notices = (
        copies.repeats(columns.numpy(), observed.targets.numpy(), _numbers(encoding)),
        [],
    )
    if not MIN_ROWS <= (count := np.count_nonzero(repeats)) < len(repeats):
        repeats = np.ones_like(repeats)
    else:
        notices.append(
            f"{len(repeats) - count:,} rows are exact copies of others, and no new evidence. "
            "Each row is fitted once, and scored as often as it occurs."
        )
    for amounts, what in (
        (observed.weights, "a weight"),
        (observed.exposures, "an exposure and a count"),
    ):
        if amounts is not None and (is_zero := amounts.numpy() == 0).any():
            repeats[is_zero] = 0
            notices.append(
                f"Skipped {is_zero.sum():,} of {len(repeats):,} rows, which have {what} of 0."
            )
    if np.count_nonzero(repeats) < MIN_ROWS:
        raise InputError(f"{notices[-1]} Fitting needs at least {MIN_ROWS} others.")
    return repeats, notices


def _clusters(
    encoding: Encoding, values: Tensor, structure: RowDependence
) -> tuple[Codes | None, bool]:
    """Return the codes of the rows that stay in one fold, and whether they are groups."""
    if structure.group is not None:
        codes = values[:, structure.group].numpy()  # A label that was not kept has one row.
        return copies.codes_of([np.where(codes < 0, -1 - np.arange(len(codes)), codes)]), True
    if structure.clusters is not None:
        return structure.clusters, True
    return copies.same_inputs(values.numpy(), _numbers(encoding)), False


def _with_exposure(encoding: Encoding, table: Table, name: str) -> Encoding:
    values, written = numbers.read(table, name)
    feature = NumberFeature(
        name=name, scale=Standardiser.of(values), number_format=written, is_exposure=True
    )
    set_aside = tuple(pair for pair in encoding.set_aside if pair[0] != name)
    return replace(encoding, features=(*encoding.features, feature), set_aside=set_aside)


def _about_target(encoding: Encoding, observed: Observations, roles: Roles) -> list[str]:
    """Return notices of what was guessed of the target."""
    outcome, rows, notices = (
        encoding.outcome,
        len(observed),
        kinds.notices(encoding.outcome, observed),
    )
    count = len(observed.targets.unique())
    is_few = count <= min(FEW_VALUES, rows / 2) and not isinstance(outcome, ClassOutcome)
    if is_few and roles.task is None:
        notices.append(
            f"{quoted(outcome.name)} has only {count} distinct values and is taken as a quantity. "
            "If they stand for classes, add --task classification."
        )
    if observed.censored is not None and observed.censored.all():
        raise InputError(
            f"{quoted(encoding.event or '')} is false in every row, so no event was seen."
        )
    return notices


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
    count = len(timing.distinct(column := values[:, index].numpy()))
    count += max(0, (column < 0).sum() - 1) * (role == "group")  # Labels that were not kept.
    if count < (least := timing.MIN_TIMES if role == "time" else FOLDS):
        raise InputError(f"{problem} it has {count} different values, and scoring needs {least}.")
    return index


def _keeping_class_shares(encoding: Encoding, observed: Observations, repeats: Codes) -> Encoding:
    """Keep the classes as common as the table has them, since it may be balanced on purpose."""
    if not isinstance(encoding.outcome, ClassOutcome) or repeats.max() == 1:
        return encoding
    logs = np.log(np.bincount(observed.targets, repeats) / np.bincount(observed.targets))
    return replace(encoding, outcome=replace(encoding.outcome, log_repeats=tuple(logs.tolist())))


def _with_labels(encoding: Encoding, table: Table, columns: Sequence[int]) -> Encoding:
    """Learn these columns of whole numbers again, as labels."""
    features, targets = list(encoding.features), standardised_targets(encoding.outcome, table)
    for column in columns:
        feature = learn_labels(table, features[column].name, targets, keep=True)
        assert not isinstance(feature, str)
        features[column] = feature
    return replace(encoding, features=tuple(features))


def _about(structure: RowDependence, encoding: Encoding, named: dict[str, str]) -> list[str]:
    """Return a notice of each thing that was found, and not given."""
    names, target, notices = encoding.names, quoted(encoding.outcome.name), []
    others = " and ".join(f"--{role}" for role in ("time", "group") if role in named)
    way_out = f"--independent{f', in place of {others},' * bool(others)} turns this off."
    if structure.names:
        notices.append(
            f"The numbers in {listed([names[i] for i in structure.names])} are taken as labels, "
            f"since they seem to name things, and not to measure them. {way_out}"
        )
    if structure.time is not None and "time" not in named:
        notices.append(
            f"{target} changes over {quoted(names[structure.time])}, which is taken as the time, "
            f"as with --time. {way_out}"
        )
    if structure.group is not None and "group" not in named:
        notices.append(
            f"Rows with one {quoted(names[structure.group])} are alike, so it is taken as their "
            f"group, as with --group. {way_out}"
        )
    if structure.clusters is not None:
        notices.append(
            f"The rows fall into {structure.clusters.max() + 1:,} clusters with nearly the same "
            "numbers, as repeated measurements of one thing do. Each cluster is scored as a new "
            "group. If a column names the person or thing measured, give it with --group."
        )
    return notices
