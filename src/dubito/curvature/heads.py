"""A plain head is a linear layer whose results are the model's outputs.

The outputs are then linear in its weights, so its curvature needs no backward pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dubito.curvature import kronecker
from dubito.curvature.blocks import CurvatureBlock
from dubito.data import Batch, Inputs, ProcessGroup
from dubito.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, observe
from dubito.network import Network, engines, trials
from dubito.network.observation import Observation
from dubito.registry import Registered

#: The likelihoods for which a head's curvature and predictions have closed forms.
FAMILIES = {Categorical: "softmax", Bernoulli: "sigmoid", Gaussian: "normal"}
#: Results of this size stand in for the head's, so that any clamp or squashing shows.
_TRIAL_SIZE = 3.0


@dataclass(frozen=True)
class Head(Registered):
    """A head is known by its layer's path and by its uncertain parameters.

    Attributes:
        names: The weight's name and the bias's, or None for one that is absent or frozen. A tied
            weight has the name of its first use.
        family: The likelihood's entry in `FAMILIES`, or None.
    """

    path: str
    names: tuple[str | None, str | None]
    family: str | None

    @classmethod
    def find(
        cls, network: Network, names: Sequence[str], likelihood: Likelihood, inputs: Inputs
    ) -> "Head | None":
        """Return the plain head that has just these parameters, if a trial finds one."""
        first_names, family = network.layout.first_names, FAMILIES.get(type(likelihood))
        if getattr(likelihood, "class_dim", None) not in (None, -1):
            return None
        for path, layer in network.module.named_modules():
            if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
                both = (first_names.get(f"{path}.{key}".lstrip(".")) for key in ("weight", "bias"))
                weight, bias = (name if name in names else None for name in both)
                is_it = {weight, bias} - {None} == set(names)
                if is_it and _gives_the_outputs(network, layer, family, inputs):
                    return cls(path, (weight, bias), family)
        return None

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name is not None)

    def features(self, observation: Observation) -> Tensor:
        """Return what the parameters multiply, `(positions, features)`, with 1 for the bias."""
        entered = observation.head_inputs
        assert entered is not None
        parts = zip(self.names, (entered, torch.ones_like(entered[:, :1])), strict=True)
        return torch.cat([part for name, part in parts if name is not None], dim=1)

    def matrices(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """Lay stacks of the parameters side by side, as `(count, outputs, features)`."""
        stacks = [parameters[name] for name in self.parameters]
        return torch.cat([stack.reshape(*stack.shape[:2], -1) for stack in stacks], dim=2)


@torch.no_grad()
def _gives_the_outputs(
    network: Network, layer: nn.Linear, family: str | None, inputs: Inputs
) -> bool:
    """Put made-up results in the place of the layer's, and see whether they come out."""
    generator, results = torch.Generator().manual_seed(0), []

    def made_up(layer: nn.Module, args: Any, result: Tensor) -> Tensor:
        results.append(_TRIAL_SIZE * torch.randn(result.shape, generator=generator).to(result))
        return results[-1].clone()

    with (
        network.with_parameters(network.weights, {}),
        layer.register_forward_hook(made_up, prepend=True),
    ):
        outputs = network.run(trials.few_rows(inputs))
    if len(results) != 1 or results[0].numel() != outputs.numel():
        return False
    pair = [t.reshape(-1, layer.out_features).double() for t in (outputs, results[0])]
    if family == "softmax":  # The model may end in a softmax or its logarithm.
        pair = [logits.softmax(1) for logits in pair]
    elif family == "sigmoid":
        pair = [logits.sigmoid() for logits in pair]
    is_last_axis = family != "softmax" or outputs.shape[-1] == layer.out_features
    return is_last_axis and engines.agree(pair[0].float(), pair[1].float(), network.rounding)


class HeadEstimator:
    """This estimator sums a head's Gauss-Newton matrix Σ Λ ⊗ φφᵀ as one Kronecker product.

    Λ is the likelihood's curvature at a position's outputs, and φ the position's features. Each φφᵀ
    is weighted by the trace of its Λ. That is exact for a single output and for Gaussian noise.
    """

    sampled = noisy_diagonal = False

    def __init__(self, head: Head, likelihood: Likelihood, log_noise: Tensor) -> None:
        self._head, self._likelihood, self._log_noise = head, likelihood, log_noise
        self._sums: dict[str, Tensor] = {}

    @property
    def is_finite(self) -> bool:
        return all(total.sum().isfinite() for total in self._sums.values())

    def add(self, batch: Batch, observation: Observation) -> None:
        features = self._head.features(observation)
        outputs = observation.outputs[None].to(features.dtype)
        predicted, _, observed = observe(self._likelihood, outputs, batch, self._log_noise)
        weights = (observed * batch.weights_like(observed)).reshape(len(features), -1)
        distribution = predicted.components
        if self._head.family == "softmax":
            probs = distribution.probs.reshape(len(features), -1)
            # The top class's 1 - p would lose its digits, and with them all of a sure row's share.
            rest = probs.scatter(1, probs.argmax(1, keepdim=True), 0).sum(1, keepdim=True)
            diagonals = weights.to(probs) * probs * rest.where(probs > 0.5, 1 - probs)
            of_outputs = diagonals.sum(0)
            if len(of_outputs) <= kronecker.MAX_FACTOR:
                of_outputs = (-probs.T @ (weights * probs).to(probs)).diagonal_scatter(of_outputs)
        else:
            is_sigmoid = self._head.family == "sigmoid"
            precisions = predicted.per_draw().prod(-1) if is_sigmoid else 1 / distribution.variance
            diagonals = precisions.reshape(len(features), -1) * weights
            of_outputs = diagonals.sum(0)
        traces = diagonals.sum(1, keepdim=True)
        # Features far from 0 are nearly collinear with the bias, beyond float32's digits.
        of_inputs = kronecker.second_moment(features.double() * traces.double().sqrt())
        terms = {"cotangents": of_outputs, "inputs": of_inputs, "count": traces.sum()}
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0) + term.double()

    def share(self, processes: ProcessGroup) -> None:
        """Add the sums of the other processes."""
        self._sums = {key: processes.all_reduce(total) for key, total in self._sums.items()}

    def blocks(self) -> list[CurvatureBlock]:
        """Return the curvature of all batches added so far."""
        factors = kronecker.factorised(self._sums, self._log_noise.dtype)
        return [CurvatureBlock(self._head.parameters, *factors, self._head.path)]
