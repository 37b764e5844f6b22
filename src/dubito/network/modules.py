"""These functions act on a module as a whole: they copy it, redraw it and read its output."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dubito.data import Placement
from dubito.errors import InputError, summarise
from dubito.network import parametrisations
from dubito.network.layout import tensors_of
from dubito.runtime.precision import working_device

#: Picks the tensor from what the model returns: an index, a key or attribute, or a function.
Output = int | str | Callable[[Any], Tensor] | None
#: Noise of this relative size parts the starts without undoing their scale. Zeros take the floor.
_PERTURBATION, _MIN_SCALE = 0.1, 0.1


class Bypass(nn.Module):
    """This stands in for a wrapper that compiles or distributes a part, and keeps its names."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.wrapped_key = key

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._modules[self.wrapped_key](*args, **kwargs)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_modules"):
                raise
            return getattr(self._modules[self.wrapped_key], name)


def _wrapped_key(part: nn.Module) -> str | None:
    """Return the name under which a wrapper holds its module, or None if this is no wrapper."""
    if isinstance(part, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in dict(part.named_children()) else None


def wrapper_prefix(model: nn.Module) -> str:
    """Return what any wrappers around the whole model put before the names in its state dict."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}. Give a torch.nn.Module.")
    key = _wrapped_key(model)
    return f"{key}.{wrapper_prefix(model.get_submodule(key))}" if key else ""


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside any wrappers of torch.compile or data parallelism."""
    path = wrapper_prefix(model).removesuffix(".")
    return model.get_submodule(path) if path else model  # TorchScript has no get_submodule.


def declared_names(module: nn.Module) -> set[str]:
    """Name the parameters and the persistent buffers, which leaves out a model's caches."""
    return {*dict(module.named_parameters()), *module.state_dict()}


def private_copy(model: nn.Module) -> nn.Module:
    """Return a copy in eval mode. All work is done on it, so the user's model never changes."""
    model = unwrapped(model)
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(model).values()):
        raise InputError("the model has lazy layers with no weights yet. Call it on a batch first.")
    # deepcopy refuses tensors from an earlier forward pass, as weight_norm and caches leave, and
    # compressed sparse ones.
    memo: dict[int, Any] = {}
    for part in model.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, Tensor):
                moves = value.device != (device := working_device(value.device))
                if moves or not value.is_leaf or value.layout != torch.strided:
                    memo[id(value)] = value.detach().to(device, copy=True)
    for parameter in model.parameters():
        if parameter.device != (device := working_device(parameter.device)):
            moved = parameter.detach().to(device)
            memo[id(parameter)] = nn.Parameter(moved, parameter.requires_grad)
    wrappers = {part: key for part in model.modules() if (key := _wrapped_key(part))}
    memo |= {id(part): Bypass(key) for part, key in wrappers.items()}
    try:
        for part, key in wrappers.items():
            memo[id(part)].add_module(key, copy.deepcopy(part.get_submodule(key), memo))
        module = copy.deepcopy(model, memo).eval()
    except Exception as error:
        raise InputError(
            f"the model cannot be copied ({summarise(error)}). Dubito works on a copy, so remove "
            "whatever copy.deepcopy(model) stumbles over."
        ) from error
    _restore_parameters(module)
    for part in module.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False  # Gradients are taken of one dense vector.
            if part.max_norm is not None:
                raise InputError(
                    "an embedding with max_norm rewrites its own weights. Set it to None."
                )
    return module


def _restore_parameters(module: nn.Module) -> None:
    """Make parameters again of those of TorchScript, whose copies hang on to the originals."""
    restored: dict[Tensor, nn.Parameter] = {}
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule):
            for key, tensor in part.named_parameters(recurse=False, remove_duplicate=False):
                parameter = nn.Parameter(tensor.detach(), tensor.requires_grad)
                part._parameters[key] = restored.setdefault(tensor, parameter)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors, dense or sparse, hold the same values. NaN equals NaN."""
    if (first.shape, first.layout) != (second.shape, second.layout):
        return False
    if first.layout != torch.strided:
        first, second = (tensor.to_sparse().coalesce() for tensor in (first, second))
        is_alike = torch.equal(first.indices(), second.indices())
        return is_alike and same_values(first.values(), second.values())
    return torch.equal(first, second) or bool(((first == second) | first.isnan()).all())


def frozen_statistics(module: nn.Module) -> list[nn.Module]:
    """Return the frozen layers with buffers, such as BatchNorm, which must stay in eval mode."""
    return [
        part
        for part in module.modules()
        if list(part.buffers(recurse=False))
        and {p.requires_grad for p in part.parameters(recurse=False)} == {False}
    ]


@torch.no_grad()
def redraw(module: nn.Module) -> None:
    """Reset the trainable weights in place, and perturb those that no module resets.

    A parametrised module is left fit only for reading its parameters.
    """
    originals = {n: p.clone() for n, p in module.named_parameters() if p.requires_grad}
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.fill_(torch.nan)  # What is still NaN afterwards was not reset.
    computed = parametrisations.computed_weights(module)
    # Children first, as at construction, so that a parent's own scheme has the last word.
    for part in reversed(list(module.modules())):
        method = getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None)
        if callable(method) and any(p.requires_grad for p in part.parameters()):
            arguments = inspect.signature(method).parameters.values()
            if all(a.default is not a.empty or "VAR" in a.kind.name for a in arguments):
                method()
    for weight in computed:
        weight.pass_on()
    parameters = dict(module.named_parameters())
    for name, original in originals.items():
        if (parameter := parameters[name]).isnan().any():
            size = original.square().mean().sqrt().clamp_min(_MIN_SCALE)
            perturbed = original + _PERTURBATION * size * torch.randn_like(original)
            parameter.copy_(perturbed.where(parameter.isnan(), parameter))


def pick(result: Any, output: Output) -> Tensor:
    """Return the tensor of predictions from what a model returned."""
    try:
        if callable(output):
            result = output(result)
        elif isinstance(output, str) and not isinstance(result, Mapping):
            result = getattr(result, output)
        elif output is not None:
            if isinstance(result, Tensor):
                raise InputError(f"output is {output!r}, but the model returns a single tensor.")
            result = result[output]
    except (AttributeError, LookupError) as error:
        raise InputError(f"output={output!r} is not in {_outline(result)}.") from error
    if isinstance(result, Tensor):
        return result
    is_mapping = isinstance(result, Mapping)
    logits = result.get("logits") if is_mapping else getattr(result, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    raise InputError(
        f"the model returns {_outline(result)}. Say which tensor holds the predictions, with "
        "output=0, output='name' or a function."
    )


def _outline(result: Any) -> str:
    if isinstance(result, Mapping):
        return f"a mapping with the keys {list(result)}"
    size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
    return f"a {type(result).__name__}{size}"


def placement_of(model: Any) -> Placement:
    """Return the device and dtype of a model, or of the first in a list.

    Anything else gets the defaults here, and is refused by `private_copy`.
    """
    if isinstance(model, list | tuple) and model:
        model = model[0]
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    first = next((p for p in parameters if p.requires_grad), torch.empty(0))
    return Placement(working_device(first.device), first.dtype)
