"""A design lists the terms that stand beside a table's network, and lays out their coefficients.

    location = network(x) + intercept + β·x + Σ effects

The coefficients fall into families, and each family has one prior sd, which is inferred.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dubito.registry import Registered
from dubito.tables.encoding import terms
from dubito.tables.encoding.bases import Basis, Drift, Line
from dubito.tables.encoding.features import CategoryFeature, Feature
from dubito.tables.encoding.terms import Term, TermMatrix

#: The families of the intercept, whose sd is fixed, and of the inputs' straight lines.
INTERCEPT, INPUTS = 0, 1
#: Fewer labels than this say too little of their own sd, and share that of the other inputs.
_OWN_FAMILY_LABELS = 5


@dataclass(frozen=True)
class Effect(Registered):
    """An effect is the product of some bases, with coefficients of their own for each label.

    With no basis it is a label's intercept, and with no label it serves all rows alike.

    Attributes:
        label: The index of a feature. All its new labels share one more set of coefficients.
    """

    bases: tuple[Basis, ...] = ()
    label: int | None = None

    @property
    def width(self) -> int:
        return int(np.prod([basis.width for basis in self.bases]))

    def __call__(self, values: Tensor) -> Tensor:
        columns = torch.ones_like(values[:, :1])
        for basis in self.bases:
            columns = (columns[:, :, None] * basis(values)[:, None]).flatten(1)
        return columns


class Block(NamedTuple):
    """A block holds the coefficients that one column of labels looks up, label after label.

    Attributes:
        labels: How many sets there are, with the last for new labels.
        width: How many coefficients each set has.
        start: The place of the first among all coefficients.
    """

    column: int
    labels: int
    width: int
    start: int

    @property
    def place(self) -> slice:
        return slice(self.start, self.start + self.labels * self.width)


class Layout(NamedTuple):
    """A layout places the dense coefficients first, and then the blocks.

    Attributes:
        families: Each coefficient's. Those of the design's effects come last, in their order.
        sources: For each dense coefficient, the network's input that it goes with, or -1.
        spares: The dense coefficients that stand for new labels.
    """

    dense: int
    blocks: tuple[Block, ...]
    families: NDArray[np.int64]
    sources: NDArray[np.int64]
    spares: list[int]

    @property
    def look_ups(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def width(self) -> int:
        """Return the columns of a row: the dense ones, the indices and their values."""
        return self.dense + 2 * self.look_ups


@dataclass(frozen=True)
class Design(Registered):
    """A design gives every feature a linear term, unless an effect has taken it over.

    Attributes:
        lines: The features whose linear term is not squashed, as their input to the network is.
        time, group: The indices of the features that say when a row is from, and whose it is.
        omitted: Features that have no linear term.
    """

    lines: tuple[Line, ...] = ()
    effects: tuple[Effect, ...] = ()
    time: int | None = None
    group: int | None = None
    omitted: tuple[int, ...] = ()

    def over(self, times: NDArray[np.float64]) -> "Design":
        """Return this design with its drifts laid over these distinct times."""

        def laid(effect: Effect) -> Effect:
            bases = (b.over(times) if isinstance(b, Drift) else b for b in effect.bases)
            return replace(effect, bases=tuple(bases))

        return replace(self, effects=tuple(map(laid, self.effects)))


class DesignMatrix:
    """A design matrix evaluates a design for the values of these features."""

    def __init__(self, design: Design, features: Sequence[Feature]) -> None:
        lines, families, sources = {line.column: line for line in design.lines}, [INTERCEPT], [-1]
        taken = {effect.label for effect in design.effects if not effect.bases}
        taken |= {design.time, *design.omitted}
        own_family, by_column, spares, place = itertools.count(INPUTS + 1), [], [], 0
        for column, feature in enumerate(features):
            linear = [] if column in taken else _linear_terms(feature, lines.get(column))
            has_own = isinstance(feature, CategoryFeature) and len(linear) > _OWN_FAMILY_LABELS
            families += [next(own_family) if has_own else INPUTS] * len(linear)
            spares += [len(families) - 1] * (isinstance(feature, CategoryFeature) and bool(linear))
            inputs = len(feature.terms())
            sources += [place + i if i < inputs else -1 for i in range(len(linear))]
            by_column.append(linear)
            place += inputs
        self._linear, self._effects = TermMatrix(by_column), design.effects
        #: The family of each of the design's effects.
        self.effect_families = [next(own_family) for _ in design.effects]
        families += self._families(None)
        dense, blocks = len(families), []
        for label in sorted({e.label for e in design.effects if e.label is not None}):
            feature, of_one = features[label], self._families(label)
            assert isinstance(feature, CategoryFeature)
            blocks.append(Block(label, feature.count + 1, len(of_one), len(families)))
            families += of_one * blocks[-1].labels
        sources += [-1] * (dense - len(sources))
        self.layout = Layout(dense, tuple(blocks), np.array(families), np.array(sources), spares)

    def __call__(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Map values `(rows, features)` to `(rows, layout.width)`."""
        dense = [Effect()(values), self._linear(values, dtype), *self._columns(values, None)]
        indices, looked_up = [], list[Tensor]()
        for block in self.layout.blocks:
            codes = values[:, block.column, None]
            codes = torch.where((codes >= 0) & (codes < block.labels), codes, block.labels - 1)
            places = values.new_tensor(range(block.start, block.start + block.width))
            indices.append(codes.detach().floor() * block.width + places)
            looked_up += self._columns(values, block.column)
        return torch.cat([part.to(dtype) for part in (*dense, *indices, *looked_up)], 1)

    def _columns(self, values: Tensor, label: int | None) -> Iterator[Tensor]:
        return (effect(values) for effect in self._effects if effect.label == label)

    def _families(self, label: int | None) -> list[int]:
        pairs = zip(self.effect_families, self._effects, strict=True)
        return [family for family, e in pairs if e.label == label for _ in range(e.width)]


def _linear_terms(feature: Feature, line: Line | None) -> list[Term]:
    if isinstance(feature, CategoryFeature):
        known = [Term(torch.eq, (code,)) for code in range(feature.count)]
        return [*known, Term(terms.is_outside, (0, feature.count - 1))]
    chosen = feature.scale.terms()[:1] if feature.time_input else feature.terms()
    if line is not None:
        chosen[0] = Term(terms.straight, (feature.scale.median, line.centre, line.sd))
    return chosen
