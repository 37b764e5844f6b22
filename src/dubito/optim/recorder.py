"""This module follows a model while it is sampled, as its layers are frozen, unfrozen or added."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dubito.errors import InputError
from dubito.network import tensors_of
from dubito.network.modules import unwrapped
from dubito.optim import parameters
from dubito.optim.record import ChainRecord, TensorKey


class ChainRecorder:
    """A recorder copies into its record every tensor that may change during sampling.

    Args:
        sampled: Returns the sampler's parameters, to which more may be appended.
        model: None if the sampler cannot see it. Only the sampler's parameters are then recorded.
    """

    def __init__(
        self, sampled: Callable[[], Sequence[Tensor]], model: nn.Module | None, record: ChainRecord
    ) -> None:
        self._sampled, self.model, self.record = sampled, model, record

    def note_start(self, *, is_final: bool) -> None:
        """Record the start, or once that is final, the parameters that have been unfrozen since."""
        weights, buffers = self._changing()
        if self.record.has_begun:
            self.record.remember(weights)
        elif is_final:
            self.record.begin(weights, buffers)
        else:
            self.record.remember(weights | buffers)

    def collect(self) -> None:
        """Record a draw, unless no posterior could hold it."""
        labels = self.labels()
        unfrozen = {
            labels[i]: p for i, p in enumerate(self._sampled()) if not parameters.is_frozen(p)
        }
        parameters.require_initialised(unfrozen | self._model_tensors())
        weights, buffers = self._changing()
        labelled = {labels[k] if isinstance(k, int) else k: t for k, t in weights.items()}
        parameters.require_real(labelled)
        parameters.require_finite(labelled)
        self.note_start(is_final=True)
        self.record.add(weights | buffers)

    def follow(self, model: nn.Module) -> None:
        """Record this model's tensors from now on."""
        names = self.names_in(model)
        if not any(isinstance(key, int) for key in names):
            raise InputError("this model holds none of the sampler's parameters. Is it a copy?")
        keys: dict[TensorKey, TensorKey] = {i: i for i in range(len(self._sampled()))}
        self.model, self.record = model, self.record.renamed(names | keys)

    def names_in(self, model: nn.Module) -> dict[TensorKey, str]:
        """Return the model's name for each key of the record, where it holds that tensor."""
        names = {tensor: name for name, tensor in tensors_of(model).items()}
        # A parameter that joined the sampler late was known by its name until then.
        keyed: list[tuple[TensorKey, Tensor]] = [*enumerate(self._sampled())]
        keyed += (self._model_tensors() or tensors_of(model)).items()
        return {key: names[tensor] for key, tensor in keyed if tensor in names}

    def labels(self) -> list[str]:
        """Return what to call each of the sampler's parameters."""
        names = {tensor: name for name, tensor in self._model_tensors().items()}
        return [names.get(p, f"parameter {i}") for i, p in enumerate(self._sampled())]

    def _model_tensors(self) -> dict[str, Tensor]:
        return {} if self.model is None else tensors_of(self.model)

    def _changing(self) -> tuple[dict[TensorKey, Tensor], dict[TensorKey, Tensor]]:
        """Return the parameters that may have changed since the start, and the buffers."""
        keys: dict[Tensor, TensorKey] = {t: name for name, t in self._model_tensors().items()}
        keys |= {parameter: position for position, parameter in enumerate(self._sampled())}
        weights: dict[TensorKey, Tensor] = {}
        buffers: dict[TensorKey, Tensor] = {}
        for tensor, key in keys.items():
            if is_lazy(tensor):
                continue
            if isinstance(key, str) and not isinstance(tensor, nn.Parameter):
                buffers[key] = tensor
            elif not parameters.is_frozen(tensor) or key in self.record.start:
                weights[key] = tensor
        return weights, buffers


def model_of(params: Any) -> nn.Module | None:
    """Return the module that an optimiser was given, or the one whose `parameters()` it was given.

    That method returns a generator, which knows its module until it has been run through.
    """
    if inspect.isgenerator(params):
        params = inspect.getgeneratorlocals(params).get("self")
    return unwrapped(params) if isinstance(params, nn.Module) else None


def model_and_data(arguments: Sequence[Any], known: nn.Module | None) -> tuple[nn.Module, Any]:
    """Tell the model from the data among the arguments of `posterior`, in whichever order."""
    models = [each for each in arguments if isinstance(each, nn.Module)]
    sources = [each for each in arguments if not isinstance(each, nn.Module | None)]
    if len(sources) != 1 or len(models) > 1:
        raise InputError(
            "posterior takes the training data as one argument, such as an (X, y) pair, and "
            "may take the model before it: posterior(model, data, likelihood=...)."
        )
    if (model := models[0] if models else known) is None:
        raise InputError(
            "the optimiser has the parameters but not their model. "
            "Call posterior(model, data, likelihood=...)."
        )
    return unwrapped(model), sources[0]
