"""This pytest plugin sends every call of the kernel to its build for 64-bit ARM, under qemu.

`make test-arm` runs the kernel's tests so. Python, torch and the oracles stay on this processor.
"""

import ctypes
import os
import shlex
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from dubito.network.kernel import library

FLAGS = "-O3 -std=c11 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Werror -static -pthread"
#: The tensors whose addresses were taken last, which keeps them alive and gives their sizes.
_tensors = {}
_MAX_TENSORS = 1000


class Image:
    """An image holds copies of some structs and of all that they point to."""

    def __init__(self):
        self.memory, self.pointers, self.copies = bytearray(), [], {}

    def add(self, value):
        if isinstance(value, torch.Tensor):
            if value.data_ptr() not in self.copies:
                start = self._append(ctypes.string_at(value.data_ptr(), value.nbytes))
                self.copies[value.data_ptr()] = start, value.nbytes
            return self.copies[value.data_ptr()][0]
        start = self._append(bytes(value))
        self._follow(value, start)
        return start

    def _append(self, content):
        self.memory += bytes(-len(self.memory) % 64) + content
        return len(self.memory) - len(content)

    def _follow(self, fields, start):
        for name, kind in fields._fields_:
            value, place = getattr(fields, name), start + getattr(type(fields), name).offset
            if isinstance(value, ctypes.Structure):
                self._follow(value, place)
            elif kind is ctypes.c_void_p and value:
                target = library.Terms.from_address(value) if name == "terms" else _tensors[value]
                offset = self.add(target)
                struct.pack_into("q", self.memory, place, offset)
                self.pointers.append(place)


def _recording(data_ptr):
    def recorded(tensor):
        _tensors.pop(address := data_ptr(tensor), None)
        _tensors[address] = tensor
        if len(_tensors) > _MAX_TENSORS:
            del _tensors[next(iter(_tensors))]
        return address

    return recorded


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    kernel, program = Path(library.__file__).parent, Path(folder.name, "runner")
    compiler = shlex.split(os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc"))
    sources = [*kernel.glob("*.c"), Path(__file__).with_name("runner.c")]
    command = [*compiler, *FLAGS.split(), f"-I{kernel}", *sources, "-o", program, "-lm"]
    subprocess.run(command, check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runner = subprocess.Popen(["qemu-aarch64", program], **pipes)
    config.add_cleanup(runner.communicate)

    def run(job, task, arguments):
        image = Image()
        places = image.add(job), task, image.add(arguments)
        numbers = len(image.memory), len(image.pointers), *places, *image.pointers
        runner.stdin.write(struct.pack(f"{len(numbers)}q", *numbers) + image.memory)
        runner.stdin.flush()
        answer = runner.stdout.read(len(image.memory))
        assert len(answer) == len(image.memory), "the emulated kernel has stopped"
        for address, (start, size) in image.copies.items():
            ctypes.memmove(address, answer[start : start + size], size)

    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    patches.setattr(torch.Tensor, "data_ptr", _recording(torch.Tensor.data_ptr))
    patches.setattr(library, "run", run)
    patches.setattr(library, "variants", lambda: ("baseline",))
