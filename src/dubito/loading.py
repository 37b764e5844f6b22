"""`load` opens a posterior from its file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dubito.data import BatchReader
from dubito.errors import InputError
from dubito.exact.posterior import ExactPosterior
from dubito.inference.flat_prior import completed
from dubito.likelihoods import Categorical, Likelihood, as_likelihood, chosen_likelihood
from dubito.network import Output
from dubito.posterior import Draws, Empirical, NetworkPosterior, Posterior
from dubito.priors import PriorChoice
from dubito.registry import import_exports
from dubito.storage import codec, container
from dubito.storage.files import as_path
from dubito.storage.migration import migrate


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    likelihood: Likelihood | None = None,
    prior: PriorChoice | None = None,
    output: Output = None,
    batch: BatchReader | None = None,
) -> Posterior:
    """Open a saved posterior. Nothing in the file is run as code.

    Args:
        path: A file written by `Posterior.save` or by `dubito fit`.
        model: Gives the architecture, device and type; its weights are ignored, unless the
            file was saved with `base=False`. A model fitted to a table needs none.
        likelihood, prior, output: Where these were the user's own code, the file has only
            their names, so pass them again. Predicting needs no prior.
        batch: As for `fit`, since a file cannot hold a function.

    >>> import pathlib, tempfile
    >>> line = db.exact.linear_regression([0, 1, 2], [0, 2, 4], prior_precision=1e-6, noise_sd=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     line.save(path := pathlib.Path(folder, "line.dubito"))
    ...     loaded = db.load(path)
    >>> round(loaded.predict(torch.tensor([[3.0]])).mean.item(), 2)
    6.0
    """
    header, tensors = container.read(path := as_path(path))
    try:
        return deserialise(header, tensors, model, likelihood, prior, output, batch)
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from error.__cause__


def deserialise(
    header: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    model: nn.Module | None = None,
    likelihood: Likelihood | None = None,
    prior: PriorChoice | None = None,
    output: Output = None,
    batch: BatchReader | None = None,
) -> Posterior:
    """Invert `Posterior.serialise`, of this release or of an earlier one."""
    import_exports()

    def finish(built: Any) -> Any:
        if isinstance(built, ExactPosterior) and (likelihood, prior, output) != (None, None, None):
            raise InputError("an exact model has no likelihood, prior or output to pass again.")
        if isinstance(built, NetworkPosterior):
            built = _with_users_code(built, model, likelihood, prior, output)
            built.network.placement = built.network.placement._replace(reader=batch)
        return built

    header, tensors = migrate(header, tensors)
    return codec.decode(header["posterior"], tensors, finish)


def _with_users_code(
    posterior: NetworkPosterior,
    model: nn.Module | None,
    likelihood: Likelihood | None,
    prior: PriorChoice | None,
    output: Output,
) -> NetworkPosterior:
    """Fill in what a file holds only by name, and move the tensors to where the model is."""
    stored: Any = posterior.network
    if (model := posterior.blueprint.build() if posterior.blueprint else model) is None:
        raise InputError("it needs the model's architecture. Call db.load(path, model).")
    output = _or_given("output", stored.output, output)
    network, draws = stored.restored(model, posterior.draws, output)
    likelihood = _or_given("likelihood", posterior.likelihood, likelihood)
    if isinstance(likelihood, Categorical):
        likelihood = replace(likelihood, **stored.resolved)
    layout, device = network.layout, network.placement.device
    is_reordered = stored.trainable != tuple(layout.shapes)
    if is_reordered and not isinstance(posterior.representation, Empirical):
        raise InputError("the model declares its parameters in another order than the saved one.")
    if prior is not None:
        given, prior = prior, completed(prior, layout)
        if codec.encode(prior, {}) != codec.encode(posterior.prior, {}):
            raise InputError(f"it was not fitted with the prior {given!r}. Leave prior out.")

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, layout.dtype)

    weights = placed(layout.reordered(draws.weights, stored.trainable))
    buffers = {name: values.to(network.tensors[name]) for name, values in draws.buffers.items()}
    return replace(
        posterior,
        likelihood=as_likelihood(likelihood),
        prior=prior or posterior.prior,
        network=network,
        draws=Draws(weights, placed(draws.log_noise), buffers),
        representation=codec.map_tensors(posterior.representation, placed),
        familiarity=codec.map_tensors(posterior.familiarity, lambda tensor: tensor.to(device)),
    )


def _or_given(name: str, stored: Any, given: Any) -> Any:
    """Return the stored setting, or the one given where the file holds only its name."""
    if not isinstance(stored, codec.Custom):
        parsed = chosen_likelihood(given) if name == "likelihood" and given is not None else given
        # The data settled a Categorical's settings, so the user's own may lack them.
        if parsed not in (None, stored) and not type(parsed) is type(stored) is Categorical:
            raise InputError(f"its {name} is {stored!r}, which cannot be replaced.")
        return stored
    if given is None or isinstance(given, str):
        raise InputError(f"its {name} is your own {stored.name}. Pass it again, as {name}=...")
    return given
