"""The mixture over draws, and everything that is computed from it."""

from dubito.predictive.mixture import Predictive

__all__ = ["Predictive"]
