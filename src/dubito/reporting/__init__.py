"""The report: one HTML file for a reader without statistics."""

from dubito.reporting.page import report

__all__ = ["report"]
