"""This module expands the log posterior to second order around a trained model."""

import functools
import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dubito.checks import Check, judge
from dubito.curvature.blocks import CurvatureBlock
from dubito.curvature.estimation import CurvatureRequest, Structure
from dubito.curvature.fisher import FEW_OUTPUTS
from dubito.curvature.heads import Head, HeadEstimator
from dubito.curvature.kronecker import MAX_FACTOR
from dubito.data import Batch
from dubito.diagnostics.novelty import InputSurvey
from dubito.errors import FitError, InputError
from dubito.inference import Problem
from dubito.inference.flat_prior import prior_of_each
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.likelihoods import Gaussian, log_likelihood, observe
from dubito.methods.laplace.evidence import EigenvalueHistogram, Evidence, Hyperparameters
from dubito.methods.laplace.expansion import AnyEstimator, Expansion
from dubito.network import trials
from dubito.network.observation import Observation
from dubito.posterior import HeadGaussian, LaplaceGaussian, NetworkPosterior
from dubito.posterior.familiarity import Familiarity
from dubito.posterior.representations.base import Representation
from dubito.priors import Normal, PriorChoice
from dubito.runtime import Run

#: Each draw costs a pass, so tuning and very large models make do with the smaller number.
_DRAWS, FEW_DRAWS = 100, 32
#: A model is very large beyond so many weights, or outputs for a row, which every draw must hold.
_MANY_WEIGHTS, _MANY_OUTPUTS = 2**22, 2**12
#: Jacobians row by row are slow. Up to so many weights they pay where the variance itself is the
#: answer, and where directions cannot be batched, as in recurrent layers.
_MAX_BY_ROW_GAUSSIAN, _MAX_BY_ROW_LOOPED = 20_000, 10**6
#: Training stops short of the minimum, so this share of the top eigenvalue may be negative.
_TOLERATED_NEGATIVE = 0.01


class LaplaceApproximation:
    """The approximation holds the curvature, and gives a posterior for any prior and noise.

    Making one takes a pass over the data. Posteriors are then cheap.

    Args:
        method: The `Laplace` whose settings apply.

    Attributes:
        blocks: The curvature, with no negative eigenvalue.
        evidence: At the trained weights, which need not be a mode.
    """

    def __init__(self, problem: Problem, names: Sequence[str], method: Any, run: Run) -> None:
        self.problem, self._method, self._seed = problem, method, run.child("draws").seed
        self._priors, self._joint = _priors(problem, names, method.structure)
        self.expansion = Expansion(problem, self._request(names), self._head(names))
        self.widening: float = method.widening
        is_wanted = self.expansion.head is not None or self.widening
        self._survey = InputSurvey(problem, problem.starts) if is_wanted else None
        estimator = self.expansion.estimator()
        totals, scale = self._pass(estimator, run)
        if not estimator.is_finite:
            raise FitError(
                "the curvature is not finite. Bring inputs and targets to a scale near 1."
            )
        blocks = [replace(block, values=block.values.mul_(scale)) for block in estimator.blocks()]
        summary = _curvature_summary(blocks, estimator, method.structure, problem.rows, scale)
        self.checks = [summary, *_negative_curvature(blocks)]
        self.blocks = self.beside_prior(blocks)
        self.evidence = self.evidence_of(self.blocks, totals, {})
        start, trial = problem.starts, trials.few_rows(problem.sample[0].inputs)
        self.example_outputs = problem.network.outputs(start.weights, start.buffers, trial)[:, :1]

    def _request(self, names: Sequence[str]) -> CurvatureRequest:
        problem, method = self.problem, self._method
        groups: dict[object, list[str]] = {}
        for name in names:
            groups.setdefault((_layer(name), self._priors[name].precision), []).append(name)
        return CurvatureRequest(
            method.structure,
            method.curvature,
            list(groups.values()),
            problem.likelihood,
            problem.starts.log_noise,
            problem.max_rows or problem.rows,
        )

    def _head(self, names: Sequence[str]) -> Head | None:
        """Return the head for closed forms. Unequal priors on its weight and bias leave none."""
        if not self._method.closed_form or len({p.precision for p in self._priors.values()}) > 1:
            return None
        problem = self.problem
        head = Head.find(problem.network, names, problem.likelihood, problem.sample[0].inputs)
        if head is None or head.family is None:
            raise InputError(
                "closed_form needs a last layer that is a plain nn.Linear, whose results are the "
                "outputs, and a categorical, Bernoulli or Gaussian likelihood. Leave it out."
            )
        return head

    def _pass(self, estimator: AnyEstimator, run: Run) -> tuple[Tensor, float]:
        """Go through the data, or through `max_rows` of them.

        Returns:
            The sums of `fit_statistics` for all rows, and how many rows each that was read stands
            for.
        """
        problem, expansion = self.problem, self.expansion
        processes, device = problem.data.processes, problem.network.placement.device
        totals, rows = torch.zeros(3, dtype=torch.float64), 0
        share = (problem.max_rows or problem.rows) / problem.rows
        # An estimated diagonal is a mean over batches, and so wants many.
        batches = expansion.batches(keeps_batches=estimator.noisy_diagonal, share=share, run=run)
        stage = run.stage("Curvature", math.ceil(share * problem.local_rows))
        with stage as progress, processes.local_rng(device):
            for batch in batches:
                if isinstance(estimator, HeadEstimator):
                    estimator.add(batch, observation := self.observed(batch, held_out=False))
                    outputs = observation.outputs
                else:
                    outputs = estimator.add(batch)
                totals, rows = totals + fit_statistics(problem, outputs, batch), rows + batch.rows
                progress(batch.rows)
        estimator.share(processes)
        scale = problem.rows / processes.total(rows) if problem.max_rows else 1
        return scale * processes.all_reduce(totals), scale

    def beside_prior(self, blocks: Sequence[CurvatureBlock]) -> Sequence[CurvatureBlock]:
        """Return a curvature with no negative eigenvalue, and relative to any joint prior."""
        for block in blocks:
            block.values.clamp_min_(0)
        return self._joint.joined(blocks) if self._joint else blocks

    def observed(self, batch: Batch, *, held_out: bool) -> Observation:
        """Run a batch for the first time. The survey of a shard keeps to the common sample."""
        head = self.expansion.head
        if self._survey is None or head is None or self.problem.data.processes.is_distributed:
            return self.expansion.observed(batch)
        return self._survey.observed(batch, head.path, held_out=held_out)

    @functools.cached_property
    def familiarity(self) -> Familiarity | None:
        """End the survey of the inputs, if the passes so far have made one."""
        survey, self._survey = self._survey, None
        return survey.familiarity() if survey else None

    @property
    def is_exact(self) -> bool:
        """Tell whether this is Bayesian linear regression, whose spread needs no cap."""
        is_linear = self._method.linearised and self._method.curvature == "ggn"
        return is_linear and self.evidence.exact and type(self.problem.likelihood) is Gaussian

    def evidence_of(
        self, blocks: Sequence[CurvatureBlock], totals: Tensor, steps: Mapping[str, Tensor]
    ) -> Evidence:
        """Return the evidence at θ₀ + steps, given the curvature and `fit_statistics` there."""
        spectra = [EigenvalueHistogram.of(block.values) for block in blocks]
        terms = self.penalties(steps)
        squares = [sum(terms[name][0] for name in block.names) for block in blocks]
        exact = len(blocks) == 1 and blocks[0].right is not None
        excess = sum(getattr(block, "log_determinant", 0) for block in blocks)
        fit, misfit, elements = totals.tolist()
        by_block = torch.tensor(squares, dtype=torch.float64)
        return Evidence(spectra, by_block, fit, misfit, elements, exact, excess)

    def penalties(self, steps: Mapping[str, Tensor]) -> dict[str, tuple[float, Tensor]]:
        """Return each parameter's dᵀ P d and P d, where d = θ₀ + step - mean.

        P is a joint prior's precision. Any other is left to the hyperparameters, and P is 1.
        """
        point, joint = self.expansion.point, self._joint
        means = (
            joint.named(joint.mean[None]) if joint else {n: p.mean for n, p in self._priors.items()}
        )
        offsets = {
            name: values.to(point.weights.dtype)[None] + (steps.get(name, 0) - means[name])
            for name, values in point.parameters(list(self._priors)).items()
        }
        products = joint.times(offsets) if joint else offsets
        return {
            name: ((offsets[name] * product).sum(dtype=torch.float64).item(), product)
            for name, product in products.items()
        }

    def by_evidence(
        self, per_layer: bool, evidence: Evidence | None = None, *, keeps_noise: bool = False
    ) -> Hyperparameters:
        """Return the prior precisions and noise that maximise the evidence, unless given."""
        evidence = evidence or self.evidence
        given = [self._priors[block.names[0]].precision for block in self.blocks]
        start = Hyperparameters(torch.tensor(given, dtype=torch.float64), 1.0)
        noise = self.problem.starts.log_noise.numel() > 0 and not keeps_noise
        if self.problem.prior is not None:
            return evidence.maximised(start, None, noise=noise)
        shared = evidence.maximised(start, torch.zeros(len(given), dtype=torch.long), noise=noise)
        if not per_layer:
            return shared
        layers = [_layer(block.names[0]) for block in self.blocks]
        return evidence.maximised(shared, torch.tensor([*map(layers.index, layers)]), noise=noise)

    @staticmethod
    def scaled(
        blocks: Sequence[CurvatureBlock], hyperparameters: Hyperparameters, temperature: float = 1
    ) -> list[CurvatureBlock]:
        """Return blocks of the standard deviations √(temperature/(eigenvalue + λ))."""
        precisions, noise_precision = hyperparameters
        scaled = []
        for block, precision in zip(blocks, precisions.tolist(), strict=True):
            totals = (noise_precision * block.values).add_(precision)
            sds = totals.mul_(getattr(block, "prior", 1) / temperature).rsqrt_()
            scaled.append(CurvatureBlock(block.names, sds, block.left, block.right, block.layer))
        return scaled

    def gaussian(self, hyperparameters: Hyperparameters, temperature: float = 1) -> LaplaceGaussian:
        blocks, head = self.scaled(self.blocks, hyperparameters, temperature), self.expansion.head
        size = sum(block.values.numel() for block in blocks)
        is_large = size > _MANY_WEIGHTS or self.example_outputs.numel() > _MANY_OUTPUTS
        draws = self._method.draws or (FEW_DRAWS if is_large else _DRAWS)
        if head is not None:
            return HeadGaussian(blocks, "exact", draws, self._seed, head=head)
        return LaplaceGaussian(blocks, self._mode(), draws, self._seed, self.expansion.replayed)

    def watched(self, gaussian: LaplaceGaussian) -> LaplaceGaussian:
        """Let a plain head share the pass that widening makes, though it has no closed form."""
        problem, (block, *others) = self.problem, gaussian.blocks
        if not self.widening or self.expansion.head or others or gaussian.mode != "exact":
            return gaussian
        head = Head.find(problem.network, block.names, problem.likelihood, problem.sample[0].inputs)
        if (
            head is None
            or head.family
            or (block.layer, block.names) != (head.path, head.parameters)
        ):
            return gaussian
        return HeadGaussian(gaussian.blocks, "exact", gaussian.draws, gaussian.seed, head=head)

    def posterior(
        self, hyperparameters: Hyperparameters, representation: Representation
    ) -> NetworkPosterior:
        problem = self.problem
        return NetworkPosterior(
            method=self._method,
            likelihood=problem.likelihood,
            prior=problem.prior or self._chosen_prior(hyperparameters),
            engine="loop",
            network=problem.network,
            draws=replace(problem.starts, log_noise=self.log_noise(hyperparameters)),
            representation=representation,
        )

    def log_noise(self, hyperparameters: Hyperparameters) -> Tensor:
        return self.problem.starts.log_noise - math.log(hyperparameters.noise_precision) / 2

    def _mode(self) -> str:
        """Choose how to predict: by exact Jacobians, along drawn directions, or by sampling."""
        if not self._method.linearised:
            return "sampled"
        few = self.example_outputs.ndim <= 3 and self.example_outputs.numel() <= FEW_OUTPUTS
        network, inputs = self.problem.network, self.problem.sample[0].inputs
        size = network.layout.size
        by_row = size <= _MAX_BY_ROW_GAUSSIAN and isinstance(self.problem.likelihood, Gaussian)
        by_row = by_row or (size <= _MAX_BY_ROW_LOOPED and network.torch_engine(inputs) == "loop")
        by_layer = all(block.layer is not None for block in self.blocks)
        return "exact" if few and (by_row or by_layer) else "directions"

    def _chosen_prior(self, hyperparameters: Hyperparameters) -> PriorChoice:
        """Return the tuned precisions as a prior that `fit` would accept."""
        precisions = hyperparameters.precisions.tolist()
        if len(set(precisions)) == 1:
            return Normal(precision=precisions[0])
        pairs = zip(self.blocks, precisions, strict=True)
        return {glob.escape(n): Normal(precision=p) for block, p in pairs for n in block.names}


def fit_statistics(problem: Problem, outputs: Tensor, batch: Batch) -> Tensor:
    """Return the log-likelihood, the squared standardised residuals and the targets' count."""
    likelihood, log_noise = problem.likelihood, problem.starts.log_noise
    outputs = outputs[None].to(torch.float64 if outputs.numel() < 2**20 else log_noise.dtype)
    total, misfit = log_likelihood(likelihood, outputs, batch, log_noise.double()).sum(), 0
    predicted, targets, observed = observe(likelihood, outputs, batch, log_noise.double())
    weights = observed * batch.weights_like(observed).double()
    if log_noise.numel():
        residuals = (predicted.components.mean - targets) / predicted.components.stddev
        misfit = (weights * residuals.square()).sum()
    return torch.tensor([total, misfit, weights.sum()], dtype=torch.float64)


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _priors(
    problem: Problem, names: Sequence[str], structure: Structure
) -> tuple[dict[str, Normal], GaussianPrior | None]:
    """Return each parameter's prior, and a joint one if no single precision serves a whole block.

    The curvature is then taken relative to the joint prior, and each parameter's is the standard.
    """
    if isinstance(problem.prior, GaussianPrior):
        return dict.fromkeys(names, Normal()), problem.prior
    by_name, priors = prior_of_each(problem.network.layout, problem.prior or Normal()), {}
    for name in names:
        if not isinstance(prior := by_name[name], Normal):
            raise InputError(
                f"Laplace needs normal priors, and {name} has {prior!r}. Use db.MCLMC()."
            )
        priors[name] = prior.map_tensors(lambda tensor: tensor.to(problem.starts.weights))
    precisions = [prior.precision for prior in priors.values()]
    has_tensors = any(isinstance(precision, Tensor) for precision in precisions)
    if not has_tensors and (structure != "full" or len(set(precisions)) == 1):
        return priors, None
    like = problem.network.layout.unflatten(problem.starts.weights[0])
    joint = GaussianPrior.of_normals(priors, {name: like[name] for name in names})
    return dict.fromkeys(names, Normal()), joint


def _curvature_summary(
    blocks: Sequence[CurvatureBlock],
    estimator: AnyEstimator,
    structure: Structure,
    rows: int,
    scale: float,
) -> Check:
    """Return a check that says which approximations were made."""
    size = sum(block.values.numel() for block in blocks)
    diagonal = [block for block in blocks if block.left is None and block.right is None]
    one_factor = [b for b in blocks if (b.left is None) != (b.right is None)]
    if isinstance(estimator, HeadEstimator) and len(blocks[0].values) <= MAX_FACTOR:
        one_factor = [b for b in one_factor if b.right is None]  # The other is truly diagonal.
    share = 1 - sum(block.values.numel() for block in diagonal) / size
    text = f"The curvature of {size:,} weights is "
    forms = {"kfac": "Kronecker-factored", "diag": "diagonal", "full": "a full matrix"}
    text += forms[structure if share else "diag"]
    for form, group in (("diagonal for", diagonal), ("with one diagonal factor for", one_factor)):
        if group and share and structure == "kfac":
            names = [block.names[0] for block in group]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            text += f"; {form} {', '.join(names[:3])}{more}"
    text += "; labels are sampled" * estimator.sampled
    text += "; the diagonal is estimated" * estimator.noisy_diagonal
    text += f"; {rows / scale:,.0f} of the {rows:,} rows stand for all" * (scale != 1)
    remedy = "It is zero, so these weights seem not to reach the output. Choose others."
    is_zero = not any(block.values.any() for block in blocks)
    return judge("curvature", share, f"{text}.", remedy, warn=is_zero)


def _negative_curvature(blocks: Sequence[CurvatureBlock]) -> list[Check]:
    """Return a check if the Hessian has negative eigenvalues, which a minimum does not."""
    least = min(block.values.min().item() for block in blocks)
    most = max(block.values.max().item() for block in blocks)
    if least >= 0:
        return []
    finding = f"The Hessian's values run from {least:.3g} to {most:.3g}; negative ones count as 0."
    remedy = 'The weights are not at a minimum. Train for longer, or use curvature="ggn".'
    return [judge("minimum", least, finding, remedy, warn=least < -_TOLERATED_NEGATIVE * most)]
