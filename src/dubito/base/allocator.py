"""Letting a worker reuse the memory that it frees."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
#: The threshold for mapping that glibc starts with, and the most that it raises it to.
_FIRST, _MOST = 2**17, 2**25


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """Dask has glibc hand freed memory back at once, and then every tensor faults its pages in."""
    told = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not told.isdecimal() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _MOST)
    libc.mallopt(_TRIM_THRESHOLD, 2 * _MOST)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _FIRST)
        libc.mallopt(_TRIM_THRESHOLD, min(int(told), 2**31 - 1))
        libc.malloc_trim(0)
