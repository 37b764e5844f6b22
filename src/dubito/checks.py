"""A check gives a verdict on one aspect of a posterior."""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dubito.errors import TrustWarning
from dubito.registry import Registered

Verdict = Literal["ok", "warn", "fail"]
_SEVERITY = ("ok", "warn", "fail")


@dataclass(frozen=True)
class Check(Registered):
    """A check holds what was measured, the verdict, and what it means in plain words.

    >>> print(Check("coverage", 0.88, "warn", "95% intervals held 88% of 412 unseen rows."))
    warn  95% intervals held 88% of 412 unseen rows. [coverage]
    """

    name: str
    value: float
    verdict: Verdict
    advice: str

    @property
    def output(self) -> int | None:
        """Return the index of the output that the advice names, if it is about one of several."""
        return int(match[1]) if (match := re.match(r"Output (\d+): ", self.advice)) else None

    def of_output(self, index: int) -> "Check":
        return replace(self, advice=f"Output {index}: {self.advice}")

    @property
    def message(self) -> str:
        """Return the advice, and for a doubt also the name under which the manual explains it."""
        return self.advice + f" [{self.name}]" * (self.verdict != "ok")

    def __str__(self) -> str:
        return f"{self.verdict:<5} {self.message}"


def judge(
    name: str, value: float, finding: str, remedy: str, *, warn: bool, fail: bool = False
) -> Check:
    """Return a check that states its finding, and adds the remedy unless the verdict is "ok"."""
    verdict: Verdict = "fail" if fail else "warn" if warn else "ok"
    return Check(name, value, verdict, finding if verdict == "ok" else f"{finding} {remedy}")


def roughly(value: float) -> str:
    """Format a number to two significant digits, with no exponent below a million.

    >>> roughly(0.3612), roughly(1234.5)
    ('0.36', '1,200')
    """
    return f"{float(f'{value:.2g}'):,g}"


def worst_of_each(checks: Iterable[Check]) -> tuple[Check, ...]:
    """Return one check per name and output: the first of those with the gravest verdict."""
    worst: dict[tuple[str, int | None], Check] = {}
    for check in checks:
        current = worst.setdefault(key := (check.name, check.output), check)
        if _SEVERITY.index(check.verdict) > _SEVERITY.index(current.verdict):
            worst[key] = check
    return tuple(worst.values())


def updated(checks: Iterable[Check], newer: Sequence[Check]) -> tuple[Check, ...]:
    """Return the checks, with the newer ones replacing those of the same name."""
    names = {check.name for check in newer}
    return (*(check for check in checks if check.name not in names), *newer)


def warn_about(checks: Iterable[Check]) -> None:
    """Issue a `TrustWarning` for each check that is not "ok".

    The warning points at the line that called our caller, which is the user's.
    """
    for check in checks:
        if check.verdict != "ok":
            warnings.warn(check.message, TrustWarning, stacklevel=3)
