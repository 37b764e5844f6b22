"""These functions plot arrays. Each draws on `ax`, or on a new figure, and returns the axis.

Lines differ in dash and marker, so that all can be read without colour.

>>> from matplotlib.figure import Figure
>>> coverage(torch.rand(500), ax=Figure().subplots()).get_ylabel()
'Share that held the truth (%)'
"""

from dubito.plots.predictions import (
    chains,
    confusion,
    coverage,
    effect,
    forecast,
    frequencies,
    gains,
    predictions,
    reliability,
    spread,
    survival,
    uncertainty,
)

__all__ = [
    "chains",
    "confusion",
    "coverage",
    "effect",
    "forecast",
    "frequencies",
    "gains",
    "predictions",
    "reliability",
    "spread",
    "survival",
    "uncertainty",
]
