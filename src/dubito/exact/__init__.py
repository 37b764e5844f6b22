"""Models whose posterior is known: baselines, and oracles for the other methods."""

from dubito.exact.gp import gaussian_process
from dubito.exact.kernels import RBF, InfiniteNetwork, Linear, RandomFeatures
from dubito.exact.linear import linear_regression
from dubito.exact.logistic import logistic_regression

__all__ = [
    "RBF",
    "InfiniteNetwork",
    "Linear",
    "RandomFeatures",
    "gaussian_process",
    "linear_regression",
    "logistic_regression",
]
