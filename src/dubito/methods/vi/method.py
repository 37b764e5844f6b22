"""This module runs variational inference on an unmodified model."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dubito.algorithms import families
from dubito.checks import judge
from dubito.diagnostics import quality
from dubito.errors import InputError
from dubito.inference import Problem, StochasticGradients, Target, default_steps, learned_prior
from dubito.methods.base import Method
from dubito.methods.map import trained_start
from dubito.methods.noise import checked
from dubito.methods.vi import elbo
from dubito.methods.vi.elbo import ELBOOptimiser
from dubito.posterior import Empirical, LowRankGaussian, NetworkPosterior
from dubito.runtime import Run, require_memory, seeded

#: Each KL weight that is tried costs a whole fit.
_MAX_TRIES = 6
#: Hidden units in a coupling layer. More fit finer shapes, and cost memory.
_FLOW_WIDTH = 64


@dataclass(frozen=True, kw_only=True)
class VI(Method):
    """Variational inference fits a distribution q over the weights, starting at the model's.

    It maximises `E_q[log likelihood] - kl_weight KL(q ‖ prior)` (Graves 2011; Blundell et al. 2015,
    https://arxiv.org/abs/1505.05424). The posterior's weights have shape `(draws, weights)`.

    A model that looks untrained is trained first. With no prior given, a normal one is learned
    for each tensor. The posterior has `elbo` and `description_length`.

    Args:
        family: "diag" is mean field, "full" any Gaussian, and "flow" a RealNVP.
        kl_weight: None means 1. With no prior given either, it is then lowered while the
            posterior keeps too little of the model's gain over a constant.
        epochs: None makes 2,000 steps or 10 epochs, whichever is more.
        learning_rate: Adam's for the means, as a share of each tensor's typical weight.
        local: Draw linear layers' outputs in place of their weights, under mean field and normal
            priors. None does so unless several draws of the weights a step are cheap.
        draws: Kept for predictions. None means 1,000 for a tiny model, down to 32.

    >>> x = torch.randn(40, 1)
    >>> y = 2 * x + 0.3 * torch.randn(40, 1)
    >>> method = db.VI(epochs=300)
    >>> posterior = db.fit(nn.Linear(1, 1), (x, y), likelihood="gaussian", method=method)
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    family: Literal["diag", "full", "flow"] = "diag"
    kl_weight: float | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    local: bool | None = None
    draws: int | None = None

    runs_in_subspace = has_evidence = gives_a_prior = True

    def __post_init__(self) -> None:
        self._choice("family", "diag", "full", "flow")
        self._real("kl_weight", "learning_rate", above=0)
        self._whole("epochs", at_least=1)
        self._whole("draws", at_least=2)
        self._flag("local")
        if self.local and self.family != "diag":
            raise InputError('local reparameterisation needs family="diag".')

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("VI")
        size = sum(problem.tensor_sizes().values())
        largest = max(size, problem.network.layout.size)
        draws = self.draws or min(1000, max(32, 2**16 // largest * 2))
        self._require_size(problem, size, draws)
        problem = replace(problem, starts=trained_start(problem, 0, run))
        tunes = self.kl_weight is None and problem.prior is None
        gain, trial_weight = quality.SkillScore(problem), self.kl_weight or 1.0
        posterior = self._fit_once(problem, trial_weight, draws, run)
        kept, weight = gain.kept(posterior), trial_weight
        for _ in range(_MAX_TRIES - 1 if tunes else 0):
            if kept >= gain.enough:
                break
            # A small loss is in proportion to the weight. Too low a weight overfits.
            trial_weight *= 0.5 if kept > 0.9 or gain.numbers else 0.25
            other = self._fit_once(problem, trial_weight, draws, run)
            if (share := gain.kept(other)) > kept:
                posterior, kept, weight = other, share, trial_weight
            elif kept > 0.5:
                break
        check = judge(
            "kl_weight",
            weight,
            f"With a KL weight of {weight:g}, {gain.finding(kept)}.",
            "It underfits. Leave prior and kl_weight to be tuned, or lower kl_weight.",
            warn=kept < 0.4,
        )
        return checked(problem, replace(posterior, checks=(check, *posterior.checks)), run)

    def _fit_once(self, problem: Problem, weight: float, draws: int, run: Run) -> NetworkPosterior:
        """Fit the family at one KL weight."""
        network, start = problem.network, problem.starts
        learns = problem.prior is None and problem.region is None
        prior = problem.prior or learned_prior.around_mode(network.layout, start.weights)
        target = Target(
            problem,
            problem.flat_prior(prior),
            buffers=start.buffers,
            likelihood_temperature=weight,
            threads=run.threads,
        )
        with seeded(run.child("noise").seed, network.placement.device):
            family, gradients = self._family(target), StochasticGradients(target, start.buffers)
            optimiser = ELBOOptimiser(family, gradients, self.learning_rate, self.local, learns)
            per_epoch = gradients.per_epoch
            steps = self.epochs * per_epoch if self.epochs else default_steps(per_epoch)
            with run.stage(f"Fitting at KL weight {weight:g}", steps) as progress:
                target, settled = optimiser.run(steps, progress)
            kept, kl = elbo.draws_and_kl(family, target, draws, run)
            estimates = elbo.evidence_estimates(problem, kept, kl)
        unbounded = all(math.isinf(end) for _, p in target.prior.parts for end in p.bounds)
        on_weights = unbounded and not problem.region
        gaussian = family.gaussian(network.layout.size) if on_weights else None
        return self._posterior(
            problem,
            kept,
            gradients.engine(optimiser.draws_per_step),
            prior=optimiser.fitted_prior() if learns else prior,
            checks=(settled,),
            estimates=estimates,
            point=start,
            representation=LowRankGaussian(gaussian) if gaussian else Empirical(),
        )

    def _family(self, target: Target) -> families.VariationalFamily:
        whitening, width = elbo.initial_whitening(target)
        if self.family == "flow":
            layers = 4 if target.size <= 50 else 2
            return families.NormalisingFlow(whitening, width, layers, _FLOW_WIDTH)
        family = families.FullRank if self.family == "full" else families.MeanField
        return family(whitening, width)

    def _require_size(self, problem: Problem, size: int, draws: int) -> None:
        """Refuse a model that is too small for the family, or too large for the memory."""
        if self.family == "flow" and size < 2:
            raise InputError('a flow needs at least two parameters. Use family="full".')
        extra = {"diag": 0, "full": size, "flow": 4 * _FLOW_WIDTH}[self.family]
        require_memory(
            size * (10 * (2 + extra) + 3 * draws) * problem.starts.weights.element_size(),
            problem.network.placement.device,
            f"the {self.family} family and {draws} draws of {size:,} weights",
            'Use family="diag", lower draws, or freeze layers.',
        )
