"""This module defines Monte Carlo dropout, with its Gaussian and concrete variants."""

from dataclasses import KW_ONLY, dataclass, replace

import torch

from dubito.diagnostics import fit_checks, quality
from dubito.errors import InputError
from dubito.inference import Problem, default_steps
from dubito.methods import noise
from dubito.methods.base import Method, as_method
from dubito.methods.dropout.training import Objective, train
from dubito.network import dropout, engines, trials
from dubito.network.dropout import DropoutKind
from dubito.posterior import NetworkPosterior
from dubito.posterior.representations.dropout import DropoutMasks
from dubito.runtime import Run, seeded
from dubito.settings import real_number, whole_number


@dataclass(frozen=True)
class MCDropout(Method):
    """Monte Carlo dropout keeps all dropout on at prediction, and BatchNorm off.

    It predicts `p(y | x) = Σₛ p(y | x, θ ⊙ zₛ)/S` over S random masks z (Gal & Ghahramani 2016,
    https://arxiv.org/abs/1506.02142), from outputs of shape `(draws, rows, ...)`. Concrete dropout
    also learns the rates (Gal et al. 2017, https://arxiv.org/abs/1705.07832). A model with no
    dropout is refused, unless `add` gives it some.

    Args:
        method: Finds the weights first, with the dropout in place: `MCDropout(SWA())`.
        kind: "gaussian" has Bernoulli dropout's mean and variance; "concrete" learns each rate.
        add: Drop the inputs of every linear and convolutional layer with this probability.
        epochs: Of training with the dropout. None trains for 2,000 steps or 10 epochs if dropout
            is added or concrete, and otherwise not at all.
        learning_rate: For Adam. None means 3% of each tensor's typical weight, and at most 0.01.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
    >>> method = db.MCDropout(draws=20, epochs=100, learning_rate=0.05)
    >>> db.fit(model, (x, y), likelihood="gaussian", method=method).predict(x).outputs.shape
    torch.Size([20, 100, 1])
    """

    method: Method | None = None
    _: KW_ONLY
    kind: DropoutKind = "bernoulli"
    add: float | None = None
    draws: int = 50
    epochs: int | None = None
    learning_rate: float | None = None

    needs_trained_model = True

    def __post_init__(self) -> None:
        if self.method is not None:
            as_method(self.method)
        self._choice("kind", "bernoulli", "gaussian", "concrete")
        self._real("add", above=0, below=1)
        self._whole("draws", at_least=2)
        self._whole("epochs", at_least=0)
        self._real("learning_rate", above=0)

    @staticmethod
    def weight_decay(
        *, length_scale: float, rate: float, rows: int, noise_precision: float | None = None
    ) -> float:
        """Return PyTorch's weight decay for a prior length-scale l.

        On the mean NLL it is l²/((1 - rate) rows).

        With the noise precision τ it is for the mean squared error instead: 2/τ times that.

        >>> round(MCDropout.weight_decay(length_scale=3**0.5, rate=0.2, rows=5), 6)
        0.75
        """
        keep = 1 - real_number("rate", rate, above=0, below=1)
        precision = real_number("length_scale", length_scale, above=0) ** 2
        decay = precision / (keep * whole_number("rows", rows, at_least=1))
        if noise_precision is None:
            return decay
        return 2 * decay / real_number("noise_precision", noise_precision, above=0)

    @staticmethod
    def noise_precision(
        *, length_scale: float, rate: float, rows: int, weight_decay: float
    ) -> float:
        """Return the τ = 1/σ² that this weight decay implies, on the mean squared error."""
        on_nll = MCDropout.weight_decay(length_scale=length_scale, rate=rate, rows=rows)
        return 2 * on_nll / real_number("weight_decay", weight_decay, above=0)

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("MCDropout")
        network, inputs = problem.network, trials.few_rows(problem.sample[0].inputs)
        given, buffers = problem, problem.starts.buffers_of(0)
        sites = dropout.find(network, buffers, inputs, self.add)
        if not sites:
            self._require_hidden_dropout(problem)
        learns = self.add is not None or self.kind == "concrete"
        steps = default_steps(problem.batches) if learns else 0
        if self.epochs is not None:
            steps = self.epochs * problem.batches
        if steps:
            with seeded(run.child("batches").seed, network.placement.device):
                objective = Objective(problem, sites, self.kind, self.add)
                start, sites = train(objective, steps, self.learning_rate, run)
            problem = replace(problem, starts=start)
        if self.method is not None:
            with_dropout = replace(problem, has_training_mode=True)
            with dropout.added(network.module, self.add):
                inner = self.method.fit(with_dropout, run.child("weights"))
            if not inner.is_point_estimate:
                raise InputError(
                    "MCDropout's method must give one set of weights, as SWA and MAP do."
                )
            problem = replace(problem, starts=inner.draws)
        folds = dropout.can_fold(network, buffers, inputs, sites, self.add)
        checks = fit_checks.looks_trained(problem)
        checks += [] if problem is given else fit_checks.kept_quality(given, problem.starts)
        masks = DropoutMasks(self.kind, self.add, sites, folds, self.draws, run.child("masks").seed)
        engine = network.torch_engine(inputs)
        posterior = self._posterior(
            problem, problem.starts, engine, checks=tuple(checks), representation=masks
        )
        return noise.mended(problem, quality.with_noise_from_validation(problem, posterior), run)

    @torch.no_grad()
    def _require_hidden_dropout(self, problem: Problem) -> None:
        """Refuse a model whose outputs are not random.

        Attention and recurrent layers have dropout inside them, which is always Bernoulli.
        """
        network, inputs = problem.network, problem.sample[0].inputs
        inputs = inputs.take(slice(32)) if inputs.rows else inputs
        with dropout.active(network, network.weights, problem.starts.buffers_of(0), self.add):
            is_bernoulli = self.kind == "bernoulli"
            if is_bernoulli and not engines.agree(network.run(inputs), network.run(inputs)):
                return
        raise InputError(
            f"the model has no dropout that can be made {self.kind}. Add it and train with "
            "db.MCDropout(add=0.05), or use db.Laplace()."
        )
