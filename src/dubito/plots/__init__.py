"""Plots of arrays. Each draws on `ax`, or on a new figure, and returns the axis.

Lines differ in dash and marker, so that all can be read without colour.
"""

from dubito.plots.predictions import (
    chains,
    confusion,
    coverage,
    effect,
    predictions,
    reliability,
    uncertainty,
)

__all__ = ["chains", "confusion", "coverage", "effect", "predictions", "reliability", "uncertainty"]
