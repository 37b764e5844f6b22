"""How time, memory and traffic grow with weights, rows, draws and workers. Linux only.

Each fit has a process of its own. Traffic is what the loopback interface carried meanwhile.
"""

import contextlib
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import joblib
import torch
from laplace_speed import peak_bytes
from torch import distributed, nn

import dubito as db

SPAWN = multiprocessing.get_context("spawn")


def problem(width, rows):
    warnings.simplefilter("ignore", db.TrustWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(rows, 16)
    layers = nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(*layers, nn.Linear(width, 1)), (x, x[:, 0].sin() + 0.1 * torch.randn(rows))


def carried():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def fit(model, data, method, likelihood="gaussian", **options):
    started, before = time.perf_counter(), carried()
    posterior = db.fit(model, data, likelihood=likelihood, method=method, **options)
    return posterior, time.perf_counter() - started, (carried() - before) / 1e6


def sampled(width, rows, draws, checkpointed=False):
    model, data = problem(width, rows)
    fit(*problem(4, 50), db.MCLMC(draws=8, thin=1, warmup=0, epochs=0))  # This imports all.
    method = db.MCLMC(chains=2, draws=draws, thin=800 // draws, warmup=200, epochs=0)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "run") if checkpointed else None
        posterior, seconds, _ = fit(model, data, method, checkpoint=checkpoint)
        posterior.save(path := Path(folder, "m.dubito"))
        size = path.stat().st_size
    weights = sum(p.numel() for p in model.parameters())
    kept = f"{2 * draws:,}" + ", with a checkpoint" * checkpointed
    return (
        f"| {weights:,} | {rows:,} | {kept} | {seconds:.1f} | {peak_bytes() / 1e6:.0f} "
        f"| {size / 1e6:.1f} |"
    )


def members(workers, on_dask, noise_sd=0.1):
    from distributed import Client

    (model, data), method = problem(256, 16_000), db.MAP(epochs=8, learning_rate=0.003)
    options = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1"}
    with contextlib.ExitStack() as stack:
        if on_dask:
            stack.enter_context(Client(dashboard_address=None, **options))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        n_jobs = None if on_dask else workers
        fit(*problem(4, 50), db.Ensemble(method, members=4), n_jobs=n_jobs)  # Workers import torch.
        ensemble, noise = db.Ensemble(method, members=4), db.likelihoods.Gaussian(noise_sd=noise_sd)
        _, seconds, traffic = fit(model, data, ensemble, noise, n_jobs=n_jobs)
    way, traffic = ("Dask", f"{traffic:.0f}") if on_dask else ("`n_jobs`", "")
    way += ", with the noise unknown" * (noise_sd is None)
    return f"| 4 members of 1,000 steps, by {way} | {workers} | {seconds:.1f} | {traffic} |"


def sharded(rank, size, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    model, (x, y) = problem(256, 16_000)
    shard = db.Shard((x[rank::size], y[rank::size]))
    method = db.MCLMC(chains=1, draws=5, thin=10, warmup=0, epochs=0, step_size=0.01)
    _, seconds, traffic = fit(model, shard, method)
    distributed.destroy_process_group()
    return f"| 100 gradients on all rows, by `Shard` | {size} | {seconds:.1f} | {traffic:.0f} |"


def apart(function, *calls):
    with ProcessPoolExecutor(len(calls), SPAWN) as pool:
        results = [pool.submit(function, *arguments) for arguments in calls]
        print(results[0].result(), flush=True)


def main():
    print("| Weights | Rows | Draws | Seconds | Peak, MB | File, MB |\n" + "|---" * 6 + "|")
    for sizes in [
        (32, 2000, 40), (128, 2000, 40), (32, 20_000, 40), (128, 2000, 400), (128, 2000, 40, True)
    ]:  # fmt: skip
        apart(sampled, sizes)
    print("\n| Work | Processes | Seconds | Traffic, MB |\n" + "|---" * 4 + "|")
    for arguments in [(1, False), (2, False), (2, True), (1, False, None)]:
        apart(members, arguments)
    for size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            apart(sharded, *[(rank, size, Path(folder, "meeting")) for rank in range(size)])


if __name__ == "__main__":
    main()
