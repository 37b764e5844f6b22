"""A folder from which an interrupted run goes on.

A run is a function of its seed. So it is simply made again, and each of its loops starts from the
state that it last saved, which for a finished loop is its end.

An object that a loop carries names its changing attributes in `_carried`, or in `_carried_in_place`
if others hold the same tensor. It may have `_resumed`, which is called once they are restored.
"""

import dataclasses
import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dubito.base import randomness, storage
from dubito.base.files import as_path, replacing
from dubito.errors import FitError, InputError

_MANIFEST = "run.json"
#: The part of an identity that holds computed numbers, which may differ by rounding.
BEHAVIOUR = "code"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    device: torch.device
    scope: str = ""
    _loops: Counter[str] = field(default_factory=Counter)

    @classmethod
    def open(
        cls, folder: str | os.PathLike[str], identity: Mapping[str, Any], device: torch.device
    ) -> "Checkpoint":
        """`identity` is all that the run depends on, by the words for its parts."""
        manifest = as_path(folder) / _MANIFEST
        ours = json.loads(json.dumps(identity))
        try:
            if manifest.is_file():
                theirs = json.loads(manifest.read_text("utf-8"))
                if other := _differences(ours, theirs):
                    raise InputError(
                        f"the checkpoint {folder} is of a run that differs in its "
                        f"{' and '.join(other)}. Repeat that run, or name a new folder."
                    )
            else:
                manifest.parent.mkdir(parents=True, exist_ok=True)
                if any(path.suffix != ".partial" for path in manifest.parent.iterdir()):
                    raise InputError(f"{folder} holds other files. Name a new or empty folder.")
                with replacing(manifest) as file:
                    file.write(json.dumps(ours, indent=1).encode())
            for left in manifest.parent.glob(".dubito-*.partial"):  # By a kill during saving.
                left.unlink()
        except OSError as error:
            raise InputError(f"cannot keep a checkpoint in {folder}: {error.strerror}.") from None
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise InputError(
                f"{folder} is no checkpoint of this Dubito. Name a new folder."
            ) from None
        return cls(manifest.parent.resolve(), device)

    def for_tasks(self, count: int) -> list["Checkpoint"]:
        """Each counts its own loops, since a worker's counts never come back."""
        self._loops["tasks"] += 1
        scopes = (f"{self.scope}{self._loops['tasks']}.{index}/" for index in range(count))
        return [Checkpoint(self.folder, self.device, scope) for scope in scopes]

    def next_file(self, task: str) -> Path:
        """For the next loop of that task."""
        self._loops[task] += 1
        name = hashlib.sha256((self.scope + task).encode()).hexdigest()[:16]
        return self.folder / f"{name}-{self._loops[task]}.state"

    def save(self, path: Path, state: SimpleNamespace, place: Mapping[str, int]) -> None:
        tensors: dict[str, Tensor] = {}
        both = [vars(state), randomness.state_of_all(self.device)]
        try:
            storage.write(path, {"state": _stored(both, tensors), **place}, tensors)
        except OSError as error:
            raise FitError(
                f"cannot write the checkpoint {self.folder}: {error.strerror or error}. "
                "The same call goes on from there once that is mended."
            ) from error

    def restore(self, path: Path, state: SimpleNamespace) -> Mapping[str, Any] | None:
        """Returns its `place`, if the loop has saved one."""
        if not path.exists():
            return None
        try:
            header, tensors = storage.read(path)
        except InputError as error:
            raise InputError(
                f"{error} Delete that file, and its part of the run is made again."
            ) from None
        _, generators = _restored([vars(state), None], header["state"], tensors)
        randomness.set_all(generators, self.device)
        return header


def digest(values: Iterable[Any]) -> str:
    """Of tensors by their content, and of anything else by its text."""
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            value = (value.to_dense() if value.is_sparse else value).detach().cpu().contiguous()
            total.update(f"{value.dtype}{tuple(value.shape)}".encode())
            total.update(value.reshape(-1).view(torch.uint8).numpy().data if value.numel() else b"")
        else:
            total.update(re.sub(" at 0x[0-9a-fA-F]+", "", repr(value)).encode())
    return total.hexdigest()


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    if plain := [name for name in ours if name != BEHAVIOUR and theirs[name] != ours[name]]:
        return plain
    pairs = zip(ours.get(BEHAVIOUR, ()), theirs.get(BEHAVIOUR, ()), strict=False)
    return [] if all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs) else [BEHAVIOUR]


def _attributes(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not hasattr(value, "_carried"):
        return [one.name for one in dataclasses.fields(value)]
    return [*value._carried, *getattr(value, "_carried_in_place", ())]


def _stored(value: Any, tensors: dict[str, Tensor]) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, torch.Generator):
        return {"generator": _stored(value.get_state(), tensors)}
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name, "device": str(value.device)}
    if isinstance(value, list):
        return [_stored(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _stored(list(value), tensors), "kind": _name(type(value))}
    if isinstance(value, dict):
        return {"dict": {key: _stored(item, tensors) for key, item in value.items()}}
    return {"object": {name: _stored(getattr(value, name), tensors) for name in _attributes(value)}}


def _restored(now: Any, stored: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Lists, dicts, generators and objects change in place, since others may hold them."""
    if isinstance(stored, list):
        now = now if isinstance(now, list) else []
        old = [*now, *[None] * len(stored)]
        now[:] = [_restored(*pair, tensors) for pair in zip(old, stored, strict=False)]
        return now
    if not isinstance(stored, dict):
        return stored
    if "float" in stored:
        return float.fromhex(stored["float"])
    if "tensor" in stored:
        return tensors[stored["tensor"]].to(stored["device"])
    if "generator" in stored:
        return now.set_state(_restored(None, stored["generator"], tensors))
    if "tuple" in stored:
        items = _restored(None, stored["tuple"], tensors)
        ours = {_name(k): k for k in tuple.__subclasses__() if k.__module__.startswith("dubito.")}
        return ours[stored["kind"]](*items) if stored["kind"] in ours else tuple(items)
    if "dict" in stored:
        now = now if isinstance(now, dict) else {}
        now.update(
            {key: _restored(now.get(key), one, tensors) for key, one in stored["dict"].items()}
        )
        return now
    if not hasattr(now, "_carried"):  # A dataclass, whose parts others may share.
        fields = {
            name: _restored(None, stored["object"][name], tensors) for name in _attributes(now)
        }
        return dataclasses.replace(now, **fields)
    for name in _attributes(now):
        value = _restored(getattr(now, name), stored["object"][name], tensors)
        if name in now._carried:
            setattr(now, name, value)
        else:
            getattr(now, name).copy_(value)
    getattr(now, "_resumed", lambda: None)()
    return now


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
