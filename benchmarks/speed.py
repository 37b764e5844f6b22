"""MCLMC's gradients a second beside jitted BlackJAX: concrete, 8-16-16-2, 8 chains. Linux only.

Both sides start from the same trained weights and take McLachlan steps of the same length.
Their timings alternate, so that a busy moment on the machine hits both; medians are reported.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from uci_data import table_path

import dubito as db
from dubito.algorithms.adaptation import mclmc_tuning
from dubito.algorithms.mcmc.mclmc import AdaptationState, TorchChains
from dubito.inference.flat_prior import FlatPrior
from dubito.inference.problem import Problem
from dubito.inference.target import Target
from dubito.methods.mclmc.compiled import CompiledChains
from dubito.network.kernel import library
from dubito.runtime.run import Stage

WIDTHS, CHAINS, STEPS, ROUNDS = (8, 16, 16, 2), 8, 300, 15
PEER_WAYS = ("one chain at a time", "fastest layout")
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}
STEP_SIZE, LENGTH = 0.005, 6.0


def concrete(folder):
    table = np.loadtxt(table_path(folder, "concrete"), delimiter=",", skiprows=1)
    table = torch.tensor((table - table.mean(0)) / table.std(0), dtype=torch.float32)
    return table[:, :-1], table[:, -1]


def network(activation):
    pairs = itertools.pairwise(WIDTHS)
    layers = [part for a, b in pairs for part in (nn.Linear(a, b), ACTIVATIONS[activation]())]
    return nn.Sequential(*layers[:-1])


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def sampling(kind, density, starts):
    """The loop that `fit` runs, keeping every hundredth step."""
    ones = torch.ones(CHAINS, dtype=torch.float64)
    chains = kind(
        density, starts, AdaptationState.start(STEP_SIZE * ones, LENGTH * ones), 1e3, range(CHAINS)
    )
    trace = mclmc_tuning.draw(chains, STEPS // 100, 100, energy_variance=None, progress=Stage())
    assert trace.errors.isfinite().all()


def peaks():
    """Return the FLOP/s of bare multiply-adds by instruction set, on one core and on two."""
    with tempfile.TemporaryDirectory() as folder:
        program, rates = Path(folder, "peak"), {}
        for variant in library.variants()[1:]:
            lanes, flags = (8, ["-mavx2"]) if variant == "avx2" else (16, ["-mavx512f"])
            source = Path(__file__).with_name("peak.c")
            command = ["cc", "-O2", "-mfma", *flags, f"-DLANES={lanes}", source, "-o", program]
            subprocess.run([*command, "-pthread"], check=True)
            rates[variant] = list(map(float, subprocess.check_output(program).split()))
    return rates


def started(peer_python, path, variant):
    """Start BlackJAX's side, held to this instruction set."""
    command = [peer_python, Path(__file__).with_name("blackjax_peer.py"), path]
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2" * (variant == "avx2")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def measure(x, y, activation, target, starts, peer_python):
    cores, seconds = sorted(os.sched_getaffinity(0)), defaultdict(list)
    density = target.compiled
    ours = {("Dubito", variant): (CompiledChains, 1) for variant in library.variants()[1:]}
    ours["Dubito, sampler in Python", library.variant()] = TorchChains, 1
    ours["Dubito, two cores", library.variant()] = CompiledChains, 2
    os.sched_setaffinity(0, cores[:1])  # The peer inherits this.
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(
            file,
            x=x,
            y=y,
            starts=starts,
            widths=WIDTHS,
            activation=activation,
            steps=STEPS,
            step_size=STEP_SIZE,
            length=LENGTH,
        )
        file.flush()
        with contextlib.ExitStack() as stack:
            peers = {}
            for variant in library.variants()[1:]:
                peers[variant] = peer = stack.enter_context(
                    started(peer_python, file.name, variant)
                )
                log_density = float(peer.stdout.readline())
                assert abs(log_density - target(starts)[0][0]) < 0.05, "not the same model"
            for _ in range(ROUNDS):
                for variant, peer in peers.items():
                    print(file=peer.stdin, flush=True)
                    for way, value in zip(PEER_WAYS, peer.stdout.readline().split(), strict=True):
                        seconds[f"BlackJAX, {way}", variant].append(float(value))
                for key, (kind, threads) in ours.items():
                    os.sched_setaffinity(0, cores[:threads])
                    mlp = replace(density.mlp, variant=key[1])
                    work = partial(
                        sampling, kind, replace(density, mlp=mlp, threads=threads), starts
                    )
                    seconds[key].append(timed(work))
    os.sched_setaffinity(0, cores)
    return {name: 2 * CHAINS * STEPS / np.median(values) for name, values in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/")
    parser.add_argument("--peer-python", required=True, help="a Python with peers.txt installed")
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = concrete(options.data)
    rates, members = {}, db.Ensemble(db.MAP(epochs=300), members=CHAINS)
    for activation in ACTIVATIONS:
        model = network(activation)
        starts = db.fit(model, (x, y), likelihood="heteroscedastic", method=members).draws.weights
        problem = Problem.pose(model, (x, y), "heteroscedastic")
        target = Target(problem, FlatPrior.over(problem.network.layout, db.priors.Normal()))
        rates[activation] = measure(x, y, activation, target, starts, options.peer_python)

    columns = "gradients a second | Times one at a time | Times fastest layout"
    print(f"| Sampler | Vectors | ReLU: {columns} | SiLU: {columns} |\n" + "|---" * 8 + "|")
    for name, variant in sorted(rates["relu"], key=lambda key: key[1]):
        cells = []
        for by_key in rates.values():
            rate = by_key[name, variant]
            ratios = (rate / by_key[f"BlackJAX, {way}", variant] for way in PEER_WAYS)
            cells += [f"{rate:,.0f}", *(f"{ratio:.1f}" for ratio in ratios)]
        print(f"| {name} | {variant} | {' | '.join(cells)} |")
    # A gradient is three products per layer, but none back to the inputs.
    products = 3 * sum(a * b for a, b in itertools.pairwise(WIDTHS)) - WIDTHS[0] * WIDTHS[1]
    print()
    for variant, (peak, _) in (ceilings := peaks()).items():
        relu, silu = (2 * products * len(x) * r["Dubito", variant] for r in rates.values())
        print(
            f"With {variant}, one core's peak is {peak / 1e9:.0f} GFLOP/s. The layers' products "
            f"make {relu / peak:.0%} of that with ReLU, and {silu / peak:.0%} with SiLU."
        )
    best = library.variant()
    one, two = (rates["silu"][name, best] for name in ("Dubito", "Dubito, two cores"))
    bare = ceilings[best][1] / ceilings[best][0]
    print(f"Two cores give {two / one:.2f} times one, and for bare multiply-adds {bare:.2f} times.")


if __name__ == "__main__":
    main()
