"""A run gives a method a seed, workers, a checkpoint and progress bars."""

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch

from dubito.errors import FitError
from dubito.runtime import locks, workers
from dubito.runtime.checkpoints import Checkpoint, reserved
from dubito.runtime.randomness import seeded
from dubito.settings import whole_number

Result = TypeVar("Result")
Advance = Callable[[int], None]

#: Saving more often loses less work to an interruption, but spends more time on writing.
_SAVES_PER_STAGE, _SAVE_SECONDS = 20, 300


class Stage:
    """A stage counts the steps of one part of a run. Call it with the number just done."""

    def __init__(
        self, steps: int = 0, progress: Advance | None = None, run: "Run | None" = None
    ) -> None:
        self._steps, self._advance_bar, self._run, self._done = steps, progress, run or Run(), 0

    def __call__(self, done: int) -> None:
        self._done += done
        if self._advance_bar:
            self._advance_bar(done)

    def loop(self, count: int, state: SimpleNamespace) -> Iterator[int]:
        """Yield `range(count)`, less the rounds that a checkpoint has done.

        Args:
            state: All that a round changes. It is restored in place, and saved from time to time.
        """
        if (checkpoint := self._run.checkpoint) is None:
            yield from range(count)
            return
        path, start = checkpoint.next_file(f"{self._run.seed} {self._run.first_chain}"), self._done
        position = checkpoint.restore(path, state) or {"rounds": 0, "steps": 0}
        self(position["steps"])
        saved_steps, saved_at = self._done, time.monotonic()
        for index in range(position["rounds"], count):
            yield index
            is_due = _SAVES_PER_STAGE * (self._done - saved_steps) >= self._steps
            if is_due or index + 1 == count or time.monotonic() - saved_at > _SAVE_SECONDS:
                checkpoint.save(path, state, {"rounds": index + 1, "steps": self._done - start})
                saved_steps, saved_at = self._done, time.monotonic()


@dataclass(frozen=True)
class Run:
    """A run carries the seed and the resources of one call.

    Seeds belong to tasks, named by `child`, so no result depends on which worker runs which task.

    Attributes:
        threads: The number of threads for the fused kernel.
        workers: The number of processes for independent tasks, each of which then has one thread.
            None runs the tasks in this process.
        is_cluster: The workers are those of a joblib backend such as Dask, and may be elsewhere.
        first_chain: The index of this run's first chain among all of its method's.
    """

    seed: int = 0
    threads: int = 1
    progress: bool | None = False
    label: str = ""
    workers: int | None = None
    is_cluster: bool = False
    checkpoint: Checkpoint | None = None
    first_chain: int = 0

    @classmethod
    def start(cls, seed: int, n_jobs: int | None, progress: bool | None) -> "Run":
        """Validate the user's options, and combine them with any active joblib backend."""
        seed = whole_number("seed", seed, at_least=0)
        count, is_cluster = workers.resolve(n_jobs)
        threads = torch.get_num_threads() if count is None or count < 0 else count
        return cls(seed, threads, progress, workers=count, is_cluster=is_cluster)

    def child(self, task: str, index: int = 0, *, label: str = "") -> "Run":
        """Return a run whose seed is derived from this one's, the task's name and its index."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(task.encode()), index))
        seed = int(sequence.generate_state(1, np.uint64)[0])
        return replace(self, seed=seed, label=f"{self.label}{label}: " if label else self.label)

    def seeds(self, task: str, count: int) -> list[int]:
        """Return a seed for each of `count` chains, starting from `first_chain`."""
        return [self.child(task, self.first_chain + index).seed for index in range(count)]

    def map(
        self, tasks: Sequence[tuple[Callable[["Run"], Result], "Run"]], device: torch.device
    ) -> list[Result]:
        """Call independent tasks, each with its own run, whose seed the global generators get."""
        if self.checkpoint is not None:
            pairs = zip(tasks, self.checkpoint.for_tasks(len(tasks)), strict=True)
            tasks = [(task, replace(run, checkpoint=scoped)) for (task, run), scoped in pairs]
        if self.workers is None:
            return [_seeded_call(task, run, device) for task, run in tasks]
        serial = functools.partial(
            replace, threads=1, workers=None, is_cluster=False, progress=False
        )
        calls = [functools.partial(_seeded_call, task, serial(run), device) for task, run in tasks]
        results = []
        try:
            with self.stage("Tasks", len(calls)) as progress:
                for result in workers.results(calls, self.workers, device):
                    results.append(result)
                    progress(1)
        except workers.WorkersLostError as error:
            advice = "In a fit, --checkpoint or checkpoint= would have kept the work."
            if self.checkpoint is not None:
                advice = f"Repeat the fit to resume from the checkpoint {self.checkpoint.folder}."
            raise FitError(f"{error} {advice}") from None
        return results

    @contextlib.contextmanager
    def stage(self, name: str, steps: int) -> Iterator[Stage]:
        """Show a bar on standard error."""
        from rich.console import Console

        console = Console(stderr=True)
        interactive = console.is_terminal or console.is_jupyter
        if not (interactive if self.progress is None else self.progress):
            yield Stage(steps, None, self)
            return
        from rich import progress

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            transient=interactive,
            redirect_stdout=False,
        )
        with bar:
            task = bar.add_task(self.label + name, total=steps)
            yield Stage(steps, lambda done: bar.advance(task, done), self)


@contextlib.contextmanager
def exclusive(checkpoint: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Give a fit the sole use of its checkpoint's folder and of the global generators.

    A folder that is in use is refused at once. For the generators, threads wait their turn.
    """
    with contextlib.nullcontext() if checkpoint is None else reserved(checkpoint), locks.turn():
        yield


def _seeded_call(task: Callable[[Run], Result], run: Run, device: torch.device) -> Result:
    with exclusive(), torch.inference_mode(False), seeded(run.seed, device):
        return task(run)
