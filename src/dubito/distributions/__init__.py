"""Each family of distributions owns its moments, CDF, quantiles, CRPS and widening."""

from dubito.distributions import counts, ranges
from dubito.distributions.base import Marginal
from dubito.distributions.classes import BernoulliMarginal, ClassMarginal
from dubito.distributions.normal import LatentNormal
from dubito.distributions.numeric import NumericMarginal, marginal
from dubito.distributions.transformed import AsinhTransform, TransformedMixture
