"""These models have known posteriors, so they serve as baselines and as oracles for the methods."""

from dubito.exact.covariances import RBF, InfiniteNetwork, Linear, RandomFeatures
from dubito.exact.gp import GaussianProcessPosterior, gaussian_process
from dubito.exact.linear import LinearPosterior, linear_regression
from dubito.exact.logistic import LogisticPosterior, logistic_regression
from dubito.exact.separate import SeparateOutputs

__all__ = [
    "RBF",
    "GaussianProcessPosterior",
    "InfiniteNetwork",
    "Linear",
    "LinearPosterior",
    "LogisticPosterior",
    "RandomFeatures",
    "SeparateOutputs",
    "gaussian_process",
    "linear_regression",
    "logistic_regression",
]
