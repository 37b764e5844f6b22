"""Builds the fused kernel: a plain C library that needs neither Python's headers nor torch's."""

from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("src/dubito/network/kernel")

setup(
    ext_modules=[
        Extension(
            "dubito.network.kernel._compiled",
            sources=sorted(path.as_posix() for path in KERNEL.glob("*.c")),
            depends=sorted(path.as_posix() for path in KERNEL.glob("*.h")),
            extra_compile_args=["-O3", "-std=c11", "-ffp-contract=fast", "-fno-math-errno"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            # Without a compiler the package still installs, and runs on torch.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
