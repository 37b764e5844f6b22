"""This package holds the result of a fit, and the pipeline by which it predicts."""

from dubito.posterior.base import Posterior, as_posterior, with_data
from dubito.posterior.draws import Draws
from dubito.posterior.network import NetworkPosterior
from dubito.posterior.representations.base import Outputs
from dubito.posterior.representations.empirical import Empirical
from dubito.posterior.representations.head import HeadGaussian
from dubito.posterior.representations.laplace import LaplaceGaussian
from dubito.posterior.representations.low_rank import LowRankGaussian
