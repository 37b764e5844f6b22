"""Builds the fused kernel: a plain C library that needs neither Python's headers nor torch's."""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("src/dubito/network/kernel")

kernel = Extension(
    "dubito.network.kernel._compiled",
    sources=sorted(path.as_posix() for path in KERNEL.glob("*.c")),
    depends=sorted(path.as_posix() for path in KERNEL.glob("*.h")),
    extra_compile_args=["-O3", "-std=c11", "-ffp-contract=fast", "-fno-math-errno"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    # Without a compiler the package still installs, and runs on torch. But a wheel that
    # cibuildwheel makes is for other people, and must have the kernel.
    optional="CIBUILDWHEEL" not in os.environ,
)

setup(
    # Microsoft's compiler has neither GCC's vector extensions nor POSIX threads.
    ext_modules=[] if sys.platform == "win32" else [kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
