"""This module defines subspace inference."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from dubito.checks import Check, judge
from dubito.diagnostics import fit_checks, quality
from dubito.diagnostics.quality import SkillScore
from dubito.errors import FitError, InputError
from dubito.inference import FlatPrior, Problem, Region, batch_norm
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.inference.spaces import Affine
from dubito.methods import noise
from dubito.methods.base import Method, as_method
from dubito.methods.elliptical import EllipticalSlice
from dubito.methods.map import trained_start
from dubito.methods.mclmc.method import MCLMC
from dubito.methods.subspace import curves, tuning
from dubito.methods.swag import sgd
from dubito.posterior import Draws, NetworkPosterior
from dubito.posterior.representations.subspace import SubspaceDraws
from dubito.priors import DEFAULT_PRIOR, Normal
from dubito.runtime import Run, require_memory

#: Every temperature that is tried takes a run, so these are short.
_TRIAL = EllipticalSlice(chains=1, draws=24, thin=1, warmup=8)
#: The default sampler is the first of these, or the second if the first has not mixed.
_QUICK = EllipticalSlice(chains=2, draws=32, thin=2, warmup=10)
_LONGER = EllipticalSlice(chains=4, draws=16, thin=8, warmup=40)
#: The paper's rank, and all that 20 snapshots span. Only mixtures of many of PCA's directions leave
#: the fit to the data alone, and so can widen the predictions elsewhere.
_RANK, _PCA_RANK = 5, 19


@dataclass(frozen=True, kw_only=True)
class Subspace(Method):
    """Subspace inference runs any sampler, or VI, in a few directions of weight space.

    It infers z, where θ = origin + basis z and z ~ N(0, prior_sd² I) (Izmailov et al. 2019,
    https://arxiv.org/abs/1907.07504). Here θ has shape `(weights,)` and z has shape `(rank,)`.

    That prior takes the place of the one on the weights, which is only the weight decay of the
    training that finds the basis. Gaussian noise is not sampled but fitted.

    Args:
        basis: "pca" takes the main directions of SGD's iterates, around their mean; "random"
            takes directions of length 1 from the model; "curve" takes the plane of a low-loss
            curve between two listed models, or between the model and one trained afresh.
        rank: The number of directions. None means up to 19 for PCA, and 5 random ones. A curve
            has 2.
        infer: Any sampler, or `VI`. None is a short run of `EllipticalSlice`.
        likelihood_temperature: None starts at rows/rank, and finds the best on validation data.
            Without those it is lowered until the spread costs next to nothing.
        prior_sd: In lengths of the basis vectors. None lets a draw from the prior move the weights
            by their own size, so that the data alone limit the spread. It means the paper's 1 for
            a curve, for a classifier's PCA without validation data, and where it is clearly better
            on such data.
        epochs: Of SGD as for `SWAG`, or of training the curve as for `MAP`.
        learning_rate: The same.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> model.weight.data[:], model.bias.data[:] = 2.0, 0.0  # in place of training
    >>> method = db.Subspace(basis="random", rank=2, likelihood_temperature=1.0)
    >>> db.fit(model, (x, y), likelihood="gaussian", method=method).predict(x).mean.shape
    torch.Size([100, 1])
    """

    basis: Literal["pca", "random", "curve"] = "pca"
    rank: int | None = None
    infer: Method | None = None
    likelihood_temperature: float | None = None
    prior_sd: float | None = None
    epochs: int | None = None
    learning_rate: float | None = None

    needs_trained_model = is_compared_by_default = True

    def __post_init__(self) -> None:
        self._choice("basis", "pca", "random", "curve")
        self._whole("rank", "epochs", at_least=1)
        self._real("likelihood_temperature", "prior_sd", "learning_rate", above=0)
        infer = as_method(_QUICK if self.infer is None else self.infer)
        if not infer.runs_in_subspace:
            raise InputError(
                f"{type(infer).__name__} cannot run in a subspace. Give a sampler such as "
                "db.NUTS(), or db.VI()."
            )
        if self.basis == "curve" and self.rank not in (None, 2):
            raise InputError(f"rank is {self.rank}, but a curve lies in a plane. Leave rank out.")
        if self.rank == 1 and (isinstance(infer, MCLMC) or getattr(infer, "family", "") == "flow"):
            raise InputError("MCLMC and flows need two directions or more, and rank is 1.")
        least = self.rank or _RANK
        if self.basis == "pca" and self.epochs and self.epochs - self.epochs // 3 <= least:
            raise InputError(
                f"{self.epochs} epochs leave too few snapshots for {least} directions. "
                f"Give at least {(3 * least + 3) // 2}."
            )

    @property
    def _rank(self) -> int:
        return self.rank or {"pca": _PCA_RANK, "random": _RANK, "curve": 2}[self.basis]

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_unsharded("Subspace")
        if isinstance(problem.prior, GaussianPrior):
            raise InputError(
                "a subspace has a prior of its own, and would forget the earlier posterior. Go on "
                "by Laplace, VI or a sampler."
            )
        weights = problem.starts.weights
        require_memory(
            (4 * self._rank + 3 * 64) * weights.shape[1] * weights.element_size(),
            weights.device,
            f"{self._rank} directions and their draws, of {weights.shape[1]:,} weights each,",
            "Freeze layers, or use db.Laplace().",
        )
        if self.basis != "curve":
            problem.require_one_model("Subspace")
        elif len(weights) > 2:
            raise InputError(f"a curve joins two models, and the list holds {len(weights)}.")
        start, origin, basis, checks = self._directions(_with_validated_noise(problem), run)
        inside = _with_validated_noise(replace(problem, starts=start))
        skill = SkillScore(inside)

        def at(spread: tuning.Spread, infer: Method = _TRIAL) -> NetworkPosterior:
            return self._infer_within(inside, origin, basis, spread, infer, run)

        prior_sds = [self.prior_sd or 1.0]
        # Along SGD's own directions, a classifier can grow still surer of its training rows.
        may_overfit = self.basis == "pca" and not (skill.numbers or problem.validation_sample)
        if self.prior_sd is None and self.basis != "curve" and not may_overfit:
            prior_sds.insert(0, max(1.0, (origin.norm() / basis.norm()).item()))
        search = tuning.SpreadSearch(at, inside, skill, rank=len(basis))
        spread = search.best(prior_sds, self.likelihood_temperature)
        posterior = at(spread, self.infer or _QUICK)
        if self.infer is None and any(check.verdict != "ok" for check in posterior.checks):
            posterior = at(spread, _LONGER)
        posterior = quality.with_noise_from_validation(inside, posterior)
        kept, temperature = skill.kept(posterior), spread.temperature
        finding = f"In {len(basis)} directions, at a likelihood temperature of {temperature:.3g} "
        finding += f"and a prior sd of {spread.prior_sd:.3g}, {skill.finding(kept)}."
        remedy = "The posterior is too wide. Lower likelihood_temperature or prior_sd."
        too_wide = kept < quality.MIN_KEPT
        check = judge("likelihood_temperature", temperature, finding, remedy, warn=too_wide)
        posterior = replace(posterior, checks=(*checks, check, *posterior.checks))
        return noise.mended(problem, posterior, run)

    def _directions(self, problem: Problem, run: Run) -> tuple[Draws, Tensor, Tensor, list[Check]]:
        """Return the chains' start, the origin, the basis `(rank, weights)`, and any checks."""
        settings: dict[str, Any] = {"epochs": self.epochs, "learning_rate": self.learning_rate}
        start = problem.starts
        if self.basis == "random":
            basis = _random_basis(start.weights[0], self._rank, run.child("basis").seed)
            return start, start.weights[0], basis, fit_checks.looks_trained(problem)
        if self.basis == "curve":
            if len(start) == 1:
                start = Draws.join([trained_start(problem, index, run) for index in range(2)])
            curve = curves.connect(replace(problem, starts=start), run, **settings)
            return start[1:], *curve.plane(), []
        settings["epochs"] = self.epochs or (2 * self._rank if self._rank > _PCA_RANK else None)
        moments, _ = sgd.trajectory(problem, run, max(20, self._rank + 1), **settings)
        basis = moments.principal()[1][: self._rank]
        if not len(basis):
            raise FitError('SGD did not move. Raise learning_rate, or use basis="random".')
        start = sgd.at(problem, start.at(moments.mean[None]), run)
        return start, moments.mean, basis, fit_checks.kept_quality(problem, start)

    def _infer_within(
        self,
        problem: Problem,
        origin: Tensor,
        basis: Tensor,
        spread: tuning.Spread,
        infer: Method,
        run: Run,
    ) -> NetworkPosterior:
        """Run `infer` on the subspace's coordinates, with the noise held fixed."""
        temperature, prior_sd = spread
        fixed = _with_fixed_likelihood(problem, temperature, run)
        prior = FlatPrior(((len(basis), Normal(precision=prior_sd**-2)),))
        region = Region(Affine(origin, basis.T), prior, temperature * fixed.rows / problem.rows)
        child = run.child("inference", label=f"Temperature {temperature:.3g}")
        inner = infer.fit(replace(fixed, region=region, prior=DEFAULT_PRIOR), child)
        draws = problem.starts.at(inner.draws.weights)
        # A likelihood of the user's own, whose noise was sampled.
        if inner.draws.log_noise.numel():
            draws = replace(draws, log_noise=inner.draws.log_noise)
        statistics = getattr(inner.representation, "statistics", {})
        evidence = inner.estimates if temperature == 1 else {}  # A tempered likelihood has none.
        return replace(
            inner,
            method=self,
            likelihood=problem.likelihood,
            prior=problem.prior or DEFAULT_PRIOR,
            network=problem.network,
            point=problem.starts,
            draws=batch_norm.recompute_batch_norm(problem, draws, run),
            representation=SubspaceDraws(
                origin, basis, prior_sd, temperature, draws.log_noise[:1], statistics
            ),
            estimates={"likelihood_temperature": temperature, "prior_sd": prior_sd, **evidence},
            checks=tuple(check for check in inner.checks if check.name != "kl_weight"),
        )


def _with_validated_noise(problem: Problem) -> Problem:
    """Return the problem with its noise fitted to validation data, if there are any.

    The residuals of a model that has overfitted would make every direction look narrow.
    """
    fitted = quality.with_noise_from_validation(problem, quality.point_estimate(problem))
    return replace(problem, starts=fitted.draws)


def _random_basis(like: Tensor, rank: int, seed: int) -> Tensor:
    """Return Gaussian directions of length 1, shape `(rank, weights)`."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.randn(min(rank, len(like)), len(like), generator=generator).to(like)
    return basis.div_(basis.norm(dim=1, keepdim=True))


def _with_fixed_likelihood(problem: Problem, temperature: float, run: Run) -> Problem:
    """Return a problem whose likelihood is a cheap, deterministic function of the weights alone.

    A likelihood that is worth only rows/temperature rows needs only a sample of them. And stored
    BatchNorm statistics fit one point in weight space, so those of fixed batches take their place.
    """
    share = tuning.share_of_rows(problem.rows, temperature)
    return batch_norm.with_batch_statistics(problem.with_fixed_noise(), run, share)
