"""This module checks that an earlier posterior suits a model, and makes a prior of it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dubito.checks import Check
from dubito.curvature.blocks import CurvatureBlock
from dubito.curvature.heads import Head
from dubito.data import Inputs
from dubito.errors import InputError
from dubito.inference.gaussian_prior import GaussianPrior
from dubito.likelihoods import Likelihood
from dubito.network import Architecture, Network, modules
from dubito.posterior import (
    HeadGaussian,
    LaplaceGaussian,
    LowRankGaussian,
    NetworkPosterior,
    Posterior,
)
from dubito.settings import brief
from dubito.storage import codec


def gaussian_posterior(given: Posterior) -> NetworkPosterior:
    """Return the posterior if learning can go on from it, and otherwise refuse it."""
    if not (isinstance(given, NetworkPosterior) and getattr(given.method, "gives_a_prior", False)):
        raise InputError(
            f"prior is a posterior by {brief(given.method)}, which is no Gaussian over a network's "
            "weights. Learning goes on from one by Laplace, VI or IVON."
        )
    if not isinstance(given.representation, LaplaceGaussian | LowRankGaussian):
        raise InputError(
            f"prior is a posterior by {brief(given.method)} that kept only draws, as it does for a "
            "flow, under bounded priors and for data that it had to standardise. Fit it again "
            "with a Gaussian family and prior=db.priors.Normal(), on data of a size near 1."
        )
    return given


def restricted(earlier: NetworkPosterior, network: Network, inputs: Inputs) -> Network:
    """Freeze the weights that the earlier posterior holds fixed, which must still be as it has."""
    theirs, covered = earlier.network, _covered(earlier)
    if difference := Architecture.of(theirs.module).difference(Architecture.of(network.module)):
        raise InputError(f"the prior is a posterior of another architecture: {difference}.")
    if frozen := [name for name in covered if name not in network.layout.shapes]:
        raise InputError(
            f"the prior is a posterior over {frozen[0]}, which is frozen. Unfreeze it."
        )
    held = theirs.tensors | theirs.layout.unflatten(earlier.draws.weights[0])
    declared = modules.declared_names(network.module)
    fixed = declared.intersection(held).difference(covered, earlier.draws.buffers)
    for name, tensor in network.tensors.items():
        if name in fixed and not modules.same_values(tensor, held[name].to(tensor)):
            raise InputError(
                f"the prior is a posterior that holds {name} fixed, and the model has other values "
                "there. Give the model as it was: the fit itself moves the uncertain weights."
            )
    others = [name for name in network.layout.shapes if name not in covered]
    network = network.restricted_to(covered)
    network.set_aside = others
    return network


def as_prior(
    earlier: NetworkPosterior, network: Network, likelihood: Likelihood, inputs: Inputs
) -> tuple[GaussianPrior, Check]:
    """Return the prior over a network that `restricted` gave, and a check that describes it."""
    layout, representation = earlier.network.layout, earlier.representation
    like, log_noise = network.weights, earlier.draws.log_noise[0]
    if isinstance(representation, LaplaceGaussian):
        centre, blocks = earlier.draws.weights[0], list(representation.blocks)
    else:
        assert isinstance(representation, LowRankGaussian)
        centre, blocks = representation.gaussian.mean, _blocks_of(representation, earlier)
    means = {name: centre[layout.slices[name]].to(like) for name in network.layout.shapes}
    finding = f"The prior is an earlier posterior over {len(like):,} weights"
    finding += ", and the others stay fixed." if network.set_aside else "."
    if (temperature := getattr(representation, "softmax_temperature", 1)) != 1:
        heads = (Head.find(network, block.names, likelihood, inputs) for block in blocks[::-1])
        head = next(filter(None, heads), None)
        if head and len(head.parameters) == len(
            [*network.module.get_submodule(head.path).parameters()]
        ):
            means |= {name: means[name] / temperature for name in head.parameters}
            finding += f" Its softmax temperature of {temperature:.3g} is now in the last layer."
        else:
            finding += f" Its softmax temperature of {temperature:.3g} is left behind."
    prior = GaussianPrior(
        network.layout.shapes,
        torch.cat(list(means.values())),
        [_precision(block, like) for block in blocks],
        earlier.method,
        log_noise.to(like) if len(log_noise) else None,
        earlier.observations,
        codec.map_tensors(earlier.familiarity, lambda tensor: tensor.to(like.device)),
    )
    return prior, Check("prior", len(like), "ok", finding)


def _covered(earlier: NetworkPosterior) -> Sequence[str]:
    """Return the names of the uncertain parameters."""
    representation, shapes = earlier.representation, earlier.network.layout.shapes
    if isinstance(representation, HeadGaussian):
        head = representation.head
        if head.names[0] not in (None, f"{head.path}.weight".lstrip(".")):
            raise InputError(
                f"the prior is a posterior in which {head.names[0]} varies only as the last layer, "
                "to which it is tied. To go on from it, fit it by method=db.Laplace()."
            )
    if isinstance(representation, LaplaceGaussian):
        return [name for block in representation.blocks for name in block.names]
    return [name for name, shape in shapes.items() if shape.numel()]


def _blocks_of(representation: LowRankGaussian, earlier: NetworkPosterior) -> list[CurvatureBlock]:
    """Return the Gaussian's sds as blocks: one for each tensor, or a dense one for all."""
    gaussian, names = representation.gaussian, tuple(_covered(earlier))
    if not len(gaussian.factor):
        slices = earlier.network.layout.slices
        return [CurvatureBlock((name,), gaussian.sd[None, slices[name]]) for name in names]
    factor = gaussian.factor.double()
    root = torch.linalg.cholesky(factor.T @ factor + gaussian.sd.double().square().diag())
    return [CurvatureBlock(names, torch.ones_like(root[:1]), right=root)]


def _precision(block: CurvatureBlock, like: Tensor) -> CurvatureBlock:
    """Turn a block of sds into one of precisions. The basis of a single row may be oblique."""
    if len(block.values) == 1 and block.right is not None:
        basis, sds, _ = torch.linalg.svd(block.right.double() * block.values.double())
        block = replace(block, values=sds[None], right=basis)
    return replace(block, values=block.values**-2).to(like.dtype, like.device)
