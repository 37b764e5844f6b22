"""Choosing some of a network's parameters."""

import contextlib
from collections.abc import Sequence

import torch

from dubito.errors import InputError
from dubito.inference.flat_prior import matching
from dubito.inference.problem import Problem
from dubito.network import trials


def chosen_weights(problem: Problem, choice: str | Sequence[str]) -> list[str]:
    """Names for "all", for "last_layer", or for one or more shell patterns."""
    layout = problem.network.layout
    if choice == "last_layer":
        chosen = _last_layer(problem)
    else:
        patterns = ["*"] if choice == "all" else [choice] if isinstance(choice, str) else choice
        if not isinstance(patterns, Sequence) or {type(p) for p in patterns} != {str}:
            raise InputError(f'weights is {choice!r}. Give "all", "last_layer" or name patterns.')
        chosen = {name for pattern in patterns for name in matching(layout, pattern)}
    return [name for name, shape in layout.shapes.items() if name in chosen and shape.numel()]


@torch.no_grad()
def _last_layer(problem: Problem) -> set[str]:
    """Of the layers with trainable parameters, the last to be called: not the last declared."""
    network, called = problem.network, []
    with contextlib.ExitStack() as hooks:
        for path, part in network.module.named_modules():
            own = [f"{path}.{key}".lstrip(".") for key, _ in part.named_parameters(recurse=False)]
            names = {network.layout.first_names[name] for name in own} & set(network.layout.shapes)
            if names and not isinstance(part, torch.jit.ScriptModule):
                hook = part.register_forward_pre_hook(lambda *_, names=names: called.append(names))
                hooks.enter_context(hook)
        network.call(network.weights, {}, trials.few_rows(problem.sample[0].inputs))
    if not called:
        raise InputError("the model's last layer cannot be found. Name it: weights='head.*'.")
    return called[-1]
