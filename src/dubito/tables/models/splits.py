"""This module decides which rows are held out to score a table's model, and which train it."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Each fold needs chains of its own, and the smallest budget has four.
FOLDS = 4
#: So many held-out rows settle the scores well enough, and any more are better used in training.
_MAX_HELD_OUT = 10_000
#: Each origin of a forecast is followed by this share of the times.
_HORIZON = 0.1
#: Errors are taken as independent between so many stretches after each origin.
_STRETCHES = 8
#: Beside later rows or new groups, each split holds out one row in so many at random.
_SHUFFLED_STRIDE = 16

#: How the scored rows differ from the training rows: not at all, by their time or by their group.
Kind = Literal["shuffled", "later", "new groups"]


class Split(NamedTuple):
    """A split holds the indices of its training rows, and of each kind of its test rows."""

    train: Tensor
    tests: dict[Kind, Tensor]


@dataclass(frozen=True)
class Splitter:
    """A splitter orders a table's rows, and divides them into training and test sets.

    Attributes:
        clusters: Rows with one code stay in one fold.
        are_groups: New rows may be of new clusters or of known ones, so both are scored.
        times: Each row's time, if it has any, or NaN.
        is_single: One split is enough, since the table is large.
        edges: Once the rows are ordered, where the folds that are held out begin and end.
    """

    clusters: Tensor | None = None
    are_groups: bool = False
    times: Tensor | None = None
    is_single: bool = False
    edges: tuple[int, ...] = ()

    def ordered(self, targets: Tensor, seed: int) -> tuple[Tensor, "Splitter"]:
        """Return an order in which the folds are stretches, and the splitter for that order.

        The kernel can then skip whole tiles of rows.
        """
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(targets), generator=generator)
        # Dealt out by rank like cards, so that a rare class does not land in a single fold.
        ranked = order[targets[order].argsort(stable=True)]
        dealt = [ranked[hand::FOLDS] for hand in range(FOLDS)]
        order = torch.cat([hand[torch.randperm(len(hand), generator=generator)] for hand in dealt])
        rows = len(targets)
        edges = [0, *itertools.accumulate(map(len, order.tensor_split(FOLDS)))]
        edges = [rows - min(rows // 8, _MAX_HELD_OUT), rows] if self.is_single else edges
        if self.clusters is not None:
            places = _dealt(self.clusters, targets, generator)
            by_cluster = places.argsort(stable=True)
            edges = _between_clusters(edges, places[by_cluster].numpy())
            parts = by_cluster.tensor_split(edges)
            order = torch.cat([p[torch.randperm(len(p), generator=generator)] for p in parts])
        clusters, times = (None if t is None else t[order] for t in (self.clusters, self.times))
        return order, replace(self, clusters=clusters, times=times, edges=tuple(edges))

    def splits(self, rows: int) -> list[Split]:
        """Split so many ordered rows."""
        splits = self._forward() if self.times is not None else []
        if self.are_groups or not splits:
            splits += self._folds(rows)
        if self.times is None and not self.are_groups:
            return splits
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
        stride = max(_SHUFFLED_STRIDE, len(splits) * rows // _MAX_HELD_OUT)
        for index, (train, tests) in enumerate(splits):
            is_out = order[train] % stride == index
            if is_out.any() and len(train) >= _SHUFFLED_STRIDE:
                splits[index] = Split(train[~is_out], tests | {"shuffled": train[is_out]})
        return splits

    def units(self, kind: Kind, rows: Tensor) -> Tensor:
        """Return a code for each of these test rows, so that different codes err independently."""
        if kind == "later":
            assert self.times is not None
            distinct, ranks = self.times[rows].unique(return_inverse=True)
            stretches = ranks * FOLDS * _STRETCHES // len(distinct)
            # With a few times, the rows of each are all that there is to go by.
            return stretches if len(distinct) >= FOLDS * _STRETCHES else torch.arange(len(rows))
        if self.clusters is None or (kind == "shuffled" and self.are_groups):
            return torch.arange(len(rows))
        return self.clusters[rows].unique(return_inverse=True)[1]

    def _folds(self, rows: int) -> list[Split]:
        index, splits = torch.arange(rows), []
        kind: Kind = "new groups" if self.are_groups else "shuffled"
        for start, stop in itertools.pairwise(self.edges):
            splits.append(
                Split(torch.cat([index[:start], index[stop:]]), {kind: index[start:stop]})
            )
        return splits

    def _forward(self) -> list[Split]:
        """Predict the stretch after each of several origins, from the rows before it."""
        assert self.times is not None
        times = self.times
        distinct, splits = times[~times.isnan()].unique(), list[Split]()
        horizon = max(1, round(_HORIZON * len(distinct)))
        for end in range(len(distinct), horizon + 1, -horizon)[:FOLDS]:
            is_past = times < distinct[end - horizon]
            later = ((times <= distinct[end - 1]) & ~is_past).nonzero()[:, 0]
            later = later[:: -(-FOLDS * len(later) // _MAX_HELD_OUT)]
            splits.insert(0, Split(is_past.nonzero()[:, 0], {"later": later}))
        return splits


def _dealt(clusters: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
    """Return the place of each row's cluster, in an order whose quarters have like targets."""
    codes = clusters.unique(return_inverse=True)[1]
    means = codes.bincount(targets.double()) / codes.bincount()
    order = Splitter().ordered(means, int(torch.randint(2**31, (), generator=generator)))[0]
    return order.argsort()[codes]


def _between_clusters(edges: list[int], clusters: NDArray[np.int64]) -> list[int]:
    """Move each inner edge to the nearest start of a cluster, leaving no fold empty."""
    starts = np.append(np.flatnonzero(np.diff(clusters, prepend=-1)), len(clusters))
    chosen = [0] if edges[0] == 0 else []
    for index, edge in list(enumerate(edges))[len(chosen) : -1]:
        least, most = chosen[-1] + 1 if chosen else 1, len(starts) - len(edges) + index
        chosen.append(int(np.clip(abs(starts - edge).argmin(), least, most)))
    return [*starts[chosen].tolist(), len(clusters)]
