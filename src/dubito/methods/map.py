"""The point estimate."""

from dataclasses import dataclass

from dubito.base.run import Run
from dubito.inference.flat_prior import DEFAULT_PRIOR, FlatPrior
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.inference.training import train
from dubito.methods.method import Method


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """The most probable weights, by Adam: one draw, and so no epistemic uncertainty.

    Args:
        epochs: Passes over the data; 0 keeps the weights as they are. None makes 2,000 steps or
            10 epochs, whichever is more, and keeps the weights that do best on validation data.
            Given neither those nor a prior, it sets a seventh of the rows apart for that.
        learning_rate: At the start of a cosine decay. None tries four and takes the best.
    """

    epochs: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        self._whole("epochs", at_least=0)
        self._real("learning_rate", above=0)

    def _fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("MAP")
        if problem.prior is None and self.epochs is None:
            # Left to choose, we stop early: under a broad prior the mode learns rows by heart.
            problem = problem.with_own_validation(run)
        prior = problem.prior or DEFAULT_PRIOR
        flat = FlatPrior.over(problem.network.layout, prior)
        target = Target(problem, flat, for_mode=True, threads=run.threads)
        draws, engine = train(
            target, problem.starts, run, epochs=self.epochs, learning_rate=self.learning_rate
        )
        return NetworkPosterior(
            method=self,
            likelihood=problem.likelihood,
            prior=prior,
            engine=engine,
            network=problem.network,
            draws=draws,
            chains=1,
        )
