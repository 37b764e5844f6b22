"""This module makes a network of a user's models, and checks that it computes what they do."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from dubito.data import Batch, Inputs
from dubito.data.batches import DECODER_INPUTS
from dubito.errors import InputError
from dubito.network import engines, members, modules, trials
from dubito.network.architecture import Architecture
from dubito.network.conventions import Conventions
from dubito.network.layout import tensors_of
from dubito.network.members import MEMBER, Member
from dubito.network.network import Network
from dubito.network.probes import Probe
from dubito.runtime import BUDGET, seeded
from dubito.runtime.precision import full_float32, without_autocast

#: The weights are moved by this share of their size, to see whether the outputs follow.
_NUDGE = 0.1
#: Listed models are compared on up to so many rows, since a setting may matter only for a few.
_COMPARED_ROWS = 128
#: Logits turn negative under one of so many pairs of random weights.
_SCRAMBLES = 4


def examined(model: nn.Module, output: modules.Output, batch: Batch) -> tuple[Network, Batch]:
    """Build a network, and learn how to call it and whether its rows are independent.

    The batch comes back with the inputs that the network takes.
    """
    network = Network(model, output)
    with trials.keeping_out_of(model):
        if _takes_labels(network, batch):
            network.placement = network.placement._replace(takes_labels=True)
            named = {"labels": batch.targets, **batch.inputs.kwargs}
            batch = batch._replace(inputs=replace(batch.inputs, kwargs=named))
        inputs = batch.inputs
        for trial in (trials.few_rows(inputs), inputs):
            network.conventions = Conventions.observed(network.module, trial)
            if network.conventions != Conventions():
                break
        by_rows = trials.rows_are_independent(network.forward, inputs, network.rounding)
        if not by_rows:
            with torch.no_grad(), trials.as_input_error(inputs):
                network.forward(inputs)
    network.placement = network.placement._replace(by_rows=by_rows)
    network.probe = Probe.like(trials.few_rows(replace(inputs, by_rows=by_rows)))
    return network, batch


@torch.no_grad()
def _takes_labels(network: Network, batch: Batch) -> bool:
    """Tell whether the outputs depend on a sequence of labels, as an encoder-decoder's do."""
    if batch.inputs.args or batch.targets.ndim < 2 or batch.targets.is_floating_point():
        return False
    batch = batch.take(slice(2)) if batch.divisible else batch
    given = {name: v for name, v in batch.inputs.kwargs.items() if name not in DECODER_INPUTS}
    try:
        expected = _answer(network, Inputs((), given | {"labels": batch.targets}))
    except Exception:  # It takes no labels, or a later trial will say what is wrong.
        return False
    try:
        outputs = _answer(network, Inputs((), given))
    except Exception:
        return True
    return not engines.agree(outputs.nan_to_num(), expected.nan_to_num(), network.rounding)


def without_cut_off(network: Network, model: nn.Module, inputs: Inputs) -> Network:
    """Freeze what the model in effect freezes, and refuse a model that ignores drawn weights."""
    trial = trials.few_rows(inputs)
    with trials.keeping_out_of(model):
        cut_off = set(trials.cut_off_from_gradient(network.module, network.forward, trial))
    if cut_off:
        kept = (n for n, p in network.module.named_parameters() if p not in cut_off)
        network = network.restricted_to([name for name in kept if name in network.layout.shapes])
    if sum(parameter.numel() for parameter in model.parameters()) <= BUDGET:
        _require_following(network, model, trial)
    return network


@torch.no_grad()
def _require_following(network: Network, model: nn.Module, inputs: Inputs) -> None:
    """Compare other weights in the network with the same ones loaded into a copy of the model."""
    weights, generator = network.weights, torch.Generator().manual_seed(0)
    noise = torch.randn(weights.shape, generator=generator).to(weights)
    weights = weights + _NUDGE * noise * weights.abs().where(weights != 0, _NUDGE)
    reference = modules.private_copy(model)
    parameters = dict(reference.named_parameters())
    for name, values in network.layout.unflatten(weights).items():
        parameters[name].copy_(values)
    try:
        expected = _answer(network.with_module(reference), inputs)
    except Exception:  # These weights are impossible, as in a covariance that is not definite.
        return
    with network.with_parameters(weights, {}):
        outputs = _answer(network, inputs)
    if expected.isfinite().all() and not engines.agree(outputs, expected, network.rounding):
        raise InputError(
            "the model does not follow its parameters when they are replaced. It keeps a result "
            "between calls, or reaches a parameter through a plain list or a closure. Compute "
            "from its registered parameters in every call."
        )


@torch.no_grad()
def _answer(network: Network, inputs: Inputs) -> Tensor:
    with seeded(0, network.placement.device):
        return network.forward(inputs)


@torch.no_grad()
def joined(
    network: Network, others: Sequence[nn.Module], inputs: Inputs
) -> tuple[Network, list[dict[str, Tensor]]]:
    """Return a network that also runs the other models of a list, and the tensors of all."""
    if others and inputs.rows:
        inputs = inputs.take(slice(_COMPARED_ROWS))
        inputs = inputs.take(next(network.pieces(1, inputs))[1])
    architecture = Architecture.of(network.module)
    states, listed = [network.tensors], [Member({}, {})]
    for index, model in enumerate(others, start=1):
        module = modules.private_copy(model)
        if difference := architecture.difference(Architecture.of(module)):
            raise InputError(
                f"the models in the list must share one architecture, but {difference}."
            )
        module = module._apply(network.placement.put)
        states.append({name: tensor.detach() for name, tensor in tensors_of(module).items()})
        whole = Member.of(module.requires_grad_(), network.module)
        with trials.as_input_error(inputs):
            expected = _answer(network.with_module(module), inputs)
            member = _needed(network, whole, states[-1], inputs, expected)
        if member is None:
            raise InputError(
                f"model {index} of the list (counting from 0) computes something else than the "
                "first does with the same weights and settings. Give them the same code."
            )
        listed.append(member)
    if not any(listed):
        return network, states
    states = [state | {MEMBER: torch.tensor(index)} for index, state in enumerate(states)]
    return network.with_members(listed), states


def _needed(
    network: Network, member: Member, state: dict[str, Tensor], inputs: Inputs, expected: Tensor
) -> Member | None:
    """Return the member if it gives the expected outputs, less the tensors that do not matter.

    Those are results of earlier calls, and may hold training rows.
    """

    def suffices(candidate: Member) -> bool:
        with candidate.applied(network.module), network.layout.swapped(state):
            outputs = _answer(network, inputs)
        return engines.agree(outputs.nan_to_num(), expected.nan_to_num(), network.rounding)

    if not suffices(member):
        return None
    for path in [path for path, value in member.attributes.items() if isinstance(value, Tensor)]:
        fewer = replace(
            member, attributes={p: v for p, v in member.attributes.items() if p != path}
        )
        with contextlib.suppress(Exception):
            member = fewer if suffices(fewer) else member
    return member


@torch.no_grad()
def training_effects(network: Network, inputs: Inputs) -> tuple[bool, list[str]]:
    """Return whether training mode changes anything, and the buffers that it moves.

    This also notes in the network any `loose_state`, and whether it `trains_on_logits`.
    """
    inputs, module = trials.few_rows(inputs), network.module
    before = {n: buffer for n, buffer in module.named_buffers() if buffer.layout == torch.strided}
    after = {name: buffer.clone() for name, buffer in before.items()}
    # A layer that starts at zero would hide the dropout before it.
    weights = network.weights
    weights = weights.where(weights != 0, 0.01)

    def evaluated() -> Tensor:
        with network.with_parameters(weights, {}):
            return _answer(network, inputs)

    expected, attributes = evaluated(), members.plain_attributes(module)
    copies = {path: v.clone() for path, v in attributes.items() if isinstance(v, Tensor)}
    members.set_attributes(module, copies)
    with trials.as_input_error(inputs), network.with_parameters(weights, after, training=True):
        differs = not engines.agree(network.forward(inputs), expected)
    if differs and network.conventions.link:
        network.trains_on_logits = _trains_on_logits(network, inputs, before)
    current = members.plain_attributes(module)
    changed = [p for p, v in attributes.items() if not members.is_same(v, current.get(p, v))]
    if changed and expected.isfinite().all() and not engines.agree(evaluated(), expected):
        network.loose_state = changed
    members.set_attributes(module, attributes)
    moved = [name for name in before if not modules.same_values(before[name], after[name])]
    moved += [name for site in network.spectral_sites for name in (site.left, site.right)]
    return differs or bool(moved), list(dict.fromkeys(moved))


def _trains_on_logits(network: Network, inputs: Inputs, buffers: dict[str, Tensor]) -> bool:
    """Tell whether outputs that are probabilities or rates can be negative in training mode."""
    unlinked, generator = copy.copy(network), torch.Generator().manual_seed(0)
    unlinked.trains_on_logits, weights = True, network.weights
    for _ in range(_SCRAMBLES):
        step = torch.randn(weights.shape, generator=generator).to(weights)
        for scrambled in (step, -step):
            moving = {name: buffer.clone() for name, buffer in buffers.items()}
            training = unlinked.with_parameters(scrambled, moving, training=True)
            with contextlib.suppress(RuntimeError, ValueError), training:
                if (unlinked.forward(inputs) < 0).any():
                    return True
    return False


@torch.no_grad()
def answered_probe(network: Network, weights: Tensor, buffers: dict[str, Tensor]) -> Probe | None:
    """Return the network's probe with one draw's answers, if it has any that repeat."""
    if network.probe is None or network.conventions.is_random:
        return None
    for probe in network.probe.variants():
        with contextlib.suppress(Exception):  # Made-up inputs may be ones that the model refuses.
            outputs = probe_outputs(network, probe, weights, buffers)
            if outputs.numel() and outputs.isfinite().all():
                return probe.answered(outputs, network.rounding)
    return None


@torch.no_grad()
def probe_outputs(
    network: Network, probe: Probe, weights: Tensor, buffers: dict[str, Tensor]
) -> Tensor:
    device, loaded = network.placement.device, network.with_parameters(weights, buffers)
    with seeded(0, device), full_float32(device), without_autocast(device), loaded:
        return network.forward(probe.inputs(network.placement))
