"""`Posterior` is what `fit` returns, and its four stages are the one way in which Dubito predicts.

    inputs → encode → outputs → distribution → adjustments → Predictive

Each stage is differentiable torch. `predict`, `as_module`, ONNX and the attacks all run these.
"""

import contextlib
import functools
import html
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from dubito.checks import Check
from dubito.data import Batch, Data, Inputs, Placement, ProcessGroup, input_batches
from dubito.distributions import AsinhTransform
from dubito.errors import InputError
from dubito.likelihoods import Likelihood, with_labels
from dubito.posterior.box import Box
from dubito.posterior.familiarity import FALSE_ALARMS
from dubito.posterior.representations.base import NO_DENSITY, Outputs
from dubito.predictive import Adjustment, Pointwise, Predictive
from dubito.predictive.scores import Totals, pointwise
from dubito.priors import PriorChoice, holds_tensors
from dubito.registry import Registered
from dubito.runtime import as_device, seeded
from dubito.runtime.randomness import with_isolated_rng
from dubito.settings import brief, real_number
from dubito.storage import codec, container
from dubito.storage.files import as_path
from dubito.storage.migration import FORMAT

_HELD_OUT_CHECKS = ("coverage", "calibration", "stacking")
#: A piece of the rows has at most so many outputs over all draws, which is 16 MiB in float64.
_PIECE_OUTPUTS = 2**21
#: Scoring keeps about so many numbers for each output, however few the draws are.
_SCORING_WIDTH = 16
NO_NOVELTY = (
    "this posterior has no statistics of its training inputs. An exact model keeps none, nor does "
    "a fit to very few rows, or a file of Dubito 0.1. Fit a network, to 20 rows or more."
)


class DescriptionLength(NamedTuple):
    """A description length counts the bits that encode the weights, and the targets given them."""

    total: float
    weights: float
    misfit: float


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Posterior(Registered, ABC):
    """A posterior holds what is known about a network's weights, and the checks that were run.

    It stands for p(θ | data) ∝ p(data | θ) p(θ).

    Attributes:
        method: The method and its settings.
        likelihood: The likelihood, with whatever the data settled, such as the class axis.
        prior: The one given, or the one that the method chose; in an ensemble, for member 1.
        engine: What computed the gradients: "fused", "vmap" or "loop".
        checks: The checks, each with a verdict and advice in plain words.
        estimates: Whatever the method says of the evidence, by name.

    >>> line = db.exact.linear_regression([0, 1, 2], [0, 2, 4], prior_precision=1e-6, noise_sd=1)
    >>> round(line.predict(torch.tensor([[3.0]])).mean.item(), 2)
    6.0
    """

    method: Any
    likelihood: Likelihood
    prior: PriorChoice
    engine: str
    checks: tuple[Check, ...] = ()
    estimates: Mapping[str, float] = field(default_factory=dict)
    adjustments: tuple[Adjustment, ...] = ()

    @property
    def log_evidence(self) -> float:
        """Return log p(data) = log ∫ p(data | θ) p(θ) dθ, where the method estimates it."""
        return self._estimate("log_evidence")

    @property
    def log_occam_factor(self) -> float:
        """Return the log of the share of the prior's volume that the data leave."""
        return self._estimate("log_occam_factor")

    @property
    def log_ratio_to_null(self) -> float:
        """Return, for classes, the log evidence less that of guessing. Above 0 beats guessing."""
        return self._estimate("log_ratio_to_null")

    @property
    def elbo(self) -> float:
        """Return VI's lower bound on the log evidence, with the KL divergence at its full weight.

        The bound is E_q[log p(data | θ)] - KL(q ‖ prior), in nats.
        """
        return self._estimate("elbo")

    @property
    def description_length(self) -> DescriptionLength:
        """Return minus VI's ELBO in bits, as `total`, `weights` and `misfit`."""
        return DescriptionLength(*map(self._estimate, ("bits", "weight_bits", "misfit_bits")))

    def _estimate(self, name: str) -> float:
        if name not in self.estimates:
            raise AttributeError(f"this posterior by {brief(self.method)} has no {name}.")
        return self.estimates[name]

    def predict(self, inputs: Any) -> Predictive:
        """Return the predictive distribution, which is the same at every call.

        Args:
            inputs: A `DataLoader` or a `Dataset` is read as batches, and anything else as the
                inputs of one batch. A table model takes a path, a frame or a mapping of columns.
        """
        parts, rows = [], 0
        with self._repeatable(inputs):
            for batch in self.input_batches(inputs):
                batch.require_finite(rows)
                parts.append(self.outputs(batch))
                rows += parts[-1].draws.shape[1]
        if not parts:
            raise InputError("there are no inputs to predict for.")
        if len(shapes := {part.draws.shape[2:] for part in parts}) > 1:
            raise InputError(
                f"the batches give outputs of {len(shapes)} different shapes. "
                "Pad them to one length, or call predict on each batch."
            )
        return self.predictive(Outputs.join(parts, 1))

    def novelty(self, inputs: Any) -> Tensor:
        """Return one number for each row, which is larger the less it is like the training rows.

        It rests on Mahalanobis distances in several layers (Lee et al. 2018,
        https://arxiv.org/abs/1807.03888). Ordinary rows have a mean near 0 and an sd near 1.

        >>> x = torch.randn(200, 2)
        >>> model = nn.Linear(2, 1)
        >>> y = model(x).detach() + 0.1 * torch.randn(200, 1)
        >>> posterior = db.fit(model, (x, y), likelihood="gaussian")
        >>> ordinary, strange = posterior.novelty(torch.tensor([[0.5, 0.5], [9.0, 9.0]]))
        >>> bool(ordinary < 2 < strange)
        True
        """
        parts, rows = [], 0
        with self._repeatable(inputs):
            for batch in self.input_batches(inputs):
                batch.require_finite(rows)
                parts.append(self.scored_novelty(batch))
                rows += len(parts[-1])
        if not parts:
            raise InputError("there are no inputs to score.")
        return torch.cat(parts).to(self.placement.dtype)

    def unfamiliar(self, inputs: Any, false_alarms: float = FALSE_ALARMS) -> Tensor:
        """Return a mask `(rows,)` of the rows whose `novelty` is beyond that of ordinary rows.

        Args:
            false_alarms: About this share of ordinary rows is flagged. The threshold is a conformal
                quantile of the validation rows, or else of training rows by cross-fitting.
        """
        limit = self.novelty_limit(real_number("false_alarms", false_alarms, above=0, below=1))
        return self.novelty(inputs) > limit

    def as_module(self) -> nn.Module:
        """Return `predict` as a differentiable `nn.Module`, which maps one batch to a dict.

        The keys are those of an ONNX file: "mean", "std", "aleatoric" and "epistemic", or for
        classes "probs", "entropy", "aleatoric" and "epistemic". A fit adds "unfamiliar" and
        "novelty". The module moves with `.to`, and `torch.export` takes it wherever `export`
        works. Its draws are constants, so it has no parameters.

        >>> xs, ys = [0, 1, 2], [0, 2, 4]
        >>> line = db.exact.linear_regression(xs, ys, prior_precision=1e-6, noise_sd=1)
        >>> x = torch.tensor([[3.0]], requires_grad=True)
        >>> torch.autograd.grad(line.as_module()(x)["mean"], x)
        (tensor([[2.0000]]),)
        """
        return PosteriorModule(self)

    @abstractmethod
    def sample(self, count: int, *, seed: int = 0) -> list[dict[str, Tensor]]:
        """Draw state dicts for the model. Stored draws do not repeat until all are used."""

    def to(self, device: str | torch.device) -> Self:
        """Return this posterior on another device."""
        place = as_device(device)
        return self.map_tensors(lambda tensor: tensor.to(place))

    def log_density(self, state: Mapping[str, Tensor]) -> float:
        """Return log q of the trainable weights in a state dict, under SWAG's or VI's Gaussian."""
        raise InputError(NO_DENSITY)

    def to_arviz(self) -> Any:
        """Return the draws by chain, as an xarray DataTree. It needs the package arviz-base."""
        raise InputError("this posterior has no draws of weights to convert.")

    def save(self, path: str | os.PathLike[str], *, base: bool = True) -> None:
        """Write one file, which replaces an existing one only when it is complete.

        Args:
            base: False leaves out the tensors that equal the model's, and keeps their hashes.
                `load` then takes them from its model, and refuses one that has others.
        """
        container.write(as_path(path), *(self if base else self.without_base()).serialise())

    def __repr__(self) -> str:
        return "\n".join([*self._heading(), *map(str, self.checks), self._next_step()])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left">{}</td>'.format
        rows = [f"<tr>{cell(c.verdict)}{cell(html.escape(c.message))}</tr>" for c in self.checks]
        title, *details = map(html.escape, self._heading())
        return (
            f"<p><b>{title}</b><br>{'<br>'.join(details)}</p><table>{''.join(rows)}</table>"
            f"<p><b>{html.escape(self._next_step())}</b></p>"
        )

    def _heading(self) -> list[str]:
        prior = repr(self.prior) if holds_tensors(self.prior) else brief(self.prior)
        if isinstance(self.prior, Mapping) and len(self.prior) > 3:
            prior = f"one for each of {len(self.prior)} groups of weights"
        return [
            f"Posterior by {brief(self.method)}",
            f"likelihood: {brief(self.likelihood)}",
            f"prior: {prior}",
            f"engine: {self.engine}",
        ]

    def _next_step(self) -> str:
        """Sum up the checks in one line that says how far to trust the posterior."""
        if doubts := sum(check.verdict != "ok" for check in self.checks):
            failed = any(check.verdict == "fail" for check in self.checks)
            verdict = "Do not rely on it" if failed else "Use it with care"
            return f"{verdict}: {doubts} of the {len(self.checks)} checks did not pass."
        if any(check.name in _HELD_OUT_CHECKS for check in self.checks):
            return "All checks passed."
        return "All checks passed, but none had unseen rows. Give validation=, or try db.report."

    # The pipeline. What follows is for Dubito's own use, and the reference leaves it out.

    def arguments(self, given: Any) -> Inputs:
        """Turn what the module is called with into tensors, keeping their gradients."""
        return Inputs.of(given, self.placement, detach=False)

    def encode(self, arguments: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
        """Return the network's inputs, and any outputs that the arguments alone decide."""
        return arguments, {}

    @abstractmethod
    def outputs(self, inputs: Inputs) -> Outputs:
        """Return the network's outputs under all draws, for encoded inputs."""

    def distribution(self, outputs: Outputs) -> Predictive:
        """Return what the outputs say about the targets, before any calibration."""
        predictive = Predictive(outputs.draws, self.likelihood, outputs.log_noise, outputs.latent)
        predictive.epistemic_share = outputs.epistemic_share
        return predictive

    def predictive(self, outputs: Outputs) -> Predictive:
        """Return the distribution with the adjustments applied in turn."""
        predictive = self.distribution(outputs)
        share = predictive.epistemic_share
        for adjustment in self.adjustments:
            predictive = adjustment(predictive)
        predictive.epistemic_share = share
        if outputs.joint is not None:
            predictive.draw_jointly = functools.partial(self._joint_predictive, outputs)
        return predictive

    def _joint_predictive(self, outputs: Outputs) -> Predictive:
        return self.predictive(outputs.jointly())

    def scored_novelty(self, inputs: Inputs) -> Tensor:
        """Return `novelty` for one batch of encoded inputs."""
        raise InputError(NO_NOVELTY)

    def novelty_limit(self, false_alarms: float) -> float:
        """Return the novelty that this share of ordinary rows passes."""
        raise InputError(NO_NOVELTY)

    def flags(self, inputs: Inputs, outputs: Outputs) -> dict[str, Tensor]:
        """Return what the module says of the inputs beside its predictions."""
        return {}

    def answers(self, arguments: Inputs) -> dict[str, Tensor]:
        """Run the whole pipeline, and return the outputs of the module and of an ONNX file."""
        inputs, extras = self._encoded(arguments)
        with self._repeatable(inputs):
            outputs = self.outputs(inputs)
            return self.predictive(outputs).summaries() | self.flags(inputs, outputs) | extras

    def differentiable(self, arguments: Inputs) -> Predictive:
        """Return the distribution that the module summarises, with its gradients."""
        inputs, _ = self._encoded(arguments)
        with self._repeatable(inputs):
            return self.predictive(self.outputs(inputs))

    def _encoded(self, arguments: Inputs) -> tuple[Inputs, dict[str, Tensor]]:
        inputs, extras = self.encode(arguments)
        if not inputs.is_traced:
            inputs = inputs if torch.is_grad_enabled() else inputs.map_tensors(torch.detach)
            inputs.require_finite()
        return inputs, extras

    @property
    def is_random(self) -> bool:
        """Tell whether predicting draws on the global generators."""
        return False

    def _repeatable(self, source: Any) -> contextlib.AbstractContextManager[None]:
        """Seed the global generators only if they are used, since other threads share them."""
        is_random = self.is_random or isinstance(source, DataLoader | Dataset)
        return seeded(0, self.placement.device) if is_random else contextlib.nullcontext()

    # Going through data

    @property
    @abstractmethod
    def placement(self) -> Placement:
        """Say where the inputs must be, and of what type."""

    @property
    def target_range(self) -> Sequence[float] | None:
        """Return the least and the greatest training target, where those are known."""
        return None

    @property
    def is_sparse(self) -> bool:
        """Tell whether the rows were too few to tell noise from detail that they do not resolve."""
        return False

    def unskewed(self) -> "tuple[Posterior, AsinhTransform] | None":
        """Return a posterior of the transformed target and that transform, if there is one.

        Its `target_range` stays in the target's own units.
        """
        return None

    @property
    def training_inputs(self) -> Tensor | None:
        """Return the training rows' inputs, if the posterior holds them."""
        return None

    def box(self, bounds: Any) -> Box:
        """Return the inputs that a search within a user's bounds may choose."""
        return Box.of(bounds)

    def has_seen(self, data: Any) -> bool:
        """Tell whether many of these rows are known to be among those that it was fitted to."""
        if self.training_inputs is None or not (isinstance(data, tuple | list) and len(data) == 2):
            return False
        # Inputs that recur among the training rows will do so among new rows too.
        are_distinct = len(self.training_inputs.unique(dim=0)) == len(self.training_inputs)
        return are_distinct and bool(self.may_have_seen(data[0]).double().mean() > 0.5)

    def may_have_seen(self, inputs: Any) -> Tensor:
        """Return a mask `(rows,)` that is false where a row is surely none of the training rows."""
        rows = self.arguments(inputs).tensors[0].cpu()
        if (known := self.training_inputs) is None:
            return torch.ones(len(rows), dtype=torch.bool)
        both = torch.cat([known.cpu().float(), rows.float().reshape(len(rows), -1)])
        codes = both.unique(dim=0, return_inverse=True)[1]
        return torch.isin(codes[len(known) :], codes[: len(known)])

    def coherent(self) -> Self:
        """Return a posterior in which each draw is one function of all the rows."""
        return self

    def input_batches(self, source: Any) -> Iterable[Inputs]:
        """Turn what `predict` takes into encoded inputs."""
        return input_batches(source, self.placement)

    def as_data(self, source: Any) -> Data:
        """Turn what `evaluate` takes into batches."""
        return source if isinstance(source, Data) else Data(source, self.placement)

    def pieces(self, batch: Batch) -> Iterable[Batch]:
        """Cut a batch so that its outputs under all draws fit in memory."""
        return batch.split(self.rows_per_piece(batch.inputs)) if batch.divisible else [batch]

    def rows_per_piece(self, inputs: Inputs) -> int:
        """Return how many such rows to predict at a time, judging by the first one's outputs."""
        draws = self.outputs(inputs.take(slice(1))).draws
        return rows_within(_PIECE_OUTPUTS, len(draws), draws[0].numel())

    def predictions(self, data: Any) -> Iterator[tuple[Predictive, Tensor]]:
        """Predict a few rows at a time of what `evaluate` takes, and yield their targets too."""
        return with_isolated_rng(self.predict_batches(self.as_data(data)), self.placement.device)

    def predict_batches(self, batches: Iterable[Batch]) -> Iterator[tuple[Predictive, Tensor]]:
        """Do what `predictions` does for encoded batches, under the caller's random state."""
        rows = 0
        for piece in (piece for batch in batches for piece in self.pieces(batch)):
            piece.inputs.require_finite(rows)
            predictive = self.predictive(outputs := self.outputs(piece.inputs))
            piece = with_labels(self.likelihood, piece, outputs.draws)
            predictive.likelihood.check_targets(predictive.given, piece.targets, rows)
            yield predictive.for_scoring(piece), piece.targets
            rows += piece.rows

    def pointwise(self, data: Any) -> Pointwise:
        """Score each target element. For a shard, those of all processes are gathered."""
        processes = data.processes if isinstance(data, Data) else ProcessGroup.of(data)
        with processes.synchronised_errors():
            local = pointwise(self.predictions(data))
        parts, rows = processes.all_gather(local), 0
        for part in parts:
            part["row"], rows = part["row"] + rows, rows + int(part["row"][-1]) + 1
        return {name: torch.cat([part[name] for part in parts]) for name in local}

    def summary_scores(self, data: Any) -> tuple[dict[str, float], int]:
        """Return the scores of `evaluate` and the number of scored values, in constant memory.

        For a shard, both cover the rows of all processes.
        """
        processes = data.processes if isinstance(data, Data) else ProcessGroup.of(data)
        with processes.synchronised_errors():
            local = Totals.of(self.predictions(data))
        totals = Totals()
        for part in processes.all_gather(local):
            totals.merge(part)
        return totals.scores(), totals.count

    # Moving and storing

    @abstractmethod
    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `change` applied to all the tensors that it predicts with."""

    def without_base(self) -> Self:
        """Return a copy whose file lacks what the user's model holds, if there is such a model."""
        return self

    def serialise(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors that a file or a pickled estimator holds."""
        tensors: dict[str, Tensor] = {}
        return {"format": FORMAT, "posterior": codec.encode(self, tensors)}, tensors


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DerivedPosterior(Posterior):
    """A derived posterior is built on others, and takes its description from one of them."""

    method: Any = field(init=False)
    likelihood: Likelihood = field(init=False)
    prior: PriorChoice = field(init=False)
    engine: str = field(init=False)
    estimates: Mapping[str, float] = field(init=False)

    def _describe_as(self, source: Posterior, **instead: Any) -> None:
        inherited = {f.name: getattr(source, f.name) for f in fields(self) if not f.init}
        vars(self).update(inherited, **instead)


class PosteriorModule(nn.Module):
    """`as_module` returns this. Its network is no submodule, and so stays in eval mode."""

    def __init__(self, posterior: Posterior) -> None:
        super().__init__()
        self.posterior = posterior

    def forward(self, inputs: Any = None, *more: Any, **named: Any) -> dict[str, Tensor]:
        """Take one batch, either as `predict` takes it or as the model's own arguments."""
        if named and inputs is not None:
            raise InputError("give the inputs either by position or by name, as fit had them.")
        given = named or ((inputs, *more) if more else inputs)
        return self.posterior.answers(self.posterior.arguments(given))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Map the posterior's tensors, since `to`, `double` and `cuda` all come through here."""
        self.posterior = self.posterior.map_tensors(fn)
        return self


def rows_within(budget: int, draws: int, outputs_per_row: float) -> int:
    """Return how many rows, but at least one, can be predicted and scored in so many numbers."""
    return max(1, int(budget / (max(draws, _SCORING_WIDTH) * max(1, outputs_per_row))))


@runtime_checkable
class HoldsPosterior(Protocol):
    """An estimator holds a posterior, and takes its rows in forms of its own."""

    def posterior_for(self, data: Any) -> tuple[Posterior, Any]:
        """Return the posterior, and the data as that takes them."""

    def with_posterior(self, posterior: Posterior) -> Self:
        """Return a copy that holds another posterior."""


def as_posterior(given: Any, function: str) -> Posterior:
    """Return a posterior or an estimator's, and refuse anything else in the name of `function`."""
    return with_data(given, None, function)[0]


def with_data(given: Any, data: Any, function: str) -> tuple[Posterior, Any]:
    """Return what `as_posterior` does, and the data in a form that it takes."""
    if isinstance(given, Posterior):
        return given, data
    if isinstance(given, HoldsPosterior) and not isinstance(given, type):
        return given.posterior_for(data)
    raise InputError(
        f"{function} was given a {type(given).__name__}. It needs what fit or load returns, or one "
        "of Dubito's estimators."
    )
