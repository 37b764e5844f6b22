"""A recipe says what is fitted to a table: a network, a prior, and each method's budget."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from dubito.errors import InputError
from dubito.inference import Problem, default_steps
from dubito.inference.gradients import takes_all_rows
from dubito.methods.base import Method
from dubito.methods.chains import ChainMethod
from dubito.methods.dropout.method import MCDropout
from dubito.methods.elliptical import EllipticalSlice
from dubito.methods.ensemble.method import Ensemble
from dubito.methods.hamiltonian.method import HMC, NUTS
from dubito.methods.laplace.method import Laplace
from dubito.methods.map import MAP
from dubito.methods.mclmc.rounds import TUNING_DRAWS, Rounds
from dubito.methods.sgmcmc.method import SGMCMC
from dubito.methods.smc import SMC
from dubito.methods.swag.method import SWA, SWAG
from dubito.methods.vi.method import VI
from dubito.priors import Normal
from dubito.tables.encoding import ClassOutcome, Encoding
from dubito.tables.models.network import TableNetwork
from dubito.tables.models.relevance import INPUT_VARIANCE
from dubito.tables.models.splits import FOLDS

#: More draws would make the file larger and predicting slower.
DRAWS = 400
#: A network keeps as many as cost its NLL less than this, in whole steps of so many and at least
#: three of them. A step holds whole chains and whole sets of a gap's fillings.
_THINNING_NATS, _DRAW_STEP = 0.001, 40
#: For each effort: its share of the steps, and MCLMC's energy variance. That is far above its
#: own default: such steps are biased, but they move further and predict better.
_EFFORTS = {"quick": (0.25, 0.1), "normal": (1.0, 0.1), "thorough": (4.0, 0.01)}
#: At normal effort, MCLMC has settled once twice the steps change its fit by fewer nats a row.
#: The gain on unseen rows is then about half of that, or less.
_SETTLED_NATS = 0.01
#: Chains on few rows can rest on a plateau, so they go on while steps × rows × weights is below
#: this, for up to so many steps. Stopping sooner would save only tenths of a second.
_CHEAP_WORK, _CHEAP_STEPS = 1.5e8, 1600
_LEARNING_RATE = 0.01
#: For the other full-batch samplers: about how many steps of MCLMC one of theirs costs.
_STEP_COSTS = {"nuts": 64, "hmc": 64, "slice": 8}
#: These choose a prior of their own.
_SELF_TUNING = ("laplace", "vi", "vi-full", "vi-flow")
_LINEAR = ("linear", "logistic")
EXACT = (*_LINEAR, "gp")
#: A look-up costs as much as so many weights, and its coefficient as a weight on so many rows.
_LOOK_UP_COST, _LABEL_COST = 16, 40
#: A chain takes so many steps where rows × weights is the reference cost. They fall with that cost
#: to this power, so time grows a little faster than its root.
_REFERENCE_STEPS, _REFERENCE_COST, _STEP_DECAY = 11_000, 5e5, 0.4
#: Fewer steps leave too few for tuning, and more would make small tables slow.
_MIN_STEPS, _MAX_STEPS = 2000, 16_000
#: Many rows pin the weights down sharply, and Adam gets there sooner than a sampler. So the warm
#: start takes a step for each row, within these bounds.
_MIN_EPOCHS, _MAX_EPOCHS = 1500, 12_000
#: The mode learns labels by heart, and chains are slow to leave it. So classes get no more.
_CLASS_EPOCHS = 1000
#: Minibatch chains stay near their start, which must therefore not have overfitted. Their prior is
#: narrowed below so many rows for each weight.
_ROWS_PER_WEIGHT = 20
#: On fewer rows, one chain alone is overconfident about its fold, and two are not.
_ONE_CHAIN_ROWS = 5000
#: Beyond so many rows the default takes minibatches, of so many.
_MANY_ROWS, BATCH_SIZE = 20_000, 512
#: With so many rows, `sgmcmc` makes a two-part run and not five fits.
_STREAMED_ROWS = 5000
#: A Gaussian process takes memory for the square of the rows: about 7 GB at this limit.
_MAX_GP_ROWS = 12_000
_TITLES = {
    "nuts": "NUTS",
    "hmc": "HMC",
    "slice": "elliptical slice sampling",
    "smc": "sequential Monte Carlo",
    "sgmcmc": "SGHMC",
    "vi": "mean-field VI",
    "vi-full": "VI with full covariance",
    "vi-flow": "VI with a flow",
    "laplace": "KFAC Laplace",
    "swag": "SWAG",
    "swa": "SWA",
    "dropout": "MC dropout",
    "ensemble": "an ensemble of 5, stopped early",
    "map": "MAP, stopped early",
    "linear": "Bayesian linear regression",
    "logistic": "Bayesian logistic regression",
    "gp": "a Gaussian process with a length scale for each input",
}


@dataclass(frozen=True)
class Recipe:
    """A recipe sets its steps by rows, weights and effort, never by the clock, so runs repeat.

    Attributes:
        name: The command's word for the method.
        network: The architecture, or None if there is none, or nothing that it could take as input.
        steps: Each chain's budget over both parts of its run, in steps of MCLMC or of SGHMC.
        work: The cost of a step on all rows, as rows × weights.
        epochs: The epochs of each chain's warm start.
        is_streamed: It samples on minibatches, and scores one stretch of rows.
        is_screened: The columns are so many that their prior follows their relevance.
    """

    name: str
    effort: str
    network: TableNetwork | None
    prior: dict[str, Normal]
    chains: int
    steps: int
    work: float
    epochs: int
    is_streamed: bool = False
    is_screened: bool = False

    @classmethod
    def choose(cls, rows: int, encoding: Encoding, method: str, effort: str) -> "Recipe":
        """Return the recipe for a table of this size, or refuse a method that does not suit it."""
        is_number = not isinstance(encoding.outcome, ClassOutcome)
        method = cls.resolved(method, rows)
        if effort not in list(_EFFORTS):
            raise InputError(f"effort is {effort!r}. Choose from {list(_EFFORTS)}.")
        is_exact = method in EXACT
        if is_exact and is_number == (method == "logistic"):
            kind, other = ("a number", "linear") if is_number else ("classes", "logistic")
            raise InputError(f"--method {method} cannot predict {kind}. Try --method {other}.")
        if method == "gp" and rows > _MAX_GP_ROWS:
            raise InputError(f"--method gp takes up to {_MAX_GP_ROWS:,} rows. Leave --method out.")
        is_streamed = method == "sgmcmc" and rows >= _STREAMED_ROWS
        is_screened = method == "mclmc" and encoding.width > max(30, rows / 10)
        classes = 0 if is_number else encoding.outcome.width
        units = 64 if is_streamed else 32 if rows > _MANY_ROWS or classes > 4 else 16
        share, components = _EFFORTS[effort][0], getattr(encoding.outcome, "components", 1)
        sizes = encoding.width, units, units, encoding.outcome.width
        network = TableNetwork(sizes, components, is_classes=not is_number)
        widths = min(encoding.width, 100) if is_screened else encoding.width, *network.widths[1:]
        weights = sum((a + 1) * b for a, b in itertools.pairwise(widths))
        cost = float(weights)
        if encoding.design is not None and not is_screened:
            layout, step = encoding.layout, BATCH_SIZE if is_streamed else rows
            labels = _LABEL_COST * (len(layout.families) - layout.dense) / step
            terms = layout.dense + _LOOK_UP_COST * layout.look_ups + labels
            cost += terms * network.locations.width
        affordable = _REFERENCE_STEPS * (rows * cost / _REFERENCE_COST) ** -_STEP_DECAY
        steps = round(share * min(_MAX_STEPS, max(_MIN_STEPS, affordable)))
        epochs = min(3 * steps, max(_MIN_EPOCHS, min(_MAX_EPOCHS, rows)))
        if classes and epochs > _CLASS_EPOCHS:
            steps, epochs = steps + (epochs - _CLASS_EPOCHS) // 3, _CLASS_EPOCHS
        if is_streamed:
            steps = round(share * 40_000 * (rows / 40_000) ** 0.3 * min(1, 5000 / cost) ** 0.8)
            epochs = math.ceil(steps / 2 * BATCH_SIZE / rows)
        fan_in = 1 if is_screened else max(1, len(encoding.features) / INPUT_VARIANCE)
        precision = max(1, _ROWS_PER_WEIGHT * weights / rows) if is_streamed else 1
        prior = {"0.weight": Normal(precision=fan_in * precision), "*": Normal(precision=precision)}
        return cls(
            name=method,
            effort=effort,
            network=None
            if is_exact or (encoding.design and not encoding.places[-1].stop)
            else network,
            prior=prior,
            chains=2 * FOLDS if rows < _ONE_CHAIN_ROWS else FOLDS,
            steps=steps,
            work=rows * cost,
            epochs=epochs,
            is_streamed=is_streamed,
            is_screened=is_screened,
        )

    @staticmethod
    def resolved(method: str, rows: int) -> str:
        """Return the method's name, with "auto" replaced by the default for so many rows."""
        if method not in ("auto", "mclmc", *_TITLES):
            raise InputError(f"method is {method!r}. Choose from {['auto', 'mclmc', *_TITLES]}.")
        return method if method != "auto" else "sgmcmc" if rows > _MANY_ROWS else "mclmc"

    @classmethod
    def has_terms(cls, method: str, rows: int) -> bool:
        """Tell whether the method fits the terms beside the network, and so time and groups."""
        method = cls.resolved(method, rows)
        return method in ("mclmc", *_STEP_COSTS, *_LINEAR) or (
            method == "sgmcmc" and rows >= _STREAMED_ROWS
        )

    @property
    def is_linear(self) -> bool:
        return self.name in _LINEAR

    @property
    def settled_nats(self) -> float:
        """Return the gain for each row below which twice the steps count as wasted."""
        return _SETTLED_NATS / _EFFORTS[self.effort][0]

    @property
    def rounds(self) -> Rounds | None:
        """Return how MCLMC finds its own number of steps, or None for any other method."""
        if self.name != "mclmc":
            return None
        share, energy_variance = _EFFORTS[self.effort]
        first = round(TUNING_DRAWS * max(1, share))
        least = round(share * min(_CHEAP_STEPS, _CHEAP_WORK / self.work))
        return Rounds(energy_variance, first, least, round(0.7 * self.steps), self.settled_nats)

    def draws_for(self, information: float) -> int:
        """Return how many draws to keep, given the mutual information of unseen rows' targets.

        S draws in the place of the whole posterior cost about that information over S.
        """
        steps = information * _EFFORTS[self.effort][0] / _THINNING_NATS / _DRAW_STEP
        return max(3, math.ceil(steps)) * _DRAW_STEP if steps < DRAWS / _DRAW_STEP else DRAWS

    def on_folds(self, chains: int) -> ChainMethod:
        """Return the sampler for the first part, in which each chain leaves out one fold."""
        return replace(self._part(warmup=0.2, sampling=0.3), chains=chains)

    @property
    def on_all_rows(self) -> ChainMethod:
        """Return the sampler for the second part, in which the chains go on with all rows."""
        return self._part(warmup=0.1, sampling=0.4)

    def streamed(self, share: float, chains: int) -> Method:
        """Return the minibatch sampler for that share of the steps.

        A control variate would triple their cost, and at equal cost it predicts no better.
        """
        draws = 30
        thin = max(10, round(0.75 * share * self.steps / draws))
        warmup = thin * draws // 3
        return SGMCMC(chains=chains, draws=draws, thin=thin, warmup=warmup, control_variate=False)

    @property
    def training(self) -> Method:
        return MAP(learning_rate=_LEARNING_RATE)

    @property
    def tunes_its_prior(self) -> bool:
        return self.name in _SELF_TUNING

    def method(self, problem: Problem) -> Method:
        """Return the method, for a recipe that is fitted to each fold independently."""
        share = _EFFORTS[self.effort][0]
        # VI takes all rows at once where it can, and dropout never does.
        dropout_epochs, vi_epochs = (
            math.ceil(share * default_steps(batches) / batches)
            for batches in (problem.batches, 1 if takes_all_rows(problem) else problem.batches)
        )
        return {
            "map": self.training,
            "ensemble": Ensemble(self.training, redraw=True),
            "laplace": Laplace(),
            "swa": SWA(),
            "swag": SWAG(),
            "dropout": MCDropout(add=0.02, epochs=dropout_epochs),
            "sgmcmc": SGMCMC(chains=4, draws=DRAWS // 8, thin=round(200 * share)),
            "smc": SMC(draws=round(64 * share**0.5), moves=max(4, round(4 * share**0.5))),
            "vi": VI(epochs=vi_epochs),
            "vi-full": VI(family="full", epochs=vi_epochs),
            "vi-flow": VI(family="flow", epochs=vi_epochs),
        }[self.name]

    @property
    def summary(self) -> str:
        """Return a phrase that tells the user what will run."""
        if self.network is None and self.name not in EXACT:
            return "a linear model of the time and the groups, since there are no other inputs"
        if self.name == "mclmc":
            return f"MCLMC, {self.chains} chains that run until they have settled"
        if self.is_streamed:
            steps = round(self.steps, -2)
            return f"SGHMC on minibatches, {self.chains} chains of up to {steps:,} steps"
        return _TITLES[self.name]

    def _part(self, *, warmup: float, sampling: float) -> ChainMethod:
        """Return a full-batch sampler that spends these shares of the steps."""
        draws, cost = DRAWS // self.chains, _STEP_COSTS[self.name]
        shared: dict[str, Any] = {
            "chains": self.chains,
            "draws": draws,
            "thin": max(1, round(sampling * self.steps / draws / cost)),
            "warmup": max(60, round(warmup * self.steps / cost)),
            "epochs": 0,
        }
        kinds = {"nuts": NUTS, "hmc": HMC, "slice": EllipticalSlice}
        return kinds[self.name](**shared)
