"""What every method looks like."""

from abc import ABC, abstractmethod

from dubito.base.run import Run
from dubito.base.settings import Settings
from dubito.errors import InputError
from dubito.inference.posterior import SampledPosterior
from dubito.inference.problem import Problem


class Method(Settings, ABC):
    """A frozen dataclass of settings, each with a default."""

    @abstractmethod
    def _fit(self, problem: Problem, run: Run) -> SampledPosterior:
        """All randomness comes from `run`, whose children go to any methods inside."""


def as_method(given: object) -> Method:
    if isinstance(given, Method):
        return given
    if isinstance(given, type) and issubclass(given, Method):
        raise InputError(f"method is the class {given.__name__}. Call it: db.{given.__name__}().")
    raise InputError(f"method is {given!r}. Give one such as db.MCLMC() or db.Ensemble().")
