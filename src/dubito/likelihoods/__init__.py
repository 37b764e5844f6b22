"""A likelihood says what a network's outputs imply about the targets.

Everywhere here, outputs have the draws as their first axis: `(draws, rows, ...)`.
"""

from dubito.likelihoods.base import Likelihood, as_likelihood
from dubito.likelihoods.classes import Bernoulli, Categorical
from dubito.likelihoods.continuous import Gaussian, GaussianMixture, Heteroscedastic, StudentT
from dubito.likelihoods.counts import NegativeBinomial, Poisson
from dubito.likelihoods.losses import LikelihoodChoice, chosen_likelihood
from dubito.likelihoods.scoring import log_likelihood, log_mean_likelihood, observe, with_labels

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "GaussianMixture",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
