"""NumPyro's and Pyro's side of nuts.py: samples the problem in a file, and saves the draws."""

import itertools
import sys
import time
from importlib.metadata import version

import numpy as np

peer, path = sys.argv[1:]
given = dict(np.load(path))
warmup, draws, depth = (int(given[name]) for name in ("warmup", "draws", "depth"))


def outputs(weights, inputs, silu):
    start, hidden = 0, inputs
    for index, (a, b) in enumerate(itertools.pairwise(given["widths"].tolist())):
        matrix, bias = weights[start : start + a * b], weights[start + a * b : start + a * b + b]
        hidden = (silu(hidden) if index else hidden) @ matrix.reshape(b, a).T + bias
        start += a * b + b
    return hidden


def energy(weights, inputs, targets, silu, exp):
    mean, log_sd = outputs(weights, inputs, silu).T
    return (log_sd + ((targets - mean) * exp(-log_sd)) ** 2 / 2).sum() + (weights**2).sum() / 2


def numpyro_chain():
    import jax
    from numpyro.infer.hmc import hmc

    data = jax.numpy.asarray(given["inputs"]), jax.numpy.asarray(given["targets"])
    init, step = hmc(lambda w: energy(w, *data, jax.nn.silu, jax.numpy.exp), algo="NUTS")
    state = init(jax.numpy.asarray(given["start"]), warmup, max_tree_depth=depth)
    step = jax.jit(step)
    for _ in range(warmup):  # So compiling is not timed.
        state = step(state)
    kept, gradients, _ = [], 0, state.z.block_until_ready()
    started = time.perf_counter()
    for _ in range(draws):
        state = step(state)
        kept.append(np.asarray(state.z))
        gradients += int(state.num_steps)
    return kept, gradients, time.perf_counter() - started


def pyro_chain():
    import pyro
    import torch

    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    data, calls = (torch.from_numpy(given["inputs"]), torch.from_numpy(given["targets"])), [0]

    def potential(parameters):
        calls[0] += 1
        return energy(parameters["weights"], *data, torch.nn.functional.silu, torch.exp)

    kernel = pyro.infer.NUTS(potential_fn=potential, max_tree_depth=depth)
    kernel.initial_params = state = {"weights": torch.from_numpy(given["start"])}
    kernel.setup(warmup)
    for _ in range(warmup):
        state = kernel.sample(state)
    kept, calls[0], started = [], 0, time.perf_counter()
    for _ in range(draws):
        state = kernel.sample(state)
        kept.append(state["weights"].detach().numpy())
    return kept, calls[0], time.perf_counter() - started


kept, gradients, seconds = {"numpyro": numpyro_chain, "pyro-ppl": pyro_chain}[peer]()
np.savez(path, draws=kept, gradients=gradients, seconds=seconds, version=version(peer))
