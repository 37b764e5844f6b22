"""MCLMC's gradients a second beside jitted BlackJAX: concrete, 8-16-16-2, 8 chains. Linux only.

Both sides start from the same trained weights and take McLachlan steps of the same length.
Their timings alternate, so that a busy moment on the machine hits both; medians are reported.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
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
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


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


def measure(x, y, activation, target, starts, peer_python):
    cores, seconds = sorted(os.sched_getaffinity(0)), defaultdict(list)
    density = target.compiled
    ours = {
        f"Dubito, {name}, one core": (replace(density.mlp, variant=name), 1)
        for name in library.variants()
    }
    ours[f"Dubito, {library.variant()}, two cores"] = (density.mlp, 2)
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
        command = [peer_python, Path(__file__).with_name("blackjax_peer.py"), file.name]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            version, log_density = peer.stdout.readline().split()
            assert abs(float(log_density) - target(starts)[0][0]) < 0.05, "not the same model"
            for _ in range(ROUNDS):
                print(file=peer.stdin, flush=True)
                for way, value in zip(PEER_WAYS, peer.stdout.readline().split(), strict=True):
                    seconds[f"BlackJAX {version}, {way}, one core"].append(float(value))
                os.sched_setaffinity(0, cores[:1])
                seconds["Dubito, sampler in Python, one core"].append(
                    timed(lambda: sampling(TorchChains, density, starts))
                )
                for name, (mlp, threads) in ours.items():
                    os.sched_setaffinity(0, cores[:threads])
                    threaded = replace(density, mlp=mlp, threads=threads)
                    seconds[name].append(
                        timed(lambda threaded=threaded: sampling(CompiledChains, threaded, starts))
                    )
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
    print(f"| Sampler | ReLU: {columns} | SiLU: {columns} |\n" + "|---" * 7 + "|")
    for name in rates["relu"]:
        cells = []
        for by_name in rates.values():
            (usual, fastest, *_), rate = by_name.values(), by_name[name]
            cells += [f"{rate:,.0f}", f"{rate / usual:.1f}", f"{rate / fastest:.1f}"]
        print(f"| {name} | {' | '.join(cells)} |")
    # A gradient is three products per layer, but none back to the inputs.
    products = 3 * sum(a * b for a, b in itertools.pairwise(WIDTHS)) - WIDTHS[0] * WIDTHS[1]
    print()
    for variant, (peak, _) in (ceilings := peaks()).items():
        relu, silu = (
            2 * products * len(x) * r[f"Dubito, {variant}, one core"] for r in rates.values()
        )
        print(
            f"With {variant}, one core's peak is {peak / 1e9:.0f} GFLOP/s. The layers' products "
            f"make {relu / peak:.0%} of that with ReLU, and {silu / peak:.0%} with SiLU."
        )
    best = library.variant()
    one, two = (rates["silu"][f"Dubito, {best}, {cores}"] for cores in ("one core", "two cores"))
    bare = ceilings[best][1] / ceilings[best][0]
    print(f"Two cores give {two / one:.2f} times one, and for bare multiply-adds {bare:.2f} times.")


if __name__ == "__main__":
    main()
