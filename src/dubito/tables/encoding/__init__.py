"""This package turns parsed columns into a model's inputs and targets."""

from dubito.tables.encoding.features import CategoryFeature, DateFeature, Feature, NumberFeature
from dubito.tables.encoding.observations import Observations
from dubito.tables.encoding.outcomes import (
    ClassOutcome,
    CountOutcome,
    GradeOutcome,
    NumberOutcome,
    Outcome,
)
from dubito.tables.encoding.schema import Encoding
from dubito.tables.encoding.targets import Task
