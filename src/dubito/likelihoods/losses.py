"""Some of torch's loss objects are negative log-likelihoods, and so can stand for one."""

from typing import Any

from torch import nn

from dubito.errors import InputError
from dubito.likelihoods.base import Likelihood, as_likelihood
from dubito.likelihoods.classes import Bernoulli, Categorical
from dubito.likelihoods.continuous import Gaussian
from dubito.likelihoods.counts import Poisson

#: What `likelihood=` takes.
LikelihoodChoice = str | Likelihood | nn.Module

#: Each loss's likelihood, and that one's name for each of the loss's options. The reduction is
#: left out, since a posterior always rests on the sum over all rows.
_OF_LABELS = {"weight": "class_weights", "ignore_index": "ignore_index"}
_LOSSES: dict[type[nn.Module], tuple[type[Likelihood], dict[str, str]]] = {
    nn.CrossEntropyLoss: (Categorical, _OF_LABELS | {"label_smoothing": "label_smoothing"}),
    nn.NLLLoss: (Categorical, _OF_LABELS),
    nn.BCEWithLogitsLoss: (
        Bernoulli,
        {"weight": "output_weights", "pos_weight": "positive_weight"},
    ),
    nn.BCELoss: (Bernoulli, {"weight": "output_weights"}),
    nn.MSELoss: (Gaussian, {}),
    nn.PoissonNLLLoss: (Poisson, {}),
}


def chosen_likelihood(given: Any) -> Likelihood:
    """Return the likelihood that a keyword, an object or one of torch's losses stands for."""
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise InputError(f"likelihood is the class {given.__name__}. Call it: {given.__name__}().")
    if not isinstance(given, nn.Module):
        return as_likelihood(given)
    name = type(given).__name__
    for loss, (kind, options) in _LOSSES.items():
        if isinstance(given, loss) and type(given).forward is loss.forward:
            try:
                return kind(**{ours: getattr(given, theirs) for theirs, ours in options.items()})
            except InputError as error:
                message = str(error)
                for theirs, ours in options.items():
                    message = message.replace(f"{kind.__name__}'s {ours}", f"{name}'s {theirs}")
                raise InputError(message) from None
    raise InputError(
        f"likelihood is a {name}, which is not known to be the logarithm of a probability. Give "
        f"one of {', '.join(loss.__name__ for loss in _LOSSES)}, or write its distribution in a "
        "subclass of db.likelihoods.Likelihood."
    )
