"""A module as a pure function: weights `(S, D)` and inputs give outputs `(S, N, ...)`."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dubito.base.batches import Inputs, Placement
from dubito.errors import InputError, summarise
from dubito.network import engines, modules
from dubito.network.engines import Engine
from dubito.network.kernel.mlp import Mlp
from dubito.network.layout import Layout, tensors_of
from dubito.network.modules import Output

#: Elements of weights and activations that one pass may hold.
_BUDGET = 2**24
#: The kernel keeps a vector of sums per weight, and beyond this they leave the cache.
_MAX_FUSED_WEIGHTS = 250_000
# A call swaps tensors in and out of the module, which two threads must not do at once.
_SWAPPING = threading.RLock()


@dataclass
class _Plan:
    """What a trial on a few rows showed."""

    mlp: Mlp | None
    torch_engine: Engine
    #: Activations for each element of the inputs.
    expansion: float
    #: Fewer rows of inputs give fewer rows of outputs, so that inputs can be cut.
    by_rows: bool


class Network:
    """It alone knows about ties, frozen parameters, buffers and modes.

    `buffers` are the fixed tensors that differ between draws, such as BatchNorm statistics,
    each with the draws as its first axis.

    Args:
        engine: The fastest engine that may be chosen. None also weighs the network's size.
    """

    def __init__(self, model: nn.Module, output: Output = None, engine: Engine | None = None):
        self.module = modules.private_copy(model)
        self.output, self._ceiling = output, engine
        self.layout = Layout(self.module)
        if not self.layout.size:
            raise InputError("the model has no trainable parameters. Unfreeze at least one layer.")
        first = next(p for p in self.module.parameters() if p.requires_grad)
        self.placement = Placement(first.device, first.dtype)
        self._plan: _Plan | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.module)

    @property
    def weights(self) -> Tensor:
        """The model's own, `(D,)`."""
        return self.layout.flatten(self.tensors)

    def to(self, device: torch.device) -> "Network":
        moved = Network(self.module, self.output, self._ceiling)
        moved.module.to(device)
        moved.placement = Placement(next(moved.module.parameters()).device, self.placement.dtype)
        return moved

    def state_dict(self, weights: Tensor, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One draw, for the user's `load_state_dict`."""
        drawn = self.layout.unflatten(weights) | dict(buffers)
        state = self.module.state_dict()
        for name, value in state.items():
            if isinstance(value, Tensor):
                state[name] = drawn.get(self.layout.first_names.get(name, ""), value).clone()
        return state

    def redrawn(self) -> dict[str, Tensor]:
        """All tensors of a freshly initialised model, by the global generator."""
        module = modules.private_copy(self.module)
        modules.redraw(module)
        return tensors_of(module)

    # One draw

    def raw_call(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Any:
        tensors = self.layout.in_every_slot(self.layout.unflatten(weights) | dict(buffers))
        with _SWAPPING:
            return torch.func.functional_call(
                self.module, tensors, inputs.args, inputs.kwargs, tie_weights=False
            )

    def call(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        # Copies, since a first layer may work in place on what is the user's data.
        return modules.pick(self.raw_call(weights, buffers, inputs.copied()), self.output)

    def training_call(
        self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        """With dropout on. BatchNorm updates `buffers` in place, so they must hold its own."""
        modules.start_training(self.module)
        try:
            return self.call(weights, buffers, inputs)
        finally:
            self.module.eval()

    def training_effects(self, inputs: Inputs) -> tuple[bool, list[str]]:
        """Whether training mode changes anything, and the buffers that it moves."""
        before = dict(self.module.named_buffers())
        after = {name: buffer.clone() for name, buffer in before.items()}
        with torch.no_grad():
            outputs = self.training_call(self.weights, after, inputs)
            differs = not engines.agree(outputs, self.call(self.weights, {}, inputs))
        moved = [name for name in before if not torch.equal(before[name], after[name])]
        return differs or bool(moved), moved

    # Many draws

    def mlp(self, inputs: Inputs) -> Mlp | None:
        """The network as the fused kernel runs it, if it does."""
        return self._planned(inputs).mlp

    def torch_engine(self, inputs: Inputs) -> Engine:
        """The engine for what the kernel does not cover."""
        return self._planned(inputs).torch_engine

    @torch.no_grad()
    def outputs(self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        mlp = self.mlp(inputs)
        if mlp is not None and (table := mlp.table(inputs)) is not None:
            return mlp.outputs(weights, table)
        result = None
        for draws, rows in self.pieces(len(weights), inputs):
            own = {name: values[draws] for name, values in buffers.items()}
            part = self.traced_outputs(weights[draws], own, inputs.take(rows))
            if result is None:
                length = inputs.rows if rows.stop and inputs.rows else part.shape[1]
                result = part.new_empty(len(weights), length, *part.shape[2:])
            result[draws, rows] = part
        assert result is not None
        return result

    def checked_outputs(
        self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        """`outputs` for inputs that come straight from the user, and never NaN."""
        try:
            outputs = self.outputs(weights, buffers, inputs)
        except InputError:
            raise
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise _refusal(inputs, error) from error
        # The two extremes tell, without the large temporaries of isfinite.
        if outputs.numel() and not torch.stack(outputs.aminmax()).isfinite().all():
            row = (~outputs.isfinite()).transpose(0, 1).nonzero()[0, 0]
            raise InputError(
                f"the model returns NaN or infinity for row {row} of a batch (counting from 0). "
                "Look for extreme inputs there. To rule out a class, use -1e9 and not -inf."
            )
        return outputs

    def traced_outputs(
        self, weights: Tensor, buffers: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        """The outputs for one of the `pieces`, which autograd can differentiate."""
        plan = self._planned(inputs)
        if plan.torch_engine == "vmap" and len(weights) > 1:
            try:
                return engines.vmap(self.call, weights, buffers, inputs)
            except RuntimeError:
                # These inputs took a path that the trial did not. If they are themselves at
                # fault, the loop raises too.
                outputs = engines.loop(self.call, weights, buffers, inputs)
                plan.torch_engine = "loop"
                return outputs
        return engines.loop(self.call, weights, buffers, inputs)

    def pieces(self, draws: int, inputs: Inputs) -> Iterator[tuple[slice, slice]]:
        """Slices of draws and of rows, each pair small enough for the memory budget."""
        plan = self._planned(inputs)
        activations = 1 + int(plan.expansion * _elements(inputs))
        together = max(1, _BUDGET // (activations + self.layout.size))
        cuts = [slice(None)]
        if activations > _BUDGET and plan.by_rows and inputs.rows:
            rows = max(1, inputs.rows * _BUDGET // activations)
            cuts = [slice(start, start + rows) for start in range(0, inputs.rows, rows)]
        for start in range(0, draws, together):
            for cut in cuts:
                yield slice(start, start + together), cut

    def _planned(self, inputs: Inputs) -> _Plan:
        if self._plan is None:
            with _SWAPPING, torch.inference_mode(False):
                self._plan = self._make_plan(inputs)
        return self._plan

    def _make_plan(self, inputs: Inputs) -> _Plan:
        trial = inputs.take(slice(3)) if inputs.rows else inputs
        try:
            expected, activations = self._measure(trial)
        except InputError:
            # A graph's nodes, say, share a first axis and yet cannot be cut along it.
            trial = inputs
            expected, activations = self._measure(trial)
        weights, ceiling = self.weights, self._ceiling
        by_rows = trial is not inputs and len(expected) == trial.rows

        mlp = None
        if ceiling == "fused" or (ceiling is None and self.layout.size <= _MAX_FUSED_WEIGHTS):
            mlp = Mlp.recognise(self.module, self.layout)
        table = None if mlp is None else mlp.table(trial)
        if (
            mlp is None
            or table is None
            or not engines.agree(mlp.outputs(weights[None], table)[0], expected)
        ):
            mlp = None
        # A large network gains nothing from vmap, and the trial would cost memory.
        worthwhile = ceiling != "loop" and 2 * self.layout.size < _BUDGET
        vmaps = worthwhile and (mlp is not None or engines.vmap_works(self.call, weights, trial))
        return _Plan(mlp, "vmap" if vmaps else "loop", activations / _elements(trial), by_rows)

    @torch.no_grad()
    def _measure(self, inputs: Inputs) -> tuple[Tensor, int]:
        """The model's own output, and how many numbers its layers made on the way."""
        made = [_elements(inputs)]

        def count(module: nn.Module, args: Any, result: Any) -> None:
            parts = result if isinstance(result, tuple) else (result,)
            made.extend(part.numel() for part in parts if isinstance(part, Tensor))

        parts = [m for m in self.module.modules() if not isinstance(m, torch.jit.ScriptModule)]
        hooks = [part.register_forward_hook(count) for part in parts]
        try:
            outputs = self.call(self.weights, {}, inputs)
        except InputError:
            raise
        except Exception as error:
            raise _refusal(inputs, error) from error
        finally:
            for hook in hooks:
                hook.remove()
        if outputs.ndim == 0 or not outputs.is_floating_point():
            raise InputError(
                f"the model returns {outputs.dtype} of shape {tuple(outputs.shape)}. "
                "It must return floating-point numbers, such as logits, for each row."
            )
        return outputs, sum(made) + outputs.numel()


def _refusal(inputs: Inputs, error: Exception) -> InputError:
    given = ", ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in inputs.tensors)
    return InputError(
        f"the model cannot run on the inputs {given or 'given'} ({summarise(error)}). "
        "Give it inputs like those that it was built for."
    )


def _elements(inputs: Inputs) -> int:
    return max(1, sum(tensor.numel() for tensor in inputs.tensors))
