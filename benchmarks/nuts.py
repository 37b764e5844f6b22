"""NUTS beside NumPyro and Pyro: concrete, 8-16-16-2, one chain on one core. Linux only.

All start from the same trained weights, tune themselves, and may double a path 8 times. Only the
draws after warm-up are timed, so the peers' compiling is left out. The effective sample size is
the median over the predicted means of all training rows.
"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from arviz_stats.base import array_stats
from speed import WIDTHS, concrete, network

import dubito as db

WARMUP, DRAWS, DEPTH = 200, 400, 8


def effective(model, draws, inputs):
    means = []
    for weights in draws:
        torch.nn.utils.vector_to_parameters(torch.as_tensor(weights), model.parameters())
        means.append(model(inputs)[:, 0].detach())
    return np.median(array_stats.ess(torch.stack(means).T[:, None].numpy(), method="bulk"))


def ours(model, data):
    """The same seed gives the same warm-up, so a run of 8 draws says how long the rest took."""

    def run(draws):
        method = db.NUTS(chains=1, draws=draws, warmup=WARMUP, max_depth=DEPTH, epochs=0)
        started = time.perf_counter()
        posterior = db.fit(model, data, likelihood="heteroscedastic", method=method)
        return posterior, time.perf_counter() - started

    run(8)
    before, (posterior, seconds) = run(8)[1], run(8 + DRAWS)
    gradients = posterior.to_arviz().sample_stats["n_steps"][0, 8:].sum().item()
    return f"Dubito, {posterior.engine}", posterior.draws.weights[8:], gradients, seconds - before


def peer(python, name, start, data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "problem.npz"
        settings = {"widths": WIDTHS, "warmup": WARMUP, "draws": DRAWS, "depth": DEPTH}
        np.savez(path, start=start, inputs=data[0], targets=data[1], **settings)
        subprocess.run([python, Path(__file__).with_name("nuts_peer.py"), name, path], check=True)
        result = dict(np.load(path))
    return f"{name} {result['version']}", result["draws"], result["gradients"], result["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/")
    parser.add_argument("--jax-python", required=True, help="a Python with peers.txt")
    parser.add_argument("--torch-python", required=True, help="a Python with torch_peers.txt")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", db.TrustWarning)

    model, data = network("silu"), concrete(options.data)
    trained = db.fit(model, data, likelihood="heteroscedastic", method=db.MAP())
    model.load_state_dict(trained.sample(1)[0])
    start = trained.draws.weights[0].numpy()
    results = [
        ours(model, data),
        peer(options.jax_python, "numpyro", start, data),
        peer(options.torch_python, "pyro-ppl", start, data),
    ]
    print(
        "| NUTS | Gradients a second | Dubito's ratio | ESS | ESS a second |\n|---|---|---|---|---|"
    )
    for name, draws, gradients, seconds in results:
        rate, ess = gradients / seconds, effective(model, draws, data[0])
        ratio = results[0][2] / results[0][3] / rate
        print(f"| {name} | {rate:,.0f} | {ratio:.1f} | {ess:.0f} | {ess / seconds:.2f} |")


if __name__ == "__main__":
    main()
