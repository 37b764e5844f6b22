"""A network makes a module a pure function from weights `(S, D)` to outputs `(S, N, ...)`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dubito.data import Inputs
from dubito.errors import InputError
from dubito.network import engines, modules, trials
from dubito.network.additive import AdditiveNetwork
from dubito.network.conventions import Conventions
from dubito.network.engines import Engine, select
from dubito.network.kernel.mlp import Mlp, has_only_mlp_layers
from dubito.network.layout import ParameterLayout, tensors_of
from dubito.network.members import MEMBER, Member
from dubito.network.modules import Output
from dubito.network.probes import Probe
from dubito.network.spectral import spectral_sites
from dubito.runtime import BUDGET, locks, seeded
from dubito.runtime.precision import without_autocast
from dubito.storage import codec

#: The kernel keeps a vector of sums per weight, and beyond this they leave the cache.
_MAX_FUSED_WEIGHTS = 250_000
#: A piece may hold one number for so many bytes of a GPU's memory, which leaves room to spare.
_GPU_BYTES_PER_NUMBER = 512


class Network:
    """A network runs a private copy of a module under any draws of its weights.

    It alone knows about ties, frozen parameters, buffers and modes.

    `buffers` are the fixed tensors that differ between draws, such as BatchNorm statistics,
    each with the draws as its first axis.

    Args:
        engine: The fastest engine that may be chosen. None also weighs the network's size.
        by_rows: Rows are independent, so that batches may be cut and joined.

    Attributes:
        prefix: What wrappers around the user's model put before the names in its state dict.
        members: What sets each model of a list apart, if anything does beside its tensors.
        probe: The form of the inputs, where it is known.
        loose_state: The plain attributes that training mode changes and predictions depend on.
        set_aside: The parameters that the user trained, and that were frozen to save work.
        replaced: The tensors in which loading a file made it differ from the user's model.
        trains_on_logits: It returns probabilities only in eval mode, so training needs no link.
    """

    def __init__(
        self,
        model: nn.Module,
        output: Output = None,
        engine: Engine | None = None,
        by_rows: bool = True,
    ) -> None:
        self.output, self._fastest_engine = output, engine
        self.prefix, self.conventions = modules.wrapper_prefix(model), Conventions()
        self.members: Sequence[Member] = ()
        self.probe: Probe | None = None
        self.loose_state: Sequence[str] = ()
        self.set_aside: Sequence[str] = ()
        self.replaced: Collection[str] = ()
        self.trains_on_logits = False
        self.placement = modules.placement_of(model)._replace(by_rows=by_rows)
        self._adopt(modules.private_copy(model))

    def _adopt(self, module: nn.Module) -> None:
        """Take this module as the private one, and forget what was measured of any other."""
        trainable = [p for p in module.parameters() if p.requires_grad and p.numel()]
        if not trainable:
            raise InputError("the model has no trainable parameters. Unfreeze at least one layer.")
        if any(p.is_complex() for p in trainable):
            raise InputError(
                "the model has complex parameters. Store their two parts as real ones."
            )
        if any(p.layout != torch.strided for p in trainable):
            raise InputError("the model has a sparse parameter. Train its values as a dense one.")
        self.module, self.layout = module, ParameterLayout(module)
        device, dtype = modules.placement_of(module)[:2]
        self.placement = self.placement._replace(device=device, dtype=dtype)
        self.frozen_statistics = modules.frozen_statistics(module)
        self.spectral_sites = [s for s in spectral_sites(module) if s.weight in self.layout.shapes]
        # cuDNN's recurrent layers have no gradient in eval mode, and repack the weights in place.
        is_recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
        self._avoids_cudnn = is_recurrent and device.type == "cuda"
        self._profile: trials.ActivationProfile | None = None
        self._mlp: Mlp | None = None
        self._torch_engine: Engine | None = None

    def with_module(self, module: nn.Module) -> "Network":
        """Return a network like this one around another private module, which is not copied."""
        other = copy.copy(self)
        Network._adopt(other, module)
        return other

    def with_members(self, members: Sequence[Member]) -> "Network":
        """Return a network whose draws each name, in a buffer, the member that they come from."""
        self.module.register_buffer(MEMBER, torch.tensor(0), persistent=False)
        other = self.with_module(self.module)
        other.members = members
        return other

    def restricted_to(self, names: Sequence[str]) -> "Network":
        """Freeze all other parameters, and return the network that takes this one's place."""
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name in names)
        return self.with_module(self.module)

    @property
    def rounding(self) -> float:
        """Return the machine epsilon of the coarsest type that the module computes in."""
        return max(self.conventions.rounding, torch.finfo(self.placement.dtype).eps)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state of a copy, since another thread may put a draw into this module.

        That leaves out the choice of kernel too, and a worker may have another processor.
        """
        return vars(self.with_module(self._copied_module())) | {"_torch_engine": self._torch_engine}

    def __copy__(self) -> "Network":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def _copied_module(self) -> nn.Module:
        with locks.modules():
            return modules.private_copy(self.module)

    @property
    def tensors(self) -> dict[str, Tensor]:
        with locks.modules():
            return tensors_of(self.module)

    @property
    def weights(self) -> Tensor:
        """Return the model's own weights, `(D,)`."""
        return self.layout.flatten(self.tensors)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Network":
        """Return a copy on another device or of another type, as `nn.Module.to` would make it."""
        other = self.with_module(self._copied_module()._apply(change))
        other.members = codec.map_tensors(self.members, change)
        return other

    def state_dict(self, weights: Tensor, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return one draw in the form that the user's `load_state_dict` takes."""
        drawn = self.layout.unflatten(weights, self._member(buffers).padding) | dict(buffers)
        with locks.modules():
            state = self.module.state_dict(prefix=self.prefix)
        for key, value in state.items():
            if isinstance(value, Tensor):
                name = self.layout.first_names.get(key.removeprefix(self.prefix), "")
                state[key] = drawn.get(name, value).clone()
        return state

    def derived_buffers(self, weights: Tensor) -> dict[str, Tensor]:
        """Return the buffers that follow from the weights `(S, D)` alone, as spectral norm's do."""
        derived: dict[str, Tensor] = {}
        for site in self.spectral_sites:
            part = weights.detach()[:, self.layout.slices[site.weight]]
            derived |= site.vectors(part.unflatten(1, self.layout.shapes[site.weight]))
        return {name: values.to(self.placement.dtype) for name, values in derived.items()}

    def _member(self, buffers: Mapping[str, Tensor]) -> Member:
        return self.members[int(buffers.get(MEMBER, 0))] if self.members else Member({}, {})

    def redrawn(self) -> dict[str, Tensor]:
        """Return all tensors of a freshly initialised model, drawn by the global generator."""
        module = self._copied_module()
        modules.redraw(module)
        return tensors_of(module)

    @contextlib.contextmanager
    def with_parameters(
        self, weights: Tensor, buffers: Mapping[str, Tensor], *, training: bool = False
    ) -> Iterator[None]:
        """Put one draw into the module, for `run`.

        Backward passes belong inside too, since a checkpointed layer runs again during them.
        In training mode layers update `buffers` in place, so they must include all that move.
        """
        if training and self.loose_state:
            raise InputError(
                f"training changes the model's {self.loose_state[0]}, which is no buffer, so draws "
                "cannot each keep their own. Make it one with register_buffer, or use db.Laplace()."
            )
        member = self._member(buffers)
        # Aliases, since a layer that assigns to `.data` would cut a buffer off from its stack.
        given = {name: b.view_as(b) for name, b in buffers.items()} if training else dict(buffers)
        tensors = self.layout.unflatten(weights, member.padding) | given
        with locks.modules(), member.applied(self.module), self.layout.swapped(tensors):
            if not training:
                yield
                return
            self.module.train()
            for part in self.frozen_statistics:
                part.training = False
            try:
                yield
            finally:
                self.module.eval()
            self.collect_buffers(buffers)

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """Hold the module for one thread, with no autocast, and seeded if it is random."""
        device, is_random = self.placement.device, self.conventions.is_random
        repeatable = seeded(0, device) if is_random else contextlib.nullcontext()
        with repeatable, locks.modules(), without_autocast(device):
            yield

    @torch.no_grad()
    def collect_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """Put back the buffers that a layer has assigned anew, with their new values."""
        for name, buffer in buffers.items():
            current = self.layout.current(name)
            if current is None or buffer.is_meta or not current.is_set_to(buffer):
                if current is None or current.shape != buffer.shape:
                    raise InputError(f"training changes the shape of the buffer {name}. Fix it.")
                buffer.copy_(current)

    def run(self, inputs: Inputs) -> Tensor:
        """Return the outputs `(N, ...)` under the draw that is now in the module."""
        outputs = self.forward(inputs)
        # A model that ends in squeeze() loses the axis of a single row.
        if inputs.rows == 1 and self._profile and outputs.ndim < self._profile.ndim:
            return outputs[None]
        if inputs.rows is None and inputs.is_traced:  # Its graph must keep that axis too.
            return outputs.reshape(-1, 1).reshape(-1, *outputs.shape[1:])
        return outputs

    def call(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        """Return the outputs `(N, ...)` under one draw of the weights, `(D,)`."""
        with self.with_parameters(weights, buffers):
            return self.run(inputs)

    def raw_call(self, inputs: Inputs) -> Any:
        """Return whatever the module returns, before the output tensor is picked from it."""
        if not self._avoids_cudnn:
            return self.conventions.call(self.module, inputs)
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            return self.conventions.call(self.module, inputs)
        finally:
            torch.backends.cudnn.enabled = enabled

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the outputs of the module as it is, in the shape that it gives them."""
        result = self.raw_call(inputs)
        if self.module.training and self.output is None and type(result) in (tuple, list):
            result = result[0]  # The others are auxiliary heads, since eval mode gave one tensor.
        outputs = modules.pick(result, self.output)
        is_logits = self.module.training and self.trains_on_logits
        return outputs if is_logits else self.conventions.linked(outputs)

    def mlp(self, inputs: Inputs) -> Mlp | None:
        """Return the network as the fused kernel runs it, or None if the kernel does not."""
        if inputs.is_traced or self.conventions.link:
            return None
        self._measure(inputs)
        return self._mlp

    def torch_engine(self, inputs: Inputs) -> Engine:
        """Return the engine for what the kernel does not cover."""
        if inputs.is_traced:  # Most of vmap's rules would pin the number of rows in the graph.
            return "vmap" if has_only_mlp_layers(self.module) else "loop"
        if self._torch_engine is None:
            # A large network gains nothing from vmap, and the trial would cost memory.
            worthwhile = self._fastest_engine != "loop" and 2 * self.layout.size < BUDGET
            worthwhile = worthwhile and not (self.members or self.conventions.differentiates)
            with torch.inference_mode(False):
                trial = trials.few_rows(inputs)
                works = worthwhile and engines.vmap_works(self.call, self.weights, trial)
            self._torch_engine = "vmap" if works else "loop"
        return self._torch_engine

    def outputs(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        """Return the outputs under all draws. They have gradients for the inputs alone."""
        if inputs.is_traced:
            return self._run_piece(weights, buffers, inputs)
        if inputs.requires_grad:
            return _Recomputed.apply(self, weights, buffers, inputs, *inputs.tensors)
        return self._outputs(weights, buffers, inputs)

    @torch.no_grad()
    def _outputs(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        mlp = self.mlp(inputs)
        if mlp is not None and (table := mlp.table(inputs)) is not None:
            return mlp.outputs(weights, table)
        result = None
        for draws, rows in self.pieces(len(weights), inputs):
            part = self._run_piece(weights[draws], select(buffers, draws), inputs.take(rows))
            if result is None:
                length = inputs.rows if rows.stop and inputs.rows else part.shape[1]
                result = part.new_empty(len(weights), length, *part.shape[2:])
            result[draws, rows] = part
        assert result is not None
        return result

    def checked_outputs(
        self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        """Return `outputs` for a user's inputs, raising InputError on a failure or NaN."""
        with trials.as_input_error(inputs):
            return trials.finite(self.outputs(weights, buffers, inputs))

    @contextlib.contextmanager
    def differentiable_outputs(
        self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs
    ) -> Iterator[Tensor]:
        """Yield the outputs for one of the `pieces`, to be differentiated inside this context."""
        if len(weights) > 1:
            yield self._run_piece(weights, buffers, inputs)
            return
        with self.with_parameters(weights[0], select(buffers, 0)):
            yield self.run(inputs)[None]

    def activations(self, inputs: Inputs) -> int:
        """Estimate how many numbers one pass makes."""
        if inputs.is_traced:
            return 1
        profile = self._measure(inputs)
        return 1 + int(profile.per_input * inputs.elements + profile.per_pair * inputs.pairs)

    def operations(self, inputs: Inputs) -> float:
        """Estimate how many multiplications one pass makes."""
        return self._measure(inputs).operations_per_input * inputs.elements

    def output_size(self, inputs: Inputs) -> int:
        """Estimate how many numbers one pass returns."""
        return int(self._measure(inputs).outputs_per_input * inputs.elements)

    def pieces(self, draws: int, inputs: Inputs) -> Iterator[tuple[slice, slice]]:
        """Yield slices of draws and of rows, each pair small enough for the memory budget."""
        activations, budget = self.activations(inputs), _budget(self.placement.device)
        together = 1
        if draws > 1 and self.torch_engine(inputs) == "vmap":
            together = max(1, budget // (activations + self.layout.size))
        cuts = [slice(None)]
        if activations > budget and inputs.rows:
            rows = max(1, inputs.rows * budget // activations)
            cuts = [slice(start, start + rows) for start in range(0, inputs.rows, rows)]
        for start in range(0, draws, together):
            for cut in cuts:
                yield slice(start, start + together), cut

    def _run_piece(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        if type(self.module) is AdditiveNetwork:  # It runs all draws at once, in a trace too.
            return self.module.outputs(weights, *inputs.args)
        if len(weights) == 1 or self.torch_engine(inputs) == "loop":
            return engines.loop(self.call, weights, buffers, inputs)
        try:
            return engines.vmap(self.call, weights, buffers, inputs)
        except RuntimeError:
            # These inputs took a path that the trial did not. If they are themselves at fault,
            # the loop raises too.
            outputs = engines.loop(self.call, weights, buffers, inputs)
            self._torch_engine = "loop"
            return outputs

    def _measure(self, inputs: Inputs) -> trials.ActivationProfile:
        """Return the activation profile. The first call measures it and looks for an MLP."""
        if self._profile is None:
            trial = trials.few_rows(inputs)
            with locks.modules():
                expected, profile = trials.measure(self.module, self.forward, trial)
                self._mlp, self._profile = self._recognise_mlp(trial, expected), profile
        return self._profile

    def _recognise_mlp(self, inputs: Inputs, expected: Tensor) -> Mlp | None:
        """Return the kernel's form of the module, if it reproduces the expected outputs."""
        if callable(self.output) or self.members or self._fastest_engine not in (None, "fused"):
            return None
        mlp = Mlp.recognise(self.module, self.layout)
        if mlp is None or (table := mlp.table(inputs)) is None:
            return None
        if mlp.dense_size > _MAX_FUSED_WEIGHTS and self._fastest_engine is None:
            return None
        return mlp if engines.agree(mlp.outputs(self.weights[None], table)[0], expected) else None


class _Recomputed(torch.autograd.Function):
    """This function reruns each piece in the backward pass, so memory holds one at a time.

    That also puts each draw back into the module, for layers that checkpoint themselves.
    """

    @staticmethod
    def forward(
        network: Network, weights: Tensor, buffers: Any, inputs: Inputs, *tensors: Tensor
    ) -> Tensor:
        return network.outputs(weights, buffers, inputs.with_tensors(t.detach() for t in tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.arguments = inputs[:4]
        ctx.save_for_backward(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        network, weights, buffers, inputs = ctx.arguments
        gradient_of = functools.partial(
            torch.autograd.grad, create_graph=torch.is_grad_enabled(), materialize_grads=True
        )
        with torch.enable_grad():
            inputs = inputs.with_tensors(tensor.view_as(tensor) for tensor in ctx.saved_tensors)
            totals = {t: torch.zeros_like(t) for t in inputs.tensors if t.requires_grad}
            for draws, rows in network.pieces(len(weights), inputs):
                piece = weights[draws], select(buffers, draws), inputs.take(rows)
                with network.differentiable_outputs(*piece) as outputs:
                    gradients = gradient_of(outputs, list(totals), upstream[draws, rows])
                totals = {t: totals[t] + g for t, g in zip(totals, gradients, strict=True)}
        return None, None, None, None, *map(totals.get, inputs.tensors)


def _budget(device: torch.device) -> int:
    """Return how many numbers a piece may hold.

    Only large pieces keep a GPU busy. Its whole memory counts, and not what is free, so that runs
    repeat.
    """
    if device.type != "cuda":
        return BUDGET
    memory = torch.cuda.get_device_properties(device).total_memory
    return max(BUDGET, memory // _GPU_BYTES_PER_NUMBER)
