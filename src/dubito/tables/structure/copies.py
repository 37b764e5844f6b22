"""This module finds rows that are copies of each other, exactly or nearly."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dubito.tables.parsing.numbers import Values

Codes = NDArray[np.int64]
#: A column is continuous beyond so many values. Only the most varied columns are compared.
_FEW_VALUES, _MAX_COLUMNS = 20, 16
#: Rows are copies if fewer than so many others would agree with one of them by chance.
_MAX_CHANCE = 0.05
#: Repeated inputs are a design's replicates if this share of them come with several targets.
_REPLICATED_SHARE = 0.1
#: So many rows are searched for so many neighbours, to see whether the rows lie in tight clusters.
_PROBES, _NEIGHBOURS = 200, 48
#: They do if, for a share of the rows, the next neighbour is so many times as far as the last.
_GAPS_BY_SHARE = {0.1: 10.0, 0.6: 2.0}
#: A cluster of near copies holds at most this share of the rows.
_MAX_CLUSTER = 0.06
#: The distances to so many rows are held at a time, which keeps them in the cache.
_PIECE_ROWS = 4096


def codes_of(columns: Sequence[NDArray[Any]]) -> Codes:
    """Return a code from 0 for each distinct row of these columns. Gaps are equal to each other."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if codes.max() == len(codes) - 1:
            break
        inverse = np.unique(column, return_inverse=True)[1]
        codes = np.unique(codes * (inverse.max() + 1) + inverse, return_inverse=True)[1]
    return codes


def repeats(values: Values, targets: NDArray[Any], numbers: Sequence[int]) -> Codes:
    """Return how many rows each stands for, which is 0 for a copy of an earlier one.

    Rows of few distinct values recur by chance, and are evidence. Rows that agree in several
    continuous values and in the target are not. `numbers` are the columns that may be continuous.
    """
    inputs = codes_of(list(values.T))
    rows = codes_of([inputs, targets])
    _, first, counts = np.unique(rows, return_index=True, return_counts=True)
    if len(first) == len(rows):
        return np.ones(len(rows), np.int64)
    varied = np.bincount(inputs[first]) > 1
    if varied.sum() > _REPLICATED_SHARE * (np.bincount(inputs) > 1).sum():
        return np.ones(len(rows), np.int64)
    shares = []
    for column in (*(values[first, index] for index in numbers), targets[first]):
        _, inverse, sizes = np.unique(column, return_inverse=True, return_counts=True)
        shares += [sizes[inverse] / len(first)] * (len(sizes) > min(_FEW_VALUES, len(first) / 2))
    # Columns are seldom independent, so only a row's three rarest values count.
    chances = len(first) * np.sort(np.array([*shares, np.ones(len(first))]), 0)[:3].prod(0)
    is_copied = chances < _MAX_CHANCE
    result = 1 - is_copied[rows].astype(np.int64)
    result[first[is_copied]] = counts[is_copied]
    return result


def near_copies(values: Values, numbers: Sequence[int]) -> list[Codes]:
    """Return the ways in which the rows fall into small clusters, as one subject's visits do."""
    sample = values[:: -(-len(values) // 20_000)]
    distinct = {index: len(np.unique(sample[:, index])) for index in numbers[:500]}
    chosen = sorted((i for i in distinct if distinct[i] > _FEW_VALUES), key=lambda i: -distinct[i])
    repeating = [i for i in chosen if distinct[i] < 0.9 * len(sample)][:_MAX_COLUMNS]
    candidates = (
        _constant_together([values[:, i] for i in repeating]),
        _tight_clusters([values[:, i] for i in chosen[:_MAX_COLUMNS]]),
    )
    limit = max(2, _MAX_CLUSTER * len(values))
    return [
        codes for codes in candidates if codes is not None and np.bincount(codes).max() <= limit
    ]


def _constant_together(columns: list[Values]) -> Codes | None:
    """Return the clusters in which several columns keep one value, beyond what chance gives."""
    rng, best = np.random.default_rng(0), None
    codes = [codes_of([column]) for column in columns]
    for index, first in enumerate(codes[:4]):
        joint = shuffled = first
        for other in codes[index + 1 :]:
            both, apart = codes_of([joint, other]), codes_of([joint, rng.permutation(other)])
            # Most of the pairs of rows that chance would part must stay together.
            if len(both) - both.max() - 1 > 2 * (len(both) - apart.max() - 1) + 0.3 * len(both):
                joint, shuffled = both, apart
        if shuffled is not first and (best is None or joint.max() > best.max()):
            best = joint
    return best


def _nearest_distances(probes: Values, points: Values) -> Values:
    """Return each probe's distances to its `_NEIGHBOURS` nearest points, in rising order."""
    nearest = torch.zeros(len(probes), 0, dtype=torch.float64)
    for piece in torch.from_numpy(points).split(_PIECE_ROWS):
        distances = torch.cdist(torch.from_numpy(probes), piece)
        nearest = torch.cat([nearest, distances], 1).topk(_NEIGHBOURS, largest=False).values
    return nearest.numpy()


def _tight_clusters(columns: list[Values]) -> Codes | None:
    """Link the rows that are far nearer to each other than to any others."""
    if len(columns) < 3 or (rows := len(columns[0])) <= _NEIGHBOURS:
        return None
    points = np.empty((rows, len(columns)))
    for standard, column in zip(points.T, columns, strict=True):
        standard[:] = np.nan_to_num((column - np.nanmean(column)) / np.nanstd(column))
    probes = points[np.random.default_rng(0).permutation(rows)[:_PROBES]]
    distances = _nearest_distances(probes, points)[:, 1:]
    ratios = distances[:, 1:] / (distances[:, :-1] + 1e-3 * distances[:, -1:] + 1e-12)
    place, gaps = ratios.argmax(1), ratios.max(1)
    if not (
        passed := [gap for share, gap in _GAPS_BY_SHARE.items() if (gaps > gap).mean() > share]
    ):
        return None
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    is_clustered = gaps > min(passed)
    inside, outside = (distances[np.arange(len(place)), place + i][is_clustered] for i in (0, 1))
    radius = max(np.sqrt(np.median(inside) * np.median(outside)), np.median(outside) / 10)
    # Each row links to its few nearest, which joins a cluster and bounds the memory.
    _, others = KDTree(points).query(points, 8, distance_upper_bound=radius)
    first, second = np.nonzero(others < rows)
    links = coo_array((np.ones(len(first)), (first, others[first, second])), (rows, rows))
    return csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def same_inputs(values: Values, numbers: Sequence[int]) -> Codes | None:
    """Return a code that rows with the same inputs share, unless those recur by chance."""
    codes = codes_of(list(values.T))
    sizes = np.bincount(codes)
    if not 1 < sizes.max() <= max(2, _MAX_CLUSTER * len(values)):
        return None
    is_continuous = (len(np.unique(values[:, i])) > _FEW_VALUES for i in numbers)
    return codes if any(is_continuous) else None
