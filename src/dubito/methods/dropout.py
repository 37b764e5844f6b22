"""Monte Carlo dropout (Gal & Ghahramani 2016), with concrete dropout (Gal et al. 2017)."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.randomness import seeded
from dubito.base.run import Run
from dubito.base.settings import real_number, whole_number
from dubito.errors import FitError, InputError
from dubito.inference import quality
from dubito.inference.checking import fit_checks
from dubito.inference.draws import Draws
from dubito.inference.epochs import Endless
from dubito.inference.flat_prior import DEFAULT_PRIOR, FlatPrior, prior_of_each
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem
from dubito.inference.stochastic.masks import Masks
from dubito.inference.stochastic.tensors import Tensors
from dubito.inference.target import shared_statistics
from dubito.inference.training import default_steps
from dubito.methods.method import Method, as_method
from dubito.network import dropout, engines, trials
from dubito.network.dropout import Kind, Site
from dubito.priors import Normal
from dubito.samplers.adam import Adam, cosine_decay


@dataclass(frozen=True)
class MCDropout(Method):
    """Keeps all dropout on at prediction, and BatchNorm off. A model with none is refused.

    Args:
        method: Finds the weights first, with the dropout in place: `MCDropout(SWA())`.
        kind: "gaussian" has Bernoulli dropout's mean and variance; "concrete" learns each rate.
        add: Drop the inputs of every linear and convolutional layer with this probability.
        epochs: Of training with the dropout. None trains for 2,000 steps or 10 epochs if dropout
            is added or concrete, and otherwise not at all.
        learning_rate: For Adam. None means 3% of each tensor's typical weight, and at most 0.01.
    """

    method: Method | None = None
    _: KW_ONLY
    kind: Kind = "bernoulli"
    add: float | None = None
    draws: int = 50
    epochs: int | None = None
    learning_rate: float | None = None

    _needs_trained_model = True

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
        """PyTorch's weight decay for a prior length-scale l: l²/((1 - rate) rows) on the mean NLL.

        With the noise precision τ it is for the mean squared error instead: 2/τ times that.

        >>> round(MCDropout.weight_decay(length_scale=3**0.5, rate=0.2, rows=5), 6)
        0.75
        """
        keep = 1 - real_number("rate", rate, above=0, below=1)
        decay = real_number("length_scale", length_scale, above=0) ** 2 / (
            keep * whole_number("rows", rows, at_least=1)
        )
        if noise_precision is None:
            return decay
        return 2 * decay / real_number("noise_precision", noise_precision, above=0)

    @staticmethod
    def noise_precision(
        *, length_scale: float, rate: float, rows: int, weight_decay: float
    ) -> float:
        """The τ = 1/σ² implied by training on the mean squared error with this weight decay."""
        on_nll = MCDropout.weight_decay(length_scale=length_scale, rate=rate, rows=rows)
        return 2 * on_nll / real_number("weight_decay", weight_decay, above=0)

    def _fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("MCDropout")
        network, inputs = problem.network, trials.few_rows(problem.sample[0].inputs)
        given, buffers = problem, problem.starts.buffers_of(0)
        sites = dropout.find(network, buffers, inputs, self.add)
        if not sites:
            self._require_hidden_dropout(problem)
        learns = self.add is not None or self.kind == "concrete"
        steps = (
            default_steps(problem.batches) * learns
            if self.epochs is None
            else self.epochs * problem.batches
        )
        if steps:
            with seeded(run.child("batches").seed, network.placement.device):
                start, sites = self._trained(problem, sites, steps, run)
            problem = replace(problem, starts=start)
        if self.method is not None:
            with dropout.added(network.module, self.add):
                inner = self.method._fit(
                    replace(problem, trains_differently=True), run.child("weights")
                )
            if not inner._is_a_point:
                raise InputError(
                    "MCDropout's method must give one set of weights, as SWA and MAP do."
                )
            problem = replace(problem, starts=inner.draws)
        folds = dropout.can_fold(network, buffers, inputs, sites, self.add)
        checks = fit_checks.looks_trained(problem)
        checks += fit_checks.learned_by_heart(problem, problem.starts)
        checks += [] if problem is given else fit_checks.kept_quality(given, problem.starts)
        posterior = NetworkPosterior(
            method=self,
            likelihood=problem.likelihood,
            prior=problem.prior or DEFAULT_PRIOR,
            engine=network.torch_engine(inputs),
            checks=tuple(checks),
            network=network,
            draws=problem.starts,
            belief=Masks(self.kind, self.add, sites, folds, self.draws, run.child("masks").seed),
        )
        return quality.with_noise_from_validation(problem, posterior)

    @torch.no_grad()
    def _require_hidden_dropout(self, problem: Problem) -> None:
        """Attention and recurrent layers have dropout of their own, always Bernoulli."""
        network, inputs = problem.network, problem.sample[0].inputs
        inputs = inputs.take(slice(32)) if inputs.rows else inputs
        with dropout.active(network, network.weights, problem.starts.buffers_of(0), self.add):
            if self.kind == "bernoulli" and not engines.agree(
                network.run(inputs), network.run(inputs)
            ):
                return
        raise InputError(
            f"the model has no dropout that can be made {self.kind}. Add it and train with "
            "db.MCDropout(add=0.05), or use db.Laplace()."
        )

    @torch.enable_grad()
    def _trained(
        self, problem: Problem, sites: Sequence[Site], steps: int, run: Run
    ) -> tuple[Draws, list[Site]]:
        start = problem.starts
        objective = _Objective(problem, sites, self.kind, self.add)
        logits = start.weights.new_tensor([[site.rate for site in sites]]).logit()
        parts = [start.weights, start.log_noise, logits]
        adam, sizes = Adam(torch.cat(parts, dim=1)), [part.shape[1] for part in parts]
        buffers = {name: values.clone() for name, values in start.buffers_of(0).items()}
        tensors = Tensors(problem.tensor_sizes() | {"rates": len(sites)})
        peak = 0.03 * tensors.spread(tensors.typical(adam.position)).clamp_max(1 / 3)
        peak[:, sizes[0] :] = 0.01
        peak = peak if self.learning_rate is None else torch.full_like(peak, self.learning_rate)
        with run.stage("Training", steps) as show:
            decays, batches = cosine_decay(steps).tolist(), Endless(problem)
            for step in show.loop(steps, SimpleNamespace(carried=[adam, buffers, batches])):
                rate, batch = decays[step], next(batches)
                position = adam.position.detach().requires_grad_()
                adam.step(objective.gradient(position, sizes, buffers, batch), rate * peak)
                if not adam.position.sum().isfinite():
                    raise FitError(f"training diverged at step {adam.steps}. Lower learning_rate.")
                show(1)
        weights, log_noise, logits = adam.position.split(sizes, dim=1)
        if self.kind == "concrete":
            sites = [
                replace(s, rate=r) for s, r in zip(sites, _rates(logits).tolist(), strict=True)
            ]
        return Draws(weights, log_noise, {name: b[None] for name, b in buffers.items()}), list(
            sites
        )


def negative_kl(rate: Tensor, weighted_square: Tensor | float, inputs: int) -> Tensor:
    """What dropout adds to the log prior: inputs H(rate) - λ‖W‖² (1/(1 - rate) - 1)/2."""
    entropy = torch.special.entr(rate) + torch.special.entr(1 - rate)
    return inputs * entropy - weighted_square * rate / (1 - rate) / 2


def _rates(logits: Tensor) -> Tensor:
    return logits[0].clamp(-12, 4).sigmoid()


class _Objective:
    """The log-likelihood under random masks, less the approximate KL to the prior."""

    def __init__(
        self, problem: Problem, sites: Sequence[Site], kind: Kind, add: float | None
    ) -> None:
        self._problem, self._sites, self._kind, self._add = problem, sites, kind, add
        layout, prior = problem.network.layout, problem.prior or DEFAULT_PRIOR
        self._prior = FlatPrior.over(layout, prior) + problem.noise_prior()
        each = prior_of_each(layout, prior)
        self._precisions = {n: p.precision for n, p in each.items() if isinstance(p, Normal)}
        if len(self._precisions) < len(each):
            raise InputError("training with dropout needs normal priors.")

    def gradient(
        self, position: Tensor, sizes: list[int], buffers: dict[str, Tensor], batch: Batch
    ) -> Tensor:
        problem, network = self._problem, self._problem.network
        weights, log_noise, logits = position.split(sizes, dim=1)
        rates = _rates(logits if self._kind == "concrete" else logits.detach())

        def masker(site: int, values: Tensor, rate: float, shape: tuple[int, ...]) -> Tensor | None:
            if site >= len(rates):
                return None
            uniform = torch.rand(shape, device=values.device)
            return values * dropout.mask(self._kind, uniform, rates[site]).to(values.dtype)

        total = self._prior.log_prob(position[:, : sizes[0] + sizes[1]]).sum()
        for site, rate in zip(self._sites, rates, strict=True):
            square: Tensor | float = 0.0
            if site.weight is not None:
                own = weights[0, network.layout.slices[site.weight]]
                square = self._precisions[site.weight] * own.square().sum()
            inputs = (
                network.layout.shapes[site.weight][1] if site.weight else math.prod(site.shape[-1:])
            )
            total = total + negative_kl(rate, square, inputs)
        team = problem.data.team
        with (
            team.apart(position.device),
            network.holding(weights[0], buffers, training=True),
            dropout.added(network.module, self._add),
        ):
            with dropout.Intercepting(masker):
                outputs = network.run(batch.inputs)[None]
            fit = problem.likelihood.log_prob(outputs, batch.targets, log_noise).sum()
            own = total / team.size + fit * problem.own_rows / batch.rows
            gradient = torch.autograd.grad(own, position)[0]
        if team.is_shared:
            shared_statistics(team, buffers.values(), batch.rows)
        return team.summed(gradient)
