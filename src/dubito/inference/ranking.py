"""An entry says how one method did in a comparison. Users import it from here."""

from dataclasses import dataclass

from dubito.checks import Check
from dubito.posterior import Posterior

#: A gap in NLL is a tie within so many standard errors, or below what matters in nats.
_TIE_STANDARD_ERRORS, _NEGLIGIBLE_GAP = 2, 0.002


@dataclass(frozen=True)
class Entry:
    """An entry says how one method did in a comparison.

    Attributes:
        behind: Its NLL minus that of the best method.
        standard_error: The standard error of that paired difference.
        seconds: The time to fit, which is 0 for a posterior that was fitted already.
        doubts: The checks that warned or failed.
    """

    name: str
    scores: dict[str, float]
    behind: float
    standard_error: float
    seconds: float
    doubts: tuple[Check, ...]
    posterior: Posterior

    @property
    def is_tied(self) -> bool:
        """Return whether it is within two standard errors of the best, or too near to matter."""
        return self.behind <= max(_TIE_STANDARD_ERRORS * self.standard_error, _NEGLIGIBLE_GAP)
