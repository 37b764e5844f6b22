"""This module finds the compiled kernel, and mirrors the constants and structs of kernel.h."""

import ctypes
import enum
import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from dubito.errors import InputError

TILE = 64
MAX_DEPTH = 16
VARIANTS = ("baseline", "avx2", "avx512")
ACTIVATIONS = ("identity", "relu", "silu", "tanh")
LIKELIHOODS = (
    "Gaussian",
    "Heteroscedastic",
    "Bernoulli",
    "Categorical",
    "GaussianMixture",
    "NegativeBinomial",
)


class KernelTask(enum.IntEnum):
    """A task is what the kernel does for each chain, and has its own struct of arguments."""

    OUTPUTS = 0
    GRADIENTS = 1
    ADAM = 2
    MCLMC = 3
    NOISE = 4
    NUTS = 5
    LANGEVIN = 6
    NUMBERS = 7
    CLASSES = 8


def _fields(kind: Any, *names: str) -> list[tuple[str, Any]]:
    """Declare neighbouring fields of one type, as `int64_t a, b;` does in C."""
    return [(name, kind) for name in names]


class Terms(ctypes.Structure):
    """This describes what an `AdditiveNetwork` has beside its layers."""

    _fields_ = (
        *_fields(c_int64, "dense", "look_ups", "locations", "first", "repeats"),
        *_fields(c_int64, "coefficients", "log_scales", "runs"),
        *_fields(c_void_p, "stretches", "factors"),
    )


class Job(ctypes.Structure):
    """A job holds what all tasks share: the positions, network, data, likelihood and prior."""

    _fields_ = (
        *_fields(c_int64, "variant", "threads", "chains", "size"),
        ("positions", c_void_p),
        ("depth", c_int64),
        *_fields(c_void_p, "layers", "terms"),
        ("rows", c_int64),
        ("inputs", c_void_p),
        *_fields(c_int64, "likelihood", "target_columns"),
        *_fields(c_void_p, "targets", "offsets", "bounds", "row_weights"),
        ("row_weight_stride", c_int64),
        ("log_noise", c_void_p),
        *_fields(c_double, "min_variance", "max_log_sd", "likelihood_scale"),
        *_fields(c_void_p, "prior_mean", "prior_precision", "batches"),
        ("batch_tiles", c_int64),
    )


class GradientsArguments(ctypes.Structure):
    _fields_ = (("values", c_void_p), ("gradients", c_void_p))


class AdamArguments(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "first_step", "steps"),
        *_fields(c_void_p, "rates", "mean", "square"),
    )


class MclmcArguments(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "first_step", "steps"),
        *_fields(c_void_p, "seeds", "values", "gradients", "velocities", "scales", "adaptations"),
        ("max_error", c_double),
        *_fields(c_void_p, "energy_variances", "errors"),
    )


class NutsArguments(ctypes.Structure):
    _fields_ = (
        ("max_depth", c_int64),
        *_fields(c_void_p, "strides", "momenta", "uniforms", "values", "gradients", "info"),
    )


class LangevinArguments(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "first_step", "steps"),
        *_fields(c_void_p, "seeds", "strides"),
        ("temperature", c_double),
        *_fields(c_void_p, "reaches", "centres", "anchors", "anchor_gradients"),
        *_fields(c_void_p, "momenta", "virials", "squares"),
    )


class NoiseArguments(ctypes.Structure):
    _fields_ = (("seeds", c_void_p), ("draw", c_int64), ("values", c_void_p))


class Summaries(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "draws", "rows", "width"),
        *_fields(c_void_p, "outputs", "results"),
    )


class NumbersArguments(ctypes.Structure):
    _fields_ = (
        ("summaries", Summaries),
        *_fields(c_int64, "components", "level_count"),
        *_fields(c_void_p, "levels", "probits"),
        *_fields(c_double, "mean", "sd", "min_sd", "max_sd", "least_noise", "widening"),
        *_fields(c_double, "centre", "knee", "max_moment_scale"),
        *_fields(c_double, "max_abs", "plausible_sds", "max_plausible", "log_overshoot"),
        *_fields(c_double, "low", "high", "latent_low", "latent_high"),
        *_fields(c_double, "negligible_sds", "least_share"),
    )


class ClassesArguments(ctypes.Structure):
    _fields_ = (("summaries", Summaries), ("offsets", c_void_p))


@functools.cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("dubito.network.kernel._compiled")
    return None if spec is None or spec.origin is None else open_library(spec.origin)


def open_library(path: str) -> ctypes.CDLL | None:
    """Load the kernel and declare its signatures, or return None if it cannot be loaded."""
    try:
        library = ctypes.CDLL(path)  # CDLL releases the GIL for the length of each call.
    except OSError:
        return None
    library.dubito_best_variant.restype = c_int64
    library.dubito_run.restype = c_int64
    library.dubito_run.argtypes = (c_void_p, c_int64, c_void_p)
    return library


def variants() -> tuple[str, ...]:
    """Return the variants that this machine runs, slowest first; none without the kernel."""
    library = _library()
    return () if library is None else VARIANTS[: library.dubito_best_variant() + 1]


def variant() -> str | None:
    """Return the best variant, unless DUBITO_KERNEL in the environment names another or "off"."""
    wanted, available = os.environ.get("DUBITO_KERNEL"), variants()
    if not wanted:
        return available[-1] if available else None
    if wanted not in (*available, "off"):
        choices = ", ".join((*available, "off"))
        raise InputError(f"DUBITO_KERNEL is {wanted!r}. This installation offers: {choices}.")
    return None if wanted == "off" else wanted


def why_missing() -> str:
    """Return what to tell a user whose installation has no kernel."""
    if sys.platform == "win32":
        return (
            "There is no fused kernel for Windows, so this runs on torch and takes far longer. "
            "Under WSL, Dubito has it."
        )
    return (
        "The fused kernel is not compiled, so this runs on torch and takes far longer. "
        "Install a wheel of Dubito, or install a C compiler and then Dubito again."
    )


def run(job: Job, task: KernelTask, arguments: ctypes.Structure | Tensor) -> None:
    """Run the task for every chain of the job."""
    library = _library()
    assert library is not None
    pointer = address(arguments) if isinstance(arguments, Tensor) else ctypes.addressof(arguments)
    if library.dubito_run(ctypes.addressof(job), task, pointer):
        raise MemoryError("the fused kernel could not get its scratch memory")


def address(
    tensor: Tensor | None, dtype: torch.dtype = torch.float32, shape: tuple[int, ...] | None = None
) -> int | None:
    """Return a tensor's pointer, after the checks that C cannot make.

    The caller keeps the tensor alive.
    """
    if tensor is None:
        return None
    fits = tensor.dtype == dtype and shape in (None, tensor.shape)
    if not (fits and tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError(f"expected contiguous {dtype} {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


def tiled(table: Tensor) -> Tensor:
    """Return a table `(rows, columns)` as `(tiles, columns, TILE)`, padded with zeros."""
    rows, columns = table.shape
    whole, remainder = divmod(rows, TILE)
    tiles = torch.zeros(whole + (remainder > 0), columns, TILE, dtype=torch.float32, device="cpu")
    tiles[:whole] = table[: whole * TILE].reshape(whole, TILE, columns).mT
    tiles[whole:, :, :remainder] = table[whole * TILE :].T
    return tiles


def seed_keys(seeds: Sequence[int]) -> Tensor:
    """Split 64-bit seeds into the keys `(chains, 2)` of the kernel's random generator."""
    return torch.tensor([divmod(seed, 2**32) for seed in seeds], dtype=torch.uint32)
