"""This module picks the Laplace approximation's settings for a user who names no method."""

import math
from dataclasses import replace

from dubito.checks import Check
from dubito.curvature.heads import Head
from dubito.data import Inputs
from dubito.diagnostics import quality
from dubito.inference import Problem
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.likelihoods import Bernoulli, Categorical
from dubito.methods.laplace.method import Laplace
from dubito.methods.laplace.selection import last_layer
from dubito.network import Network

#: An sd, and a softmax temperature, grow by these factors for each sd of distance beyond the
#: ordinary. More gains under strong shift, and loses under mild; benchmarks/defaults.py has both.
_WIDENING, _CLASS_WIDENING = 0.2, 0.4


def with_last_layer_only(network: Network, inputs: Inputs) -> Network:
    """Freeze all before the last layer, so that nothing later copies or differentiates it."""
    names = last_layer(network, inputs)
    others = [name for name in network.layout.shapes if name not in names]
    if not (names and others):
        return network
    network = network.restricted_to(list(names))
    network.set_aside = others
    return network


def chosen(problem: Problem) -> tuple[Laplace, Check]:
    """Return the settings, and a check that says what they are and how to ask for more."""
    network, likelihood, inputs = problem.network, problem.likelihood, problem.sample[0].inputs
    if isinstance(problem.prior, GaussianPrior):
        method = problem.prior.method if isinstance(problem.prior.method, Laplace) else Laplace()
        method = replace(method, per_layer=False, refits=0, temperature=1.0, widening=0.0)
        finding = "The Laplace approximation covers the weights that the earlier posterior does."
        return method, Check("method", network.layout.size, "ok", finding)
    shapes = network.layout.shapes
    names = list(shapes) if network.set_aside else [*last_layer(network, inputs)]
    widening = _WIDENING
    if isinstance(likelihood, Categorical | Bernoulli):
        # One temperature for a whole sequence or image would spoil its ordinary parts too.
        widening = 0.0 if len(quality.output_shape(problem)) > 1 else _CLASS_WIDENING
    widening = widening if problem.prior is None else 0.0
    if not names:
        finding = "No last layer was found, so the Laplace approximation covers all weights."
        return Laplace(widening=widening), Check("method", network.layout.size, "ok", finding)
    head = Head.find(network, names, likelihood, inputs)
    is_closed = head is not None and head.family is not None
    method = Laplace(
        weights="last_layer", linearised=head is not None, closed_form=is_closed, widening=widening
    )
    size = sum(math.prod(shapes[name]) for name in names)
    total = network.layout.size + sum(network.tensors[name].numel() for name in network.set_aside)
    layers = [head.path] if head else sorted({name.rpartition(".")[0] for name in names})
    where = f"{', '.join(map(repr, layers))}, " if any(layers) else ""
    finding = (
        f"The Laplace approximation covers the last layer ({where}{size:,} of {total:,} weights)."
    )
    if head and head.names[0] not in (None, f"{head.path}.weight".lstrip(".")):
        finding += " Its weights are tied to an earlier layer's, and vary only in this one."
    if head is None:
        finding += " It is no plain nn.Linear that gives the outputs, so predicting costs more."
    if size < total:
        finding += " For all weights, at more cost, give method=db.Laplace()."
    return method, Check("method", size, "ok", finding)
