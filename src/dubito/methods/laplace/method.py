"""This module defines the Laplace method, and tunes its prior and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dubito.curvature.estimation import CurvatureKind, Structure
from dubito.curvature.kronecker import MAX_FACTOR
from dubito.diagnostics import fit_checks
from dubito.errors import InputError
from dubito.inference import FlatPrior, Problem, Target, train
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.methods import noise
from dubito.methods.base import Method
from dubito.methods.laplace import mode, tuning, updating
from dubito.methods.laplace.approximation import LaplaceApproximation
from dubito.methods.laplace.selection import chosen_weights
from dubito.posterior import Empirical, NetworkPosterior
from dubito.runtime import Run, require_memory
from dubito.runtime.precision import full_float32

#: The exact Hessian takes a backward pass for each weight.
_MAX_HESSIAN_WEIGHTS = 20_000
#: The curvature, the sds, a direction and the pass along it hold about so many copies of weights.
_COPIES = 8


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """The Laplace approximation fits a Gaussian around a trained model's weights.

    It is N(θ₀, (H + λI)⁻¹), where θ₀ are the weights, H is the NLL's curvature and λ is the prior's
    precision (MacKay 1992, https://doi.org/10.1162/neco.1992.4.3.448). Predictions mix outputs of
    shape `(draws, rows, ...)`.

    With no prior given, λ starts from the evidence's choice. It is then tuned with the softmax
    temperature or the noise, on validation data, or else narrowed until it leaves the training NLL
    nearly as it was. The posterior has `log_evidence` and `log_occam_factor`, and for classes
    `log_ratio_to_null`. They are worked out on first use, at the mode of the linearised model.

    Under an earlier posterior as the prior, θ₀ is first moved to the new mode.

    Args:
        structure: "kfac" is Kronecker-factored in linear and convolutional layers, and diagonal
            elsewhere.
        curvature: The generalised Gauss-Newton matrix, the exact Hessian, or the empirical Fisher.
        weights: "all", "last_layer", or shell patterns over parameter names. Others stay fixed.
        per_layer: Tune a prior precision for each layer.
        linearised: Predict with f(θ₀) + J(θ - θ₀). Running drawn weights through the network
            itself often underfits badly (Immer et al. 2021, https://arxiv.org/abs/2008.08400).
        draws: Of the outputs; an even number. None means 100, or 32 for very large models.
        refits: How often to train θ₀ to the mode of the tuned prior, and tune again.
        temperature: Multiplies the covariance.
        closed_form: Predict without draws, in about one forward pass. This needs
            `weights="last_layer"`, and a plain `nn.Linear` whose results are the outputs.
        widening: Multiply a row's softmax temperature or sd by 1 + widening × its distance beyond
            that of ordinary rows. This is a model of shift, and no part of the posterior.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> model.weight.data[:], model.bias.data[:] = 2.0, 0.0  # in place of training
    >>> posterior = db.fit(model, (x, y), likelihood="gaussian", method=db.Laplace())
    >>> near, far = posterior.predict(torch.tensor([[0.0], [10.0]])).epistemic
    >>> bool(near < far)
    True
    """

    structure: Structure = "kfac"
    curvature: CurvatureKind = "ggn"
    weights: str | Sequence[str] = "all"
    per_layer: bool = False
    linearised: bool = True
    draws: int | None = None
    refits: int = 0
    temperature: float = 1.0
    closed_form: bool = False
    widening: float = 0.0

    needs_trained_model = has_evidence = gives_a_prior = is_compared_by_default = True
    remedy = "Leave the prior to be tuned, cover more weights, or try db.Ensemble(db.Laplace())."

    def __post_init__(self) -> None:
        self._choice("structure", "kfac", "diag", "full")
        self._choice("curvature", "ggn", "hessian", "empirical")
        self._flag("per_layer", "linearised", "closed_form")
        self._real("widening", at_least=0)
        self._whole("draws", at_least=2)
        self._whole("refits", at_least=0)
        self._real("temperature", above=0)
        if isinstance(self.weights, list):
            object.__setattr__(self, "weights", tuple(self.weights))
        if (self.draws or 0) % 2:
            raise InputError(
                f"Laplace's draws is {self.draws}. They come in pairs, so make it even."
            )
        if self.curvature == "hessian" and self.structure == "kfac":
            raise InputError('the Hessian has no Kronecker form. Add structure="full" or "diag".')
        if self.per_layer and self.structure == "full":
            raise InputError('per_layer needs a block for each layer: structure="kfac" or "diag".')
        if self.refits and self.weights != "all":
            raise InputError('refits trains all weights, so it needs weights="all".')
        is_plain = self.linearised and (self.structure, self.curvature) == ("kfac", "ggn")
        if self.closed_form and not is_plain:
            raise InputError(
                "closed_form needs the default structure, curvature and linearisation."
            )

    def leaves_noise_untested(self, problem: Problem) -> bool:
        return False

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        problem.require_one_model("Laplace")
        names = chosen_weights(problem, self.weights)
        if earlier := problem.prior if isinstance(problem.prior, GaussianPrior) else None:
            if left_out := [name for name in earlier.shapes if name not in names]:
                raise InputError(
                    f"the prior is a posterior over {left_out[0]}, which weights={self.weights!r} "
                    "leaves out. Leave weights as it is by default."
                )
            if earlier.is_dense and self.structure != "full":  # Its correlations would be lost.
                dense = replace(self, structure="full", per_layer=False, closed_form=False)
                return dense.fit(problem, run)
        self._require_room(problem, names)
        with full_float32(problem.network.placement.device):
            for _ in range(0 if earlier else self.refits):
                approximation = LaplaceApproximation(problem, names, self, run)
                best = approximation.by_evidence(self.per_layer)
                problem = _refitted(problem, approximation.posterior(best, Empirical()), run)
            if earlier:
                approximation = LaplaceApproximation(problem, names, self, run)
                problem, checks, is_honest = noise.HonestNoise(
                    updating.at_new_mode(approximation, run)
                )
            else:
                problem, checks, is_honest = noise.with_honest_noise(problem, run.child("noise"))
            approximation = LaplaceApproximation(problem, names, self, run)
            start = approximation.by_evidence(
                self.per_layer, keeps_noise=is_honest or bool(earlier)
            )
            tuned = tuning.tuned(approximation, start, noise_is_honest=is_honest)
        gaussian = approximation.gaussian(tuned.hyperparameters, self.temperature)
        gaussian = replace(gaussian, softmax_temperature=tuned.softmax_temperature)
        posterior = approximation.posterior(tuned.hyperparameters, approximation.watched(gaussian))
        log_noise = posterior.draws.log_noise + math.log(1 - tuned.counted_twice) / 2
        options = {"per_layer": self.per_layer, "seed": run.child("mode").seed}
        estimates = mode.estimates(approximation, tuned.hyperparameters, **options)  # type: ignore[arg-type]
        return replace(
            posterior,
            draws=replace(posterior.draws, log_noise=log_noise),
            checks=(
                *approximation.checks,
                *checks,
                *tuned.checks,
                *fit_checks.looks_trained(problem),
            ),
            # The processes of a shard cannot meet later.
            estimates=estimates.settled() if problem.data.processes.is_distributed else estimates,
            familiarity=approximation.familiarity,
            widening=self.widening,
        )

    def _require_room(self, problem: Problem, names: Sequence[str]) -> None:
        """Refuse a curvature that would take too long or too much memory."""
        shapes = [problem.network.layout.shapes[name] for name in names]
        size, device = sum(shape.numel() for shape in shapes), problem.network.placement.device
        if self.curvature == "hessian" and size > _MAX_HESSIAN_WEIGHTS:
            raise InputError(
                f"the exact Hessian of {size:,} weights takes as many backward passes a batch. "
                'Use curvature="ggn", or fewer weights, such as weights="last_layer".'
            )
        needed, remedy = 4 * _COPIES * size, 'Use weights="last_layer", or leave method out.'
        if self.structure == "full":
            # The matrix, its eigenvectors and the solver's room are in float64.
            needed += 5 * 8 * size**2
            remedy = (
                'Use structure="kfac"' + ', or weights="last_layer"' * (self.weights == "all") + "."
            )
        elif self.structure == "kfac":
            sides = [n for s in shapes if len(s) > 1 for n in (s[0], s.numel() // s[0])]
            # A factor has two sums and a basis.
            needed += 3 * 4 * sum(side**2 for side in sides if side <= MAX_FACTOR)
        what = f"the matrices of {self.structure} curvature for {size:,} weights"
        require_memory(needed, device, what, "Use a smaller head." if self.closed_form else remedy)


def _refitted(problem: Problem, tuned: NetworkPosterior, run: Run) -> Problem:
    """Return the problem with its weights trained to the mode under the tuned prior and noise."""
    points = tuned.draws
    fixed = replace(problem, starts=points, validation=None).with_fixed_noise()
    prior = FlatPrior.over(problem.network.layout, tuned.prior)
    target = Target(fixed, prior, for_mode=True, threads=run.threads)
    trained, _ = train(target, fixed.starts, run, epochs=None, learning_rate=None)
    return replace(problem, starts=replace(trained, log_noise=points.log_noise))
