"""The log posterior to second order around a trained model, for any prior precision and noise."""

import glob
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.base.batches import Batch
from dubito.base.run import Run
from dubito.checks import Check, judge
from dubito.curvature.blocks import Block
from dubito.curvature.estimation import Estimator, Kind, Request, Structure
from dubito.curvature.slopes import Point
from dubito.curvature.whitening import FEW_OUTPUTS
from dubito.errors import FitError, InputError
from dubito.inference import quality
from dubito.inference.flat_prior import PriorChoice, prior_of_each
from dubito.inference.laplace.evidence import Evidence, Setting, Spectrum
from dubito.inference.laplace.gaussian import BlockGaussian, Memo
from dubito.inference.posterior import NetworkPosterior
from dubito.inference.problem import Problem
from dubito.likelihoods import Gaussian
from dubito.network import trials
from dubito.predictive import classes
from dubito.priors import Normal


class Style(NamedTuple):
    """How the posterior is to predict."""

    method: Any
    linearised: bool
    draws: int | None
    seed: int


class Expansion:
    """Making one takes a pass over the data; posteriors are then cheap."""

    def __init__(
        self,
        problem: Problem,
        names: Sequence[str],
        structure: Structure,
        kind: Kind,
        style: Style,
        run: Run,
    ) -> None:
        self.problem, self._style = problem, style
        start = problem.starts
        self._point = Point(problem.network, start.weights[0], start.buffers_of(0))
        self._priors = _normal_priors(problem, names)
        groups: dict[object, list[str]] = {}
        for name in names:
            groups.setdefault((_layer(name), self._priors[name].precision), []).append(name)
        # A dense block cannot take several precisions later, so it is made relative to them.
        self._relative = structure == "full" and problem.prior is not None
        precisions = {n: p.precision for n, p in self._priors.items()} if self._relative else None
        request = Request(
            structure,
            kind,
            list(groups.values()),
            problem.likelihood,
            start.log_noise,
            problem.rows,
            precisions,
        )
        first = problem.data.first()
        if problem.data.team.is_shared:  # All must come to the same blocks.
            first = problem.sample[0].take(slice(32) if first.divisible else slice(None))
        estimator = Estimator(self._point, request, first)
        totals = torch.zeros(3, dtype=torch.float64)
        team = problem.data.team
        with run.stage("Curvature", problem.own_rows) as show, team.apart(start.weights.device):
            # An estimated diagonal is a mean over batches, and so wants many.
            bulk = min(1024, 2**22 * first.rows // problem.network.activations(first.inputs))
            small = estimator.noisy_diagonal or bulk <= first.rows
            for batch in problem.data if small else problem.data.in_bulk(bulk):
                totals += self._fit_of(estimator.add(batch), batch.targets)
                show(batch.rows)
        estimator.share(team)
        totals = team.summed(totals)
        if not estimator.is_finite:
            raise FitError(
                "the curvature is not finite. Bring inputs and targets to a scale near 1."
            )
        blocks = estimator.blocks()
        self.checks = [_summary(blocks, estimator, structure), *_bends_upward(blocks)]
        self._blocks = [replace(block, values=block.values.clamp_min(0)) for block in blocks]
        spectra = [Spectrum.of(block.values) for block in self._blocks]
        squares = torch.tensor([self._square(block) for block in blocks], dtype=torch.float64)
        exact = len(blocks) == 1 and blocks[0].right is not None
        self.evidence = Evidence(
            spectra, squares, float(totals[0]), float(totals[1]), int(totals[2]), exact
        )
        trial = trials.few_rows(first.inputs)
        self._outputs = problem.network.outputs(start.weights, start.buffers, trial)[:, :1]
        share = self._point.replayed_share(trial, names)
        self._replayed, self._memo = share if share > 0.5 else 0.0, Memo()

    def by_evidence(self, per_layer: bool) -> Setting:
        given = [1 if self._relative else self._priors[b.names[0]].precision for b in self._blocks]
        setting = Setting(torch.tensor(given, dtype=torch.float64), 1.0)
        noise = self.problem.starts.log_noise.numel() > 0
        if self.problem.prior is not None:
            return self.evidence.maximised(setting, None, noise=noise)
        setting = self.evidence.maximised(
            setting, torch.zeros(len(given), dtype=torch.long), noise=noise
        )
        if not per_layer:
            return setting
        layers = [_layer(block.names[0]) for block in self._blocks]
        return self.evidence.maximised(
            setting, torch.tensor([*map(layers.index, layers)]), noise=noise
        )

    def nll(self, setting: Setting, batches: Sequence[Batch]) -> float:
        """At a temperature of 1, since tuning would only undo any other."""
        posterior = self.posterior(setting, memo=self._memo)
        if isinstance(belief := posterior.belief, BlockGaussian) and belief.mode != "exact":
            # Each pair costs a pass. All settings meet the same ones, so few can rank them.
            posterior = replace(posterior, belief=replace(belief, draws=min(32, belief.draws)))
        return quality.mean_nll(posterior, batches)

    def posterior(
        self, setting: Setting, temperature: float = 1, memo: Memo | None = None
    ) -> NetworkPosterior:
        problem, style = self.problem, self._style
        blocks = [
            replace(
                block,
                values=(setting.sharpness * block.values)
                .add_(precision)
                .rsqrt_()
                .mul_(temperature**0.5),
            )
            for block, precision in zip(self._blocks, setting.precisions.tolist(), strict=True)
        ]
        size = sum(block.values.numel() for block in blocks)
        draws = style.draws or (100 if size <= 2**22 and self._outputs.numel() <= 2**12 else 32)
        log_noise = problem.starts.log_noise - math.log(setting.sharpness) / 2
        return NetworkPosterior(
            method=style.method,
            likelihood=problem.likelihood,
            prior=problem.prior or self._chosen_prior(setting),
            engine="loop",
            network=problem.network,
            draws=replace(problem.starts, log_noise=log_noise),
            belief=BlockGaussian(blocks, self._mode(), draws, style.seed, self._replayed, memo),
        )

    def _mode(self) -> str:
        if not self._style.linearised:
            return "sampled"
        few = self._outputs.ndim <= 3 and self._outputs.numel() <= FEW_OUTPUTS
        # Going row by row is slow. It pays where the variance itself is the answer, and where
        # directions cannot be batched, as in recurrent layers.
        network, inputs = self.problem.network, self.problem.sample[0].inputs
        by_row = network.layout.size <= 20_000 and isinstance(self.problem.likelihood, Gaussian)
        by_row = by_row or (network.layout.size <= 10**6 and network.torch_engine(inputs) == "loop")
        return (
            "exact"
            if few and (by_row or all(b.layer is not None for b in self._blocks))
            else "directions"
        )

    def estimates(self, setting: Setting) -> dict[str, float]:
        evidence = self.evidence.log_evidence(setting)
        estimates = {
            "log_evidence": evidence,
            "log_occam_factor": self.evidence.log_occam_factor(setting),
        }
        law = self.problem.likelihood.distribution_given(
            self._outputs, self._outputs.new_zeros(1, 1)
        )
        if classes.is_classes(law):
            count = classes.probabilities(law).shape[-1]
            estimates["log_ratio_to_null"] = evidence + self.evidence.elements * math.log(count)
        return estimates

    def _chosen_prior(self, setting: Setting) -> PriorChoice:
        precisions = setting.precisions.tolist()
        if len(set(precisions)) == 1:
            return Normal(precision=precisions[0])
        pairs = zip(self._blocks, precisions, strict=True)
        return {glob.escape(n): Normal(precision=p) for block, p in pairs for n in block.names}

    def _square(self, block: Block) -> float:
        total = 0.0
        for name, values in self._point.parameters(block.names).items():
            prior = self._priors[name]
            square = (
                (values.to(block.values.dtype) - prior.mean)
                .square()
                .sum(dtype=torch.float64)
                .item()
            )
            total += square * (prior.precision if self._relative else 1)
        return total

    def _fit_of(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The log-likelihood, the squared standardised residuals, and the number of targets."""
        likelihood, log_noise = self.problem.likelihood, self.problem.starts.log_noise
        outputs = outputs[None].to(torch.float64 if outputs.numel() < 2**20 else log_noise.dtype)
        law = likelihood.distribution_given(outputs, log_noise.double())
        aligned = likelihood.align(law, targets)
        misfit = ((law.mean - aligned) / law.stddev).square().sum() if log_noise.numel() else 0
        total = likelihood.log_prob(outputs, targets, log_noise.double()).sum(dtype=torch.float64)
        return torch.tensor(
            [total, misfit, likelihood.observed(aligned).sum()], dtype=torch.float64
        )


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _normal_priors(problem: Problem, names: Sequence[str]) -> dict[str, Normal]:
    each, priors = prior_of_each(problem.network.layout, problem.prior or Normal()), {}
    for name in names:
        if not isinstance(prior := each[name], Normal):
            raise InputError(
                f"Laplace needs normal priors, and {name} has {prior!r}. Use db.MCLMC()."
            )
        priors[name] = prior
    return priors


def _summary(blocks: Sequence[Block], estimator: Estimator, structure: Structure) -> Check:
    """Says which approximations were made."""
    size = sum(block.values.numel() for block in blocks)
    plain = [block for block in blocks if block.left is None and block.right is None]
    halved = [b for b in blocks if structure == "kfac" and (b.left is None) != (b.right is None)]
    share = 1 - sum(block.values.numel() for block in plain) / size
    text = f"The curvature of {size:,} weights is "
    forms = {"kfac": "Kronecker-factored", "diag": "diagonal", "full": "a full matrix"}
    text += forms[structure if share else "diag"]
    for what, some in (("diagonal for", plain), ("with one diagonal factor for", halved)):
        if some and share and structure == "kfac":
            names = [block.names[0] for block in some]
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            text += f"; {what} {', '.join(names[:3])}{more}"
    text += "; labels are sampled" * estimator.sampled
    text += "; the diagonal is estimated" * estimator.noisy_diagonal
    remedy = "It is zero, so these weights seem not to reach the output. Choose others."
    return judge(
        "curvature", share, f"{text}.", remedy, warn=not any(b.values.any() for b in blocks)
    )


def _bends_upward(blocks: Sequence[Block]) -> list[Check]:
    least = min(block.values.min().item() for block in blocks)
    most = max(block.values.max().item() for block in blocks)
    if least >= 0:
        return []
    finding = f"The Hessian's values run from {least:.3g} to {most:.3g}; negative ones count as 0."
    remedy = 'The weights are not at a minimum. Train for longer, or use curvature="ggn".'
    return [judge("minimum", least, finding, remedy, warn=least < -0.01 * most)]
