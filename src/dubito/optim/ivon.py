"""This module offers IVON as a torch optimiser."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dubito.algorithms import ivon
from dubito.errors import FitError, InputError
from dubito.fitting import fit
from dubito.methods import ivon as methods
from dubito.network.modules import unwrapped
from dubito.optim import parameters
from dubito.optim.recorder import model_and_data, model_of
from dubito.optim.variational import trained_gaussian
from dubito.posterior import Posterior
from dubito.settings import real_number, whole_number

_LIMITS: dict[str, dict[str, float]] = {
    "lr": {"at_least": 0},
    "ess": {"above": 0},
    "hess_init": {"above": 0},
    "beta1": {"at_least": 0, "below": 1},
    "beta2": {"at_least": 0, "below": 1},
    "weight_decay": {"at_least": 0},
}


class _Sample(NamedTuple):
    """A sample holds one parameter's gradient at a draw, and that draw's scaled noise.

    For several draws it holds the mean gradient, and the noise whose product with that is the mean
    of their products. So whatever the user then does to the gradient is done to the product too.
    """

    gradient: Tensor
    noise: Tensor


class IVON(torch.optim.Optimizer):
    """This optimiser trains a Gaussian posterior over the weights, at about the cost of Adam.

    It is the improved variational online Newton method (Shen et al. 2024,
    https://arxiv.org/abs/2402.17641). The posterior is N(m, 1/(ess (h + weight_decay))), where the
    parameters hold m, and h is a running estimate of the mean loss's diagonal Hessian.

    Make each forward and backward pass inside `sampled_params(train=True)`, on the batch's mean
    NLL, with no weight decay. Several such blocks before a step are averaged, and several backward
    passes within one add up. Noise comes from torch's global generator. All arguments but `rows`
    may differ between groups.

    Args:
        params: The model, its `parameters()`, or any list of parameters or of groups.
        lr: A scheduler may change it. About 0.1 suits training from scratch, and 0.03 an adapter.
        rows: In the whole training set.
        ess: The effective number of rows. None means `rows`, which is Bayes' rule; more makes the
            posterior narrower, as fine-tuning on few rows needs.
        hess_init: Where h starts.
        beta1, beta2: The memories of the gradient and of h.
        weight_decay: The prior is normal around 0, with the precision ess × weight_decay.
        clip_radius: No weight moves by more than this times the rate in one step.
        rescale_lr: Multiply `lr` by hess_init + weight_decay, so that the first steps are SGD's.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + torch.randn(100, 1)
    >>> model = nn.Linear(1, 1)
    >>> optimiser = IVON(model, lr=0.1, rows=100)
    >>> for step in range(200):
    ...     with optimiser.sampled_params(train=True):
    ...         ((model(x) - y).square().mean() / 2).backward()
    ...     _ = optimiser.step()
    >>> posterior = optimiser.posterior((x, y), likelihood=db.likelihoods.Gaussian(noise_sd=1.0))
    >>> posterior.predict(torch.ones(1, 1)).mean.round()
    tensor([[2.]])
    """

    #: While the parameters hold a draw, their means.
    _means: dict[Tensor, Tensor]
    #: The samples of so many blocks since the last step.
    _samples: dict[Tensor, _Sample]
    _count: int

    def __init__(
        self,
        params: Any,
        lr: float = 0.1,
        *,
        rows: int | None = None,
        ess: float | None = None,
        hess_init: float = 1.0,
        beta1: float = 0.9,
        beta2: float = 0.99999,
        weight_decay: float = 1e-4,
        clip_radius: float | None = None,
        rescale_lr: bool = True,
    ) -> None:
        if rows is None and ess is None:
            raise InputError("IVON needs rows, the size of the training set.")
        rows = None if rows is None else whole_number("rows", rows, at_least=1)
        self._model = model_of(params)
        self._forget_samples()
        settings = {"lr": lr, "ess": rows if ess is None else ess, "hess_init": hess_init}
        settings |= {"beta1": beta1, "beta2": beta2, "weight_decay": weight_decay}
        settings |= {"clip_radius": clip_radius, "rescale_lr": rescale_lr, "rows": rows}
        super().__init__(params.parameters() if isinstance(params, nn.Module) else params, settings)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # torch's load_state_dict comes here too.
        self._forget_samples()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train these parameters too."""
        settings = self.defaults | param_group
        for name, limits in _LIMITS.items():
            real_number(name, settings[name], **limits)
        if settings["clip_radius"] not in (None, math.inf):
            real_number("clip_radius", settings["clip_radius"], above=0)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave. The means are in the model's own state dict."""
        ours = [parameter for group in self.param_groups for parameter in group["params"]]
        for position, state in state_dict["state"].items():
            shape = getattr(state.get("hessian"), "shape", None)
            if position >= len(ours) or shape != ours[position].shape:
                raise InputError(
                    f"the state is not that of IVON for this model: parameter {position} differs."
                )
        super().load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Let go of the gradients. They are never zeroed in place, as a step may yet need them."""
        super().zero_grad(set_to_none=True)

    @contextlib.contextmanager
    def sampled_params(self, train: bool = False) -> Iterator[None]:
        """Put one draw from the posterior into the parameters, until the block ends.

        Args:
            train: The gradients of this block count towards the next step.
        """
        if self._means:
            raise InputError("sampled_params cannot be nested: the weights hold a draw already.")
        if train and not self._are_finite():
            self._forget_samples()  # A gradient scaler has skipped their step.
        try:
            noises = self._draw()
            for parameter in noises if train else ():
                parameter.grad = None
            yield
        finally:
            for parameter, mean in self._means.items():
                parameter.data = mean
            self._means = {}
        if train:
            self._add_block(noises)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the means and the Hessian. A closure is run under a draw."""
        loss = None
        if closure is not None:
            with torch.enable_grad(), self.sampled_params(train=True):
                loss = closure()
        if self._means or not self._samples:
            raise InputError(
                "IVON has no gradient of a draw. Run the model and call backward inside "
                "`with optimiser.sampled_params(train=True):`, and call step after that block."
            )
        is_finite, samples = self._are_finite(), self._samples
        self._forget_samples()
        if not is_finite:
            raise FitError(
                "a gradient is NaN or infinite, so no step was taken. Lower lr, or raise hess_init."
            )
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p in samples):
                gradient, noise = samples[parameter].gradient.to_dense(), samples[parameter].noise
                self._advance(group, parameter, gradient, noise.mul_(gradient))
        return loss

    def posterior(self, *given: Any, draws: int | None = None, **options: Any) -> Posterior:
        """Return the Gaussian as it stands, as the posterior of `db.IVON`.

        Call it as `posterior(data, ...)`, or as `posterior(model, data, ...)` if the optimiser was
        given a list of parameters. The training data give the BatchNorm statistics, the noise and
        the checks.

        Args:
            draws: As for `db.IVON`.
            options: As for `db.fit`, of which `likelihood` is required.
        """
        named = [options.pop(name, None) for name in ("model", "data")]
        model, data = model_and_data([*given, *named], self._model)
        if self._means:
            raise InputError("the weights hold a draw. Call posterior outside sampled_params.")
        groups = {p: group for group in self.param_groups for p in group["params"]}
        sds, precisions = {}, {}
        for name, parameter in unwrapped(model).named_parameters():
            if (state := self.state.get(parameter, {})).get("step"):
                ess, decay = groups[parameter]["ess"], groups[parameter]["weight_decay"]
                sds[name], precisions[name] = (
                    (ess * (state["hessian"] + decay)).rsqrt(),
                    ess * decay,
                )
        if not sds:
            raise InputError(
                "IVON has moved none of this model's parameters. Give the very model that was "
                "trained and not a copy, and call step before posterior."
            )
        first = self.param_groups[0]
        method = methods.IVON(ess=first["ess"], draws=draws)
        with parameters.training_only(model, sds):
            trained = trained_gaussian(method, sds, precisions, first["rows"])
            return fit(model, data, method=trained, **options)

    def _forget_samples(self) -> None:
        self._means = vars(self).get("_means", {})
        self._samples, self._count = {}, 0

    @torch.no_grad()
    def _draw(self) -> dict[Tensor, Tensor]:
        """Move each trainable parameter to a draw, and return its scaled noise."""
        padding = {} if self._model is None else parameters.padding_indices(self._model)
        noises = {}
        for group in self.param_groups:
            if not (moving := [p for p in group["params"] if p.requires_grad]):
                continue
            sizes = [self._state_of(group, p)["hessian"].numel() for p in moving]
            flat = torch.randn(sum(sizes), dtype=moving[0].dtype, device=moving[0].device)
            for parameter, part in zip(moving, flat.split(sizes), strict=True):
                noises[parameter] = noise = part.view(parameter.shape).to(parameter)
                if parameter in padding:
                    noise[padding[parameter]] = 0
                self._means[parameter] = mean = parameter.data
                hessian = self.state[parameter]["hessian"]
                parameter.data = ivon.draw(
                    mean, hessian, noise, group["weight_decay"], group["ess"]
                )
        return noises

    def _state_of(self, group: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
        if not (state := self.state[parameter]):
            parameters.require_initialised({"a parameter": parameter})
            if parameter.dtype not in (torch.float32, torch.float64):
                raise InputError(
                    f"a trainable parameter is of type {parameter.dtype}, which cannot hold IVON's "
                    "noise. Keep those in float32, and use autocast."
                )
            hessian = torch.full_like(parameter, group["hess_init"])
            state |= {"step": 0, "hessian": hessian, "momentum": torch.zeros_like(parameter)}
        return state

    @torch.no_grad()
    def _are_finite(self) -> bool:
        totals = [sample.gradient.sum() for sample in self._samples.values()]
        return not totals or bool(torch.stack([t.to(totals[0]) for t in totals]).sum().isfinite())

    @torch.no_grad()
    def _add_block(self, noises: dict[Tensor, Tensor]) -> None:
        """Average a block into the samples, whose gradients stay on the parameters for clipping."""
        if all(parameter.grad is None for parameter in noises):
            return
        self._count += 1
        for parameter, noise in noises.items():
            gradient, before = parameter.grad, self._samples.get(parameter)
            if self._count > 1 and (gradient is not None or before is not None):
                zeros, share = torch.zeros_like(noise), 1 / self._count
                new = zeros if gradient is None else gradient.to_dense()
                old, old_noise = (
                    (before.gradient.to_dense(), before.noise) if before else (zeros, 0)
                )
                parameter.grad = gradient = old.lerp(new, share)
                product = (old * old_noise).lerp_(noise.mul_(new), share)
                torch.nan_to_num(product.div_(gradient), 0, 0, 0, out=noise)
            if gradient is not None:
                self._samples[parameter] = _Sample(gradient, noise)

    def _advance(
        self, group: dict[str, Any], parameter: Tensor, gradient: Tensor, product: Tensor
    ) -> None:
        state, decay, clip = self.state[parameter], group["weight_decay"], group["clip_radius"]
        state["step"] += 1
        state["momentum"].lerp_(gradient, 1 - group["beta1"])
        ivon.update_hessian(state["hessian"], product, decay, group["ess"], group["beta2"])
        # The momentum starts at zero, and this is the share of its weight that it has gathered.
        share = 1 - group["beta1"] ** state["step"]
        direction = torch.add(state["momentum"], parameter, alpha=share * decay, out=product)
        rate = float(group["lr"]) * (group["hess_init"] + decay if group["rescale_lr"] else 1)
        limit = None if clip in (None, math.inf) else share * clip
        ivon.move(parameter, direction, state["hessian"], decay, rate / share, limit)
