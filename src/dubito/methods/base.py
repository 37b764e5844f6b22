"""This module defines what every inference method has in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from dubito.errors import InputError
from dubito.inference import Problem
from dubito.posterior import Draws, NetworkPosterior
from dubito.priors import DEFAULT_PRIOR
from dubito.registry import import_exports, registered
from dubito.runtime import Run
from dubito.settings import Settings


class Method(Settings, ABC):
    """A method is a frozen set of settings, each with a default. It is not for users to subclass.

    Each method describes itself by class attributes. With `needs_trained_model`, it works from
    where training ended, so fresh weights must be trained first. With `runs_in_subspace`, it needs
    only a log density, and so works in any region of weight space. With `gives_a_prior`, a later
    fit can go on from its Gaussian. `remedy` is its advice for predictions that are overconfident
    on validation data.
    """

    needs_trained_model: ClassVar[bool] = False
    runs_in_subspace: ClassVar[bool] = False
    has_evidence: ClassVar[bool] = False
    gives_a_prior: ClassVar[bool] = False
    is_compared_by_default: ClassVar[bool] = False
    remedy: ClassVar[str] = (
        "db.calibrate corrects that, and db.compare shows whether another method does better."
    )

    @property
    def learns_from_scratch(self) -> bool:
        """Tell whether it trains or samples under a default prior, which assumes standard units."""
        return not self.needs_trained_model

    def leaves_noise_untested(self, problem: Problem) -> bool:
        """Tell whether the noise could be one that was learnt by heart, after `fit`.

        Most methods see to a noise level themselves, but not to sds that the model predicts.
        """
        return not problem.starts.log_noise.numel()

    @abstractmethod
    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        """Infer the posterior.

        All randomness comes from `run`, and inner methods get its children.
        """

    def _posterior(
        self, problem: Problem, draws: Draws, engine: str, **fields: Any
    ) -> NetworkPosterior:
        """Build the result. `fields` holds its other fields, such as checks or a chosen prior."""
        defaults: dict[str, Any] = {
            "likelihood": problem.likelihood,
            "prior": problem.prior or DEFAULT_PRIOR,
            "network": problem.network,
        }
        return NetworkPosterior(method=self, draws=draws, engine=engine, **defaults | fields)


def all_methods() -> list[type[Method]]:
    """Return every method that `dubito` exports, from the registry."""
    import_exports()
    return registered(Method)


def as_method(given: object) -> Method:
    """Return `given` if it is a method, and otherwise raise an error that says what to give."""
    if isinstance(given, Method):
        return given
    if isinstance(given, type) and issubclass(given, Method):
        raise InputError(f"method is the class {given.__name__}. Call it: db.{given.__name__}().")
    raise InputError(f"method is {given!r}. Give one such as db.Laplace() or db.MCLMC().")
