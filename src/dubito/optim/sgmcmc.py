"""This module offers stochastic-gradient MCMC as a torch optimiser."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dubito.algorithms.mcmc import langevin
from dubito.algorithms.mcmc.langevin import LangevinStep
from dubito.errors import FitError, InputError
from dubito.methods.sgmcmc import method as methods
from dubito.network import tensors_of
from dubito.network.modules import unwrapped
from dubito.optim import parameters
from dubito.optim.record import ChainRecord
from dubito.optim.recorder import ChainRecorder, model_and_data, model_of
from dubito.optim.sampled import CollectedChain
from dubito.posterior import Posterior
from dubito.settings import real_number, whole_number

#: As in `db.SGMCMC`, the configurational temperature is measured once a cycle has cooled down.
_MEASURED_FROM = 0.75
_HALVES = (torch.float16, torch.bfloat16, torch.complex32)
_HALF_PRECISION = "half precision would round the noise away. Use float32 and autocast."


class Temperatures(NamedTuple):
    """These are one tensor's measured temperatures, which should match the sampler's.

    Both are from Wenzel et al. (2020, https://arxiv.org/abs/2002.02405).

    Attributes:
        kinetic: mᵀM⁻¹m/n; None for SGLD, which has no momentum.
        configurational: θᵀ∇U/n at the latest step. It is noisy, so average it over many.
    """

    kinetic: float | None
    configurational: float


class SGMCMC(torch.optim.Optimizer):
    """This optimiser samples by SGHMC, or with no momentum by SGLD.

    It simulates dθ = M⁻¹m dt and dm = -∇U dt - γm dt + √(2γTM) dW, where U is the negative log
    posterior and T the temperature (Chen et al. 2014, https://arxiv.org/abs/1402.4102). At
    temperature 0 it is SGD, with the prior as weight decay.

    Call `backward` on the batch's mean NLL, with no prior and no weight decay. Noise comes from
    torch's global generator. All arguments but `rows` and `cycle` may differ between groups.

    `collect` keeps a draw, and `posterior` checks the draws and compares them with the start.

    Args:
        params: The model, its `parameters()` or `named_parameters()`, or any list of parameters or
            of groups. A list does not show the model, so its buffers and padding rows go unseen.
        rows: In the whole training set.
        lr: As for SGD; a scheduler may change it.
        temperature: Samples exp(-U/temperature): 1 is Bayes, and less is a cold posterior.
        prior_precision: Of a normal prior around 0; 0 means none. Weights that the data leave free
            spread to an sd of √(temperature/prior_precision). That harms a trained network if it is
            far above the size of its weights.
        cycle: Steps over which the step falls along a cosine. Keep a draw where `cycle_ended`.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> sampler = SGMCMC(model, rows=100, lr=0.1, cycle=30)
    >>> for step in range(1200):
    ...     sampler.zero_grad()
    ...     ((model(x) - y).square().mean() / 2).backward()
    ...     _ = sampler.step()
    ...     if sampler.cycle_ended and step > 200:
    ...         sampler.collect()
    >>> posterior = sampler.posterior((x, y), likelihood=db.likelihoods.Gaussian(noise_sd=1.0))
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    def __init__(
        self,
        params: Any,
        *,
        rows: int,
        lr: float = 0.01,
        momentum: float = 0.9,
        temperature: float = 1.0,
        prior_precision: float = 1.0,
        cycle: int | None = None,
    ) -> None:
        rows = whole_number("rows", rows, at_least=1)
        cycle = None if cycle is None else whole_number("cycle", cycle, at_least=1)
        settings = {"lr": lr, "temperature": temperature, "prior_precision": prior_precision}
        counts = {"rows": rows, "cycle": cycle, "steps": 0}
        self._recorder = ChainRecorder(self._parameters, model_of(params), ChainRecord())
        self._is_named_by_model = isinstance(params, nn.Module)
        if isinstance(params, nn.Module):
            parameters.require_real(parameters.trainable(params))
            params = params.parameters()
        super().__init__(params, {**settings, "momentum": momentum, **counts})
        self._recorder.note_start(is_final=False)

    def __getstate__(self) -> dict[str, Any]:
        """Add the draws, and leave out the model, which need not be fit for pickling."""
        return super().__getstate__() | {"record": self._recorder.record}

    def __setstate__(self, state: dict[str, Any]) -> None:
        record = state.pop("record", ChainRecord())
        super().__setstate__(state)
        if "_recorder" not in vars(self):  # torch's load_state_dict comes here too.
            self._recorder = ChainRecorder(self._parameters, None, record)
            self._is_named_by_model = False

    def state_dict(self) -> dict[str, Any]:
        """Return torch's state of an optimiser, with the start and the draws under "collected"."""
        return super().state_dict() | {"collected": self._recorder.record.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave, with its start and its draws."""
        record = ChainRecord.from_state_dict(state_dict.get("collected", {}))
        for position, parameter in enumerate(self._parameters()):
            start = record.start.get(position)
            if start is not None and not is_lazy(parameter) and start.shape != parameter.shape:
                raise InputError(
                    f"the state is that of a sampler for another model: parameter {position} has "
                    f"the shape {tuple(start.shape)} there, and {tuple(parameter.shape)} here."
                )
        super().load_state_dict(state_dict)
        self._recorder.record = record

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Sample these parameters too, in step with the cycle of the others."""
        for name in ("lr", "temperature", "prior_precision", "momentum"):
            given = param_group.get(name, self.defaults[name])
            real_number(name, given, at_least=0, below=1 if name == "momentum" else math.inf)
        for name in ("rows", "cycle", "steps") if self.param_groups else ():
            param_group.setdefault(name, self.param_groups[0][name])
        super().add_param_group(param_group)
        if any(p.dtype in _HALVES and not parameters.is_frozen(p) for p in param_group["params"]):
            self.param_groups.pop()
            raise InputError(_HALF_PRECISION)

    @property
    def cycle_ended(self) -> bool:
        """Return whether the latest step ended a cycle, so that the weights are a draw to keep."""
        group = self.param_groups[0]
        return group["steps"] > 0 and group["steps"] % (group["cycle"] or 1) == 0

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Move by the gradients, the prior and fresh noise."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        moving = list(self._moving())
        if not self._recorder.record.has_begun or any(
            "momentum" not in self.state[p] for _, p in moving
        ):
            self._admit([parameter for _, parameter in moving])
        moves = [(group, p, self._gradient(group, p)) for group, p in moving]
        virials = [-torch.dot(_real(p).flatten(), gradient.flatten()) for _, p, gradient in moves]
        if virials and not torch.stack([v.float().cpu() for v in virials]).sum().isfinite():
            raise FitError("a gradient is NaN or infinite, so no step was taken. Lower lr.")
        for (group, parameter, gradient), virial in zip(moves, virials, strict=True):
            self.state[parameter]["virial"] = virial
            self._advance(group, parameter, gradient)
        for group in self.param_groups:
            group["steps"] += 1
        return loss

    def collect(self, model: nn.Module | None = None) -> None:
        """Keep the present weights as a draw, with the model's buffers and the temperatures.

        Args:
            model: Shows the model to a sampler that was given a list of parameters or of groups.
        """
        if model is not None and unwrapped(model) is not self._recorder.model:
            self._recorder.follow(unwrapped(model))
            self._hold_padding()
        self._recorder.collect()
        for position, (group, parameter) in enumerate(self._entries()):
            if "momentum" in self.state.get(parameter, {}):
                for kind, measured in self._take_readings(group, parameter).items():
                    self._recorder.record.add_reading(
                        kind, position, measured, group["temperature"]
                    )

    def posterior(
        self,
        *given: Any,
        model: nn.Module | None = None,
        data: Any = None,
        draws: int | None = None,
        **options: Any,
    ) -> Posterior:
        """Return the collected draws as a posterior, with the checks of `db.SGMCMC`.

        Call it as `posterior(data, ...)`, or as `posterior(model, data, ...)` if the sampler was
        given a list of parameters, or only a part of the model. The training data give the noise
        and the checks. With `validation`, the draws are compared with the network that the sampler
        started from.

        Args:
            draws: Keep so many of those collected, evenly spaced. None keeps all.
            options: As for `db.fit`, of which `likelihood` is required.
        """
        model, data = model_and_data([*given, model, data], self._recorder.model)
        if (count := len(self._recorder.record.draws)) < 2:
            raise InputError(f"a posterior needs two draws, and collect was called {count} times.")
        kept = count if draws is None else min(count, whole_number("draws", draws, at_least=2))
        parameters.require_initialised(tensors_of(model))
        names = self._recorder.names_in(model)
        precisions = {
            names[position]: group["prior_precision"]
            for position, (group, parameter) in enumerate(self._entries())
            if position in names and "momentum" in self.state.get(parameter, {})
        }
        if not precisions:
            raise InputError(
                "the sampler has moved none of this model's parameters. Give the very model that "
                "was sampled and not a copy, and call backward and step before collect."
            )
        record = self._recorder.record.renamed(names)
        chosen = torch.linspace(0, count - 1, kept).round().long().tolist()
        chain = CollectedChain(
            method=self._as_method(kept),
            states=record.states(model, chosen),
            readings={
                kind: {names[i]: pairs for i, pairs in series.items() if i in names}
                for kind, series in record.readings.items()
            },
            precisions=precisions,
            rows=self.param_groups[0]["rows"],
        )
        return chain.posterior(model, data, **options)

    def precondition(self, closure: Callable[[], Any], batches: int = 32) -> None:
        """Give each tensor a mass, by the size of its gradients.

        This is layerwise preconditioning (Wenzel et al. 2020, https://arxiv.org/abs/2002.02405).

        Args:
            closure: Calls `backward` on the loss of a fresh batch.
        """
        squares: dict[Tensor, float] = {}
        for _ in range(whole_number("batches", batches, at_least=1)):
            self.zero_grad()
            with torch.enable_grad():
                closure()
            for group, parameter in self._moving():
                square = (self._gradient(group, parameter) / group["rows"]).square().mean().item()
                squares[parameter] = squares.get(parameter, 0) + square / batches
        self.zero_grad()
        if not squares or not math.isfinite(sum(squares.values())):
            raise InputError("the closure must call backward, and give finite gradients.")
        scales = langevin.layer_scales(torch.tensor(list(squares.values()), dtype=torch.float64))
        for parameter, scale in zip(squares, scales.tolist(), strict=True):
            self.state[parameter]["scale"] = scale

    def temperatures(self) -> dict[str | int, Temperatures]:
        """Return each tensor's measured temperatures.

        The keys are names if the optimiser was given the model or its `named_parameters()`, and
        else positions.
        """
        readings: dict[str | int, Temperatures] = {}
        labels = self._recorder.labels() if self._is_named_by_model else []
        labels = [name for g in self.param_groups for name in g.get("param_names", [])] or labels
        for position, (group, parameter) in enumerate(self._entries()):
            if "virial" in (state := self.state.get(parameter, {})):
                size = self._size(parameter)
                kinetic = state["momentum"].square().sum().item() / size
                readings[labels[position] if labels else position] = Temperatures(
                    kinetic if group["momentum"] else None, state["virial"].item() / size
                )
        return readings

    def _admit(self, moving: list[Tensor]) -> None:
        """Note where parameters are before their first step, and give them a momentum."""
        if any(parameter.dtype in _HALVES for parameter in moving):
            raise InputError(_HALF_PRECISION)
        for parameter in moving:
            if "momentum" not in (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(_real(parameter))
        self._hold_padding()
        self._recorder.note_start(is_final=True)

    def _hold_padding(self) -> None:
        """Keep padding rows still. With no gradient to hold them, they would follow the prior."""
        if (model := self._recorder.model) is None:
            return
        for table, row in parameters.padding_indices(model).items():
            if "momentum" in (state := self.state.get(table, {})):
                state["padding_row"] = row
                state["momentum"][row] = 0

    def _advance(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> None:
        """Move one parameter, and add to its measured temperature."""
        state, position, cycle = self.state[parameter], _real(parameter), group["cycle"]
        state["has_moved"] = True
        if "centre" in state and (not cycle or group["steps"] % cycle + 1 > _MEASURED_FROM * cycle):
            virial = torch.dot((state["centre"] - position).flatten(), gradient.flatten())
            state["virial_sum"] = state.get("virial_sum", 0) + virial
            state["virial_count"] = state.get("virial_count", 0) + 1
        noise = torch.randn_like(position)
        if "padding_row" in state:
            noise[state["padding_row"]] = 0
        reach = position.new_tensor(math.sqrt(group["lr"] / group["rows"]) * state.get("scale", 1))
        step = LangevinStep.at(group["steps"], cycle, group["momentum"])
        langevin.advance(
            position, state["momentum"], gradient, noise, reach, step, group["temperature"]
        )

    def _take_readings(self, group: dict[str, Any], parameter: Tensor) -> dict[str, float]:
        """Return a parameter's temperatures since the last draw, and start to measure anew.

        The configurational one is (θ - centre)·∇U/n, around the first draw. Its mean is the
        temperature for any centre, and a near one is quiet.
        """
        state, size, readings = self.state[parameter], self._size(parameter), {}
        if state.pop("has_moved", False) and group["momentum"]:
            readings["kinetic"] = state["momentum"].square().sum().item() / size
        if count := state.pop("virial_count", 0):
            readings["configurational"] = state.pop("virial_sum").item() / count / size
        if "centre" not in state:
            state["centre"] = parameter.detach().clone()
        return readings

    def _size(self, parameter: Tensor) -> int:
        """Return how many real numbers of a parameter are sampled."""
        held = _real(parameter)[0].numel() if "padding_row" in self.state[parameter] else 0
        return max(1, _real(parameter).numel() - held)

    def _entries(self) -> list[tuple[dict[str, Any], Tensor]]:
        """Return each parameter after its group. Its position here is its key in the record."""
        return [(group, p) for group in self.param_groups for p in group["params"]]

    def _parameters(self) -> list[Tensor]:
        return [parameter for _, parameter in self._entries()]

    def _moving(self) -> Iterator[tuple[dict[str, Any], Tensor]]:
        """Yield the entries that have a gradient. A frozen parameter may still hold an old one."""
        for group, parameter in self._entries():
            if (
                parameter.grad is not None
                and parameter.numel()
                and not parameters.is_frozen(parameter)
            ):
                yield group, parameter

    def _gradient(self, group: dict[str, Any], parameter: Tensor) -> Tensor:
        """Return the gradient of the log posterior, in real numbers."""
        assert parameter.grad is not None
        of_prior = parameter.detach() * -group["prior_precision"]
        gradient = _real(of_prior.add_(parameter.grad, alpha=-group["rows"]))
        if "padding_row" in (state := self.state[parameter]):
            gradient[state["padding_row"]] = 0
        return gradient

    def _as_method(self, draws: int) -> methods.SGMCMC | None:
        """Return the first group's settings as a method. At temperature 0, there is none."""
        group = self.param_groups[0]
        if not group["temperature"]:
            return None
        return methods.SGMCMC(
            chains=1,
            draws=draws,
            thin=group["cycle"],
            learning_rate=group["lr"] or None,
            momentum=group["momentum"],
            temperature=group["temperature"],
            cyclical=bool(group["cycle"]),
            precondition=any("scale" in state for state in self.state.values()),
        )


def _real(tensor: Tensor) -> Tensor:
    """Return a view in which each part of a complex number is a number of its own."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
