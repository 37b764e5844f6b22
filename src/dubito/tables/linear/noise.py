"""Balanced noise lets a few hundred draws stand for a Gaussian with little error."""

import numpy as np

from dubito.tables.linear.matrix import Array


def balanced(size: int, draws: int, rng: np.random.Generator, sds: Array | None = None) -> Array:
    """Return standard normal noise `(size, draws)`, in opposite pairs that stand side by side.

    Each coordinate takes evenly spaced quantiles. Where the draws are enough, the coordinates are
    also made uncorrelated, so that any sum of them has its exact variance.

    Args:
        sds: A factor for each draw, which a pair shares.
    """
    from scipy.special import ndtri

    pairs = -(-draws // 2)
    sizes = ndtri(0.5 + (np.arange(pairs) + 0.5) / (2 * pairs))
    half = rng.permuted(np.tile(sizes / np.sqrt(np.square(sizes).mean()), (size, 1)), axis=1)
    half *= rng.choice([-1.0, 1.0], half.shape)
    factors = np.ones(pairs) if sds is None else sds[::2]
    half *= factors
    if 0 < size <= pairs:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = np.linalg.norm(factors) * left @ right
    return np.stack([half, -half], 2).reshape(size, 2 * pairs)[:, :draws]
