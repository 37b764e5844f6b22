"""BlackJAX's side of speed.py: times jitted MCLMC each time a line arrives on standard input."""

import itertools
import sys
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

given = np.load(sys.argv[1])
x, y, starts = (jnp.asarray(given[name]) for name in ("x", "y", "starts"))
widths, steps = given["widths"].tolist(), int(given["steps"])
activation = getattr(jax.nn, str(given["activation"]))


def log_density(position, rows_last):
    hidden, at = x.T if rows_last else x, 0
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        weight = position[at : at + inputs * outputs].reshape(outputs, inputs)
        bias = position[at + inputs * outputs : (at := at + (inputs + 1) * outputs)]
        hidden = activation(hidden) if layer else hidden
        hidden = weight @ hidden + bias[:, None] if rows_last else hidden @ weight.T + bias
    mean, log_sd = hidden if rows_last else hidden.T
    return norm.logpdf(y, mean, jnp.exp(log_sd)).sum() + norm.logpdf(position).sum()


def compiled(across_chains, rows_last):
    sampler = blackjax.mclmc(
        lambda position: log_density(position, rows_last),
        L=float(given["length"]),
        step_size=float(given["step_size"]),
    )

    def chain(start_and_key):
        start, key = start_and_key
        keys = jax.random.split(key, steps)
        return jax.lax.scan(
            lambda s, k: (sampler.step(k, s)[0], None), sampler.init(start, key), keys
        )[0].position

    run = jax.jit(
        jax.vmap(chain) if across_chains == "vmap" else lambda all: jax.lax.map(chain, all)
    )
    return run.lower(arguments).compile()


def seconds(run):
    started = time.perf_counter()
    assert jnp.isfinite(run(arguments)).all()
    return time.perf_counter() - started


# Compile time is left out. The first way runs one chain at a time, with rows as usual; the
# second is the fastest of the four combinations.
arguments = starts, jax.random.split(jax.random.key(0), len(starts))
ways = [compiled(across, rows_last) for across in ("map", "vmap") for rows_last in (False, True)]
best = min(ways, key=lambda run: min(seconds(run) for _ in range(3)))
print(float(log_density(starts[0], False)), flush=True)
for _ in sys.stdin:
    print(seconds(ways[0]), seconds(best), flush=True)
