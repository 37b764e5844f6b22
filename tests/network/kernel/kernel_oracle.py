"""Compares the kernel with float64 autograd. Run as a script, it does so under a sanitizer."""

import copy
import dataclasses
import itertools
import sys

import torch
import torch.nn.functional as F
from problems import mlp
from torch import nn
from torch.testing import assert_close

from dubito import likelihoods
from dubito.algorithms.adam import Adam
from dubito.algorithms.mcmc.mclmc import AdaptationState
from dubito.data.batches import Batch, Inputs
from dubito.inference.minibatches import TileBatches
from dubito.inference.training import run_adam
from dubito.methods.hamiltonian.compiled import CompiledNUTSKernel
from dubito.methods.mclmc.compiled import CompiledChains
from dubito.methods.sgmcmc.compiled import run_langevin
from dubito.network.kernel import library
from dubito.network.kernel.density import FusedDensity
from dubito.network.kernel.mlp import Mlp
from dubito.network.layout import ParameterLayout

LIKELIHOODS = {
    "inferred noise": likelihoods.Gaussian(),
    "known noise": likelihoods.Gaussian(noise_sd=0.7),
    "heteroscedastic": likelihoods.Heteroscedastic(),
    "bounded noise": likelihoods.Heteroscedastic(min_sd=0.4, max_sd=1.1),
    "mixture": likelihoods.GaussianMixture(min_sd=0.4, max_sd=1.1),
    "counts": likelihoods.NegativeBinomial(),
    "bernoulli": likelihoods.Bernoulli(),
    "categorical": likelihoods.Categorical(),
}
ACTIVATIONS = (nn.ReLU, nn.SiLU, nn.Tanh)
#: Rows, then the widths of the inputs and hidden layers, then target columns.
SIZES = [(1, (3, 5), 1), (65, (1, 1, 1), 1), (64, (7,), 3), (130, (5, 37, 6, 37), 2)]


def written_out(name, outputs, y, log_noise):
    """Each row's log-likelihood, by none of Dubito's code."""
    if name == "categorical":
        return -F.cross_entropy(outputs, y, reduction="none")
    if name == "bernoulli":
        return -(F.binary_cross_entropy_with_logits(outputs, y, reduction="none") * (y >= 0)).sum(1)
    if name == "counts":
        log_mean, log_size = outputs.chunk(2, dim=1)
        counts = torch.distributions.NegativeBinomial(log_size.exp(), logits=log_mean - log_size)
        return counts.log_prob(y).sum(1)
    if name == "mixture":
        mean, log_sd, logits = outputs.chunk(3, dim=1)
        parts = torch.distributions.Normal(mean, (log_sd.exp().clamp_max(1.1) ** 2 + 0.4**2).sqrt())
        return (logits.log_softmax(1) + parts.log_prob(y)).logsumexp(1)
    if name in ("inferred noise", "known noise"):
        mean, sd = outputs, log_noise.exp() if name == "inferred noise" else 0.7
    else:
        mean, log_sd = outputs.chunk(2, dim=1)
        sd = log_sd.exp()
        if name == "bounded noise":
            sd = (sd.clamp_max(1.1) ** 2 + 0.4**2).sqrt()
    return torch.distributions.Normal(mean, sd).log_prob(y).sum(1)


def build(variant, name, rows, widths, columns, activation=nn.SiLU, bias=True, chains=3):
    outputs, y = columns, torch.randn(rows, columns)
    if name in ("heteroscedastic", "bounded noise"):
        outputs = 2 * columns
    if name == "counts":
        outputs, y = 2 * columns, y.exp().floor()
    if name == "mixture":
        outputs, y = 3 * columns, y[:, :1]
    if name == "bernoulli":
        y = (y > 0).float().masked_fill(y > 1.5, -100)
    if name == "categorical":
        outputs, y = columns + 1, torch.randint(columns + 1, (rows,))
        y[5::7] = -100
    model, x = mlp(*widths, outputs, activation=activation, bias=bias), torch.randn(rows, widths[0])
    network = dataclasses.replace(Mlp.recognise(model, ParameterLayout(model)), variant=variant)
    row_weights = 2 * torch.rand(chains, rows)
    row_weights[0, :64] = 0
    density = FusedDensity.pack(
        network, LIKELIHOODS[name], Batch(Inputs((x,), {}), y), row_weights, 2
    )
    return model, x, y, row_weights, density


def compare(variant, name, rows, widths, columns, activation, bias=True):
    model, x, y, row_weights, density = build(
        variant, name, rows, widths, columns, activation, bias
    )
    size = density.mlp.size
    positions = 0.1 * torch.randn(3, density.size)
    positions[:, :size] += nn.utils.parameters_to_vector(model.parameters()).detach()
    values, gradients = density(positions)
    outputs = density.mlp.outputs(positions[:, :size], x)

    for chain, position in enumerate(positions.double()):
        exact = copy.deepcopy(model).double()
        nn.utils.vector_to_parameters(position[:size], exact.parameters())
        log_noise = position[size:].clone().requires_grad_()
        expected = exact(x.double())
        terms = written_out(name, expected, y.double() if y.is_floating_point() else y, log_noise)
        total = (terms * row_weights[chain]).sum()
        parts = torch.autograd.grad(total, [*exact.parameters(), log_noise], materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        # float32 rounds at 6e-8, and these are sums of up to 130 × 37 terms.
        assert_close(outputs[chain].double(), expected.detach(), rtol=1e-5, atol=1e-5)
        assert_close(values[chain], total.detach(), rtol=1e-5, atol=1e-5)
        assert_close(
            gradients[chain].double(),
            gradient,
            rtol=0,
            atol=1e-5 * (1 + gradient.abs().max().item()),
        )
    return density, positions


def run_everything():
    for variant, name, size, activation in itertools.product(
        library.variants(), LIKELIHOODS, SIZES, ACTIVATIONS
    ):
        density, positions = compare(variant, name, *size, activation)
        density = density.with_prior(1.0, torch.zeros(density.size), torch.ones(density.size))
        ones = torch.ones(3, dtype=torch.float64)
        run_adam(density, Adam(positions), 0.01 * ones[:, None].expand(3, 2))
        CompiledChains(
            density, positions, AdaptationState.start(0.1 * ones, ones), 0.01, [1, 2, 3]
        ).advance(3, ones)
        stream = TileBatches(density, 64)
        run_adam(stream.next(2), Adam(positions), 0.01 * ones[:, None].expand(3, 2))
        names = ("reaches", "centres", "momenta", "virials", "squares")
        vectors = {name: torch.zeros_like(positions) for name in names}
        run_langevin(stream.next(3), [1, 2, 3], 0, ones.repeat(3, 1), 1, positions, **vectors)
        sampler = CompiledNUTSKernel(density, 1e-3 * ones, torch.ones_like(positions), 4)
        sampler.step(sampler.init(positions, torch.randn_like), torch.randn_like)
    return density, positions


if __name__ == "__main__":
    torch.manual_seed(0)
    sanitized = library.open_library(sys.argv[1])
    library._library = lambda: sanitized
    density, positions = run_everything()
    print("clean", flush=True)
    # Now read past the inputs on purpose, to show that the sanitizer is watching.
    dataclasses.replace(density, rows=density.rows + library.TILE)(positions)
