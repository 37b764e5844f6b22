"""A file cannot hold a network's code, so it holds what makes a given model into that network."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dubito.errors import InputError, summarise
from dubito.likelihoods import Likelihood
from dubito.network import (
    Architecture,
    Network,
    Output,
    ParameterLayout,
    inspection,
    modules,
    private_copy,
    tensors_of,
)
from dubito.network.conventions import Conventions
from dubito.network.members import MEMBER, Member
from dubito.network.probes import Probe
from dubito.posterior.draws import Draws
from dubito.registry import Registered
from dubito.runtime import digest
from dubito.storage import codec

#: A hash keeps so many hexadecimal digits, since a large model has a thousand tensors.
_HASH_DIGITS = 16
#: A buffer that a model computes for itself may round otherwise on another machine, and so fail its
#: hash. Up to this size it stays in the file.
_MAX_COMPUTED_BUFFER = 4096


@dataclass(frozen=True)
class StoredNetwork(Registered):
    """A file holds this in place of a network.

    Attributes:
        trainable: The parameters' names, in the order of the flat weights.
        fixed: The frozen parameters, and the buffers that all draws share.
        padding: The padding row of each embedding.
        resolved: What the data settled about a `Categorical`. The user's subclass would lose it.
        sparse: The indices and the values of each fixed tensor that is sparse.
        probe: Made-up inputs with the first draw's answers, which the given model must repeat.
        hashes: In the architecture's order, that of each tensor which is left to the given model,
            and "" for the others. The flat weights lack those tensors too.
    """

    architecture: Architecture
    trainable: tuple[str, ...]
    output: Any
    by_rows: bool
    fixed: Mapping[str, Tensor]
    padding: Mapping[str, Tensor]
    resolved: Mapping[str, Any]
    sparse: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    conventions: Conventions = field(default_factory=Conventions)
    members: Sequence[Member] = ()
    probe: Probe | None = None
    arguments: int | None = None
    columns: tuple[tuple[str, ...], ...] = ()
    takes_labels: bool = False
    is_rescaled: bool = False
    hashes: Sequence[str] = ()

    @classmethod
    def of(cls, network: Network, draws: Draws, likelihood: Likelihood, *, probes: bool) -> Self:
        drawn = {*network.layout.shapes, *draws.buffers}
        fixed = {name: tensor for name, tensor in network.tensors.items() if name not in drawn}
        sparse = {
            n: t.to_sparse().coalesce() for n, t in fixed.items() if t.layout != torch.strided
        }
        settled = [name for name in ("class_dim", "shift_labels") if hasattr(likelihood, name)]
        first = draws.weights[0], draws.buffers_of(0)
        return cls(
            architecture=Architecture.of(network.module),
            trainable=tuple(network.layout.shapes),
            output=network.output,
            by_rows=network.placement.by_rows,
            fixed={name: tensor for name, tensor in fixed.items() if name not in sparse},
            padding={name: values for name, (_, values) in network.layout.padding_rows.items()},
            resolved={name: getattr(likelihood, name) for name in settled},
            sparse={name: (tensor.indices(), tensor.values()) for name, tensor in sparse.items()},
            conventions=network.conventions,
            members=network.members,
            probe=inspection.answered_probe(network, *first) if probes else None,
            arguments=network.placement.arguments,
            columns=network.placement.columns,
            takes_labels=network.placement.takes_labels,
            is_rescaled=network.placement.is_rescaled,
        )

    def without_base(self, network: Network, draws: Draws) -> tuple[Self, Draws]:
        """Return this and the draws, less each tensor that equals the user's model's in all."""
        tensors, slices = network.tensors, network.layout.slices
        by_draw = {
            **{name: draws.weights[:, part] for name, part in slices.items()},
            **draws.buffers,
        }
        declared = modules.declared_names(network.module)

        def is_base(name: str, tensor: Tensor) -> bool:
            is_computed = name not in declared and tensor.is_floating_point()
            if name in (MEMBER, *network.replaced) or (
                is_computed and tensor.numel() <= _MAX_COMPUTED_BUFFER
            ):
                return False
            values = by_draw.get(name)
            return values is None or bool(
                (values.reshape(len(draws), -1) == tensor.flatten()).all()
            )

        base = {name for name, tensor in tensors.items() if is_base(name, tensor)}

        def without(named: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in named.items() if name not in base}

        kept = [draws.weights[:, :0], *(by_draw[name] for name in without(slices))]
        hashed = base - (_superseded(tensors) - set(slices))
        hashes = [_hash(tensors[n]) if n in hashed else "" for n in self.architecture.shapes]
        return (
            replace(self, fixed=without(self.fixed), sparse=without(self.sparse), hashes=hashes),
            Draws(torch.cat(kept, dim=1), draws.log_noise, without(draws.buffers)),
        )

    def restored(self, model: nn.Module, draws: Draws, output: Output) -> tuple[Network, Draws]:
        """Return a network around a copy of the model with the first draw, and the whole draws."""
        with torch.inference_mode(False), torch.no_grad():
            module = private_copy(model)
            if self.members:
                module.register_buffer(MEMBER, torch.tensor(0), persistent=False)
            if difference := self.architecture.difference(Architecture.of(module)):
                raise InputError(f"it was saved from another architecture: {difference}.")
            draws = self._with_base(tensors_of(module), draws)
            replaced = self._fill(module, draws)
        with torch.inference_mode(False):  # Without gradients, a scripted model's copy is frozen.
            network = Network(module, output, by_rows=self.by_rows)
        network.prefix, network.probe = modules.wrapper_prefix(model), self.probe
        network.conventions, network.replaced = self.conventions, replaced
        form: dict[str, Any] = {"arguments": self.arguments, "columns": self.columns}
        form |= {"takes_labels": self.takes_labels, "is_rescaled": self.is_rescaled}
        network.placement = network.placement._replace(**form)
        if self.members:
            network = network.with_members(codec.map_tensors(self.members, network.placement.put))
        if self.probe is not None:
            _require_same_answers(network, self.probe)
        return network, draws

    def _with_base(self, tensors: Mapping[str, Tensor], draws: Draws) -> Draws:
        """Check the tensors that the file lacks, and put the trainable ones in the draws."""
        base = {
            n: code for n, code in zip(self.architecture.shapes, self.hashes, strict=False) if code
        }
        for name, code in base.items():
            if _hash(tensors[name]) != code:
                raise InputError(
                    f"it was saved without the base model's weights, and this model's {name} is "
                    "not the one that it was fitted with. Load the same weights into the model."
                )
        if not base.keys() & set(self.trainable):
            return draws
        sizes = [0 if name in base else tensors[name].numel() for name in self.trainable]
        parts = [
            tensors[name].flatten().to(part).expand(len(part), -1) if name in base else part
            for name, part in zip(self.trainable, draws.weights.split(sizes, dim=1), strict=True)
        ]
        return replace(draws, weights=torch.cat(parts, dim=1))

    def _fill(self, module: nn.Module, draws: Draws) -> Collection[str]:
        """Put the first draw and the fixed tensors into the module, and name what changed."""
        tensors, layout = tensors_of(module), ParameterLayout(module)
        sizes = [tensors[name].numel() for name in self.trainable]
        trainable = dict(zip(self.trainable, draws.weights[0].split(sizes), strict=True))
        stored, replaced = {**self.fixed, **draws.buffers_of(0), **trainable}, set(self.sparse)
        for name, tensor in tensors.items():
            tensor.requires_grad_(name in trainable)
            if name in self.sparse:
                values = torch.sparse_coo_tensor(
                    *self.sparse[name], tensor.shape, check_invariants=True
                )
                is_dense = tensor.layout == torch.strided
                values = values.to_dense() if is_dense else values.to_sparse(layout=tensor.layout)
                layout.assign(name, values.to(tensor.device, tensor.dtype))
            elif name in stored and not torch.equal(
                values := stored[name].view_as(tensor).to(tensor), tensor
            ):
                tensor.copy_(values)
                replaced.add(name)
        for name, (_, row) in ParameterLayout(module).padding_rows.items():
            row.copy_(self.padding[name])
        return replaced


def _superseded(names: Collection[str]) -> set[str]:
    """Name the idle originals of the layers that peft trains in a copy.

    An adapter's own file lacks them, so a new head's are random at each loading.
    """
    copied = {name.split(".modules_to_save.")[0] for name in names if ".modules_to_save." in name}
    return {name for name in names if name.split(".original_module.")[0] in copied}


def _hash(tensor: Tensor) -> str:
    """Return a hash of the values, which is the same in any type that holds them."""
    return digest([tensor.float() if tensor.is_floating_point() else tensor])[:_HASH_DIGITS]


def _require_same_answers(network: Network, probe: Probe) -> None:
    try:
        outputs = inspection.probe_outputs(network, probe, network.weights, {})
    except Exception as error:
        message = f"the model cannot run on inputs like the saved one's ({summarise(error)})."
        raise InputError(message) from error
    if not probe.matches(outputs, network.rounding):
        raise InputError(
            "with the saved weights, the model computes something else than the saved one did. Its "
            "code or its settings differ, or a tensor that is no parameter or buffer does. Build "
            "it as it was, with the same seed if it draws such a tensor."
        )
