"""`load`: a posterior from its file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito import exact, likelihoods, methods, priors
from dubito.base import storage
from dubito.base.files import as_path
from dubito.base.settings import Custom, Settings, describe, rebuild
from dubito.checks import checks_from_json
from dubito.errors import InputError
from dubito.exact.gp import GaussianProcessPosterior
from dubito.exact.linear import LinearPosterior
from dubito.exact.logistic import LogisticPosterior
from dubito.inference.beliefs import belief_of_kind
from dubito.inference.draws import Draws
from dubito.inference.flat_prior import PriorChoice, completed
from dubito.inference.posterior import NetworkPosterior, Posterior
from dubito.inference.stacking import Stacked
from dubito.likelihoods import Likelihood
from dubito.network import Network
from dubito.network.architecture import Architecture
from dubito.network.layout import Layout, tensors_of
from dubito.network.modules import Output, private_copy
from dubito.predictive import adjustments


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    likelihood: Likelihood | None = None,
    prior: PriorChoice | None = None,
    output: Output = None,
) -> Posterior:
    """Open a saved posterior. Nothing in the file is run as code.

    Args:
        path: A file written by `Posterior.save` or by `dubito fit`.
        model: Gives the architecture, device and type; its weights are ignored. A model
            fitted to a table needs none.
        likelihood, prior, output: Where these were the user's own code, the file has only
            their names, so pass them again. Predicting needs no prior.
    """
    path = as_path(path)
    header, tensors = storage.read(path)
    try:
        return restored(header, tensors, model, likelihood, prior, output)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} holds something that this Dubito does not know ({error}). Upgrade Dubito."
        ) from error


def restored(
    header: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    model: nn.Module | None = None,
    likelihood: Likelihood | None = None,
    prior: PriorChoice | None = None,
    output: Output = None,
) -> Posterior:
    """From what a posterior stores."""
    own = adjustments.restored(header.get("calibration", ()), tensors)
    source: Any = model
    if "table" in header:
        from dubito.tables.posterior import network_in

        source = network_in

    def inner(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
        if header["kind"] == "exact":
            if any(given is not None for given in (likelihood, prior, output)):
                raise InputError("an exact model has no likelihood, prior or output to pass again.")
            return _exact(header, tensors)
        if header["kind"] == "stacked":
            members = [
                inner(h, storage.under(f"{i}/", tensors)) for i, h in enumerate(header["members"])
            ]
            return Stacked.around(members, header["counts"], checks_from_json(header["checks"]))
        if source is None:
            raise InputError("it needs the model's architecture. Call db.load(path, model).")
        module: Any = source if source is model else source(header)
        return _of_a_network(header, tensors, module, likelihood, prior, output)

    posterior = inner(header, {name: t for name, t in tensors.items() if name != "conformal"})
    if "table" in header:
        from dubito.tables.encoding import Encoding
        from dubito.tables.posterior import TablePosterior

        table = header["table"]
        posterior = TablePosterior._around(posterior, Encoding.from_json(table), table["sketch"])
    return replace(posterior, _adjustments=own)


def _exact(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Posterior:
    kinds = (LinearPosterior, LogisticPosterior, GaussianProcessPosterior)
    classes = _classes(likelihoods) | _classes(priors) | _classes(exact)
    settings = {name: rebuild(value, classes) for name, value in header["settings"].items()}
    kind: Any = {kind.__name__: kind for kind in kinds}[header["model"]]
    return kind(**settings, **tensors, checks=checks_from_json(header["checks"]))


def _of_a_network(
    header: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    model: nn.Module,
    likelihood: Likelihood | None,
    prior: PriorChoice | None,
    output: Output,
) -> NetworkPosterior:
    belief = belief_of_kind(header["kind"]).restore(
        header["belief"], storage.under("belief/", tensors)
    )
    draws = Draws.from_tensors(storage.under("draws/", tensors))
    output = _or_given("output", rebuild(header["output"], {}), output)
    module = _filled(model, header, tensors, draws)
    network = Network(module, output, by_rows=header["by_rows"])
    likelihood = _or_given(
        "likelihood", rebuild(header["likelihood"], _classes(likelihoods)), likelihood
    )
    if isinstance(likelihood, likelihoods.Categorical):
        likelihood = replace(likelihood, **header["resolved"])
    if header["kind"] != "draws" and header["trainable"] != list(network.layout.shapes):
        raise InputError("the model declares its parameters in another order than the saved one.")
    stored_prior = rebuild(header["prior"], _classes(priors))
    device, dtype = network.placement.device, network.layout.dtype
    return NetworkPosterior(
        method=rebuild(header["method"], _classes(methods)),
        likelihood=likelihoods.as_likelihood(likelihood),
        prior=stored_prior if prior is None else _same_prior(prior, header, network),
        engine=header["engine"],
        checks=checks_from_json(header["checks"]),
        network=network,
        draws=Draws(
            network.layout.reordered(draws.weights, header["trainable"]).to(device, dtype),
            draws.log_noise.to(device, dtype),
            {name: values.to(network.tensors[name]) for name, values in draws.buffers.items()},
        ),
        belief=belief.mapped(lambda tensor: tensor.to(device, dtype)),
        estimates=header["estimates"],
        chains=header["chains"],
    )


@torch.no_grad()
def _filled(
    model: nn.Module, header: Mapping[str, Any], saved: Mapping[str, Tensor], draws: Draws
) -> nn.Module:
    """A copy of the model that holds the first draw, and nothing of its own."""
    with torch.inference_mode(False):
        module = private_copy(model)
    if difference := Architecture(**header["architecture"]).difference(Architecture.of(module)):
        raise InputError(f"it was saved from another architecture: {difference}.")
    tensors = tensors_of(module)
    sizes = [tensors[name].numel() for name in header["trainable"]]
    trainable = dict(zip(header["trainable"], draws.weights[0].split(sizes), strict=True))
    stored = storage.under("fixed/", saved) | draws.buffers_of(0) | trainable
    for name, tensor in tensors.items():
        tensor.requires_grad_(name in trainable).copy_(stored[name].view_as(tensor))
    for name, (_, row) in Layout(module).padding_rows.items():
        row.copy_(saved[f"padding/{name}"])
    return module


def _same_prior(given: PriorChoice, header: Mapping[str, Any], network: Network) -> PriorChoice:
    if describe(prior := completed(given, network.layout)) != header["prior"]:
        raise InputError(f"it was not fitted with the prior {given!r}. Leave prior out.")
    return prior


def _or_given(name: str, stored: Any, given: Any) -> Any:
    if not isinstance(stored, Custom):
        if given is not None and _unresolved(given) != _unresolved(stored):
            raise InputError(f"its {name} is {stored!r}, which cannot be replaced.")
        return stored
    if given is None or isinstance(given, str):
        raise InputError(f"its {name} is your own {stored.name}. Pass it again, as {name}=...")
    return given


def _classes(module: Any) -> dict[str, type]:
    """All that a file may construct."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        n: one for n, one in found.items() if isinstance(one, type) and issubclass(one, Settings)
    }


def _unresolved(setting: Any) -> Any:
    """Without what the data settled."""
    if type(setting) is likelihoods.Categorical:
        return likelihoods.Categorical()
    return (
        likelihoods.BY_NAME.get(setting, lambda: setting)() if isinstance(setting, str) else setting
    )
