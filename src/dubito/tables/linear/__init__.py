"""This package fits a table's terms alone, as a linear mixed model whose sds are inferred."""

from dubito.tables.linear.matrix import BlockMatrix
from dubito.tables.linear.mixed import MixedModel
from dubito.tables.linear.regression import (
    likelihood_of,
    regress,
    training_inputs,
    with_recent_noise,
)
