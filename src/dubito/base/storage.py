"""The stored format: one safetensors file, with a JSON header under the metadata key "dubito"."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dubito.base.files import replacing
from dubito.errors import InputError

FORMAT = 1


def write(path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps({"format": FORMAT, **header}, allow_nan=False)
    content = safetensors.torch.save(plain, {"dubito": text, "sha256": _digest(text, plain)})
    with replacing(path) as file:
        file.write(content)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            # Copies, so that nothing points into a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        header = json.loads(metadata["dubito"])
        newer = header["format"] > FORMAT
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}.") from error
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a Dubito model file, or it is cut short.") from error
    if newer:
        raise InputError(
            f"{path} has format {header['format']}, and this Dubito reads up to {FORMAT}. "
            "Upgrade Dubito."
        )
    if metadata.get("sha256") != _digest(metadata["dubito"], tensors):
        raise InputError(f"{path} is damaged: it has changed since it was saved.")
    return header, tensors


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, by the rest of their names."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _digest(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        digest.update(json.dumps([name, dtype, list(tensor.shape)]).encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
