"""MCLMC steps a second with many chains at once, on a GPU beside all the cores of its machine.

The network is 8-50-50-2 on 1,000 made-up rows. A rate is the difference in steps between two runs
of `db.fit` over their difference in time, so that setting up is left out.
"""

import argparse
import os
import sys
import time
import warnings

import torch
from refresh import NOT_HERE
from torch import nn

import dubito as db


def seconds(model, data, chains, thin):
    method = db.MCLMC(
        chains=chains, draws=4, thin=thin, warmup=0, epochs=0, step_size=0.01, redraw=False
    )
    started = time.perf_counter()
    db.fit(model, data, likelihood="heteroscedastic", method=method)
    return time.perf_counter() - started


def rate(model, data, chains):
    short, thin = min(seconds(model, data, chains, 1) for _ in range(2)), 4
    while (extra := seconds(model, data, chains, 1 + thin) - short) < max(1.5, short):
        thin *= 3
    return chains * 4 * thin / extra


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", nargs="+", type=int, default=[1, 16, 256, 2048])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU.", file=sys.stderr)
        raise SystemExit(NOT_HERE)
    warnings.simplefilter("ignore", db.TrustWarning)
    torch.set_num_threads(cores := len(os.sched_getaffinity(0)))
    torch.manual_seed(0)
    x = torch.randn(1000, 8)
    data = x, x[:, 0].sin() + 0.1 * torch.randn(1000)
    model = nn.Sequential(
        nn.Linear(8, 50), nn.SiLU(), nn.Linear(50, 50), nn.SiLU(), nn.Linear(50, 2)
    )
    print(f"| Chains | {torch.cuda.get_device_name()} | Fused, {cores} cores | Ratio |")
    print("|---" * 4 + "|")
    for chains in options.chains:
        gpu, cpu = (rate(model.to(device), data, chains) for device in ("cuda", "cpu"))
        print(f"| {chains:,} | {gpu:,.0f} | {cpu:,.0f} | {gpu / cpu:.2g} |", flush=True)


if __name__ == "__main__":
    main()
