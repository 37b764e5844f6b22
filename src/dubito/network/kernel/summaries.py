"""This module has the kernel summarise outputs `(draws, rows, width)` over the draws."""

import ctypes
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dubito.network.kernel import library
from dubito.network.kernel.library import address
from dubito.runtime import is_traced

#: Starting a thread costs as much as summarising so many outputs.
_OUTPUTS_PER_THREAD = 2**16


def covers(outputs: Tensor) -> bool:
    """Tell whether the kernel can read these outputs, and no gradient of them is wanted."""
    is_plain = outputs.is_cpu and outputs.dtype == torch.float32 and not outputs.requires_grad
    return is_plain and not is_traced(outputs) and library.variant() is not None


def of_numbers(outputs: Tensor, settings: Mapping[str, float], levels: Sequence[float]) -> Tensor:
    """Return the mean, the two variances and each level's latent quantile, on a first axis.

    Args:
        settings: The plain numbers of `Numbers` in kernel.h.
    """
    chances = torch.tensor(levels, dtype=torch.float64, device="cpu")
    probits = torch.special.ndtri(chances)
    arguments = library.NumbersArguments(
        level_count=len(levels),
        levels=address(chances, torch.float64),
        probits=address(probits, torch.float64),
        **settings,
    )
    count = arguments.components
    assert outputs.shape[2] == (2 if count == 1 else 3 * count)
    task, parts = library.KernelTask.NUMBERS, len(outputs) * count
    return _run(task, arguments, outputs, parts, 3 + len(levels))


def of_classes(logits: Tensor, offsets: Sequence[float]) -> Tensor:
    """Return each class's probability and then the draws' mean entropy, on a first axis."""
    shifts, classes = torch.tensor(offsets, dtype=torch.float64, device="cpu"), logits.shape[2]
    arguments = library.ClassesArguments(offsets=address(shifts, torch.float64, (classes,)))
    return _run(library.KernelTask.CLASSES, arguments, logits, classes, classes + 1)


def _run(
    task: library.KernelTask, arguments: ctypes.Structure, outputs: Tensor, size: int, count: int
) -> Tensor:
    outputs = outputs.contiguous()
    draws, rows, width = outputs.shape
    results = outputs.new_empty(count, rows, dtype=torch.float64)
    pointers = address(outputs), address(results, torch.float64)
    arguments.summaries = library.Summaries(draws, rows, width, *pointers)
    job = library.Job(
        variant=library.VARIANTS.index(library.variant() or "baseline"),
        threads=min(torch.get_num_threads(), 1 + outputs.numel() // _OUTPUTS_PER_THREAD),
        chains=-(-rows // library.TILE),
        size=size,
    )
    library.run(job, task, arguments)
    return results
