"""This module finds the maximum a posteriori point estimate."""

from dataclasses import dataclass, replace

from dubito.diagnostics import fit_checks
from dubito.inference import Problem, Target, train
from dubito.methods.base import Method
from dubito.posterior import Draws, NetworkPosterior
from dubito.runtime import Run

#: Up to so many weights, it is cheap to train a model anew and to give each weight its own mass.
MAX_TINY_WEIGHTS = 50


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """MAP finds the most probable weights: one draw, and so no epistemic uncertainty.

    It maximises `log p(data | θ) + log p(θ)` by Adam (Kingma & Ba 2015,
    https://arxiv.org/abs/1412.6980). Predictions rest on outputs of shape `(1, rows, ...)`.

    Args:
        epochs: Passes over the data; 0 keeps the weights as they are. None makes 2,000 steps or
            10 epochs, whichever is more, and keeps the weights that do best on validation data.
            Given neither those nor a prior, it sets a seventh of the rows apart for that.
        learning_rate: At the start of a cosine decay. None tries four and takes the best.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> method = db.MAP(epochs=100, learning_rate=0.1)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    epochs: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        self._whole("epochs", at_least=0)
        self._real("learning_rate", above=0)

    def leaves_noise_untested(self, problem: Problem) -> bool:
        return self.epochs != 0  # With none, the model is scored as it is.

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("MAP")
        if problem.prior is None and self.epochs is None:
            # Stop early, since under a broad prior the mode learns rows by heart.
            problem = problem.with_validation_split(run)
        target = Target(problem, problem.flat_prior(), for_mode=True, threads=run.threads)
        draws, engine = train(
            target, problem.starts, run, epochs=self.epochs, learning_rate=self.learning_rate
        )
        checks = fit_checks.memorisation(problem, draws) if self.epochs == 0 else []
        return self._posterior(problem, draws, engine, point=draws, checks=tuple(checks))


def trained_start(problem: Problem, index: int, run: Run) -> Draws:
    """Return a starting point as it is if it has plainly been trained, and else after `MAP`.

    A tiny model is always trained, since that is cheap and it may beat a constant by luck.
    """
    problem = replace(problem, starts=problem.starting_point(index, run, redraw=True))
    if problem.region is not None:
        return problem.starts
    verdicts = [check.verdict for check in fit_checks.looks_trained(problem)]
    if problem.network.layout.size > MAX_TINY_WEIGHTS:
        if verdicts == ["ok"]:
            return problem.starts
        # Whatever the prior: a network's true mode can be a spike that steps never leave.
        problem = problem.with_validation_split(run.child("training", index))
    return MAP().fit(problem, run.child("training", index)).draws
