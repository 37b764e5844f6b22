"""These functions turn uncertainty into action: what to label, to try, or to leave to a person."""

from dubito.decisions.choosing import Suggestions, to_label, to_try
from dubito.decisions.deferring import Deferral, deferral
from dubito.decisions.gains import expected_improvement, information

__all__ = [
    "Deferral",
    "Suggestions",
    "deferral",
    "expected_improvement",
    "information",
    "to_label",
    "to_try",
]
