"""What a method is given besides its problem: a seed, threads and a place to show progress."""

import contextlib
import os
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from dubito.base.settings import whole_number


@dataclass(frozen=True)
class Run:
    """Seeds belong to tasks, named by `child`, so no result depends on who runs which."""

    seed: int = 0
    threads: int = 1
    progress: bool | None = False
    label: str = ""

    @classmethod
    def start(cls, seed: int, n_jobs: int | None, progress: bool | None) -> "Run":
        if n_jobs is None:
            threads = torch.get_num_threads()
        elif n_jobs == -1:
            threads = os.cpu_count() or 1
        else:
            threads = whole_number("n_jobs (or -1 for all cores)", n_jobs, at_least=1)
        return cls(whole_number("seed", seed, at_least=0), threads, progress)

    def child(self, task: str, index: int = 0, *, label: str = "") -> "Run":
        sequence = np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(task.encode()), index))
        seed = int(sequence.generate_state(1, np.uint64)[0])
        return replace(self, seed=seed, label=f"{self.label}{label}: " if label else self.label)

    def seeds(self, task: str, count: int) -> list[int]:
        return [self.child(task, index).seed for index in range(count)]

    @contextlib.contextmanager
    def stage(self, name: str, steps: int) -> Iterator[Callable[[int], None]]:
        """Show a bar on standard error; yields the function that advances it."""
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        watched = console.is_terminal or console.is_jupyter
        if not (watched if self.progress is None else self.progress):
            yield lambda done: None
            return
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            transient=watched,
            redirect_stdout=False,
        )
        with bar:
            task = bar.add_task(self.label + name, total=steps)
            yield lambda done: bar.advance(task, done)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that users' layers and loaders draw from, then restore them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed % 2**64)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed % 2**64)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
