"""What every method looks like."""

from abc import ABC, abstractmethod
from typing import ClassVar

from dubito.base.run import Run
from dubito.base.settings import Settings
from dubito.errors import InputError
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem


class Method(Settings, ABC):
    """What every method is: a frozen set of settings, each with a default. Not for subclassing."""

    #: It works from where training ended, so fresh weights must be trained first.
    _needs_trained_model: ClassVar[bool] = False

    #: For predictions that are overconfident on validation data.
    _remedy: ClassVar[str] = (
        "Try db.Ensemble() of this method, or db.Laplace(), which tunes on them."
    )

    @abstractmethod
    def _fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        """All randomness comes from `run`, whose children go to any methods inside."""


def as_method(given: object) -> Method:
    if isinstance(given, Method):
        return given
    if isinstance(given, type) and issubclass(given, Method):
        raise InputError(f"method is the class {given.__name__}. Call it: db.{given.__name__}().")
    raise InputError(f"method is {given!r}. Give one such as db.Laplace() or db.MCLMC().")
